"""The careful fit, for a model whose optimum the fast one could not prove.

It sets the separated rows aside, fits the rest in a basis of their own, and allows for an optimum
on a boundary.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.estimation import alpha as shape
from jaxglm.estimation.boundary import follow_barrier
from jaxglm.estimation.certificate import measure, residual_sums
from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Estimates
from jaxglm.estimation.separation import Separation, find_separation
from jaxglm.estimation.start import starting_point
from jaxglm.estimation.status import Status
from jaxglm.inference.covariance import with_covariance
from jaxglm.inference.report import Outcome, estimates
from jaxglm.methods.gee import equations as gee
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Rows
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.objective import Solution


class Reduction(NamedTuple):
    """A design, divided into the rows that are separated and the rest."""

    Xt: Float[Array, "p n"]
    """X, transposed. Like the bases' Qt it may be `Remote`, and so serves only for products."""
    whole: Basis
    rest: Basis
    separation: Separation


def row_sides(model: Model) -> Rows:
    """±1 for each row in use whose loss falls for ever as its η runs that way, and otherwise 0."""
    return jnp.where(model.used & model.valid, model.geometry.sides(model.y), 0)


def diagnose(model: Model) -> Estimates:
    """Fit a model, and tell `SEPARATED` and `BOUNDARY` from `NOT_CONVERGED`."""
    design, n = model.problem.design, len(model.y)
    whole = design.basis(False)
    X = jnp.where(whole.aliased, 0, design.augmented())
    separated, direction = find_separation(X, jnp.pad(row_sides(model), (0, len(X) - n)))
    rest = design.basis_of(jnp.where(separated[:, None], 0, X))
    return fit_reduced(model, Reduction(X[:n].T, whole, rest, Separation(separated[:n], direction)))


def fit_reduced(model: Model, reduction: Reduction) -> Estimates:
    """The careful fit, once the separated rows are known."""
    Xt, whole, basis, (separated, direction) = reduction
    problem, geometry, aliased = model.problem, model.geometry, whole.aliased
    model = model if problem.alpha_method is None else shape.with_alpha(model, shape.ROUGH_ALPHA)
    rest, settled, endless = model.without(separated), True, jnp.array(False)
    x = starting_point(rest, rest.objective(basis))
    if problem.alpha_method is not None:
        estimate = shape.estimate(rest, basis, x, fast=False, coarse=False, early_exit=None)
        model, rest = (shape.with_alpha(a, estimate.alpha) for a in (model, rest))
        x, settled = estimate.x if geometry.unconstrained else x, estimate.converged
        endless = estimate.alpha == shape.LARGEST_ALPHA
    objective = replace(rest.objective(basis), uniform=False)
    path = (
        None
        if geometry.unconstrained
        else follow_barrier(rest, objective, x, problem.solver.max_iter)
    )
    x, iterations, converged, _ = problem.solver.minimise(objective, x if path is None else path.x)
    found = measure(rest, objective, x, refine=True, doubt=False)
    regular, on_boundary = converged & found.accurate & found.interior & settled, jnp.array(False)
    if path is not None:
        on_boundary = path.on_boundary & ~regular & settled
        x = jnp.where(on_boundary, path.x, x)
        iterations = jnp.where(
            on_boundary, path.iterations, iterations + converged * path.iterations
        )

    # An α that grows without limit is on its own boundary.
    on_boundary, regular = on_boundary | (endless & settled & converged), regular & ~endless

    # An optimum too flat to pin down still has its deviance and its predictions, but no errors.
    scores = jnp.abs(objective.terms(x).score)
    slope = jnp.max(jnp.abs(objective.residual(x)))
    flat = settled & (slope <= epsilon(x) ** 0.5 * jnp.sum(scores)) & (problem.working is None)

    if problem.working is not None:
        first = Solution(x, iterations, regular, on_boundary)
        x, iterations, regular, _ = gee.solve(rest, objective, first)
        found = gee.measure(rest, objective, x, found)
    found = with_covariance(rest, objective, x, found)

    # Go along the separating direction until every separated row's mean is as good as its limit.
    assert basis.null is not None
    diverging = jnp.any((basis.null != 0) & ~aliased, axis=1) & jnp.any(separated)
    direction = jnp.where(diverging, direction, 0)
    coef, limit = apply(basis.T, x), geometry.limiting_predictors(model.y)
    needed = (limit - dot(coef, Xt) - model.offset) / dot(direction, Xt)
    coef += jnp.max(jnp.where(separated, needed, 0), initial=0) * direction

    # A separated row adds nothing, unless its response lies beyond the means that the link reaches.
    beyond = (model.y < geometry.low.mean - geometry.low.slack) | (
        model.y > geometry.high.mean + geometry.high.slack
    )
    left = model.without(separated & ~beyond)
    eta = jnp.where(separated & beyond, limit, left.predictors(objective.linear(x)))
    deviance, pearson = residual_sums(left, eta, *left.terms_at(eta, True)[1:])
    found = found._replace(deviance=deviance, pearson=pearson)

    status = jnp.select(
        [jnp.any(separated) & (regular | on_boundary | flat), on_boundary, regular],
        [Status.SEPARATED, Status.BOUNDARY, Status.CONVERGED],
        Status.NOT_CONVERGED,
    )
    lost_df = jnp.sum(model.frequency - rest.frequency) - jnp.sum(basis.aliased & ~aliased)
    lost_df = jnp.where(endless, model.observations - jnp.sum(~aliased), lost_df)
    return estimates(
        model,
        objective,
        coef,
        found,
        Outcome(status, iterations, aliased, diverging, regular, lost_df, whole),
    )
