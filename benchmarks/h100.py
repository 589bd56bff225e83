"""Compile the programs that users get for an H100, with no card, and hold each to its budget.

    pip install ".[h100]" && python benchmarks/h100.py [JOB ...]

A jitted job is compiled from its shapes. An eager one is run on the CPU with the choices that the
host would make for a GPU, and every program that it calls is compiled for the card. Nothing is
timed. The counts are read from XLA's optimised program:

- kernels: all in the text, of which `in loops` are in the body or the test of a loop;
- temporaries: the most that a program needs, over the size of the responses that it is given;
- traffic: the operands and results of the kernels in one Newton step, in the same unit.
"""

import argparse
import importlib.metadata
import math
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import NamedTuple
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "cpu", "JAXGLM_CACHE_DIR": ""}

import jax
from gpu_jobs import JOBS
from jax.experimental.topologies import get_topology_desc

from jaxglm.numerics import compiling, platforms, programs

# For float32 and then float64: kernels, temporaries, traffic.
BUDGETS = {
    "poisson-jit": ((160, 5.0, 7.7), (170, 5.8, 7.7)),
    "gradient": ((190, 5.3, 7.7), (200, 4.7, 7.7)),
    "own-family": ((275, 16.9, 8.8), (285, 14.5, 8.8)),
    "own-designs": ((150, 79, 32), (155, 79, 35)),
    "multinomial": ((245, 29, 134), (270, 28, 145)),
    "layer": ((300, 112, 51), (305, 114, 51)),
    "separated-host": ((535, 83, 33), (185, 7.0, 8.1)),
    "nb": ((250, 15.1, 19.2), (185, 14.7, 0.1)),
    "tall": ((330, 5.6, 5.7), (590, 5.6, 4.6)),
    "factors": ((330, 5.6, 13.6), (255, 0.1, 0.2)),
    "scan": ((325, 1.0, 0.2), (360, 1.0, 0.2)),
    "scan-wald": ((350, 7.0, 11.8), (390, 5.9, 13.3)),
    "path": ((995, 281, 555), (1065, 278, 433)),
}

# An H100 SXM as XLA describes a device.
H100 = """
platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
MOST_COPIES = 4  # of a jitted job's models, which then make one chunk


class Counts(NamedTuple):
    kernels: int
    looped: int
    temporaries: float
    """In bytes, as is the traffic."""
    traffic: float


def bytes_of(shapes):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in arrays
    )


def count(program):
    text, kernels, traffic = program.as_text(), {}, {}
    inlined = set(re.findall(r"(?:calls|to_apply)=%([\w.\-]+)", text))
    loops = set(re.findall(r"(?:body|condition)=%([\w.\-]+)", text))
    newton = re.findall(r'body=%([\w.\-]+).*op_name="[^"]*newton\)*/while"', text)
    for name, body in re.findall(r"^(?:ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)^\}", text, re.S | re.M):
        steps = re.findall(r"(%[\w.\-]+) = (.*?) ([\w\-]+)\((.*?)\)", body)
        sizes = {result: bytes_of(shapes) for result, shapes, *_ in steps}
        launched = [step for step in steps if step[2] in ("fusion", "custom-call", "copy")]
        if name not in inlined:
            names = (a for step in launched for a in re.findall(r"%[\w.\-]+", step[0] + step[3]))
            kernels[name], traffic[name] = len(launched), sum(sizes.get(a, 0) for a in names)
    if not sum(kernels.values()) or re.search(r'custom_call_target="\w*callback', text):
        raise RuntimeError("The program has no kernel that can be counted, or calls the host.")
    return Counts(
        sum(kernels.values()),
        sum(kernels[name] for name in loops),
        program.memory_analysis().temp_size_in_bytes,
        max((traffic[name] for name in newton), default=0),
    )


@contextmanager
def as_if_on_a_gpu():
    """Yields the programs that are called: each with its arguments' types and its precision."""
    called, find = {}, compiling.jit._find

    def recording(self, args):
        program, leaves = find(self, args)
        if isinstance(program, programs.StoredProgram):
            called[program] = [*map(jax.typeof, leaves)], jax.config.jax_enable_x64
        return program, leaves

    with (
        mock.patch.object(platforms, "_platform", lambda _: "gpu"),
        mock.patch.object(compiling.jit, "_find", recording),
    ):
        yield called


def compiled(jitted, types):
    (card,) = get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    there = jax.sharding.make_single_device_sharding(card)
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there) for a in types]
    return jitted.lower(*shapes).compile()


def measure(name, dtype):
    """The counts of all of a job's programs together, and how many those are."""
    warnings.simplefilter("ignore")
    job, each = JOBS[name], []
    traced = job.where == "jit"
    arrays, _ = job.arrays(dtype, copies=min(job.copies, MOST_COPIES) if traced else 1)
    with as_if_on_a_gpu() as called, jax.enable_x64(traced and dtype == "float64"):
        if traced:
            each.append(count(compiled(job.function(dtype), arrays)))
        else:
            job.function(dtype)(*arrays)
            for program, (types, x64) in list(called.items()):
                with jax.enable_x64(x64):
                    each.append(count(compiled(program.jitted, types)))
    kernels, looped, temporaries, traffic = zip(*each, strict=True)
    largest = arrays[0 if arrays[-1].ndim == 1 else -1]  # for one fit, X
    unit = math.prod(largest.shape) * jax.numpy.dtype(dtype).itemsize
    return len(each), Counts(
        sum(kernels), sum(looped), max(temporaries) / unit, max(traffic) / unit
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(BUDGETS))
    names = parser.parse_args().jobs or BUDGETS
    if unknown := set(names) - set(BUDGETS):
        parser.error(f"There is no job {min(unknown)}.")
    ptxas = next(f for f in importlib.metadata.files("nvidia-cuda-nvcc") if f.name == "ptxas")
    os.environ["PATH"] = f"{ptxas.locate().parent}{os.pathsep}{os.environ['PATH']}"

    print(f"JAX {jax.__version__}, compiled for an H100. Budgets are in brackets.")
    print(f"{'':24}programs         kernels in loops     temporaries         traffic")
    within, dtypes = True, ("float32", "float64")
    with ProcessPoolExecutor(
        min(os.cpu_count(), 4), get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        futures = {(n, dtype): pool.submit(measure, n, dtype) for n in names for dtype in dtypes}
        for (name, dtype), future in futures.items():
            number, (kernels, looped, temporaries, traffic) = future.result()
            budget = BUDGETS[name][dtypes.index(dtype)]
            fits = all(a <= b for a, b in zip((kernels, temporaries, traffic), budget, strict=True))
            within &= fits
            print(
                f"{name:16}{dtype:8}{number:8}{kernels:9} ({budget[0]:4}){looped:9}"
                f"{temporaries:9.1f} ({budget[1]:4}){traffic:9.1f} ({budget[2]:4})"
                + "  OVER BUDGET"
                * (not fits),
                flush=True,
            )
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
