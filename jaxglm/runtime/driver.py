"""The one driver: it runs a kernel, a pure function of one model, on one model or on a batch.

Under a JAX transform a batch is one program that loops over chunks. Otherwise the host reads each
chunk, hands it to a thread, and collects the results: in NumPy for host data, and on the device for
JAX arrays. A method looks like this:

    with running(placement):
        results = run(kernel, PlacedBatch(batch, placement), *shared, chunk_size=size)
    return delivered(results, placement)
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.numerics.compiling import Device, default_device, host_jit, jit
from jaxglm.numerics.packing import Deferred, Joined, Packed
from jaxglm.numerics.platforms import device_of
from jaxglm.numerics.precision import evaluating, is_resident
from jaxglm.runtime.arguments import cast
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.chunks import Index, in_threads, rounded, thread_count
from jaxglm.runtime.devices import by_model, copied, home_of, on_each, split
from jaxglm.runtime.transfers import all_sent, put, sent, take

Result = TypeVar("Result")
Kernel = Callable[..., Result]
"""It is part of the key of a compiled program, so define it once, at the top level of a module."""
Each = Callable[[PyTree, int], object]
"""What shows progress. It is given each chunk's results, and how many of its models count."""
MODELS = "jaxglm_models"
"""The name of the `vmap` axis that runs over a chunk."""


class Chunked(Protocol):
    """A batch as the driver reads it."""

    @property
    def placement(self) -> Placement: ...
    @property
    def mesh(self) -> Mesh | None: ...
    @property
    def arrays(self) -> tuple[object, ...]:
        """Its arrays as they were given, which may be on disk."""
        ...

    @property
    def fewest(self) -> int:
        """The size up to which it is rounded if it is shorter."""
        ...

    def __len__(self) -> int: ...
    def read(self, index: Index) -> Batch:
        """Some of its models, as a compiled program takes them."""
        ...


class PlacedBatch:
    """A batch of problems, read in the placement's dtype and divided among any devices.

    What the models share is converted and sent once. The rest stays as it is until it is read.
    """

    def __init__(
        self, batch: Batch[Problem], placement: Placement, mesh: Mesh | None = None, fewest: int = 1
    ):
        self.batch, self.placement, self.mesh = batch, placement, mesh
        self.arrays, self.fewest = batch.packed.leaves, fewest
        if placement.traced:
            return
        self.first = cast(batch.take(0).unpack(), placement)
        pairs = zip(self.first.leaves, batch.varies, strict=True)
        self._sent = copied(mesh, [None if own else leaf for leaf, own in pairs])
        if placement.origin == Origin.DEVICE:
            self.first = all_sent(self.first)

    def __len__(self) -> int:
        return self.batch.size

    def read(self, index: Index) -> Batch[Problem]:
        batch = self.batch
        if self.placement.traced:
            return Batch(cast(batch.packed.unpack(), self.placement), batch.varies)
        dtypes = [a.dtype for a, own in zip(self.first.leaves, batch.varies, strict=True) if own]
        chunk = iter(read_chunk(batch.own, dtypes, index, self.mesh))
        leaves = (next(chunk) if shared is None else shared for shared in self._sent)
        return Batch(self.first.holding(leaves), batch.varies)

    def sharing(self, **arguments: object) -> "PlacedBatch":
        """The batch with other values of some arguments that the models share."""
        batch = self.batch.sharing(**arguments)
        return PlacedBatch(batch, self.placement, self.mesh, self.fewest)


class Beside:
    """A batch in which each model is a pair: its problem, and its part of `values`.

    Those arrays have a row for each of the sorted `models`, and no other model is read.
    """

    def __init__(self, batch: PlacedBatch, models: np.ndarray, values: PyTree):
        self._batch, self._models, self._values = batch, models, values
        self.placement, self.mesh = batch.placement, batch.mesh
        self.arrays, self.fewest = batch.arrays, batch.fewest

    def __len__(self) -> int:
        return len(self._batch)

    def read(self, index: Index) -> Batch[tuple[Problem, PyTree]]:
        rows = np.searchsorted(self._models, np.r_[index])
        chunk, own = self._batch.read(index), take(self._values, rows)
        varies = (*chunk.varies, *[True] * len(jax.tree.leaves(own)))
        return Batch(Packed.of((chunk.packed.unpack(), own)), varies)


def models_of(array: Array, index: Index) -> Array:
    """Some models of an array that is on a device."""
    whole = isinstance(index, slice) and index.stop - index.start == len(array)
    return array if whole else take(array, np.r_[index])


def read_chunk(
    arrays: list[PyTree], dtypes: list[np.dtype], index: Index, mesh: Mesh | None
) -> list[Array]:
    """Some models of each array, in its dtype, on the device or divided among several."""

    def stored(array: PyTree, index: Index) -> PyTree:
        part = array.as_stored(index) if isinstance(array, Deferred) else array[index]
        return part if hasattr(part, "indptr") else np.asarray(part)

    def read(array: PyTree, dtype: np.dtype) -> Array:
        if is_resident(array) and not (mesh is not None and mesh.is_multi_process):
            part = models_of(array, index).astype(dtype)
            return part if mesh is None else jax.device_put(part, by_model(mesh))
        if mesh is None:
            return sent(stored(array, index), dtype)
        shape = (len(models := np.r_[index]), *array.shape[1:])
        return split(mesh, shape, dtype, lambda part: stored(array, models[part]))

    return list(map(read, arrays, dtypes))


def running(placement: Placement, *inputs: object) -> AbstractContextManager[None]:
    """The context for all the functions below, in which concrete data are computed at once, and
    whatever is sent goes to the device of the `inputs`."""
    if placement.origin == Origin.DEVICE and (device := device_of(*inputs)) != default_device():
        return _evaluating_on(device, placement.dtype)
    return nullcontext() if placement.traced else evaluating(placement.dtype)


@contextmanager
def _evaluating_on(device: Device, dtype: np.dtype) -> Iterator[None]:
    with evaluating(dtype), jax.default_device(device):
        yield


def delivered(results: Result, placement: Placement, *inputs: object) -> Result:
    """A batch's results as JAX arrays, beside its `inputs`, if it came from JAX arrays."""
    if placement.origin != Origin.DEVICE:
        return results
    with evaluating(placement.dtype):
        return jax.device_put(results, home_of(*inputs))


def run_one(kernel: Kernel[Result], model: Packed, placement: Placement, *shared: object) -> Result:
    """`kernel(model, *shared)`, as NumPy if the model is host data."""
    on_host, program = placement.origin == Origin.HOST, _one_traced if placement.traced else _one
    arguments = model, Packed.of(shared) if shared else None
    # What is left on the host is meant to be sent, and `device_put` would slow a small fit.
    meant = placement.origin == Origin.DEVICE
    with jax.transfer_guard_host_to_device("allow") if meant else nullcontext():
        results = program(kernel, on_host, *arguments)
    return results.on_host() if on_host else results


def precompile_one(kernel: Kernel, model: Packed, placement: Placement, *shared: object) -> None:
    """Begin to compile the program that `run_one` will need. Of `shared`, the shapes suffice."""
    _one.prepare(kernel, placement.origin == Origin.HOST, model, Packed.of(shared))


def run(
    kernel: Kernel[Result],
    batch: Chunked,
    *shared: object,
    chunk_size: int,
    each: Each | None = None,
) -> Result:
    """`kernel(model, *shared)` for each model, stacked. `chunk_size` counts one device's models.

    Whatever in `shared` is not an array or a float is static.
    """
    return run_each(kernel, batch, [shared], chunk_size, each)[0]


def run_each(
    kernel: Kernel[Result],
    batch: Chunked,
    variants: list[tuple],
    chunk_size: int,
    each: Each | None,
) -> list[Result]:
    """`run` for each of several tuples of shared arguments, from one reading of the batch."""
    if not batch.placement.traced:
        return _collect(kernel, batch, variants, np.arange(len(batch)), chunk_size, each, [])
    whole, mesh = batch.read(slice(None)), batch.mesh
    return [run_whole(kernel, whole, shared, chunk_size, mesh) for shared in variants]


def run_some(
    kernel: Kernel[Result], batch: Chunked, models: np.ndarray, *shared: object, chunk_size: int
) -> Result:
    """`run` on the host for the sorted `models` alone, by the program that serves them all."""
    return _collect(kernel, batch, [shared], models, chunk_size, None, [])[0]


def rerun(
    kernel: Kernel[Result],
    batch: Chunked,
    results: Result,
    models: np.ndarray,
    *shared: object,
    chunk_size: int,
    each: Each,
) -> Result:
    """A later pass, which overwrites the `results` of the sorted `models` and returns them all.

    On a device, the arrays that were given may not be used again.
    """
    if not len(models):
        return results
    return _collect(kernel, batch, [shared], models, chunk_size, each, [results])[0]


def run_whole(
    kernel: Kernel[Result], batch: Batch, shared: tuple, chunk_size: int, mesh: Mesh | None = None
) -> Result:
    """`run` as one program, as it is under a transform. The results stay on the device."""
    return _many_traced(kernel, mesh, int(chunk_size), batch, Packed.of(shared))


def precompile(kernel: Kernel, batch: Chunked, *shared: object, chunk_size: int) -> None:
    """Begin to compile the program that `run` will need. Of `shared`, the shapes suffice."""
    chunk = batch.read(np.zeros(_chunk_size(batch, chunk_size), int))
    _many.prepare(kernel, batch.mesh, None, chunk, Packed.of(shared))


def _chunk_size(batch: Chunked, most: int) -> int:
    return rounded(most, max(len(batch), batch.fewest), batch.mesh)


def _collect(
    kernel: Kernel[Result],
    batch: Chunked,
    variants: list[tuple],
    models: np.ndarray,
    chunk_size: int,
    each: Each | None,
    results: list[Result],
) -> list[Result]:
    """The host's loop over chunks. It fills the `results` of a whole batch or, if that is empty,
    returns those of the `models` alone."""
    mesh, alone = batch.mesh, not results
    arguments = copied(mesh, [Packed.of(shared) for shared in variants])

    def start(index: Index) -> list[Result]:
        chunk = batch.read(index)
        return [_many(kernel, mesh, None, chunk, shared) for shared in arguments]

    def wait(parts: list[Result]) -> list[Result]:
        if batch.placement.origin == Origin.HOST or (mesh is not None and mesh.is_multi_process):
            return jax.device_get(parts)
        home = None if mesh is None else home_of(*batch.arrays) or default_device()
        return jax.block_until_ready(parts if home is None else jax.device_put(parts, home))

    size, threads = _chunk_size(batch, chunk_size), thread_count(batch.arrays, mesh)
    places, total = (np.arange(len(models)), len(models)) if alone else (models, len(batch))
    wholes: list[PyTree] = results or [None] * len(variants)
    with closing(in_threads(start, wait, models, size, threads)) as chunks:
        for first, parts in zip(range(0, len(models), size), chunks, strict=True):
            index = places[first : first + size]
            for k, part in enumerate(parts):
                if each is not None:
                    each(part, len(index))
                wholes[k] = put(wholes[k], index, part, total)
    return wholes


def _one_model(kernel: Kernel, joined: bool, model: Packed, shared: Packed | None) -> PyTree:
    results = kernel(model.unpack(), *(shared.unpack() if shared else ()))
    return Joined.of(results) if joined else results


def _many_models(
    kernel: Kernel, mesh: Mesh | None, chunk_size: int | None, batch: Batch, shared: Packed
) -> PyTree:
    """`shard_map` over any devices, then `lax.map` over any chunks, then `vmap`."""
    size, axes = batch.size, [0 if own else None for own in batch.varies]
    if mesh is not None:
        even = batch.map(lambda a: _filled(a, size + -size % mesh.size))
        specs = jax.tree.map(lambda _: jax.P(), even).map(lambda _: jax.P(*mesh.axis_names))
        each = partial(_many_models, kernel, None, chunk_size)
        return jax.tree.map(lambda a: a[:size], on_each(mesh, each, (specs, jax.P()), even, shared))

    def one(*leaves: Array) -> PyTree:
        return _one_model(kernel, False, batch.packed.holding(leaves), shared)

    if chunk_size is None or size <= chunk_size:
        return jax.vmap(one, axes, axis_name=MODELS)(*batch.packed.leaves)
    # Padding copies the data, so a somewhat smaller chunk that divides the batch is better.
    fewest = -(-size // chunk_size)
    count = next((k for k in range(fewest, 2 * fewest + 1) if size % k == 0), fewest)
    total = size + -size % count

    def step(chunk: list[Array]) -> PyTree:
        parts = iter(chunk)
        return _many_models(kernel, None, None, batch.map(lambda _: next(parts)), shared)

    chunks = [_filled(a, total).reshape(count, total // count, *a.shape[1:]) for a in batch.own]
    return jax.tree.map(lambda a: a.reshape(total, *a.shape[2:])[:size], jax.lax.map(step, chunks))


def _filled(leaf: Array, size: int) -> Array:
    """An array with its last model repeated up to `size`, to no effect on any derivative."""
    if not (spare := size - len(leaf)):
        return leaf
    return jnp.concatenate([leaf, jnp.repeat(jax.lax.stop_gradient(leaf[-1:]), spare, axis=0)])


# Every kernel is compiled as one of these programs.
_one, _one_traced = host_jit(_one_model, (0, 1)), jit(_one_model, (0, 1))
_many, _many_traced = host_jit(_many_models, (0, 1, 2)), jit(_many_models, (0, 1, 2))
