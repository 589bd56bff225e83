"""The inverse of a weighted Gram matrix, with a verdict on how far it can be trusted."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.compiling import permissive
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.products import dot, gram
from jaxglm.numerics.special import epsilon


def _information(Qt: Array, w: Array, extra: Array | None) -> Array:
    return gram(Qt, w) if extra is None else gram(Qt, w) + extra


@partial(jax.custom_jvp, nondiff_argnums=(4,))
@permissive()
def inverse_gram(
    Qt: Float[Array, "p n"],
    w: Float[Array, " n"],
    extra: Float[Array, "p p"] | None,
    aliased: Bool[Array, " p"],
    refine: bool,
) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
    """(Qᵀ diag(w) Q + extra)⁻¹ over the columns not aliased, and whether it is accurate.

    Weights of very different sizes make the matrix ill conditioned in any fixed basis. With
    `refine`, such a matrix is formed again in the basis that its first factorisation suggests,
    which halves the digits lost. Without, it is only reported.
    """
    eps = epsilon(Qt)
    limit = 1e6 if eps < 1e-10 else 500.0

    def invert(G: Array) -> tuple[Array, Array, Array]:
        done = ldl(G, 4 * eps)
        inverse = done.inverse()
        good = jnp.all(aliased | (done.kept & (diagonal(G) * diagonal(inverse) < limit)))
        return inverse, done.lower.T, good

    def again(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, T, _ = state
        rotated = None if extra is None else dot(T.T, dot(extra, T))
        inverse, upper, good = invert(_information(dot(T.T, Qt), w, rotated))
        return count + 1, dot(T, dot(inverse, T.T)), dot(T, upper), good

    G = _information(Qt, w, extra)
    inverse, T, good = invert(G)
    if refine:
        state = (jnp.int32(0), inverse, T, good)
        _, inverse, _, good = jax.lax.while_loop(lambda s: ~s[3] & (s[0] < 2), again, state)
        return inverse, good & (
            jnp.max(diagonal(G) * diagonal(inverse)) < (limit / 10) ** 2 * limit
        )
    # In a basis made for more rows than these, a column can be rounding error on all of them.
    return inverse, good & (jnp.max(diagonal(G)) * jnp.max(diagonal(inverse)) < 0.01 / eps)


@inverse_gram.defjvp
def _inverse_gram_jvp(refine: bool, primals: tuple, tangents: tuple):
    inverse, good = inverse_gram(*primals, refine)
    _, change = jax.jvp(_information, primals[:3], tangents[:3])
    return (inverse, good), (-dot(inverse, dot(change, inverse)), jnp.zeros((), jax.dtypes.float0))


@jax.custom_jvp
@permissive()
def symmetric_inverse(H: Float[Array, "p p"]) -> tuple[Float[Array, "p p"], Float[Array, ""]]:
    """H⁻¹ and log det H, differentiably. The second is NaN unless H is positive definite."""
    done = ldl(H, 16 * epsilon(H))
    return done.inverse(), jnp.sum(jnp.log(jnp.where(done.kept, done.pivots, jnp.nan)))


@symmetric_inverse.defjvp
def _symmetric_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]):
    found = inverse, _ = symmetric_inverse(*primals)
    return found, (-dot(inverse, dot(tangents[0], inverse)), jnp.sum(inverse * tangents[0]))


def checked_inverse(
    H: Float[Array, "p p"], aliased: Bool[Array, " p"], borrowed: bool
) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
    """H⁻¹ over the columns not aliased, and whether it is good to six digits, or three in float32.

    In a `borrowed` basis, made for more rows, a column can be rounding error on all of these.
    """
    inverse, eps = symmetric_inverse(H)[0], epsilon(H)
    inflation = diagonal(H) * diagonal(inverse)
    good = jnp.all(aliased | ((inflation > 0.5) & (inflation < (1e10 if eps < 1e-10 else 1e4))))
    if borrowed:
        good &= jnp.max(diagonal(H)) * jnp.max(diagonal(inverse)) < 0.01 / eps
    return inverse, good


def general_inverse(J: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """J⁻¹, for a J that need not be symmetric. A column of zeros is passed over."""
    unused = jnp.all(J == 0, axis=0)
    with jax.default_matmul_precision("highest"):
        return jnp.where(unused, 0, jnp.linalg.inv(J + jnp.diag(unused.astype(J.dtype))))
