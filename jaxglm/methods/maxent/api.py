"""`maxent`: the distribution that assumes least, given some of its moments."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.estimation.status import Status
from jaxglm.families.links import as_pytree
from jaxglm.methods.maxent.density import Constraints, Density, diagnose, maximise_entropy
from jaxglm.methods.maxent.quadrature import Interval
from jaxglm.numerics.packing import Packed, is_numeric
from jaxglm.numerics.precision import over_arrays
from jaxglm.numerics.special import epsilon
from jaxglm.runtime.arrays import Placement, as_numbers, concrete
from jaxglm.runtime.driver import run_one, running
from jaxglm.runtime.failures import warn_user

_MESSAGES = {
    Status.CONVERGED: "The moments are met.",
    Status.SEPARATED: (
        "The moments are on the edge of what the support allows, so some points have no mass and "
        "θ is not finite. The entropy and log_prob are those of the limit."
    ),
    Status.NOT_CONVERGED: (
        "No density of greatest entropy was found. On an unbounded interval there may be none, as "
        "for a mean alone on the whole line; or the statistic is too rough to integrate. Bound the "
        "interval, add a statistic that grows faster, or give the support as points."
    ),
    Status.INVALID: (
        "No distribution on the support has these moments, or a moment or a statistic is not "
        "finite. Note that a second moment is E[x²], not the variance."
    ),
}


class MaxEnt(eqx.Module):
    """The density exp(⟨θ, T(x) − moments⟩ − entropy) on a support."""

    theta: Float[Array, " k"]
    entropy: Float[Array, ""]
    """In nats; on an interval, the differential entropy."""
    status: Int[Array, ""]
    _given: Packed[Constraints] = eqx.field(repr=False)

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED.value

    @property
    def message(self) -> str:
        """What the status means, and what to do about it."""
        status = Status(int(self.status))
        return f"{status.name}. {_MESSAGES[status]}"

    def log_prob(self, x: ArrayLike) -> Array:
        """The log of the density, or of a point's probability; −∞ outside the support."""
        if self.status.ndim:
            raise ValueError("This is a batch: use jax.vmap(lambda one: one.log_prob(x))(batch).")
        support = self._given.unpack().support
        rank = 0 if isinstance(support, Interval) else support.ndim - 1
        return over_arrays(_log_prob, self, (x,), (rank,))


def _log_prob(density: MaxEnt, x: Array) -> Array:
    given = density._given.unpack()
    if isinstance(given.support, Interval):
        low, high = given.support.ends()
        inside = (x >= low) & (x <= high)
    else:
        close = jnp.abs(given.support - x) <= 16 * epsilon(given.support) * jnp.abs(x)
        inside = jnp.any(jnp.all(close.reshape(len(close), -1), axis=1))
    value = jnp.sum(density.theta * (given.statistic(x) - given.moments)) - density.entropy
    return jnp.where(inside | jnp.any(jnp.isnan(x)), value, -jnp.inf)


def maxent(
    statistic: Callable[[Array], Array],
    moments: ArrayLike,
    support: ArrayLike | tuple[ArrayLike, ArrayLike],
    *,
    dtype: DTypeLike | None = None,
) -> MaxEnt:
    """The distribution of greatest entropy under which `statistic` has the mean `moments`.

        die = jg.maxent(lambda x: x, 4.5, np.arange(1, 7))
        normal = jg.maxent(lambda x: jnp.array([x, x**2]), [1.0, 5.0], (-np.inf, np.inf))

    Args:
        statistic: maps one point to a vector or a number. A new function object compiles anew.
        moments: its mean.
        support: an array of points, which may be vectors, or a tuple (low, high).

    Raises:
        ValueError: outside a JAX transform, for moments that no distribution on the support has.
    """
    given = Constraints(
        as_pytree(statistic), as_numbers("moments", moments).reshape(-1), _support(support)
    )
    point = np.zeros(
        () if isinstance(given.support, Interval) else given.support.shape[1:], "float32"
    )
    traced = jax.make_jaxpr(lambda x: jnp.asarray(statistic(x)))(point)
    if (size := math.prod(traced.out_avals[0].shape)) != len(given.moments):  # pyright: ignore[reportAttributeAccessIssue]
        raise ValueError(
            f"statistic gives {size} values, but there are {len(given.moments)} moments."
        )
    tracers = [const for const in traced.consts if isinstance(const, jax.core.Tracer)]
    placement = Placement.of([*filter(is_numeric, jax.tree.leaves(given)), *tracers], dtype)

    with running(placement):
        numbers = jax.tree.map(placement.cast, (given.moments, given.support))
        packed = Packed.of(Constraints(given.function, *numbers))
        density = run_one(_solve, packed, placement)
        if not placement.traced and density.status == Status.NOT_CONVERGED:
            density = run_one(_diagnose, packed, placement)
    result = MaxEnt(density.theta, density.entropy, density.status, packed)
    if placement.traced:
        return result
    if result.status == Status.INVALID:
        raise ValueError(f"moments is {np.asarray(given.moments)}. {_MESSAGES[Status.INVALID]}")
    if not result.converged:
        warn_user(f"maxent ended {result.message}")
    return result


def _solve(given: Constraints) -> Density:
    return maximise_entropy(Packed.of(given))


def _diagnose(given: Constraints) -> Density:
    return diagnose(Packed.of(given))


def _support(support: ArrayLike | tuple[ArrayLike, ArrayLike]) -> Array | Interval:
    if isinstance(support, tuple) and len(support) == 2 and np.ndim(support[0]) == 0:
        ends = [as_numbers("support", end) for end in support]
        low, high = map(concrete, ends)
        if low is not None and high is not None and not low < high:
            raise ValueError(f"support must be (low, high) with low < high; got ({low}, {high}).")
        infinite = [end is not None and np.isinf(end) for end in (low, high)]
        return Interval(*(None if gone else end for end, gone in zip(ends, infinite, strict=True)))
    points = as_numbers("support", support)
    if not points.size or not points.ndim:
        raise ValueError("support must be an array of at least one point, or a tuple (low, high).")
    if (known := concrete(points)) is None:
        return points
    # A point that is listed twice is still one point.
    return points[np.sort(np.unique(known, axis=0, return_index=True)[1])]
