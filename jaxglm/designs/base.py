"""The design: the linear map from a model's coefficients to its rows' predictors."""

import abc
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import checked_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Coefficients, Predictors, Rows, Scalar, Square

if TYPE_CHECKING:
    from jaxglm.designs.matrix import ModelMatrix

Weights = Float[Array, "*m n"]
"""The rows' curvatures: a number or a matrix for each."""


class Design(eqx.Module):
    """Q = X T, for a `basis` in which the columns are far from dependent.

    A subclass needs only `mv` and `rmv`. It overrides whatever else its structure makes cheaper.
    One that is made with `Basis.identity` can be given to `fit` or `fit_many` as X.
    """

    basis: Basis

    allows_mixed_precision: ClassVar[bool] = True

    @abc.abstractmethod
    def mv(self, x: Coefficients) -> Predictors:
        """Q x."""

    @abc.abstractmethod
    def rmv(self, score: Predictors) -> Coefficients:
        """Qᵀ s."""

    def weigh(self, w: Weights, linear: Predictors) -> Predictors:
        """W times a change in the predictors."""
        return w * linear

    def gram(self, w: Weights) -> Square:
        """Qᵀ W Q."""
        return jax.lax.map(lambda x: self.rmv(self.weigh(w, self.mv(x))), self._axes())

    def gram_diagonal(self, w: Weights) -> Coefficients:
        return diagonal(self.gram(w))

    def inverse(
        self, w: Weights, extra: Square | None, refine: bool
    ) -> tuple[Square, Bool[Array, ""]]:
        """(Qᵀ W Q + extra)⁻¹, differentiably, and whether it is accurate. Unless asked to `refine`
        it, that allows for a basis that was made for more rows than have any weight."""
        H = self.gram(w) if extra is None else self.gram(w) + extra
        return checked_inverse(H, self.basis.aliased, not refine)

    def mass(self, w: Weights) -> Scalar:
        """The sum of the rows' curvatures."""
        return jnp.sum(w)

    def reach(self, step: Coefficients) -> Scalar:
        """A bound on how far a step moves any row's η."""
        return jnp.sum(self.basis.reach * jnp.abs(step))

    def bound_mv(self, sizes: Coefficients, by_row: bool) -> Scalar | Rows:
        """A bound on |Q| times the sizes of a step: one for all rows, or perhaps one for each."""
        return self.reach(sizes)

    def bound_rmv(self, sizes: Predictors) -> Scalar | Coefficients:
        """About |Q|ᵀ times the sizes of the scores, where Q's elements are of size 1."""
        return jnp.sum(sizes)

    def rows(self) -> Float[Array, "p *m n"]:
        """Qᵀ in full."""
        return jax.lax.map(self.mv, self._axes())

    def row_gradients(self, score: Predictors) -> Float[Array, "p n"]:
        """Each row's part of Qᵀ s."""
        parts = self.rows() * score
        return parts if score.ndim == 1 else jnp.sum(parts, axis=1)

    def row_covariances(self, covariance: Square) -> Weights:
        """The covariance of each row's η, from that of the coefficients."""
        Qt = self.rows()
        if Qt.ndim == 2:
            return jnp.sum(Qt * dot(covariance, Qt), axis=0)
        pulled = dot(covariance, Qt.reshape(len(Qt), -1)).reshape(Qt.shape)
        return jnp.sum(Qt[:, :, None] * pulled[:, None], axis=0)

    def rmv_by(self, score: Predictors, ids: Int[Array, " n"], count: int) -> Float[Array, "g p"]:
        """Qᵀ s over the rows of each group."""
        return jax.ops.segment_sum(self.row_gradients(score).T, ids, count)

    def mv_by(self, V: Float[Array, "g p"], ids: Int[Array, " n"], like: Predictors) -> Predictors:
        """Each row's Q v, for its own group's row v of V."""
        return jax.linear_transpose(self.row_gradients, like)(V[ids].T)[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of coefficients."""
        p = len(self.basis.reach)
        return eqx.filter_eval_shape(type(self).mv, self, np.zeros(p, np.float32)).shape[-1], p

    ndim: ClassVar[int] = 2

    def matrix(self, weights: Rows | None, frequency: Rows | None) -> "ModelMatrix":
        """X itself, for a design that was given as X. A program forms it only if it reads it."""
        from jaxglm.designs.matrix import ModelMatrix

        return ModelMatrix(self.rows().T, weights, frequency, None)

    @property
    def aliased(self) -> Bool[Array, " p"]:
        """Which of the user's coefficients are."""
        return self.basis.aliased

    @property
    def matrix_free(self) -> bool:
        """Whether no p × p matrix may be formed."""
        return self.basis.T.ndim == 1

    @property
    def dtype(self) -> np.dtype:
        return self.basis.T.dtype if self.basis.Qt is None else self.basis.Qt.dtype

    def astype(self, dtype: DTypeLike) -> Self:
        """The design with its products in another precision, if it can take them so."""
        if self.basis.Qt is None:
            return self
        return replace(self, basis=self.basis._replace(Qt=self.basis.Qt.astype(dtype)))

    def every(self, stride: int) -> Self:
        """The design of one row in `stride`, where `basis.Qt` holds the rows."""
        return replace(self, basis=self.basis._replace(Qt=self.basis.Qt[..., ::stride]))

    def _axes(self) -> Square:
        return jnp.eye(len(self.basis.reach), dtype=self.basis.T.dtype)
