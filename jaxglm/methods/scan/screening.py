"""The passes of a scan: a fast one over all the candidates, then slower ones over those left.

Each kernel tests one candidate, and says whether the next pass must test it again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import careful_fit, first_pass
from jaxglm.inference.report import Estimates
from jaxglm.methods.scan import candidates
from jaxglm.methods.scan.candidates import Association, Null
from jaxglm.methods.scan.missing import Candidate, Candidates
from jaxglm.methods.scan.score import ScoreTest
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import holds_jax
from jaxglm.numerics.products import dot
from jaxglm.runtime.chunks import chunk_of, rounded
from jaxglm.runtime.driver import MODELS, rerun, run_each
from jaxglm.runtime.kernels import differentiable
from jaxglm.solvers.base import EarlyExit

_Tested = tuple[Association, Array | bool]


class Prepared(NamedTuple):
    """What is computed once for each response."""

    null: Null
    problem: Problem
    """As given, with any separated rows."""
    table: Array
    score: ScoreTest
    convex: Array
    """Whether no row has a negative weight, so that a sum over any few of them is a variance."""

    def column(self, candidate: Candidate) -> Array:
        """The candidate with its missing values imputed."""
        return candidates.imputed(*candidate, self.null.used, self.null.w.dtype)


@partial(jit, static_argnums=(2, 3))
def prepare(
    problem: Packed[Problem], estimates: Estimates, corrected: bool, dispersed: bool
) -> Packed[Prepared]:
    null = Null.of(problem.unpack(), estimates)
    score = ScoreTest.of(null, corrected, dispersed)
    convex = ~(jnp.min(null.w) < -1e-6 * jnp.max(null.w))
    return Packed.of(Prepared(null, problem.unpack(), null.table(), score, convex))


def _screen(candidate: Candidate, given: Prepared) -> _Tested:
    g, null = given.column(candidate), given.null
    return given.score.screen(null, dot(g, given.table.T), jnp.sum(g * g * null.w))


def _score(candidate: Candidate, given: Prepared) -> _Tested:
    return given.score.test(given.null, given.column(candidate)), False


def _refit(candidate: Candidate, given: Prepared, lr: bool, exit_early: Array) -> _Tested:
    g, null, early_exit = given.column(candidate), given.null, EarlyExit(MODELS, exit_early)
    if null.problem.alpha_method is None:
        return candidates.refit(null, g, lr, early_exit)
    # A candidate with an effect inflates the null's α, so each fit estimates its own.
    full, straggler = first_pass(candidates.with_candidate(null, g), early_exit=early_exit)
    return candidates.from_whole_fit(null, g, full, lr), straggler


def _whole_fit(
    candidate: Candidate, given: Prepared, lr: bool, fit: Callable[[Problem], Estimates]
) -> _Tested:
    g, null = given.column(candidate), given.null
    return candidates.from_whole_fit(null, g, fit(candidates.with_candidate(null, g)), lr), False


def _firth(candidate: Candidate, given: Prepared) -> _Tested:
    null, problem, *_ = given
    g = candidates.imputed(*candidate, problem.matrix.used_rows(), null.w.dtype)

    def fit(whole: Problem) -> Estimates:
        return first_pass(whole, fast=False).estimates

    return candidates.firth_refit(problem, null, g, fit), False


def _is_for_firth(tests: Association, log_level: float) -> Array:
    untested = (tests.status == Status.SEPARATED) & (tests.log_pvalues != tests.log_pvalues)
    return untested | (tests.log_pvalues <= log_level)


_is_for_firth_there = jit(_is_for_firth, 1)


@dataclass(frozen=True)
class Screen:
    """The candidates, and how they are to be tested."""

    G: Candidates
    test: str
    chunk_size: int | None
    firth: float | None

    def _size(self, problem: Problem, cells_a_row: int) -> int:
        default = chunk_of(problem, cells_a_row * len(problem.X), 4 if cells_a_row > 8 else 16)
        return rounded(self.chunk_size or default, max(len(self.G), self.G.fewest))

    def _refit_size(self, problem: Problem) -> int:
        """Where α is estimated, each candidate has a design of its own."""
        return self._size(problem, 4 if problem.alpha_method is None else 2 * problem.p + 6)

    def run(self, responses: list[Prepared], bar: tqdm) -> list[Association]:
        """Each response's tests."""
        problem, lr, traced = responses[0].null.problem, self.test == "lr", self.G.placement.traced
        if self.test == "score":
            kernel, more, size = (
                _score if traced else _screen,
                (),
                self._size(problem, 4 if traced else 1),
            )
        elif traced:
            kernel, more, size = (
                _whole_fit,
                (lr, differentiable),
                self._size(problem, 2 * problem.p),
            )
        else:
            kernel, more, size = _refit, (lr, np.True_), self._refit_size(problem)
        variants = [(given, *more) for given in responses]
        results = run_each(kernel, self.G, variants, size, lambda _, count: bar.update(count))
        if not traced:
            results = [self.finish(*pair, bar) for pair in zip(responses, results, strict=True)]
        return [tests for tests, _ in results]

    def finish(self, given: Prepared, results: _Tested, bar: tqdm) -> _Tested:
        """The slower passes of one response, which overwrite its `results`."""
        problem, lr = given.null.problem, self.test == "lr"
        G, small = replace(self.G, check=False), self._size(problem, 4 * problem.p + 8)

        def count(_: _Tested, candidates: int) -> None:
            bar.update(candidates)

        def redo(kernel: Callable[..., _Tested], where: ArrayLike, size: int, *more: object):
            bar.update(-len(some := np.flatnonzero(jax.device_get(where))))
            return rerun(kernel, G, results, some, given, *more, chunk_size=size, each=count)

        if self.test == "score":
            results = redo(_score, results[1], max(self._size(problem, 1) // 4, 1))
        elif jax.device_get(given.null.estimates.status) <= Status.SEPARATED:
            results = redo(_refit, results[1], self._refit_size(problem), lr, np.False_)
            left = jax.device_get(results[0].status) == Status.NOT_CONVERGED
            results = redo(_whole_fit, left, small, lr, careful_fit)
        if self.firth is None:
            return results
        chosen = _is_for_firth_there if holds_jax(results) else _is_for_firth
        return redo(_firth, chosen(results[0], math.log(self.firth)), small)
