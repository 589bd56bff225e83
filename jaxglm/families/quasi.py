"""Quasi-likelihood: a variance function in place of a distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool

from jaxglm.families.base import Family
from jaxglm.families.links import MeanLink, as_pytree
from jaxglm.numerics.precision import over_arrays
from jaxglm.numerics.shapes import Flag, Scalar
from jaxglm.numerics.special import epsilon, sigmoids, where

_NO_DISTRIBUTION = "A Quasi family has a variance function but no θ, no A and no distribution."


class Quasi(Family):
    """Var y = φ V(μ), and nothing more. A fit must be given a link.

    V takes one mean, and may be an equinox module with parameters. The means lie between the
    points among −1, 0 and 1 at which V is not positive.

        fit = jg.fit(X, y, jg.Quasi(lambda mu: (mu * (1 - mu)) ** 2), link="logit")
    """

    function: Callable[[Array], Array]

    default_link = None
    has_dispersion = True
    has_log_partition = False
    is_vector = False
    support_advice = " The variance function must be positive from there to the other responses."

    def __init__(self, variance: Callable[[Array], Array]):
        self.function = as_pytree(variance)

    def log_partition(self, theta: Scalar) -> Scalar:
        raise TypeError(_NO_DISTRIBUTION)

    def variance(self, mean: ArrayLike) -> Array:
        return over_arrays(_variance, self, (mean,), (0,))

    def mean_range(self) -> tuple[Scalar, Scalar]:
        integral = _Integral(self, jax.dtypes.canonicalize_dtype(float))
        return integral.low, integral.high

    def in_support(self, y: Array) -> Flag:
        return _Integral(self, y.dtype).starts_at(y)

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return _Integral(self, t.dtype).loss(t, link.mean(eta).astype(t.dtype))

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return _Integral(self, t.dtype).deviance(t, link.mean(eta).astype(t.dtype))

    def inverse_mean(self, mean: Array) -> Array:
        raise TypeError(_NO_DISTRIBUTION)


def _variance(family: Quasi, mean: Scalar) -> Scalar:
    return jnp.asarray(family.function(mean), mean.dtype)


def _integrate(fn: Callable[[Scalar], Scalar], start: Scalar, end: Scalar, nodes: int) -> Scalar:
    x, w = (jnp.asarray(a / 2, end.dtype) for a in np.polynomial.legendre.leggauss(nodes))
    return (end - start) * jnp.sum(w * jax.vmap(fn)(start + (0.5 + x) * (end - start)))


class _Integral:
    """The loss is ∫ (y − t) / V(t) dt from μ to y, taken on a scale that spreads out the ends."""

    def __init__(self, family: Quasi, dtype: DTypeLike):
        self.V = lambda mean: _variance(family, mean)
        probes = jax.lax.stop_gradient(jax.vmap(self.V)(jnp.asarray([-1, 0, 0.5, 1], dtype)))
        minus, zero, half, one = (probes > 0) & (probes < np.inf)
        low = jnp.select([~half & ~one, ~half, ~zero, ~minus], [1, 0.5, 0, -1], -np.inf)
        self.low, self.high = low.astype(dtype), where(half & ~one, 1, np.inf).astype(dtype)

    def _spread(self, mean: Scalar) -> Scalar:
        below, above = jnp.isfinite(self.low), jnp.isfinite(self.high)
        gaps = where(below, mean - self.low, 1) / where(above, self.high - mean, 1)
        return where(below | above, jnp.log(gaps), jnp.arcsinh(mean))

    def _unspread(self, u: Scalar) -> Scalar:
        below, above = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = where(below, self.low, 0), where(above, self.high, 0)
        grown = jnp.exp(u)
        upwards = where(above, (high - low) * sigmoids(u)[0], grown)
        return where(below, low + upwards, where(above, high - 1 / grown, jnp.sinh(u)))

    def _integrand(self, y: Scalar) -> Callable[[Scalar], Scalar]:
        def at(u: Scalar) -> Scalar:
            t, dt = jax.jvp(self._unspread, (u,), (jnp.ones_like(u),))
            return (y - t) * (dt / self.V(t))

        return at

    def _side(self, y: Scalar) -> Scalar:
        return where(y == self.low, -1, where(y == self.high, 1, 0)).astype(y.dtype)

    def _tail(self, y: Scalar, far: Scalar) -> Scalar:
        """The integral from `far` to the end that y is on, where V is a power of the gap."""
        value, change = jax.jvp(self._integrand(y), (far,), (jnp.ones_like(far),))
        rate = -self._side(y) * change / where(value == 0, 1, value)
        converges = (rate > 1e-3) | (value == 0)
        return where(converges, jnp.abs(value) / where(rate > 1e-3, rate, 1), jnp.nan)

    def _inside(self, y: Scalar, mean: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        """A mean inside the range; and whether the true one has rounded to the end that y is on."""
        gap = where(y == 0, epsilon(y) ** 4, 4 * epsilon(y))
        inside = (mean >= self.low) & (mean <= self.high)
        arrived = (self._side(y) != 0) & inside & (jnp.abs(mean - y) < gap)
        return where(arrived, y - self._side(y) * gap, mean), arrived

    def loss(self, y: Scalar, mean: Scalar) -> Scalar:
        mean, arrived = self._inside(y, mean)
        # The value only guides the line search, so a short rule will do. The derivatives come
        # from a second integral, over an interval of no length, and are exact to sixth order.
        at = jax.lax.stop_gradient(mean)
        end = where(self._side(y) == 0, self._spread(y), 0)
        value = jax.lax.stop_gradient(_integrate(self._integrand(y), self._spread(at), end, 12))
        unbounded = jnp.isnan(self._tail(y, self._side(y) * _reach(y)))
        value = where((self.V(at) > 0) & ~(arrived & unbounded), value, jnp.nan)
        return value + _integrate(lambda t: (t - y) / self.V(t), at, mean, 3)

    def deviance(self, y: Scalar, mean: Scalar) -> Scalar:
        mean, _ = self._inside(y, mean)
        side, start = self._side(y), self._spread(mean)
        # A gap from 0 can be far smaller than one from any other end.
        far = side * jnp.maximum(side * start + where(y == 0, _reach(y), 0), _reach(y))
        end = where(side == 0, self._spread(where(side == 0, y, mean)), far)
        tail = self._tail(y, where(side == 0, start, far))
        return 2 * (_integrate(self._integrand(y), start, end, 48) + where(side == 0, 0, tail))

    def starts_at(self, y: Scalar) -> Bool[Array, ""]:
        return (self._side(y) != 0) | (self.V(y) >= 0)


def _reach(y: Scalar) -> float:
    """How near an end, on the spread scale, a gap from it still has half its digits."""
    return -float(np.log(epsilon(y))) / 2
