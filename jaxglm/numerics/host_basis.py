"""The basis of a design whose rank is not in doubt, in NumPy, so that it needs no program.

It is one round of `orthogonalise`, from the inner products. The result is then checked against the
rows, and any design that needs another round or exact products is left to that function.
"""

import numpy as np
from jaxtyping import Float

from jaxglm.numerics.basis import ALIASED, CANCELLATION, INFLATION, Basis
from jaxglm.numerics.sizes import aligned_zeros


def cholesky(G: np.ndarray, least: float | np.ndarray) -> np.ndarray:
    """R with Rᵀ R = G, but with a row of zeros for each pivot under `least` of its entry."""
    R, floors = np.zeros_like(G), least * G.diagonal()
    for j in np.flatnonzero(G.diagonal() > 0):
        row = G[j, j:] - R[:j, j] @ R[:j, j:]
        if row[0] > floors[j]:
            R[j, j:] = row / np.sqrt(row[0])
    return R


def _reciprocal_scale(size: np.ndarray) -> np.ndarray:
    return np.ldexp(1.0, 1 - np.frexp(size + (size == 0))[1])


def _null(T: np.ndarray, sizes: np.ndarray, aliased: np.ndarray) -> np.ndarray:
    """Which elements of the aliased columns of T are more than rounding error."""
    parts = np.abs(T) * sizes[:, None]
    real = parts > np.finfo(float).eps ** 0.6 * parts.max(axis=0)
    np.fill_diagonal(real, True)
    return aliased & real


def triangle_basis(R: np.ndarray) -> Basis:
    """The basis of a Cholesky factor whose pivots are not small, but for its rows of zeros."""
    from scipy.linalg.lapack import dtrtri

    aliased, sizes = R.diagonal() == 0, np.sqrt(np.einsum("ij,ij->j", R, R))
    T, null, live = aligned_zeros(R.shape), aligned_zeros(R.shape), ~aliased * 1.0
    T[:] = R
    T[aliased, aliased] = 1
    T = dtrtri(T.T, lower=True, overwrite_c=True)[0].T
    if aliased.any():
        null[:] = T * _null(T, sizes, aliased)
        T[:, aliased] = 0
    # Q = R T is a diagonal of ones, of which only the norms are read.
    fields = live[:, None], T, aliased, null, live
    return Basis._make((*fields, np.True_, live / len(R), _reciprocal_scale(sizes)))


def clear_basis(X: Float[np.ndarray, "n p"], used: np.ndarray) -> Basis | None:
    """A basis for the rows in use, if each column is far from earlier ones or exactly on them."""
    Qt = X.T.copy()
    np.copyto(Qt, 0, where=~used)
    reach = np.abs(Qt).max(axis=1)
    empty, eye = reach == 0, np.eye(len(Qt))
    if not (reach.max() < 1e100 and (reach + empty).min() > 1e-100):
        return None
    scale, count = _reciprocal_scale(reach), max(np.count_nonzero(used), 1)
    Qt *= scale[:, None]
    G = Qt @ Qt.T
    # The small ridge leaves any dependent column with a vast variance inflation factor.
    squares, inverse = G.diagonal(), np.linalg.inv(G + eye * (1e-9 * G + empty))
    if (squares * inverse.diagonal()).max() < INFLATION:
        fields = Qt, eye * scale * ~empty, empty, eye * empty, reach * scale
        return Basis._make((*fields, np.True_, squares / count, scale))

    R, sizes = cholesky(G, 1e-4), np.sqrt(squares)
    aliased = R.diagonal() == 0
    T = np.linalg.inv(R + eye * aliased) * (R.diagonal() + aliased)
    Qt = T.T @ Qt
    reach, squares = np.abs(Qt).max(axis=1), np.sum(Qt**2, axis=1)
    vanishes = np.sqrt(squares) <= ALIASED / 100 * sizes
    if not np.all(np.where(aliased, vanishes, np.abs(T).sum(axis=0) <= CANCELLATION * reach)):
        return None
    null, rescale = _null(T, sizes, aliased), ~aliased * _reciprocal_scale(reach)
    T *= scale[:, None]
    fields = Qt * rescale[:, None], T * rescale, aliased, T * null, reach * rescale
    return Basis._make((*fields, np.True_, squares * rescale**2 / count, scale))
