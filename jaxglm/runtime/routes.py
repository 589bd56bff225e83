"""From the structure of a problem's X and penalty to the way in which it is fitted.

The routes for a sparse or a large X import SciPy, which is slow to import, only when taken.
"""

from contextlib import suppress

from jax.sharding import Mesh

from jaxglm.estimation.problem import Problem
from jaxglm.inference.report import Estimates
from jaxglm.runtime.active_sets.choice import NeedsAllColumns, uses_active_sets
from jaxglm.runtime.arguments import cast, in_memory, in_row_space
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.devices import with_rows_sent, with_rows_split
from jaxglm.runtime.memory import refuse_if_too_large
from jaxglm.runtime.padding import basis_inputs, fit_shape, padded, trimmed
from jaxglm.runtime.passes import estimate_many, estimate_one
from jaxglm.runtime.streamed.choice import is_coded, is_streamed


def estimate_problem(
    problem: Problem, placement: Placement, mesh: Mesh | None, coarse: bool
) -> Estimates:
    """One model's estimates. Outside a transform it raises for invalid values."""
    if mesh is None and uses_active_sets(problem, placement):
        from jaxglm.runtime.active_sets.fit import fit_lasso

        with suppress(NeedsAllColumns):
            return fit_lasso(problem)
    problem = in_row_space(problem) if mesh is None else problem
    refuse_if_too_large(problem, 1, placement.dtype)
    if mesh is None and is_coded(problem, placement):
        from jaxglm.runtime.sparse import fit_coded

        return trimmed(fit_coded(problem, placement), problem)
    if mesh is None and is_streamed(problem, placement):
        from jaxglm.runtime.streamed.fit import fit_streamed

        return trimmed(fit_streamed(problem, placement), problem)
    on_host = placement.origin == Origin.HOST
    shape = fit_shape(problem, coarse) if on_host and mesh is None else None
    if shape or placement.traced:
        rows = padded(in_memory(problem), shape)
    elif mesh is None:
        rows = with_rows_sent(problem, placement)
    else:
        rows = with_rows_split(problem, placement, mesh)
    estimates = estimate_one(cast(rows, placement), problem, placement, bool(shape), coarse)
    return trimmed(estimates, problem) if on_host else estimates


def estimate_batch(
    batch: Batch[Problem],
    placement: Placement,
    mesh: Mesh | None,
    chunk_size: int | None,
    progress: bool | None,
) -> Estimates:
    """Every model's estimates. Outside a transform it raises for bad data that they all share."""
    problem = batch.packed.unpack()
    if mesh is None and batch.shares("X") and uses_active_sets(problem, placement):
        from jaxglm.runtime.active_sets.fit import fit_many_lassos

        with suppress(NeedsAllColumns):
            return fit_many_lassos(batch, progress)
    one = (batch := batch.holding(in_row_space(problem))).one()
    refuse_if_too_large(one, batch.size, placement.dtype)
    if mesh is None and is_coded(one, placement, True):
        rows = ("weights", "frequency") if one.matrix_free else ()
        if batch.shares(*basis_inputs(problem), *rows):
            from jaxglm.runtime.sparse import fit_many_coded

            return fit_many_coded(batch, placement, chunk_size, progress)
    return estimate_many(batch.in_memory(), placement, mesh, chunk_size, progress)
