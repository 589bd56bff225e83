"""The base class of penalties."""

import abc
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxglm.designs.base import Design
from jaxglm.designs.matrix import Columns, ModelMatrix, is_semidefinite
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.draws import generic
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.packing import Packed, Parameter
from jaxglm.numerics.pickling import HoldsFunctions
from jaxglm.numerics.shapes import Coefficients, Flag, Scalar, Square
from jaxglm.penalties.proximal import Proximal
from jaxglm.penalties.terms import Smooth, Term, finite


class Penalty(eqx.Module, HoldsFunctions):
    """Any penalty. `value(coef)` is added to the weighted mean of the row losses.

        class Smoothness(jg.Penalty):
            strength: float

            def value(self, coef):
                return self.strength * jnp.sum(jnp.diff(coef[1:]) ** 2) / 2

    `coef` has the shape that the fit reports, and includes any intercept. A penalty with a
    kink or a constraint defines `prox` too.
    """

    shrinks: ClassVar[bool] = True
    """False for one that removes bias, under which likelihood ratios still give tests."""
    is_quadratic: ClassVar[bool] = False
    is_self_contained: ClassVar[bool] = False
    """Whether the methods read nothing but the fields, and so need no tracing before each fit."""

    # What an author writes. Only `value` is needed.

    @abc.abstractmethod
    def value(self, coef: PyTree) -> Scalar:
        """The penalty."""

    def prox(self, coef: PyTree, step: Scalar) -> PyTree:
        """The z that minimises value(z) + ‖z − coef‖² / (2 step), for a convex value."""
        raise NotImplementedError

    def valid_parameters(self) -> Flag:
        """Whether the fields hold allowed values. A model whose fields do not is `INVALID`."""
        return ~jnp.isnan(sum(jnp.sum(jnp.abs(leaf)) for leaf in Packed.of(self).leaves))

    # What a fit asks.

    @property
    def is_smooth(self) -> bool:
        return type(self).prox is Penalty.prox

    @property
    def allows_mixed_precision(self) -> bool:
        return self.shrinks and self.is_smooth

    def check_family(self, family: AbstractFamily, link: AbstractLink) -> None:
        """Raise if the penalty does not suit a family."""

    def check_shapes(self, columns: int) -> None:
        """Raise if its fields do not suit one model with this many columns."""

    def model_axis(self, field: str, shape: tuple[int, ...]) -> tuple[int | None, bool]:
        """In a batch, a field's axis of models by its shape; and whether that is only a guess."""
        if any(a.name == field and a.type in (float, "float") for a in fields(self)):
            return (0 if shape else None), False
        return None, bool(shape)

    def for_columns(self, intercept: np.ndarray, width: int) -> Self | None:
        """The same penalty for X padded to `width` columns, without reading X; None if there is
        none. `intercept` marks X's first column of ones."""
        return None

    def for_terms(self, terms: np.ndarray) -> "Penalty":
        """The penalty for a formula, given each column's term by number: −1 for an intercept."""
        return self

    @property
    def is_streamable(self) -> bool:
        """Whether it is a quadratic that, after `for_columns`, needs nothing more of X."""
        return False

    def host_hessian(self) -> np.ndarray:
        """The Hessian of such a penalty."""
        raise NotImplementedError

    def unpenalised_count(self) -> int | None:
        """How many columns it leaves alone at most, if it is known to be a ridge that is
        `separable`. A fit with more columns than rows is then made in the span of the rows."""
        return None

    def separable(self, matrix: ModelMatrix, logits: bool) -> tuple[Columns, Float[Array, "m m"]]:
        """Such a ridge is Σ factorⱼ βⱼᵀ H βⱼ / 2, over the columns. These are the factors and H."""
        raise NotImplementedError

    def with_factors(self, factors: Columns) -> "Penalty":
        """The penalty with these in place of its own, for columns that are not to be scaled."""
        raise NotImplementedError

    def is_lasso(self) -> bool:
        """Whether its fields are known to be valid, and to give each penalised column an L1 part.
        A large fit is then made on active sets, from its `lasso_weights`."""
        return False

    def lasso_weights(self, matrix: ModelMatrix) -> tuple[Columns, Columns, Columns]:
        """At a strength of 1, each column's weights of |β| and of β² / 2, and the least weight of
        |β| by which a path's grid is chosen."""
        raise NotImplementedError

    def lasso_groups(self) -> np.ndarray | None:
        """If the weights of |β| are those of the norms of groups, each column's group, from 0."""
        return None

    def basis_field(self) -> str | None:
        """In a batch of concrete penalties, the one field on which a basis depends, if only one."""
        return None

    def ridge(self, matrix: ModelMatrix) -> Square | Columns | None:
        """A ridge on X's columns that determines the same directions, beside rows of weight 1."""
        if (kept := self.kept_columns(matrix)) is not None:
            return jnp.where(kept, 1 + matrix.squares(), 0)
        S, p = self._typical_hessian(matrix), matrix.X.shape[1]
        if matrix.layout is not None and not matrix.layout.widths:
            m = matrix.layout.predictors
            S = jnp.trace(S.reshape(p, m, p, m), axis1=1, axis2=3)
        return jnp.sum(matrix.used_rows()) * S

    def kept_columns(self, matrix: ModelMatrix) -> Bool[Array, " p"] | None:
        """The columns that must keep coefficients of their own, as the penalty is not smooth."""
        if self.is_smooth:
            return None
        points = _probes(matrix, 1e-8, 1.0, 1e8, 1e16)
        step = jnp.asarray(1e6, points.dtype)
        moved = jax.vmap(lambda coef: self._flat_prox(matrix, coef, step) != coef)(points)
        return jnp.zeros(matrix.X.shape[1], bool).at[_columns(matrix)].max(jnp.any(moved, axis=0))

    def design(self, matrix: ModelMatrix, plain: Design, logits: bool) -> Design:
        """The design for a non-smooth penalty. `logits` says that the family is a multinomial."""
        kept = self.kept_columns(matrix)
        assert kept is not None
        # The penalty decides the coefficient of a kept column that the data say nothing of.
        aliased = plain.aliased & ~kept[_columns(matrix)]
        return replace(plain, basis=plain.basis._replace(aliased=aliased))

    def bind(self, matrix: ModelMatrix, total: Scalar, logits: bool) -> Callable[[Design], Term]:
        """From a design to the term beside a sum of rows whose weights have this total."""

        def function(coef: Coefficients) -> Scalar:
            return total * self._flat_value(matrix, coef)

        if (kept := self.kept_columns(matrix)) is None:
            S = total * self._typical_hessian(matrix)
            return lambda design: Smooth.of(S, design, function=function)
        return lambda design: Proximal(
            function=function,
            operator=lambda coef, step: self._flat_prox(matrix, coef, total * step),
            penalised=kept[_columns(matrix)],
            aliased=design.aliased,
            T=design.basis.T,
            unweighted_gram=lambda: design.gram(matrix.used_rows().astype(design.dtype)),
        )

    def with_strength(self, strength: Parameter) -> "Penalty":
        """The penalty with this in its field `strength`, or else multiplied by it."""
        if not any(field.name == "strength" for field in fields(self)):
            return Multiple(strength, self)
        return eqx.tree_at(lambda a: a.strength, self, strength, is_leaf=lambda a: a is None)

    def along(
        self, matrix: ModelMatrix, total: Scalar, logits: bool, design: Design
    ) -> Callable[[Scalar], Term]:
        """From a strength to the term, for the warm starts of a path. Its own strength is 1."""
        return lambda strength: self.with_strength(strength).bind(matrix, total, logits)(design)

    def _flat_value(self, matrix: ModelMatrix, coef: Coefficients) -> Scalar:
        shaped = matrix.layout.shaped(coef) if matrix.layout else coef
        return jnp.asarray(self.value(shaped), coef.dtype)

    def _flat_prox(self, matrix: ModelMatrix, coef: Coefficients, step: Scalar) -> Coefficients:
        if matrix.layout is None:
            return jnp.asarray(self.prox(coef, step), coef.dtype)
        layout = matrix.layout
        moved = self.prox(layout.shaped(coef), step)
        return layout.whole(moved, layout.ancillary(coef)).astype(coef.dtype)

    def _typical_hessian(self, matrix: ModelMatrix) -> Square:
        """A positive semi-definite matrix that is 0 only along directions the value ignores."""
        function, points = partial(self._flat_value, matrix), _probes(matrix, 1.0, 1e6)
        S = jnp.mean(finite(jax.vmap(jax.hessian(function))(points[:2])), axis=0)
        slopes = jnp.abs(finite(jax.vmap(jax.grad(function))(points)))
        slopes = jnp.where(jnp.any(slopes[:2], 0), jnp.mean(slopes[:2], 0), jnp.any(slopes, 0))
        usable = is_semidefinite(S) & jnp.all((diagonal(S) > 0) | (slopes == 0))
        S = jnp.where(usable, S, jnp.diag(jnp.abs(diagonal(S)) + slopes))
        return jax.lax.stop_gradient(S)


def _columns(matrix: ModelMatrix) -> np.ndarray:
    """For each coefficient, its column."""
    p = matrix.X.shape[1]
    return matrix.layout.columns(p) if matrix.layout else np.arange(p)


def _probes(matrix: ModelMatrix, *sizes: float) -> Float[Array, "points p"]:
    """For each size, generic coefficients that are all positive, and the same negated."""
    point = jnp.abs(generic(len(_columns(matrix)), matrix.X.dtype)[0])
    return jnp.stack([sign * size * point for size in sizes for sign in (1, -1)])


class Multiple(Penalty):
    """A penalty times a strength."""

    strength: Parameter
    penalty: Penalty

    def value(self, coef: PyTree) -> Scalar:
        return self.strength * self.penalty.value(coef)

    def prox(self, coef: PyTree, step: Scalar) -> PyTree:
        return self.penalty.prox(coef, self.strength * step)

    def valid_parameters(self) -> Flag:
        return self.penalty.valid_parameters() & (self.strength >= 0)

    @property
    def is_smooth(self) -> bool:
        return self.penalty.is_smooth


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
