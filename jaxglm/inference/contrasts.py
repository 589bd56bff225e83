"""Wald tests and standard errors of linear functions of the coefficients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.elimination import diagonal, eliminate
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, root

Contrasts = Float[Array, "q p"]


def stderr_of(L: Contrasts, cov: Float[Array, "p p"]) -> Float[Array, " q"]:
    """NaN for a row that rests on a coefficient whose variance is NaN."""
    unknown = jnp.isnan(diagonal(cov))
    variance = jnp.sum(dot(L, jnp.where(jnp.isnan(cov), 0, cov)) * L, axis=1)
    known = ~jnp.any((L != 0) & unknown, axis=1) & jnp.isfinite(variance)
    return jnp.where(known, root(variance), jnp.nan)


def wald_statistic(
    L: Contrasts, gap: Float[Array, " q"], cov: Float[Array, "p p"]
) -> tuple[Scalar, Bool[Array, " q"]]:
    """gapᵀ (L cov Lᵀ)⁻¹ gap over the rows of L that are independent, and which those are.

    It is NaN if the dependent rows contradict those, or if the covariance has too low a rank, as a
    sandwich of few clusters has.
    """
    eps, known = epsilon(L), ~jnp.isnan(diagonal(cov))
    scaled = L * jnp.where(known, root(jnp.where(known, diagonal(cov), 1)), 1)
    rows = eliminate(jax.lax.stop_gradient(dot(scaled, scaled.T)), eps**0.75)
    left, size = (apply(a, b) for a, b in ((rows.lower, gap), (jnp.abs(rows.lower), jnp.abs(gap))))
    consistent = jnp.all(rows.kept | (jnp.abs(left) <= eps**0.4 * size))
    L, gap = jnp.where(rows.kept[:, None], L, 0), jnp.where(rows.kept & jnp.isfinite(gap), gap, 0)
    usable = consistent & ~jnp.any((L != 0) & ~known) & jnp.any(rows.kept)
    spread = dot(L, dot(jnp.where(jnp.isnan(cov), 0, cov), L.T))
    spread = jnp.where(usable, spread, 0) + jnp.diag(~(rows.kept & usable))
    inverse, log_det = symmetric_inverse(spread)
    usable &= jnp.isfinite(log_det) & jnp.all(diagonal(spread) * diagonal(inverse) < eps**-0.8)
    statistic = jnp.sum(gap * apply(inverse, gap))
    return jnp.where(usable, statistic, jnp.nan), rows.kept
