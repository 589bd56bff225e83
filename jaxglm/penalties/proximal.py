"""A non-smooth convex penalty that is known by its value and its proximal operator.

An optimum is a fixed point β = prox(β − σ g, σ), for the loss's gradient g and any σ > 0. The
Jacobian of prox there gives the directions in which β can move, and the penalty's curvature along
them. Semismooth Newton steps with it are exact whatever the conditioning, but only from nearby. The
proximal method of multipliers brings them near.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Coefficients, Flag, Scalar, Square
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.terms import Step, Term, finite, off_zero

_ROUNDS, _STEPS, _POLISHES, _BISECTIONS = 40, 30, 8, 50


class _Face(NamedTuple):
    """The smooth piece of the penalty on which a proximal point lies."""

    point: Coefficients
    subgradient: Coefficients
    jacobian: Square
    free: Bool[Array, " p"]
    """Coefficients that serve as its coordinates."""
    tangent: Square
    """The derivative of all the coefficients in those."""
    curvature: Square

    def reduced(self, H: Square) -> Square:
        """The Hessian in its coordinates, given the loss's."""
        return dot(self.tangent.T, dot(H, self.tangent)) + self.curvature

    def residual(
        self, u: Coefficients, gradient: Coefficients, sizes: Coefficients, sigma: Scalar
    ) -> tuple[Scalar, Scalar]:
        """How far u is from a fixed point, and the rounding error in that. `sizes` are the roots
        of the Hessian's diagonal, so neither depends on the columns' scales."""
        gap, B, C, m = u - self.point, self.tangent, self.curvature, self.subgradient
        stiffness = jnp.sqrt(apply(B.T**2, sizes**2) + jnp.abs(diagonal(C)) + ~self.free)
        across = (gap - apply(B, gap)) * sizes
        along = (apply(B.T, gradient + m) + apply(C, gap)) / stiffness
        digits = (jnp.abs(u) / sigma * (m != 0) + jnp.abs(m)) / (
            diagonal(self.jacobian) + ~self.free
        )
        follows = jnp.any(B != 0, axis=1) & ~self.free
        rounding = (jnp.abs(u) + follows * _norm(follows * (u + sigma * m))) * sizes
        rounding += apply(jnp.abs(B.T), digits) / stiffness
        return _norm(across) + _norm(along), 8 * epsilon(u) * _norm(rounding)


def _norm(v: Coefficients) -> Scalar:
    return jnp.sqrt(jnp.sum(v**2))


@dataclass(frozen=True, kw_only=True)
class Proximal(Term):
    """The work is in u = `scales` · x, whose penalised elements are the user's coefficients."""

    function: Callable[[Coefficients], Scalar]
    operator: Callable[[Coefficients, Scalar], Coefficients]
    penalised: Bool[Array, " p"]
    aliased: Bool[Array, " p"]
    T: Square
    unweighted_gram: Callable[[], Square]
    subgradient: Coefficients | float = 0.0

    is_smooth = False

    @property
    def scales(self) -> Coefficients:
        return jnp.where(self.penalised, diagonal(self.T), 1)

    def _prox(self, v: Coefficients, sigma: Scalar | float) -> Coefficients:
        z = self.operator(off_zero(jnp.where(self.penalised, v, 0)), jnp.asarray(sigma, v.dtype))
        z -= jax.lax.stop_gradient(jnp.where(jnp.abs(z) <= epsilon(v) ** 2, z, 0) * (v == 0))
        return jnp.where(self.penalised, z, v)

    def _jacobian(self, v: Coefficients, sigma: Scalar) -> Square:
        return finite(jax.jacfwd(self._prox)(v, sigma))

    def _feasible(self, u: Coefficients) -> Coefficients:
        return self._prox(u, epsilon(u) ** 4)

    def _value(self, u: Coefficients) -> Scalar:
        # Rounding can leave a projection just outside its constraint.
        return jnp.nan_to_num(self.function(u), nan=jnp.nan, posinf=0)

    def _face(self, u: Coefficients, subgradient: Coefficients, sigma: Scalar) -> _Face:
        v = u + sigma * jnp.where(self.penalised, subgradient, 0)
        z, J = self._prox(v, sigma), self._jacobian(v, sigma)
        fixed, floor = jax.lax.stop_gradient(J), epsilon(u) ** 0.7
        free = ldl(fixed, floor / jnp.maximum(diagonal(fixed), floor)).kept & ~self.aliased
        free &= diagonal(fixed) > floor
        inverse = symmetric_inverse(jnp.where(free & free[:, None], J, 0))[0]
        B = jnp.where(free[:, None], jnp.diag(free), dot(J, inverse))
        return _Face(z, (v - z) / sigma, J, free, B, (inverse - dot(B.T, B)) / sigma)

    def _in_u(self, H: Square) -> tuple[Square, Coefficients, Scalar]:
        """A Hessian in u; the roots of its diagonal; and the σ that loses the fewest digits."""
        own, s = jax.lax.stop_gradient(jnp.abs(diagonal(H))), self.scales
        seen = own > epsilon(H) ** 2 * jnp.max(own)
        sizes, used = jnp.sqrt(own) / s, seen & self.penalised
        least, most = jnp.min(sizes, where=used, initial=jnp.inf), jnp.max(sizes * used)
        sigma = reciprocal_scale(jnp.where(jnp.any(used), least * most, 1))
        return H / s / s[:, None], jnp.where(seen, sizes, sigma**-0.5), sigma

    def project(self, x: Coefficients) -> Coefficients:
        return self._feasible(self.scales * x) / self.scales

    def value(self, x: Coefficients) -> Scalar:
        return self._value(self._feasible(self.scales * x))

    def step(
        self, x: Coefficients, gradient: Coefficients, H: Square, aliased: Array, eps: float
    ) -> Step:
        u, solved = self._minimum(self.scales * x, gradient / self.scales, *self._in_u(H))
        step = self._feasible(u) / self.scales - x
        # A lower bound on the decrement, in which the penalty's values do not cancel.
        return Step(step, jnp.abs(jnp.sum(step * apply(H, step))), solved)

    def _minimum(
        self, origin: Coefficients, slope: Coefficients, H: Square, sizes: Array, sigma: Scalar
    ) -> tuple[Coefficients, Bool[Array, ""]]:
        """That of the penalty plus the quadratic with this slope and Hessian at `origin`."""
        eps, no = epsilon(H), jnp.array(False)
        # A singular Hessian can send a step so far that its rounding would excuse any error.
        most = eps**0.4 * (_norm(slope / sizes) + _norm(origin * sizes))

        def gradient(u: Coefficients) -> Coefficients:
            return slope + apply(H, u - origin)

        def polish(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, u, subgradient, last, _, _ = state
            face = self._face(u, subgradient, sigma)
            error, rounding = face.residual(u, gradient(u), sizes, sigma)
            way = jnp.sqrt(jnp.abs(jnp.sum((u - origin) * apply(H, u - origin))))
            error = jnp.where(count > 0, error, jnp.inf)
            rounding += 8 * eps * _norm((u - origin) * sizes) + eps**0.25 * most
            solved = error <= jnp.minimum(eps**0.4 * way + rounding, most)
            # Of dependent coefficients, the later keep their values.
            factors = ldl(face.reduced(H), 100 * eps)
            solved &= jnp.all(factors.pivots >= -(eps**0.5) * sizes**2)
            factors = factors._replace(pivots=jnp.where(factors.kept, factors.pivots, jnp.inf))
            pull = apply(face.tangent.T, gradient(face.point) + face.subgradient)
            new = jnp.where(solved, u, face.point - apply(face.tangent, factors.solve(pull)))
            going = ~solved & (count < _POLISHES) & ((count == 0) | (error < last))
            return count + 1, new, -gradient(new), error, solved, going

        def turn(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, u, z, multiplier, _ = state
            first = (jnp.int32(0), z, multiplier, jnp.full_like(sigma, jnp.inf), no, ~no)
            _, best, _, _, solved, _ = jax.lax.while_loop(lambda s: s[5], polish, first)
            decay = 0.1 ** count.astype(u.dtype)
            widest = 100 * jnp.max(self.penalised / sizes**2)
            width = jnp.maximum(decay * widest, 0.01 / jnp.max(self.penalised * sizes**2))
            damping = jnp.maximum(1e-4 * decay, 1000 * eps) * sizes**2
            u, z, multiplier = self._augmented(
                gradient, H, u, multiplier, damping, jnp.where(widest > 0, width, 1), sigma, ~solved
            )
            return count + 1, u, jnp.where(solved, best, z), multiplier, solved

        def running(state: tuple[Array, ...]) -> Array:
            return ~state[4] & (state[0] < _ROUNDS) & jnp.all(jnp.isfinite(state[1] + state[3]))

        state = (jnp.int32(0), origin, origin, jnp.where(self.penalised, -slope, 0), no)
        _, _, z, _, solved = jax.lax.while_loop(running, turn, state)
        return z, solved

    def _augmented(
        self,
        gradient: Callable[[Coefficients], Coefficients],
        H: Square,
        start: Coefficients,
        multiplier: Coefficients,
        damping: Coefficients,
        width: Scalar,
        sigma: Scalar,
        wanted: Bool[Array, ""],
    ) -> tuple[Coefficients, Coefficients, Coefficients]:
        """Minimise the augmented Lagrangian, in which the penalty is its Moreau envelope of this
        `width`. Gives the minimum, its proximal point and the next multiplier."""
        sigma = jnp.maximum(sigma, width)

        def split(u: Coefficients) -> tuple[Coefficients, Coefficients]:
            z = self._prox(v := u + width * multiplier, width)
            # A narrow width leaves few digits of the subgradient, and σ restores them.
            v = z + sigma * ((v - z) / width)
            return z, (v - self._prox(v, sigma)) / sigma

        def slope(u: Coefficients) -> Coefficients:
            return gradient(u) + damping * (u - start) + split(u)[1]

        def newton(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, u, most, _ = state
            J, g = self._jacobian(u + width * multiplier, width), slope(u)
            envelope = (jnp.eye(len(u), dtype=u.dtype) - J) / width
            step = -ldl(H + jnp.diag(damping) + envelope, 4 * epsilon(u)).solve(g)
            decrement = -jnp.sum(g * step)

            def bisect(state: tuple[Array, ...]) -> tuple[Array, ...]:
                count, length, change, _ = state
                rise = jnp.sum(slope(u + length * step) * step)
                done = (rise <= 1e-3 * decrement) & ((length == 1) | (rise > -0.1 * decrement))
                length += jnp.where(done, 0, jnp.where(rise < 0, change, -change))
                return count + 1, length, change / 2, ~done & (count < _BISECTIONS)

            one = jnp.ones_like(width)
            state = (jnp.int32(0), one, one / 2, decrement > 0)
            length = jax.lax.while_loop(lambda s: s[3], bisect, state)[1]
            going = (decrement > epsilon(u) ** 0.5 * most) & (count < _STEPS)
            return count + 1, u + length * step, jnp.maximum(most, decrement), going

        state = (jnp.int32(0), start, jnp.zeros_like(width), wanted)
        u = jax.lax.while_loop(lambda s: s[3], newton, state)[1]
        return u, *split(u)

    def at_optimum(
        self, x: Coefficients, gradient: Coefficients, gram: Callable[[], Square]
    ) -> Self:
        s, (H, sizes, sigma) = self.scales, self._in_u(gram())
        face = self._face(s * x, -gradient / s, sigma)
        error = sum(face.residual(s * x, gradient / s, sizes, sigma))
        # The optimum need not be unique. Weights are left out, or separation would pass for that.
        G = self.unweighted_gram() / s / s[:, None]
        G *= jnp.sum(diagonal(H) * s**2) / jnp.sum(diagonal(G) * s**2)
        independent = ldl(jax.lax.stop_gradient(face.reduced(G)), epsilon(x) ** 0.6).kept
        return replace(
            self,
            hessian=face.curvature * s * s[:, None],
            free=face.free & (independent | ~self.penalised),
            tangent=face.tangent * s / s[:, None],
            steps=jnp.where(self.penalised, sigma / s**2, 0),
            subgradient=face.subgradient * s,
            error=jnp.where(self._agrees(x, face, sigma), error, jnp.inf),
        )

    def _agrees(self, x: Coefficients, face: _Face, sigma: Scalar) -> Bool[Array, ""]:
        """Whether the subgradient from prox is one of the value's, along the ray through β."""
        coef, eps = jnp.where(self.penalised, face.point, apply(self.T, x)), epsilon(x)
        near = jax.vmap(self._feasible)(jnp.stack([coef * (1 + a * eps**0.25) for a in (1, -1)]))
        value, linear = self._value(coef), (near - coef) * face.subgradient
        slack = 0.02 * jnp.sum(jnp.abs(linear), axis=1) + 100 * eps * jnp.abs(value)
        slack += 100 * eps * jnp.sum(jnp.abs(coef * face.subgradient) + coef**2 / sigma * eps**0.25)
        return jnp.all(jax.vmap(self._value)(near) - value >= jnp.sum(linear, axis=1) - slack)

    def residual(self, gradient: Coefficients) -> Coefficients:
        return gradient + self.subgradient

    def slope(self, x: Coefficients, gradient: Coefficients, step: Coefficients) -> Scalar:
        """It is not known, so a step too short for the loss to judge is taken."""
        return jnp.zeros((), x.dtype)

    def is_smooth_along(self, x: Coefficients, step: Coefficients) -> Flag:
        return False

    def has_errors(self) -> Flag:
        return False

    @property
    def pinned(self) -> Bool[Array, " p"]:
        return self.penalised

    def pinned_part(self, coef: Coefficients) -> Coefficients:
        return jnp.where(self.penalised, coef / self.scales, 0)

    def largest_multiple(
        self, x: Coefficients, gradient: Coefficients, gram: Callable[[], Square]
    ) -> Scalar:
        """The least beyond which prox no longer changes or, if it always does, changes by 3%."""
        sigma, eps = self._in_u(gram())[2], epsilon(x)
        v = self.scales * x - sigma * gradient / self.scales
        limit = self._prox(v, sigma / eps**2)
        whole = jnp.max(jnp.abs(self._feasible(v) - limit))

        def least(share: Scalar) -> Scalar:
            def bisect(k: Array, log: Scalar) -> Scalar:
                left = jnp.max(jnp.abs(self._prox(v, sigma * jnp.exp(log)) - limit))
                return log + jnp.where(left > share * whole, -1, 1) * jnp.log(eps) * 0.5**k

            return jnp.exp(jax.lax.fori_loop(0, 32, bisect, jnp.zeros_like(whole)))

        sharp, blunt, rough = jax.vmap(least)(jnp.array([eps**0.6, 30 * eps**0.6, 0.03], x.dtype))
        return jnp.where(sharp < 2 * blunt, sharp * (1 + 1e-6 + 10 * eps**0.6), rough) * (whole > 0)
