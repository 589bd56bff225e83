"""The one batch engine: run a function of one model over many, a chunk at a time.

A chunk that fits the cache is faster than one large batch, bounds the memory, and bounds the time
lost to a slow model, since a vmapped loop runs until its last member ends.
"""

import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree
from tqdm.auto import tqdm

from jaxglm.estimation.problem import Problem
from jaxglm.numerics.packing import Deferred, Packed
from jaxglm.numerics.precision import default_device, in_this_context
from jaxglm.runtime.devices import split
from jaxglm.runtime.memory import free_bytes
from jaxglm.runtime.threads import core_count

_PATIENCE = 10  # seconds before a progress bar appears unasked: longer than compiling takes
MODELS = "jaxglm_models"
"""The name of the `vmap` axis that runs over a chunk."""


def over_models(
    fn: Callable[[Packed[Problem]], PyTree], packed: Packed[Problem], varies: tuple[bool, ...]
) -> PyTree:
    """`fn` mapped over the leaves that vary."""
    axes = [0 if own else None for own in varies]
    return jax.vmap(lambda *leaves: fn(packed.holding(leaves)), axes, axis_name=MODELS)(
        *packed.leaves
    )


def _device(problem: Problem) -> Any:
    """Where a problem's data is, or will be sent."""
    for array in (problem.X, problem.y):
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            return array.addressable_shards[0].device
    chosen = default_device()
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def chunk_of(problem: Problem, cells: int, least: int = 1) -> int:
    """A power of two of models that each take this many cells: what a core's cache holds, or
    enough to fill an accelerator."""
    budget, most, device = 2**20, 2**11, _device(problem)
    if device.platform != "cpu":
        # A cell stands for about four numbers in flight, in each of two threads. The budget is
        # coarse, so that a little more or less free memory does not compile anew.
        room = min(free_bytes(device) / 2 / (8 * 8), 2**28)
        budget, most = 8 ** int(math.log(max(room, 2**21), 8) + 1e-9), 2**16
    least = min(least, 2**25 // cells)
    return 1 << max(min(max(budget // cells, least), most).bit_length() - 1, 0)


def default_chunk_size(problem: Problem, shared_design: bool) -> int:
    """How many fits go together."""
    (n, p), m = problem.X.shape[-2:], problem.layout.predictors if problem.layout else 1
    square = 8 * p if problem.matrix_free else 4 * (p * m) ** 2
    cells = 4 * n * m * m + square + (0 if shared_design else 2 * n * p * m * m)
    # A shared design is read once a chunk, so even tall models gain from going together.
    return chunk_of(problem, cells, 2 * p if shared_design else 1)


def thread_count(problem: Problem, mesh: Mesh | None = None) -> int:
    """One thread for each core. For accelerators, one to compute while two read and transfer."""
    if mesh is not None and mesh.is_multi_process:
        return 1  # every process must start the same programs in the same order
    if mesh is not None or _device(problem).platform != "cpu":
        return 3
    # One more keeps the cores busy while a chunk is being read.
    return core_count() + any(isinstance(a, Deferred) for a in (problem.X, problem.y))


def read_chunk(array: Any, index: np.ndarray | slice, dtype: np.dtype, mesh: Mesh | None) -> Any:
    """Some models of an array, in a dtype, and divided among any devices."""
    if mesh is not None:
        models = np.arange(index.start, index.stop) if isinstance(index, slice) else index
        shape = (len(models), *array.shape[1:])
        return split(
            mesh, shape, lambda part: np.asarray(read_chunk(array, models[part], dtype, None))
        )
    with np.errstate(over="ignore"):
        return array[index].astype(dtype, copy=False)


def run_chunks(
    kernel: Callable[[np.ndarray | slice], PyTree],
    models: np.ndarray,
    chunk_size: int,
    threads: int,
) -> Generator[tuple[np.ndarray, PyTree]]:
    """Each chunk of the sorted `models` in turn, with what `kernel` makes of it, as NumPy.

    Every chunk has the same size, so that there is one program: the last repeats its models.
    """

    def work(chunk: np.ndarray) -> tuple[np.ndarray, PyTree]:
        whole = len(chunk) == chunk_size and chunk[-1] - chunk[0] == chunk_size - 1
        found = kernel(slice(chunk[0], chunk[-1] + 1) if whole else np.resize(chunk, chunk_size))
        return chunk, jax.tree.map(lambda leaf: leaf[: len(chunk)], jax.device_get(found))

    chunks = [models[first : first + chunk_size] for first in range(0, len(models), chunk_size)]
    # The first chunk compiles, and runs here so that only one thread does.
    yield from map(work, chunks[:1])
    pool = ThreadPoolExecutor(threads, "jaxglm")
    try:
        # Only a few chunks are under way at a time, which bounds the memory and the wait to stop.
        pending, task = deque(), in_this_context(work)
        for chunk in chunks[1:]:
            pending.append(pool.submit(task, chunk))
            if len(pending) > 8 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Results:
    """The latest of what a kernel has found for each of `size` models."""

    def __init__(self, size: int, tree: PyTree = None):
        self.size, self.tree = size, tree

    def store(self, models: np.ndarray, found: PyTree) -> None:
        if self.tree is None:
            self.tree = jax.tree.map(lambda a: np.empty((self.size, *a.shape[1:]), a.dtype), found)
        # The models are sorted, and a slice is several times faster than an index.
        run = models[-1] - models[0] == len(models) - 1
        index = slice(models[0], models[-1] + 1) if run else models
        for whole, part in zip(jax.tree.leaves(self.tree), jax.tree.leaves(found), strict=True):
            whole[index] = part


def collect(
    kernel: Callable[[Any], PyTree],
    models: np.ndarray,
    chunk_size: int,
    threads: int,
    results: Results,
    notify: Callable[[PyTree, np.ndarray], Any] | None = None,
) -> None:
    """Run a kernel over the sorted `models`, and store what it finds."""
    with closing(run_chunks(kernel, models, chunk_size, threads)) as chunks:
        for chunk, found in chunks:
            results.store(chunk, found)
            if notify is not None:
                notify(found, chunk)


def progress_bar(total: int, unit: str, progress: bool | None) -> tqdm:
    return tqdm(
        total=total, unit=unit, disable=progress is False, delay=0 if progress else _PATIENCE
    )


def filled(leaf: Any, spare: int) -> Any:
    """An array with its last model repeated, to no effect on any derivative."""
    if not spare:
        return leaf
    return jnp.concatenate([leaf, jnp.repeat(jax.lax.stop_gradient(leaf[-1:]), spare, axis=0)])


def scan_chunks(
    fn: Callable[[Packed[Problem]], PyTree],
    packed: Packed[Problem],
    varies: tuple[bool, ...],
    chunk_size: int,
) -> PyTree:
    """The same division into chunks inside one traced program."""
    own = [leaf for leaf, flag in zip(packed.leaves, varies, strict=True) if flag]
    size = len(own[0])
    if size <= chunk_size:
        return over_models(fn, packed, varies)
    # Padding copies the data, so a somewhat smaller chunk that divides the batch is better.
    fewest = -(-size // chunk_size)
    count = next((k for k in range(fewest, 2 * fewest + 1) if size % k == 0), fewest)
    chunk_size = -(-size // count)

    def divided(leaf: Any) -> Any:
        return filled(leaf, count * chunk_size - size).reshape(count, chunk_size, *leaf.shape[1:])

    def work(chunk: list[Any]) -> PyTree:
        parts = iter(chunk)
        leaves = (
            next(parts) if flag else leaf for leaf, flag in zip(packed.leaves, varies, strict=True)
        )
        return over_models(fn, packed.holding(leaves), varies)

    found = jax.lax.map(work, [divided(leaf) for leaf in own])
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], found)
