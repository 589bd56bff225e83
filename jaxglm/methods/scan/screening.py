"""The passes of a scan: a fast one over all the candidates, then slower ones over those left."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import attempt, diagnose, differentiable_fit
from jaxglm.methods.scan import candidates
from jaxglm.methods.scan.candidates import Association, Null
from jaxglm.methods.scan.missing import Candidates
from jaxglm.methods.scan.score import ScoreTest
from jaxglm.numerics.compiling import host_jit, jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import dot
from jaxglm.runtime.engine import MODELS, Results, chunk_of, collect, scan_chunks, thread_count
from jaxglm.solvers.objective import EarlyExit


class Parts(NamedTuple):
    """What is worked out once for each response."""

    null: Null
    problem: Problem
    """As given, with any separated rows."""
    table: Array
    score: ScoreTest


Prepared = Packed[Parts]


@partial(jit, static_argnums=(2, 3))
def find_null(
    problem: Packed[Problem], held: Estimates, corrected: bool, dispersed: bool
) -> Prepared:
    null = Null.of(problem.unpack(), held)
    score = ScoreTest.of(null, corrected, dispersed)
    return Packed.of(Parts(null, problem.unpack(), null.table(), score))


def _filled(null: Null, G: Array, missing: Array | None) -> Array:
    return candidates.imputed(G, missing, null.used, null.w.dtype)


@host_jit
def _screen(prepared: Prepared, G: Array, missing: Array | None) -> PyTree:
    null, _, table, score = prepared.unpack()
    G = _filled(null, G, missing)
    return score.screen(null, dot(G, table.T), jnp.sum(G * G * null.w, axis=1))


@host_jit
def _score(prepared: Prepared, G: Array, missing: Array | None) -> PyTree:
    null, _, _, score = prepared.unpack()
    return jax.vmap(lambda g: (score.test(null, g), False))(_filled(null, G, missing))


@partial(host_jit, static_argnums=3)
def _refit(prepared: Prepared, G: Array, missing: Array | None, lr: bool, enabled: Array) -> PyTree:
    null, early_exit = prepared.unpack().null, EarlyExit(MODELS, enabled)

    def one(g: Array) -> PyTree:
        if null.problem.alpha_method is None:
            return candidates.refit(null, g, lr, early_exit)
        # A candidate with an effect inflates the null's α, so each fit estimates its own.
        full, straggler, *_ = attempt(candidates.with_candidate(null, g), early_exit=early_exit)
        return candidates.from_whole_fit(null, g, full, lr), straggler

    return jax.vmap(one, axis_name=MODELS)(_filled(null, G, missing))


@partial(host_jit, static_argnums=3)
def _diagnose(prepared: Prepared, G: Array, missing: Array | None, lr: bool) -> PyTree:
    null = prepared.unpack().null

    def one(g: Array) -> PyTree:
        return candidates.from_whole_fit(
            null, g, diagnose(candidates.with_candidate(null, g)), lr
        ), False

    return jax.vmap(one)(_filled(null, G, missing))


@host_jit
def _firth(prepared: Prepared, G: Array, missing: Array | None) -> PyTree:
    null, problem, *_ = prepared.unpack()
    G = candidates.imputed(G, missing, problem.design.used_rows(), null.w.dtype)

    def fit(whole: Problem) -> Estimates:
        return attempt(whole, fast=False).estimates

    return jax.vmap(lambda g: (candidates.firth_refit(problem, null, g, fit), False))(G)


@partial(jit, static_argnums=(3, 4))
def _traced(
    prepared: Prepared, G: Array, missing: Array | None, test: str, size: int
) -> Association:
    null, _, _, score = prepared.unpack()

    def one(packed: Packed[Any]) -> Association:
        g = _filled(null, packed.unpack(), missing)
        if test == "score":
            return score.test(null, g)
        full = differentiable_fit(Packed.of(candidates.with_candidate(null, g)))
        return candidates.from_whole_fit(null, g, full, test == "lr")

    return scan_chunks(one, Packed.of(G), (True,), size)


@dataclass(frozen=True)
class Screen:
    """The candidates, and how they are to be tested."""

    G: Candidates
    test: str
    chunk_size: int | None
    firth: float | None

    def _size(self, problem: Problem, cells_a_row: int) -> int:
        default = chunk_of(problem, cells_a_row * self.G.shape[1], 4 if cells_a_row > 8 else 16)
        return min(int(self.chunk_size or default), 1 << (len(self.G) - 1).bit_length())

    def _refit_size(self, problem: Problem) -> int:
        """Where α is estimated, each candidate has a design of its own."""
        return self._size(problem, 4 if problem.alpha_method is None else 2 * problem.p + 6)

    def traced(self, prepared: Prepared) -> Association:
        problem = prepared.unpack().null.problem
        size = self._size(problem, 4 if self.test == "score" else 2 * problem.p)
        G, missing = self.G.read(slice(None), check=True)
        return _traced(prepared, jnp.asarray(G), missing, self.test, size)

    def run(self, nulls: list[Prepared], bar: Any) -> list[Association]:
        """Each null's tests, as NumPy."""
        problem, lr = nulls[0].unpack().null.problem, self.test == "lr"
        threads, count = thread_count(problem), len(self.G)
        first, more = (_screen, ()) if self.test == "score" else (_refit, (lr, np.True_))

        def all_nulls(index: Any) -> PyTree:
            part, missing = self.G.read(index, check=True)
            part = jax.device_put(part)
            return [first(null, part, missing, *more) for null in nulls]

        size = self._size(problem, 1) if first is _screen else self._refit_size(problem)
        results = Results(count)
        collect(
            all_nulls,
            np.arange(count),
            size,
            threads,
            results,
            lambda _, chunk: bar.update(len(chunk) * len(nulls)),
        )

        for null, tree in zip(nulls, results.tree, strict=True):
            self._finish(null, Results(count, tree))
        return [found for found, _ in results.tree]

    def _finish(self, prepared: Prepared, results: Results) -> None:
        """The slower passes of one response."""
        null, (found, again), lr = prepared.unpack().null, results.tree, self.test == "lr"
        size, small = (
            self._refit_size(null.problem),
            self._size(null.problem, 4 * null.problem.p + 8),
        )

        def redo(kernel: Callable[..., PyTree], which: np.ndarray, size: int, *more: Any) -> None:
            def chunk(index: Any) -> PyTree:
                return kernel(prepared, *self.G.read(index), *more)

            collect(chunk, np.flatnonzero(which), size, thread_count(null.problem), results)

        if self.test == "score":
            redo(_score, again, max(self._size(null.problem, 1) // 4, 1))
        elif null.held.status <= Status.SEPARATED:
            redo(_refit, again, size, lr, np.False_)
            redo(_diagnose, found.status == Status.NOT_CONVERGED, small, lr)
        if self.firth is not None:
            untested = (found.status == Status.SEPARATED) & np.isnan(found.log_pvalues)
            redo(_firth, untested | (found.log_pvalues <= np.log(self.firth)), small)
