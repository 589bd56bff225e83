"""The cores that the process may use, and BLAS's share of them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from jaxglm.numerics.precision import in_this_context

Result = TypeVar("Result")
_WORTH_THREADS = 2**20
_lock, _restore, _users = threading.Lock(), contextlib.ExitStack(), 0


def core_count() -> int:
    """The cores within the process's affinity and any container's CPU quota."""
    import joblib  # A single small fit has no use for it.

    return joblib.cpu_count()


_cores = functools.cache(core_count)


def in_parts(fn: Callable[[slice], Result], size: int, work: float) -> list[Result]:
    """`fn` of each core's part of a range, side by side if the `work`, in elements, repays it."""
    if work < _WORTH_THREADS or (count := min(_cores(), size)) < 2:
        return [fn(slice(0, size))]
    parts = [slice(size * k // count, size * (k + 1) // count) for k in range(count)]
    with ThreadPoolExecutor(count - 1, "jaxglm") as pool:
        others = pool.map(in_this_context(fn), parts[1:])
        return [fn(parts[0]), *others]


@contextlib.contextmanager
def blas_limit(threads: int) -> Iterator[None]:
    """Lower each BLAS to at most `threads`.

    The setting belongs to the whole process, so where uses overlap the last to end restores it.
    """
    global _users
    try:
        with _lock:
            _users += 1
            for library in ThreadpoolController().select(user_api="blas").lib_controllers:
                if (before := library.num_threads) > threads:
                    _restore.callback(library.set_num_threads, before)
                    library.set_num_threads(threads)
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()
