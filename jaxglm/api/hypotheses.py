"""The result of a test, and the adjustment of many."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxglm.api.arrays import as_numbers, concrete, exp
from jaxglm.inference.multiple import METHODS, adjusted
from jaxglm.inference.tails import log_upper_tail
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.precision import numpy_in_numpy_out


class Test(eqx.Module):
    """One test, or one for each model of a batch. Where there is none, its numbers are NaN."""

    statistic: Float[Array, "*models"]
    """χ², or F where `df_denominator` is given."""
    df: Float[Array, "*models"]
    df_denominator: Float[Array, "*models"] | None
    log_pvalues: Float[Array, "*models"]
    estimate: Float[Array, "*models q"] | None = None
    """What was tested, if it has an estimate: a contrast, or a dispersion."""
    stderr: Float[Array, "*models q"] | None = None

    __test__ = False  # for pytest, which would collect it from a user's test module

    @property
    def pvalues(self) -> Float[Array, "*models"]:
        return exp(self.log_pvalues)

    def __repr__(self) -> str:
        shown: dict[str, Any] = {k: v for k, v in vars(self).items() if v is not None}
        shown = {k.removeprefix("log_"): self.pvalues if "pv" in k else v for k, v in shown.items()}
        return f"Test({', '.join(f'{name}={value}' for name, value in shown.items())})"


def test_of(chi_square: Array, df: Array, df_denominator: Array | None, **more: Array) -> Test:
    """The test of a χ² statistic, which is turned into an F if there is a denominator."""
    known = ~jnp.isnan(chi_square) & (df > 0)
    statistic = jnp.where(known, chi_square, 1)
    if df_denominator is not None:
        statistic /= jnp.where(known, df, 1)
    log = log_upper_tail(statistic, df, df_denominator)
    statistic, log = (jnp.where(known, a, jnp.nan) for a in (statistic, log))
    return Test(statistic, df, df_denominator, log, **more)


def adjust_pvalues(
    pvalues: ArrayLike, method: Literal["BH", "BY", "holm", "bonferroni"] = "BH", axis: int = 0
) -> Array:
    """p-values adjusted for their number along `axis`, as by R's `p.adjust`. NaN is not counted.

    "BH" and "BY" bound the false discovery rate, and the others the chance of any false one.

        hits = jg.adjust_pvalues(fits.pvalues[:, 1]) < 0.05
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
    values = as_numbers("pvalues", pvalues)
    if (known := concrete(values)) is not None and np.any((known < 0) | (known > 1)):
        raise ValueError("pvalues must lie between 0 and 1.")
    if not values.size or not values.ndim:
        return values
    return numpy_in_numpy_out(lambda p: _adjusted(p * 1.0, method, axis))(values)


_adjusted = jit(
    lambda p, method, axis: jnp.moveaxis(adjusted(jnp.moveaxis(p, axis, -1), method), -1, axis),
    static_argnums=(1, 2),
)
