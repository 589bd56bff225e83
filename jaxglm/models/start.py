"""A feasible point to start from."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.models.geometry import Rows
from jaxglm.models.model import Model
from jaxglm.numerics.products import apply, dot
from jaxglm.solvers.objective import Coefficients, Objective


def starting_point(model: Model, objective: Objective) -> Coefficients:
    """The best of a few candidates, each of which allows for the offset.

    They are one scoring step from means near the data, as in R; the nearest thing to a constant
    mean, which cannot overshoot at a far point; and the user's hint.
    """
    geometry, Q = model.geometry, objective.basis.Q
    eta = geometry.starting_predictors(model.y)
    _, score, w = model.terms_at(eta, True)
    solve = objective.rough_solver(w)

    def project(weighted: Rows) -> Coefficients:
        return solve(dot(weighted, Q))

    candidates = [
        project(w * (eta - model.offset) - score),
        project(w * (geometry.typical_predictor - model.offset)),
    ]
    if (hint := model.problem.start) is not None and objective.matrix_free:
        candidates.append(jnp.where(objective.basis.aliased, 0, hint / objective.basis.T))
    elif hint is not None:
        pull = 0 if model.ridge is None else dot(apply(model.ridge, hint), objective.basis.T)
        candidates.append(solve(dot(w * dot(model.X, hint), Q) + pull))

    best, least = candidates[0], jnp.inf
    for x in candidates:
        loss = objective.value(x, objective.terms(x))
        better = jnp.isfinite(loss) & (loss < least)
        best, least = jnp.where(better, x, best), jnp.where(better, loss, least)
    if geometry.unconstrained:
        return best
    return _enter_domain(model, objective, eta, best, jnp.isfinite(least) | ~model.valid)


def _enter_domain(
    model: Model, objective: Objective, eta: Rows, x: Coefficients, found: Array
) -> Coefficients:
    """Carry feasible predictors `eta` into the span of the design, by affine scaling.

    Each round projects with weights that make rows near an edge hard to move, and goes at most
    two thirds of the way to any edge. A round that can go the whole way has found a point.
    """
    first, last = model.geometry.feasible_interval()
    Q = objective.basis.Q

    def closer(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, eta, _, _ = state
        room = jnp.minimum(eta - first, last - eta)
        w = jnp.where(model.used, (jnp.min(room) / room) ** 2, 0)
        x = replace(objective, quadratic=None).rough_solver(w)(dot(w * (eta - model.offset), Q))
        move = model.predictors(dot(Q, x)) - eta
        limit = jnp.min(jnp.where(move < 0, eta - first, last - eta) / jnp.abs(move))
        return count + 1, eta + jnp.minimum(1, 2 / 3 * limit) * move, x, ~(limit < 1.1)

    found |= jnp.isinf(first) & jnp.isinf(last)
    state = (jnp.int32(0), jnp.where(model.used, eta, model.geometry.typical_predictor), x, found)
    return jax.lax.while_loop(lambda state: ~state[3] & (state[0] < 60), closer, state)[2]
