"""Which functions of the coefficients the data determine.

A function is estimable if it does not change along any direction that the data leave open. To test
that, a generic combination of those directions serves as well as all of them, so a fit keeps two
combinations, and its size does not depend on how many directions there are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.draws import generic
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import epsilon

Directions = Float[Array, "2 p"]
Gradients = Float[Array, "q p"]


def tolerance(like: Array) -> float:
    """The relative size under which a change along a direction is rounding error."""
    return epsilon(like) ** 0.5


class Undetermined(NamedTuple):
    """The directions that a fit's data leave open. Each array is zeros if there are none."""

    aliasing: Directions
    """Along these no fitted mean changes."""
    separation: Directions
    """Along these only separated rows change. A function that they move may still have a limit."""
    scale: Float[Array, " p"]
    """For each coefficient, the change that moves η by about one unit at most."""
    variance: Directions | None = None
    """Along these the estimate varies with no trace in the residuals, so a sandwich is blind."""

    @staticmethod
    def of(
        null: Float[Array, "p p"], scale: Float[Array, " p"], aliased: Bool[Array, " p"]
    ) -> "Undetermined":
        """Column k of `null` is zeros, or the direction for which coefficient k was left out.

        That was for aliasing if k is `aliased`, and otherwise for separation.
        """
        null, scale = jax.lax.stop_gradient((null, scale))
        # Each column is brought to the size at which it moves η by about one unit.
        sizes = jnp.max(jnp.abs(null) / scale[:, None], axis=0)
        weights = generic(len(sizes), null.dtype) / jnp.where(sizes > 0, sizes, 1)
        weights = jnp.where(aliased == np.array([True, False])[:, None, None], weights, 0)
        aliasing, separation = jnp.sum(weights[..., None, :] * null, axis=-1)
        return Undetermined(aliasing, separation, scale)

    def with_variance(self, unseen: Float[Array, "2 k"], T: Float[Array, "p k"]) -> "Undetermined":
        """With directions of unknown variance, given in the basis β = T γ."""
        unseen, T = jax.lax.stop_gradient((unseen, T))
        directions = dot(unseen, T.T)
        # T magnifies rounding errors in the coefficients of columns that are nearly dependent.
        noise = tolerance(T) * jnp.outer(jnp.max(jnp.abs(unseen), 1), jnp.max(jnp.abs(T), 1))
        minor = 0.03 * jnp.max(jnp.abs(directions) / self.scale, axis=1, keepdims=True) * self.scale
        return self._replace(
            variance=jnp.where(jnp.abs(directions) > jnp.fmin(noise, minor), directions, 0)
        )

    def moves(self, J: Gradients, directions: Directions) -> Bool[Array, " q"]:
        """Which of the functions with gradients J change along the directions."""
        size = jnp.max(jnp.abs(J) * self.scale, axis=1, keepdims=True)
        size *= tolerance(directions) * jnp.max(jnp.abs(directions) / self.scale, axis=1)
        return jnp.any(jnp.abs(dot(J, directions.T)) > size, axis=1)

    def has_estimate(self, J: Gradients) -> Bool[Array, " q"]:
        return ~self.moves(J, self.aliasing) & ~self.moves(J, self.separation)

    def has_error(self, J: Gradients) -> Bool[Array, " q"]:
        known = self.has_estimate(J)
        return known if self.variance is None else known & ~self.moves(J, self.variance)
