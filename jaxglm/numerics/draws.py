"""Random draws that `jax.random` lacks, or gets wrong for large parameters."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxglm.numerics.special import Values, where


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
