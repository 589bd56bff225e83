"""The negative binomial's α, by maximum likelihood or by Cox and Reid's adjustment of it.

The adjusted profile likelihood is ℓ(β̂(α), α) − ½ log det(Xᵀ W X). Its slope, over the information
about α, is nearly a straight line in α, so a few secant steps find its root. The coefficients move
along with α, one Newton step at a time.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.families.discrete import NegativeBinomial
from jaxglm.models.model import Model
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import general_inverse, symmetric_inverse
from jaxglm.numerics.products import apply, dot, fused_sum, gram, project
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon, log1p_remainder, polynomial
from jaxglm.solvers.objective import Coefficients, Crowd, Objective

ROUGH_ALPHA = 0.3
"""An α to find a first β with."""
_MOST = 1e8
_SHIFT = 6
_DIGAMMA = [1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760]


def with_alpha(model: Model, alpha: Scalar | float) -> Model:
    """The model at a given α."""
    assert isinstance(model.problem.family, NegativeBinomial)
    family = model.problem.family.with_alpha(alpha)
    return replace(model, problem=model.problem._replace(family=family), forms=family)


def alpha_score(y: Rows, mean: Rows, alpha: Scalar) -> Rows:
    """The slope of each row's log-probability in α, for one logarithm and no digamma.

    It is [log(1 + αμ) − ψ(y + 1/α) + ψ(1/α)] / α² + (y − μ) / (α + α²μ). With both digammas moved
    up by six and expanded, the terms in 1/α cancel by hand, so it holds down to α = 0.
    """
    near, grown = 1 + _SHIFT * alpha, 1 + alpha * mean
    A, B = 1 / near, 1 / (near + alpha * y)
    v = (mean * near - y) * B
    logarithm = v * v * log1p_remainder(alpha * v, jnp.log(grown * near * B))
    squares = ((y - mean) ** 2 + _SHIFT * (y + alpha * mean**2)) * B / grown
    series = sum(s * c * c * polynomial((alpha * c) ** 2, _DIGAMMA) for s, c in ((1, B), (-1, A)))
    # Σ 1 / ((1 + α j)(1 + α (y + j))), as one fraction whose factors are all below 1.
    top, bottom = jnp.zeros_like(y), jnp.ones_like(y)
    for j in range(_SHIFT):
        factor = (1 + alpha * (y + j)) * B
        top, bottom = top * factor + bottom / (1 + alpha * j), bottom * factor
    return squares - logarithm + series - y * B * (A / 2 + top / bottom)


class _Slope(NamedTuple):
    """The profile at one α, seen from coefficients that are near their optimum there."""

    value: Scalar
    """Its slope in α."""
    information: Scalar
    floor: Scalar
    """The α that would double the Poisson's variance in the rows that matter."""
    step: Coefficients
    """The Newton step that the coefficients have left."""
    drift: Coefficients
    """dβ̂ / dα."""


def _slope(model: Model, basis: Basis, x: Coefficients, alpha: Scalar, coarse: bool) -> _Slope:
    objective = with_alpha(model, alpha).objective(basis, coarse)
    Qt, P = objective.steering, objective.quadratic
    eta, link = model.predictors(objective.linear(x)), model.problem.link
    means = jax.vmap(lambda eta: model.forms.row_mean(eta, link))(eta)
    value = fused_sum(model.weigh(alpha_score(model.y, means, alpha)))
    gradient = objective.gradient(x, with_alpha(model, alpha).terms_at(eta, False).score)

    # The rest only steers, or is a small correction, and so is taken in the steering precision.
    eta, a, means = (b.astype(Qt.dtype) for b in (eta, alpha, means))
    one = jnp.ones_like(a)
    (_, _, w), (_, cross, _) = jax.jvp(
        lambda a: with_alpha(model, a).terms_at(eta, False), (a,), (one,)
    )

    def inverted(w: Rows) -> Float[Array, "p p"]:
        H = gram(Qt, w) if P is None else gram(Qt, w) + P.astype(w.dtype)
        return symmetric_inverse(H + jnp.diag(basis.aliased))[0]

    inverse, cross = inverted(w).astype(x.dtype), project(Qt, cross).astype(x.dtype)
    step, drift = -apply(inverse, gradient), -apply(inverse, cross)
    value -= jnp.sum(cross * step)
    if model.problem.shape == "cox_reid":
        w, change = jax.jvp(
            lambda eta, a: with_alpha(model, a).terms_at(eta, True).curvature,
            (eta, a),
            (dot(drift.astype(Qt.dtype), Qt), one),
        )
        value -= jnp.sum(inverted(w) * gram(Qt, change)) / 2
    damped = means / (1 + a * means)
    information = jnp.sum(model.weigh(damped**2)) / 2
    floor = jnp.sum(model.weigh(damped**2 / (means + 1e-30))) / (2 * information)
    return _Slope(value, information.astype(x.dtype), floor.astype(x.dtype), step, drift)


class Shape(NamedTuple):
    """Where the search stopped."""

    alpha: Scalar
    x: Coefficients
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    interrupted: Bool[Array, ""]


class _Search(NamedTuple):
    found: Shape
    low: Scalar
    high: Scalar
    """The root is known to lie between these. `low` starts below 0, which is yet to be tried."""
    last: tuple[Scalar, Scalar]
    """The α before, and the scoring step from there."""
    done: Bool[Array, ""]


def _first_alpha(model: Model, objective: Objective, x: Coefficients) -> Scalar:
    """A moment estimate that weighs large counts alike, so that the largest do not decide it."""
    eta = model.predictors(objective.linear(x))
    means = jax.vmap(lambda eta: model.forms.row_mean(eta, model.problem.link))(eta)
    w, n = model.weigh(1 / (1 + ROUGH_ALPHA * means) ** 2), model.observations
    inflation = n / jnp.maximum(n - jnp.sum(~objective.basis.aliased), 1)
    alpha = jnp.sum(w * ((model.y - means) ** 2 * inflation - means)) / jnp.sum(w * means**2)
    return jnp.clip(jnp.nan_to_num(alpha), 0, 5).astype(x.dtype)


def estimate(
    model: Model, basis: Basis, x: Coefficients, *, hasty: bool, coarse: bool, crowd: Crowd | None
) -> Shape:
    """α and the coefficients, from a rough β.

    A `hasty` search takes Newton steps in β with no line search, and gives up where that fails or
    where α = 0 might be a higher peak. Otherwise β is solved for at each α, and the peaks compared.
    """
    eps, solver = epsilon(x), model.problem.solver
    first = with_alpha(model, ROUGH_ALPHA).objective(basis, coarse)
    # With no residual degree of freedom the data say nothing about α.
    silent = model.observations <= jnp.sum(~basis.aliased) if first.quadratic is None else False
    tolerance = 2e-6 if eps < 1e-10 else 1e-3

    def solved(alpha: Scalar, x: Coefficients) -> Coefficients:
        return solver.minimise(with_alpha(model, alpha).objective(basis), x).x

    def trip(state: _Search) -> _Search:
        alpha, x, trips, *_ = state.found
        x = x if hasty else solved(alpha, x)
        slope = _slope(model, basis, x, alpha, coarse)
        left = first.reach(slope.step) / first.unit
        scoring, scale = jnp.where(silent, -1, slope.value / slope.information), alpha + slope.floor
        # A slope seen from too far off is a guide, but its sign is not to be relied on.
        sure = (left**2 < 0.01 * jnp.abs(scoring) / scale) | (not hasty)
        low = jnp.where(sure & (scoring > 0), alpha, state.low)
        high = jnp.where(sure & (scoring < 0), alpha, state.high)
        secant = (state.last[0] - alpha) / (scoring - state.last[1])
        aim = alpha + scoring * jnp.where(
            secant > 0, jnp.minimum(secant, 1e3), jnp.where(trips > 2, 8, 1)
        )
        aim = jnp.clip(aim, jnp.maximum(scale / 8 - slope.floor, 0), 4 * scale)
        aim = jnp.where(silent, 0, aim)
        inside = ((aim > low) & (aim < high) & ((trips < 8) | (trips % 3 > 0))) | (aim == alpha)
        aim = jnp.where(inside | jnp.isinf(high), aim, (jnp.maximum(low, 0) + high) / 2)
        converged = (jnp.abs(aim - alpha) <= tolerance * scale) & (
            (left < 10 * tolerance) | (not hasty)
        )
        converged |= silent & (alpha == 0) & (not hasty)
        move = slope.step + slope.drift * (aim - alpha)
        reach = first.reach(move) / first.unit
        moved = x + move * jnp.minimum(1, 3 / reach) if hasty else x
        broken = ~jnp.isfinite(aim + reach) if hasty else jnp.isnan(aim) | jnp.isnan(jnp.sum(x))
        done = converged | broken | (aim > _MOST) | (trips >= (20 if hasty else 100))
        leave = jnp.array(False) if crowd is None else crowd.leaves(state.done | done, trips + 1)
        found = Shape(jnp.where(broken, alpha, aim), moved, trips + 1, converged & ~broken, leave)
        last = (alpha, jnp.where((left < 0.3) | (not hasty), scoring, jnp.nan))
        return _Search(found, low, high, last, done | leave)

    x = x if hasty else solved(jnp.asarray(ROUGH_ALPHA, x.dtype), x)
    alpha, no = _first_alpha(model, first, x), jnp.array(False)
    start = Shape(alpha, x, jnp.int32(0), no, no)
    state = _Search(start, 0 * alpha - 1, alpha + jnp.inf, (alpha, alpha * jnp.nan), no)
    found = jax.lax.while_loop(lambda state: ~state.done, trip, state).found

    if hasty:
        higher = _height(model, basis, found.x, 0 * alpha, coarse) - _height(
            model, basis, found.x, found.alpha, coarse
        )
        return found._replace(converged=found.converged & ((found.alpha == 0) | (higher < 1e-3)))
    x, poisson = jax.vmap(solved, (0, None))(jnp.stack([found.alpha, 0 * alpha]), found.x)
    higher = _height(model, basis, poisson, 0 * alpha, False) - _height(
        model, basis, x, found.alpha, False
    )
    zero = found.converged & (higher > math.sqrt(eps) * model.observations)
    return found._replace(alpha=jnp.where(zero, 0, found.alpha), x=jnp.where(zero, poisson, x))


def _height(model: Model, basis: Basis, x: Coefficients, alpha: Scalar, coarse: bool) -> Scalar:
    """The profile at α, with what one more Newton step from x would add."""
    objective = with_alpha(model, alpha).objective(basis, coarse)
    eta = model.predictors(objective.linear(x)).astype(objective.steering.dtype)
    at = with_alpha(model, alpha.astype(eta.dtype))
    family, y = at.problem.family, model.y.astype(eta.dtype)
    assert isinstance(family, NegativeBinomial)
    rows = jax.vmap(
        lambda y, eta: (
            family.row_deviance(y, eta, at.problem.link) / 2 - family.peak_beyond_poisson(y)
        )
    )
    _, score, w = at.terms_at(eta, True)
    factors, gradient = (
        objective.factorise(objective.hessian(w)),
        objective.gradient(x, score.astype(x.dtype)),
    )
    loss = objective.value(x, at.terms_at(eta, True)._replace(loss=model.weigh(rows(y, eta))))
    height = jnp.sum(gradient * factors.solve(gradient)) / 2 - loss
    if model.problem.shape == "ml":
        return height
    return height - jnp.sum(jnp.log(jnp.where(basis.aliased, 1, factors.pivots))) / 2


def covariance_slope(model: Model, objective: Objective, x: Coefficients, inverse: Array) -> Array:
    """The slope in α of the inverse information, in which that is nearly linear."""
    eta, alpha = model.predictors(objective.linear(x)), model.problem.family.alpha  # pyright: ignore[reportAttributeAccessIssue]
    change = jax.jvp(
        lambda a: with_alpha(model, a).terms_at(eta, True).curvature,
        (alpha,),
        (jnp.ones_like(alpha),),
    )[1]
    return -dot(inverse, dot(gram(objective.basis.Qt, change), inverse))


class JointEquations(NamedTuple):
    """What the coefficients and α, end to end in one vector, solve. At α = 0 it stays 0."""

    model: Model
    basis: Basis

    def residual(self, z: Float[Array, " p+1"]) -> Float[Array, " p+1"]:
        x, alpha = z[:-1], z[-1]
        slope = _slope(self.model, self.basis, x, alpha, False).value
        last = jnp.where(alpha > 0, slope, alpha)
        return jnp.append(with_alpha(self.model, alpha).objective(self.basis).residual(x), last)

    def divide(self, z: Float[Array, " p+1"], b: Float[Array, " p+1"]) -> Float[Array, " p+1"]:
        return apply(general_inverse(jax.jacfwd(self.residual)(z)), b)
