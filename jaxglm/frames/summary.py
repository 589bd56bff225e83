"""A model's report, as text and as HTML."""

import html
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from jaxglm.estimation.status import Status
from jaxglm.families.links import is_identity_on_theta
from jaxglm.frames.named import label_text
from jaxglm.methods.diagnostics import firth_test
from jaxglm.numerics.packing import is_numeric
from jaxglm.stored import stored_as

if TYPE_CHECKING:
    from jaxglm.frames.models import Model


@stored_as("Summary")
@dataclass(frozen=True)
class Summary:
    """It prints as text, and renders as a table in a notebook."""

    title: str
    facts: list[tuple[str, str]]
    table: list[list[str]]
    """The first row is the header, and the first column the names."""
    notes: list[str]

    def _coefficients(self) -> pd.DataFrame:
        header, *rows = ([_printable(cell) for cell in row] for row in self.table)
        return pd.DataFrame(rows, columns=header).set_index("").rename_axis(index=None)

    def __str__(self) -> str:
        width = max(len(name) for name, _ in self.facts)
        facts = "\n".join(f"{name:{width}}  {_printable(text)}" for name, text in self.facts)
        with pd.option_context("display.unicode.east_asian_width", True):
            table = "\n".join(map(str.rstrip, self._coefficients().to_string().splitlines()))
        notes = "\n".join(textwrap.fill(_printable(note), 88) for note in self.notes)
        return "\n\n".join(filter(None, [_printable(self.title), facts, table, notes]))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        facts = pd.Series(dict(self.facts)).map(_printable).to_frame().to_html(header=False)
        title, *notes = (html.escape(_printable(text)) for text in (self.title, *self.notes))
        # The two classes keep a notebook from typesetting whatever lies between two $ signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b></p>{facts}'
            f"{self._coefficients().to_html()}{''.join(f'<p>{note}</p>' for note in notes)}</div>"
        )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _number(value: ArrayLike, digits: int = 4) -> str:
    number = np.asarray(value, float).item()
    if 1e4 <= abs(number) < 1e12:
        return f"{number:,.{max(digits - 4, 0) // 2}f}"
    return "-" if np.isnan(number) else f"{number:#.{digits}g}".rstrip(".")


def _count(value: ArrayLike) -> str:
    return f"{np.asarray(value, float).item():,.1f}".removesuffix(".0")


def _pvalue(p: float) -> str:
    return f"{p:.3f}" if p >= 1e-3 else f"{p:.1e}" if p > 0 else "<1e-300"


def _described(part: object) -> str:
    """A family or a penalty, with those of its parameters that are single numbers."""
    scalars = {k: np.asarray(v) for k, v in vars(part).items() if is_numeric(v) and not np.ndim(v)}
    listed = [f"{name}={v:.4g}" for name, v in scalars.items() if v.dtype.kind == "f"]
    listed += [_described(inner)] if (inner := getattr(part, "family", None)) else []
    return type(part).__name__ + (f"({', '.join(listed)})" if listed else "")


def _facts(model: "Model") -> dict[str, str]:
    fit, options, frame = model.fit, model._specification, model._frame
    family = _described(frame.family if np.ndim(fit.dispersion) else fit.family)
    facts = {"Response": frame.response.label}
    if frame.family.has_link:
        facts["Family"] = f"{family}, {fit.link.name} link"
    else:
        facts["Likelihood"] = family
        facts["Likelihood"] += f", {fit.link.name} link" * (not is_identity_on_theta(fit.link))
    if fit._alpha_method is not None or "alpha" in fit._parameters():
        alpha = vars(getattr(fit.family, "family", fit.family))["alpha"]
        facts["Alpha"] = (
            f"{_number(alpha)} (stderr {_number(model.alpha_stderr)}), "
            f"estimated by {'Cox-Reid' if fit._uses_t else 'maximum likelihood'}"
        )
    facts |= {name.capitalize(): frame.sources.get(name, "given") for name in frame.by_row}
    facts["Rows"] = f"{_count(fit.nobs)} used, {model.rows_dropped:,} dropped as missing"
    if unweighted := np.sum(frame.total_weights == 0):
        facts["Rows"] += f", {unweighted:,} of weight 0"
    if fit.penalty is not None:
        standardized = ", standardized" * getattr(fit.penalty, "standardize", False)
        validated = ", cross-validated" * (model.cv is not None)
        facts["Penalty"] = _described(fit.penalty) + standardized + validated
    if fit.correlation is not None:
        facts["Correlation"] = options.correlation or "independence"
        if options.correlation in ("exchangeable", "ar1"):
            facts["Correlation"] += f", {_number(fit.correlation)}"
    facts["Covariance"] = _COVARIANCES.get(str(fit._cov), str(fit._cov))
    method = options.dispersion
    if method is None and (frame.family.has_dispersion or fit.correlation is not None):
        method = "pearson"
    if np.ndim(fit.dispersion):
        facts["Residual sd"] = ", ".join(map(_number, np.sqrt(np.diag(fit.dispersion))))
    elif isinstance(method, str):
        facts["Dispersion"] = f"{_number(fit.dispersion)} ({method})"
    elif (fit._layout is None and frame.family.has_link) or fit.dispersion != 1:
        facts["Dispersion"] = f"{float(fit.dispersion):g} (fixed)"
    if not np.isnan(fit.deviance):
        facts["Deviance"] = f"{_number(fit.deviance, 6)} on {_count(fit.df_resid)} df"
        facts["Null deviance"] = _number(model.null_deviance, 6)
    if not np.isnan(fit.log_likelihood):
        facts["Log-likelihood"] = _number(fit.log_likelihood, 6)
    criteria = f"{_number(fit.aic, 6)}, {_number(fit.bic, 6)}"
    facts["AIC, BIC"] = "none: no likelihood" if np.isnan(fit.aic) else criteria
    facts["Status"] = f"{Status(int(fit.status)).name} in {int(fit.iterations)} iterations"
    return facts


_FIRTH = (
    "The tests are penalised likelihood ratios. The intervals are Wald's; those of "
    "conf_int(method='profile') agree with the tests."
)
_COVARIANCES = {
    "expected": "expected information",
    "observed": "observed information",
    "CR2": "CR2, with Satterthwaite's df",
}


def by_predictor(table: pd.DataFrame) -> pd.DataFrame:
    """A table of coefficients, with the rows of each predictor together."""
    predictors = pd.factorize(table.index.get_level_values(0))[0]
    return table.iloc[np.argsort(predictors, kind="stable")]


def summarise(model: "Model", level: float, exponentiate: bool) -> Summary:
    fit, own_df = model.fit, model.fit._satterthwaite is not None
    tests: dict[str, tuple[str, Callable[[float], str]]] = {}
    frame = model.to_frame(level, exponentiate=exponentiate)
    frame["df"], notes = np.asarray(fit._flat(fit.df_coef)), []
    name = "t" if fit._uses_t or own_df else "z"
    if fit.penalty is not None and not fit.penalty.shrinks and not fit._robust:
        test = firth_test(fit, **model._specification.arrays)
        frame["statistic"], frame["pvalue"] = fit._flat(test.statistic), fit._flat(test.pvalues)
        name, notes = "chi2", [_FIRTH]
    tests[name] = ("statistic", "{:.2f}".format)
    tests |= {"df": ("df", _count)} if own_df else {}
    tests["p"] = ("pvalue", _pvalue)
    ends = [f"{100 * end:g}%" for end in ((1 - level) / 2, (1 + level) / 2)]
    table, frame = (
        [["", "exp(coef)" if exponentiate else "coef", "stderr", *tests, *ends]],
        by_predictor(frame),
    )
    for label, row in frame.iterrows():
        tested = ["-" if np.isnan(row.pvalue) else text(row[key]) for key, text in tests.values()]
        cells = [_number(row.coef), _number(row.stderr), *tested]
        cells += [_number(row.low), _number(row.high)]
        if row.aliased or row.diverging:
            word = (
                "aliased"
                if row.aliased
                else f"diverges ({'+' if row.coef > exponentiate else '-'})"
            )
            cells = [word, *[""] * (len(cells) - 1)]
        table.append([label_text(label), *cells])
    if "thresholds" in fit._parameters():
        for (label, value), error in zip(
            model.thresholds.items(), fit.thresholds_stderr, strict=True
        ):
            table.append(
                [f"threshold {label}", _number(value), _number(error), *[""] * (len(tests) + 2)]
            )
        notes += ["The thresholds are not exponentiated."] * exponentiate
    notes += [] if fit.converged else [model.message]
    if aliased := model._names_where(fit.aliased):
        notes.insert(0, f"Aliased with the terms before them, and left out: {', '.join(aliased)}.")
    return Summary(model.formula, list(_facts(model).items()), table, notes)
