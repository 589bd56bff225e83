"""The objective of a model with m predictors in each row, so that a row's curvature is a matrix."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxglm.models.layout import Layout
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.elimination import diagonal
from jaxglm.numerics.inverse import checked_inverse
from jaxglm.numerics.products import dot, gram
from jaxglm.numerics.shapes import Scalar, Vector
from jaxglm.solvers.objective import Coefficients, Objective

Scores = Float[Array, "m n"]
Curvatures = Float[Array, "m m n"] | Float[Array, " n"]
"""A matrix for each row, or a multiple of the identity."""


def lifted(basis: Basis, layout: Layout, unit: Vector) -> Basis:
    """A basis of the design as one of all the coefficients, with each predictor in its unit."""
    p, m = len(basis.T), layout.predictors
    columns, owners = layout.columns(p), layout.owners(p)
    Qt = basis.Qt
    if layout.widths:
        Qt = jnp.where((owners[:, None] == np.arange(m))[..., None], Qt[:, None], 0)
    T = basis.T * unit[owners] if layout.widths else jnp.kron(basis.T, jnp.diag(unit))
    aliased, reach, squares = (a[columns] for a in (basis.aliased, basis.reach, basis.squares))
    return Basis(Qt, T, aliased, None, reach, basis.sound, squares)


@dataclass(frozen=True)
class VectorObjective(Objective):
    """`basis.Qt` is (p, n) where the predictors share a design, and otherwise (P, m, n)."""

    @property
    def predictors(self) -> int:
        Qt = self.basis.Qt
        return Qt.shape[1] if Qt.ndim == 3 else len(self.basis.T) // len(Qt)

    def linear(self, x: Coefficients) -> Scores:
        Qt = self.basis.Qt
        if Qt.ndim == 2:
            return dot(x.reshape(len(Qt), -1).T, Qt)
        return dot(x, Qt.reshape(len(Qt), -1)).reshape(Qt.shape[1:])

    def project(self, score: Scores) -> Coefficients:
        Qt = self.basis.Qt
        if Qt.ndim == 2:
            return dot(score, Qt.T).T.ravel()
        return dot(Qt.reshape(len(Qt), -1), score.ravel())

    def row_gradients(self, score: Scores) -> Float[Array, "P n"]:
        Qt = self.basis.Qt
        if Qt.ndim == 2:
            return (Qt[:, None] * score).reshape(-1, Qt.shape[1])
        return jnp.sum(Qt * score, axis=1)

    def gram(self, Qt: Array, w: Curvatures) -> Float[Array, "P P"]:
        m, size = self.predictors, len(self.basis.T)
        if Qt.ndim == 3:
            weighted = Qt * w if w.ndim == 1 else jnp.sum(Qt[:, None] * w, axis=2)
            return dot(weighted.reshape(size, -1), Qt.reshape(size, -1).T)
        if w.ndim == 1:
            return jnp.kron(gram(Qt, w), jnp.eye(m, dtype=w.dtype))
        # Each pair of predictors is like one more model of a batch that shares the design.
        first, second = np.triu_indices(m)
        position = np.zeros((m, m), np.int32)
        position[first, second] = position[second, first] = np.arange(first.size)
        upper = jnp.concatenate([w[a, a:] for a in range(m)])
        pairs = jax.vmap(gram, (None, 0))(Qt, upper)
        return pairs[position].transpose(2, 0, 3, 1).reshape(size, size)

    def mass(self, w: Curvatures) -> Scalar:
        return jnp.sum(w) if w.ndim == 1 else jnp.sum(jnp.trace(w)) / len(w)

    def hessian_diagonal(self, w: Curvatures) -> Coefficients:
        return diagonal(self.hessian(w))

    def reach(self, step: Coefficients) -> Scalar:
        moves = self.basis.reach * jnp.abs(step)
        columns = self.predictors if self.basis.Qt.ndim == 2 else 1
        return jnp.max(jnp.sum(moves.reshape(-1, columns), axis=0))

    def inverse(self, w: Curvatures, refine: bool) -> tuple[Float[Array, "P P"], Bool[Array, ""]]:
        H = self.gram(self.basis.Qt, w)
        H = H if self.quadratic is None else H + self.quadratic
        return checked_inverse(H, self.basis.aliased, not refine)
