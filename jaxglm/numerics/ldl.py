"""Symmetric Gaussian elimination that passes over small pivots.

It is written in `jnp` for three reasons: LAPACK's Cholesky cannot pass over a dependent column, it
is slow on a batch of small matrices, and on jaxlib 0.10 it hangs when two threads call it batched.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, PyTree

from jaxglm.numerics.products import dot

_BLOCK = 32


class LDL(NamedTuple):
    """A unit lower triangle L such that L H Lᵀ = diag(pivots), over the pivots that were kept.

    A row whose pivot was not above its floor is reduced by the rows before it, and reduces none.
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
        return jnp.where(raised > 0, 1 / raised, 0)

    def solve(self, b: Float[Array, " p"]) -> Float[Array, " p"]:
        """H⁻¹ b."""
        reduced = jnp.sum(self.lower * b, axis=1) * self.reciprocals
        return jnp.sum(self.lower * reduced[:, None], axis=0)

    def inverse(self) -> Float[Array, "p p"]:
        """H⁻¹."""
        return dot(self.lower.T * self.reciprocals, self.lower)


@custom_vmap
def _sweep(H: Float[Array, "p p *models"], floor: Float[Array, "p *models"]) -> Array:
    """L below the diagonal and the pivots on it. The models come last, so they fill SIMD lanes."""
    index = jnp.arange(len(H)).reshape((-1,) + (1,) * (H.ndim - 2))

    def step(j: Array, M: Array) -> Array:
        row = M[j]
        multipliers = jnp.where((index > j) & (row[j] > floor[j])[None], row / row[j][None], 0)
        cleared = jnp.where((index > j)[:, None] & (index == j)[None], 0, M)
        return cleared - multipliers[:, None] * jnp.where(index == j, 1, row)[None]

    return jax.lax.fori_loop(0, len(H), step, H)


def models_last(fn: Callable[..., PyTree]) -> Callable[..., tuple[PyTree, PyTree]]:
    """The `vmap` rule of a function that takes any number of models on its last axes."""

    def rule(size: int, batched: list[bool], *args: Array) -> tuple[PyTree, PyTree]:
        stacked = (
            a if b else jnp.broadcast_to(a, (size, *a.shape))
            for a, b in zip(args, batched, strict=True)
        )
        found = fn(*(jnp.moveaxis(a, 0, -1) for a in stacked))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found), jax.tree.map(
            lambda _: True, found
        )

    return rule


_sweep.def_vmap(models_last(_sweep))


def _unpack(M: Float[Array, "p p"], floor: Float[Array, " p"]) -> LDL:
    return LDL(jnp.tril(M, -1) + jnp.eye(len(M), dtype=M.dtype), diagonal(M), floor)


def _sweep_blocks(H: Float[Array, "p p"], floor: Float[Array, " p"]) -> Float[Array, "p p"]:
    """`_sweep`, a block of rows at a time, so that the work is in matrix products."""
    p = len(H)
    padding = -p % _BLOCK
    floor, index = jnp.pad(floor, (0, padding)), jnp.arange(p + padding)
    take, put = jax.lax.dynamic_slice_in_dim, jax.lax.dynamic_update_slice_in_dim

    def step(k: Array, M: Array) -> Array:
        first = k * _BLOCK
        rows, floors = take(M, first, _BLOCK, 0), take(floor, first, _BLOCK, 0)
        swept = _sweep(take(rows, first, _BLOCK, 1), floors)
        block = _unpack(swept, floors)
        rows = put(dot(block.lower, rows), block.lower, first, 1)
        later = index // _BLOCK > k
        multipliers = jnp.where(later[:, None] & block.kept, rows.T / block.pivots, 0)
        M = jnp.where(later[:, None] & (index // _BLOCK == k), 0, M) - dot(multipliers, rows)
        return put(M, put(rows, swept, first, 1), first, 0)

    return jax.lax.fori_loop(0, (p + padding) // _BLOCK, step, jnp.pad(H, (0, padding)))[:p, :p]


def diagonal(M: Float[Array, "p p"]) -> Float[Array, " p"]:
    """M's diagonal, by a strided slice: `jnp.diagonal` compiles a branch for each platform."""
    return M.reshape(-1)[:: len(M) + 1]


@jax.jit
def ldl(H: Float[Array, "p p"], tolerance: float | Float[Array, " p"]) -> LDL:
    """Eliminate a symmetric H in order, passing over pivots below `tolerance` times their entry."""
    floor = tolerance * jnp.abs(diagonal(H))
    return _unpack((_sweep if len(H) <= _BLOCK else _sweep_blocks)(H, floor), floor)


def back_substitute(T: Float[Array, "p p"], b: Float[Array, " p"]) -> Float[Array, " p"]:
    """The x with T x = b, for an upper triangular T; 0 where its diagonal is."""

    def step(k: Array, x: Array) -> Array:
        j = len(b) - 1 - k
        return x.at[j].set(jnp.where(T[j, j] != 0, (b[j] - jnp.sum(T[j] * x)) / T[j, j], 0))

    return jax.lax.fori_loop(0, len(b), step, jnp.zeros_like(b))
