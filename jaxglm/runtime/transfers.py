"""How arrays reach a device, and how models are picked from those that are there.

A bus is far slower than a device's memory. So data crosses it once and in its smallest form, and is
converted on the other side. What is on a device stays there, and only indices are sent to it.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxglm.numerics.compiling import Device, jit
from jaxglm.numerics.packing import Deferred, Tree
from jaxglm.numerics.platforms import platform_of
from jaxglm.numerics.precision import holds_jax
from jaxglm.numerics.sizes import rounded_up

_BLOCK = 2**24  # elements of an array on disk that are read at a time


@partial(jit, static_argnums=1)
def _converted(array: Array, dtype: np.dtype) -> Array:
    return array.astype(dtype)


@partial(jit, static_argnums=(2, 3))
def _dense(cells: Array, values: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    flat = jnp.zeros(math.prod(shape), dtype)
    return flat.at[cells].set(values.astype(dtype), mode="drop").reshape(shape)


def sent(part: PyTree, dtype: np.dtype, device: Device | None = None) -> Array:
    """A NumPy array, or a SciPy matrix in rows, as a dense array of `dtype` on a device."""
    if not getattr(part, "has_canonical_format", True):
        (part := part.copy()).sum_duplicates()
    stored, size = part.dtype, math.prod(part.shape)
    if stored.itemsize > dtype.itemsize or jax.dtypes.canonicalize_dtype(stored) != stored:
        with np.errstate(over="ignore"):
            part = part.astype(stored := dtype)
    if hasattr(part, "indptr"):
        # A few lengths serve all chunks, since each has a program of its own.
        room = rounded_up(max(part.nnz, size // 32, 1))
        smaller = size < 2**31 and room * (4 + stored.itemsize) < size * stored.itemsize
        # A CPU has no bus, and SciPy scatters faster than XLA does there.
        if smaller and platform_of() != "cpu":
            cells, values = np.full(room, size, np.int32), np.zeros(room, stored)
            starts = np.arange(0, size, part.shape[1], dtype=np.int32)
            cells[: part.nnz] = starts.repeat(np.diff(part.indptr)) + part.indices[: part.nnz]
            values[: part.nnz] = part.data[: part.nnz]
            return _dense(*jax.device_put((cells, values), device), part.shape, dtype)
        part = part.toarray()
    there = jax.device_put(part, device)
    return there if stored == dtype else _converted(there, dtype)


def all_sent(tree: Tree) -> Tree:
    """`jax.device_put`, which takes time even for the leaves that are there already."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)


def sent_whole(array: PyTree, dtype: np.dtype) -> Array:
    """`sent`, for an array that may be on disk. The host holds one block of it at a time."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    if not isinstance(array, Deferred):
        return sent(array, dtype)
    n, whole = len(array), None
    step = min(max(_BLOCK // math.prod(array.shape[1:]), 1), n)
    # The last block overlaps the one before, so that all have one shape.
    for first in (*range(0, n - step, step), n - step):
        block = sent(array.as_stored(slice(first, first + step)), dtype)
        whole = jax.block_until_ready(put(whole, np.arange(first, first + step), block, n))
    assert whole is not None
    return whole


@jit
def _take(tree: Tree, index: Array) -> Tree:
    return jax.tree.map(lambda a: a.at[index].get(mode="promise_in_bounds"), tree)


def take(tree: Tree, index: int | np.ndarray) -> Tree:
    """Some models of arrays that are all on the host, or all on a device."""
    if not holds_jax(tree):
        return jax.tree.map(lambda a: a[index], tree)
    return _take(tree, jax.device_put(np.asarray(index, np.int32)))


@partial(jit, static_argnums=1)
def _empty(part: Tree, size: int) -> Tree:
    return jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), part)


@partial(jit, donates=True)
def _put(whole: Tree, index: Array, part: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a.at[index].set(b.astype(a.dtype), mode="drop"), whole, part)


def put(whole: Tree | None, index: np.ndarray, part: Tree, size: int) -> Tree:
    """Arrays of `size` models, with those at the sorted `index` overwritten by the first of `part`.

    That is done in place, so on a device `whole` may not be used again. None stands for new arrays.
    """
    count = len(index)
    if holds_jax(part):
        given = len(jax.tree.leaves(part)[0])
        if whole is None and count == given == size:
            return part
        index = np.pad(index, (0, given - count), constant_values=size).astype(np.int32)
        return _put(_empty(part, size) if whole is None else whole, jax.device_put(index), part)
    if whole is None:
        whole = jax.tree.map(lambda a: np.empty((size, *a.shape[1:]), a.dtype), part)
    where = as_slice(index)
    for leaf, values in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
        leaf[where] = values[:count]
    return whole  # pyright: ignore[reportReturnType]


def as_slice(index: np.ndarray) -> slice | np.ndarray:
    """Sorted, distinct indices as a slice if they are consecutive, which is far faster."""
    return slice(index[0], index[-1] + 1) if index[-1] - index[0] == len(index) - 1 else index
