"""A model's report, as text and as HTML."""

import html
import textwrap
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxglm.estimation.status import Status
from jaxglm.families.links import LINKS, NaturalLink
from jaxglm.families.vectors import UsualParameters
from jaxglm.frames.study import Study
from jaxglm.result import Fit


@dataclass(frozen=True)
class Summary:
    """It prints as text, and renders as a table in a notebook."""

    title: str
    facts: list[tuple[str, str]]
    table: list[list[str]]
    """The first row is the header, and the first column the names."""
    notes: list[str]

    def __str__(self) -> str:
        def line(cells: list[str], widths: list[int], right: bool) -> str:
            padded = [
                " " * (w - _width(c)) + c if right and k else c + " " * (w - _width(c))
                for k, (c, w) in enumerate(zip(cells, widths, strict=True))
            ]
            return "  ".join(padded).rstrip()

        blocks = []
        for rows, right in ((self.facts, False), (self.table, True)):
            rows = [[_printable(cell) for cell in row] for row in rows]
            widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
            blocks.append("\n".join(line(row, widths, right) for row in rows))
        notes = [textwrap.fill(_printable(note), 88) for note in self.notes]
        return "\n\n".join(
            [_printable(self.title), *blocks, *(["\n".join(notes)] if notes else [])]
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def cell(tag: str, text: str, side: str) -> str:
            return f'<{tag} style="text-align: {side}">{_escaped(text)}</{tag}>'

        def row(cells: Any, tag: str, side: str) -> str:
            rest = "".join(cell(tag, text, side) for text in cells[1:])
            return f"<tr>{cell('th', cells[0], 'left')}{rest}</tr>"

        facts = "".join(row(fact, "td", "left") for fact in self.facts)
        body = "".join(row(cells, "td", "right") for cells in self.table[1:])
        notes = "".join(f"<p>{_escaped(note)}</p>" for note in self.notes)
        # The two classes keep a notebook from typesetting whatever lies between two $ signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_escaped(self.title)}</b></p>'
            f"<table>{facts}</table><table><thead>{row(self.table[0], 'th', 'right')}</thead>"
            f"<tbody>{body}</tbody></table>{notes}</div>"
        )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    return html.escape(_printable(text))


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def _number(value: Any, digits: int = 4) -> str:
    value = float(value)
    if np.isnan(value):
        return "-"
    return (
        f"{value:,.{max(digits - 4, 0) // 2}f}"
        if 1e4 <= abs(value) < 1e12
        else f"{value:#.{digits}g}".rstrip(".")
    )


def _count(value: Any) -> str:
    return f"{float(value):,.1f}".removesuffix(".0")


def _described(part: Any) -> str:
    """A family or a penalty, with those of its parameters that are single numbers."""
    fields = [
        (k, v) for k, v in vars(part).items() if np.ndim(v) == 0 and np.asarray(v).dtype.kind == "f"
    ]
    listed = ", ".join(f"{name}={float(value):.4g}" for name, value in fields)
    return type(part).__name__ + (f"({listed})" if listed else "")


def link_name(link: Any) -> str:
    if isinstance(link, NaturalLink) and isinstance(link.fn, UsualParameters):
        return link_name(link.fn.link) + ("" if link.fn.family.response_rank else ", log")
    if isinstance(link, NaturalLink):
        return "canonical" if link.fn is None else "custom"
    return next((name for name, known in LINKS.items() if type(known) is type(link)), "custom")


def _facts(model: Any, study: Study) -> list[tuple[str, str]]:
    fit: Fit = model.fit
    family = _described(study.family if np.ndim(fit.dispersion) else fit.family)
    weights = [a for k in ("weights", "frequency") if (a := study.arrays[k]) is not None]
    unweighted = int(np.sum(~np.all([np.ones(study.kept.sum()), *weights], axis=0)))
    rows = f"{_count(fit.nobs)} used, {model.rows_dropped:,} dropped as missing"
    facts = [
        ("Response", study.response.label),
        ("Family", f"{family}, {link_name(fit.link)} link"),
        *[(name.capitalize(), study.sources.get(name, "given")) for name in study.by_row],
        ("Rows", rows + f", {unweighted:,} of weight 0" * (unweighted > 0)),
    ]
    if fit._alpha_method is not None:
        facts.insert(
            2, ("Alpha", f"estimated by {'Cox-Reid' if fit._uses_t else 'maximum likelihood'}")
        )
    if fit.penalty is not None:
        notes = ", standardized" * getattr(
            fit.penalty, "standardize", False
        ) + ", cross-validated" * (model.cv is not None)
        facts.append(("Penalty", _described(fit.penalty) + notes))
    if fit.correlation is not None:
        kind = study.options["correlation"] or "independence"
        shown = kind in ("exchangeable", "ar1")
        facts.append(("Correlation", f"{kind}, {_number(fit.correlation)}" if shown else kind))
    names = {"expected": "expected information", "observed": "observed information"}
    names["CR2"] = "CR2, with Satterthwaite's df"
    facts.append(("Errors", names.get(str(fit._cov), str(fit._cov))))
    if np.ndim(fit.dispersion):
        facts.append(("Residual sd", ", ".join(map(_number, np.sqrt(np.diag(fit.dispersion))))))
    elif fit._layout is None or fit.dispersion != 1:
        method = study.options["dispersion"]
        method = method if isinstance(method, str) else "pearson"
        estimated = (
            isinstance(study.options["dispersion"], str)
            or (study.options["dispersion"] is None and study.family.has_dispersion)
            or fit.correlation is not None
        )
        facts.append(
            (
                "Dispersion",
                f"{_number(fit.dispersion)} ({method})"
                if estimated
                else f"{float(fit.dispersion):g} (fixed)",
            )
        )
    if not np.isnan(fit.deviance):
        facts.append(("Deviance", f"{_number(fit.deviance, 6)} on {_count(fit.df_resid)} df"))
        facts.append(("Null deviance", _number(model.null_deviance, 6)))
    if not np.isnan(fit.log_likelihood):
        facts.append(("Log-likelihood", _number(fit.log_likelihood, 6)))
    facts.append(
        (
            "AIC, BIC",
            "none: no likelihood"
            if np.isnan(fit.aic)
            else f"{_number(fit.aic, 6)}, {_number(fit.bic, 6)}",
        )
    )
    return [
        *facts,
        ("Status", f"{Status(int(fit.status)).name} in {int(fit.iterations)} iterations"),
    ]


def summarise(model: Any, study: Study, level: float) -> Summary:
    frame, fit = model.to_frame(level), model.fit
    own_df = ["df"] * (fit._satterthwaite is not None)
    frame["df"] = fit._flat(fit.df_coef)
    if frame.index.nlevels > 1:
        frame = frame.iloc[np.argsort(fit._layout.owners(len(study.encoding.names)), kind="stable")]
    ends = [f"{100 * end:g}%" for end in ((1 - level) / 2, (1 + level) / 2)]
    table = [["", "coef", "stderr", "t" if fit._uses_t or own_df else "z", *own_df, "p", *ends]]
    for label, row in frame.iterrows():
        name = ": ".join(map(str, label)) if isinstance(label, tuple) else str(label)
        if row["aliased"] or row["diverging"]:
            sign = "+" if row["coef"] > 0 else "-"
            blanks = [""] * (len(table[0]) - 2)
            table.append([name, "aliased" if row["aliased"] else f"diverges ({sign})", *blanks])
            continue
        p = row["pvalue"]
        tests = (
            ["-"] * (2 + len(own_df))
            if np.isnan(p)
            else [
                f"{row['statistic']:.2f}",
                *(_count(row[column]) for column in own_df),
                f"{p:.3f}" if p >= 1e-3 else f"{p:.1e}" if p > 0 else "<1e-300",
            ]
        )
        table.append(
            [
                name,
                *map(_number, row[["coef", "stderr"]]),
                *tests,
                *map(_number, row[["low", "high"]]),
            ]
        )
    notes = [] if fit.converged else [model.message]
    if aliased := model._names_where(fit.aliased):
        notes.insert(0, f"Aliased with the terms before them, and left out: {', '.join(aliased)}.")
    return Summary(study.formula, _facts(model, study), table, notes)
