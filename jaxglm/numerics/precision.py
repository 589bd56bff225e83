"""Where a computation runs: on host data in float64, or under JAX's own rules."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def host_dtype() -> np.dtype:
    """The dtype in which host data is fitted. A TPU has no float64."""
    return np.dtype("float32" if jax.default_backend() == "tpu" else "float64")


@contextlib.contextmanager
def permissive() -> Iterator[None]:
    """JAX's default promotion rules, whatever stricter ones the user has set for their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def evaluating(dtype: DTypeLike) -> Iterator[None]:
    """Compute now, even under an outer `jit`, with `dtype` available. It holds in one thread."""
    with (
        jax.core.eval_context(),
        jax.enable_x64(
            np.dtype(dtype) == np.float64 or jax.dtypes.canonicalize_dtype(float) == np.float64
        ),
        permissive(),
    ):
        yield


def holds_jax(tree: Any) -> bool:
    """Whether any leaf is a JAX array or a tracer."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def as_floats(*values: Any) -> list[jax.Array]:
    """The values as arrays of one floating dtype, of at least 32 bits."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.promote_types(jnp.result_type(float, *arrays), jnp.float32)
    return [array.astype(dtype) for array in arrays]


def numpy_in_numpy_out(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Run a JAX function on host data in float64 and return NumPy; on JAX arrays, as it is."""

    @functools.wraps(fn)
    def wrapped(*args: Any) -> Any:
        if holds_jax(args):
            return fn(*args)
        with evaluating(host_dtype()):
            return jax.tree.map(lambda a: np.asarray(a)[()], fn(*args))

    return wrapped


def elementwise(method: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Extend a method written for scalars to arrays, on the host or not."""
    signature = inspect.signature(method)

    @numpy_in_numpy_out
    def mapped(self: Any, *args: Any) -> jax.Array:
        return jnp.vectorize(functools.partial(method, self))(*as_floats(*args))

    @functools.wraps(method)
    def wrapped(*args: Any, **named: Any) -> Any:
        bound = signature.bind(*args, **named)
        bound.apply_defaults()
        return mapped(*bound.args)

    return wrapped
