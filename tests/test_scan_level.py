"""A scan's p-values: against exact distributions, full fits and null simulations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats
from support import exhaustive, slope_of

import jaxglm as jg
from jaxglm.methods.scan.saddlepoint import EmpiricalResiduals

N = 2000
X = np.column_stack([np.ones(N), np.random.default_rng(4).normal(size=N)])
MEAN = np.exp(0.4 * X[:, 1])
SMALL = X[:200]
COMMON = np.random.default_rng(1).binomial(2, 0.3, (4, 200))


class MyBernoulli(jg.Family):
    def log_partition(self, theta):
        return jax.nn.softplus(theta)


class MyGamma(jg.Family):
    """With θ > 0, and an A that is finite outside its domain."""

    def log_partition(self, theta):
        return -jnp.log(jnp.abs(theta))

    def statistic(self, y):
        return -y

    def in_domain(self, theta):
        return theta > 0


def rare(count, carriers=3):
    G, rng = np.zeros((count, N), np.int8), np.random.default_rng(2)
    np.put_along_axis(G, rng.integers(N, size=(count, carriers)), 1, axis=1)
    return G


def tweedie(rng):
    return rng.gamma(rng.poisson(MEAN**0.5) + 1e-300, MEAN**0.5)


def overdispersed(rng):
    return rng.poisson(rng.gamma(MEAN / 2, 2))


@pytest.mark.parametrize(
    ("family", "draw", "options"),
    [
        (jg.Gamma(), lambda rng: rng.gamma(1, MEAN), {}),
        exhaustive(jg.InverseGaussian(), lambda rng: rng.wald(MEAN, 1), {}),
        exhaustive(jg.Tweedie(1.5), tweedie, {}),
        exhaustive(jg.NegativeBinomial(), lambda rng: rng.poisson(rng.gamma(0.5, 6 * MEAN)), {}),
        exhaustive(jg.Poisson(), overdispersed, {"dispersion": "pearson"}),
        exhaustive(jg.Quasi(lambda mu: mu), overdispersed, {"link": "log"}),
        exhaustive(
            jg.Quasi(lambda mu: mu**2), lambda rng: rng.lognormal(np.log(MEAN)), {"link": "log"}
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_null_rare_variants_hold_their_level_under_a_dispersion(family, draw, options):
    p = jg.scan(X, rare(40_000), draw(np.random.default_rng(3)), family, **options).pvalues
    assert np.isfinite(p).all()
    assert np.sum(p < 1e-4) < 15  # 4 are expected
    assert 130 < np.sum(p < 1e-2) < 550


@pytest.mark.parametrize(
    ("family", "law", "phi", "rtol"),
    [
        (jg.Gamma(), lambda phi: stats.gamma(1 / phi, scale=phi), 1.0, 0.06),
        exhaustive(
            jg.InverseGaussian(), lambda phi: stats.invgauss(phi, scale=1 / phi), 15.0, 0.06
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_saddlepoint_follows_the_exact_tail_of_a_mean(family, law, phi, rtol):
    """The rows without carriers weigh so much that the null's mean is as good as known."""
    want, G = np.array([1e-3, 1e-5, 1e-8, 1e-12]), np.kron(np.eye(5), np.ones(3))[:4]
    for scale in (1e-9, 1.0, 1e9):
        y = scale * np.repeat(np.r_[law(phi / 3).isf(want), 1], 3)
        dispersion = phi / family.variance(scale) * scale**2
        weights = np.where(G.any(axis=0), 1, 1e9)
        found = jg.scan(np.ones((15, 1)), G, y, family, weights=weights, dispersion=dispersion)
        assert_allclose(found.pvalues, want, rtol=rtol)


def test_a_rare_count_has_its_mid_p_value():
    counts, G = np.array([1, 2, 3, 6]), np.eye(5)[:4]
    weights = np.r_[1, 1, 1, 1, 1e8]
    found = jg.scan(np.ones((5, 1)), G, np.r_[counts, 0.01], jg.Poisson(), weights=weights)
    law = stats.poisson(0.01)
    assert_allclose(found.pvalues, law.sf(counts) + law.pmf(counts) / 2, rtol=0.2)


def test_a_bernoulli_of_ones_own_scans_a_rare_variant_as_the_built_in_does():
    y, G = 1.0 * (np.arange(N) < 20), np.zeros((1, N))
    G[0, 18:28] = 1  # 10 carriers, of whom 2 are cases
    own, built_in = (jg.scan(X, G, y, f).pvalues for f in (MyBernoulli(), jg.Bernoulli()))
    assert 1e-4 < built_in[0] < 0.02  # Fisher's exact test gives 0.004
    assert_allclose(own, built_in, rtol=1e-3)


@pytest.mark.exhaustive
def test_a_gamma_of_ones_own_scans_as_the_built_in_does():
    y, G = np.random.default_rng(0).gamma(0.5, MEAN), rare(256)
    y[G[0] == 1] += 10
    want = jg.scan(X, G, y, jg.Gamma()).log_pvalues
    link = jg.Link(lambda eta: -jnp.exp(eta))
    own = jg.scan(X, G, y, MyGamma(), link=link, dispersion="pearson")
    assert_allclose(own.log_pvalues, want, rtol=1e-5, atol=1e-7)
    exponential = jg.scan(X, G, y, jg.Exponential(), dispersion="pearson")
    assert_allclose(exponential.log_pvalues, want, rtol=1e-6, atol=1e-7)
    single = jg.scan(X, G, 1e9 * y, jg.Gamma(), dtype="float32")
    assert_allclose(single.log_pvalues, want, rtol=2e-3, atol=1e-3)


@pytest.mark.exhaustive
def test_a_mean_that_has_rounded_to_1_does_not_stop_the_saddlepoint():
    rng = np.random.default_rng(0)
    y, G = rng.random(N) < -np.expm1(-np.exp(X @ [-5, 1])), rare(2, 10)
    G[0, np.flatnonzero(y)[:3]] = 1
    offset, left_out = np.where(np.arange(N) == np.flatnonzero(y)[-1], 10.0, 0), np.ones(N)
    left_out[offset > 0] = 0
    got, want = (
        jg.scan(X, G, y, jg.Bernoulli(), link="cloglog", offset=offset, weights=w)
        for w in (np.ones(N), left_out)
    )
    assert_allclose(got.log_pvalues, want.log_pvalues, rtol=1e-6)
    assert got.pvalues[0] > 100 * stats.chi2.sf(got.statistic[0], 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [jg.Gamma(), jg.Poisson()], ids=["Gamma", "Poisson"])
def test_a_frequency_is_that_many_rows(family):
    rng, copies = np.random.default_rng(0), np.arange(200) % 4
    y, G = rng.geometric(0.3, 200) * 1.0, rare(64, 30)[:, :200]
    y[G[0] == 1] += 8
    got = jg.scan(SMALL, G, y, family, frequency=copies, dispersion="pearson")
    rows = np.repeat(np.arange(200), copies)
    want = jg.scan(SMALL[rows], G[:, rows], y[rows], family, dispersion="pearson")
    assert_allclose(got.log_pvalues, want.log_pvalues, rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [jg.Gamma(), jg.Poisson()], ids=["Gamma", "Poisson"])
def test_a_saddlepoint_under_a_dispersion_is_differentiable(family, x64):
    y, G = np.random.default_rng(0).geometric(0.3, 200) * 1.0, rare(4, 50)[:, :200]
    y[G[0] == 1] += 8

    def logs(t):
        return jg.scan(SMALL, G, y + t * y**2 / 10, family, dispersion="pearson").log_pvalues

    value, slope = jax.jit(jax.value_and_grad(lambda t: jnp.sum(logs(t))))(jnp.array(0.0))
    assert_allclose(value, np.sum(logs(0.0)), rtol=1e-7)
    # The nodes of an empirical distribution's table move with y, and have no derivative.
    assert_allclose(slope, np.sum(slope_of(logs, 1e-3)), rtol=3e-3)


def test_the_table_of_an_empirical_distribution_is_accurate(x64):
    r = stats.zscore(np.random.default_rng(0).lognormal(size=N))
    u = np.r_[-np.geomspace(1e-6, 900, 100), np.geomspace(1e-6, 900, 100)]
    got = jax.jit(lambda r: EmpiricalResiduals.of(r, 0 * r + 1).cgf(u))(r)
    assert_allclose(got, special.logsumexp(u[:, None] * r, 1, 1 / N), rtol=1e-3, atol=1e-14)


def test_the_default_scan_of_a_normal_is_the_t_test_of_least_squares():
    rng = np.random.default_rng(0)
    design, weights = np.c_[SMALL, rng.normal(size=(200, 19))], rng.uniform(0.5, 2, 200)
    Y = 1.5 * COMMON[0] + rng.normal(size=200) * np.array([[1], [1e-2], [1e-7]])
    for w in (None, weights):
        found = jg.scan(design, COMMON, Y, jg.Normal(), weights=w)
        for r, y in enumerate(Y):
            fits = [sm.WLS(y, np.c_[design, g], 1 if w is None else w).fit() for g in COMMON]
            for name, want in (
                ("pvalues", [fit.pvalues[-1] for fit in fits]),
                ("coef", [fit.params[-1] for fit in fits]),
                ("stderr", [fit.bse[-1] for fit in fits]),
                ("statistic", [fit.tvalues[-1] ** 2 for fit in fits]),
            ):
                assert_allclose(getattr(found, name)[r], want, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "test", "dtype"),
    [
        (jg.Normal(), "score", None),
        exhaustive(jg.Normal(), "score", "float32"),
        exhaustive(jg.Normal(), "wald", None),
        exhaustive(jg.Normal(), "lr", None),
        exhaustive(jg.Gamma(), "score", None),
        exhaustive(jg.Gamma(), "lr", None),
    ],
)
def test_a_response_that_is_fitted_exactly_is_associated_with_nothing(family, test, dtype):
    rng = np.random.default_rng(0)
    levels = np.r_[1, rng.lognormal(0, 5, 15)][:, None]
    eta = rng.normal(size=(16, 2)) @ SMALL.T
    Y = np.r_[levels * np.ones(200), family.mean(eta) if type(family) is jg.Normal else np.exp(eta)]
    assert np.isnan(jg.scan(SMALL, COMMON, Y, family, test, dtype=dtype).pvalues).all()


def test_a_candidate_that_leaves_no_residual_has_no_pvalue():
    found = jg.scan(SMALL, COMMON, SMALL @ [1, 0.3] + 0.7 * COMMON[0], jg.Normal())
    assert np.isnan(found.pvalues).tolist() == [True, False, False, False]
    assert_allclose(found.coef[0], 0.7)


def test_a_negative_binomial_wald_scan_has_the_error_of_a_full_fit():
    y = np.random.default_rng(0).negative_binomial(20, 20 / (20 + 200 * np.exp(0.6 * COMMON[0])))
    right = sm.NegativeBinomial(y, np.c_[SMALL, COMMON[0]]).fit(disp=0).bse[2]
    found = jg.scan(SMALL, COMMON, y, jg.NegativeBinomial(), "wald")
    assert_allclose(found.stderr[0], right, rtol=0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "test"), [("cox_reid", "wald"), ("cox_reid", "lr"), ("ml", "lr")]
)
def test_each_refit_estimates_its_own_alpha(method, test):
    y = np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(0.6 * COMMON[0])))
    G = np.r_[COMMON[:3], [(y == 0) & (np.arange(200) < 20)]]
    family = jg.NegativeBinomial(method=method)
    found, null = jg.scan(SMALL, G, y, family, test), jg.fit(SMALL, y, family)
    fits = [jg.fit(np.c_[SMALL, g], y, family) for g in G]
    want = [fit.pvalues[2] if test == "wald" else jg.lr_test(fit, null).pvalues for fit in fits]
    assert_allclose(found.pvalues, want, rtol=1e-4)
    assert_allclose(found.stderr, [fit.stderr[2] for fit in fits], rtol=1e-5)
    assert found.status.tolist() == [0, 0, 0, jg.Status.SEPARATED]


def clustered_null(count, responses):
    """Counts with a level for each cluster; and candidates within clusters, between them, rare,
    and carried by one cluster alone."""
    rng, group = np.random.default_rng(0), np.arange(200) * count // 200
    Y = rng.poisson(np.exp(1 + rng.normal(0, 0.3, (responses, count))[:, group]))
    return np.array([COMMON[0], group % 2, np.arange(200) % 45 == 0, group == 0]), Y, group


@pytest.mark.exhaustive
def test_a_scan_of_eight_clusters_holds_its_level():
    G, Y, group = clustered_null(8, 1000)
    found = jg.scan(SMALL[:, :1], G, Y, jg.Poisson(), "wald", cluster=group)
    level = np.mean(found.pvalues[:, :3] < 0.05, axis=0)
    assert np.all((level > 0.025) & (level < 0.075)), level
    assert np.isnan(found.pvalues[:, 3]).all()


@pytest.mark.parametrize(
    ("family", "count"),
    [(jg.Poisson(), 8), exhaustive(jg.Normal(), 100), exhaustive(jg.NegativeBinomial(), 8)],
    ids=lambda value: type(value).__name__,
)
def test_a_clustered_scan_is_each_candidates_own_fit(family, count):
    G, (y,), group = clustered_null(count, 1)
    found = jg.scan(SMALL, G, y, family, "wald", cluster=group)
    fits = [jg.fit(np.c_[SMALL, g], y, family, cluster=group) for g in G]
    assert_allclose(found.stderr, [fit.stderr[2] for fit in fits], rtol=1e-5)
    assert_allclose(found.pvalues, [fit.pvalues[2] for fit in fits], rtol=1e-4)


@pytest.mark.parametrize("test", ["score", "lr"])
def test_a_test_that_would_ignore_clusters_is_refused(test):
    G, (y,), group = clustered_null(8, 1)
    with pytest.raises(ValueError, match=r"cluster=\. Pass test='wald'"):
        jg.scan(SMALL, G, y, jg.Poisson(), test, cluster=group)


@pytest.mark.exhaustive
def test_a_scan_that_estimates_alpha_is_jitted_over_responses(x64):
    Y = np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(COMMON[:2]))) * 1.0

    def logs(Y):
        return jg.scan(SMALL, G, Y, jg.NegativeBinomial(), "wald").log_pvalues

    G = jnp.asarray(COMMON)
    assert_allclose(jax.jit(logs)(Y), logs(Y), rtol=1e-4)
