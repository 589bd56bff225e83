"""The ridge, and what it shares with the elastic net."""

from collections.abc import Callable
from functools import partial
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxglm.designs.base import Design
from jaxglm.designs.matrix import Columns, ModelMatrix, is_semidefinite
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.packing import Parameter, parameter
from jaxglm.numerics.precision import holds_tracer
from jaxglm.numerics.products import apply
from jaxglm.numerics.shapes import Flag, Scalar, Square
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.base import Penalty
from jaxglm.penalties.terms import Quadratic, Term


class Shrinkage(Penalty):
    """A penalty with a strength, and a factor for each column.

    Its `value` knows nothing of X, so it takes a factor of 1 where none is given.
    """

    strength: eqx.AbstractVar[Parameter]
    factors: eqx.AbstractVar[Parameter]
    standardize: eqx.AbstractVar[bool]

    is_self_contained = True

    def __check_init__(self) -> None:
        if isinstance(self.strength, float) and not 0 <= self.strength < float("inf"):
            raise ValueError(
                f"A penalty's strength must be finite and at least 0, not {self.strength}."
            )

    def valid_parameters(self) -> Flag:
        valid, factors = jnp.isfinite(self.strength) & (self.strength >= 0), self.factors
        if factors is None:
            return valid
        if factors.ndim == 1:
            return valid & jnp.all(jnp.isfinite(factors) & (factors >= 0))
        return valid & is_semidefinite((factors + factors.T) / 2)

    def check_shapes(self, columns: int) -> None:
        for name, value in vars(self).items():
            if name not in ("factors", "standardize") and (value is None or np.shape(value) != ()):
                got = "None" if value is None else f"shape {np.shape(value)}"
                raise ValueError(f"penalty's {name} must be one number for a model; got {got}.")
        shapes = [(columns,), (columns, columns)][: 1 + self.is_quadratic]
        if self.factors is not None and np.shape(self.factors) not in shapes:
            matrix = f", or be a ({columns}, {columns}) matrix" * self.is_quadratic
            raise ValueError(
                f"penalty's factors must have shape ({columns},), one for each column of X"
                f"{matrix}; got {np.shape(self.factors)}."
            )

    def model_axis(self, field: str, shape: tuple[int, ...]) -> tuple[int | None, bool]:
        square = (
            field == "factors" and self.is_quadratic and len(shape) == 2 and shape[0] == shape[1]
        )
        return (0 if len(shape) > (field == "factors") and not square else None), square

    def for_columns(self, intercept: np.ndarray, width: int) -> Self:
        # The default factors are spelt out, or they would penalise the added columns into use.
        factors = np.asarray(~intercept if self.factors is None else self.factors, float)
        factors = np.pad(factors, (0, width - len(factors)))
        return eqx.tree_at(lambda a: a.factors, self, factors, is_leaf=lambda a: a is None)

    def _factors(self, matrix: ModelMatrix) -> Square | Columns:
        if self.factors is None:
            return (~matrix.intercepts()).astype(matrix.X.dtype)
        factors = matrix.with_ancillary((self.factors + self.factors.T) / 2)
        return factors if factors.ndim == 1 else matrix.with_ancillary(factors.T)

    def _scales(self, matrix: ModelMatrix) -> Columns | float:
        return matrix.standard_deviations() if self.standardize else 1.0

    def _by_column(self, coef: Array) -> Array:
        """Each column's factor times its coefficients."""
        coef = jnp.asarray(coef).reshape(len(coef), -1)
        if self.factors is None:
            return coef
        return jnp.stack([apply(jnp.asarray(self.factors), one) for one in coef.T], axis=1)


class Ridge(Shrinkage):
    """Adds strength · Σ factorⱼ βⱼ² / 2 to the weighted mean of the row losses, as glum does.

    By default the first column of ones has factor 0 and every other column 1. A (p, p) `factors`
    is a positive semi-definite matrix P, and the penalty is then strength · βᵀ P β / 2. With
    `standardize`, each βⱼ is penalised as if its column had a standard deviation of 1.

        fit = jg.fit(X, y, jg.Poisson(), penalty=jg.Ridge(0.1))
    """

    strength: Parameter = eqx.field(converter=parameter)
    factors: Parameter = eqx.field(default=None, converter=parameter)
    standardize: bool = eqx.field(default=False, static=True, kw_only=True)

    is_quadratic = True

    def value(self, coef: Array) -> Scalar:
        return self.strength * jnp.sum(jnp.ravel(coef) * self._by_column(coef).ravel()) / 2

    @property
    def is_streamable(self) -> bool:
        return not self.standardize

    def host_hessian(self) -> np.ndarray:
        S = self.strength * np.asarray(self.factors, float)
        return np.diag(S) if S.ndim == 1 else (S + S.T) / 2

    def unpenalised_count(self) -> int | None:
        traced = holds_tracer(self.strength)
        if holds_tracer(self.factors) or not (traced or np.all(np.asarray(self.strength) > 0)):
            return None
        if self.factors is None:
            return 1
        factors = np.asarray(self.factors)
        return int(np.sum(factors == 0)) if factors.ndim == 1 and np.all(factors >= 0) else None

    def separable(self, matrix: ModelMatrix, logits: bool) -> tuple[Columns, Square]:
        factors = jnp.asarray(self._factors(matrix) * self._scales(matrix) ** 2)
        return factors, self.strength * _mixing(matrix, logits)

    def with_factors(self, factors: Columns) -> "Ridge":
        return Ridge(self.strength, factors)

    def _hessian(self, matrix: ModelMatrix) -> Square | Columns:
        factors, scales = self.strength * self._factors(matrix), self._scales(matrix)
        return factors * scales * (scales if factors.ndim == 1 else jnp.reshape(scales, (-1, 1)))

    def ridge(self, matrix: ModelMatrix) -> Square | Columns:
        S = jnp.where(
            self.valid_parameters(), jnp.sum(matrix.used_rows()) * self._hessian(matrix), 0
        )
        if len(matrix.X) >= matrix.X.shape[1] or epsilon(matrix.X) < 1e-10:
            return S
        # Where a wide model separates its rows, their weights fall to the size of a weak penalty.
        # A basis halfway to that keeps either case within the reach of float32.
        own = S if S.ndim == 1 else diagonal(S)
        ratio = jnp.sum(matrix.squares(), where=own > 0) / jnp.sum(own)
        return S * jnp.sqrt(jnp.where(jnp.isfinite(ratio), jnp.maximum(ratio / 30, 1), 1))

    def bind(self, matrix: ModelMatrix, total: Scalar, logits: bool) -> Callable[[Design], Term]:
        S, layout = total * self._hessian(matrix), matrix.layout
        if layout is not None and layout.predictor and not layout.widths:
            S = jnp.kron(S if S.ndim == 2 else jnp.diag(S), _mixing(matrix, logits))
        return partial(Quadratic.of, S)


def _mixing(matrix: ModelMatrix, logits: bool) -> Square:
    """The Hessian in one column's coefficients. For logits, that of the least Σ βⱼ² over all the
    classes, given the differences from class 0."""
    m = matrix.layout.predictors if matrix.layout else 1
    return jnp.asarray(np.eye(m) - logits / (m + 1), matrix.X.dtype)
