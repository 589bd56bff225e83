"""A design that is held as an array, for one predictor."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.designs.base import Design
from jaxglm.numerics.inverse import inverse_gram
from jaxglm.numerics.products import dot, gram, project
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar, Square


class Dense(Design):
    """Q is `basis.Qt`, transposed."""

    def mv(self, x: Coefficients) -> Rows:
        return dot(x.astype(self.dtype), self.basis.Qt)

    def rmv(self, score: Rows) -> Coefficients:
        return project(self.basis.Qt, score)

    def gram(self, w: Rows) -> Square:
        return gram(self.basis.Qt, w)

    def gram_diagonal(self, w: Rows) -> Coefficients:
        return project(self.basis.Qt**2, w)

    def inverse(
        self, w: Rows, extra: Square | None, refine: bool
    ) -> tuple[Square, Bool[Array, ""]]:
        return inverse_gram(self.basis.Qt, w, extra, self.basis.aliased, refine)

    def bound_mv(self, sizes: Coefficients, by_row: bool) -> Scalar | Rows:
        return dot(sizes, jnp.abs(self.basis.Qt)) if by_row else self.reach(sizes)

    def rows(self) -> Float[Array, "p n"]:
        return self.basis.Qt
