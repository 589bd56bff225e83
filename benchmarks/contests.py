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

    def ours(self, X, y, groups, dtype, stack, **options):
        options |= {"groups": groups, "correlation": "exchangeable", "dtype": dtype}
        return lambda: _numbers(jg.gee(X, y, jg.Poisson(), **options))

    def plain(self, *given):
        """With the sandwich that statsmodels gives, in place of the default CR2."""
        return self.ours(*given, cov="CR0")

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
        return {"jaxglm gee": Groups.ours, "jaxglm gee, CR0": Groups.plain} | peers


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
        one <- function(y) glm_gp(y, X, size_factors = FALSE,
                                  overdispersion_shrinkage = FALSE)$Beta"""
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
        loop = in_python("statsmodels")
        return ours | ({"statsmodels loop": Variants.statsmodels} if loop else {})


class Tall(Contest):
    # L-BFGS stops far sooner than a Newton solver does, and gives no errors.
    agreement = 1

    def __str__(self):
        return f"One Poisson, {self.size:,} x 50"

    def data(self):
        rng = np.random.default_rng(0)
        X = _design(rng, self.size, 50)
        return X, rng.poisson(np.exp(X @ rng.normal(0, 0.1, 50))).astype(float)

    def ours(self, X, y, dtype, stack):
        return lambda: _numbers(jg.fit(X, y, jg.Poisson(), dtype=dtype))

    def glum(self, X, y, dtype, stack):
        from glum import GeneralizedLinearRegressor

        model = GeneralizedLinearRegressor(family="poisson", alpha=0, fit_intercept=False)
        return lambda: (model.fit(X, y).coef_, None)

    def sklearn(self, X, y, dtype, stack):
        from sklearn.linear_model import PoissonRegressor

        return lambda: (PoissonRegressor(alpha=0, fit_intercept=False).fit(X, y).coef_, None)

    def contenders(self):
        peers = {"glum": Tall.glum} if in_python("glum") else {}
        peers |= {"scikit-learn L-BFGS": Tall.sklearn} if in_python("sklearn") else {}
        return {"jaxglm fit": Tall.ours} | peers


class Small(Contest):
    def __str__(self):
        return f"One Poisson, 200 x 5, fitted {self.size:,} times"

    def data(self):
        X, Y = Workload("Poisson", 1, 200, 5).data()
        return X, Y[0]

    def ours(self, X, y, dtype, stack):
        return lambda: [
            _numbers(jg.fit(X, y, jg.Poisson(), dtype=dtype)) for _ in range(self.size)
        ][-1]

    def statsmodels(self, X, y, dtype, stack):
        import statsmodels.api as sm

        def one():
            fit = sm.GLM(y, X, sm.families.Poisson()).fit()
            return fit.params, fit.bse

        return lambda: [one() for _ in range(self.size)][-1]

    def contenders(self):
        peers = {"statsmodels": Small.statsmodels} if in_python("statsmodels") else {}
        return {"jaxglm fit": Small.ours} | peers


class Lasso(Contest):
    """Every contender has the same strengths and folds, and gives the objective at its answers.

    Their differences are in thousandths of a nat for each row, so `agreement` is 1e-5 nats.
    """

    def strengths(self, X, Y):
        greatest = np.median(np.abs((Y - Y.mean(1, keepdims=True)) @ X).max(1)) / len(X)
        return 1.5 * greatest * np.geomspace(1, 1e-3, 30)

    def objective(self, X, Y, coef, strength):
        eta = coef @ X.T
        value = np.mean(np.exp(eta) - Y * eta, -1) + strength * np.abs(coef[..., 1:]).sum(-1)
        return value, np.full_like(value, 1e-3)

    def sparse_data(self, responses, rows, columns):
        rng = np.random.default_rng(0)
        X = _design(rng, rows, columns)
        coef = rng.normal(0, 0.15, (responses, columns)) * (rng.random((responses, columns)) < 0.2)
        return X, rng.poisson(np.exp(0.5 + coef @ X.T)).astype(float)

    def glmnet_code(self, X, Y, body):
        strengths = ", ".join(map(repr, self.strengths(X, Y).tolist()))
        return f"suppressMessages(library(glmnet)); lambda <- c({strengths})\n{body}"

    def contenders(self):
        kind, peers = type(self), {}
        if in_r_library("glmnet"):
            peers["glmnet"] = kind.glmnet
        if in_python("glum"):
            peers["glum"] = kind.glum
        return {"jaxglm": kind.ours} | peers


class Neurons(Lasso):
    def __str__(self):
        return f"Poisson lasso, {self.size} responses x 5 folds x 30 strengths on 2,000 x 50"

    def scaled(self, scale):
        return dataclasses.replace(self, size=max(2, round(self.size * scale)))

    def data(self):
        return self.sparse_data(self.size, 2000, 50)

    def scored(self, X, Y, found):
        """From each response's chosen strength and its coefficients there, side by side."""
        return self.objective(X, Y, found[:, 1:], found[:, 0])

    def ours(self, X, Y, dtype, stack):
        options = {"folds": np.arange(2000) % 5, "strengths": self.strengths(X, Y), "dtype": dtype}

        def call():
            cv = jg.cross_validate(X, Y, jg.Poisson(), progress=False, **options)
            return self.scored(X, Y, np.c_[cv.best_strength, cv.fit.coef])

        return call

    def glmnet(self, X, Y, dtype, stack):
        body = """one <- function(Y) t(apply(Y, 1, function(y) {
            cv <- cv.glmnet(X[, -1], y, family = "poisson", lambda = lambda, standardize = FALSE,
                            foldid = (seq_along(y) - 1) %% 5 + 1)
            c(cv$lambda.min, as.numeric(coef(cv, s = "lambda.min")))
        }))"""
        call = in_r(self.glmnet_code(X, Y, body), X, Y, stack)
        return lambda: (*self.scored(X, Y, (found := call())[0]), found[2])

    def one_by_glum(self, X, Y, i):
        from glum import GeneralizedLinearRegressorCV
        from sklearn.model_selection import PredefinedSplit

        options = {"alphas": self.strengths(X, Y), "cv": PredefinedSplit(np.arange(2000) % 5)}
        cv = GeneralizedLinearRegressorCV(family="poisson", l1_ratio=1, **options).fit(
            X[:, 1:].copy(), Y[i]
        )
        return (np.r_[cv.alpha_, cv.intercept_, cv.coef_],) * 2

    def glum(self, X, Y, dtype, stack):
        loop = in_a_loop(Neurons.one_by_glum, self, self.size, stack)
        return lambda: self.scored(X, Y, loop()[0])


class OnePath(Lasso):
    def __str__(self):
        return f"Poisson lasso, one path of 30 strengths on {self.size:,} x 200"

    def data(self):
        return self.sparse_data(1, self.size, 200)

    def ours(self, X, Y, dtype, stack):
        strengths = self.strengths(X, Y)

        def call():
            found = jg.path(X, Y[0], jg.Poisson(), strengths=strengths, dtype=dtype, progress=False)
            return self.objective(X, Y, found.coef, strengths)

        return call

    def glmnet(self, X, Y, dtype, stack):
        body = """one <- function(Y) t(as.numeric(as.matrix(coef(
            glmnet(X[, -1], Y[1, ], "poisson", lambda = lambda, standardize = FALSE)))))"""
        call, strengths = in_r(self.glmnet_code(X, Y, body), X, Y, stack), self.strengths(X, Y)
        return lambda: (
            *self.objective(X, Y, (found := call())[0].reshape(30, -1), strengths),
            found[2],
        )

    def glum(self, X, Y, dtype, stack):
        from glum import GeneralizedLinearRegressor

        strengths, columns = self.strengths(X, Y), X[:, 1:].copy()
        options = {
            "family": "poisson",
            "l1_ratio": 1,
            "alpha": strengths.tolist(),
            "alpha_search": True,
        }

        def call():
            fit = GeneralizedLinearRegressor(**options).fit(columns, Y[0])
            return self.objective(X, Y, np.c_[fit.intercept_path_, fit.coef_path_], strengths)

        return call


CONTESTS = {
    "tall": Tall(1_000_000),
    "small": Small(1_000),
    "multinomial": Classes(100_000),
    "gee": Groups(10_000),
    "nb-estimated": Genes(20_000),
    "scan": Variants(10_000),
    "lasso-cv": Neurons(200),
    "lasso-path": OnePath(100_000),
}
