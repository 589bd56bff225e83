"""The tails of a sum of independent responses, by Barndorff-Nielsen's saddlepoint formula.

The cumulant generating function of a response is A(θ + t) − A(θ), so this serves any family.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.families.forms import slope
from jaxglm.numerics.products import fused_sum
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon, log_ndtr, root


class Cumulants(NamedTuple):
    """S = Σ aᵢ (yᵢ − μᵢ), of variance 1, where row i occurs `weight` times."""

    partition: Callable[[Scalar], Scalar]
    theta: Rows
    a: Rows
    weight: Rows

    def _derivative(self, order: int, t: Scalar | float) -> Rows:
        fn = self.partition
        for _ in range(order):
            fn = slope(fn)
        return jax.vmap(fn)(jnp.where(self.a != 0, self.theta + t * self.a, -30))

    def at(self, t: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """K(t) and its first two derivatives."""
        means, w = self._derivative(1, 0.0), self.weight
        value = fused_sum(
            w * (self._derivative(0, t) - self._derivative(0, 0.0) - t * self.a * means)
        )
        first = fused_sum(w * self.a * (self._derivative(1, t) - means))
        return value, first, fused_sum(w * self.a**2 * self._derivative(2, t))

    def cumulant(self, order: int) -> Scalar:
        return fused_sum(self.weight * self.a**order * self._derivative(order, 0.0))


def _log_tail(law: Cumulants, s: Scalar, wanted: Bool[Array, ""]) -> tuple[Scalar, Bool[Array, ""]]:
    """log P(S beyond s), and whether s is inside the range of S. Otherwise, Chernoff's bound."""
    fixed = law._replace(**jax.lax.stop_gradient({k: getattr(law, k) for k in law._fields[1:]}))
    sign, size, tolerance = jnp.sign(s), jax.lax.stop_gradient(jnp.abs(s)), epsilon(s) ** 0.5

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        trips, t, low, high, _ = state
        value, first, second = jax.lax.stop_gradient(fixed.at(sign * t))
        miss = sign * first - size
        below = jnp.isfinite(value) & (miss < 0)
        low, high = jnp.where(below, t, low), jnp.where(below, high, t)
        newton = t - miss / second
        found = jnp.isfinite(value) & (jnp.abs(miss) < tolerance * size)
        inside = (newton > low) & (newton < jnp.minimum(high, 4 * t))
        following = jnp.where(inside, newton, jnp.where(jnp.isinf(high), 4 * t, (low + high) / 2))
        return trips + 1, jnp.where(found, t, following), low, high, found

    def running(state: tuple[Array, ...]) -> Array:
        return wanted & ~state[4] & (state[0] < 50) & (state[2] < 1e3 * size)

    # The start is where no row's θ moves by more than a few units.
    first = jnp.minimum(size, 3 / jnp.maximum(jnp.max(jnp.abs(fixed.a)), 1e-30))
    state = (jnp.int32(0), first, 0 * size, size + jnp.inf, jnp.array(False))
    _, t, low, _, found = jax.lax.while_loop(running, step, state)
    t = sign * jnp.where(found, t, low)
    # One more Newton step, in the open, gives t its derivative.
    _, first, second = law.at(t)
    t -= jnp.where(found, first - s, 0) / jnp.where(found, second, 1)
    value, _, second = law.at(t)
    bound = value - t * s
    w, v = (jnp.where(found, a, 1) for a in (root(-2 * bound), jnp.abs(t) * root(second)))
    return jnp.where(found, jnp.minimum(log_ndtr(-(w + jnp.log(v / w) / w)), bound), bound), found


def log_two_tails(law: Cumulants, s: Scalar, wanted: Bool[Array, ""], normal: Scalar) -> Scalar:
    """log P(|S| ≥ |s|) where that is wanted and S is skewed or heavy-tailed; elsewhere `normal`."""
    wanted &= (jnp.abs(law.cumulant(3)) > 0.03) | (law.cumulant(4) > 0.01)
    s = jnp.where(wanted, s, 1)
    (own, other), (_, reached) = jax.vmap(lambda s: _log_tail(law, s, wanted))(jnp.stack([s, -s]))
    both = jnp.logaddexp(own, jnp.where(reached, other, own - 100))
    return jnp.where(wanted, jnp.minimum(both, 0), normal)
