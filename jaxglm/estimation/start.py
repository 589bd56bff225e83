"""A feasible point to start from."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.estimation.model import Model
from jaxglm.numerics.ldl import back_substitute
from jaxglm.numerics.products import apply, dot, project, rows_are_sharded
from jaxglm.numerics.shapes import Rows
from jaxglm.solvers.objective import Coefficients, Objective

_FAR = 8.0  # in units of η: how far a start may be from the data before others are tried


def starting_point(model: Model, objective: Objective, fast: bool = False) -> Coefficients:
    """One scoring step from means near the data, as in R, unless something else is better.

    That step can overshoot at a far point or leave the domain. It then competes with the nearest
    thing to a constant mean, as it always does with the user's hint. Each allows for the offset.
    A `fast` caller, who has a second pass for whatever fails, is spared that where it is rare.
    """
    geometry, basis = model.geometry, objective.basis
    eta = geometry.starting_predictors(model.y, objective.steering.dtype)
    _, score, w = model.terms_at(eta, True)
    solve = objective.rough_solver(w)
    scored = solve(project(objective.steering, (w * (eta - model.offset) - score).astype(w.dtype)))
    if fast and geometry.unconstrained and model.problem.start is None:
        return scored
    hints = []
    if (hint := model.problem.start) is not None and objective.sparsity is not None:
        # What the penalised coefficients leave is on the others, where T is triangular.
        part = objective.penalised_part(hint)
        T = jnp.where(objective.sparsity.penalised, 0, basis.T)
        hints.append(part + back_substitute(T, hint - apply(basis.T, part)))
        if fast and geometry.unconstrained:
            return jnp.where(jnp.isfinite(hints[0]), hints[0], 0)
    elif hint is not None and objective.matrix_free:
        hints.append(jnp.where(basis.aliased, 0, hint / basis.T))
    elif hint is not None:
        pull = 0 if model.ridge is None else dot(apply(model.ridge, hint), basis.T)
        hints.append(solve(project(basis.Qt, w * dot(model.problem.design.cleaned(), hint)) + pull))

    def compare(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, best, least = state
        level = solve(project(basis.Qt, w * (geometry.typical_predictor - model.offset)))
        x = jnp.stack([scored, level, *hints])[k]
        loss = objective.value(x, objective.terms(x))
        better = jnp.isfinite(loss) & (loss < least)
        return k + 1, jnp.where(better, x, best), jnp.where(better, loss, least)

    # A loop, because under `vmap` a loop that no model enters is skipped and a branch is not.
    wanted = model.valid
    if geometry.unconstrained and not hints:
        wanted &= ~jnp.all(
            jnp.abs(model.predictors(objective.linear(scored)) - eta) < _FAR * geometry.unit
        )
    state = (jnp.int32(0), scored, jnp.full((), jnp.inf, scored.dtype))
    _, best, least = jax.lax.while_loop(
        lambda state: wanted & (state[0] < 2 + len(hints)), compare, state
    )
    if geometry.unconstrained:
        return best
    return _enter_domain(model, objective, eta, best, jnp.isfinite(least) | ~model.valid)


def sample_stride(rows: int, coefficients: int) -> int:
    """One row in how many makes a sample whose fit saves passes over a tall design; 1 if none."""
    # A prime, so as not to fall in step with a design that repeats itself.
    most = (
        0 if rows_are_sharded() else rows // max(100 * coefficients, 8192, min(rows // 31, 2**16))
    )
    return max(stride for stride in (1, 11, 17, 31, 61, 127) if stride <= max(most, 1))


def warmed(objective: Objective, x: Coefficients) -> tuple[Coefficients, Array]:
    """x after a few Newton steps wholly in single precision, at half their cost; and how many.

    They have no line search, so they end at the first that is long or no shorter than the last.
    """
    objective, unit = objective.rough(), objective.unit

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, last = state
        _, score, w = objective.terms(x)
        move = objective.factorise(objective.hessian(w)).solve(objective.gradient(x, score))
        size = jnp.sqrt(jnp.sum(objective.basis.squares * move**2)) / unit
        good = (size < last) & (objective.reach(move) < 2 * _FAR * unit)
        return count + good, jnp.where(good, x - move, x), jnp.where(good, size, 0)

    state = (jnp.int32(0), x, jnp.ones((), x.dtype))
    count, x, _ = jax.lax.while_loop(lambda s: (s[2] > 4e-3) & (s[0] < 4), step, state)
    return x, count


def _enter_domain(
    model: Model, objective: Objective, eta: Rows, x: Coefficients, found: Array
) -> Coefficients:
    """Carry feasible predictors `eta` into the span of the design, by affine scaling.

    Each round projects with weights that make rows near an edge hard to move, and goes at most
    two thirds of the way to any edge. A round that can go the whole way has found a point.
    """
    first, last = model.geometry.feasible_interval()

    def closer(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, eta, _, _ = state
        room = jnp.minimum(eta - first, last - eta)
        w = jnp.where(model.used, (jnp.min(room) / room) ** 2, 0)
        x = replace(objective, quadratic=None).rough_solver(w)(
            project(objective.basis.Qt, w * (eta - model.offset))
        )
        move = model.predictors(objective.linear(x)) - eta
        limit = jnp.min(jnp.where(move < 0, eta - first, last - eta) / jnp.abs(move))
        return count + 1, eta + jnp.minimum(1, 2 / 3 * limit) * move, x, ~(limit < 1.1)

    found |= jnp.isinf(first) & jnp.isinf(last)
    state = (jnp.int32(0), jnp.where(model.used, eta, model.geometry.typical_predictor), x, found)
    return jax.lax.while_loop(lambda state: ~state[3] & (state[0] < 60), closer, state)[2]
