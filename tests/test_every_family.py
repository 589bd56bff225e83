"""Each feature over a built-in family, the same from A alone, the same as a loss, and vectors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln, xlogy
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats
from support import OwnPoisson, OwnPoissonWithMeasure, exhaustive

import jaxglm as jg

N, rng = 90, np.random.default_rng(14)
X = np.c_[np.ones(N), rng.normal(size=(N, 2))]
COUNTS = rng.poisson(np.exp(X @ [1, 0.4, 0])).astype(float)
LABELS = np.argmax(X @ [[0, 0.2, -0.3], [0, 0.8, -0.5], [0, 0, 0.3]] + rng.gumbel(size=(N, 3)), 1)
HEAVY = X @ [1, 0.5, 0] + rng.standard_t(3, N)
PAIRS = X[:, :2] @ [[1, -200], [0.5, 30]] + rng.normal(size=(N, 2)) @ [[1, 60], [0, 80]]
SPREAD = X @ [1, 0.5, 0] + np.exp(0.3 * X[:, 1]) * rng.normal(size=N)
GROUPS, G = np.arange(N) // 6, rng.binomial(2, 0.3, (3, N)).astype(float)
SMALL = X * [1, 1, 0]  # without its last column, in the same programs
CUTOFF = stats.chi2.ppf(0.95, 1)


class BarePoisson(jg.Likelihood):
    def loss(self, y, eta):
        return jnp.exp(eta) - y * eta + gammaln(y + 1)


class PoissonLoss(BarePoisson):
    def mean(self, eta):
        return jnp.exp(eta)

    def information(self, y, eta):
        return jnp.exp(eta)

    def saturated(self, y):
        return y - xlogy(y, y) + gammaln(y + 1)

    def draw(self, key, eta, weight, dispersion):
        return jax.random.poisson(key, jnp.exp(eta))


class StudentT(jg.Likelihood):
    df: float

    def loss(self, y, eta):
        return (self.df + 1) / 2 * jnp.log1p((y - eta) ** 2 / self.df)


class NormalLoss(jg.Likelihood):
    def loss(self, y, eta):
        mean, log_sd = eta
        return -jax.scipy.stats.norm.logpdf(y, mean, jnp.exp(log_sd))


class NamedNormalLoss(NormalLoss):
    predictor_names = ("mean", "sd")

    def mean(self, eta):
        return eta[0]


class Exposed(jg.Likelihood):
    """One y is a count and its exposure."""

    def loss(self, y, eta):
        return y[1] * jnp.exp(eta) - y[0] * eta

    def mean(self, eta):
        return jnp.exp(eta)


class OwnClasses(jg.Family):
    def log_partition(self, theta):
        return jnp.log1p(jnp.sum(jnp.exp(theta)))

    def statistic(self, y):
        return (y == jnp.arange(1, 3)) * 1.0


class OwnNormal(jg.Family):
    def log_partition(self, theta):
        return -(theta[0] ** 2) / (4 * theta[1]) - jnp.log(-2 * theta[1]) / 2

    def statistic(self, y):
        return jnp.stack([y, y**2])


class Rate(jg.Likelihood):
    def loss(self, y, eta):
        return eta * y - jnp.log(eta)


def over(*default, also=()):
    """Over families, of which those in `also` are only for the exhaustive run."""
    cases = [*default, *map(exhaustive, also)]
    return pytest.mark.parametrize("family", cases, ids=lambda family: type(family).__name__)


BUILT_IN, FROM_A, LOSS, BARE = jg.Poisson(), OwnPoissonWithMeasure(), PoissonLoss(), BarePoisson()
CLASSES, STUDENT = jg.Multinomial(3), StudentT(3.0)


@functools.cache
def reference(columns=3):
    return sm.GLM(COUNTS, X[:, :columns], sm.families.Poisson()).fit(tol=1e-13)


# Independent answers, from each row's loss as a NumPy function of the flat coefficients.


def poisson_losses(coef):
    return -stats.poisson.logpmf(COUNTS, np.exp(X @ coef))


def student_losses(coef):
    return -stats.t.logpdf(HEAVY - X @ coef, 3)


def normal_losses(coef):
    return -stats.norm.logpdf(SPREAD, X @ coef[:3], np.exp(X[:, :2] @ coef[3:]))


def log_shares(coef):
    return special.log_softmax(np.c_[np.zeros(N), X @ coef.reshape(3, 2)], axis=1)


def class_losses(coef):
    return -log_shares(coef)[np.arange(N), LABELS]


def jacobian(fn, at, step=1e-4):
    return np.stack([fn(at + h) - fn(at - h) for h in step * np.eye(len(at))], -1) / (2 * step)


def row_derivatives(losses, coef):
    return jacobian(losses, coef), jacobian(lambda at: jacobian(losses, at), coef)


def sandwich(losses, coef, power, groups):
    """HC0, HC2 or HC3 for a power of 0, ½ or 1; and with groups, CR0 or CR2."""
    g, H = row_derivatives(losses, coef)
    M, parts = np.linalg.inv(H.sum(0)), []
    for rows in (groups == group for group in np.unique(groups)):
        undo = linalg.fractional_matrix_power(np.eye(len(M)) - M @ H[rows].sum(0), -power)
        parts.append(undo.real @ M @ g[rows].sum(0))
    return np.transpose(parts) @ parts


def least(total, start, fixed=(), value=0.0):
    free = ~np.isin(np.arange(len(start)), fixed)

    def at(rest):
        coef = np.full(len(start), float(value))
        coef[free] = rest
        return total(coef)

    return optimize.minimize(at, start[free], jac="3-point", tol=1e-9).fun


def rise(losses, coef, fixed, value=0.0):
    return 2 * (least(lambda at: losses(at).sum(), coef, fixed, value) - losses(coef).sum())


def flat(values):
    parts = values if isinstance(values, tuple) else [values]
    return np.concatenate([np.ravel(part) for part in parts])


MODELS = {
    "built in": (X, COUNTS, BUILT_IN, poisson_losses),
    "from A": (X, COUNTS, OwnPoisson(), poisson_losses),
    "loss": (X, COUNTS, LOSS, poisson_losses),
    "student": (X, HEAVY, STUDENT, student_losses),
    "classes": (X, LABELS, CLASSES, class_losses),
    "classes from A": (X, LABELS, OwnClasses(), class_losses),
    "two designs": ((X, X[:, :2]), SPREAD, NormalLoss(), normal_losses),
    "two designs built in": ((X, X[:, :2]), SPREAD, jg.NormalMeanVariance(), normal_losses),
}
OBSERVED = [name for name in MODELS if name != "two designs built in"]
"""Those whose information is the Hessian of their loss."""


def models(*default, among=OBSERVED):
    cases = [name if name in default else exhaustive(name) for name in among]
    return pytest.mark.parametrize("name", cases)


@models("student", "classes")
@pytest.mark.parametrize("cov", ["HC2", *map(exhaustive, ["HC0", "HC1", "HC3", "CR0", "CR2"])])
def test_sandwiches(name, cov):
    *arguments, losses = MODELS[name]
    clustered = cov.startswith("CR")
    fit = jg.fit(*arguments, cov=cov, cluster=GROUPS if clustered else None)
    power, coef = {"2": 0.5, "3": 1}.get(cov[2], 0), flat(fit.coef)
    want = sandwich(losses, coef, power, GROUPS if clustered else np.arange(N))
    observations = N * (2 if name.startswith("classes") else 1)
    want *= observations / (observations - len(coef)) if cov == "HC1" else 1
    assert_allclose(fit.cov, want, rtol=1e-4, atol=1e-7)
    assert np.isfinite(flat(fit.pvalues)).all()
    assert_allclose(fit.wald(np.eye(len(coef))[1]).stderr, want[1, 1] ** 0.5, rtol=1e-4)


@pytest.mark.parametrize("cov", ["HC3", exhaustive("HC2")])
def test_a_multivariate_normal_has_the_sandwich_of_its_separate_regressions(cov):
    fit = jg.fit(X, PAIRS, jg.MultivariateNormal(), cov=cov)
    assert_allclose(fit.stderr.T, [sm.OLS(y, X).fit(cov_type=cov).bse for y in PAIRS.T], rtol=1e-8)
    # A column that marks one row fits it exactly, and so has no error.
    marked = jg.fit(np.c_[X, np.arange(N) == 0], PAIRS, jg.MultivariateNormal(), cov=cov)
    rest = [sm.OLS(y[1:], X[1:]).fit(cov_type=cov).bse for y in PAIRS.T]
    assert_allclose(marked.stderr.T, np.c_[rest, [np.nan] * 2], rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cov", ["HC2", "HC3"])
def test_two_classes_are_a_bernoulli(cov):
    y, options = LABELS == 1, {"frequency": 1 + GROUPS % 3, "weights": 1 + GROUPS % 2}
    got, want = (jg.fit(X, y, f, cov=cov, **options) for f in (jg.Multinomial(2), jg.Bernoulli()))
    assert_allclose(got.cov, want.cov, rtol=1e-6)
    for diagnostic in (jg.influence, jg.residuals, jg.profile_interval):
        a, b = (np.abs(diagnostic(fit, X, y, **options)) for fit in (got, want))
        assert_allclose(a.squeeze(), b, rtol=1e-6)


@models("from A", "student", "classes", "two designs")
def test_influence_is_that_of_one_step_without_the_row(name):
    design, y, family, losses = MODELS[name]
    fit = jg.fit(design, y, family)
    got, (g, H) = jg.influence(fit, design, y), row_derivatives(losses, flat(fit.coef))
    whole = H.sum(0)
    steps = np.linalg.solve(whole - H, g[..., None])[..., 0]
    assert_allclose(got.leverage, np.einsum("ij,nji->n", np.linalg.inv(whole), H), atol=1e-6)
    want = np.sum(steps @ whole * steps, axis=1) / len(whole)
    assert_allclose(got.cooks_distance, want, rtol=1e-4, atol=1e-9)
    row = np.argsort(want)[N // 2]
    move = flat(jg.fit(design, y, family, weights=np.arange(N) != row).coef) - flat(fit.coef)
    assert_allclose(got.cooks_distance[row], move @ whole @ move / len(whole), rtol=0.05)
    assert (got.standardized_residuals is None) == bool(np.isnan(fit.deviance))
    with pytest.raises(ValueError, match="not those of the fit"):
        jg.influence(fit, design, y[::-1])


@pytest.mark.parametrize("design", [X, exhaustive((X, X))], ids=["shared", "tuple"])
def test_influence_in_a_multivariate_normal(design):
    family = jg.MultivariateNormal()
    fit = jg.fit(design, PAIRS, family)
    got, h = jg.influence(fit, design, PAIRS), np.diag(X @ np.linalg.pinv(X))
    residuals = PAIRS - X @ np.linalg.pinv(X) @ PAIRS
    squares = np.sum(residuals @ np.linalg.inv(residuals.T @ residuals / (N - 3)) * residuals, 1)
    assert_allclose(got.leverage, 2 * h, rtol=1e-7)
    assert_allclose(got.standardized_residuals, np.sqrt(squares / (1 - h)), rtol=1e-7)
    move = flat(jg.fit(design, PAIRS, family, weights=np.arange(N) != 4).coef) - flat(fit.coef)
    assert_allclose(got.cooks_distance[4], move @ np.linalg.solve(fit.cov, move) / 6, rtol=1e-6)


@over(LOSS, also=[BUILT_IN, FROM_A])
def test_residuals_of_counts(family):
    fit, want = jg.fit(X, COUNTS, family), reference()
    for kind in ("deviance", "pearson", "response", "working"):
        right = getattr(want, f"resid_{kind}")
        assert_allclose(jg.residuals(fit, X, COUNTS, kind), right, atol=1e-7)
    right = want.resid_deviance / np.sqrt(1 - want.get_influence().hat_matrix_diag)
    assert_allclose(jg.influence(fit, X, COUNTS).standardized_residuals, right, atol=1e-7)


@over(CLASSES, also=[OwnClasses()])
def test_residuals_of_classes(family):
    fit = jg.fit(X, LABELS, family)
    ratios = np.eye(3)[LABELS] / np.exp(log_shares(fit.coef))
    assert_allclose(jg.residuals(fit, X, LABELS) ** 2, 2 * class_losses(fit.coef), atol=1e-7)
    assert_allclose(
        jg.residuals(fit, X, LABELS, "working"), ratios[:, 1:] - ratios[:, :1], 1e-7, 1e-9
    )


@models("student", "classes", "two designs built in", among=MODELS)
def test_a_profile_interval_ends_where_the_likelihood_has_fallen_enough(name):
    design, y, family, losses = MODELS[name]
    fit = jg.fit(design, y, family)
    ends, coef = jg.profile_interval(fit, design, y), flat(fit.coef)
    assert jax.tree.map(np.shape, ends) == jax.tree.map(np.shape, fit.conf_int())
    for column, (low, high) in enumerate(flat(ends).reshape(-1, 2)):
        assert low < coef[column] < high
        assert_allclose([rise(losses, coef, column, end) for end in (low, high)], CUTOFF, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cov", ["expected", "HC3"])
def test_the_profile_of_a_multivariate_normal_is_its_t_interval(cov):
    fit = jg.fit(X, PAIRS, jg.MultivariateNormal(), cov=cov)
    assert_allclose(jg.profile_interval(fit, X, PAIRS, columns=[1]), fit.conf_int()[1:2], rtol=1e-6)


@pytest.mark.exhaustive
def test_vector_diagnostics_in_a_batch_and_differentiated(x64):
    Y = np.stack([LABELS, LABELS[::-1]])
    fits = jg.fit_many(X, Y, CLASSES)
    for diagnostic in (jg.influence, jg.profile_interval):
        got = jax.tree.map(lambda a: a[1], diagnostic(fits, X, Y))
        assert_allclose(got, diagnostic(fits[1], X, Y[1]), rtol=1e-6)

    def summaries(shift):
        design = X + shift * X**2
        fit = jg.fit(design, LABELS, CLASSES, cov="HC2")
        end = jg.profile_interval(fit, design, LABELS, columns=[1])[0, 1, 1]
        return fit.stderr[1, 0] + jg.influence(fit, design, LABELS).cooks_distance[0] + end

    both = jax.jit(jax.value_and_grad(summaries))
    assert_allclose(both(0.0)[1], (both(1e-4)[0] - both(-1e-4)[0]) / 2e-4, rtol=1e-4)


@models("from A", "student", "classes", among=OBSERVED[:-1])
def test_wald_likelihood_ratio_and_score_tests(name):
    _, y, family, losses = MODELS[name]
    full, small = jg.fit(X, y, family), jg.fit(SMALL, y, family)
    coef = flat(full.coef)
    last = np.arange(len(coef))[-len(coef) // 3 :]
    cov = np.linalg.inv(row_derivatives(losses, coef)[1].sum(0))[np.ix_(last, last)]
    g, H = (a.sum(0) for a in row_derivatives(losses, flat(small.coef)))
    for test, want in [
        (full.wald(np.eye(len(coef))[last]), coef[last] @ np.linalg.solve(cov, coef[last])),
        (jg.lr_test(full, small), rise(losses, coef, last)),
        (jg.score_test(small, SMALL, y, X[:, 2]), g @ np.linalg.solve(H, g)),
    ]:
        assert_allclose([test.statistic, test.df], [want, len(last)], rtol=1e-4)


@pytest.mark.exhaustive
def test_a_batch_of_likelihoods_is_tested_pair_by_pair():
    Y = np.stack([HEAVY, SPREAD])
    full, small = (jg.fit_many(design, Y, STUDENT) for design in (X, SMALL))
    assert_allclose(
        jg.lr_test(full, small).statistic[0], rise(student_losses, full.coef[0], 2), 1e-5
    )
    alone = jg.score_test(small[1], SMALL, SPREAD, X[:, 2])
    assert_allclose(jg.score_test(small, SMALL, Y, X[:, 2]).statistic[1], alone.statistic)
    assert_allclose(jg.influence(full, X, Y).leverage.sum(1), 3)


def jeffreys(name):
    """The penalised loss."""
    if name.startswith("classes"):

        def information(coef):
            p = np.exp(log_shares(coef))[:, 1:, None]
            return np.einsum("ni,nab,nj->iajb", X, p * np.eye(2) - p * p.mT, X).reshape(6, 6)
    else:

        def information(coef):
            return X.T * np.exp(X @ coef) @ X

    return lambda coef: MODELS[name][3](coef) - np.linalg.slogdet(information(coef))[1] / (2 * N)


@models("classes", among=["built in", "from A", "classes", "classes from A"])
def test_firth(name):
    _, y, family, _ = MODELS[name]
    fit, losses = jg.fit(X, y, family, penalty=jg.Firth()), jeffreys(name)
    coef, each = flat(fit.coef), jg.firth_test(fit, X, y)
    assert_allclose(jacobian(losses, coef).sum(0), 0, atol=1e-5)
    assert each.pvalues.shape == fit.coef.shape
    assert_allclose(flat(each.statistic), [rise(losses, coef, j) for j in range(len(coef))], 1e-5)


@models(among=["built in", "from A", "classes"])
def test_firth_profiles_and_joint_tests(name):
    _, y, family, _ = MODELS[name]
    fit, losses = jg.fit(X, y, family, penalty=jg.Firth()), jeffreys(name)
    coef, joint = flat(fit.coef), jg.firth_test(fit, X, y, [2])
    last = np.arange(len(coef))[-len(coef) // 3 :]
    assert_allclose([joint.statistic, joint.df], [rise(losses, coef, last), len(last)], rtol=1e-5)
    for column, ends in zip(
        last, jg.profile_interval(fit, X, y, columns=2).reshape(-1, 2), strict=True
    ):
        assert_allclose([rise(losses, coef, column, end) for end in ends], CUTOFF, rtol=1e-5)


@over(LOSS, also=[BUILT_IN, FROM_A])
def test_predictions_and_densities(family):
    fit, want = jg.fit(X, COUNTS, family), reference().get_prediction(X)
    assert_allclose(fit.predict(X), want.predicted_mean, rtol=1e-7)
    assert_allclose(fit.predict_interval(X), want.conf_int(), rtol=1e-6)
    assert_allclose(fit.log_prob(X, COUNTS), -poisson_losses(fit.coef), rtol=1e-8)
    assert_allclose(fit.unit_deviance(X, COUNTS), reference().resid_deviance ** 2, atol=1e-7)


@over(LOSS, also=[BUILT_IN, CLASSES])
def test_samples_have_the_fitted_mean(family):
    classes = family is CLASSES
    fit = jg.fit(X, LABELS if classes else COUNTS, family)
    mean = fit.predict(X) @ np.arange(3) if classes else fit.predict(X)
    assert_allclose(fit.sample(0, X, replicates=4000).mean(0), mean, rtol=0.03, atol=0.05)


def test_a_loss_alone_scores_new_rows_beside_an_aliased_column():
    fit = jg.fit(SMALL, HEAVY, STUDENT)
    assert_allclose(fit.linear_predictor(SMALL), SMALL @ fit.coef)
    assert_allclose(fit.log_prob(SMALL, HEAVY), -stats.t.logpdf(0, 3) - student_losses(fit.coef))
    assert np.isnan(fit.linear_predictor(X)).all()


@over(also=[BUILT_IN, FROM_A, LOSS, BARE])
@pytest.mark.parametrize("test", ["score", "wald", "lr"])
def test_scans_of_counts(family, test):
    got, null = jg.scan(X, G, COUNTS, family, test, saddlepoint=False), reference()
    for g, statistic in zip(G, got.statistic, strict=True):
        full = sm.GLM(COUNTS, np.c_[X, g], sm.families.Poisson()).fit(tol=1e-13)
        want = {"wald": full.tvalues[3] ** 2, "lr": null.deviance - full.deviance}
        want["score"] = null.score_test(g[:, None])[0].item()
        assert_allclose(statistic, want[test], rtol=1e-5)


@pytest.mark.parametrize("test", ["lr", exhaustive("wald")])
def test_a_scan_with_negative_curvatures(test):
    null = jg.fit(X, HEAVY, STUDENT)
    # The last candidate is carried by a row at which the loss is concave.
    candidates = np.vstack([G, np.abs(np.abs(HEAVY - X @ null.coef) - 2.5) < 0.4])
    fits = [jg.fit(np.c_[X, g], HEAVY, STUDENT) for g in candidates]
    want = [jg.lr_test(f, null).pvalues if test == "lr" else f.pvalues[3] for f in fits]
    assert_allclose(jg.scan(X, candidates, HEAVY, STUDENT, test).pvalues, want, rtol=1e-5)


@over(FROM_A, also=[BUILT_IN, BARE])
def test_a_score_scan_corrects_for_the_skew_of_a_rare_count(family):
    y, rare = np.random.default_rng(1).poisson(0.3, 2000).astype(float), np.arange(2000) < 6
    y[rare] = [2, 1, 2, 1, 1, 1]
    got = jg.scan(np.ones((2000, 1)), rare[None], y, family)
    exact = stats.binom(y.sum(), 6 / 2000).sf([7, 8])
    assert stats.chi2.sf(got.statistic, 1) < exact[1] / 10
    assert exact[1] < got.pvalues < 1.2 * exact[0]


@pytest.mark.exhaustive
def test_a_response_of_two_columns_with_one_predictor():
    exposure = 1.0 + GROUPS % 3
    y, offset = np.c_[COUNTS, exposure], {"offset": np.log(exposure)}
    got, want = jg.fit(X, y, Exposed(), cov="HC3"), jg.fit(X, COUNTS, BUILT_IN, cov="HC3", **offset)
    assert_allclose(got.predict_interval(X), want.predict_interval(X), rtol=1e-6)
    assert_allclose(jg.influence(got, X, y)[:2], jg.influence(want, X, COUNTS, **offset)[:2], 1e-6)
    ends = jg.profile_interval(want, X, COUNTS, **offset)
    assert_allclose(jg.profile_interval(got, X, y), ends, rtol=1e-6)
    for test in ("score", "lr"):
        right = jg.scan(X, G, COUNTS, BUILT_IN, test, **offset)
        assert_allclose(jg.scan(X, G, y, Exposed(), test).statistic, right.statistic, rtol=1e-6)
    assert_allclose(jg.mle(Exposed(), y).theta, np.log(COUNTS.sum() / exposure.sum()))
    assert np.isfinite(jg.bootstrap(X, y, Exposed(), replicates=4).stderr).all()
    with pytest.raises(ValueError, match=r"statistic\(y\)"):
        jg.residuals(got, X, y, "response")


@models(among=["from A", "student", "classes", "two designs"])
def test_the_bootstrap_agrees_with_the_sandwich(name):
    *arguments, losses = MODELS[name]
    result = jg.bootstrap(*arguments, replicates=400)
    want = np.sqrt(np.diag(sandwich(losses, flat(result.fit.coef), 0.5, np.arange(N))))
    assert_allclose(flat(result.stderr), want, rtol=0.25)


@over(also=[BUILT_IN, FROM_A, LOSS, BARE])
def test_mle_of_counts(family):
    got, mean = jg.mle(family, COUNTS), COUNTS.mean()
    want = [np.log(mean), 1 / (N * mean), stats.poisson.logpmf(COUNTS, mean).sum()]
    assert_allclose([got.theta, got.cov, got.log_likelihood], want, rtol=1e-7)


@pytest.mark.exhaustive
def test_mle_of_a_loss_with_named_predictors():
    got, sd = jg.mle(NamedNormalLoss(), SPREAD), SPREAD.std()
    assert_allclose(got.theta, [SPREAD.mean(), np.log(sd)], rtol=1e-7)
    assert_allclose(got.cov, np.diag([sd**2, 0.5]) / N, atol=1e-9)


@over(FROM_A, also=[BUILT_IN])
def test_quantile_residuals_and_overdispersion(family):
    fit = jg.fit(X, COUNTS, family)
    law, mean = stats.poisson(reference().mu), reference().mu
    places = stats.norm.cdf(jg.residuals(fit, X, COUNTS, "quantile"))
    assert np.all((law.cdf(COUNTS - 1) < places) & (places < law.cdf(COUNTS)))
    want = np.sum(((COUNTS - mean) ** 2 - (COUNTS - mean)) / mean) / (N - 3)
    assert_allclose(jg.overdispersion_test(fit, X, COUNTS).estimate, want, rtol=1e-6)


@over(also=[BUILT_IN, FROM_A])
def test_gee(family):
    got = jg.gee(X, COUNTS, family, groups=GROUPS, correlation="exchangeable", cov="CR0")
    mean = np.exp(X @ got.coef).reshape(-1, 6)
    D, gaps = (
        X.reshape(-1, 6, 3) * mean[..., None] ** 0.5,
        (COUNTS.reshape(-1, 6) - mean) / mean**0.5,
    )
    pulls = np.linalg.solve(np.where(np.eye(6), 1, got.correlation), D).mT
    steps = np.linalg.solve(np.sum(pulls @ D, 0), pulls @ gaps[..., None])[..., 0]
    assert_allclose(steps.sum(0), 0, atol=1e-7)
    assert_allclose(got.cov, steps.T @ steps, rtol=1e-5)


@over(also=[BUILT_IN, FROM_A, CLASSES])
def test_moderation_shrinks_each_dispersion_towards_the_prior(family):
    draws = np.random.default_rng(2)
    Y = draws.poisson(draws.gamma(4, 1, (12, N)) * np.arange(1, 13)[:, None])
    Y = Y % 3 if family is CLASSES else Y
    fits = jg.fit_many(X, Y, family, dispersion="pearson")
    got = jg.moderate(fits, trend=False)
    prior, df_prior, _ = got.moderation
    want = (df_prior * prior + fits.pearson) / (df_prior + fits.df_resid)
    assert_allclose(got.dispersion, want, rtol=1e-8)
    assert_allclose(got.stderr.T, fits.stderr.T * np.sqrt(want / fits.dispersion), rtol=1e-8)


def shared_normal_losses(coef):
    eta = X @ coef.reshape(3, 2)
    return -stats.norm.logpdf(SPREAD, eta[:, 0], np.exp(eta[:, 1]))


LAYERS = {
    "built in": (COUNTS, BUILT_IN, poisson_losses),
    "from A": (COUNTS, FROM_A, poisson_losses),
    "loss": (COUNTS, BARE, poisson_losses),
    "classes": (LABELS, CLASSES, class_losses),
    "named predictors": (SPREAD, NamedNormalLoss(), shared_normal_losses),
}


@models(among=LAYERS)
def test_a_layer_minimises_its_ridge_loss(name, x64):
    y, family, losses = LAYERS[name]
    layer = jg.nn.GLMLayer(family, 0.1)
    eta, status = layer(X[:, 1:], y, X[:, 1:])
    coef = np.linalg.lstsq(X, eta)[0]
    assert status == jg.Status.CONVERGED
    # A ridge treats all classes alike, so it shrinks their logits towards their mean.
    centred = coef - coef.sum(1, keepdims=True) / 3 if name == "classes" else coef
    ridge = 0.1 * (centred.T * [0, 1, 1]).T.ravel()
    assert_allclose(jacobian(losses, coef.ravel()).mean(0), -ridge, atol=1e-6)
    assert_allclose(layer.log_prob(y, eta), -losses(coef.ravel()), rtol=1e-7)


@models("loss", among=LAYERS)
def test_a_head_has_the_loss_of_its_family_and_its_gradient(name, x64):
    y, family, losses = LAYERS[name]
    head = jg.nn.GLMHead(family, 2, key=jax.random.key(0))
    value, slopes = jax.value_and_grad(lambda head: head.loss(X[:, 1:], y))(head)
    coef, got = (flat((one.intercept, one.coef)) for one in (head, slopes))
    assert_allclose(value, losses(coef).mean(), rtol=1e-8)
    assert_allclose(got, jacobian(losses, coef).mean(0), atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "name"), [("y ~ a + b", "classes"), exhaustive("y ~ a + b | a", "two designs")]
)
def test_a_formula_reaches_the_diagnostics(formula, name):
    design, y, family, _ = MODELS[name]
    model = jg.glm(formula, pd.DataFrame({"y": y, "a": X[:, 1], "b": X[:, 2]}), family, cov="HC2")
    fit = jg.fit(design, y, family, cov="HC2")
    assert_allclose(model.cov, fit.cov, rtol=1e-7)
    assert_allclose(model.influence().cooks_distance, jg.influence(fit, design, y).cooks_distance)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("formula", "name"), [("y ~ a + b", "classes"), ("y ~ a + b | a", "two designs")]
)
def test_a_formula_labels_its_profile_intervals(formula, name):
    _, y, family, losses = MODELS[name]
    model = jg.glm(formula, pd.DataFrame({"y": y, "a": X[:, 1], "b": X[:, 2]}), family)
    ends = model.conf_int(method="profile")
    assert ends.index.equals(model.conf_int().index)
    assert_allclose(rise(losses, flat(model.fit.coef), 3, ends.low.iloc[3]), CUTOFF, rtol=1e-5)


def test_a_head_starts_where_its_loss_is_feasible():
    head = jg.nn.GLMHead(Rate(), 2, key=jax.random.key(0))
    want = -stats.expon.logpdf(COUNTS, scale=1 / np.asarray(head(X[:, 1:]))).mean()
    assert_allclose(head.loss(X[:, 1:], COUNTS), want, rtol=1e-5, equal_nan=False)


@pytest.mark.exhaustive
def test_a_family_with_no_deviance_and_no_density_has_profiles_but_no_likelihood_ratio():
    full, small = (jg.fit(design, SPREAD, OwnNormal()) for design in (X, SMALL))

    def losses(coef):
        first, second = (X @ coef.reshape(3, 2)).T
        return -stats.norm.logpdf(SPREAD, -first / second / 2, np.abs(2 * second) ** -0.5)

    end = jg.profile_interval(full, X, SPREAD, columns=[2])[0, 0, 1]
    assert_allclose(rise(losses, flat(full.coef), 4, end), CUTOFF, rtol=1e-5)
    with pytest.raises(ValueError, match="log_base_measure"):
        jg.lr_test(full, small)
    with pytest.raises(ValueError, match="no θ fits"):
        jg.residuals(full, X, SPREAD)


@pytest.mark.exhaustive
def test_a_class_that_a_level_lacks_has_one_finite_bound():
    level = np.arange(N) < 12
    design, y = np.c_[X[:, :2], level], np.where(level & (LABELS == 2), 0, LABELS)
    fit = jg.fit(design, y, CLASSES)
    low, high = jg.profile_interval(fit, design, y)[2, 1]

    def losses(coef):
        logits = np.c_[np.zeros(N), design @ coef.reshape(3, 2)]
        return -special.log_softmax(logits, axis=1)[np.arange(N), y]

    assert low == -np.inf
    assert_allclose(rise(losses, flat(fit.coef), 5, high), CUTOFF, rtol=1e-5)
    assert_allclose(jg.influence(fit, design, y).leverage.sum(), 6)


REFUSALS = [
    ("student", lambda *given: jg.residuals(*given), r"saturated\(y\)"),
    ("student", lambda *given: jg.residuals(*given, "pearson"), r"information\(y, eta\)"),
    ("student", lambda *given: jg.residuals(*given, "working"), r"information\(y, eta\)"),
    ("student", lambda *given: jg.residuals(*given, "response"), r"mean\(eta\)"),
    ("student", lambda *given: jg.residuals(*given, "quantile"), "which responses are possible"),
    ("student", jg.overdispersion_test, "variance as a function of one mean"),
    ("student", lambda fit, X, y: fit.predict(X), r"mean\(eta\)"),
    ("student", lambda fit, X, y: fit.predict_interval(X), r"mean\(eta\)"),
    ("student", lambda fit, X, y: fit.sample(0, X), r"draw\(key"),
    ("student", lambda fit, X, y: jg.scan(X, G, y, fit.family), r"information\(y, eta\)"),
    ("student", lambda fit, X, y: jg.gee(X, y, fit.family, groups=GROUPS), "mean and its variance"),
    ("student", lambda fit, X, y: jg.fit(X, y, fit.family, penalty=jg.Firth()), "canonical link"),
    ("classes", lambda *given: jg.residuals(*given, "quantile"), "no distribution function"),
    ("classes", jg.overdispersion_test, "variance as a function of one mean"),
    ("classes", lambda fit, X, y: jg.scan(X, G, y, fit.family), "tests one coefficient"),
    ("classes", lambda fit, X, y: jg.gee(X, y, fit.family, groups=GROUPS), "mean and its variance"),
    ("two designs", lambda fit, X, y: jg.mle(fit.family, y), "predictor_names"),
    exhaustive("two designs built in", jg.residuals, "a modelled scale"),
]


@pytest.mark.parametrize(("name", "call", "reason"), REFUSALS)
def test_what_is_undefined_is_refused_with_the_reason(name, call, reason):
    design, y, family, _ = MODELS[name]
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=reason):
        call(jg.fit(design, y, family), design, y)


def test_a_score_test_is_refused_where_the_loss_is_concave():
    fit = jg.fit(SMALL, HEAVY, STUDENT)
    with pytest.raises(ValueError, match=r"information\(y, eta\)"):
        jg.score_test(fit, SMALL, HEAVY, np.abs(HEAVY - X @ fit.coef) > 2)
