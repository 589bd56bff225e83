"""The likelihood-ratio test of two nested fits, from their estimates."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.estimation.status import Status
from jaxglm.inference.hypotheses import Test, test_of
from jaxglm.inference.report import Estimates
from jaxglm.numerics.compiling import filter_jit
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.numerics.special import epsilon


@numpy_in_numpy_out
@filter_jit
def likelihood_ratio(
    full: Estimates,
    reduced: Estimates,
    ratio: Array,
    df_prior: Array,
    kind: str,
    uses_f: bool,
) -> tuple[Test, dict[str, Array]]:
    """The test, and for each pair of fits the signs that they are not nested.

    `ratio` and `df_prior` are a moderation's. `kind` is "deviance", "wilks", or the method that
    estimated α.
    """
    eps, df = epsilon(full.deviance), full.df_model - reduced.df_model
    usable = (full.status <= Status.BOUNDARY) & (reduced.status <= Status.BOUNDARY)

    def minus(a: Array, b: Array) -> Array:
        known = jnp.isfinite(a - b)
        return jnp.where(known, jnp.where(known, a, 0) - jnp.where(known, b, 0), jnp.nan)

    gain = 2 * minus(full.log_likelihood, reduced.log_likelihood)
    size, denominator = jnp.abs(full.log_likelihood), full.df_dispersion if uses_f else None
    signs = None
    if kind == "wilks":
        statistic, denominator = _rao(
            gain / full.nobs, full.dispersion.shape[-1], df, full.df_resid
        )
        gain = statistic * df
    elif kind == "cox_reid":
        drop = minus(reduced.deviance, full.deviance)
        gain = ratio_as_f(gain, drop, full.nobs, full.df_resid + df) / ratio
        gain, denominator = jnp.where(gain < 0, 0, gain), full.df_resid + df_prior
        # The adjustment can buy a larger α with this much of the full model's likelihood.
        assert full.alpha is not None
        assert reduced.alpha is not None
        least = 1 / jnp.maximum(full.nobs * full.mean_response, 1)
        spent = full.df_model * jnp.log((full.alpha + least) / (reduced.alpha + least))
        signs = 2 * minus(full.log_likelihood, reduced.log_likelihood) + 2 * df + 2
        signs += jnp.maximum(spent, 0)
    elif kind == "deviance":
        has_deviance = ~jnp.isnan(full.deviance)
        known = (full.dispersion > 0) & (denominator is None or denominator > 0)
        scale = jnp.where(known, full.dispersion, 1)
        drop = jnp.where(known, minus(reduced.deviance, full.deviance) / scale, jnp.nan)
        gain = jnp.where(has_deviance, drop, gain)
        size = jnp.where(has_deviance, full.deviance / scale, size)

    def differ(a: Array, b: Array, floor: Array | float) -> Array:
        return jnp.abs(a - b) > eps**0.5 * (jnp.abs(a) + floor)

    spread = jnp.sqrt(jnp.nan_to_num(full.pearson) / full.nobs) if uses_f else 0
    faults = {
        "rows": differ(full.nobs, reduced.nobs, 0)
        | differ(full.mean_response, reduced.mean_response, 1e-3 * spread),
        "rank": df < 0.5,
        "density": jnp.isnan(full.deviance) & jnp.isnan(full.log_likelihood),
        "loss": (gain if signs is None else signs) < -(1e-6 + eps**0.6 * size),
    }
    good = usable & ~faults["rows"] & ~faults["rank"] & ~faults["loss"]
    test = test_of(jnp.where(good, jnp.maximum(gain, 0), jnp.nan), df, denominator)
    return test, faults | {"usable": usable}


@numpy_in_numpy_out
@filter_jit
def ratio_at_boundary(
    full: Estimates, reduced: Estimates, counted: bool
) -> tuple[Test, dict[str, Array]]:
    """The test where one parameter of the full fit, which its `df_model` may have `counted`, is on
    its boundary in the reduced. The statistic is χ² on df or on df − 1, with equal chances."""
    full = full._replace(df_model=full.df_model + (not counted))
    # An α that Cox and Reid's adjustment has raised can have a lower likelihood than α = 0.
    same = full.df_model - reduced.df_model < 1.5
    best = jnp.maximum(full.log_likelihood, jnp.where(same, reduced.log_likelihood, -jnp.inf))
    test, faults = likelihood_ratio(full._replace(log_likelihood=best), reduced, 1, 0, "ml", False)
    fewer = test_of(test.statistic, jnp.maximum(test.df - 1, 1), None).log_pvalues
    log = jnp.logaddexp(test.log_pvalues, jnp.where(same, -jnp.inf, fewer)) - jnp.log(2)
    rounding = 100 * epsilon(best) * jnp.abs(best)
    log = jnp.where(same & (test.statistic <= rounding), 0, log)
    return Test(test.statistic, test.df, None, log), faults


def _rao(log_ratio: Array, k: int, df: Array, df_resid: Array) -> tuple[Array, Array]:
    """Rao's F for Wilks' Λ = exp(−log_ratio) with k responses, and its denominator df."""
    q = df / k
    room = k**2 + q**2 - 5
    power = jnp.where(room > 0, jnp.sqrt((df**2 - 4) / jnp.where(room > 0, room, 1)), 1)
    power = jnp.where(power > 1, power, 1)
    denominator = (df_resid - (k - q + 1) / 2) * power - (df - 2) / 2
    return jnp.expm1(log_ratio / power) * denominator / df, denominator


def ratio_as_f(gain: Array, drop: Array, nobs: Array, df_reduced: Array) -> Array:
    """F times its first df, from twice the `gain` in log-likelihood and the deviance's `drop`.

    Each likelihood is at its own α, as a Normal's would be at its own unbiased variance. The log of
    their ratio, t, then turns the likelihood ratio into F, exactly so for a Normal.
    """
    t = (gain - drop) / nobs
    return gain + df_reduced * jnp.expm1(t) - nobs * t
