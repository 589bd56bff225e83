"""Tests and diagnostics that need a fit's rows. Each takes one fit or a batch."""

import contextlib
from dataclasses import replace
from typing import Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxglm.estimation.alpha import ProfileAlpha, alpha_variance
from jaxglm.inference import residuals as rows
from jaxglm.inference.fitted import Fitted, dispersion_score, score_statistic, why_no_score_test
from jaxglm.inference.hypotheses import Test, test_of
from jaxglm.inference.profile import profile_end, robust_inflation
from jaxglm.inference.quantiles import derives_tails, why_no_quantiles
from jaxglm.inference.residuals import Influence
from jaxglm.inference.restricted import penalised_drop
from jaxglm.methods.revisit import Data, Designs, check_fit, revisit
from jaxglm.numerics.ldl import back_substitute
from jaxglm.numerics.precision import holds_tracer
from jaxglm.numerics.tails import critical_value, log_gamma_tails
from jaxglm.result import Fit
from jaxglm.runtime.arrays import as_numbers, concrete, tail_of
from jaxglm.runtime.layouts import holds_designs


def _choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def overdispersion_test(
    fit: Fit,
    X: Designs,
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
    check_fit(fit)
    _choice("alternative", alternative, ("greater", "less", "two-sided"))
    name = type(fit.family).__name__
    if fit.family.has_dispersion:
        raise ValueError(f"{name} has a free dispersion: there is none to test.")
    if fit._layout is not None or not fit.family.has_link:
        raise ValueError(
            f"overdispersion_test needs the variance as a function of one mean, and {name} has no "
            "such function. Compare its errors with those of cov='HC3'."
        )
    data = Data(X, y, offset, weights, frequency)
    return revisit(_overdispersion, fit, data, alternative, reads="information")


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


def alpha_stderr(
    fit: Fit,
    X: Designs,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Float[Array, "*models"]:
    """The standard error of a negative binomial's estimated α, from the curvature of its profile.

    It is NaN where α is 0. That of a zero-inflated or hurdle model is from the fit's covariance.
    """
    check_fit(fit)
    if "alpha" in (ancillary := fit._parameters()):
        return ancillary["alpha"][1]
    if fit._alpha_method is None or fit.moderation is not None:
        raise ValueError("alpha_stderr is for a fit that estimated alpha, before any `moderate`.")
    data = Data(X, y, offset, weights, frequency)
    return revisit(_alpha_stderr, fit, data, fit._alpha_method, reads="information")


def _alpha_stderr(fitted: Fitted, criterion: str) -> Array:
    problem = fitted.model.problem._replace(method=ProfileAlpha(criterion))
    design = fitted.information()[0].design
    x = back_substitute(design.basis.T, fitted.estimates.coef)
    # The offset holds what the coefficients of a separated fit's basis cannot.
    data = fitted.model.data._replace(offset=fitted.eta - design.mv(x))
    variance = alpha_variance(replace(fitted.model, problem=problem, data=data), design, x)
    return jnp.where(fitted.regular, jnp.sqrt(variance), jnp.nan)


def residuals(
    fit: Fit,
    X: Designs,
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
    `key`, which may be a seed. Where η is a vector, a deviance residual has no sign and a working
    one has an element for each predictor.
    """
    check_fit(fit)
    _choice("kind", kind, (*rows.KINDS, "quantile"))
    data = Data(X, y, offset, weights, frequency)
    if kind != "quantile":
        result = revisit(rows.residuals, fit, data, kind, by_row=True, reads="eta")
        if kind == "deviance" and _none_exists(result, fit):
            raise ValueError(
                f"{type(fit.family).__name__} has no deviance residuals, because no θ fits any one "
                "of these responses best. Choose another kind."
            )
        return result
    if reason := why_no_quantiles(fit.family, fit._layout):
        raise ValueError(f"{type(fit.family).__name__} has no distribution function: {reason}.")
    with jax.core.eval_context() if isinstance(key, int | np.integer) else contextlib.nullcontext():
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        keys = jax.random.key_data(jax.random.split(key, np.shape(fit.status)))
    keys = keys if isinstance(keys, jax.core.Tracer) else np.asarray(keys)
    result = revisit(rows.quantile_residuals, fit, data, each=keys, by_row=True, reads="eta")
    if derives_tails(fit.family) and _none_exists(result, fit):
        raise ValueError(
            f"The density of {type(fit.family).__name__} neither sums to 1 over a lattice nor "
            "integrates to 1 over an interval. Check log_base_measure with check_family, "
            "or add the method log_tails(y, mean, dispersion)."
        )
    return result


def _none_exists(residuals: Array, fit: Fit) -> bool:
    """Whether concrete residuals are all NaN, though some fit is sound."""
    if (values := concrete(residuals)) is None or not np.isnan(values).all():
        return False
    return bool(np.any(np.asarray(fit.converged) & (np.asarray(fit.dispersion) > 0)))


def influence(
    fit: Fit,
    X: Designs,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Influence:
    """Each row's `leverage`, `cooks_distance` and `standardized_residuals`."""
    check_fit(fit)
    data = Data(X, y, offset, weights, frequency)
    return revisit(rows.influence, fit, data, by_row=True, reads="information")


def score_test(
    fit: Fit,
    X: Designs,
    y: ArrayLike,
    added: ArrayLike | tuple[ArrayLike | None, ...],
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Test:
    """Rao's χ² test that the columns `added`, (n,) or (n, q), add nothing to a fit of X alone.

    It needs no second fit, and uses the dispersion of this one. The columns are added to every
    predictor. Beside a tuple of designs, a tuple gives each its own, or None.
    """
    check_fit(fit)
    if fit.penalty is not None or fit.correlation is not None:
        raise ValueError("A score test is for a fit without a penalty or a working correlation.")
    fit._refuse_if_robust("score_test")
    if fit.family.has_matrix_dispersion:
        raise ValueError("A score test takes the dispersion as one number. Use lr_test or wald.")
    designs: PyTree = X if holds_designs(X) else (X,)
    parts = added if holds_designs(X) and isinstance(added, tuple) else (added,) * len(designs)
    if len(parts) != len(designs):
        raise ValueError(f"added must have columns, or None, for each of {len(designs)} designs.")
    columns = [_added_columns(part, np.shape(designs[0])[-2]) for part in parts]
    if (layout := fit._layout) is not None and layout.added:
        columns *= len(layout.given_widths) // len(columns)
        columns += [columns[0][:, :0]] * layout.added[1]
    if not any(part.size for part in columns):
        raise ValueError("added has no columns to test.")
    data = Data(X, y, offset, weights, frequency)
    test, concave = revisit(_score, fit, data, columns, pad=False)
    if (concave := concrete(concave)) is not None and np.all(concave == 1):
        raise ValueError(why_no_score_test(fit.family) + " Or use lr_test.")
    return test


def _added_columns(added: object, rows: int) -> Float[Array, "n q"]:
    columns = as_numbers("added", np.empty((rows, 0)) if added is None else added)
    columns = columns[:, None] if columns.ndim == 1 else columns
    if columns.ndim != 2 or len(columns) != rows:
        raise ValueError(f"added must have a row for each of X's; got shape {columns.shape}.")
    return columns


def _score(fitted: Fitted, added: list[Array]) -> tuple[Test, Array]:
    statistic, df, concave = score_statistic(fitted, [a.astype(fitted.eta.dtype) for a in added])
    estimates = fitted.estimates
    # With no degrees of freedom, an estimated dispersion is rounding error.
    known = (estimates.df_dispersion > 0) | (estimates.df_resid <= 0)
    return test_of(jnp.where(known, statistic / estimates.dispersion, jnp.nan), df, None), concave


def _coefficients(fit: Fit, columns: ArrayLike | None) -> np.ndarray:
    """The positions of some columns' coefficients: a row of them where predictors share X."""
    every, layout = np.arange(fit._whole("coef").shape[-1]), fit._layout
    every = every[layout.given] if layout and columns is not None else every
    every = layout.shaped(every) if layout and not layout.widths else every
    return every if columns is None else every[np.atleast_1d(np.asarray(columns))]


def firth_test(
    fit: Fit,
    X: Designs,
    y: ArrayLike,
    columns: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> Test:
    """Penalised likelihood-ratio tests of a Firth fit, which hold under separation.

    By default there is one for each coefficient, in the shape of `coef`. With `columns` there is
    one, that all their coefficients are 0. The smaller model keeps the whole model's penalty.
    """
    check_fit(fit)
    if fit.penalty is None or fit.penalty.shrinks:
        raise ValueError("firth_test is for a fit with penalty=Firth(). For others, use lr_test.")
    fit._refuse_if_robust("firth_test")
    every, data = _coefficients(fit, None).ravel(), Data(X, y, offset, weights, frequency)
    if columns is not None:
        return revisit(_firth, fit, data, np.isin(every, _coefficients(fit, columns)))
    return jax.tree.map(fit._shaped, revisit(_firth, fit, data, every == every[:, None]))


def _firth(fitted: Fitted, fixed: Array) -> Test:
    estimates = fitted.estimates
    drops = jax.lax.map(
        lambda one: penalised_drop(fitted, one, 0 * estimates.coef), jnp.atleast_2d(fixed)
    )
    df = jnp.sum(fixed & ~estimates.aliased, axis=-1).astype(drops.dtype)
    return test_of(drops.reshape(df.shape) / estimates.dispersion, df, None)


def profile_interval(
    fit: Fit,
    X: Designs,
    y: ArrayLike,
    level: float = 0.95,
    *,
    columns: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
) -> PyTree[Float[Array, "*models columns 2"]]:
    """Profile-likelihood intervals, for all the coefficients or for the `columns` listed.

    They follow a skewed likelihood, and give a diverging coefficient its one finite bound. The
    cut-off is from the distribution of `pvalues`. Each end takes a few refits. Those of a Firth
    fit are of its penalised likelihood. Under a sandwich the deviance is scaled by the ratio of a
    coefficient's robust variance to the model's, so one that has no error has no interval.

    They have the shape of `conf_int`. The `columns` of a tuple of designs are counted end to end,
    and give one array.
    """
    check_fit(fit)
    if (fit.penalty and fit.penalty.shrinks) or fit.correlation is not None:
        raise ValueError("A profile is of a fit without shrinkage or a working correlation.")
    data, chosen = Data(X, y, offset, weights, frequency), _coefficients(fit, columns)
    how = fit._uses_t, fit._robust, holds_tracer((fit, data, level))
    ends = revisit(_profile, fit, data, tail_of(level), chosen.ravel(), *how)
    if columns is None:
        return fit._intervals(ends[..., 0], ends[..., 1])
    return ends.reshape(*fit.status.shape, *chosen.shape, 2)


def _profile(
    fitted: Fitted, tail: Array, columns: Array, uses_t: bool, robust: bool, traced: bool
) -> Array:
    estimates = fitted.estimates
    df = estimates.df_dispersion if uses_t else None
    df = df if estimates.satterthwaite is None else estimates.satterthwaite.df
    critical = jnp.broadcast_to(
        critical_value(tail.astype(estimates.coef.dtype), df), estimates.coef.shape
    )
    inflation = robust_inflation(fitted) if robust else jnp.ones_like(critical)
    sides = jnp.tile(jnp.array([-1, 1], estimates.coef.dtype), len(columns))
    ends = jax.lax.map(
        lambda pair: profile_end(fitted, (critical * inflation)[pair[0]], pair[0], pair[1], traced),
        (jnp.repeat(columns, 2), sides),
    )
    return ends.reshape(-1, 2)
