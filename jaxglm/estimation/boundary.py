"""Optima on the edge of the feasible predictors, by following a logarithmic barrier to zero."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxglm.estimation.model import Model
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms

_SHRINK = 30.0


class Path(NamedTuple):
    """How far the barrier's path has been followed."""

    x: Coefficients
    height: Scalar
    """The barrier's relative height at x."""
    closing: Bool[Array, ""]
    """Whether some row's distance from an edge fell with the height, as it does at a boundary.

    It is judged at the last height whose effect is well above rounding."""
    iterations: Int[Array, ""]
    done: Bool[Array, ""]

    @property
    def on_boundary(self) -> Bool[Array, ""]:
        return self.closing & (self.height < epsilon(self.x) ** 0.55)


def follow_barrier(model: Model, objective: Objective, start: Coefficients, max_iter: int) -> Path:
    """Minimise from a feasible start under a barrier that is lowered as far as rounding allows."""
    first, last = model.geometry.feasible_interval()
    # Each row's barrier is in the units of its own loss, so no scale of the data matters.
    typical = jnp.full_like(model.y, model.geometry.typical_predictor)
    scale = model.terms_at(typical, True).curvature * objective.unit**2

    def room(x: Coefficients) -> Rows:
        eta = model.predictors(objective.linear(x))
        return jnp.minimum(eta - first, last - eta)

    def lower(path: Path) -> Path:
        height = path.height / _SHRINK

        def rows(linear: Rows, expected: Array | bool) -> RowTerms:
            eta = model.predictors(linear)
            loss, score, curvature = model.terms_at(eta, expected)
            for sign, end in ((1, first), (-1, last)):
                gap = jnp.where(jnp.isfinite(end), sign * (eta - end), objective.unit)
                push = jnp.where(jnp.isfinite(end), height * scale, 0)
                loss -= push * jnp.log(gap / objective.unit)
                score, curvature = score - sign * push / gap, curvature + push / gap / gap
            return RowTerms(loss, score, curvature)

        found = Newton(max_iter).minimise(replace(objective, rows=rows), path.x)
        closing = jnp.any(room(found.x) < room(path.x) / 3)
        closing = jnp.where(height > epsilon(start) ** 0.65, closing, path.closing)
        good = found.converged & jnp.all(room(found.x) > 0)
        new = Path(
            found.x,
            height,
            closing,
            path.iterations + found.iterations,
            height < 10 * epsilon(start),
        )
        return jax.tree.map(
            lambda a, b: jnp.where(good, a, b), new, path._replace(done=jnp.array(True))
        )

    unbounded = jnp.isinf(first) & jnp.isinf(last)
    path = Path(start, jnp.ones((), start.dtype), jnp.array(False), jnp.int32(0), unbounded)
    return jax.lax.while_loop(lambda path: ~path.done, lower, path)
