"""Users' arrays as numbers, and the dtype and the place in which they are fitted."""

import enum
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm.numerics.packing import Deferred
from jaxglm.numerics.precision import host_dtype
from jaxglm.runtime.sources import plain, read_whole


def as_numbers(name: str, value: Any) -> Any:
    """A real array, NumPy's or JAX's, not copied if it is one already. Gaps become NaN."""
    if isinstance(value, Deferred):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray().")
    value = read_whole(value)
    try:
        if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
            value = np.ma.stack(value)
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = value if isinstance(value, jax.Array) else plain(np.asarray(value))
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

    @property
    def traced(self) -> bool:
        return self.origin == Origin.TRACED

    def cast(self, value: Any) -> Any:
        """`value` in the fit's dtype, left where it is."""
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value
        if isinstance(value, jax.Array):
            return value.astype(self.dtype)
        with np.errstate(over="ignore"):
            return np.asarray(value, self.dtype)


def as_numpy(tree: Any) -> Any:
    """A tree of arrays as NumPy's arrays and scalars."""
    return jax.tree.map(lambda a: np.array(a)[()], tree)


def concrete(value: Any) -> np.ndarray | None:
    """An array's values, if it is given and not traced."""
    return None if value is None or isinstance(value, jax.core.Tracer) else np.asarray(value)


def as_codes(name: str, ids: Any) -> Any:
    """Labels of any kind as integers from 0 along the last axis, in order. A gap becomes −1."""
    if isinstance(ids, jax.core.Tracer):

        def ranks(ids: Any) -> Any:
            codes = jnp.unique(ids, size=len(ids), return_inverse=True)[1]
            return jnp.where(jnp.isnan(ids), -1, codes)

        return jnp.apply_along_axis(ranks, -1, jax.lax.stop_gradient(ids))
    ids = read_whole(ids)
    # As objects, or NumPy would turn a NaN among text into the text "nan".
    array = np.asarray(ids, object if isinstance(ids, list | tuple) else None)
    if array.ndim == 0:
        raise ValueError(f"{name} must have one label for each row; got {ids!r}.")
    if hasattr(ids, "isna"):
        missing = np.asarray(ids.isna())  # pyright: ignore[reportAttributeAccessIssue]
    else:
        missing = (array != array) | (
            np.equal(array, np.array(None)) if array.dtype == object else False
        )
    missing = missing | (np.ma.getmaskarray(ids) if np.ma.isMaskedArray(ids) else False)
    codes = np.full(array.shape, -1, np.int32)
    for index in np.ndindex(array.shape[:-1]):
        there = ~missing[index]
        try:
            codes[index][there] = np.unique(array[index][there], return_inverse=True)[1]
        except TypeError:
            raise ValueError(f"{name} mixes numbers and text; make it one or the other.") from None
    return codes


def exp(log: Any) -> Any:
    """exp, of NumPy's or JAX's arrays as they are."""
    return jnp.exp(log) if isinstance(log, jax.Array) else np.exp(log)


def tail_of(level: Any) -> Any:
    """1 − level, for a confidence level."""
    if not isinstance(level, jax.core.Tracer) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level must be one number between 0 and 1, such as 0.95; got {level!r}.")
    return 1 - level


def generator(key: Any, *stream: int) -> np.random.Generator:
    """NumPy's random numbers, from a seed or a JAX key that is not traced."""
    seed = [key] if isinstance(key, int | np.integer) else np.ravel(jax.random.key_data(key))
    return np.random.default_rng([*stream, *map(int, seed)])
