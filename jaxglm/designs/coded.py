"""A design that is mostly zeros, as that of factors is, held as column codes and values.

Each product takes time in proportion to the entries that are stored, whatever the number of levels.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.base import Design
from jaxglm.designs.matrix import Columns, ModelMatrix
from jaxglm.numerics.inverse import refined_inverse
from jaxglm.numerics.products import apply, dot, gram
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar, Square
from jaxglm.numerics.special import where

_BLOCK = 256  # rows that are made dense at a time
_UNROLLED = 12  # entries in a row, up to which a product is one fused loop
_IN_BOUNDS = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Codes(eqx.Module):
    """An (n, p) matrix with k entries in each row. A row with fewer is filled with zeros."""

    columns: Int[Array, "k n"]
    values: Float[Array, "k n"]
    p: int = eqx.field(static=True)

    ndim: ClassVar[int] = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.p

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.values.shape[1]

    def __abs__(self) -> Self:
        return self.holding(jnp.abs(self.values))

    def holding(self, values: Float[Array, "k n"]) -> Self:
        """Other values in the same places."""
        return replace(self, values=values)

    def spread(self, by_column: Columns) -> Float[Array, "k n"]:
        """For each entry, its column's element."""
        return jnp.asarray(by_column).at[self.columns].get(**_IN_BOUNDS)

    def __matmul__(self, coef: Columns) -> Rows:
        if len(self.values) > _UNROLLED:
            return jnp.sum(self.values * self.spread(coef), axis=0)
        coef, entries = jnp.asarray(coef), zip(self.values, self.columns, strict=True)
        return reduce(jnp.add, (a * coef.at[j].get(**_IN_BOUNDS) for a, j in entries))

    def rmv(self, score: Rows) -> Columns:
        """Xᵀ s."""

        def add(total: Columns, entry: tuple[Array, Array]) -> tuple[Columns, None]:
            return total.at[entry[0]].add(entry[1] * score, **_IN_BOUNDS), None

        return jax.lax.scan(add, jnp.zeros(self.p, self.dtype), (self.columns, self.values))[0]

    def _pairs(self) -> tuple[Array, Array]:
        return tuple(jnp.asarray(np.triu_indices(len(self.values)), jnp.int32))  # pyright: ignore[reportReturnType]

    def _products(self, a: Array, b: Array) -> tuple[Int[Array, " n"], Rows]:
        """Where two entries of each row meet in a flat p × p matrix, and their product. It is
        halved for an entry with itself, since a pair stands for both its orders."""
        columns, values = jnp.asarray(self.columns), jnp.asarray(self.values)
        products = values[a] * values[b]
        return columns[a] * self.p + columns[b], where(a == b, products / 2, products)

    def gram(self, w: Rows) -> Square:
        """Xᵀ W X."""

        def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            cells, products = self._products(*pair)
            return total.at[cells].add(products * w, **_IN_BOUNDS), None

        half = jax.lax.scan(add, jnp.zeros(self.p**2, self.dtype), self._pairs())[0]
        return (half := half.reshape(self.p, self.p)) + half.T

    def quadratic_forms(self, M: Square) -> Rows:
        """Each row's xᵀ M x, for a symmetric M."""

        def add(total: Rows, pair: tuple[Array, Array]) -> tuple[Rows, None]:
            cells, products = self._products(*pair)
            return total + 2 * products * M.ravel().at[cells].get(**_IN_BOUNDS), None

        return jax.lax.scan(add, jnp.zeros(len(self), self.dtype), self._pairs())[0]

    def dense(self) -> Float[Array, "n p"]:
        return (
            jnp.zeros(self.shape, self.dtype)
            .at[np.arange(len(self)), self.columns]
            .add(self.values)
        )


class CodedMatrix(ModelMatrix):
    """A model matrix whose X is `Codes`, with zeros in the rows that no model uses."""

    X: Codes  # pyright: ignore[reportIncompatibleVariableOverride]

    def used_rows(self) -> Bool[Array, " n"]:
        return ModelMatrix(self.X.values.T, *self[1:]).used_rows()

    def cleaned(self) -> Float[Array, "n p"]:
        return where(self.used_rows()[:, None], self.X.dense(), 0)

    def _sums(self, values: Array, w: Array) -> Columns:
        return self.X.holding(values.astype(self.X.dtype)).rmv(w)

    def squares(self) -> Columns:
        return self._sums(self.X.values**2, self.used_rows())

    def intercepts(self) -> Bool[Array, " p"]:
        ones = self._sums(self.X.values == 1, self.used_rows()) == jnp.sum(self.used_rows())
        return ones & (ones.cumsum() == 1)

    def moments(self, w: Rows) -> tuple[Columns, Columns]:
        X, stored = self.X, self.X.values != 0
        mean = X.rmv(w)
        full = self._sums(stored, w > 0) == jnp.sum(w > 0)
        zeros = where(full, 0, 1 - self._sums(stored, w))
        return mean, self._sums(stored * (X.values - X.spread(mean)) ** 2, w) + zeros * mean**2

    def mv(self, coef: Coefficients) -> Rows:
        return where(self.used_rows(), self.X @ coef, 0)

    def rmv(self, score: Rows) -> Coefficients:
        return self.X.rmv(where(self.used_rows(), score, 0))


class Coded(Design):
    """Q = Z T is never formed, so T may cancel only as much as products in float64 can bear."""

    X: Codes
    changed: tuple[Codes, Square] | None = None
    """Z and T, unless they are X and the basis's own. In Z, each column that nearly depends on
    others is replaced by its residual."""

    allows_mixed_precision: ClassVar[bool] = False

    @property
    def Z(self) -> Codes:
        return self.X if self.changed is None else self.changed[0]

    @property
    def T(self) -> Square | Coefficients:
        return self.basis.T if self.changed is None else self.changed[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    def matrix(self, weights: Rows | None, frequency: Rows | None) -> CodedMatrix:
        return CodedMatrix(self.X, weights, frequency, None)  # pyright: ignore[reportArgumentType]

    def mv(self, x: Coefficients) -> Rows:
        return self.Z @ apply(self.T, x)

    def rmv(self, score: Rows) -> Coefficients:
        return apply(self.T.T, self.Z.rmv(score))

    def gram(self, w: Rows) -> Square:
        return dot(self.T.T, dot(self.Z.gram(w), self.T))

    def gram_diagonal(self, w: Rows) -> Coefficients:
        if not self.matrix_free:
            return super().gram_diagonal(w)
        return self.Z.holding(self.Z.values**2).rmv(w) * self.T**2

    def _rotated_gram(self, w: Rows, M: Square) -> Square:
        """That of Q Mᵀ, formed row by row."""
        T, spare = dot(self.T, M.T), -len(w) % _BLOCK

        def blocks(a: Array) -> Array:
            return jnp.pad(a, ((0, 0), (0, spare))).reshape(len(a), -1, _BLOCK).swapaxes(0, 1)

        def add(total: Square, block: list[Array]) -> tuple[Square, None]:
            columns, values, w = block
            return total + gram(jnp.sum(values[..., None] * T[columns], axis=0).T, w[0]), None

        parts = [blocks(a) for a in (self.Z.columns, self.Z.values, w[None])]
        return jax.lax.scan(add, jnp.zeros_like(T), parts)[0]

    def inverse(
        self, w: Rows, extra: Square | None, refine: bool
    ) -> tuple[Square, Bool[Array, ""]]:
        rotated = partial(self._rotated_gram, w)
        return refined_inverse(self.gram(w), rotated, extra, self.aliased, refine)

    def reach(self, step: Coefficients) -> Scalar:
        # The bound by columns would grow with the number of levels, though a row has only one.
        return jnp.max(jnp.abs(self.mv(step)))

    def bound_mv(self, sizes: Coefficients, by_row: bool) -> Rows:
        return abs(self.Z) @ apply(jnp.abs(self.T), sizes)

    def rows(self) -> Float[Array, "p n"]:
        return dot(self.Z.dense(), self.T).T

    def row_covariances(self, covariance: Square) -> Rows:
        return self.Z.quadratic_forms(dot(self.T, dot(covariance, self.T.T)))

    def rmv_by(self, score: Rows, ids: Int[Array, " n"], count: int) -> Float[Array, "g p"]:
        sums = jnp.zeros((count, self.Z.p), self.dtype)
        return dot(sums.at[ids, self.Z.columns].add(self.Z.values * score), self.T)

    def mv_by(self, V: Float[Array, "g p"], ids: Int[Array, " n"], like: Rows) -> Rows:
        return jnp.sum(self.Z.values * dot(V, self.T.T)[ids, self.Z.columns], axis=0)
