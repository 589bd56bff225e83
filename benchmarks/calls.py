"""Calls beyond the plain batches, each beside a baseline that shows what it need cost.

A job takes a scale, and returns a title, the baseline's call and ours by name, and a function of
their two results that says whether they agree. A peer that is not installed is left out.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from contenders import CORES, in_python, in_r, in_r_library
from contests import OnePath
from workloads import Workload


class OwnTime(NamedTuple):
    """The result of a peer in another process, with the seconds that it took once started."""

    result: np.ndarray
    seconds: float


def _size(count, scale):
    return max(round(count * scale), min(count, 50))


def _converged(*fits):
    return all(np.all(fit.converged) for fit in fits)


def wide_layer(scale):
    import equinox as eqx
    import jax
    import jax.numpy as jnp

    import jaxglm as jg

    layer, labels = jg.nn.GLMLayer(jg.Multinomial(4), 0.1), jnp.arange(20) % 4

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def step(parameters):
        layer, X, X_new = parameters
        return jnp.mean(layer.deviance(labels, layer(X, labels, X_new)[0]))

    def call(features):
        X, X_new = jax.random.normal(jax.random.key(0), (2, 20, features))
        return lambda: jax.block_until_ready(step((layer, X, X_new)))[1][1]

    calls = {"20 features": call(20), "384 features": call(384)}
    return "A layer's training step, 20 rows, 4 classes", calls, lambda _, g: np.abs(g).max() > 0


def factor_frame(rows, *levels):
    """Counts, a number, and factors named a, b, ..."""
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=rows)})
    eta = 0.5 + 0.2 * frame.x.to_numpy()
    for name, count in zip("abc", levels, strict=False):
        codes = rng.integers(count, size=rows)
        frame[name] = pd.Categorical.from_codes(codes, [f"{name}{k:04}" for k in range(count)])
        eta += rng.normal(0, 0.3, count)[codes]
    return frame.assign(y=rng.poisson(np.exp(eta)))


def factors(scale):
    import jaxglm as jg

    frame, calls = factor_frame(max(round(200_000 * scale), 20_000), 40, 300), {}
    if in_python("glum"):
        from glum import GeneralizedLinearRegressor

        peer = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True)
        calls["glum, without errors"] = lambda: peer.fit(frame[["x", "a", "b"]], frame.y).coef_[0]
    calls["glm"] = lambda: jg.glm("y ~ x + a + b", frame, jg.Poisson()).coef["x"]
    title = f"Factors of 40 and 300 levels, {len(frame):,} rows"
    return title, calls, lambda theirs, ours: abs(theirs - ours) < 1e-5


def many_responses(scale):
    import pandas as pd

    import jaxglm as jg

    rng, genes = np.random.default_rng(0), _size(20_000, scale)
    samples = pd.DataFrame({"group": list("ab") * 5, "x": rng.normal(size=10)})
    counts = pd.DataFrame(rng.poisson(50, (10, genes))).add_prefix("gene")
    X, Y = np.c_[np.ones(10), samples.group == "b", samples.x], counts.to_numpy().T
    calls = {
        "fit_many and its p-values": lambda: jg.fit_many(X, Y, jg.Poisson()).pvalues.ravel(),
        "glm and to_frame": lambda: (
            jg.glm("~ group + x", samples, jg.Poisson(), responses=counts).to_frame().pvalue
        ),
    }
    return f"A table of {genes:,} responses on 10 rows", calls, np.allclose


def _batch(scale):
    X, counts = Workload("Poisson", _size(4_000, scale), 800, 8).data()
    return X, counts, f"{len(counts):,} x (800 x 8)"


def tweedie(scale):
    import jaxglm as jg

    X, counts, size = _batch(scale)
    Y = np.random.default_rng(1).gamma(counts)
    calls = {
        "Poisson": lambda: jg.fit_many(X, counts, jg.Poisson()),
        "Tweedie": lambda: jg.fit_many(X, Y, jg.Tweedie(1.5)),
    }
    return f"A Tweedie batch, {size}", calls, _converged


def softplus(scale):
    import jaxglm as jg

    X, counts, size = _batch(scale)
    calls = {
        link: lambda link=link: jg.fit_many(X, counts, jg.Poisson(), link=link)
        for link in ("log", "softplus")
    }
    return f"Poisson with the softplus link, {size}", calls, _converged


def boundary(scale):
    import jaxglm as jg

    warnings.simplefilter("ignore", jg.FitWarning)
    X, counts, size = _batch(scale)
    rng = np.random.default_rng(1)
    coef = np.c_[np.full(len(counts), 2.0), rng.normal(0, 0.1, (len(counts), 7))]
    coef[::5, 0] = 0.5
    Y = rng.poisson(np.maximum(coef @ X.T, 0) ** 2).astype(float)
    calls = {
        link: lambda link=link: jg.fit_many(X, Y, jg.Poisson(), link=link, progress=False)
        for link in ("log", "sqrt")
    }

    def agree(_, fits):
        return np.mean(fits.status == jg.Status.BOUNDARY) > 0.1 and np.all(fits.status <= 2)

    return f"Poisson with the sqrt link, a fifth on the boundary, {size}", calls, agree


def normal(scale):
    import jaxglm as jg

    X, counts, size = _batch(scale)
    Y = counts + np.random.default_rng(1).normal(size=counts.shape)

    def by_qr():
        Q, R = np.linalg.qr(X)
        effects, inverse = Y @ Q, np.linalg.inv(R)
        variance = np.sum((Y - effects @ Q.T) ** 2, axis=1) / (len(X) - X.shape[1])
        return effects @ inverse.T, np.sqrt(np.outer(variance, np.sum(inverse**2, axis=1)))

    def ours():
        return (fits := jg.fit_many(X, Y, jg.Normal())).coef, fits.stderr

    return f"A Normal batch, {size}", {"QR in NumPy": by_qr, "fit_many": ours}, np.allclose


def _genotypes(rng, count, rows):
    return np.array([rng.binomial(2, f, rows) for f in rng.uniform(0.05, 0.5, count)], np.int8)


def normal_scan(scale):
    from scipy.special import stdtr

    import jaxglm as jg

    rng = np.random.default_rng(0)
    X, G = np.c_[np.ones(800), rng.normal(size=(800, 4))], _genotypes(rng, _size(10**4, scale), 800)
    Y = rng.normal(size=(150, 800))

    def projection():
        Q, df = np.linalg.qr(X)[0], 800 - 6
        g, y = (a - a @ Q @ Q.T for a in (G.astype(float), Y))
        squares = np.sum(g**2, axis=1)
        coef = y @ g.T / squares
        variance = (np.sum(y**2, axis=1, keepdims=True) / squares - coef**2) / df
        return 2 * stdtr(df, -np.abs(coef) / np.sqrt(variance))

    calls = {"projection in NumPy": projection} | {
        test: lambda test=test: jg.scan(X, G, Y, jg.Normal(), test, progress=False).pvalues
        for test in ("score", "wald", "lr")
    }
    return f"A Normal scan, 150 responses x {len(G):,} candidates x 800 rows", calls, np.allclose


def wald_scan(scale):
    import jaxglm as jg

    rng, n = np.random.default_rng(0), 10_000
    X, G = np.c_[np.ones(n), rng.normal(size=(n, 9))], _genotypes(rng, _size(6_000, scale), n)
    y, calls = (rng.logistic(size=n) < X @ rng.normal(0, 0.3, 10)).astype(float), {}
    if shutil.which("plink2"):
        folder = tempfile.TemporaryDirectory()
        path = Path(folder.name)
        bits = np.array([3, 2, 0], np.uint8)[G].reshape(len(G), -1, 4) << np.uint8([0, 2, 4, 6])
        (path / "g.bed").write_bytes(b"\x6c\x1b\x01" + bits.sum(2, dtype=np.uint8).tobytes())
        (path / "g.bim").write_text("".join(f"1 v{k} 0 {k + 1} A C\n" for k in range(len(G))))
        (path / "g.fam").write_text("".join(f"0 s{k} 0 0 0 {y[k] + 1:.0f}\n" for k in range(n)))
        rows = (f"0 s{k} {' '.join(map(str, X[k, 1:]))}\n" for k in range(n))
        (path / "covariates").write_text("".join(rows))
        command = "plink2 --bfile g --covar covariates --glm hide-covar omit-ref --threads"

        def plink():
            subprocess.run([*command.split(), str(CORES)], cwd=folder.name, capture_output=True)
            table = next(path.glob("plink2.*.glm.logistic*"))
            return np.genfromtxt(table, names=True, comments=None, usecols="Z_STAT")["Z_STAT"] ** 2

        calls["plink2 --glm"] = plink
    calls["scan"] = lambda: jg.scan(X, G, y, jg.Bernoulli(), "wald", progress=False).statistic
    title = f"A logistic Wald scan, {len(G):,} x (10,000 x 10)"
    return title, calls, lambda theirs, ours: np.allclose(theirs, ours, 0.01, 0.01)


_ADELIE = """
import sys, time, adelie, numpy as np
X, y, strengths = np.load(sys.argv[1]).values()
X, times = np.asfortranarray(X[:, 1:]), []
for _ in range(2):
    start = time.perf_counter()
    state = adelie.grpnet(X, adelie.glm.poisson(y), lmda_path=strengths, early_exit=False,
                          groups=np.arange(0, X.shape[1], int(sys.argv[4])),
                          n_threads=int(sys.argv[3]), progress_bar=False)
    times.append(time.perf_counter() - start)
np.save(sys.argv[2], np.c_[state.intercepts, state.betas.toarray()])
print(times[1])
"""


def _as_low(work, X, y, strengths, *coefs):
    theirs, ours = (work.objective(X, y, coef, strengths)[0] for coef in coefs)
    return np.all((ours < theirs + 1e-12) & (theirs < ours + 1e-4))


def _adelie(X, y, strengths, group_size=1):
    """adelie needs NumPy 1, so `ADELIE_PYTHON` may name an interpreter that has it."""
    python = os.environ.get("ADELIE_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import adelie"], capture_output=True).returncode:
        return {}
    folder = tempfile.TemporaryDirectory()
    np.savez(Path(folder.name) / "data.npz", X, y, strengths)

    def adelie():
        command = [python, "-c", _ADELIE, "data.npz", "coef.npy", str(CORES), str(group_size)]
        seconds = float(subprocess.check_output(command, cwd=folder.name))
        return OwnTime(np.load(Path(folder.name) / "coef.npy"), seconds)

    return {"adelie": adelie}


def tall_path(scale):
    import jaxglm as jg

    work = OnePath(max(round(100_000 * scale), 1000))
    X, (y,) = work.data()
    strengths = work.strengths(X, y[None])
    calls = _adelie(X, y, strengths)
    calls["path"] = lambda: jg.path(X, y, jg.Poisson(), strengths=strengths, progress=False).coef
    return str(work), calls, partial(_as_low, work, X, y, strengths)


def wide_path(scale):
    import jaxglm as jg

    rng, stack = np.random.default_rng(0), contextlib.ExitStack()
    X = np.c_[np.ones(500), rng.normal(size=(500, max(round(20_000 * scale), 200) - 1))]
    Y = rng.poisson(np.exp(0.5 + X[:, 1:21] @ rng.normal(0, 0.15, 20)))[None].astype(float)
    strengths = np.abs((Y[0] - Y.mean()) @ X).max() / 500 * np.geomspace(1, 0.01, 50)
    calls, work = {}, OnePath(0)
    if in_r_library("glmnet"):
        code = f"""suppressMessages(library(glmnet)); Z <- X[, -1]
        one <- function(Y) t(as.numeric(as.matrix(coef(glmnet(Z, Y[1, ], "poisson",
            lambda = c({", ".join(map(repr, strengths.tolist()))}), standardize = FALSE)))))"""
        run = in_r(code, X, Y, stack)
        calls["glmnet"] = lambda _=stack: OwnTime((done := run())[0].reshape(50, -1), done[2])
    calls["path"] = lambda: jg.path(X, Y[0], jg.Poisson(), strengths=strengths, progress=False).coef
    title = f"Poisson lasso, one path of 50 strengths on 500 x {X.shape[1]:,}"
    return title, calls, partial(_as_low, work, X, Y[0], strengths)


def _beside_r(package, code, X, Y, ours):
    """A batch, and a loop of R's `fit` on every core, which gives one model's coefficients."""
    calls, stack = {}, contextlib.ExitStack()
    if in_r_library(package):
        run = in_r(f"{code}\none <- function(Y) t(apply(Y, 1, fit))", X, Y, stack)
        calls[package] = lambda _=stack: OwnTime((done := run())[0], done[2])
    # R's optim stops within about a hundredth of a standard error.
    return calls | {"fit_many": ours}, partial(np.allclose, rtol=0, atol=0.01)


def ordinal(scale):
    import jaxglm as jg

    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 5))
    eta = rng.normal(0, 0.3, (_size(2000, scale), 5)) @ X.T
    Y = np.digitize(eta + rng.logistic(size=eta.shape), [-1, 0, 1])
    code = "fit <- function(y) coef(MASS::polr(factor(y) ~ X, Hess = TRUE))"
    pair = _beside_r("MASS", code, X, Y, lambda: jg.fit_many(X, Y, jg.Ordinal()).coef)
    return f"Ordinal of 4 classes, {len(Y):,} x (500 x 5)", *pair


def zero_inflated(scale):
    import jaxglm as jg

    rng, family = np.random.default_rng(0), jg.ZeroInflated(jg.Poisson())
    X = np.c_[np.ones(500), rng.normal(size=(500, 4))]
    count, zero = rng.normal(0, 0.3, (2, _size(2000, scale), 5)) @ X.T
    Y = rng.poisson(np.exp(1 + count)) * (rng.logistic(size=zero.shape) > zero - 1)
    code = """suppressMessages(library(pscl)); Z <- X[, -1]
    fit <- function(y) coef(zeroinfl(y ~ Z))"""
    pair = _beside_r("pscl", code, X, Y, lambda: np.hstack(jg.fit_many(X, Y, family).coef))
    return f"Zero-inflated Poisson, {len(Y):,} x (500 x 5), one design for both parts", *pair


def group_path(rows, groups, scale):
    import jaxglm as jg

    rng, rows = np.random.default_rng(0), max(round(rows * scale), 200)
    X = rng.normal(size=(rows, 5 * groups)) + rng.normal(0, 0.5, (rows, groups)).repeat(5, axis=1)
    y = rng.poisson(np.exp(0.5 + X[:, :25] @ rng.normal(0, 0.1, 25))).astype(float)
    largest = np.linalg.norm(((y - y.mean()) @ X).reshape(groups, 5), axis=1).max() / rows / 5**0.5
    X, strengths = np.c_[np.ones(rows), X], largest * np.geomspace(1, 0.01, 50)
    penalty = jg.GroupLasso(None, np.arange(-1, 5 * groups) // 5)
    calls = _adelie(X, y, strengths, 5) | {
        "path": lambda: (
            jg.path(X, y, jg.Poisson(), penalty=penalty, strengths=strengths, progress=False).coef
        )
    }

    def objective(coef):
        eta, norms = coef @ X.T, np.linalg.norm(coef[:, 1:].reshape(-1, groups, 5), axis=2)
        return np.mean(np.exp(eta) - y * eta, axis=1) + strengths * 5**0.5 * norms.sum(axis=1)

    def as_low(theirs, ours):
        gap = objective(theirs) - objective(ours)
        return np.all((gap > -1e-12) & (gap < 1e-4))

    return (
        f"Poisson group lasso, 50 strengths on {rows:,} x ({groups:,} groups of 5)",
        calls,
        as_low,
    )


def marginal_effects(scale):
    import jaxglm as jg

    frame = factor_frame(_size(500_000, scale), 50)
    model = jg.glm("y ~ x + a", frame, jg.Poisson())
    calls = {
        "the fit": lambda: jg.glm("y ~ x + a", frame, jg.Poisson()).coef["x"] * frame.y.mean(),
        "marginal_effects": lambda: model.marginal_effects().effect["x"],
    }
    return f"Marginal effects, {len(frame):,} rows, a factor of 50 levels", calls, np.allclose


JOBS = {
    "wide-layer": wide_layer,
    "factors": factors,
    "many-responses": many_responses,
    "tweedie": tweedie,
    "softplus": softplus,
    "boundary": boundary,
    "normal": normal,
    "normal-scan": normal_scan,
    "wald-scan": wald_scan,
    "tall-path": tall_path,
    "wide-path": wide_path,
    "ordinal": ordinal,
    "zero-inflated": zero_inflated,
    "tall-group-path": partial(group_path, 100_000, 40),
    "group-path": partial(group_path, 5000, 20),
    "wide-group-path": partial(group_path, 500, 400),
    "marginal-effects": marginal_effects,
}
