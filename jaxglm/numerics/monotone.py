"""The range and the inverse of a monotone function of which nothing else is known.

The function is tabulated on a grid that covers every magnitude. The table shows where it is
defined and what it tends to, and brackets each root for a safeguarded Newton iteration.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxglm.numerics.roots import implicit_root, middle, search
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, where, with_derivative


class Limit(NamedTuple):
    """What a function tends to as its argument runs to infinity in one direction."""

    value: Scalar
    """Infinite where there is no finite limit."""
    error: Scalar
    at: Scalar
    """An argument at which the limit is reached to within `error`."""
    before: Scalar
    """The argument before that one."""


def _grid(dtype: DTypeLike) -> np.ndarray:
    far = np.concatenate([np.arange(12, 62, 2), np.arange(80, jnp.finfo(dtype).maxexp - 4, 40)])
    sizes = 2.0 ** np.concatenate([-far[::-1], np.arange(-40, 41) / 4, far])
    return np.concatenate([-sizes[::-1], [0], sizes]).astype(dtype)


class Monotone:
    """One monotone stretch of `fn`, a scalar function that is not finite outside its domain.

    The stretch is the one around 0, or else around the argument nearest ±1 in magnitude at which
    `fn` has a derivative and a value strictly between `bounds`. `hint` is one more argument to try.
    """

    def __init__(
        self,
        fn: Callable[[Scalar], Scalar],
        dtype: DTypeLike,
        bounds: tuple[Scalar | float, Scalar | float] = (-np.inf, np.inf),
        hint: Scalar | None = None,
    ):
        self.fn = fn
        points = _grid(dtype)
        index = np.arange(len(points))
        rank = np.where(
            points == 0, -1, np.abs(np.log2(np.abs(points) + (points == 0))) + 0.1 * (points < 0)
        )
        grid = jnp.asarray(points)
        if hint is not None:
            grid = grid.at[jnp.argmin(jnp.abs(grid - hint))].set(jax.lax.stop_gradient(hint))
        values, derivatives = jax.lax.stop_gradient(jax.vmap(self._with_derivative)(grid))
        grid, values, derivatives, self.radius = _bridge_zero(points, grid, values, derivatives)
        usable = (
            (values > bounds[0])
            & (values < bounds[1])
            & jnp.isfinite(derivatives)
            & (derivatives != 0)
        )
        anchor = jnp.argmin(where(usable, rank, np.inf))

        self.grid, self.anchor, self.exists = grid, grid[anchor], jnp.any(usable)
        self.sign = where(derivatives[anchor] < 0, -1, 1).astype(dtype)
        values = values * self.sign
        slack = 8 * epsilon(grid) * jnp.abs(values[1:])
        broken = ~(
            jnp.isfinite(values[1:]) & jnp.isfinite(values[:-1]) & (jnp.diff(values) >= -slack)
        )
        first = jnp.max(where(broken & (index[1:] <= anchor), index[1:], 0))
        last = jnp.min(where(broken & (index[:-1] >= anchor), index[:-1], index[-1]))
        # Increasing throughout: infinite beyond the stretch, and times `sign` within it.
        self.values = where(index < first, -np.inf, where(index > last, np.inf, values))
        self.middle = values[anchor]
        self.limits = self._limit(False), self._limit(True)

    def _with_derivative(self, x: Scalar) -> tuple[Scalar, Scalar]:
        value, derivative = with_derivative(self.fn)(x)
        return value.astype(x.dtype), derivative.astype(x.dtype)

    def _limit(self, upper: bool) -> Limit:
        """The limit at the end where the function is greatest, or least."""
        rightwards = (self.sign > 0) == upper
        grid, values = (where(rightwards, a, a[::-1]) for a in (self.grid, self.values))
        change = jnp.abs(jnp.diff(values))
        outward = (where(rightwards, grid, -grid)[:-1] >= 4) & jnp.isfinite(change)
        # The first point at which only rounding is left, or else the one before noise takes over.
        k = jnp.argmin(
            where(outward, jnp.maximum(change - 4 * epsilon(grid) * jnp.abs(values[1:]), 0), np.inf)
        )
        value = values[k + 1]
        error = 4 * (change[k] + epsilon(grid) * jnp.abs(value))
        settled = outward[k] & (error < 1e-2 * jnp.abs(value - self.middle))
        value = where(jnp.abs(value) <= error, 0, value * self.sign)
        return Limit(
            where(settled, value, np.inf if upper else -np.inf),
            where(settled, error, 0),
            grid[k + 1],
            grid[k],
        )

    def solve(self, target: Scalar) -> Scalar:
        """The x with fn(x) = target, or NaN. Its derivatives, of any order, are implicit."""
        return implicit_root(
            lambda x: (self.fn(x) - target).astype(x.dtype),
            lambda: self._search(target * self.sign),
            jnp.zeros_like(target),
        )

    def _search(self, target: Scalar) -> Scalar:
        eps, size = epsilon(target), jnp.abs(target)
        k = jnp.clip(jnp.searchsorted(self.values, target), 1, len(self.grid) - 1)
        low, high, below, above = self.grid[k - 1], self.grid[k], self.values[k - 1], self.values[k]

        def residual(x: Scalar) -> tuple[Scalar, Scalar]:
            value, derivative = (a * self.sign for a in self._with_derivative(x))
            # Off the monotone stretch, all that is known is on which side of it x lies.
            outside = ~jnp.isfinite(value - target) | (
                (value - self.middle) * (x - self.anchor) < -8 * eps * jnp.abs(value * x)
            )
            return where(outside, jnp.copysign(np.inf, x - self.anchor), value - target), derivative

        guess = low + (high - low) * ((target - below) / (above - below))
        guess = where((guess > low) & (guess < high), guess, middle(low, high))
        guess = where(above == target, high, guess)
        bridged = (self.radius > 0) & (low == -self.radius) & (high == self.radius)
        guess = where(bridged & (jnp.abs(guess) < self.radius / 100), self.radius / 100, guess)
        bracketed = (below <= target) & (target <= above) & jnp.isfinite(target) & self.exists
        wanted, tolerance = bracketed & ~bridged, 4 * eps * size
        end = search(residual, guess, low, high, tolerance=tolerance, wanted=wanted)
        # A bracket can close on a root that noise hides, or on the end of the domain.
        solved = end.converged | bridged | (end.done & (jnp.abs(end.value) <= eps**0.33 * size))
        return where(bracketed & solved, end.x, np.nan)


def _bridge_zero(
    points: np.ndarray, grid: Array, values: Array, derivatives: Array
) -> tuple[Array, Array, Array, Scalar]:
    """The table with its points near 0 moved out to ±radius if it has a hole at 0; and that radius.

    A function such as log(sinh θ / θ) is smooth through 0, but as written is 0 / 0 there and mostly
    rounding error nearby. Within the radius, which is 0 without a hole, roots are interpolated.
    """
    radius = 2.0**-10 if epsilon(grid) < 1e-10 else 2.0**-4
    left, right = np.searchsorted(points, [-radius, radius])
    rise = values[right] - values[left]
    smooth = jnp.abs(rise - radius * (derivatives[left] + derivatives[right])) < 0.1 * jnp.abs(rise)
    bridged = smooth & ~jnp.isfinite(values[len(points) // 2])
    index = np.arange(len(points))
    moved = np.where(np.abs(points) < radius, np.where(points < 0, left, right), index)
    grid, values, derivatives = (where(bridged, a[moved], a) for a in (grid, values, derivatives))
    return grid, values, derivatives, where(bridged, radius, 0).astype(grid.dtype)
