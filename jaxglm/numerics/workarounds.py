"""Three faults of JAX that no public interface reaches. This is the only use of its private names.

If a later JAX moves those names, the package works as before without the workarounds.
"""

import contextlib
import os
from functools import partial

import jax
import numpy as np

_forked = False


def refuse_after_fork() -> None:
    """Raise in a child that was forked after JAX had started, where a computation would hang."""
    if _forked:
        raise RuntimeError(
            "This process was forked from one in which JAX had started, and JAX would hang in it. "
            "Start workers with multiprocessing.get_context('spawn'), or pass all the models to "
            "jaxglm.fit_many, which uses every core."
        )


def _watch_for_forks() -> None:
    from jax._src.xla_bridge import backends_are_initialized

    started = False

    def before() -> None:
        nonlocal started
        started = backends_are_initialized()

    def in_child() -> None:
        global _forked
        _forked = started

    os.register_at_fork(before=before, after_in_child=in_child)


def _convert_numpy_arrays_by_precision() -> None:
    """Make JAX remember its conversion of a NumPy array for each dtype, and not just once.

    JAX 0.10 to 0.12 reuse the first conversion for as long as any program holds it, even if 64-bit
    mode has changed. Host data is fitted in that mode, so a table that a family closes over would
    reach a later program, ours or the user's, in the wrong precision.
    """
    from jax._src.dtypes import canonicalize_value_handlers
    from jax._src.lib import weakref_lru_cache  # pyright: ignore[reportPrivateImportUsage]
    from jax._src.literals import TypedNdArray

    def convert(dtype: np.dtype, array: np.ndarray) -> np.ndarray:
        return TypedNdArray(np.asarray(array, dtype))

    cached, caches = weakref_lru_cache.weak_key_weak_value_cache, {}

    def handler(array: np.ndarray) -> np.ndarray:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype not in caches:
            caches[dtype] = cached(partial(convert, dtype))
        return caches[dtype](array)

    canonicalize_value_handlers[np.ndarray] = handler


def _unpickle_one_layout() -> None:
    """JAX 0.12 compares layouts by identity, and a program that is loaded from disk has a copy.

    Its results would then be of another type than any other array, and have no gradient.
    """
    from jax._src.layout import AutoLayout  # pyright: ignore[reportAttributeAccessIssue]

    type(AutoLayout).__new__ = lambda cls: AutoLayout  # pyright: ignore[reportAttributeAccessIssue]


for _install in (_watch_for_forks, _convert_numpy_arrays_by_precision, _unpickle_one_layout):
    with contextlib.suppress(ImportError, AttributeError):
        _install()
