"""An estimated negative binomial α, and moderation."""

import shutil
import subprocess

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from support import DATA, assert_same, draw, exhaustive, slope_of

import jaxglm as jg
from jaxglm.estimation.alpha import alpha_score

# The layout of the pasilla experiment: intercept, paired-end, treated.
PASILLA = np.array([[1] * 7, [0, 0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1]], float).T
SIZES = np.log([1.14, 1.79, 0.65, 0.75, 1.64, 0.76, 0.83])


def test_the_score_in_alpha_matches_mpmath(x64):
    def log_prob(y, mean, a):
        gammas = mpmath.loggamma(y + 1 / a) - mpmath.loggamma(1 / a)
        return gammas + y * mpmath.log(a * mean) - (y + 1 / a) * mpmath.log1p(a * mean)

    grid = np.meshgrid([0, 0.3, 1, 9, 4e5], [1e-3, 2, 3e5], [1e-30, 1e-9, 1e-4, 0.2, 50])
    y, mean, alpha = (values.ravel() for values in grid)
    with mpmath.workdps(120):
        want = [
            float(
                mpmath.diff(
                    lambda a, c=c, m=m: log_prob(mpmath.mpf(c), mpmath.mpf(m), a),
                    mpmath.mpf(a),
                    h=a * 1e-20,
                )
            )
            for c, m, a in zip(y, mean, alpha, strict=True)
        ]
    np.testing.assert_allclose(jax.jit(alpha_score)(y, mean, alpha), want, rtol=1e-9, atol=1e-11)


def adjusted_profile(alpha, X, y, offset=0, adjust=True):
    fit = sm.GLM(y, X, sm.families.NegativeBinomial(alpha=alpha), offset=offset + 0.0 * y).fit(
        tol=1e-13, tol_criterion="params"
    )
    likelihood = stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * fit.mu)).sum()
    return (
        likelihood - adjust * np.linalg.slogdet((X.T * (fit.mu / (1 + alpha * fit.mu))) @ X)[1] / 2
    )


def test_cox_reid_maximises_edgers_adjusted_profile_likelihood():
    X = np.array([[1] * 7, [0, 1, 1, 0, 0, 1, 1], [1, 1, 1, 0, 0, 0, 0]], float).T
    offset = np.array([0.2, -0.3, 0, 0.1, 0.5, -0.4, -0.1])
    Y = np.array(
        [
            [35, 61, 20, 130, 98, 40, 77],
            [5210, 3120, 6001, 900, 2100, 450, 1500],
            [0, 3, 9, 1, 14, 0, 2],
        ]
    )
    fits = jg.fit_many(X, Y, jg.NegativeBinomial(), offset=offset)
    # From edgeR 3.40: optimize(adjustedProfileLik), which fits β to only a few digits.
    np.testing.assert_allclose(fits.family.alpha, [0.30861822, 0.13314847, 2.5561073], rtol=2e-3)
    heights = fits.log_likelihood + np.linalg.slogdet(fits.cov)[1] / 2
    np.testing.assert_allclose(heights, [-36.24540555, -59.24818874, -17.17514445], rtol=1e-5)
    for y, alpha in zip(Y, fits.family.alpha, strict=True):
        assert (
            abs(slope_of(lambda t, y=y, a=alpha: adjusted_profile(a * (1 + t), X, y, offset), 1e-3))
            < 1e-6
        )
    np.testing.assert_allclose(fits.pvalues, 2 * stats.t.sf(np.abs(fits.coef / fits.stderr), 4))
    np.testing.assert_allclose(fits.aic, 8 - 2 * fits.log_likelihood)


@pytest.mark.exhaustive
def test_the_higher_of_two_peaks_is_found():
    # Large counts that agree closely make α = 0 a peak, and wild small ones make another.
    X = np.c_[np.ones(12), np.arange(12) < 6]
    for small, interior in (([0, 0, 45, 1, 0, 70], True), ([0, 1, 9, 1, 2, 8], False)):
        y = np.r_[5000, 5010, 4990, 5020, 4985, 5001, small]
        fit = jg.fit(X, y, jg.NegativeBinomial(method="ml"))
        heights = [adjusted_profile(a, X, y, adjust=False) for a in np.geomspace(1e-7, 30, 40)]
        assert fit.converged
        assert (fit.family.alpha > 0) == interior
        assert fit.log_likelihood >= max(heights) - 1e-6


@pytest.mark.exhaustive
def test_a_separated_gene_takes_its_alpha_from_the_rest():
    X, y = draw("counts")
    y, gone = y * (1 + np.arange(60) % 3), np.arange(60) < 9
    fit = jg.fit(np.c_[X, gone], y * ~gone, jg.NegativeBinomial())
    rest = jg.fit(X[9:], y[9:], jg.NegativeBinomial())
    assert fit.status == jg.Status.SEPARATED
    np.testing.assert_allclose(
        [fit.family.alpha, *fit.pvalues[:3]], [rest.family.alpha, *rest.pvalues], rtol=1e-6
    )
    repeated = np.repeat(np.arange(60), 1 + gone)
    assert_same(
        jg.fit(X, y, jg.NegativeBinomial(), frequency=1 + gone),
        jg.fit(X[repeated], y[repeated], jg.NegativeBinomial()),
        1e-7,
    )


@pytest.mark.parametrize("method", ["cox_reid", exhaustive("ml")])
def test_alpha_is_differentiable_and_reaches_zero_smoothly(method, x64):
    X, y = draw("counts", n=30)
    noise = (y - 6) / 2.5

    def numbers(spread):
        fit = jg.fit(X, 20 + spread * noise, jg.NegativeBinomial(method=method))
        return jnp.array([fit.family.alpha, fit.coef[1], fit.stderr[1], fit.log_likelihood])

    run = jax.jit(jax.vmap(lambda s: jax.jvp(numbers, (s,), (1.0,))))
    spreads = np.r_[np.linspace(3, 7, 41), np.nan]
    values, slopes = run(spreads)
    assert values[0, 0] == slopes[0, 0] == 0 < values[-2, 0]
    assert np.all(np.diff(values[:-1, 0]) <= 0.1 * slopes[1:-1, 0] + 1e-9)
    np.testing.assert_allclose(
        slopes[::40], slope_of(lambda t: run(spreads + t)[0], 1e-2)[::40], rtol=1e-5, atol=1e-9
    )
    assert not slopes[-1].any()


def null_genes(count, seed=0):
    rng = np.random.default_rng(seed)
    mean = np.exp(rng.uniform(np.log(10), np.log(1e4), (count, 1)))
    alpha = (0.02 + 0.5 / mean) * rng.lognormal(0, 0.6, (count, 1))
    mean = mean * np.exp(SIZES + rng.normal(0, 0.3, (count, 1)) * PASILLA[:, 1])
    return rng.poisson(mean * rng.gamma(1 / alpha, alpha, mean.shape))


@pytest.mark.exhaustive
def test_null_genes_keep_their_level():
    Y = null_genes(16_384)
    Y[0] = [120, 190, 70, 81, 0, 0, 0]
    full, reduced = (
        jg.fit_many(X, Y, jg.NegativeBinomial(), offset=SIZES)
        for X in (PASILLA, PASILLA * [1, 1, 0])
    )
    moderated = jg.moderate(full)
    assert not np.any(full.status == jg.Status.NOT_CONVERGED)
    tests = [
        full.pvalues[:, 2],
        jg.lr_test(full, reduced).pvalues,
        moderated.pvalues[:, 2],
        jg.lr_test(moderated, reduced).pvalues,
    ]
    for p in tests:
        assert 0.025 < np.mean(p < 0.05) <= 0.06
        assert np.mean(p < 0.001) < 0.002
    assert max(tests[1][0], tests[3][0]) < 1e-3
    # The moderated errors are those of a refit at the moderated α.
    refit = jg.fit_many(PASILLA, Y, moderated.family, offset=SIZES)
    assert np.nanquantile(np.abs(moderated.stderr / refit.stderr - 1), 0.99) < 0.05
    assert np.nanmin(moderated.stderr / refit.stderr) > 0.9


def test_moderated_variances_follow_their_prior():
    rng = np.random.default_rng(0)
    variances = 2 * 8 / rng.chisquare(8, (900, 1))
    fits = jg.fit_many(PASILLA, rng.normal(size=(900, 7)) * np.sqrt(variances), jg.Normal())
    found = jg.moderate(fits, trend=False)
    # Smyth's moment equations, solved apart.
    logs = np.log(fits.dispersion) - special.digamma(2) + np.log(2)
    half = optimize.brentq(lambda h: special.polygamma(1, [h, 2]).sum() - logs.var(ddof=1), 1, 100)
    prior = np.exp(logs.mean() + special.digamma(half) - np.log(half))
    shrunk = (half * prior + 2 * fits.dispersion) / (half + 2)
    t = fits.coef[:, 2] / fits.stderr[:, 2] * np.sqrt(fits.dispersion / shrunk)
    np.testing.assert_allclose(
        found.pvalues[:, 2], 2 * stats.t.sf(np.abs(t), 4 + 2 * half), rtol=1e-7
    )
    np.testing.assert_allclose([prior, 2 * half], [2, 8], rtol=0.4)
    with pytest.raises(ValueError, match="moderated already"):
        jg.moderate(found)


EDGER = """
suppressMessages(library(edgeR)); a <- commandArgs(TRUE)
counts <- read.delim(a[1], row.names = 1); samples <- read.csv(a[2])
X <- model.matrix(~ type + condition, samples); y <- DGEList(counts[samples$sample])
y <- calcNormFactors(y[filterByExpr(y, X), , keep.lib.sizes = FALSE])
write.csv(topTags(glmQLFTest(glmQLFit(estimateDisp(y, X), X)), Inf)$table)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(not DATA.exists(), reason="needs the pasilla counts")
def test_pasilla_against_edger(tmp_path):
    paths = DATA / "pasilla_gene_counts.tsv", DATA / "pasilla_samples.csv"
    counts = pd.read_csv(paths[0], sep="\t", index_col=0)
    full, reduced = (
        jg.fit_many(X, counts, jg.NegativeBinomial(), offset=SIZES)
        for X in (PASILLA, PASILLA * [1, 1, 0])
    )
    assert not np.any([fits.status == jg.Status.NOT_CONVERGED for fits in (full, reduced)])
    assert np.isfinite(full.family.alpha).all()

    (tmp_path / "edger.R").write_text(EDGER)
    if (
        not shutil.which("Rscript")
        or (
            ran := subprocess.run(["Rscript", tmp_path / "edger.R", *paths], capture_output=True)
        ).returncode
    ):
        pytest.skip("the rest needs R's edgeR")
    (tmp_path / "edger.csv").write_bytes(ran.stdout)
    theirs = pd.read_csv(tmp_path / "edger.csv", index_col=0)
    kept, want = counts.index.isin(theirs.index), set(theirs.index[theirs.FDR < 0.05])
    moderated = jg.moderate(full[kept])
    for p in (moderated.pvalues[:, 2], jg.lr_test(moderated, reduced[kept]).pvalues):
        hits = set(counts.index[kept][jg.adjust_pvalues(p) < 0.05])
        print(len(want), kept.sum(), len(hits), len(hits & want))
        assert abs(len(hits) / len(want) - 1) < 0.25
        assert len(hits & want) >= 0.85 * min(len(hits), len(want))
