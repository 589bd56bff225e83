"""Every public call, small and large, as a multiple of a plainer call on the same data.

The data are a count, a positive measurement, a class and a proportion, against skewed, rounded and
categorical columns. Each group of calls starts with its baseline.
"""

import pickle
import time
import warnings

import numpy as np


def _frame(rows):
    import pandas as pd

    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 90, rows),
            "income": rng.lognormal(10, 0.8, rows),
            "score": rng.standard_t(4, rows),
            "region": rng.choice(list("abcdef"), rows, p=[0.4, 0.2, 0.15, 0.1, 0.1, 0.05]),
            "group": np.arange(rows) // 5,
        }
    )
    eta = (0.01 * frame.age + 0.2 * np.tanh(frame.score) + 0.3 * (frame.region == "b")).to_numpy()
    return frame.assign(
        y=rng.negative_binomial(3, 3 / (3 + np.exp(eta))),
        size=rng.gamma(2, np.exp(eta) / 2),
        label=np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(rows, 3)), axis=1),
        share=rng.beta(2 * np.exp(eta), 3),
    )


def _design(frame):
    levels = [frame.region == level for level in "bcdef"]
    return np.column_stack([np.ones(len(frame)), frame.age, frame.income, frame.score, *levels])


def _own_family():
    import jax.numpy as jnp

    import jaxglm as jg

    class Poisson(jg.Family):
        def log_partition(self, theta):
            return jnp.exp(theta)

    return Poisson()


def arrays(rows):
    import optax

    import jaxglm as jg

    frame, poisson, own = _frame(rows), jg.Poisson(), _own_family()
    X, (y, size, label, share, group) = (
        _design(frame),
        frame[["y", "size", "label", "share", "group"]].to_numpy().T,
    )
    fit, firth = jg.fit(X, y, poisson), jg.fit(X, y, poisson, penalty=jg.Firth())
    reduced, lbfgs = jg.fit(X[:, :4], y, poisson), jg.Optax(optax.lbfgs())
    V = 0.5 ** np.abs(np.subtract.outer(*[np.arange(min(rows, 1000))] * 2))

    def given(response=y, family=poisson, design=X, **options):
        return lambda: jg.fit(design, response, family, **options)

    return f"One model of {rows:,} x 9, from arrays", {
        "fit, Poisson": given(),
        "fit, a family from A alone": given(family=own),
        "fit, NB with alpha estimated": given(family=jg.NegativeBinomial()),
        "fit, Gamma": given(size, jg.Gamma()),
        "fit, Gamma with dispersion='ml'": given(size, jg.Gamma(), dispersion="ml"),
        "fit, Tweedie": given(size * (y > 0), jg.Tweedie(1.5)),
        "fit, Tweedie with dispersion='ml'": given(
            size * (y > 0), jg.Tweedie(1.5), dispersion="ml"
        ),
        "fit, Multinomial of 3": given(label, jg.Multinomial()),
        "fit, Beta": given(share, jg.Beta(), (X, X[:, :1])),
        "fit, separated": given(y * (1 - X[:, -1])),
        "fit, HC3": given(cov="HC3"),
        "fit, clusters of 5": given(cluster=group),
        "fit, Ridge": given(penalty=jg.Ridge(0.01)),
        "fit, ElasticNet": given(penalty=jg.ElasticNet(0.01)),
        "fit, Firth": given(penalty=jg.Firth()),
        "fit, Optax": given(solver=lbfgs),
        "gee": lambda: jg.gee(X, y, poisson, groups=group, correlation="exchangeable"),
        "gls, on at most 1,000 rows": lambda: jg.gls(X[: len(V)], size[: len(V)], V),
        "path of 50": lambda: jg.path(X, y, poisson, standardize=True),
        "cross_validate, 5 x 50": lambda: jg.cross_validate(X, y, poisson, standardize=True),
        "bootstrap of 100": lambda: jg.bootstrap(X, y, poisson, replicates=100, key=0),
        "profile_interval": lambda: jg.profile_interval(fit, X, y),
        "firth_test": lambda: jg.firth_test(firth, X, y),
        "score_test": lambda: jg.score_test(reduced, X[:, :4], y, X[:, 4:]),
        "overdispersion_test": lambda: jg.overdispersion_test(fit, X, y),
        "influence": lambda: jg.influence(fit, X, y),
        "residuals": lambda: jg.residuals(fit, X, y),
        "residuals, quantile": lambda: jg.residuals(fit, X, y, "quantile"),
        "predict": lambda: fit.predict(X),
        "predict_interval": lambda: fit.predict_interval(X),
        "log_prob, unit_deviance": lambda: (fit.log_prob(X, y), fit.unit_deviance(X, y)),
        "sample": lambda: fit.sample(0, X),
        "mle": lambda: jg.mle(jg.Beta(), share),
        "maxent": lambda: jg.maxent(abs, 4.5, np.arange(1, 7)),
    }


def formulas(rows):
    import jaxglm as jg

    frame, formula = _frame(rows), "y ~ age * region + np.log(income) + score"
    model = jg.glm(formula, frame, jg.Poisson())
    X, y = _design(frame)[:, 1:], frame.y.to_numpy()
    regressor = jg.GLMRegressor(jg.Poisson())
    return f"One model of {rows:,} rows, from a frame", {
        "glm": lambda: jg.glm(formula, frame, jg.Poisson()),
        "glm and summary": lambda: str(jg.glm(formula, frame, jg.Poisson()).summary()),
        "anova": model.anova,
        "predict": lambda: model.predict(frame),
        "marginal_effects": model.marginal_effects,
        "pickle and load": lambda: pickle.loads(pickle.dumps(model)),
        "GLMRegressor, fit and score": lambda: regressor.fit(X, y).score(X, y),
        "GLMClassifier, fit and predict": lambda: jg.GLMClassifier().fit(X, y > 1).predict(X),
    }


def batches(models):
    import jaxglm as jg

    rng, poisson, nb = np.random.default_rng(2), jg.Poisson(), jg.NegativeBinomial()
    X = _design(_frame(120))
    Y = rng.negative_binomial(3, 3 / (3 + rng.lognormal(3, 1, (models, 1))), (models, 120))
    G, weights = rng.binomial(2, 0.3, (models, 120)).astype(np.int8), rng.random(Y.shape)
    fits, reduced = jg.fit_many(X, Y, nb), jg.fit_many(X[:, :4], Y, nb)
    return f"{models:,} models of 120 x 9", {
        "fit_many, Poisson": lambda: jg.fit_many(X, Y, poisson),
        "fit_many, own weights": lambda: jg.fit_many(X, Y, poisson, weights=weights),
        "fit_many, NB with alpha estimated": lambda: jg.fit_many(X, Y, nb),
        "fit_many, HC3": lambda: jg.fit_many(X, Y, poisson, cov="HC3"),
        "fit_many, 20 clusters": lambda: jg.fit_many(X, Y, poisson, cluster=np.arange(120) % 20),
        "fit_many, Firth": lambda: jg.fit_many(X, Y, poisson, penalty=jg.Firth()),
        "fit_blocks": lambda: list(jg.fit_blocks(X, Y, poisson)),
        "scan": lambda: jg.scan(X, G, Y[0], nb),
        "scan_blocks, lr": lambda: list(jg.scan_blocks(X, G, Y[0], poisson, "lr")),
        "moderate": lambda: jg.moderate(fits),
        "lr_test": lambda: jg.lr_test(fits, reduced),
        "pvalues, adjust_pvalues": lambda: jg.adjust_pvalues(fits.pvalues),
        "conf_int": fits.conf_int,
        "wald": lambda: fits.wald(np.eye(9)[4:]),
        "predict": lambda: fits.predict(X),
        "predict_interval": lambda: fits.predict_interval(X),
        "residuals": lambda: jg.residuals(fits, X, Y),
        "residuals, quantile": lambda: jg.residuals(fits, X, Y, "quantile"),
        "influence": lambda: jg.influence(fits, X, Y),
    }


def transforms(rows):
    import equinox as eqx
    import jax
    import jax.numpy as jnp

    import jaxglm as jg

    frame, poisson = _frame(rows), jg.Poisson()
    X = _design(frame)[:, 1:]
    X, y = jnp.asarray((X - X.mean(0)) / X.std(0)), jnp.asarray(frame.y, float)
    layer, head = jg.nn.GLMLayer(poisson), jg.nn.GLMHead(poisson, 8, key=jax.random.key(0))

    def compiled(fn):
        return lambda fn=eqx.filter_jit(fn): jax.block_until_ready(fn(X))  # noqa: B008

    return f"One model of {rows:,} x 8, in JAX arrays of float32", {
        "fit": lambda: jax.block_until_ready(jg.fit(X, y, poisson)),
        "jit(fit)": compiled(lambda X: jg.fit(X, y, poisson)),
        "jit(grad(fit))": compiled(jax.grad(lambda X: jg.fit(X, y, poisson).stderr.sum())),
        "GLMLayer, jit(grad)": compiled(jax.grad(lambda X: layer(X, y, X)[0].sum())),
        "GLMHead, jit(grad)": compiled(jax.grad(lambda X: head.loss(X, y))),
    }


GROUPS = {
    arrays: (300, 100_000),
    formulas: (300, 100_000),
    batches: (200, 10_000),
    transforms: (300, 100_000),
}


def survey(group, dtype, scale, repeats):
    """A line for each call: its first and later seconds, and the later over the baseline's."""
    import jaxglm as jg

    warnings.simplefilter("ignore", jg.FitWarning)
    small, large = GROUPS[group]
    for size in small, max(round(large * scale), small):
        (title, calls), base = group(size), None
        print(f"\n{title}")
        for name, call in calls.items():
            times = []
            while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < 1):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            base = base or np.median(times[1:])
            later = np.median(times[1:])
            print(f"  {name:36}{times[0]:7.2f} s{later:9.4f} s{later / base:8.1f}x", flush=True)
    return True
