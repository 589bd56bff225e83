"""The LDLᵀ factorisation of a symmetric matrix, which skips small pivots.

It is written in `jnp` for three reasons: LAPACK's Cholesky cannot skip a dependent column, it
is slow on a batch of small matrices, and on jaxlib 0.10 it hangs when two threads call it batched.
On a GPU each turn of a loop launches kernels, so there a small matrix is unrolled.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxglm.numerics.platforms import by_platform
from jaxglm.numerics.products import dot, small_dot
from jaxglm.numerics.special import where

_BLOCK = 32
# On a GPU: the most rows whose entries XLA takes into one kernel, and the most that are unrolled.
_BY_ENTRY, _UNROLLED = 12, 64


class LDL(NamedTuple):
    """H = L D Lᵀ, stored as the pivots D and the unit lower triangle `lower` = L⁻¹.

    A row whose pivot is not above its `floor` is reduced by the rows before it, but is not used to
    reduce the rows after it.
    """

    lower: Float[Array, "p p"]
    pivots: Float[Array, " p"]
    floor: Float[Array, " p"]

    @property
    def kept(self) -> Bool[Array, " p"]:
        return self.pivots > self.floor

    @property
    def reciprocals(self) -> Float[Array, " p"]:
        """1 / pivot, with a small pivot raised to its floor, and 0 for a column of zeros."""
        raised = jnp.maximum(self.pivots, self.floor)
        return where(raised > 0, 1 / raised, 0)

    def solve(self, b: Float[Array, " p"]) -> Float[Array, " p"]:
        """H⁻¹ b."""
        reduced = jnp.sum(self.lower * b, axis=1) * self.reciprocals
        return jnp.sum(self.lower * reduced[:, None], axis=0)

    def inverse(self) -> Float[Array, "p p"]:
        """H⁻¹."""
        return small_dot(self.lower.T * self.reciprocals, self.lower)


@custom_vmap
def _sweep(H: Float[Array, "p p *models"], floor: Float[Array, "p *models"]) -> Array:
    """L⁻¹ below the diagonal and the pivots on it. The models come last, to fill SIMD lanes."""
    steps = np.arange(len(H), dtype=np.int32)
    index = steps.reshape((-1,) + (1,) * (H.ndim - 2))
    take = partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)

    def eliminate(M: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        j, floor = column
        row, later, own = take(M, j, keepdims=False), index > j, index == j
        pivot = take(row, j)
        multipliers = where(later & (pivot > floor), row / pivot, 0)
        cleared = where(later[:, None] & own[None], 0, M)
        return cleared - multipliers[:, None] * where(own, 1, row)[None], None

    return jax.lax.scan(eliminate, H, (jnp.asarray(steps), floor[:, None]))[0]


def models_last(fn: Callable[..., PyTree]) -> Callable[..., tuple[PyTree, PyTree]]:
    """The `vmap` rule of a function that takes any number of models on its last axes."""

    def rule(size: int, batched: list[bool], *args: Array) -> tuple[PyTree, PyTree]:
        stacked = (
            a if b else jnp.broadcast_to(a, (size, *a.shape))
            for a, b in zip(args, batched, strict=True)
        )
        result = fn(*(jnp.moveaxis(a, 0, -1) for a in stacked))
        result = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), result)
        return result, jax.tree.map(lambda _: True, result)

    return rule


_sweep.def_vmap(models_last(_sweep))


_Factors = tuple[Float[Array, "p p"], Float[Array, " p"]]


def _unpack(M: Float[Array, "p p"]) -> _Factors:
    below = (np if len(M) <= _BLOCK else jnp).tri(len(M), k=-1, dtype=bool)
    return where(below, M, identity(len(M), M.dtype)), diagonal(M)


def _sweep_blocks(H: Float[Array, "p p"], floor: Float[Array, " p"]) -> Float[Array, "p p"]:
    """`_sweep`, a block of rows at a time, so that the work is in matrix products."""
    p = len(H)
    padding = -p % _BLOCK
    floor, index = jnp.pad(floor, (0, padding)), jnp.arange(p + padding)
    take = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
    put = partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)

    def step(k: Array, M: Array) -> Array:
        first = k * _BLOCK
        rows, floors = take(M, first, _BLOCK, 0), take(floor, first, _BLOCK, 0)
        block = LDL(*_factors(take(rows, first, _BLOCK, 1), floors), floors)
        rows = put(dot(block.lower, rows), block.lower, first, 1)
        later = index // _BLOCK > k
        multipliers = where(later[:, None] & block.kept, rows.T / block.pivots, 0)
        M = where(later[:, None] & (index // _BLOCK == k), 0, M) - dot(multipliers, rows)
        swept = where(np.eye(_BLOCK, dtype=bool), block.pivots, block.lower)
        return put(M, put(rows, swept, first, 1), first, 0)

    return jax.lax.fori_loop(0, (p + padding) // _BLOCK, step, jnp.pad(H, (0, padding)))[:p, :p]


@custom_vmap
def _by_entry(H: Float[Array, "p p *models"], floor: Float[Array, "p *models"]) -> _Factors:
    """The factors with an array for each entry, so that one thread keeps a model in registers."""
    # With the barriers every use is the same kernel, which computes each entry only once.
    flat, floors = jax.lax.optimization_barrier((H.reshape(-1, *H.shape[2:]), floor))
    p, lower = len(H), {}
    left = {(a, b): flat[a * p + b : a * p + b + 1] for a in range(p) for b in range(a, p)}
    for j in range(p):
        kept = left[j, j] > floors[j : j + 1]
        for a in range(j + 1, p):
            multiplier = lower[a, j] = where(kept, -left[j, a] / left[j, j], 0)
            lower |= {(a, b): lower[a, b] + multiplier * lower[j, b] for b in range(j)}
            left |= {(a, b): left[a, b] + multiplier * left[j, b] for b in range(a, p)}
    lower, pivots = jax.lax.optimization_barrier((lower, [left[j, j] for j in range(p)]))
    fixed = [jnp.full_like(pivots[0], value) for value in (0, 1)]
    entries = [lower.get((a, b), fixed[a == b]) for a in range(p) for b in range(p)]
    whole = jax.lax.concatenate(entries + pivots, 0)
    return whole[: p * p].reshape(H.shape), whole[p * p :]


_by_entry.def_vmap(models_last(_by_entry))


def _by_halves(H: Float[Array, "p p"], floor: Float[Array, " p"]) -> _Factors:
    """The factors with no loop, from those of a leading block and of its Schur complement."""
    if (p := len(H)) <= _BY_ENTRY:
        return _by_entry(H, floor)
    half = p // 2
    blocks = H[:half, :half], H[:half, half:], H[half:, half:], floor
    A, B, C, floor = jax.lax.optimization_barrier(blocks)
    first, pivots = _by_halves(A, floor[:half])
    rows = small_dot(first, B)
    multipliers = where(pivots > floor[:half], rows.T / pivots, 0)
    second, others = _by_halves(C - small_dot(multipliers, rows), floor[half:])
    below = jnp.concatenate([-small_dot(second, small_dot(multipliers, first)), second], axis=1)
    lower = jnp.concatenate([jnp.pad(first, ((0, 0), (0, p - half))), below])
    return lower, jnp.concatenate([pivots, others])


def _factors(H: Float[Array, "p p"], floor: Float[Array, " p"]) -> _Factors:
    def in_a_loop(H: Array, floor: Array) -> _Factors:
        return _unpack((_sweep if len(H) <= _BLOCK else _sweep_blocks)(H, floor))

    return by_platform(in_a_loop, _by_halves if len(H) <= _UNROLLED else in_a_loop, H, floor)


def identity(size: int, dtype: DTypeLike) -> Float[Array, "size size"]:
    """The identity matrix. A small one is a constant of the program, and so needs no kernel."""
    return jnp.asarray((np if size <= _BLOCK else jnp).eye(size, dtype=np.dtype(dtype)))


def diagonal(M: Float[Array, "p p"]) -> Float[Array, " p"]:
    """M's diagonal, by a strided slice: `jnp.diagonal` compiles a branch for each platform."""
    return jax.lax.slice(M.reshape(-1), (0,), (M.size,), (len(M) + 1,))


@jax.jit
def ldl(H: Float[Array, "p p"], tolerance: float | Float[Array, " p"]) -> LDL:
    """Factorise H without reordering, skipping pivots below `tolerance` times their entry of H."""
    floor = tolerance * jnp.abs(diagonal(H))
    return LDL(*_factors(H, floor), floor)


def back_substitute(T: Float[Array, "p p"], b: Float[Array, " p"]) -> Float[Array, " p"]:
    """The x with T x = b, for an upper triangular T; 0 where its diagonal is."""

    def substitute(x: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        j, coefficients, pivot, target = row
        value = where(pivot != 0, (target - jnp.sum(coefficients * x)) / pivot, 0)
        return where(index == j, value, x), None

    index = jnp.arange(len(b))
    return jax.lax.scan(substitute, jnp.zeros_like(b), (index, T, diagonal(T), b), reverse=True)[0]
