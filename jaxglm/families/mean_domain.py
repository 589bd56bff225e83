"""The means that a scalar family and a link reach together, and the predictors that give them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxglm.families.domain import Domain, NullPredictor, Recession
from jaxglm.families.links import Identity, NamedLink, is_identity_on_theta
from jaxglm.families.rows import Data, RowTerms
from jaxglm.families.tabulated import mean_at
from jaxglm.numerics.monotone import Monotone
from jaxglm.numerics.roots import last_inside
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar
from jaxglm.numerics.special import derivative, epsilon, where

if TYPE_CHECKING:
    from jaxglm.families.scalar import ScalarLikelihood


class Edge(NamedTuple):
    """One end of the means that can be reached."""

    mean: Scalar | float
    slack: Scalar | float
    """A response this close to the edge counts as on it."""
    side: Scalar | float
    """±1 if the edge is reached as η runs to ±∞; 0 if at a finite η, or never."""


@dataclass(frozen=True, kw_only=True)
class MeanDomain(Domain):
    """The null predictor's unit would carry its mean to the nearer edge, to first order."""

    likelihood: "ScalarLikelihood"
    low: Edge
    high: Edge
    predictor: Callable[[Scalar], Scalar]
    """μ ↦ η."""
    null_mean: Scalar
    """A mean inside the range and of the size of the data."""

    has_interval = True

    @staticmethod
    def of(likelihood: "ScalarLikelihood", y: Rows, weight: Rows) -> "MeanDomain":
        family, used = likelihood.family, weight != 0
        y = likelihood.placeholders(y, used) if family.defines("statistic") else y
        t, weight = jax.lax.stop_gradient((where(used, _statistics(likelihood, y), 0), weight))
        low, high, predictor = _edges(likelihood, y.dtype)
        xp = np if _is_declared(likelihood) else jnp
        total = jnp.sum(weight)
        average = jnp.sum(t * weight) / total
        positive = xp is np and likelihood.range().low == 0
        size = average if positive else jnp.sum(jnp.abs(t) * weight) / total
        size = where(size > 0, size, 1)
        width = high.mean - low.mean
        margin = where(xp.isfinite(width), width / 10, size)
        unbounded = xp.isinf(low.mean) & xp.isinf(high.mean)
        mean = (
            average
            if unbounded is np.False_
            else where(unbounded, jnp.copysign(size, average), average)
        )
        mean = where(mean > low.mean + low.slack, mean, low.mean + margin)
        mean = where(mean < high.mean - high.slack, mean, high.mean - margin)
        eta, room = predictor(mean), jnp.minimum(mean - low.mean, high.mean - mean)
        rate = jnp.abs(derivative(lambda eta: mean_at(family, eta, likelihood.link))(eta))
        unit = (where(jnp.isfinite(room), room, size) / rate).astype(y.dtype)
        mean, eta, unit = jax.lax.stop_gradient((mean, eta, unit))
        return MeanDomain(
            NullPredictor(eta, unit),
            y if family.defines("statistic") else where(used, y, mean),
            likelihood=likelihood,
            low=low,
            high=high,
            predictor=predictor,
            null_mean=mean,
        )

    @property
    def unconstrained(self) -> Flag:
        link, (low, high, below, above) = self.likelihood.link, self.likelihood.range()
        if (table := self.likelihood.table) is not None and self.likelihood.is_canonical:
            return table.whole_line
        if not (isinstance(link, NamedLink) and link.whole_line):
            return False
        if table is None and not _is_declared(self.likelihood):
            return False
        return (low - below <= link.means[0]) & (link.means[1] <= high + above)

    @property
    def allows_mixed_precision(self) -> bool:
        # Least squares is solved in one exact step, and gains nothing from rough ones.
        return super().allows_mixed_precision and not isinstance(self.likelihood.link, Identity)

    @property
    def holds_in_single(self) -> bool:
        # A θ that is solved for from the mean needs all the mean's digits near an end.
        return self.likelihood.is_canonical or self.likelihood.family.defines("mean_loss")

    def _at_edges(self, y: Rows) -> tuple[Bool[Array, " n"], Bool[Array, " n"]]:
        """The rows whose response is at or beyond the low edge, and the high one."""
        t = _statistics(self.likelihood, y)
        return t <= self.low.mean + self.low.slack, t >= self.high.mean - self.high.slack

    def _sides(self, y: Rows) -> Rows:
        low, high = self._at_edges(y)
        return where(low, self.low.side, where(high, self.high.side, 0)).astype(y.dtype)

    def starting_predictors(self, dtype: DTypeLike) -> Predictors:
        """Each row's mean lies between its response and the null mean."""
        t, low, high = _statistics(self.likelihood, self.y), self.low.mean, self.high.mean
        bounded = jnp.isfinite(low) | jnp.isfinite(high)
        mean = where(bounded, (jnp.clip(t, low, high) + self.null_mean) / 2, t)
        table, predictor = self.likelihood.table, self.predictor
        if table is not None and is_identity_on_theta(self.likelihood.link):
            predictor = partial(table.rough_natural, terms=1)
        eta = jax.vmap(predictor)(jax.lax.stop_gradient(mean).astype(dtype)).astype(dtype)
        return where(jnp.isfinite(eta), eta, self.null.eta.astype(dtype))

    def feasible_interval(self, wanted: Flag = True) -> tuple[Scalar, Scalar]:
        family, link, low, high = self.likelihood.family, self.likelihood.link, self.low, self.high

        def inside(eta: Scalar) -> Bool[Array, ""]:
            mean = mean_at(family, eta, link)
            within = (mean >= low.mean - low.slack) & (mean <= high.mean + high.slack)
            return link.allows(eta) & within

        steps = jnp.stack([-self.null.unit, self.null.unit]) * wanted
        first, last = jax.vmap(lambda step: last_inside(inside, self.null.eta, step))(steps)
        # Towards an edge that lies at infinity, what ends the search is only overflow.
        sides = jnp.stack([low.side, high.side])
        first = where(jnp.any(sides < 0), -jnp.inf, first)
        return first, where(jnp.any(sides > 0), jnp.inf, last)

    def recession(self, data: Data) -> Recession:
        eps, (null, unit) = epsilon(data.y), self.null

        def far(edge: Edge, inwards: float) -> Scalar:
            gap = eps * (jnp.abs(self.null_mean - edge.mean) + 2 * jnp.abs(edge.mean)) + edge.slack
            distance = jnp.abs(self.predictor(edge.mean + inwards * gap) - null)
            # A heavy tail needs an η so large that it would round the other coefficients away.
            return null + edge.side * jnp.fmin(distance, unit / eps**0.5)

        limit = where(self._at_edges(data.y)[0], far(self.low, 1), far(self.high, -1))
        return Recession(where(data.used, self._sides(data.y), 0), limit)

    def fitted_in_limit(self, data: Data) -> Flag:
        """All but those whose response lies beyond the means that the link reaches."""
        t = _statistics(self.likelihood, data.y)
        return (t >= self.low.mean - self.low.slack) & (t <= self.high.mean + self.high.slack)

    def certain_terms(self, data: Data, terms: RowTerms) -> RowTerms:
        # A row at an edge whose score has rounded to 0 has no sign to keep, so it has no weight.
        low, high = self._at_edges(data.y)
        unsigned = (low | high) & (terms.score == 0)
        return terms._replace(curvature=where(unsigned, 0, terms.curvature))

    def score_rounding(self, data: Data, score: Predictors) -> Predictors:
        return jnp.abs(score)

    def is_interior(self, data: Data, terms: RowTerms, moves: Array) -> Bool[Array, ""]:
        """For any weights w ≥ 0 and the step δ that they give, the corrected scores s + w Q δ are
        orthogonal to the design. If each row at an edge keeps the sign of its score, then by
        Stiemke's lemma no direction improves some such row and harms none, so there is no
        separation. No size of η enters, so a far point raises no alarm.
        """
        (low, high), share = self._at_edges(data.y), 0.5
        size, w = jnp.abs(terms.score), terms.curvature * self.null.unit
        if self.unconstrained is not True:
            # Against an edge at a finite η, steps shrink with the room left, about score / w.
            share = where(self._sides(data.y) == 0, jnp.fmin(size / w, share), share)
        return jnp.all(~((low | high) & data.used) | (w * moves <= share * size))


def _statistics(likelihood: "ScalarLikelihood", y: Rows) -> Rows:
    return jax.vmap(likelihood.statistic)(y)


def _is_declared(likelihood: "ScalarLikelihood") -> bool:
    """Whether the ranges of the mean and of the link are both known before any tracing."""
    known = all(isinstance(end, int | float) for end in likelihood.range())
    return known and isinstance(likelihood.link, NamedLink)


def _edges(
    likelihood: "ScalarLikelihood", dtype: DTypeLike
) -> tuple[Edge, Edge, Callable[[Scalar], Scalar]]:
    link, own = likelihood.link, likelihood.table
    declared, means = _is_declared(likelihood), likelihood.range()
    xp = np if declared else jnp
    if not declared:
        means = jax.lax.stop_gradient([jnp.asarray(value, dtype) for value in means])
    if isinstance(link, NamedLink):
        predictor, table = link.predictor, None
    elif own is not None and likelihood.is_canonical:
        predictor, table = own.means.solve, own.means
    else:
        bounds = (means[0], means[1])
        table = Monotone(lambda eta: mean_at(likelihood.family, eta, link), dtype, bounds)
        predictor = table.solve

    def edge(upper: bool) -> Edge:
        mean, slack = means[upper], means[2 + upper]
        if table is None:
            assert isinstance(link, NamedLink)
            limit, error = link.means[upper], 0.0
        else:
            limit, error, *_ = table.limits[upper]
        reaches = (limit - mean if upper else mean - limit) <= slack + error
        mean = xp.where(reaches, limit, mean)
        slack = xp.where(reaches, xp.maximum(slack, error), slack)
        if table is None:
            assert isinstance(link, NamedLink)
            side = sum((side * (mean == at) for at, side in link.asymptotes.items()), 0.0)
        else:
            side = where(reaches & jnp.isfinite(mean), table.sign * (1 if upper else -1), 0)
        return Edge(*(float(a) if declared else jnp.asarray(a, dtype) for a in (mean, slack, side)))

    return edge(False), edge(True), predictor
