"""`fit` and `fit_many`: one model, or a batch of them."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.fitting import attempt, diagnose, differentiable_fit
from jaxglm.numerics.compiling import host_jit, jit
from jaxglm.numerics.packing import Joined, Packed, floats_as
from jaxglm.numerics.precision import evaluating, host_dtype
from jaxglm.penalties.shrinkage import Penalty
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, place, resolve
from jaxglm.runtime.arrays import Origin, Placement, as_numpy
from jaxglm.runtime.axes import Batch, resolve_batch
from jaxglm.runtime.devices import (
    Devices,
    home_of,
    mesh_of_models,
    mesh_of_rows,
    on_each,
    with_rows_split,
)
from jaxglm.runtime.engine import default_chunk_size, filled, scan_chunks
from jaxglm.runtime.failures import find_faults, raise_first, warn_user
from jaxglm.runtime.memory import refuse_if_too_large
from jaxglm.runtime.padding import padded, trimmed
from jaxglm.runtime.passes import fit_in_passes
from jaxglm.runtime.streamed.choice import is_streamed
from jaxglm.solvers.objective import AbstractSolver

_traced = jit(differentiable_fit)


@partial(host_jit, static_argnums=1)
def _attempt(packed: Packed[Problem], joined: bool) -> Any:
    found = attempt(packed.unpack()).estimates
    return Joined.of(found) if joined else found


@host_jit
def _diagnose(packed: Packed[Problem]) -> Estimates:
    return diagnose(packed.unpack())


def fit(
    X: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    family: Family,
    *,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance | None = "expected",
    cluster: ArrayLike | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | tuple[ArrayLike, ...] | None = None,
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
        family: a `Family`.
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
        penalty: a `Ridge`, an `ElasticNet` or `Firth()`.
        solver: `Newton` (the default), `IRLS` or `Optax`.
        start: coefficients to start from, if they are feasible and beat the default start.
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
    )
    return fit_problem(problem, dtype, devices=devices)


def fit_problem(
    problem: Problem, dtype: DTypeLike | None, warn: bool = True, devices: Devices = None
) -> Fit:
    """Fit a resolved problem, for a public function that a user has called."""
    placement, mesh = place(problem, problem, dtype), mesh_of_rows(devices)
    refuse_if_too_large(problem, 1, placement.dtype)
    streamed = mesh is None and is_streamed(problem, placement)
    if placement.origin == Origin.TRACED:
        if mesh is not None:
            raise ValueError("Under a JAX transform, shard X and y yourself in place of devices=.")
        return Fit.of(_traced(cast(problem, placement)), problem)

    on_host = placement.origin == Origin.HOST

    def whole() -> Packed[Problem]:
        if mesh is not None:
            return cast(with_rows_split(problem, placement, mesh), placement)
        return cast(padded(problem) if on_host else problem, placement)

    with evaluating(placement.dtype), nullcontext() if mesh is None else jax.set_mesh(mesh):
        if streamed:
            # SciPy's sparse matrices are slow to import.
            from jaxglm.runtime.streamed.fit import fit_streamed

            found = fit_streamed(problem, placement)
        else:
            found = _fit_whole(whole(), problem, placement)
    result = Fit.of(trimmed(found, problem) if on_host else found, problem)
    if warn and int(found.status) != Status.CONVERGED:
        warn_user(f"The fit ended {result.message}")
    return result


def _fit_whole(packed: Packed[Problem], problem: Problem, placement: Placement) -> Estimates:
    on_host = placement.origin == Origin.HOST
    found = _attempt(packed, on_host)
    found = found.on_host() if on_host else found
    status = int(found.status)
    if status == Status.INVALID:
        raise_first(problem, placement.dtype, find_faults(packed))
    if status == Status.CONVERGED or problem.matrix_free:
        return found
    with jax.enable_x64(host_dtype() == np.float64):
        found = _diagnose(packed)
        return as_numpy(found) if on_host else floats_as(placement.dtype, found)


def fit_as_traced(X: Any, y: Any, family: Family, **options: Any) -> Fit:
    """`fit` as it behaves under a transform, even on concrete data: it never raises for a value."""
    problem = resolve(X, y, family, **options)
    return Fit.of(_traced(cast(problem, place(problem, problem, None))), problem)


def fit_many(
    X: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    family: Family,
    *,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance | None = "expected",
    cluster: ArrayLike | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | tuple[ArrayLike, ...] | None = None,
    dtype: DTypeLike | None = None,
    in_axes: Mapping[str, Any] | None = None,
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
        in_axes=in_axes,
    )
    return fit_batch(batch, dtype, chunk_size, progress, devices=devices)


def fit_batch(
    batch: Batch,
    dtype: DTypeLike | None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    warn: bool = True,
    devices: Devices = None,
) -> Fit:
    """Fit a resolved batch."""
    if chunk_size is not None and not (isinstance(chunk_size, int | np.integer) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer; got {chunk_size!r}.")
    if batch.size == 0:
        raise ValueError("The batch has no models: an argument's first axis has length 0.")
    problem = batch.packed.unpack()
    one = batch.one()
    try:
        placement = place(problem, one, dtype)
    except ValueError as error:
        raise ValueError(
            f"{error} (In a batch of {batch.size}, with the models' axis left out; it comes first.)"
        ) from None

    mesh = mesh_of_models(devices)
    refuse_if_too_large(one, batch.size, placement.dtype)
    if placement.origin == Origin.TRACED:
        if mesh is not None and not jax.sharding.get_abstract_mesh().empty:
            raise ValueError("Under both a mesh and a JAX transform, shard y in place of devices=.")
        chunk_size = chunk_size or default_chunk_size(
            one, batch.shares("X", "weights", "frequency", "penalty")
        )
        found = _traced_many(cast(problem, placement), batch.varies, int(chunk_size), mesh)
        return _assemble(found, batch, jnp)

    with evaluating(placement.dtype):
        result = _assemble(fit_in_passes(batch, placement, chunk_size, progress, mesh), batch, np)
        failed = int(np.sum(np.asarray(result.status) != 0))
        message = result.message if failed else ""
        if placement.origin == Origin.DEVICE:
            result = jax.device_put(result, home_of(*batch.packed.leaves))
    if failed and warn:
        warn_user(f"{failed} of {batch.size} fits did not end CONVERGED; see `status`.\n{message}")
    return result


def _assemble(found: Estimates, batch: Batch, xp: Any) -> Fit:
    """A `Fit` in which the parameters of the family and the link have the models' axis too."""
    problem, varies = (
        batch.packed.unpack(),
        batch.packed.holding(map(np.bool_, batch.varies)).unpack(),
    )
    parts = (problem.family, problem.link, problem.penalty)
    flags = Packed.of((varies.family, varies.link, varies.penalty)).leaves
    leaves = (
        leaf if own else xp.broadcast_to(leaf, (batch.size, *np.shape(leaf)))
        for leaf, own in zip(Packed.of(parts).leaves, flags, strict=True)
    )
    family, link, penalty = Packed.of(parts).holding(leaves).unpack()
    return Fit.of(found, problem._replace(family=family, link=link, penalty=penalty))


@partial(jit, static_argnums=(1, 2, 3))
def _traced_many(
    packed: Packed[Problem], varies: tuple[bool, ...], chunk_size: int, mesh: Mesh | None
) -> Estimates:
    def chunks(packed: Packed[Problem]) -> Estimates:
        return scan_chunks(differentiable_fit, packed, varies, chunk_size)

    if mesh is None:
        return chunks(packed)
    size = len(packed.leaves[varies.index(True)])
    leaves = (
        filled(a, -size % mesh.size) if own else a
        for a, own in zip(packed.leaves, varies, strict=True)
    )
    return jax.tree.map(lambda a: a[:size], on_each(mesh, chunks, varies)(packed.holding(leaves)))
