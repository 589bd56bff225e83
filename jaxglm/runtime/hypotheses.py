"""Tests as users ask for them: a contrast, a table of estimates, and adjusted p-values."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxglm.inference.hypotheses import Test, Values, wald_intervals, wald_log_pvalues
from jaxglm.inference.multiple import METHODS, adjusted
from jaxglm.inference.predictions import Predictor
from jaxglm.numerics.compiling import filter_jit, jit
from jaxglm.numerics.precision import exp, numpy_in_numpy_out, over_axes
from jaxglm.numerics.sizes import rounded_up
from jaxglm.runtime.arrays import as_numbers, concrete, tail_of


def wald_table(
    estimate: Values, stderr: Values, df: Values | None, level: float, name: str
) -> dict[str, Values]:
    """The columns of a table of estimates, with their tests and intervals. `df` broadcasts."""
    low, high = wald_intervals(estimate, stderr, df, tail_of(level))
    with np.errstate(all="ignore"):
        statistic, pvalue = estimate / stderr, exp(wald_log_pvalues(estimate, stderr, df))
    tests = {"stderr": stderr, "statistic": statistic, "pvalue": pvalue}
    return {name: estimate, **tests, "low": low, "high": high}


def wald_test(predictor: Predictor, aliased: Array, contrast: ArrayLike, value: ArrayLike) -> Test:
    """`Fit.wald`."""
    L, target = as_numbers("contrast", contrast), as_numbers("value", value)
    layout, size = predictor.layout, predictor.coef.shape[-1]
    if layout and layout.predictor and not layout.widths and L.ndim > 1 and L.shape[-1] != size:
        L = layout.flat(L)
    size -= sum((layout and layout.added) or ())
    if L.ndim not in (1, 2) or L.shape[-1] != size or target.shape not in ((), L.shape[:-1]):
        raise ValueError(
            f"contrast must have shape ({size},) or (hypotheses, {size}), and value one "
            f"number for each hypothesis; got {np.shape(contrast)} and {target.shape}."
        )
    return _wald(predictor, aliased, layout.with_added(L) if layout else L, target)


@numpy_in_numpy_out
@jit
def _wald(predictor: Predictor, aliased: Array, L: Array, value: Array) -> Test:
    return over_axes(lambda one, a: one.wald(a, L, value), aliased.ndim - 1)(predictor, aliased)


@numpy_in_numpy_out
@jit
def linear_functions(
    predictor: Predictor, L: ArrayLike, offset: ArrayLike | None = None
) -> tuple[Array, Array, Array]:
    """`Predictor.linear_functions`."""
    return predictor.linear_functions(
        jnp.asarray(L), None if offset is None else jnp.asarray(offset)
    )


def adjust_pvalues(
    pvalues: ArrayLike, method: Literal["BH", "BY", "holm", "bonferroni"] = "BH", axis: int = 0
) -> Array:
    """p-values adjusted for their number along `axis`, as by R's `p.adjust`. NaN is not counted.

    "BH" and "BY" bound the false discovery rate, and the others the family-wise error rate.

        hits = jg.adjust_pvalues(fits.pvalues[:, 1]) < 0.05
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
    values = as_numbers("pvalues", pvalues)
    if (known := concrete(values)) is not None and np.any((known < 0) | (known > 1)):
        raise ValueError("pvalues must lie between 0 and 1.")
    if not values.size or not values.ndim:
        return values
    if isinstance(values, Array):
        return _adjusted(values, method, int(axis))
    # NaN is not counted, so more of them let tables of many lengths share a program.
    rows = np.moveaxis(values, axis, 0)
    shape = (max(rounded_up(len(rows)), 256), *rows.shape[1:])
    longer = np.full(shape, np.nan, np.result_type(rows, 1.0))
    longer[: len(rows)] = rows
    return np.moveaxis(_adjusted(longer, method, 0)[: len(rows)], 0, axis)  # pyright: ignore[reportReturnType]


@numpy_in_numpy_out
@filter_jit
def _adjusted(p: Array, method: str, axis: int) -> Array:
    return jnp.moveaxis(adjusted(jnp.moveaxis(p * 1.0, axis, -1), method), -1, axis)
