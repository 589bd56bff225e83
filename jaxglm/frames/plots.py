"""Plots, as `jaxglm.plots`. Each returns a matplotlib figure, and draws on `ax` if one is given."""

from collections.abc import Callable
from typing import TypeVar

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

from jaxglm.frames.effects import compared_levels
from jaxglm.frames.models import Model, Models
from jaxglm.frames.named import label_text
from jaxglm.frames.summary import by_predictor
from jaxglm.inference.hypotheses import Test
from jaxglm.inference.quantiles import has_quantiles
from jaxglm.methods.paths.api import CrossValidation, Path
from jaxglm.methods.scan.api import Scan
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import adjust_pvalues

_INK, _ACCENT, _FAINT = "#2b5d8a", "#c8502d", "#9aa3ab"
_ABOVE = {"frameon": False, "loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 2}

Term = str | int | tuple[object, str] | None
Tested = Models | Fit | Scan | Test | ArrayLike
AlongPath = TypeVar("AlongPath", Path, CrossValidation)


def _text(name: object) -> str:
    """A user's name, which matplotlib would typeset between two $ signs."""
    return label_text(name).replace("$", r"\$")


def _axes(ax: Axes | None, size: tuple[float, float] = (5.5, 4)) -> Axes:
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _figure(ax: Axes) -> Figure:
    return ax.figure.figure  # the root, if the axes are in a subfigure


def _dots(ax: Axes, x: np.ndarray, y: np.ndarray, color: str = _INK, **options) -> None:
    crowded = len(x) > 2000
    style = {"s": 5 if crowded else 14, "alpha": 0.4 if crowded else 0.65, "rasterized": crowded}
    ax.scatter(x, y, color=color, linewidths=0, **style | options)


def _trend(ax: Axes, x: np.ndarray, y: np.ndarray, copies: np.ndarray, color: str) -> None:
    """The means of y in bins of x that hold about equal numbers of rows. Ties stay together."""
    if len(x) < 20:
        return
    count = int(np.clip(len(x) // 25, min(len(x) // 12, 5), 20))
    bins = np.searchsorted(np.quantile(x, np.arange(1, count) / count), x)
    sizes = np.bincount(bins, copies)
    ax.plot(
        *(np.bincount(bins, copies * a)[sizes > 0] / sizes[sizes > 0] for a in (x, y)), color=color
    )


def _band(ax: Axes, n: int, transform: Callable[[np.ndarray], np.ndarray]) -> None:
    """The diagonal of a Q-Q plot, and a pointwise 95% band for n ordered uniforms, transformed."""
    half = np.geomspace(1, (n + 1) / 2, 100)
    rank = np.r_[half, n + 1 - half[::-1]]
    low, high = (transform(stats.beta.ppf(q, rank, n + 1 - rank)) for q in (0.025, 0.975))
    ax.fill_between(transform(rank / (n + 1)), low, high, color=_FAINT, alpha=0.3, linewidth=0)
    ax.axline((0, 0), slope=1, color=_FAINT, linewidth=1)


def diagnostics(model: Model) -> Figure:
    """Four plots of a model's residuals: quantile residuals if the family has them, else Pearson's.

    A residual that is a vector has a series for each element.
    """
    fit = model.fit
    has_density = fit.family.has_dispersion or np.all(fit.dispersion == 1)
    kind = "quantile" if has_density and has_quantiles(fit.family, fit._layout) else "pearson"
    residuals, influence = pd.DataFrame(model.residuals(kind)), model.influence()
    if kind == "pearson":
        residuals /= np.sqrt(np.diag(fit.dispersion) if np.ndim(fit.dispersion) else fit.dispersion)
    several, fitted = residuals.shape[1] > 1, pd.DataFrame(model.predict(scale="link"))
    by_mean = several and model._frame.response.levels is not None
    fitted = model.predict().to_numpy() if by_mean else fitted.to_numpy()[:, :1]
    fitted = np.broadcast_to(fitted, residuals.shape)
    shown = np.isfinite(residuals.to_numpy() + fitted).all(axis=1)
    shown &= np.abs(influence["leverage"].to_numpy()) > 0
    residuals, fitted, influence = residuals[shown], fitted[shown], influence[shown]

    copies = model._frame.by_row.get("frequency", np.ones(len(shown)))
    copies = np.asarray(copies[shown], float)

    figure, grid = plt.subplots(2, 2, figsize=(9, 6.8), layout="constrained")
    level, quantiles, spread, leverage = (_axes(ax) for ax in grid.ravel())
    hidden = np.count_nonzero(model._frame.total_weights) - len(fitted)
    note = f"\n{hidden:,} rows without a residual or a leverage are not shown" if hidden > 0 else ""
    figure.suptitle(_text(model.formula) + note, wrap=True)
    level.axhline(0, color=_FAINT, linewidth=1)
    _band(quantiles, len(fitted), stats.norm.ppf)
    normal = stats.norm.ppf(np.arange(1, len(fitted) + 1) / (len(fitted) + 1))
    for k, (element, residual) in enumerate(residuals.items()):
        color, r = f"C{k}" if several else _INK, residual.to_numpy()
        for ax, y in ((level, r), (spread, np.abs(r) ** 0.5)):
            _dots(ax, fitted[:, k], y, color)
            _trend(ax, fitted[:, k], y, copies, color if several else _ACCENT)
        _dots(quantiles, normal, np.sort(r), color, label=f" {_text(element)}")
    name, against = (
        f"{kind.capitalize()} residual",
        "Fitted mean" if by_mean else "Linear predictor",
    )
    level.set(xlabel=against, ylabel=name)
    spread.set(xlabel=against, ylabel=f"√|{name}|")
    quantiles.set(xlabel="Normal quantile", ylabel=name)
    if several:
        quantiles.legend(frameon=False)

    _dots(leverage, influence["leverage"], influence["cooks_distance"])
    for label, row in (
        influence.round(12).drop_duplicates().nlargest(3, "cooks_distance").iterrows()
    ):
        point = (row["leverage"], row["cooks_distance"])
        leverage.annotate(_text(label), point, (4, 2), textcoords="offset points", size=8)
    leverage.set(xlabel="Leverage", ylabel="Cook's distance")
    return figure


def effect(model: Model, variable: str, level: float = 0.95, *, ax: Axes | None = None) -> Figure:
    """A `Model`'s mean against one variable, with its band.

    Other numbers are at their medians and other factors at their commonest levels. An exposure
    is 1, and an offset at its median.
    """
    own = model._frame
    rows, encoding = own.rows, own.encoding
    if variable not in encoding.variables:
        raise ValueError(f"The formula has no variable {variable!r}. It has {encoding.variables}.")

    levels, x = compared_levels(own, variable), rows[variable]
    grid: list | np.ndarray = levels or np.linspace(x.min(), x.max(), 200)
    typical = {
        name: rows[name].median()
        if rows[name].dtype.kind in "iuf" and not compared_levels(own, name)
        else rows[name].mode()[0]
        for name in encoding.variables
    }
    frame = pd.DataFrame(typical | {variable: grid})
    offset = own.by_row["offset"].median() if "offset" in own.by_row else None
    exposure = 1 if "exposure" in own.by_row else None
    intervals = model.predict_interval(frame, level, offset=offset, exposure=exposure)

    # The names of many levels read best down the side.
    many = levels is not None and len(levels) > 12
    ax = _axes(ax, (7, min(1.5 + 0.15 * len(grid), 16)) if many else (5.5, 4))
    mean, low, high = (pd.DataFrame(intervals[name]) for name in ("mean", "low", "high"))
    several = mean.shape[1] > 1
    for k, outcome in enumerate(mean):
        m, a, b = (table.iloc[:, k].to_numpy() for table in (mean, low, high))
        color, label = f"C{k}" if several else _INK, f" {_text(outcome)}"
        places, errors = np.arange(len(grid)) + 0.12 * (k - (mean.shape[1] - 1) / 2), (m - a, b - m)
        if many:
            ax.errorbar(m, places, xerr=errors, fmt="o", ms=3.5, color=color, label=label)
        elif levels:
            ax.errorbar(places, m, errors, fmt="o", capsize=3, color=color, label=label)
        else:
            ax.plot(grid, m, color=color, label=label)
            ax.fill_between(grid, a, b, color=color, alpha=0.2, linewidth=0)
    if many:
        shown = range(0, len(grid), len(grid) // 100 + 1)
        ax.set_yticks(shown, [_text(grid[k]) for k in shown], size=8)
        ax.set_ylim(len(grid) - 0.5, -0.5)
        ax.grid(axis="y", color=_FAINT, alpha=0.25, linewidth=0.5)
    elif levels:
        ax.set_xticks(range(len(grid)), map(_text, grid))
        if sum(len(_text(level)) + 2 for level in grid) > 55:
            plt.setp(ax.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")
        ax.set_xlim(-0.5, len(grid) - 0.5)
    else:
        rug = np.unique(x.to_numpy(float))
        rug = rug[:: len(rug) // 500 + 1]
        ax.plot(rug, 0 * rug + 0.015, "|", color=_FAINT, transform=ax.get_xaxis_transform())
    per = f" per unit of {own.sources.get('exposure', 'exposure')}" if exposure else ""
    what = "Probability" if own.family.response_type == "ordered" else "Mean"
    labels = [_text(variable), _text(f"{what} of {own.response.label}{per}")]
    ax.set(xlabel=labels[many], ylabel=labels[not many])
    if several:
        ax.legend(frameon=False)
    return _figure(ax)


def coefficients(model: Model, level: float = 0.95, *, ax: Axes | None = None) -> Figure:
    """A `Model`'s coefficients with their intervals. The intercept is left out."""
    table = by_predictor(model.to_frame(level))
    slopes = table.index.get_level_values("term") != "Intercept"
    table = table[slopes] if slopes.any() else table
    ax, places = (
        _axes(ax, (6, 1.2 + min(0.3 * len(table), 2.2 + 0.15 * len(table)))),
        np.arange(len(table)),
    )
    coef = table["coef"].mask(table["aliased"] | table["diverging"])
    ax.axvline(0, color=_FAINT, linewidth=1)
    ax.hlines(places, table["low"], table["high"], color=_INK)
    ax.plot(coef, places, "o", color=_INK, ms=4 if len(table) > 20 else 6)
    if len(table) > 20:
        ax.grid(axis="y", color=_FAINT, alpha=0.25, linewidth=0.5)
    for place in np.flatnonzero(coef.isna()):
        word = "aliased" if table["aliased"].iloc[place] else "diverges"
        ax.annotate(word, (0, place), (4, -3), textcoords="offset points", color=_ACCENT, size=9)
    ax.set_yticks(places, map(_text, table.index), size=8 if len(table) > 20 else None)
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel=f"Coefficient, with its {100 * level:g}% interval")
    return _figure(ax)


def _one_term(fits: Tested, term: Term) -> tuple[np.ndarray | None, np.ndarray]:
    """The coefficients, if there are any, and the logs of the p-values."""
    if isinstance(fits, Model | Models) and term is not None:
        if term not in fits._labels:
            raise ValueError(f"The models have no term {term!r}. They have {list(fits._labels)}.")
        fits, term = fits.fit, fits._labels.get_loc(term)
    if isinstance(fits, Fit | Model | Models):
        if term is None or fits.status.ndim != 1:
            raise ValueError("Give a batch of fits, and the term or the column to plot.")
        coef, log = (fits._flat(a)[:, term] for a in (fits.coef, fits.log_pvalues))
        return np.asarray(coef), np.asarray(log)
    # A scan, a test, or any table of the user's with these columns.
    coef, log = (getattr(fits, name, None) for name in ("coef", "log_pvalues"))
    if log is not None:
        return None if coef is None else np.ravel(coef), np.ravel(log)
    with np.errstate(divide="ignore"):
        return None, np.log(np.ravel(np.asarray(fits)))


def volcano(
    fits: Tested, term: Term = None, fdr: float = 0.05, *, ax: Axes | None = None
) -> Figure:
    """Coefficients against their p-values, with the discoveries marked.

    `fits` is a batch with the number of a column, `Models` with the name of a term, or a scan.
    """
    coef, log = _one_term(fits, term)
    if coef is None:
        raise ValueError("A volcano needs coefficients, and these are only p-values.")
    hit, height = np.asarray(adjust_pvalues(np.exp(log))) < fdr, -log / np.log(10)
    ax, rest = _axes(ax), ~hit & ~np.isnan(log)
    _dots(ax, coef[rest], height[rest], _FAINT, label=f"{rest.sum():,} others")
    discoveries = f"{hit.sum():,} at a false discovery rate of {100 * fdr:g}%"
    _dots(ax, coef[hit], height[hit], _ACCENT, label=discoveries)
    of_term = f" of {_text(term)}" if isinstance(term, str) else ""
    ax.set(xlabel=f"Coefficient{of_term}", ylabel="−log₁₀ p")
    untested = np.isnan(log).sum()
    title = f"{untested:,} without a p-value are not shown" if untested else None
    ax.legend(**_ABOVE, title=title, markerscale=2, alignment="left")
    return _figure(ax)


def pvalue_qq(fits: Tested, term: Term = None, *, ax: Axes | None = None) -> Figure:
    """p-values against uniform ones, with a 95% band and the inflation λ of the median χ².

    `fits` is as for `volcano`, or a batch of tests, or the p-values themselves.
    """
    log = _one_term(fits, term)[1]
    observed = np.sort(log[~np.isnan(log)])
    if not (n := len(observed)):
        raise ValueError("There is no p-value to plot.")
    # Past the first thousands the points overlap, so a few of them draw the same line.
    rank = np.unique(np.r_[1 : min(n, 2000) + 1, np.geomspace(1, n, 2000).round().astype(int)])
    expected, ax = -np.log10(rank / (n + 1)), _axes(ax, (4.5, 4.2))
    _band(ax, n, lambda p: -np.log10(p))
    _dots(ax, expected, -observed[rank - 1] / np.log(10), s=10)
    inflation = stats.chi2.isf(np.exp(np.median(observed)), 1) / stats.chi2.median(1)
    ax.set(xlabel="Expected −log₁₀ p", ylabel="Observed −log₁₀ p")
    ax.set_title(f"{n:,} tests, λ = {inflation:.2f}")
    return _figure(ax)


def _one_response(result: AlongPath, response: int | None) -> AlongPath:
    if np.ndim(result.strengths) == 1:
        return result
    if response is None:
        raise ValueError("This holds many responses: give the number of one as response.")
    return jax.tree.map(lambda a: a[response], result)


def path(result: Path, response: int | None = None, *, ax: Axes | None = None) -> Figure:
    """A `Path`'s coefficients against the strength, with the largest named.

    Those that are not penalised, such as the intercept, are left out.
    """
    result, ax = _one_response(result, response), _axes(ax, (6.5, 4))
    strengths, coef = np.asarray(result.strengths), np.asarray(result.fits._flat(result.coef))
    shrunk = coef[np.argmax(strengths)] == 0
    shown = np.flatnonzero(shrunk if shrunk.any() else np.arange(len(shrunk)) > 0)
    shown = shown[np.argsort(-np.abs(coef[np.argmin(strengths), shown]))]
    for rank, column in enumerate(shown):
        name = _text(result.names[column]) if result.names else f"column {column}"
        style = (
            {"color": f"C{rank}", "label": f" {name}", "zorder": 3}
            if rank < 7
            else {"color": _FAINT, "linewidth": 0.7}
        )
        ax.plot(strengths, coef[:, column], **style)
    ax.set(xscale="log", xlabel="Strength", ylabel="Coefficient")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return _figure(ax)


def cross_validation(
    result: CrossValidation, response: int | None = None, *, ax: Axes | None = None
) -> Figure:
    """A `CrossValidation`'s held-out deviance against the strength, with the two chosen."""
    result, ax = _one_response(result, response), _axes(ax)
    ax.errorbar(
        result.strengths, result.deviance, result.stderr, fmt="o", ms=3, color=_INK, ecolor=_FAINT
    )
    best, one_se = float(result.best_strength), float(result.one_se_strength)
    ax.axvline(best, color=_ACCENT, label="best")
    ax.axvline(one_se, color=_ACCENT, linestyle="--", label="within one standard error")
    ax.set(xscale="log", xlabel="Strength", ylabel="Held-out deviance")
    ax.legend(**_ABOVE)
    return _figure(ax)
