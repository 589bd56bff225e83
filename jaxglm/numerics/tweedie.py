"""The Tweedie density at its own mean, and draws from it.

Scaled by its mean the distribution depends only on the power and on ξ = φ μ ** (power − 2). Below
power 2 it is a Poisson sum of gammas, and above it an exponentially tilted stable law.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxglm.numerics.draws import poisson
from jaxglm.numerics.interpolation import interpolated
from jaxglm.numerics.roots import bisect
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import Values, log_poisson_peak, polynomial, where

_TABLE, _WINDOW, _NODES = 96, 12, 96
_MOST_PIECES = 2048


def _series(log_xi: Scalar, power: Scalar) -> Scalar:
    """The sum over the number of gammas j, whose terms peak at j = λ."""
    shape, log_rate = (2 - power) / (power - 1), -log_xi - jnp.log(2 - power)

    def total(j: Array, half_deviance: Array) -> Scalar:
        fixed = log_poisson_peak(j) + log_poisson_peak(j * shape) + jnp.log(j * shape)
        return jax.nn.logsumexp(fixed - (1 + shape) * half_deviance)

    # Up to λ = 35 every row has the same j, so all that depends on j alone is computed once.
    few = log_rate < math.log(35)
    j, log_few = jnp.arange(1, _TABLE + 1, dtype=log_xi.dtype), where(few, log_rate, 0)
    low = total(j, j * (jnp.log(j) - log_few) - (j - jnp.exp(log_few)))
    # Beyond, the terms are a smooth bell, which a few of them sum to within rounding.
    log_rate = where(few, 4, log_rate)
    rate = jax.lax.stop_gradient(jnp.exp(log_rate))
    spacing = jax.lax.stop_gradient(jnp.maximum(jnp.sqrt(rate / (1 + shape)) / 1.3, 1))
    j = jnp.maximum(jnp.round(rate) + spacing * jnp.arange(-_WINDOW, _WINDOW + 1), 0.1)
    excess = j - jnp.exp(log_rate)
    high = total(j, j * jnp.log1p(excess * jnp.exp(-log_rate)) - excess) + jnp.log(spacing)
    return where(few, low, high)


def _log_sinc(x: Values, sine: Values) -> Values:
    s = x * x
    series = -s * polynomial(s, [1 / 6, 1 / 180, 1 / 2835, 1 / 37800])
    return where(x < 0.05, series, jnp.log(where(x < 0.05, 1, sine / jnp.maximum(x, 0.05))))


def _log_kanter(t: Values, a: Scalar) -> Values:
    """The log of Kanter's function for a stable law of index a, over its value at 0.

    Its angle, in (0, π), is given as t, the tangent of half of it.
    """
    u = 2 * jnp.arctan(t)
    parts = [_log_sinc(c * u, jnp.sin(c * u)) for c in (a, 1 - a)]
    return (a * parts[0] - _log_sinc(u, 2 * t / (1 + t * t))) / (1 - a) + parts[1]


def _integral(log_xi: Scalar, power: Scalar) -> Scalar:
    """Zolotarev's integral. Above power 2 the series alternates, and cancels for a small ξ."""
    a = (power - 2) / (power - 1)
    z = jnp.exp(-log_xi) / ((power - 1) * (power - 2))
    width = jax.lax.stop_gradient(jnp.minimum(1 / jnp.sqrt(a * z), 1))

    def matters(v: Scalar) -> Array:
        return z * jnp.expm1(_log_kanter(width * jnp.sinh(v), a)) < 40

    step = bisect(matters, 0 * width, 0 * width + 32, max_evaluations=9).high / _NODES
    v = step * jnp.asarray(np.arange(_NODES) + 0.5, width.dtype)
    t = width * jnp.sinh(v)
    log_k = _log_kanter(t, a)
    terms = log_k - z * jnp.expm1(log_k) + jnp.log(jnp.cosh(v) / (1 + t * t))
    return jax.nn.logsumexp(terms) + jnp.log(2 * width * step * z * (power - 2) / math.pi)


def log_peak(log_xi: Scalar, power: Scalar) -> Scalar:
    """log(μ f(μ)), for a power of at least 1.

    Both formulas cancel as the power nears 2, the gamma's. The density is smooth there, so within h
    of 2 it is the parabola through the three.
    """
    h = 1e-3 if log_xi.dtype == jnp.float64 else 3e-2
    below, above = (power > 1) & (power < 2 - h), power > 2 + h
    low = jax.lax.cond(above, lambda x, _: 0 * x, _series, log_xi, where(below, power, 2 - h))
    high = jax.lax.cond(below, lambda x, _: 0 * x, _integral, log_xi, where(above, power, 2 + h))
    gamma, t = log_poisson_peak(jnp.exp(-log_xi)) - log_xi, (power - 2) / h
    between = gamma + t * (high - low + t * (high - 2 * gamma + low)) / 2
    # At power 1 the response is φ times a count.
    count = jnp.exp(-log_xi)
    whole = jnp.abs(count - jnp.round(count)) <= 1e-6 * count
    lattice = where(whole, log_poisson_peak(count) - log_xi, jnp.nan)
    return where(power == 1, lattice, where(below, low, where(above, high, between)))


log_peaks = interpolated(log_peak, 0.65)
"""The same for many rows. Near power 1 the density ripples, and no table serves."""


def draw(key: PRNGKeyArray, xi: Values, power: Scalar) -> Values:
    """Draws with mean 1 and variance ξ."""

    def compound() -> Values:
        first, second = jax.random.split(key)
        count = poisson(first, 1 / (xi * (2 - power)))
        shape = count * (2 - power) / where(power > 1, power - 1, 1)
        total = jax.random.gamma(second, where(count > 0, shape, 1), dtype=xi.dtype)
        return xi * where((power > 1) & (count > 0), total * (power - 1), count)

    def gamma() -> Values:
        return xi * jax.random.gamma(key, 1 / xi, dtype=xi.dtype)

    branch = (power >= 2).astype(int) + (power > 2)
    return jax.lax.switch(branch, [compound, gamma, lambda: _tilted_stable(key, xi, power)])


def _tilted_stable(key: PRNGKeyArray, xi: Values, power: Scalar) -> Values:
    """A sum of stable pieces, each small enough to survive the tilt one time in e.

    Where that would take thousands of pieces the sum is all but normal, and a shifted gamma with
    its first three cumulants stands in.
    """
    a, tilt = (power - 2) / (power - 1), 1 / (xi * (power - 2))
    exact = (tilt > 0) & (tilt <= _MOST_PIECES)
    pieces = where(exact, jnp.ceil(tilt), 0)

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        attempts, left, total = state
        u, e, f = jax.random.uniform(jax.random.fold_in(key, attempts), (3, *xi.shape), xi.dtype)
        log_k = _log_kanter(jnp.tan(u * math.pi / 2), a) + jnp.log(1 - a) + jnp.log(a) * a / (1 - a)
        piece = jnp.exp((jnp.log(tilt / pieces) + (1 - a) * (log_k - jnp.log(-jnp.log(e)))) / a)
        kept = (left > 0) & (piece < -jnp.log(f))
        return attempts + 1, left - kept, total + where(kept, piece, 0)

    _, _, total = jax.lax.while_loop(
        lambda state: jnp.any(state[1] > 0) & (state[0] <= 100 * _MOST_PIECES),
        propose,
        (jnp.int32(1), pieces, jnp.zeros_like(xi)),
    )
    scale = power * xi / 2
    nearly = scale * jax.random.gamma(jax.random.fold_in(key, 0), xi / scale**2, dtype=xi.dtype)
    return where(exact, total / (a * tilt), 1 - xi / scale + nearly)
