"""`fit_many`: a batch of models."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.fitting import differentiable_fit
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import evaluating
from jaxglm.penalties.shrinkage import Penalty
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, place, resolve
from jaxglm.runtime.arrays import Origin
from jaxglm.runtime.axes import Batch, checked_axes, find_axes
from jaxglm.runtime.devices import Devices, home_of, mesh_of_models, on_each
from jaxglm.runtime.engine import default_chunk_size, filled, scan_chunks
from jaxglm.runtime.failures import FitWarning
from jaxglm.runtime.memory import refuse_if_too_large
from jaxglm.runtime.passes import fit_in_passes
from jaxglm.solvers.objective import AbstractSolver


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
    return fit_batch(locals(), dtype, in_axes, chunk_size, progress)


def fit_batch(
    arguments: Mapping[str, Any],
    dtype: DTypeLike | None = None,
    in_axes: Mapping[str, Any] | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    warn: bool = True,
) -> Fit:
    """`fit_many`, of whatever `resolve` takes."""
    if chunk_size is not None and not (isinstance(chunk_size, int | np.integer) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer; got {chunk_size!r}.")
    batch = find_axes(resolve(arguments, checked_axes(in_axes)), in_axes or {})
    return fit_axes(batch, dtype, chunk_size, progress, warn, arguments.get("devices"))


def fit_axes(
    batch: Batch,
    dtype: DTypeLike | None,
    chunk_size: int | None,
    progress: bool | None,
    warn: bool,
    devices: Devices = None,
) -> Fit:
    """Fit a batch whose axes are known."""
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
        found = _traced(cast(problem, placement), batch.varies, int(chunk_size), mesh)
        return _assemble(found, batch, jnp)

    with evaluating(placement.dtype):
        result = _assemble(fit_in_passes(batch, placement, chunk_size, progress, mesh), batch, np)
        failed = int(np.sum(np.asarray(result.status) != 0))
        message = result.message if failed else ""
        if placement.origin == Origin.DEVICE:
            result = jax.device_put(result, home_of(*batch.packed.leaves))
    if failed and warn:
        warnings.warn(
            f"{failed} of {batch.size} fits did not end CONVERGED; see `status`.\n{message}",
            FitWarning,
            stacklevel=4,
        )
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
def _traced(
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
