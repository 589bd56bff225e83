"""The analysis of deviance, term by term."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxglm.frames.encoding import Term
from jaxglm.frames.specification import Specification
from jaxglm.inference.hypotheses import Test
from jaxglm.methods.comparisons import compare
from jaxglm.methods.diagnostics import firth_test
from jaxglm.result import Fit

Rows = Iterator[dict[str, ArrayLike]]


def analysis_of_deviance(
    specification: Specification, fit: Fit, kind: str, predictors: list[object]
) -> pd.DataFrame:
    """A row for each term, or for each response and term."""
    if kind not in ("sequential", "drop"):
        raise ValueError(f"kind must be 'sequential' or 'drop'; got {kind!r}.")
    if fit.penalty is not None and fit.penalty.shrinks:
        raise ValueError("The deviances of penalised fits give no test. Fit without the penalty.")
    frame = specification.frame
    terms = [term for term in frame.encoding.terms if term.factors]
    if kind == "drop":  # a term within an interaction cannot be left out on its own
        terms = [
            a for a in terms if not any(a.part == b.part and a.factors < b.factors for b in terms)
        ]
    if not terms:
        return pd.DataFrame(index=pd.Index([], name="term"))
    rows = (_by_deviance if fit.penalty is None else _by_firth)(specification, fit, kind, terms)
    index, tables = pd.Index(frame.left.columns if frame.many else [0], name="response"), []
    for term, row in zip(terms, rows, strict=True):
        several = len(frame.encoding.widths) > 1
        row = {"term": f"{predictors[term.part]}: {term.name}" if several else term.name} | row
        tables.append(
            pd.DataFrame({k: np.broadcast_to(v, len(index)) for k, v in row.items()}, index)
        )
    return pd.concat(tables).reset_index() if frame.many else pd.concat(tables).set_index("term")


def _by_deviance(specification: Specification, fit: Fit, kind: str, terms: list[Term]) -> Rows:
    encoding = specification.frame.encoding

    def without(removed: list[Term]) -> Fit:
        return specification.fit(encoding.without(removed), cov=fit._cov) if removed else fit

    def deviance(part: Fit) -> Array:
        """A deviance at a refit's own α is on another scale, so differences use likelihoods."""
        if np.isnan(fit.deviance).all():
            return -2 * part.log_likelihood
        if fit._alpha_method is None:
            return part.deviance
        return fit.deviance + 2 * (fit.log_likelihood - part.log_likelihood)

    if kind == "sequential":
        fits = [without(terms[k:]) for k in range(len(terms) + 1)]
        pairs = zip(fits[1:], fits, strict=False)
    else:
        pairs = ((fit, without([term])) for term in terms)
    for term, (larger, smaller) in zip(terms, pairs, strict=True):
        columns = ~encoding.without([term])
        test = _wald(larger, columns) if fit._robust else compare(larger, smaller, fit)[0]
        reported = larger if kind == "sequential" else smaller
        yield {
            "df": np.round(larger.df_model - smaller.df_model),
            "deviance": deviance(smaller) - deviance(larger),
            "df_resid": reported.df_resid,
            "residual_deviance": deviance(reported),
            **({"aic": smaller.aic} if kind == "drop" else {}),
            "chi_square" if test.df_denominator is None else "F": test.statistic,
            "pvalue": test.pvalues,
        }


def _by_firth(specification: Specification, fit: Fit, kind: str, terms: list[Term]) -> Rows:
    if kind != "drop":
        raise ValueError("A Firth fit has a penalised test of each term left out: anova('drop').")
    for term in terms:
        columns = np.arange(term.columns.start, term.columns.stop)
        test = firth_test(fit, columns=columns, **specification.arrays)
        yield {"df": test.df, "chi_square": test.statistic, "pvalue": test.pvalues}


def _wald(fit: Fit, columns: np.ndarray) -> Test:
    """The test of the coefficients of these columns of X, but for the aliased ones."""
    tested = columns[fit._layout.columns(len(columns))] if fit._layout else columns
    tested = tested & ~np.atleast_2d(fit._flat(fit.aliased)).all(axis=0)
    return fit._ignoring("aliasing").wald(np.diag(tested.astype(float)))
