"""Sizes rounded up, so that arrays of many lengths share a compiled program."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxglm.numerics.precision import holds_jax

_SHORT, _LONG, _LONGEST = 32, 4096, 2**16


def rounded_up(size: int, steps: int = 1) -> int:
    """The next size on a scale that has this many, a power of two, for each doubling."""
    unit = max((1 << (size - 1).bit_length()) // (2 * steps), 1)
    return -(-size // unit) * unit


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """Zeros at an address from which a program on the CPU reads them without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def in_blocks(fn: Callable[..., PyTree], shape: tuple[int, ...], *args: object) -> PyTree:
    """`fn(*args)`, which is elementwise over axes of this shape that every array starts with.

    Host data goes through in blocks of one of a few lengths.
    """
    if holds_jax(args) or not (size := math.prod(shape)):
        return fn(*args)
    length = _SHORT if size <= 4 * _SHORT else _LONG if size < _LONGEST else _LONGEST

    def flat(leaf: object) -> object:
        is_array = isinstance(leaf, np.ndarray | np.generic)
        return leaf.reshape(size, *leaf.shape[len(shape) :]) if is_array else leaf

    def block(first: int) -> PyTree:
        last = first + length
        index = slice(first, last) if last <= size else np.arange(first, last).clip(None, size - 1)
        return fn(*jax.tree.map(lambda a: a[index] if isinstance(a, np.ndarray) else a, args))

    def whole(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts)[:size].reshape(shape + parts[0].shape[1:])[()]

    args = jax.tree.map(flat, args)
    return jax.tree.map(whole, *map(block, range(0, size, length)))
