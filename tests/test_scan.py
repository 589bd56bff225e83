"""Scans and bootstraps."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_same, draw, exhaustive, slope_of

import jaxglm as jg

N = 200
X, COUNTS = draw("counts", n=N)
_, CASES = draw("binary", n=N, models=2)
_, SIZES = draw("positive", n=N)
G = np.random.default_rng(0).binomial(2, 0.3, (8, N)).astype(np.int8)
ROWS = {"offset": 0.1 * np.cos(np.arange(N)), "weights": np.arange(N) % 4 * 1.0}


def one_by_one(G, y, family, test, **options):
    """Each candidate's own fit, which other tests hold against R."""
    null, rows = jg.fit(X, y, family, **options), {k: v for k, v in options.items() if k in ROWS}
    for g in G:
        full = jg.fit(np.c_[X, g], y, family, **options)
        if test == "score":
            yield (found := jg.score_test(null, X, y, g, **rows)).statistic, found.pvalues
        else:
            found = full.wald([0, 0, 0, 1]) if test == "wald" else jg.lr_test(full, null)
            yield found.statistic, found.pvalues, full.coef[3], full.stderr[3]


@pytest.mark.parametrize("test", ["score", "wald", "lr"])
@pytest.mark.parametrize(
    ("family", "y", "options"),
    [
        (jg.Poisson(), COUNTS, ROWS | {"dispersion": "pearson"}),
        exhaustive(jg.Gamma(), SIZES, {"link": "identity"}),
        exhaustive(jg.Bernoulli(), CASES[0], {"link": "probit"}),
        exhaustive(jg.Normal(), SIZES, {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_scan_equals_each_candidates_own_test(family, y, options, test):
    found = jg.scan(X, G, y, family, test, saddlepoint=False, **options)
    want = np.array(list(one_by_one(G, y, family, test, **options))).T
    np.testing.assert_allclose(
        [found.statistic, found.pvalues, found.coef, found.stderr][: len(want)], want, rtol=1e-6
    )


def test_the_score_test_matches_statsmodels_for_many_responses():
    found = jg.scan(X, G, CASES, jg.Bernoulli())
    nulls = [sm.GLM(y, X, sm.families.Binomial()).fit(tol=1e-13) for y in CASES]
    want = [[np.ravel(null.score_test(g[:, None] * 1.0)[0])[0] for g in G] for null in nulls]
    np.testing.assert_allclose(found.statistic, want, rtol=1e-7)


@pytest.mark.exhaustive
def test_a_wald_scan_with_robust_errors():
    for options in ({"cov": "HC3"}, {"cluster": np.arange(N) % 20}):
        want = [jg.fit(np.c_[X, g], COUNTS, jg.Poisson(), **options).stderr[3] for g in G]
        np.testing.assert_allclose(
            jg.scan(X, G, COUNTS, jg.Poisson(), "wald", **options).stderr, want, rtol=1e-7
        )


@pytest.mark.parametrize("test", ["score", "lr"])
def test_bad_candidates_leave_the_rest_alone(test):
    y, bad = CASES[0], G.astype(float)
    bad[0], bad[1], bad[2], bad[3, 5] = 2, 3 * X[:, 1] - 1, np.nan, np.inf
    bad[4] += 1e6
    bad[5, :20] = np.nan
    filled = np.where(np.isnan(bad[5]), G[5, 20:].mean(), G[5])
    found = jg.scan(X, bad, y, jg.Bernoulli(), test)
    want = jg.scan(X, np.r_[G[:5], [filled], G[6:]], y, jg.Bernoulli(), test)
    assert np.isnan([found.statistic[:4], found.pvalues[:4], found.coef[:4]]).all()
    assert found.status.tolist() == [0, 0, 0, jg.Status.INVALID, 0, 0, 0, 0]
    np.testing.assert_allclose(found.pvalues[4:], want.pvalues[4:], rtol=1e-6)


def test_a_code_for_missing_genotypes():
    coded = np.where(np.arange(N) < 20, -9, G).astype(np.int8)
    with pytest.raises(ValueError, match="missing=-9"):
        jg.scan(X, coded, CASES[0], jg.Bernoulli())
    want = jg.scan(X, np.where(coded < 0, np.nan, coded), CASES[0], jg.Bernoulli())
    np.testing.assert_allclose(
        jg.scan(X, coded, CASES[0], jg.Bernoulli(), missing=-9).pvalues, want.pvalues
    )
    with pytest.raises(ValueError, match="Transpose it"):
        jg.scan(X, G.T, CASES[0], jg.Bernoulli())


GAPS = np.random.default_rng(1).random(G.shape) < 0.05


class Stored:
    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, index):
        return self.values[index]


def statistics(G, **options):
    return jg.scan(X, G, COUNTS, jg.Poisson(), **options).statistic


def by_hand(G):
    """Poisson score statistics, with each candidate's mean in its gaps."""
    G = np.where(np.isnan(G), np.nanmean(G, 1, keepdims=True), G)
    mu = sm.GLM(COUNTS, X, sm.families.Poisson()).fit(tol=1e-13).mu
    G = G - (G * mu) @ X @ np.linalg.solve(X.T * mu @ X, X.T)
    return (G @ (COUNTS - mu)) ** 2 / (G**2 @ mu)


@pytest.mark.parametrize(
    ("dtype", "code"),
    [
        (">i2", -9),
        (">f4", -999.9),
        ("float32", -999.9),
        exhaustive("float16", -999.9),
        exhaustive("uint8", 255),
        exhaustive(">i8", -(2**63) + 1),
        exhaustive("longdouble", -999.9),
    ],
)
def test_a_missing_code_is_matched_as_it_is_stored(dtype, code):
    coded = G.astype(dtype)
    for source in (coded, Stored(coded)):
        np.testing.assert_allclose(statistics(source), by_hand(G), atol=1e-6)
    coded[GAPS] = code
    masked = np.ma.masked_array(coded, GAPS & (np.arange(N) < 50))
    for source in (coded, Stored(coded), masked, Stored(masked)):
        got = statistics(source, missing=code)
        np.testing.assert_allclose(got, by_hand(np.where(GAPS, np.nan, G)), atol=1e-6)


def test_a_code_is_matched_after_its_values_were_widened():
    coded = np.where(GAPS, -999.9, G).astype("float32")
    for widened in (coded.astype(float), pd.DataFrame(coded).astype("Float32")):
        got = statistics(widened, missing=-999.9)
        np.testing.assert_allclose(got, by_hand(np.where(GAPS, np.nan, G)), atol=1e-6)


@pytest.mark.exhaustive
def test_a_wide_code_is_matched_in_single_precision():
    coded = np.where(GAPS, -(2**63), G.astype(np.int64))
    got = statistics(coded, missing=-(2**63), dtype="float32")
    np.testing.assert_allclose(got, by_hand(np.where(GAPS, np.nan, G)), atol=1e-3)


def test_an_undeclared_code_among_genotypes_is_refused_in_any_dtype():
    coded = np.where(GAPS, -9, G)
    dosages = np.where(GAPS, -9, np.clip(G + 0.05 * X[:, 1], 0, 2))
    kinds = ("int8", "int16", ">i4", "int64", "float16", "float32", "float64")
    for given in (
        *(coded.astype(dtype) for dtype in kinds),
        Stored(coded),
        dosages,
        np.where(np.arange(N) == 3, np.nan, coded),
        np.r_[coded, X.T[1:] * 10],
    ):
        with pytest.raises(ValueError, match="missing=-9,"):
            statistics(given)
    on_device = jnp.asarray(coded)
    with pytest.raises(ValueError, match="missing=-9,"):
        statistics(on_device)
    with pytest.raises(ValueError, match="missing=-1,"):
        statistics(np.where(GAPS, -1.0, G))
    with pytest.raises(ValueError, match="missing=247,"):
        statistics(coded.astype("uint8"), missing=-9)
    with pytest.raises(ValueError, match="missing must be one number"):
        statistics(coded, missing="NA")
    np.testing.assert_allclose(statistics(coded, missing=np.nan), by_hand(coded), atol=1e-6)


def test_negative_values_are_not_taken_for_a_code():
    common = (np.arange(N) + np.arange(8)[:, None]) % 10 > 0
    signed = G * np.where(np.arange(8) % 2, -3, 1)[:, None]
    for given in (G - 1.0, stats.zscore(common * 1.0, 1), stats.zscore(2.0 - G, 1), 1.0 * signed):
        np.testing.assert_allclose(statistics(given), by_hand(given), atol=1e-6)


@pytest.mark.exhaustive
def test_separated_candidates_have_a_likelihood_ratio():
    y = CASES[0]
    rare = (y == 0) & (np.arange(N) < 9)
    candidates = np.array([rare, 2 - rare, y + X[:, 1], *G[:5]], float)
    found = jg.scan(X, candidates, y, jg.Bernoulli(), "lr")
    want = np.array(list(one_by_one(candidates, y, jg.Bernoulli(), "lr")))
    assert found.status[:4].tolist() == [jg.Status.SEPARATED] * 3 + [0]
    assert found.coef[:3].tolist() == [-np.inf, np.inf, np.inf]
    np.testing.assert_allclose(found.statistic, want[:, 0], rtol=1e-6)
    # And covariates that separate some rows do not stop a scan.
    design = np.c_[X, rare]
    rest = jg.scan(X[~rare], G[:, ~rare], y[~rare], jg.Bernoulli())
    np.testing.assert_allclose(
        jg.scan(design, G, y, jg.Bernoulli()).statistic, rest.statistic, rtol=1e-6
    )


@pytest.mark.exhaustive
def test_a_null_scan_of_rare_variants_has_no_inflated_tail():
    rng, n = np.random.default_rng(0), 4000
    design, y = np.c_[np.ones(n), rng.normal(size=n)], rng.random(n) < 0.01
    variants = np.zeros((20_000, n), np.int8)
    np.add.at(variants, (np.repeat(np.arange(20_000), 40), rng.integers(n, size=800_000)), 1)
    exact, normal = (
        jg.scan(design, variants, y, jg.Bernoulli(), saddlepoint=s) for s in (True, False)
    )
    assert np.sum(normal.pvalues < 1e-4) > 15
    for level in (1e-2, 1e-3, 1e-4):
        assert np.sum(exact.pvalues < level) <= stats.poisson.ppf(0.999, 1.2 * 20_000 * level)
    assert np.sum(exact.pvalues < 1e-2) > 60


def test_the_saddlepoint_follows_the_exact_tail():
    n, carriers = 4000, 40
    y = np.arange(n) % 100 == 0
    variants = np.zeros((4, n), np.int8)
    for g, cases in zip(variants, (4, 6, 9, 15), strict=True):
        g[np.r_[np.flatnonzero(y)[:cases], np.flatnonzero(~y)[: carriers - cases]]] = 1
    found = jg.scan(np.ones((n, 1)), variants, y, jg.Bernoulli())
    law, k = stats.binom(carriers, 0.01), np.array([4, 6, 9, 15])
    # It is a mid-p value, between the tails with and without the count observed.
    assert np.all((law.sf(k) < found.pvalues) & (found.pvalues < law.sf(k - 1)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("test", ["score", "wald"])
def test_a_scan_is_jitted_and_differentiable(test, x64):
    y = COUNTS * (1 + (G[0] == 2))

    def logs(t):
        return jg.scan(
            X + t * X**2 * np.array([0, 1, 1]), G == 2, y, jg.Poisson(), test
        ).log_pvalues

    value, slope = jax.jit(lambda t: jax.jvp(logs, (t,), (1.0,)))(jnp.array(0.0))
    np.testing.assert_allclose(value, logs(0.0), rtol=1e-7)
    np.testing.assert_allclose(slope, slope_of(logs, 1e-3), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("cluster", [None, np.arange(N) // 4])
def test_a_bootstrap_estimates_the_sandwich(cluster):
    y = COUNTS * (1 + np.arange(N) // 4 % 3)
    found = jg.bootstrap(X, y, jg.Poisson(), replicates=2048, cluster=cluster)
    want = jg.fit(X, y, jg.Poisson(), cov="HC0" if cluster is None else "cluster", cluster=cluster)
    np.testing.assert_allclose(found.stderr, want.stderr, rtol=0.08)
    np.testing.assert_allclose(found.conf_int(), want.conf_int(), atol=0.35 * want.stderr.max())
    assert np.all(found.fits.nobs == N)
    again = jg.bootstrap(X, y, jg.Poisson(), replicates=2048, cluster=cluster)
    assert_same(again.fits, found.fits, 0, ("coef",))


@pytest.mark.exhaustive
def test_a_bootstrap_with_separated_and_lost_replicates():
    rare = np.arange(N) < 3
    y = np.r_[0, 0, 4, COUNTS[3:]]
    with pytest.warns(jg.FitWarning, match="lost a column"):
        found = jg.bootstrap(np.c_[X, rare], y, jg.Poisson(), replicates=256)
    assert np.isinf(found.stderr).tolist() == [False, False, False, True]
    assert found.conf_int()[3, 0] == -np.inf
    assert np.isfinite(found.conf_int()[3, 1])
