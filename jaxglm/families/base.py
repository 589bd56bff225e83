"""The base class of all families: everything that follows from a log-partition function."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxglm.families.forms import Derived, Flag, Forms, slope
from jaxglm.links import NaturalLink
from jaxglm.numerics.precision import elementwise
from jaxglm.numerics.shapes import Scalar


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
    def mean(self, theta: Array) -> Array:
        """μ = A′(θ)."""
        return slope(self.log_partition)(theta)

    @elementwise
    def covariance(self, theta: Array) -> Array:
        """A″(θ), the variance at φ = 1."""
        return slope(slope(self.log_partition))(theta)

    @elementwise
    def natural(self, mean: Array) -> Array:
        """θ(μ), the inverse of `mean`: infinite at an end of the mean's range, NaN beyond it."""
        return self.forms(mean.dtype).row_natural(mean)

    @elementwise
    def variance(self, mean: Array) -> Array:
        """V(μ) = A″(θ(μ))."""
        theta = self.natural(mean)
        return jnp.where(jnp.isinf(theta) & jnp.isfinite(mean), 0, self.covariance(theta))

    @elementwise
    def deviance(self, y: Array, theta: Array) -> Array:
        """The unit deviance, 2 (A*(y) − y θ + A(θ))."""
        return self.forms(y.dtype).row_deviance(y, theta, NaturalLink())

    @elementwise
    def log_prob(self, y: Array, theta: Array, dispersion: ArrayLike = 1.0) -> Array:
        """The log-density of y; −∞ outside the range of the mean or the support."""
        forms, dispersion = self.forms(y.dtype), jnp.asarray(dispersion)
        density = forms.row_log_peak(y, dispersion) - forms.row_deviance(
            y, theta, NaturalLink()
        ) / (2 * dispersion)
        return jnp.where(forms.row_valid(y) | jnp.isnan(y), density, -jnp.inf)

    def forms(self, dtype: DTypeLike) -> Forms:
        """What a fit asks of this family about one row."""
        return Derived(self, dtype)
