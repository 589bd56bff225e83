"""Tests and diagnostics that need a fit's rows. Each takes one fit or a batch."""

from typing import Any, Literal

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxglm.api.hypotheses import Test
from jaxglm.api.result import Fit
from jaxglm.batch.revisit import revisit
from jaxglm.inference.tails import log_gamma_tails
from jaxglm.models.fitted import Fitted, dispersion_score


def _one_statistic(fit: Fit, what: str) -> None:
    if isinstance(fit, Fit) and fit._layout is not None:
        raise ValueError(
            f"{what} is for families of one statistic, not {type(fit.family).__name__}."
        )


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def overdispersion_test(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    alternative: Literal["greater", "less", "two-sided"] = "greater",
) -> Test:
    """A test that the dispersion is 1, which holds for small counts too.

    It is Pearson's statistic with Farrington's correction, which for a Poisson is Dean's score
    test, against the χ² that has its variance. `estimate` is the dispersion that it implies.
    Single binary responses cannot show dispersion, and give NaN.

        jg.overdispersion_test(fit, X, y).pvalues
    """
    _one_statistic(fit, "overdispersion_test")
    _choice("alternative", alternative, ("greater", "less", "two-sided"))
    if isinstance(fit, Fit) and fit.family.has_dispersion:
        raise ValueError(
            f"{type(fit.family).__name__} has a free dispersion: there is none to test."
        )
    return revisit(_overdispersion, fit, locals(), alternative)


def _overdispersion(fitted: Fitted, alternative: str) -> Test:
    total, mean, variance = dispersion_score(fitted)
    known = (variance > 0) & jnp.isfinite(total)
    df = jnp.where(known, variance / 2, 1)
    statistic = jnp.maximum(jnp.where(known, df + total - mean, 1), 1e-30)
    less, greater = log_gamma_tails(df / 2, statistic / 2)
    both = jnp.minimum(jnp.log(2) + jnp.minimum(less, greater), 0)
    log = {"greater": greater, "less": less, "two-sided": both}[alternative]
    statistic, df, log, ratio = (
        jnp.where(known, a, jnp.nan) for a in (statistic, df, log, total / mean)
    )
    return Test(statistic, df, None, log, ratio)
