"""Leverages, for the covariances of R's sandwich package and for influence."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Rows

Square = Float[Array, "p p"]


def leverages(Qt: Float[Array, "p n"], inverse: Square, w: Rows) -> Rows:
    """The diagonal of the hat matrix, for working weights w."""
    return w * jnp.sum(Qt * dot(inverse, Qt), axis=0)
