"""The inverse of a weighted Gram matrix, with a verdict on how far it can be trusted."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.compiling import permissive
from jaxglm.numerics.ldl import LDL, diagonal, ldl
from jaxglm.numerics.products import dot, gram, rotated_gram, small_dot
from jaxglm.numerics.special import epsilon, where


def _information(Qt: Array, w: Array, extra: Array | None) -> Array:
    return gram(Qt, w) if extra is None else gram(Qt, w) + extra


def _is_resolved(H: Float[Array, "p p"], inverse: Float[Array, "p p"]) -> Bool[Array, ""]:
    """In a basis made for more rows than H sums over, a column can be mere rounding error."""
    return jnp.max(diagonal(H)) * jnp.max(diagonal(inverse)) < 0.01 / epsilon(H)


@partial(jax.custom_jvp, nondiff_argnums=(4,))
@permissive()
def inverse_gram(
    Qt: Float[Array, "p n"],
    w: Float[Array, " n"],
    extra: Float[Array, "p p"] | None,
    aliased: Bool[Array, " p"],
    refine: bool,
) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
    """`refined_inverse` of Qᵀ diag(w) Q + extra, differentiably."""
    return refined_inverse(gram(Qt, w), partial(rotated_gram, Qt, w), extra, aliased, refine)


def refined_inverse(
    G: Float[Array, "p p"],
    rotated: Callable[[Float[Array, "p p"]], Float[Array, "p p"]],
    extra: Float[Array, "p p"] | None,
    aliased: Bool[Array, " p"],
    refine: bool,
) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
    """(G + extra)⁻¹ over the columns not aliased, and whether it is accurate.

    Weights of very different sizes make a Gram matrix ill conditioned in any fixed basis. With
    `refine`, such a matrix is formed again, as M G Mᵀ from the rows, in the basis that its first
    factorisation suggests. That halves the digits lost. Without, it is only reported.
    """
    eps = epsilon(G)
    limit = 1e6 if eps < 1e-10 else 500.0

    def invert(G: Array) -> tuple[Array, LDL, Array]:
        factors = ldl(G, 4 * eps)
        inverse = factors.inverse()
        good = jnp.all(aliased | (factors.kept & (diagonal(G * inverse) < limit)))
        return inverse, factors, good

    def again(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, Tt, _ = state
        T = Tt.T
        H = rotated(Tt) if extra is None else rotated(Tt) + dot(Tt, dot(extra, T))
        inverse, factors, good = invert(H)
        return count + 1, small_dot(T, small_dot(inverse, Tt)), small_dot(factors.lower, Tt), good

    G = G if extra is None else G + extra
    inverse, factors, good = invert(G)
    if not refine:
        return inverse, good & _is_resolved(G, inverse)
    state = (jnp.int32(0), inverse, factors.lower, good)
    _, inverse, _, good = jax.lax.while_loop(lambda s: ~s[3] & (s[0] < 2), again, state)
    return inverse, good & (jnp.max(diagonal(G * inverse)) < (limit / 10) ** 2 * limit)


@inverse_gram.defjvp
def _inverse_gram_jvp(refine: bool, primals: tuple, tangents: tuple):
    inverse, good = inverse_gram(*primals, refine)
    _, change = jax.jvp(_information, primals[:3], tangents[:3])
    return (inverse, good), (-dot(inverse, dot(change, inverse)), jnp.zeros((), jax.dtypes.float0))


@jax.custom_jvp
@permissive()
def symmetric_inverse(H: Float[Array, "p p"]) -> tuple[Float[Array, "p p"], Float[Array, ""]]:
    """H⁻¹ and log det H, differentiably. The second is NaN unless H is positive definite."""
    factors = ldl(H, 16 * epsilon(H))
    return factors.inverse(), jnp.sum(jnp.log(where(factors.kept, factors.pivots, jnp.nan)))


@symmetric_inverse.defjvp
def _symmetric_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]):
    result = inverse, _ = symmetric_inverse(*primals)
    return result, (-dot(inverse, dot(tangents[0], inverse)), jnp.sum(inverse * tangents[0]))


def checked_inverse(
    H: Float[Array, "p p"], aliased: Bool[Array, " p"], borrowed: bool
) -> tuple[Float[Array, "p p"], Bool[Array, ""]]:
    """H⁻¹ over the columns not aliased, and whether it is good to six digits, or three in float32.

    A `borrowed` basis is one that was made for more rows than H sums over.
    """
    inverse, eps = symmetric_inverse(H)[0], epsilon(H)
    inflation = diagonal(H) * diagonal(inverse)
    good = jnp.all(aliased | ((inflation > 0.5) & (inflation < (1e10 if eps < 1e-10 else 1e4))))
    return inverse, (good & _is_resolved(H, inverse)) if borrowed else good


def general_inverse(J: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """J⁻¹, for a J that need not be symmetric. A column of zeros is skipped."""
    unused = jnp.all(J == 0, axis=0)
    with jax.default_matmul_precision("highest"):
        return where(unused, 0, jnp.linalg.inv(J + jnp.diag(unused.astype(J.dtype))))
