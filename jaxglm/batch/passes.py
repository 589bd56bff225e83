"""A batch of concrete data, fitted in up to three passes so that a hard model delays no easy one.

The first pass leaves a chunk once most of it is done. The second gives those that were merely slow
their time, in the same program. The third diagnoses the rest, and compiles only if there are any.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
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
from jaxglm.batch.engine import (
    MODELS,
    default_chunk_size,
    in_this_context,
    over_models,
    run_chunks,
    thread_count,
)
from jaxglm.models.design import Design
from jaxglm.models.diagnosis import diagnose
from jaxglm.models.glm import attempt
from jaxglm.models.problem import Estimates, Problem
from jaxglm.models.status import Status
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.packing import Packed
from jaxglm.solvers.objective import Crowd

_PATIENCE = 10  # seconds before a progress bar appears unasked: longer than compiling takes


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
    problem, varies = batch.packed.unpack(), batch.varies
    first = cast(batch.take(0).unpack(), placement)
    take = _chunk_reader(batch, first)
    shared = batch.shares("X", "penalty") and (
        batch.shares("weights", "frequency") or not problem.matrix_free
    )
    size = min(
        int(chunk_size or default_chunk_size(problem, shared)), 1 << (batch.size - 1).bit_length()
    )
    basis = None
    if shared:
        design = _with_common_rows(batch, first, np.any).unpack().design
        basis = _shared_basis(
            design,
            problem.matrix_free,
            take(slice(size)) if batch.size >= 8 * size else None,
            varies,
        )

    results: list[Any] = []

    def store(chunk: np.ndarray, found: PyTree) -> None:
        if not results:
            results.extend(
                jax.tree.map(lambda a: np.empty((batch.size, *a.shape[1:]), a.dtype), found)
            )
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            whole[chunk] = part

    def run(kernel: Callable[[Any], PyTree], models: np.ndarray, size: int, final: bool) -> None:
        with closing(run_chunks(kernel, models, size, thread_count(problem))) as chunks:
            for chunk, found in chunks:
                store(chunk, found)
                bar.update(
                    len(chunk) if final else int(np.sum(found[0].status != Status.NOT_CONVERGED))
                )

    # Without a p × p matrix there is no diagnosis, and so only one pass.
    single = problem.matrix_free
    with tqdm(
        total=batch.size, unit="fit", disable=progress is False, delay=0 if progress else _PATIENCE
    ) as bar:
        run(
            lambda index: _attempt(take(index), varies, basis, np.bool_(not single)),
            np.arange(batch.size),
            size,
            single,
        )
        found, promising = results
        if np.all(found.status == Status.INVALID):
            _raise_if_shared(batch, first)
        if not single:
            run(
                lambda index: _attempt(take(index), varies, basis, np.False_),
                np.flatnonzero(promising),
                size,
                False,
            )
            size = min(size, max(default_chunk_size(problem, False) // 2, 1))
            run(
                lambda index: _diagnose(take(index), varies),
                np.flatnonzero(found.status == Status.NOT_CONVERGED),
                size,
                True,
            )
    return found


def _chunk_reader(batch: Batch, first: Packed[Problem]) -> Callable[[Any], Packed[Problem]]:
    """What is shared is converted and sent once; the rest stays as it is until its chunk is due."""
    leaves = [
        (whole, one.dtype) if own else (jax.device_put(one), None)
        for whole, one, own in zip(batch.packed.leaves, first.leaves, batch.varies, strict=True)
    ]

    def take(index: Any) -> Packed[Problem]:
        with np.errstate(over="ignore"):
            return first.holding(
                [a if dtype is None else a[index].astype(dtype, copy=False) for a, dtype in leaves]
            )

    return take


def _shared_basis(
    design: Design, matrix_free: bool, chunk: Packed[Problem] | None, varies: tuple[bool, ...]
) -> Basis:
    """The basis. Given a chunk, its program compiles meanwhile, which shortens a first call."""
    if chunk is None:
        return find_basis(design, matrix_free)
    like = find_basis.eval_shape(design, matrix_free)
    with ThreadPoolExecutor(1) as pool:
        basis = pool.submit(in_this_context(find_basis), design, matrix_free)
        _attempt.lower(chunk, varies, like, np.True_).compile()
        return basis.result()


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
    needs = {"rows": ("weights", "frequency")}
    faults = {
        name: bad
        for name, bad in find_faults(common).items()
        if batch.shares(*needs.get(name, (name,)))
    }
    raise_first(common.unpack(), common.unpack().X.dtype, faults)
