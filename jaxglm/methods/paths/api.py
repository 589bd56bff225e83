"""`path` and `cross_validate`: a penalty at many strengths, for one response or many."""

from typing import Literal

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxglm.families.likelihood import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.methods.paths.folds import fold_masks, summarise
from jaxglm.methods.paths.job import Job
from jaxglm.numerics.compiling import unchecked
from jaxglm.numerics.precision import namespace
from jaxglm.numerics.sizes import in_blocks
from jaxglm.penalties.base import Penalty
from jaxglm.penalties.elastic_net import ElasticNet
from jaxglm.result import Fit
from jaxglm.runtime.arguments import resolve
from jaxglm.runtime.arrays import concrete
from jaxglm.runtime.failures import warn_user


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
    job = Job.of(problem, strengths, smallest, dtype, chunk_size, progress, keeps_coef=True)
    grid, fits = job.path()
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
    job = Job.of(problem, strengths, smallest, dtype, chunk_size, progress, keeps_coef=False)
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
