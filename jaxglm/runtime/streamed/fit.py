"""A streamed fit: its first pass and, if that proves nothing, its diagnosis."""

from typing import Any

import jax
import numpy as np

from jaxglm.designs import streamed
from jaxglm.designs.coded import Coded
from jaxglm.estimation.diagnosis import Reduction, diagnose_reduced
from jaxglm.estimation.estimate import estimate
from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.start import sample_stride
from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import first_pass
from jaxglm.inference.report import Estimates, report
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import filter_jit, host_jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import evaluating, host_dtype
from jaxglm.runtime.arguments import cast
from jaxglm.runtime.arrays import Placement, as_numpy
from jaxglm.runtime.failures import RowError, find_faults, raise_first
from jaxglm.runtime.kernels import sides_of
from jaxglm.runtime.memory import refuse_bytes
from jaxglm.runtime.streamed.basis import Factored, cholesky, factorise
from jaxglm.runtime.streamed.blocks import RowBlocks
from jaxglm.runtime.streamed.separation import find_separation
from jaxglm.runtime.threads import blas_limit, core_count

_SAMPLE = 2**23  # elements: a dense sample must not undo what sparsity or streaming saves
_MOST_THREADS = 8  # each holds a block that it has read

_sides = filter_jit(sides_of)


def fit_streamed(problem: Problem, placement: Placement) -> Estimates:
    """Fit a model whose X stays on the host, and return NumPy. It raises for invalid values."""
    # BLAS does not divide so narrow a product well, so the rows are divided instead.
    cores = core_count()
    threads = min(cores, _MOST_THREADS)
    with blas_limit(cores // threads):
        return _fit(problem, placement, threads)


def _fit(problem: Problem, placement: Placement, threads: int) -> Estimates:
    given: Any = problem.X
    (n, p), used = given.shape, np.ones(len(given), bool)
    for factor in (problem.weights, problem.frequency):
        used &= True if factor is None else factor != 0
    if problem.grouping is not None:
        count = problem.grouping.size
        # Each thread holds two tables of sums, and CR2's series about a dozen more.
        size = 8 * count * p * (2 * threads + 12 * (problem.cov == "CR2"))
        refuse_bytes(
            size, f"The sums of {p:,} columns in {count:,} clusters", "Use fewer of either."
        )
    rows = RowBlocks(given, used, threads)
    stride = sample_stride(n, p) if problem.start is None else 1
    stride = stride if n // stride * p <= _SAMPLE else 1
    squares, sample = rows.survey(stride)
    check_finite(rows, squares)
    ridge = None
    if problem.penalty is not None:
        penalty = problem.penalty.for_columns(rows.first_column_of_ones(squares), p)
        assert penalty is not None
        problem = problem._replace(penalty=penalty)
        ridge = cholesky(np.nan_to_num(used.sum() * penalty.host_hessian()), 1e-13)

    sampled = _sampled_products(rows, squares, sample)
    rows.typical = sampled is not None
    whole = factorise(rows, ridge, sampled)
    basis = whole.basis()

    coef = problem.start
    if sample is not None:
        names = ("y", "offset", "weights", "frequency")
        few = {name: a[::stride] for name in names if (a := getattr(problem, name)) is not None}
        unclustered = dict.fromkeys(("cov", "cluster", "grouping"))
        coef, status = _rough(cast(problem._replace(X=sample, **few | unclustered), placement))
        coef = None if status else coef
    first = np.full(p, np.nan) if coef is None else _coordinates(basis, np.asarray(coef))

    # The programs reach X through the basis, and take only the number of rows from this one.
    bare = problem._replace(X=np.zeros((n, 1)), start=None)
    with whole.opened(basis, placement.dtype) as opened:
        estimates = rows.run(_first_pass, cast(bare, placement), opened, placement.cast(first))
    if estimates.status == Status.INVALID:
        faults = find_faults(cast(bare, placement))
        raise_first(problem, placement.dtype, faults)
    if estimates.status == Status.CONVERGED:
        return estimates
    with evaluating(host_dtype()):
        careful = diagnose_rows(cast(bare, placement._replace(dtype=host_dtype())), whole)
    return careful.from_data_in(placement.dtype)


def diagnose_rows(packed: Packed[Problem], whole: Factored) -> Estimates:
    """The careful fit of a factorised design."""
    basis, dtype, rows = whole.basis(), host_dtype(), whole.given
    aliased, sides = np.asarray(basis.aliased), np.asarray(_sides(packed.unpack()), dtype)
    separation = find_separation(whole, aliased, sides)
    rest = whole.on(rows.used & ~separation.rows) if separation.rows.any() else whole
    if whole.X is not None:
        X, design = packed.unpack().matrix.X, rest.coded(rest.basis())
        plain = Coded(basis._replace(T=np.ones(rows.p)), X)  # pyright: ignore[reportArgumentType]
        return as_numpy(_fit_reduced(packed, Reduction(plain, basis, design, separation)))
    with rest.opened(rest.basis(), dtype) as opened, streamed.opened(rows.view()) as handle:
        X = streamed.Streamed.of(basis, handle, np.eye(rows.p), whole.sizes, rows.n, dtype)
        return rows.run(_fit_reduced, packed, Reduction(X, basis, opened, separation))


@host_jit
def _first_pass(packed: Packed[Problem], design: streamed.Streamed, first: jax.Array) -> Estimates:
    return report(estimate(Model.of(packed.unpack()), design, fast=True, start=first))


@host_jit
def _rough(packed: Packed[Problem]) -> tuple[jax.Array, jax.Array]:
    estimates = first_pass(packed.unpack()).estimates
    return estimates.coef, estimates.status


@host_jit
def _fit_reduced(packed: Packed[Problem], reduction: Reduction) -> Estimates:
    problem = packed.unpack()
    if problem.design is not None:
        reduction = reduction._replace(rest=Model.of(problem._replace(X=reduction.rest)).design())
    return report(diagnose_reduced(Model.of(problem), reduction))


def check_finite(rows: RowBlocks, squares: np.ndarray) -> None:
    if np.isfinite(squares).all():
        return
    row, values = rows.first_bad_row() or (0, None)
    shown = "too large to square" if values is None else np.array2string(values, threshold=12)
    error = RowError(f"X must be finite, but row {row} is {shown}. A weight of 0 removes a row.")
    error.row = row
    raise error


def _sampled_products(
    rows: RowBlocks, squares: np.ndarray, sample: np.ndarray | None
) -> np.ndarray | None:
    """A sample's estimate of Xᵀ X, where that is as good for a basis."""
    if sample is None or rows.sparse or not np.all((squares > 1e-15) & (squares < 1e25)):
        return None
    G = sample.T @ sample * (rows.n / len(sample))
    alike = np.allclose(np.diag(G), squares, rtol=0.1, atol=0)
    return G if alike and np.diag(cholesky(G, 0.02)).all() else None


def _coordinates(basis: Basis, coef: np.ndarray) -> np.ndarray:
    T = np.asarray(basis.T) + np.diag(basis.aliased)
    return np.where(basis.aliased, 0, np.linalg.solve(T, np.nan_to_num(coef)))
