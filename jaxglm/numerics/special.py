"""Special functions whose values and derivatives hold in the tails.

Autodiff of the textbook formulas cancels: it gives softplus'' = 0 from x = 37. Each rule here is
written in terms of functions from this module, so it holds at every order. A branch not taken gets
a harmless argument, because `where` lets NaN through in reverse mode.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxglm.numerics.platforms import by_platform

Values = Float[Array, "*shape"]

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def epsilon(x: Array) -> float:
    """The machine epsilon of x's dtype."""
    return float(jnp.finfo(jnp.result_type(x)).eps)


def largest(x: Array) -> float:
    """The largest finite number of x's dtype."""
    return float(jnp.finfo(jnp.result_type(x)).max)


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`jnp.where` for a boolean condition, without its nested `jit` and its casts of constants."""
    dtype, weak = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
    if weak:
        return jnp.where(condition, x, y)
    x, y = (a.astype(dtype) if isinstance(a, jax.Array) else np.asarray(a, dtype) for a in (x, y))
    if isinstance(condition, bool | np.bool_):
        return jnp.broadcast_arrays(x, y)[not condition]
    if np.ndim(condition):
        return jax.lax.select(*jnp.broadcast_arrays(condition, x, y))
    return jax.lax.select(condition, *jnp.broadcast_arrays(x, y))


def derivative(fn: Callable[[Values], Values]) -> Callable[[Values], Values]:
    """The derivative of a scalar or elementwise function, in forward mode."""
    return lambda x: with_derivative(fn)(x)[1]


def with_derivative(fn: Callable[[Values], Values]) -> Callable[[Values], tuple[Values, Values]]:
    """x ↦ (fn(x), fn′(x)), for a scalar or elementwise function."""
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))


def polynomial(x: Values, coefficients: Sequence[float | Array]) -> Values:
    """c0 + c1 x + c2 x² + ..., unrolled so that it fuses."""
    total = x * coefficients[-1] + coefficients[-2]
    for c in reversed(coefficients[:-2]):
        total = total * x + c
    return total


def xlogx(x: Values) -> Values:
    """x log x. At 0 it is 0, and its infinite derivative is taken as 0."""
    return x * jnp.log(where(x == 0, 1, x))


def root(x: Values) -> Values:
    """√x, and 0 with a derivative of 0 wherever x is not above 0."""
    return where(x > 0, jnp.sqrt(where(x > 0, x, 1)), 0)


def capped_exp(x: Values) -> Values:
    """exp(x), capped just short of overflow so that 0 times it is 0."""
    cap = math.log(largest(x)) - 4
    return jnp.exp(where(x > cap, cap, x))


@jax.custom_jvp
def expm1(x: Values) -> Values:
    """exp(x) − 1."""
    return jnp.expm1(x)


expm1.defjvps(lambda dx, _, x: dx * jnp.exp(x))


@jax.custom_jvp
def sigmoids(x: Values) -> tuple[Values, Values]:
    """The logistic function at x and at −x, from one exponential."""
    small = jnp.exp(-jnp.abs(x))
    large = 1 / (1 + small)
    return where(x > 0, 1, small) * large, where(x > 0, small, 1) * large


@sigmoids.defjvp
def _sigmoids_jvp(primals: tuple[Array], tangents: tuple[Array]):
    up, down = sigmoids(primals[0])
    first = up * down * tangents[0]
    return (up, down), (first, -first)


@jax.custom_jvp
def softpluses(x: Values) -> tuple[Values, Values]:
    """log(1 + exp(·)) at x and at −x, from one exponential and one logarithm."""
    shared = jnp.log1p(jnp.exp(-jnp.abs(x)))
    return jnp.maximum(x, 0) + shared, jnp.maximum(-x, 0) + shared


@softpluses.defjvp
def _softpluses_jvp(primals: tuple[Array], tangents: tuple[Array]):
    up, down = sigmoids(primals[0])
    return softpluses(primals[0]), (up * tangents[0], -down * tangents[0])


@jax.custom_jvp
def log_softplus(x: Values) -> Values:
    """log log(1 + exp(x)), which tends to x far to the left."""
    far = x < math.log(epsilon(x))
    return where(far, x, jnp.log(where(far, 1, softpluses(x)[0])))


@jax.custom_jvp
def _log_softplus_derivative(x: Values) -> Values:
    far = x < math.log(epsilon(x))
    return where(far, 1, sigmoids(x)[0] / where(far, 1, softpluses(x)[0]))


log_softplus.defjvps(lambda dx, _, x: dx * _log_softplus_derivative(x))


@_log_softplus_derivative.defjvp
def _log_softplus_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]):
    (x,), (dx,) = primals, tangents
    first, (up, down) = _log_softplus_derivative(x), sigmoids(x)
    # The difference cancels where the mean is small.
    series = up * polynomial(up, [-1 / 2, 1 / 12, 1 / 24, 19 / 720, 3 / 160, 863 / 60480])
    return first, first * where(up < 5e-3, series, down - first) * dx


@jax.custom_jvp
def _scaled_sigmoids(x: Values, a: Values) -> tuple[Values, Values]:
    """eˣ / (1 + a eˣ) and 1 / (1 + a eˣ)."""
    grown = jnp.exp(x)
    down = 1 / (1 + a * grown)
    return grown * down, down


@_scaled_sigmoids.defjvp
def _scaled_sigmoids_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]):
    (_, a), (dx, da) = primals, tangents
    up, down = _scaled_sigmoids(*primals)
    return (up, down), (up * (down * dx - up * da), -up * down * (a * dx + da))


@jax.custom_jvp
def scaled_softpluses(x: Values, a: Values) -> tuple[Values, Values]:
    """log(1 + a eˣ) / a and log(a + e⁻ˣ), which are `softpluses` at a = 1, and smooth down to 0."""
    grown = jnp.exp(x)
    log = jnp.log1p(a * grown)
    return jnp.where(a == 0, grown, log / a), log - x


def _scaled_softpluses_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]):
    (_, a), (dx, da) = primals, tangents
    values, (up, down) = scaled_softpluses(*primals), _scaled_sigmoids(*primals)
    first = second = jnp.zeros_like(up)
    if not isinstance(dx, jax.custom_derivatives.SymbolicZero):
        first, second = up * dx, -down * dx
    if not isinstance(da, jax.custom_derivatives.SymbolicZero):
        first -= up**2 * log1p_remainder(-a * up, -a * values[0]) * da
        second += up * da
    return values, (first, second)


scaled_softpluses.defjvp(_scaled_softpluses_jvp, symbolic_zeros=True)


def log1mexp(x: Values) -> Values:
    """log(1 − exp(x)), for x < 0."""
    near = x > -math.log(2)
    return where(near, jnp.log(-expm1(where(near, x, -1))), jnp.log1p(-jnp.exp(where(near, -1, x))))


def log_expm1(x: Values) -> Values:
    """log(exp(x) − 1), for x > 0."""
    return x + log1mexp(-x)


def greatest(x: Values) -> Array:
    """True for one element of a vector that is its greatest."""
    index = jnp.arange(len(x))
    return index == jnp.min(where(x == jnp.max(x), index, len(x)))


def log_total(top: Array, differences: Values) -> Values:
    """log Σ exp, of a vector less its element `top`."""
    return jnp.log1p(jnp.sum(where(top, 0, jnp.exp(differences))))


def logsumexp(x: Values) -> Values:
    """log Σ exp x. Taken about the greatest element, its derivatives do not cancel."""
    top = greatest(x)
    peak = jnp.sum(where(top, x, 0))
    return peak + log_total(top, x - peak)


def log1p_remainder(u: Values, log1p_u: Values) -> Values:
    """(u − log(1 + u)) / u², which is 1/2 at 0. The caller has log(1 + u) more exactly than u."""
    small = jnp.abs(u) < 0.05
    series = polynomial(where(small, -u, 0), [1 / k for k in range(2, 15)])
    u = where(small, 1, u)
    return where(small, series, (1 - log1p_u / u) / u)


# The asymptotic series of Mills' ratio, t Φ(−t) / φ(t) = 1 − u (1 − 3u + 15u² − ...), u = 1 / t².
_MILLS = [(-1.0) ** k * math.prod(range(1, 2 * k + 2, 2)) for k in range(10)]


def _normal_tail(x: Values) -> tuple[Array, Values, Values, Values]:
    """Whether x is far left; there, t = −x, the bracket in the series above, and its sum."""
    edge = 20.0 if epsilon(x) < 1e-10 else 8.0
    far = x < -edge
    t = where(far, -x, edge)
    bracket = polynomial(1 / t**2, _MILLS)
    return far, t, bracket, 1 - bracket / t**2


def _lesser_tail(x: Values) -> Values:
    return jax.lax.erfc(jnp.abs(x) * math.sqrt(0.5)) / 2


@jax.custom_jvp
def ndtr(x: Values) -> Values:
    """Φ(x), the standard normal distribution function."""
    return where(x > 0, 1 - _lesser_tail(x), _lesser_tail(x))


ndtr.defjvps(lambda dx, _, x: dx * jnp.exp(-(x**2) / 2 - HALF_LOG_2PI))


@jax.custom_jvp
def log_ndtr(x: Values) -> Values:
    """log Φ(x)."""
    far, t, _, mills = _normal_tail(x)
    left = jnp.log(where(far, mills / t, _lesser_tail(x)))
    left -= where(far, t**2 / 2 + HALF_LOG_2PI, 0)
    return where(x > 0, jnp.log1p(-_lesser_tail(x)), left)


@jax.custom_jvp
def _log_ndtr_derivative(x: Values) -> Values:
    far, t, _, mills = _normal_tail(x)
    return where(far, t / mills, jnp.exp(-(x**2) / 2 - HALF_LOG_2PI) / ndtr(x))


log_ndtr.defjvps(lambda dx, _, x: dx * _log_ndtr_derivative(x))


@_log_ndtr_derivative.defjvp
def _log_ndtr_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]):
    (x,), (dx,) = primals, tangents
    first = _log_ndtr_derivative(x)
    far, t, bracket, mills = _normal_tail(x)
    return first, -first * where(far, bracket / (t * mills), x + first) * dx


@jax.custom_jvp
def log_gumbel(x: Values) -> Values:
    """log(1 − exp(−exp(x))), the log of the complementary log-log's inverse."""
    return where(x < -40, x, log1mexp(-jnp.exp(x)))


@jax.custom_jvp
def _log_gumbel_derivative(x: Values) -> Values:
    z = capped_exp(x)
    return where(x < -40, 1, z * jnp.exp(-z) / -jnp.expm1(-z))


log_gumbel.defjvps(lambda dx, _, x: dx * _log_gumbel_derivative(x))


@_log_gumbel_derivative.defjvp
def _log_gumbel_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]):
    (x,), (dx,) = primals, tangents
    first, z = _log_gumbel_derivative(x), capped_exp(x)
    small = where(z < 0.1, z, 0)
    series = small / 2 + small**2 * polynomial(
        small**2, [1 / 12, -1 / 720, 1 / 30240, -1 / 1209600]
    )
    return first, -first * where(z < 0.1, series, z + first - 1) * dx


@jax.custom_jvp
def box_cox(x: Values, a: Values) -> Values:
    """(exp(a x) − 1) / a, which is x at a = 0."""
    return where(a == 0, x, jnp.expm1(a * x) / a)


def _box_cox_in_a(da: Array, value: Array, x: Array, a: Array) -> Array:
    small = jnp.abs(a * x) < 0.1
    terms = [(k + 1) / math.factorial(k + 2) for k in range(10)]
    series = x**2 * polynomial(where(small, a * x, 0), terms)
    return da * where(small, series, (x * jnp.exp(a * x) - value) / where(small, 1, a))


box_cox.defjvps(lambda dx, _, x, a: dx * jnp.exp(a * x), _box_cox_in_a)


_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]


def log_poisson_peak(x: Values) -> Values:
    """x log x − x − log Γ(x + 1): the log-probability that a Poisson of mean x equals x.

    The three terms cancel for large x. This is Stirling's series at x + 9, brought back down by
    the recurrence of Γ; it has no cancellation and costs two logarithms.
    """
    r = 1 / (x + 9)
    # (x + 1) ... (x + 8) / (x + 9)^8. Factors k and 9 − k give x r + k (9 − k) r².
    share, square = x * r, r * r
    falling = reduce(operator.mul, (share + k * (9 - k) * square for k in range(1, 5)))
    zero = x == 0
    log_ratio = where(zero, math.log(9), jnp.log1p(9 / where(zero, 1, x)))
    series = r * polynomial(square, _STIRLING)
    return 9 - x * log_ratio - HALF_LOG_2PI - series + jnp.log(falling**2 * r) / 2


_PEAKS = np.array([0.0] + [k * math.log(k) - k - math.lgamma(k + 1) for k in range(1, 32)])


@jax.custom_jvp
def log_poisson_peaks(counts: Float[Array, " n"]) -> Float[Array, " n"]:
    """`log_poisson_peak`. A GPU is bound by memory, and would gain nothing from a table."""
    return by_platform(_peaks_by_table, log_poisson_peak, counts)


def _peaks_by_table(counts: Float[Array, " n"]) -> Float[Array, " n"]:
    """The same for less than half the work, where the small counts are all whole."""
    small, r = counts < len(_PEAKS), 1 / counts
    index = where(small & (counts > 0), counts, 0).astype(jnp.int32)
    stirling = jnp.log(r) / 2 - HALF_LOG_2PI - r * polynomial(r * r, _STIRLING[:4])
    table = jnp.asarray(_PEAKS.astype(counts.dtype))
    peaks = where(
        small, table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), stirling
    )
    # Under `vmap` a loop that no model enters is skipped, and a branch is not.
    # The counts go through its state, or XLA would lift the body out of the loop.
    needed = jnp.any(small & (counts != index))
    state = (needed, where(needed, counts, peaks))
    return jax.lax.while_loop(lambda s: s[0], lambda s: (~s[0], log_poisson_peak(s[1])), state)[1]


log_poisson_peaks.defjvp(lambda primals, tangents: jax.jvp(log_poisson_peak, primals, tangents))
