"""Which arguments of a batch are shared, and which have one value for each model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxglm.estimation.problem import ROW_FIELDS, Problem
from jaxglm.families.abstract import AbstractFamily
from jaxglm.numerics.packing import Packed, Tree, is_numeric
from jaxglm.numerics.precision import is_resident, namespace
from jaxglm.runtime.arguments import in_memory, resolve, row_shapes
from jaxglm.runtime.devices import indexable
from jaxglm.runtime.sources import Source
from jaxglm.runtime.transfers import take

# The number of axes that an argument has for one model.
_RANKS = dict.fromkeys(ROW_FIELDS, 1) | {"X": 2, "start": 1, "dispersion": 0}
_OBJECTS = ("family", "link", "penalty")

InAxes = Mapping[str, int | Mapping[str, int | None] | None]
"""By argument, the axis of models; for a family, link or penalty it may be given by field."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Batch(Generic[Tree]):
    """Many models as one pytree. A leaf marked in `varies` has the models on its first axis."""

    packed: Packed[Tree]
    varies: tuple[bool, ...] = field(metadata={"static": True})

    @property
    def own(self) -> list[jax.Array]:
        """The leaves that vary."""
        return [a for a, own in zip(self.packed.leaves, self.varies, strict=True) if own]

    @property
    def resident(self) -> list[jax.Array]:
        """Those of them that are on a device."""
        return list(filter(is_resident, self.own))

    @property
    def size(self) -> int:
        return len(self.packed.leaves[self.varies.index(True)])

    def map(self, fn: Callable[..., object]) -> "Batch[Tree]":
        """The batch with `fn` applied to each leaf that varies."""
        pairs = zip(self.packed.leaves, self.varies, strict=True)
        return Batch(self.packed.holding(fn(a) if own else a for a, own in pairs), self.varies)

    def take(self, model: int) -> Packed[Tree]:
        there = iter(take(resident, model) if (resident := self.resident) else ())
        return self.map(lambda a: next(there) if is_resident(a) else a[model]).packed

    def part(self, span: slice) -> "Batch[Tree]":
        """The batch of the models in `span`. What is on disk stays there."""
        return self.map(lambda a: a.part(span) if isinstance(a, Source) else a[span])

    def one(self) -> Tree:
        """A stand-in with the shapes of one model, made without reading any."""
        blank = self.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape[1:]))
        return blank.packed.unpack()

    def flags(self) -> Tree:
        """The pytree with, in place of each array, whether it varies."""
        return self.packed.holding(map(np.bool_, self.varies)).unpack()

    def holding(self, tree: Tree) -> "Batch[Tree]":
        """The batch of a tree that varies where this one does, and shares any new arrays."""
        varies = dict(jax.tree.leaves_with_path(self.flags()))
        paths = [path for path, leaf in jax.tree.leaves_with_path(tree) if is_numeric(leaf)]
        return Batch(Packed.of(tree), tuple(bool(varies.get(path)) for path in paths))

    def sharing(self: "Batch[Problem]", **arguments: object) -> "Batch[Problem]":
        """The batch with other values of some arguments that the models share."""
        return self.holding(self.packed.unpack()._replace(**arguments))

    def in_memory(self: "Batch[Problem]") -> "Batch[Problem]":
        """The batch with a shared sparse X made dense."""
        problem = self.packed.unpack()
        shared = isinstance(problem.X, Source) and self.shares("X")
        return self.holding(in_memory(problem)) if shared else self

    def shares(self, *names: str) -> bool:
        """Whether all models have the same value of each of these arguments, or of their fields."""
        flags = self.flags()
        return not any(flag for name in names for flag in Packed.of(attrgetter(name)(flags)).leaves)


class _Leaf(NamedTuple):
    argument: str
    label: str
    value: ArrayLike
    axis: int | None
    ambiguous: bool
    """Whether its shape could be read either way, were its first axis as long as the batch."""


def resolve_batch(
    X: object, y: object, family: AbstractFamily, in_axes: InAxes | None = None, **options: Any
) -> Batch[Problem]:
    """The batch that the arguments of `fit_many` describe."""
    in_axes = {} if in_axes is None else in_axes
    if not isinstance(in_axes, Mapping) or not set(in_axes) <= {*_RANKS, *_OBJECTS}:
        raise ValueError(
            f"in_axes must be a dict with keys among {', '.join([*_RANKS, *_OBJECTS])}; "
            f"got {in_axes!r}."
        )
    return find_axes(resolve(X, y, family, in_axes=in_axes, **options), in_axes)


def has_models(problem: Problem, in_axes: InAxes) -> bool:
    """Whether any argument has an axis of models."""
    leaves = (leaf for name in Problem._fields for leaf in _read(problem, name, in_axes))
    return any(leaf.axis is not None for leaf in leaves)


def find_axes(problem: Problem, in_axes: InAxes) -> Batch[Problem]:
    """The batch, with each axis of models from `in_axes` or else inferred from the shapes."""
    leaves = [leaf for name in Problem._fields for leaf in _read(problem, name, in_axes)]
    sizes = {
        leaf.label: np.shape(leaf.value)[leaf.axis] for leaf in leaves if leaf.axis is not None
    }
    if not sizes:
        raise ValueError(
            "No argument has an axis of models: y must be (models, rows), or X (models, rows, "
            "columns), or another argument must vary. For one model use jaxglm.fit."
        )
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{label} has {size}" for label, size in sizes.items())
        raise ValueError(
            f"The arguments disagree on the number of models, which is their first axis: {listed}."
        )
    size = next(iter(sizes.values()))
    for leaf in leaves:
        if leaf.ambiguous and np.shape(leaf.value)[:1] == (size,):
            raise ValueError(
                f"{leaf.label} has shape {np.shape(leaf.value)}, which could be shared or hold one "
                f"value for each of the {size} models. Say which, "
                f"with in_axes={{'{leaf.argument}': None}} "
                f"or in_axes={{'{leaf.argument}': 0}}; "
                "a dict in place of the axis names single fields."
            )
    moved = (_to_front(leaf.value, leaf.axis) for leaf in leaves)
    varies = tuple(leaf.axis is not None for leaf in leaves)
    return Batch(Packed.of(problem).holding(moved), varies)


def _to_front(value: ArrayLike, axis: int | None) -> ArrayLike | Source:
    if isinstance(value, Source):
        if axis is not None:
            return value.along(axis)
        return value if value.sparse and value.name == "X" else np.asarray(value)
    value = value if axis is None else indexable(value)
    return namespace(value).moveaxis(value, axis, 0) if axis else value


def _read(problem: Problem, name: str, in_axes: InAxes) -> list[_Leaf]:
    leaves = []
    stated = in_axes.get(name, ...)
    fields = getattr(getattr(problem, name), "__dict__", ())
    if isinstance(stated, Mapping) and not set(stated) <= set(fields):
        raise ValueError(
            f"in_axes names fields {list(stated)} of {name}, which has {list(fields)}."
        )
    for path, value in jax.tree.leaves_with_path(getattr(problem, name)):
        if not is_numeric(value):
            continue
        part = getattr(path[0], "name", "") if path else ""
        label, shape = f"{name}'s {part}" if part else name, np.shape(value)
        axis = stated.get(part, ...) if isinstance(stated, Mapping) else stated
        if axis is ...:
            leaves.append(_Leaf(name, label, value, *_infer(problem, name, part, shape)))
            continue
        if name in _OBJECTS and not shape and not isinstance(stated, Mapping):
            axis = None
        if axis is not None and not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
            raise ValueError(f"in_axes gives {label} the axis {axis!r}, but its shape is {shape}.")
        leaves.append(_Leaf(name, label, value, axis, False))
    return leaves


def _infer(
    problem: Problem, name: str, part: str, shape: tuple[int, ...]
) -> tuple[int | None, bool]:
    """A leaf's axis of models, and whether that is only a guess."""
    if name in _RANKS:
        rank = _RANKS[name] + len(row_shapes(problem).get(name, ()))
        return (0 if len(shape) > rank else None), False
    if name == "penalty" and problem.penalty is not None:
        return problem.penalty.model_axis(part, shape)
    if name == "family" and problem.family.has_scalar_parameters:
        return (0 if shape else None), False
    return None, bool(shape) and name in _OBJECTS
