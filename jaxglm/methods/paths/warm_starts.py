"""An elastic net fitted at each of many strengths in turn, each from the last."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.start import starting_point
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.products import apply, fused_sum
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar
from jaxglm.numerics.special import largest
from jaxglm.penalties.elastic_net import L1
from jaxglm.solvers.base import Solution
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Objective

Strengths = Float[Array, " strengths"]

# One Hessian serves several strengths. Where a few steps with it are not enough, Newton's follow.
# The last step of either leaves about 1e-4 in η or less, far below a held-out loss's error.
_REUSES, _CHORD, _NEWTON = 6, Newton(5, 1e-8), Newton(50, 1e-7)
_LEAST_L1_RATIO = 1e-3  # with which the grid of a ridge is chosen, as in glmnet


class WarmStarts(NamedTuple):
    """One model, at the strength that is just enough to hold every penalised coefficient at 0."""

    model: Model
    objective: Objective
    """Where the L1 and the L2 part each have a weight of 1/2."""
    l1_ratio: Scalar
    x: Coefficients
    converged: Bool[Array, ""]

    @staticmethod
    def of(problem: Problem, basis: Basis) -> "WarmStarts":
        penalty = problem.penalty
        even = eqx.tree_at(lambda a: (a.strength, a.l1_ratio), penalty, (1.0, 0.5))
        model = Model.of(problem._replace(penalty=even))
        objective = model.objective(model.design(basis), model.allows_mixed_precision)
        objective = replace(
            objective, uniform=True, penalty=replace(objective.penalty, inexactness=1e-3)
        )
        walk = WarmStarts(model, objective, penalty.l1_ratio, jnp.zeros(()), jnp.array(False))
        null = walk.at(largest(problem.y) ** 0.5, 1.0)
        x, _, converged, _ = Newton().minimise(
            null, jnp.where(model.valid, starting_point(model, null), jnp.nan)
        )
        return walk._replace(x=x, converged=converged & model.valid)

    def at(self, strength: Scalar | float, l1_ratio: Scalar | float) -> Objective:
        term = self.objective.penalty
        assert isinstance(term, L1)
        weights, hessian = (
            2 * strength * l1_ratio * term.weights,
            2 * strength * (1 - l1_ratio) * term.hessian,
        )
        return replace(self.objective, penalty=replace(term, weights=weights, hessian=hessian))

    def largest_strength(self) -> Scalar:
        """That strength, λ_max; 1 if there is none."""
        term = self.at(1.0, jnp.maximum(self.l1_ratio, _LEAST_L1_RATIO)).penalty
        assert isinstance(term, L1)
        pull = jnp.abs(self.objective.design.rmv(self.objective.terms(self.x).score))
        found = jnp.max(pull / term.weights, where=term.weights > 0, initial=0)
        return jnp.where(self.converged & (found > 0), found * (1 + 1e-6), 1)

    def along(self, strengths: Strengths, keep: Any) -> Any:
        """`keep(x)` at each strength's optimum, or NaN where that was not found."""

        def hessian(x: Coefficients) -> Array:
            rough = self.objective.rough()
            return rough.design.gram(rough.terms(x, True).curvature)

        def step(carry: tuple[Array, ...], given: tuple[Scalar, Array]) -> tuple[Any, Any]:
            (x, before, last, earlier, H), (strength, stale) = carry, given
            objective = self.at(strength, self.l1_ratio)
            # The path is nearly straight. A coefficient that would cross 0 stops there.
            share = jnp.clip(jnp.nan_to_num((strength - last) / (last - earlier)), 0, 1)
            guess = x + share * (x - before) * (objective.single is not None)
            guess = jnp.where(self.converged, jnp.where(guess * x < 0, 0, guess), jnp.nan)
            H = jax.lax.cond(stale, lambda: hessian(guess), lambda: H)
            found = _CHORD.minimise(replace(objective.rough(), frozen=H), guess)

            # Under `vmap` a loop that no model enters is skipped, and a branch is not.
            def anew(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
                start = jnp.where(state[0].iterations > 0, state[0].x, x)
                return _NEWTON.minimise(objective, start), jnp.array(False)

            state = (found, self.converged & ~found.converged)
            (new, _, converged, _), _ = jax.lax.while_loop(lambda state: state[1], anew, state)
            new = jnp.where(jnp.all(jnp.isfinite(new)), new, x)
            kept = jax.tree.map(lambda a: jnp.where(converged, a, jnp.nan), keep(new))
            return (new, x, strength, last, H), kept

        H = jnp.zeros((len(self.x),) * 2, self.objective.steering.dtype)
        stale = jnp.arange(len(strengths)) % _REUSES == 0
        return jax.lax.scan(
            step, (self.x, self.x, strengths[0], strengths[0], H), (strengths, stale)
        )[1]


def coefficients_along(
    problem: Problem, basis: Basis, strengths: Strengths
) -> Float[Array, "strengths p"]:
    walk = WarmStarts.of(problem, basis)
    return walk.along(strengths, lambda x: apply(walk.objective.design.basis.T, x))


def _on_rows(problem: Problem, rows: Bool[Array, " n"]) -> Problem:
    given = jnp.ones(len(rows), problem.y.dtype) if problem.frequency is None else problem.frequency
    return problem._replace(frequency=jnp.where(rows, given, 0))


class HeldOut(NamedTuple):
    """Sums over the rows of one fold, under the fits to the other rows."""

    deviance: Strengths
    """For a family with no deviance, −2 times the log-likelihood."""
    log_likelihood: Strengths
    weight: Scalar


def held_out(
    problem: Problem, basis: Basis, strengths: Strengths, fold: Bool[Array, " n"]
) -> HeldOut:
    walk = WarmStarts.of(_on_rows(problem, ~fold), basis)
    test = Model.of(
        _on_rows(problem._replace(dispersion=jnp.ones((), strengths.dtype)), fold),
        walk.model.domain.null,
    )

    def predictors(x: Coefficients) -> Rows:
        return test.predictors(walk.objective.steering.mv(x).astype(x.dtype))

    def losses(x: Coefficients) -> Rows:
        return test.terms(predictors(x), False).loss

    # The loss differs from half the deviance, and from minus the log-likelihood, by constants.
    origin, eta = losses(walk.x), predictors(walk.x)
    sums = test.sums(eta)
    deviance, likelihood = (
        sums.deviance,
        test.likelihood.log_likelihood(test.data, eta, sums, jnp.ones((), eta.dtype))[0],
    )
    rise = walk.along(
        strengths,
        lambda x: jnp.nan_to_num(fused_sum(losses(x) - origin), nan=jnp.inf, posinf=jnp.inf),
    )
    deviance = jnp.where(jnp.isnan(deviance) & jnp.isfinite(likelihood), -2 * likelihood, deviance)
    return HeldOut(deviance + 2 * rise, likelihood - rise, jnp.sum(test.data.weight))
