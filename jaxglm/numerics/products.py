"""Matrix products, all at the highest precision: the default is TF32 on a GPU, bfloat16 on a TPU.

A design is held transposed, as Qt with shape (p, n), so that its long axis is the contiguous one.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxglm.numerics.platforms import by_platform
from jaxglm.numerics.special import where

SHARDED_ROWS = "jaxglm_rows"
"""The name of the mesh axis over which one fit's rows are divided."""

# The most elements that the table of a shared design's column products may have.
_PACKED_LIMIT = 2**25
# On a CPU a temporary beyond this many elements is slower than a loop over blocks of rows.
_CACHED, _BLOCK_ROWS = 2**21, 1024
_DIAGONALS = 32  # the most columns of a model's own design whose Gram matrix a GPU sums
_SMALL = 24  # rows and columns
_BAND = 64  # the fewest rows of a Gram matrix that are worth a product of their own


def dot(a: Array, b: Array) -> Array:
    """a @ b."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def small_dot(A: Float[Array, "a b"], B: Float[Array, "b c"]) -> Float[Array, "a c"]:
    """A B, which for small matrices a GPU takes as a sum in the kernel of what comes next."""
    if max(*A.shape, *B.shape) > _SMALL:
        return dot(A, B)
    return by_platform(dot, lambda A, B: jnp.sum(A[:, :, None] * B, axis=1), A, B)


def apply(M: Float[Array, "p p"] | Float[Array, " p"], v: Float[Array, " p"]) -> Float[Array, " p"]:
    """M v, for a small matrix or the diagonal of one."""
    return M * v if M.ndim == 1 else jnp.sum(M * v, axis=1)


def fused_sum(values: Array) -> Array:
    """The sum of a formula's values.

    On a CPU, XLA would take the formula's arithmetic into the sum's own kernel, one slow pass for
    each operation. It cannot take a selection, so this one keeps the formula in a single loop.
    """
    return jnp.sum(where(values == -jnp.inf, -jnp.inf, values))


def _weighted(Qt: Float[Array, "p n"], w: Float[Array, "*models n"]) -> Float[Array, "*models p n"]:
    return Qt[(None,) * (w.ndim - 1)] * w[..., None, :]


def _over_rows(a: Float[Array, "*models n"], Qt: Float[Array, "p n"]) -> Float[Array, "*models p"]:
    contraction = (((a.ndim - 1,), (1,)), ((), ()))
    return jax.lax.dot_general(a, Qt, contraction, precision=jax.lax.Precision.HIGHEST)


@custom_vmap
def _project(Qt: Float[Array, "p n"], s: Float[Array, "*models n"]) -> Float[Array, "*models p"]:
    if s.size > Qt.shape[1]:
        return _over_rows(s, Qt)
    # For one model a sum rounds less, which float32 needs, and a product with a vector is faster.
    one = s.reshape(-1)
    sums = dot(Qt, one) if Qt.dtype == jnp.float64 else jnp.sum(_weighted(Qt, one), axis=1)
    return sums.reshape(*s.shape[:-1], -1)


@_project.def_vmap
def _project_vmap(size: int, batched: list[bool], Qt: Array, s: Array) -> tuple[Array, bool]:
    if not batched[0]:
        return _project(Qt, s), True
    summed = jax.vmap(
        lambda Qt, s: jnp.sum(_weighted(Qt, s), axis=-1), (0, 0 if batched[1] else None)
    )
    return summed(Qt, s), True


@jax.custom_jvp
def project(Qt: Float[Array, "p n"], s: Float[Array, " n"]) -> Float[Array, " p"]:
    """Qᵀ s: one product for the models that share Q, and otherwise a sum, which is faster."""
    return _project(Qt, s)


project.defjvps(lambda dQt, _, Qt, s: _over_rows(s, dQt), lambda ds, _, Qt, s: _over_rows(ds, Qt))


def rows_are_sharded() -> bool:
    """Whether this program's rows are on several devices, between which a slice would move them."""
    return SHARDED_ROWS in jax.sharding.get_abstract_mesh().axis_names


def _in_row_blocks(fn: Callable[[Array, Array], Array], Qt: Array, w: Array, cells: int) -> Array:
    """`fn`, a sum over rows whose temporary has `cells` elements for each row."""
    n, size = Qt.shape[-1], max(_BLOCK_ROWS, 2**17 // cells)
    if cells * n <= _CACHED or n < 4 * size or rows_are_sharded():
        return fn(Qt, w)

    def blocked(Qt: Array, w: Array) -> Array:
        def add(k: Array, total: Array) -> Array:
            parts = (jax.lax.dynamic_slice_in_dim(a, k * size, size, -1) for a in (Qt, w))
            return total + fn(*parts)

        rest = n - n % size
        return jax.lax.fori_loop(0, n // size, add, fn(Qt[..., rest:], w[..., rest:]))

    return by_platform(blocked, fn, Qt, w)


def _plain_gram(
    Qt: Float[Array, "p n"], w: Float[Array, "*models n"]
) -> Float[Array, "*models p p"]:
    return _over_rows(_weighted(Qt, w), Qt)


def _gram_by_diagonals(
    Qt: Float[Array, "p n"], w: Float[Array, "*models n"]
) -> Float[Array, "*models p p"]:
    """`_plain_gram` as one sum over the rows, which reads Q once and stores no weighted copy.

    Each term is a diagonal that wraps round, and by symmetry half of them are enough.
    """
    p, weighted = len(Qt), _weighted(Qt, w)
    terms = [Qt * jnp.roll(weighted, -k, axis=-2) for k in range(p // 2 + 1)]
    zeros = [w.dtype.type(0)] * len(terms)
    sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jax.lax.add, a, b)), (w.ndim,))
    row, column = np.indices((p, p), np.int32)
    ahead, behind = (column - row) % p, (row - column) % p
    own = (ahead < behind) | ((ahead == behind) & (row < column))
    return jnp.concatenate(sums, axis=-1)[..., np.where(own, ahead * p + row, behind * p + column)]


def _symmetric_gram(
    Qt: Float[Array, "p n"], w: Float[Array, "*models n"]
) -> Float[Array, "*models p p"]:
    """`_plain_gram`, which for a wide Q leaves out the blocks below the diagonal and mirrors."""
    p, lead = len(Qt), [(0, 0)] * w.ndim
    if p < 2 * _BAND:
        return _plain_gram(Qt, w)
    size = max(_BAND, -(-p // 32) * 8)
    bands = (
        jnp.pad(_over_rows(_weighted(Qt[first : first + size], w), Qt[first:]), [*lead, (first, 0)])
        for first in range(0, p, size)
    )
    upper = jnp.concatenate(list(bands), axis=-2)
    return jnp.triu(upper) + jnp.triu(upper, 1).mT


@custom_vmap
def _gram(Qt: Float[Array, "p n"], w: Float[Array, "*models n"]) -> Float[Array, "*models p p"]:
    p, n = Qt.shape
    models = w.size // n
    if 2 * models < p or n * p * p // 2 > max(_PACKED_LIMIT, models * n * p):
        return _in_row_blocks(_symmetric_gram, Qt, w, models * p)
    rows, columns = np.triu_indices(p)
    position = np.zeros((p, p), np.int32)
    position[rows, columns] = position[columns, rows] = np.arange(rows.size)
    # A width that fills whole SIMD registers is faster than a smaller one that does not.
    spare = -rows.size % (16 if w.dtype == jnp.float32 else 8)
    rows, columns = (np.pad(index, (0, spare)) for index in (rows, columns))

    few = w.ndim == 2 and models < 32

    def packed(Qt: Array, w: Array) -> Array:
        # The second factor is the one that is copied for the product, so it should be the smaller.
        table = Qt[rows] * Qt[columns]
        return _over_rows(table, w) if few else _over_rows(w, table)

    total = _in_row_blocks(packed, Qt, w, rows.size)
    return jnp.moveaxis(total[position], -1, 0) if few else total[..., position]


@_gram.def_vmap
def _gram_vmap(size: int, batched: list[bool], Qt: Array, w: Array) -> tuple[Array, bool]:
    if not batched[0]:
        return _gram(Qt, w), True
    axes, summed = (0, 0 if batched[1] else None), Qt.shape[1] <= _DIAGONALS
    on_gpu = _gram_by_diagonals if summed else _plain_gram
    return by_platform(jax.vmap(_plain_gram, axes), jax.vmap(on_gpu, axes), Qt, w), True


@jax.custom_jvp
def gram(Qt: Float[Array, "p n"], w: Float[Array, " n"]) -> Float[Array, "p p"]:
    """Qᵀ diag(w) Q.

    Under a `vmap` that shares Q, every model's matrix comes from one large product: the weights
    times a table of the products of Q's columns.
    """
    return _gram(Qt, w)


def _gram_in_design(dQt: Array, _: Array, Qt: Array, w: Array) -> Array:
    half = _over_rows(_weighted(Qt, w), dQt)
    return half + half.T


gram.defjvps(_gram_in_design, lambda dw, _, Qt, w: _plain_gram(Qt, dw))


@custom_vmap
def rotated_gram(
    Qt: Float[Array, "p n"], w: Float[Array, " n"], M: Float[Array, "p p"]
) -> Float[Array, "p p"]:
    """The Gram matrix of Q Mᵀ, which is formed from the rows so that M cancels before any sum."""
    return gram(dot(M, Qt), w)


@rotated_gram.def_vmap
def _rotated_gram_vmap(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    def by_column(Qt: Array, w: Array, M: Array) -> Array:
        # Models that share Q would otherwise each need room for a copy. Their second factor
        # cancels after the sum, which magnifies rounding no more than the first does.
        return small_dot(jax.lax.map(lambda m: project(Qt, w * dot(m, Qt)), M), M.T)

    each = rotated_gram.fun if batched[0] else by_column
    return jax.vmap(each, [0 if own else None for own in batched])(*arrays), True


def inner_products(Qt: Float[Array, "p n"]) -> Float[Array, "p p"]:
    """Qᵀ Q."""
    return _over_rows(Qt, Qt)
