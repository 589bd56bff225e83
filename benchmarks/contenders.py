"""Ours and each peer, as a user would call them.

A contender takes a workload, its data and a dtype, does what is not to be timed, and returns a
call that gives coefficients and standard errors (None if the peer has none) as NumPy arrays.
"""

import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from workloads import ALPHA

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def our_family(work):
    import jaxglm as jg

    families = {
        "Poisson": jg.Poisson(),
        "logistic": jg.Bernoulli(),
        "NB": jg.NegativeBinomial(ALPHA),
    }
    return families[work.family]


def fit_many(work, X, Y, dtype, stack):
    import jaxglm as jg

    family = our_family(work)

    def call():
        fits = jg.fit_many(X, Y, family, dtype=dtype)
        return fits.coef, fits.stderr

    return call


def _vmapped(one, work, X, Y, dtype):
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    mapped = jax.jit(jax.vmap(one, (0 if work.own_designs else None, 0)))
    X, Y = X.astype(dtype), Y.astype(dtype)
    return lambda: jax.device_get(mapped(X, Y))


def vmap_of_fit(work, X, Y, dtype, stack):
    import jaxglm as jg

    def one(X, y):
        fit = jg.fit(X, y, our_family(work))
        return fit.coef, fit.stderr

    return _vmapped(one, work, X, Y, dtype)


def glmax_vmap(work, X, Y, dtype, stack):
    import glmax

    family = glmax.Poisson() if work.family == "Poisson" else glmax.Binomial()

    def one(X, y):
        fitted = glmax.fit(family, X, y)
        return fitted.params.beta, glmax.infer(fitted).se

    return _vmapped(one, work, X, Y, dtype)


_worker = {}


def _start_worker(work, ready):
    import statsmodels.api as sm
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    families = {
        "Poisson": sm.families.Poisson(),
        "logistic": sm.families.Binomial(),
        "NB": sm.families.NegativeBinomial(alpha=ALPHA),
    }
    _worker.update(GLM=sm.GLM, family=families[work.family], data=work.data())
    ready.wait()


def _fit_some(models):
    X, Y = _worker["data"]
    fits = (
        _worker["GLM"](Y[i], X[i] if X.ndim == 3 else X, _worker["family"]).fit() for i in models
    )
    return [(fit.params, fit.bse) for fit in fits]


def statsmodels_loop(work, X, Y, dtype, stack):
    """One process a core, each started and holding the data before the clock starts."""
    context = multiprocessing.get_context("spawn")
    pool = stack.enter_context(
        ProcessPoolExecutor(CORES, context, _start_worker, (work, context.Barrier(CORES)))
    )
    list(pool.map(_fit_some, [[0]] * CORES))

    def call():
        parts = pool.map(_fit_some, np.array_split(np.arange(work.models), 8 * CORES))
        return np.moveaxis(np.array([pair for part in parts for pair in part]), 1, 0)

    return call


_EDGER = """
suppressMessages(library(edgeR))
a <- commandArgs(TRUE); size <- as.integer(a[2:5]); path <- function(f) file.path(a[1], f)
X <- matrix(readBin(path("X"), "double", size[2] * size[3]), size[2], byrow = TRUE)
Y <- matrix(readBin(path("Y"), "double", size[1] * size[2]), size[1], byrow = TRUE)
parts <- lapply(parallel::splitIndices(size[1], size[4]), function(i) Y[i, , drop = FALSE])
one <- function(y) mglmLevenberg(y, X, dispersion = as.numeric(a[6]))$coefficients
time <- system.time(coef <- do.call(rbind, parallel::mclapply(parts, one, mc.cores = size[4])))
writeBin(c(t(coef)), path("coef")); cat(time[["elapsed"]])
"""


def edger(work, X, Y, dtype, stack):
    """Timed inside R, so the call returns its own seconds too."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    X.tofile(folder / "X")
    Y.tofile(folder / "Y")
    (folder / "fit.R").write_text(_EDGER)
    arguments = [folder, work.models, work.rows, work.columns, CORES, ALPHA * (work.family == "NB")]

    def call():
        command = ["Rscript", folder / "fit.R", *map(str, arguments)]
        seconds = subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
        return np.fromfile(folder / "coef").reshape(work.models, -1), None, float(seconds)

    return call


def available(work):
    """The contenders that are installed and can fit this workload, by name. Ours comes first."""
    found = {"jaxglm fit_many": fit_many, "jaxglm jit(vmap(fit))": vmap_of_fit}
    if importlib.util.find_spec("statsmodels") and importlib.util.find_spec("threadpoolctl"):
        found["statsmodels loop"] = statsmodels_loop
    if importlib.util.find_spec("glmax") and work.family != "NB":
        found["glmax under vmap"] = glmax_vmap
    if shutil.which("Rscript") and work.family != "logistic":
        check = subprocess.run(["Rscript", "-e", "library(edgeR)"], capture_output=True)
        if check.returncode == 0:
            found["edgeR mglmLevenberg"] = edger
    return found
