"""`path` and `cross_validate`: an elastic net at many strengths, for one response or many."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.fit import fit_batch, fit_problem
from jaxglm.methods.paths.folds import fold_masks, summarise
from jaxglm.methods.paths.warm_starts import Walk, coefficients_along, held_out
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import host_jit, jit, unchecked
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import evaluating
from jaxglm.penalties.shrinkage import ElasticNet
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, place, resolve
from jaxglm.runtime.arrays import Origin, Placement, as_numbers, concrete
from jaxglm.runtime.axes import Batch, find_axes, has_models
from jaxglm.runtime.devices import home_of
from jaxglm.runtime.engine import (
    Results,
    collect,
    default_chunk_size,
    over_models,
    progress_bar,
    scan_chunks,
    thread_count,
)
from jaxglm.runtime.failures import FitWarning
from jaxglm.runtime.memory import refuse_bytes
from jaxglm.runtime.passes import chunk_reader, find_basis, shared_design
from jaxglm.runtime.sources import Source

_AXES = {"penalty": {"factors": None}}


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
    family: Family,
    *,
    l1_ratio: ArrayLike = 1.0,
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
    """Fit an `ElasticNet` at each of many strengths, with warm starts. Each equals its own `fit`.

        coef = jg.path(X, y, jg.Poisson()).coef  # (50, p)

    Args:
        y: one response, or many with their axis first.
        strengths: the strengths, or how many. Those chosen fall in equal ratios from the least that
            holds every penalised coefficient at 0, for each response its own.
        smallest: the last strength chosen over the first: by default 1e-3, or 1e-2 if there are
            no more rows than columns.

    The other arguments are those of `ElasticNet` and `fit_many`.
    """
    penalty = ElasticNet(1.0, l1_ratio, factors, standardize=standardize)
    rows = {"offset": offset, "weights": weights, "frequency": frequency}
    problem = resolve(X, y, family, link=link, penalty=penalty, in_axes={}, **rows)
    job = _Job.of(problem, strengths, smallest, dtype, chunk_size, progress, keeps_coef=True)
    grid, coef = job.run(_grid_and_coefficients, 1)
    count = grid.shape[1]
    leaves = (
        _repeated(leaf, count) if own else leaf
        for leaf, own in zip(job.batch.packed.leaves, job.batch.varies, strict=True)
    )
    problem = job.batch.packed.holding(leaves).unpack()
    fits = job.fit(problem._replace(cov=None, start=coef.reshape(grid.size, -1)), grid.ravel())
    with unchecked():
        fits = jax.tree.map(lambda a: a.reshape(*grid.shape, *a.shape[1:]), fits)
    return job.finish(Path(grid, fits))


def cross_validate(
    X: ArrayLike,
    y: ArrayLike,
    family: Family,
    *,
    folds: int | ArrayLike = 5,
    key: PRNGKeyArray | int = 0,
    refit: Literal["best", "one_se"] = "best",
    l1_ratio: ArrayLike = 1.0,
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
    """Choose an `ElasticNet`'s strength for each response by its held-out likelihood, and refit.

        cv = jg.cross_validate(X, spikes, jg.Poisson(), folds=np.arange(n) * 5 // n)

    Args:
        folds: how many to draw at random, from `key`; or a label for each row, such as its block
            of time or its group; or booleans, (folds, n), for the rows that each holds out.
        refit: which of the two strengths the refit has.

    The other arguments are those of `path`.
    """
    if refit not in ("best", "one_se"):
        raise ValueError(f"refit must be 'best' or 'one_se'; got {refit!r}.")
    penalty = ElasticNet(1.0, l1_ratio, factors, standardize=standardize)
    rows = {"offset": offset, "weights": weights, "frequency": frequency}
    problem = resolve(X, y, family, link=link, penalty=penalty, in_axes={}, **rows)
    job = _Job.of(problem, strengths, smallest, dtype, chunk_size, progress, keeps_coef=False)
    problem = job.batch.packed.unpack()
    masks = fold_masks(folds, key, job.batch)
    grid, held = job.run(_grid_and_held_out, len(masks), masks)
    found = summarise(grid, held)
    chosen = found[f"{refit}_strength"]
    xp: Any = jnp if isinstance(chosen, jax.Array) else np
    # A response that could not be validated is refitted all the same, to give it its status.
    fit = job.fit(problem, xp.where(xp.isnan(chosen), grid.max(axis=1), chosen))
    if (used := concrete(found["folds_used"])) is not None and (short := np.sum(used < len(masks))):
        warnings.warn(
            f"For {short} of {len(used)} responses, the rows outside some fold have no finite fit. "
            "Such folds are left out: see `folds_used`.",
            FitWarning,
            stacklevel=2,
        )
    return job.finish(CrossValidation(strengths=grid, fit=fit, **found))


class _Repeated:
    """Each of an array's rows several times in turn, without the copies."""

    def __init__(self, array: Any, times: int):
        self.array, self.times, self.dtype = array, times, array.dtype
        self.shape = (len(array) * times, *array.shape[1:])

    def __getitem__(self, index: slice) -> np.ndarray:
        return self.array[np.arange(*index.indices(self.shape[0])) // self.times]


def _repeated(leaf: Any, times: int) -> Any:
    if isinstance(leaf, jax.Array) or leaf.ndim == 1:
        return leaf.repeat(times, axis=0)
    return Source("the repeated responses", _Repeated(leaf, times), thread_safe=True)


def _grid(problem: Problem, basis: Basis, given: Array, relative: bool) -> Array:
    return given * Walk.of(problem, basis).greatest() if relative else given


def _grid_and_coefficients(problem: Problem, basis: Basis, given: Array, relative: bool) -> PyTree:
    grid = _grid(problem, basis, given, relative)
    return grid, coefficients_along(problem, basis, grid)


def _grid_and_held_out(
    problem: Problem, basis: Basis, given: Array, relative: bool, folds: Array
) -> PyTree:
    grid = _grid(problem, basis, given, relative)
    return grid, jax.vmap(partial(held_out, problem, basis, grid))(folds)


def _for_one(call: Packed[Any], basis: Basis | None, packed: Packed[Problem]) -> PyTree:
    problem, (kernel, *more) = packed.unpack(), call.unpack()
    return kernel(problem, problem.design.basis(False) if basis is None else basis, *more)


@partial(host_jit, static_argnums=3)
def _chunk(
    call: Packed[Any], basis: Basis | None, packed: Packed[Problem], varies: tuple[bool, ...]
) -> PyTree:
    return over_models(partial(_for_one, call, basis), packed, varies)


@partial(jit, static_argnums=(2, 3))
def _traced(
    call: Packed[Any], packed: Packed[Problem], varies: tuple[bool, ...], size: int
) -> PyTree:
    call, packed = jax.lax.stop_gradient((call, packed))
    return scan_chunks(partial(_for_one, call, None), packed, varies, size)


@dataclass(frozen=True)
class _Job:
    """The responses as a batch, which for one response has one member."""

    batch: Batch
    many: bool
    placement: Placement
    given: Any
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
        if not (many := has_models(problem, _AXES)):
            problem = problem._replace(y=problem.y[None])
        batch = find_axes(problem, _AXES)
        placement = place(problem, batch.one(), dtype)
        n, p = problem.X.shape[-2:]
        count = int(strengths) if isinstance(strengths, int | np.integer) else np.size(strengths)
        size = len(problem.layout.columns(p)) if problem.layout else p
        refuse_bytes(
            batch.size * count * (3 * size * keeps_coef + 16) * placement.dtype.itemsize,
            f"The results at {count:,} strengths for {batch.size:,} response(s)",
            "Ask for fewer strengths, or pass fewer responses at a time.",
        )
        given, relative = _strengths(strengths, smallest, n, p)
        origin = max(placement.origin, Placement.of([given], placement.dtype).origin)
        return _Job(
            batch, many, placement._replace(origin=origin), given, relative, chunk_size, progress
        )

    def run(self, kernel: Callable[..., PyTree], lanes: int, *more: Any) -> PyTree:
        """`kernel(problem, basis, strengths, relative, *more)` for each response."""
        batch, placement = self.batch, self.placement
        problem, given = batch.packed.unpack(), placement.cast(self.given)
        call = Packed.of((kernel, given, self.relative, *more))
        shared = batch.shares("X") and placement.origin != Origin.TRACED
        size = self.chunk_size or max(default_chunk_size(batch.one(), shared) // lanes, 1)
        size = min(size, batch.size)
        if placement.origin == Origin.TRACED:
            grid, found = _traced(call, cast(problem, placement), batch.varies, size)
            return grid if self.relative else jnp.broadcast_to(given, grid.shape), found
        with evaluating(placement.dtype):
            first, results = cast(batch.take(0).unpack(), placement), Results(batch.size)
            design, take = shared_design(batch, first), chunk_reader(batch, first)
            basis = None if design is None else find_basis(design, False)
            with progress_bar(batch.size, "path", self.progress) as bar:
                collect(
                    lambda index: _chunk(call, basis, take(index), batch.varies),
                    np.arange(batch.size),
                    size,
                    thread_count(problem),
                    results,
                    lambda _, chunk: bar.update(len(chunk)),
                )
        return results.tree

    def fit(self, problem: Problem, strengths: Array) -> Fit:
        """The batch's own fits, which have the statuses and the derivatives."""
        penalty = eqx.tree_at(lambda a: a.strength, problem.penalty, strengths)
        batch, dtype = find_axes(problem._replace(penalty=penalty), _AXES), self.placement.dtype
        fits = fit_batch(batch, dtype, None, self.progress, warn=self.many or batch.size > 1)
        status = concrete(fits.status)
        if not self.many and status is not None and not fits.converged.any():
            # This raises or warns as for one model.
            fit_problem(batch.take(0).unpack(), dtype, warn=batch.size == 1)
        return fits

    def finish(self, result: Any) -> Any:
        if self.placement.origin == Origin.DEVICE:
            with evaluating(self.placement.dtype):
                result = jax.device_put(result, home_of(*self.batch.packed.leaves))
        with unchecked():
            return result if self.many else jax.tree.map(lambda a: a[0], result)


def _strengths(strengths: Any, smallest: float | None, n: int, p: int) -> tuple[Any, bool]:
    """The strengths, or their ratios to the greatest; and which."""
    if isinstance(strengths, int | np.integer):
        smallest = (1e-3 if n > p else 1e-2) if smallest is None else smallest
        if strengths < 1 or not 0 < smallest <= 1:
            raise ValueError(
                "There must be at least one strength, and smallest must lie in (0, 1]."
            )
        return np.geomspace(1, smallest, strengths), True
    strengths = as_numbers("strengths", strengths)
    known = concrete(strengths)
    if (
        strengths.ndim != 1
        or not strengths.size
        or (known is not None and not np.all((known >= 0) & (known < np.inf)))
    ):
        raise ValueError("strengths must be a count, or a list of finite strengths of at least 0.")
    return strengths, False
