"""Pickles from each release must open whole. The files in `stored/` are never rewritten."""

import datetime
import pickle

import numpy as np
import pandas as pd
from support import ROOT, assert_same

import jaxglm as jg

DATA = pd.DataFrame(
    {
        "y": [3, 0, 7, 2, 5, 9, 1, 4, 6, 12.0],
        "x": [0.1, -1, 0.8, np.nan, 0.3, 1.1, -0.6, 0.2, 0.5, 1.4],
        "kind": pd.Categorical(list("abbababaab"), ["b", "a"]),
        "years": [1, 2, 1, 1, 2, 3, 1, 1, 2, 2],
    },
    index=list("klmnopqrst"),
)


def model():
    return jg.glm("y ~ center(x) + kind", DATA, jg.Poisson(), exposure="years")


def test_format_1():
    stored, fresh = pickle.loads((ROOT / "tests/stored/1.pickle").read_bytes()), model()
    assert_same(stored["model"].fit, fresh.fit, 1e-8)
    pd.testing.assert_series_equal(stored["model"].predict(DATA), fresh.predict(DATA))
    pd.testing.assert_series_equal(stored["model"].predict(), fresh.predict())
    assert "9 used, 1 dropped" in str(stored["model"].summary())
    genes, classes = stored["genes"], stored["classes"]
    assert len(genes) == len(genes.family.alpha) == 2
    assert np.isfinite(genes.pvalues).all()
    assert classes.penalty.strength == 0.1
    np.testing.assert_allclose(classes.predict(np.eye(2)).sum(axis=1), 1)


def test_format_1_formulas_keep_the_meaning_they_were_fitted_with():
    """The file has each model of jaxglm 0.2 with what it predicted for these rows."""
    rows = DATA.assign(
        kind=DATA.kind.cat.set_categories(["b", "unused", "a"]),
        day=[datetime.date(2024, 1, 1 + k % 3) for k in range(10)],
    )
    for stored, predicted in pickle.loads((ROOT / "tests/stored/1-formulas.pickle").read_bytes()):
        for copy in (stored, pickle.loads(pickle.dumps(stored))):
            np.testing.assert_allclose(copy.predict(rows), predicted, err_msg=copy.formula)


def test_format_1_fits_report_what_they_did():
    """Each fit of release 0.2 is stored beside what it reported then."""
    stored = pickle.loads((ROOT / "tests/stored/1-fits.pickle").read_bytes())
    for name, (fit, said) in stored["fits"].items():
        rows = said.pop("rows")
        got = {"cov": fit.cov, "pvalues": fit.pvalues, "conf_int": fit.conf_int()}
        got |= {"predict": fit.predict(rows), "predict_interval": fit.predict_interval(rows)}
        for what, want in said.items():
            np.testing.assert_allclose(got[what], want, rtol=1e-9, err_msg=f"{name}: {what}")
    assert np.isnan(stored["fits"]["separated"][0].wald([0, 1, 1, 0]).pvalues)
    assert np.isinf(stored["fits"]["gee"][0].df_coef).all()
    again = jg.moderate(stored["fits"]["genes"][0])
    np.testing.assert_array_equal(np.isnan(again.stderr), again.aliased | again.diverging)
    found, coef = stored["bootstrap"]
    np.testing.assert_array_equal(found.coef, coef)
