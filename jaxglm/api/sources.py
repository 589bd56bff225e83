"""Arrays that are read a part at a time: memory maps, h5py and zarr arrays, sparse matrices."""

import copy
import mmap
from typing import Any

import jax
import numpy as np

from jaxglm.numerics.packing import Deferred

_NEIGHBOURS = 2**22  # bytes


def is_sliceable(value: Any) -> bool:
    """Whether an array had better not be read whole."""
    if isinstance(value, np.memmap) or hasattr(value, "tocsr"):
        return True
    known = isinstance(value, np.ndarray | np.generic | jax.Array | Deferred) or hasattr(
        value, "to_numpy"
    )
    described = hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)
    return not known and described and hasattr(value, "__getitem__")


class Source(Deferred):
    """Anything with a `shape`, a `dtype` and slices, indexed along one axis, which comes first."""

    def __init__(self, name: str, array: Any, axis: int = 0):
        self.name, self.axis, self.dtype = name, axis % len(array.shape), np.dtype(array.dtype)
        self.sparse, self.origin = hasattr(array, "tocsr"), 0
        self.array = (array.tocsc() if self.axis else array.tocsr()) if self.sparse else array
        shape = [int(size) for size in array.shape]
        self.shape = (shape.pop(self.axis), *shape)
        if self.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, not {self.dtype}.")

    def along(self, axis: int) -> "Source":
        return Source(self.name, self.array, axis)

    def part(self, span: slice) -> "Source":
        """The indices in `span`, still unread."""
        found = copy.copy(self)
        found.origin, found.shape = (
            self.origin + span.start,
            (span.stop - span.start, *self.shape[1:]),
        )
        return found

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return self._read(*index.indices(self.shape[0])[:2])
        if np.ndim(index) == 0:
            return self._read(index, index + 1)[0]
        # Slices are all that every source has, so scattered indices are read as runs.
        distinct, inverse = np.unique(index, return_inverse=True)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        return np.concatenate([self._read(run[0], run[-1] + 1) for run in runs])[inverse]

    def stored(self, first: int, end: int) -> Any:
        """A part as the source gives it, which for a sparse one is sparse."""
        first, end = self.origin + int(first), self.origin + int(end)
        index = slice(first, end)
        try:
            part = self.array[(*[slice(None)] * self.axis, index) if self.axis else index]
            return part if self.sparse else _in_memory(part)
        except Exception as error:
            raise OSError(
                f"Could not read the chunk {first}:{end} of {self.name}: {error!r}"
            ) from error

    def _read(self, first: int, end: int) -> np.ndarray:
        part = self.stored(first, end)
        return np.moveaxis(part.toarray() if self.sparse else part, self.axis, 0)


def _in_memory(part: Any) -> np.ndarray:
    if np.ma.isMaskedArray(part):
        return np.ma.filled(part.astype(float), np.nan)
    if not isinstance(part, np.memmap):
        return np.asarray(part)
    held, mapping = np.array(part), getattr(part, "_mmap", None)
    # Pages once read would count as this process's memory. Those of a private map hold its edits.
    if mapping is not None and part.mode != "c" and hasattr(mmap, "MADV_DONTNEED") and part.size:
        origin = np.frombuffer(mapping, np.uint8).ctypes.data
        low, high = (end - origin for end in np.lib.array_utils.byte_bounds(part))
        # Reading a page maps its neighbours too, among them some that were released before.
        low = max(low - low % mmap.PAGESIZE - _NEIGHBOURS, 0)
        mapping.madvise(mmap.MADV_DONTNEED, low, min(high + _NEIGHBOURS, len(mapping)) - low)
    return held
