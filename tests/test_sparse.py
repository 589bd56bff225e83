"""Factors and other sparse designs, held as codes, against the same designs held dense."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support import OwnPoisson, exhaustive

import jaxglm as jg
from jaxglm.frames import encoding
from jaxglm.runtime import sources

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")

rng = np.random.default_rng(0)
N = 900
a, b, x = rng.integers(6, size=N), rng.integers(24, size=N), rng.normal(size=N)
X = np.c_[np.ones(N), x, np.eye(6)[a][:, 1:], np.eye(24)[b][:, 1:]]
y = rng.poisson(np.exp(1 + 0.2 * x + rng.normal(0, 0.3, 24)[b])).astype(float)
W = rng.integers(3, size=N) * 0.5
FRAME = pd.DataFrame({"x": x, "a": pd.Categorical(a), "b": [f"b{k:02}" for k in b], "y": y})


class Robust(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.sqrt(1 + (y - eta) ** 2)


class Smoothness(jg.Penalty):
    def value(self, coef):
        return 0.01 * jnp.sum(jnp.diff(coef[7:]) ** 2)


@pytest.fixture
def never_dense(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("A sparse matrix was made dense.")

    monkeypatch.setattr(sources.Source, "_read", refuse)


@pytest.fixture
def coded(monkeypatch):
    """Formulas hold even these few rows as codes."""
    monkeypatch.setattr(encoding, "_SPARSE_CELLS", 1)
    monkeypatch.setattr(encoding, "_SPARSE_LEVELS", 1)


def assert_same(fit, want, tolerance=1e-7):
    assert_array_equal(fit.status, want.status)
    assert_array_equal(fit.aliased, want.aliased)
    assert_array_equal(fit.diverging, want.diverging)
    finite = ~np.asarray(want.diverging)
    assert_allclose(fit.coef[finite], want.coef[finite], tolerance, tolerance)
    for name in ("stderr", "deviance", "df_model", "log_likelihood"):
        assert_allclose(getattr(fit, name), getattr(want, name), tolerance, tolerance, err_msg=name)


OPTIONS = {
    "plain": {},
    "weighted": {"weights": W, "offset": x / 10},
    "lasso": {"penalty": jg.ElasticNet(0.01, 0.9, standardize=True), "weights": W},
    "HC3": {"cov": "HC3"},
    "own family": {"family": OwnPoisson()},
    "own likelihood": {"family": Robust()},
    "own penalty": {"penalty": Smoothness()},
    "ridge": {"penalty": jg.Ridge(0.1, standardize=True)},
    "Firth": {"penalty": jg.Firth()},
    "clusters": {"cluster": np.arange(N) % 40},
    "alpha": {"family": jg.NegativeBinomial(), "y": y * (1 + np.arange(N) % 3)},
    "start": {"start": np.full(30, 0.1)},
    "boundary": {"link": "identity", "y": y * (b != 3)},
}


@pytest.mark.parametrize("name", [*list(OPTIONS)[:4], *map(exhaustive, list(OPTIONS)[4:])])
def test_codes_give_the_fit_of_the_dense_design(name, never_dense):
    options = {"y": y, "family": jg.Poisson()} | OPTIONS[name]
    assert_same(*(jg.fit(design, **options) for design in (sparse.csr_array(X), X)), 1e-6)


@pytest.mark.parametrize(
    "penalty", [None, exhaustive(jg.ElasticNet(0.01, 1.0, np.arange(33) == 1))]
)
def test_separated_aliased_and_nearly_dependent_columns_are_told_apart(penalty, never_dense):
    year = rng.integers(2000, 2020, N)
    design, counts = np.c_[X, year, year**2, b == 0], y * (b != 3) * (a != 2)
    fit, want = (
        jg.fit(form, counts, jg.Poisson(), penalty=penalty)
        for form in (sparse.csc_array(design), design)
    )
    assert fit.status == jg.Status.SEPARATED and fit.diverging.sum() == 2
    assert_same(fit, want, 1e-5)
    assert_allclose(fit.predict(sparse.csr_array(design)), want.predict(design), 1e-6, 1e-9)


def test_levels_whose_means_differ_vastly_keep_their_errors(never_dense):
    level = np.arange(N) % 12
    counts = np.random.default_rng(0).poisson(10.0 ** (level - 1))
    design = sparse.csr_array(np.c_[np.ones(N), np.eye(12)[level][:, 1:]])
    totals, fit = np.bincount(level, counts), jg.fit(design, counts, jg.Poisson())
    assert fit.converged
    assert_allclose(fit.stderr, np.sqrt(1 / totals[0] + np.r_[0, 1 / totals[1:]]), 1e-6)


def test_a_batch_shares_the_codes_and_no_model_spoils_another(never_dense):
    Y, weights = np.stack([y, y * (b != 3), y, y - 5, y[::-1]]), np.ones((5, N))
    weights[2] = b != 7
    fits, want = (
        jg.fit_many(form, Y, jg.Poisson(), weights=weights) for form in (sparse.csr_array(X), X)
    )
    assert fits.status.tolist() == [0, 1, 0, 4, 0] and fits.aliased[2].sum() == 1
    assert_same(fits, want)
    assert_allclose(fits.predict(sparse.csr_array(X)), want.predict(X), 1e-7, 1e-9)


def test_repeated_entries_add_up_and_a_removed_row_may_hold_anything():
    entries = sparse.csr_array(np.where((W == 0)[:, None] & (X != 0), np.nan, X))
    data, indices = (np.repeat(part, 2) for part in (entries.data / 2, entries.indices))
    halves = sparse.csr_array((data, indices, 2 * entries.indptr), X.shape)
    options = {"y": y, "family": jg.Poisson(), "weights": W}
    assert_same(jg.fit(halves, **options), jg.fit(X, **options))
    assert halves.nnz == 2 * entries.nnz
    with pytest.raises(ValueError, match=f"X must be finite, but row {np.argmax(W == 0)}"):
        jg.fit(entries, y, jg.Poisson())


@pytest.mark.exhaustive
def test_a_solver_without_a_hessian_takes_codes(never_dense):
    options = {"y": y, "family": jg.Poisson(), "penalty": jg.Ridge(0.1)}
    fit = jg.fit(sparse.csr_array(X), solver=jg.Optax(optax.lbfgs()), cov=None, **options)
    assert fit.converged
    assert_allclose(fit.coef, jg.fit(X, **options).coef, atol=1e-5)


@pytest.mark.exhaustive
def test_what_needs_a_dense_design_makes_one():
    assert_same(
        *(jg.fit(form, a % 3, jg.Multinomial()) for form in (sparse.csr_array(X[:, :2]), X[:, :2]))
    )
    coef = jax.jit(lambda y: jg.fit(sparse.csr_array(X), y, jg.Poisson()).coef)(y)
    assert_allclose(coef, jg.fit(X, y, jg.Poisson()).coef, atol=1e-4)


def test_a_formula_on_codes_agrees_with_statsmodels(coded):
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.index % 50 == 0))
    model = jg.glm("y ~ x + a + b", frame, jg.Poisson())
    assert sparse.issparse(model._frame.X)
    want = smf.glm("y ~ x + a + b", frame, family=sm.families.Poisson()).fit(tol=1e-12)
    assert_allclose(model.coef, want.params[model.coef.index], atol=1e-8)
    assert_allclose(model.stderr, want.bse[model.coef.index], 1e-6)
    assert_allclose(model.null_deviance, want.null_deviance)
    for ours, theirs in [
        (model.predict(), want.fittedvalues),
        (pickle.loads(pickle.dumps(model)).predict(frame), want.fittedvalues),
        (model.residuals(), want.resid_deviance),
        (
            model.influence().leverage,
            pd.Series(want.get_influence().hat_matrix_diag, frame.dropna().index),
        ),
    ]:
        assert_allclose(ours, theirs.reindex(frame.index), 1e-6, 1e-8)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * a + b",
        exhaustive("y ~ 0 + b + bs(x, df=3)"),
        exhaustive("y ~ C(a, contr.sum) + np.exp(x):a + C(b, contr.treatment('b05'))"),
        exhaustive("y ~ a:b + I(x > 0)"),
        exhaustive("y ~ b + pd.cut(x, [-9, 0, 1, 9])"),
    ],
)
def test_every_report_is_the_same_on_codes(formula, request):
    def reports():
        model = jg.glm(formula, FRAME, jg.Poisson(), weights=W)
        new = FRAME[:40].assign(x=np.r_[np.nan, 20, x[2:40]])
        tables = model.to_frame().drop(columns="coef"), model.marginal_effects(), model.anova()
        return sparse.issparse(model._frame.X), [
            *tables,
            model.predict_interval(new),
            model.predict(new),
        ]

    dense = reports()
    request.getfixturevalue("coded")
    codes = reports()
    assert not dense[0] and (codes[0] or "contr.sum" in formula)
    for ours, want in zip(codes[1], dense[1], strict=True):
        assert ours.index.equals(want.index)
        assert_allclose(ours.to_numpy(float), want.to_numpy(float), 1e-5, 1e-7)


def test_many_responses_share_the_codes(coded, never_dense):
    responses = pd.DataFrame({"u": y, "v": y * (b != 3), "w": np.where(a == 1, np.nan, y)})
    models = jg.glm("~ x + a + b", FRAME, jg.Poisson(), responses=responses)
    design = models._frame.X.toarray()
    Y = responses.to_numpy().T
    assert_same(models.fit, jg.fit_many(design, Y, jg.Poisson(), weights=~np.isnan(Y)))


@pytest.mark.exhaustive
def test_more_than_a_thousand_levels_need_no_dense_design():
    n, levels = 120_000, 1_100
    level = np.arange(n) % levels
    counts = np.random.default_rng(0).poisson(2, n) * (level != 7)
    frame = pd.DataFrame({"g": pd.Categorical(level), "y": counts})
    tracemalloc.start()
    model = jg.glm("y ~ g", frame, jg.Poisson())
    predicted, effects = model.predict(), model.marginal_effects().effect
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n * levels / 4
    assert model.status == jg.Status.SEPARATED and model.to_frame().diverging.sum() == 1
    means, totals = frame.groupby("g").y.mean().to_numpy(), np.bincount(level, counts)
    assert_allclose(predicted, means[level], 1e-8, 1e-10)
    assert_allclose(effects, means[1:] - means[0], atol=1e-8)
    assert_allclose(model.stderr[8:], np.sqrt(1 / totals[0] + 1 / totals[8:]), 1e-7)
