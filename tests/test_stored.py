"""Pickles from each release must open whole. The files in `stored/` are never rewritten."""

import copy
import datetime
import io
import pickle
import pickletools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from stored import write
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
        for again in (stored, pickle.loads(pickle.dumps(stored))):
            np.testing.assert_allclose(again.predict(rows), predicted, err_msg=again.formula)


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
    resampled, coef = stored["bootstrap"]
    np.testing.assert_array_equal(resampled.coef, coef)


FILES = ["1-results", "2-results"]
RESULTS = {
    name: pickle.loads((ROOT / f"tests/stored/{name}.pickle").read_bytes()) for name in FILES
}


def modules_named(pickled):
    """The modules from which loading takes anything, in nested pickles too."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, bytes) and argument.startswith(b"\x80") and b"jaxglm" in argument:
            names |= modules_named(argument)
    return names


def assert_names_nothing_internal(pickled):
    assert {name for name in modules_named(pickled) if name.startswith("jaxglm")} == {"jaxglm"}
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, str) and argument.startswith("jaxglm."):
            assert isinstance(eval(argument, {"jaxglm": jg}), type), argument
            assert argument.count(".") == 1 or argument.startswith("jaxglm.nn.")


@pytest.mark.parametrize("name", RESULTS[FILES[0]])
@pytest.mark.parametrize("file", FILES)
def test_every_kind_of_result_reports_what_it_did(file, name):
    pickled, said = RESULTS[file][name]
    stored = pickle.loads(pickled)
    assert_names_nothing_internal(again := pickle.dumps(stored))
    for result in (stored, pickle.loads(again), copy.copy(stored), copy.deepcopy(stored)):
        got = jax.tree.leaves_with_path(write.report(result))
        for (where, value), want in zip(got, jax.tree.leaves(said), strict=True):
            if want.dtype.kind == "f":
                tolerance = 1e-4 if want.dtype == np.float32 else 1e-9
                np.testing.assert_allclose(value, want, tolerance, 1e-12, err_msg=str(where))
            else:
                np.testing.assert_array_equal(value, want, str(where))


@pytest.mark.parametrize("file", FILES)
def test_a_stored_model_is_refitted_as_it_was_fitted(file):
    for name in ("model", "gee model", "validated model"):
        stored = pickle.loads(RESULTS[file][name][0])
        assert_same(stored._specification.fit(), stored.fit, 1e-6, ["coef", "deviance"])
        assert stored._specification.fit()._cov == stored.fit._cov


@pytest.mark.parametrize(("file", "name"), [("1-results", "two designs"), ("2-results", "model")])
def test_a_pickle_opens_in_a_process_that_has_not_imported_jaxglm(file, name):
    code = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).deviance, 'pandas' in sys.modules)"
    )
    pickled = RESULTS[file][name][0]
    got = subprocess.check_output([sys.executable, "-c", code], input=pickled, cwd=ROOT / "tests")
    assert got.decode().split() == [str(pickle.loads(pickled).deviance), str(name == "model")]


def test_a_stored_model_derives_nothing_from_its_data_again():
    stored = pickle.loads(RESULTS["2-results"]["model"][0])
    want = stored.predict(write.DATA)
    stored = pickle.loads(RESULTS["2-results"]["model"][0])
    # Other knots and another centre would follow from these columns. The sampled rows that would
    # give the change away are removed too.
    stored._frame.right[["x", "z"]] *= 2
    stored._frame.encoding.checks.clear()
    pd.testing.assert_series_equal(stored.predict(write.DATA), want)


def test_a_stored_model_refuses_a_function_that_has_changed(monkeypatch):
    monkeypatch.setattr(write, "halve", lambda value: value / 3)
    stored = pickle.loads(RESULTS["2-results"]["model"][0])
    assert np.isfinite(stored.coef).all()
    for call in (stored.predict, stored.residuals, lambda: stored.predict(write.DATA)):
        with pytest.raises(ValueError, match="changed since"):
            call()


def test_a_later_format_is_refused_clearly(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jg.stored, "FORMAT", 3)
        later = pickle.dumps(jg.Poisson())
    with pytest.raises(ValueError, match=r"format 3.* up to 2\. Upgrade"):
        pickle.loads(later)
    with pytest.raises(ValueError, match=r"jaxglm\.Poissin, which needs a later version"):
        pickle.loads(pickle.dumps(jg.Poisson()).replace(b"Poisson", b"Poissin"))


def test_functions_without_a_name_are_stored_and_copied():
    solvers = jg.Newton(norm=lambda step: 7), jg.Optax(optax.sgd(0.5))
    parts = (*solvers, jg.Quasi(lambda mean: jnp.square(mean)))
    assert_names_nothing_internal(pickled := pickle.dumps(parts))
    for newton, first_order, quasi in (pickle.loads(pickled), map(copy.copy, parts)):
        assert (newton.norm(0), quasi.function(3)) == (7, 9)
        optimizer = first_order.optimizer
        assert optimizer.update(2.0, optimizer.init(0.0))[0] == -1
