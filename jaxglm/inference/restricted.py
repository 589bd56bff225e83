"""A model with some of its coefficients fixed."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.start import starting_point
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.shapes import Coefficients, Scalar
from jaxglm.penalties.firth import Jeffreys
from jaxglm.solvers.objective import Objective


def fixing(fitted: Fitted, fixed: Bool[Array, " p"], values: Coefficients) -> Problem:
    """The unpenalised problem with these coefficients at `values`, and the aliased ones at 0.

    Their columns move into the offset. So predictors that shared a design each get a copy of it.
    """
    problem, aliased = fitted.model.problem, fitted.estimates.aliased
    X, layout, gone = problem.matrix.cleaned(), problem.layout, fixed | aliased
    offset = problem.matrix.mv(jnp.where(fixed & ~aliased, values, 0)).T
    if layout is not None and layout.predictor and not layout.widths:
        X, gone = jnp.tile(X, layout.predictors), layout.shaped(gone).T.ravel()
        layout = replace(layout, widths=(problem.p,) * layout.predictors)
    offset += 0 if problem.offset is None else problem.offset
    return problem._replace(
        X=jnp.where(gone, 0, X), layout=layout, offset=offset, penalty=None, start=None, cov=None
    )


def penalised_drop(fitted: Fitted, fixed: Bool[Array, " p"], values: Coefficients) -> Scalar:
    """Twice the log-likelihood that a Firth fit loses by `fixing`, under the whole model's penalty.

    Both are optima, so its first derivatives need none of the coefficients'.
    """
    estimates, problem = fitted.estimates, fitted.model.problem
    problems = fixing(fitted, jnp.zeros_like(fixed), values), fixing(fitted, fixed, values)
    constant = jax.lax.stop_gradient(Packed.of(problems)).unpack()
    bases = [one.columns.basis() for one in constant]

    def restricted(whole: Problem, free: Problem) -> tuple[Model, Objective]:
        model = Model.of(free)
        all_columns = model.design(whole.matrix.with_rows(bases[0]))
        penalised = replace(model, penalty=lambda _: Jeffreys(whole=all_columns))
        return model, penalised.objective(model.design(free.matrix.with_rows(bases[1])))

    model, objective = restricted(*constant)
    start = starting_point(model, model.objective(objective.design))
    x, _, converged, _ = problem.solver.minimise(objective, start)
    _, objective = restricted(*problems)
    rest = estimates.coef - jnp.where(fixed & ~estimates.aliased, values, 0)
    best = objective.rows(problem.matrix.mv(rest), False).loss
    drop = jnp.sum(objective.terms(jnp.where(converged, x, 0)).loss - best)
    return jnp.where(converged & fitted.regular, jnp.maximum(2 * drop, 0), jnp.nan)
