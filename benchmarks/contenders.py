"""Ours and each peer, as a user would call them.

A contender takes a workload, its data and a dtype, does what is not to be timed, and returns a
call that gives coefficients and standard errors (None if the peer has none) as NumPy arrays.
"""

import functools
import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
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
    # One thread, in the libraries that are loaded and in those that will be.
    threadpool_limits(1)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    _worker.update(work=work, data=work.data())
    ready.wait()


def _some(one, models):
    return [one(_worker["work"], *_worker["data"], i) for i in models]


def in_a_loop(one, work, count, stack):
    """A call of `one(work, *data, i)` for each i, which gives a pair of arrays.

    There is one process a core, each started and holding the data before the clock starts.
    """
    context = multiprocessing.get_context("spawn")
    pool = stack.enter_context(
        ProcessPoolExecutor(CORES, context, _start_worker, (work, context.Barrier(CORES)))
    )
    some = functools.partial(_some, one)
    list(pool.map(some, [[0]] * CORES))

    def call():
        parts = pool.map(some, np.array_split(np.arange(count), 8 * CORES))
        return np.moveaxis(np.array([pair for part in parts for pair in part]), 1, 0)

    return call


def _by_statsmodels(work, X, Y, i):
    import statsmodels.api as sm

    kind = {"Poisson": "Poisson", "logistic": "Binomial", "NB": "NegativeBinomial"}[work.family]
    family = getattr(sm.families, kind)(**{"alpha": ALPHA} if work.family == "NB" else {})
    fit = sm.GLM(Y[i], X[i] if X.ndim == 3 else X, family).fit()
    return fit.params, fit.bse


def statsmodels_loop(work, X, Y, dtype, stack):
    return in_a_loop(_by_statsmodels, work, work.models, stack)


_PRELUDE = """
a <- commandArgs(TRUE); cores <- as.integer(a[2]); path <- function(f) file.path(a[1], f)
load <- function(f) {
  shape <- readBin(path(paste0(f, ".shape")), "integer", 2)
  matrix(readBin(path(f), "double", prod(shape)), shape[1], byrow = TRUE)
}
X <- load("X"); Y <- load("Y")
parts <- lapply(parallel::splitIndices(nrow(Y), cores), function(i) Y[i, , drop = FALSE])
"""
_TIMING = """
run <- function(y) tryCatch(one(y), error = function(e) { message(e); quit(status = 1) })
time <- system.time(coef <- do.call(rbind, parallel::mclapply(parts, run, mc.cores = cores)))
writeBin(c(t(coef)), path("coef")); cat(time[["elapsed"]])
"""


def in_r(code, X, Y, stack):
    """A call of R's `one`, which `code` defines, on each core's share of the rows of Y.

    It is timed inside R, so the call returns its own seconds too.
    """
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name, array in (("X", X), ("Y", Y)):
        np.asarray(array, float).tofile(folder / name)
        np.array(array.shape, np.int32).tofile(folder / f"{name}.shape")
    (folder / "fit.R").write_text(_PRELUDE + code + _TIMING)
    cores = min(CORES, len(Y))

    def call():
        command = ["Rscript", folder / "fit.R", folder, str(cores)]
        threads = {"OPENBLAS_NUM_THREADS": str(CORES // cores)}
        seconds = subprocess.check_output(command, env=os.environ | threads)
        return np.fromfile(folder / "coef").reshape(len(Y), -1), None, float(seconds)

    return call


def edger(work, X, Y, dtype, stack):
    alpha = ALPHA * (work.family == "NB")
    code = f"one <- function(y) edgeR::mglmLevenberg(y, X, dispersion = {alpha})$coefficients"
    return in_r('invisible(loadNamespace("edgeR"))\n' + code, X, Y, stack)


def in_python(*packages):
    return all(map(importlib.util.find_spec, packages))


def in_r_library(package):
    command = ["Rscript", "-e", f"library({package})"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def available(work):
    """The contenders that are installed and can fit this workload, by name. Ours comes first."""
    found = {"jaxglm fit_many": fit_many, "jaxglm jit(vmap(fit))": vmap_of_fit}
    if in_python("statsmodels"):
        found["statsmodels loop"] = statsmodels_loop
    if work.family != "NB" and in_python("glmax"):
        found["glmax under vmap"] = glmax_vmap
    if work.family != "logistic" and in_r_library("edgeR"):
        found["edgeR mglmLevenberg"] = edger
    return found
