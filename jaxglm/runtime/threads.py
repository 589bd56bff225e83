"""The cores that the process may use, and BLAS's share of them."""

import contextlib
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_lock, _restore, _users = threading.Lock(), contextlib.ExitStack(), 0


def core_count() -> int:
    """The cores within the process's affinity and any container's CPU quota."""
    import joblib  # A single small fit has no use for it.

    return joblib.cpu_count()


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
