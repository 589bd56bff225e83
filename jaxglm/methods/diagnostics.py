"""Tests and diagnostics that need a fit's rows. Each takes one fit or a batch."""

import contextlib
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.inference import residuals as rows
from jaxglm.inference.fitted import Fitted, dispersion_score, score_statistic
from jaxglm.inference.hypotheses import Test, test_of
from jaxglm.inference.profile import profile_end, robust_inflation
from jaxglm.inference.quantiles import derives_tails, why_no_quantiles
from jaxglm.inference.residuals import Influence
from jaxglm.inference.restricted import penalised_drop
from jaxglm.methods.revisit import Data, revisit
from jaxglm.numerics.tails import critical_value, log_gamma_tails
from jaxglm.result import Fit
from jaxglm.runtime.arrays import as_numbers, concrete, tail_of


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
    return revisit(_overdispersion, fit, Data(X, y, offset, weights, frequency), alternative)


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


def residuals(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    kind: Literal["deviance", "pearson", "response", "working", "quantile"] = "deviance",
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    key: PRNGKeyArray | int = 0,
) -> Float[Array, "*models n"]:
    """Each row's residual, as R defines it; NaN for a row that a weight of 0 removed.

    Quantile residuals are standard normal under the model. For counts they are randomised, by
    `key`, which may be a seed. A vector family has "response" and "pearson" residuals.
    """
    _choice("kind", kind, rows.KINDS)
    if kind not in ("response", "pearson"):
        _one_statistic(fit, f"kind={kind!r}")
    if kind != "quantile":
        return revisit(
            rows.residuals, fit, Data(X, y, offset, weights, frequency), kind, by_row=True
        )
    if isinstance(fit, Fit) and (reason := why_no_quantiles(fit.family)):
        raise ValueError(f"{type(fit.family).__name__} has no distribution function: {reason}.")
    with jax.core.eval_context() if isinstance(key, int | np.integer) else contextlib.nullcontext():
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        keys = jax.random.key_data(jax.random.split(key, np.shape(fit.status)))
    keys = keys if isinstance(keys, jax.core.Tracer) else np.asarray(keys)
    data = Data(X, y, offset, weights, frequency)
    result = revisit(_quantile_residuals, fit, data, each=keys, by_row=True)
    if derives_tails(fit.family) and (values := concrete(result)) is not None:
        regular = np.asarray(fit.converged) & (np.asarray(fit.dispersion) > 0)
        if np.isnan(values).all() and regular.any():
            raise ValueError(
                f"The density of {type(fit.family).__name__} neither sums to 1 over a lattice nor "
                "integrates to 1 over an interval. Check log_base_measure with check_family, "
                "or add the method log_tails(y, mean, dispersion)."
            )
    return result


def _quantile_residuals(fitted: Fitted, key: Array) -> Array:
    def draw(row: Array) -> Array:
        one = jax.random.fold_in(jax.random.wrap_key_data(key), row)
        return jax.random.uniform(one, (), jnp.float32, 2.0**-24)

    uniform = jax.vmap(draw)(jnp.arange(len(fitted.eta)))
    return rows.residuals(fitted, "quantile", uniform.astype(fitted.eta.dtype))


def influence(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Influence:
    """Each row's `leverage`, `cooks_distance` and `standardized_residuals`."""
    _one_statistic(fit, "influence")
    return revisit(rows.influence, fit, Data(X, y, offset, weights, frequency), by_row=True)


def score_test(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    added: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Test:
    """Rao's χ² test that the columns `added`, (n,) or (n, q), add nothing to a fit of X alone.

    It needs no second fit, and uses the dispersion of this one.
    """
    columns = as_numbers("added", added)
    columns = columns[:, None] if columns.ndim == 1 else columns
    if isinstance(fit, Fit) and (fit.penalty is not None or fit.correlation is not None):
        raise ValueError("A score test is for a fit without a penalty or a working correlation.")
    if isinstance(fit, Fit):
        fit._refuse_if_robust("score_test")
    if isinstance(X, tuple) or (isinstance(fit, Fit) and fit.family.has_matrix_dispersion):
        raise ValueError("For a tuple of designs or a MultivariateNormal, use lr_test or wald.")
    if columns.ndim != 2 or columns.shape[0] != np.shape(X)[-2]:
        raise ValueError(f"added must have a row for each of X's; got shape {columns.shape}.")
    return revisit(_score, fit, Data(X, y, offset, weights, frequency), columns, pad=False)


def _score(fitted: Fitted, added: Array) -> Test:
    statistic, df = score_statistic(fitted, added.astype(fitted.eta.dtype))
    held = fitted.estimates
    # With no degrees of freedom, an estimated dispersion is rounding error.
    known = (held.df_dispersion > 0) | (held.df_resid <= 0)
    return test_of(jnp.where(known, statistic / held.dispersion, jnp.nan), df, None)


def firth_test(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    columns: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Test:
    """Penalised likelihood-ratio tests of a Firth fit, which hold under separation.

    By default there is one for each coefficient. With `columns` there is one, that those
    coefficients are all 0. The smaller model is fitted under the whole model's penalty.
    """
    if isinstance(fit, Fit) and (fit.penalty is None or fit.penalty.shrinks):
        raise ValueError("firth_test is for a fit with penalty=Firth(). For others, use lr_test.")
    if isinstance(fit, Fit):
        fit._refuse_if_robust("firth_test")
    every = np.arange(np.shape(X)[-1])
    held = (
        every == every[:, None] if columns is None else np.isin(every, every[np.asarray(columns)])
    )
    return revisit(_firth, fit, Data(X, y, offset, weights, frequency), held)


def _firth(fitted: Fitted, held: Array) -> Test:
    found = fitted.estimates
    drops = jax.lax.map(
        lambda one: penalised_drop(fitted, one, 0 * found.coef), jnp.atleast_2d(held)
    )
    df = jnp.sum(held & ~found.aliased, axis=-1).astype(drops.dtype)
    return test_of(drops.reshape(df.shape) / found.dispersion, df, None)


def profile_interval(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    level: float = 0.95,
    *,
    columns: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Float[Array, "*models columns 2"]:
    """Profile-likelihood intervals, for all the coefficients or for the `columns` listed.

    They follow a skewed likelihood, and give a diverging coefficient its one finite bound. The
    cut-off is from the distribution of `pvalues`. Each end takes a few refits. Those of a Firth
    fit are of its penalised likelihood. Under a sandwich the deviance is scaled by the ratio of a
    coefficient's robust variance to the model's, so one that has no error has no interval.
    """
    _one_statistic(fit, "profile_interval")
    if isinstance(fit, Fit) and (
        (fit.penalty and fit.penalty.shrinks) or fit.correlation is not None
    ):
        raise ValueError("A profile is of a fit without shrinkage or a working correlation.")
    every = np.arange(np.shape(X)[-1])
    chosen = every if columns is None else np.atleast_1d(every[np.asarray(columns)])
    traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((fit, X, y, level)))
    how = (fit._uses_t, fit._robust, traced) if isinstance(fit, Fit) else ()
    return revisit(
        _profile, fit, Data(X, y, offset, weights, frequency), tail_of(level), chosen, *how
    )


def _profile(
    fitted: Fitted, tail: Array, columns: Array, uses_t: bool, robust: bool, traced: bool
) -> Array:
    held = fitted.estimates
    df = held.df_dispersion if uses_t else None
    df = df if held.satterthwaite is None else held.satterthwaite.df
    critical = jnp.broadcast_to(critical_value(tail.astype(held.coef.dtype), df), held.coef.shape)
    inflation = robust_inflation(fitted) if robust else jnp.ones_like(critical)
    sides = jnp.tile(jnp.array([-1, 1], held.coef.dtype), len(columns))
    ends = jax.lax.map(
        lambda pair: profile_end(fitted, (critical * inflation)[pair[0]], pair[0], pair[1], traced),
        (jnp.repeat(columns, 2), sides),
    )
    return ends.reshape(-1, 2)
