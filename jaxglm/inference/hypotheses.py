"""The result of a test, and the Wald test and interval of each coefficient."""

from statistics import NormalDist

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxglm.numerics.compiling import jit, permissive, unchecked
from jaxglm.numerics.precision import exp, holds_jax, numpy_in_numpy_out
from jaxglm.numerics.sizes import in_blocks
from jaxglm.numerics.tails import critical_value, log_two_sided, log_upper_tail

Values = np.ndarray | Array
_MANY = 2**16  # tests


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
        return jax.tree.map(exp, self.log_pvalues)

    def __repr__(self) -> str:
        shown = {k: v for k, v in vars(self).items() if v is not None}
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


@numpy_in_numpy_out
@jit
def _log_pvalues(coef: Array, stderr: Array, df: Array | None) -> Array:
    good = stderr > 0
    statistic = jnp.where(good, coef, 0) / jnp.where(good, stderr, 1)
    return log_two_sided(jnp.where(good, statistic, jnp.nan), df)


def wald_log_pvalues(coef: Values, stderr: Values, df: Values | None) -> Array:
    if df is not None and not holds_jax(df):
        df = np.broadcast_to(df, np.shape(coef))
        if df.size >= _MANY and (own := df[df > 0]).size and own.min() == own.max():
            # One table of the tail then serves them all.
            stderr = np.where(df > 0, stderr, np.nan)
            return in_blocks(_log_pvalues, np.shape(coef), coef, stderr, float(own[0]))
    return in_blocks(_log_pvalues, np.shape(coef), coef, stderr, df)


_critical_value = jit(critical_value)


def wald_intervals(
    coef: Values, stderr: Values, df: Values | None, tail: float
) -> tuple[PyTree, PyTree]:
    if holds_jax((coef, stderr, df, tail)):
        xp, critical = jnp, _critical_value(jnp.asarray(tail, jnp.asarray(coef).dtype), df)
    elif df is None:
        xp, critical = np, -NormalDist().inv_cdf(float(tail) / 2)
    else:
        # The search for t's quantile takes as long to compile as a fit does.
        from scipy.special import stdtrit

        distinct, which = np.unique(np.asarray(df, float), return_inverse=True)
        xp, critical = np, -stdtrit(distinct, float(tail) / 2)[which].reshape(np.shape(df))
    with np.errstate(all="ignore"), permissive(), unchecked():
        known = ~xp.isnan(stderr)
        width = (xp.where(known, critical, 0) * xp.where(known, stderr, 0)).astype(coef.dtype)
        return xp.where(known, coef - width, np.nan), xp.where(known, coef + width, np.nan)
