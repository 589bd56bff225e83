"""A well-conditioned basis for a design's columns, and the rank that falls out of finding it.

This is Cholesky QR, repeated: a round resolves columns down to about √eps of their size and leaves
the rest to the next. It needs only products, so it batches well and runs on a TPU, and a design
that is already well conditioned costs one Gram matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.products import dot, inner_products
from jaxglm.numerics.special import epsilon

ALIASED = 1e-11  # the relative residual under which a column depends on those before it
_INFLATION = 20.0  # the largest variance inflation factor that a finished basis may have
_ROUNDS = 12
_CANCELLATION = 32.0  # the most by which X T may magnify rounding before it is formed with care


class Basis(NamedTuple):
    """Q = X T, with columns far from dependent. Coefficients γ on Q are β = T γ on X."""

    Qt: Float[Array, "p n"]
    """Q, transposed."""
    T: Float[Array, "p p"] | Float[Array, " p"]
    """Upper triangular or only a diagonal, with zeros in the rows and columns of aliased terms."""
    aliased: Bool[Array, " p"]
    null: Float[Array, "p p"] | None
    """For each aliased column a vector v with X v = 0; zeros for the others."""
    reach: Float[Array, " p"]
    """The largest absolute value in each column of Q."""
    sound: Bool[Array, ""]
    """Whether the rounds came to an end."""
    squares: Float[Array, " p"]
    """The mean square of each column of Q."""
    scale: Float[Array, " p"] | None = None
    """Given with `null`: about the reciprocal of the largest absolute value in each column of X."""

    def first_rows(self, n: int) -> "Basis":
        return self._replace(Qt=self.Qt[:, :n])

    def rounding(self) -> Float[Array, ""] | float:
        """About the greatest rounding error in Q, whose elements are of size 1."""
        if self.scale is None:
            return epsilon(self.T)
        terms = jnp.max(jnp.sum(jnp.abs(self.T) / self.scale[:, None], axis=0))
        careful = terms / 2.0 ** _leading_bits(self.T)
        return epsilon(self.T) * jnp.maximum(jnp.clip(terms, 1, _CANCELLATION), careful)


class _Round(NamedTuple):
    number: Array
    T: Array
    Qt: Array
    reach: Array
    squares: Array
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


def _leading_bits(like: Float[Array, "p p"]) -> int:
    """How many bits two factors may have, for a sum of p products to be exact."""
    return (jnp.finfo(like.dtype).nmant - 1 - (len(like) - 1).bit_length()) // 2


def _combine(T: Float[Array, "p p"], Xt: Float[Array, "p n"]) -> tuple[Array, Array, Array]:
    """(X T)ᵀ for an X below 2; its rows' largest values; and its rounding, over a plain product's.

    Where the terms cancel, as for a year and its square, each factor is split into leading bits,
    whose product is exact, and a remainder.
    """
    grid = 2.0 ** _leading_bits(T)

    def carefully(state: tuple[Array, ...]) -> tuple[Array, ...]:
        scale = reciprocal_scale(jnp.max(jnp.abs(T), axis=0)) * grid
        # Xt goes through the loop's state, or XLA would lift the body out of the loop.
        rows = jnp.where(state[0], Xt, 0)
        top, lead = jnp.round(T * scale) / scale, jnp.round(rows * grid) / grid
        Qt = dot(top.T, lead) + (dot(top.T, rows - lead) + dot((T - top).T, rows))
        return ~state[0], Qt, jnp.max(jnp.abs(Qt), axis=1)

    Qt = dot(T.T, Xt)
    reach = jnp.max(jnp.abs(Qt), axis=1)
    cancels = jnp.any(jnp.sum(jnp.abs(T), axis=0) > _CANCELLATION * jnp.where(reach > 0, reach, 2))
    # A loop, because under `vmap` a loop that no model enters is skipped and a branch is not.
    _, Qt, reach = jax.lax.while_loop(lambda state: state[0], carefully, (cancels, Qt, reach))
    return Qt, reach, jnp.where(cancels, 1 / grid, 1).astype(T.dtype)


@jax.jit
def orthogonalise(X: Float[Array, "n p"]) -> Basis:
    """Find a basis for X. Of a dependent set of columns, the last is the aliased one."""
    eps, identity = epsilon(X), jnp.eye(X.shape[1], dtype=X.dtype)
    # The barrier makes XLA transpose X once, and not read it across its rows ever after.
    Xt = jax.lax.optimization_barrier(X.T.reshape(-1)).reshape(X.shape[::-1])
    reach = jnp.max(jnp.abs(Xt), axis=1)
    scale = reciprocal_scale(reach)
    scaled = Xt * scale[:, None]
    # Single precision is enough to show that a design is well conditioned as it stands.
    first = inner_products(scaled.astype(jnp.float32)).astype(X.dtype)
    sizes = jnp.sqrt(diagonal(first))

    def examine(state: _Round, G: Array, precision: float, errors: Array) -> _Round:
        # A known alias is judged again, since what was taken out of it may have been another.
        squares, known = diagonal(G), state.aliased
        size = jnp.sqrt(squares) / jnp.where(known, 4, 1)
        coarse, fine = (
            jnp.maximum(ALIASED * sizes, 4 * eps * jnp.sum(jnp.abs(state.T.T) * a, axis=1))
            for a in (sizes, errors)
        )
        # T's own rounding leaves some of the earlier columns in a small one: its pivot decides.
        small, nothing = size <= coarse, size <= fine
        floor = jnp.maximum((fine / size) ** 2, jnp.where(known, 0.04, 0.01))
        floor = jnp.where(small, floor, 1000 * precision)
        done = ldl(G, jnp.where(nothing, 2, floor).astype(X.dtype))
        aliased = nothing | (small & ~done.kept)
        reciprocals = jnp.where(aliased, 0, done.reciprocals)
        inflation = squares * jnp.sum(done.lower**2 * reciprocals[:, None], axis=0)
        # One more round after a new alias takes it out of the later columns, and sharpens `null`.
        sound = jnp.all(jnp.where(aliased, known, ~known & (inflation < _INFLATION)))
        return state._replace(squares=squares, aliased=aliased, upper=done.lower.T, sound=sound)

    def rescaling(state: _Round) -> Array:
        return jnp.where(state.aliased, 0, reciprocal_scale(state.reach))

    def another(state: _Round) -> _Round:
        T = jnp.where(state.aliased[:, None], identity, dot(state.T, state.upper))
        Qt, reach, gain = _combine(T, scaled)
        # Whole numbers were stored exactly, and others were rounded.
        whole = jnp.all((Xt == jnp.round(Xt)) & (jnp.abs(Xt) < 1 / eps), axis=1)
        state = state._replace(number=state.number + 1, T=T, reach=reach)
        state = examine(state, inner_products(Qt), eps, sizes * jnp.where(whole, gain, 1))
        return state._replace(Qt=Qt * rescaling(state)[:, None])

    start = _Round(
        jnp.int32(0), identity, scaled, reach * scale, sizes, sizes == 0, identity, jnp.array(False)
    )
    end = jax.lax.while_loop(
        lambda state: ~state.sound & (state.number < _ROUNDS),
        another,
        examine(start, first, 2.0**-23, sizes),
    )
    rescale = rescaling(end)
    parts = jnp.abs(end.T) * sizes[:, None]
    real = (parts > eps**0.6 * jnp.max(parts, axis=0)) | (identity == 1)
    return Basis(
        Qt=end.Qt,
        T=end.T * scale[:, None] * rescale,
        aliased=end.aliased,
        null=jnp.where(end.aliased & real, end.T, 0) * scale[:, None],
        reach=end.reach * rescale,
        sound=end.sound,
        squares=end.squares * rescale**2 / len(X),
        scale=scale,
    )


def partly_orthogonalise(X: Float[Array, "n p"], kept: Bool[Array, " p"]) -> Basis:
    """A basis in which each column that is `kept` has a coefficient of its own, but for a scale.

    The others are orthogonalised, and taken out of those. A kept column of which nothing is then
    left is aliased.
    """
    free, Xt = orthogonalise(jnp.where(kept, 0, X)), jnp.where(kept, X, 0).T
    inverse = ldl(inner_products(free.Qt), 4 * epsilon(X)).inverse()
    C = dot(inverse, dot(free.Qt, Xt.T))
    left = Xt - dot(C.T, free.Qt)
    reach, size = (jnp.max(jnp.abs(a), axis=1) for a in (left, Xt))
    real = reach > max(ALIASED, 100 * epsilon(X)) * size
    scale = jnp.where(real, reciprocal_scale(reach), 0)
    left *= scale[:, None]
    return Basis(
        Qt=free.Qt + left,
        T=free.T + (jnp.diag(kept) - dot(free.T, C)) * scale,
        aliased=jnp.where(kept, ~real, free.aliased),
        null=None if free.null is None else jnp.where(kept, 0, free.null),
        reach=free.reach + reach * scale,
        sound=free.sound,
        squares=free.squares + jnp.mean(left**2, axis=1),
        scale=jnp.where(kept, reciprocal_scale(size), free.scale),
    )


def rescale_only(X: Float[Array, "n p"], extra: Float[Array, " p"] | float = 0.0) -> Basis:
    """A basis with no p × p array: the columns scaled, with `extra` added to their squares.

    Only a column of zeros is seen to be aliased.
    """
    reach = jnp.max(jnp.abs(X), axis=0)
    scale = reciprocal_scale(reach)
    squares = jnp.mean((X * scale) ** 2, axis=0) + extra * scale**2 / len(X)
    T = jnp.where(squares > 0, scale * reciprocal_scale(jnp.sqrt(squares)), 0)
    return Basis(
        (X * T).T, T, squares == 0, None, reach * T, jnp.array(True), squares * (T / scale) ** 2
    )


def side_by_side(bases: list[Basis]) -> Basis:
    """The bases of several designs as one, in which no design's columns mix with another's."""
    Qt, aliased, reach, squares, scale = (
        jnp.concatenate([getattr(basis, name) for basis in bases])
        for name in ("Qt", "aliased", "reach", "squares", "scale")
    )
    sound = jnp.all(jnp.stack([basis.sound for basis in bases]))
    T, null = (block_diag(*(getattr(basis, name) for basis in bases)) for name in ("T", "null"))
    return Basis(Qt, T, aliased, null, reach, sound, squares, scale)
