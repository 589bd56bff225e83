"""Diagnostics that need a fit's data, which the `Fit` does not keep and the user gives again."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.report import Estimates
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import holds_tracer
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, in_memory, place, resolve
from jaxglm.runtime.arrays import Origin, concrete
from jaxglm.runtime.axes import Batch, find_axes
from jaxglm.runtime.chunks import default_chunk_size
from jaxglm.runtime.driver import run_one, run_whole, running
from jaxglm.runtime.padding import fit_shape, padded
from jaxglm.runtime.streamed.choice import is_coded

Designs = ArrayLike | tuple[ArrayLike, ...]


class Data(NamedTuple):
    """The arrays that a model was fitted to, as the user gives them."""

    X: Designs
    y: ArrayLike
    offset: ArrayLike | None
    weights: ArrayLike | None
    frequency: ArrayLike | None


def check_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"fit must be the result of jaxglm.fit or fit_many; got {type(fit).__name__}."
        )
    if fit.status.ndim > 1:
        raise ValueError("This Fit has two axes of models: index it, or use jax.vmap.")


def revisit(
    kernel: Callable[..., PyTree],
    fit: Fit,
    data: Data,
    *shared: object,
    each: PyTree = None,
    by_row: bool = False,
    pad: bool = True,
    reads: Literal["eta", "information", "X"] = "X",
) -> PyTree:
    """`kernel(fitted, *shared)` for each model, where `data` holds the rows of its fit.

    `each` has a value for every model, and is then the kernel's last argument. With `by_row` the
    results have a value for each row. `pad` lets rows be added. A sparse X is made dense only for a
    kernel that `reads` it. On concrete data it raises unless the rows give the fit's statistics.
    """
    many, parts = fit.status.ndim == 1, {"family": 0, "link": 0, "penalty": 0}
    given: dict[str, PyTree] = data._asdict() | dict(zip(parts, fit._parts.unpack(), strict=True))
    # A number only scales the loss, but a matrix that is estimated changes it.
    given["dispersion"] = "pearson" if fit.dispersion.ndim > fit.status.ndim else 1.0
    problem = resolve(**given, start=fit.coef, in_axes=parts if many else None)
    problem = problem._replace(start=fit._whole("coef"))
    batch = find_axes(problem, parts).in_memory() if many else None
    one = problem if batch is None else batch.one()
    placement, own = place(problem, one, fit.deviance.dtype), Packed.of((fit._as_fitted(), each))
    if holds_tracer((own, shared)):
        placement = placement._replace(origin=Origin.TRACED)
    on_host, call = placement.origin == Origin.HOST, (kernel, *shared)

    with running(placement):
        # A separated fit's information needs a basis without the rows that it has left behind.
        coded = reads != "X" and is_coded(one, placement, True) and not many
        if coded and (reads == "eta" or fit.converged):
            from jaxglm.runtime.sparse import with_design

            problem = with_design(problem, reads == "information")
        elif not many:
            problem = in_memory(problem)
        small = pad and on_host and not many
        rows = padded(problem, fit_shape(problem) if small else None, keep_columns=True)
        model = Packed.of((cast(rows, placement), own))
        if batch is None:
            results, matches = run_one(_at_estimates, model, placement, *call)
        else:
            models = Batch(model, (*batch.varies, *[True] * len(own.leaves)))
            size = default_chunk_size(one, False)
            results, matches = run_whole(_at_estimates, models, call, size)
    if not placement.traced and (known := concrete(matches)) is not None and not known.all():
        raise ValueError(
            "These rows are not those of the fit: give the X, y, offset, weights and frequency "
            "that it was given."
        )
    rows = slice(one.X.shape[0]) if small and by_row else ()
    return jax.tree.map(lambda a: np.array(a)[rows], results) if on_host else results


def _at_estimates(
    model: tuple[Packed[Problem], Packed[tuple[Estimates, PyTree]]],
    kernel: Callable[..., PyTree],
    *shared: object,
) -> tuple[PyTree, Array]:
    """The kernel's results, and whether the rows reproduce the fit's statistics."""
    estimates, each = model[1].unpack()
    fitted = Fitted.of(model[0].unpack(), estimates)
    results = kernel(fitted, *shared, *([] if each is None else [each]))
    valid = fitted.model.valid
    return jax.tree.map(lambda a: jnp.where(valid, a, jnp.nan), results), fitted.matches()
