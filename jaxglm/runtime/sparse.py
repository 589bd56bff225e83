"""Fits of a sparse X that has few entries in each row, on a `Coded` design.

The host finds the basis and any separated rows, as it does for a streamed X.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, PyTree

from jaxglm.designs.coded import Coded, CodedMatrix, Codes
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import careful_fit
from jaxglm.inference.report import Estimates
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.host_basis import cholesky
from jaxglm.numerics.packing import Packed
from jaxglm.penalties.base import PenalisedMatrix
from jaxglm.runtime.arguments import cast
from jaxglm.runtime.arrays import Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.chunks import default_chunk_size
from jaxglm.runtime.driver import PlacedBatch, run, run_one
from jaxglm.runtime.failures import find_faults, raise_first
from jaxglm.runtime.kernels import fit_alone, fit_in_chunk, sides_of
from jaxglm.runtime.padding import Shape, fine_rows, padded, trimmed
from jaxglm.runtime.passes import raise_if_shared, with_common_rows
from jaxglm.runtime.progress import counting, progress_bar
from jaxglm.runtime.sources import Source, codes_of
from jaxglm.runtime.streamed.basis import Factored, factorise
from jaxglm.runtime.streamed.blocks import RowBlocks
from jaxglm.runtime.streamed.fit import check_finite, diagnose_rows


class _Prepared(NamedTuple):
    """A problem whose X is a design, and what a diagnosis needs of how that was found."""

    problem: Problem
    whole: Factored | None


@host_jit
def _penalty_on(columns: Packed[PenalisedMatrix]) -> tuple[Array | None, Array | None]:
    matrix, penalty = columns.unpack()
    assert penalty is not None
    return penalty.ridge(matrix), penalty.kept_columns(matrix)


@partial(host_jit, static_argnums=1)
def _inner_products(X: Codes, diagonal: bool) -> Array:
    ones = jnp.ones(len(X), X.dtype)
    return X.holding(X.values**2).rmv(ones) if diagonal else X.gram(ones)


def _prepared(problem: Problem) -> _Prepared:
    """It raises if a row in use is not finite."""
    given: PyTree = problem.X
    rows = RowBlocks(given, used := np.asarray(problem.matrix.used_rows()), 1)
    X, ridge, kept = codes_of(given.array), None, None
    np.copyto(X.values, 0, where=~used)  # pyright: ignore[reportArgumentType]
    G = np.asarray(_inner_products(X, problem.matrix_free))
    check_finite(rows, squares := G if G.ndim == 1 else G.diagonal())
    if problem.penalty is not None:
        factors = (None if a is None else np.asarray(a, float) for a in problem.matrix[1:3])
        columns = PenalisedMatrix(CodedMatrix(X, *factors, None), problem.penalty)  # pyright: ignore
        ridge, kept = jax.device_get(_penalty_on(Packed.of(columns)))
    if problem.matrix_free:
        if ridge is not None:
            squares = squares + (ridge if ridge.ndim == 1 else ridge.diagonal())
        return _Prepared(problem._replace(X=Coded(_scaled(squares / rows.n), X)), None)
    if ridge is not None:
        ridge = cholesky(np.nan_to_num(np.diag(ridge) if ridge.ndim == 1 else ridge), 1e-13)
    whole = factorise(rows, ridge, G)._replace(kept=kept, X=X)
    del G  # to make room for the basis
    return _Prepared(problem._replace(X=whole.coded(whole.basis())), whole)


def _scaled(squares: np.ndarray) -> Basis:
    """The basis that only scales columns with these mean squares."""
    live = (squares > 0) * 1.0
    T = live / np.sqrt(np.where(live, squares, 1))
    return Basis._make((None, T, squares == 0, None, live, np.True_, live, None))


def with_design(problem: Problem, orthogonal: bool) -> Problem:
    """The problem with a `Coded` X. Unless it is `orthogonal`, that serves only for X β."""
    if orthogonal:
        return _prepared(problem).problem
    X: PyTree = problem.X
    return problem._replace(X=Coded(_scaled(np.ones(problem.p)), codes_of(X.array)))


def _with_more_rows(problem: Problem) -> Problem:
    """The problem with rows of weight 0 added, so that similar sizes share a program."""
    X: PyTree = problem.X
    n, rows = len(X), fine_rows(len(X))
    shape = Shape(rows, 1, ("weights", "frequency", "offset"))
    others = padded(problem._replace(X=np.zeros((n, 1)), start=None), shape, keep_columns=True)
    ends = np.pad(X.array.indptr, (0, rows - n), "edge")
    longer = scipy.sparse.csr_array((X.array.data, X.array.indices, ends), (rows, problem.p))
    return others._replace(X=Source("X", longer), start=problem.start)


def _without_basis(problem: Problem) -> Estimates:
    """The host has the basis, and for thousands of levels a copy would count."""
    return fit_alone(problem, None)._replace(basis=None)


def fit_coded(problem: Problem, placement: Placement, first_pass: bool = True) -> Estimates:
    """Fit one model, or without a `first_pass` only diagnose it. It raises for invalid values."""
    coded, whole = _prepared(_with_more_rows(problem))
    packed = cast(coded, placement)
    if first_pass:
        estimates = run_one(_without_basis, packed, placement)
        if estimates.cov is not None:
            estimates = estimates._replace(basis=coded.X.basis.T)  # pyright: ignore[reportAttributeAccessIssue]
        if estimates.status == Status.INVALID:
            raise_first(problem, placement.dtype, find_faults(packed))
        if estimates.status == Status.CONVERGED or whole is None:
            return estimates
    assert whole is not None
    shrinks = problem.penalty is None or problem.penalty.shrinks
    if not shrinks or run_one(sides_of, packed, placement) is None:
        return run_one(careful_fit, packed, placement)
    return diagnose_rows(packed, whole)


def fit_many_coded(
    batch: Batch[Problem], placement: Placement, chunk_size: int | None, progress: bool | None
) -> Estimates:
    """Fit a batch in the basis of the rows that any model uses, and diagnose failures singly."""
    coded, whole = _prepared(with_common_rows(batch, batch.take(0).unpack(), np.any))
    models = PlacedBatch(batch.sharing(X=coded.X), placement)
    size = chunk_size or default_chunk_size(coded, True)
    with progress_bar(batch.size, "fit", progress, placement) as bar:
        count = counting(bar, last=whole is None)
        results = run(fit_in_chunk, models, None, np.False_, chunk_size=size, each=count)
        status = (estimates := results.estimates).status
        if np.all(status == Status.INVALID):
            raise_if_shared(models)
        if whole is None:
            return estimates
        # One vast row can make a column look aliased that is not, for a model without that row.
        doubt = np.any(whole.vanishing & (whole.R != 0).any(axis=0))
        doubt &= not batch.shares("weights", "frequency")
        again = (status == Status.NOT_CONVERGED) | (doubt & (status == Status.CONVERGED))
        for model in np.flatnonzero(again).tolist():
            one = trimmed(fit_coded(batch.take(model).unpack(), placement, bool(doubt)), coded)
            for each, own in zip(jax.tree.leaves(estimates), jax.tree.leaves(one), strict=True):
                each[model] = own
            bar.update(int(not doubt))
    return estimates
