"""The result of a test, and the adjustment of many."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxglm.inference.multiple import METHODS, adjusted
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.numerics.tails import critical_value, log_two_sided, log_upper_tail
from jaxglm.runtime.arrays import as_numbers, concrete, exp, tail_of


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


def wald_table(estimate: Any, stderr: Any, df: Any, level: float, name: str) -> dict[str, Any]:
    """The columns of a table of estimates, with their tests and intervals. `df` broadcasts."""
    low, high = wald_intervals(estimate, stderr, df, tail_of(level))
    with np.errstate(all="ignore"):
        tests = {
            "statistic": estimate / stderr,
            "pvalue": exp(wald_log_pvalues(estimate, stderr, df)),
        }
    return {name: estimate, "stderr": stderr, **tests, "low": low, "high": high}


@numpy_in_numpy_out
@jit
def wald_log_pvalues(coef: Array, stderr: Array, df: Array | None) -> Array:
    good = stderr > 0
    statistic = jnp.where(good, coef, 0) / jnp.where(good, stderr, 1)
    return log_two_sided(jnp.where(good, statistic, jnp.nan), df)


@numpy_in_numpy_out
@jit
def wald_intervals(
    coef: Array, stderr: Array, df: Array | None, tail: Array
) -> tuple[Array, Array]:
    known = ~jnp.isnan(stderr)
    critical = critical_value(jnp.asarray(tail, coef.dtype), df)
    half = jnp.where(known, critical, 0) * jnp.where(known, stderr, 0)
    return jnp.where(known, coef - half, jnp.nan), jnp.where(known, coef + half, jnp.nan)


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
