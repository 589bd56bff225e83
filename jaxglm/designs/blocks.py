"""Designs for m predictors in each row, so that a row's curvature is a matrix.

Each predictor is measured in a unit of its own, in which one step size suits them all. A weight
that is one number for each row stands for that multiple of the identity, in those units.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxglm.designs.base import Design, Weights
from jaxglm.designs.layout import Layout
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.products import dot, fused_sum, gram
from jaxglm.numerics.shapes import Coefficients, Predictors, Scalar, Square, Vector
from jaxglm.numerics.special import where


class Blocks(Design):
    """What the arrangements share."""

    unit: Vector

    @property
    def _column(self) -> Float[Array, "m 1"]:
        return self.unit[:, None].astype(self.dtype)

    def _in_units(self, w: Weights) -> Weights:
        return w if w.ndim == 1 else w * self._column * self._column[:, None]

    def weigh(self, w: Weights, linear: Predictors) -> Predictors:
        if w.ndim == 1:
            return w * (linear / self._column) / self._column
        return jnp.sum(w * linear, axis=1)

    def mass(self, w: Weights) -> Scalar:
        return jnp.sum(w) if w.ndim == 1 else jnp.sum(jnp.trace(self._in_units(w))) / len(w)

    def bound_rmv(self, sizes: Predictors) -> Scalar | Coefficients:
        return jnp.max(jnp.sum(sizes * self._column, axis=1))


class Shared(Blocks):
    """The predictors share the columns `basis.Qt`. The coefficients are a (p, m) matrix, flat."""

    def mv(self, x: Coefficients) -> Predictors:
        Qt = self.basis.Qt
        return self._column * dot(x.astype(Qt.dtype).reshape(len(Qt), -1).T, Qt)

    def rmv(self, score: Predictors) -> Coefficients:
        return dot(score * self._column, self.basis.Qt.T).T.ravel()

    def gram(self, w: Weights) -> Square:
        Qt, m, w = self.basis.Qt, len(self.unit), self._in_units(w)
        if w.ndim == 1:
            return jnp.kron(gram(Qt, w), jnp.eye(m, dtype=w.dtype))
        # Each pair of predictors is like one more model of a batch that shares the design.
        first, second = np.triu_indices(m)
        position = np.zeros((m, m), np.int32)
        position[first, second] = position[second, first] = np.arange(first.size)
        pairs = jax.vmap(gram, (None, 0))(Qt, jnp.concatenate([w[a, a:] for a in range(m)]))
        return pairs[position].transpose(2, 0, 3, 1).reshape(len(Qt) * m, -1)

    def row_gradients(self, score: Predictors) -> Float[Array, "p n"]:
        return (self.basis.Qt[:, None] * (score * self._column)).reshape(-1, score.shape[1])

    def row_covariances(self, covariance: Square) -> Weights:
        Qt, m = self.basis.Qt, len(self.unit)
        blocks = covariance.reshape(len(Qt), m, len(Qt), m).transpose(1, 3, 0, 2)
        return self._in_units(jnp.sum(dot(blocks, Qt) * Qt, axis=2))

    def reach(self, step: Coefficients) -> Scalar:
        moves = self.basis.reach * jnp.abs(step)
        return jnp.max(jnp.sum(moves.reshape(-1, len(self.unit)), axis=0))

    def bound_rmv(self, sizes: Predictors) -> Scalar | Coefficients:
        return jnp.tile(jnp.sum(sizes * self._column, axis=1), len(self.basis.Qt))


class Separate(Blocks):
    """Each predictor has its own block of the columns `basis.Qt`."""

    layout: Layout

    @property
    def _owned(self) -> np.ndarray:
        return self.layout.owners(0) == np.c_[: len(self.unit)]

    def mv(self, x: Coefficients) -> Predictors:
        Qt = self.basis.Qt
        return dot(where(self._owned, self._column * x.astype(Qt.dtype), 0), Qt)

    def rmv(self, score: Predictors) -> Coefficients:
        return jnp.sum(where(self._owned, self._column * dot(score, self.basis.Qt.T), 0), axis=0)

    def gram(self, w: Weights) -> Square:
        Qt, w, blocks = self.basis.Qt, self._in_units(w), self.layout.blocks()
        if w.ndim == 1:
            return where(self._owned.T @ self._owned, gram(Qt, w), 0)
        # Many predictors may have a single column, and those are taken together.
        wide = next((a + 1 for a in reversed(range(len(w))) if len(Qt[blocks[a]]) != 1), 0)
        parts, singles = [Qt[block] for block in blocks[:wide]], Qt[len(Qt) - len(w) + wide :]
        upper = []
        for a, own in enumerate(parts):
            later = [parts[b] * w[a, b] for b in range(a + 1, wide)] + [singles * w[a, wide:]]
            row = [gram(own, w[a, a]) / 2, *(dot(part, own.T).T for part in later if len(part))]
            upper.append(jnp.pad(jnp.hstack(row), ((0, 0), (blocks[a].start, 0))))
        last = jax.vmap(jax.vmap(fused_sum))(w[wide:, wide:] * (singles * singles[:, None])) / 2
        H = jnp.vstack([*upper, jnp.pad(last, ((0, 0), (len(Qt) - len(last), 0)))])
        return H + H.T

    def rows(self) -> Float[Array, "p m n"]:
        return where(self._owned.T[..., None], self.basis.Qt[:, None] * self._column, 0)

    def row_gradients(self, score: Predictors) -> Float[Array, "p n"]:
        return self.basis.Qt * (score * self._column)[self.layout.owners(0)]

    def bound_rmv(self, sizes: Predictors) -> Coefficients:
        return replace(self, basis=self.basis._replace(Qt=jnp.abs(self.basis.Qt))).rmv(sizes)


class Stacked(Blocks):
    """Any coefficient may move any predictor: `basis.Qt` is (P, m, n)."""

    def mv(self, x: Coefficients) -> Predictors:
        Qt = self.basis.Qt
        return self._column * dot(x.astype(Qt.dtype), Qt.reshape(len(Qt), -1)).reshape(Qt.shape[1:])

    def rmv(self, score: Predictors) -> Coefficients:
        Qt = self.basis.Qt
        return dot(Qt.reshape(len(Qt), -1), (score * self._column).ravel())

    def gram(self, w: Weights) -> Square:
        Qt, w = self.basis.Qt, self._in_units(w)
        weighted = Qt * w if w.ndim == 1 else jnp.sum(Qt[:, None] * w, axis=2)
        return dot(weighted.reshape(len(Qt), -1), Qt.reshape(len(Qt), -1).T)

    def rows(self) -> Float[Array, "p m n"]:
        return self.basis.Qt * self._column


def blocks(basis: Basis, layout: Layout, unit: Vector) -> Blocks:
    """The design of all the coefficients, from a basis of X's columns."""
    p = len(basis.T)
    columns, owners = layout.columns(p), layout.owners(p)
    null = scale = None
    if basis.null is not None and basis.scale is not None:
        null = basis.null[columns][:, columns] * (owners[:, None] == owners)
        scale = basis.scale[columns] * unit[owners]
    each = {name: getattr(basis, name)[columns] for name in ("aliased", "reach", "squares")}
    basis = basis._replace(null=null, scale=scale, **each)
    if not layout.widths:
        return Shared(basis._replace(T=jnp.kron(basis.T, jnp.diag(unit))), unit)
    return Separate(basis._replace(T=basis.T * unit[owners]), unit, layout)
