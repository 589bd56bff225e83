"""How much memory there is, and the refusal of work that would need more."""

import math
import os

import numpy as np

from jaxglm.estimation.problem import Problem
from jaxglm.numerics.compiling import Device


def host_bytes() -> float:
    """The machine's memory. Infinite if unknown."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_bytes(device: Device) -> float:
    """What an accelerator has left, if it says."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


def refuse_bytes(size: float, what: str, remedy: str) -> None:
    """Raise at once if `what` will not fit in memory; the system would kill the process later."""
    if size > (limit := host_bytes()):
        raise MemoryError(
            f"{what} would take {size / 1e9:,.0f} GB of memory, "
            f"and there is {limit / 1e9:,.0f} GB. {remedy}"
        )


def refuse_if_too_large(one: Problem, models: int, dtype: np.dtype) -> None:
    """Raise at once if the results of these models, or the work on one, will not fit in memory."""
    size = len(one.layout.columns(one.p)) if one.layout else one.p
    squares = 0 if one.cov is None else 2 + (one.alpha_method == "cox_reid")
    if one.cov == "CR2" and one.grouping is not None and one.grouping.small:
        squares += one.grouping.size + 2
    results = models * dtype.itemsize * (squares * size**2 + 10 * size + 12)
    work = 0 if one.matrix_free else 8 * (size * one.width // one.p) ** 2 * dtype.itemsize
    if results + work < 2**30:
        return
    if results > work:
        what = f"The results of {models:,} models of {size:,} coefficients"
        way = "Pass cov=None, or take" if squares else "Take"
        way += " the results a block at a time with jaxglm.fit_blocks."
    else:
        what = f"A Newton step in {size:,} coefficients"
        way = "Pass solver=jaxglm.Optax(optax.lbfgs()) with cov=None, which forms no such matrix."
    refuse_bytes(results + work, what, way)
