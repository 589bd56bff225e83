"""The careful fit of a vector model, which tells `SEPARATED` from `NOT_CONVERGED`."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxglm.estimation.problem import Estimates
from jaxglm.estimation.separation import find_separation
from jaxglm.estimation.status import Status
from jaxglm.families.categorical import Multinomial
from jaxglm.families.links import is_identity_on_theta
from jaxglm.inference.covariance import with_covariance
from jaxglm.inference.report import Outcome, estimates
from jaxglm.models.vector.model import VectorModel
from jaxglm.models.vector.steps import measure, starting_point
from jaxglm.numerics.basis import orthogonalise
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.shrinkage import ElasticNet, root

_MOST_CELLS = 2**26  # in the linear programme, which has a row for each class of each row


def diagnose(model: VectorModel) -> Estimates:
    """Fit a model. Where no finite optimum exists, fit its limit."""
    cells = model.problem.X.size * model.layout.predictors**2
    exact = model.is_softmax and not isinstance(model.problem.penalty, ElasticNet)
    return _by_geometry(model) if exact and cells <= _MOST_CELLS else _by_fading(model)


def _status(separated: Bool[Array, ""], regular: Bool[Array, ""]) -> Array:
    settled = jnp.where(separated, Status.SEPARATED, Status.CONVERGED)
    return jnp.where(regular, settled, Status.NOT_CONVERGED)


def _by_geometry(model: VectorModel) -> Estimates:
    """The multinomial logit, with each row's commonest class as that row's reference.

    The logit of a class that a row lacks then gains by falling, as a zero count's does, and the
    linear programme of a scalar model finds those that can fall without end.
    """
    problem, layout, forms = model.problem, model.layout, model.forms
    assert isinstance(forms, Multinomial)
    (n, p), k = problem.X.shape, layout.predictors
    counts = jax.vmap(forms.counts, -1, -1)(model.y)
    top = jnp.argmax(counts, axis=0)
    order = jnp.concatenate([top[None], np.c_[:k] + (np.c_[:k] >= top)])
    counts = jnp.take_along_axis(counts, order, axis=0)
    marks = (order[..., None] == np.arange(1, k + 1)).astype(counts.dtype)
    contrasts = jnp.where(model.used[:, None], marks[1:] - marks[0], 0)
    Z = contrasts[..., layout.owners(p)] * problem.design.cleaned()[:, layout.columns(p)]
    Z, offset = Z.reshape(k * n, -1), jnp.sum(contrasts * jnp.asarray(model.offset).T, axis=-1)
    if model.ridge is not None:
        Z = jnp.concatenate([Z, root(jnp.where(model.valid, model.ridge, 0))])

    whole = orthogonalise(Z)
    aliased = whole.aliased
    Z = jnp.where(aliased, 0, Z)
    sides = jnp.where((counts[1:] == 0) & model.used & model.valid, -1, 0).astype(Z.dtype).ravel()
    separated, direction = find_separation(Z, jnp.pad(sides, (0, len(Z) - k * n)))
    basis = orthogonalise(jnp.where(separated[:, None], 0, Z)).first_rows(k * n)
    separated, Z = separated[: k * n], Z[: k * n]

    rest = replace(model, y=counts, offset=jnp.where(separated.reshape(k, n), -1e3, offset))
    objective = rest.objective_in(basis._replace(Qt=basis.Qt.reshape(-1, k, n)))
    objective = replace(objective, shift=jnp.max(jnp.abs(offset)))
    start = jnp.where(model.valid, jnp.zeros_like(direction), jnp.nan)
    x, iterations, converged, _ = problem.solver.minimise(objective, start)
    found = measure(rest, objective, x, refine=True, doubt=False)
    regular = converged & found.accurate & found.interior

    assert basis.null is not None
    diverging = jnp.any((basis.null != 0) & ~aliased, axis=1) & jnp.any(separated)
    direction, coef = jnp.where(diverging, direction, 0), apply(basis.T, x)
    needed = (math.log(epsilon(x)) - dot(Z, coef) - offset.ravel()) / dot(Z, direction)
    coef += jnp.max(jnp.where(separated, needed, 0), initial=0) * direction
    lost = jnp.sum(separated.reshape(k, n) * model.frequency) - jnp.sum(basis.aliased & ~aliased)
    status = _status(jnp.any(separated), regular)
    outcome = Outcome(status, iterations, aliased, diverging, regular, lost, whole)
    return estimates(model, objective, coef, with_covariance(rest, objective, x, found), outcome)


def _by_fading(model: VectorModel) -> Estimates:
    """Any family, whose support is not known.

    Under the canonical link the loss is convex, so it has no minimum if the solver has come to
    rest where the information has faded in some directions, and going on along them does no harm.
    """
    problem = model.problem
    objective = model.objective(problem.design.basis(False))
    basis = objective.basis
    start = jnp.where(model.valid, starting_point(model, objective), jnp.nan)
    x, iterations, converged, _ = problem.solver.minimise(objective, start)
    found = measure(model, objective, x, refine=True)
    regular = converged & found.accurate & found.interior
    separated, diverging = jnp.array(False), jnp.zeros_like(objective.aliased)

    if is_identity_on_theta(problem.link):
        eps, terms, total = epsilon(x), objective.terms(x), jnp.sum(model.weight)
        floor = eps**0.6 * diagonal(objective.hessian(model.weight))
        H = objective.hessian(terms.curvature) + jnp.diag(floor * eps**0.4)
        gradient = objective.gradient(x, terms.score)
        left = 0
        if objective.sparsity is not None:
            # Only what is not penalised can run off. The rest must be at its own optimum.
            held = objective.sparsity.penalised
            left, gradient = objective.descent(x, gradient, H)[1], jnp.where(held, 0, gradient)
            H = jnp.where(held | held[:, None], jnp.diag(floor / eps**0.6), H)
        factors = ldl(H, floor / jnp.where(basis.aliased, 1, jnp.abs(diagonal(H))))
        faded = ~factors.kept & ~basis.aliased
        null = jnp.where(faded, factors.lower.T, 0)
        inverse = factors._replace(
            pivots=jnp.where(factors.kept, factors.pivots, jnp.inf)
        ).inverse()
        onward = x + apply(null, x) / 4
        rise = objective.value(onward, objective.terms(onward)) - objective.value(x, terms)
        at_rest = left + jnp.sum(gradient * apply(inverse, gradient)) <= eps**0.75 * total
        separated = ~regular & jnp.any(faded) & at_rest & (jnp.abs(rise) <= eps**0.5 * total)
        assert found.inverse is not None
        parts = jnp.abs(dot(basis.T, null))
        sizes = jnp.sum(jnp.abs(basis.T), axis=1, keepdims=True) * jnp.max(jnp.abs(null), axis=0)
        diverging = separated & jnp.any(parts > eps**0.3 * sizes, axis=1)
        if objective.sparsity is None and basis.null is not None:
            fading = jnp.where(separated & (parts > eps**0.3 * sizes), dot(basis.T, null), 0)
            objective = replace(objective, basis=basis._replace(null=basis.null + fading))
        found = found._replace(
            inverse=jnp.where(separated & (found.free is None), inverse, found.inverse)
        )
        regular |= separated

    outcome = Outcome(
        _status(separated, regular), iterations, objective.aliased, diverging, regular
    )
    found = with_covariance(model, objective, x, found)
    return estimates(model, objective, apply(basis.T, x), found, outcome)
