"""The cores and the memory that there are, and the refusal of what cannot fit."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxglm.models.problem import Problem

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_bytes() -> float:
    """The machine's memory, or a container's share of it. Infinite if unknown."""
    found = [math.inf]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    texts = (path.read_text().strip() for path in map(Path, _LIMITS) if os.access(path, os.R_OK))
    return min(found + [int(text) for text in texts if text.isdigit()])


def free_bytes(device: Any) -> float:
    """What an accelerator has left, if it says."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


def refuse_if_too_large(one: Problem, models: int, dtype: np.dtype) -> None:
    """Raise at once if the results of these models, or the work on one, cannot be held."""
    size = len(one.layout.columns(one.p)) if one.layout else one.p
    squares = 0 if one.cov is None else 1 + (one.shape == "cox_reid")
    results = models * dtype.itemsize * (squares * size**2 + 3 * size + 12)
    work = 0 if one.matrix_free else 8 * size**2 * dtype.itemsize
    if results + work < 2**30 or results + work <= (limit := host_bytes()):
        return
    if results > work:
        what = f"The results of {models:,} models of {size:,} coefficients"
        way = "Pass cov=None, or take" if squares else "Take"
        way += " the results a block at a time with jaxglm.fit_blocks."
    else:
        what = f"A Newton step in {size:,} coefficients"
        way = "Pass solver=jaxglm.Optax(optax.lbfgs()) with cov=None, which forms no such matrix."
    raise MemoryError(
        f"{what} would take {(results + work) / 1e9:,.0f} GB of memory, "
        f"and there is {limit / 1e9:,.0f} GB. {way}"
    )
