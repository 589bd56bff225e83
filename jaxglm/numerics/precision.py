"""Where a computation runs: on host data in float64, or under JAX's own rules."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import ParamSpec, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxglm.numerics.compiling import chosen_device, filter_jit, permissive, unchecked
from jaxglm.numerics.packing import parameter
from jaxglm.numerics.platforms import platform_of
from jaxglm.numerics.workarounds import refuse_after_fork

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def host_dtype() -> np.dtype:
    """The dtype in which host data is fitted. A TPU has no float64."""
    return np.dtype("float32" if platform_of() == "tpu" else "float64")


@contextlib.contextmanager
def evaluating(dtype: DTypeLike) -> Iterator[None]:
    """Compute now, even under an outer `jit`, with `dtype` available and without the caller's mesh
    or checks for NaN. It holds in one thread."""
    refuse_after_fork()
    wide = np.dtype(dtype) == np.float64 or jax.dtypes.canonicalize_dtype(float) == np.float64
    meshless = jax.sharding.get_abstract_mesh().empty
    with (
        jax.core.eval_context(),
        contextlib.nullcontext() if meshless else jax.set_mesh(None),
        jax.enable_x64(wide),
        permissive(),
        unchecked(),
    ):
        yield


def in_this_context(fn: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`fn` for another thread, which would otherwise lose this one's precision and device."""
    device, dtype = chosen_device(), jax.dtypes.canonicalize_dtype(float)

    def wrapped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with evaluating(dtype), jax.default_device(device):
            return fn(*args, **kwargs)

    return wrapped


def holds_jax(tree: PyTree) -> bool:
    """Whether any leaf is a JAX array or a tracer."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def holds_tracer(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_resident(leaf: object) -> bool:
    """Whether it is an array on a device, and so no tracer."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def namespace(array: object) -> ModuleType:
    """`jax.numpy` for a JAX array, and NumPy for host data, which so keeps its precision."""
    return jnp if isinstance(array, jax.Array) else np


def exp(log: jax.Array) -> jax.Array:
    return namespace(log).exp(log)


def as_floats(*values: ArrayLike) -> list[jax.Array]:
    """The values as arrays of one floating dtype, of at least 32 bits."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.promote_types(jnp.result_type(float, *arrays), jnp.float32)
    return [array.astype(dtype) for array in arrays]


def numpy_in_numpy_out(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Run a JAX function on host data in float64 and return NumPy; on JAX arrays, as it is."""

    @functools.wraps(fn)
    def wrapped(*args: object) -> PyTree:
        if holds_jax(args):
            return fn(*args)
        with evaluating(host_dtype()):
            return jax.tree.map(lambda a: np.asarray(a)[()], fn(*args))

    return wrapped


def over_arrays(
    fn: Callable[..., PyTree], owner: object, arguments: Sequence[object], ranks: Sequence[int]
) -> PyTree:
    """`fn(owner, *arguments)`, written for arguments of these ranks, over any leading axes."""
    arrays = (a if holds_jax(a) else parameter(a) for a in arguments)
    return _over_arrays(fn, owner, tuple(ranks), *arrays)


@numpy_in_numpy_out
@filter_jit
def _over_arrays(
    fn: Callable[..., PyTree], owner: object, ranks: tuple, *arguments: ArrayLike
) -> PyTree:
    arrays = as_floats(*arguments)
    cores = [a.shape[a.ndim - rank :] for a, rank in zip(arrays, ranks, strict=True)]
    batch = jnp.broadcast_shapes(
        *(a.shape[: a.ndim - rank] for a, rank in zip(arrays, ranks, strict=True))
    )
    axes = [0 if a.ndim > rank else None for a, rank in zip(arrays, ranks, strict=True)]
    if not batch:
        return fn(owner, *arrays)
    flat = (
        a if axis is None else jnp.broadcast_to(a, batch + core).reshape(math.prod(batch), *core)
        for a, axis, core in zip(arrays, axes, cores, strict=True)
    )
    values = jax.vmap(functools.partial(fn, owner), axes)(*flat)
    return values.reshape(batch + values.shape[1:])


def over_axes(
    fn: Callable[..., _Result], count: int, in_axes: PyTree = 0
) -> Callable[..., _Result]:
    """`fn` under `jax.vmap`, once for each of `count` leading axes."""
    for _ in range(count):
        fn = jax.vmap(fn, in_axes)
    return fn
