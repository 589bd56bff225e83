"""Optima on the edge of the feasible predictors, by following a logarithmic barrier to zero."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxglm.estimation.model import Model
from jaxglm.families.rows import RowTerms
from jaxglm.numerics.loops import while_loop
from jaxglm.numerics.shapes import Coefficients, Flag, Rows, Scalar
from jaxglm.numerics.special import epsilon, where
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Objective

_SHRINK = 30.0


class CentralPath(NamedTuple):
    """How far the barrier's path has been followed."""

    x: Coefficients
    step: Coefficients
    """From the point at the height before."""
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


def follow_barrier(model: Model, objective: Objective, start: Coefficients) -> CentralPath | None:
    """Minimise from a feasible start under a barrier that is lowered as far as rounding allows."""
    domain, max_iter = model.domain, model.problem.solver.max_iter
    if domain.unconstrained is True or (interval := domain.feasible_interval()) is None:
        return None
    # Each row's barrier is in the units of its own loss, so no scale of the data matters.
    null, (first, last) = jnp.full_like(model.data.weight, domain.null.eta), interval
    scale = model.terms(null, True).curvature * objective.unit**2

    def room(x: Coefficients) -> Rows:
        eta = model.predictors(objective.design.mv(x))
        return jnp.minimum(eta - first, last - eta)

    def lower(path: CentralPath) -> CentralPath:
        height = path.height / _SHRINK

        def rows(linear: Rows, expected: Flag) -> RowTerms:
            eta = model.predictors(linear)
            loss, score, curvature = model.terms(eta, expected)
            for sign, end in ((1, first), (-1, last)):
                gap = where(jnp.isfinite(end), sign * (eta - end), objective.unit)
                push = where(jnp.isfinite(end), height * scale, 0)
                loss -= push * jnp.log(gap / objective.unit)
                score, curvature = score - sign * push / gap, curvature + push / gap / gap
            return RowTerms(loss, score, curvature)

        # The path is nearly straight in the height, and Newton's own step would overshoot the edge.
        guess = path.x + path.step / _SHRINK
        guess = where(jnp.all(room(guess) > 0), guess, path.x)
        solution = Newton(max_iter).minimise(replace(objective, rows=rows), guess)
        closing = jnp.any(room(solution.x) < room(path.x) / 3)
        closing = where(height > epsilon(start) ** 0.65, closing, path.closing)
        good = solution.converged & jnp.all(room(solution.x) > 0)
        new = CentralPath(
            solution.x,
            (solution.x - path.x) * (path.height < 1),
            height,
            closing,
            path.iterations + solution.iterations,
            height < 10 * epsilon(start),
        )
        return jax.tree.map(
            lambda a, b: where(good, a, b), new, path._replace(done=jnp.array(True))
        )

    unbounded = jnp.isinf(first) & jnp.isinf(last)
    path = CentralPath(
        start, 0 * start, jnp.ones((), start.dtype), jnp.array(False), jnp.int32(0), unbounded
    )
    return while_loop(lambda path: ~path.done, lower, path)
