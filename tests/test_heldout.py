"""The log-density, the deviance and draws of new responses, under links that are not canonical."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import FAMILIES, OwnPoissonWithMeasure, draw, exhaustive, slope_of

import jaxglm as jg

X, COUNTS = draw("counts")
SIZES, BINARY = draw("positive")[1], draw("binary")[1]
W, OFFSET = 1.0 + np.arange(60) % 3, 0.1 * np.cos(np.arange(60))


class SampledPoisson(OwnPoissonWithMeasure):
    def draw(self, key, theta, dispersion):
        return jax.random.poisson(key, jnp.exp(theta))


MODELS = {
    "gamma": (jg.Gamma(), "log", SIZES),
    "poisson": (SampledPoisson(), "sqrt", COUNTS),
    "bernoulli": (jg.Bernoulli(), "probit", BINARY),
    "normal": (jg.Normal(), "log", SIZES),
    "nb": (jg.NegativeBinomial(0.4), "log", COUNTS),
    "inverse-gaussian": (jg.InverseGaussian(), "log", SIZES),
}


@pytest.mark.parametrize("name", [*list(MODELS)[:2], *map(exhaustive, list(MODELS)[2:])])
def test_new_responses_follow_scipys_distribution(name):
    family, link, y = MODELS[name]
    fit = jg.fit(X[:30], y[:30], family, link=link, offset=OFFSET[:30], weights=W[:30])
    assert_allclose(
        fit.unit_deviance(X[:30], y[:30], OFFSET[:30], weights=W[:30]).sum(), fit.deviance
    )
    law = FAMILIES[name].law(fit.predict(X, OFFSET), fit.dispersion / W)
    want = law.logpdf(y) if family.has_dispersion else W * law.logpmf(y)
    assert_allclose(fit.log_prob(X, y, OFFSET, weights=W), want, rtol=1e-8)

    weights = W if family.has_dispersion else None
    draws = fit.sample(0, X, OFFSET, weights=weights, replicates=500)
    z = (draws - law.mean()) / law.std()
    assert draws.shape == (500, 60)
    assert np.abs(z.mean(axis=0)).max() < 4.5 / 500**0.5
    assert abs(z.var() - 1) < 0.05
    assert abs(np.mean(z[:, 1:] * z[:, :-1])) < 0.03


def test_a_binomials_weights_are_its_trials():
    trials = 5 * W
    y = np.minimum(COUNTS, trials) / trials
    fit = jg.fit(X, y, jg.Binomial(), link="cloglog", weights=trials)
    law = stats.binom(trials, fit.predict(X))
    assert_allclose(fit.log_prob(X, y, weights=trials), law.logpmf(np.round(y * trials)))
    z = (fit.sample(1, X, weights=trials, replicates=300) * trials - law.mean()) / law.std()
    assert_allclose([z.mean(), z.var()], [0, 1], atol=0.04)


def test_what_has_no_density_and_what_is_refused():
    fit = jg.fit(X, COUNTS, jg.Poisson(), link="identity")
    rows, y = np.r_[X[:4], [[-1, 0, 0]]], [3, -1, np.nan, np.nan, 0]
    weights, law = [1, 1, 1, 0, 1], stats.poisson(fit.predict(X[:1])[0])
    want = [law.logpmf(3), -np.inf, np.nan, 0, np.nan]
    assert_allclose(fit.log_prob(rows, y, weights=weights), want)
    assert np.isnan(fit.unit_deviance(rows, y, weights=weights)).tolist() == [0, 1, 1, 0, 1]
    assert np.isnan(fit.sample(0, rows)).tolist() == [0, 0, 0, 0, 1]
    quasi = jg.fit(X, COUNTS, jg.Poisson(), link="identity", dispersion="pearson")
    assert np.isnan([quasi.log_prob(X, COUNTS), quasi.sample(0, X)]).all()
    for call, message in [
        (lambda: fit.log_prob(X, COUNTS[:, None]), r"y must have shape \(60,\)"),
        (lambda: fit.unit_deviance(X, COUNTS, weights=-W), "cannot be negative"),
        (lambda: fit.sample(0, X, weights=W), "no dispersion for weights"),
        (lambda: fit.sample(0, X, replicates=0), "replicates must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.exhaustive
def test_each_model_of_a_batch_has_its_own_distribution():
    Y = np.random.default_rng(0).negative_binomial([[2], [9], [3]], 0.3, (3, 60))
    Y[2, 0] = -1
    fits = jg.fit_many(X, Y, jg.NegativeBinomial())
    alpha = fits.family.alpha[:, None]
    law = stats.nbinom(1 / alpha, 1 / (1 + alpha * fits.predict(X)))
    for y in (Y, COUNTS):
        assert_allclose(fits.log_prob(X, y), law.logpmf(y))
    assert_allclose(fits.unit_deviance(X, Y).sum(axis=1), fits.deviance)
    draws = fits.sample(0, X, replicates=200)
    z = (draws - law.mean()[:, None]) / law.std()[:, None]
    assert_allclose(z.var(axis=(1, 2)), [1, 1, np.nan], atol=0.08)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "y"),
    [
        (jg.Multinomial(), COUNTS % 3),
        (jg.Multinomial(), np.c_[COUNTS, COUNTS[::-1], BINARY]),
        (jg.MultivariateNormal(), np.c_[SIZES, SIZES + COUNTS]),
        (jg.Beta(), SIZES / (1 + SIZES)),
    ],
)
def test_the_rows_of_a_vector_family_sum_to_its_fit(family, y):
    fit = jg.fit(X, y, family, weights=W, dispersion="ml" if family.has_dispersion else None)
    assert_allclose(fit.log_prob(X, y, weights=W).sum(), fit.log_likelihood)
    assert_allclose(fit.unit_deviance(X, y, weights=W).sum(), fit.deviance)
    draws = fit.sample(0, X, replicates=400)
    draws = np.eye(3)[draws.astype(int)] if isinstance(family, jg.Multinomial) else draws
    assert np.all(np.abs(draws.mean(0) - fit.predict(X)) < 0.25 * draws.std(0))
    if family.has_dispersion:
        assert_allclose(np.cov((draws - fit.predict(X)).reshape(-1, 2).T), fit.dispersion, rtol=0.2)


@pytest.mark.exhaustive
def test_a_separated_fit_draws_its_limit():
    design, y = np.c_[np.ones(6), np.arange(6.0)], np.array([0, 0, 0, 1, 1, 1])
    fit = jg.fit(design, y, jg.Bernoulli(), link="probit")
    assert_allclose([fit.sample(0, design), np.exp(fit.log_prob(design, y))], [y, np.ones(6)])


def test_a_layer_scores_its_eta_under_its_link(x64):
    y = jnp.where(jnp.arange(20) == 3, jnp.nan, SIZES[40:])
    weights = 1.0 * jnp.isfinite(y)

    def losses(strength):
        layer = jg.nn.GLMLayer(jg.Gamma(), strength)
        eta, _ = layer(X[:40, 1:], SIZES[:40], X[40:, 1:])
        scores = layer.deviance(y, eta, weights=weights), layer.log_prob(y, eta, 0.3)
        return jnp.sum(scores[0]), (jnp.exp(eta), *scores)

    run = jax.jit(jax.value_and_grad(losses, has_aux=True))
    (_, (mean, deviance, log_prob)), slope = run(0.1)
    assert_allclose(deviance, np.nan_to_num(2 * (y / mean - 1 - np.log(y / mean))))
    assert_allclose(log_prob, stats.gamma.logpdf(y, 1 / 0.3, scale=0.3 * mean))
    assert_allclose(slope, slope_of(lambda t: run(0.1 + t)[0][0]), rtol=1e-6)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jg.nn.GLMLayer(jg.Gamma()).deviance(y, np.zeros((2, 20)))
