"""From a model to its optimum: start, minimise, certify.

It is `regular` only where that is certified. What is not, `diagnosis.diagnose` looks into.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxglm.designs.base import Design
from jaxglm.estimation.certificate import certify
from jaxglm.estimation.method import Settings
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.start import sample_stride, starting_point, warmed_up
from jaxglm.numerics.shapes import Coefficients
from jaxglm.numerics.special import where
from jaxglm.solvers.base import EarlyExit
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Objective


def estimate(
    model: Model,
    design: Design,
    *,
    fast: bool = False,
    early_exit: EarlyExit | None = None,
    start: Coefficients | None = None,
) -> Optimum:
    """Minimise a model on a design. `start` is in the design's coefficients, or NaN for none.

    `fast` allows short cuts that now and then leave an optimum uncertified.
    """
    solver, method = model.problem.solver, model.problem.method
    fast = fast and not design.matrix_free
    mixed = fast and model.allows_mixed_precision
    model = method.provisional(model)
    objective = model.objective(design, mixed)
    x = where(model.valid, _start(model, objective, fast, start), jnp.nan)
    if (profile := method.profile(model, design, x, Settings(fast, mixed, early_exit))) is None:
        x, steps = warmed_up(model, objective, x) if mixed and early_exit else (x, 0)
        bounded = fast and model.domain.unconstrained is False and model.domain.has_interval
        solution = solver.minimise(replace(objective, yields_at_edge=bounded), x, early_exit)
        solution = solution._replace(iterations=solution.iterations + steps)
    else:
        model, solution = profile.model, profile.solution
        objective = model.objective(design, mixed)
        # In mixed precision the search leaves x as near its optimum as the solver would.
        last = solution if mixed or profile.solved else solver.minimise(objective, solution.x)
        converged = solution.converged & last.converged & ~profile.unbounded
        solution = solution._replace(x=last.x, converged=converged)
    x = solution.x
    certificate = certify(model, objective, x, refine=not fast)
    regular = solution.converged & certificate.accurate & certificate.interior
    if mixed:
        # The exact step that is left corrects the rough ones, unless it would cross a kink.
        x = where(
            regular & objective.penalty.is_smooth_along(x, -certificate.step),
            x - certificate.step,
            x,
        )
    straggler = solution.interrupted & certificate.interior
    return method.finish(
        Optimum(model, objective, x, certificate, solution.iterations, regular, straggler=straggler)
    )


def _start(
    model: Model, objective: Objective, fast: bool, given: Coefficients | None
) -> Coefficients:
    def usual() -> Coefficients:
        return starting_point(model, objective, fast)

    if given is None and objective.single is not None and model.problem.start is None:
        given = _fit_of_a_sample(model, objective.design)
    if given is None:
        return usual()
    # Where some predictors are infeasible, a start from elsewhere is only a hint.
    loss = (
        0 if model.domain.unconstrained is True else objective.value(given, objective.terms(given))
    )
    return jax.lax.cond(jnp.isfinite(jnp.sum(given) + loss), lambda: given, usual)


def _fit_of_a_sample(model: Model, design: Design) -> Coefficients | None:
    """For a tall design, a rough optimum from some of its rows."""
    stride = sample_stride(len(model.data.used), len(design.basis.T))
    if stride == 1 or design.basis.Qt is None:
        return None
    problem = model.problem.map_rows(lambda rows: rows[::stride])
    sample = model.problem.method.provisional(
        Model.of(problem._replace(cluster=None), model.domain.null)
    )
    objective = sample.objective(design.every(stride), True)
    x, _, converged, _ = Newton(12, 1e-4).minimise(
        objective, starting_point(sample, objective, True)
    )
    return where(converged, x, jnp.nan)
