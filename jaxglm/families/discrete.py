"""Families for binary responses, proportions and counts."""

import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.families.forms import Flag
from jaxglm.families.links import MeanLink
from jaxglm.numerics import draws
from jaxglm.numerics.packing import parameter
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import log1p_remainder, log_poisson_peak, softpluses, xlogx
from jaxglm.numerics.tails import (
    Tails,
    at_and_below,
    log_binomial_tails,
    log_negative_binomial_tails,
    log_poisson_tails,
)


class _Proportion(ClosedFormFamily):
    means = (0.0, 1.0)
    canonical_link = "logit"
    support_advice = " Give y as successes / trials, and the trials as weights."

    def log_partition(self, theta: Scalar) -> Scalar:
        return softpluses(jnp.asarray(theta, jnp.result_type(float, theta)))[0]

    def row_natural(self, mean: Scalar) -> Scalar:
        return jnp.log(mean) - jnp.log1p(-mean)

    def row_conjugate(self, y: Scalar) -> Scalar:
        return xlogx(y) + xlogx(1 - y)

    def _loss(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return -y * link.log_mean(eta) - (1 - y) * link.log_complement(eta)


class Bernoulli(_Proportion):
    """A response of 0 or 1: θ = logit μ, A = log(1 + exp θ)."""

    response_type = "binary"

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return self.row_conjugate(y)

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        return at_and_below(log_binomial_tails, y, mean, 1.0)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        return jax.random.bernoulli(key, mean, mode="high")


class Binomial(_Proportion):
    """A proportion of `weights` trials, with the Bernoulli's A. In `log_prob`, φ = 1 / trials."""

    response_type = "proportion"
    weights_are_precisions = True

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        trials = 1 / dispersion
        peak = (
            log_poisson_peak(trials * y)
            + log_poisson_peak(trials * (1 - y))
            - log_poisson_peak(trials)
        )
        # The slope of x log x at 0 is taken as 0 here and in the deviance, whose x has no trials.
        at_edge = jnp.where(y == 0, y, 0) + jnp.where(y == 1, 1 - y, 0)
        return peak - xlogx(trials) * at_edge

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        trials = jnp.round(1 / dispersion)
        return at_and_below(log_binomial_tails, y * trials, mean, trials)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        trials = jnp.round(1 / dispersion)
        return jax.random.binomial(key, trials, mean, dtype=mean.dtype) / trials


def _half_poisson_deviance(y: Scalar, mean: Scalar, log_mean: Scalar) -> Scalar:
    """y log(y / μ) − (y − μ), with an error that follows y − μ and not y."""
    close = jnp.abs(y - mean) < mean / 2
    near = jnp.log1p(jnp.where(close, y - mean, 0) / jnp.where(close, mean, 1))
    return y * jnp.where(close, near, jnp.log(jnp.where(y == 0, 1, y)) - log_mean) - (y - mean)


class Poisson(ClosedFormFamily):
    """Counts: θ = log μ, A = exp θ. For quasi-Poisson, fit with `dispersion="pearson"`."""

    means = (0.0, math.inf)
    canonical_link = "log"

    def log_partition(self, theta: Scalar) -> Scalar:
        return jnp.exp(theta)

    def row_natural(self, mean: Scalar) -> Scalar:
        return jnp.log(mean)

    def row_conjugate(self, y: Scalar) -> Scalar:
        return xlogx(y) - y

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return log_poisson_peak(y)

    def _loss(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return link.mean(eta) - y * link.log_mean(eta)

    def _deviance(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return 2 * _half_poisson_deviance(y, link.mean(eta), link.log_mean(eta))

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        return at_and_below(log_poisson_tails, y, mean)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        return draws.poisson(key, mean)


def _log1p_over(x: Scalar, alpha: Scalar) -> Scalar:
    """log(1 + α x) / α, which tends smoothly to x at α = 0."""
    u = alpha * x
    log = jnp.log1p(u)
    small = jnp.abs(u) < 0.05
    return jnp.where(small, x - x * u * log1p_remainder(u, log), log / jnp.where(small, 1, alpha))


@jax.custom_jvp
def _shares(log_mean: Scalar, alpha: Scalar) -> tuple[Scalar, Scalar]:
    """1 / (1 + α μ) and μ / (1 + α μ): the slopes of θ and A in log μ."""
    mean = jnp.exp(log_mean)
    rest = 1 / (1 + alpha * mean)
    return rest, mean * rest


@_shares.defjvp
def _shares_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]):
    (_, alpha), (dlog, dalpha) = primals, tangents
    rest, part = _shares(*primals)
    return (rest, part), (
        -part * rest * (alpha * dlog + dalpha),
        part * (rest * dlog - part * dalpha),
    )


@jax.custom_jvp
def _natural_and_partition(log_mean: Scalar, alpha: Scalar) -> tuple[Scalar, Scalar]:
    """The negative binomial's θ and A(θ) at log μ, from one exponential and one logarithm."""
    mean = jnp.exp(log_mean)
    log = jnp.log1p(alpha * mean)
    return log_mean - log, jnp.where(alpha == 0, mean, log / alpha)


def _natural_and_partition_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]):
    (_, alpha), (dlog, dalpha) = primals, tangents
    theta, partition = _natural_and_partition(*primals)
    rest, part = _shares(*primals)
    dtheta = dpartition = jnp.zeros_like(theta)
    if not isinstance(dlog, jax.custom_derivatives.SymbolicZero):
        dtheta, dpartition = rest * dlog, part * dlog
    if not isinstance(dalpha, jax.custom_derivatives.SymbolicZero):
        dtheta -= part * dalpha
        dpartition -= part**2 * log1p_remainder(-alpha * part, -alpha * partition) * dalpha
    return (theta, partition), (dtheta, dpartition)


_natural_and_partition.defjvp(_natural_and_partition_jvp, symbolic_zeros=True)


class NegativeBinomial(ClosedFormFamily):
    """Counts with variance μ + α μ², for α ≥ 0.

    θ = log(μ / (1 + α μ)) and A = −log(1 − α exp θ) / α, so α = 0 is the Poisson.

    Where `alpha` is None a fit estimates it, and reports it as `fit.family.alpha`. "cox_reid"
    adjusts the likelihood for the coefficients, and goes with t tests. "ml" is `MASS::glm.nb`,
    whose z tests are too bold for a few rows.
    """

    alpha: Any = eqx.field(default=None, converter=parameter)
    method: Literal["cox_reid", "ml"] = eqx.field(default="cox_reid", static=True)

    means = (0.0, math.inf)
    default_link = "log"

    def __check_init__(self) -> None:
        if self.method not in ("cox_reid", "ml"):
            raise ValueError(f"method must be 'cox_reid' or 'ml'; got {self.method!r}.")

    def with_alpha(self, alpha: Any) -> "NegativeBinomial":
        """The family at an α that is taken as it is, in any dtype and shape."""
        return eqx.tree_at(lambda f: f.alpha, self, alpha, is_leaf=lambda a: a is None)

    def _require_alpha(self) -> None:
        if self.alpha is None:
            raise ValueError("This NegativeBinomial has no alpha: give one, or use `fit.family`.")

    def log_partition(self, theta: Scalar) -> Scalar:
        self._require_alpha()
        return -_log1p_over(-jnp.exp(theta), self.alpha)

    def valid_parameters(self) -> Flag:
        return self.alpha is None or (self.alpha >= 0) & (self.alpha < math.inf)

    def row_natural(self, mean: Scalar) -> Scalar:
        self._require_alpha()
        return jnp.log(mean) - jnp.log1p(self.alpha * mean)

    def row_conjugate(self, y: Scalar) -> Scalar:
        return xlogx(y) - y * jnp.log1p(self.alpha * y) - _log1p_over(y, self.alpha)

    def row_log_peak(self, y: Scalar, dispersion: Scalar) -> Scalar:
        self._require_alpha()
        return log_poisson_peak(y) + self.peak_beyond_poisson(y)

    def peak_beyond_poisson(self, y: Scalar) -> Scalar:
        """The part of `row_log_peak` that depends on α."""
        # log_poisson_peak(1/α) − log_poisson_peak(y + 1/α), by Stirling's series where it cancels.
        alpha, log = self.alpha, jnp.log1p(self.alpha * y)
        small = alpha < 1e-2
        size, reduced = 1 / jnp.where(small, 1, alpha), alpha / (1 + alpha * y)
        series = sum(
            c * (reduced**k - alpha**k) for k, c in ((1, 1 / 12), (3, -1 / 360), (5, 1 / 1260))
        )
        exact = log_poisson_peak(size) - log_poisson_peak(y + size)
        return jnp.where(small, log / 2 + series, exact) - log

    def _loss(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        log_mean = link.log_mean(eta)
        theta, partition = _natural_and_partition(log_mean, jnp.asarray(self.alpha, log_mean.dtype))
        return partition - y * theta

    def _deviance(self, y: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        # With k = (1 + α y) / (1 + α μ), the Poisson deviances of y from k μ and of 1/α from k/α.
        alpha, mean = self.alpha, link.mean(eta)
        gap, ratio = (y - mean) / (1 + alpha * mean), (1 + alpha * y) / (1 + alpha * mean)
        log = jnp.log(ratio)
        counts = _half_poisson_deviance(y, mean * ratio, link.log_mean(eta) + log)
        return 2 * (counts + alpha * gap * gap * log1p_remainder(alpha * gap, log))

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        self._require_alpha()
        return at_and_below(log_negative_binomial_tails, y, mean, self.alpha)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        first, second = jax.random.split(key)
        size = 1 / jnp.where(self.alpha > 0, self.alpha, 1)
        mixing = jax.random.gamma(first, size, mean.shape, mean.dtype) / size
        return draws.poisson(second, mean * jnp.where(self.alpha > 0, mixing, 1))
