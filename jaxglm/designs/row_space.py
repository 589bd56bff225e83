"""A design with more columns than rows, in the span of its rows.

Let Z be the penalised columns, scaled so that a ridge treats them alike. Its optimum satisfies
λ β = −Zᵀ s, and so lies in the span of Z's n rows. With an orthonormal basis Q of that span, the n
columns Z Q under the same ridge give the same fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.matrix import Columns
from jaxglm.numerics.basis import orthogonalise
from jaxglm.numerics.ldl import ldl
from jaxglm.numerics.loops import while_loop
from jaxglm.numerics.products import dot, inner_products
from jaxglm.numerics.special import epsilon, where

Matrix = Float[Array, "n p"]


class RowSpace(NamedTuple):
    """The narrow design has the `kept` columns as they are, and then Z Q. Q is a constant."""

    kept: Int[Array, " k"]
    """The unpenalised columns, and then those that are largest for their penalty."""
    Qt: Float[Array, "n p"]
    """With rows of zeros beyond the rank of Z."""

    @staticmethod
    def of(X: Matrix, factors: Columns, k: int) -> "RowSpace":
        """For a ridge with these factors, of which at most k are 0."""
        X, factors = jax.lax.stop_gradient((X, factors))
        sizes = where(factors > 0, jnp.max(jnp.abs(X), axis=0) / jnp.sqrt(factors), jnp.inf)
        space = RowSpace(jnp.sort(jax.lax.top_k(sizes, k)[1]), jnp.zeros_like(X))
        Z = X * space.scales(factors)

        def extend(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            # What was taken for rounding error in one round is a row of its own in the next.
            count, Qt, _ = state
            rows = where(jnp.any(Qt != 0, axis=1)[:, None], Qt, space._replace(Qt=Qt).outside(Z))
            Qt = orthogonalise(rows.T).Qt
            gram = ldl(inner_products(Qt), 4 * epsilon(X))
            Qt = dot(gram.lower * jnp.sqrt(gram.reciprocals)[:, None], Qt)
            return count + 1, Qt, space._replace(Qt=Qt).holds(X, factors, 0.7)

        first = (jnp.int32(0), space.Qt, jnp.array(False))
        return space._replace(Qt=while_loop(lambda s: ~s[2] & (s[0] < 3), extend, first)[1])

    def scales(self, factors: Columns) -> Columns:
        """Z is X times these, which are 0 for the kept columns."""
        spanned = jnp.ones(len(factors), bool).at[self.kept].set(False)
        return where(spanned, jax.lax.rsqrt(where(spanned, factors, 1)), 0)

    def narrowed(self, X: Matrix, factors: Columns) -> tuple[Float[Array, "n k+n"], Columns]:
        """The narrow design, and its ridge's factors."""
        X = jnp.concatenate([X[:, self.kept], dot(X * self.scales(factors), self.Qt.T)], axis=1)
        return X, jnp.pad(factors[self.kept], (0, len(self.Qt)), constant_values=1)

    def widened(self, narrow: Float[Array, "k+n q"], factors: Columns) -> Float[Array, "p q"]:
        """Coefficients of the narrow design, as X's."""
        k = len(self.kept)
        spanned = self.scales(factors)[:, None] * dot(self.Qt.T, narrow[k:])
        return spanned.at[self.kept].set(narrow[:k])

    def coordinates(self, coef: Float[Array, "p q"], factors: Columns) -> Float[Array, "k+n q"]:
        """Coefficients of the narrow design that give the same η."""
        return jnp.concatenate([coef[self.kept], dot(self.Qt, jnp.sqrt(factors)[:, None] * coef)])

    def outside(self, Z: Float[Array, "q p"]) -> Float[Array, "q p"]:
        """The parts of some rows that are orthogonal to the span."""
        return Z - dot(dot(Z, self.Qt.T), self.Qt)

    def holds(self, X: Matrix, factors: Columns, digits: float = 0.55) -> Bool[Array, ""]:
        """Whether the rows lie in the span, to this share of each column's digits."""
        Z = X * self.scales(factors)
        sizes = jnp.max(jnp.abs(Z), axis=0)
        return jnp.all(jnp.abs(self.outside(Z)) <= epsilon(X) ** digits * sizes)
