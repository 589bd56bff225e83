"""A well-conditioned basis for a design's columns, and the rank that falls out of finding it.

This is Cholesky QR, repeated: a round resolves columns down to about √eps of their size and leaves
the rest to the next. It needs only products, so it batches well and runs on a TPU, and a design
that is already well conditioned costs one Gram matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.elimination import diagonal, eliminate
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import epsilon

_ALIASED = 1e-11  # the relative residual under which a column depends on those before it
_INFLATION = 20.0  # the largest variance inflation factor that a finished basis may have
_ROUNDS = 12


class Basis(NamedTuple):
    """Q = X T, with columns far from dependent. Coefficients γ on Q are β = T γ on X."""

    Q: Float[Array, "n p"]
    T: Float[Array, "p p"] | Float[Array, " p"]
    """Upper triangular or only a diagonal, with zeros in the rows and columns of aliased terms."""
    aliased: Bool[Array, " p"]
    null: Float[Array, "p p"] | None
    """For each aliased column a vector v with X v = 0; zeros for the others."""
    reach: Float[Array, " p"]
    """The largest absolute value in each column of Q."""
    sound: Bool[Array, ""]
    """Whether the rounds came to an end."""


class _Round(NamedTuple):
    count: Array
    T: Array
    aliased: Array
    upper: Array
    sound: Array


def reciprocal_scale(size: Array) -> Array:
    """A power of two near 1 / size, or 1 for a size of 0. Scaling by it does not round."""
    info = jnp.finfo(size.dtype)
    integer = jnp.dtype(f"int{info.bits}")
    exponent = jax.lax.bitcast_convert_type(jnp.where(size > 0, size, 1), integer) >> info.nmant
    flipped = jnp.maximum(2 * (info.maxexp - 1) - exponent, 1)
    return jax.lax.bitcast_convert_type(flipped << info.nmant, size.dtype)


def orthogonalise(X: Float[Array, "n p"]) -> Basis:
    """Find a basis for X. Of a dependent set of columns, the last is the aliased one."""
    eps, identity = epsilon(X), jnp.eye(X.shape[1], dtype=X.dtype)
    scale = reciprocal_scale(jnp.max(jnp.abs(X), axis=0))
    scaled = X * scale
    first = dot(scaled.T, scaled)
    sizes = jnp.sqrt(diagonal(first))

    def examine(count: Array, T: Array, G: Array, known: Array) -> _Round:
        squares = diagonal(G)
        rounding = 4 * eps * jnp.sum(jnp.abs(T) * sizes[:, None], axis=0)
        aliased = known | (
            jnp.sqrt(squares) <= jnp.maximum(_ALIASED * sizes * diagonal(T), rounding)
        )
        done = eliminate(G, jnp.where(aliased, 2, 1000 * eps).astype(X.dtype))
        inflation = squares * jnp.sum(
            done.lower**2 * jnp.where(aliased, 0, done.reciprocals)[:, None], axis=0
        )
        # One more round after a new alias takes it out of the later columns, and sharpens `null`.
        sound = jnp.all(jnp.where(aliased, known, inflation < _INFLATION))
        return _Round(count, T, aliased, done.lower.T, sound)

    def another(state: _Round) -> _Round:
        T = jnp.where(state.aliased[:, None], identity, dot(state.T, state.upper))
        Q = dot(scaled, T)
        return examine(state.count + 1, T, dot(Q.T, Q), state.aliased)

    start = examine(jnp.int32(0), identity, first, sizes == 0)
    end = jax.lax.while_loop(lambda state: ~state.sound & (state.count < _ROUNDS), another, start)

    T = jnp.where(end.aliased, 0, end.T)
    Q = dot(scaled, T)
    reach = jnp.max(jnp.abs(Q), axis=0)
    rescale = reciprocal_scale(reach)
    parts = jnp.abs(end.T) * sizes[:, None]
    real = (parts > eps**0.6 * jnp.max(parts, axis=0)) | (identity == 1)
    null = jnp.where(end.aliased & real, end.T, 0) * scale[:, None]
    return Basis(
        Q * rescale, T * scale[:, None] * rescale, end.aliased, null, reach * rescale, end.sound
    )


def rescale_only(X: Float[Array, "n p"], extra: Float[Array, " p"] | float = 0.0) -> Basis:
    """A basis with no p × p array: the columns scaled, with `extra` added to their squares.

    Only a column of zeros is seen to be aliased.
    """
    reach = jnp.max(jnp.abs(X), axis=0)
    scale = reciprocal_scale(reach)
    sizes = jnp.sqrt(jnp.mean((X * scale) ** 2, axis=0) + extra * scale**2 / len(X))
    T = jnp.where(sizes > 0, scale * reciprocal_scale(sizes), 0)
    return Basis(X * T, T, sizes == 0, None, reach * T, jnp.array(True))
