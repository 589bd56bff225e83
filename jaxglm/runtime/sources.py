"""Arrays that are read a part at a time: on disk, lazy or sparse."""

import contextlib
import copy
import math
import mmap
import threading
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxglm.designs.coded import Codes
from jaxglm.numerics.packing import Deferred
from jaxglm.numerics.sizes import aligned_zeros
from jaxglm.runtime.memory import refuse_bytes

_NEIGHBOURS = 2**22  # bytes
# One lock for all sources, since a library such as netCDF's is unsafe even across files.
_READING = threading.RLock()


def is_sliceable(value: Any) -> bool:
    """Whether an array had better not be read whole."""
    if isinstance(value, np.memmap) or hasattr(value, "tocsr"):
        return True
    # pandas has its own markers for missing values, and slices by label.
    if isinstance(value, np.ndarray | np.generic | jax.Array | Deferred) or hasattr(value, "isna"):
        return False
    described = hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)
    return described and hasattr(value, "__getitem__") and len(value.shape) > 0


class Source(Deferred):
    """Anything with a `shape`, a `dtype` and slices, indexed along one axis, which comes first.

    Unless it is known to be `thread_safe`, it is read by one thread at a time.
    """

    def __init__(self, name: str, array: Any, axis: int = 0, thread_safe: bool = False):
        self.name, self.axis = name, axis % len(array.shape)
        self.dtype = np.dtype(array.dtype).newbyteorder("=")
        self.sparse, self.origin = hasattr(array, "tocsr"), 0
        self.array: Any = (array.tocsc() if self.axis else array.tocsr()) if self.sparse else array
        self.thread_safe = thread_safe or self.sparse or isinstance(self.array, np.memmap)
        if not all(isinstance(size, int | np.integer) for size in array.shape):
            raise ValueError(
                f"{name} must have a known shape; got {array.shape}. "
                "For a dask array, call compute_chunk_sizes() first."
            )
        shape = [int(size) for size in array.shape]
        self.shape = (shape.pop(self.axis), *shape)
        if self.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, not {self.dtype}.")

    @property
    def widest_row(self) -> int:
        """The most entries that are stored in one row."""
        return int(np.diff(self.array.indptr).max(initial=0)) if self.sparse else self.shape[-1]

    def along(self, axis: int) -> "Source":
        return Source(self.name, self.array, axis, self.thread_safe)

    def part(self, span: slice) -> "Source":
        """The indices in `span`, still unread."""
        part = copy.copy(self)
        part.origin += span.start
        part.shape = (span.stop - span.start, *self.shape[1:])
        return part

    def refuse_if_too_large(self, dtype: DTypeLike) -> None:
        refuse_bytes(
            math.prod(self.shape) * np.dtype(dtype).itemsize,
            f"{self.name}, which this call must read whole,",
            "The manual's page on scaling lists what is read a part at a time.",
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        self.refuse_if_too_large(dtype or self.dtype)
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        if isinstance(index, int | np.integer):
            return self[index : index + 1][0]
        return _dense(self.as_stored(index))

    def as_stored(self, index: slice | np.ndarray) -> Any:
        if isinstance(index, slice):
            return self._read(*index.indices(self.shape[0])[:2])
        # Slices are all that every source has, so scattered indices are read as runs.
        distinct, inverse = np.unique(index, return_inverse=True)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        parts = [self._read(run[0], run[-1] + 1) for run in runs]
        if not all(map(_is_scipy, parts)):
            return np.concatenate([_dense(part) for part in parts])[inverse]
        from scipy.sparse import vstack  # SciPy is slow to import.

        return vstack(parts, "csr")[inverse]

    def stored(self, first: int, end: int) -> Any:
        """A part with its axes as the source has them. It is sparse if the whole source is."""
        part = self._slice(first, end)
        return part if self.sparse else _dense(part)

    def _slice(self, first: int, end: int) -> Any:
        first, end = self.origin + int(first), self.origin + int(end)
        index = (*[slice(None)] * self.axis, slice(first, end)) if self.axis else slice(first, end)
        shape = (*self.shape[1 : self.axis + 1], end - first, *self.shape[self.axis + 1 :])
        try:
            with contextlib.nullcontext() if self.thread_safe else _READING:
                part = self.array[index]
                part = part if _is_scipy(part) else _loaded(part)
            if part.shape != shape:
                raise ValueError(f"the slice has shape {part.shape}, and should have {shape}")
            return part if _is_scipy(part) else plain(part)
        except Exception as error:
            raise OSError(
                f"Could not read the chunk {first}:{end} of {self.name}: {error!r}"
            ) from error

    def _read(self, first: int, end: int) -> Any:
        if _is_scipy(part := self._slice(first, end)):
            return (part.T if self.axis else part).tocsr()
        return np.moveaxis(part, self.axis, 0)


def _is_scipy(part: Any) -> bool:
    return hasattr(part, "toarray") and part.ndim == 2


def _dense(part: Any) -> np.ndarray:
    return part.toarray() if _is_scipy(part) else part


def read_whole(value: Any) -> Any:
    """A source as a NumPy array, with its mask if it has one. Anything else stays as it is."""
    if isinstance(value, np.ndarray) or hasattr(value, "tocsr") or not is_sliceable(value):
        return value
    with _READING:
        return _loaded(value[0 : value.shape[0]])


def codes_of(X: Any) -> Codes:
    """A SciPy matrix in rows, as `Codes` in float64."""
    if not X.has_canonical_format:
        (X := X.copy()).sum_duplicates()
    counts = np.diff(X.indptr)
    shape = (max(int(counts.max(initial=0)), 1), X.shape[0])
    refuse_bytes(12 * math.prod(shape), f"X, with up to {shape[0]:,} entries in a row,", "")
    columns, values = aligned_zeros(shape, np.int32), aligned_zeros(shape)
    for k in range(shape[0] if X.nnz else 0):
        stored, at = counts > k, X.indptr[:-1] + k
        np.copyto(columns[k], X.indices.take(at, mode="clip"), "unsafe", stored)
        np.copyto(values[k], X.data.take(at, mode="clip"), "unsafe", stored)
    return Codes(columns, values, int(X.shape[1]))  # pyright: ignore[reportArgumentType]


def plain(array: np.ndarray) -> np.ndarray:
    """An array in this machine's byte order, with NaN in place of a mask."""
    if np.ma.isMaskedArray(array):
        array = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)
    return np.asarray(array, array.dtype.newbyteorder("="))


def _loaded(part: Any) -> np.ndarray:
    """A slice, which may be lazy, sparse or mapped, as a dense array in memory."""
    # Dask's own conversion to NumPy would drop a mask.
    part = part.compute() if hasattr(part, "compute") else part
    part = part.todense() if hasattr(part, "todense") else part
    if not isinstance(part, np.memmap):
        return np.asanyarray(part)
    loaded, mapping = np.array(part), getattr(part, "_mmap", None)
    # Pages once read would count as this process's memory. Those of a private map hold its edits.
    if mapping is not None and part.mode != "c" and hasattr(mmap, "MADV_DONTNEED") and part.size:
        origin = np.frombuffer(mapping, np.uint8).ctypes.data
        low, high = (end - origin for end in np.lib.array_utils.byte_bounds(part))
        # Reading a page maps its neighbours too, among them some that were released before.
        low = max(low - low % mmap.PAGESIZE - _NEIGHBOURS, 0)
        mapping.madvise(mmap.MADV_DONTNEED, low, min(high + _NEIGHBOURS, len(mapping)) - low)
    return loaded
