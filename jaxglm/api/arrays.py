"""Users' arrays as numbers, and the dtype and the place in which they are fitted."""

import enum
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm.numerics.precision import host_dtype


def as_numbers(name: str, value: Any) -> Any:
    """A real array, NumPy's or JAX's, not copied if it is one already. Gaps become NaN."""
    if isinstance(value, list | tuple) and any(
        isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray().")
    try:
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        if array.dtype == object:
            # A frame with nullable or mixed columns. Only it knows its own marker for a gap.
            frame: Any = value
            items = (
                frame.to_numpy(object, na_value=np.nan)
                if hasattr(value, "isna")
                else np.asarray(array)
            )
            if any(isinstance(item, str | bytes) for item in items.flat):
                raise TypeError("it holds text")
            array = items.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if (
        not any(
            jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)
        )
        or array.dtype.kind == "m"
    ):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


class Origin(enum.IntEnum):
    """Where a fit's inputs live, which decides what it returns and whether it may raise."""

    HOST = 0
    DEVICE = 1
    TRACED = 2


class Placement(NamedTuple):
    """Where and in which dtype a fit runs."""

    origin: Origin
    dtype: np.dtype

    @staticmethod
    def of(leaves: list[Any], dtype: DTypeLike | None) -> "Placement":
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in arrays)
        origin = Origin.TRACED if traced else Origin.DEVICE if arrays else Origin.HOST
        if dtype is None and origin == Origin.HOST:
            return Placement(origin, host_dtype())
        if dtype is None:
            floats = [
                leaf
                for leaf in leaves
                if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
            ]
            return Placement(
                origin, np.dtype(jnp.promote_types(jnp.result_type(float, *floats), jnp.float32))
            )
        try:
            chosen = np.dtype(dtype)
        except TypeError:
            chosen = None
        if chosen is None or chosen not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64; got {dtype!r}.")
        if origin != Origin.HOST and jax.dtypes.canonicalize_dtype(chosen) != chosen:
            raise ValueError(
                "dtype is float64, but an argument is a JAX array and JAX's 64-bit mode is off. "
                "Pass NumPy arrays, or call jax.config.update('jax_enable_x64', True) first."
            )
        return Placement(origin, chosen)

    def cast(self, value: Any) -> Any:
        """`value` in the fit's dtype, left where it is."""
        if isinstance(value, jax.Array):
            return value.astype(self.dtype)
        with np.errstate(over="ignore"):
            return np.asarray(value, self.dtype)
