"""A costly smooth function of one number and a parameter, at many numbers, by interpolation.

The line is cut into equal cells of u = ±(√(1 + |x|) − 1), and each has a polynomial through
Chebyshev points. It is used only if it is also right at one more point. The values in other cells,
and all derivatives, come from the function itself.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from jaxglm.numerics.products import dot
from jaxglm.numerics.roots import where_needed
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import Values, epsilon, polynomial, where

Function = Callable[[Scalar, Scalar], Scalar]

_REACH, _CELLS, _DEGREE = 7.0, 256, 9
_BLOCK = 512  # values that the function takes at a time, since each may need a table of terms


def _each(fn: Function, x: Values, parameter: Scalar) -> Values:
    block = partial(jax.vmap(lambda parameter, x: fn(x, parameter), (None, 0)), parameter)
    if x.size <= _BLOCK:
        return block(x.ravel()).reshape(x.shape)
    values = jax.lax.map(block, jnp.resize(x, (-(-x.size // _BLOCK), _BLOCK)))
    return values.ravel()[: x.size].reshape(x.shape)


def _from_table(fn: Function, x: Values, parameter: Scalar, digits: float) -> Values:
    """NaN where the table does not serve."""
    width = 2 * _REACH / _CELLS
    points = np.r_[np.cos(np.pi * (np.arange(_DEGREE + 1) + 0.5) / (_DEGREE + 1)), 1]
    u = (np.arange(_CELLS) + (points[:, None] + 1) / 2) * width - _REACH
    values = _each(fn, jnp.asarray(u * (2 + np.abs(u)), x.dtype), parameter)
    # About one of the values, so that the large elements of this inverse magnify no rounding.
    inverse, level = np.linalg.inv(np.vander(points[:-1], increasing=True)), values[_DEGREE // 2]
    table = dot(jnp.asarray(inverse, x.dtype), values[:-1] - level)
    error = jnp.abs(jnp.sum(table, axis=0) + level - values[-1])
    right = error <= epsilon(x) ** digits * (1 + jnp.abs(level))
    table = table.at[0].add(where(right, level, jnp.nan))

    place = (x / (jnp.sqrt(1 + jnp.abs(x)) + 1) + _REACH) / width
    inside = (place >= 0) & (place < _CELLS)
    cell = where(inside, place, 0).astype(jnp.int32)
    own = [row.at[cell].get(mode="promise_in_bounds", wrap_negative_indices=False) for row in table]
    return where(inside, polynomial(2 * (place - cell) - 1, own), jnp.nan)


def interpolated(fn: Function, digits: float) -> Callable[[Values, Scalar, Array], Values]:
    """(x, parameter, wanted) ↦ `fn` at each x that is `wanted`, to this share of the digits.

    The members of a `vmap` that share the parameter count together, and share the table.
    """

    @custom_vmap
    def values(x: Values, parameter: Scalar, wanted: Array) -> Values:
        if x.size < 2 * _CELLS * _DEGREE:
            return _each(fn, x, parameter)
        rough = _from_table(fn, x, parameter, digits)
        needed = jnp.any(wanted & jnp.isnan(rough) & ~jnp.isnan(x))
        exact = where_needed(needed, lambda x: _each(fn, x, parameter), x, rough)
        return where(jnp.isnan(rough), exact, rough)

    @values.def_vmap
    def _(size: int, batched: list[bool], *args: Array) -> tuple[Values, bool]:
        if batched[1]:
            return jax.vmap(values.fun, [0 if own else None for own in batched])(*args), True
        pairs = zip(args[::2], batched[::2], strict=True)
        x, wanted = (a if own else jnp.broadcast_to(a, (size, *a.shape)) for a, own in pairs)
        return values(x, args[1], wanted), True

    differentiable = jax.custom_jvp(lambda x, parameter, wanted: values(x, parameter, wanted))

    @differentiable.defjvp
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]):
        return jax.jvp(jnp.vectorize(fn, excluded={1}), primals[:2], tangents[:2])

    return differentiable
