"""Work beyond a batch of plain fits, each beside the tools that specialise in it.

A contest is a workload that knows its own contenders, which are as in `contenders`.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
from contenders import in_a_loop, in_python, in_r, in_r_library
from workloads import Workload

import jaxglm as jg


@dataclass(frozen=True)
class Contest:
    size: int
    """What `--scale` multiplies."""

    agreement = 0.01

    def scaled(self, scale):
        return dataclasses.replace(self, size=max(min(self.size, 200), round(self.size * scale)))


def _design(rng, rows, columns):
    X = rng.normal(size=(rows, columns))
    X[:, 0] = 1
    return X


def _numbers(fit):
    return fit.coef, fit.stderr


class Classes(Contest):
    def __str__(self):
        return f"Multinomial of 5 classes, {self.size:,} x 20"

    def data(self):
        rng = np.random.default_rng(0)
        X = _design(rng, self.size, 20)
        return X, np.argmax(X @ rng.normal(0, 0.3, (20, 5)) + rng.gumbel(size=(self.size, 5)), 1)

    def ours(self, X, y, dtype, stack):
        return lambda: _numbers(jg.fit(X, y, jg.Multinomial(), dtype=dtype))

    def statsmodels(self, X, y, dtype, stack):
        from statsmodels.api import MNLogit

        return lambda: ((fit := MNLogit(y, X).fit(disp=0)).params, fit.bse)

    def contenders(self):
        peers = {"statsmodels MNLogit": Classes.statsmodels} if in_python("statsmodels") else {}
        return {"jaxglm fit": Classes.ours} | peers


class Groups(Contest):
    def __str__(self):
        return f"Exchangeable Poisson GEE, {self.size:,} groups of 2 to 8 rows x 5"

    def data(self):
        rng = np.random.default_rng(0)
        groups = np.repeat(np.arange(self.size), rng.integers(2, 9, self.size))
        X = _design(rng, len(groups), 5)
        eta = X @ rng.normal(0, 0.3, 5) + rng.normal(0.5, 0.5, self.size)[groups]
        return X, rng.poisson(np.exp(eta)), groups

    def ours(self, X, y, groups, dtype, stack):
        options = {"groups": groups, "correlation": "exchangeable", "dtype": dtype}
        return lambda: _numbers(jg.gee(X, y, jg.Poisson(), **options))

    def statsmodels(self, X, y, groups, dtype, stack):
        import statsmodels.api as sm

        def call():
            fit = sm.GEE(
                y, X, groups, None, sm.families.Poisson(), sm.cov_struct.Exchangeable()
            ).fit()
            return fit.params, fit.bse

        return call

    def contenders(self):
        peers = {"statsmodels GEE": Groups.statsmodels} if in_python("statsmodels") else {}
        return {"jaxglm gee": Groups.ours} | peers


class Genes(Contest):
    # glmGamPoi holds the means at a first fit while it estimates α, and refits at a trend in α.
    agreement = 1

    def __str__(self):
        return f"NB {self.size:,} x (100 x 4), alpha estimated"

    def data(self):
        return Workload("NB", self.size, 100, 4).data()

    def ours(self, X, Y, dtype, stack):
        return lambda: _numbers(jg.fit_many(X, Y, jg.NegativeBinomial(), dtype=dtype))

    def glmgampoi(self, X, Y, dtype, stack):
        code = """suppressMessages(library(glmGamPoi))
        one <- function(y) glm_gp(y, X, size_factors = FALSE, overdispersion_shrinkage = FALSE)$Beta"""
        return in_r(code, X, Y, stack)

    def contenders(self):
        peers = {"glmGamPoi": Genes.glmgampoi} if in_r_library("glmGamPoi") else {}
        return {"jaxglm fit_many": Genes.ours} | peers


class Variants(Contest):
    # The score test's coefficient is one step towards the others'.
    agreement = 0.2

    def __str__(self):
        return f"Logistic scan of {self.size:,} candidates, 5,000 rows, 10 covariates"

    def data(self):
        rng = np.random.default_rng(0)
        X = _design(rng, 5000, 10)
        y = rng.logistic(size=5000) < X @ rng.normal(0, 0.3, 10)
        G = [rng.binomial(2, f, 5000).astype(np.int8) for f in rng.uniform(0.05, 0.5, self.size)]
        return X, np.array(G), y.astype(float)

    def score(self, X, G, y, dtype, stack):
        return lambda: _numbers(jg.scan(X, G, y, jg.Bernoulli(), dtype=dtype, progress=False))

    def wald(self, X, G, y, dtype, stack):
        return lambda: _numbers(
            jg.scan(X, G, y, jg.Bernoulli(), "wald", dtype=dtype, progress=False)
        )

    def one_by_statsmodels(self, X, G, y, i):
        import statsmodels.api as sm

        fit = sm.GLM(y, np.c_[X, G[i]], sm.families.Binomial()).fit()
        return fit.params[-1], fit.bse[-1]

    def statsmodels(self, X, G, y, dtype, stack):
        return in_a_loop(Variants.one_by_statsmodels, self, self.size, stack)

    def contenders(self):
        ours = {"jaxglm scan, score": Variants.score, "jaxglm scan, Wald": Variants.wald}
        loop = in_python("statsmodels", "threadpoolctl")
        return ours | ({"statsmodels loop": Variants.statsmodels} if loop else {})


CONTESTS = {
    "multinomial": Classes(100_000),
    "gee": Groups(10_000),
    "nb-estimated": Genes(20_000),
    "scan": Variants(10_000),
}
