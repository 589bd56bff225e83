"""A model's design and penalty, which are all that its basis depends on."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.models.layout import Layout
from jaxglm.models.penalties import Ridge, default_factors, root
from jaxglm.numerics.basis import Basis, orthogonalise, rescale_only, side_by_side
from jaxglm.numerics.elimination import diagonal


class Design(NamedTuple):
    """X as given, with the weights that remove some of its rows."""

    X: Float[Array, "n p"]
    weights: Float[Array, " n"] | None
    frequency: Float[Array, " n"] | None
    penalty: Ridge | None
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

    def penalty_matrix(self) -> Float[Array, "p p"] | Float[Array, " p"] | None:
        """The penalty's Hessian, or its diagonal, beside the mean of the row losses."""
        if self.penalty is None:
            return None
        blocks = self.several.blocks() if self.several else [slice(None)]
        default = [default_factors(self.X[:, block], self.used_rows()) for block in blocks]
        return self.penalty.matrix(jnp.concatenate(default).astype(self.X.dtype))

    def _ridge(self) -> Float[Array, "p p"] | Float[Array, " p"] | None:
        """The penalty's Hessian, or its diagonal, beside rows of weight 1."""
        if self.penalty is None or (matrix := self.penalty_matrix()) is None:
            return None
        return jnp.where(self.penalty.valid_parameters(), jnp.sum(self.used_rows()) * matrix, 0)

    def augmented(self) -> Float[Array, "rows p"]:
        """X over the penalty's pseudo-rows, so that a direction the penalty sees is not aliased."""
        ridge = self._ridge()
        return self.cleaned() if ridge is None else jnp.concatenate([self.cleaned(), root(ridge)])

    def basis(self, matrix_free: bool) -> Basis:
        """A basis for the rows in use; if `matrix_free`, one that only scales the columns."""
        if self.several:
            bases = (orthogonalise(self.augmented()[:, block]) for block in self.several.blocks())
            return side_by_side([basis.first_rows(len(self.X)) for basis in bases])
        if not matrix_free:
            return orthogonalise(self.augmented()).first_rows(len(self.X))
        ridge = self._ridge()
        extra = 0.0 if ridge is None else ridge if ridge.ndim == 1 else diagonal(ridge)
        return rescale_only(self.cleaned(), extra)
