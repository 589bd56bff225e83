"""Two-sided tails and quantiles of the normal and Student's t. `df=None` means the normal."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxglm.numerics.special import Values, log_ndtr, log_poisson_peak

# Gauss–Legendre nodes and weights on (0, 1), for each of the panels of the integral below.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2
_PANELS = np.array([0, 1 / 16, 1 / 4, 1, 2.5, 5, 10, 20, 40, 80])


def _log_t_tail(t: Values, df: Values) -> Values:
    """log P(|T| > t), for t ≥ 0.

    With T = √df sinh u the density is cosh(u)^−df / B(df/2, 1/2), which is smooth and log-concave.
    Its integral from the lower limit, relative to its value there, neither under- nor overflows,
    holds for any df where `betainc` loses digits, and has derivatives in df.
    """
    x = t / jnp.sqrt(df)
    big = x > 1
    ratio = jnp.where(big, 1 / jnp.where(big, x, 1), x)
    log_cosh = jnp.log1p(ratio**2) / 2 + jnp.log(jnp.where(big, x, 1))
    tanh = jnp.where(big, 1, ratio) / jnp.sqrt(1 + ratio**2)
    width = jax.lax.stop_gradient(1 / jnp.minimum(df * tanh + jnp.sqrt(df * (1 - tanh**2)), df))
    lengths = np.diff(_PANELS)[:, None]
    nodes = jnp.asarray((_PANELS[:-1, None] + lengths * _NODES).ravel(), t.dtype)
    weights = jnp.asarray((lengths * _WEIGHTS).ravel(), t.dtype)
    v = width[..., None] * nodes
    # log(cosh v + tanh · sinh v), which is log cosh(u + v) − log cosh(u).
    short = jnp.minimum(v, 20)
    growth = jnp.log1p(2 * jnp.sinh(short / 2) ** 2 + tanh[..., None] * jnp.sinh(short)) + (
        v - short
    )
    integral = width * jnp.sum(weights * jnp.exp(-df[..., None] * growth), axis=-1)
    # log Γ(a + 1/2) − log Γ(a), without the cancellation of two log-gammas.
    a = df / 2
    log_gammas = (
        a * jnp.log1p(0.5 / a)
        - 0.5
        + jnp.log(a)
        - jnp.log(a + 0.5) / 2
        + log_poisson_peak(a)
        - log_poisson_peak(a + 0.5)
    )
    return math.log(2 / math.sqrt(math.pi)) + log_gammas - df * log_cosh + jnp.log(integral)


@jax.jit
def log_two_sided(statistic: Values, df: Values | None) -> Values:
    """The log of the two-sided p-value; NaN where the statistic is."""
    good = jnp.isfinite(statistic) & (True if df is None else df > 0)
    size = jnp.abs(jnp.where(good, statistic, 1))
    if df is None:
        tail = math.log(2) + log_ndtr(-size)
    else:
        tail = _log_t_tail(size, jnp.where(good, df, 1))
    return jnp.where(good, jnp.minimum(tail, 0), jnp.where(jnp.isinf(statistic), -jnp.inf, jnp.nan))


@jax.jit
def critical_value(tail: Array, df: Values | None) -> Values:
    """The c with P(|T| > c) = tail."""
    normal = -jax.scipy.special.ndtri(tail / 2)
    if df is None:
        return normal
    good = df > 0
    safe = jnp.where(good, df, 1)

    def miss(log_c: Values) -> Values:
        return _log_t_tail(jnp.exp(log_c), safe) - jnp.log(tail)

    def newton(f, log_c: Values) -> Values:
        def step(_: Array, log_c: Values) -> Values:
            value, slope = jax.jvp(f, (log_c,), (jnp.ones_like(log_c),))
            return log_c - value / slope

        return jax.lax.fori_loop(0, 12, step, log_c)

    start = jnp.broadcast_to(jnp.log(normal), safe.shape).astype(safe.dtype)
    log_c = jax.lax.custom_root(miss, start, newton, lambda linear, b: b / linear(jnp.ones_like(b)))
    return jnp.where(good, jnp.exp(log_c), jnp.nan)
