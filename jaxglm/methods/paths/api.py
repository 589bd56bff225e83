"""`path` and `cross_validate`: a penalty at many strengths, for one response or many."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.families.likelihood import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.fit import batch_result, fit_batch, fit_problem
from jaxglm.inference.report import Estimates
from jaxglm.inference.wide import Wide
from jaxglm.methods.paths.folds import fold_masks, summarise
from jaxglm.methods.paths.warm_starts import HeldOut, coefficients_along, held_out
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import unchecked
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import holds_jax, namespace
from jaxglm.numerics.sizes import in_blocks
from jaxglm.penalties.base import Penalty
from jaxglm.penalties.elastic_net import ElasticNet
from jaxglm.result import Fit
from jaxglm.runtime.active_sets.choice import is_affordable, needs_all_columns, uses_active_sets
from jaxglm.runtime.arguments import in_row_space, place, resolve
from jaxglm.runtime.arrays import Origin, Placement, as_numbers, check_count, concrete
from jaxglm.runtime.axes import Batch, InAxes, find_axes, has_models
from jaxglm.runtime.chunks import default_chunk_size
from jaxglm.runtime.driver import PlacedBatch, delivered, run, running
from jaxglm.runtime.failures import warn_user
from jaxglm.runtime.kernels import find_basis
from jaxglm.runtime.memory import refuse_bytes
from jaxglm.runtime.padding import batch_shape, pad, padded_batch
from jaxglm.runtime.passes import shared_design
from jaxglm.runtime.progress import progress_bar
from jaxglm.runtime.sources import Source
from jaxglm.runtime.threads import blas_limit

_Result = TypeVar("_Result")


class Path(eqx.Module):
    """Fits along a grid of strengths. For many responses, every array has their axis first."""

    strengths: Float[Array, "*responses strengths"]
    fits: Fit
    """A batch whose last axis of models is that of the strengths. It has no covariance."""
    names: tuple[str, ...] | None = eqx.field(default=None, static=True)
    """Of the coefficients, if the path is from a formula."""

    @property
    def coef(self) -> Float[Array, "*responses strengths p"]:
        return self.fits.coef


class CrossValidation(eqx.Module):
    """How well each strength predicts. For many responses, every array has their axis first."""

    strengths: Float[Array, "*responses strengths"]
    deviance: Float[Array, "*responses strengths"]
    """The held-out deviance for each unit of weight; NaN where a fold's fit failed."""
    stderr: Float[Array, "*responses strengths"]
    """The standard error of `deviance`, from its spread over the folds."""
    log_likelihood: Float[Array, "*responses strengths"]
    """The held-out log-likelihood for each unit of weight, at φ = 1."""
    folds_used: Array
    """The folds whose other rows have a finite fit. The rest are left out at every strength."""
    best_strength: Float[Array, "*responses"]
    one_se_strength: Float[Array, "*responses"]
    """The greatest strength whose deviance is within one standard error of the best's."""
    fit: Fit
    """The refit to all the rows."""


def path(
    X: ArrayLike,
    y: ArrayLike,
    family: AbstractFamily,
    *,
    penalty: Penalty | None = None,
    l1_ratio: ArrayLike | None = None,
    strengths: int | ArrayLike = 50,
    smallest: float | None = None,
    factors: ArrayLike | None = None,
    standardize: bool = False,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Path:
    """Fit a penalised model at each of many strengths, with warm starts. Each equals its own `fit`.

        coef = jg.path(X, y, jg.Poisson()).coef  # (50, p)

    Args:
        y: one response, or many with their axis first.
        penalty: any `Penalty`. Its field `strength` varies; if it has none, a strength multiplies
            it. The default is an `ElasticNet` with `l1_ratio` (1), `factors` and `standardize`.
        strengths: the strengths, or how many. Those chosen fall in equal ratios from the least that
            holds every penalised coefficient at 0, for each response its own.
        smallest: the last strength chosen over the first: by default 1e-3, or 1e-2 if there are
            no more rows than columns. For a smooth `penalty` it is the square of that.

    The other arguments are those of `fit_many`.
    """
    penalty = _unit_penalty(penalty, l1_ratio, factors, standardize)
    rows: dict[str, PyTree] = {"offset": offset, "weights": weights, "frequency": frequency}
    problem = resolve(X, y, family, link=link, penalty=penalty, in_axes={}, **rows)
    job = _Job.of(problem, strengths, smallest, dtype, chunk_size, progress, keeps_coef=True)
    grid, fits = job.certified_on_active_sets() or job.refitted_warm_starts()
    with unchecked():
        fits = jax.tree.map(lambda a: a.reshape(*grid.shape, *a.shape[1:]), fits)
    return job.finish(Path(grid, fits))


def cross_validate(
    X: ArrayLike,
    y: ArrayLike,
    family: AbstractFamily,
    *,
    folds: int | ArrayLike = 5,
    key: PRNGKeyArray | int = 0,
    refit: Literal["best", "one_se"] = "best",
    penalty: Penalty | None = None,
    l1_ratio: ArrayLike | None = None,
    strengths: int | ArrayLike = 50,
    smallest: float | None = None,
    factors: ArrayLike | None = None,
    standardize: bool = False,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> CrossValidation:
    """Choose a penalty's strength for each response by its held-out likelihood, and refit.

        cv = jg.cross_validate(X, spikes, jg.Poisson(), folds=np.arange(n) * 5 // n)

    Args:
        folds: how many to draw at random, from `key`; or a label for each row, such as its block
            of time or its group; or booleans, (folds, n), for the rows that each holds out.
        refit: which of the two strengths the refit has.

    The other arguments are those of `path`.
    """
    if refit not in ("best", "one_se"):
        raise ValueError(f"refit must be 'best' or 'one_se'; got {refit!r}.")
    penalty = _unit_penalty(penalty, l1_ratio, factors, standardize)
    rows: dict[str, PyTree] = {"offset": offset, "weights": weights, "frequency": frequency}
    problem = resolve(X, y, family, link=link, penalty=penalty, in_axes={}, **rows)
    job = _Job.of(problem, strengths, smallest, dtype, chunk_size, progress, keeps_coef=False)
    masks = fold_masks(folds, key, job.batch)
    grid, sums = job.held_out(masks)
    summary = in_blocks(summarise, grid.shape[:1], grid, sums)
    chosen = summary[f"{refit}_strength"]
    # A response that could not be validated is refitted all the same, to give it its status.
    chosen = namespace(chosen).where(chosen != chosen, grid.max(axis=1), chosen)
    fit = job.fit(job.batch.packed.unpack(), chosen)
    used = concrete(summary["folds_used"])
    if used is not None and (short := np.sum(used < len(masks))):
        warn_user(
            f"For {short} of {len(used)} responses, the rows outside some fold have no finite fit. "
            "Such folds are left out: see `folds_used`."
        )
    return job.finish(CrossValidation(strengths=grid, fit=fit, **summary))


def _unit_penalty(
    penalty: Penalty | None,
    l1_ratio: ArrayLike | None,
    factors: ArrayLike | None,
    standardize: bool,
) -> Penalty:
    """The penalty at a strength of 1."""
    if penalty is None:
        ratio = 1.0 if l1_ratio is None else l1_ratio
        return ElasticNet(1.0, ratio, factors, standardize=standardize)
    if l1_ratio is not None or factors is not None or standardize:
        raise ValueError(
            "l1_ratio, factors and standardize describe the default ElasticNet. "
            "With penalty=, give them to the penalty itself."
        )
    if not (isinstance(penalty, Penalty) and penalty.shrinks):
        raise TypeError(f"penalty must be a Penalty that has a strength to vary; got {penalty!r}.")
    return penalty.with_strength(1.0)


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
class _Job:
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
    ) -> "_Job":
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
        return _Job(batch, many, placement, given, relative, chunk_size, progress)

    @property
    def _uses_active_sets(self) -> bool:
        shared = self.batch.shares("X") and uses_active_sets(
            self.batch.packed.unpack(), self.placement
        )
        return shared and bool(np.all(self.given > 0))

    def _by_response(self, method: str, *more: np.ndarray) -> PyTree:
        """A function of `paths.active_sets`, which imports SciPy, for each response."""
        from jaxglm.methods.paths import active_sets

        def grid_of(largest: Callable[[], float]) -> np.ndarray:
            return np.asarray(self.given, float) * (largest() if self.relative else 1)

        batch, placement, results = self.batch, self.placement, []
        progress = progress_bar(batch.size, "path", self.progress, placement)
        with running(placement), blas_limit(1), progress as bar:
            columns = active_sets.Columns.of(batch.packed.unpack().X)
            for response in range(batch.size):
                problem = batch.take(response).unpack()
                results.append(getattr(active_sets, method)(problem, columns, grid_of, *more))
                bar.update()
        return active_sets.stacked(results)

    def _at(self, grid: Array) -> Problem:
        """The responses, each repeated for every strength."""
        return self.batch.map(lambda leaf: _repeated(leaf, grid.shape[1])).packed.unpack()

    def certified_on_active_sets(self) -> tuple[Array, Fit] | None:
        """The strengths and the fits at them, for a large lasso."""
        if not self._uses_active_sets:
            return None
        grid, estimates = self._by_response("fits_along")
        if needs_all_columns(estimates, self.batch.one()):
            return None
        estimates = jax.tree.map(lambda a: a.reshape(grid.size, *a.shape[2:]), estimates)
        return grid, self.fit(self._at(grid)._replace(cov=None), grid.ravel(), estimates)

    def refitted_warm_starts(self) -> tuple[Array, Fit]:
        grid, coef = self.run(coefficients_along, 1)
        start = coef[..., : len(self.batch.one().coefficient_columns)].reshape(grid.size, -1)
        problem = self._at(grid)._replace(cov=None, start=start)
        return grid, self.fit(problem, grid.ravel())

    def held_out(self, masks: np.ndarray) -> tuple[Array, HeldOut]:
        """The strengths, and each fold's sums."""
        if self._uses_active_sets:
            grid, sums = self._by_response("held_out", masks)
            failed = np.isnan(sums.deviance)
            # A fold that fails at every strength has no finite fit, however it is sought.
            if not (np.any(failed.any(-1) & ~failed.all(-1)) and is_affordable(self.batch.one())):
                return grid, sums
        return self.run(held_out, len(masks), masks)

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
                each=lambda part: bar.update(len(part[0])),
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
