"""`jax.jit` for the package's entry points, whatever the state of the caller's process.

A function that is only ever traced inside another uses `jax.jit` itself.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.stages import Wrapped
from jaxtyping import PyTree

from jaxglm.numerics.packing import Packed
from jaxglm.numerics.workarounds import refuse_after_fork

_NEW_SHAPES = 6  # programs kept that differ only in shapes, besides those that were needed again
_FEWEST, _MOST = 8, 512  # programs kept in all


@contextlib.contextmanager
def permissive() -> Iterator[None]:
    """JAX's default promotion rules, whatever stricter ones the user has set for their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def _without_checks() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def unchecked() -> contextlib.AbstractContextManager[None]:
    """No `debug_nans` or `debug_infs`, since NaN and ∞ are values that a fit reports."""
    config: Any = jax.config
    checking = config.jax_debug_nans or config.jax_debug_infs
    return _without_checks() if checking else contextlib.nullcontext()


def _on_auto_axes(fn: Callable[..., PyTree], *leaves: jax.Array) -> PyTree:
    """`fn(*leaves)`, with XLA choosing the shardings along a mesh's explicit axes."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in leaves))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*leaves)
    replicated = jax.NamedSharding(mesh, jax.P())
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=replicated)(*leaves)


def _mappings_are_scarce() -> bool:
    """Whether half of the memory mappings that Linux allows a process are in use."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") > limit // 2
    except OSError:
        return False


@dataclasses.dataclass(slots=True)
class _Program:
    jitted: Wrapped
    last_use: int


class _Programs:
    """The programs that are kept, by their structure and their arguments' shapes.

    Each holds hundreds of memory mappings, and a process that runs out of those dies. A run through
    ever new shapes keeps only its latest. A program that is dropped and then needed again is kept
    for as long as there is room, so a loop over many shapes compiles each at most twice.
    """

    def __init__(self):
        self._kept: dict[tuple[Hashable, Hashable], _Program] = {}
        self._dropped: set[int] = set()
        self._clock, self._lock = itertools.count(), threading.Lock()

    def get(self, structure: Hashable, shapes: Hashable, make: Callable[[], Wrapped]) -> Wrapped:
        key = structure, shapes
        if (program := self._kept.get(key)) is None:
            with self._lock:
                if (program := self._kept.get(key)) is None:
                    self._make_room(structure)
                    program = self._kept[key] = _Program(make(), next(self._clock))
        program.last_use = next(self._clock)
        return program.jitted

    def _make_room(self, structure: Hashable) -> None:
        def oldest_first() -> list[tuple[Hashable, Hashable]]:
            return sorted(self._kept, key=lambda key: self._kept[key].last_use)

        alike = [k for k in oldest_first() if k[0] == structure and hash(k) not in self._dropped]
        for key in alike[: 1 - _NEW_SHAPES]:
            self._drop(key)
        for key in oldest_first()[:-_FEWEST]:
            if len(self._kept) < _MOST and not _mappings_are_scarce():
                break
            self._drop(key)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._kept):
                self._drop(key)

    def _drop(self, key: tuple[Hashable, Hashable]) -> None:
        self._dropped.add(hash(key))
        self._kept.pop(key).jitted.clear_cache()  # pyright: ignore[reportAttributeAccessIssue]


_PROGRAMS = _Programs()
_DEFINITIONS: dict[int, int] = {}


def _numbers(value: object) -> Iterator[Hashable]:
    """The operations of a jaxpr and every constant in it."""
    if isinstance(value, ClosedJaxpr):
        value = [*value.consts, value.jaxpr.eqns]
    if isinstance(value, Jaxpr):
        value = value.eqns
    if isinstance(value, JaxprEqn):
        yield value.primitive.name
        value = [*(a.val for a in value.invars if isinstance(a, Literal)), *value.params.values()]
    if isinstance(value, list | tuple):
        for part in value:
            yield from _numbers(part)
    elif isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        yield None if isinstance(value, jax.core.Tracer) else np.asarray(value).tobytes()


def recompile_if_changed(name: Hashable, traced: ClosedJaxpr) -> None:
    """Drop the programs if a user's function no longer computes what it did under this name, as
    when a global table or number that it reads has changed. JAX would go on with the old one."""
    definition = hash(tuple(_numbers(traced)))
    if _DEFINITIONS.setdefault(hash(name), definition) != definition:
        _DEFINITIONS[hash(name)] = definition
        _PROGRAMS.clear()


class jit:
    """`jax.jit` that is indifferent to the caller's promotion rules, `debug_nans` and mesh, keeps
    a bounded number of programs, and raises in a forked process where JAX would hang."""

    def __init__(
        self,
        fn: Callable[..., PyTree],
        static_argnums: int | tuple[int, ...] = (),
        compiler_options: dict[str, bool] | None = None,
    ):
        functools.update_wrapper(self, fn)
        self._fn, self._options = fn, compiler_options
        self._static = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    def __call__(self, *args: object) -> PyTree:
        jitted, leaves = self._find(args)
        with unchecked():
            return jitted(*leaves)

    def trace(self, *args: object) -> jax.stages.Traced:
        jitted, leaves = self._find(args)
        return jitted.trace(*leaves)

    def _find(self, args: tuple[object, ...]) -> tuple[Wrapped, list[object]]:
        refuse_after_fork()
        static = tuple([args[k] for k in self._static])
        leaves, tree = jax.tree.flatten([a for k, a in enumerate(args) if k not in self._static])
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        jitted = _PROGRAMS.get((self, static, tree), shapes, lambda: self._make(static, tree))
        return jitted, leaves

    def _make(self, static: tuple[object, ...], tree: PyTree) -> Wrapped:
        def of_leaves(*leaves: jax.Array) -> PyTree:
            args = tree.unflatten(leaves)
            for position, value in sorted(zip(self._static, static, strict=True)):
                args.insert(position, value)
            with permissive():
                return self._fn(*args)

        def program(*leaves: jax.Array) -> PyTree:
            return _on_auto_axes(of_leaves, *leaves)

        program.__name__ = program.__qualname__ = self._fn.__name__
        return jax.jit(program, compiler_options=self._options)


def filter_jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jit`, with whatever in the arguments is not an array or a float made static."""
    packed = jit(functools.wraps(fn)(lambda args: fn(*args.unpack())))
    return functools.wraps(fn)(lambda *args: packed(Packed.of(args)))


# On JAX 0.10, the newest for Python 3.11, XLA's older CPU code generator both compiles and runs
# these programs faster. Later versions no longer have the choice.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

host_jit = functools.partial(jit, compiler_options=_OPTIONS)
"""`jit`, for a function that is only ever called outside any trace."""
