"""A call from a program to NumPy, which unlike `jax.pure_callback` needs no CPU back end."""

from collections.abc import Callable

import jax
import jax.core
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, PyTree

_Function = Callable[..., np.ndarray]


def on_host(fn: _Function, like: jax.ShapeDtypeStruct, *arrays: Array) -> Array:
    """`fn(*arrays)`, a pure function of NumPy arrays whose result is `like`, on one device.

    Its arguments are views, which are valid only during the call.
    """
    result = jax.core.ShapedArray(like.shape, like.dtype)
    return sequential_vmap(lambda *arrays: _call.bind(*arrays, fn=fn, result=result))(*arrays)


def _lowered(
    ctx: mlir.LoweringRuleContext, *operands: PyTree, fn: _Function, **_: object
) -> PyTree:
    def callback(*views: np.ndarray) -> tuple[np.ndarray]:
        return (fn(*views),)

    types: PyTree = ctx.avals_in, ctx.avals_out
    effects = {"has_side_effect": False, "returns_token": False}
    return mlir.emit_python_callback(ctx, callback, None, operands, *types, **effects)[0]


_call = Primitive("jaxglm_callback")
_call.def_impl(lambda *arrays, fn, result: jax.device_put(fn(*map(np.asarray, arrays))))
_call.def_abstract_eval(lambda *_, fn, result: result)
mlir.register_lowering(_call, _lowered, cacheable=False)
