"""The responses of a path as a batch, and the ways to fit them along the strengths."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.fit import batch_result, fit_batch, fit_problem
from jaxglm.inference.report import Estimates
from jaxglm.inference.wide import Wide
from jaxglm.methods.paths.warm_starts import HeldOut, coefficients_along, held_out
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import unchecked
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import holds_jax
from jaxglm.result import Fit
from jaxglm.runtime.active_sets.choice import NeedsAllColumns, uses_active_sets
from jaxglm.runtime.arguments import in_row_space, place
from jaxglm.runtime.arrays import Origin, Placement, as_numbers, check_count, concrete
from jaxglm.runtime.axes import Batch, InAxes, find_axes, has_models
from jaxglm.runtime.chunks import default_chunk_size
from jaxglm.runtime.driver import PlacedBatch, delivered, run, running
from jaxglm.runtime.kernels import find_basis
from jaxglm.runtime.memory import refuse_bytes
from jaxglm.runtime.padding import batch_shape, pad, padded_batch
from jaxglm.runtime.passes import shared_design
from jaxglm.runtime.progress import progress_bar
from jaxglm.runtime.sources import Source
from jaxglm.runtime.threads import blas_limit

_Result = TypeVar("_Result")


def _axes(problem: Problem, strength: int | None) -> InAxes:
    """The responses share a penalty's arrays, except where it says that they do not."""
    assert problem.penalty is not None
    shared = {
        name: None
        for name, value in vars(problem.penalty).items()
        if name == "factors" or problem.penalty.model_axis(name, getattr(value, "shape", (0,)))[1]
    }
    return {"penalty": shared | {"strength": strength}}


class _Repeated:
    """Each of an array's rows several times in turn, without the copies."""

    def __init__(self, array: np.ndarray, times: int):
        self.array, self.times, self.dtype = array, times, array.dtype
        self.shape = (len(array) * times, *array.shape[1:])

    def __getitem__(self, index: slice) -> np.ndarray:
        return self.array[np.arange(*index.indices(self.shape[0])) // self.times]


def _repeated(leaf: np.ndarray, times: int) -> np.ndarray | Source:
    if isinstance(leaf, jax.Array) or leaf.ndim == 1:
        return leaf.repeat(times, axis=0)
    return Source("the repeated responses", _Repeated(leaf, times), thread_safe=True)


def _along_grid(
    problem: Problem,
    basis: Basis | None,
    given: Array,
    relative: bool,
    kernel: Callable[..., PyTree],
    *more: Array,
) -> tuple[Array, PyTree]:
    """One response's strengths, and the kernel's results along them."""
    # The warm starts have no derivative: that comes from the fits which follow them.
    problem, given = jax.lax.stop_gradient(Packed.of((problem, given))).unpack()
    wide = None if problem.kept_columns is None else Wide.of(problem)
    problem = problem if wide is None else wide.narrow()
    basis = problem.columns.basis() if basis is None else basis
    grid, results = kernel(problem, basis, lambda most: given * most if relative else given, *more)
    if wide is None:
        return grid, results
    if kernel is coefficients_along:
        return grid, wide.widened(results.T).T
    spanned = wide.space.holds(wide.problem.matrix.cleaned(), wide.factors)
    return grid, jax.tree.map(lambda a: jnp.where(spanned, a, jnp.nan), results)


@dataclass(frozen=True)
class Job:
    """The responses as a batch, which for one response has one member."""

    batch: Batch[Problem]
    many: bool
    placement: Placement
    given: Array
    """The strengths or, if `relative`, their ratios to each response's λ_max."""
    relative: bool
    chunk_size: int | None
    progress: bool | None

    @staticmethod
    def of(
        problem: Problem,
        strengths: int | ArrayLike,
        smallest: float | None,
        dtype: DTypeLike | None,
        chunk_size: int | None,
        progress: bool | None,
        keeps_coef: bool,
    ) -> "Job":
        check_count("chunk_size", chunk_size)
        if not (many := has_models(problem, _axes(problem, None))):
            problem = problem._replace(y=problem.y[None])
        batch = find_axes(problem, _axes(problem, None))
        inputs: PyTree = (problem, strengths if holds_jax(strengths) else None)
        placement = place(inputs, batch.one(), dtype)
        n, p = problem.X.shape[-2:]
        count = int(strengths) if isinstance(strengths, int | np.integer) else np.size(strengths)
        size = len(problem.layout.columns(p)) if problem.layout else p
        refuse_bytes(
            batch.size * count * (3 * size * keeps_coef + 16) * placement.dtype.itemsize,
            f"The results at {count:,} strengths for {batch.size:,} response(s)",
            "Ask for fewer strengths, or pass fewer responses at a time.",
        )
        if smallest is None:
            # A column's scale counts once against a lasso's strength, and twice against a ridge's.
            smooth = problem.penalty is not None and problem.penalty.is_smooth
            smallest = (1e-3 if n > p else 1e-2) ** (2 if smooth else 1)
        given, relative = _strengths(strengths, smallest)
        return Job(batch, many, placement, given, relative, chunk_size, progress)

    @property
    def _uses_active_sets(self) -> bool:
        shared = self.batch.shares("X") and uses_active_sets(
            self.batch.packed.unpack(), self.placement
        )
        return shared and bool(np.all(self.given > 0))

    def _on_active_sets(self, masks: np.ndarray | None = None) -> PyTree | None:
        """For a large lasso, each response's strengths and then its estimates or, given `masks`,
        its folds' sums."""
        if not self._uses_active_sets:
            return None
        # SciPy is slow to import.
        from jaxglm.methods.paths import active_sets
        from jaxglm.runtime.active_sets.columns import Columns
        from jaxglm.runtime.active_sets.fit import stacked

        def grid_of(largest: Callable[[], float]) -> np.ndarray:
            return np.asarray(self.given, float) * (largest() if self.relative else 1)

        batch, placement, results = self.batch, self.placement, []
        each = (
            active_sets.fits_along if masks is None else partial(active_sets.held_out, folds=masks)
        )
        progress = progress_bar(batch.size, "path", self.progress, placement)
        with running(placement), blas_limit(1), progress as bar, suppress(NeedsAllColumns):
            columns = Columns.of(batch.packed.unpack().X)
            for response in range(batch.size):
                results.append(each(batch.take(response).unpack(), columns, grid_of))
                bar.update()
            return stacked(results)
        return None

    def _at(self, grid: Array) -> Problem:
        """The responses, each repeated for every strength."""
        return self.batch.map(lambda leaf: _repeated(leaf, grid.shape[1])).packed.unpack()

    def path(self) -> tuple[Array, Fit]:
        """The strengths, and the certified fits at them."""
        if (certified := self._on_active_sets()) is not None:
            grid, estimates = certified
            estimates = jax.tree.map(lambda a: a.reshape(grid.size, *a.shape[2:]), estimates)
            return grid, self.fit(self._at(grid)._replace(cov=None), grid.ravel(), estimates)
        grid, coef = self.run(coefficients_along, 1)
        start = coef[..., : len(self.batch.one().coefficient_columns)].reshape(grid.size, -1)
        return grid, self.fit(self._at(grid)._replace(cov=None, start=start), grid.ravel())

    def held_out(self, masks: np.ndarray) -> tuple[Array, HeldOut]:
        """The strengths, and each fold's sums."""
        sums = self._on_active_sets(masks) or self.run(held_out, len(masks), masks)
        return sums if self.placement.traced else jax.device_get(sums)

    def run(self, kernel: Callable[..., PyTree], fits: int, *masks: np.ndarray) -> PyTree:
        """`_along_grid` for each response, whose kernel makes `fits` fits at a time."""
        batch, placement, traced = self.batch.in_memory(), self.placement, self.placement.traced
        # A fold has standard deviations of its own, and so another span.
        if not (masks and getattr(batch.one().penalty, "standardize", False)):
            batch = batch.holding(in_row_space(batch.packed.unpack()))
        if placement.origin == Origin.HOST:
            batch = padded_batch(batch, batch_shape(batch.one(), fits * batch.size))
            masks = tuple(pad(a, (len(a), batch.one().X.shape[0]), bool) for a in masks)
        size = default_chunk_size(batch.one(), batch.shares("X") and not traced) // fits
        size = self.chunk_size or max(size, 1)
        with running(placement), progress_bar(batch.size, "path", self.progress, placement) as bar:
            models, given = PlacedBatch(batch, placement), placement.cast(self.given)
            design = None if traced else shared_design(models)
            basis = None if design is None else find_basis(design)
            shared = (basis, given, self.relative, kernel, *masks)
            grid, results = run(
                _along_grid,
                models,
                *shared,
                chunk_size=size,
                each=lambda _, count: bar.update(count),
            )
        if traced and not self.relative:
            grid = jnp.broadcast_to(given, grid.shape)  # with the derivative that the kernel cut
        return grid, results

    def fit(self, problem: Problem, strengths: Array, known: Estimates | None = None) -> Fit:
        """The batch's own fits, which have the statuses and the derivatives."""
        assert problem.penalty is not None
        problem = problem._replace(penalty=problem.penalty.with_strength(strengths))
        batch, dtype = find_axes(problem, _axes(problem, 0)), self.placement.dtype
        warn = self.many or batch.size > 1
        if known is None:
            fits = fit_batch(batch, dtype, None, self.progress, warn=warn)
        else:
            fits = batch_result(known, batch, self.placement, warn)
        status = concrete(fits.status)
        if not self.many and status is not None and not fits.converged.any():
            # This raises or warns as for one model.
            fit_problem(batch.take(0).unpack(), dtype, warn=batch.size == 1)
        return fits

    def finish(self, result: _Result) -> _Result:
        result = delivered(result, self.placement, *self.batch.packed.leaves)
        with unchecked():
            return result if self.many else jax.tree.map(lambda a: a[0], result)


def _strengths(strengths: int | ArrayLike, smallest: float) -> tuple[PyTree, bool]:
    """The strengths, or their ratios to λ_max; and whether they are ratios."""
    if isinstance(strengths, int | np.integer):
        if strengths < 1 or not 0 < smallest <= 1:
            raise ValueError("strengths must be at least 1, and smallest must lie in (0, 1].")
        return np.geomspace(1, smallest, strengths), True
    given = as_numbers("strengths", strengths)
    valid = (known := concrete(given)) is None or np.all((known >= 0) & (known < np.inf))
    if given.ndim != 1 or not given.size or not valid:
        raise ValueError("strengths must be a count, or a list of finite strengths of at least 0.")
    return given, False
