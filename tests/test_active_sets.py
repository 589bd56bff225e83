"""Large lassos on active sets, against the fits in all the columns and against their conditions."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.preprocessing import PolynomialFeatures
from support import OwnPoisson, exhaustive

import jaxglm as jg
from jaxglm.runtime.active_sets import choice, descent, fit
from jaxglm.runtime.active_sets.quadratic import proximal_point

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")

rng = np.random.default_rng(0)
N, P = 150, 14
X = np.c_[np.ones(N), rng.normal(size=(N, P - 1)) + rng.normal(size=(N, 1))]
ETA = 0.5 + X[:, 1:4] @ [0.4, -0.3, 0.2]
y, W = rng.poisson(np.exp(ETA)).astype(float), rng.integers(3, size=N) * 0.7
FACTORS = np.r_[0, 1, 0, rng.uniform(0.5, 2, P - 3)]


class Robust(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.sqrt(1 + (y - eta) ** 2)


def both_ways(call, fall_back=False):
    """On active sets, and then in all the columns."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_MANY", 1)
        patch.setattr(choice, "_AFFORDABLE", 100 * fall_back)
        active = call()
    return active, call()


def assert_same(ours, want, tolerance=1e-6):
    assert_array_equal(ours.status, want.status)
    assert_array_equal([ours.aliased, ours.diverging], [want.aliased, want.diverging])
    assert_allclose(ours.coef[~want.diverging], want.coef[~want.diverging], tolerance, tolerance)
    for name in ("stderr", "deviance", "df_model", "df_resid", "aic", "dispersion", "nobs"):
        assert_allclose(getattr(ours, name), getattr(want, name), tolerance, err_msg=name)


OPTIONS = {
    "weighted": {
        "weights": W,
        "offset": ETA / 5,
        "l1_ratio": 0.5,
        "standardize": True,
        "factors": FACTORS,
    },
    "classes": {"y": np.minimum(y, 2), "family": jg.Multinomial(3)},
    "own family": {"family": OwnPoisson()},
    "own likelihood": {"family": Robust(), "l1_ratio": 0.5},
    "dispersion": {"family": jg.Gamma(), "y": y + 0.5},
    "probit": {"family": jg.Bernoulli(), "y": y > 1, "link": "probit", "l1_ratio": 0.3},
    "no intercept": {"X": X[:, 1:]},
    "constant columns": {"X": np.c_[X[:, :-2], np.zeros(N), np.full(N, 3)]},
    "far from 0": {"X": X + np.r_[0, 1e4, 2000, np.zeros(P - 3)], "factors": FACTORS},
}


@pytest.mark.parametrize("name", [*list(OPTIONS)[:1], *map(exhaustive, list(OPTIONS)[1:])])
def test_a_path_is_that_of_all_the_columns(name):
    options = {"X": X, "y": y, "family": jg.Poisson(), "strengths": 6} | OPTIONS[name]
    ours, want = both_ways(lambda: jg.path(**options))
    assert ours.fits.converged.all()
    assert_allclose(ours.strengths, want.strengths, 1e-6)
    assert_same(ours.fits, want.fits, 1e-5)


@pytest.mark.exhaustive
def test_cross_validation_is_that_of_all_the_columns():
    Y = np.stack([y, y * (np.arange(N) % 3 == 0)])
    options = {"folds": np.arange(N) % 3, "strengths": 6, "standardize": True, "weights": W}
    ours, want = both_ways(lambda: jg.cross_validate(X, Y, jg.Poisson(), **options))
    assert ours.folds_used.tolist() == want.folds_used.tolist() == [3, 2]
    for name in ("deviance", "log_likelihood", "best_strength", "one_se_strength"):
        assert_allclose(getattr(ours, name), getattr(want, name), 1e-3, err_msg=name)
    assert_same(ours.fit, want.fit, 1e-5)


@pytest.mark.exhaustive
def test_one_bad_model_spoils_no_other_and_one_alone_raises():
    design = np.c_[X[:, :2], X[:, 2] > 1, X[:, 3:]]
    design[0, 5] = np.nan
    Y, weights = np.stack([y, y * (design[:, 2] == 0), y - 1, y]), np.ones((4, N))
    weights[:3, 0], penalty = 0, jg.ElasticNet(0.02, 1.0, FACTORS)
    ours, want = both_ways(
        lambda: jg.fit_many(design, Y, jg.Poisson(), weights=weights, penalty=penalty)
    )
    assert ours.status.tolist() == [0, 1, 4, 4]
    assert_same(ours, want)
    assert_allclose(ours.predict(design[1:]), want.predict(design[1:]), 1e-5, 1e-9)
    assert np.isnan(ours[0].cov).all() and np.isnan(ours[0].predict_interval(X)).all()
    for bad, message in ({"X": design}, "X must be finite.*row 0"), ({"y": -y}, "y must be"):
        with pytest.raises(ValueError, match=message):
            both_ways(lambda bad=bad: jg.path(**{"X": X, "y": y} | bad, family=jg.Poisson()))


@pytest.mark.exhaustive
def test_an_optimum_on_the_boundary_is_left_to_the_fit_in_all_the_columns():
    options = {"link": "identity", "penalty": jg.ElasticNet(1e-3)}
    ours, want = both_ways(lambda: jg.fit(X, y, jg.Poisson(), **options), fall_back=True)
    assert ours.status == want.status == jg.Status.BOUNDARY
    assert_allclose(ours.deviance, want.deviance)


def test_the_check_refuses_a_descent_that_misses_columns(monkeypatch):
    monkeypatch.setattr(descent.Descent, "_pressures", lambda _, gradient: 0 * gradient)
    monkeypatch.setattr(choice, "_MANY", 1)
    monkeypatch.setattr(choice, "_AFFORDABLE", 0)
    assert jg.fit(X, y, jg.Poisson(), penalty=jg.ElasticNet(0.01)).status == jg.Status.NOT_CONVERGED


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_wide_path_meets_the_optimality_conditions(form):
    genotypes = np.random.default_rng(1).binomial(2, 0.05, (80, 5000))
    design = np.c_[np.ones(80), genotypes, genotypes[:, :50]]
    cases = np.random.default_rng(2).random(80) < expit(2 * genotypes[:, :8].sum(1) - 1)
    path = jg.path(form(design), cases, jg.Bernoulli(), strengths=12)
    assert path.fits.converged.all() and not path.coef[0, 1:].any()
    gradients = (expit(path.coef @ design.T) - cases) @ design / 80 / path.strengths[:, None]
    active = path.coef[:, 1:] != 0
    assert np.abs(gradients).max() < 1 + 1e-6 and np.abs(gradients[:, 0]).max() < 1e-6
    assert_allclose(gradients[:, 1:][active], -np.sign(path.coef[:, 1:][active]), 1e-5)
    ranks = [np.linalg.matrix_rank(design[:, np.r_[True, own]]) for own in active]
    assert_array_equal(path.fits.df_model, ranks)


def test_raw_polynomials_at_a_tiny_strength_fit_as_standardized_ones_do(monkeypatch):
    monkeypatch.setattr(choice, "_AFFORDABLE", 0)
    raw, response = load_diabetes(return_X_y=True, scaled=False)
    raw = PolynomialFeatures(3).fit_transform(raw)
    scaled = np.c_[raw[:, 0], (raw - raw.mean(0))[:, 1:] / raw[:, 1:].std(0)]
    penalty = jg.ElasticNet(1e-7, standardize=True)
    fits = [jg.fit(design, response, jg.Normal(), penalty=penalty) for design in (raw, scaled)]
    assert fits[0].converged and fits[1].converged
    assert_allclose(fits[0].deviance, fits[1].deviance, 1e-6)


def test_strengths_in_blocks_agree_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(fit, "_TALL", 1)
    monkeypatch.setattr(descent, "_CHEAP", 1)
    design = rng.normal(size=(2000, 130)) + rng.normal(size=(2000, 1))
    response = design[:, :20] @ rng.normal(size=20) + rng.normal(size=2000)
    strengths = [0.003, 1.0, 0.05, 0.05]
    path = jg.path(np.c_[np.ones(2000), design], response, jg.Normal(), strengths=strengths)
    assert path.fits._covariance is None and path.fits.converged.all()
    for strength, coef in zip(strengths, path.coef, strict=True):
        want = Lasso(strength, tol=1e-13, max_iter=10**5).fit(design, response)
        assert_allclose(coef, np.r_[want.intercept_, want.coef_], atol=1e-7)


def test_the_quadratic_is_minimised_however_singular_it_is():
    for seed in range(200):
        draw = np.random.default_rng(seed)
        rows, size = draw.integers(2, 30, 2)
        A = draw.normal(size=(rows, size))[:, draw.integers(size, size=size)] * 10 ** draw.normal(
            size=size
        )
        x, l1 = draw.normal(size=size) * (draw.random(size) < 0.5), draw.exponential(size=size)
        H, gradient = A.T @ A, A.T @ draw.normal(0, 3, rows)
        z = proximal_point(H, gradient, l1, x)
        gaps = np.abs(gradient + H @ (z - x) + l1 * np.sign(z)) - l1 * (z == 0)
        assert np.all(gaps < 1e-7 * np.sqrt(H.diagonal())), seed


@pytest.mark.parametrize(("columns", "l1_ratio"), [(40, 0), exhaustive(3000, 0), (3000, 1)])
def test_the_classifier_takes_a_sparse_matrix(columns, l1_ratio):
    design = sparse.random_array((400, columns), density=4 / columns, format="csr", rng=0)
    labels = np.random.default_rng(0).random(400) < expit(design @ np.sin(np.arange(columns)) * 4)
    ours = jg.GLMClassifier(strength=1e-3, l1_ratio=l1_ratio).fit(design, labels)
    assert ours.fit_.converged
    residuals = ours.predict_proba(design)[:, 1] - labels
    if l1_ratio:
        assert_allclose(np.abs(residuals @ design).max() / 400, 1e-3, 1e-5)
    else:
        want = LogisticRegression(C=1 / 0.4, tol=1e-10, max_iter=1000).fit(design, labels)
        assert_allclose(ours.decision_function(design), want.decision_function(design), atol=1e-4)
