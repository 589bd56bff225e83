"""The group lasso."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PyTree

from jaxglm.designs.matrix import ModelMatrix
from jaxglm.numerics.packing import Parameter, parameter
from jaxglm.numerics.shapes import Flag, Scalar, Vector
from jaxglm.numerics.special import root
from jaxglm.penalties.base import Penalty


def _codes(groups: ArrayLike | None) -> Int[Array, " p"] | None:
    """Labels as integers from 0, but for the −1 of an unpenalised column."""
    if groups is None or isinstance(groups, jax.Array):
        return groups
    labels = np.asarray(groups)
    free = labels == -1 if labels.dtype.kind in "ifO" else labels.astype(str) == "-1"
    if labels.ndim != 1 or np.any(labels != labels):
        raise ValueError(f"groups must be a list with a label for each column; got {groups!r}.")
    codes = np.unique(labels.astype(str), return_inverse=True)[1]
    return np.where(free, -1, codes).astype(np.int32)  # pyright: ignore[reportReturnType]


class GroupLasso(Penalty):
    """Adds strength · Σ √size ‖β_g‖ over groups of columns, which are kept or left out together.

    `groups` has a label for each column of X, and −1 for an unpenalised one such as the intercept.
    From a formula, each term is a group by default. Where predictors share X, a group holds the
    coefficients of all of them.

        fit = jg.fit(X, y, jg.Poisson(), penalty=jg.GroupLasso(0.05, [-1, 0, 0, 1, 1, 1]))
    """

    strength: Parameter = eqx.field(converter=parameter)
    groups: Int[Array, " p"] | None = eqx.field(default=None, converter=_codes)

    is_self_contained = True

    def __check_init__(self) -> None:
        if isinstance(self.strength, float) and not 0 <= self.strength < float("inf"):
            raise ValueError(
                f"A penalty's strength must be finite and at least 0, not {self.strength}."
            )

    def _norms(self, coef: PyTree) -> tuple[Vector, Vector]:
        """For each column, the norm of its group and the number of columns in that."""
        assert self.groups is not None
        rows = jnp.concatenate(jax.tree.leaves(coef)).reshape(len(self.groups), -1)
        same = jnp.asarray(self.groups)[:, None] == self.groups
        squares = jnp.sum(jnp.where(same, jnp.sum(rows**2, axis=1), 0), axis=1)
        return root(squares), jnp.sum(same, axis=1, dtype=rows.dtype)

    def value(self, coef: PyTree) -> Scalar:
        norms, sizes = self._norms(coef)
        return self.strength * jnp.sum(norms / jnp.sqrt(sizes), where=self._penalised)

    def prox(self, coef: PyTree, step: Scalar) -> PyTree:
        norms, sizes = self._norms(coef)
        pull = jnp.where(self._penalised, step * self.strength * jnp.sqrt(sizes), 0)
        kept = norms > pull
        shares = jnp.where(kept, 1 - pull / jnp.where(kept, norms, 1), pull == 0)
        parts, structure = jax.tree.flatten(coef)
        own = jnp.split(shares, np.cumsum([len(part) for part in parts])[:-1])
        return structure.unflatten([(a.T * share).T for a, share in zip(parts, own, strict=True)])

    @property
    def _penalised(self) -> Bool[Array, " p"]:
        return jnp.asarray(self.groups) != -1

    def valid_parameters(self) -> Flag:
        return jnp.isfinite(self.strength) & (self.strength >= 0)

    def check_shapes(self, columns: int) -> None:
        if self.strength is None or np.shape(self.strength) != ():
            raise ValueError(f"penalty's strength must be one number; got {self.strength!r}.")
        if self.groups is None or self.groups.shape != (columns,):
            got = "none" if self.groups is None else f"shape {self.groups.shape}"
            raise ValueError(
                f"groups must have a label for each of X's {columns} columns, with −1 for an "
                f"unpenalised one such as the intercept; got {got}."
            )

    def model_axis(self, field: str, shape: tuple[int, ...]) -> tuple[int | None, bool]:
        return (0 if len(shape) > (field == "groups") else None), False

    def for_columns(self, intercept: np.ndarray, width: int) -> Self:
        assert self.groups is not None
        groups = np.pad(self.groups, (0, width - len(self.groups)), constant_values=-1)
        return eqx.tree_at(lambda a: a.groups, self, groups)

    def for_terms(self, terms: np.ndarray) -> "GroupLasso":
        return GroupLasso(self.strength, terms) if self.groups is None else self

    def is_lasso(self) -> bool:
        strength, shared = np.asarray(self.strength, float), np.asarray(self.groups).ndim == 1
        return bool(
            shared and np.all((strength > 0) & (strength < np.inf)) and np.any(self.groups != -1)
        )

    def lasso_groups(self) -> np.ndarray:
        labels = np.asarray(self.groups)
        alone = labels.max() + 1 + np.arange(len(labels))
        return np.unique(np.where(labels == -1, alone, labels), return_inverse=True)[1]

    def lasso_weights(self, matrix: ModelMatrix) -> tuple[PyTree, PyTree, PyTree]:
        codes = self.lasso_groups()
        weights = np.sqrt(np.bincount(codes)[codes]) * (np.asarray(self.groups) != -1)
        return weights, 0 * weights, 0 * weights

    def basis_field(self) -> str | None:
        # The basis is the same at every strength above 0.
        return "groups" if np.all(np.asarray(self.strength) > 0) else None

    def kept_columns(self, matrix: ModelMatrix) -> Bool[Array, " p"]:
        return matrix.with_ancillary(self._penalised & (self.strength > 0))
