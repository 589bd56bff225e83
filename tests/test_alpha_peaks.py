"""An estimated α is at the highest peak of its profile, and its tests hold on paired designs."""

import functools
import io
import shutil
import subprocess

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import DATA, exhaustive, separated_rows

import jaxglm as jg

PAIRED = np.column_stack([np.repeat(np.eye(4), 2, axis=0), np.arange(8) % 2])


def profile(X, Y, offset, alpha):
    """Each response's log-likelihood at `alpha`, maximised over β, with and without Cox–Reid's."""
    r = 1 / np.maximum(np.reshape(alpha, (-1, 1)), 1e-8)
    beta = np.linalg.lstsq(X, (np.log(Y + 0.5) - offset).T, rcond=None)[0].T
    for _ in range(200):
        mu = np.exp(beta @ X.T + offset)
        score, curvature = (Y - mu) * r / (r + mu), (Y + r) * r * mu / (r + mu) ** 2
        step = np.linalg.solve(X.T * curvature[:, None] @ X, (score @ X)[..., None])[..., 0]
        size = np.abs(step @ X.T).max(1, keepdims=True)
        beta += step / np.maximum(size, 1)
        if size.max() < 1e-8:
            break
    assert size.max() < 1e-8
    ml = stats.nbinom.logpmf(Y, r, r / (r + mu)).sum(1)
    log_det = np.linalg.slogdet(X.T * (mu * r / (r + mu))[:, None] @ X)[1]
    return {"ml": ml, "cox_reid": ml - log_det / 2}


@functools.cache
def overdispersed(case):
    rng = np.random.default_rng(0)
    if case == "paired":  # four subjects, each in two conditions
        X, offset, r = PAIRED, np.zeros((300, 8)), 20
        mean = 2000 * np.exp(np.repeat(rng.normal(0, 1.5, (300, 4)), 2, axis=1))
    else:  # exposures that differ a thousandfold
        X = np.column_stack([np.ones(100), np.arange(100) % 2, rng.normal(size=100)])
        offset = rng.normal(0, 2, (300, 100))
        mean = 5 * np.exp(offset)
        # Where only the small counts are overdispersed, each size of count has its own peak.
        r = 1 if case == "offsets" else np.where(mean < 20, 1, 1e4)
    Y = rng.negative_binomial(r, r / (r + mean))
    grid = [profile(X, Y, offset, alpha) for alpha in [0, *np.geomspace(1e-5, 10, 120)]]
    return X, Y, offset, {key: np.max([at[key] for at in grid], axis=0) for key in grid[0]}


def one_by_one(X, Y, family, offset):
    fits = [jg.fit(X, y, family, offset=o) for y, o in zip(Y, offset, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *fits)


def batched(X, Y, family, offset):
    return jg.fit_many(X, Y, family, offset=offset)


def jitted(X, Y, family, offset):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(batched)(X, 1.0 * Y, family, offset))


@pytest.mark.parametrize(
    ("how", "method"),
    [
        (batched, "cox_reid"),
        exhaustive(batched, "ml"),
        exhaustive(one_by_one, "cox_reid"),
        exhaustive(one_by_one, "ml"),
        exhaustive(jitted, "cox_reid"),
    ],
)
@pytest.mark.parametrize("case", ["paired", "offsets", "two scales"])
def test_alpha_is_at_the_highest_peak_of_its_profile(case, how, method):
    X, Y, offset, highest = overdispersed(case)
    fits = how(X, Y, jg.NegativeBinomial(method=method), offset)
    assert np.all(fits.converged)
    assert np.max(highest[method] - profile(X, Y, offset, fits.family.alpha)[method]) < 1e-3


def test_a_gene_with_one_count_is_separated_or_has_no_finite_alpha():
    rng, row = np.random.default_rng(0), np.arange(12)
    X = np.column_stack([np.ones(12), row % 2, rng.normal(size=12), row // 2 % 2])
    Y = np.vstack([np.eye(12), 5 * np.eye(12)])
    assert all(separated_rows(X, -1.0 * (y == 0)).any() for y in Y)
    assert set(jg.fit_many(X, Y, jg.NegativeBinomial()).status.tolist()) == {jg.Status.SEPARATED}

    # In the middle of the design a count separates nothing, and the profile rises for ever.
    X[:, 1:] = rng.normal(size=(12, 3))
    X[0] = X[1:].mean(axis=0)
    heights = [profile(X, Y[12:13], 0, alpha)["cox_reid"][0] for alpha in (1, 10, 100, 1000)]
    assert np.all(np.diff(heights) > 0)
    fit = jg.fit_many(X, Y, jg.NegativeBinomial())[12]
    assert (fit.status, fit.family.alpha, fit.df_dispersion) == (jg.Status.BOUNDARY, 1e8, 0)
    assert np.isnan(fit.pvalues).all()


@pytest.mark.parametrize("subject_sd", [exhaustive(0.5), exhaustive(1), 2])
def test_a_paired_null_gives_no_discoveries(subject_sd):
    rng = np.random.default_rng(1)
    X = PAIRED
    mean = 500 * np.exp(np.repeat(rng.normal(0, subject_sd, (16_000, 4)), 2, axis=1))
    Y = rng.poisson(mean * rng.gamma(20, 0.05, mean.shape))
    full, reduced = (jg.fit_many(columns, Y, jg.NegativeBinomial()) for columns in (X, X[:, :4]))
    p = jg.lr_test(jg.moderate(full), reduced).pvalues
    discoveries, gaps = np.sum(jg.adjust_pvalues(p) < 0.05), np.isnan(p).sum()
    assert discoveries <= 3 and gaps == 0, f"{discoveries} discoveries and {gaps} NaN"


EDGER = """
suppressMessages(library(edgeR)); a <- commandArgs(TRUE)
counts <- read.csv(a[1], row.names = 1); samples <- read.csv(a[2])
X <- model.matrix(~ celltype + dex, samples)
y <- calcNormFactors(DGEList(counts[rowSums(counts >= 10) >= 4, samples$id]))
write.csv(glmQLFTest(glmQLFit(estimateDisp(y, X), X))$table)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(not DATA.exists(), reason="needs the airway counts")
def test_airway_against_edger():
    paths = DATA / "airway_counts.csv.gz", DATA / "airway_samples.csv"
    counts, samples = (pd.read_csv(path, index_col=0) for path in paths)
    counts = counts.loc[(counts >= 10).sum(axis=1) >= 4, samples.index]
    logs = np.log(counts[(counts > 0).all(axis=1)])
    offset = logs.sub(logs.mean(axis=1), axis=0).median().to_numpy()
    X = np.column_stack([pd.get_dummies(samples.celltype), samples.dex == "treated"]).astype(float)
    full, reduced = (
        jg.fit_many(design, counts, jg.NegativeBinomial(), offset=offset)
        for design in (X, X[:, :-1])
    )
    p = pd.Series(jg.lr_test(jg.moderate(full), reduced).pvalues, counts.index)
    assert p.notna().all()

    command = ["Rscript", "-e", EDGER.replace("\n", ";").strip(";"), *paths]
    ran = shutil.which("Rscript") and subprocess.run(command, capture_output=True)
    if not ran or ran.returncode:
        pytest.skip("the rest needs R's edgeR")
    theirs = pd.read_csv(io.BytesIO(ran.stdout), index_col=0).PValue[p.index]
    shared = p.nsmallest(500).index.isin(theirs.nsmallest(500).index).mean()
    print(len(p), p[theirs > 0.05].min(), shared)
    assert p[theirs > 0.05].min() > 1e-5
    assert shared >= 0.75
