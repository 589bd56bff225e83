"""Writes one of every kind of result to a file, each beside what it reported at the time.

    cd tests && python -m stored.write stored/2-results.pickle

`1-results.pickle` was written with jaxglm 0.2 on the path. A file is never written again: a new
format gets a new file. The functions and the family here are named in the files, and must stay.
"""

import pickle
import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxglm as jg

N, rng = 40, np.random.RandomState(0)  # the one generator whose stream NumPy never changes
x, z = rng.normal(size=(2, N))
X, GROUPS = np.c_[np.ones(N), x, z], np.arange(N) // 4
COUNTS = rng.negative_binomial(4, 4 / (4 + np.exp(2 + 0.4 * x)), (12, N)).astype(float)
y, SHARES, LABELS = COUNTS[0], rng.beta(4, 3, N), rng.randint(3, size=N)
DATA = pd.DataFrame(
    {
        "y": y,
        "other": np.where(np.arange(N) == 5, np.nan, COUNTS[1]),
        "x": x,
        "z": np.where(np.arange(N) == 2, np.nan, z),
        "share": SHARES,
        "kind": np.array(["low", "mid", "high"])[LABELS],
        "site": GROUPS,
        "years": 1 + SHARES,
    },
    index=[f"r{k}" for k in range(N)],
)


class Counts(jg.Family):
    scale: float

    def log_partition(self, theta):
        return self.scale * jnp.exp(theta)


def squares(value):
    return jnp.array([value, value**2])


def grow(value):
    return jnp.exp(value)


def halve(value):
    return value / 2


def results():
    poisson, solver = jg.Poisson(), jg.Newton(max_iter=30, tol=1e-9, stop="step", norm=np.inf)
    fit, genes = jg.fit(X, y, poisson), jg.fit_many(X, COUNTS, jg.NegativeBinomial())
    formula = "y ~ bs(x, df=4) + center(z) + C(kind, contr.sum) + halve(share)"
    model = jg.glm(formula, DATA, poisson, exposure="years", solver=solver)
    lasso, links = jg.ElasticNet(None), ["identity", "log", "logit", "probit", "cloglog", "loglog"]
    links += ["cauchit", "inverse", "inverse_squared", "sqrt", "canonical"]
    return {
        "multinomial": jg.fit(X, LABELS, jg.Multinomial()),
        "two designs": jg.fit((X, X[:, :2]), SHARES, jg.Beta()),
        "multivariate": jg.fit(X, COUNTS[:2].T, jg.MultivariateNormal()),
        "gee": jg.gee(X, y, poisson, groups=GROUPS, correlation="exchangeable"),
        "moderated": jg.moderate(genes),
        "own family": jg.fit(X, y, Counts(2.0)),
        "own link": jg.fit(X, y, jg.Quasi(halve), link=jg.Link(grow)),
        "firth": jg.fit(X, LABELS > 0, jg.Bernoulli(), penalty=jg.Firth()),
        "jax arrays": jg.fit(jnp.asarray(X), y, poisson, penalty=jg.Ridge(0.1, [0, 1, 2])),
        "path": jg.path(X, y, poisson, strengths=4),
        "cross-validation": jg.cross_validate(X, y, poisson, strengths=4),
        "scan": jg.scan(X, COUNTS[1:], y, poisson),
        "test": fit.wald([0, 1, -1]),
        "bootstrap": jg.bootstrap(X, y, poisson, replicates=8),
        "influence": jg.influence(fit, X, y),
        "mle": jg.mle(jg.NormalMeanVariance(), x),
        "maxent on points": jg.maxent(squares, [3.5, 14], np.arange(1, 7)),
        "maxent on a line": jg.maxent(squares, [1.0, 3.0], (-np.inf, np.inf)),
        "family report": jg.check_family(poisson),
        "model": model,
        "summary": model.summary(),
        "many responses": jg.glm("~ scale(x) + kind", DATA, poisson, responses=["y", "other"]),
        "validated model": jg.glm("y ~ x + z", DATA, poisson, penalty=lasso, standardize=True),
        "gee model": jg.glm("y ~ x + z", DATA, poisson, groups="site", correlation="ar1"),
        "class model": jg.glm("kind ~ x + share", DATA, jg.Multinomial()),
        "model of two parts": jg.glm("share ~ x + y | x", DATA, jg.Beta()),
        "layer": jg.nn.GLMLayer(poisson, 0.1, solver=solver),
        "head": jg.nn.GLMHead(jg.Multinomial(3), 3, key=jax.random.key(0)),
        "regressor": jg.GLMRegressor(poisson).fit(X[:, 1:], y),
        "classifier": jg.GLMClassifier(strength=0).fit(X[:, 1:], LABELS),
        "status": jg.Status.SEPARATED,
        "links": [jg.nn.GLMLayer(poisson, link=name).link for name in links],
        "parts": [
            *(jg.Normal(), jg.Gamma(), jg.Exponential(), jg.InverseGaussian(), jg.Binomial()),
            *(jg.Tweedie(1.5), jg.NegativeBinomial(0.3, "ml"), jg.VonMises(), jg.Dirichlet()),
            *(jg.GammaShapeRate(), jg.NormalMeanVariance(), jg.Link.from_natural(halve)),
            *(jg.ElasticNet(0.1, 0.5, standardize=True), solver, jg.IRLS(max_iter=7)),
        ],
    }


def report(result):
    """The numbers and the text that a user can get from a result."""

    def fields(names):
        return {name: getattr(result, name) for name in names.split()}

    if isinstance(result, list):
        return [
            (type(part).__name__, jax.tree.leaves(eqx.filter(part, np.isscalar))) for part in result
        ]
    match type(result).__name__:
        case "Fit":
            rows = (X[:3], X[:3, :2]) if isinstance(result.coef, tuple) else X[:3]
            return fields("coef stderr cov pvalues deviance aic status correlation") | {
                "moderation": result.moderation and tuple(result.moderation),
                "predict": result.predict(rows),
                "intervals": result.conf_int(),
            }
        case "Model" | "Models":
            one = result["other"] if type(result).__name__ == "Models" else result
            return fields("coef stderr formula") | {
                "names": str(list(one.to_frame().index)),
                "fitted": result.predict(),
                "predict": result.predict(DATA[::-3]),
                "residuals": one.residuals("response"),
                "cv": result.cv and result.cv.deviance,
            }
        case "Path":
            return fields("strengths coef") | {"predict": result.fits.predict(X[:3])}
        case "CrossValidation":
            return fields("deviance best_strength one_se_strength") | report(result.fit)
        case "Scan" | "Test":
            return fields("statistic stderr pvalues")
        case "Bootstrap":
            return fields("coef stderr") | {"intervals": result.conf_int()}
        case "Influence":
            return fields("leverage cooks_distance standardized_residuals")
        case "MLE":
            return fields("theta cov log_likelihood status")
        case "MaxEnt":
            return fields("theta entropy") | {"log_prob": result.log_prob(np.array([1.0, 2.0]))}
        case "GLMLayer":
            return result(jnp.asarray(X), jnp.asarray(y), jnp.asarray(X[:3]))
        case "GLMHead":
            return result.loss(jnp.asarray(X), jnp.asarray(LABELS))
        case "GLMRegressor" | "GLMClassifier":
            return fields("coef_ intercept_") | {"predict": result.predict(X[:, 1:])}
        case "Summary":
            return " ".join(str(result).split())
    return str(result)


def main(path):
    warnings.simplefilter("error", jg.FitWarning)
    stored = {
        name: (pickle.dumps(result), jax.tree.map(np.asarray, report(result)))
        for name, result in results().items()
    }
    with open(path, "xb") as file:
        pickle.dump(stored, file)


if __name__ == "__main__":
    from stored import write  # so that the files name this module, and not __main__

    write.main(sys.argv[1])
