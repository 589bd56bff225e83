"""A batch of concrete data, fitted in up to three passes so that a hard model delays no easy one.

The first pass leaves a chunk once most of it is done. The second gives those that were merely slow
their time, in the same program. The third diagnoses the rest, and compiles only if there are any.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxglm.designs.matrix import Design
from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import attempt, diagnose
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.packing import Packed, floats_as
from jaxglm.numerics.precision import host_dtype
from jaxglm.penalties.shrinkage import ElasticNet
from jaxglm.runtime.arguments import cast
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.devices import copied, on_each
from jaxglm.runtime.engine import (
    MODELS,
    Results,
    collect,
    default_chunk_size,
    in_this_context,
    over_models,
    progress_bar,
    read_chunk,
    thread_count,
)
from jaxglm.runtime.failures import find_faults, raise_first
from jaxglm.solvers.objective import EarlyExit

find_basis = host_jit(Design.basis, static_argnums=1)


@partial(host_jit, static_argnums=(1, 2))
def _attempt(
    packed: Packed[Problem],
    varies: tuple[bool, ...],
    mesh: Mesh | None,
    basis: Basis | None,
    enabled: Any,
) -> PyTree:
    def chunk(packed: Packed[Problem], basis: Basis | None, enabled: Any) -> PyTree:
        early_exit = EarlyExit(MODELS, enabled)
        return over_models(
            lambda one: attempt(one.unpack(), basis, early_exit=early_exit)[:2], packed, varies
        )

    return on_each(mesh, chunk, varies)(packed, basis, enabled)


@partial(host_jit, static_argnums=(1, 2))
def _diagnose(packed: Packed[Problem], varies: tuple[bool, ...], mesh: Mesh | None) -> PyTree:
    def chunk(packed: Packed[Problem]) -> PyTree:
        return over_models(lambda one: (diagnose(one.unpack()), False), packed, varies)

    return on_each(mesh, chunk, varies)(packed)


def fit_in_passes(
    batch: Batch,
    placement: Placement,
    chunk_size: int | None,
    progress: bool | None,
    mesh: Mesh | None,
) -> Estimates:
    """Every model's estimates, as NumPy. Raises for a fault that all the models share."""
    problem, varies = batch.packed.unpack(), batch.varies
    first = cast(batch.take(0).unpack(), placement)
    take, count = chunk_reader(batch, first, mesh), 1 if mesh is None else mesh.size

    def chunk_for(shared_design: bool) -> int:
        enough = 1 << ((batch.size - 1) // count).bit_length()
        return min(int(chunk_size or default_chunk_size(problem, shared_design)), enough) * count

    basis = _shared_basis(batch, first, take if mesh is None else None, chunk_for(True))
    basis = basis if mesh is None else copied(mesh, basis)
    size = chunk_for(basis is not None)
    bar, results = progress_bar(batch.size, "fit", progress), Results(batch.size)

    def attempts(enabled: bool) -> Callable[[Any], PyTree]:
        return lambda index: _attempt(take(index), varies, mesh, basis, np.bool_(enabled))

    def diagnoses(index: Any) -> PyTree:
        with jax.enable_x64(host_dtype() == np.float64):
            return _diagnose(take(index), varies, mesh)

    def run(kernel: Callable[[Any], PyTree], which: np.ndarray, size: int, last: bool) -> None:
        def finished(found: PyTree, _: np.ndarray) -> None:
            bar.update(int(np.sum(last | (found[0].status != Status.NOT_CONVERGED))))

        collect(kernel, np.flatnonzero(which), size, thread_count(problem, mesh), results, finished)

    # Without a p × p matrix there is no diagnosis, and so only one pass.
    only = problem.matrix_free
    with bar:
        run(attempts(not only), np.ones(batch.size, bool), size, only)
        estimates, straggler = results.tree
        if np.all(estimates.status == Status.INVALID):
            _raise_if_shared(batch, first)
        if not only:
            run(attempts(False), straggler, size, False)
            size = min(size, max(default_chunk_size(problem, False) // 2, 1) * count)
            left = estimates.status == Status.NOT_CONVERGED
            if left.any() and placement.origin == Origin.HOST and placement.dtype != host_dtype():
                # The careful fits can need more digits than float32 has.
                estimates = floats_as(host_dtype(), estimates).from_data_in(placement.dtype)
                results.tree = estimates, straggler
            run(diagnoses, left, size, True)
    return estimates


def chunk_reader(
    batch: Batch, first: Packed[Problem], mesh: Mesh | None = None
) -> Callable[[Any], Packed[Problem]]:
    """What is shared is converted and sent once; the rest stays as it is until its chunk is due."""
    send = jax.device_put if mesh is None else partial(copied, mesh)
    leaves = [
        (whole, one.dtype) if own else (send(one), None)
        for whole, one, own in zip(batch.packed.leaves, first.leaves, batch.varies, strict=True)
    ]
    return lambda index: first.holding(
        [a if dtype is None else read_chunk(a, index, dtype, mesh) for a, dtype in leaves]
    )


def shared_design(batch: Batch, first: Packed[Problem]) -> Design | None:
    """The design on the rows that any model uses, if the models' bases differ in nothing else."""
    penalty = batch.packed.unpack().penalty
    # An elastic net's basis is the same at every strength above 0.
    alike = isinstance(penalty, ElasticNet) and bool(np.all(np.asarray(penalty.strength) > 0))
    if not batch.shares("X", "penalty.factors" if alike else "penalty"):
        return None
    return _with_common_rows(batch, first, np.any).unpack().design


def _shared_basis(
    batch: Batch, first: Packed[Problem], take: Callable[[Any], Packed[Problem]] | None, size: int
) -> Basis | None:
    """One basis for all the models, if one will serve.

    Models that remove different rows can share one too: where that costs a model its rank, its
    optimum is not proved and it is diagnosed in a basis of its own.
    """
    matrix_free, same_rows = first.unpack().matrix_free, batch.shares("weights", "frequency")
    if (design := shared_design(batch, first)) is None or (matrix_free and not same_rows):
        return None
    with ThreadPoolExecutor(1) as pool:
        like = find_basis.trace(design, matrix_free).out_info
        pending = pool.submit(in_this_context(find_basis), design, matrix_free)
        if take is not None and same_rows and batch.size >= 8 * size:
            # Compiling the two programs side by side shortens a first call.
            _attempt.trace(take(slice(size)), batch.varies, None, like, np.True_).lower().compile()
        basis = pending.result()
    # One vast row can make a column look aliased that is not, for a model without that row.
    return basis if same_rows or not np.any(basis.aliased) else None


def _with_common_rows(
    batch: Batch, first: Packed[Problem], combine: Callable[..., np.ndarray]
) -> Packed[Problem]:
    """The first model, on the rows that any model uses, or that all do."""
    whole, one = batch.packed.unpack(), first.unpack()
    changes = {}
    for name in ("weights", "frequency"):
        if not batch.shares(name):
            values, step = getattr(whole, name), max(2**22 // len(one.X), 1)
            common = combine(np.asarray(values[:step]), axis=0)
            for k in range(step, batch.size, step):
                # Once every row is used by some model, the rest need not be read.
                if not (combine is np.any and common.all()):
                    common = combine(
                        [common, combine(np.asarray(values[k : k + step]), axis=0)], axis=0
                    )
            changes[name] = common.astype(one.X.dtype)
    return Packed.of(one._replace(**changes))


def _raise_if_shared(batch: Batch, first: Packed[Problem]) -> None:
    common = _with_common_rows(batch, first, np.all)
    needs = {"rows": ("weights", "frequency")}
    faults = {
        name: bad
        for name, bad in find_faults(common).items()
        if batch.shares(*needs.get(name, (name,)))
    }
    raise_first(common.unpack(), common.unpack().X.dtype, faults)
