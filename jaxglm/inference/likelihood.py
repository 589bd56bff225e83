"""The log-likelihood, by R's conventions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.families.base import Family
from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.families.discrete import NegativeBinomial, Poisson
from jaxglm.families.forms import Forms
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import log_poisson_peaks


def dispersion_is_free(family: Family, y: Scalar) -> Bool[Array, ""] | bool:
    if family.has_dispersion or isinstance(family, ClosedFormFamily):
        return family.has_dispersion
    one = jnp.ones_like(y)
    return family.log_base_measure(y, one) != family.log_base_measure(y, 2 * one)


def log_likelihood(
    family: Family,
    forms: Forms,
    y: Rows,
    prior: Rows,
    frequency: Rows,
    deviance: Scalar,
    dispersion: Scalar,
    method: str | None,
) -> tuple[Scalar, Bool[Array, ""]]:
    """The log-likelihood, and whether it counts φ as a parameter.

    A φ estimated by a `method` of moments is taken as deviance / n. A family whose φ is fixed at 1
    has only a quasi-likelihood at any other, so the result is then NaN.
    """
    if type(family).log_base_measure is Family.log_base_measure:
        return jnp.full_like(deviance, jnp.nan), jnp.array(False)
    as_precisions = family.weights_are_precisions or method == "ml"
    power, precision = (frequency, prior) if as_precisions else (prior * frequency, 1.0)
    used = frequency > 0
    free = dispersion_is_free(family, y[jnp.argmax(used)])
    estimated = method is not None
    given = dispersion if method in (None, "ml") else deviance / jnp.sum(power)
    exists, exact = free | ((given == 1) & (not estimated)), given == 0
    phi = jnp.ones_like(deviance) if free is False else jnp.where(free & ~exact, given, 1)
    if isinstance(family, Poisson | NegativeBinomial):
        # For these, the likelihood would be an eighth of the time of a whole fit.
        peaks = log_poisson_peaks(y)
        peaks += family.peak_beyond_poisson(y) if isinstance(family, NegativeBinomial) else 0
    elif as_precisions:
        peaks = jax.vmap(forms.row_log_peak)(y, phi / precision)
    else:
        peaks = jax.vmap(forms.row_log_peak, (0, None))(y, phi)
    # NaN is put in last, where it cannot spoil the derivatives of anything else.
    known = jnp.sum(power * jnp.where(jnp.isfinite(peaks), peaks, 0)) - deviance / (2 * phi)
    unknown = jax.lax.stop_gradient(jnp.sum(jnp.where(used, peaks, 0)))
    total = jnp.where(jnp.isfinite(unknown), jnp.where(exact, jnp.inf, known), unknown)
    return jnp.where(exists, total, jnp.nan).astype(y.dtype), jnp.asarray(free & estimated)


def ratio_as_f(gain: Array, drop: Array, nobs: Array, df_reduced: Array) -> Array:
    """F times its first df, from twice the `gain` in log-likelihood and the deviance's `drop`.

    Each likelihood is at its own α, as a Normal's would be at its own unbiased variance. The log of
    their ratio, t, then turns the likelihood ratio into F, exactly so for a Normal.
    """
    t = (gain - drop) / nobs
    return gain + df_reduced * jnp.expm1(t) - nobs * t
