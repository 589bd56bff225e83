"""Matrix products, all at the highest precision: the default is TF32 on a GPU, bfloat16 on a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

# The most elements that the table of a shared design's column products may have.
_PACKED_LIMIT = 2**25


def dot(a: Array, b: Array) -> Array:
    """a @ b."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def _plain_gram(
    X: Float[Array, "n p"], w: Float[Array, "*models n"]
) -> Float[Array, "*models p p"]:
    return dot(X.T * w[..., None, :], X)


@custom_vmap
def _gram(X: Float[Array, "n p"], w: Float[Array, "*models n"]) -> Float[Array, "*models p p"]:
    n, p = X.shape
    models = w.size // max(n, 1)
    if 2 * models < p or n * p * p // 2 > max(_PACKED_LIMIT, models * n * p):
        return _plain_gram(X, w)
    rows, columns = np.triu_indices(p)
    position = np.zeros((p, p), np.int32)
    position[rows, columns] = position[columns, rows] = np.arange(rows.size)
    return dot(w, X[:, rows] * X[:, columns])[..., position]


@_gram.def_vmap
def _gram_vmap(size: int, batched: list[bool], X: Array, w: Array) -> tuple[Array, bool]:
    if not batched[0]:
        return _gram(X, w), True
    return jax.vmap(_plain_gram, (0, 0 if batched[1] else None))(X, w), True


@jax.custom_jvp
def gram(X: Float[Array, "n p"], w: Float[Array, " n"]) -> Float[Array, "p p"]:
    """Xᵀ diag(w) X.

    Under a `vmap` that shares X, every model's matrix comes from one large product: the weights
    times a table of the products of X's columns.
    """
    return _gram(X, w)


def _gram_in_design(dX: Array, _: Array, X: Array, w: Array) -> Array:
    half = dot(X.T * w, dX)
    return half + half.T


gram.defjvps(_gram_in_design, lambda dw, _, X, w: _plain_gram(X, dw))


def apply(M: Float[Array, "p p"] | Float[Array, " p"], v: Float[Array, " p"]) -> Float[Array, " p"]:
    """M v, for a small matrix or the diagonal of one."""
    return M * v if M.ndim == 1 else jnp.sum(M * v, axis=1)
