"""What every solver minimises: the sum of the rows' losses at Q x, plus a penalty."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design, Weights
from jaxglm.families.rows import RowTerms
from jaxglm.numerics.inverse import checked_inverse, general_inverse
from jaxglm.numerics.ldl import LDL, diagonal, ldl
from jaxglm.numerics.products import apply, dot, fused_sum
from jaxglm.numerics.shapes import Coefficients, Flag, Predictors, Scalar, Square
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.terms import RowFunction, Step, Term
from jaxglm.solvers.conjugate_gradients import conjugate_gradients

LinearSolve = Callable[[Coefficients], Coefficients]


@dataclass(frozen=True)
class Objective:
    """A function of the coefficients x on a design, with what a solver needs to judge a step."""

    design: Design
    rows: RowFunction
    penalty: Term = field(default_factory=Term)
    unit: Scalar | float = 1.0
    """A change in η over which a row's curvature changes markedly."""
    shift: Scalar | float = 0.0
    """The size of whatever `rows` adds to Q x, which bounds the precision of η."""
    canonical: bool = True
    """Whether the observed curvature is the expected, and so needs no fallback."""
    uniform: Flag = True
    """Whether `unit` holds at every η, as it does not near the edge of a bounded domain."""
    coupled: bool = False
    """Whether a row's score depends on other rows' η, which the curvatures then leave out."""
    single: Design | None = None
    """For mixed precision, the design in float32. The losses and curvatures are then in that."""
    yields_at_edge: Flag = False
    """Whether to give up where the domain's edge cuts steps short, since a barrier is to follow."""
    frozen: Square | None = None
    """A Qᵀ W Q from some point nearby, to take every step with."""
    user_score: Callable[[Coefficients, Predictors], Coefficients] | None = None
    """The gradient in the user's own coefficients, from x and the rows' scores."""

    @property
    def steering(self) -> Design:
        """The design that Hessians for steps are taken with."""
        return self.single or self.design

    @property
    def precision(self) -> float:
        """The machine epsilon of the losses and of those Hessians."""
        return float(np.finfo(self.design.dtype if self.single is None else np.float32).eps)

    def rough(self) -> "Objective":
        """The objective with its scores too in that precision, at half the cost again."""
        return replace(self, design=self.steering)

    def terms(self, x: Coefficients, expected: Flag = False) -> RowTerms:
        return self.rows(self.design.mv(x), expected)

    def value(self, x: Coefficients, terms: RowTerms) -> Scalar:
        return fused_sum(terms.loss).astype(x.dtype) + self.penalty.value(x)

    def gradient(self, x: Coefficients, score: Predictors) -> Coefficients:
        return self.design.rmv(score).astype(x.dtype) + self.penalty.gradient(x)

    def at(self, x: Coefficients, positive: Flag = False) -> "Objective":
        """The objective whose Hessians are those at x."""
        return replace(self, penalty=self.penalty.at(x, positive))

    def at_optimum(self, x: Coefficients, gradient: Coefficients, w: Weights) -> "Objective":
        """`at`, and for a non-smooth penalty in the coefficients that are free there."""
        return replace(
            self, penalty=self.penalty.at_optimum(x, gradient, lambda: self.design.gram(w))
        )

    def hessian(self, w: Weights) -> Square:
        """A Hessian to take steps with."""
        G = self.steering.gram(w) if self.frozen is None else self.frozen
        G, P = G.astype(self.design.basis.T.dtype), self.penalty.hessian
        return G if P is None else G + P

    def hessian_diagonal(self, w: Weights) -> Coefficients:
        total, P = self.design.gram_diagonal(w), self.penalty.hessian
        return total if P is None else total + (P if P.ndim == 1 else diagonal(P))

    def factorise(self, H: Square) -> LDL:
        return ldl(H, 4 * self.precision)

    def step(self, x: Coefficients, gradient: Coefficients, H: Square) -> Step:
        """The Newton step, or the proximal one."""
        return self.penalty.step(x, gradient, H, self.design.basis.aliased, self.precision)

    def inverse(self, w: Weights, refine: bool) -> tuple[Square, Bool[Array, ""]]:
        """The exact inverse of the Hessian, differentiably, and whether it is accurate."""
        P, free = self.penalty.hessian, self.penalty.free
        if free is None:
            return self.design.inverse(w, P, refine)
        H, B = self.design.gram(w), self.penalty.tangent
        H = H if B is None else dot(B.T, dot(H, B))
        H = jnp.where(free & free[:, None], H if P is None else H + P, 0)
        inverse, accurate = checked_inverse(H, ~free, not refine)
        return (inverse if B is None else dot(B, dot(inverse, B.T))), accurate

    def hessian_product(self, w: Weights, v: Coefficients) -> Coefficients:
        """H v, where any penalty is quadratic."""
        return self.gradient(v, self.design.weigh(w, self.design.mv(v)))

    def _iterative(self, w: Weights, tolerance: float, limit: int | None) -> LinearSolve:
        return lambda b: conjugate_gradients(
            lambda v: self.hessian_product(w, v),
            self.hessian_diagonal(jnp.abs(w)),
            b,
            tolerance,
            limit,
        )

    def rough_solver(self, w: Weights) -> LinearSolve:
        """b ↦ about H⁻¹ b, for a start. It leaves the coefficients that a penalty pins at 0."""
        if self.design.matrix_free:
            return self._iterative(w, 1e-3, 20)
        H, pinned = self.hessian(w), self.penalty.pinned
        return self.factorise(
            H if pinned is None else jnp.where(pinned | pinned[:, None], 0, H)
        ).solve

    def exact_solver(self, w: Weights) -> LinearSolve:
        """b ↦ H⁻¹ b, linear in b and differentiable in everything."""
        if self.design.matrix_free:
            return self._iterative(w, epsilon(w) ** 0.75, None)
        inverse, _ = self.inverse(w, True)
        return lambda b: apply(inverse, b)

    # The equations of the optimum, for the implicit derivative.

    def sharpened_score(self, x: Coefficients) -> Predictors:
        """The rows' scores at an optimum, under a smooth penalty."""
        score = self.terms(x).score
        wide = self.penalty.hessian is not None and score.size < 2 * len(x)
        if not wide or self.design.matrix_free or self.coupled:
            return score
        # Where a weak ridge all but interpolates, the scores are mostly rounding error, which the
        # derivative in X would divide by the strength. One more step takes that out of them.
        at = jax.lax.stop_gradient(x)
        step = self.linear_solve(at, self.gradient(at, score))
        noise = jax.jvp(lambda x: self.terms(x).score, (at,), (step,))[1]
        return score - jax.lax.stop_gradient(noise)

    def residual(self, x: Coefficients) -> Coefficients:
        """The gradient at x, or the residual of a non-smooth penalty's fixed point."""
        if self.penalty.is_smooth:
            return self.gradient(x, self.sharpened_score(x))
        _, score, w = self.terms(x)
        gradient = self.gradient(x, score)
        return self.at_optimum(x, gradient, w).penalty.residual(gradient)

    def linear_solver(self, x: Coefficients) -> LinearSolve:
        """b ↦ J⁻¹ b, for the Jacobian J of `residual` at x."""
        if self.coupled:
            return partial(apply, general_inverse(jax.jacfwd(self.residual)(x)))
        _, score, w = self.terms(x)
        gradient = self.gradient(x, score) if not self.penalty.is_smooth else x
        objective = self.at_optimum(x, gradient, w)
        solve, steps = objective.exact_solver(w), objective.penalty.steps
        if steps is None:
            return solve
        # A constraint can move, and carry the coefficients with it.
        return lambda b: steps * b + solve(b - apply(self.design.gram(w), steps * b))

    def linear_solve(self, x: Coefficients, b: Coefficients) -> Coefficients:
        return self.linear_solver(x)(b)
