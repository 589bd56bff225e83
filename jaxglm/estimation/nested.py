"""Maximum likelihood where there may be several peaks, from the fits of simpler models.

The solver climbs from a point near each simpler fit, and the highest end is kept. If that is below
a simpler fit, it climbs from that fit itself, and so never ends below it.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.designs.base import Design
from jaxglm.estimation.method import Method, Profile, Settings
from jaxglm.estimation.model import Model
from jaxglm.numerics.loops import while_loop
from jaxglm.numerics.shapes import Coefficients, Predictors, Scalar
from jaxglm.numerics.special import where
from jaxglm.solvers.base import Solution
from jaxglm.solvers.newton import Newton

_ROUGH = Newton(30, 1e-5)  # its last step leaves an error of about the square of that


@dataclass(frozen=True)
class FromSimpler(Method):
    """For a likelihood that has `simpler` ones."""

    def profile(self, model: Model, design: Design, x: Coefficients, settings: Settings) -> Profile:
        objective, early_exit = model.objective(design, settings.mixed), settings.early_exit
        solve, steps = objective.rough_solver(model.data.weight.astype(objective.steering.dtype)), 0

        def moved(x: Coefficients, change: Predictors) -> Coefficients:
            return x + solve(design.rmv(design.weigh(model.data.weight, change)))

        def value(x: Coefficients) -> Scalar:
            return jnp.nan_to_num(objective.value(x, objective.terms(x)), nan=jnp.inf)

        starts, limits = [], []
        for likelihood, start, limit in model.likelihood.simpler():
            own = replace(model, likelihood=likelihood).objective(design, settings.mixed)
            x, iterations, *_ = _ROUGH.minimise(own.rough(), x)
            eta, steps = model.predictors(design.mv(x)), steps + iterations
            starts.append(moved(x, start(eta) - eta))
            limits.append(moved(x, limit(eta) - eta))
        points, floors = jnp.stack(starts + limits), jnp.stack(list(map(value, limits)))
        rounding = 16 * objective.precision * (jnp.abs(floors) + jnp.sum(model.data.weight))

        def climb(state: tuple[Solution, Scalar, Array]) -> tuple[Solution, Scalar, Array]:
            best, least, wanted = state
            k = jnp.argmax(wanted)
            end = model.problem.solver.minimise(objective, points[k], early_exit)
            # Of two ends at one peak, the one that has converged is kept.
            margin = jnp.min(rounding) * (best.converged.astype(x.dtype) - end.converged)
            better = (loss := value(end.x)) < least - margin
            end = jax.tree.map(lambda a, b: where(better, a, b), end, best)._replace(
                iterations=best.iterations + end.iterations, interrupted=end.interrupted
            )
            least = where(better, loss, least)
            below = jnp.append(jnp.ones(len(starts), bool), least > floors + rounding)
            return end, least, wanted & below & (jnp.arange(len(points)) != k) & ~end.interrupted

        no = jnp.array(False)
        first = Solution(x, jnp.int32(steps), no, no), jnp.full_like(x[0], jnp.inf)
        state = (*first, jnp.full(len(points), model.valid))
        best, least, _ = while_loop(lambda state: jnp.any(state[2]), climb, state)
        # Losses in single precision cannot tell a peak from a simpler fit that is about as high.
        clear = not settings.mixed or jnp.all(least < floors - rounding)
        best = best._replace(converged=best.converged & clear & ~best.interrupted)
        return Profile(model, best, no, solved=True)
