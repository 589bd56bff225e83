"""A Firth fit with some coefficients held, under the whole model's penalty."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.estimation.model import Model
from jaxglm.estimation.start import starting_point
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.basis import Basis, orthogonalise
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Scalar
from jaxglm.penalties import firth
from jaxglm.solvers.objective import Coefficients


def _live(basis: Basis, X: Array) -> Basis:
    """A basis of X that follows X's derivatives."""
    basis = jax.lax.stop_gradient(basis)
    return basis._replace(Qt=dot(basis.T.T, X.T))


def penalised_drop(fitted: Fitted, held: Bool[Array, " p"], values: Coefficients) -> Scalar:
    """Twice the penalised log-likelihood that is lost by holding these coefficients at `values`.

    Both are optima, so its first derivatives need none of the coefficients'.
    """
    problem = fitted.model.problem._replace(penalty=None, start=None)
    X = jnp.where(fitted.estimates.aliased, 0, problem.design.cleaned())
    free = jnp.where(held, 0, X)
    whole, basis = (_live(orthogonalise(jax.lax.stop_gradient(a)), a) for a in (X, free))
    shift = dot(X, jnp.where(held, values, 0)) + (0 if problem.offset is None else problem.offset)

    def restricted(problem, basis: Basis, whole: Basis):
        model = Model.of(problem)
        return model, firth.penalised(model.objective(basis), whole)

    given = (problem._replace(X=free, offset=shift), basis, whole)
    model, objective = restricted(*jax.tree.map(_constant, given))
    first = starting_point(model, model.objective(objective.basis))
    x, _, converged, _ = problem.solver.minimise(objective, first)
    _, objective = restricted(*given)
    linear = dot(X, fitted.estimates.coef - jnp.where(held, values, 0))
    drop = objective.terms(jnp.where(converged, x, 0)).loss - objective.rows(linear, False).loss
    return jnp.where(converged & fitted.regular, jnp.maximum(2 * jnp.sum(drop), 0), jnp.nan)


def _constant(leaf):
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf
