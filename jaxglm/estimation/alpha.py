"""The negative binomial's α, by maximum likelihood or by Cox and Reid's adjustment of it.

The adjusted profile likelihood is ℓ(β̂(α), α) − ½ log det(Xᵀ W X). Its slope, over the information
about α, is nearly a straight line in α, so a few secant steps find its root. The coefficients move
along with α, one Newton step at a time. `peaks.py` checks that no other root is higher.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.base import Design
from jaxglm.estimation.method import Equations, Method, Profile, Settings
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.peaks import LARGEST_ALPHA, highest
from jaxglm.numerics.inverse import general_inverse, symmetric_inverse
from jaxglm.numerics.loops import while_loop
from jaxglm.numerics.products import apply, dot, fused_sum
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar, Square, Vector
from jaxglm.numerics.special import derivative, epsilon, log1p_remainder, polynomial, where
from jaxglm.solvers.base import EarlyExit, Solution
from jaxglm.solvers.objective import Objective

ROUGH_ALPHA = 0.3
"""An α to find a first β with."""
_SHIFT = 6
_DIGAMMA = [1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760]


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


def _slope(model: Model, design: Design, x: Coefficients, alpha: Scalar, mixed: bool) -> _Slope:
    objective = model.with_alpha(alpha).objective(design, mixed)
    rough, P = objective.steering, objective.at(x).penalty.hessian
    eta = model.predictors(design.mv(x))
    means = model.means(eta)
    value = fused_sum(model.data.weigh(alpha_score(model.data.y, means, alpha)))
    gradient = objective.gradient(x, model.with_alpha(alpha).terms(eta, False).score)

    # The rest only steers, or is a small correction, and so is taken in the steering precision.
    eta, a, means = (b.astype(rough.dtype) for b in (eta, alpha, means))
    one = jnp.ones_like(a)
    (_, _, w), (_, cross, dw) = jax.jvp(
        lambda a: model.with_alpha(a).terms(eta, False), (a,), (one,)
    )

    def inverted(w: Rows) -> Float[Array, "p p"]:
        H = rough.gram(w) if P is None else rough.gram(w) + P.astype(w.dtype)
        return symmetric_inverse(H + jnp.diag(design.aliased))[0]

    inverse, cross = inverted(w).astype(x.dtype), rough.rmv(cross).astype(x.dtype)
    step, drift = -apply(inverse, gradient), -apply(inverse, cross)
    shift = rough.mv(step).astype(rough.dtype)
    value -= jnp.sum(cross * step) + fused_sum(dw * shift**2) / 2
    if model.problem.alpha_method == "cox_reid":
        w, change = jax.jvp(
            lambda eta, a: model.with_alpha(a).terms(eta, True).curvature,
            (eta + jnp.clip(shift, -objective.unit, objective.unit).astype(eta.dtype), a),
            (rough.mv(drift).astype(rough.dtype), one),
        )
        value -= jnp.sum(inverted(w) * rough.gram(change)) / 2
    damped = means / (1 + a * means)
    information = fused_sum(model.data.weigh(damped**2)) / 2
    floor = fused_sum(model.data.weigh(damped**2 / (means + 1e-30))) / (2 * information)
    return _Slope(value, information.astype(x.dtype), floor.astype(x.dtype), step, drift)


class _Estimate(NamedTuple):
    """Where the search stopped."""

    alpha: Scalar
    x: Coefficients
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    interrupted: Bool[Array, ""]


class _Search(NamedTuple):
    estimate: _Estimate
    low: Scalar
    high: Scalar
    """The root is known to lie between these. `low` starts below 0, which is yet to be tried."""
    last: tuple[Scalar, Scalar]
    """The α before, and the scoring step from there."""
    done: Bool[Array, ""]


def _first_alpha(model: Model, objective: Objective, x: Coefficients) -> Scalar:
    """A moment estimate that weighs large counts alike, so that the largest do not decide it."""
    eta = model.predictors(objective.design.mv(x))
    means = model.means(eta)
    w, n = model.data.weigh(1 / (1 + ROUGH_ALPHA * means) ** 2), jnp.sum(model.data.frequency)
    inflation = n / jnp.maximum(n - jnp.sum(~objective.design.aliased), 1)
    alpha = jnp.sum(w * ((model.data.y - means) ** 2 * inflation - means)) / jnp.sum(w * means**2)
    return jnp.clip(jnp.nan_to_num(alpha), 0, 5).astype(x.dtype)


def _climb(
    model: Model,
    design: Design,
    start: _Estimate,
    growth: Scalar,
    solve: Callable[[Scalar, Coefficients], Coefficients] | None,
    mixed: bool,
    early_exit: EarlyExit | None,
    skip: Bool[Array, ""],
) -> _Estimate:
    """The peak that the slope leads to, by steps that change the variance `growth`-fold at most.

    Without `solve`, β takes Newton steps with no line search, and the climb ends if they fail.
    """
    fast, first = solve is None, model.with_alpha(ROUGH_ALPHA).objective(design, mixed)
    silent = _has_no_residual_df(model, design)
    tolerance, near = (4e-7, 1e-5) if epsilon(start.x) < 1e-10 else (3e-4, 1e-2)

    def turn(state: _Search) -> _Search:
        alpha, x, evaluations, *_ = state.estimate
        x = x if solve is None else solve(alpha, x)
        slope = _slope(model, design, x, alpha, mixed)
        left = first.design.reach(slope.step) / first.unit
        scoring, scale = slope.value / slope.information, alpha + slope.floor
        # A slope seen from too far off is a guide, but its sign is not to be relied on.
        margin = left * (left**2 + scale / 10) if fast else 0
        sure = margin < jnp.abs(scoring) / 2
        low = where(sure & (scoring > 0), alpha, state.low)
        high = where(sure & (scoring < 0), alpha, state.high)
        secant = (state.last[0] - alpha) / (scoring - state.last[1])
        # Where the profile is flat or convex its peak is far off, and the steps grow eightfold.
        longest = jnp.maximum(4, 8 * jnp.abs((alpha - state.last[0]) / scoring))
        convex = where((secant < 0) & (evaluations > 2), longest, 1)
        aim = alpha + scoring * where(secant > 0, jnp.fmin(secant, longest), convex)
        aim = jnp.clip(aim, scale / growth - slope.floor, scale * growth - slope.floor)
        # Where moving both at once has not converged, α waits for β, whose steps are damped.
        late = evaluations >= 16
        waits = (left > 3) | (late & ~sure & (left > near) & fast)
        aim = where(waits, alpha, aim)
        aim = where(silent, 0, jnp.clip(aim, 0, LARGEST_ALPHA))
        inside = ((aim > low) & (aim < high) & ((evaluations < 10) | (evaluations % 3 > 0))) | (
            aim == alpha
        )
        aim = where(inside | jnp.isinf(high), aim, (jnp.maximum(low, 0) + high) / 2)
        # The error after a secant step is about the product of its length and the last one's.
        gain = where(secant > 0, jnp.clip(jnp.abs(alpha - state.last[0]) / scale, 0.02, 1), 1)
        still = (jnp.abs(aim - alpha) * gain <= tolerance * scale) | (silent & (alpha == 0))
        level = jnp.abs(scoring) <= 3 * near * scale
        level |= silent | where(scoring < 0, aim == 0, aim == LARGEST_ALPHA)
        converged = still & level & ((left < near) | (not fast))
        # A bracket that has closed on a point with a slope was wrong.
        wrong = still & ~level & ~waits
        low, high = where(wrong, -1, low), where(wrong, jnp.inf, high)
        move = slope.step + slope.drift * (aim - alpha)
        reach = first.design.reach(move) / first.unit
        damping = jnp.log1p(where(late, reach, 3 * reach)) / reach
        moved = x + move * where(reach > where(late, 0.1, 2), damping, 1) if fast else x
        broken = ~jnp.isfinite(aim + reach) if fast else jnp.isnan(aim) | jnp.isnan(jnp.sum(x))
        done = converged | broken | (evaluations >= 100)
        leave = (
            jnp.array(False)
            if early_exit is None
            else early_exit.leaves(state.done | done, evaluations + 1)
        )
        latest = _Estimate(
            where(broken, alpha, aim), moved, evaluations + 1, converged & ~broken, leave
        )
        last = (alpha, where(sure | (left < 0.1), scoring, jnp.nan))
        last = where(waits, state.last[0], last[0]), where(waits, state.last[1], last[1])
        return _Search(latest, low, high, last, done | leave)

    alpha, fresh = start.alpha, start._replace(iterations=jnp.int32(0))
    state = _Search(fresh, 0 * alpha - 1, alpha + jnp.inf, (alpha, alpha * jnp.nan), skip)
    latest = while_loop(lambda state: ~state.done, turn, state).estimate
    return latest._replace(iterations=start.iterations + latest.iterations)


def _has_no_residual_df(model: Model, design: Design) -> Bool[Array, ""]:
    """Whether the data say nothing about α."""
    return (jnp.sum(model.data.frequency) <= jnp.sum(~design.aliased)) & (
        model.problem.penalty is None or not model.problem.penalty.shrinks
    )


def _highest_peak(
    model: Model,
    design: Design,
    x: Coefficients,
    *,
    fast: bool,
    mixed: bool,
    early_exit: EarlyExit | None,
) -> _Estimate:
    """α at the highest peak of its profile, and the coefficients, from a rough β.

    It climbs to a peak, checks for a higher point, and climbs again from any that there is. Unless
    `fast`, the model's solver finds β at each α.
    """
    at, silent = model.with_alpha, _has_no_residual_df(model, design)

    def solved(alpha: Scalar, x: Coefficients) -> Coefficients:
        return model.problem.solver.minimise(at(alpha).objective(design), x).x

    def climb_and_check(state: tuple[_Estimate, Array, Array]) -> tuple[_Estimate, Array, Array]:
        start, rounds, done = state
        # Long steps could lead back over the valley that the check has crossed.
        growth, solve = where(rounds == 0, 6, 1.5), None if fast else solved
        peak = _climb(model, design, start, growth, solve, mixed, early_exit, done)
        skip = done | silent | ~peak.converged
        best = highest(
            at,
            design,
            peak.alpha,
            peak.x,
            solve=solve,
            mixed=mixed,
            early_exit=early_exit,
            skip=skip,
        )
        again = best.complete & ~best.is_estimate
        postponed = again & (early_exit is not None and early_exit.enabled)
        latest = _Estimate(
            alpha=best.alpha,
            x=where(again, best.x, peak.x),
            iterations=peak.iterations,
            converged=peak.converged & (silent | (best.complete & best.is_estimate)),
            interrupted=peak.interrupted | best.interrupted | postponed,
        )
        return latest, rounds + 1, ~again | postponed | (rounds >= 3)

    x = x if fast else solved(jnp.asarray(ROUGH_ALPHA, x.dtype), x)
    alpha = _first_alpha(model, model.with_alpha(ROUGH_ALPHA).objective(design, mixed), x)
    zero, no = jnp.int32(0), jnp.array(False)
    state = (_Estimate(alpha, x, zero, no, no), zero, no)
    return while_loop(lambda state: ~state[2], climb_and_check, state)[0]


@dataclass(frozen=True)
class ProfileAlpha(Method):
    """Maximum likelihood for the coefficients, at the α that maximises its profile."""

    criterion: str

    @property
    def alpha_method(self) -> str:
        return self.criterion

    def provisional(self, model: Model) -> Model:
        return model.with_alpha(ROUGH_ALPHA)

    def profile(self, model: Model, design: Design, x: Coefficients, settings: Settings) -> Profile:
        fast = settings.fast and model.domain.unconstrained is True
        alpha, *solution = _highest_peak(
            model, design, x, fast=fast, mixed=settings.mixed, early_exit=settings.early_exit
        )
        return Profile(model.with_alpha(alpha), Solution(*solution), alpha >= LARGEST_ALPHA)

    def unknowns(self, model: Model, x: Coefficients) -> Vector:
        return jnp.append(x, _alpha(model))

    def at_unknowns(self, model: Model, unknowns: Vector) -> tuple[Model, Coefficients]:
        return model.with_alpha(unknowns[-1]), unknowns[:-1]

    def equations(self, model: Model, design: Design) -> Equations:
        return _JointEquations(model, design)

    def covariance_derivative(self, optimum: Optimum) -> Square | None:
        """The inverse information is nearly linear in α."""
        model, design, inverse = (
            optimum.model,
            optimum.objective.design,
            optimum.certificate.inverse,
        )
        if inverse is None or self.criterion != "cox_reid" or model.problem.cov != "expected":
            return None
        eta = model.predictors(design.mv(optimum.x))
        change = derivative(lambda a: model.with_alpha(a).terms(eta, True).curvature)(_alpha(model))
        return -dot(inverse, dot(design.gram(change), inverse))


def _alpha(model: Model) -> Scalar:
    return vars(model.problem.family)["alpha"]


def alpha_variance(model: Model, design: Design, x: Coefficients) -> Scalar:
    """That of an estimated α, from the curvature of its profile. It is NaN at α = 0."""
    curvature = -derivative(lambda a: _slope(model, design, x, a, False).value)(_alpha(model))
    return where((_alpha(model) > 0) & (curvature > 0), 1 / curvature, jnp.nan)


class _JointEquations(NamedTuple):
    """What the coefficients and α, end to end in one vector, solve. At α = 0 it stays 0."""

    model: Model
    design: Design

    def residual(self, z: Float[Array, " p+1"]) -> Float[Array, " p+1"]:
        x, alpha = z[:-1], z[-1]
        slope = _slope(self.model, self.design, x, alpha, False).value
        last = where(alpha > 0, slope, alpha)
        return jnp.append(self.model.with_alpha(alpha).objective(self.design).residual(x), last)

    def linear_solve(
        self, z: Float[Array, " p+1"], b: Float[Array, " p+1"]
    ) -> Float[Array, " p+1"]:
        return apply(general_inverse(jax.jacfwd(self.residual)(z)), b)
