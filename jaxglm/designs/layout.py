"""The shapes of a model whose response or predictor is a vector.

Inside, its coefficients are one flat vector: a (p, m) matrix row by row, or those of each
predictor's own design in turn. Its designs lie side by side in one X.
"""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxglm.numerics.precision import namespace
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import where


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The shapes of one row's y, θ and η."""

    response: tuple[int, ...]
    statistics: int
    predictor: tuple[int, ...]
    widths: tuple[int, ...] | None = None
    """The columns of each predictor's own design; None if they share one."""
    added: tuple[int, int] | None = None
    """If the likelihood has a say in the designs, the columns of ones that it adds for its
    ancillary parameters: before the first design, and as designs of their own after the last.
    The user sees none of them, and gives an offset for the first predictor alone."""

    @property
    def predictors(self) -> int:
        return math.prod(self.predictor)

    def columns(self, p: int) -> np.ndarray:
        """For each coefficient, its column of X."""
        return np.arange(p) if self.widths else np.repeat(np.arange(p), self.predictors)

    def owners(self, p: int) -> np.ndarray:
        """For each coefficient, its predictor."""
        each = np.arange(self.predictors)
        return np.repeat(each, self.widths) if self.widths else np.tile(each, p)

    def blocks(self) -> list[slice]:
        """The columns of each design."""
        ends = np.cumsum([0, *(self.widths or ())]).tolist()
        return [slice(*ends[j : j + 2]) for j in range(len(ends) - 1)] or [slice(None)]

    @property
    def given(self) -> slice:
        """The user's own columns, or their coefficients."""
        before, after = self.added or (0, 0)
        return slice(before, -after or None)

    @property
    def given_widths(self) -> tuple[int, ...]:
        """Those of the user's own designs."""
        (before, after), (first, *others) = self.added or (0, 0), self.widths or (0,)
        return first - before, *others[: len(others) - after]

    def with_added(self, values: PyTree, fill: float = 0) -> PyTree:
        """From a value for each of the user's columns, on the last axis, one for every column."""
        if not any(self.added or ()):
            return values
        widths = [(0, 0)] * (values.ndim - 1) + [self.added]
        return namespace(values).pad(values, widths, constant_values=fill)

    def offsets(self, offset: PyTree) -> PyTree:
        """The user's offset, for every predictor."""
        if self.added is None or offset is None:
            return offset
        widths = [(0, 0)] * offset.ndim + [(0, self.predictors - 1)]
        return namespace(offset).pad(offset[..., None], widths)

    def ancillary(self, flat: PyTree) -> PyTree:
        """The values of the added coefficients."""
        before, after = self.added or (0, 0)
        ends = [flat[..., :before], flat[..., flat.shape[-1] - after :]]
        return namespace(flat).concatenate(ends, axis=-1)

    def whole(self, shaped: PyTree, ancillary: PyTree) -> PyTree:
        """The inverse of `shaped` and `ancillary`."""
        before, flat = (self.added or (0, 0))[0], self.flat(shaped)
        parts = [ancillary[..., :before], flat, ancillary[..., before:]]
        return namespace(flat).concatenate(parts, axis=-1)

    def shaped(self, flat: PyTree) -> PyTree:
        """A value for each coefficient, as the user sees them."""
        if self.widths:
            flat, ends = flat[..., self.given], np.cumsum([0, *self.given_widths]).tolist()
            parts = tuple(flat[..., first:end] for first, end in itertools.pairwise(ends))
            return flat if self.added and len(parts) == 1 else parts
        columns = flat.shape[-1] // self.predictors
        return flat.reshape(*flat.shape[:-1], columns, *self.predictor)

    def flat(self, shaped: PyTree) -> PyTree:
        """The inverse of `shaped`, without any added coefficients."""
        if self.added and len(self.given_widths) == 1:
            return shaped
        if self.widths:
            traced = any(isinstance(part, jax.Array) for part in shaped)
            return (jnp if traced else np).concatenate(shaped, axis=-1)
        first = shaped.ndim - len(self.predictor) - 1
        return shaped.reshape(*shaped.shape[:first], math.prod(shaped.shape[first:]))

    def linear(self, coef: Float[Array, " P"], Xt: Float[Array, "p n"]) -> Float[Array, "m n"]:
        """Each predictor's X β."""
        if not self.widths:
            return dot(coef.reshape(len(Xt), self.predictors).T, Xt)
        return dot(where(self.owners(len(Xt)) == np.c_[: self.predictors], coef, 0), Xt)
