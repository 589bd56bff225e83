"""A feasible point to start from."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.designs.base import Weights
from jaxglm.estimation.model import Model
from jaxglm.numerics.ldl import back_substitute
from jaxglm.numerics.products import apply, rows_are_sharded
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar
from jaxglm.numerics.special import where
from jaxglm.penalties.terms import Term
from jaxglm.solvers.objective import LinearSolve, Objective

_FAR = 8.0  # in units of η: how far a start may be from the data before others are tried
_MULTIPLES = 10


def starting_point(model: Model, objective: Objective, fast: bool = False) -> Coefficients:
    """One scoring step from predictors near the data, as in R, unless something else is better.

    That step can overshoot at a far point or leave the domain. It then competes with the nearest
    thing to the null predictor, as it always does with the user's `start`. Each allows for the
    offset. A `fast` caller, who has a second pass for whatever fails, is spared that if it is rare.
    """
    domain, design, offset = model.domain, objective.design, model.data.offset
    hint, safe, dtype = model.problem.start, domain.unconstrained, objective.steering.dtype
    eta = domain.starting_predictors(dtype)
    if eta is None:
        score, w = 0.0, (model.data.weight / model.unit**2).astype(dtype)
    else:
        _, score, w = model.terms(eta, True)
        w = w if model.likelihood.is_canonical or eta.ndim > 1 else jnp.abs(w)
    solve, null = objective.rough_solver(w), domain.null.eta[..., None]

    def level(multiple: Scalar | float) -> Coefficients:
        return solve(design.rmv(design.weigh(w, multiple * null - offset)))

    if eta is None:
        first = level(1.0)
    else:
        first = solve(objective.steering.rmv((design.weigh(w, eta - offset) - score).astype(dtype)))
    if safe is True and hint is None and (fast or eta is None):
        return first
    hints = [] if hint is None else [_in_design(model, objective, w, solve, hint)]
    if safe is True and fast and not objective.penalty.is_smooth:
        return where(jnp.isfinite(hints[0]), hints[0], 0)

    wanted = model.valid
    if safe is not False and hint is None and eta is not None:
        moved = 0.0 if fast else model.predictors(design.mv(first)) - eta
        wanted &= ~(safe & jnp.all(jnp.abs(moved) < _FAR * domain.null.unit[..., None]))
    interval = None if safe is True else domain.feasible_interval(wanted)
    options = [*hints, *([] if eta is None else [first])]
    # Where an offset carries the null predictor out of the domain, multiples of it are tried too,
    # since the domains of most families are cones.
    most = len(options) + (1 if safe is True or interval is not None else _MULTIPLES)

    def compare(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, best, least = state
        x = level((4.0 ** jnp.maximum(k - len(options), 0)).astype(first.dtype))
        x = where(k < len(options), jnp.stack(options)[k], x) if options else x
        loss = objective.value(x, objective.terms(x))
        better = jnp.isfinite(loss) & (loss < least)
        return k + 1, where(better, x, best), where(better, loss, least)

    # A loop, because under `vmap` a loop that no model enters is skipped and a branch is not.
    _, best, least = jax.lax.while_loop(
        lambda s: wanted & ((s[0] <= len(options)) | (jnp.isinf(s[2]) & (s[0] < most))),
        compare,
        (jnp.int32(0), first, jnp.full((), jnp.inf, first.dtype)),
    )
    if interval is None or eta is None:
        return best
    return _enter_domain(model, objective, interval, eta, best, jnp.isfinite(least) | ~wanted)


def _in_design(
    model: Model, objective: Objective, w: Weights, solve: LinearSolve, coef: Coefficients
) -> Coefficients:
    """The user's coefficients as the design's, or the nearest to them if some are aliased."""
    design, penalty, T = objective.design, objective.penalty, objective.design.basis.T
    if design.matrix_free:
        return where(design.basis.aliased, 0, coef / T)
    linear, part = model.problem.matrix.mv(coef), penalty.pinned_part(coef)
    if part is None or penalty.pinned is None:
        return solve(design.rmv(design.weigh(w, linear)) + penalty.pull(coef))
    if T.shape[0] == T.shape[1]:
        # What the penalised coefficients leave is on the others, where T is triangular.
        return part + back_substitute(where(penalty.pinned, 0, T), coef - apply(T, part))
    return part + solve(design.rmv(design.weigh(w, linear - design.mv(part))))


def _enter_domain(
    model: Model,
    objective: Objective,
    interval: tuple[Scalar, Scalar],
    eta: Rows,
    x: Coefficients,
    done: Bool[Array, ""],
) -> Coefficients:
    """Carry feasible predictors `eta` into the span of the design, by affine scaling.

    Each round projects with weights that make rows near an edge hard to move, and goes at most
    two thirds of the way to any edge. A round that can go the whole way has found a point.
    """
    (first, last), design, data = interval, objective.design, model.data

    def closer(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, eta, _, _ = state
        room = jnp.minimum(eta - first, last - eta)
        w = where(data.used, (jnp.min(room) / room) ** 2, 0)
        solve = replace(objective, penalty=Term(), single=None).rough_solver(w)
        x = solve(design.rmv(w * (eta - data.offset)))
        move = model.predictors(design.mv(x)) - eta
        limit = jnp.min(where(move < 0, eta - first, last - eta) / jnp.abs(move))
        return count + 1, eta + jnp.minimum(1, 2 / 3 * limit) * move, x, ~(limit < 1.1)

    eta = where(data.used, eta, model.domain.null.eta).astype(x.dtype)
    state = (jnp.int32(0), eta, x, done | (jnp.isinf(first) & jnp.isinf(last)))
    return jax.lax.while_loop(lambda state: ~state[3] & (state[0] < 60), closer, state)[2]


def sample_stride(rows: int, coefficients: int) -> int:
    """One row in how many makes a sample whose fit saves passes over a tall design; 1 if none."""
    # A prime, so as not to fall in step with a design that repeats itself.
    most = (
        0 if rows_are_sharded() else rows // max(100 * coefficients, 8192, min(rows // 31, 2**16))
    )
    return max(stride for stride in (1, 11, 17, 31, 61, 127) if stride <= max(most, 1))


def warmed_up(
    model: Model, objective: Objective, x: Coefficients
) -> tuple[Coefficients, Array | int]:
    """x after a few Newton steps wholly in single precision, at half their cost; and how many.

    They have no line search, so they end at the first that is long or no shorter than the last.
    A solver that has been given few iterations is not helped to more.
    """
    most, penalty = model.problem.solver.max_iter, objective.penalty
    simple = penalty.is_smooth and penalty.is_convex and not model.problem.predictor_shape
    if not (simple and isinstance(most, int) and most >= 50):
        return x, 0
    rough, unit = objective.rough(), objective.unit

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, last = state
        _, score, w = rough.terms(x)
        move = rough.factorise(rough.hessian(w)).solve(rough.gradient(x, score))
        size = jnp.sqrt(jnp.sum(rough.design.basis.squares * move**2)) / unit
        good = (size < last) & (rough.design.reach(move) < 2 * _FAR * unit)
        return count + good, where(good, x - move, x), where(good, size, 0)

    state = (jnp.int32(0), x, jnp.asarray(model.domain.unconstrained, x.dtype))
    count, x, _ = jax.lax.while_loop(lambda s: (s[2] > 4e-3) & (s[0] < 4), step, state)
    return x, count
