"""Scan simulated variants, most of them rare, for association with a rare disease."""

import argparse
import time

import numpy as np

import jaxglm as jg

PEOPLE, VARIANTS, PLANTED = 10_000, 10_000, [1_000, 4_000, 7_000]


def simulate():
    """Covariates, int8 genotypes with −9 for a missing one, and who is a case."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(PEOPLE), rng.normal(size=(PEOPLE, 4))])
    frequency = np.exp(rng.uniform(np.log(0.002), np.log(0.3), VARIANTS))
    frequency[PLANTED] = [0.01, 0.05, 0.25]
    G = np.array([rng.binomial(2, f, PEOPLE).astype(np.int8) for f in frequency])
    risk = X @ [-5.2, 0.4, -0.3, 0, 0] + [2.2, 1.4, 0.9] @ G[PLANTED]
    G[rng.integers(VARIANTS, size=500_000), rng.integers(PEOPLE, size=500_000)] = -9
    return X, G, rng.logistic(size=PEOPLE) < risk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="PNG", help="where to save a Q-Q plot")
    path, (X, G, cases) = parser.parse_args().plot, simulate()

    start = time.perf_counter()
    scan = jg.scan(X, G, cases, jg.Bernoulli(), missing=-9)
    print(f"{VARIANTS:,} variants, {cases.sum()} cases: {time.perf_counter() - start:.1f} s")
    normal = jg.scan(X, G, cases, jg.Bernoulli(), missing=-9, saddlepoint=False)

    for name, found in (("Saddlepoint", scan), ("Normal approximation", normal)):
        hits = np.flatnonzero(found.pvalues < 0.05 / VARIANTS)
        true = np.isin(hits, PLANTED).sum()
        print(
            f"{name}: {true} of the {len(PLANTED)} planted variants, and {len(hits) - true} others"
        )

    top = np.argsort(scan.log_pvalues)[:5]
    refits = jg.scan(X, G[top], cases, jg.Bernoulli(), missing=-9, firth=1)
    print("\nvariant   score p   odds ratio (Firth)")
    for variant, coef in zip(top, refits.coef, strict=True):
        print(f"{variant:7d}  {scan.pvalues[variant]:8.1e}  {np.exp(coef):11.2f}")
    if path:
        jg.plots.pvalue_qq(scan).savefig(path, dpi=120)


if __name__ == "__main__":
    main()
