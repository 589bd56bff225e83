"""`jax.jit` for the package's entry points, whatever the state of the caller's process.

A function that is only ever traced inside another uses `jax.jit` itself.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.core
from jax.extend.core import ClosedJaxpr, find_top_trace
from jax.sharding import NamedSharding, Sharding
from jaxtyping import PyTree

from jaxglm.numerics import fingerprints
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.programs import Program, Programs, StoredProgram
from jaxglm.numerics.workarounds import refuse_after_fork

Device = Any  # JAX exports no type that a checker can read

with jax.core.eval_context():
    _EAGER = find_top_trace(())
_PROGRAMS = Programs()
_DEFINITIONS: dict[int, int] = {}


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
    replicated = NamedSharding(mesh, jax.P())
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=replicated)(*leaves)


def chosen_device() -> Device | str | None:
    return jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]


def default_device() -> Device:
    """Where JAX would put a new array."""
    chosen = chosen_device()
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _commitments(leaves: list[object]) -> frozenset[Sharding] | None:
    """Where the arrays are committed, if anywhere; None unless a call just runs on one device."""
    disabled = jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]
    if disabled or find_top_trace(()) is not _EAGER or not jax.sharding.get_abstract_mesh().empty:
        return None
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return None
    places = frozenset(array.sharding for array in arrays if array.committed)
    simple = all(a.num_devices == 1 and not isinstance(a, NamedSharding) for a in places)
    return places if simple and len(places) <= 1 else None


def _kind(leaf: PyTree) -> Hashable:
    if hasattr(leaf, "dtype"):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return type(leaf)


def recompile_if_changed(name: Hashable, traced: ClosedJaxpr) -> None:
    """Drop the programs if a user's function no longer computes what it did under this name, as
    when a global table or number that it reads has changed. JAX would go on with the old one."""
    definition = hash(tuple(fingerprints.contents(traced)))
    if _DEFINITIONS.setdefault(hash(name), definition) != definition:
        _DEFINITIONS[hash(name)] = definition
        _PROGRAMS.clear()


class jit:
    """`jax.jit` that is indifferent to the caller's promotion rules, `debug_nans` and mesh, keeps
    a bounded number of programs in memory and more on disk, and raises in a forked process where
    JAX would hang. One that `donates` may write its results over its first argument."""

    def __init__(
        self,
        fn: Callable[..., PyTree],
        static_argnums: int | tuple[int, ...] = (),
        compiler_options: dict[str, int] | None = None,
        donates: bool = False,
    ):
        functools.update_wrapper(self, fn)
        self._fn, self._options, self._donates = fn, compiler_options, donates
        self._static = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    def __call__(self, *args: object) -> PyTree:
        with unchecked():
            program, leaves = self._find(args)
            return program(leaves)

    def prepare(self, *args: object) -> PyTree:
        """Begin to compile, and return the results' shapes. Shapes serve for arguments too."""
        with unchecked():
            program, leaves = self._find(args)
            return program.prepare(leaves)

    def then(self, next_program: Callable[[PyTree], object], *args: object) -> PyTree:
        """A call whose results go to another program. So that the two compile side by side, a first
        call gives their shapes to `next_program`, which prepares that one."""
        with unchecked():
            program, leaves = self._find(args)
            if not program.is_ready:
                next_program(program.prepare(leaves))
            return program(leaves)

    def _find(self, args: tuple[object, ...]) -> tuple[Program, list[object]]:
        refuse_after_fork()
        static = tuple([args[k] for k in self._static])
        leaves, tree = jax.tree.flatten([a for k, a in enumerate(args) if k not in self._static])
        places = _commitments(leaves)
        context = None if places is None else (places, fingerprints.settings())

        def make() -> Program:
            fn = self._of_leaves(static, tree)
            donated = tree.children()[0].num_leaves if self._donates else 0
            if places is None:
                return Program(fn, self._options, donated)
            name = fingerprints.function_name(self._fn), self._static, static, tree
            (device,) = next(iter(places)).device_set if places else [default_device()]
            return StoredProgram(fn, self._options, donated, name, device)

        shapes = tuple(map(_kind, leaves))
        return _PROGRAMS.get((self, static, tree, context), shapes, make), leaves

    def _of_leaves(self, static: tuple[object, ...], tree: PyTree) -> Callable[..., PyTree]:
        def of_leaves(*leaves: jax.Array) -> PyTree:
            args = tree.unflatten(leaves)
            for position, value in sorted(zip(self._static, static, strict=True)):
                args.insert(position, value)
            with permissive():
                return self._fn(*args)

        def program(*leaves: jax.Array) -> PyTree:
            return _on_auto_axes(of_leaves, *leaves)

        program.__name__ = program.__qualname__ = self._fn.__name__
        return program


def filter_jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jit`, with whatever in the arguments is not an array or a float made static."""
    packed = jit(functools.wraps(fn)(lambda args: fn(*args.unpack())))
    return functools.wraps(fn)(lambda *args: packed(Packed.of(args)))


# On JAX 0.10, the newest for Python 3.11, XLA's older CPU code generator both compiles and runs
# these programs faster. Later versions no longer have the choice.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Where a CPU has such registers, they halve the time of float32's exponentials and logarithms.
_OPTIONS |= {"xla_cpu_prefer_vector_width": 512}

host_jit = functools.partial(jit, compiler_options=_OPTIONS)
"""`jit`, for a function that is only ever called outside any trace."""
