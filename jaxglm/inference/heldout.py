"""One model's new rows, scored or drawn at their η."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.families.likelihood import Likelihood
from jaxglm.numerics.precision import over_axes
from jaxglm.numerics.shapes import Rows, Scalar


class Predictive(NamedTuple):
    """One model's distribution for a row with a given η and prior weight."""

    likelihood: Likelihood
    dispersion: Array

    def deviance(self, y: Array, eta: Array, weight: Scalar) -> Scalar:
        """The row's part of a deviance; NaN if y is outside the support or η is infeasible."""
        trials = self.likelihood.row_trials(y)
        unit = self.likelihood.unit_deviance(y, eta) * (1 if trials is None else trials)
        return jnp.where(self.likelihood.is_valid(y), weight * unit, jnp.nan)

    def log_prob(self, y: Array, eta: Array, weight: Scalar) -> Scalar:
        """The log-density; −∞ outside the support, and NaN for a quasi-likelihood."""
        outside = ~self.likelihood.is_valid(y) & ~jnp.any(jnp.isnan(y)) & ~jnp.any(jnp.isnan(eta))
        exists = self.likelihood.has_free_dispersion(y) | jnp.all(self.dispersion == 1)
        density = self.likelihood.log_prob(y, eta, weight, self.dispersion)
        return jnp.where(outside & exists, -jnp.inf, density)

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar) -> Float[Array, "*response"]:
        return self.likelihood.draw(key, eta, weight, self.dispersion)


def score_rows(
    method: Callable[..., Array],
    predictive_like: Callable[[Array], Predictive],
    y: Float[Array, "n *response"],
    eta: Float[Array, "n *predictor"],
    weights: Rows,
) -> Rows:
    """A method of `predictive_like(some_y)` for each row. It is 0 where the weight is 0."""
    if not len(y):
        return weights
    used = weights != 0
    # A removed row takes the values of one in use, so that it puts no NaN in a derivative.
    rows = jnp.where(used, jnp.arange(len(used)), jnp.argmax(used))
    y, eta, weights = y[rows], eta[rows], jnp.where(used, weights, 1)
    predictive = predictive_like(y[0])
    scores = jax.vmap(lambda *row: method(predictive, *row))(y, eta, weights)
    return jnp.where(used, jnp.where(weights > 0, scores, jnp.nan), 0)


def draw_rows(
    predictive: Predictive, keys: PRNGKeyArray, eta: Array, weights: Rows, axes: int
) -> Float[Array, "..."]:
    """A response for each key. The keys have `axes` axes of replicates before that of the rows."""
    return over_axes(jax.vmap(predictive.draw), axes, (0, None, None))(keys, eta, weights)
