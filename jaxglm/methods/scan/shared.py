"""The least-squares tests of many responses on the same rows.

The covariates explain the same part of a candidate for every response, so each test costs only one
more product with it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from tqdm.auto import tqdm

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.report import Estimates
from jaxglm.methods.scan.candidates import Association, Null
from jaxglm.methods.scan.missing import Candidate
from jaxglm.methods.scan.screening import Prepared, Screen
from jaxglm.numerics.products import dot
from jaxglm.runtime.chunks import chunk_of, rounded
from jaxglm.runtime.driver import Beside, PlacedBatch, run
from jaxglm.runtime.transfers import put, take

_TOGETHER = 256  # responses


def _scores(model: tuple[Problem, Estimates]) -> Float[Array, " n"]:
    return Null.of(*model).score


def _screen(
    candidate: Candidate, first: Prepared, scores: Float[Array, "responses n"], fits: Estimates
) -> tuple[Association, Array]:
    g = first.column(candidate)
    sums, squares = dot(g, first.table.T), jnp.sum(g * g * first.null.w)

    def one(product: Array, score: Array, fit: Estimates) -> tuple[Association, Array]:
        null, own = first.null._replace(score=score, estimates=fit), sums.at[1].set(product)
        return first.score.screen(null, own, squares * (fit.status == Status.CONVERGED))

    return jax.vmap(one)(dot(g, scores.T), scores, fits)


def scan_together(
    screen: Screen,
    models: PlacedBatch,
    fits: Estimates,
    prepared: Callable[[int], Prepared],
    bar: tqdm,
) -> Association:
    """Every response's tests. Some response's fit must be ordinary."""
    count, one = len(models), models.first.unpack()
    first = prepared(int(np.argmax(is_ordinary(fits))))
    first = first._replace(score=first.score._replace(residuals=()))
    beside = Beside(models, np.arange(count), fits)
    scores = run(_scores, beside, chunk_size=chunk_of(one, 4 * len(one.y) * one.p))
    width = -(-count // -(-count // _TOGETHER))
    size = screen.chunk_size or chunk_of(one, len(one.y) + 8 * width, 16)
    size = rounded(size, max(len(screen.G), screen.G.fewest))
    results: PyTree = None
    for start in range(0, count, width):
        some, real = np.arange(start, start + width) % count, min(width, count - start)
        given = jax.device_put(take((scores, fits), some))

        def each(_: object, candidates: int, real: int = real) -> None:
            bar.update(real * candidates)

        part = run(_screen, screen.G, first, *given, chunk_size=size, each=each)
        results = put(results, some[:real], jax.tree.map(lambda a: a.T, part), count)
    for response in np.flatnonzero(jax.device_get(results[1].any(axis=1))).tolist():
        own = screen.finish(prepared(response), take(results, response), bar)
        own = jax.tree.map(lambda a: a.reshape(1, -1), own)
        results = put(results, np.array([response]), own, count)
    return results[0]


def is_ordinary(fits: Estimates) -> np.ndarray:
    """Which fits have converged, and are not exact."""
    status, df = jax.device_get((fits.status, fits.df_dispersion))
    return (status == Status.CONVERGED) & (df > 0)
