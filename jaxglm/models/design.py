"""A model's design and penalty, which are all that its basis depends on."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.models.penalties import Ridge, root
from jaxglm.numerics.basis import Basis, orthogonalise, rescale_only
from jaxglm.numerics.elimination import diagonal


class Design(NamedTuple):
    """X as given, with the weights that remove some of its rows."""

    X: Float[Array, "n p"]
    weights: Float[Array, " n"] | None
    frequency: Float[Array, " n"] | None
    penalty: Ridge | None

    def used_rows(self) -> Bool[Array, " n"]:
        """The rows that neither a weight nor a frequency of 0 removes."""
        used = jnp.ones(len(self.X), bool)
        for factor in (self.weights, self.frequency):
            used = used if factor is None else used & (factor != 0)
        return used

    def cleaned(self) -> Float[Array, "n p"]:
        """X with zeros in removed rows and in place of anything not finite."""
        return jnp.where(self.used_rows()[:, None] & jnp.isfinite(self.X), self.X, 0)

    def _ridge(self) -> Float[Array, "p p"] | Float[Array, " p"] | None:
        """The penalty's Hessian, or its diagonal, beside rows of weight 1."""
        if self.penalty is None:
            return None
        used = self.used_rows()
        ridge = jnp.sum(used) * self.penalty.matrix(self.X, used)
        return jnp.where(self.penalty.valid_parameters(), ridge, 0)

    def augmented(self) -> Float[Array, "rows p"]:
        """X over the penalty's pseudo-rows, so that a direction the penalty sees is not aliased."""
        ridge = self._ridge()
        return self.cleaned() if ridge is None else jnp.concatenate([self.cleaned(), root(ridge)])

    def basis(self, matrix_free: bool) -> Basis:
        """A basis for the rows in use; if `matrix_free`, one that only scales the columns."""
        if not matrix_free:
            return orthogonalise(self.augmented()).first_rows(len(self.X))
        ridge = self._ridge()
        extra = 0.0 if ridge is None else ridge if ridge.ndim == 1 else diagonal(ridge)
        return rescale_only(self.cleaned(), extra)
