"""The analysis of deviance, term by term."""

from typing import Any

import numpy as np
import pandas as pd

from jaxglm.frames.encoding import Term
from jaxglm.frames.study import Study
from jaxglm.inference.hypotheses import Test
from jaxglm.methods.comparisons import compare
from jaxglm.methods.diagnostics import firth_test
from jaxglm.penalties.shrinkage import Firth
from jaxglm.result import Fit


def analysis_of_deviance(study: Study, fit: Fit, kind: str, predictors: list[Any]) -> pd.DataFrame:
    """A row for each term, or for each response and term."""
    if kind not in ("sequential", "drop"):
        raise ValueError(f"kind must be 'sequential' or 'drop'; got {kind!r}.")
    if isinstance(fit.penalty, Firth):
        return _by_firth(study, fit, kind)
    if fit.penalty is not None:
        raise ValueError("The deviances of penalised fits do not give a test. Fit it without.")
    encoding = study.encoding
    terms = [term for term in encoding.terms if term.factors]

    def without(gone: list[Term]) -> Fit:
        columns = np.ones(len(encoding.names), bool)
        for term in gone:
            columns[term.columns] = False
        return study.fit(columns, cov=fit._cov) if gone else fit

    def deviance(part: Fit) -> Any:
        """A deviance at a refit's own α is on another scale, so differences use likelihoods."""
        if fit._alpha_method is None:
            return part.deviance
        return fit.deviance + 2 * (fit.log_likelihood - part.log_likelihood)

    if kind == "sequential":
        fits = [without(terms[k:]) for k in range(len(terms) + 1)]
        pairs = list(zip(terms, fits[1:], fits, strict=False))
    else:
        pairs = [(term, fit, without([term])) for term in _droppable(terms)]

    tables = []
    for term, larger, smaller in pairs:
        test = (
            _wald(larger, term, len(encoding.names))
            if fit._robust
            else compare(larger, smaller, fit)[0]
        )
        left = larger if kind == "sequential" else smaller
        columns = {
            "term": f"{predictors[term.part]}: {term.name}"
            if len(encoding.widths) > 1
            else term.name,
            "df": np.round(larger.df_model - smaller.df_model),
            "deviance": deviance(smaller) - deviance(larger),
            "df_resid": left.df_resid,
            "residual_deviance": deviance(left),
            "chi_square" if test.df_denominator is None else "F": test.statistic,
            "pvalue": test.pvalues,
        }
        tables.append(columns)
    return _table(study, tables)


def _droppable(terms: list[Term]) -> list[Term]:
    """A term within an interaction cannot be left out on its own."""
    return [
        a
        for a in terms
        if a.factors and not any(a.part == b.part and a.factors < b.factors for b in terms)
    ]


def _table(study: Study, rows: list[dict[str, Any]]) -> pd.DataFrame:
    if not rows:
        return pd.DataFrame(index=pd.Index([], name="term"))
    index = pd.Index(study.left.columns if study.many else [0], name="response")
    table = pd.concat(
        pd.DataFrame({k: np.broadcast_to(v, len(index)) for k, v in row.items()}, index)
        for row in rows
    )
    return table.reset_index() if study.many else table.set_index("term")


def _by_firth(study: Study, fit: Fit, kind: str) -> pd.DataFrame:
    if kind != "drop":
        raise ValueError(
            "A Firth fit has penalised tests of each term left out: use anova('drop')."
        )
    rows = []
    for term in _droppable(study.encoding.terms):
        columns = np.arange(term.columns.start, term.columns.stop)
        test = firth_test(fit, columns=columns, **study.arrays)
        rows.append(
            {"term": term.name, "df": test.df, "chi_square": test.statistic, "pvalue": test.pvalues}
        )
    return _table(study, rows)


def _wald(fit: Fit, term: Term, p: int) -> Test:
    columns = fit._layout.columns(p) if fit._layout else np.arange(p)
    aliased = np.atleast_2d(fit._flat(fit.aliased)).all(axis=0)
    tested = np.isin(columns, np.arange(p)[term.columns]) & ~aliased
    # The table is of the design without its aliased columns.
    return fit._ignoring("aliasing").wald(np.diag(tested.astype(float)))
