"""What every solver minimises: a sum of row losses of Q γ, plus a quadratic and an L1 norm."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from jaxglm.designs.streamed import Remote
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import checked_inverse, general_inverse, inverse_gram
from jaxglm.numerics.ldl import LDL, diagonal, ldl
from jaxglm.numerics.products import apply, dot, fused_sum, gram, project
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.proximal import proximal_point

Coefficients = Float[Array, " p"]


class RowTerms(NamedTuple):
    """Each row's weighted loss, and its first two derivatives in η."""

    loss: Float[Array, " n"]
    score: Float[Array, " n"]
    curvature: Float[Array, " n"]


class Sparsity(NamedTuple):
    """Σ weights · |γ|, a part of a loss."""

    weights: Coefficients
    penalised: Bool[Array, " p"]
    """The coefficients that this or a ridge holds in check."""
    free: Bool[Array, " p"] | None = None
    """At an optimum, an independent set of those that are not held at 0."""


@dataclass(frozen=True)
class Objective:
    """Σ lossᵢ((Q γ)ᵢ) + γᵀ P γ / 2, with what a solver must know to judge a step in γ."""

    basis: Basis
    rows: Callable[[Float[Array, " n"], Bool[Array, ""] | bool], RowTerms]
    """Takes Q γ and a choice of curvature: False for the observed, True for the expected, or a
    traced flag that raises each row's observed curvature to its expected one where that is greater.
    The expected alone, far below the observed in a few rows, would make the steps zigzag."""
    quadratic: Float[Array, "p p"] | Float[Array, " p"] | None = None
    """P, or its diagonal."""
    unit: Scalar | float = 1.0
    """A change in η over which a row's curvature changes markedly."""
    shift: Scalar | float = 0.0
    """The size of whatever `rows` adds to Q γ, which bounds the precision of η."""
    canonical: bool = True
    """Whether the observed and the expected curvature are the same."""
    uniform: bool = True
    """Whether `unit` holds at every η, as it does not near the edge of a bounded domain."""
    enough: float | None = None
    """Given for a loss that may have no minimum: stop at this value, or when it no longer falls."""
    user_score: Callable[[Coefficients, Float[Array, " n"]], Coefficients] | None = None
    """The gradient in the user's own coefficients, from γ and the rows' scores."""
    coarse: Float[Array, "p n"] | None = None
    """Qᵀ in single precision, if `rows` gives its losses and curvatures in that."""
    coupled: bool = False
    """Whether a row's score depends on other rows' η, which the curvatures then leave out."""
    sparsity: Sparsity | None = None
    inexactness: float = 1e-6
    """The relative error that a proximal step may have."""
    frozen: Float[Array, "p p"] | None = None
    """A Qᵀ W Q from some point nearby, to take every step with."""
    ridge: Float[Array, "p p"] | Float[Array, " p"] | None = None
    """The S, or its diagonal, for which P = Tᵀ S T. Taken through it, P γ does not cancel."""

    @property
    def aliased(self) -> Bool[Array, " p"]:
        """Which of the user's coefficients are."""
        return self.basis.aliased

    @property
    def matrix_free(self) -> bool:
        """Whether no p × p matrix may be formed."""
        return self.basis.T.ndim == 1

    @property
    def steering(self) -> Float[Array, "p n"]:
        """Qᵀ in the dtype of the rows' losses and curvatures."""
        return self.basis.Qt if self.coarse is None else self.coarse

    def rough(self) -> "Objective":
        """The objective with its scores too in the dtype of `steering`, at half the cost again."""
        return replace(self, basis=self.basis._replace(Qt=self.steering))

    def factorise(self, H: Float[Array, "p p"]) -> LDL:
        return ldl(H, 4 * epsilon(self.steering))

    def linear(self, x: Coefficients) -> Float[Array, " n"]:
        """Q x."""
        return dot(x.astype(self.basis.Qt.dtype), self.basis.Qt)

    def project(self, score: Float[Array, " n"]) -> Coefficients:
        """Qᵀ s."""
        return project(self.basis.Qt, score)

    def row_gradients(self, score: Float[Array, " n"]) -> Float[Array, "p n"]:
        """Each row's part of Qᵀ s."""
        return self.basis.Qt * score

    def project_by(self, score: Array, ids: Int[Array, " n"], count: int) -> Float[Array, "g p"]:
        """Qᵀ s over the rows of each group."""
        if isinstance(Qt := self.basis.Qt, Remote):
            return Qt.project_by(score, ids, count)
        return jax.ops.segment_sum(self.row_gradients(score).T, ids, count)

    def linear_by(self, V: Float[Array, "g p"], ids: Int[Array, " n"], like: Array) -> Array:
        """Each row's Q v, for its own group's row v of V. It has the shape of the score `like`."""
        if isinstance(Qt := self.basis.Qt, Remote):
            return Qt.linear_by(V, ids)
        return jax.linear_transpose(self.row_gradients, like)(V[ids].T)[0]

    def spread(self, sizes: Coefficients) -> Float[Array, " n"]:
        """|Q| times the sizes of a step: a bound on how far it moves each row."""
        Qt = self.basis.Qt
        return Qt.spread(sizes) if isinstance(Qt, Remote) else dot(sizes, jnp.abs(Qt))

    def gram(self, Qt: Float[Array, "p n"], w: Float[Array, " n"]) -> Float[Array, "p p"]:
        """Qᵀ W Q."""
        return gram(Qt, w)

    def mass(self, w: Float[Array, " n"]) -> Scalar:
        """The sum of the rows' curvatures."""
        return jnp.sum(w)

    def inverse(
        self, w: Float[Array, " n"], refine: bool
    ) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
        """The exact inverse of the Hessian, differentiably, and whether it is accurate."""
        if self.sparsity is None:
            return self._inverse(w, refine)
        free = self.sparsity.free
        assert free is not None
        assert self.quadratic is not None
        H = self.gram(self.basis.Qt, w) + self.quadratic
        return checked_inverse(jnp.where(free & free[:, None], H, 0), ~free, not refine)

    def _inverse(self, w: Array, refine: bool) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
        return inverse_gram(self.basis.Qt, w, self.quadratic, self.basis.aliased, refine)

    def on_active_set(self, x: Coefficients, w: Array) -> "Objective":
        """The objective at an optimum, where it is smooth in the coefficients that are not 0.

        A lasso's optimum need not be unique: of dependent columns, the later keep their values.
        """
        if self.sparsity is None:
            return self
        assert self.quadratic is not None
        active = ((x != 0) | (self.sparsity.weights == 0)) & ~self.basis.aliased
        H = jax.lax.stop_gradient(self.gram(self.basis.Qt, w) + self.quadratic)
        kept = ldl(jnp.where(active & active[:, None], H, 0), epsilon(H) ** 0.6).kept
        free = active & (kept | ~self.sparsity.penalised)
        return replace(self, sparsity=self.sparsity._replace(free=free))

    def terms(self, x: Coefficients, expected: Bool[Array, ""] | bool = False) -> RowTerms:
        return self.rows(self.linear(x), expected)

    def value(self, x: Coefficients, terms: RowTerms) -> Scalar:
        total = fused_sum(terms.loss).astype(x.dtype)
        if self.sparsity is not None:
            total += jnp.sum(self.sparsity.weights * jnp.abs(x))
        return total if self.quadratic is None else total + jnp.sum(x * self._pull(x)) / 2

    def _pull(self, x: Coefficients) -> Coefficients:
        """P γ."""
        assert self.quadratic is not None
        if self.ridge is None:
            return apply(self.quadratic, x)
        return apply(self.basis.T.T, apply(self.ridge, apply(self.basis.T, x)))

    def gradient(self, x: Coefficients, score: Float[Array, " n"]) -> Coefficients:
        """An L1 term adds its slope, and nothing where γ is 0."""
        total = self.project(score).astype(x.dtype)
        if self.sparsity is not None:
            total += self.sparsity.weights * jnp.sign(x)
        return total if self.quadratic is None else total + self._pull(x)

    def slope(self, x: Coefficients, gradient: Coefficients, step: Coefficients) -> Scalar:
        """The slope of the loss along a step, as that arrives at x."""
        total = jnp.sum(gradient * step)
        if self.sparsity is None:
            return total
        return total - jnp.sum(jnp.where(x == 0, self.sparsity.weights * jnp.abs(step), 0))

    def descent(
        self, x: Coefficients, gradient: Coefficients, H: Float[Array, "p p"]
    ) -> tuple[Coefficients, Scalar, Bool[Array, ""]]:
        """The Newton step or the proximal one, its decrement, and whether H was fit to give it."""
        if self.sparsity is None:
            factors = self.factorise(H)
            step = -factors.solve(gradient)
            return step, -jnp.sum(gradient * step), jnp.all(factors.kept | self.basis.aliased)
        l1, curved = self.sparsity.weights, diagonal(H) > 0
        smooth = gradient - l1 * jnp.sign(x)
        z, found = proximal_point(H.astype(self.steering.dtype), smooth, l1, x, self.inexactness)
        # Written so that nothing cancels where no sign changes.
        turned = l1 * jnp.abs(z) * (jnp.sign(z) - jnp.sign(x)) * jnp.sign(z)
        decrement = -jnp.sum(gradient * (z - x) + turned)
        usable = jnp.all(
            curved | self.basis.aliased | (self.sparsity.penalised & (diagonal(H) == 0))
        )
        return z - x, jnp.abs(decrement), found & usable

    def hessian(self, w: Float[Array, " n"]) -> Float[Array, "p p"]:
        """A Hessian to take steps with."""
        G = (self.gram(self.steering, w) if self.frozen is None else self.frozen).astype(
            self.basis.T.dtype
        )
        return G if self.quadratic is None else G + self.quadratic

    def hessian_diagonal(self, w: Float[Array, " n"]) -> Coefficients:
        total, P = project(self.basis.Qt**2, w), self.quadratic
        return total if P is None else total + (P if P.ndim == 1 else diagonal(P))

    def reach(self, step: Coefficients) -> Scalar:
        """A bound on how far a step moves any row's η."""
        return jnp.sum(self.basis.reach * jnp.abs(step))

    def rough_solver(self, w: Float[Array, " n"]) -> Callable[[Coefficients], Coefficients]:
        """b ↦ about H⁻¹ b, for the Hessian with row curvatures w."""
        if self.matrix_free:
            return lambda b: self._conjugate_gradients(w, b, 1e-3, 20)
        H = self.hessian(w)
        if self.sparsity is not None:
            # An elastic net starts with its penalised coefficients at 0.
            H = jnp.where(self.sparsity.penalised | self.sparsity.penalised[:, None], 0, H)
        return self.factorise(H).solve

    def penalised_part(self, coef: Coefficients) -> Coefficients:
        """The γ that has these penalised coefficients, and 0 for the others."""
        assert self.sparsity is not None
        real = self.sparsity.penalised & ~self.basis.aliased
        return jnp.where(real, coef / jnp.where(real, diagonal(self.basis.T), 1), 0)

    def exact_solver(self, w: Float[Array, " n"]) -> Callable[[Coefficients], Coefficients]:
        """b ↦ H⁻¹ b, linear in b and differentiable in everything."""
        if self.matrix_free:
            return lambda b: self._conjugate_gradients(w, b, epsilon(w) ** 0.75, None)
        inverse, _ = self.inverse(w, True)
        return lambda b: apply(inverse, b)

    def residual(self, x: Coefficients) -> Coefficients:
        """The gradient at x."""
        score = self.terms(x).score
        if self.ridge is None or self.matrix_free or self.coupled or score.size >= 2 * len(x):
            return self.gradient(x, score)
        # Where a weak ridge all but interpolates, the scores are mostly rounding error, which the
        # derivative in X would divide by the strength. One more step takes that out of them.
        at = jax.lax.stop_gradient(x)
        step = self.divide(at, self.gradient(at, score))
        noise = jax.jvp(lambda x: self.terms(x).score, (at,), (step,))[1]
        return self.gradient(x, score - jax.lax.stop_gradient(noise))

    def divide(self, x: Coefficients, b: Coefficients) -> Coefficients:
        """J⁻¹ b, for the Jacobian J of the gradient at x."""
        if not self.coupled:
            w = self.terms(x).curvature
            return self.on_active_set(x, w).exact_solver(w)(b)
        J = jax.jacfwd(self.residual)(x)
        return apply(general_inverse(J), b)

    def _conjugate_gradients(
        self, w: Array, b: Coefficients, tol: float, limit: int | None
    ) -> Coefficients:
        def product(v: Coefficients) -> Coefficients:
            return self.gradient(v, w * self.linear(v))

        def solve(_: Callable, b: Coefficients) -> Coefficients:
            # Scaled here, inside the linear solve, so that no square under- or overflows.
            size = jnp.max(jnp.abs(b))
            size = jnp.where(size > 0, size, 1)
            jacobi = self.hessian_diagonal(jnp.abs(w))
            jacobi = jnp.where(jacobi > 0, 1 / jacobi, 0)
            limit_or_default = limit or 10 * len(b) + 100
            found, __ = jax.scipy.sparse.linalg.cg(
                product, b / size, tol=tol, maxiter=limit_or_default, M=lambda v: jacobi * v
            )
            return found * size

        return jax.lax.custom_linear_solve(product, b, solve, symmetric=True)


class Solution(NamedTuple):
    """Where a solver stopped, and why."""

    x: Coefficients
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    interrupted: Bool[Array, ""]
    """Whether it gave way to a batch that was nearly done, and might still converge."""


class EarlyExit(NamedTuple):
    """A named `vmap` axis of solves, and whether its slowest members may be interrupted."""

    axis: str
    enabled: Bool[Array, ""]

    def leaves(self, done: Bool[Array, ""], evaluations: Real[Array, ""]) -> Bool[Array, ""]:
        """Whether to interrupt. The longer a batch has run, the more of it it may leave behind."""
        running = jax.lax.pmean((~done).astype(jnp.float32), self.axis)
        return self.enabled & ~done & (running * 12 <= evaluations - 2)


class AbstractSolver(eqx.Module):
    """A way to minimise an `Objective`."""

    max_iter: eqx.AbstractVar[int]

    @abc.abstractmethod
    def minimise(
        self, objective: Objective, start: Coefficients, early_exit: EarlyExit | None = None
    ) -> Solution:
        """Minimise from `start`. If that is infeasible, stop at once."""

    def accepts(
        self, objective: Objective, step: Coefficients, change: Scalar
    ) -> Bool[Array, ""] | bool:
        """Whether a point is the optimum, given the exact scoring step from it.

        `change` is the mean square of that step in η, weighted by the rows' information.
        """
        return True

    @property
    def has_default_tolerance(self) -> bool:
        """Whether how near it comes is left to the fit, which may then steer by single-precision
        Hessians and judge the result for itself."""
        return False


def check_limits(max_iter: int, tol: float | None) -> None:
    """Refuse settings that no solver can follow."""
    if not isinstance(max_iter, jax.Array) and (max_iter != int(max_iter) or max_iter < 0):
        raise ValueError(f"max_iter must be a whole number of at least 0, not {max_iter!r}.")
    if tol is not None and not isinstance(tol, jax.Array) and not tol >= 0:
        raise ValueError(f"tol must be at least 0, not {tol!r}.")
