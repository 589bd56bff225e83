"""The passes of a fit. A fast one settles most models, and slower ones take those that are left.

In a batch, the first pass leaves a chunk once most of its models have converged, so that a hard
model delays no easy one. The second pass, with the same program, lets those stragglers finish. The
third diagnoses the models that still have not converged, and compiles only if there are any.

Under a JAX transform no pass can depend on values, so there is one, and it is differentiable.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitting import FirstPass, careful_fit
from jaxglm.inference.report import Estimates
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.packing import Packed, floats_as
from jaxglm.numerics.precision import host_dtype, is_resident
from jaxglm.penalties.base import PenalisedMatrix
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.chunks import default_chunk_size
from jaxglm.runtime.driver import PlacedBatch, precompile, precompile_one, rerun, run, run_one
from jaxglm.runtime.failures import find_faults, raise_first
from jaxglm.runtime.kernels import (
    differentiable,
    find_basis,
    fit_alone,
    fit_in_chunk,
    solve_in_chunk,
)
from jaxglm.runtime.padding import basis_inputs, batch_shape, fewest_models, padded_batch, trimmed
from jaxglm.runtime.progress import counting, progress_bar
from jaxglm.runtime.separation import diagnose_groups, diagnose_one

_MANY_CELLS = 2**19


def estimate_one(
    packed: Packed[Problem],
    problem: Problem,
    placement: Placement,
    padded: bool = False,
    basis_apart: bool = False,
) -> Estimates:
    """The estimates of `packed`, which is `problem` as a program takes it. Raises for bad data.

    With its `basis_apart`, a fit compiles in two thirds of the time and runs 0.1 ms longer.
    """
    if placement.traced:
        return run_one(differentiable, packed, placement)
    basis = None
    if padded and basis_apart:
        prepare = partial(precompile_one, fit_alone, packed, placement)
        basis = find_basis(packed.unpack().columns, problem.matrix_free, prepare)
    estimates = run_one(fit_alone, packed, placement, basis)
    status = int(jax.device_get(estimates.status))
    if status == Status.INVALID:
        raise_first(problem, placement.dtype, find_faults(packed))
    # A diagnosis needs a p × p matrix.
    if status == Status.CONVERGED or problem.matrix_free:
        return estimates
    if padded and (known := diagnose_one(packed, basis, placement)):
        return known
    with jax.enable_x64(host_dtype() == np.float64):
        estimates = run_one(careful_fit, packed, placement)
        on_host = placement.origin == Origin.HOST
        return estimates if on_host else floats_as(placement.dtype, estimates)


def estimate_many(
    batch: Batch[Problem],
    placement: Placement,
    mesh: Mesh | None,
    chunk_size: int | None,
    progress: bool | None,
) -> Estimates:
    """Every model's estimates. Outside a transform it raises for bad data that they all share."""
    on_host = placement.origin == Origin.HOST and mesh is None
    shape = batch_shape(batch.one(), batch.size) if on_host else None
    rounded = padded_batch(batch, shape) if shape else batch
    problem = rounded.packed.unpack()
    models = PlacedBatch(rounded, placement, mesh, fewest_models(problem) if shape else 1)

    def chunk_for(shared_design: bool) -> int:
        return chunk_size or default_chunk_size(problem, shared_design)

    if placement.traced:
        shared = batch.shares("X", "weights", "frequency", "penalty")
        return run(differentiable, models, chunk_size=chunk_for(shared))

    with progress_bar(batch.size, "fit", progress, placement) as bar:
        basis, more = _shared_basis(models, chunk_for(True)), not problem.matrix_free
        size = chunk_for(basis is not None)
        count = counting(bar, last=not more)
        closed = basis is not None and _is_solved_at_once(models)
        kernel = solve_in_chunk if closed else fit_in_chunk
        results = run(kernel, models, basis, np.bool_(more), chunk_size=size, each=count)
        if np.all(jax.device_get(results.estimates.status) == Status.INVALID):
            raise_if_shared(PlacedBatch(batch, placement, mesh))
        estimates = results.estimates
        if more:
            estimates = _later_passes(models, basis, results, size, bar, bool(shape))
    if shape is None:
        return estimates
    return jax.tree.map(np.ascontiguousarray, trimmed(estimates, batch.packed.unpack()))


def _is_solved_at_once(models: PlacedBatch) -> bool:
    """Whether a batch is least squares, and large enough to repay a program of its own."""
    one = models.first.unpack()
    large = len(models) * len(one.y) >= _MANY_CELLS
    return large and one.is_least_squares and one.y.dtype == np.float64 and one.solver.max_iter > 0


def _later_passes(
    models: PlacedBatch, basis: Basis | None, results: FirstPass, size: int, bar: tqdm, padded: bool
) -> Estimates:
    batch, placement = models.batch, models.placement
    stragglers, count = np.flatnonzero(jax.device_get(results.straggler)), counting(bar)
    results = rerun(
        fit_in_chunk, models, results, stragglers, basis, np.False_, chunk_size=size, each=count
    )
    estimates = results.estimates
    small = min(size, max(default_chunk_size(batch.packed.unpack(), False) // 2, 1))
    same_rows = padded and batch.shares("weights", "frequency")
    if same_rows and basis and diagnose_groups(models, basis, results, size, small, bar):
        return estimates
    left = np.flatnonzero(jax.device_get(estimates.status) == Status.NOT_CONVERGED)
    if len(left) and placement.origin == Origin.HOST and placement.dtype != host_dtype():
        # A diagnosis can need more digits than float32 has.
        estimates = floats_as(host_dtype(), estimates).from_data_in(placement.dtype)
    with jax.enable_x64(host_dtype() == np.float64):
        last = counting(bar, last=True)
        return rerun(careful_fit, models, estimates, left, chunk_size=small, each=last)


def shared_design(models: PlacedBatch) -> PenalisedMatrix | None:
    """The design on the rows that any model uses, if the models' bases differ in nothing else."""
    problem = models.batch.packed.unpack()
    if problem.design or problem.kept_columns or not models.batch.shares(*basis_inputs(problem)):
        return None
    return with_common_rows(models.batch, models.first.unpack(), np.any).columns


def _shared_basis(models: PlacedBatch, chunk_size: int) -> Basis | None:
    """One basis for all the models, if one will serve.

    Models that remove different rows can share one too: where that costs a model its rank, its
    optimum fails the optimality check and it is diagnosed in a basis of its own.
    """
    matrix_free = models.first.unpack().matrix_free
    same_rows = models.batch.shares("weights", "frequency")
    if (design := shared_design(models)) is None or (matrix_free and not same_rows):
        return None

    def prepare(basis: Basis) -> None:
        if models.mesh is None and same_rows and not _is_solved_at_once(models):
            precompile(fit_in_chunk, models, basis, np.True_, chunk_size=chunk_size)

    basis = jax.device_put(find_basis(design, matrix_free, prepare))
    # One vast row can make a column look aliased that is not, for a model without that row.
    return basis if same_rows or not jax.device_get(basis.aliased).any() else None


def with_common_rows(
    batch: Batch[Problem], one: Problem, combine: Callable[..., np.ndarray]
) -> Problem:
    """One model, on the rows that any model uses (`np.any`) or that all do (`np.all`)."""
    for name in ("weights", "frequency"):
        if batch.shares(name):
            continue
        values, step = getattr(batch.packed.unpack(), name), max(2**22 // len(one.y), 1)
        if is_resident(values):
            one = one._replace(**{name: combine(values, axis=0).astype(one.y.dtype)})
            continue
        common = combine(np.asarray(values[:step]), axis=0)
        for k in range(step, batch.size, step):
            if combine is np.any and common.all():
                break
            common = combine([common, combine(np.asarray(values[k : k + step]), axis=0)], axis=0)
        one = one._replace(**{name: common.astype(one.y.dtype)})
    return one


def raise_if_shared(models: PlacedBatch) -> None:
    """Raise for bad data that all the models share."""
    common = with_common_rows(models.batch, models.first.unpack(), np.all)
    needs = {"rows": ("weights", "frequency"), "classes": ("y", "weights", "frequency")}
    faults = find_faults(Packed.of(common))
    shared = {k: bad for k, bad in faults.items() if models.batch.shares(*needs.get(k, (k,)))}
    raise_first(common, common.y.dtype, shared)
