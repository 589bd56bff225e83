"""What a fit asks of a family about one row, and how all of it follows from A."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxglm.families.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.numerics.monotone import Limit, Monotone
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, largest

Flag = Bool[Array, ""] | bool


class MeanRange(NamedTuple):
    """The ends of the mean's range. A response within `slack` of an end counts as on it."""

    low: Scalar | float
    high: Scalar | float
    low_slack: Scalar | float = 0.0
    high_slack: Scalar | float = 0.0


class Definition(Protocol):
    """What the author of a family writes."""

    def log_partition(self, theta: Scalar) -> Scalar: ...
    def statistic(self, y: Array) -> Array: ...
    def in_domain(self, theta: Scalar) -> Flag: ...
    def in_support(self, y: Scalar) -> Flag: ...
    def initial(self, y: Scalar) -> Scalar | None: ...
    def log_base_measure(self, y: Scalar, dispersion: Scalar) -> Scalar: ...


class Forms(Protocol):
    """What a fit asks about one row. A built-in family answers itself, `Derived` for any other.

    `row_valid` and `row_log_peak` take the response itself, and the others its statistic T(y).
    """

    def row_mean(self, eta: Scalar, link: AbstractLink) -> Scalar:
        """μ(η); NaN where θ is outside its domain."""
        ...

    def row_natural(self, mean: Scalar) -> Scalar:
        """θ(μ): infinite at an end of the mean's range, NaN beyond it."""
        ...

    def row_conjugate(self, y: Scalar) -> Scalar:
        """A*(y) = sup over θ of y θ − A(θ)."""
        ...

    def row_loss(self, eta: Scalar, link: AbstractLink) -> Callable[[Scalar], Scalar]:
        """y ↦ A(θ(η)) − y θ(η), give or take a function of y. Not finite where η is infeasible.

        It is curried because the expected information takes it at a second y, and θ may be costly.
        """
        ...

    def row_deviance(self, y: Scalar, eta: Scalar, link: AbstractLink) -> Scalar:
        """The unit deviance at η."""
        ...

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        """The log-density of y when the mean is y."""
        ...

    def row_valid(self, y: Scalar) -> Bool[Array, ""]:
        """Whether y is in the support and has a finite deviance."""
        ...

    def mean_range(self) -> MeanRange:
        """The limits of A′."""
        ...


def slope(fn: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    """The derivative of a scalar function, in forward mode."""
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


def mean_at(family: Definition, eta: Scalar, link: AbstractLink) -> Scalar:
    """μ(η); NaN where θ is outside its domain."""
    if isinstance(link, MeanLink):
        return link.mean(eta)
    assert isinstance(link, NaturalLink)
    theta = link.natural(eta)
    value, mean = jax.jvp(family.log_partition, (theta,), (jnp.ones_like(theta),))
    return jnp.where(jnp.isfinite(value) & family.in_domain(theta), mean, jnp.nan)


def natural_loss(family: Definition, theta: Scalar) -> Callable[[Scalar], Scalar]:
    """y ↦ A(θ) − y θ."""
    partition = jnp.where(family.in_domain(theta), family.log_partition(theta), jnp.nan)
    return lambda y: partition - y * theta


def _vanishing(x: Scalar) -> float:
    """A mean so small that the derivatives of θ(μ) would soon overflow."""
    return largest(x) ** (-1 / 3)


class Derived:
    """`Forms` from A alone. It tabulates A′ once, for its limits and to bracket θ(μ)."""

    def __init__(self, family: Definition, dtype: DTypeLike):
        self.family = family
        hint = family.initial(jnp.ones((), dtype))
        self.table = Monotone(lambda theta: mean_at(family, theta, NaturalLink()), dtype, hint=hint)
        # An end itself is allowed if A* has a limit there: a Poisson's 0, but not a Gamma's.
        self.closed, ends = [], []
        for end in self.table.limits:
            last, before = (end.value * t - family.log_partition(t) for t in (end.at, end.before))
            self.closed.append(jnp.abs(last - before) < 1e-3 * (1 + jnp.abs(last)))
            ends.append(end._replace(error=jnp.where(self.closed[-1], end.error, 0)))
        self.low, self.high = self.table.limits = (ends[0], ends[1])

    def row_mean(self, eta: Scalar, link: AbstractLink) -> Scalar:
        if isinstance(link, NaturalLink):
            eta, link = self._held(link.natural(eta))[0], NaturalLink()
        return mean_at(self.family, eta, link)

    def row_natural(self, mean: Scalar) -> Scalar:
        low, high = mean == self.low.value, mean == self.high.value
        theta = self.table.solve(jnp.where(low | high, self.table.middle, mean))
        return jnp.where(low, -jnp.inf, jnp.where(high, jnp.inf, theta))

    def row_conjugate(self, y: Scalar) -> Scalar:
        theta, _ = self._reaching(y, 0.0)
        return y * theta - self.family.log_partition(theta)

    def row_loss(self, eta: Scalar, link: AbstractLink) -> Callable[[Scalar], Scalar]:
        if isinstance(link, NaturalLink):
            return self._natural_loss(link.natural(eta))
        theta, end = self._from_mean(eta, link)
        partition = self.family.log_partition(theta)

        def loss(y: Scalar) -> Scalar:
            # A mean that has rounded to an end of its range can no longer feel a y away from it.
            lost = jnp.abs(y - end.value) > end.error + _vanishing(eta)
            return partition - y * theta + jnp.where(lost, largest(eta) / 100, 0)

        return loss

    def row_deviance(self, y: Scalar, eta: Scalar, link: AbstractLink) -> Scalar:
        A, (saturated, end) = self.family.log_partition, self._reaching(y, 0.0)
        half = y * saturated - A(saturated) + self.row_loss(eta, link)(y)
        # Where that sum has cancelled, θ is near θ(y), and one point of A″ between them gives it.
        theta = (
            link.natural(eta) if isinstance(link, NaturalLink) else self._from_mean(eta, link)[0]
        )
        size = jnp.abs(y * saturated) + jnp.abs(A(saturated))
        cancelled = jnp.isnan(end.value) & (half < epsilon(y) ** 0.55 * size)
        gap = jnp.where(cancelled, theta - saturated, 0)
        between = jnp.where(cancelled, saturated + gap / 3, self.table.anchor)
        return jnp.where(cancelled, gap**2 * slope(slope(A))(between), 2 * half)

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        measure = self.family.log_base_measure(y, dispersion)
        return self.row_conjugate(self.family.statistic(y)) / dispersion + measure

    def row_valid(self, y: Scalar) -> Bool[Array, ""]:
        t = self.family.statistic(y)
        valid = jnp.isfinite(y) & jnp.isfinite(t) & self.family.in_support(y) & self.table.found
        for sign, end, closed in zip((1, -1), (self.low, self.high), self.closed, strict=True):
            inward = sign * (t - end.value)
            valid &= jnp.where(closed, inward >= -end.error, inward > 0)
        return valid

    def mean_range(self) -> MeanRange:
        return MeanRange(self.low.value, self.high.value, self.low.error, self.high.error)

    def _held(self, theta: Scalar) -> tuple[Scalar, Scalar]:
        """θ, stopped where the mean reaches an end of its range; and that end's error."""
        low = self.closed[0] & (theta < self.low.at)
        high = self.closed[1] & (theta > self.high.at)
        held = jnp.where(low, self.low.at, jnp.where(high, self.high.at, theta))
        return held, jnp.where(low, self.low.error, self.high.error)

    def _natural_loss(self, theta: Scalar) -> Callable[[Scalar], Scalar]:
        """Past those stops A is a straight line, where as written it may overflow or be noise."""
        held, error = self._held(theta)
        within = natural_loss(self.family, held)
        past = theta != held
        mean = slope(self.family.log_partition)(held)

        def loss(y: Scalar) -> Scalar:
            pull = jnp.where(past & (jnp.abs(mean - y) > error), mean - y, 0)
            return within(y) + pull * (theta - held)

        return loss

    def _from_mean(self, eta: Scalar, link: AbstractLink) -> tuple[Scalar, Limit]:
        return self._reaching(mean_at(self.family, eta, link).astype(eta.dtype), _vanishing(eta))

    def _reaching(self, mean: Scalar, near: float) -> tuple[Scalar, Limit]:
        """A finite θ with this mean, and the end of the range that it is on (NaN if on neither)."""
        low, high = (jnp.abs(mean - end.value) <= end.error + near for end in (self.low, self.high))
        end = jax.tree.map(
            lambda a, b: jnp.where(low, a, jnp.where(high, b, jnp.nan)), self.low, self.high
        )
        theta = self.table.solve(jnp.where(low | high, self.table.middle, mean))
        return jnp.where(low | high, end.at, theta), end
