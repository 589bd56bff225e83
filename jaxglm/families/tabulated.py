"""What follows from a scalar A alone: the range of the mean, θ(μ), and the conjugate."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxglm.families.domain import MeanRange
from jaxglm.families.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.numerics.monotone import Limit, Monotone
from jaxglm.numerics.packing import floats_as
from jaxglm.numerics.roots import implicit_root, where_needed
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import derivative, epsilon, largest, where, with_derivative

if TYPE_CHECKING:
    from jaxglm.families.base import Family


_REACH, _PER_UNIT = 40, 12  # of the interpolation's nodes, on the scale of log μ


def mean_at(family: "Family", eta: Scalar, link: AbstractLink) -> Scalar:
    """μ(η); NaN where θ is outside its domain."""
    if isinstance(link, MeanLink):
        return link.mean(eta)
    theta = link(eta)
    value, mean = jax.jvp(family.log_partition, (theta,), (jnp.ones_like(theta),))
    return where(jnp.isfinite(value) & family.in_domain(theta), mean, jnp.nan)


def natural_loss(family: "Family", theta: Scalar) -> Callable[[Scalar], Scalar]:
    """t ↦ A(θ) − t θ."""
    partition, inside = family.log_partition(theta), family.in_domain(theta)
    partition = partition if inside is True else where(inside, partition, jnp.nan)
    return lambda t: partition - t * theta


def _vanishing(x: Scalar) -> float:
    """A mean so small that the derivatives of θ(μ) would soon overflow."""
    return largest(x) ** (-1 / 3)


class Tabulated:
    """Two tables of A′. One covers every magnitude: it gives the limits, and brackets θ(μ). The
    other interpolates θ(μ) for usual means, so that a row needs one Newton step and no search."""

    def __init__(self, family: "Family", dtype: DTypeLike):
        self.family = family
        hint = family.initial(jnp.ones((), dtype))
        self.means = Monotone(lambda theta: mean_at(family, theta, NaturalLink()), dtype, hint=hint)
        # An end itself is allowed if A* has a limit there: a Poisson's 0, but not a Gamma's.
        self.closed, ends = [], []
        for end in self.means.limits:
            last, before = (end.value * t - family.log_partition(t) for t in (end.at, end.before))
            self.closed.append(jnp.abs(last - before) < 1e-3 * (1 + jnp.abs(last)))
            ends.append(end._replace(error=where(self.closed[-1], end.error, 0)))
        self.low, self.high = self.means.limits = (ends[0], ends[1])
        self.range = MeanRange(self.low.value, self.high.value, self.low.error, self.high.error)
        self.stops = [where(self.closed[k], ends[k].at, (-np.inf, np.inf)[k]) for k in (0, 1)]
        self.cubics = jax.lax.stop_gradient(self._cubics(dtype))

    def _spread(self, mean: Scalar) -> tuple[Scalar, Scalar]:
        """A mean's place on the whole line, and its distance from an end.

        The place is a logarithm or a logit, or with no end asinh μ.
        """
        low, high = (end.value for end in self._ends(mean.dtype))
        above, below = where(low > -np.inf, mean - low, 1), where(high < np.inf, high - mean, 1)
        free, size = (low == -np.inf) & (high == np.inf), jnp.abs(mean).astype(jnp.float32)
        ratio = above.astype(jnp.float32) / below.astype(jnp.float32)
        log = jnp.log(where(free, size + jnp.sqrt(size * size + 1), ratio))
        room = where(free, 1 + jnp.abs(mean), jnp.minimum(mean - low, high - mean))
        return where(free & (mean < 0), -log, log), room

    def _cubics(self, dtype: DTypeLike) -> list[Array]:
        """The coefficients of Hermite's cubic for θ between each two nodes, after a NaN."""
        low, high = self.low.value, self.high.value
        u = jnp.asarray(np.arange(-_REACH * _PER_UNIT, _REACH * _PER_UNIT + 1) / _PER_UNIT, dtype)

        def means(u: Array) -> Array:
            grown = jnp.exp(u)
            upwards = where(high < np.inf, (high - low) / (1 + 1 / grown), grown)
            return where(
                low > -np.inf, low + upwards, where(high < np.inf, high - 1 / grown, jnp.sinh(u))
            )

        mean, rate = with_derivative(means)(u)
        theta = jax.vmap(self.means.solve)(mean)
        slope = (
            rate / _PER_UNIT / jax.vmap(derivative(derivative(self.family.log_partition)))(theta)
        )
        rise, left, right = jnp.diff(theta), slope[:-1].astype(dtype), slope[1:].astype(dtype)
        parts = [theta[:-1], left, 3 * rise - 2 * left - right, left + right - 2 * rise]
        return [jnp.pad(part, (1, 0), constant_values=np.nan) for part in parts]

    def rough_natural(self, mean: Scalar, terms: int = 4) -> Scalar:
        """θ(μ) to about seven digits, or to one with the cubic's first term; NaN off the table."""
        place, last = self._spread(mean)[0] * _PER_UNIT, _REACH * _PER_UNIT
        # Without the barrier XLA would take the logarithm in the gathers' loop, one row at a time.
        place = jax.lax.optimization_barrier(where(jnp.abs(place) < last, place, -last - 1))
        node = jnp.floor(place)
        index = node.astype(jnp.int32) + last
        parts = [
            part.astype(mean.dtype)
            .at[index + 1]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
            for part in self.cubics[:terms]
        ]
        s, theta = (place - node).astype(mean.dtype), parts.pop()
        for part in reversed(parts):
            theta = theta * s + part
        return theta

    def _is_close(self, mean: Scalar, miss: Scalar) -> Bool[Array, ""]:
        """Whether A′ at a rough θ is so near a mean that the square of the miss is negligible."""
        return jnp.abs(miss) <= 2e-6 * self._spread(mean)[1] + 4 * epsilon(mean) * jnp.abs(mean)

    @property
    def whole_line(self) -> Bool[Array, ""]:
        """Whether A seems to be finite for every θ."""
        far = jnp.asarray([-64, -1, 0, 1, 64], self.low.value.dtype)
        return jnp.all(jnp.isfinite(jax.vmap(self.mean)(far)))

    def mean(self, theta: Scalar) -> Scalar:
        return mean_at(self.family, self._clipped(theta), NaturalLink())

    def reaches(self, t: Scalar) -> Bool[Array, ""]:
        """Whether a statistic has a finite deviance."""
        valid = self.means.exists
        for sign, end, closed in zip((1, -1), (self.low, self.high), self.closed, strict=True):
            inward = sign * (t - end.value)
            valid &= where(closed, inward >= -end.error, inward > 0)
        return valid

    def _solve(self, mean: Scalar) -> Scalar:
        if (closed := self.family.inverse_mean(mean)) is not None:
            return closed
        mean_of = derivative(self.family.log_partition)

        def solve() -> Scalar:
            rough = self.rough_natural(mean)
            if mean.dtype != self.low.value.dtype:
                return rough  # in a lower precision it only steers
            value, variance = with_derivative(mean_of)(rough)
            theta = (rough - (value - mean) / variance).astype(mean.dtype)
            close = self._is_close(mean, value - mean) & (variance > 0)
            return where_needed(~close & ~jnp.isnan(mean), self.means.solve, mean, theta)

        return implicit_root(
            lambda theta: (mean_of(theta) - mean).astype(mean.dtype), solve, jnp.zeros_like(mean)
        )

    def natural(self, mean: Scalar) -> Scalar:
        """θ(μ): infinite at an end of the mean's range, NaN beyond it."""
        low, high = mean == self.low.value, mean == self.high.value
        theta = self.means.solve(where(low | high, self.means.middle, mean))
        return where(low, -jnp.inf, where(high, jnp.inf, theta))

    def conjugate(self, t: Scalar) -> Scalar:
        """A*(t), the supremum over θ of t θ − A(θ)."""
        if (closed := self.family.conjugate(t)) is not None:
            return closed
        theta, _ = self._reaching(t, 0.0)
        return t * theta - self.family.log_partition(theta)

    def rough_conjugates(self, t: Rows) -> Rows:
        """A* of each row, with no derivative; NaN where the interpolation does not give it.

        It is a maximum over θ, so a rough θ leaves an error of second order.
        """
        A, ends = self.family.log_partition, (self.low, self.high)

        def inner(t: Scalar) -> Scalar:
            theta = self.rough_natural(t)
            partition, mean = with_derivative(A)(theta)
            return where(self._is_close(t, mean - t), t * theta - partition, np.nan)

        low, high = (jnp.abs(t - end.value) <= end.error for end in ends)
        outer = where(low, *(end.value * end.at - A(end.at) for end in ends)).astype(t.dtype)
        inside = where_needed(~jnp.all(low | high), jax.vmap(inner), t, t)
        return where(low | high, outer, inside)

    def loss(self, eta: Scalar, link: AbstractLink) -> Callable[[Scalar], Scalar]:
        """t ↦ A(θ(η)) − t θ(η)."""
        if isinstance(link, NaturalLink):
            return self._natural_loss(link(eta))
        theta, end = self._from_mean(eta, link)
        partition = self.family.log_partition(theta)

        def loss(t: Scalar) -> Scalar:
            # A mean that has rounded to an end of its range no longer responds to a t away from it.
            lost = jnp.abs(t - end.value) > end.error + _vanishing(eta)
            return partition - t * theta + where(lost, largest(eta) / 100, 0)

        return loss

    def deviance(self, t: Scalar, eta: Scalar, link: AbstractLink) -> Scalar:
        A, (saturated, end) = self.family.log_partition, self._reaching(t, 0.0)
        half = t * saturated - A(saturated) + self.loss(eta, link)(t)
        # Where that sum has cancelled, θ is near θ(t), and one point of A″ between them gives it.
        theta = link(eta) if isinstance(link, NaturalLink) else self._from_mean(eta, link)[0]
        size = jnp.abs(t * saturated) + jnp.abs(A(saturated))
        cancelled = jnp.isnan(end.value) & (half < epsilon(t) ** 0.55 * size)
        if isinstance(link, NaturalLink):
            mean = derivative(A)(where(cancelled, theta, self.means.anchor))
        else:
            mean = mean_at(self.family, eta, link)
        gap = where(cancelled, mean - t, 0)
        between = where(cancelled, theta + (saturated - theta) / 3, self.means.anchor)
        return where(cancelled, gap * (gap / derivative(derivative(A))(between)), 2 * half)

    def _clipped(self, theta: Scalar) -> Scalar:
        """θ, stopped where the mean reaches an end of its range."""
        low, high = (stop.astype(theta.dtype) for stop in self.stops)
        return jnp.minimum(jnp.maximum(theta, low), high)

    def _natural_loss(self, theta: Scalar) -> Callable[[Scalar], Scalar]:
        """Past those stops A is a straight line, where as written it may overflow or be noise."""
        clipped = self._clipped(theta)
        within, beyond = natural_loss(self.family, clipped), theta - clipped

        low, high = self._ends(theta.dtype)

        def slope(end: Limit, t: Scalar) -> Scalar:
            gap = where(jnp.isfinite(end.value), end.value, 0) - t
            return gap * (jnp.abs(gap) > end.error)

        def loss(t: Scalar) -> Scalar:
            below, above = slope(low, t) * (beyond < 0), slope(high, t) * (beyond > 0)
            return within(t) + (below + above) * beyond

        return loss

    def _from_mean(self, eta: Scalar, link: AbstractLink) -> tuple[Scalar, Limit]:
        mean = mean_at(self.family, eta, link).astype(eta.dtype)
        return self._reaching(mean, _vanishing(mean))

    def _reaching(self, mean: Scalar, near: float) -> tuple[Scalar, Limit]:
        """A finite θ with this mean, and the end of the range that it is on (NaN if on neither)."""
        ends = self._ends(mean.dtype)
        low, high = (jnp.abs(mean - end.value) <= end.error + near for end in ends)
        end = jax.tree.map(lambda a, b: where(low, a, where(high, b, np.nan)), *ends)
        theta = self._solve(where(low | high, self.means.middle.astype(mean.dtype), mean))
        return where(low | high, end.at, theta), end

    def _ends(self, dtype: DTypeLike) -> tuple[Limit, Limit]:
        return floats_as(dtype, (self.low, self.high))
