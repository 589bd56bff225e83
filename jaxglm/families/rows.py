"""The rows of one model, and their losses. Rows are on the last axis of every array."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.shapes import Predictors, Rows, Scalar
from jaxglm.numerics.special import where


class RowTerms(NamedTuple):
    """Each row's loss, and its first two derivatives in η."""

    loss: Rows
    score: Predictors
    curvature: Float[Array, "*m n"]
    """A number for each row, or a matrix where η is a vector."""


class Sums(NamedTuple):
    """The measures of a model's misfit. One that does not exist is NaN."""

    deviance: Scalar
    pearson: Float[Array, "*responses"]
    """Pearson's statistic; where the dispersion is a matrix, the residuals' cross products."""


class Data(NamedTuple):
    """One model's rows. A removed row holds harmless values, so no NaN reaches a derivative."""

    y: Float[Array, "*response n"]
    offset: Predictors | float
    used: Bool[Array, " n"]
    prior: Rows
    """The prior weights, with 1 in removed rows."""
    frequency: Rows
    """With 0 in removed rows."""
    weight: Rows
    """What multiplies each row's loss: its prior weight, its frequency and its trials."""
    unweighted: bool
    """Whether every row is known to have weight 1. XLA does not see that inside a loop."""
    dispersion: Scalar | str
    """φ, or the method that estimates it."""

    @property
    def estimates_dispersion(self) -> bool:
        return isinstance(self.dispersion, str)

    def weigh(self, values: Array) -> Array:
        """`weight` times the values."""
        return values if self.unweighted else self.weight.astype(values.dtype) * values

    def total(self, values: Rows, weight: Rows | None = None) -> Scalar:
        """The weighted sum. A NaN is put in last, where it spoils no other derivative."""
        weight, finite = self.weight if weight is None else weight, jnp.isfinite(values)
        total = jnp.sum(weight * where(finite, values, 0))
        return where(jnp.all(finite | (weight == 0)), total, jnp.nan).astype(weight.dtype)
