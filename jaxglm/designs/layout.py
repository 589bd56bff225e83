"""The shapes of a model whose response or predictor is a vector.

Inside, its coefficients are one flat vector: a (p, m) matrix row by row, or those of each
predictor's own design in turn. Its designs lie side by side in one X.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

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

    def shaped(self, flat: PyTree) -> PyTree:
        """A value for each coefficient, as the user sees them."""
        if self.widths:
            return tuple(flat[..., block] for block in self.blocks())
        columns = flat.shape[-1] // self.predictors
        return flat.reshape(*flat.shape[:-1], columns, *self.predictor)

    def flat(self, shaped: PyTree) -> PyTree:
        """The inverse of `shaped`."""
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
