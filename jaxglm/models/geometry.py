"""The means that a family and a link can reach together, and the predictors that lead to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxglm.families.base import Family
from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.families.forms import Derived, Forms, mean_at, slope
from jaxglm.families.links import AbstractLink, MeanLink, NamedLink, NaturalLink
from jaxglm.numerics.monotone import Monotone
from jaxglm.numerics.roots import last_inside
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon


class Edge(NamedTuple):
    """One end of the means that can be reached."""

    mean: Scalar
    slack: Scalar
    """A response this close to the edge counts as on it."""
    side: Scalar
    """±1 if the edge is reached as η runs to ±∞; 0 if at a finite η, or never."""


@dataclass(frozen=True)
class Geometry:
    """A family and a link, as one model's data meets them. Nothing here has a derivative."""

    family: Family
    link: AbstractLink
    low: Edge
    high: Edge
    predictor: Callable[[Scalar], Scalar]
    """μ ↦ η."""
    typical_mean: Scalar
    """A mean inside the range and of the size of the data."""
    typical_predictor: Scalar
    unit: Scalar
    """The change in η that would carry the typical mean to its nearer edge, to first order."""

    @staticmethod
    def of(family: Family, forms: Forms, link: AbstractLink, y: Rows, weight: Rows) -> "Geometry":
        """`y` may hold any finite value where `weight` is 0."""
        y, weight = jax.lax.stop_gradient((y, weight))
        low, high, predictor = _edges(family, forms, link, y.dtype)
        total = jnp.sum(weight)
        average = jnp.sum(weight * y) / total
        positive = isinstance(family, ClosedFormFamily) and family.means[0] == 0
        size = average if positive else jnp.sum(weight * jnp.abs(y)) / total
        size = jnp.where(size > 0, size, 1)
        width = high.mean - low.mean
        margin = jnp.where(jnp.isfinite(width), width / 10, size)
        typical = jnp.where(
            jnp.isinf(low.mean) & jnp.isinf(high.mean), jnp.where(average < 0, -size, size), average
        )
        typical = jnp.where(typical > low.mean + low.slack, typical, low.mean + margin)
        typical = jnp.where(typical < high.mean - high.slack, typical, high.mean - margin)
        eta = predictor(typical)
        room = jnp.minimum(typical - low.mean, high.mean - typical)
        unit = jnp.where(jnp.isfinite(room), room, size) / jnp.abs(
            slope(lambda e: mean_at(family, e, link))(eta)
        )
        typical, eta, unit = jax.lax.stop_gradient((typical, eta, unit.astype(y.dtype)))
        return Geometry(family, link, low, high, predictor, typical, eta, unit)

    @property
    def unconstrained(self) -> bool:
        """Whether every η is known to be feasible."""
        family, link = self.family, self.link
        if not (isinstance(family, ClosedFormFamily) and isinstance(link, NamedLink)):
            return False
        return (
            link.whole_line
            and family.means[0] <= link.means[0]
            and link.means[1] <= family.means[1]
        )

    def at_edges(self, y: Rows) -> tuple[Bool[Array, " n"], Bool[Array, " n"]]:
        """The rows whose response is at or beyond the low edge, and the high one."""
        return y <= self.low.mean + self.low.slack, y >= self.high.mean - self.high.slack

    def sides(self, y: Rows) -> Rows:
        """±1 for a row whose loss falls all the way as its η runs to ±∞, and 0 for the others."""
        low, high = self.at_edges(y)
        return jnp.where(low, self.low.side, jnp.where(high, self.high.side, 0))

    def starting_predictors(self, y: Rows, dtype: DTypeLike) -> Rows:
        """For each row a feasible η, whose mean lies between its response and the typical one."""
        bounded = jnp.isfinite(self.low.mean) | jnp.isfinite(self.high.mean)
        mean = jnp.where(
            bounded, (jnp.clip(y, self.low.mean, self.high.mean) + self.typical_mean) / 2, y
        )
        eta = jax.vmap(self.predictor)(mean.astype(dtype))
        return jnp.where(jnp.isfinite(eta), eta, self.typical_predictor.astype(dtype))

    def limiting_predictors(self, y: Rows) -> Rows:
        """For each row at an edge, an η at which its mean is as good as there."""
        eps = epsilon(y)

        def far(edge: Edge, inwards: float) -> Scalar:
            gap = (
                eps * (jnp.abs(self.typical_mean - edge.mean) + 2 * jnp.abs(edge.mean)) + edge.slack
            )
            distance = jnp.abs(self.predictor(edge.mean + inwards * gap) - self.typical_predictor)
            # A heavy tail needs an η so large that it would round the other coefficients away.
            return self.typical_predictor + edge.side * jnp.fmin(distance, self.unit / eps**0.5)

        return jnp.where(self.at_edges(y)[0], far(self.low, 1), far(self.high, -1))

    def feasible_interval(self) -> tuple[Scalar, Scalar]:
        """The least and the greatest feasible η."""

        def inside(eta: Scalar) -> Bool[Array, ""]:
            mean = mean_at(self.family, eta, self.link)
            allowed = self.link.allows(eta) if isinstance(self.link, MeanLink) else True
            return (
                allowed
                & (mean >= self.low.mean - self.low.slack)
                & (mean <= self.high.mean + self.high.slack)
            )

        steps = jnp.stack([-self.unit, self.unit])
        first, last = jax.vmap(lambda step: last_inside(inside, self.typical_predictor, step))(
            steps
        )
        # Towards an edge that lies at infinity, what ends the search is only overflow.
        sides = jnp.stack([self.low.side, self.high.side])
        return jnp.where(jnp.any(sides < 0), -jnp.inf, first), jnp.where(
            jnp.any(sides > 0), jnp.inf, last
        )


def _edges(
    family: Family, forms: Forms, link: AbstractLink, dtype: DTypeLike
) -> tuple[Edge, Edge, Callable[[Scalar], Scalar]]:
    means = jax.lax.stop_gradient([jnp.asarray(value, dtype) for value in forms.mean_range()])
    if isinstance(link, NamedLink):
        predictor, table = link.predictor, None
    elif isinstance(forms, Derived) and isinstance(link, NaturalLink) and link.fn is None:
        predictor, table = forms.table.solve, forms.table
    else:
        table = Monotone(lambda eta: mean_at(family, eta, link), dtype, (means[0], means[1]))
        predictor = table.solve

    def edge(upper: bool) -> Edge:
        mean, slack = means[upper], means[2 + upper]
        if table is None:
            assert isinstance(link, NamedLink)
            limit, error = jnp.asarray(link.means[upper], dtype), 0
        else:
            limit, error, *_ = table.limits[upper]
        reaches = (limit - mean if upper else mean - limit) <= slack + error
        mean, slack = (
            jnp.where(reaches, limit, mean),
            jnp.where(reaches, jnp.maximum(slack, error), slack),
        )
        if table is None:
            at = predictor(mean)
            side = jnp.where(jnp.isinf(at), jnp.sign(at), 0)
        else:
            side = jnp.where(reaches, table.sign * (1 if upper else -1), 0)
        return Edge(mean, slack, jnp.where(jnp.isfinite(mean), side, 0))

    return edge(False), edge(True), predictor
