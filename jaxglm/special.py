"""Building blocks for a log-partition function, whose values and derivatives hold in the tails.

Host data comes back as NumPy in float64, and JAX arrays as JAX arrays.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxglm.numerics import gamma, special
from jaxglm.numerics.precision import as_floats, numpy_in_numpy_out


@numpy_in_numpy_out
def softplus(x: ArrayLike) -> Array:
    """log(1 + exp x)."""
    return special.softpluses(*as_floats(x))[0]


@numpy_in_numpy_out
def log_expm1(x: ArrayLike) -> Array:
    """log(exp x − 1), for x > 0."""
    return special.log_expm1(*as_floats(x))


@numpy_in_numpy_out
def log_expm1_exp(x: ArrayLike) -> Array:
    """log(exp(exp x) − 1): `log_expm1(exp(x))`, whose curvature would cancel for x below 0."""
    (x,) = as_floats(x)
    return jnp.exp(x) + special.log_gumbel(x)


@numpy_in_numpy_out
def log1mexp(x: ArrayLike) -> Array:
    """log(1 − exp x), for x < 0."""
    return special.log1mexp(*as_floats(x))


@numpy_in_numpy_out
def log_exprel(x: ArrayLike) -> Array:
    """log((exp x − 1) / x), which is smooth through 0."""
    (x,) = as_floats(x)
    small = jnp.abs(x) < 0.3
    near, size = jnp.where(small, x, 0), jnp.abs(jnp.where(small, 1, x))
    terms = [1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800, 1 / 479001600, -691 / 15692092416000]
    series = near / 2 + near**2 * special.polynomial(near**2, terms)
    return jnp.where(small, series, jnp.maximum(x, 0) + special.log1mexp(-size) - jnp.log(size))


@numpy_in_numpy_out
def log_ndtr(x: ArrayLike) -> Array:
    """The log of the standard normal distribution function."""
    return special.log_ndtr(*as_floats(x))


@numpy_in_numpy_out
def log_gamma(x: ArrayLike) -> Array:
    """log Γ(x), and NaN unless x > 0, so that it marks a family's domain by itself."""
    return gamma.log_gamma(*as_floats(x))


@numpy_in_numpy_out
def logsumexp(x: ArrayLike) -> Array:
    """log Σ exp x, over a vector. Its curvature holds even where one term is nearly the whole."""
    return special.logsumexp(*as_floats(x))
