"""Compiled programs: where each comes from, and how many a process keeps."""

import contextlib
import gc
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path

import jax
import jaxlib.utils
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled
from jaxtyping import PyTree

from jaxglm.numerics import disk_cache, fingerprints
from jaxglm.numerics.pickling import pickled_structure

_NEW_SHAPES = 6  # programs kept that differ only in shapes, besides those that were needed again
_FEWEST, _MOST = 8, 512  # programs kept in all
_ONE_SHARE = 0.02  # of the mappings: about the most that one program holds

Options = dict[str, int] | None
Watcher = Callable[[], contextlib.AbstractContextManager[object]]
watcher: ContextVar[Watcher] = ContextVar("watcher", default=contextlib.nullcontext)
"""A context that is entered while a call waits for its program to be traced or compiled."""


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Tracing makes many objects that live on, and searching them for garbage slows it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Program:
    """A function of arrays as `jax.jit` runs it, which serves under any transform or mesh."""

    def __init__(self, fn: Callable[..., PyTree], options: Options, donated: int):
        # With every argument kept, the text of a program tells which of them it reads.
        self.jitted = jax.jit(
            fn, compiler_options=options, keep_unused=True, donate_argnums=tuple(range(donated))
        )
        self.last_use = 0
        self._call: PyTree = None

    def __call__(self, leaves: Sequence[object]) -> PyTree:
        if self._call is not None:
            return self._call(*leaves)
        return self._first_call(leaves)

    def _first_call(self, leaves: Sequence[object]) -> PyTree:
        with watcher.get()():
            results, self._call = self.jitted(*leaves), self.jitted
            return results

    @property
    def is_ready(self) -> bool:
        return self._call is not None

    def prepare(self, leaves: Sequence[object]) -> PyTree:
        """The shapes of the results. Any compiling that can go on in another thread is begun."""
        return self.jitted.trace(*leaves).out_info

    def release(self) -> None:
        self.jitted.clear_cache()  # pyright: ignore[reportAttributeAccessIssue]


class StoredProgram(Program):
    """A program for concrete arrays on one device, which is kept on disk for other processes.

    `name` is all that is static, and `device` is where it runs.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        options: Options,
        donated: int,
        name: object,
        device: PyTree,
    ):
        super().__init__(fn, options, donated)
        self._name, self._device = (name, options), device
        self._lock, self._shapes = threading.Lock(), None
        self._pending: Callable[[], Compiled] | None = None

    def _first_call(self, leaves: Sequence[object]) -> PyTree:
        with self._lock:
            if self._call is None and self._pending is None:
                self._begin(leaves)
            if self._pending is not None:
                finish, self._pending = self._pending, None
                with watcher.get()():
                    self._call = finish()
        return self(leaves)

    def prepare(self, leaves: Sequence[object]) -> PyTree:
        with self._lock:
            if self._call is None and self._pending is None:
                self._begin(leaves)
                self._pending = self._pending and _in_background(self._pending)
            return self._shapes

    @_without_collection()
    def _begin(self, leaves: Sequence[object]) -> None:
        """Load the program, or else trace it and leave its compiling pending."""
        kinds = [(jax.typeof(a), getattr(a, "committed", False)) for a in leaves]
        where = fingerprints.platform(self._device), fingerprints.settings(), kinds
        name, arguments = fingerprints.by_name(self._name), jax.tree.structure((tuple(leaves), {}))
        key = fingerprints.digest(name, *where)
        if name is not None and (loaded := _load(key, arguments, None, self._device)):
            self._shapes, self._call = loaded.out_info, loaded
            return

        with watcher.get()():
            traced = self.jitted.trace(*leaves)
            text = (lowered := traced.lower()).as_text()
        self._shapes = lowered.out_info
        # JAX sets up a library such as LAPACK as it lowers a call to it, so that cannot be skipped.
        by_name = name is not None and "custom_call" not in text
        if (results := pickled_structure(lowered.out_tree) if by_name else None) is None:
            constants = fingerprints.contents(traced.jaxpr)
            key = fingerprints.digest(text, self._name[1], *where, *constants)
            if loaded := _load(key, arguments, lowered.out_tree, self._device):
                self._call = loaded
                return

        def compiled() -> Compiled:
            with _hits_in_jax_cache() as hits:
                program = lowered.compile()
            # A callback is an address in this process.
            if not hits and "callback" not in text:
                _save(key, program, results)
            return program

        self._pending = compiled


@contextlib.contextmanager
def _hits_in_jax_cache() -> Iterator[list[str]]:
    """A program that JAX has loaded from its own cache serialises without its machine code."""
    hits = []

    def listen(event: str, **_: object) -> None:
        if event.endswith("compilation_cache/cache_hits"):
            hits.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield hits
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _in_background(compiled: Callable[[], Compiled]) -> Callable[[], Compiled]:
    x64 = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def work() -> Compiled:
        with jax.enable_x64(x64):
            return compiled()

    future = (pool := ThreadPoolExecutor(1, "jaxglm")).submit(work)
    pool.shutdown(wait=False)
    return future.result


def _save(key: str, compiled: Compiled, results: bytes | None) -> None:
    """`results` is their structure, for a program that will be loaded without tracing."""
    if disk_cache.folder() is None or (results and not fingerprints.source_is_as_imported()):
        return
    try:
        content = pickle.dumps((serialize(compiled)[0], results))
    except Exception as error:  # each back end has its own way to refuse
        disk_cache.log.debug("A compiled program could not be serialised: %s", error)
    else:
        disk_cache.write(key, content)


def _load(key: str, arguments: PyTree, results: PyTree, device: PyTree) -> Compiled | None:
    if (content := disk_cache.read(key)) is None:
        return None
    try:
        code, stored = pickle.loads(content)
        with _without_false_errors():
            results = pickle.loads(stored) if results is None else results
            return deserialize_and_load(code, arguments, results, device.client, [device])
    except Exception as error:
        disk_cache.log.debug("A compiled program could not be loaded: %s", error)
        return None


@contextlib.contextmanager
def _without_false_errors() -> Iterator[None]:
    """JAX 0.10 reports that the processor lacks `prefer-no-gather`, which is no feature (38445)."""
    if jax.__version_info__ >= (0, 11):
        yield
        return
    jaxlib.utils.absl_set_min_log_level(3)
    try:
        yield
    finally:
        jaxlib.utils.absl_set_min_log_level(int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")))


def _share_of_mappings() -> float:
    """The share in use of the memory mappings that Linux allows a process by default, or fewer."""
    try:
        limit = min(int(Path("/proc/sys/vm/max_map_count").read_text()), 65_530)
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except OSError:
        return 0.0


class Programs:
    """The programs that are kept in memory, by their structure and their arguments' shapes.

    Each holds hundreds of memory mappings, and a process that runs out of those dies. A run through
    ever new shapes keeps only its latest. A program that is dropped and then needed again is kept
    for as long as there is room, so a loop over many shapes makes each at most twice.
    """

    def __init__(self):
        self._kept: dict[tuple[Hashable, Hashable], Program] = {}
        self._dropped: set[int] = set()
        self._clock, self._lock = itertools.count(), threading.Lock()
        self._share, self._ceiling = 1.0, 0.25

    def get(self, structure: Hashable, shapes: Hashable, make: Callable[[], Program]) -> Program:
        key = structure, shapes
        if (program := self._kept.get(key)) is None:
            with self._lock:
                if (program := self._kept.get(key)) is None:
                    self._make_room(structure)
                    program = self._kept[key] = make()
        program.last_use = next(self._clock)
        return program

    def _make_room(self, structure: Hashable) -> None:
        def oldest_first() -> list[tuple[Hashable, Hashable]]:
            return sorted(self._kept, key=lambda key: self._kept[key].last_use)

        alike = [k for k in oldest_first() if k[0] == structure and hash(k) not in self._dropped]
        for key in alike[: 1 - _NEW_SHAPES]:
            self._drop(key)
        # Counting mappings is slow, so it waits until new programs could have reached the ceiling.
        self._share += _ONE_SHARE
        if self._share > self._ceiling:
            self._share = _share_of_mappings()
        if self._share > self._ceiling or len(self._kept) >= _MOST:
            for key in oldest_first()[: -max(len(self._kept) // 2, _FEWEST)]:
                self._drop(key)
            # Where the caller's own programs hold most of them, ours still get some room.
            self._share = _share_of_mappings()
            self._ceiling = min(max(self._share + 0.1, 0.25), 0.7)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._kept):
                self._drop(key)

    def _drop(self, key: tuple[Hashable, Hashable]) -> None:
        self._dropped.add(hash(key))
        self._kept.pop(key).release()
