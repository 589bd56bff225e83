"""Generalized least squares, as ordinary least squares on whitened rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.compiling import jit
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.precision import as_floats
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon


class Whitened(NamedTuple):
    """L⁻¹ X and L⁻¹ (y − offset), for V = L Lᵀ. If anything is invalid, y is NaN."""

    X: Float[Array, "n p"]
    y: Rows
    half_log_det: Scalar
    symmetric: Bool[Array, ""]
    definite: Bool[Array, ""]


@jit
def whiten(
    X: Float[Array, "n p"], y: Rows, offset: Rows | None, V: Float[Array, "n n"]
) -> Whitened:
    X, y, offset, V = as_floats(X, y, 0.0 if offset is None else offset, V)
    data, fixed, eps = jnp.column_stack([X, y - offset]), jax.lax.stop_gradient(V), epsilon(V)
    sizes = jnp.sqrt(jnp.abs(diagonal(fixed)))
    symmetric = jnp.all(jnp.abs(fixed - fixed.T) <= max(1e-7, 100 * eps) * sizes * sizes[:, None])
    with jax.default_matmul_precision("highest"):
        # The first factor only decides, so that no NaN enters the derivatives of the second.
        definite = jnp.all(
            diagonal(jnp.linalg.cholesky(fixed)) > (8 * eps * len(V) ** 0.5) ** 0.5 * sizes
        )
        L = jnp.linalg.cholesky(jnp.where(symmetric & definite, V, jnp.eye(len(V), dtype=V.dtype)))
        finite = jnp.isfinite(data)
        white = jax.scipy.linalg.solve_triangular(L, jnp.where(finite, data, 0), lower=True)
    valid = symmetric & definite & jnp.all(finite)
    half = jnp.where(valid, jnp.sum(jnp.log(diagonal(L))), 0)
    return Whitened(
        white[:, :-1], jnp.where(valid, white[:, -1], jnp.nan), half, symmetric, definite
    )
