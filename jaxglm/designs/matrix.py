"""The model matrix X as it was given, from which a design is made."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxglm.designs.base import Design
from jaxglm.designs.blocks import blocks
from jaxglm.designs.dense import Dense
from jaxglm.designs.layout import Layout
from jaxglm.numerics.basis import (
    Basis,
    orthogonalise,
    partly_orthogonalise,
    rescale_only,
    side_by_side,
)
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.precision import namespace
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Coefficients, Predictors, Rows, Square
from jaxglm.numerics.special import epsilon, where

Columns = Float[Array, " p"]


class ModelMatrix(NamedTuple):
    """X, with the weights that remove some of its rows."""

    X: Float[Array, "n p"]
    weights: Rows | None
    frequency: Rows | None
    layout: Layout | None

    def used_rows(self) -> Bool[Array, " n"]:
        """The rows that neither a weight nor a frequency of 0 removes."""
        given = [factor != 0 for factor in (self.weights, self.frequency) if factor is not None]
        return given[0] & given[-1] if given else namespace(self.X).ones(len(self.X), bool)

    def cleaned(self) -> Float[Array, "n p"]:
        """X with zeros in removed rows and in place of anything not finite."""
        return where(self.used_rows()[:, None] & jnp.isfinite(self.X), self.X, 0)

    def _blocks(self) -> list[slice]:
        return self.layout.blocks() if self.layout else [slice(None)]

    def with_ancillary(self, values: Columns) -> Columns:
        """A value for each of the user's columns, with 0 for any that the likelihood adds."""
        return values if self.layout is None else self.layout.with_added(values)

    def intercepts(self) -> Bool[Array, " p"]:
        """In each predictor's design, the first column of ones."""
        used = self.used_rows()
        return jnp.concatenate([first_ones(self.X[:, block], used) for block in self._blocks()])

    def standard_deviations(self) -> Columns:
        """Those of the columns, weighted; 1 for a constant one."""
        w = jnp.asarray(self.used_rows(), self.X.dtype)
        for factor in (self.weights, self.frequency):
            w = w if factor is None else w * where(w > 0, factor, 0)
        mean, variance = self.moments(w / where(jnp.sum(w) > 0, jnp.sum(w), 1))
        return jnp.sqrt(where(variance > (100 * epsilon(w) * mean) ** 2, variance, 1))

    def moments(self, w: Rows) -> tuple[Columns, Columns]:
        """The columns' means and variances, under weights that sum to 1."""
        mean = dot(w, X := self.cleaned())
        return mean, dot(w, (X - mean) ** 2)

    def squares(self) -> Columns:
        """The columns' sums of squares."""
        return jnp.sum(self.cleaned() ** 2, axis=0)

    def mv(self, coef: Coefficients) -> Predictors:
        """X β."""
        if self.layout is None or not self.layout.predictor:
            return dot(self.cleaned(), coef)
        return self.layout.linear(coef, self.cleaned().T)

    def rmv(self, score: Predictors) -> Coefficients:
        """Xᵀ s."""
        sums, p = dot(score, self.cleaned()), self.X.shape[1]
        if self.layout is None or not self.layout.predictor:
            return sums
        return sums[self.layout.owners(p), self.layout.columns(p)]

    def augmented(self, ridge: Square | Columns | None) -> Float[Array, "rows p"]:
        """X over pseudo-rows with the inner products `ridge`, so that a direction which a penalty
        determines is neither aliased nor separating."""
        return self.cleaned() if ridge is None else jnp.concatenate([self.cleaned(), root(ridge)])

    def basis(
        self, augmented: Float[Array, "rows p"], kept: Bool[Array, " p"] | None = None
    ) -> Basis:
        """A basis for `augmented`, in which any `kept` columns have coefficients of their own."""
        n = len(self.X)
        bases = [
            orthogonalise(augmented[:, block]).first_rows(n)
            if kept is None
            else partly_orthogonalise(augmented[:n, block], kept[block])
            for block in self._blocks()
        ]
        return self._over_used_rows(side_by_side(bases) if len(bases) > 1 else bases[0])

    def diagonal_basis(self, ridge: Square | Columns | None) -> Basis:
        """A basis that only scales the columns, and so holds no p × p array."""
        extra = 0.0 if ridge is None else ridge if ridge.ndim == 1 else diagonal(ridge)
        return self._over_used_rows(rescale_only(self.cleaned(), extra))

    def _over_used_rows(self, basis: Basis) -> Basis:
        """A basis whose mean squares, and so a solver's tolerance, no removed row dilutes."""
        if self.weights is None and self.frequency is None:
            return basis
        used = jnp.maximum(jnp.sum(self.used_rows(), dtype=basis.squares.dtype), 1)
        return basis._replace(squares=basis.squares * (len(self.X) / used))

    def with_rows(self, basis: Basis) -> Basis:
        """A basis with its Q formed from this X, so that it follows X's derivatives."""
        X, T = self.cleaned(), basis.T
        return basis._replace(Qt=(X * T).T if T.ndim == 1 else dot(T.T, X.T))

    def design(self, basis: Basis, unit: Array) -> Design:
        """The design of all the coefficients, given the unit of each predictor."""
        return blocks(basis, self.layout, unit) if self.layout and unit.ndim else Dense(basis)


def first_ones(X: PyTree, used: PyTree) -> PyTree:
    """Which column is the first that is 1 in every row in use, in NumPy or in JAX."""
    ones = ((X == 1) | ~used[:, None]).all(axis=0)
    return ones & (ones.cumsum() == 1)


def root(P: Square | Columns) -> Square:
    """R with Rᵀ R = P, for a positive semi-definite matrix or its diagonal."""
    if P.ndim == 1:
        return jnp.diag(jnp.sqrt(P))
    factors = ldl(P, 1000 * epsilon(P))
    rows = jnp.triu(dot(factors.lower, P)) / jnp.sqrt(factors.pivots)[:, None]
    return where(factors.kept[:, None], rows, 0)


def is_semidefinite(P: Square) -> Bool[Array, ""]:
    R, sizes = root(P), jnp.sqrt(diagonal(P))
    return jnp.all(jnp.abs(dot(R.T, R) - P) <= 10 * epsilon(P) ** 0.4 * sizes * sizes[:, None])
