"""A design that many models share, with one more column that is each model's own."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.designs.base import Design
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.products import dot, gram, project
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar, Square


class Bordered(Design):
    """`basis.Qt` holds only the shared columns, so that a `vmap` does not copy them."""

    column: Rows

    @staticmethod
    def of(shared: Basis, column: Rows, scale: Scalar) -> "Bordered":
        """The last coefficient is that of `column`, which `scale` brings to a size near 1. A scale
        of 0 makes it aliased. The others are left in the shared basis."""
        column = column * scale
        basis = shared._replace(
            T=jnp.diag(jnp.append(~shared.aliased, scale)),
            aliased=jnp.append(shared.aliased, scale == 0),
            reach=jnp.append(shared.reach, jnp.max(jnp.abs(column))),
            squares=jnp.append(shared.squares, jnp.mean(column**2)),
        )
        return Bordered(basis, column)

    def mv(self, x: Coefficients) -> Rows:
        return dot(x[:-1], self.basis.Qt) + x[-1] * self.column

    def rmv(self, score: Rows) -> Coefficients:
        return jnp.append(project(self.basis.Qt, score), jnp.sum(score * self.column))

    def gram(self, w: Rows) -> Square:
        Qt, column = self.basis.Qt, self.column.astype(w.dtype)
        side, corner = project(Qt, w * column), jnp.sum(w * column**2)
        return jnp.block([[gram(Qt, w), side[:, None]], [side, corner]])

    def inverse(
        self, w: Rows, extra: Square | None, refine: bool
    ) -> tuple[Square, Bool[Array, ""]]:
        return super().inverse(w, extra, False)

    def rows(self) -> Float[Array, "p n"]:
        return jnp.concatenate([self.basis.Qt, self.column[None]])
