"""`lr_test`: two nested fits compared."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxglm.estimation.problem import Estimates
from jaxglm.estimation.status import Status
from jaxglm.families.vectors import MultivariateNormal
from jaxglm.inference.likelihood import ratio_as_f
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.shrinkage import Firth
from jaxglm.result import Fit
from jaxglm.runtime.arrays import concrete
from jaxglm.runtime.hypotheses import Test, test_of

_REFUSALS = {
    "rows": "are not on the same rows: their numbers of rows, weights or responses differ",
    "rank": "are not nested: the full one, which comes first, has no more coefficients",
    "loss": "are not nested: the reduced one fits better",
}


def lr_test(full: Fit | Any, reduced: Fit | Any) -> Test:
    """The likelihood-ratio test of a model against one nested in it; batches go pair by pair.

    The statistic is χ², or F where the full fit estimated a dispersion. Separated fits have a
    test too. It is NaN for a pair of which either fit has failed.

        jg.lr_test(jg.fit(X, y, family), jg.fit(X[:, :2], y, family)).pvalues

    Raises:
        ValueError: if the fits are plainly not nested or not on the same rows. In a batch, if that
            is so of every pair; others like them are NaN.
    """
    full, reduced = (getattr(a, "fit", a) for a in (full, reduced))
    _check(full, reduced)
    test, faults = compare(full, reduced, full)
    faults = {name: concrete(fault) for name, fault in faults.items()}
    if (usable := faults.pop("usable")) is not None and usable.any():
        for name, reason in _REFUSALS.items():
            # In a batch, a better fit by more than chance in a tenth of the pairs is no accident.
            if np.mean(np.asarray(faults[name])[usable]) > (0.1 if name == "loss" else 0.999):
                raise ValueError(f"The two fits {reason}.")
    return test


def compare(full: Fit, reduced: Fit, largest: Fit) -> tuple[Test, dict[str, Array]]:
    """The test, at the dispersion of `largest`; and the signs that the fits do not suit one."""
    estimates = full._as_fitted()
    if not isinstance(full.family, MultivariateNormal):
        estimates = estimates._replace(
            dispersion=largest.dispersion, df_dispersion=largest.df_dispersion
        )
    ratio = 1.0 if largest.moderation is None else largest.moderation.ratio
    extra = 0.0 if largest.moderation is None else largest.moderation.df_prior
    return _compare(estimates, reduced._as_fitted(), ratio, extra, Packed.of(_basis_of(full)))


def _check(full: Fit, reduced: Fit) -> None:
    if not (isinstance(full, Fit) and isinstance(reduced, Fit)):
        raise TypeError("lr_test compares two results of jaxglm.fit, fit_many or glm.")
    if full.status.shape != reduced.status.shape:
        raise ValueError(
            f"The batches differ in shape: {full.status.shape} and {reduced.status.shape}."
        )
    if full.correlation is not None or reduced.correlation is not None:
        raise ValueError("A GEE has no likelihood. Test its coefficients with `wald`.")
    for fit in (full, reduced):
        fit._refuse_if_robust("lr_test")
    if isinstance(full.penalty, Firth):
        raise ValueError("Two Firth fits have different penalties. Use jaxglm.firth_test.")
    if full.penalty is not None or reduced.penalty is not None:
        raise ValueError("The deviances of penalised fits do not give a test. Fit them without.")
    if full._alpha_method != reduced._alpha_method:
        raise ValueError("Estimate alpha in both fits by the same method, or give both the same.")
    for name in ("family", "link"):
        pair = [jax.tree.flatten(Packed.of(getattr(fit, name))) for fit in (full, reduced)]
        values = zip(*([concrete(a) for a in leaves] for leaves, _ in pair), strict=False)
        kinds = {type(getattr(fit, name)) for fit in (full, reduced)}
        differs = any(
            a is not None and b is not None and not np.allclose(a, b, equal_nan=True)
            for a, b in values
        )
        if len(kinds) > 1 or (differs and name == "family" and full._alpha_method is None):
            raise ValueError(f"The two fits are not nested: they differ in their {name}.")


def _basis_of(fit: Fit) -> tuple[str, bool]:
    """What to compare, and whether by F."""
    if isinstance(fit.family, MultivariateNormal) and fit._uses_t:
        return "wilks", True
    return fit._alpha_method or "deviance", fit._uses_t


@numpy_in_numpy_out
@jit
def _compare(
    full: Estimates, reduced: Estimates, ratio: Array, df_prior: Array, how: Packed[Any]
) -> tuple[Test, dict[str, Array]]:
    basis, uses_f = how.unpack()
    eps, df = epsilon(full.deviance), full.df_model - reduced.df_model
    usable = (full.status <= Status.BOUNDARY) & (reduced.status <= Status.BOUNDARY)

    def gap(a: Array, b: Array) -> Array:
        known = jnp.isfinite(a - b)
        return jnp.where(known, jnp.where(known, a, 0) - jnp.where(known, b, 0), jnp.nan)

    gain = 2 * gap(full.log_likelihood, reduced.log_likelihood)
    size, denominator = jnp.abs(full.log_likelihood), full.df_dispersion if uses_f else None
    signs = None
    if basis == "wilks":
        statistic, denominator = _rao(
            gain / full.nobs, full.dispersion.shape[-1], df, full.df_resid
        )
        gain = statistic * df
    elif basis == "cox_reid":
        drop = gap(reduced.deviance, full.deviance)
        gain = ratio_as_f(gain, drop, full.nobs, full.df_resid + df) / ratio
        gain, denominator = jnp.where(gain < 0, 0, gain), full.df_resid + df_prior
        # The adjustment can buy a larger α with this much of the full model's likelihood.
        assert full.alpha is not None
        assert reduced.alpha is not None
        least = 1 / jnp.maximum(full.nobs * full.mean_response, 1)
        spent = full.df_model * jnp.log((full.alpha + least) / (reduced.alpha + least))
        signs = 2 * gap(full.log_likelihood, reduced.log_likelihood) + 2 * df + 2
        signs += jnp.maximum(spent, 0)
    elif basis == "deviance":
        has_deviance = ~jnp.isnan(full.deviance)
        known = (full.dispersion > 0) & (denominator is None or denominator > 0)
        scale = jnp.where(known, full.dispersion, 1)
        drop = jnp.where(known, gap(reduced.deviance, full.deviance) / scale, jnp.nan)
        gain = jnp.where(has_deviance, drop, gain)
        size = jnp.where(has_deviance, full.deviance / scale, size)

    def differ(a: Array, b: Array, floor: Array | float) -> Array:
        return jnp.abs(a - b) > eps**0.5 * (jnp.abs(a) + floor)

    spread = jnp.sqrt(jnp.nan_to_num(full.pearson) / full.nobs) if uses_f else 0
    faults = {
        "rows": differ(full.nobs, reduced.nobs, 0)
        | differ(full.mean_response, reduced.mean_response, 1e-3 * spread),
        "rank": df < 0.5,
        "loss": (gain if signs is None else signs) < -(1e-6 + eps**0.6 * size),
    }
    good = usable & ~faults["rows"] & ~faults["rank"] & ~faults["loss"]
    test = test_of(jnp.where(good, jnp.maximum(gain, 0), jnp.nan), df, denominator)
    return test, faults | {"usable": usable}


def _rao(log_ratio: Array, k: int, df: Array, df_resid: Array) -> tuple[Array, Array]:
    """Rao's F for Wilks' Λ = exp(−log_ratio) with k responses, and its denominator's freedom."""
    q = df / k
    room = k**2 + q**2 - 5
    power = jnp.where(room > 0, jnp.sqrt((df**2 - 4) / jnp.where(room > 0, room, 1)), 1)
    power = jnp.where(power > 1, power, 1)
    denominator = (df_resid - (k - q + 1) / 2) * power - (df - 2) / 2
    return jnp.expm1(log_ratio / power) * denominator / df, denominator
