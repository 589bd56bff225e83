"""The careful fit, for a model whose optimum the fast one could not certify.

Where the likelihood says how a row's loss can fall for ever, a linear programme finds the separated
rows, and the rest are fitted in a basis of their own. Elsewhere separation is read from a vanishing
information. A barrier finds an optimum on a boundary.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.designs.blocks import Stacked
from jaxglm.designs.dense import Dense
from jaxglm.designs.matrix import root
from jaxglm.estimation.boundary import follow_barrier
from jaxglm.estimation.certificate import certify
from jaxglm.estimation.estimate import estimate
from jaxglm.estimation.method import Settings
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum, Separated
from jaxglm.estimation.separation import Separation, find_separation
from jaxglm.estimation.start import starting_point
from jaxglm.families.domain import Recession
from jaxglm.numerics.basis import Basis, orthogonalise
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.packing import floats_as
from jaxglm.numerics.products import apply, dot, inner_products
from jaxglm.numerics.shapes import Coefficients
from jaxglm.numerics.special import epsilon, where

_MOST_CELLS = 2**26  # in a linear programme that has a row for each predictor of each row


class Reduction(NamedTuple):
    """A design, divided into the rows that are separated and the rest."""

    matrix: Design
    """X itself, in the user's coefficients. It serves only for `mv`."""
    whole: Basis
    rest: Design
    separation: Separation


def diagnose(model: Model) -> Optimum:
    """Fit a model, and tell `SEPARATED` and `BOUNDARY` from `NOT_CONVERGED`."""
    problem, penalty = model.problem, model.problem.penalty
    if penalty is not None and not penalty.shrinks:
        return estimate(model, model.design())
    recession = model.domain.recession(model.data)
    if recession is not None and recession.contrasts is None:
        return diagnose_reduced(model, _reduce(model, recession))
    small = problem.X.size * model.domain.null.eta.size**2 <= _MOST_CELLS
    if recession is not None and small and (penalty is None or penalty.is_smooth):
        return _diagnose_contrasts(model, recession)
    return _diagnose_by_information(model)


def _reduce(model: Model, recession: Recession) -> Reduction:
    columns, n = model.problem.columns, len(recession.sides)
    whole = columns.basis()
    X = where(whole.aliased, 0, columns.matrix.augmented(columns.ridge()))
    rows, direction = find_separation(X, jnp.pad(recession.sides * model.valid, (0, len(X) - n)))
    rest = model.design(columns.basis(augmented=where(rows[:, None], 0, X)))
    return Reduction(
        Dense(whole._replace(Qt=X[:n].T)), whole, rest, Separation(rows[:n], direction)
    )


def fit_rest(model: Model, design: Design, x: Coefficients | None = None) -> Optimum:
    """Fit a model that has no separated rows, but may have its optimum on a boundary."""
    solver, method = model.problem.solver, model.problem.method
    model, settled, unbounded = method.provisional(model), True, jnp.array(False)
    x = starting_point(model, model.objective(design)) if x is None else x
    x = where(model.valid, x, jnp.nan)
    if (profile := method.profile(model, design, x, Settings())) is not None:
        model, settled, unbounded = profile.model, profile.solution.converged, profile.unbounded
        x = profile.solution.x if model.domain.unconstrained is True else x
    objective = replace(model.objective(design), uniform=False)
    path = follow_barrier(model, objective, x)
    last = objective if path is None else replace(objective, yields_at_edge=path.on_boundary)
    x, iterations, converged, _ = solver.minimise(last, x if path is None else path.x)
    certificate = certify(model, objective, x, refine=True, margin=False)
    regular = converged & certificate.accurate & certificate.interior & settled
    # An estimate that grows without limit is on its own boundary.
    on_boundary = unbounded & settled & converged
    if path is not None:
        barred = path.on_boundary & ~regular & settled
        x, on_boundary = where(barred, path.x, x), on_boundary | barred
        iterations = where(barred, path.iterations, iterations + converged * path.iterations)
    # An optimum too flat to certify still has its deviance and its predictions, but no errors.
    score = objective.terms(x).score
    gradient = jnp.max(jnp.abs(objective.gradient(x, score)))
    flat = (
        settled & method.has_likelihood & (gradient <= epsilon(x) ** 0.5 * jnp.sum(jnp.abs(score)))
    )
    optimum = Optimum(
        model, objective, x, certificate, iterations, regular & ~unbounded, on_boundary
    )
    return method.finish(optimum._replace(flat=flat, unbounded=unbounded))


def _to_limit(
    optimum: Optimum, reduction: Reduction, offset: Array | float, limit: Array
) -> tuple[Bool[Array, " p"], Coefficients]:
    """The diverging coefficients; and coefficients that have gone along the separating direction
    until every separated row is as good as at its limit."""
    X, whole, rest, (rows, direction) = reduction
    assert rest.basis.null is not None
    diverging = jnp.any((rest.basis.null != 0) & ~whole.aliased, axis=1) & jnp.any(rows)
    coef, direction = optimum.coef, where(diverging, direction, 0)
    needed = (limit - X.mv(coef) - offset) / X.mv(direction)
    return diverging, coef + jnp.max(where(rows, needed, 0), initial=0) * direction


def diagnose_reduced(
    model: Model, reduction: Reduction, fit: Callable[[Model, Design], Optimum] = fit_rest
) -> Optimum:
    """The careful fit of a model with one predictor, once its separated rows are known."""
    _, whole, design, (rows, _) = reduction
    data, recession = model.data, model.domain.recession(model.data)
    assert recession is not None
    optimum = fit(model.without(rows), design)
    model = replace(optimum.model, data=data)
    diverging, coef = _to_limit(optimum, reduction, data.offset, recession.limit)
    counted = model.without(rows & model.domain.fitted_in_limit(data))
    eta = where(rows & counted.data.used, recession.limit, counted.predictors(design.mv(optimum.x)))
    lost = jnp.sum(data.frequency * rows) - jnp.sum(design.aliased & ~whole.aliased)
    lost = where(optimum.unbounded, jnp.sum(data.frequency) - jnp.sum(~whole.aliased), lost)
    return optimum._replace(
        certificate=optimum.certificate._replace(eta=eta, sums=counted.sums(eta)),
        separated=Separated(model, whole, whole.aliased, diverging, coef, lost),
    )


def _diagnose_contrasts(model: Model, recession: Recession) -> Optimum:
    """For several predictors, of which each row has its own contrasts that can run off.

    Those are the rows of the linear programme. A separated one stays in the fit, at its limit.
    """
    (sides, limit, contrasts, y, without), problem, data = recession, model.problem, model.data
    assert problem.layout is not None and contrasts is not None
    (k, n), unit = sides.shape, jnp.ones_like(sides[:, 0])
    Z = (
        contrasts[..., problem.layout.owners(problem.p)]
        * problem.matrix.cleaned()[:, problem.coefficient_columns]
    )
    Z, offset = Z.reshape(k * n, -1), jnp.sum(contrasts * jnp.asarray(data.offset).T, axis=-1)
    if problem.penalty is not None:
        S = model.penalty(Dense(floats_as(Z.dtype, Basis.identity(np.ones(Z.shape[1]))))).hessian
        assert S is not None
        Z = jnp.concatenate([Z, root(where(model.valid, S, 0))])
    whole = orthogonalise(Z)
    Z = where(whole.aliased, 0, Z)
    rows, direction = find_separation(Z, jnp.pad(sides.ravel() * model.valid, (0, len(Z) - k * n)))
    basis = orthogonalise(where(rows[:, None], 0, Z)).first_rows(k * n)
    rows = rows[: k * n].reshape(k, n)
    if without is None:
        assert y is not None
        design = Stacked(basis._replace(Qt=basis.Qt.reshape(-1, k, n)), unit)
        rest = replace(model, data=data._replace(y=y, offset=where(rows, -1e3, offset)))
        start = jnp.zeros_like(direction)
    else:
        Qt = jax.vmap(problem.matrix.mv, 1)(basis.T)
        design = Stacked(basis._replace(Qt=Qt), jnp.ones_like(model.domain.null.unit))
        likelihood, y = without(rows)
        rest = replace(model, likelihood=likelihood, data=data._replace(y=y))
        # The contrasts that are left start from the null predictor's, which are feasible.
        null = jnp.sum(contrasts * model.domain.null.eta, axis=-1).ravel()
        start = ldl(inner_products(basis.Qt), 4 * epsilon(Z)).solve(dot(basis.Qt, null))
    optimum = fit_rest(rest, design, start)
    matrix = Stacked(whole._replace(Qt=Z[: k * n].T.reshape(-1, k, n)), unit)
    diverging, coef = _to_limit(
        optimum, Reduction(matrix, whole, design, Separation(rows, direction)), offset, limit
    )
    lost = jnp.sum(rows * data.frequency) - jnp.sum(basis.aliased & ~whole.aliased)
    certificate = optimum.certificate._replace(eta=model.predictors(problem.matrix.mv(coef)))
    separated = Separated(model, whole, whole.aliased, diverging, coef, lost)
    return optimum._replace(certificate=certificate, separated=separated, flat=False)


def _diagnose_by_information(model: Model) -> Optimum:
    """For a likelihood whose directions of recession are not known.

    It has no minimum if the solver has come to rest where the information has vanished in some
    directions, and going on along them does no harm.
    """
    optimum = estimate(model, model.design())
    if not model.likelihood.can_separate:
        return optimum
    x, objective, weight = optimum.x, optimum.objective.at(optimum.x), model.data.weight
    basis, eps, terms, total = (
        objective.design.basis,
        epsilon(x),
        objective.terms(x),
        jnp.sum(weight),
    )
    floor = eps**0.6 * diagonal(objective.hessian(weight / objective.unit**2))
    H = objective.hessian(terms.curvature) + jnp.diag(floor * eps**0.4)
    gradient, left, pinned = objective.gradient(x, terms.score), 0, objective.penalty.pinned
    if pinned is not None:
        # Only what is not penalised can run off. The rest must be at its own optimum.
        left, gradient = objective.step(x, gradient, H).decrement, where(pinned, 0, gradient)
        H = where(pinned | pinned[:, None], jnp.diag(floor / eps**0.6), H)
    factors = ldl(H, floor / where(basis.aliased, 1, jnp.abs(diagonal(H))))
    faded = ~factors.kept & ~basis.aliased
    null = where(faded, factors.lower.T, 0)
    inverse = factors._replace(pivots=where(factors.kept, factors.pivots, jnp.inf)).inverse()
    onward = x + apply(null, x) / 4
    rise = objective.value(onward, objective.terms(onward)) - objective.value(x, terms)
    at_rest = left + jnp.sum(gradient * apply(inverse, gradient)) <= eps**0.75 * total
    separated = ~optimum.regular & jnp.any(faded) & at_rest & (jnp.abs(rise) <= eps**0.5 * total)

    directions = dot(basis.T, null)
    sizes = jnp.sum(jnp.abs(basis.T), axis=1, keepdims=True) * jnp.max(jnp.abs(null), axis=0)
    directions = where(separated & (jnp.abs(directions) > eps**0.3 * sizes), directions, 0)
    certificate, design = optimum.certificate, objective.design
    diverging = jnp.any(directions != 0, axis=1)
    edge = model.likelihood.is_on_boundary(model.data, certificate.eta)
    if pinned is None and basis.null is not None and certificate.inverse is not None:
        design = replace(design, basis=basis._replace(null=basis.null + directions))
        certificate = certificate._replace(inverse=where(separated, inverse, certificate.inverse))
    return optimum._replace(
        objective=replace(objective, design=design),
        certificate=certificate,
        regular=optimum.regular | separated,
        separated=Separated(
            model, design.basis, design.aliased, diverging, optimum.coef, 0.0, edge
        ),
    )
