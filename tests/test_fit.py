"""`fit` and `Fit`: options, results and bad input."""

import math
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, sparse, stats
from support import (
    ContinuousBernoulli,
    OwnBernoulli,
    OwnGamma,
    OwnPoisson,
    OwnPoissonWithMeasure,
    assert_same,
    draw,
    exhaustive,
)

import jaxglm as jg

X, y = draw("counts")
NO_LIKELIHOOD = ("coef", "stderr", "deviance")


@pytest.mark.parametrize("dispersion", [None, "pearson", "deviance", 2.5])
def test_results_match_statsmodels(dispersion):
    offset = np.linspace(-0.3, 0.3, len(y))
    fit = jg.fit(X, y, jg.Poisson(), offset=offset, dispersion=dispersion)
    scale = {"pearson": "X2", "deviance": "dev"}.get(dispersion, dispersion)
    peer = sm.GLM(y, X, sm.families.Poisson(), offset).fit(
        scale=scale, use_t=isinstance(scale, str), tol=1e-13
    )
    np.testing.assert_allclose(fit.cov, peer.cov_params(), rtol=1e-7)
    np.testing.assert_allclose(fit.pvalues, peer.pvalues, rtol=1e-5)
    np.testing.assert_allclose(fit.conf_int(0.9), peer.conf_int(0.1), rtol=1e-7)
    np.testing.assert_allclose(fit.predict(X, offset), peer.fittedvalues, rtol=1e-9)
    np.testing.assert_allclose(fit.aic, peer.aic if dispersion is None else np.nan)


def test_log_pvalues_do_not_underflow():
    fit = jg.fit(X, 1e6 * y, jg.Poisson())
    assert fit.pvalues[0] == 0
    np.testing.assert_allclose(
        fit.log_pvalues, np.log(2) + stats.norm.logsf(np.abs(fit.coef / fit.stderr))
    )


@pytest.mark.parametrize(
    ("own", "built_in", "link", "kind"),
    [
        (OwnGamma(), jg.Exponential(), "log", "positive"),
        exhaustive(OwnBernoulli(), jg.Bernoulli(), "probit", "binary"),
    ],
)
def test_three_lines_are_a_family(own, built_in, link, kind):
    X, y = draw(kind)
    if kind == "binary":
        X[0, 1], y[0] = 1e4 * np.sign(jg.fit(X[1:], y[1:], built_in, link=link).coef[1]), 1
    fit = jg.fit(X, y, own, link=link)
    assert_same(fit, jg.fit(X, y, built_in, link=link), 1e-6, NO_LIKELIHOOD)
    assert fit.converged
    assert np.isnan([fit.log_likelihood, fit.aic]).all()


def test_a_family_with_a_hole_at_zero():
    X, y = draw("positive")
    y = np.r_[0.5, y[1:] / (2 + y[1:])]
    fit = jg.fit(X, y, ContinuousBernoulli())
    theta = X @ fit.coef
    assert fit.converged
    np.testing.assert_allclose(X.T @ (y + 1 / np.expm1(-theta) + 1 / theta), 0, atol=1e-8)


def test_a_base_measure_gives_the_likelihood():
    assert_same(jg.fit(X, y, OwnPoissonWithMeasure()), jg.fit(X, y, jg.Poisson()))


@pytest.mark.parametrize("link", [jg.Link(jnp.exp), jg.Link.from_natural(lambda eta: eta)])
def test_own_links(link):
    fit, want = jg.fit(X, y, jg.Poisson(), link=link), jg.fit(X, y, jg.Poisson())
    assert_same(fit, want)
    np.testing.assert_allclose(fit.predict(X), want.predict(X))


@pytest.mark.parametrize(
    "solver",
    [
        jg.IRLS(),
        jg.Newton(stop="score", tol=1e-7, norm=math.inf),
        jg.IRLS(stop="step", tol=1e-9, norm=lambda v: jnp.sum(jnp.abs(v))),
        jg.Newton(stop="relative_step"),
        jg.Optax(optax.adam(0.05)),
    ],
    ids=["irls", "score", "step", "relative_step", "adam"],
)
def test_solvers_and_stopping_rules_agree(solver):
    X, y = draw("positive")
    assert_same(jg.fit(X, y, jg.Gamma(), solver=solver), jg.fit(X, y, jg.Gamma()), 1e-7)


def test_a_solver_out_of_iterations_says_so():
    with pytest.warns(jg.FitWarning, match="NOT_CONVERGED.*max_iter"):
        fit = jg.fit(X, y, jg.Poisson(), solver=jg.Newton(max_iter=1))
    assert (fit.status, fit.converged, fit.iterations) == (jg.Status.NOT_CONVERGED, False, 1)
    assert np.isfinite(fit.coef).all()
    assert np.isnan([fit.stderr, fit.pvalues]).all()


def test_a_start_is_a_hint():
    want = jg.fit(X, y, jg.Poisson(), link="identity")
    assert (
        jg.fit(X, y, jg.Poisson(), link="identity", start=want.coef).iterations
        == 1
        < want.iterations
    )
    for start in ([-5, 0, 0], [np.nan, 0, 0], [1e200, 0, 0]):
        assert_same(jg.fit(X, y, jg.Poisson(), link="identity", start=start), want)


def test_the_start_is_feasible_under_a_wild_offset():
    offset = np.random.default_rng(0).normal(0, 50, len(y))
    fit = jg.fit(X, y + 1, jg.Poisson(), link="identity", offset=offset)
    assert fit.converged
    np.testing.assert_allclose(X.T @ (1 - (y + 1) / fit.predict(X, offset)), 0, atol=1e-8)


@pytest.mark.parametrize("kind", ["default", "factors", "matrix"])
@pytest.mark.parametrize("rows", [60, 5])
def test_ridge_against_an_optimiser(kind, rows):
    X, y = draw("counts", rows, p=8)
    X, w = np.roll(X, 2, axis=1), np.linspace(1, 3, rows)
    D, factors = np.diff(np.eye(8), 2, axis=0), np.arange(8.0)
    given, P = {
        "default": (None, np.diag(np.arange(8) != 2)),
        "factors": (factors, np.diag(factors)),
        "matrix": (D.T @ D,) * 2,
    }[kind]
    fit = jg.fit(X, y, jg.Poisson(), weights=w, penalty=jg.Ridge(0.3, given))
    P = 0.3 * w.sum() * P
    want = optimize.root(
        lambda b: X.T @ (w * (np.exp(X @ b) - y)) + P @ b, np.zeros(8), method="lm", tol=1e-14
    ).x
    information = X.T * w * np.exp(X @ want) @ X
    assert fit.converged
    assert not fit.aliased.any()
    np.testing.assert_allclose(fit.coef, want, atol=1e-8)
    np.testing.assert_allclose(fit.cov, np.linalg.inv(information + P), atol=1e-9)
    np.testing.assert_allclose(
        rows - fit.df_resid, np.trace(np.linalg.solve(information + P, information))
    )


def test_a_ridge_mends_separation_in_the_columns_that_it_covers():
    design, response = (
        np.column_stack([np.ones(6), np.arange(6)]),
        np.array([0, 0, 0, 1, 2, 3]) * (np.arange(6) == 5),
    )
    assert jg.fit(design, response, jg.Poisson(), penalty=jg.Ridge(0.1)).converged
    assert jg.fit(design, response, jg.Poisson(), penalty=jg.Ridge(0.0)).diverging.all()
    assert jg.fit(design, 0 * response, jg.Poisson(), penalty=jg.Ridge(0.1)).diverging.tolist() == [
        True,
        False,
    ]


def test_without_a_hessian_an_unknown_rank_is_not_guessed():
    options = {"solver": jg.Optax(optax.lbfgs()), "cov": None}
    fit, want = jg.fit(X, y, jg.Poisson(), **options), jg.fit(X, y, jg.Poisson())
    assert_same(fit, want, 1e-7, ("coef", "deviance", "df_resid"))
    assert fit.cov is None
    assert np.isnan(fit.stderr).all()
    assert np.isnan(jg.fit(X[:, [0, 1, 2, 1]], y, jg.Poisson(), **options).df_resid)
    assert not jg.fit(
        np.c_[X, np.arange(60) < 9], y * (np.arange(60) >= 9), jg.Poisson(), **options
    ).converged


def test_data_as_people_hold_it():
    want = jg.fit(X, y, jg.Poisson())
    frame = pd.DataFrame(X).astype({0: "Int64", 1: "Float64"})
    assert_same(jg.fit(frame, pd.Series(y, dtype="Int16"), jg.Poisson()), want, 0)
    assert_same(jg.fit(X.tolist(), tuple(y), jg.Poisson()), want, 0)
    assert_same(pickle.loads(pickle.dumps(want)), want, 0)
    frame.iloc[4, 1] = pd.NA
    with pytest.raises(ValueError, match=r"X must be finite.*row 4"):
        jg.fit(frame, y, jg.Poisson())


def spoilt(values, bad):
    values = np.array(values, float)
    values[7] = bad
    return values


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, 0]}, "X must have shape"),
        ({"X": X[:0], "y": y[:0]}, "X must have shape"),
        ({"X": X.astype(str)}, "X must hold real numbers"),
        ({"X": X + 0j}, "X must hold real numbers"),
        ({"weights": sparse.csr_array(X)}, "weights is a sparse matrix"),
        ({"X": [[1, 2], [3]]}, "X must be a rectangular array"),
        ({"X": spoilt(X, np.inf)}, "X must be finite.*row 7"),
        ({"y": y[:, None]}, r"y must have shape \(60,\)"),
        ({"y": y[:1]}, r"y must have shape \(60,\)"),
        (
            {"y": pd.Series(y.astype(str))},
            "y must be a rectangular array of numbers: it holds text",
        ),
        ({"y": spoilt(y, -1)}, "y must .* Poisson family, but row 7 is -1"),
        ({"y": np.ma.masked_array(y, np.arange(60) == 7)}, "y must .* row 7 is nan"),
        ({"y": spoilt(y, 0), "family": jg.Gamma()}, "y must .* Gamma family"),
        ({"offset": 1.0}, "offset must have shape"),
        ({"offset": spoilt(y, -np.inf)}, "offset must be finite.*row 7"),
        ({"weights": spoilt(y, -1)}, "weights must .* row 7"),
        ({"weights": 0 * y}, "No row is left"),
        ({"frequency": spoilt(y, np.nan)}, "frequency must .* row 7"),
        ({"start": [0.0]}, r"start must have shape \(3,\)"),
        ({"link": "logg"}, "link must be one of .*logit"),
        ({"link": jg.Link(lambda eta: jnp.stack([eta, eta]))}, "link must map one number"),
        ({"family": OwnPoisson}, r"Call it: OwnPoisson\("),
        ({"family": jg.NegativeBinomial(-0.1)}, "family has a parameter .*alpha=-0.1"),
        ({"family": jg.NegativeBinomial(y)}, "family's alpha must be one number"),
        ({"dispersion": -1.0}, "dispersion must be positive"),
        ({"dispersion": "x2"}, "dispersion must be a number"),
        ({"cov": "robust"}, "cov must be"),
        ({"solver": "irls"}, "solver must be an object"),
        ({"dtype": "int32"}, "dtype must be"),
        ({"X": jnp.asarray(X), "dtype": "float64"}, "64-bit mode is off"),
        ({"penalty": jg.Ridge(1, [1, 1])}, r"factors must have shape \(3,\)"),
        ({"penalty": jg.Ridge(1, [1, -1, 1])}, "penalty must have"),
        ({"penalty": jg.Ridge(1, 1 - np.eye(3))}, "positive semi-definite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.fit(**{"X": X, "y": y, "family": jg.Poisson()} | changes)


def test_bad_settings_and_bad_questions_are_named():
    fit = jg.fit(X, y, jg.Poisson())
    for call, message in [
        (lambda: jg.Ridge(-1), "strength must be"),
        (lambda: jg.Newton(stop="deviance"), "stop must be"),
        (lambda: jg.IRLS(tol=-1), "tol must be"),
        (lambda: fit.predict(X[:, :2]), "X must have shape"),
        (lambda: fit.predict(X, np.ones(1)), "offset must have"),
        (lambda: fit.conf_int(95), "level must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
