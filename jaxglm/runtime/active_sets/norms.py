"""The norm that a large lasso penalises: that of each coefficient alone, or of each group."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse

from jaxglm.runtime.active_sets.quadratic import damped_solve, proximal_point

_SMOOTH = 0.03  # the relative change in a group over which its norm is as good as quadratic
_LENGTHS = 0.25 ** np.arange(8)


@dataclass(frozen=True)
class Norm:
    """Σ weights · |x|."""

    weights: np.ndarray
    """For each coefficient; 0 if it is not penalised."""

    def sizes(self, v: np.ndarray) -> np.ndarray:
        """For each coefficient, on the last axis, the length of its group's part of v."""
        return np.abs(v)

    def value(self, x: np.ndarray) -> float:
        return float(self.weights @ np.abs(x))

    def directions(self, x: np.ndarray) -> np.ndarray:
        """The gradient over the weights, with 0 at a kink."""
        return np.sign(x)

    def curvature(self, x: np.ndarray) -> np.ndarray | float:
        """The Hessian, where no group is 0."""
        return 0.0

    def of(self, members: np.ndarray, strength: float = 1.0) -> Self:
        """A multiple of the norm of some whole groups."""
        return replace(self, weights=strength * self.weights[members])

    def minimum(self, H: np.ndarray, gradient: np.ndarray, x: np.ndarray) -> np.ndarray | None:
        """That of the norm plus the quadratic with this gradient and Hessian at x, if found."""
        return proximal_point(H, gradient, self.weights, x)


@dataclass(frozen=True)
class GroupNorm(Norm):
    """Σ weight · ‖x_g‖. A group's coefficients have one weight."""

    groups: np.ndarray

    @cached_property
    def _members(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(
            (np.ones(p := len(self.groups)), self.groups, np.arange(p + 1))
        )

    def _sums(self, v: np.ndarray) -> np.ndarray:
        totals = np.bincount(self.groups, v) if v.ndim == 1 else v @ self._members
        return totals[..., self.groups]

    def sizes(self, v: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sums(np.square(v, dtype=float)))

    def value(self, x: np.ndarray) -> float:
        return float(self.weights @ (x * self.directions(x)))

    def directions(self, x: np.ndarray) -> np.ndarray:
        return x / np.where((sizes := self.sizes(x)) > 0, sizes, 1)

    def curvature(self, x: np.ndarray) -> np.ndarray:
        stiffness = self.weights / np.where(self.weights > 0, self.sizes(x), 1)
        u = self.directions(x)
        hessian = np.outer(-stiffness * u, u) * (self.groups == self.groups[:, None])
        hessian.flat[:: len(x) + 1] += stiffness
        return hessian

    def of(self, members: np.ndarray, strength: float = 1.0) -> Self:
        return replace(self, weights=strength * self.weights[members], groups=self.groups[members])

    def minimum(self, H: np.ndarray, gradient: np.ndarray, x: np.ndarray) -> np.ndarray | None:
        """By Newton's method on the groups that are not 0, to a few percent of the way from x."""
        z, slope, free, settled = x.copy(), gradient, self.weights == 0, False
        for _ in range(200):
            pull = self.sizes(slope) - self.weights
            entering = ~free & (self.sizes(z) == 0) & (pull > 1e-10 * self.weights)
            if entering.any():
                # The norm is linear along this way in, so the best length is known.
                way = np.where(entering, -pull / self._sums(H.diagonal()), 0) * self.directions(
                    slope
                )
                change = H @ way
                length = -(slope @ way + self.value(way)) / (way @ change)
                z, slope = z + length * way, slope + length * change
            elif settled:
                return z
            active = np.flatnonzero(free | (self.sizes(z) > 0))
            move, settled = self.of(active)._step(H[active][:, active], slope[active], z[active])
            if not np.isfinite(move).all():
                return None
            z[active] += move
            slope = gradient + H @ (z - x)
        return None

    def _step(self, H: np.ndarray, slope: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, bool]:
        """The best of some points along a Newton step, on which a group that would pass 0 stays
        there; and whether that is the minimum in these groups."""
        if not len(z):
            return z, True
        sizes, u, penalised = self.sizes(z), self.directions(z), self.weights > 0
        step = -damped_solve(H + self.curvature(z), slope + self.weights * u)
        if np.all(self.sizes(step) <= _SMOOTH * sizes, where=penalised):
            return step, True
        inwards = -self._sums(u * step)
        room = np.where(penalised & (inwards > 0), sizes / inwards, np.inf)
        crossings = np.unique(room[room < 1])
        lengths = np.r_[_LENGTHS, crossings[2 ** np.arange(len(crossings).bit_length()) - 1]][
            :, None
        ]
        moves = np.r_[np.where(room <= lengths, -z, lengths * step), _LENGTHS[1:, None] * step]
        growth = moves * (2 * z + moves) / np.where(penalised, self.sizes(z + moves) + sizes, 1)
        rises = np.sum(moves * (slope + moves @ H / 2) + self.weights * growth, axis=1)
        return moves[np.argmin(rises)], False
