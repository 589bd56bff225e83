"""How a batch is divided: the size of a chunk, and the threads that work on chunks.

A chunk that fits the cache is faster than one large batch, bounds the memory, and bounds the time
lost to a slow model, since a vmapped loop runs until its last member ends.
"""

import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.families.links import is_identity_on_theta
from jaxglm.numerics.packing import Deferred
from jaxglm.numerics.platforms import device_of, platform_of
from jaxglm.numerics.precision import in_this_context
from jaxglm.numerics.sizes import rounded_up
from jaxglm.runtime.memory import free_bytes
from jaxglm.runtime.threads import core_count
from jaxglm.runtime.transfers import as_slice

Index = slice | np.ndarray
"""The models of one chunk."""


def chunk_of(problem: Problem, cells: int, least: int = 1) -> int:
    """The chunk size, a power of two, for models that each need `cells` numbers: as many as fit a
    core's cache, or enough to fill an accelerator."""
    budget, most = 2**20, 2**9
    if platform_of(problem.X, problem.y) != "cpu":
        # A cell stands for about four numbers in flight, in each of two threads. The budget is
        # coarse, so that a little more or less free memory does not compile anew.
        room = min(free_bytes(device_of(problem.X, problem.y)) / 2 / (8 * 8), 2**28)
        budget, most = 8 ** int(math.log(max(room, 2**21), 8) + 1e-9), 2**16
    least = min(least, 2**25 // cells)
    return 1 << max(min(max(budget // cells, least), most).bit_length() - 1, 0)


def default_chunk_size(problem: Problem, shared_design: bool) -> int:
    """How many fits go together."""
    (n, p), m = problem.X.shape[-2:], problem.layout.predictors if problem.layout else 1
    width = problem.width if problem.cov is None else p
    square = 8 * p if problem.matrix_free else 4 * (width * m) ** 2 + 8 * (p - width) * m
    cells = 4 * n * m * m + square + (0 if shared_design else 2 * n * p * m * m)
    if not (problem.family.is_self_contained or is_identity_on_theta(problem.link)):
        cells += 4 * n * m * m  # for the search for θ at each mean
    # A shared design is read once a chunk, so even tall models gain from going together.
    return chunk_of(problem, cells, 2 * p if shared_design and problem.design is None else 1)


def rounded(chunk_size: int, models: int, mesh: Mesh | None = None) -> int:
    """The models in a chunk over all devices. A small batch is rounded up to a power of two, so
    that batches of similar sizes share a program."""
    devices = 1 if mesh is None else mesh.size
    return min(int(chunk_size), rounded_up(-(-models // devices))) * devices


def thread_count(arrays: tuple[object, ...], mesh: Mesh | None) -> int:
    """One thread for each core. For accelerators, one to compute while two read and transfer."""
    if mesh is not None and mesh.is_multi_process:
        return 1  # every process must start the same programs in the same order
    if mesh is not None or platform_of(*arrays) != "cpu":
        return 3
    # One more keeps the cores busy while a chunk is being read.
    return core_count() + any(isinstance(array, Deferred) for array in arrays)


def in_threads(
    start: Callable[[Index], PyTree],
    wait: Callable[[PyTree], PyTree],
    models: np.ndarray,
    chunk_size: int,
    threads: int,
) -> Generator[PyTree]:
    """`wait(start(index))` for each chunk of the sorted `models`, in order.

    Every chunk has the same size, so that there is one program: the last repeats its models.
    """

    def begin(first: int) -> PyTree:
        chunk = models[first : first + chunk_size]
        return start(as_slice(chunk) if len(chunk) == chunk_size else np.resize(chunk, chunk_size))

    # The first chunk compiles, and starts here so that only one thread does.
    started = begin(0)
    if len(models) <= chunk_size:
        yield wait(started)
        return
    pool = ThreadPoolExecutor(threads, "jaxglm")
    try:
        # Only a few chunks are under way at a time, which bounds the memory and the wait to stop.
        pending = deque([pool.submit(in_this_context(wait), started)])
        task = in_this_context(lambda first: wait(begin(first)))
        del started
        for first in range(chunk_size, len(models), chunk_size):
            pending.append(pool.submit(task, first))
            if len(pending) > 8 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
