"""One model's new rows, scored or drawn at their η."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.inference.predictive import Predictive
from jaxglm.numerics.precision import over_axes
from jaxglm.numerics.shapes import Rows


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
