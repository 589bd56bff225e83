"""The progress bar of a batch, whose clock stops while a program is compiled."""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import FirstPass
from jaxglm.inference.report import Estimates
from jaxglm.numerics.programs import watcher
from jaxglm.runtime.arrays import Placement

_PATIENCE = 10  # seconds of work before a bar appears unasked


def counting(bar: tqdm, last: bool = False) -> Callable[[FirstPass | Estimates, int], object]:
    """A function that counts a chunk's fits, but for any that a later pass will take."""

    def count(results: FirstPass | Estimates, models: int) -> None:
        status = (results.estimates if isinstance(results, FirstPass) else results).status
        left = 0 if last else np.sum(jax.device_get(status)[:models] == Status.NOT_CONVERGED)
        bar.update(models - int(left))

    return count


@contextlib.contextmanager
def progress_bar(
    total: int, unit: str, progress: bool | None, placement: Placement
) -> Iterator[tqdm]:
    hidden = progress is False or placement.traced
    with tqdm(total=total, unit=unit, disable=hidden, delay=0 if progress else _PATIENCE) as bar:

        @contextlib.contextmanager
        def compiling() -> Iterator[None]:
            start = time.time()
            shown = bar.format_dict["elapsed"] >= bar.delay
            bar.bar_format = "compiling: {n_fmt}/{total_fmt}"
            if shown:
                bar.refresh()
            try:
                yield
            finally:
                pause = time.time() - start
                bar.start_t, bar.last_print_t = bar.start_t + pause, bar.last_print_t + pause
                bar.bar_format = None
                if shown:
                    bar.refresh()

        token = watcher.set(contextlib.nullcontext if hidden else compiling)
        try:
            yield bar
        finally:
            watcher.reset(token)
