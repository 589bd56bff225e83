"""How far the fit follows each row, or each cluster, and how to undo that in its score."""

from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.designs.base import Weights
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Predictors
from jaxglm.numerics.special import epsilon

Squares = Float[Array, "groups p p"]
RowMatrices = Float[Array, "m m n"]


class Leverage(NamedTuple):
    """Each row's block of the hat matrix. For a scalar η it is 1 × 1."""

    hat: RowMatrices
    """W S: the row's curvature, times the covariance of its η at φ = 1."""
    inverse_root: RowMatrices
    """(I − W S)^−½. Applied twice, it gives the score that the row would have if left out."""
    exact: RowMatrices
    """The projection on the eigenvalues of 1, along which the row is fitted whatever its y is.
    There `inverse_root` is the identity."""

    @staticmethod
    def of(w: Weights, covariances: Weights) -> "Leverage":
        hat = jnp.sum(as_matrices(w)[:, :, None] * as_matrices(covariances), axis=1)
        if len(hat) == 1:
            exact = 1 - hat < epsilon(hat) ** 0.6
            return Leverage(hat, jnp.where(exact, 1, 1 - hat) ** -0.5, exact.astype(hat.dtype))
        F, exact = inverse_roots(jnp.moveaxis(hat, -1, 0))
        return Leverage(hat, *(jnp.moveaxis(a, 0, -1) for a in (F - dot(F, exact) + exact, exact)))


def as_matrices(w: Weights) -> RowMatrices:
    return w if w.ndim == 3 else w[None, None]


def row_products(matrices: Weights, vectors: Predictors) -> Predictors:
    """Each row's matrix times its vector."""
    return jnp.sum(as_matrices(matrices) * jnp.atleast_2d(vectors), axis=1).reshape(vectors.shape)


def inverse_roots(B: Squares) -> tuple[Squares, Squares]:
    """(I − B)^−½, and the projection on B's eigenvalues of 1, where the root is merely large.

    It is the Newton–Schulz iteration, which needs only products, on (1 + δ) I − B.
    """
    eps, identity = epsilon(B), jnp.broadcast_to(jnp.eye(B.shape[-1], dtype=B.dtype), B.shape)
    shift = eps**0.5
    # It needs eigenvalues below 3, which a loss that is not convex could exceed.
    radius = jnp.sqrt(jnp.abs(jnp.sum(B * B.mT, axis=(1, 2), keepdims=True)))
    scale = jax.lax.stop_gradient(jnp.maximum((1 + radius) / 2, 1))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        root, inverse, _ = state
        residual = identity - dot(inverse, root)
        factor, size = identity + residual / 2, jnp.nanmax(jnp.abs(jax.lax.stop_gradient(residual)))
        return dot(root, factor), dot(factor, inverse), size

    start = (((1 + shift) * identity - B) / scale, identity, jnp.ones((), B.dtype))
    _, F, _ = eqxi.while_loop(
        lambda state: state[2] > eps**0.35, step, start, max_steps=32, kind="bounded", base=32
    )
    F /= jnp.sqrt(scale)
    # δ F² is near 1 on those eigenvalues and near δ on the others, where it takes the shift out.
    near = shift * dot(F, F)
    alone = jax.lax.stop_gradient(near)
    singular = jnp.trace(alone, axis1=1, axis2=2) > 0.25
    for _ in range(2):
        alone = dot(alone, alone)
    return F + dot(F, near) / 2, jnp.where(singular[:, None, None], alone, 0)
