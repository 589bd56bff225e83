"""Whether a fit is at its optimum on the scale of its own standard errors.

A solver stops on the scale of the link. That is far finer, unless the data are so precise, or the
dtype so short, that a standard error nears the rounding of η or of the coefficients.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.families.rows import RowTerms, Sums
from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.products import apply
from jaxglm.numerics.shapes import Coefficients, Flag, Predictors, Scalar
from jaxglm.numerics.special import epsilon, where
from jaxglm.solvers.objective import Objective


def _squared_terms(
    problem: Problem, objective: Objective, x: Coefficients, w: Predictors
) -> tuple[Array | float, Array | float]:
    """Σⱼ (Xᵢⱼ βⱼ)², in the design's units: rounding the coefficients moves η by its root.

    Its sum over the rows, weighted by w, comes second, and needs no array of them.
    """
    basis, matrix = objective.design.basis, problem.matrix
    if basis.scale is None:
        return 0.0, 0.0
    # A coefficient is itself a sum, whose terms can be far larger than it is.
    T = basis.T / basis.scale[:, None]
    # Doubled, for the unlucky fit in which the roundings add up.
    squares = 2 * jnp.maximum(apply(T, x) ** 2, apply(T**2, x**2))
    if basis.Qt is None:
        # Its scales are of the columns' mean squares, so this is the mean over the rows.
        return jnp.sum(squares), jnp.sum(squares) * jnp.sum(w, axis=-1)
    # Each column is scaled apart, so that no square overflows.
    X = matrix.cleaned()
    scaled = matrix._replace(X=(X * reciprocal_scale(jnp.max(jnp.abs(X), axis=0))) ** 2)
    totals = scaled.rmv(w) * squares
    if w.ndim > 1 and problem.layout is not None:
        totals = where(problem.layout.owners(problem.p) == np.c_[: len(w)], totals, 0)
    return scaled.mv(squares), jnp.sum(totals, axis=-1)


def is_accurate(
    model: Model,
    objective: Objective,
    x: Coefficients,
    eta: Predictors,
    terms: RowTerms,
    sums: Sums,
    step: Coefficients,
    decrement: Scalar,
    final: bool,
) -> tuple[Flag, Flag]:
    """Whether the step that is left, with the rounding, is within 0.02 standard errors in float32
    and 0.001 in float64; and whether the fit passes only for having no errors.

    That is one whose dispersion is estimated from residuals that are only rounding. In float32 it
    passes if it is `final`, with no more careful fit to follow. A penalised fit is held only to its
    solver's rule. Several predictors are judged one by one, each by its own curvature.
    """
    problem, data, design, basis = (
        model.problem,
        model.data,
        objective.design,
        objective.design.basis,
    )
    eps, single, estimated = epsilon(x), epsilon(x) > 1e-10, data.estimates_dispersion
    exempt = design.matrix_free or problem.penalty is not None or not (single or estimated)
    if exempt or not problem.solver.has_default_tolerance:
        return True, False
    dispersion = data.dispersion
    if isinstance(dispersion, str):
        dispersion = model.likelihood.rough_dispersion(data, sums, len(x))
    if dispersion.ndim:
        decrement = jnp.sum(design.mv(step) * terms.score / dispersion, axis=-1)
    else:
        decrement /= dispersion
    # All that follows is in the design's units.
    scale, unit = model.domain.null.unit[..., None] if eta.ndim > 1 else 1, objective.unit
    w = (jnp.diagonal(terms.curvature).T if eta.ndim > 1 else terms.curvature) * scale * scale
    # A row whose weight has underflowed is not thereby fitted exactly.
    score = jnp.abs(where(data.used & (w == 0), 1, terms.score * scale))
    squares = (eta / scale) ** 2 + (data.offset / scale) ** 2 + unit**2
    precision, by_row, total = jnp.abs(w) / dispersion, 0.0, 0.0
    if single:
        by_row, total = _squared_terms(problem, objective, x, jnp.abs(w))
        total /= dispersion[..., 0] if dispersion.ndim else dispersion
    elif basis.scale is not None:
        # The coefficients' rounding matters where only rows of no weight keep φ from being 0.
        faded = (jnp.max(dispersion) < 1e-10 * jnp.max(w) * unit**2) & jnp.any(
            score > 0.01 * w * unit
        )
        squares += faded * jnp.sum(jnp.abs(apply(basis.T, x)) / basis.scale) ** 2
    rounding = eps * jnp.sqrt(jnp.sum(precision * squares, axis=-1) + total)
    error = jnp.sqrt(jnp.abs(decrement)) + rounding
    close = error <= (0.02 if single else 5e-4)
    if single and not final and objective.uniform is not True:
        # Near an edge of the domain the weights, and so the errors, change fast, whatever φ is.
        close &= objective.uniform | (error * jnp.sqrt(jnp.max(dispersion)) <= 0.005)
    if (single and not final) or not estimated:
        return jnp.all(close), False
    size = jnp.max(squares + by_row, axis=-1, keepdims=True) ** 0.5
    residual = (8 * eps if single else eps**0.5) * size
    exact = jnp.all(score <= w * residual, axis=-1)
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
    basis, eps = objective.design.basis, epsilon(x)
    size = stored = objective.design.reach(x)
    if basis.null is not None and basis.scale is not None:
        terms = jnp.abs(apply(basis.T, x)) / basis.scale
        size = jnp.maximum(size, jnp.sum(terms))
        if problem.rounding is not None:
            rounded = jnp.any(problem.matrix.cleaned() % 1 != 0, axis=0)
            stored += jnp.sum(terms * rounded[problem.coefficient_columns])
    rest = objective.shift + objective.unit
    rounding = 2 * eps * (size + rest) + (problem.rounding or 0) * (stored + rest) / 2
    return pearson - decrement <= mass * rounding**2 + eps**0.5 * pearson
