"""Users' arrays as numbers, and the dtype and the place in which they are fitted."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm.numerics.packing import Deferred, Tree
from jaxglm.numerics.precision import holds_tracer, host_dtype
from jaxglm.runtime.sources import Source, is_sliceable, plain, read_whole


def as_numbers(name: str, value: Any) -> Any:
    """A real NumPy or JAX array, not copied if it is one already. A missing value is NaN."""
    if isinstance(value, Deferred):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    if isinstance(value, list | tuple) and holds_tracer(value):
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
            # A frame with nullable or mixed columns, which has its own marker for missing values.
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
    def of(leaves: Sequence[object], dtype: DTypeLike | None) -> "Placement":
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in arrays)
        origin = Origin.TRACED if traced else Origin.DEVICE if arrays else Origin.HOST
        if dtype is None and origin == Origin.HOST:
            return Placement(origin, host_dtype())
        if dtype is None:
            floats = [a for a in leaves if jnp.issubdtype(getattr(a, "dtype", int), jnp.floating)]
            widest = jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)
            return Placement(origin, np.dtype(widest))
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


def as_numpy(tree: Tree) -> Tree:
    """A tree of arrays as NumPy's arrays and scalars."""
    return jax.tree.map(lambda a: np.array(a)[()], tree)


def concrete(value: object) -> np.ndarray | None:
    """An array's values, if it is given and not traced."""
    return None if value is None or isinstance(value, jax.core.Tracer) else np.asarray(value)


def as_codes(name: str, ids: Any) -> Any:
    """Labels of any kind as integers from 0 along the last axis, in order; −1 where missing."""
    if isinstance(ids, jax.core.Tracer):

        def ranks(ids: jax.Array) -> jax.Array:
            codes = jnp.unique(ids, size=len(ids), return_inverse=True)[1]
            return jnp.where(jnp.isnan(ids), -1, codes)

        return jnp.apply_along_axis(ranks, -1, jax.lax.stop_gradient(ids))
    ids = jax.device_get(ids) if isinstance(ids, jax.Array) else read_whole(ids)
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


def as_lazy(name: str, value: object) -> Any:
    """`as_numbers`, except that an array on disk, or a sparse one, stays unread."""
    return Source(name, value) if is_sliceable(value) else as_numbers(name, value)


def check_count(name: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, int | np.integer) and value > 0):
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")


def tail_of(level: float) -> float:
    """1 − level, for a confidence level."""
    if not isinstance(level, jax.core.Tracer) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level must be one number between 0 and 1, such as 0.95; got {level!r}.")
    return 1 - level


def generator(key: jax.Array | int, *stream: int) -> np.random.Generator:
    """NumPy's random numbers, from a seed or a JAX key that is not traced."""
    seed = [key] if isinstance(key, int | np.integer) else np.ravel(jax.random.key_data(key))
    return np.random.default_rng([*stream, *map(int, seed)])
