"""`gls`: generalized least squares, as ordinary least squares on whitened rows."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from jaxglm.families.continuous import Normal
from jaxglm.fit import fit_problem
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.precision import as_floats, numpy_in_numpy_out
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.result import Fit
from jaxglm.runtime.arguments import in_memory, resolve
from jaxglm.runtime.arrays import as_numbers, concrete
from jaxglm.runtime.failures import raise_first


def gls(
    X: ArrayLike,
    y: ArrayLike,
    V: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "ml"] | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Generalized least squares, for Cov(y) = σ² V with V known. `dispersion` is σ².

        fit = jg.gls(X, y, 0.7 ** abs(time - time[:, None]))

    Raises:
        ValueError: outside a JAX transform, unless V is symmetric and positive definite. Under
            one, such a fit is `INVALID`.
    """
    problem = resolve(X, y, Normal(), offset=offset, dispersion=dispersion)
    matrix = as_numbers("V", V)
    problem = in_memory(problem)
    n = len(problem.X) if problem.X.ndim else 0
    shapes = [a.shape for a in (problem.y, problem.y if problem.offset is None else problem.offset)]
    if problem.X.ndim != 2 or matrix.shape != (n, n) or shapes != [(n,), (n,)]:
        raise ValueError(
            "X, y, any offset and V must have shapes (n, p), (n,), (n,) and (n, n); "
            f"got {problem.X.shape}, {shapes[0]}, {shapes[1]} and {matrix.shape}."
        )
    white = _whiten(problem.X, problem.y, problem.offset, matrix)
    if concrete(white.y) is not None:
        if not white.symmetric:
            raise ValueError("V must be finite and symmetric.")
        if not white.definite:
            raise ValueError(
                "V must be positive definite, but it has a zero or negative eigenvalue: "
                "some combination of the rows would have no variance."
            )
        faults = {k: ~np.isfinite(a).reshape(n, -1).all(1) for k, a in problem.rows.items()}
        raise_first(problem, white.y.dtype, faults)
    fit = fit_problem(problem._replace(X=white.X, y=white.y, offset=None), dtype)
    half = white.half_log_det.astype(fit.aic.dtype)
    return eqx.tree_at(
        lambda fit: (fit.log_likelihood, fit.aic),
        fit,
        (fit.log_likelihood - half, fit.aic + 2 * half),
    )


class Whitened(NamedTuple):
    """L⁻¹ X and L⁻¹ (y − offset), for V = L Lᵀ. If anything is invalid, y is NaN."""

    X: Float[Array, "n p"]
    y: Rows
    half_log_det: Scalar
    symmetric: Bool[Array, ""]
    definite: Bool[Array, ""]


@numpy_in_numpy_out
@jit
def _whiten(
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
