"""`fit` and `fit_many`: one model, or a batch of them."""

from contextlib import nullcontext
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.report import Estimates
from jaxglm.numerics.packing import is_numeric
from jaxglm.numerics.precision import namespace
from jaxglm.penalties.base import Penalty
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, in_row_space, place, resolve
from jaxglm.runtime.arrays import Origin, Placement, check_count
from jaxglm.runtime.axes import Batch, InAxes, resolve_batch
from jaxglm.runtime.devices import Devices, mesh_for_batch, mesh_of_rows
from jaxglm.runtime.driver import delivered, running
from jaxglm.runtime.failures import warn_user
from jaxglm.runtime.passes import estimate_one
from jaxglm.runtime.routes import estimate_batch, estimate_problem
from jaxglm.solvers.base import AbstractSolver


def fit(
    X: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    family: AbstractFamily,
    *,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance | None = "expected",
    cluster: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | tuple[ArrayLike, ...] | None = None,
    diagnose: bool = False,
    dtype: DTypeLike | None = None,
    devices: Devices = None,
) -> Fit:
    """Fit one generalized linear model. It works under `jit`, `vmap` and `grad`.

    Host data is fitted in float64 and comes back as NumPy. Once any argument is a JAX array, the
    fit follows JAX's dtype rules and returns JAX arrays.

        fit = jg.fit(X, y, jg.Poisson(), offset=np.log(exposure))

    Args:
        X: the (n, p) design, used as given: no intercept is added. It may be sparse, or on
            disk. A vector family also takes a tuple of designs, one for each predictor.
        y: the (n,) response, or (n, k) where each is a vector. A Binomial's is a proportion.
        family: a `Family` or a `Likelihood`.
        link: a name or a `Link`; by default the family's own.
        offset: added to X β, and of its shape.
        weights: (n,) prior weights: Var y = φ V(μ) / w. A Binomial's are its trials. A weight of 0
            removes its row, whatever that holds.
        frequency: (n,) how often each row occurs; the same as repeating it.
        dispersion: φ, or the way to estimate it. By default Pearson's for the families
            that have one, and otherwise 1.
        cov: the expected or observed information's inverse, a sandwich ("HC0" to "HC3", or by
            cluster "CR2", "CR0" or "cluster"), or None to leave out the covariance and the errors.
        cluster: (n,) ids of any kind. Giving them selects "CR2", with Satterthwaite's t tests.
            A tuple of two such arrays gives two-way clusters, by "cluster".
        penalty: a `Ridge`, an `ElasticNet`, `Firth()`, or your own `Penalty`.
        solver: `Newton` (the default), `IRLS` or `Optax`.
        start: coefficients to start from, if they are feasible and beat the default start.
        diagnose: whether to tell `SEPARATED` and `BOUNDARY` from `NOT_CONVERGED` under a JAX
            transform too, which takes longer to compile. Outside one, that is always done.
        dtype: float32 or float64.
        devices: JAX devices, or how many, among which to divide the rows.

    Raises:
        ValueError: for shapes that disagree and, outside a JAX transform, for invalid values.
    """
    problem = resolve(
        X,
        y,
        family,
        link=link,
        offset=offset,
        weights=weights,
        frequency=frequency,
        dispersion=dispersion,
        cov=cov,
        cluster=cluster,
        penalty=penalty,
        solver=solver,
        start=start,
        diagnose=diagnose,
    )
    return fit_problem(problem, dtype, devices=devices)


def fit_problem(
    problem: Problem,
    dtype: DTypeLike | None,
    warn: bool = True,
    devices: Devices = None,
    coarse: bool = False,
) -> Fit:
    """Fit a resolved problem. `coarse` is for a caller that takes milliseconds itself, and so
    gains more from short and shared programs than from a fast fit."""
    placement, mesh = place(problem, problem, dtype), mesh_of_rows(devices)
    if placement.traced and mesh is not None:
        raise ValueError("Under a JAX transform, shard X and y yourself in place of devices=.")
    with (
        running(placement, *problem.rows.values()),
        nullcontext() if mesh is None else jax.set_mesh(mesh),
    ):
        estimates = estimate_problem(problem, placement, mesh, coarse)
    result = Fit.of(estimates, problem)
    if warn and not placement.traced and int(jax.device_get(estimates.status)) != Status.CONVERGED:
        warn_user(f"The fit ended {result.message}")
    return result


def fit_as_traced(X: ArrayLike, y: ArrayLike, family: AbstractFamily, **options: Any) -> Fit:
    """`fit` as it behaves under a transform, even on concrete data: it never raises for a value."""
    problem = resolve(X, y, family, **options)
    placement = place(problem, problem, None)._replace(origin=Origin.TRACED)
    problem = in_row_space(problem)
    return Fit.of(estimate_one(cast(problem, placement), problem, placement), problem)


def fit_many(
    X: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    family: AbstractFamily,
    *,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance | None = "expected",
    cluster: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | tuple[ArrayLike, ...] | None = None,
    diagnose: bool = False,
    dtype: DTypeLike | None = None,
    in_axes: InAxes | None = None,
    chunk_size: int | None = None,
    devices: Devices = None,
    progress: bool | None = None,
) -> Fit:
    """Fit many models at once. Model i of the result equals its own `fit`.

    The arguments are those of `fit`. Each array, and each parameter of a built-in family or
    penalty, is shared or has one more leading axis, that of the models. A model with invalid data
    is `INVALID` and leaves the others alone; only a bad shared argument raises. An array with that
    axis may be anything sliceable, such as a memory map, and is read a chunk at a time.

        fits = jg.fit_many(X, counts, jg.NegativeBinomial(alphas), offset=np.log(size_factors))

    Args:
        in_axes: the axis of models by argument, or None for shared, where the shapes leave it open
            or it is not the first: `{"y": 1}`, `{"family": 0}`, `{"penalty": {"factors": None}}`.
        chunk_size: how many models are fitted together. Working memory follows it.
        devices: JAX devices, or how many, among which to divide each chunk. They may be those of
            several processes, each of which makes the same call and gets every result.
        progress: whether to show a progress bar; by default only in a run of over ten seconds.
    """
    batch = resolve_batch(
        X,
        y,
        family,
        link=link,
        offset=offset,
        weights=weights,
        frequency=frequency,
        dispersion=dispersion,
        cov=cov,
        cluster=cluster,
        penalty=penalty,
        solver=solver,
        start=start,
        diagnose=diagnose,
        in_axes=in_axes,
    )
    return fit_batch(batch, dtype, chunk_size, progress, devices=devices)


def fit_batch(
    batch: Batch[Problem],
    dtype: DTypeLike | None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    warn: bool = True,
    devices: Devices = None,
) -> Fit:
    """Fit a resolved batch."""
    check_count("chunk_size", chunk_size)
    if batch.size == 0:
        raise ValueError("The batch has no models: an argument's first axis has length 0.")
    one = batch.one()
    try:
        placement = place(batch.packed.unpack(), one, dtype)
    except ValueError as error:
        raise ValueError(
            f"{error} (In a batch of {batch.size}, with the models' axis left out; it comes first.)"
        ) from None

    mesh = mesh_for_batch(devices, placement)
    with running(placement, *batch.packed.leaves):
        estimates = estimate_batch(batch, placement, mesh, chunk_size, progress)
    return batch_result(estimates, batch, placement, warn)


def batch_result(
    estimates: Estimates, batch: Batch[Problem], placement: Placement, warn: bool
) -> Fit:
    """A batch's estimates as the user gets them."""
    with running(placement):
        fits = Fit.of(estimates, _with_parameters_by_model(batch, placement))
    told = warn and not placement.traced
    if failed := told and np.count_nonzero(jax.device_get(estimates.status)):
        warn_user(
            f"{failed} of {batch.size} fits did not end CONVERGED; see `status`.\n{fits.message}"
        )
    return delivered(fits, placement, *batch.packed.leaves)


def _with_parameters_by_model(batch: Batch[Problem], placement: Placement) -> Problem:
    """The problem with the models' axis on every parameter of its family, link and penalty."""
    problem, flags = batch.packed.unpack(), batch.flags()

    def spread(leaf: ArrayLike, own: bool) -> ArrayLike:
        if not is_numeric(leaf) or own:
            return leaf
        xp = jnp if placement.traced else namespace(leaf)
        return xp.broadcast_to(leaf, (batch.size, *np.shape(leaf)))

    parts = ("family", "link", "penalty")
    return problem._replace(
        **{k: jax.tree.map(spread, getattr(problem, k), getattr(flags, k)) for k in parts}
    )
