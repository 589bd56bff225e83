"""Plots, as `jaxglm.plots`. Each returns a matplotlib figure, and draws on `ax` if one is given."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from jaxglm.frames.effects import compared_levels
from jaxglm.inference.quantiles import has_quantiles
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import adjust_pvalues

_INK, _ACCENT, _FAINT = "#2b5d8a", "#c8502d", "#9aa3ab"


def _text(name: Any) -> str:
    """A user's name, which matplotlib would typeset between two $ signs."""
    return (": ".join(map(str, name)) if isinstance(name, tuple) else str(name)).replace("$", r"\$")


def _axes(ax: Any, size: tuple[float, float] = (5.5, 4)) -> Any:
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _dots(ax: Any, x: Any, y: Any, color: str = _INK, **options: Any) -> None:
    crowded = len(x) > 2000
    style = {"s": 5 if crowded else 14, "alpha": 0.4 if crowded else 0.65, "rasterized": crowded}
    ax.scatter(x, y, color=color, linewidths=0, **style | options)


def _trend(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    """The means of y in bins of x that hold equal numbers of rows."""
    bins = np.array_split(np.argsort(x), int(np.clip(len(x) // 25, 2, 20)))
    if len(x) >= 20:
        ax.plot(*np.array([[x[b].mean(), y[b].mean()] for b in bins]).T, color=_ACCENT)


def diagnostics(model: Any) -> Figure:
    """Four plots of a `Model`'s residuals: quantile residuals, if the family has them."""
    fit = model.fit
    scaled = fit.family.has_dispersion or fit.dispersion == 1
    quantile = has_quantiles(fit.family) and scaled
    table = model.influence().reset_index(names="label", drop=model._study.index.nlevels > 1)
    kind = "quantile" if quantile else "pearson"
    residuals = model.residuals(kind).to_numpy() / (1 if quantile else np.sqrt(fit.dispersion))
    eta = model.predict(scale="link").to_numpy()
    shown = np.isfinite(residuals) & np.isfinite(eta) & (table["leverage"].to_numpy() > 0)
    residuals, eta, table = residuals[shown], eta[shown], table[shown]

    figure, grid = plt.subplots(2, 2, figsize=(9, 6.8), layout="constrained")
    first, second, third, fourth = (_axes(ax) for ax in grid.ravel())
    figure.suptitle(_text(model.formula), wrap=True)
    name = f"{kind.capitalize()} residual"
    first.axhline(0, color=_FAINT, linewidth=1)
    for ax, y, label in ((first, residuals, name), (third, np.abs(residuals) ** 0.5, f"√|{name}|")):
        _dots(ax, eta, y)
        _trend(ax, eta, y)
        ax.set(xlabel="Linear predictor", ylabel=label)

    rank = np.arange(1, len(residuals) + 1)
    normal = stats.norm.ppf((rank - 0.5) / len(rank))
    some = np.unique(
        np.searchsorted(normal, np.linspace(normal[0], normal[-1], 200)).clip(0, len(rank) - 1)
    )
    band = [stats.norm.ppf(stats.beta.ppf(q, rank[some], rank[::-1][some])) for q in (0.025, 0.975)]
    second.fill_between(normal[some], *band, color=_FAINT, alpha=0.3, linewidth=0)
    second.axline((0, 0), slope=1, color=_FAINT, linewidth=1)
    _dots(second, normal, np.sort(residuals))
    second.set(xlabel="Normal quantile", ylabel=name)

    _dots(fourth, table["leverage"], table["cooks_distance"])
    for position, row in table.nlargest(3, "cooks_distance").iterrows():
        point = (row["leverage"], row["cooks_distance"])
        fourth.annotate(
            _text(model._study.index[position]), point, (4, 2), textcoords="offset points", size=8
        )
    fourth.set(xlabel="Leverage", ylabel="Cook's distance")
    return figure


def effect(model: Any, variable: str, level: float = 0.95, *, ax: Any = None) -> Figure:
    """A `Model`'s mean against one variable, with its band.

    Other numbers are at their medians and other factors at their commonest levels. An exposure
    is 1, and an offset at its median.
    """
    study = model._study
    rows, encoding = study.rows, study.encoding
    if variable not in encoding.variables:
        raise ValueError(f"The formula has no variable {variable!r}. It has {encoding.variables}.")

    levels, x = compared_levels(study, variable), rows[variable]
    grid = levels or np.linspace(x.min(), x.max(), 200)
    typical = {
        name: rows[name].median()
        if name in encoding.numeric and not compared_levels(study, name)
        else rows[name].mode()[0]
        for name in encoding.variables
    }
    frame = pd.DataFrame(typical | {variable: grid})
    offset = study.by_row["offset"].median() if "offset" in study.by_row else None
    exposure = 1 if "exposure" in study.by_row else None
    found = model.predict_interval(frame, level, offset=offset, exposure=exposure)

    ax = _axes(ax)
    mean, low, high = (pd.DataFrame(found[name]) for name in ("mean", "low", "high"))
    several = mean.shape[1] > 1
    for k, outcome in enumerate(mean):
        m, a, b = (table.iloc[:, k].to_numpy() for table in (mean, low, high))
        style = {"color": f"C{k}" if several else _INK, "label": f" {_text(outcome)}"}
        if levels:
            places = np.arange(len(grid)) + 0.12 * (k - (mean.shape[1] - 1) / 2)
            ax.errorbar(places, m, (m - a, b - m), fmt="o", capsize=3, **style)
        else:
            ax.plot(grid, m, **style)
            ax.fill_between(grid, a, b, color=style["color"], alpha=0.2, linewidth=0)
    if levels:
        ax.set_xticks(range(len(grid)), map(_text, grid), rotation=45 * (len(grid) > 6))
        ax.set_xlim(-0.5, len(grid) - 0.5)
    else:
        rug = np.unique(x.to_numpy(float))
        rug = rug[:: len(rug) // 500 + 1]
        ax.plot(rug, 0 * rug + 0.015, "|", color=_FAINT, transform=ax.get_xaxis_transform())
    per = f" per unit of {study.sources.get('exposure', 'exposure')}" if exposure else ""
    ax.set(xlabel=_text(variable), ylabel=_text(f"Mean of {study.response.label}{per}"))
    if several:
        ax.legend(frameon=False)
    return ax.figure


def coefficients(model: Any, level: float = 0.95, *, ax: Any = None) -> Figure:
    """A `Model`'s coefficients with their intervals. The intercept is left out."""
    table = model.to_frame(level)
    if table.index.nlevels > 1:
        table = table.iloc[
            np.argsort(pd.factorize(table.index.get_level_values(0))[0], kind="stable")
        ]
    slopes = table.index.get_level_values("term") != "Intercept"
    table = table[slopes] if slopes.any() else table
    ax, places = _axes(ax, (6, 1.2 + 0.3 * len(table))), np.arange(len(table))
    coef = table["coef"].mask(table["aliased"] | table["diverging"])
    ax.axvline(0, color=_FAINT, linewidth=1)
    ax.hlines(places, table["low"], table["high"], color=_INK)
    ax.plot(coef, places, "o", color=_INK)
    for place in np.flatnonzero(coef.isna()):
        word = "aliased" if table["aliased"].iloc[place] else "diverges"
        ax.annotate(word, (0, place), (4, -3), textcoords="offset points", color=_ACCENT, size=9)
    ax.set_yticks(places, map(_text, table.index))
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel=f"Coefficient, with its {100 * level:g}% interval")
    return ax.figure


def _one_term(fits: Any, term: Any) -> tuple[Any, np.ndarray]:
    """The coefficients, if there are any, and the logs of the p-values."""
    if isinstance(fit := getattr(fits, "fit", fits), Fit):
        if term is None or fit.status.ndim != 1:
            raise ValueError("Give a batch of fits, and the term or the column to plot.")
        if fit is not fits and term not in fits._labels:
            raise ValueError(f"The models have no term {term!r}. They have {list(fits._labels)}.")
        column = term if fit is fits else fits._labels.get_loc(term)
        return tuple(np.asarray(fit._flat(a))[:, column] for a in (fit.coef, fit.log_pvalues))  # pyright: ignore[reportReturnType]
    if hasattr(fits, "log_pvalues"):
        coef = getattr(fits, "coef", None)
        return None if coef is None else np.ravel(coef), np.ravel(fits.log_pvalues)
    with np.errstate(divide="ignore"):
        return None, np.log(np.ravel(fits))


def volcano(fits: Any, term: Any = None, fdr: float = 0.05, *, ax: Any = None) -> Figure:
    """Coefficients against their p-values, with the discoveries marked.

    `fits` is a batch with the number of a column, `Models` with the name of a term, or a scan.
    """
    coef, log = _one_term(fits, term)
    if coef is None:
        raise ValueError("A volcano needs coefficients, and these are only p-values.")
    hit, height = np.asarray(adjust_pvalues(np.exp(log))) < fdr, -log / np.log(10)
    ax, rest = _axes(ax), ~hit & ~np.isnan(log)
    _dots(ax, coef[rest], height[rest], _FAINT, label=f"{rest.sum():,} others")
    _dots(
        ax,
        coef[hit],
        height[hit],
        _ACCENT,
        label=f"{hit.sum():,} at a false discovery rate of {100 * fdr:g}%",
    )
    ax.set(
        xlabel=f"Coefficient of {_text(term)}" if isinstance(term, str) else "Coefficient",
        ylabel="−log₁₀ p",
    )
    untested = (
        f"{np.isnan(log).sum():,} without a p-value are not shown" if np.isnan(log).any() else None
    )
    ax.legend(
        frameon=False,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=2,
        title=untested,
        markerscale=2,
        alignment="left",
    )
    return ax.figure


def pvalue_qq(fits: Any, term: Any = None, *, ax: Any = None) -> Figure:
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
    band = [-np.log10(stats.beta.ppf(q, rank, n + 1 - rank)) for q in (0.025, 0.975)]
    ax.fill_between(expected, *band, color=_FAINT, alpha=0.3, linewidth=0)
    ax.axline((0, 0), slope=1, color=_FAINT, linewidth=1)
    _dots(ax, expected, -observed[rank - 1] / np.log(10), s=10)
    inflation = stats.chi2.isf(np.exp(np.median(observed)), 1) / stats.chi2.median(1)
    ax.set(
        xlabel="Expected −log₁₀ p",
        ylabel="Observed −log₁₀ p",
        title=f"{n:,} tests, λ = {inflation:.2f}",
    )
    return ax.figure


def _one_response(result: Any, response: int | None) -> Any:
    if np.ndim(result.strengths) == 1:
        return result
    if response is None:
        raise ValueError("This holds many responses: give the number of one as response.")
    return jax.tree.map(lambda a: a[response], result)


def path(found: Any, response: int | None = None, *, ax: Any = None) -> Figure:
    """A `Path`'s coefficients against the strength, with the largest named.

    Those that are not penalised, such as the intercept, are left out.
    """
    found, ax = _one_response(found, response), _axes(ax, (6.5, 4))
    strengths, coef = np.asarray(found.strengths), np.asarray(found.fits._flat(found.coef))
    held = coef[np.argmax(strengths)] == 0
    shown = np.flatnonzero(held if held.any() else np.arange(len(held)) > 0)
    shown = shown[np.argsort(-np.abs(coef[np.argmin(strengths), shown]))]
    for rank, column in enumerate(shown):
        name = _text(found.names[column]) if found.names else f"column {column}"
        style = (
            {"color": f"C{rank}", "label": f" {name}", "zorder": 3}
            if rank < 7
            else {"color": _FAINT, "linewidth": 0.7}
        )
        ax.plot(strengths, coef[:, column], **style)
    ax.set(xscale="log", xlabel="Strength", ylabel="Coefficient")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax.figure


def cross_validation(found: Any, response: int | None = None, *, ax: Any = None) -> Figure:
    """A `CrossValidation`'s held-out deviance against the strength, with the two chosen."""
    found, ax = _one_response(found, response), _axes(ax)
    ax.errorbar(
        found.strengths, found.deviance, found.stderr, fmt="o", ms=3, color=_INK, ecolor=_FAINT
    )
    ax.axvline(found.best_strength, color=_ACCENT, label="best")
    ax.axvline(
        found.one_se_strength, color=_ACCENT, linestyle="--", label="within one standard error"
    )
    ax.set(xscale="log", xlabel="Strength", ylabel="Held-out deviance")
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return ax.figure
