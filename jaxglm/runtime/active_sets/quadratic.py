"""The minimum of a quadratic plus a weighted L1 norm, by an active-set method.

The active set changes size, so this is NumPy. Each round solves exactly for the coefficients that
are not 0, with their signs held, and so no conditioning slows it.
"""

import numpy as np
from scipy.linalg.lapack import dposv

_DAMPING = 1e-13  # makes a step along dependent columns finite. It ends where one of them is 0.


def damped_solve(H: np.ndarray, b: np.ndarray) -> np.ndarray:
    """H⁻¹ b, for a positive semi-definite H, whose diagonal it overwrites."""
    diagonal = H.diagonal().copy()
    for damping in (_DAMPING, 1e-9, 1e-5, 1.0):
        np.fill_diagonal(H, diagonal * (1 + damping) + (diagonal <= 0))
        _, x, failed = dposv(H.T, b, lower=True)
        if not failed:
            return x
    return np.full_like(b, np.nan)


def proximal_point(
    H: np.ndarray, gradient: np.ndarray, l1: np.ndarray, x: np.ndarray
) -> np.ndarray | None:
    """The z that minimises gradient · (z − x) + (z − x)ᵀ H (z − x) / 2 + Σ l1 |z|, if found."""
    z, slope, signs = x.copy(), gradient, np.sign(x)
    for _ in range(100 + 20 * len(x)):
        active = np.flatnonzero((signs != 0) | (l1 == 0))
        held, weights, at = signs[active], l1[active], z[active]
        block = H[active][:, active]
        step = -damped_solve(block, slope[active] + weights * held) if len(active) else at
        if not np.isfinite(step).all():
            return None
        flips = (weights > 0) & (held * (at + step) < 0)
        if np.any(back := flips & (at == 0)):
            # Of those that enter together from the optimum of the others, at least one stays.
            signs[active[back]] = 0
            if np.any((signs != 0) & (z == 0)):
                continue
            return z
        z[active] = _as_far_as_it_pays(block, slope[active], weights, at, step, flips)
        slope, signs = gradient + H @ (z - x), np.sign(z)
        if flips.any():
            continue
        excess = np.where((z == 0) & (l1 > 0), np.abs(slope) / np.where(l1 > 0, l1, 1), 0)
        entering = np.flatnonzero(excess > 1 + 1e-10)
        if not len(entering):
            return z
        entering = entering[np.argsort(-excess[entering])[: max(len(active) // 2, 16)]]
        signs[entering] = -np.sign(slope[entering])
    return None


def _as_far_as_it_pays(
    H: np.ndarray,
    slope: np.ndarray,
    l1: np.ndarray,
    z: np.ndarray,
    step: np.ndarray,
    flips: np.ndarray,
) -> np.ndarray:
    """The best of some points along a step, on which a coefficient that reaches 0 stays there."""
    if not flips.any():
        return z + step
    room = np.where(flips, -z / np.where(flips, step, 1), np.inf)
    crossings = np.sort(room[flips])
    lengths = np.r_[crossings[2 ** np.arange(len(crossings).bit_length()) - 1], 1.0][:, None]
    moves = np.where(room <= lengths, -z, lengths * step)
    rises = np.sum(moves * (slope + moves @ H / 2) + l1 * (np.abs(z + moves) - np.abs(z)), axis=1)
    return z + moves[np.argmin(rises)]
