"""What follows from a scalar A alone: the range of the mean, θ(μ), and the conjugate."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxglm.families.domain import MeanRange
from jaxglm.families.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.numerics.monotone import Limit, Monotone
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import derivative, epsilon, largest

if TYPE_CHECKING:
    from jaxglm.families.base import Family


def mean_at(family: "Family", eta: Scalar, link: AbstractLink) -> Scalar:
    """μ(η); NaN where θ is outside its domain."""
    if isinstance(link, MeanLink):
        return link.mean(eta)
    theta = link(eta)
    value, mean = jax.jvp(family.log_partition, (theta,), (jnp.ones_like(theta),))
    return jnp.where(jnp.isfinite(value) & family.in_domain(theta), mean, jnp.nan)


def natural_loss(family: "Family", theta: Scalar) -> Callable[[Scalar], Scalar]:
    """t ↦ A(θ) − t θ."""
    partition, inside = family.log_partition(theta), family.in_domain(theta)
    partition = partition if inside is True else jnp.where(inside, partition, jnp.nan)
    return lambda t: partition - t * theta


def _vanishing(x: Scalar) -> float:
    """A mean so small that the derivatives of θ(μ) would soon overflow."""
    return largest(x) ** (-1 / 3)


class Tabulated:
    """A table of A′, which gives its limits and brackets θ(μ)."""

    def __init__(self, family: "Family", dtype: DTypeLike):
        self.family = family
        hint = family.initial(jnp.ones((), dtype))
        self.means = Monotone(lambda theta: mean_at(family, theta, NaturalLink()), dtype, hint=hint)
        # An end itself is allowed if A* has a limit there: a Poisson's 0, but not a Gamma's.
        self.closed, ends = [], []
        for end in self.means.limits:
            last, before = (end.value * t - family.log_partition(t) for t in (end.at, end.before))
            self.closed.append(jnp.abs(last - before) < 1e-3 * (1 + jnp.abs(last)))
            ends.append(end._replace(error=jnp.where(self.closed[-1], end.error, 0)))
        self.low, self.high = self.means.limits = (ends[0], ends[1])
        self.range = MeanRange(self.low.value, self.high.value, self.low.error, self.high.error)

    @property
    def whole_line(self) -> Bool[Array, ""]:
        """Whether A seems to be finite for every θ."""
        far = jnp.asarray([-64, -1, 0, 1, 64], self.low.value.dtype)
        return jnp.all(jnp.isfinite(jax.vmap(self.mean)(far)))

    def mean(self, theta: Scalar) -> Scalar:
        return mean_at(self.family, self._clipped(theta)[0], NaturalLink())

    def reaches(self, t: Scalar) -> Bool[Array, ""]:
        """Whether a statistic has a finite deviance."""
        valid = self.means.found
        for sign, end, closed in zip((1, -1), (self.low, self.high), self.closed, strict=True):
            inward = sign * (t - end.value)
            valid &= jnp.where(closed, inward >= -end.error, inward > 0)
        return valid

    def _solve(self, mean: Scalar) -> Scalar:
        closed = self.family.inverse_mean(mean)
        return self.means.solve(mean) if closed is None else closed

    def rough_natural(self, mean: Scalar) -> Scalar:
        """About θ(μ)."""
        return self._solve(mean.astype(self.low.value.dtype))

    def natural(self, mean: Scalar) -> Scalar:
        """θ(μ): infinite at an end of the mean's range, NaN beyond it."""
        low, high = mean == self.low.value, mean == self.high.value
        theta = self._solve(jnp.where(low | high, self.means.middle, mean))
        return jnp.where(low, -jnp.inf, jnp.where(high, jnp.inf, theta))

    def conjugate(self, t: Scalar) -> Scalar:
        """A*(t), the supremum over θ of t θ − A(θ)."""
        if (closed := self.family.conjugate(t)) is not None:
            return closed
        theta, _ = self._reaching(t, 0.0)
        return t * theta - self.family.log_partition(theta)

    def loss(self, eta: Scalar, link: AbstractLink) -> Callable[[Scalar], Scalar]:
        """t ↦ A(θ(η)) − t θ(η)."""
        if isinstance(link, NaturalLink):
            return self._natural_loss(link(eta))
        theta, end = self._from_mean(eta, link)
        partition = self.family.log_partition(theta)

        def loss(t: Scalar) -> Scalar:
            # A mean that has rounded to an end of its range no longer responds to a t away from it.
            lost = jnp.abs(t - end.value) > end.error + _vanishing(eta)
            return partition - t * theta + jnp.where(lost, largest(eta) / 100, 0)

        return loss

    def deviance(self, t: Scalar, eta: Scalar, link: AbstractLink) -> Scalar:
        A, (saturated, end) = self.family.log_partition, self._reaching(t, 0.0)
        half = t * saturated - A(saturated) + self.loss(eta, link)(t)
        # Where that sum has cancelled, θ is near θ(t), and one point of A″ between them gives it.
        theta = link(eta) if isinstance(link, NaturalLink) else self._from_mean(eta, link)[0]
        size = jnp.abs(t * saturated) + jnp.abs(A(saturated))
        cancelled = jnp.isnan(end.value) & (half < epsilon(t) ** 0.55 * size)
        gap = jnp.where(cancelled, theta - saturated, 0)
        between = jnp.where(cancelled, saturated + gap / 3, self.means.anchor)
        return jnp.where(cancelled, gap**2 * derivative(derivative(A))(between), 2 * half)

    def _clipped(self, theta: Scalar) -> tuple[Scalar, Scalar]:
        """θ, stopped where the mean reaches an end of its range; and that end's error."""
        low = self.closed[0] & (theta < self.low.at)
        high = self.closed[1] & (theta > self.high.at)
        clipped = jnp.where(low, self.low.at, jnp.where(high, self.high.at, theta))
        return clipped, jnp.where(low, self.low.error, self.high.error)

    def _natural_loss(self, theta: Scalar) -> Callable[[Scalar], Scalar]:
        """Past those stops A is a straight line, where as written it may overflow or be noise."""
        clipped, error = self._clipped(theta)
        within, past = natural_loss(self.family, clipped), theta != clipped
        mean = derivative(self.family.log_partition)(clipped)

        def loss(t: Scalar) -> Scalar:
            pull = jnp.where(past & (jnp.abs(mean - t) > error), mean - t, 0)
            return within(t) + pull * (theta - clipped)

        return loss

    def _from_mean(self, eta: Scalar, link: AbstractLink) -> tuple[Scalar, Limit]:
        mean = mean_at(self.family, eta, link).astype(self.low.value.dtype)
        return self._reaching(mean, _vanishing(mean))

    def _reaching(self, mean: Scalar, near: float) -> tuple[Scalar, Limit]:
        """A finite θ with this mean, and the end of the range that it is on (NaN if on neither)."""
        low, high = (jnp.abs(mean - end.value) <= end.error + near for end in (self.low, self.high))
        end = jax.tree.map(
            lambda a, b: jnp.where(low, a, jnp.where(high, b, jnp.nan)), self.low, self.high
        )
        theta = self._solve(jnp.where(low | high, self.means.middle, mean))
        return jnp.where(low | high, end.at, theta), end
