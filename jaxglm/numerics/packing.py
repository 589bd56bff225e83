"""Pytrees as they enter and leave compiled programs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

Tree = TypeVar("Tree")


class Deferred:
    """An array that has yet to be read."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def as_stored(self, index: slice | np.ndarray) -> PyTree:
        """`self[index]`, or the same as a SciPy matrix in rows if it is stored sparse."""
        return self[index]


# Made once: a small fit asks of every leaf several times.
_NUMPY, _STRUCTURE = np.ndarray | np.generic, int | str
_NUMERIC = float | Deferred | jax.Array | jax.ShapeDtypeStruct


def is_numeric(leaf: PyTree) -> bool:
    """Whether a leaf is an array or a float. Integers, strings and functions are structure."""
    if isinstance(leaf, _NUMPY):
        return leaf.dtype.kind in "biuf" or jnp.issubdtype(leaf.dtype, jnp.floating)
    return not isinstance(leaf, _STRUCTURE) and isinstance(leaf, _NUMERIC)


@jax.tree_util.register_dataclass
@dataclass(eq=False, slots=True)
class Packed(Generic[Tree]):
    """A pytree whose numeric leaves stay leaves, and whose other leaves have become static."""

    leaves: tuple[Any, ...]
    static: tuple[PyTree, tuple[object, ...]] = field(metadata={"static": True})

    @staticmethod
    def of(tree: Tree) -> "Packed[Tree]":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if is_numeric(leaf) else leaf for leaf in leaves)
        numeric = [a for a, other in zip(leaves, others, strict=True) if other is None]
        return Packed(tuple(numeric), (structure, others))

    def unpack(self) -> Tree:
        structure, others = self.static
        leaves = iter(self.leaves)
        return structure.unflatten([next(leaves) if other is None else other for other in others])

    def holding(self, leaves: Iterable[object]) -> "Packed[Tree]":
        """The same structure around other leaves."""
        return Packed(tuple(leaves), self.static)


@jax.tree_util.register_dataclass
@dataclass(eq=False, slots=True)
class Joined(Generic[Tree]):
    """A pytree of small arrays as one array, since each output of a program costs host time."""

    values: jax.Array
    static: tuple[PyTree, tuple[tuple, ...]] = field(metadata={"static": True})

    @staticmethod
    def of(tree: Tree) -> "Joined[Tree]":
        """Its integers must be small enough for its floats to hold."""
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        kinds, end = [], 0
        for leaf in leaves:
            kinds.append((end, end := end + leaf.size, leaf.shape, leaf.dtype))
        values = jnp.concatenate([leaf.ravel() for leaf in leaves] or [jnp.zeros(0)])
        return Joined(values, (structure, tuple(kinds)))

    def on_host(self) -> Tree:
        """The tree, of NumPy's arrays and scalars."""
        (structure, kinds), values = self.static, np.array(self.values)
        leaves = []
        for first, end, shape, dtype in kinds:
            leaf = values[first:end].reshape(shape) if shape else values[first]
            leaves.append(leaf if dtype is values.dtype else leaf.astype(dtype))
        return structure.unflatten(leaves)


Parameter = Any
"""A field that `parameter` converts: a float, an array of either kind, or None."""


def parameter(value: object) -> Parameter:
    """A number as a float and a sequence as a NumPy array, so that no value is static."""
    if value is None or isinstance(value, jax.Array):
        return value
    array = np.asarray(value, float)
    return float(array) if array.ndim == 0 else array


def floats_as(dtype: DTypeLike, tree: Tree) -> Tree:
    """A pytree with its floating arrays in another dtype."""

    def cast(a: jax.Array) -> jax.Array:
        floating = hasattr(a, "astype") and jnp.issubdtype(a.dtype, jnp.floating)
        return a.astype(dtype) if floating else a

    return jax.tree.map(cast, tree)
