"""What the built-in families share: closed forms in place of root finding.

These give speed, and accuracy in the tails. None is a mean, a variance or a working weight: those
still come from autodiff. The tests hold each one against the derivation from A alone.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxglm.families.base import Family
from jaxglm.families.forms import Forms, MeanRange, mean_at, natural_loss
from jaxglm.families.links import LINKS, AbstractLink, Link, MeanLink, NaturalLink
from jaxglm.families.vector_forms import VectorForms
from jaxglm.numerics.shapes import Scalar, Vector


class BuiltInFamily(Family):
    """A built-in family. Each of its parameters is one number for each model."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        changed = vars(cls).keys() & {"log_partition", "statistic"}
        if changed and not cls.__module__.startswith("jaxglm."):
            raise TypeError(
                f"{cls.__name__} changes the {min(changed)} of a built-in family, whose closed "
                "forms would no longer match it. Subclass jaxglm.Family instead."
            )


class VectorFamily(BuiltInFamily, VectorForms):
    """A built-in family with several statistics."""

    is_vector = True

    @property
    def definition(self) -> Family:
        return self

    def vector_forms(self, like: Vector, y: Array | None = None) -> VectorForms:
        return self

    def anchor(self, like: Vector) -> Vector:
        return jnp.zeros_like(like)

    def row_deviance(self, y: Array, eta: Array, link: AbstractLink) -> Scalar:
        # A density that can close in on any one y has no saturated model.
        return jnp.full((), jnp.nan, y.dtype)


class ClosedFormFamily(BuiltInFamily):
    """A built-in family with one statistic."""

    is_vector = False
    means: ClassVar[tuple[float, float]]
    canonical_link: ClassVar[str | None] = None
    """The named link that equals the canonical one, if there is one."""

    def named_link(self, name: str) -> AbstractLink:
        return LINKS[(self.canonical_link or name) if name == "canonical" else name]

    def draw(self, key: PRNGKeyArray, theta: Array, dispersion: Array) -> Array:
        mean = jnp.vectorize(lambda theta: mean_at(self, theta, NaturalLink()))(theta)
        drawn = self._draw(key, mean, jnp.broadcast_to(dispersion, mean.shape))
        return jnp.where((dispersion > 0) & ~jnp.isnan(mean), drawn, jnp.nan).astype(theta.dtype)

    @abc.abstractmethod
    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array: ...

    def forms(self, dtype: DTypeLike) -> Forms:
        return self

    @abc.abstractmethod
    def row_natural(self, mean: Scalar) -> Scalar: ...

    @abc.abstractmethod
    def row_conjugate(self, y: Scalar) -> Scalar: ...

    @abc.abstractmethod
    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar: ...

    @abc.abstractmethod
    def _loss(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        """`row_loss`, in terms of the link's mean and its logarithms."""

    def _deviance(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        """`row_deviance`. A family replaces this sum where its terms cancel."""
        return 2 * (self.row_conjugate(y) + self._loss(y, eta, link))

    def _through_mean(self, eta: Scalar, link: AbstractLink) -> tuple[Scalar, MeanLink]:
        if isinstance(link, MeanLink):
            return eta, link
        assert isinstance(link, NaturalLink)
        named = LINKS.get(self.canonical_link or "")
        return link.natural(eta), named if isinstance(named, MeanLink) else Link(
            lambda theta: mean_at(self, theta, NaturalLink())
        )

    def row_mean(self, eta: Scalar, link: AbstractLink) -> Scalar:
        return mean_at(self, eta, link)

    def row_loss(self, eta: Scalar, link: AbstractLink) -> Callable[[Scalar], Scalar]:
        if isinstance(link, NaturalLink) and self.canonical_link is None:
            return natural_loss(self, link.natural(eta))
        return lambda y: self._loss(y, *self._through_mean(eta, link))

    def row_deviance(self, y: Scalar, eta: Scalar, link: AbstractLink) -> Scalar:
        return self._deviance(y, *self._through_mean(eta, link))

    def row_valid(self, y: Scalar) -> Bool[Array, ""]:
        return jnp.isfinite(y) & (y >= self.means[0]) & (y <= self.means[1]) & self.in_support(y)

    def mean_range(self) -> MeanRange:
        return MeanRange(*self.means)

    def log_base_measure(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return self.row_log_peak(y, dispersion) - self.row_conjugate(y) / dispersion
