"""Wald tests and standard errors of linear functions of the coefficients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.basis import orthogonalise
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, root

Contrasts = Float[Array, "q p"]


def stderr_of(L: Contrasts, cov: Float[Array, "p p"]) -> Float[Array, " q"]:
    """NaN for a row that rests on a coefficient whose variance is NaN."""
    unknown = jnp.isnan(diagonal(cov))
    variance = jnp.sum(dot(L, jnp.where(jnp.isnan(cov), 0, cov)) * L, axis=1)
    known = ~jnp.any((L != 0) & unknown, axis=1) & jnp.isfinite(variance)
    # Beyond rounding, only two-way clusters give a negative one.
    known &= ~(variance < -(epsilon(L) ** 0.5) * dot(L**2, jnp.nan_to_num(jnp.abs(diagonal(cov)))))
    return jnp.where(known, root(variance), jnp.nan)


def wald_statistic(
    L: Contrasts, cov: Float[Array, "p p"], difference: Float[Array, " q"]
) -> tuple[Scalar, Bool[Array, " q"]]:
    """dᵀ (L cov Lᵀ)⁻¹ d over the independent rows of L, and which those are.

    The `difference` d is L β less its value under the hypothesis. The statistic is NaN if the
    dependent rows contradict the others, or if the covariance has too low a rank, as a sandwich of
    few clusters has.
    """
    eps, known = epsilon(L), ~jnp.isnan(diagonal(cov))
    scaled = L * jnp.where(known, root(jnp.where(known, diagonal(cov), 1)), 1)
    # The same hypothesis in rows that are far from dependent, as those for a year's powers are not.
    rows = orthogonalise(jax.lax.stop_gradient(jnp.where(jnp.isfinite(scaled), scaled, 0).T))
    assert rows.null is not None
    kept, difference = ~rows.aliased, jnp.where(jnp.isfinite(difference), difference, 0)
    left, size = dot(difference, rows.null), dot(jnp.abs(difference), jnp.abs(rows.null))
    usable = jnp.all(jnp.abs(left) <= eps**0.4 * size) & rows.sound & jnp.any(kept)
    usable &= ~jnp.any((L != 0) & ~known)
    L, difference = dot(rows.T.T, L), dot(difference, rows.T)
    spread = dot(L, dot(jnp.where(jnp.isnan(cov), 0, cov), L.T))
    spread = jnp.where(usable, spread, 0) + jnp.diag(~(kept & usable))
    inverse, log_det = symmetric_inverse(spread)
    usable &= jnp.isfinite(log_det) & jnp.all(diagonal(spread) * diagonal(inverse) < eps**-0.8)
    statistic = jnp.sum(difference * apply(inverse, difference))
    return jnp.where(usable, statistic, jnp.nan), kept
