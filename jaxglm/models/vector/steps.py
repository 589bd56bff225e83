"""Where the solve of a vector model starts, and what is measured where it stops."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.estimation.accuracy import is_accurate
from jaxglm.estimation.certificate import Measures, inverse_information
from jaxglm.models.vector.model import VectorModel
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.special import largest
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms


def starting_point(model: VectorModel, objective: Objective, fast: bool = False) -> Coefficients:
    """The nearest thing to a constant predictor, or the user's hint if that is better.

    Where an offset carries the constant out of the domain, multiples of it are tried: the domains
    of most families are cones.
    """
    typical, unit = (a[:, None] for a in model.landmarks)
    w, hint = model.weight, model.problem.start
    solve = objective.rough_solver(w.astype(objective.steering.dtype))

    def level(scale: Array | float) -> Coefficients:
        return solve(objective.project(w * ((scale * typical - model.offset) / unit)))

    def loss(x: Coefficients) -> Array:
        value = objective.value(x, objective.terms(x))
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    def further(state: tuple[Array, ...]) -> tuple[Array, ...]:
        scale = 4 * state[0]
        return scale, level(scale), loss(level(scale))

    if model.is_softmax and hint is None:
        return level(1.0)
    first = (jnp.full((), 0.25, w.dtype), jnp.zeros_like(objective.basis.reach), w[0] * 0 + jnp.inf)
    _, x, least = jax.lax.while_loop(
        lambda state: model.valid & jnp.isinf(state[2]) & (state[0] < 1e6), further, first
    )
    if hint is None:
        return x
    pull = 0 if model.ridge is None else dot(apply(model.ridge, hint), objective.basis.T)
    linear = model.layout.linear(hint, model.problem.design.cleaned().T) / unit
    part = 0 * x if objective.sparsity is None else objective.penalised_part(hint)
    hinted = part + solve(objective.project(w * (linear - objective.linear(part))) + pull)
    return jnp.where(loss(hinted) < least, hinted, x)


def measure(
    model: VectorModel, objective: Objective, x: Coefficients, *, refine: bool, doubt: bool = True
) -> Measures:
    """Take the statistics at x, and check that it is not on the way to infinity.

    For the multinomial logit this is the proof of a scalar model: if the step left moves no logit
    by over 1/4, it corrects each probability to a positive one, and the corrected scores are
    orthogonal to the design. Other families are held to a far shorter step. With `doubt` the step
    is widened by its rounding error.
    """
    eta = model.predictors(objective.linear(x))
    loss, score, w = model.terms_at(eta, True)
    gradient = objective.gradient(x, score)
    objective = objective.on_active_set(x, w)
    inverse, accurate, rough = inverse_information(objective, w, refine)
    step = apply(inverse, gradient)

    # A score from A alone is a difference, whose error does not fall as the score does.
    sizes = jnp.sum(jnp.abs(score) + (0 if model.is_softmax else model.weight), axis=1)
    shared = objective.basis.Qt.ndim == 2 and objective.sparsity is None
    rounding = jnp.tile(sizes, len(x) // len(sizes)) if shared else jnp.max(sizes)
    rounding *= objective.basis.rounding()
    noise = jnp.sum(jnp.abs(inverse) * (rounding + 16 * len(loss) / largest(x)), axis=1)
    moves = objective.reach(jnp.abs(step) + (noise if doubt and not model.pooled else 0))
    interior = moves <= (0.25 if model.is_softmax else 0.02)

    change = jnp.sum(gradient * step) / objective.mass(w)
    accurate &= model.problem.solver.accepts(objective, step, change) & objective.basis.sound
    accurate &= jnp.isfinite(jnp.sum(loss))
    nothing, free = jnp.zeros((), x.dtype), objective.sparsity and objective.sparsity.free
    found = model.summed(eta, Measures(nothing, nothing, inverse, step, accurate, interior, free))

    # The predictors are judged one by one, each by its own curvature.
    own, dispersion = jnp.diagonal(w).T, model.dispersions(found)
    squares = (eta**2 + model.offset**2) / model.landmarks.unit[:, None] ** 2
    decrement = jnp.sum(objective.linear(step) * score / dispersion, axis=1)
    terms = RowTerms(loss, score, own)
    close, exact = is_accurate(
        model.problem, objective, x, squares, terms, decrement, dispersion, refine
    )
    return found._replace(accurate=accurate & close, unknown=rough, exact=exact)
