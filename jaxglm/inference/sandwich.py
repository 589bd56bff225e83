"""Covariances that do not trust the variance function, as in R's sandwich package."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.numerics.products import dot, inner_products
from jaxglm.numerics.shapes import Rows

Square = Float[Array, "p p"]


def leverages(Qt: Float[Array, "p n"], inverse: Square, w: Rows) -> Rows:
    """The diagonal of the hat matrix, for working weights w."""
    return w * jnp.sum(Qt * dot(inverse, Qt), axis=0)


def by_cluster(
    bread: Square,
    gradients: Float[Array, "p n"],
    cluster: Int[Array, " n"],
    used: Bool[Array, " n"],
) -> tuple[Square, Int[Array, ""]]:
    """B (Σ g gᵀ) B over each cluster's summed gradient g; and how many clusters there are.

    The codes lie between 0 and n.
    """
    sums = jax.ops.segment_sum(gradients.T, cluster, len(used))
    present = jax.ops.segment_sum(used.astype(jnp.int32), cluster, len(used)) > 0
    return inner_products(dot(bread, sums.T)), jnp.sum(present)
