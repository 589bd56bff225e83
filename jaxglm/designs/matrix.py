"""A model's design and penalty, which are all that its basis depends on."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.designs.layout import Layout
from jaxglm.numerics.basis import (
    Basis,
    orthogonalise,
    partly_orthogonalise,
    rescale_only,
    side_by_side,
)
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.shrinkage import ElasticNet, Penalty, Shrinkage, default_factors, root
from jaxglm.solvers.objective import Sparsity

Columns = Float[Array, " p"]


class Design(NamedTuple):
    """X as given, with the weights that remove some of its rows."""

    X: Float[Array, "n p"]
    weights: Float[Array, " n"] | None
    frequency: Float[Array, " n"] | None
    penalty: Penalty | None
    several: Layout | None = None
    """Given where X is the designs of several predictors, side by side."""

    def used_rows(self) -> Bool[Array, " n"]:
        """The rows that neither a weight nor a frequency of 0 removes."""
        used = jnp.ones(len(self.X), bool)
        for factor in (self.weights, self.frequency):
            used = used if factor is None else used & (factor != 0)
        return used

    def cleaned(self) -> Float[Array, "n p"]:
        """X with zeros in removed rows and in place of anything not finite."""
        return jnp.where(self.used_rows()[:, None] & jnp.isfinite(self.X), self.X, 0)

    def _blocks(self) -> list[slice]:
        return self.several.blocks() if self.several else [slice(None)]

    def _factors(self, penalty: Shrinkage) -> Float[Array, "p p"] | Columns:
        if penalty.factors is not None:
            return (penalty.factors + penalty.factors.T) / 2
        default = [default_factors(self.X[:, block], self.used_rows()) for block in self._blocks()]
        return jnp.concatenate(default).astype(self.X.dtype)

    def _scales(self, penalty: Shrinkage) -> Columns:
        """The weighted standard deviations if the penalty standardizes; 1 if constant."""
        if not penalty.standardize:
            return jnp.ones_like(self.X[0])
        w, X = self.used_rows().astype(self.X.dtype), self.cleaned()
        for factor in (self.weights, self.frequency):
            w = w if factor is None else w * jnp.where(w > 0, factor, 0)
        w /= jnp.where(jnp.sum(w) > 0, jnp.sum(w), 1)
        mean = dot(w, X)
        variance = dot(w, (X - mean) ** 2)
        return jnp.sqrt(jnp.where(variance > (100 * epsilon(X) * mean) ** 2, variance, 1))

    def penalty_matrix(self) -> Float[Array, "p p"] | Columns | None:
        """The penalty's Hessian, or its diagonal, beside the mean of the row losses."""
        if not isinstance(penalty := self.penalty, Shrinkage):
            return None
        factors, scales = self._factors(penalty), self._scales(penalty)
        share = 1 - penalty.l1_ratio if isinstance(penalty, ElasticNet) else 1
        return (
            penalty.strength
            * share
            * factors
            * scales
            * (scales[:, None] if factors.ndim > 1 else scales)
        )

    def sparsity(self) -> Sparsity | None:
        """An elastic net's L1 weights, beside the mean of the row losses."""
        if not isinstance(penalty := self.penalty, ElasticNet):
            return None
        factors = penalty.strength * self._factors(penalty)
        return Sparsity(penalty.l1_ratio * factors * self._scales(penalty), factors > 0)

    def _ridge(self) -> Float[Array, "p p"] | Columns | None:
        """The penalty's Hessian, or its diagonal, beside rows of weight 1."""
        if self.penalty is None or (matrix := self.penalty_matrix()) is None:
            return None
        if (sparsity := self.sparsity()) is not None:
            # Of an elastic net, all that matters here is which columns it holds in check.
            return jnp.where(sparsity.penalised, 1 + jnp.sum(self.cleaned() ** 2, axis=0), 0)
        matrix = jnp.where(self.penalty.valid_parameters(), jnp.sum(self.used_rows()) * matrix, 0)
        if len(self.X) >= self.X.shape[1] or epsilon(self.X) < 1e-10:
            return matrix
        # Where a wide model separates its rows, their weights fall to the size of a weak penalty.
        # A basis halfway to that keeps either case within the reach of float32.
        own = matrix if matrix.ndim == 1 else diagonal(matrix)
        ratio = jnp.sum(jnp.where(own > 0, self.cleaned(), 0) ** 2) / jnp.sum(own)
        return matrix * jnp.sqrt(jnp.where(jnp.isfinite(ratio), jnp.maximum(ratio / 30, 1), 1))

    def augmented(self) -> Float[Array, "rows p"]:
        """X over the penalty's pseudo-rows, so that a direction the penalty sees is not aliased."""
        ridge = self._ridge()
        return self.cleaned() if ridge is None else jnp.concatenate([self.cleaned(), root(ridge)])

    def basis(self, matrix_free: bool) -> Basis:
        """A basis for the rows in use; if `matrix_free`, one that only scales the columns."""
        if not matrix_free:
            return self.basis_of(self.augmented())
        ridge = self._ridge()
        extra = 0.0 if ridge is None else ridge if ridge.ndim == 1 else diagonal(ridge)
        return rescale_only(self.cleaned(), extra)

    def basis_of(self, augmented: Float[Array, "rows p"]) -> Basis:
        """The basis of `augmented`, in which more rows or columns may have been zeroed."""
        n, sparsity = len(self.X), self.sparsity()
        bases = [
            orthogonalise(augmented[:, block]).first_rows(n)
            if sparsity is None
            else partly_orthogonalise(augmented[:n, block], sparsity.penalised[block])
            for block in self._blocks()
        ]
        return side_by_side(bases) if self.several else bases[0]
