"""Random draws that `jax.random` lacks, or gets wrong for large parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.numerics.special import Values, where


def generic(size: int, dtype: DTypeLike) -> Float[Array, "2 size"]:
    """Two fixed vectors of numbers near ±1, among which no simple relation holds."""
    # A multiplicative hash of the index, which compiles far faster than `jax.random` does.
    # A short one is a constant of the program, which then has no kernel for it.
    xp = np if size <= 4096 else jnp
    bits = xp.arange(1, 2 * size + 1, dtype=np.uint32).reshape(size, 2).T
    for _ in range(3):
        bits = bits * np.uint32(2654435761)
        bits ^= bits >> 15
    draws = bits.astype(dtype) / 2.0**32 - 0.5
    return jnp.asarray(draws + xp.copysign(0.5, draws), dtype)


def poisson(key: PRNGKeyArray, mean: Values) -> Values:
    """Counts, as floats.

    JAX tests its proposals in single precision, which distorts them for a large mean. There a
    normal draw, corrected for skew, has an error of order 1 / mean.
    """
    first, second = jax.random.split(key)
    small = (mean >= 0) & (mean < 5e3)
    z = jax.random.normal(second, mean.shape, mean.dtype)
    nearly = jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6)
    return where(small, jax.random.poisson(first, where(small, mean, 0)), nearly)


def von_mises(key: PRNGKeyArray, concentration: Values) -> Values:
    """Angles about 0, by rejection from a wrapped Cauchy (Best and Fisher, 1979)."""
    kappa = jnp.maximum(concentration, 1e-6)
    # Their r − 1, in a form that does not cancel for a large concentration.
    excess = (1 + 1 / (jnp.sqrt(1 + 4 * kappa**2) + 2 * kappa)) / (2 * kappa)

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        attempts, angle = state
        u, v = jax.random.uniform(jax.random.fold_in(key, attempts), (2, *kappa.shape), kappa.dtype)
        half = jnp.arctan(jnp.sqrt(excess / (2 + excess)) * jnp.tan(math.pi * (u - 0.5)))
        c = kappa * (excess + 2 * jnp.sin(half) ** 2)
        kept = jnp.isnan(angle) & (jnp.log(c / v) + 1 - c >= 0)
        return attempts + 1, where(kept, 2 * half, angle)

    return jax.lax.while_loop(
        lambda state: jnp.any(jnp.isnan(state[1])) & (state[0] < 100),
        propose,
        (jnp.int32(0), jnp.full_like(kappa, jnp.nan)),
    )[1]
