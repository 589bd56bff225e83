"""The scalar root finder: Newton's or the secant method, safeguarded by bisection.

Every loop is capped, and under `vmap` runs only for as long as some model needs it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, where, with_derivative

_GROWTH = 4  # the factor by which the search moves outwards while it has no upper bound


class Search(NamedTuple):
    """The state of a search. The function is negative at `low`, and is not at `high`."""

    x: Scalar
    """The best estimate of the root, or ∞ if the search gave up."""
    low: Scalar
    high: Scalar
    value: Scalar
    """The function's latest value."""
    step: Scalar
    evaluations: Int[Array, ""]
    converged: Bool[Array, ""]
    done: Bool[Array, ""]
    """Whether the search ended before its cap. The bracket can close on a jump, or on noise."""


def search(
    fn: Callable[[Scalar], tuple[Scalar, Scalar | None]],
    start: Scalar,
    low: Scalar | float,
    high: Scalar | float | None = None,
    *,
    tolerance: Scalar | float = 0.0,
    value_at_low: Scalar | None = None,
    give_up: Callable[[Scalar, Scalar], Bool[Array, ""]] | None = None,
    wanted: Bool[Array, ""] | bool = True,
    max_evaluations: int = 120,
) -> Search:
    """Where an increasing function crosses 0. The result has no derivative.

    Args:
        fn: gives the value and the derivative, or None for secant steps. An infinite value gives
            only the side of the root, which leads to bisection. NaN counts as +∞.
        start: the first point to try, above `low`.
        high: None if no upper bound is known.
        tolerance: a value within this of 0 ends the search, after one last step.
        value_at_low: if it is known, the first secant starts from it.
        give_up: whether x and its value show that there is no root. It is asked only while there
            is no upper bound.
        wanted: False skips the search.
    """
    eps, origin = epsilon(start), jax.lax.stop_gradient(low)

    def iterate(state: Search) -> Search:
        x = state.x
        value, derivative = jax.lax.stop_gradient(fn(x))
        if derivative is None:
            derivative = (value - state.value) / state.step
        below = value < 0
        lower, upper = where(below, x, state.low), where(below, state.high, x)
        step = -value / derivative
        size, proposal = jnp.abs(step), x + step
        converged = jnp.abs(value) <= tolerance
        converged |= jax.lax.is_finite(derivative) & (size <= 4 * eps * jnp.abs(x))
        # A step that is not half the one before it is making less progress than bisection would.
        trusted, fallback = size < jnp.abs(state.step) / 2, middle(lower, upper)
        if high is None:
            unbounded, outwards = upper == np.inf, origin + _GROWTH * (x - origin)
            trusted = where(unbounded, proposal < outwards, trusted)
            fallback = where(unbounded, outwards, fallback)
        done = converged | ~((lower < fallback) & (fallback < upper))
        trusted &= (lower < proposal) & (proposal < upper)
        new = where(trusted, proposal, where(done, x, fallback))
        if give_up is not None:
            hopeless = (upper == np.inf) & ~converged & give_up(x, value)
            new, done = where(hopeless, np.inf, new), done | hopeless
        return Search(new, lower, upper, value, new - x, state.evaluations + 1, converged, done)

    secant = (np.nan, np.inf) if value_at_low is None else (value_at_low, start - low)
    numbers = (start, low, np.inf if high is None else high, *secant)
    x, lower, upper, value, step = (
        jax.lax.stop_gradient(a.astype(start.dtype))
        if isinstance(a, jax.Array)
        else np.asarray(a, start.dtype)
        for a in numbers
    )
    first = Search(x, lower, upper, value, step, np.int32(0), np.False_, jnp.logical_not(wanted))  # pyright: ignore[reportArgumentType]
    return jax.lax.while_loop(lambda s: ~s.done & (s.evaluations < max_evaluations), iterate, first)


def middle(low: Scalar, high: Scalar) -> Scalar:
    """The middle of a bracket: geometric where its ends have one sign and differ in magnitude."""
    wide = (low / high > 2) | (high / low > 2)
    geometric = jnp.sign(low) * jnp.sqrt(jnp.abs(low)) * jnp.sqrt(jnp.abs(high))
    return where(wide & (geometric != 0), geometric, low / 2 + high / 2)


def where_needed(
    needed: Bool[Array, ""], fn: Callable[[Array], Array], argument: Array, otherwise: Array
) -> Array:
    """`where(needed, fn(argument), otherwise)`, with no derivative, for a costly `fn`.

    Under `vmap` a loop that no member enters is skipped, and a branch is not. The argument goes
    through the loop's state, or XLA would lift the body out of the loop.
    """

    def once(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return ~state[0], jax.lax.stop_gradient(fn(state[1])).astype(otherwise.dtype)

    first = jax.lax.stop_gradient(where(needed, argument, otherwise))
    return jax.lax.while_loop(lambda state: state[0], once, (needed, first))[1]


def implicit_root(
    fn: Callable[[Scalar], Scalar], solve: Callable[[], Scalar], like: Scalar
) -> Scalar:
    """`solve()`, a root of `fn`, with derivatives of any order by the implicit function theorem."""
    return jax.lax.custom_root(
        fn, like, lambda *_: solve(), lambda linear, b: b / linear(jnp.ones_like(b))
    )


def find_root(
    fn: Callable[[Scalar], Scalar],
    start: Scalar,
    low: Scalar | float,
    tolerance: Scalar | float,
    wanted: Bool[Array, ""] | bool = True,
) -> Scalar:
    """The root above `low` of a smooth increasing function, differentiably; NaN if none is found.

    Where it is not `wanted` the result is `start`.
    """

    def solve() -> Scalar:
        end = search(with_derivative(fn), start, low, tolerance=tolerance, wanted=wanted)
        return where(end.done, end.x, np.nan)

    return implicit_root(fn, solve, start)


def bisect(
    inside: Callable[[Scalar], Bool[Array, ""]],
    low: Scalar,
    high: Scalar,
    wanted: Bool[Array, ""] | bool = True,
    max_evaluations: int = 100,
) -> Search:
    """Narrow down where `inside`, which holds at `low` and not at `high`, stops holding."""

    def side(x: Scalar) -> tuple[Scalar, Scalar]:
        return where(inside(x), x.dtype.type(-np.inf), np.inf), jnp.ones_like(x)

    start = low / 2 + high / 2
    return search(side, start, low, high, wanted=wanted, max_evaluations=max_evaluations)


def last_inside(inside: Callable[[Scalar], Bool[Array, ""]], start: Scalar, step: Scalar) -> Scalar:
    """Where `inside` stops holding, going from `start` along `step`; infinite if it never does."""
    ladder = start + step * (2.0 ** np.arange(-4, 44)).astype(start.dtype)
    holds, sign = jax.vmap(inside)(ladder), jnp.sign(step)
    ends, outside = ~jnp.all(holds), ladder[jnp.argmin(holds)]
    last = bisect(lambda x: inside(sign * x), sign * start, sign * outside, ends).low
    return sign * where(ends, last, np.inf)
