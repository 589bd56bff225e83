"""The row likelihood of a family and a link: A(θ(η)) − T(y) θ(η), where θ is a number."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxglm.families.domain import Domain, MeanRange, NullPredictor
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import LINKS, AbstractLink, Link, MeanLink, NaturalLink
from jaxglm.families.mean_domain import MeanDomain
from jaxglm.families.rows import Data, RowTerms, Sums
from jaxglm.families.tabulated import Tabulated, mean_at, natural_loss
from jaxglm.numerics.convex import argmin
from jaxglm.numerics.products import fused_sum
from jaxglm.numerics.roots import where_needed
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar, Vector
from jaxglm.numerics.special import derivative, epsilon, largest, root, where

if TYPE_CHECKING:
    from jaxglm.families.base import Family

_FAR = 80.0  # a θ whose mean is at the end of its range, and whose exponential is still finite


def _finite_or_infinite(deviance: Scalar) -> Scalar:
    """∞ for NaN, and for the vast loss that marks a mean which has rounded to the wrong end."""
    return where(deviance < largest(deviance) ** 0.9, deviance, jnp.inf)


class FamilyLikelihood(Likelihood):
    """What the likelihoods of scalar and vector families share."""

    family: "Family"
    link: AbstractLink

    @property
    def is_canonical(self) -> bool:
        return self.family.is_canonical(self.link)

    @property
    def has_information(self) -> bool:
        return True

    @property
    def can_separate(self) -> bool:
        return self.is_canonical

    def statistic(self, y: Array) -> Array:
        return jnp.asarray(self.family.statistic(y), y.dtype)

    @abc.abstractmethod
    def natural(self, mean: Array) -> Array:
        """θ(μ): NaN beyond the range of the mean, and for a number infinite at its ends."""

    @abc.abstractmethod
    def theta(self, eta: Array) -> Array:
        """θ(η); NaN where η is infeasible."""

    @abc.abstractmethod
    def log_density(self, y: Array, eta: Array, dispersion: Scalar) -> Scalar:
        """(⟨T(y), θ⟩ − A(θ)) / φ + c(y, φ)."""

    def has_free_dispersion(self, y: Array) -> Flag:
        return self.family.has_dispersion

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar, dispersion: Array) -> Array:
        theta, free = self.theta(eta), self.has_free_dispersion(jnp.ones((), eta.dtype))
        theta = where(jnp.isinf(theta) & (not theta.ndim), jnp.sign(theta) * _FAR, theta)
        exists = free | (
            jnp.all(dispersion == 1) & (self.family.weights_are_precisions | (weight == 1))
        )
        exists &= (weight > 0) & jnp.all(jnp.isfinite(theta)) & jnp.all(jnp.isfinite(dispersion))
        drawn = self.family.draw(key, theta, dispersion / weight)
        return where(exists, drawn.astype(eta.dtype), jnp.nan)


class ScalarLikelihood(FamilyLikelihood):
    """It uses the closed forms that a family gives, and derives the others from a table of A′."""

    table: Tabulated | None

    def __init__(self, family: "Family", link: AbstractLink, dtype: DTypeLike):
        closed = all(map(family.defines, ("mean_range", "mean_loss", "unit_deviance")))
        self.family, self.link = family, link
        self.table = None if closed else Tabulated(family, dtype)

    def _tabulated(self, like: Array) -> Tabulated:
        return self.table or Tabulated(self.family, like.dtype)

    def _on_mean(self, eta: Scalar) -> tuple[Scalar, MeanLink]:
        """The same point as a predictor of a link to the mean, which closed forms take."""
        if isinstance(self.link, MeanLink):
            return eta, self.link
        named = LINKS.get(self.family.canonical_link or "")
        if not isinstance(named, MeanLink):
            named = Link(lambda theta: mean_at(self.family, theta, NaturalLink()))
        return self.link(eta), named

    def _loss_at(self, eta: Scalar) -> Callable[[Scalar], Scalar]:
        """T(y) ↦ the loss, give or take a function of y. θ may be costly, and is found once."""
        family, link = self.family, self.link
        on_theta = isinstance(link, NaturalLink) and family.canonical_link is None
        if on_theta and self.table is None:
            return natural_loss(family, link(eta))
        if on_theta or not family.defines("mean_loss"):
            return self._tabulated(eta).loss(eta, NaturalLink() if self.is_canonical else link)

        def loss(t: Scalar) -> Scalar:
            at, mean_link = self._on_mean(eta)
            closed = family.mean_loss(t, at, mean_link)
            return natural_loss(family, at)(t) if closed is None else closed

        return loss

    def loss(self, y: Array, eta: Array) -> Scalar:
        return where(self.link.allows(eta), self._loss_at(eta)(self.statistic(y)), jnp.nan)

    def row_terms(self, y: Array, eta: Array, expected: Flag) -> RowTerms:
        """The expected curvature is θ′(η) μ′(η). A traced flag takes the greater of the two, since
        an expected curvature far below the observed in a few rows would make the steps zigzag."""
        observed, t, one = (
            expected is False or self.is_canonical,
            self.statistic(y),
            jnp.ones_like(eta),
        )

        def values(eta: Scalar) -> list[Scalar]:
            loss = self._loss_at(eta)
            parts = [loss(t)] if observed else [*jax.jvp(loss, (t,), (one,)), self.mean(eta)]
            return [a.astype(eta.dtype) for a in parts]

        ((loss, *_), (score, *changes)), (_, (curvature, *_)) = jax.jvp(
            lambda eta: jax.jvp(values, (eta,), (one,)), (eta,), (one,)
        )
        if not observed:
            information = -changes[0] * changes[1]  # the loss's derivative in t is −θ
            if expected is True:
                # One factor has underflowed, and the other is so vast that the product has not.
                vast = jnp.abs(changes[0]) + jnp.abs(changes[1]) > largest(eta) ** 0.8
                information = where(vast & (information == 0), np.nan, information)
            greater = where(expected, jnp.maximum(curvature, information), curvature)
            curvature = information if expected is True else greater
        allowed = self.link.allows(eta)
        return RowTerms(
            loss if allowed is True else where(allowed, loss, jnp.nan), score, curvature
        )

    def mean(self, eta: Array) -> Array:
        if self.table is not None and isinstance(self.link, NaturalLink):
            return self.table.mean(self.link(eta))
        return mean_at(self.family, eta, self.link)

    def range(self) -> MeanRange:
        return (
            MeanRange(*self.family.mean_range() or ()) if self.table is None else self.table.range
        )

    def natural(self, mean: Array) -> Array:
        closed = self.family.inverse_mean(mean)
        return self._tabulated(mean).natural(mean) if closed is None else closed

    def theta(self, eta: Array) -> Array:
        direct = isinstance(self.link, NaturalLink)
        theta = (
            self.link(eta) if direct else eta if self.is_canonical else self.natural(self.mean(eta))
        )
        return where(self._is_feasible(eta), theta, jnp.nan)

    def _is_feasible(self, eta: Scalar) -> Bool[Array, ""]:
        mean, (low, high, below, above) = self.mean(eta), self.range()
        return self.link.allows(eta) & (mean >= low - below) & (mean <= high + above)

    def is_valid(self, y: Array) -> Bool[Array, ""]:
        t, (low, high, *_) = self.statistic(y), self.range()
        inside = (t >= low) & (t <= high) if self.table is None else self.table.reaches(t)
        valid = jnp.isfinite(y) & inside & self.family.in_support(y)
        return valid & jnp.isfinite(t) if self.family.defines("statistic") else valid

    def _deviance(self, y: Array, eta: Array) -> Scalar:
        if self.family.defines("unit_deviance"):
            return self.family.unit_deviance(self.statistic(y), *self._on_mean(eta))
        link = NaturalLink() if self.is_canonical else self.link
        return self._tabulated(eta).deviance(self.statistic(y), eta, link)

    def unit_deviance(self, y: Array, eta: Array) -> Scalar:
        return where(self._is_feasible(eta), self._deviance(y, eta), jnp.nan)

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        """The log-density of y when its mean is T(y)."""
        family = self.family
        if family.defines("saturated_log_prob") or not family.has_density:
            return family.saturated_log_prob(y, dispersion)
        conjugate = self._tabulated(y).conjugate(self.statistic(y))
        return conjugate / dispersion + family.log_base_measure(y, dispersion)

    def has_free_dispersion(self, y: Array) -> Flag:
        family, one = self.family, jnp.ones_like(y)
        if family.has_dispersion or family.has_fixed_dispersion:
            return family.has_dispersion
        return family.log_base_measure(y, one) != family.log_base_measure(y, 2 * one)

    def log_density(self, y: Array, eta: Array, dispersion: Scalar) -> Scalar:
        return self.saturated_log_prob(y, dispersion) - self.unit_deviance(y, eta) / (
            2 * dispersion
        )

    def log_prob(self, y: Array, eta: Array, weight: Scalar, dispersion: Array) -> Scalar:
        """At the dispersion φ / w. Where φ is fixed, w multiplies the log-density instead."""
        free = self.has_free_dispersion(y)
        divides, exists = free | self.family.weights_are_precisions, free | (dispersion == 1)
        phi = where(exists, dispersion, 1) / where(divides, weight, 1)
        return where(exists, self.log_density(y, eta, phi) * where(divides, 1, weight), jnp.nan)

    def pearson_residual(self, y: Array, eta: Array) -> Array:
        _, score, w = self.row_terms(y, eta, True)
        size = jnp.abs(score) / jnp.sqrt(where(w > 0, w, 1))
        if not self.is_canonical:
            size = where(w > 0, size, root(self._faded_term(eta, self._deviance(y, eta))))
        return jnp.sign(self.residual(y, eta)) * size

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        return MeanDomain.of(self, y, weight)

    def sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        deviances = jax.vmap(self._deviance)(data.y, eta)
        pearson = self._pearson_statistic(eta, terms, data.weigh(deviances))
        if not self.family.has_log_partition:
            # At an end of the range a quasi-deviance may not exist, though the fit does.
            return Sums(data.total(deviances), pearson)
        deviance = fused_sum(data.weigh(deviances)).astype(eta.dtype)
        return Sums(_finite_or_infinite(deviance), pearson)

    def _faded_term(self, eta: Scalar, deviance: Scalar) -> Scalar:
        """Pearson's term in a row whose weight has underflowed.

        If that is by the link's derivative, the deviance stands in for it: under a constant
        variance the two are equal. Otherwise the variance is vast, and the term is 0.
        """
        flat = jnp.abs(derivative(self.mean)(eta)) < largest(eta) ** -0.4
        return jax.lax.stop_gradient(where(flat & (deviance < np.inf), deviance, 0))

    def _pearson_statistic(self, eta: Rows, terms: RowTerms, deviances: Rows) -> Scalar:
        _, score, w = terms
        faded = 0 if self.is_canonical else jax.vmap(self._faded_term)(eta, deviances)
        return jnp.sum(where(w > 0, score * (score / where(w > 0, w, 1)), faded))

    def fast_sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        """From A alone, half the deviance is the loss plus A*(T(y)), unless that sum cancels."""
        family = self.family
        if self.table is None or family.defines("unit_deviance") or family.defines("mean_loss"):
            return self.sums(data, eta, terms)
        conjugates = data.weigh(self.table.rough_conjugates(jax.vmap(self.statistic)(data.y)))
        half, size = fused_sum(terms.loss + conjugates), fused_sum(jnp.abs(conjugates))
        cancelled = ~((half > epsilon(eta) ** 0.3 * size) & (half < largest(eta) ** 0.8))

        def careful(zero: Scalar) -> Scalar:
            # In blocks, since memory is set aside even for a loop that is skipped.
            rows = [jnp.resize(a, (8, -(-len(eta) // 8))) for a in (data.y, eta + zero)]
            deviances = jax.lax.map(lambda block: jax.vmap(self._deviance)(*block), rows)
            return _finite_or_infinite(jnp.sum(data.weigh(deviances.ravel()[: len(eta)])))

        return Sums(
            where_needed(cancelled, careful, jnp.zeros_like(half), 2 * half),
            self._pearson_statistic(eta, terms, 2 * (terms.loss + conjugates)),
        )

    def log_likelihood(
        self, data: Data, eta: Predictors, sums: Sums, dispersion: Array
    ) -> tuple[Scalar, Array | int]:
        """By R's conventions: a φ that is estimated by moments is taken as deviance / n."""
        family, y, deviance = self.family, data.y, sums.deviance
        if not family.has_density:
            return jnp.full_like(deviance, jnp.nan), 0
        estimated = data.estimates_dispersion
        likeliest = estimated and data.dispersion == "ml"
        as_precisions = family.weights_are_precisions or likeliest
        power = data.frequency if as_precisions else data.weight
        given = deviance / jnp.sum(power) if estimated and not likeliest else dispersion
        declared = family.has_dispersion or family.has_fixed_dispersion
        free = (
            family.has_dispersion
            if declared
            else self.has_free_dispersion(y[jnp.argmax(data.used)])
        )
        phi = jnp.ones((), y.dtype) if free is False else where(free & (given != 0), given, 1)
        own = phi / data.prior if as_precisions else phi
        if (peaks := family.saturated_log_probs(y, own)) is None:
            peaks = jax.vmap(self.saturated_log_prob, (0, 0 if as_precisions else None))(y, own)
        # NaN is put in last, where it cannot spoil the derivatives of anything else.
        total = fused_sum(power * where(jnp.isfinite(peaks), peaks, 0)) - deviance / (2 * phi)
        total = total if free is False else where(given == 0, jnp.inf, total)
        unknown = jax.lax.stop_gradient(
            jnp.sum(peaks if data.unweighted else where(data.used, peaks, 0))
        )
        total = where(jnp.isfinite(unknown), total, unknown).astype(y.dtype)
        return where(free if estimated else free | (given == 1), total, jnp.nan), estimated and free

    def ml_dispersion(self, data: Data, sums: Sums) -> Array:
        """Row i has dispersion φ / wᵢ. It is sought as a multiple of deviance / n, which for a
        Normal or an InverseGaussian it is."""
        deviance, frequency = sums.deviance, data.frequency
        usable = (deviance > 0) & (jnp.sum(frequency) > 0)
        count = where(usable, jnp.sum(frequency), 1)
        rough = where(usable, deviance, 1) / count

        def loss(log_ratio: Vector) -> Scalar:
            phi = rough * jnp.exp(log_ratio[0]) / data.prior
            peaks = where(data.used, jax.vmap(self.saturated_log_prob)(data.y, phi), 0)
            mean = where(usable, jnp.sum(frequency * peaks) / count, -log_ratio[0] / 2)
            return jnp.exp(-log_ratio[0]) / 2 - mean

        log_ratio = argmin(loss, jnp.zeros(1, deviance.dtype))[0]
        return where(usable, rough * jnp.exp(log_ratio), deviance)
