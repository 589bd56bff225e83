"""A Firth fit with some coefficients fixed, under the whole model's penalty."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.start import starting_point
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Coefficients, Scalar
from jaxglm.penalties.firth import Jeffreys
from jaxglm.solvers.objective import Objective


def penalised_drop(fitted: Fitted, fixed: Bool[Array, " p"], values: Coefficients) -> Scalar:
    """Twice the penalised log-likelihood that is lost by fixing these coefficients at `values`.

    Both are optima, so its first derivatives need none of the coefficients'.
    """
    problem = fitted.model.problem._replace(penalty=None, start=None)
    X, values = (
        jnp.where(fitted.estimates.aliased, 0, problem.matrix.cleaned()),
        jnp.where(fixed, values, 0),
    )
    offset = dot(X, values) + (0 if problem.offset is None else problem.offset)
    problems = problem._replace(X=X), problem._replace(X=jnp.where(fixed, 0, X), offset=offset)
    bases = [jax.lax.stop_gradient(Packed.of(one)).unpack().columns.basis() for one in problems]

    def restricted(whole: Problem, free: Problem) -> tuple[Model, Objective]:
        model = Model.of(free)
        all_columns, design = (
            model.design(a.matrix.with_rows(b)) for a, b in zip((whole, free), bases, strict=True)
        )
        return model, replace(model, penalty=lambda _: Jeffreys(whole=all_columns)).objective(
            design
        )

    model, objective = restricted(*jax.lax.stop_gradient(Packed.of(problems)).unpack())
    x, _, converged, _ = problem.solver.minimise(
        objective, starting_point(model, model.objective(objective.design))
    )
    _, objective = restricted(*problems)
    best = objective.rows(dot(X, fitted.estimates.coef - values), False).loss
    drop = jnp.sum(objective.terms(jnp.where(converged, x, 0)).loss - best)
    return jnp.where(converged & fitted.regular, jnp.maximum(2 * drop, 0), jnp.nan)
