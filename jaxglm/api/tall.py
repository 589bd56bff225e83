"""One fit whose X is streamed from the host: because it is on disk or sparse, or just large.

On a CPU, a large X in memory is streamed too. A pass through the cache is several times faster than
the copies that XLA would make of it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.api.arguments import cast
from jaxglm.api.arrays import Origin, Placement
from jaxglm.api.failures import RowError
from jaxglm.api.sources import Source
from jaxglm.api.threads import blas_limit, core_count
from jaxglm.models.glm import attempt
from jaxglm.models.penalties import Ridge
from jaxglm.models.problem import Estimates, Problem
from jaxglm.models.start import sample_stride
from jaxglm.numerics import remote
from jaxglm.numerics.basis import Basis, orthogonalise
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import in_this_context
from jaxglm.solvers.first_order import Optax

_LARGE = 2**23  # elements of an X in memory
_CONDITION = 1e5  # the largest variance inflation at which Xᵀ X is used as it stands
_SPARSE_ALIASED = 1e-13
_MOST_THREADS = 8  # each holds a block that it has read


def obstacle(problem: Problem, placement: Placement) -> str | None:
    """What a fit has that needs X whole, if anything."""
    penalty, solver = problem.penalty, problem.solver
    plain = penalty is None or (isinstance(penalty, Ridge) and not penalty.standardize)
    by_score = getattr(solver, "stop", None) == "score"
    reasons = {
        "a JAX array among the arguments": placement.origin != Origin.HOST,
        "a vector family": problem.layout is not None,
        "a GEE": problem.working is not None,
        f"cov={problem.cov!r}": problem.cov in ("HC2", "HC3", "cluster"),
        "this penalty": not plain,
        "this solver": isinstance(solver, Optax) or by_score,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_streamed(problem: Problem, placement: Placement) -> bool:
    X, reason = problem.X, obstacle(problem, placement)
    if not isinstance(X, Source):
        large = X.size >= _LARGE and len(X) >= 20 * problem.p
        return reason is None and large and jax.default_backend() == "cpu"
    if X.sparse and reason is not None:
        raise TypeError(f"X is a sparse matrix, which does not go with {reason}; pass X.toarray().")
    return reason is None


@host_jit
def _attempt(packed: Packed[Problem], basis: Basis, first: jax.Array) -> Estimates:
    problem = packed.unpack()
    # Nothing reads this X but for its shape. The real one is behind the basis.
    X = jnp.zeros((len(problem.y), len(first)), first.dtype)
    return attempt(problem._replace(X=X), basis, first=first, hasty=True).estimates


@host_jit
def _rough(packed: Packed[Problem]) -> tuple[jax.Array, jax.Array]:
    found = attempt(packed.unpack()).estimates
    return found.coef, found.status


def fit_streamed(problem: Problem, placement: Placement) -> Estimates:
    """The first attempt at a fit. It raises for an X that is not finite."""
    # BLAS does not divide so narrow a product well, so the rows are divided instead.
    threads = min(core_count(), _MOST_THREADS)
    with blas_limit(core_count() // threads):
        return _fit(problem, placement, threads)


def _fit(problem: Problem, placement: Placement, threads: int) -> Estimates:
    # SciPy's sparse matrices are slow to import.
    from jaxglm.api.blocks import RowBlocks

    given: Any = problem.X
    (n, p), used = given.shape, np.ones(len(given), bool)
    for factor in (problem.weights, problem.frequency):
        used &= True if factor is None else factor != 0
    rows, stride = (
        RowBlocks(given, used, threads),
        sample_stride(n, p) if problem.start is None else 1,
    )
    # A dense sample must not undo what sparsity or streaming saves.
    stride = stride if n // stride * p <= _LARGE else 1
    squares, sample = rows.survey(stride)
    if not np.isfinite(squares).all():
        row, values = rows.first_bad_row() or (0, None)
        shown = "too large to square" if values is None else np.array2string(values, threshold=12)
        error = RowError(
            f"X must be finite, but row {row} is {shown}. A weight of 0 removes a row."
        )
        error.row = row
        raise error
    ridge = problem.penalty
    assert isinstance(ridge, Ridge | None)
    if ridge is not None and ridge.factors is None:
        ridge = dataclasses.replace(ridge, factors=~rows.first_column_of_ones(squares))
    problem, basis = (
        problem._replace(penalty=ridge),
        _basis(rows, _inner_products(rows, squares, sample), ridge),
    )

    coef = problem.start
    if sample is not None:
        names = ("y", "offset", "weights", "frequency")
        few = {name: a[::stride] for name in names if (a := getattr(problem, name)) is not None}
        coef, status = _rough(cast(problem._replace(X=sample, cov=None, **few), placement))
        coef = None if status else coef
    first = np.full(p, np.nan) if coef is None else _coordinates(basis, np.asarray(coef))
    basis = jax.tree.map(lambda a: a if a.dtype == bool else placement.cast(a), basis)

    packed = cast(problem._replace(X=np.zeros(0), start=None), placement)

    def solve() -> Estimates:
        handle = next(k for k in range(2**30) if remote.OPEN.setdefault(k, rows) is rows)
        try:
            code: Any = np.int32(handle)
            sizes = placement.cast(np.sqrt(squares))
            Qt: Any = remote.Remote(code, basis.T, sizes, n, placement.dtype)
            return jax.block_until_ready(
                _attempt(packed, basis._replace(Qt=Qt), placement.cast(first))
            )
        finally:
            del remote.OPEN[handle]

    # A thread inside a compiled program does not hear Ctrl-C, so this one only waits.
    with rows.pool() as pool:
        found = pool.submit(in_this_context(solve)).result()
    if rows.error is not None:
        raise rows.error
    return found


def _coordinates(basis: Basis, coef: np.ndarray) -> np.ndarray:
    T = np.asarray(basis.T) + np.diag(basis.aliased)
    return np.where(basis.aliased, 0, np.linalg.solve(T, np.nan_to_num(coef)))


def _root(G: np.ndarray, tolerance: float) -> tuple[np.ndarray, float]:
    """R with Rᵀ R = G, less pivots under `tolerance` of their entries; and the least share."""
    R, least = np.zeros_like(G), 1.0
    for j in np.flatnonzero(np.diag(G) > 0):
        row = G[j, j:] - R[:j, j] @ R[:j, j:]
        least = min(least, row[0] / G[j, j])
        if row[0] > tolerance * G[j, j]:
            R[j, j:] = row / np.sqrt(row[0])
    return R, least


def _inner_products(rows: Any, squares: np.ndarray, sample: np.ndarray | None) -> np.ndarray:
    """Xᵀ X, or a sample's estimate of it where that is as good for a basis."""
    if sample is not None and not rows.sparse:
        G = sample.T @ sample * (rows.n / len(sample))
        moderate = np.all((squares > 1e-15) & (squares < 1e25))
        if (
            moderate
            and np.allclose(np.diag(G), squares, rtol=0.1, atol=0)
            and _root(G, 0)[1] > 0.02
        ):
            rows.typical = True
            return G
    return rows.inner_products()


def _basis(rows: Any, G: np.ndarray, ridge: Ridge | None) -> Basis:
    """X's basis, which is that of any R with Rᵀ R = Xᵀ X."""
    R, least = _root(G, _SPARSE_ALIASED * rows.p**0.5)
    rows.direct = least > 1 / _CONDITION
    R = R if rows.direct or rows.sparse else rows.triangle()
    if ridge is not None:
        S = (
            np.diag(ridge.factors)
            if ridge.factors.ndim == 1
            else (ridge.factors + ridge.factors.T) / 2
        )
        S = np.nan_to_num(rows.used.sum() * ridge.strength * S)
        R = np.concatenate([R, _root(S, 1e-13)[0]])
    with jax.enable_x64(True):
        found = jax.tree.map(np.asarray, orthogonalise(R))
    # Columns of Q with a mean square of 1/16, whose largest elements are then mostly near 1.
    norms = np.linalg.norm(found.Qt, axis=1)
    T = found.T * np.where(found.aliased, 0, rows.n**0.5 / 4 / np.where(found.aliased, 1, norms))
    live = ~found.aliased * 1.0
    # The size of a column of R is about √n times that of an element of X.
    scale = found.scale * rows.n**0.5
    return Basis(None, T, found.aliased, found.null, live, found.sound, live / 16, scale)  # pyright: ignore[reportArgumentType]
