"""What differs between a CPU and an accelerator: one formula for each, or a choice by the host."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.core
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxglm.numerics.compiling import Device, default_device, permissive

Result = TypeVar("Result")
_Flat = Callable[..., Sequence[Array]]


def device_of(*arrays: object) -> Device:
    """Where these arrays are, or will be sent."""
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            return array.addressable_shards[0].device
    return default_device()


def _platform(device: Device) -> str:
    return device.platform


def platform_of(*arrays: object) -> str:
    """That of their device: "cpu", "gpu" or "tpu"."""
    return _platform(device_of(*arrays))


def by_platform(
    usual: Callable[..., Result], on_gpu: Callable[..., Result], *arrays: Array
) -> Result:
    """`usual(*arrays)`, which a GPU computes by `on_gpu`. Derivatives are those of `usual`.

    Unlike `lax.platform_dependent`, it traces `on_gpu` only when it is lowered for one, so that an
    unrolled formula costs a CPU nothing. Neither function may close over a tracer.
    """
    jaxpr, like = jax.make_jaxpr(usual, return_shape=True)(*arrays)
    results = _choice.bind(*arrays, jaxpr=jaxpr, on_gpu=lambda *a: jax.tree.leaves(on_gpu(*a)))
    return jax.tree.structure(like).unflatten(results)


def _usual(*arrays: Array, jaxpr: ClosedJaxpr, on_gpu: _Flat) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _on_gpu(*arrays: Array, jaxpr: ClosedJaxpr, on_gpu: _Flat) -> Sequence[Array]:
    with permissive():
        return on_gpu(*arrays)


def _jvp(primals: PyTree, tangents: PyTree, *, jaxpr: ClosedJaxpr, on_gpu: _Flat) -> PyTree:
    return jax.jvp(jaxpr_as_fun(jaxpr), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _vmap(arrays: PyTree, axes: PyTree, *, jaxpr: ClosedJaxpr, on_gpu: _Flat) -> PyTree:
    both = (jax.vmap(fn, tuple(axes)) for fn in (jaxpr_as_fun(jaxpr), on_gpu))
    results = by_platform(next(both), next(both), *arrays)
    return results, [0] * len(results)


_choice = Primitive("jaxglm_by_platform")
_choice.multiple_results = True
_choice.def_impl(_usual)
_choice.def_abstract_eval(lambda *_, jaxpr, on_gpu: jaxpr.out_avals)
ad.primitive_jvps[_choice], batching.primitive_batchers[_choice] = _jvp, _vmap
mlir.register_lowering(_choice, mlir.lower_fun(_usual))
mlir.register_lowering(_choice, mlir.lower_fun(_on_gpu), platform="gpu")
