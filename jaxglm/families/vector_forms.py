"""What a fit asks about one row of a family with several statistics, all from A and T."""

import abc
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxglm.families.forms import Definition
from jaxglm.families.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.numerics.convex import argmin, derivatives, descend
from jaxglm.numerics.ldl import LDL, diagonal, ldl
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Scalar, Vector
from jaxglm.numerics.special import epsilon


class Chart(NamedTuple):
    """One row's log-density, ⟨statistic, natural(η)⟩ − partition(natural(η)) + measure.

    Any affine change of T gives another chart of the same density. A built-in family picks one
    in which the terms do not cancel near the row's η.
    """

    natural: Callable[[Array], Vector]
    partition: Callable[[Vector], Scalar]
    statistic: Vector
    measure: Scalar

    def loss(self, eta: Array, statistic: Vector | None = None) -> Scalar:
        theta = self.natural(eta)
        paired = jnp.sum(theta * (self.statistic if statistic is None else statistic))
        return (self.partition(theta) - paired).astype(eta.dtype)


def candidates(size: int) -> Float[np.ndarray, "points k"]:
    """Points of every pattern of signs (or, in many dimensions, of many) at a few magnitudes."""
    if size <= 6:
        signs = np.array(list(itertools.product((0.0, 1.0, -1.0), repeat=size)))
    else:
        ones, axes = np.ones((1, size)), np.eye(size)[np.r_[: min(size, 16), -1]]
        some = np.random.default_rng(0).integers(-1, 2, (64, size))
        signs = np.concatenate([0 * ones, ones, -ones, axes, -axes, some])
    return np.concatenate([scale * signs for scale in (1, 0.3, 3, 0.01, 100)])


class VectorForms(abc.ABC):
    """The derivations. A built-in family inherits them, and replaces some by closed forms."""

    @property
    @abc.abstractmethod
    def definition(self) -> Definition: ...

    @abc.abstractmethod
    def anchor(self, like: Vector) -> Vector:
        """Some θ inside the domain."""

    def redundancy(self) -> Float[Array, "k k"] | None:
        """Where statistic j is an affine function of those before it, column j is a v for which
        ⟨v, T(y)⟩ is constant. The other columns are zeros. None stands for all zeros."""
        return None

    def partition(self, theta: Vector) -> Scalar:
        """A(θ); NaN outside the domain."""
        family = self.definition
        return jnp.where(jnp.all(family.in_domain(theta)), family.log_partition(theta), jnp.nan)

    def row_statistic(self, y: Array) -> Vector:
        """T(y), for one trial."""
        return jnp.asarray(self.definition.statistic(y), y.dtype)

    def row_trials(self, y: Array) -> Scalar | None:
        """How many observations y is the sum of, if not always one."""
        return None

    def row_valid(self, y: Array) -> Bool[Array, ""]:
        finite = jnp.all(jnp.isfinite(y)) & jnp.all(jnp.isfinite(self.row_statistic(y)))
        return finite & jnp.all(self.definition.in_support(y))

    def row_natural(self, mean: Vector) -> Vector:
        """θ(μ); NaN unless μ is inside the range of the mean."""
        return argmin(
            lambda theta: self.partition(theta) - jnp.sum(mean * theta), self.anchor(mean)
        )

    def row_theta(self, eta: Array, link: AbstractLink) -> Vector:
        """θ(η)."""
        if isinstance(link, NaturalLink):
            return jnp.asarray(link.natural(eta), eta.dtype)
        assert isinstance(link, MeanLink)
        theta = self.row_natural(jnp.asarray(link.mean(eta), eta.dtype))
        return jnp.where(jnp.all(link.allows(eta)), theta, jnp.nan)

    def row_chart(self, y: Array, eta: Array, link: AbstractLink) -> Chart:
        measure = self.definition.log_base_measure(y, jnp.ones((), y.dtype))
        return Chart(
            lambda eta: self.row_theta(eta, link),
            self.partition,
            self.row_statistic(y),
            jnp.sum(measure),
        )

    def row_log_prob(self, y: Array, eta: Array, link: AbstractLink, weight: Scalar) -> Scalar:
        """A row's log-likelihood, with its prior weight."""
        chart = self.row_chart(y, eta, link)
        return weight * (chart.measure - chart.loss(eta))

    def row_mean(self, eta: Array, link: AbstractLink) -> Array:
        """What a fit predicts: the mean of T(y), or for a built-in family of y itself."""
        if isinstance(link, MeanLink):
            return link.mean(eta)
        theta = self.row_theta(eta, link)
        value, mean = jax.value_and_grad(self.partition)(theta)
        return jnp.where(jnp.isfinite(value), mean, jnp.nan)

    def row_deviance(self, y: Array, eta: Array, link: AbstractLink) -> Scalar:
        """The unit deviance; NaN where no θ fits y best, not even in the limit."""
        t, theta = self.row_statistic(y), self.row_theta(eta, link)

        def loss(theta: Vector) -> Scalar:
            return self.partition(theta) - jnp.sum(t * theta)

        best = descend(loss, theta, 80, enough=epsilon(t) ** 0.8)
        # Without a floor the loss falls by a like amount at each step, until rounding stops it.
        found = best.flat & (epsilon(t) * jnp.sum(jnp.abs(t * best.x)) < 1e-3)
        # One more step, in closed form, gives the least loss its second derivatives.
        least, slope, H = derivatives(loss, jnp.where(found, best.x, theta))
        step = ldl(jax.lax.stop_gradient(H), 4 * epsilon(t)).solve(slope)
        return jnp.where(found, 2 * (loss(theta) - least) + jnp.sum(slope * step), jnp.nan)

    def rough_predictor(
        self, y: Float[Array, "n *response"], share: Float[Array, " n"], link: AbstractLink
    ) -> Vector | None:
        """A constant η near the data's, if moments give one. `share` sums to 1."""
        return None


class DerivedVector(VectorForms):
    """The forms of a user's family."""

    def __init__(self, family: Definition, known: Vector):
        self.family, self.known = family, known

    @staticmethod
    def of(family: Definition, like: Vector, y: Array | None) -> "DerivedVector":
        """Search for a θ at which A is finite, and strictly convex in as many directions as it
        ever is. `y` is for `initial`."""
        points = jnp.asarray(candidates(len(like)), like.dtype)
        if y is not None and (hint := family.initial(y)) is not None:
            points = jnp.concatenate([jnp.asarray(hint, like.dtype)[None], points])

        def try_next(state: tuple[Array, ...]) -> tuple[Array, ...]:
            k, best, most = state
            value, _, factors = DerivedVector(family, points[k])._at_anchor()
            rank = jnp.where(jnp.isfinite(value), jnp.sum(factors.kept, dtype=k.dtype), -1)
            return k + 1, jnp.where(rank > most, k, best), jnp.maximum(rank, most)

        zero = jnp.int32(0)
        _, best, _ = jax.lax.while_loop(
            lambda s: (s[0] < len(points)) & (s[2] < len(like)), try_next, (zero, zero, zero - 1)
        )
        return DerivedVector(family, jax.lax.stop_gradient(points[best]))

    def _at_anchor(self) -> tuple[Scalar, Vector, LDL]:
        """A, the mean and the factors of the covariance."""
        value, mean, H = jax.lax.stop_gradient(derivatives(self.partition, self.known))
        return value, mean, ldl(H, epsilon(H) ** 0.5)

    def redundancy(self) -> Float[Array, "k k"]:
        value, _, factors = self._at_anchor()
        return jnp.where(factors.kept | ~jnp.isfinite(value), 0, factors.lower.T)

    def row_valid(self, y: Array) -> Bool[Array, ""]:
        # Where a redundant statistic is not what the others make it, the loss has no floor.
        t, mean, v = self.row_statistic(y), self._at_anchor()[1], self.redundancy()
        slack = epsilon(t) ** 0.3 * dot(jnp.abs(t) + jnp.abs(mean), jnp.abs(v))
        return super().row_valid(y) & ~jnp.any(jnp.abs(dot(t - mean, v)) > slack)

    def row_natural(self, mean: Vector) -> Vector:
        # The θ of a redundant statistic is held at the anchor's.
        held, anchor = diagonal(self.redundancy()).astype(mean.dtype), self.anchor(mean)

        def loss(theta: Vector) -> Scalar:
            return self.partition(theta) + jnp.sum(held * (theta - anchor) ** 2 - mean * theta)

        return argmin(loss, anchor)

    @property
    def definition(self) -> Definition:
        return self.family

    def anchor(self, like: Vector) -> Vector:
        return self.known.astype(like.dtype)
