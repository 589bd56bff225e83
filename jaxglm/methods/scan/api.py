"""`scan`: many candidate columns, each tested beside the same covariates."""

from dataclasses import replace
from typing import Literal

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.fit import fit_batch, fit_problem
from jaxglm.inference.covariance import SANDWICHES, Covariance
from jaxglm.inference.fitted import why_no_score_test
from jaxglm.inference.report import BY_BASIS
from jaxglm.methods.scan.missing import Candidates
from jaxglm.methods.scan.screening import Prepared, Screen, prepare
from jaxglm.methods.scan.shared import is_ordinary, scan_together
from jaxglm.numerics.precision import exp, holds_tracer, namespace
from jaxglm.penalties.firth import Firth
from jaxglm.runtime.arguments import cast, check_penalty, in_memory, resolve
from jaxglm.runtime.arrays import Origin, Placement, as_lazy, check_count
from jaxglm.runtime.axes import find_axes
from jaxglm.runtime.devices import Devices, indexable, mesh_for_batch
from jaxglm.runtime.driver import PlacedBatch, delivered, running
from jaxglm.runtime.failures import warn_user
from jaxglm.runtime.memory import refuse_bytes
from jaxglm.runtime.padding import batch_shape, cost, padded, padded_batch, padded_estimates
from jaxglm.runtime.progress import progress_bar
from jaxglm.runtime.sources import Source
from jaxglm.runtime.transfers import all_sent, take
from jaxglm.solvers.base import AbstractSolver

_TOGETHER = 64  # how many responses share one reading of the candidates


class Scan(eqx.Module):
    """A test for each candidate, or a row of them for each response. NaN where none exists."""

    statistic: Float[Array, "*responses candidates"]
    """χ² on one degree of freedom."""
    log_pvalues: Float[Array, "*responses candidates"]
    coef: Float[Array, "*responses candidates"]
    """For the score test, one scoring step from 0. A diverging one is infinite."""
    stderr: Float[Array, "*responses candidates"]
    status: Int[Array, "*responses candidates"]

    @property
    def pvalues(self) -> Float[Array, "*responses candidates"]:
        return exp(self.log_pvalues)


def scan(
    X: ArrayLike,
    G: ArrayLike,
    y: ArrayLike,
    family: AbstractFamily,
    test: Literal["score", "wald", "lr"] = "score",
    *,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance = "expected",
    cluster: ArrayLike | None = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | None = None,
    diagnose: bool = False,
    dtype: DTypeLike | None = None,
    saddlepoint: bool = True,
    missing: float | None = None,
    firth: float | None = None,
    chunk_size: int | None = None,
    devices: Devices = None,
    progress: bool | None = None,
) -> Scan:
    """Test each row of G as one more column of X.

    A candidate that is constant, or collinear with X, gets NaN. A missing value in one is replaced
    by its mean over the rows in use.

        hits = jg.scan(covariates, genotypes, cases, jg.Bernoulli()).pvalues < 5e-8

    Args:
        G: (candidates, n), in any dtype. It is read a chunk at a time, and may be on disk.
        y: (n,), or (responses, n). A `Likelihood`'s may have one more axis, for a vector.
        test: the score test needs no refit, and is far the fastest. A robust `cov` needs "wald".
        saddlepoint: whether to correct a score test for a finite sample: by t where a dispersion is
            estimated, and by a saddlepoint where the score is skewed, as a rare candidate's is.
            False gives the plain χ² test of `score_test`.
        missing: the value that marks a missing one in G, such as −1 or −9. NaN always does.
        firth: a p-value. Candidates at or below it, and separated ones that have none, are refitted
            with `Firth`, and take that fit's coefficient and its penalised likelihood-ratio test.

    The other arguments are those of `fit_many`.
    """
    dims, axes = np.shape(y), {"y": 0}
    many = len(dims) > 2 or (len(dims) == 2 and dims[1:] == np.shape(G)[1:])
    problem = resolve(
        X,
        y,
        family,
        link=link,
        offset=offset,
        weights=weights,
        frequency=frequency,
        dispersion=dispersion,
        cov=cov,
        cluster=cluster,
        solver=solver,
        start=start,
        diagnose=diagnose,
        in_axes=axes if many else None,
    )
    values = _candidates(G, problem.X.shape)
    _check(problem, test, cov, firth, missing)
    check_count("chunk_size", chunk_size)
    tests = len(values) * (len(problem.y) if many else 1)
    # Five results for each, which are copied once as the responses are stacked.
    refuse_bytes(tests * 36 * (1 + many), f"{tests:,} tests", "Take them from jaxglm.scan_blocks.")
    problem = in_memory(problem)
    if isinstance(values, jax.Array) and dtype is None:
        leaves = [a for a in jax.tree.leaves(problem) if isinstance(a, jax.Array)]
        dtype = Placement.of([values, *leaves], None).dtype
    if batch := find_axes(problem, axes) if many else None:
        nulls = fit_batch(batch, dtype, progress=progress, warn=False)
    else:
        nulls = fit_problem(problem, dtype, warn=False)
    placement = Placement.of([nulls.status, values], nulls.deviance.dtype)
    mesh = mesh_for_batch(devices, placement)
    if placement.traced and firth is not None:
        raise ValueError("Which candidates firth refits depends on values, so it cannot be traced.")

    # For least squares the three tests are one, once the score test allows for an estimated φ.
    linear = problem.is_least_squares and not placement.traced and not _is_ml(problem.dispersion)
    if linear and test != "score":
        test, saddlepoint = "score", True

    # A candidate's score test costs about as much as one column of a fit.
    one = batch.one() if batch else problem
    work = -(-tests // one.p) if test == "score" else tests
    shape = batch_shape(one, work) if placement.origin == Origin.HOST else None

    def prepared(r: int) -> Prepared:
        one, fit = (batch.take(r).unpack(), take(nulls, r)) if batch else (problem, nulls)
        null = cast(padded(one._replace(family=fit.family), shape), placement)
        estimates = padded_estimates(fit._estimates(), shape.columns) if shape else fit._estimates()
        corrected = bool(saddlepoint) and test == "score"
        inputs = (null, estimates)
        inputs = all_sent(inputs) if placement.origin == Origin.DEVICE else inputs
        given = prepare(*inputs, corrected, dispersion is not None).unpack()
        # A rare candidate's variance is a sum over a few rows, so every row's must be one.
        if test == "score" and not holds_tracer(given.convex) and not jax.device_get(given.convex):
            raise ValueError(why_no_score_test(family) + " Or pass test='lr'.")
        return given

    candidates = Candidates(values, missing, placement, mesh=mesh)
    if shape:
        fewest = max(2**16 // (shape.rows * cost(one) * nulls.status.size), 1)
        candidates = replace(candidates, rows=shape.rows, fewest=fewest)
    screen = Screen(candidates, test, chunk_size, firth)
    responses, rows = range(nulls.status.size), []
    with (
        running(placement, values, nulls.status),
        progress_bar(tests, "test", progress, placement) as bar,
    ):
        same_rows = batch is not None and batch.shares("X", "weights", "frequency")
        if batch and linear and same_rows and is_ordinary(fits := nulls._estimates()).any():
            fits = padded_estimates(fits, shape.columns) if shape else fits
            fits = fits._replace(**dict.fromkeys(BY_BASIS))
            models = PlacedBatch(padded_batch(batch, shape), placement)
            result = Scan(*scan_together(screen, models, fits, prepared, bar))
        else:
            for first in responses[::_TOGETHER]:
                rows += screen.run([prepared(r) for r in responses[first : first + _TOGETHER]], bar)
            stack = namespace(rows[0].status).stack
            result = Scan(*(map(stack, zip(*rows, strict=True)) if many else rows[0]))
    if not placement.traced:
        _warn(result, test)
    return delivered(result, placement, values, nulls.status)


def _is_ml(dispersion: object) -> bool:
    return isinstance(dispersion, str) and dispersion == "ml"


def _candidates(given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray | Array | Source:
    G = indexable(as_lazy("G", given))
    if len(shape) != 2:
        raise ValueError(f"X must have shape (rows, columns); got {shape}.")
    if len(G.shape) != 2 or G.shape[1] != shape[0] or not G.shape[0]:
        advice = " Transpose it." if G.shape[:1] == shape[:1] else ""
        raise ValueError(f"G must have shape (candidates, {shape[0]}); got {G.shape}.{advice}")
    return G


def _check(
    problem: Problem, test: str, cov: str, firth: float | None, missing: float | None
) -> None:
    if test not in ("score", "wald", "lr"):
        raise ValueError(f"test must be 'score', 'wald' or 'lr'; got {test!r}.")
    if problem.predictor_shape or (problem.layout and problem.layout.statistics > 1):
        raise ValueError(
            "scan tests one coefficient, so it is for families of one statistic, and "
            f"{type(problem.family).__name__} has a vector. Compare fits with lr_test."
        )
    if problem.cov is None:
        raise ValueError("A scan needs standard errors, so cov cannot be None.")
    if (cov != "expected" or problem.cluster is not None) and test != "wald":
        asked = f"cov={problem.cov!r}" if problem.cluster is None else "cluster="
        raise ValueError(
            f"test={test!r} is model-based, so it cannot use {asked}. Pass test='wald'."
        )
    if firth is not None:
        if isinstance(firth, bool) or not 0 < firth <= 1:
            raise ValueError(f"firth must be a p-value, such as 0.001; got {firth!r}.")
        if problem.cov in SANDWICHES:
            raise ValueError(f"firth's tests are model-based, but cov is {problem.cov!r}.")
        check_penalty(problem._replace(penalty=Firth()))
    if missing is not None and (np.ndim(missing) or np.asarray(missing).dtype.kind not in "iuf"):
        raise ValueError(f"missing must be one number, such as -9; got {missing!r}.")


def _warn(result: Scan, test: str) -> None:
    counts = np.bincount(np.ravel(jax.device_get(result.status)), minlength=len(Status))
    # A separated candidate has a likelihood-ratio test like any other.
    counts[[Status.CONVERGED, *([Status.SEPARATED] * (test == "lr"))]] = 0
    if counts.any():
        listed = ", ".join(
            f"{count} {status.name}" for status, count in zip(Status, counts, strict=True) if count
        )
        advice = " A separated candidate has a score or 'lr' test, or use firth=." * bool(
            counts[Status.SEPARATED]
        )
        failed = f"{counts.sum()} of {result.status.size} tests failed"
        warn_user(f"{failed}: {listed}; see `status`.{advice}")
