"""The base class of penalties, and the terms that they add to an objective."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.designs.matrix import Columns, ModelMatrix, is_semidefinite
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.families.rows import RowTerms
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.draws import generic
from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.pickling import HoldsFunctions
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Coefficients, Flag, Predictors, Scalar, Square

RowFunction = Callable[[Predictors, Flag], RowTerms]
"""From Q x and a choice of curvature, as in `Likelihood.terms`, to the rows' terms."""


class Step(NamedTuple):
    """A step towards the minimum of an objective's local quadratic."""

    direction: Coefficients
    decrement: Scalar
    """Minus the objective's derivative along it."""
    definite: Bool[Array, ""]
    """Whether the Hessian determined it."""


@dataclass(frozen=True, kw_only=True)
class Term:
    """A penalty as a function of the coefficients x on a design. This one adds nothing."""

    hessian: Square | Coefficients | None = None
    """That of its smooth part, or the diagonal of that. See `at`."""
    free: Bool[Array, " p"] | None = None
    """At a non-smooth optimum, an independent set of the coefficients that can move."""

    is_convex: ClassVar[bool] = True
    is_smooth: ClassVar[bool] = True
    couples_rows: ClassVar[bool] = False
    """Whether it makes a row's score depend on other rows' η. Its optimum is then always finite."""

    def value(self, x: Coefficients) -> Scalar | float:
        return 0.0

    def gradient(self, x: Coefficients) -> Coefficients | float:
        return 0.0

    def coef_gradient(self, coef: Coefficients) -> Coefficients | float:
        """The gradient in the user's coefficients."""
        return 0.0

    def rows(self, plain: RowFunction) -> RowFunction:
        """The rows' terms under the penalty."""
        return plain

    def at(self, x: Coefficients, positive: Flag = False) -> Self:
        """The term with its `hessian` at x, or a `positive` matrix in place of that."""
        return self

    def at_optimum(
        self, x: Coefficients, gradient: Coefficients, gram: Callable[[], Square]
    ) -> Self:
        """`at`, with `free` too. `gradient` is the objective's, and `gram` gives the information."""
        return self.at(x)

    def step(
        self, x: Coefficients, gradient: Coefficients, H: Square, aliased: Array, eps: float
    ) -> Step:
        """The Newton step, from the objective's gradient and a Hessian of precision `eps`."""
        factors = ldl(H, 4 * eps)
        direction = -factors.solve(gradient)
        return Step(direction, -jnp.sum(gradient * direction), jnp.all(factors.kept | aliased))

    def slope(self, x: Coefficients, gradient: Coefficients, step: Coefficients) -> Scalar:
        """The objective's derivative along a step, as that arrives at x."""
        return jnp.sum(gradient * step)

    def is_smooth_along(self, x: Coefficients, step: Coefficients) -> Flag:
        """Whether a step from x meets no kink, in each coefficient or in all."""
        return True

    def has_errors(self) -> Flag:
        """Whether the inverse Hessian is a covariance."""
        return True

    @property
    def pinned(self) -> Bool[Array, " p"] | None:
        """The coefficients that a start leaves at 0, since the term is not smooth in them."""
        return None

    def pinned_part(self, coef: Coefficients) -> Coefficients | None:
        """The x that has the user's values for those, and 0 for the others."""
        return None

    def pull(self, coef: Coefficients) -> Coefficients | float:
        """The first `hessian` times the x of the user's coefficients."""
        return 0.0


@dataclass(frozen=True, kw_only=True)
class Quadratic(Term):
    """βᵀ S β / 2, with β = T x. Taken through S, the gradient does not cancel."""

    S: Square | Coefficients
    T: Square | Coefficients

    @classmethod
    def of(cls, S: Square | Coefficients, design: Design, **fields: object) -> Self:
        T = design.basis.T
        if T.ndim == 1:
            hessian = T * S * (T if S.ndim == 1 else T[:, None])
        else:
            hessian = dot(T.T * S, T) if S.ndim == 1 else dot(T.T, dot(S, T))
        return cls(hessian=hessian, S=S, T=T, **fields)  # pyright: ignore[reportArgumentType]

    def value(self, x: Coefficients) -> Scalar:
        return jnp.sum(x * self.gradient(x)) / 2

    def gradient(self, x: Coefficients) -> Coefficients:
        return apply(self.T.T, self.coef_gradient(apply(self.T, x)))

    def coef_gradient(self, coef: Coefficients) -> Coefficients:
        return apply(self.S, coef)

    def pull(self, coef: Coefficients) -> Coefficients:
        return apply(self.T.T, apply(self.S, coef))


@dataclass(frozen=True, kw_only=True)
class Smooth(Quadratic):
    """Any smooth function of β, by autodiff. S is a typical Hessian, which serves for a start."""

    function: Callable[[Coefficients], Scalar]

    is_convex = False

    def value(self, x: Coefficients) -> Scalar:
        return self.function(apply(self.T, x))

    def coef_gradient(self, coef: Coefficients) -> Coefficients:
        return _finite(jax.grad(self.function)(coef))

    def at(self, x: Coefficients, positive: Flag = False) -> Self:
        S = _finite(jax.hessian(self.function)(apply(self.T, x)))
        S = jnp.where(positive, jnp.diag(jnp.sum(jnp.abs(S), axis=1)), S)
        return replace(self, hessian=dot(self.T.T, dot(S, self.T)))


def _finite(derivative: Array) -> Array:
    """Autodiff gives 0 × ∞ for some derivatives at 0, such as those of |β| ** 1.5."""
    return jnp.where(jnp.isfinite(derivative), derivative, 0)


class Penalty(eqx.Module, HoldsFunctions):
    """Any penalty. `value(coef)` is added to the weighted mean of the row losses.

        class Smoothness(jg.Penalty):
            strength: float

            def value(self, coef):
                return self.strength * jnp.sum(jnp.diff(coef[1:]) ** 2) / 2

    `coef` has the shape that the fit reports, and includes any intercept.
    """

    shrinks: ClassVar[bool] = True
    """False for one that removes bias, under which likelihood ratios still give tests."""
    is_quadratic: ClassVar[bool] = False
    is_self_contained: ClassVar[bool] = False
    """Whether the methods read nothing but the fields, and so need no tracing before each fit."""

    # What an author writes. Only `value` is needed.

    @abc.abstractmethod
    def value(self, coef: Array) -> Scalar:
        """The penalty."""

    def valid_parameters(self) -> Flag:
        """Whether the fields hold allowed values. A model whose fields do not is `INVALID`."""
        return True

    # What a fit asks.

    @property
    def is_smooth(self) -> bool:
        return True

    def check_family(self, family: AbstractFamily, link: AbstractLink) -> None:
        """Raise if the penalty does not suit a family."""

    def check_shapes(self, columns: int) -> None:
        """Raise if its fields do not suit one model with this many columns."""

    def model_axis(self, field: str, shape: tuple[int, ...]) -> tuple[int | None, bool]:
        """In a batch, a field's axis of models by its shape; and whether that is only a guess."""
        return None, bool(shape)

    def for_columns(self, intercept: np.ndarray, width: int) -> Self | None:
        """The same penalty for X padded to `width` columns, without reading X; None if there is
        none. `intercept` marks X's first column of ones."""
        return None

    @property
    def is_streamable(self) -> bool:
        """Whether it is a quadratic that, after `for_columns`, needs nothing more of X."""
        return False

    def host_hessian(self) -> np.ndarray:
        """The Hessian of such a penalty."""
        raise NotImplementedError

    def basis_field(self) -> str | None:
        """In a batch of concrete penalties, the one field on which a basis depends, if only one."""
        return None

    def ridge(self, matrix: ModelMatrix) -> Square | Columns | None:
        """A ridge on X's columns that determines the same directions, beside rows of weight 1."""
        S, p = self._typical_hessian(matrix), matrix.X.shape[1]
        if matrix.layout is not None and not matrix.layout.widths:
            m = matrix.layout.predictors
            S = jnp.trace(S.reshape(p, m, p, m), axis1=1, axis2=3)
        return jnp.sum(matrix.used_rows()) * S

    def kept_columns(self, matrix: ModelMatrix) -> Bool[Array, " p"] | None:
        """The columns that must keep coefficients of their own, as the penalty is not smooth."""
        return None

    def design(self, matrix: ModelMatrix, plain: Design, logits: bool) -> Design:
        """The design to fit in. `logits` says that the predictors are a multinomial's."""
        return plain

    def bind(self, matrix: ModelMatrix, total: Scalar, logits: bool) -> Callable[[Design], Term]:
        """From a design to the term that goes with the sum of rows whose weights have this total."""
        S, function = total * self._typical_hessian(matrix), self._on_flat(matrix)
        return lambda design: Smooth.of(S, design, function=lambda coef: total * function(coef))

    def _on_flat(self, matrix: ModelMatrix) -> Callable[[Coefficients], Scalar]:
        shaped = matrix.layout.shaped if matrix.layout else lambda coef: coef
        return lambda coef: jnp.asarray(self.value(shaped(coef)), coef.dtype)

    def _typical_hessian(self, matrix: ModelMatrix) -> Square:
        """A positive semi-definite matrix that is 0 only along directions the value ignores."""
        p, function = matrix.X.shape[1], self._on_flat(matrix)
        point = jnp.abs(
            generic(len(matrix.layout.columns(p)) if matrix.layout else p, matrix.X.dtype)[0]
        )
        points = jnp.stack([point, -point])
        S = jnp.mean(_finite(jax.vmap(jax.hessian(function))(points)), axis=0)
        slopes = jnp.mean(jnp.abs(_finite(jax.vmap(jax.grad(function))(points))), axis=0)
        usable = is_semidefinite(S) & jnp.all((diagonal(S) > 0) | (slopes == 0))
        S = jnp.where(usable, S, jnp.diag(jnp.abs(diagonal(S)) + slopes))
        return jax.lax.stop_gradient(S)


class PenalisedMatrix(NamedTuple):
    """All that a basis depends on."""

    matrix: ModelMatrix
    penalty: Penalty | None

    def ridge(self) -> Square | Columns | None:
        return None if self.penalty is None else self.penalty.ridge(self.matrix)

    def basis(self, matrix_free: bool = False, augmented: Array | None = None) -> Basis:
        """A basis for the rows in use, or for those of `augmented` that have not been zeroed."""
        matrix, penalty = self
        if matrix_free:
            return matrix.diagonal_basis(self.ridge())
        augmented = matrix.augmented(self.ridge()) if augmented is None else augmented
        return matrix.basis(augmented, None if penalty is None else penalty.kept_columns(matrix))
