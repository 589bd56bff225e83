"""X on the host, dense or sparse, and the products with a working set of its coefficients."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxglm.designs.matrix import ModelMatrix
from jaxglm.runtime.sources import Source
from jaxglm.runtime.threads import in_parts

_BLOCK = 2**17  # elements of X that are copied at a time


def dense(block: Any) -> np.ndarray:
    return block.toarray() if scipy.sparse.issparse(block) else block


def summed(fn: Callable[[Any, slice], np.ndarray], X: Any, width: int = 1) -> np.ndarray:
    """The sum of `fn(X[rows], rows)` over parts of the rows. Each row costs `width` products."""
    if scipy.sparse.issparse(X):
        return fn(X, slice(None))
    return reduce(np.add, in_parts(lambda rows: fn(X[rows], rows), len(X), X.size * width))


def weighted_squares(X: Any, w: np.ndarray | None = None) -> np.ndarray:
    if scipy.sparse.issparse(X):
        return (np.ones(X.shape[0]) if w is None else w) @ X.power(2)
    if w is None:
        return summed(lambda part, _: np.einsum("ij,ij->j", part, part), X)
    return summed(lambda part, rows: np.einsum("i,ij,ij->j", w[rows], part, part), X)


class Columns(NamedTuple):
    """X as the descent takes it, with zeros for whatever is not finite."""

    X: Any
    squares: np.ndarray
    bad_rows: np.ndarray

    @staticmethod
    def of(given: Any) -> "Columns":
        is_sparse = isinstance(given, Source) and given.sparse
        X: Any = (
            scipy.sparse.csc_array(given.array, dtype=float)
            if is_sparse
            else np.asarray(given, float)
        )
        if is_sparse:
            X.sum_duplicates()
        with np.errstate(all="ignore"):
            bad, squares = np.zeros(X.shape[0], bool), weighted_squares(X)
            if np.isfinite(squares).all():
                return Columns(X, squares, bad)
            bad, X = ~np.isfinite(X @ np.zeros(X.shape[1])), X.copy()
            np.nan_to_num(X.data if is_sparse else X, copy=False, posinf=0, neginf=0)
            return Columns(X, weighted_squares(X), bad)


class HostModelMatrix(ModelMatrix):
    """What a penalty reads of X, in NumPy. X is finite, in float64, and if sparse in columns."""

    def intercepts(self) -> Any:
        X: Any = self.X
        used = np.asarray(self.used_rows())
        maybe = np.flatnonzero(np.ravel(dense(X[[np.argmax(used)]])) == 1)
        if len(maybe) > 1:
            maybe = maybe[(used * 1.0) @ X[:, maybe] == used.sum()]
        ones = (j for j in maybe if np.all(dense(X[:, [j]])[used] == 1))
        return np.arange(X.shape[1]) == next(ones, -1)

    def used_rows(self) -> Any:
        return ModelMatrix(np.empty((self.X.shape[0], 0)), *self[1:]).used_rows()  # pyright: ignore[reportArgumentType]

    def standard_deviations(self) -> Any:
        X: Any = self.X
        w = np.prod([np.ones(X.shape[0]), *(a for a in self[1:3] if a is not None)], axis=0)
        mean, squares = (w := w / w.sum()) @ X, weighted_squares(X, w)
        variance = squares - mean**2
        for j in np.flatnonzero(variance < 1e-3 * squares):
            variance[j] = w @ (np.ravel(dense(X[:, [j]])) - mean[j]) ** 2
        return np.sqrt(np.where(variance > (100 * np.finfo(float).eps * mean) ** 2, variance, 1))


def transposed_product(X: Any, loadings: np.ndarray, score: np.ndarray) -> np.ndarray:
    """The gradient in every coefficient of X's columns, for each of several (m, n) scores."""
    flat = score.reshape(-1, score.shape[-1])
    sums = summed(lambda part, rows: flat[:, rows] @ part, X, len(flat))
    return (sums.reshape(*score.shape[:2], X.shape[1]).mT @ loadings).reshape(len(score), -1)


class WorkingSet:
    """Some of the coefficients, which are numbered as in a flat (p, c) matrix B.

    The m predictors are X B `loadings`ᵀ. Each product serves several strengths at once.
    """

    def __init__(self, X: Any, loadings: np.ndarray, members: np.ndarray):
        self.members, self._loadings = members, loadings
        columns, self._owners = np.divmod(members, loadings.shape[1])
        used = np.unique(columns)
        # A copy of most of X would cost more than it saves.
        self._X = X if 2 * len(used) > X.shape[1] else X[:, used]
        self._columns = columns if self._X is X else np.searchsorted(used, columns)

    def mv(self, x: np.ndarray) -> np.ndarray:
        B = np.zeros((len(x), self._loadings.shape[1], self._X.shape[1]))
        B[:, self._owners, self._columns] = x
        (n, p), m = self._X.shape, len(self._loadings)
        B = (self._loadings @ B).reshape(len(x) * m, p)
        if scipy.sparse.issparse(self._X):
            return (B @ self._X.T).reshape(len(x), m, n)
        linear = np.empty((len(B), n))
        in_parts(lambda rows: np.matmul(B, self._X[rows].T, linear[:, rows]), n, B.size * n)
        return linear.reshape(len(x), m, n)

    def rmv(self, score: np.ndarray) -> np.ndarray:
        own = self._columns * self._loadings.shape[1] + self._owners
        return transposed_product(self._X, self._loadings, score)[:, own]

    def gram(self, w: np.ndarray, single: bool = False) -> np.ndarray:
        """The Hessian, for one strength's (m, m, n) curvatures."""
        E, H = self._loadings, np.empty((len(self.members),) * 2)
        groups = [np.flatnonzero(self._owners == a) for a in range(E.shape[1])]
        for a, b in zip(*np.triu_indices(len(groups)), strict=True):
            first, second = (self._columns[groups[k]] for k in (a, b))
            own = np.einsum("i,ijn,j->n", E[:, a], w, E[:, b])
            block = self._cross(first, own, None if a == b else second, single)
            if len(groups) == 1:
                return block
            H[np.ix_(groups[a], groups[b])], H[np.ix_(groups[b], groups[a])] = block, block.T
        return H

    def _cross(
        self, first: np.ndarray, w: np.ndarray, second: np.ndarray | None, single: bool
    ) -> np.ndarray:
        X, other = self._X, first if second is None else second
        if scipy.sparse.issparse(X):
            return (X[:, first].T @ (scipy.sparse.diags_array(w) @ X[:, other])).toarray()
        step, whole = max(_BLOCK // (X.shape[1] + 1), 512), len(first) == X.shape[1]

        signed = np.any(w < 0)

        def cross(part: np.ndarray, rows: slice) -> np.ndarray:
            total, own = np.zeros((len(first), len(other))), w[rows, None]
            for start in range(0, len(part), step):
                block, weights = part[start : start + step], own[start : start + step]
                left = block if whole else block.take(first, axis=1)
                if second is None and not signed:
                    left = np.multiply(left, np.sqrt(weights), dtype="f4" if single else "f8")
                    total += left.T @ left
                else:
                    total += (left * weights).T @ block.take(other, axis=1)
            return total

        return summed(cross, X, len(first) // 64 + 1)
