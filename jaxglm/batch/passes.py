"""A batch of concrete data, fitted in up to three passes so that a hard model delays no easy one.

The first pass leaves a chunk once most of it is done. The second gives those that were merely slow
their time, in the same program. The third diagnoses the rest, and compiles only if there are any.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from tqdm.auto import tqdm

from jaxglm.api.arguments import cast
from jaxglm.api.arrays import Placement
from jaxglm.api.failures import find_faults, raise_first
from jaxglm.api.single import find_basis
from jaxglm.batch.axes import Batch
from jaxglm.batch.engine import MODELS, default_chunk_size, over_models, run_chunks, thread_count
from jaxglm.models.diagnosis import diagnose
from jaxglm.models.glm import attempt
from jaxglm.models.problem import Estimates, Problem
from jaxglm.models.status import Status
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.packing import Packed
from jaxglm.solvers.objective import Crowd


@partial(jax.jit, static_argnums=1)
def _attempt(
    packed: Packed[Problem], varies: tuple[bool, ...], basis: Basis | None, hurry: Any
) -> PyTree:
    return over_models(
        lambda one: attempt(one.unpack(), basis, crowd=Crowd(MODELS, hurry))[:2], packed, varies
    )


@partial(jax.jit, static_argnums=1)
def _diagnose(packed: Packed[Problem], varies: tuple[bool, ...]) -> PyTree:
    return over_models(lambda one: (diagnose(one.unpack()), False), packed, varies)


def fit_in_passes(
    batch: Batch, placement: Placement, chunk_size: int | None, progress: bool | None
) -> Estimates:
    """Every model's estimates, as NumPy. Raises for a fault that all the models share."""
    problem = batch.packed.unpack()
    shared_design = batch.shares("X", "penalty") and (
        batch.shares("weights", "frequency") or not problem.matrix_free
    )
    # What is shared is converted and sent once; the rest stays as it is until its chunk is due.
    first = cast(batch.take(0).unpack(), placement)
    sent = (
        a if own else jax.device_put(b)
        for a, b, own in zip(batch.packed.leaves, first.leaves, batch.varies, strict=True)
    )
    batch = batch._replace(packed=batch.packed.holding(sent))
    basis = (
        find_basis(_with_common_rows(batch, first, np.any).unpack().design, problem.matrix_free)
        if shared_design
        else None
    )

    def take(index: Any) -> Packed[Problem]:
        return first.holding(
            a.astype(b.dtype, copy=False) if own else a
            for a, b, own in zip(batch.take(index).leaves, first.leaves, batch.varies, strict=True)
        )

    results: list[Any] = []

    def deliver(models: np.ndarray, found: PyTree) -> None:
        if not results:
            results.extend(
                jax.tree.map(lambda a: np.empty((batch.size, *a.shape[1:]), a.dtype), found)
            )
        jax.tree.map(lambda whole, part: whole.__setitem__(models, part), tuple(results), found)
        if np.all(found[0].status == Status.INVALID) and models[0] == 0:
            _raise_if_shared(batch, first)
        bar.update(
            len(models) if last else np.count_nonzero(found[0].status != Status.NOT_CONVERGED)
        )

    def run(kernel: Callable[[Any], PyTree], models: np.ndarray, size: int) -> None:
        run_chunks(kernel, models, size, placement.dtype, threads, deliver)

    threads, last = thread_count(problem), False
    enough = 1 << (batch.size - 1).bit_length()
    size = min(chunk_size or default_chunk_size(problem, shared_design), enough)
    with tqdm(
        total=batch.size, unit="fit", disable=progress is False, delay=0 if progress else 5
    ) as bar:
        run(
            lambda index: _attempt(
                take(index), batch.varies, basis, np.bool_(not problem.matrix_free)
            ),
            np.arange(batch.size),
            size,
        )
        found, promising = results
        run(
            lambda index: _attempt(take(index), batch.varies, basis, np.False_),
            np.flatnonzero(promising),
            size,
        )
        unproved, last = np.flatnonzero(found.status == Status.NOT_CONVERGED), True
        if problem.matrix_free:
            bar.update(len(unproved))
        else:
            run(
                lambda index: _diagnose(take(index), batch.varies),
                unproved,
                min(size, max(default_chunk_size(problem, False) // 4, 1)),
            )
    return found


def _with_common_rows(
    batch: Batch, first: Packed[Problem], combine: Callable[..., np.ndarray]
) -> Packed[Problem]:
    """The first model, on the rows that any model uses, or that all do."""
    whole, one = batch.packed.unpack(), first.unpack()
    changes = {}
    for name in ("weights", "frequency"):
        if not batch.shares(name):
            changes[name] = combine(np.asarray(getattr(whole, name)), axis=0).astype(one.X.dtype)
    return Packed.of(one._replace(**changes))


def _raise_if_shared(batch: Batch, first: Packed[Problem]) -> None:
    common = _with_common_rows(batch, first, np.all)
    needs = {"rows": ("weights", "frequency"), "y": ("y", "family")}
    faults = {
        name: bad
        for name, bad in find_faults(common).items()
        if batch.shares(*needs.get(name, (name,)))
    }
    raise_first(common.unpack(), faults)
