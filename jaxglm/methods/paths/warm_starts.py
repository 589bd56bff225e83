"""A penalised model fitted at each of many strengths in turn, each from the last."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.start import starting_point
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.loops import while_loop
from jaxglm.numerics.products import apply, fused_sum
from jaxglm.numerics.shapes import Coefficients, Predictors, Rows, Scalar
from jaxglm.penalties.terms import Term
from jaxglm.solvers.base import Solution
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Objective

Strengths = Float[Array, " strengths"]
Grid = Callable[[Scalar], Strengths]
"""From λ_max to a path's strengths."""

# One Hessian serves several strengths. Where a few steps with it are not enough, Newton's follow.
# The last step of either leaves about 1e-4 in η or less, far below a held-out loss's error.
_REUSES, _CHORD, _NEWTON = 6, Newton(5, 1e-8), Newton(50, 1e-7)


class WarmStarts(NamedTuple):
    """One model, at a strength beyond which its fit no longer changes."""

    model: Model
    objective: Objective
    term: Callable[[Scalar], Term]
    x: Coefficients
    converged: Bool[Array, ""]

    @staticmethod
    def of(
        problem: Problem, basis: Basis, known: tuple[Array, Array] | None = None
    ) -> "WarmStarts":
        """The problem's penalty has a strength of 1. `x` and `converged` may be `known`."""
        model = Model.of(problem)
        design, total = model.design(basis), jnp.sum(model.data.weight)
        objective = replace(model.objective(design, model.allows_mixed_precision), uniform=True)
        assert problem.penalty is not None
        term = problem.penalty.along(problem.matrix, total, problem.has_logits, design)
        if known is not None:
            return WarmStarts(model, objective, term, *known)
        x = jnp.where(model.valid, starting_point(model, objective), jnp.nan)
        fits = WarmStarts(model, objective, term, x, model.valid)
        x, _, converged, _ = Newton().minimise(fits.at(1e4 * fits.largest_strength()), x)
        return fits._replace(x=x, converged=converged & model.valid)

    def at(self, strength: Scalar) -> Objective:
        return replace(self.objective, penalty=self.term(strength))

    def largest_strength(self) -> Scalar:
        """λ_max, or where a penalty has none, the strength at which little is left; else 1."""
        design, (_, score, w) = self.objective.design, self.objective.terms(self.x, True)
        most = self.objective.penalty.largest_multiple(
            self.x, design.rmv(score), lambda: design.gram(w.astype(design.dtype))
        )
        return jnp.where(self.converged & (most > 0) & (most < jnp.inf), most, 1)

    def along(self, strengths: Strengths, keep: Callable[[Coefficients], Array]) -> Array:
        """`keep(x)` at each strength's optimum, or NaN where that was not found."""

        def hessian(x: Coefficients) -> Array:
            rough = self.objective.rough()
            return rough.design.gram(rough.terms(x, True).curvature)

        def step(carry: tuple[Array, ...], given: tuple[Scalar, Array]) -> tuple[tuple, Array]:
            (x, before, last, earlier, H), (strength, stale) = carry, given
            objective = self.at(strength)
            # The path is nearly straight. A coefficient that would cross 0 stops there.
            share = jnp.clip(jnp.nan_to_num((strength - last) / (last - earlier)), 0, 1)
            guess = x + share * (x - before) * (objective.single is not None)
            guess = jnp.where(self.converged, jnp.where(guess * x < 0, 0, guess), jnp.nan)
            H = jax.lax.cond(stale, lambda: hessian(guess), lambda: H)
            chord = _CHORD.minimise(replace(objective.rough(), frozen=H), guess)

            # Under `vmap` a loop that no model enters is skipped, and a branch is not.
            def anew(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
                start = jnp.where(state[0].iterations > 0, state[0].x, x)
                return _NEWTON.minimise(objective, start), jnp.array(False)

            state = (chord, self.converged & ~chord.converged)
            (new, _, converged, _), _ = while_loop(lambda state: state[1], anew, state)
            new = jnp.where(jnp.all(jnp.isfinite(new)), new, x)
            kept = jnp.where(converged, keep(new), jnp.nan)
            return (new, x, strength, last, H), kept

        H = jnp.zeros((len(self.x),) * 2, self.objective.steering.dtype)
        stale = jnp.arange(len(strengths)) % _REUSES == 0
        return jax.lax.scan(
            step, (self.x, self.x, strengths[0], strengths[0], H), (strengths, stale)
        )[1]


def coefficients_along(
    problem: Problem, basis: Basis, grid_of: Grid
) -> tuple[Strengths, Float[Array, "strengths p"]]:
    fits = WarmStarts.of(problem, basis)
    grid = grid_of(fits.largest_strength())
    return grid, fits.along(grid, lambda x: apply(fits.objective.design.basis.T, x))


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
    problem: Problem, basis: Basis, grid_of: Grid, folds: Bool[Array, "folds n"]
) -> tuple[Strengths, HeldOut]:
    """The strengths for all the rows, and each fold's sums."""

    def first_fit(fold: Bool[Array, " n"]) -> tuple[Array, Array, Scalar]:
        fits = WarmStarts.of(_on_rows(problem, ~fold), basis)
        return fits.x, fits.converged, fits.largest_strength()

    # All the rows go as one more fold, so that the solver is compiled once for them all.
    x, converged, largest = jax.vmap(first_fit)(jnp.pad(folds, ((0, 1), (0, 0))))
    each = partial(_one_fold, problem, basis, grid := grid_of(largest[-1]))
    return grid, jax.vmap(each)(folds, (x[:-1], converged[:-1]))


def held_out_sums(test: Model, eta: Predictors) -> tuple[Scalar, Scalar]:
    """The deviance and the log-likelihood of `HeldOut`."""
    sums = test.sums(eta)
    likelihood = test.likelihood.log_likelihood(test.data, eta, sums, jnp.ones((), eta.dtype))[0]
    missing = jnp.isnan(sums.deviance) & jnp.isfinite(likelihood)
    return jnp.where(missing, -2 * likelihood, sums.deviance), likelihood


def _one_fold(
    problem: Problem, basis: Basis, strengths: Strengths, fold: Array, first: tuple[Array, Array]
) -> HeldOut:
    fits = WarmStarts.of(_on_rows(problem, ~fold), basis, first)
    test = Model.of(
        _on_rows(problem._replace(dispersion=jnp.ones((), strengths.dtype)), fold),
        fits.model.domain.null,
    )

    def predictors(x: Coefficients) -> Rows:
        return test.predictors(fits.objective.steering.mv(x).astype(x.dtype))

    def losses(x: Coefficients) -> Rows:
        return test.terms(predictors(x), False).loss

    # The loss differs from half the deviance, and from minus the log-likelihood, by constants.
    origin, eta = losses(fits.x), predictors(fits.x)
    deviance, likelihood = held_out_sums(test, eta)
    rise = fits.along(
        strengths,
        lambda x: jnp.nan_to_num(fused_sum(losses(x) - origin), nan=jnp.inf, posinf=jnp.inf),
    )
    return HeldOut(deviance + 2 * rise, likelihood - rise, jnp.sum(test.data.weight))
