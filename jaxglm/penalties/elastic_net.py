"""The elastic net, and with it the lasso."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.designs.constrained import Symmetric
from jaxglm.designs.matrix import Columns, ModelMatrix
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.packing import Parameter, parameter
from jaxglm.numerics.shapes import Coefficients, Flag, Scalar, Square
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.coordinate_descent import proximal_point
from jaxglm.penalties.ridge import Shrinkage
from jaxglm.penalties.terms import Step, Term

_LEAST_L1_RATIO = 1e-3  # with which the grid of a ridge is chosen, as in glmnet


class ElasticNet(Shrinkage):
    """Adds strength · Σ factorⱼ (l1_ratio |βⱼ| + (1 − l1_ratio) βⱼ² / 2), as glum does.

    `l1_ratio=1` is the lasso. Factors and `standardize` are as for `Ridge`. A coefficient that is
    left out is exactly 0, and none has a standard error.

        fit = jg.fit(X, y, jg.Poisson(), penalty=jg.ElasticNet(0.05, 1.0))
    """

    strength: Parameter = eqx.field(converter=parameter)
    l1_ratio: Parameter = eqx.field(default=1.0, converter=parameter)
    factors: Parameter = eqx.field(default=None, converter=parameter)
    standardize: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if self.l1_ratio is None or (
            isinstance(self.l1_ratio, float) and not 0 <= self.l1_ratio <= 1
        ):
            raise ValueError(f"l1_ratio must lie between 0 and 1, not {self.l1_ratio}.")

    def value(self, coef: Array) -> Scalar:
        each = self.l1_ratio * jnp.abs(coef) + (1 - self.l1_ratio) * jnp.square(coef) / 2
        return self.strength * jnp.sum(self._by_column(each))

    def prox(self, coef: Array, step: Scalar) -> Array:
        pull = step * self.strength * self._by_column(jnp.ones_like(coef)).reshape(coef.shape)
        shrunk = jnp.sign(coef) * jnp.maximum(jnp.abs(coef) - self.l1_ratio * pull, 0)
        return shrunk / (1 + (1 - self.l1_ratio) * pull)

    def valid_parameters(self) -> Flag:
        return super().valid_parameters() & (self.l1_ratio >= 0) & (self.l1_ratio <= 1)

    @property
    def allows_mixed_precision(self) -> bool:
        return True

    def basis_field(self) -> str | None:
        # The basis is the same at every strength above 0.
        return "factors" if np.all(np.asarray(self.strength) > 0) else None

    def kept_columns(self, matrix: ModelMatrix) -> Bool[Array, " p"]:
        return self.strength * self._factors(matrix) > 0

    def design(self, matrix: ModelMatrix, plain: Design, logits: bool) -> Design:
        return Symmetric.of(plain, self.kept_columns(matrix)) if logits else plain

    def is_lasso(self) -> bool:
        strength, ratio = np.asarray(self.strength), np.asarray(self.l1_ratio)
        factors = np.asarray(1.0 if self.factors is None else self.factors)
        positive = np.all((strength > 0) & (strength < np.inf)) and np.all(
            (ratio > 0) & (ratio <= 1)
        )
        return bool(positive and np.all((factors >= 0) & (factors < np.inf)) and factors.any())

    def lasso_weights(self, matrix: ModelMatrix) -> tuple[Columns, Columns, Columns]:
        lasso = self._factors(matrix) * (sds := self._scales(matrix))
        return self.l1_ratio * lasso, (1 - self.l1_ratio) * lasso * sds, _LEAST_L1_RATIO * lasso

    def bind(self, matrix: ModelMatrix, total: Scalar, logits: bool) -> Callable[[Design], "L1"]:
        l1, l2, least = (total * self.strength * a for a in self.lasso_weights(matrix))
        penalised, p, layout = self.kept_columns(matrix), len(l1), matrix.layout

        def term(design: Design) -> L1:
            symmetric = design if isinstance(design, Symmetric) else None
            scales = diagonal(design.basis.T) if symmetric is None else symmetric.scales
            columns = np.repeat(np.arange(p), len(scales) // p) if layout else slice(None)
            return L1(
                hessian=jnp.diag(l2[columns] * scales**2),
                weights=l1[columns] * jnp.abs(scales),
                least=least[columns] * jnp.abs(scales),
                penalised=penalised[columns],
                scales=scales,
                aliased=design.basis.aliased,
                symmetric=symmetric,
            )

        return term

    def along(
        self, matrix: ModelMatrix, total: Scalar, logits: bool, design: Design
    ) -> Callable[[Scalar], Term]:
        term = replace(self.bind(matrix, total, logits)(design), inexactness=1e-3)
        return lambda a: replace(term, weights=a * term.weights, hessian=a * term.hessian)


@dataclass(frozen=True, kw_only=True)
class L1(Term):
    """Σ weights · |x|, and a diagonal quadratic. Each penalised βⱼ is xⱼ times its scale."""

    hessian: Square  # pyright: ignore[reportIncompatibleVariableOverride, reportGeneralTypeIssues]
    weights: Coefficients
    least: Coefficients
    """The weights by which a path's grid is chosen, if its own are smaller."""
    penalised: Bool[Array, " p"]
    scales: Coefficients
    aliased: Bool[Array, " p"]
    symmetric: Symmetric | None
    inexactness: float = 1e-6
    """The relative error that a step may have."""

    is_smooth = False

    def value(self, x: Coefficients) -> Scalar:
        return jnp.sum(self.weights * jnp.abs(x) + diagonal(self.hessian) * x**2 / 2)

    def gradient(self, x: Coefficients) -> Coefficients:
        """The L1 norm adds nothing where x is 0."""
        return self.weights * jnp.sign(x) + diagonal(self.hessian) * x

    def at_optimum(
        self, x: Coefficients, gradient: Coefficients, gram: Callable[[], Square]
    ) -> Self:
        # A lasso's optimum need not be unique: of dependent columns, the later keep their values.
        active = ((x != 0) | (self.weights == 0)) & ~self.aliased
        H = jax.lax.stop_gradient(gram() + self.hessian)
        kept = ldl(jnp.where(active & active[:, None], H, 0), epsilon(H) ** 0.6).kept
        return replace(self, free=active & (kept | ~self.penalised))

    def step(
        self, x: Coefficients, gradient: Coefficients, H: Square, aliased: Array, eps: float
    ) -> Step:
        l1, curvatures = self.weights, diagonal(H)
        rough = H.astype(jnp.float32) if eps > epsilon(H) else H
        z, solved = proximal_point(rough, gradient - l1 * jnp.sign(x), l1, x, self.inexactness)
        # Written so that nothing cancels where no sign changes.
        turned = l1 * jnp.abs(z) * (jnp.sign(z) - jnp.sign(x)) * jnp.sign(z)
        usable = jnp.all((curvatures > 0) | aliased | (self.penalised & (curvatures == 0)))
        return Step(z - x, jnp.abs(jnp.sum(gradient * (z - x) + turned)), solved & usable)

    def slope(self, x: Coefficients, gradient: Coefficients, step: Coefficients) -> Scalar:
        return jnp.sum(gradient * step) - jnp.sum(
            jnp.where(x == 0, self.weights * jnp.abs(step), 0)
        )

    def is_smooth_along(self, x: Coefficients, step: Coefficients) -> Flag:
        return (x == 0) | (x * (x + step) > 0) | (self.weights == 0)

    def largest_multiple(
        self, x: Coefficients, gradient: Coefficients, gram: Callable[[], Square]
    ) -> Scalar:
        weights = jnp.maximum(self.weights, self.least)
        return jnp.max(jnp.abs(gradient) / weights, where=weights > 0, initial=0) * (1 + 1e-6)

    def has_errors(self) -> Flag:
        return jnp.all(self.weights == 0)

    @property
    def pinned(self) -> Bool[Array, " p"]:
        return self.penalised

    def pinned_part(self, coef: Coefficients) -> Coefficients:
        coef = coef if self.symmetric is None else self.symmetric.centred(coef)
        real = self.penalised & ~self.aliased
        return jnp.where(real, coef / jnp.where(real, self.scales, 1), 0)
