"""The base class of all families: everything that follows from a log-partition function."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from jaxglm.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.numerics.monotone import Limit, Monotone
from jaxglm.numerics.precision import elementwise
from jaxglm.numerics.special import largest

Scalar = Float[Array, ""]
Flag = Bool[Array, ""] | bool


class MeanRange(NamedTuple):
    """The ends of the mean's range. A response within `slack` of an end counts as on it."""

    low: Scalar | float
    high: Scalar | float
    low_slack: Scalar | float = 0.0
    high_slack: Scalar | float = 0.0


def slope(fn: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    """The derivative of a scalar function, in forward mode."""
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


class Family(eqx.Module):
    """An exponential family, with density exp((y θ − A(θ)) / φ + c(y, φ)).

    A subclass needs only A, written for one scalar θ. Its fields are its parameters.

        class Poisson(jg.Family):
            def log_partition(self, theta):
                return jnp.exp(theta)

    It may add what A cannot tell: `in_domain`, `in_support`, `initial` and `log_base_measure`.
    """

    default_link: ClassVar[str] = "canonical"
    has_dispersion: ClassVar[bool] = False
    """Whether φ is a free parameter, which a fit then estimates by default."""
    weights_are_precisions: ClassVar[bool] = False
    """Whether the likelihood takes a prior weight w as dispersion φ / w, and not as a power."""

    # What an author writes.

    @abc.abstractmethod
    def log_partition(self, theta: Scalar) -> Scalar:
        """A(θ), a convex function."""

    def in_domain(self, theta: Scalar) -> Flag:
        """Whether θ is a natural parameter. Needed only where A is finite outside its domain."""
        return True

    def in_support(self, y: Scalar) -> Flag:
        """Whether y may occur. A y outside the closed range of the mean is refused in any case."""
        return True

    def initial(self, y: Scalar) -> Scalar | None:
        """A θ in the domain that suits y. Needed only where the domain is narrow and far from 0."""
        return None

    def log_base_measure(self, y: Scalar, dispersion: Scalar) -> Scalar:
        """c(y, φ). Without it a likelihood is NaN, never off by a constant."""
        return jnp.full_like(y, jnp.nan)

    def valid_parameters(self) -> Flag:
        """Whether the fields hold values that the family allows."""
        return True

    # What follows from A, for arrays of any shape.

    @elementwise
    def mean(self, theta: ArrayLike) -> Array:
        """μ = A′(θ)."""
        return slope(self.log_partition)(jnp.asarray(theta))

    @elementwise
    def covariance(self, theta: ArrayLike) -> Array:
        """A″(θ), the variance at φ = 1."""
        return slope(slope(self.log_partition))(jnp.asarray(theta))

    @elementwise
    def natural(self, mean: ArrayLike) -> Array:
        """θ(μ), the inverse of `mean`: infinite at an end of the mean's range, NaN beyond it."""
        return self.row_natural(jnp.asarray(mean))

    @elementwise
    def variance(self, mean: ArrayLike) -> Array:
        """V(μ) = A″(θ(μ))."""
        theta = self.row_natural(jnp.asarray(mean))
        edge = jnp.isinf(theta) & jnp.isfinite(mean)
        return jnp.where(edge, 0, self.covariance(theta))

    @elementwise
    def deviance(self, y: ArrayLike, theta: ArrayLike) -> Array:
        """The unit deviance, 2 (A*(y) − y θ + A(θ))."""
        return self.row_deviance(jnp.asarray(y), jnp.asarray(theta), NaturalLink())

    @elementwise
    def log_prob(self, y: ArrayLike, theta: ArrayLike, dispersion: ArrayLike = 1.0) -> Array:
        """The log-density of y; −∞ outside the support."""
        y, theta, dispersion = jnp.asarray(y), jnp.asarray(theta), jnp.asarray(dispersion)
        density = self.row_log_peak(y, dispersion) - self.deviance(y, theta) / (2 * dispersion)
        return jnp.where(self.row_valid(y) | jnp.isnan(y), density, -jnp.inf)

    # What a fit asks of one row. The built-in families replace these with closed forms.

    def row_mean(self, eta: Scalar, link: AbstractLink) -> Scalar:
        """μ(η); NaN where θ is outside its domain."""
        if isinstance(link, MeanLink):
            return link.mean(eta)
        assert isinstance(link, NaturalLink)
        return self._checked_mean(link.natural(eta))

    def row_natural(self, mean: Scalar) -> Scalar:
        """θ(μ), by a bracketed Newton iteration that is differentiated implicitly."""
        table = self._table(mean.dtype)
        low, high = table.limit(False), table.limit(True)
        ends = jnp.where(mean == low.value, -jnp.inf, jnp.inf)
        edge = (mean == low.value) | (mean == high.value)
        return jnp.where(edge, ends, table.solve(jnp.where(edge, table.middle, mean)))

    def row_conjugate(self, y: Scalar) -> Scalar:
        """A*(y) = sup over θ of y θ − A(θ)."""
        theta, _ = self._reaching(y, 0.0)
        return y * theta - self.log_partition(theta)

    def row_loss(self, eta: Scalar, link: AbstractLink) -> Callable[[Scalar], Scalar]:
        """y ↦ A(θ(η)) − y θ(η), give or take a function of y. Not finite where η is infeasible.

        It is curried because the expected information takes it at a second y, and θ may be costly.
        """
        if isinstance(link, NaturalLink):
            theta = link.natural(eta)
            partition = jnp.where(self.in_domain(theta), self.log_partition(theta), jnp.nan)
            return lambda y: partition - y * theta
        mean = self.row_mean(eta, link)
        near = largest(eta) ** (-1 / 3)
        theta, end = self._reaching(mean, near)
        partition = self.log_partition(theta)

        def loss(y: Scalar) -> Scalar:
            # A mean that has rounded to an end of its range can no longer feel a y away from it.
            lost = jnp.abs(y - end.value) > end.error + near
            return partition - y * theta + jnp.where(lost, largest(eta) / 100, 0)

        return loss

    def row_deviance(self, y: Scalar, eta: Scalar, link: AbstractLink) -> Scalar:
        """The unit deviance at η."""
        return 2 * (self.row_conjugate(y) + self.row_loss(eta, link)(y))

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        """The log-density of y when the mean is y."""
        if type(self).log_base_measure is Family.log_base_measure:
            return jnp.full_like(y, jnp.nan)
        return self.row_conjugate(y) / dispersion + self.log_base_measure(y, dispersion)

    def row_valid(self, y: Scalar) -> Bool[Array, ""]:
        """Whether y is in the support and has a finite deviance."""
        table = self._table(y.dtype)
        valid = jnp.isfinite(y) & self.in_support(y) & table.found
        for sign, end in ((1, table.limit(False)), (-1, table.limit(True))):
            # An end itself is allowed if A* has a limit there: a Poisson's 0, but not a Gamma's.
            last, before = (end.value * t - self.log_partition(t) for t in (end.at, end.before))
            closed = jnp.abs(last - before) < 1e-3 * (1 + jnp.abs(last))
            inward = sign * (y - end.value)
            valid &= jnp.where(closed, inward >= -end.error, inward > 0)
        return valid

    def mean_range(self, dtype: DTypeLike) -> MeanRange:
        """The range of the mean: the limits of A′."""
        table = self._table(dtype)
        low, high = table.limit(False), table.limit(True)
        return MeanRange(low.value, high.value, low.error, high.error)

    def _checked_mean(self, theta: Scalar) -> Scalar:
        value, mean = jax.jvp(self.log_partition, (theta,), (jnp.ones_like(theta),))
        return jnp.where(jnp.isfinite(value) & self.in_domain(theta), mean, jnp.nan)

    def _table(self, dtype: DTypeLike) -> Monotone:
        return Monotone(self._checked_mean, dtype, hint=self.initial(jnp.ones((), dtype)))

    def _reaching(self, mean: Scalar, near: float) -> tuple[Scalar, Limit]:
        """A finite θ with this mean, and the end of the range that it is on (NaN if on neither)."""
        table = self._table(mean.dtype)
        low, high = table.limit(False), table.limit(True)
        at_low, at_high = (jnp.abs(mean - end.value) <= end.error + near for end in (low, high))
        end = jax.tree.map(
            lambda a, b: jnp.where(at_low, a, jnp.where(at_high, b, jnp.nan)), low, high
        )
        edge = at_low | at_high
        return jnp.where(edge, end.at, table.solve(jnp.where(edge, table.middle, mean))), end
