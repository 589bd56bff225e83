"""One end of a profile-likelihood interval: where holding a coefficient costs a given amount."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.fitting import attempt, differentiable_fit
from jaxglm.inference.restricted import penalised_drop
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, root
from jaxglm.penalties.shrinkage import Firth


class _Search(NamedTuple):
    """The end lies between two distances from the estimate. Each has its miss, in deviates."""

    evaluations: Int[Array, ""]
    next: Scalar
    near: tuple[Scalar, Scalar]
    far: tuple[Scalar, Scalar]
    last: tuple[Scalar, Scalar]
    done: Bool[Array, ""]


def _held(problem: Problem, column: Int[Array, ""], value: Scalar) -> Problem:
    chosen = jnp.arange(problem.p) == column
    offset = value * jnp.sum(jnp.where(chosen, problem.design.cleaned(), 0), axis=1)
    offset += 0 if problem.offset is None else problem.offset
    return problem._replace(X=jnp.where(chosen, 0, problem.X), offset=offset, start=None, cov=None)


def robust_inflation(fitted: Fitted) -> Float[Array, " p"]:
    """Each robust standard error over the model's own, which is the root of its design effect."""
    held, (objective, _, inverse, accurate) = fitted.estimates, fitted.information()
    T = objective.basis.T
    own = root(jnp.sum(dot(T, inverse) * T, axis=1) * held.dispersion)
    known = accurate & (own > 0) & ~jnp.isnan(held.stderr)
    return jnp.where(known, jnp.where(known, held.stderr, 1) / jnp.where(known, own, 1), jnp.nan)


def profile_end(
    fitted: Fitted, critical: Scalar, column: Int[Array, ""], side: Scalar, traced: bool
) -> Scalar:
    """The value at which the deviance has risen by φ · critical². It is infinite if none does."""
    held, model = fitted.estimates, fitted.model
    problem = model.problem._replace(X=jnp.where(held.aliased, 0, model.problem.X))
    estimate, diverging, eps = held.coef[column], held.diverging[column], epsilon(held.coef)

    # A moderated fit holds the deviance at its own α, and the refits are at the moderated one.
    least = held.deviance if held.alpha is None else model.fit_at(fitted.eta)[0]

    def miss(found: Estimates) -> Scalar:
        # What is left of a separated model may be separated still; its deviance is then a limit.
        usable = (found.status == Status.CONVERGED) | (held.status == Status.SEPARATED)
        rise = root((found.deviance - least) / held.dispersion) - critical
        return jnp.where(usable & jnp.isfinite(found.deviance), rise, jnp.nan)

    def miss_at(value: Scalar, fit: Callable[[Problem], Estimates]) -> Scalar:
        if not isinstance(problem.penalty, Firth):
            return miss(fit(_held(problem, column, value)))
        drop = penalised_drop(fitted, jnp.arange(problem.p) == column, value + 0 * held.coef)
        return jnp.where(jnp.isnan(drop), jnp.nan, root(drop / held.dispersion) - critical)

    reach = model.geometry.unit / jnp.max(jnp.abs(model.problem.design.cleaned()[:, column]))
    wald = critical * held.stderr[column]
    first = jnp.where(diverging, jnp.abs(estimate) + reach, jnp.where(wald > 0, wald, reach))

    def probe(state: _Search) -> _Search:
        t = state.next
        value = miss_at(estimate + side * t, lambda one: attempt(one, fast=False).estimates)
        near, far = (
            jax.tree.map(lambda a, b, c=c: jnp.where(c, a, b), (t, value), old)
            for c, old in ((value < 0, state.near), (~(value < 0), state.far))
        )
        # The signed root of the deviance is nearly straight, so secants converge at once.
        secant = t - value * (t - state.last[0]) / (value - state.last[1])
        fallback = jnp.where(jnp.isinf(far[0]), 4 * t, (near[0] + far[0]) / 2)
        inside = (
            (secant > near[0]) & (secant < jnp.minimum(far[0], 4 * t)) & (state.evaluations % 5 < 4)
        )
        flat = diverging & (value < 0.01 - critical) & (t > 10 * first)
        endless = jnp.isinf(far[0]) & (flat | (t > 1e4 * first))
        done = (jnp.abs(value) < eps**0.5) | endless | (far[0] - near[0] < 16 * eps * t)
        following = jnp.where(
            endless, jnp.inf, jnp.where(inside, secant, jnp.where(done, t, fallback))
        )
        return _Search(state.evaluations + 1, following, near, far, (t, value), done)

    exists = fitted.regular & ~held.aliased[column] & (held.dispersion > 0) & (critical > 0)
    origin = (jnp.zeros_like(first), -critical)
    state = _Search(jnp.int32(0), first, origin, (origin[0] + jnp.inf, critical), origin, ~exists)

    def search(state: _Search) -> Scalar:
        end = jax.lax.while_loop(lambda s: ~s.done & (s.evaluations < 80), probe, state)
        found = exists & (jnp.isinf(end.next) | (jnp.abs(end.last[1]) < eps**0.3))
        return jnp.where(found, end.next, jnp.nan)

    if not traced:
        return estimate + side * search(state)

    def residual(t: Scalar) -> Scalar:
        value = estimate + side * jnp.where(jnp.isfinite(t), t, first)
        return miss_at(value, lambda one: differentiable_fit(Packed.of(one)))

    def divide(linear, b: Scalar) -> Scalar:
        slope = linear(jnp.ones_like(b))
        return jnp.where(slope > 0, b / jnp.where(slope > 0, slope, 1), 0)

    return estimate + side * jax.lax.custom_root(residual, first, lambda *_: search(state), divide)
