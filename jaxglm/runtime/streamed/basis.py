"""The basis of a streamed design, from its inner products.

Xᵀ X resolves a column only down to about √eps of its size. So each column that nearly depends on
those before it, as a year's square does, is replaced by its residual on them, formed row by row.
That gives Z = X M, whose inner products are accurate, and which is nearly as sparse as X.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree
from scipy.linalg import solve_triangular

from jaxglm.designs.coded import Coded, Codes
from jaxglm.designs.streamed import Streamed, opened
from jaxglm.numerics.basis import ALIASED, Basis, orthogonalise, partly_orthogonalise
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.host_basis import cholesky, triangle_basis
from jaxglm.runtime.arrays import as_numpy
from jaxglm.runtime.streamed.blocks import RowBlocks

_WEAK = 1e-5  # the share of a column's square under which its residual is formed row by row
_ROUNDS = 12
_orthogonalise, _partly_orthogonalise = host_jit(orthogonalise), host_jit(partly_orthogonalise)


class Factored(NamedTuple):
    """A design on some of its rows, as a small matrix with the same inner products."""

    given: RowBlocks
    rows: RowBlocks
    """Z = X M, but for the columns that vanish."""
    M: np.ndarray | None
    """None for the identity."""
    vanishing: np.ndarray
    """The columns of Z that are only rounding error. They count as zeros, and are never formed."""
    R: np.ndarray
    """Rᵀ R = Xᵀ X."""
    ridge: np.ndarray | None
    """A penalty's pseudo-rows."""
    sizes: np.ndarray
    """The norms of Z's columns."""
    sound: bool
    kept: np.ndarray | None = None
    """The columns that must keep coefficients of their own."""
    X: Codes | None = None
    """X, if its designs are to be `Coded`."""

    def on(self, used: np.ndarray) -> "Factored":
        """The same design on fewer rows."""
        return factorise(self.given.view(used), self.ridge)._replace(kept=self.kept, X=self.X)

    def _basis_of_R(self, within: np.ndarray | None, kept: np.ndarray | None) -> Basis:
        R = self.R if self.ridge is None else np.concatenate([self.R, self.ridge])
        if within is None and self.ridge is None and self.rows is self.given:
            return triangle_basis(R)
        with jax.enable_x64(True):
            if kept is not None:
                return as_numpy(_partly_orthogonalise(self.R, kept))
            return as_numpy(_orthogonalise(R if within is None else R @ within))

    def basis(self, within: np.ndarray | None = None, keeping: bool = True) -> Basis:
        """X's basis, which is R's, without its Qt; or one for the span of X `within`."""
        kept = self.kept if keeping and within is None else None
        basis = self._basis_of_R(within, kept)
        # Columns of Q with a mean square of 1/16, whose largest elements are then mostly near 1.
        n, live = self.rows.n, ~basis.aliased * 1.0
        norms = np.where(live, np.linalg.norm(basis.Qt, axis=1), 1)
        T: PyTree = basis.T
        T *= (live if kept is None else np.maximum(live, kept)) * n**0.5 / 4 / norms
        return basis._replace(
            Qt=None,
            T=T if within is None else within @ T,
            reach=live,
            sound=basis.sound & self.sound,
            squares=live / 16,
            # The size of a column of R is about √n times that of an element of X.
            scale=basis.scale * n**0.5,
        )

    def _on_Z(self, basis: Basis) -> np.ndarray | None:
        """The T for which Z T is the basis, unless X and its own T serve as well."""
        if self.M is None or (self.rows is self.given and self.ridge is None):
            return None
        T = solve_triangular(self.M, basis.T, unit_diagonal=True, check_finite=False)
        return np.where(self.vanishing[:, None], 0, T)

    def coded(self, basis: Basis) -> Coded:
        assert self.X is not None
        Z, T = self.X if self.rows is self.given else self.rows.codes(), self._on_Z(basis)
        return Coded(basis, self.X, None if T is None else (Z, T))  # pyright: ignore[reportArgumentType]

    @contextlib.contextmanager
    def opened(self, basis: Basis, dtype: DTypeLike) -> Iterator[Streamed]:
        """The design on a basis, in this dtype, through which a program reaches the rows."""
        T = basis.T if (own := self._on_Z(basis)) is None else own
        with np.errstate(over="ignore"):
            basis = jax.tree.map(lambda a: a if a.dtype == bool else a.astype(dtype), basis)
        with opened(self.rows) as handle:
            yield Streamed.of(basis, handle, T, self.sizes, self.rows.n, dtype)


def factorise(rows: RowBlocks, ridge: np.ndarray | None, G: np.ndarray | None = None) -> Factored:
    """Factorise the rows in use. `ridge` is the penalty's pseudo-rows, and G is Xᵀ X if known."""
    given, G = rows, rows.inner_products() if G is None else G
    sizes = np.sqrt(np.diag(G))
    aliased, changed = sizes == 0, np.zeros(rows.p, bool)
    R, weak = _resolved(G, aliased)
    if not weak.any():
        return Factored(given, rows, None, aliased, R, ridge, sizes, True)
    G, M = G.copy(), np.eye(rows.p)
    for _ in range(_ROUNDS):
        if not weak.any():
            break
        M[:, weak] -= M @ solve_triangular(R + np.diag(weak | aliased), R[:, weak])
        changed |= weak
        across, own = rows.products_with(M[:, changed])
        across[changed] = own
        G[:, changed], G[changed] = across, across.T
        rounding = 4 * np.finfo(float).eps * (sizes @ np.abs(M))
        aliased |= np.sqrt(np.diag(G)) <= np.maximum(ALIASED * sizes, rounding)
        R, weak = _resolved(G, aliased)
    R = solve_triangular(M, R.T, trans="T", unit_diagonal=True).T
    for j in np.flatnonzero(changed & ~aliased):
        M[:j, j] *= _needed(np.abs(M[:j, j]) * sizes[:j], np.sqrt(G[j, j]))
    sizes = np.linalg.norm(R @ M, axis=0)
    if np.any(changed & ~aliased):
        rows = rows.view(M=np.where(aliased, np.eye(rows.p), M))
    return Factored(given, rows, M, aliased, R, ridge, sizes, not weak.any())


def _resolved(G: np.ndarray, aliased: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Cholesky factor on the columns that G resolves, and which others are not yet aliased."""
    R = cholesky(G, np.where(aliased, 2, _WEAK))
    return R, (np.diag(R) == 0) & ~aliased


def _needed(parts: np.ndarray, residual: float) -> np.ndarray:
    """Which terms of a residual matter. Without the rest it is hardly larger, and sparser."""
    order = np.argsort(parts)
    return (np.cumsum(parts[order]) > 10 * residual)[np.argsort(order)]
