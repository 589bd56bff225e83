"""Fit on the devices of several processes, on one host or many.

Start one process on each host, all with the same data or the same file:

    python examples/multi_host.py --coordinator HOST:PORT --processes 2 --rank 0
    python examples/multi_host.py --coordinator HOST:PORT --processes 2 --rank 1

`--local 2` tries that on this machine, with two simulated CPU devices in each process.
"""

import argparse
import os
import socket
import subprocess
import sys

import jax
import numpy as np

import jaxglm as jg


def launch(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, "--coordinator", address, "--processes", str(count)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    workers = [
        subprocess.Popen([*command, "--rank", str(k)], env=environment) for k in range(count)
    ]
    try:
        return max(abs(worker.wait(600)) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def work():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(1001), rng.normal(size=(1001, 3))])
    Y = rng.poisson(np.exp(rng.normal(0, 0.3, (1003, 4)) @ X.T))

    # Every process makes the same calls, reads only its own part, and gets the whole result.
    fits = jg.fit_many(X, Y, jg.Poisson(), devices=jax.devices())  # the models are divided
    fit = jg.fit(X, Y[0], jg.Poisson(), devices=jax.devices())  # the rows are

    alone = jg.fit_many(X, Y, jg.Poisson())
    print(
        f"Process {jax.process_index()} has {jax.local_device_count()} of {jax.device_count()} "
        f"devices. From one device's, the batch's coefficients differ by "
        f"{np.abs(fits.coef - alone.coef).max():.0e}, and the single fit's differ by "
        f"{np.abs(fit.coef - alone.coef[0]).max():.0e}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--local", type=int, metavar="PROCESSES")
    parser.add_argument("--coordinator", help="the address of rank 0; Slurm and TPU pods need none")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--rank", type=int)
    options = parser.parse_args()
    if options.local:
        return launch(options.local)
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.rank,
        coordinator_bind_address=options.coordinator,
    )
    return work()


if __name__ == "__main__":
    sys.exit(main())
