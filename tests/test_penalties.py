"""The elastic net, its paths and cross-validation, and Firth's penalty."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import OwnBernoulli, OwnPoisson, assert_same, draw, exhaustive, slope_of

import jaxglm as jg

X, COUNTS = draw("counts", n=90, p=7, models=4)
LABELS = np.digitize(COUNTS[0] + 4 * X[:, 3], [4, 8])


def assert_kkt(gradient, coef, strength, l1_ratio, factors):
    """`gradient` is that of the mean loss."""
    slope = gradient + strength * (1 - l1_ratio) * factors * coef
    bound = strength * l1_ratio * factors
    miss = np.where(coef == 0, np.maximum(np.abs(slope) - bound, 0), slope + bound * np.sign(coef))
    assert np.abs(miss).max() < 1e-7 * (strength + np.abs(gradient).max())


@pytest.mark.parametrize(
    ("family", "link", "kind", "score"),
    [
        (jg.Poisson(), None, "counts", lambda y, m: m - y),
        (jg.Bernoulli(), None, "binary", lambda y, m: m - y),
        exhaustive(jg.Normal(), None, "positive", lambda y, m: m - y),
        exhaustive(jg.Gamma(), None, "positive", lambda y, m: 1 - y / m),
        exhaustive(jg.Gamma(), "inverse", "positive", lambda y, m: y - m),
        exhaustive(jg.NegativeBinomial(0.5), None, "counts", lambda y, m: (m - y) / (1 + m / 2)),
        exhaustive(OwnPoisson(), None, "counts", lambda y, m: m - y),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_kkt_conditions_hold(family, link, kind, score):
    """Tall and wide designs, with correlated, repeated, constant and far-off columns."""
    rng = np.random.default_rng(0)
    for trial in range(40):
        n, p = rng.integers(12, 90), 30
        design, y = draw(kind, n=n, p=p, seed=trial)
        y[:2] = [0, 1] if kind == "binary" else y[:2]
        design[:, 1:] += rng.choice([0, 1, 8]) * design[:, [1]]
        design[:, 5], design[:, 6], design[:, 7] = design[:, 4], 3, 2000 + design[:, 7]
        strength, ratio = 10 ** rng.uniform(-3.5, -0.5), rng.choice([1, 1, 0.5, 0])
        factors, w = np.r_[0, rng.choice([0.5, 1, 1, 3], p - 1)], rng.integers(1, 4, n)
        fit = jg.fit(
            design, y, family, link=link, weights=w, penalty=jg.ElasticNet(strength, ratio, factors)
        )
        assert fit.converged, trial
        centred = design - np.r_[0, design[:, 1:].mean(0)]
        gradient = centred.T @ (w * score(y, fit.predict(design))) / w.sum()
        assert_kkt(gradient, fit.coef, strength, ratio, factors)
        assert np.isnan(fit.pvalues).all() or ratio == 0
        if ratio == 1:
            assert np.sum(fit.coef != 0) >= fit.df_model == round(fit.df_model)


def test_an_elastic_net_without_l1_is_a_ridge():
    net, ridge = (
        jg.fit(X, COUNTS[0], jg.Poisson(), penalty=p)
        for p in (jg.ElasticNet(0.3, 0), jg.Ridge(0.3))
    )
    assert_same(net, ridge, 1e-8)


def test_standardizing_is_rescaling():
    scales = 10.0 ** np.arange(-3, 4) * np.r_[1e3, np.ones(6)]
    sd = np.r_[1, X[:, 1:].std(0)]
    fit = jg.fit(
        X * scales, COUNTS[0], jg.Poisson(), penalty=jg.ElasticNet(0.3, 0.6, standardize=True)
    )
    want = jg.fit(X / sd, COUNTS[0], jg.Poisson(), penalty=jg.ElasticNet(0.3, 0.6))
    np.testing.assert_allclose(fit.coef * scales * sd, want.coef, rtol=1e-7)


@pytest.mark.parametrize("ratio", [1.0, 0.5])
def test_a_multinomial_net_treats_all_classes_alike(ratio):
    net, order = jg.ElasticNet(0.04, ratio), np.array([2, 0, 1])
    fit, other = (jg.fit(X, y, jg.Multinomial(), penalty=net) for y in (LABELS, order[LABELS]))
    np.testing.assert_allclose(other.predict(X)[:, order], fit.predict(X), rtol=1e-7)
    assert 0 < np.sum(fit.coef == 0) < 12

    def objective(parts):
        B = (parts[:21] - parts[21:]).reshape(7, 3)
        loss = -special.log_softmax(X @ B, 1)[np.arange(90), LABELS].mean()
        return loss + 0.04 * (
            ratio * parts.reshape(2, 7, 3)[:, 1:].sum() + (1 - ratio) * np.sum(B[1:] ** 2) / 2
        )

    best = optimize.minimize(
        objective, np.zeros(42), bounds=[(0, None)] * 42, jac="3-point", tol=1e-14
    ).x
    np.testing.assert_allclose(
        fit.predict(X), special.softmax(X @ (best[:21] - best[21:]).reshape(7, 3), 1), atol=1e-5
    )


@pytest.mark.exhaustive
def test_what_is_not_penalised_can_still_be_separated():
    net = jg.ElasticNet(0.1, 1, np.r_[0, np.ones(6), 0])
    group = np.arange(90) < 10
    fit = jg.fit(np.c_[X, group], COUNTS[0] * ~group, jg.Poisson(), penalty=net)
    want = jg.fit(X[10:], COUNTS[0, 10:], jg.Poisson(), penalty=jg.ElasticNet(0.1 * 90 / 80))
    assert fit.status == jg.Status.SEPARATED
    np.testing.assert_allclose(fit.coef[:7], want.coef, rtol=1e-7)
    absent = jg.fit(X, LABELS, jg.Multinomial(4), penalty=jg.ElasticNet(0.04))
    assert absent.status == jg.Status.SEPARATED
    assert absent.predict(X)[:, 3].max() < 1e-9


@pytest.mark.parametrize(
    ("family", "y", "penalty"),
    [
        (jg.Poisson(), COUNTS[0], lambda t: jg.ElasticNet(0.2 + t / 9, 0.7 + t / 5)),
        exhaustive(
            jg.Multinomial(3), LABELS, lambda t: jg.ElasticNet(0.04 + t / 50, 0.5, standardize=True)
        ),
        exhaustive(jg.Bernoulli(), X[:, 1] > 0, lambda t: jg.Firth()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_gradients_match_differences(family, y, penalty, x64):
    direction = np.random.default_rng(0).normal(size=X.shape) * (np.arange(7) > 0)

    def total(t, y):
        fit = jg.fit(X + t * direction, y, family, penalty=penalty(t))
        return jnp.sum(jnp.sin(fit.coef)) + fit.deviance / 90 + fit.df_model

    both = jax.jit(
        lambda t: jax.vmap(jax.value_and_grad(total), (None, 0))(t, np.stack([y, y * np.nan]))
    )
    np.testing.assert_allclose(
        both(0.0)[1], [slope_of(lambda t: both(t)[0][0], 1e-5), 0], rtol=1e-5
    )


def test_a_path_equals_its_fits():
    found = jg.path(X, COUNTS, jg.Poisson(), strengths=8, l1_ratio=0.9)
    assert found.fits.converged.all()
    assert not found.coef[:, 0, 1:].any()
    for r, k in ((0, 3), (3, 7)):
        want = jg.fit(X, COUNTS[r], jg.Poisson(), penalty=jg.ElasticNet(found.strengths[r, k], 0.9))
        assert_same(found.fits[r, k], want, 1e-7, ("coef", "deviance", "aic"))
    pull = np.abs((COUNTS - COUNTS.mean(1, keepdims=True)) @ X).max(1) / 90 / 0.9
    np.testing.assert_allclose(found.strengths[:, [0, -1]], np.outer(pull, [1, 1e-3]), rtol=1e-5)
    assert len(jg.plots.path(found, 1).axes[0].lines) == 6


def test_cross_validation_equals_its_fits():
    folds, w = np.array(list("abc"))[np.arange(90) * 3 // 90], 1 + np.arange(90) % 2
    Y = COUNTS.copy()
    Y[1, 30:], Y[2, :30], Y[3] = 0, 0, 0
    with pytest.warns(jg.FitWarning) as seen:
        cv = jg.cross_validate(X, Y, jg.Poisson(), folds=folds, weights=w, strengths=6)
    assert "For 2 of 4 responses" in str(seen[-1].message)
    assert cv.folds_used.tolist() == [3, 2, 3, 0]
    assert cv.fit.status.tolist() == [0, 0, 0, jg.Status.SEPARATED]
    assert np.isnan(cv.best_strength).tolist() == [False, False, False, True]
    for r in (0, 2):
        held = np.zeros((2, 3, 6))
        for (f, k), strength in np.ndenumerate(np.tile(cv.strengths[r], (3, 1))):
            out = folds == "abc"[f]
            mean = jg.fit(
                X, Y[r], jg.Poisson(), weights=w * ~out, penalty=jg.ElasticNet(strength)
            ).predict(X)
            rows = [2 * special.kl_div(Y[r], mean), stats.poisson.logpmf(Y[r], mean)]
            held[:, f, k] = np.average(rows, axis=1, weights=w * out)
        np.testing.assert_allclose([cv.deviance[r], cv.log_likelihood[r]], held.mean(1), rtol=2e-5)
        np.testing.assert_allclose(cv.stderr[r], stats.sem(held[0]), rtol=1e-3)
        best = np.argmin(cv.deviance[r])
        within = cv.deviance[r] <= cv.deviance[r, best] + cv.stderr[r, best]
        assert (cv.best_strength[r], cv.one_se_strength[r]) == (
            cv.strengths[r, best],
            cv.strengths[r][within][0],
        )
        want = jg.fit(X, Y[r], jg.Poisson(), weights=w, penalty=jg.ElasticNet(cv.best_strength[r]))
        np.testing.assert_allclose(cv.fit.coef[r], want.coef, rtol=1e-7)
    assert jg.plots.cross_validation(cv, 0).axes[0].get_xscale() == "log"


@pytest.mark.exhaustive
def test_paths_of_a_multinomial_and_under_jit(x64):
    found = jg.path(X, LABELS, jg.Multinomial(), strengths=5)
    want = jg.fit(X, LABELS, jg.Multinomial(), penalty=jg.ElasticNet(found.strengths[2]))
    np.testing.assert_allclose(found.coef[2], want.coef, atol=1e-7)
    cv = jg.cross_validate(X, LABELS, jg.Multinomial(), strengths=5)
    assert cv.deviance.min() < cv.deviance[0]
    np.testing.assert_allclose(cv.deviance, -2 * cv.log_likelihood)

    def total(t):
        return jg.path(
            X + t * X**3, COUNTS[0], jg.Poisson(), strengths=[0.3, 0.05], factors=np.arange(7) > 0
        ).coef.sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total))(0.0), slope_of(total), rtol=1e-5)


def test_bad_penalties_and_folds_are_named():
    family, y = jg.Poisson(), COUNTS[0]
    for call, message in [
        (lambda: jg.ElasticNet(0.1, 1.5), "l1_ratio must lie between 0 and 1"),
        (lambda: jg.ElasticNet(-1, 0.5), "at least 0"),
        (lambda: jg.path(X, y, family, strengths=[1, -1]), "at least 0"),
        (lambda: jg.cross_validate(X, y, family, folds=91), "one is empty"),
        (
            lambda: jg.cross_validate(
                X, y, family, folds=np.arange(90) // 30, weights=np.arange(90) < 60
            ),
            "Fold 2 is empty",
        ),
        (lambda: jg.cross_validate(X, y, family, folds=np.zeros(90)), "leaves none to fit"),
        (lambda: jg.fit(X, y + 1, jg.Gamma(), penalty=jg.Firth()), "Firth serves"),
        (
            lambda: jg.fit(X, y > 5, jg.Bernoulli(), link="probit", penalty=jg.Firth()),
            "Firth serves",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def firth_loss(coef, design, y):
    p = special.expit(design @ coef)
    information = (design.T * (p * (1 - p))) @ design
    return -stats.bernoulli.logpmf(y, p).sum() - np.linalg.slogdet(information)[1] / 2


def test_firth_is_finite_whatever_the_responses():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(14), rng.normal(size=(14, 2)), np.arange(14) < 3]
    Y = rng.normal(size=(512, 4)) @ design.T * rng.choice([0.3, 2, 100], (512, 1)) > rng.logistic(
        size=(512, 14)
    )
    fits = jg.fit_many(design, Y, jg.Bernoulli(), penalty=jg.Firth())
    assert fits.converged.all()
    p = fits.predict(design)
    hat = p * (1 - p) * np.einsum("np,mpq,nq->mn", design, fits.cov, design)
    np.testing.assert_allclose((Y - p + hat * (0.5 - p)) @ design, 0, atol=1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("own", "family", "y"),
    [
        (OwnBernoulli(), jg.Bernoulli(), X[:, 1] > 0),
        (OwnPoisson(), jg.Poisson(), COUNTS[0] * (np.arange(90) >= 10)),
    ],
)
def test_firth_serves_a_users_family_under_separation(own, family, y):
    design = np.c_[X[:, :3], np.arange(90) < 10]
    got, want = (jg.fit(design, y, a, penalty=jg.Firth()) for a in (own, family))
    assert got.converged
    assert_same(got, want, 1e-6, ("coef", "stderr", "deviance"))
    np.testing.assert_allclose(
        *(jg.firth_test(fit, design, y).statistic for fit in (got, want)), rtol=1e-6
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("y", [LABELS, np.digitize(X[:, 1], [-0.3, 0.3])], ids=["", "separated"])
def test_firth_serves_a_multinomial(y):
    design, y = X[:40, :3], y[:40]

    def loss(coef):
        logs = special.log_softmax(np.c_[np.zeros(40), design @ coef.reshape(3, 2)], axis=1)
        p = np.exp(logs[:, 1:])
        W = p[:, :, None] * (np.eye(2) - p[:, None])
        information = np.einsum("ni,nab,nj->iajb", design, W, design).reshape(6, 6)
        return -logs[np.arange(40), y].sum() - np.linalg.slogdet(information)[1] / 2

    fit = jg.fit(design, y, jg.Multinomial(), penalty=jg.Firth())
    assert fit.converged
    best = optimize.minimize(loss, np.zeros(6), jac="3-point", tol=1e-10)
    np.testing.assert_allclose(fit.coef.ravel(), best.x, rtol=1e-5, atol=1e-6)


@pytest.mark.exhaustive
def test_firths_tests_and_intervals_are_of_the_penalised_likelihood():
    design, y = X[:30, :3], X[:30, 1] > 0
    fit = jg.fit(design, y, jg.Bernoulli(), penalty=jg.Firth())

    def drop(column, value):
        def loss(rest):
            return firth_loss(np.insert(rest, column, value), design, y)

        # Far from the optimum this loss has several minima.
        starts = np.random.default_rng(0).normal(0, 5, (12, 2))
        best = min(optimize.minimize(loss, start, tol=1e-10).fun for start in starts)
        return 2 * (best - firth_loss(fit.coef, design, y))

    np.testing.assert_allclose(
        jg.firth_test(fit, design, y).statistic, [drop(j, 0) for j in range(3)], rtol=1e-6
    )
    ends = jg.profile_interval(fit, design, y, columns=[1])[0]
    np.testing.assert_allclose([drop(1, end) for end in ends], stats.chi2.ppf(0.95, 1), rtol=1e-5)
    with pytest.raises(ValueError, match="firth_test"):
        jg.lr_test(fit, fit)
    assert "Firth" in jg.Status.SEPARATED.message


@pytest.mark.exhaustive
def test_a_scan_refits_its_hits_with_firth():
    y = X[:, 1] + X[:, 2] > 0.5
    G = np.array([y & (np.arange(90) < 40), *(np.random.default_rng(0).random((3, 90)) < 0.3)])
    plain, found = (jg.scan(X[:, :2], G, y, jg.Bernoulli(), firth=level) for level in (None, 1e-3))
    design = np.c_[X[:, :2], G[0]]
    want = jg.fit(design, y, jg.Bernoulli(), penalty=jg.Firth())
    got = [found.coef[0], found.stderr[0], found.pvalues[0]]
    np.testing.assert_allclose(
        got, [want.coef[2], want.stderr[2], jg.firth_test(want, design, y, [2]).pvalues], rtol=1e-6
    )
    np.testing.assert_array_equal(found.pvalues[1:], plain.pvalues[1:])


@pytest.mark.exhaustive
def test_penalties_from_a_formula_and_in_estimators():
    data = pd.DataFrame(X[:, 1:] * [1, 10, 100, 1, 1, 1], columns=list("abcdef")).assign(
        y=COUNTS[0], block=np.arange(90) // 30
    )
    model = jg.glm(
        "y ~ .", data, jg.Poisson(), penalty=jg.ElasticNet(None), standardize=True, folds="block"
    )
    want = jg.cross_validate(
        np.c_[np.ones(90), data.iloc[:, :6]],
        data.y,
        jg.Poisson(),
        folds=data.block,
        standardize=True,
    )
    np.testing.assert_allclose(model.coef, want.fit.coef, rtol=1e-6)
    assert "standardized, cross-validated" in str(pickle.loads(pickle.dumps(model)).summary())
    assert model.path(strengths=3).names[1] == "a"
    firth = jg.glm("I(a > 0) ~ a + b", data, jg.Bernoulli(), penalty=jg.Firth())
    assert firth.anova("drop")["pvalue"]["a"] < 1e-10
    lasso = jg.GLMRegressor(jg.Poisson(), strength=0.2, l1_ratio=1).fit(X[:, 1:], COUNTS[0])
    np.testing.assert_allclose(
        lasso.coef_, jg.fit(X, COUNTS[0], jg.Poisson(), penalty=jg.ElasticNet(0.2)).coef[1:]
    )
    np.testing.assert_allclose(
        jg.GLMClassifier(firth=True).fit(data[["a", "b"]], data.a > 0).coef_[0],
        firth.coef[1:],
        rtol=1e-6,
    )
