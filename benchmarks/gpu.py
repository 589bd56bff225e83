"""The most that nine minutes on a GPU can tell: timings, checked against the CPU, then the cases.

    pip install ".[cuda,test]" && python benchmarks/gpu.py FOLDER

Each job has a process of its own. A wave of them compile side by side, and are then timed one at a
time while the rest wait. The time that is left goes to the case files. Every line is written to
FOLDER as soon as it is known, so a run that is cut short loses nothing.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import jax
import numpy as np
from gpu_jobs import JOBS

# The most wanted come first. The others run in float64 from the host, and in float32 otherwise.
FIRST = [
    *[(name, "float32") for name in ("poisson-jit", "poisson-device", "plain-newton", "glmax")],
    *[(name, "float64") for name in ("poisson-host", "nb", "poisson-jit", "glmax")],
    ("poisson-host", "float32"),
]
CHECKED = 128  # models
AGREEMENT = 0.02  # in standard errors, or where there are none in tenths of the largest estimate
TIMINGS = 0.6  # their greatest share of the time
WAVE = 12  # jobs that hold the card's memory at once


def planned():
    rest = [name for name in JOBS if name not in dict(FIRST)]
    tasks = FIRST + [
        (name, "float64" if JOBS[name].where == "host" else "float32") for name in rest
    ]
    return [task for task in tasks if task[0] != "glmax" or importlib.util.find_spec("glmax")]


def placed(job, dtype, **size):
    """A job's call with its arguments in place, and how many models it has."""
    jax.config.update("jax_enable_x64", job.where != "host" and dtype == "float64")
    arrays, models = job.arrays(dtype, **size)
    arrays = arrays if job.where == "host" else jax.block_until_ready(jax.device_put(arrays))
    function = job.function(dtype)
    return lambda: jax.block_until_ready(function(*arrays)), models


def on_cpu(pipe, name):
    """Sends the answer for the first models, in float64."""
    call, _ = placed(JOBS[JOBS[name].like or name], "float64", models=CHECKED)
    pipe.send(jax.device_get(call()[:2]))


def on_card(pipe, name, dtype, small):
    """Says that it has compiled; and once it is given the CPU's answer, sends its figures."""
    job = JOBS[name]
    copies = 1 if small else job.copies
    call, models = placed(job, dtype, models=CHECKED if small else None, copies=copies)

    def timed():
        start = time.perf_counter()
        answer = call()
        return time.perf_counter() - start, answer

    first, answer = timed()
    pipe.send(None)
    want, times = pipe.recv(), []
    while len(times) < 7 and sum(times) < 1.5:
        seconds, answer = timed()
        times.append(seconds)
    # The first copy of the models, and the last, which is in another chunk.
    spans = [slice(k, k + len(want[0])) for k in (0, models - models // copies)]
    gap = max(difference(jax.tree.map(lambda a, s=s: a[s], answer[:2]), want) for s in spans)
    figures = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "models": models}
    pipe.send(figures | {"first": first, "later": float(np.median(times)), "difference": gap})


def difference(got, want):
    """The largest, in the units of `AGREEMENT`. It is infinite if different numbers are missing."""
    (estimates, errors), (expected, scale) = jax.device_get(got), want
    if scale is not None:
        # A diverging coefficient has no error, and its value means nothing.
        estimates = np.where(np.isnan(errors), np.nan, [estimates, errors])
        expected = np.where(np.isnan(scale), np.nan, [expected, scale])
    known = np.isfinite(expected)
    if not known.any() or np.any(np.isfinite(estimates) != known):
        return float("inf")
    scale = np.max(np.abs(expected[known])) / 10 if scale is None else scale
    return float(np.max((np.abs(estimates - expected) / scale)[known]))


def _child(pipe, platform, work, *arguments):
    warnings.simplefilter("ignore")
    jax.config.update("jax_platforms", platform)
    try:
        work(pipe, *arguments)
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()[-1500:]))


class Process:
    """A function in a new process that has one back end, with a pipe to it."""

    def __init__(self, platform, work, *arguments):
        context = get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_child, args=(theirs, platform, work, *arguments))
        self.process.start()
        theirs.close()

    def receive(self, deadline):
        """Its next message. If that is an error or does not come, the process is ended."""
        try:
            ready = self.pipe.poll(max(deadline - time.monotonic(), 0))
            message = self.pipe.recv() if ready else RuntimeError("It ran out of time.")
        except EOFError:
            message = RuntimeError("Its process died.")
        if isinstance(message, RuntimeError):
            self.process.kill()
        return message


@contextmanager
def ending(processes):
    try:
        yield
    finally:
        for each in processes:
            each.process.kill()
            each.process.join()


def wave(tasks, options, deadline):
    """Yields each task with its figures, or with an error."""
    cards = [Process(options.platform, on_card, *task, options.small) for task in tasks]
    cpus = {name: Process("cpu", on_cpu, name) for name in dict(tasks)}
    with ending([*cards, *cpus.values()]):
        # One job that is slow to compile must leave the others time to run.
        compiled = deadline - min(3 * len(tasks), (deadline - time.monotonic()) / 4)
        wanted = {name: cpu.receive(compiled) for name, cpu in cpus.items()}
        failures = [card.receive(compiled) for card in cards]
        for task, card, failure in zip(tasks, cards, failures, strict=True):
            result = failure or wanted[task[0]]
            with ending([card]):
                if not isinstance(result, RuntimeError):
                    card.pipe.send(result)
                    result = card.receive(min(deadline, time.monotonic() + 40))
            yield task, result


def timings(tasks, options, deadline):
    """Whether every job ran and agreed with the CPU."""
    good, size = True, min(WAVE, os.cpu_count())
    with (options.folder / "timings.jsonl").open("w", buffering=1) as log:
        for first in range(0, len(tasks), size):
            for (name, dtype), result in wave(tasks[first : first + size], options, deadline):
                if isinstance(result, RuntimeError):
                    result, line = {"error": str(result)}, f"FAILED\n{result}"
                else:
                    line = (
                        f"first {result['first']:5.1f} s, later {1e3 * result['later']:8.2f} ms, "
                        f"{result['models'] / result['later']:11,.0f} a second, "
                        f"difference {result['difference']:.0e}, {result['device']}"
                    )
                agrees = result.get("difference", np.inf) < AGREEMENT
                good &= agrees
                print(
                    json.dumps({"job": name, "dtype": dtype, "agrees": agrees} | result), file=log
                )
                wrong = "  DISAGREES" * (not agrees and "error" not in result)
                print(f"{name:16}{dtype:9}{line}{wrong}", flush=True)
    return good


def cases(options, deadline):
    """Whether some cases ran before the time was up, and none failed."""
    log, workers = options.folder / "cases.txt", str(min(WAVE, os.cpu_count()))
    command = [sys.executable, "-u", "-m", "pytest", "tests/test_cases.py", "-vv", "-m", ""]
    command += ["-n", workers, "--maxprocesses", workers, "--dist", "load"]
    # With XLA_FLAGS set, the tests leave the compiler's optimisation on.
    environment = {"XLA_FLAGS": ""} | os.environ | {"JAX_PLATFORMS": options.platform}
    with log.open("w") as out:
        where = {"cwd": Path(__file__).parents[1], "env": environment, "start_new_session": True}
        tests = subprocess.Popen(command, stdout=out, stderr=subprocess.STDOUT, **where)
        try:
            with suppress(subprocess.TimeoutExpired):
                tests.wait(max(deadline - 15 - time.monotonic(), 0))
            if not (finished := tests.poll() is not None):
                tests.send_signal(signal.SIGINT)  # so that it reports on the failures so far
                with suppress(subprocess.TimeoutExpired):
                    tests.wait(12)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)
    text = log.read_text()
    passed, failed = text.count("] PASSED"), text.count("] FAILED") + text.count("] ERROR")
    rest = "" if finished else " The time ran out before the rest."
    print(f"Cases: {passed} passed and {failed} failed.{rest} See {log}.")
    return passed > 0 and failed == 0


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--seconds", type=float, default=520, help="the limit for the whole run")
    parser.add_argument("--only", nargs="+", choices=[*JOBS, "cases"], default=[*JOBS, "cases"])
    parser.add_argument("--platform", default="cuda", help="as in JAX_PLATFORMS")
    parser.add_argument("--small", action="store_true", help=f"only {CHECKED} models in each job")
    options = parser.parse_args()
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAXGLM_CACHE_DIR": ""}
    probe = [sys.executable, "-c", "import jax; jax.devices()"]
    tried = subprocess.run(
        probe, env=os.environ | {"JAX_PLATFORMS": options.platform}, capture_output=True, text=True
    )
    if tried.returncode:
        advice = "Without a card, try --platform cpu --small."
        parser.error(
            f"JAX cannot use {options.platform}: {tried.stderr.splitlines()[-1]}. {advice}"
        )
    options.folder.mkdir(parents=True, exist_ok=True)

    tasks, tested = [task for task in planned() if task[0] in options.only], "cases" in options.only
    good = timings(tasks, options, start + options.seconds * (TIMINGS if tested else 1))
    del os.environ["JAXGLM_CACHE_DIR"]  # the tests share a new cache among their workers
    good &= not tested or cases(options, start + options.seconds)
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
