"""What the built-in families share.

Their closed forms give speed, and accuracy in the tails. Each is an optional method of `Family`,
and none is a mean, a variance or a working weight: those still come from autodiff. The tests hold
each one against the derivation from A alone.
"""

import abc
from typing import ClassVar

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.base import Family
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink, NaturalLink
from jaxglm.families.tabulated import mean_at
from jaxglm.families.vector import VectorLikelihood
from jaxglm.numerics.shapes import Vector
from jaxglm.numerics.special import where


class BuiltInFamily(Family):
    has_scalar_parameters = True
    is_self_contained = True

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.has_fixed_dispersion = not cls.has_dispersion
        changed = vars(cls).keys() & {"log_partition", "statistic"}
        if changed and not cls.__module__.startswith("jaxglm."):
            raise TypeError(
                f"{cls.__name__} changes the {min(changed)} of a built-in family, whose closed "
                "forms would no longer match it. Subclass jaxglm.Family instead."
            )


class ScalarFamily(BuiltInFamily):
    """A built-in family with one statistic."""

    is_vector = False
    means: ClassVar[tuple[float, float]]

    def mean_range(self) -> tuple[float, float]:
        return self.means

    def draw(self, key: PRNGKeyArray, theta: Array, dispersion: Array) -> Array:
        mean = jnp.vectorize(lambda theta: mean_at(self, theta, NaturalLink()))(theta)
        drawn = self._draw(key, mean, jnp.broadcast_to(dispersion, mean.shape))
        return where((dispersion > 0) & ~jnp.isnan(mean), drawn, jnp.nan).astype(theta.dtype)

    @abc.abstractmethod
    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array: ...


class VectorFamily(BuiltInFamily):
    """A built-in family with several statistics."""

    is_vector = True
    likelihood_type: ClassVar[type[VectorLikelihood]]

    def interior_point(self, mean: Vector) -> Vector:
        return jnp.zeros_like(mean)

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> Likelihood:
        assert layout is not None
        return self.likelihood_type(self, link, layout.statistics, dtype, y)
