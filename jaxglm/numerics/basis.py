"""A well-conditioned basis for a design's columns, and the rank that falls out of finding it.

This is Cholesky QR, repeated: a round resolves columns down to about √eps of their size and leaves
the rest to the next. It needs only products, so it batches well and runs on a TPU, and a design
that is already well conditioned costs one Gram matrix.
"""

from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxglm.numerics.ldl import diagonal, identity, ldl
from jaxglm.numerics.products import apply, dot, inner_products, small_dot
from jaxglm.numerics.special import epsilon, where

ALIASED = 1e-11  # the relative residual under which a column depends on those before it
INFLATION = 20.0  # the largest variance inflation factor that a finished basis may have
_ROUNDS = 12
CANCELLATION = 32.0  # the most by which X T may magnify rounding before it is formed with care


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

    @staticmethod
    def identity(reach: ArrayLike) -> "Basis":
        """X's own columns, given a bound on the absolute values in each."""
        size: PyTree = np.asarray(reach, float)
        fields: PyTree = (None, np.eye(len(size)), size == 0, None, size, np.True_, size**2)
        return Basis(*fields)

    def first_rows(self, n: int) -> "Basis":
        return self._replace(Qt=self.Qt[:, :n])

    def rounding(self) -> Float[Array, ""] | float:
        """About the greatest rounding error in Q, whose elements are of size 1."""
        if self.scale is None:
            return epsilon(self.T)
        terms = jnp.max(jnp.sum(jnp.abs(self.T) / self.scale[:, None], axis=0))
        careful = terms / 2.0 ** _leading_bits(self.T)
        return epsilon(self.T) * jnp.maximum(jnp.clip(terms, 1, CANCELLATION), careful)


class _Round(NamedTuple):
    """A trial basis X T, for an X whose columns are scaled to below 2."""

    number: Int[Array, ""]
    T: Float[Array, "p p"]
    gram: Float[Array, "p p"]
    """Of X T."""
    precision: Float[Array, ""]
    """That in which `gram` was formed."""
    errors: Float[Array, " p"]
    """Times eps, the size of the rounding errors that each column of X brings to X T."""
    aliased: Bool[Array, " p"]
    """As the previous round judged."""
    rescale: Float[Array, " p"]
    """Brings each column of X T to about size 1, or an aliased one to 0."""
    Qt: Float[Array, "p n"]
    """X T, rescaled and transposed."""
    reach: Float[Array, " p"]


def reciprocal_scale(size: Array) -> Array:
    """A power of two near 1 / size, or 1 for a size of 0. Scaling by it does not round."""
    info = jnp.finfo(size.dtype)
    bits = jax.lax.bitcast_convert_type(where(size > 0, size, 1), jnp.dtype(f"int{info.bits}"))
    one = 1 << info.nmant  # in the exponent's bits
    flipped = jnp.maximum(2 * (info.maxexp - 1) * one - (bits & -one), one)
    return jax.lax.bitcast_convert_type(flipped, size.dtype)


def _round(x: Array) -> Array:
    return jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN)


def _leading_bits(like: Float[Array, "p p"]) -> int:
    """How many bits two factors may have, for a sum of p products to be exact."""
    return (jnp.finfo(like.dtype).nmant - 1 - (len(like) - 1).bit_length()) // 2


def _combine(
    T: Float[Array, "p p"], Xt: Float[Array, "p n"], scale: Float[Array, "p 1"]
) -> tuple[Array, Array, Array]:
    """(X T)ᵀ, for an X that `scale` brings below 2; its rows' largest values; and the rounding
    error that each column of X brings to it, relative to that in a plain product.

    Where the terms cancel, as for a year and its square, each factor is split into leading bits,
    whose product is exact, and a remainder.
    """
    grid, Tt = 2.0 ** _leading_bits(T), T.T
    sizes = jnp.abs(Tt)

    def carefully(state: tuple[Array, ...]) -> tuple[Array, ...]:
        unit = (reciprocal_scale(jnp.max(sizes, axis=1)) * grid)[:, None]
        # Xt goes through the loop's state, or XLA would lift the body out of the loop.
        given = where(state[0], Xt, 0)
        rows = given * scale
        top, lead = _round(Tt * unit) / unit, _round(rows * grid) / grid
        Qt = dot(top, lead) + (dot(top, rows - lead) + dot(Tt - top, rows))
        # Whole numbers were stored exactly, and others were rounded.
        whole = jnp.all((given == _round(given)) & (jnp.abs(given) < 1 / epsilon(T)), axis=1)
        return ~state[0], Qt, jnp.max(jnp.abs(Qt), axis=1), where(whole, state[3] / grid, state[3])

    Qt = dot(Tt, Xt * scale)
    reach = jnp.max(jnp.abs(Qt), axis=1)
    cancels = jnp.any(jnp.sum(sizes, axis=1) > CANCELLATION * where(reach > 0, reach, 2))
    # A loop, because under `vmap` a loop that no model enters is skipped and a branch is not.
    state = (cancels, Qt, reach, jnp.ones_like(reach))
    _, Qt, reach, rounding = jax.lax.while_loop(lambda state: state[0], carefully, state)
    return Qt, reach, rounding


def _examine(state: _Round, sizes: Float[Array, " p"]) -> tuple[Array, Array, Array]:
    """The triangle that would orthogonalise a trial basis, its aliases, and whether it will do."""
    squares, known = diagonal(state.gram), state.aliased
    # A known alias is judged again, since what was taken out of it may have been another.
    size = jnp.sqrt(squares)
    size = where(known, size / 4, size)
    rounding, least = 4 * epsilon(sizes) * jnp.abs(state.T.T), ALIASED * sizes
    coarse, fine = (jnp.maximum(least, apply(rounding, a)) for a in (sizes, state.errors))
    # T's own rounding leaves some of the earlier columns in a small one: its pivot decides.
    small, nothing = size <= coarse, size <= fine
    floor = jnp.maximum((fine / size) ** 2, where(known, size.dtype.type(0.04), 0.01))
    factors = ldl(state.gram, where(nothing, 2, where(small, floor, 1000 * state.precision)))
    aliased, upper = nothing | (small & ~factors.kept), factors.lower.T
    inflation = squares * apply(upper**2, where(aliased, 0, factors.reciprocals))
    # One more round after a new alias takes it out of the later columns, and sharpens `null`.
    return upper, aliased, jnp.all(where(aliased, known, ~known & (inflation < INFLATION)))


@jax.jit
def orthogonalise(X: Float[Array, "n p"]) -> Basis:
    """Find a basis for X. Of a dependent set of columns, the last is the aliased one."""
    eps, eye, scalar = epsilon(X), identity(X.shape[1], X.dtype), X.dtype.type
    # The barrier makes XLA transpose X once, and not read it across its rows ever after.
    Xt = jax.lax.optimization_barrier(X.T.reshape(-1)).reshape(X.shape[::-1])
    reach = jnp.max(jnp.abs(Xt), axis=1)
    scale = reciprocal_scale(reach)
    row_scale = scale[:, None]
    scaled = Xt * row_scale
    # Single precision is enough to show that a design is well conditioned as it stands.
    first = inner_products(scaled.astype(jnp.float32)).astype(X.dtype)
    sizes = jnp.sqrt(diagonal(first))

    def turn(carry: tuple[_Round, Array, Array]) -> tuple[_Round, Array, Array]:
        state = carry[0]
        upper, aliased, sound = _examine(state, sizes)

        def improve(old: _Round) -> _Round:
            T = where(aliased[:, None], eye, small_dot(old.T, upper))
            # X is scaled again, in a way that XLA cannot lift out of the loop. Otherwise a design
            # that never comes here would pay for a second copy of it.
            Qt, reach, rounding = _combine(T, Xt, where(old.number < _ROUNDS, row_scale, 0))
            errors = sizes * rounding
            rescale = where(aliased, 0, reciprocal_scale(reach))
            gram, Qt = inner_products(Qt), Qt * rescale[:, None]
            return _Round(old.number + 1, T, gram, scalar(eps), errors, aliased, rescale, Qt, reach)

        # This loop takes one turn or none. It leaves a finished design as it is, so the outer
        # one can run for all of a batch alike, with no pass over Q to select the unfinished.
        going = ~sound & (state.number < _ROUNDS)
        state = jax.lax.while_loop(lambda s: going & (s.number == state.number), improve, state)
        return state, sound, going

    empty = sizes == 0
    start = _Round(
        number=jnp.int32(0),
        T=eye,
        gram=first,
        precision=scalar(2.0**-23),
        errors=sizes,
        aliased=empty,
        rescale=(~empty).astype(X.dtype),
        Qt=scaled,
        reach=reach * scale,
    )
    end, sound, _ = jax.lax.while_loop(
        lambda carry: eqxi.unvmap_any(carry[2]), turn, (start, jnp.array(False), jnp.array(True))
    )
    parts, T = jnp.abs(end.T) * sizes[:, None], end.T * row_scale
    real = (parts > eps**0.6 * jnp.max(parts, axis=0)) | (eye == 1)
    return Basis(
        Qt=end.Qt,
        T=T * end.rescale,
        aliased=end.aliased,
        null=where(end.aliased & real, T, 0),
        reach=end.reach * end.rescale,
        sound=sound,
        squares=diagonal(end.gram) * end.rescale**2 / len(X),
        scale=scale,
    )


def partly_orthogonalise(X: Float[Array, "n p"], kept: Bool[Array, " p"]) -> Basis:
    """A basis in which each column that is `kept` has a coefficient of its own, but for a scale.

    The others are orthogonalised, and taken out of those. A kept column of which nothing is then
    left is aliased, but keeps its place in T.
    """
    free, Xt = orthogonalise(where(kept, 0, X)), where(kept, X, 0).T
    inverse = ldl(inner_products(free.Qt), 4 * epsilon(X)).inverse()
    C = dot(inverse, dot(free.Qt, Xt.T))
    left = Xt - dot(C.T, free.Qt)
    reach, size = (jnp.max(jnp.abs(a), axis=1) for a in (left, Xt))
    real = reach > max(ALIASED, 100 * epsilon(X)) * size
    scale = where(kept, reciprocal_scale(where(real, reach, size)), 0)
    reach, left = where(real, reach, 0), left * where(real, scale, 0)[:, None]
    return Basis(
        Qt=free.Qt + left,
        T=free.T + (jnp.diag(kept) - dot(free.T, C)) * scale,
        aliased=where(kept, ~real, free.aliased),
        null=None if free.null is None else where(kept, 0, free.null),
        reach=free.reach + reach * scale,
        sound=free.sound,
        squares=free.squares + jnp.mean(left**2, axis=1),
        scale=where(kept, reciprocal_scale(size), free.scale),
    )


def rescale_only(X: Float[Array, "n p"], extra: Float[Array, " p"] | float = 0.0) -> Basis:
    """A basis with no p × p array: the columns scaled, with `extra` added to their squares.

    Only a column of zeros is seen to be aliased.
    """
    reach = jnp.max(jnp.abs(X), axis=0)
    scale = reciprocal_scale(reach)
    squares = jnp.mean((X * scale) ** 2, axis=0) + extra * scale**2 / len(X)
    T = where(squares > 0, scale * reciprocal_scale(jnp.sqrt(squares)), 0)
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
