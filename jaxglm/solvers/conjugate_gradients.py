"""A linear solve from products alone, for designs too wide for a p × p Hessian."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxglm.numerics.shapes import Coefficients


def conjugate_gradients(
    product: Callable[[Coefficients], Coefficients],
    diagonal: Coefficients,
    b: Coefficients,
    tolerance: float,
    limit: int | None,
) -> Coefficients:
    """H⁻¹ b for a symmetric H, with Jacobi's preconditioner. It is differentiable."""

    def solve(_: Callable, b: Coefficients) -> Coefficients:
        # Scaled here, inside the linear solve, so that no square under- or overflows.
        size = jnp.max(jnp.abs(b))
        size, jacobi = jnp.where(size > 0, size, 1), jnp.where(diagonal > 0, 1 / diagonal, 0)
        most = limit or 10 * len(b) + 100
        x, __ = jax.scipy.sparse.linalg.cg(
            product, b / size, tol=tolerance, maxiter=most, M=lambda v: jacobi * v
        )
        return x * size

    return jax.lax.custom_linear_solve(product, b, solve, symmetric=True)
