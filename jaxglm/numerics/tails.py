"""Tails of the common distributions, as logarithms that do not underflow.

`df=None` means the normal in place of t, and χ² in place of F.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxglm.numerics.interpolation import interpolated
from jaxglm.numerics.roots import find_root
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import (
    Values,
    epsilon,
    expm1,
    log1mexp,
    log_ndtr,
    log_poisson_peak,
    sigmoids,
    softpluses,
    where,
)

Tails = tuple[Values, Values]
"""The logs of a lower and an upper tail, whose probabilities sum to 1."""

# Gauss–Legendre nodes and weights on (0, 1), for each of the panels of the integral below.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2
_PANELS = np.array([0, 1 / 16, 1 / 4, 1, 2.5, 5, 10, 20, 40, 80])


def _rule(like: Array) -> tuple[Array, Array]:
    lengths = np.diff(_PANELS)[:, None]
    nodes, weights = _PANELS[:-1, None] + lengths * _NODES, lengths * _WEIGHTS
    return jnp.asarray(nodes.ravel(), like.dtype), jnp.asarray(weights.ravel(), like.dtype)


def _log_t_tail(t: Values, df: Values) -> Values:
    """log P(|T| > t), for t ≥ 0.

    With T = √df sinh u the density is cosh(u)^−df / B(df/2, 1/2), which is smooth and log-concave.
    Its integral from the lower limit, relative to its value there, neither under- nor overflows,
    holds for any df where `betainc` loses digits, and has derivatives in df.
    """
    x = t / jnp.sqrt(df)
    big = x > 1
    ratio = where(big, 1 / where(big, x, 1), x)
    log_cosh = jnp.log1p(ratio**2) / 2 + jnp.log(where(big, x, 1))
    tanh = where(big, 1, ratio) / jnp.sqrt(1 + ratio**2)
    width = jax.lax.stop_gradient(1 / jnp.minimum(df * tanh + jnp.sqrt(df * (1 - tanh**2)), df))
    nodes, weights = _rule(t)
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


# The table needs a function on the whole line. Nothing reads its values below 0.
_log_t_tails = interpolated(lambda t, df: _log_t_tail(jnp.abs(t), df), 0.75)


@jax.jit
def log_two_sided(statistic: Values, df: Values | None) -> Values:
    """The log of the two-sided p-value; NaN where the statistic is."""
    good = jnp.isfinite(statistic) & (True if df is None else df > 0)
    size = jnp.abs(where(good, statistic, 1))
    if df is None:
        tail = math.log(2) + log_ndtr(-size)
    elif df.ndim:
        tail = _log_t_tail(size, where(good, df, 1))
    else:
        dtype = jnp.result_type(size, df)
        tail = _log_t_tails(size.astype(dtype), where(df > 0, df, 1).astype(dtype), good)
    endless = jnp.isinf(statistic) & (True if df is None else df > 0)
    return where(good, jnp.minimum(tail, 0), where(endless, -jnp.inf, jnp.nan))


@jax.jit
def critical_value(tail: Array, df: Values | None) -> Values:
    """The c with P(|T| > c) = tail."""
    normal = -jax.scipy.special.ndtri(tail / 2)
    if df is None:
        return normal

    def one(tail: Array, normal: Array, df: Array) -> Array:
        def residual(log_c: Array) -> Array:
            return jnp.log(tail) - _log_t_tail(jnp.exp(log_c), df)

        # The first term of the Cornish–Fisher expansion. The normal's value is a lower bound.
        start = jnp.log(normal) + jnp.log1p((normal**2 + 1) / (4 * df))
        tolerance = -(epsilon(df) ** 0.6) * jnp.log(tail)
        return jnp.exp(find_root(residual, start, jnp.log(normal) - 1, tolerance))

    good, dtype = df > 0, jnp.result_type(float, df)
    arguments = (a.astype(dtype) for a in (tail, normal, where(good, df, 1)))
    return where(good, jnp.vectorize(one)(*arguments), jnp.nan)


def normal_quantile(log_p: Scalar) -> Scalar:
    """The z with log Φ(z) = `log_p`, which may be too small to exponentiate."""
    far = (log_p < -60) & (log_p > -np.inf)
    target = where(far, log_p, -60)
    start, tolerance = jnp.sqrt(-2 * target), -(epsilon(log_p) ** 0.6) * target
    size = find_root(lambda t: target - log_ndtr(-t), start, 0, tolerance, wanted=far)
    return where(far, -size, jax.scipy.special.ndtri(jnp.exp(where(far, -1, log_p))))


def from_one_tail(log_tail: Values, is_upper: Array) -> Tails:
    """Both tails, from the one that is known accurately."""
    known = jnp.minimum(log_tail, -1e-30)
    other = log1mexp(known)
    return where(is_upper, other, known), where(is_upper, known, other)


def _both_tails(
    log_density: Values, fall: Callable[[Array], Array], derivative: Values, rate: Values
) -> Tails:
    """The logs of the lower and the upper tail of a log-concave density, at a point.

    The tail away from the mode is integrated as t's is. `fall(v)` is how far the log-density drops
    over a distance v, and `rate` is about the least at which it does so on that side.
    """
    nodes, weights = _rule(derivative)
    width = jax.lax.stop_gradient(1 / rate)
    drops = fall(where(derivative > 0, -width, width)[..., None] * nodes)
    return from_one_tail(
        log_density + jnp.log(width * jnp.sum(weights * jnp.exp(-drops), -1)), derivative <= 0
    )


def _half_deviance(a: Values, log_x: Values) -> Values:
    """a log(a / x) − a + x."""
    log_ratio = log_x - jnp.log(a)
    return a * (expm1(log_ratio) - log_ratio)


def log_gamma_tails(a: Values, x: Values) -> Tails:
    """log P(G ≤ x) and log P(G > x), for G a gamma of shape a > 0 and a finite x > 0."""
    a, x = jnp.broadcast_arrays(a, x)
    log_density = log_poisson_peak(a) + jnp.log(a) - _half_deviance(a, jnp.log(x))
    rate = jnp.abs(a - x) + jnp.sqrt(x)

    def fall(v: Array) -> Array:
        v = jnp.minimum(v, 40)
        return x[..., None] * (expm1(v) - v) - (a - x)[..., None] * v

    return _both_tails(log_density, fall, a - x, where(a > x, jnp.minimum(rate, a), rate))


def log_beta_tails(a: Values, b: Values, logit: Values) -> Tails:
    """log P(B ≤ x) and log P(B > x), for B a beta of shapes a, b > 0 and x of a finite logit."""
    a, b, logit = jnp.broadcast_arrays(a, b, logit)
    (p, q), (minus_log_q, minus_log_p), total = sigmoids(logit), softpluses(logit), a + b
    log_density = log_poisson_peak(a) + log_poisson_peak(b) - log_poisson_peak(total)
    log_density += jnp.log(a / total * b) - _half_deviance(a, jnp.log(total) - minus_log_p)
    log_density -= _half_deviance(b, jnp.log(total) - minus_log_q)
    derivative = a * q - b * p
    rate = jnp.minimum(jnp.abs(derivative) + jnp.sqrt(total * p * q), where(derivative > 0, a, b))

    def fall(v: Array) -> Array:
        # Written from the nearer end of (0, 1), in a form that overflows in neither direction.
        share, v = jnp.minimum(p, q)[..., None], where((logit > 0)[..., None], -v, v)
        short = jnp.minimum(v, 60)
        growth = jnp.log1p(share * expm1(short)) + (v - short) * (share > 1e-26)
        return total[..., None] * growth - where(logit > 0, b, a)[..., None] * v

    return _both_tails(log_density, fall, derivative, rate)


def log_poisson_tails(count: Values, mean: Values) -> Tails:
    """log P(Y ≤ count) and log P(Y > count), for a Poisson."""
    upper, lower = log_gamma_tails(count + 1, jnp.maximum(mean, 1e-30))
    return lower, upper


def log_negative_binomial_tails(count: Values, mean: Values, alpha: Values) -> Tails:
    """The same for the variance μ + α μ², with α ≥ 0."""
    spread = alpha * jnp.maximum(mean, count + 1) > 1e-9
    alpha = where(spread, alpha, 1).astype(mean.dtype)
    upper, lower = log_beta_tails(count + 1, 1 / alpha, jnp.log(alpha * jnp.maximum(mean, 1e-30)))
    poisson = log_poisson_tails(count, mean)
    return where(spread, lower, poisson[0]), where(spread, upper, poisson[1])


def log_binomial_tails(count: Values, p: Values, trials: Values | float) -> Tails:
    """The same for the successes in some trials."""
    logit = jnp.clip(jnp.log(p) - jnp.log1p(-p), -70, 70)
    upper, lower = log_beta_tails(count + 1, jnp.maximum(trials - count, 1), logit)
    return where(count < trials, lower, 0), where(count < trials, upper, -np.inf)


def at_and_below(
    tails: Callable[..., Tails], count: Values, *parameters: Values | float
) -> tuple[Tails, Tails]:
    """`tails(k, *parameters)` for k the nearest whole count, and for the one below it."""

    def at(k: Values) -> Tails:
        lower, upper = tails(jnp.maximum(k, 0), *parameters)
        return where(k < 0, -np.inf, lower), where(k < 0, 0, upper)

    return at(jnp.round(count)), at(jnp.round(count) - 1)


@jax.jit
def log_upper_tail(statistic: Values, df: Values, denominator_df: Values | None) -> Values:
    """The log of the p-value of a χ² statistic, or of an F; NaN where any argument is."""
    known = (statistic >= 0) & (df > 0) & (True if denominator_df is None else denominator_df > 0)
    good = known & (statistic > 0) & (statistic < jnp.inf)
    x, a = where(good, statistic, 1), where(good, df, 1) / 2
    if denominator_df is None:
        tail = log_gamma_tails(a, x / 2)[1]
    else:
        b = where(good, jnp.minimum(denominator_df, 1e12), 1) / 2
        tail = log_beta_tails(a, b, jnp.log(x) + jnp.log(a / b))[1]
    return where(good, tail, where(known, where(statistic > 0, -jnp.inf, 0), jnp.nan))
