"""The row likelihood of a family with several statistics, all from A and T."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxglm.families.domain import NEAR, Domain, NullPredictor
from jaxglm.families.likelihood import second_order
from jaxglm.families.links import AbstractLink, MeanLink, NaturalLink
from jaxglm.families.rows import Data, RowTerms, Sums
from jaxglm.families.scalar import FamilyLikelihood
from jaxglm.numerics.convex import argmin, derivatives, descend
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import LDL, diagonal, ldl
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.roots import where_needed
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar, Vector
from jaxglm.numerics.special import epsilon, where

if TYPE_CHECKING:
    from jaxglm.families.base import Family


_COUNTS = 256


class Parameterisation(NamedTuple):
    """One row's log-density, ⟨statistic, natural(η)⟩ − partition(natural(η)) + measure.

    Any affine change of T gives another parameterisation of the same density. A family may pick
    one in which the terms do not cancel near the row's η.
    """

    natural: Callable[[Array], Vector]
    partition: Callable[[Vector], Scalar]
    statistic: Vector
    measure: Scalar

    def loss(self, eta: Array) -> Scalar:
        theta = self.natural(eta)
        return (self.partition(theta) - jnp.sum(theta * self.statistic)).astype(eta.dtype)

    def expected(self, eta: Array) -> Vector:
        """The mean of the statistic."""
        return jax.grad(self.partition)(self.natural(eta))


def trial_points(size: int) -> Float[np.ndarray, "points k"]:
    """Points of every pattern of signs (or, in many dimensions, of many) at a few magnitudes."""
    if size <= 6:
        signs = np.array(list(itertools.product((0.0, 1.0, -1.0), repeat=size)))
    else:
        ones, axes = np.ones((1, size)), np.eye(size)[np.r_[: min(size, 16), -1]]
        some = np.random.default_rng(0).integers(-1, 2, (64, size))
        signs = np.concatenate([0 * ones, ones, -ones, axes, -axes, some])
    return np.concatenate([scale * signs for scale in (1, 0.3, 3, 0.01, 100)])


class VectorLikelihood(FamilyLikelihood):
    """It is derived from A and T. A family may return a subclass that has closed forms."""

    anchor: Vector | None
    """A θ in the domain, where the family's `interior_point` gives none."""
    null_space: Float[Array, "k k"] | None
    """Where statistic j is an affine function of those before it, column j is a v for which
    ⟨v, T(y)⟩ is constant. The other columns are zeros."""

    def __init__(
        self, family: "Family", link: AbstractLink, k: int, dtype: DTypeLike, y: Array | None
    ):
        self.family, self.link, self.anchor, self.null_space = family, link, None, None
        if not family.defines("interior_point"):
            self.anchor = search_domain(family, k, dtype, y)
            value, _, factors = _moments(family, self.anchor)
            self.null_space = where(factors.kept | ~jnp.isfinite(value), 0, factors.lower.T)

    def partition(self, theta: Vector) -> Scalar:
        return _partition(self.family, theta)

    def _start(self, mean: Vector) -> Vector:
        start = self.family.interior_point(mean) if self.anchor is None else self.anchor
        return jnp.asarray(start, mean.dtype)

    def natural(self, mean: Array) -> Array:
        if (closed := self.family.inverse_mean(mean)) is not None:
            return closed
        # The θ of a redundant statistic stays at the anchor's.
        start, fixed = (
            self._start(mean),
            0 if self.null_space is None else diagonal(self.null_space),
        )

        def loss(theta: Vector) -> Scalar:
            return self.partition(theta) + jnp.sum(fixed * (theta - start) ** 2 - mean * theta)

        return argmin(loss, start)

    def theta(self, eta: Array) -> Array:
        value = jnp.asarray(self.link(eta), eta.dtype)
        if isinstance(self.link, NaturalLink):
            return value
        return where(jnp.all(self.link.allows(eta)), self.natural(value), jnp.nan)

    def parameterisation(self, y: Array, eta: Array) -> Parameterisation:
        measure = jnp.sum(self.family.log_base_measure(y, jnp.ones((), y.dtype)))
        return Parameterisation(self.theta, self.partition, self.statistic(y), measure)

    def loss(self, y: Array, eta: Array) -> Scalar:
        return self.parameterisation(y, eta).loss(eta)

    def row_terms(self, y: Array, eta: Array, expected: Flag) -> RowTerms:
        form = self.parameterisation(y, eta)
        terms = second_order(form.loss, eta)
        if expected is False or self.is_canonical:
            return terms
        form = form._replace(statistic=where(expected, form.expected(eta), form.statistic))
        return terms._replace(curvature=second_order(form.loss, eta).curvature)

    def mean(self, eta: Array) -> Array:
        """The mean of T(y)."""
        if isinstance(self.link, MeanLink):
            return self.link.mean(eta)
        value, mean = jax.value_and_grad(self.partition)(self.theta(eta))
        return where(jnp.isfinite(value), mean, jnp.nan)

    def is_valid(self, y: Array) -> Bool[Array, ""]:
        t, v = self.statistic(y), self.null_space
        valid = jnp.all(jnp.isfinite(y)) & jnp.all(jnp.isfinite(t))
        valid &= jnp.all(self.family.in_support(y))
        if v is None or self.anchor is None:
            return valid
        # Where a redundant statistic is not what the others make it, the loss has no minimum.
        mean = _moments(self.family, self.anchor)[1]
        slack = epsilon(t) ** 0.3 * dot(jnp.abs(t) + jnp.abs(mean), jnp.abs(v))
        return valid & ~jnp.any(jnp.abs(dot(t - mean, v)) > slack)

    def _least_loss(self, t: Vector, start: Vector) -> Scalar:
        """−A*(t); NaN where no θ fits t best, not even in the limit."""

        def loss(theta: Vector) -> Scalar:
            return self.partition(theta) - jnp.sum(t * theta)

        best = descend(loss, start, 80, enough=epsilon(t) ** 0.8)
        # An unbounded loss falls by a like amount at each step, until rounding stops it.
        exists = best.flat & (epsilon(t) * jnp.sum(jnp.abs(t * best.x)) < 1e-3)
        # One more step, in closed form, gives the least loss its second derivatives.
        least, gradient, H = derivatives(loss, where(exists, best.x, start))
        step = ldl(jax.lax.stop_gradient(H), 4 * epsilon(t)).solve(gradient)
        return where(exists, least - jnp.sum(gradient * step) / 2, jnp.nan)

    def unit_deviance(self, y: Array, eta: Array) -> Scalar:
        t, theta = self.statistic(y), self.theta(eta)
        least = self._least_loss(t, theta)
        deviance = 2 * (
            self.partition(theta) - jnp.sum(t * theta) - where(jnp.isnan(least), 0, least)
        )
        return where(jnp.isnan(least), jnp.nan, deviance)

    def log_prob(self, y: Array, eta: Array, weight: Scalar, dispersion: Array) -> Scalar:
        if self.family.has_dispersion:
            return self.family.log_prob(y, self.theta(eta), dispersion / weight)
        return where(dispersion == 1, self.weighted_log_prob(y, eta, weight), jnp.nan)

    def log_density(self, y: Array, eta: Array, dispersion: Scalar) -> Scalar:
        density = self.weighted_log_prob(y, eta, 1 / dispersion)
        if self.family.has_fixed_dispersion:
            return density
        at, at_one = (
            jnp.sum(self.family.log_base_measure(y, phi))
            for phi in (dispersion, 1 + 0 * dispersion)
        )
        return density + at - at_one / dispersion

    def weighted_log_prob(self, y: Array, eta: Array, weight: Scalar) -> Scalar:
        """A row's log-likelihood at φ = 1, with its prior weight."""
        form = self.parameterisation(y, eta)
        return weight * (form.measure - form.loss(eta))

    def pearson_residual(self, y: Array, eta: Array) -> Array:
        form = self.parameterisation(y, eta)
        _, mean, covariance = derivatives(form.partition, form.natural(eta))
        return (form.statistic - mean) / jnp.sqrt(diagonal(covariance))

    def redundancy(self) -> Float[Array, "m m"] | None:
        return self.null_space if self.is_canonical else None

    def observations(self, data: Data) -> Scalar:
        count = len(self.statistic(data.y[..., 0]))
        redundant = 0 if self.null_space is None else jnp.sum(diagonal(self.null_space))
        return (count - redundant) * jnp.sum(data.frequency)

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        y = self.placeholders(y, weight != 0)
        return Domain(null or self.null_predictor(y, weight, shape), y)

    def null_predictor(self, y: Array, weight: Rows, shape: tuple[int, ...]) -> NullPredictor:
        y, share = jax.lax.stop_gradient((y, weight / jnp.sum(weight)))
        eta = self.moment_predictor(y.T, share) if shape else None
        if eta is None:
            eta = self._search(dot(jax.vmap(self.statistic, -1, -1)(y), share), shape)
        information = self.row_terms(y[..., 0], eta, True).curvature
        return NullPredictor.of(eta, (diagonal(information) if shape else information) ** -0.5)

    def moment_predictor(self, y: Float[Array, "n *response"], share: Rows) -> Vector | None:
        """A constant η near the data's, if moments give one. `share` sums to 1."""
        return None

    def _search(self, mean: Vector, shape: tuple[int, ...]) -> Array:
        """The η whose θ nearly has this mean, or comes nearest to it."""
        link = self.link

        def in_theta(theta: Vector) -> Scalar:
            return self.partition(theta) - jnp.sum(mean * theta)

        def in_eta(eta: Vector) -> Scalar:
            return in_theta(self.theta(eta.reshape(shape)))

        miss = in_eta
        if self.is_canonical or isinstance(link, MeanLink):
            theta = descend(in_theta, self._start(mean), enough=NEAR).x
            if self.is_canonical:
                return theta.reshape(shape)
            _, gradient, covariance = derivatives(in_theta, theta)
            precision = symmetric_inverse(covariance)[0]

            def in_mean(eta: Vector) -> Scalar:
                gap = link(eta.reshape(shape)) - (mean + gradient)
                return jnp.sum(gap * apply(precision, gap)) / 2

            miss = in_mean
        points = jnp.asarray(trial_points(int(np.prod(shape))), mean.dtype)
        values = jax.vmap(miss)(points)
        best = points[jnp.argmin(where(jnp.isfinite(values), values, jnp.inf))]
        return descend(miss, best, enough=NEAR).x.reshape(shape)

    def sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        def pearson(y: Array, eta: Array) -> Scalar:
            _, mean, covariance = derivatives(self.partition, self.theta(eta))
            gap = self.statistic(y) - mean
            return jnp.sum(gap * apply(symmetric_inverse(covariance)[0], gap))

        sums = super().sums(data, eta, terms)
        if not data.estimates_dispersion:
            return sums
        return sums._replace(pearson=data.total(jax.vmap(pearson, -1)(data.y, eta)))

    def fast_sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        """For small counts, the saturated model is found once for each count, not for each row."""
        sums, y = self.sums(data, eta, terms), data.y
        if self.anchor is None or y.ndim > 1:
            return sums

        def least(count: Scalar) -> Scalar:
            start = where(self.is_valid(count), self._start(self.statistic(count)), jnp.nan)
            return self._least_loss(self.statistic(count), start)

        table = jax.vmap(least)(jnp.arange(_COUNTS, dtype=y.dtype))
        saturated = table.at[y.astype(jnp.int32)].get(mode="fill", wrap_negative_indices=False)
        half = jnp.sum(terms.loss - data.weigh(where(y == jnp.round(y), saturated, jnp.nan)))

        def careful(zero: Scalar) -> Scalar:
            return self.sums(data, eta + zero, terms).deviance

        return sums._replace(
            deviance=where_needed(jnp.isnan(half), careful, jnp.zeros_like(half), 2 * half)
        )

    def log_likelihood(
        self, data: Data, eta: Predictors, sums: Sums, dispersion: Array
    ) -> tuple[Scalar, Array | int]:
        if data.estimates_dispersion or not self.family.has_density:
            return jnp.full_like(sums.deviance, jnp.nan), 0
        each = jax.vmap(self.weighted_log_prob, -1)(data.y, eta, data.prior)
        return where(dispersion == 1, data.total(each, data.frequency), jnp.nan), 0


def _partition(family: "Family", theta: Vector) -> Scalar:
    """A(θ); NaN outside the domain."""
    return where(jnp.all(family.in_domain(theta)), family.log_partition(theta), jnp.nan)


def _moments(family: "Family", theta: Vector) -> tuple[Scalar, Vector, LDL]:
    """A, the mean and the factors of the covariance."""
    value, mean, H = jax.lax.stop_gradient(derivatives(lambda t: _partition(family, t), theta))
    return value, mean, ldl(H, epsilon(H) ** 0.5)


def search_domain(family: "Family", k: int, dtype: DTypeLike, y: Array | None) -> Vector:
    """A θ at which A is finite, and strictly convex in as many directions as it ever is."""
    points = jnp.asarray(trial_points(k), dtype)
    if y is not None and (hint := family.initial(y)) is not None:
        points = jnp.concatenate([jnp.asarray(hint, dtype)[None], points])

    def try_next(state: tuple[Array, ...]) -> tuple[Array, ...]:
        index, best, most = state
        value, _, factors = _moments(family, points[index])
        rank = where(jnp.isfinite(value), jnp.sum(factors.kept, dtype=index.dtype), -1)
        return index + 1, where(rank > most, index, best), jnp.maximum(rank, most)

    zero = jnp.int32(0)
    _, best, _ = jax.lax.while_loop(
        lambda s: (s[0] < len(points)) & (s[2] < k), try_next, (zero, zero, zero - 1)
    )
    return jax.lax.stop_gradient(points[best])
