"""Going back to the rows of a fit, or of each fit in a batch, which does not keep them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import evaluating
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, place, resolve
from jaxglm.runtime.arrays import Origin, concrete
from jaxglm.runtime.axes import find_axes
from jaxglm.runtime.engine import default_chunk_size, scan_chunks
from jaxglm.runtime.padding import padded


class Data(NamedTuple):
    """The arrays that a model was fitted to, as the user gives them."""

    X: ArrayLike
    y: ArrayLike
    offset: ArrayLike | None
    weights: ArrayLike | None
    frequency: ArrayLike | None


def revisit(
    kernel: Callable[..., PyTree],
    fit: Fit,
    data: Data,
    *shared: Any,
    each: PyTree = None,
    by_row: bool = False,
    pad: bool = True,
) -> PyTree:
    """`kernel(fitted, *shared)` for each model, where `data` holds the rows of its fit.

    `each` has a value for every model, and is then the kernel's last argument. With `by_row` the
    results have a value for each row. `pad` lets rows be added. On concrete data it raises unless
    the rows give the statistics that the fit holds.
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            f"fit must be the result of jaxglm.fit or fit_many; got {type(fit).__name__}."
        )
    if fit.status.ndim > 1:
        raise ValueError("This Fit has two axes of models: index it, or use jax.vmap.")
    many, parts = fit.status.ndim == 1, {"family": 0, "link": 0, "penalty": 0}
    given = data._asdict() | {name: getattr(fit, name) for name in parts}
    problem = resolve(**given, dispersion=1.0, start=fit.coef, in_axes=parts if many else None)
    batch = find_axes(problem, parts) if many else None
    placement = place(problem, problem if batch is None else batch.one(), fit.deviance.dtype)
    tail = Packed.of((kernel, shared)), Packed.of((fit._as_fitted(), each))

    if any(isinstance(a, jax.core.Tracer) for part in tail for a in part.leaves):
        placement = placement._replace(origin=Origin.TRACED)
    rows, small = problem.X.shape[-2], pad and not many and placement.origin == Origin.HOST

    def run() -> PyTree:
        packed = Packed.of((cast(padded(problem, True) if small else problem, placement), *tail))
        if batch is None:
            return _one(packed)
        varies = (*batch.varies, *[False] * len(tail[0].leaves), *[True] * len(tail[1].leaves))
        return _many(packed, varies, default_chunk_size(batch.one(), False))

    if placement.origin == Origin.TRACED:
        return run()[0]
    with evaluating(placement.dtype):
        found, matches = run()
    if (matches := concrete(matches)) is not None and not matches.all():
        raise ValueError(
            "These rows are not those of the fit: give the X, y, offset, weights and frequency "
            "that it was given."
        )
    if placement.origin != Origin.HOST:
        return found
    return jax.tree.map(lambda a: np.array(a)[slice(rows) if small and by_row else ()], found)


def _apply(packed: Packed[Any]) -> PyTree:
    problem: Problem
    estimates: Estimates
    problem, (kernel, shared), (estimates, each) = (part.unpack() for part in packed.unpack())
    fitted = Fitted.of(problem, estimates)
    found = kernel(fitted, *shared, *([] if each is None else [each]))
    return jax.tree.map(
        lambda a: jnp.where(fitted.model.valid, a, jnp.nan), found
    ), fitted.matches()


_one = jit(_apply)


@partial(jit, static_argnums=(1, 2))
def _many(packed: Packed[Any], varies: tuple[bool, ...], chunk_size: int) -> PyTree:
    return scan_chunks(_apply, packed, varies, chunk_size)
