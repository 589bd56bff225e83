"""Ridge fits with more columns than rows, against the same fits in all the columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import OwnPoisson, exhaustive

import jaxglm as jg
from jaxglm.runtime import arguments

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")

rng = np.random.default_rng(0)
N, P = 12, 50
X = np.c_[rng.normal(size=(N, 3)), np.ones(N), rng.normal(size=(N, P - 4))]
X[5] = X[4]
y, labels = rng.poisson(3, N).astype(float), np.arange(N) % 3
W, NEW = np.r_[0, rng.uniform(0.5, 2, N - 1)], rng.normal(size=(4, P))
FACTORS = np.r_[0, 1, 0, 0, rng.uniform(0.1, 10, P - 4)]


def both_ways(call):
    """In the span of the rows, and then in all the columns."""
    narrow = call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arguments, "_FEWEST_WIDE", 10**6)
        return narrow, call()


OPTIONS = {
    "weighted": {"weights": W, "offset": X[:, 0], "penalty": jg.Ridge(0.1, FACTORS)},
    "classes": {"y": labels, "family": jg.Multinomial(3)},
    "own family": {"family": OwnPoisson(), "start": np.full(P, 0.01)},
    "dispersion": {"family": jg.Gamma(), "y": y + 1, "penalty": jg.Ridge(1.0, standardize=True)},
    "robust": {"cov": "HC3", "penalty": jg.Ridge(3.0)},
    "separated": {
        "y": y * (X[:, 0] > 0),
        "X": np.c_[X[:, 0] < 0, X[:, 1:]],
        "penalty": jg.Ridge(0.1, FACTORS),
    },
    "aliased": {"X": np.c_[X[:, 2], X[:, 1:]], "penalty": jg.Ridge(0.1, FACTORS)},
    "no intercept": {"X": np.delete(X, 3, axis=1)},
    "vast column": {"X": X * np.r_[1e13, 1e-9, np.ones(P - 2)]},
}


@pytest.mark.parametrize("name", [*list(OPTIONS)[:2], *map(exhaustive, list(OPTIONS)[2:])])
def test_the_span_of_the_rows_gives_the_same_fit(name):
    options = {"X": X, "y": y, "family": jg.Poisson(), "penalty": jg.Ridge(0.1)} | OPTIONS[name]
    fit, want = both_ways(lambda: jg.fit(**options))
    assert fit._basis.shape != want._basis.shape
    assert fit.status == want.status == (name == "separated")
    assert_array_equal([fit.aliased, fit.diverging], [want.aliased, want.diverging])
    assert_allclose(fit.coef[~want.diverging], want.coef[~want.diverging], 1e-7, 1e-9)
    for field in ("stderr", "cov", "deviance", "df_model", "aic", "dispersion"):
        assert_allclose(getattr(fit, field), getattr(want, field), 1e-6, 1e-9, err_msg=field)
    rows = np.r_[options["X"], options["X"][::-1] * 0.5 + options["X"] * 0.1]
    assert_allclose(fit.predict_interval(rows), want.predict_interval(rows), 1e-6, 1e-9)


def test_twenty_thousand_columns_agree_with_the_dual_solution():
    wide = rng.normal(size=(30, 20_000))
    response = rng.normal(size=30)
    fit = jg.fit(wide, response, jg.Normal(), penalty=jg.Ridge(50.0), cov=None)
    K = wide @ wide.T
    inverse = np.linalg.inv(K + 30 * 50 * np.eye(30))
    assert_allclose(fit.coef, wide.T @ inverse @ response, atol=1e-14)
    assert_allclose(fit.df_model, np.trace(K @ inverse))


@pytest.mark.exhaustive
def test_one_bad_model_spoils_no_other():
    Y, strengths = np.stack([y, 0 * y, y - 9, y[::-1]]), np.array([0.1, 1, 1, 2])
    fits, want = both_ways(lambda: jg.fit_many(X, Y, jg.Poisson(), penalty=jg.Ridge(strengths)))
    assert fits.status.tolist() == want.status.tolist() == [0, 1, 4, 0]
    assert_allclose(fits.coef[::3], want.coef[::3], atol=1e-9)
    assert_allclose(fits.stderr[::3], want.stderr[::3], 1e-7)
    with pytest.raises(ValueError, match=r"X must be finite.*row 4"):
        jg.fit(np.where(X[4, 9] == X, np.nan, X), y, jg.Poisson(), penalty=jg.Ridge(0.1))


@pytest.mark.exhaustive
def test_a_ridges_path_and_its_folds_are_the_same():
    def call():
        options = {"penalty": jg.Ridge(None), "strengths": 4, "smallest": 0.01}
        cv = jg.cross_validate(X, y, jg.Poisson(), folds=3, **options)
        return cv.strengths, cv.deviance, jg.path(X, y, jg.Poisson(), **options).coef

    for ours, want in zip(*both_ways(call), strict=True):
        assert_allclose(ours, want, 1e-3, 1e-6)


def test_a_layers_gradient_in_the_features_matches_differences():
    with jax.enable_x64(True):
        layer = jg.nn.GLMLayer(jg.Multinomial(3), 0.1)

        @jax.jit
        @jax.value_and_grad
        def loss(X):
            return jnp.sum(layer.deviance(labels[:4], layer(X, labels, NEW, weights=W)[0]))

        step = 1e-5 * rng.normal(size=X.shape)
        want = (loss(X + step)[0] - loss(X - step)[0]) / 2
        assert_allclose(np.sum(loss(X)[1] * step), want, 1e-6)


@pytest.mark.exhaustive
def test_second_derivatives_of_every_statistic_are_exact():
    direction = rng.normal(size=X.shape)

    def statistics(t):
        penalty = jg.Ridge(0.3 + t, FACTORS, standardize=True)
        design = X + t * direction * (X != 1)
        fit = jg.fit(design, y + 1 + t, jg.Gamma(), weights=W, penalty=penalty)
        return jnp.hstack([fit.coef, fit.stderr, fit.deviance, fit.aic, fit.dispersion])

    def derivatives():
        first = jax.jacfwd(statistics)
        return jax.jit(lambda t: (statistics(t), first(t), jax.jacfwd(first)(t)))(0.0)

    with jax.enable_x64(True):
        for ours, want in zip(*both_ways(derivatives), strict=True):
            assert_allclose(ours, want, 1e-6, 1e-8)
