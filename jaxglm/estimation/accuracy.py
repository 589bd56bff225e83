"""Whether a fit is at its optimum on the scale of its own standard errors.

A solver stops on the scale of the link. That is far finer, unless the data are so precise, or the
dtype so short, that a standard error nears the rounding of η or of the coefficients.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.designs.streamed import Remote
from jaxglm.estimation.problem import Problem
from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms

Rows = Float[Array, "*predictors n"]


def _squared_terms(problem: Problem, objective: Objective, x: Coefficients) -> Array | float:
    """Σⱼ (Xᵢⱼ βⱼ)², in the objective's units: rounding the coefficients moves η by its root."""
    basis, layout = objective.basis, problem.layout
    if basis.scale is None:
        return 0.0
    # A coefficient is itself a sum, whose terms can be far larger than it is.
    T = basis.T / basis.scale[:, None]
    squares = jnp.maximum(apply(T, x) ** 2, apply(T**2, x**2))
    if isinstance(basis.Qt, Remote):
        # Its scales are of the columns' mean squares, so this is the mean over the rows.
        return 2 * jnp.sum(squares)
    X = problem.design.cleaned()
    # Each column is scaled apart, so that no square overflows.
    Xt = (X * reciprocal_scale(jnp.max(jnp.abs(X), axis=0))).T ** 2
    # Doubled, for the unlucky fit in which the roundings add up.
    return 2 * (dot(squares, Xt) if layout is None else layout.linear(squares, Xt))


def is_accurate(
    problem: Problem,
    objective: Objective,
    x: Coefficients,
    squares: Rows,
    terms: RowTerms,
    decrement: Float[Array, "*predictors"],
    dispersion: Array,
    final: bool,
) -> tuple[Bool[Array, ""] | bool, Bool[Array, ""] | bool]:
    """Whether the step that is left, with the rounding, is within 0.02 standard errors in float32
    and 0.001 in float64; and whether the fit passes only for having no errors.

    That is one whose dispersion is estimated from residuals that are only rounding. In float32 it
    passes if it is `final`, with no more careful fit to follow. A penalised fit is held only to its
    solver's rule.

    `squares` is the squared size of η and the offset, and `decrement` the squared length of the
    step in standard errors.
    """
    eps, single = epsilon(x), epsilon(x) > 1e-10
    exempt = objective.matrix_free or problem.penalty is not None
    exempt |= not (single or isinstance(problem.dispersion, str))
    if exempt or not problem.solver.has_default_tolerance:
        return True, False
    squares += objective.unit**2
    if single:
        squares += _squared_terms(problem, objective, x)
    elif objective.basis.scale is not None:
        # The coefficients' rounding matters where only rows of no weight keep φ from being 0.
        faded = jnp.max(dispersion) < 1e-10 * jnp.max(terms.curvature) * objective.unit**2
        faded &= jnp.any(jnp.abs(terms.score) > 0.01 * terms.curvature * objective.unit)
        squares += (
            faded * jnp.sum(jnp.abs(apply(objective.basis.T, x)) / objective.basis.scale) ** 2
        )
    rounding = eps * jnp.sqrt(jnp.sum(terms.curvature / dispersion * squares, axis=-1))
    error = jnp.sqrt(jnp.abs(decrement)) + rounding
    close = error <= (0.02 if single else 5e-4)
    if single and not (final or objective.uniform):
        # Near an edge of the domain the weights, and so the errors, change fast, whatever φ is.
        close &= error * jnp.sqrt(jnp.max(dispersion)) <= 0.005
    if (single and not final) or not isinstance(problem.dispersion, str):
        return jnp.all(close), False
    residual = (8 * eps if single else eps**0.5) * jnp.max(squares, axis=-1, keepdims=True) ** 0.5
    exact = jnp.all(jnp.abs(terms.score) <= terms.curvature * residual, axis=-1)
    return jnp.all(close | exact), single and jnp.all(exact & ~close)


def is_exact(
    problem: Problem,
    objective: Objective,
    x: Coefficients,
    mass: Scalar,
    pearson: Scalar,
    decrement: Scalar,
) -> Bool[Array, ""]:
    """Whether Pearson's statistic, less what one more step would take off it, is the rounding of η
    or of the data."""
    basis, eps = objective.basis, epsilon(x)
    size = stored = objective.reach(x)
    if basis.null is not None and basis.scale is not None:
        terms = jnp.abs(apply(basis.T, x)) / basis.scale
        size = jnp.maximum(size, jnp.sum(terms))
        if problem.rounding is not None:
            stored += jnp.sum(terms * jnp.any(problem.design.cleaned() % 1 != 0, axis=0))
    rest = objective.shift + objective.unit
    rounding = 2 * eps * (size + rest) + (problem.rounding or 0) * (stored + rest) / 2
    return pearson - decrement <= mass * rounding**2 + eps**0.5 * pearson
