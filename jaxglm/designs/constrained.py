"""Designs whose coefficients reach another design through a small linear map."""

import abc
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxglm.designs.base import Design, Weights
from jaxglm.numerics.ldl import back_substitute, diagonal, ldl
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Coefficients, Predictors, Rows, Scalar, Square, Vector
from jaxglm.numerics.special import epsilon, where


class Mapped(Design):
    """Q = Q_inner M."""

    inner: Design

    @abc.abstractmethod
    def _forward(self, x: Coefficients) -> Coefficients:
        """M x."""

    @abc.abstractmethod
    def _backward(self, v: Array) -> Array:
        """Mᵀ v, on the last axis."""

    def mv(self, x: Coefficients) -> Predictors:
        return self.inner.mv(self._forward(x))

    def rmv(self, score: Predictors) -> Coefficients:
        return self._backward(self.inner.rmv(score))

    def gram(self, w: Weights) -> Square:
        return self._backward(self._backward(self.inner.gram(w)).T)

    def row_gradients(self, score: Predictors) -> Float[Array, "p n"]:
        return self._backward(self.inner.row_gradients(score).T).T

    def weigh(self, w: Weights, linear: Predictors) -> Predictors:
        return self.inner.weigh(w, linear)

    def mass(self, w: Weights) -> Scalar:
        return self.inner.mass(w)

    def astype(self, dtype: DTypeLike) -> Self:
        return replace(super().astype(dtype), inner=self.inner.astype(dtype))

    def every(self, stride: int) -> Self:
        return replace(super().every(stride), inner=self.inner.every(stride))


class Masked(Mapped):
    """The coefficients that `basis` marks as aliased have no effect, though their columns would."""

    def _forward(self, x: Coefficients) -> Coefficients:
        return where(self.basis.aliased, 0, x)

    def _backward(self, v: Array) -> Array:
        return where(self.basis.aliased, 0, v)

    def reach(self, step: Coefficients) -> Scalar:
        return self.inner.reach(step)

    def bound_rmv(self, sizes: Predictors) -> Scalar | Coefficients:
        return self.inner.bound_rmv(sizes)


def identified(
    design: Design, null: Float[Array, "m m"], unit: Vector, weight: Rows, penalty: Square | None
) -> Masked:
    """The design without the coefficients that move η only along the columns of `null`, which
    change no row's loss, and that the Hessian of a `penalty` does not determine."""
    fixed, P, weight = jax.lax.stop_gradient((design.basis, penalty, weight))
    scale = jnp.ones_like(fixed.reach) if fixed.scale is None else fixed.scale

    def find(state: tuple[Array, ...]) -> tuple[Array, ...]:
        v, eps = where(state[0], null / unit[:, None], 0), epsilon(null)
        rest = jnp.eye(len(v), dtype=v.dtype) - dot(v, dot(ldl(dot(v.T, v), eps).inverse(), v.T))
        rest = where(jnp.abs(rest) > eps**0.6, rest, 0) / unit / unit[:, None]
        H = replace(design, basis=fixed).gram(rest[..., None] * (weight > 0))
        if P is not None:
            # However weak a penalty is, it determines what it sees.
            H += P * jnp.max(diagonal(H)) / jnp.maximum(jnp.max(diagonal(P)), 1e-30)
        factors = ldl(H, eps**0.6)
        lost = ~factors.kept & ~fixed.aliased
        directions = dot(fixed.T, where(lost, factors.lower.T, 0))
        # Each direction is made to move one lost coefficient, and then used to hold that at 0.
        solve = jax.vmap(back_substitute, (None, 1), 1)
        directions = dot(
            directions, solve(directions * lost[:, None], jnp.diag(lost).astype(v.dtype))
        )
        T = where(lost | lost[:, None], 0, fixed.T - dot(directions, fixed.T))
        parts = jnp.abs(directions) / scale[:, None]
        return ~state[0], lost, T, where(parts > eps**0.6 * parts.max(axis=0), directions, 0)

    # A loop, so that a family with no redundancy skips it under `vmap` too.
    state = (jnp.any(null != 0), jnp.zeros_like(fixed.aliased), fixed.T, jnp.zeros_like(fixed.T))
    _, lost, T, directions = jax.lax.while_loop(lambda state: state[0], find, state)
    directions = None if fixed.null is None else fixed.null + directions
    return Masked(design.basis._replace(T=T, aliased=fixed.aliased | lost, null=directions), design)


class Symmetric(Mapped):
    """Multinomial logits with coefficients for class 0 too, so that a penalty treats all alike.

    They are a (p, classes) matrix, and the logits come from its differences. In a column that is
    not penalised, that of class 0 is aliased.
    """

    classes: int

    @staticmethod
    def of(inner: Design, penalised: Bool[Array, " p"]) -> "Symmetric":
        basis, p = inner.basis, len(penalised)
        m = len(basis.T) // p
        reference = ~penalised[:, None] & (np.arange(m + 1) == 0)
        aliased = (basis.aliased[::m, None] | reference).ravel()
        differences = jnp.asarray(np.c_[-np.ones(m), np.eye(m)], basis.T.dtype)
        T = where(aliased, 0, jnp.kron(basis.T[::m, ::m], differences))
        reach, squares = (jnp.repeat(a[::m], m + 1) for a in (basis.reach, basis.squares))
        return Symmetric(
            basis._replace(T=T, aliased=aliased, reach=reach, squares=squares), inner, m + 1
        )

    def _forward(self, x: Coefficients) -> Coefficients:
        x = where(self.basis.aliased, 0, x).reshape(-1, self.classes)
        return (x[:, 1:] - x[:, :1]).ravel()

    def _backward(self, v: Array) -> Array:
        v = v.reshape(*v.shape[:-1], -1, self.classes - 1)
        v = jnp.concatenate([-jnp.sum(v, axis=-1, keepdims=True), v], axis=-1)
        return where(self.basis.aliased, 0, v.reshape(*v.shape[:-2], -1))

    @property
    def aliased(self) -> Bool[Array, " p"]:
        return self.basis.aliased.reshape(-1, self.classes)[:, 1:].ravel()

    def reach(self, step: Coefficients) -> Scalar:
        moves = (self.basis.reach * jnp.abs(step)).reshape(-1, self.classes)
        return 2 * jnp.max(jnp.sum(moves, axis=0))

    def bound_rmv(self, sizes: Predictors) -> Scalar | Coefficients:
        return jnp.max(self.inner.bound_rmv(sizes))

    @property
    def scales(self) -> Coefficients:
        """For each coefficient, the diagonal element of its column in X's basis."""
        return jnp.repeat(diagonal(self.inner.basis.T)[:: self.classes - 1], self.classes)

    def centred(self, coef: Coefficients) -> Coefficients:
        """The user's coefficients for all the classes, with each column's median at 0."""
        whole = jnp.pad(coef.reshape(-1, self.classes - 1), ((0, 0), (1, 0)))
        return (whole - jnp.sort(whole, axis=1)[:, (self.classes - 1) // 2, None]).ravel()
