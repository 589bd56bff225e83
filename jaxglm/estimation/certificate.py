"""One pass over the rows where a solver stopped: its sums, and a proof that it is the optimum."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.designs.streamed import Remote
from jaxglm.estimation.accuracy import is_accurate, is_exact
from jaxglm.estimation.model import Model
from jaxglm.families.quasi import Quasi
from jaxglm.inference.clusters import Satterthwaite
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import apply, fused_sum
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import largest
from jaxglm.penalties.shrinkage import Firth
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms


class Measures(NamedTuple):
    """What one pass over the rows finds at a point."""

    deviance: Scalar
    pearson: Scalar
    inverse: Float[Array, "p p"] | None
    """The inverse of the expected information, in the objective's basis."""
    step: Coefficients
    """Minus the scoring step that is left to take."""
    accurate: Bool[Array, ""]
    interior: Bool[Array, ""]
    """Whether it is proved that a finite optimum exists, away from any edge."""
    free: Bool[Array, " p"] | None = None
    """Under an elastic net, the coefficients that are counted as estimated."""
    covariance: Float[Array, "p p"] | None = None
    """What to report in place of `inverse`."""
    scaling: Literal["dispersion", "df", "none"] = "dispersion"
    """What multiplies that: φ, the observations over the residual degrees of freedom, or 1."""
    unknown: Bool[Array, ""] | bool = False
    """Whether it does not hold."""
    unseen: Float[Array, "2 p"] | None = None
    """The directions, in the objective's basis, of a variance that it leaves out."""
    satterthwaite: Satterthwaite | None = None
    exact: Bool[Array, ""] | bool = False
    """Whether the residuals are only rounding error, which says nothing of a variance."""
    likelihood: tuple[Scalar, int] | None = None
    """The log-likelihood and its further parameters, unless they follow from the deviance."""
    correlation: Array | None = None
    slope: Float[Array, "p p"] | None = None
    """The slope of `inverse` in an estimated α."""


def residual_sums(model: Model, eta: Rows, score: Rows, w: Rows) -> tuple[Scalar, Scalar]:
    """The deviance and Pearson's statistic."""
    link = model.problem.link
    deviances = jax.vmap(lambda y, eta: model.forms.row_deviance(y, eta, link))(model.y, eta)
    squares = jnp.where(w > 0, score * (score / jnp.where(w > 0, w, 1)), 0)
    if not isinstance(model.problem.family, Quasi):
        return fused_sum(model.weigh(deviances)).astype(eta.dtype), jnp.sum(squares)
    # At an end of the range a quasi-deviance may not exist, though the fit does.
    missing = jnp.isnan(deviances)
    total = jnp.sum(model.weigh(jnp.where(missing, 0, deviances)))
    return jnp.where(jnp.any(missing & model.used), jnp.nan, total), jnp.sum(squares)


def inverse_information(
    objective: Objective, w: Array, refine: bool
) -> tuple[Float[Array, "p p"], Bool[Array, ""], Bool[Array, ""] | bool]:
    """The inverse information; whether it can vouch for the optimum; and whether, even so, it is
    too rough for errors. A ridge's optimum is often found where its errors cannot be."""
    inverse, accurate = objective.inverse(w, refine)
    if objective.ridge is None or not refine:
        return inverse, accurate, False
    return inverse, jnp.all(objective.basis.aliased | (diagonal(inverse) > 0)), ~accurate


def measure(
    model: Model, objective: Objective, x: Coefficients, *, refine: bool, doubt: bool = True
) -> Measures:
    """Take the statistics at x, and try to prove that it is not on the way to infinity or an edge.

    The proof: for any weights w ≥ 0 and the step δ that they give, the corrected scores s + w Q δ
    are orthogonal to the design. If each row at an edge keeps the sign of its score, then by
    Stiemke's lemma no direction improves some such row and harms none, so there is no separation.
    No size of η enters, so a far point raises no alarm. With `doubt`, δ is widened by its rounding
    error, which is all that is left of it once separated rows have faded.
    """
    eta = model.predictors(objective.linear(x))
    loss, score, w = model.terms_at(eta, True)
    low, high = model.geometry.at_edges(model.y)
    edge = (low | high) & model.used
    # A row at an edge whose score has rounded to 0 has no sign to keep, so it must have no weight.
    w = jnp.where(edge & (score == 0), 0, w)
    gradient, objective = objective.gradient(x, score), objective.on_active_set(x, w)
    if objective.matrix_free:
        inverse, rough, step = None, False, objective.exact_solver(w)(gradient)
        left = objective.gradient(step, w * objective.linear(step)) - gradient
        accurate = jnp.max(jnp.abs(left)) <= 0.01 * jnp.max(jnp.abs(gradient))
        moves = jnp.abs(objective.linear(step))
    else:
        inverse, accurate, rough = inverse_information(objective, w, refine)
        step = apply(inverse, gradient)
        rounding = objective.basis.rounding() * jnp.sum(jnp.abs(score)) + 16 * len(score) / largest(
            x
        )
        noise = rounding * jnp.sum(jnp.abs(inverse), axis=1) if doubt else 0
        # A fast caller is content with one bound for all the rows.
        bounded = not (refine or isinstance(objective.basis.Qt, Remote))
        moves = (objective.reach if bounded else objective.spread)(jnp.abs(step) + noise)
    share = 0.5
    if not model.geometry.unconstrained:
        # Against an edge at a finite η, steps shrink with the room left, which is about score / w.
        room = jnp.abs(score) / (w * objective.unit)
        share = jnp.where(model.geometry.sides(model.y) == 0, jnp.fmin(room, share), share)
    interior = jnp.all(~edge | (w * moves <= share * jnp.abs(score)))
    deviance, pearson = residual_sums(model, eta, score, w)
    change = jnp.sum(gradient * step) / jnp.sum(w)
    accurate &= model.problem.solver.accepts(objective, step, change) & objective.basis.sound
    dispersion = model.problem.dispersion
    if isinstance(dispersion, str):
        dispersion = pearson / jnp.maximum(model.observations - len(x), 1)
    # A row whose weight has underflowed is not thereby fitted exactly.
    terms = RowTerms(loss, jnp.where(model.used & (w == 0), 1, score), w)
    squares = eta**2 + model.offset**2
    decrement = jnp.sum(gradient * step) / dispersion
    close, exact = is_accurate(
        model.problem, objective, x, squares, terms, decrement, dispersion, refine
    )
    accurate &= close
    if not model.geometry.unconstrained:
        accurate &= jnp.isfinite(jnp.sum(loss))
    if not isinstance(model.problem.family, Quasi):
        accurate &= deviance < largest(x) ** 0.9
    # Firth's optimum is finite whatever the data.
    interior |= isinstance(model.problem.penalty, Firth)
    free = objective.sparsity and objective.sparsity.free
    exact |= is_exact(model.problem, objective, x, jnp.sum(w), pearson, jnp.sum(gradient * step))
    found = Measures(deviance, pearson, inverse, step, accurate, interior, free)
    return found._replace(unknown=rough, exact=exact)
