"""Comparisons of jaxglm with itself: what bad models cost a batch, and what a gradient costs."""

import time
import warnings

import numpy as np
from contenders import our_family
from workloads import Workload


def _medians(calls, repeats):
    """Compiled times, taken in turn so that a busy moment falls on all alike."""
    times = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(seconds[1:])) for name, seconds in times.items()}


def _table(title, seconds):
    base = next(iter(seconds.values()))
    rows = (f"  {name:38}{value:9.3f} s{value / base:7.2f}x" for name, value in seconds.items())
    print(title, *rows, sep="\n", flush=True)


def bad_models(dtype, scale, repeats):
    """A batch in which one model in twenty is all zero, separated or NaN, in equal parts."""
    import jaxglm as jg

    warnings.simplefilter("ignore", jg.FitWarning)
    agree = True
    for family in ("Poisson", "logistic"):
        work = Workload(family, max(60, round(10_000 * scale)), 1_000, 10)
        X, clean = work.data()
        X[:, 1] = X[:, 1] > 0
        spoilt = clean.copy()
        spoilt[0::60] = 0
        spoilt[20::60] *= X[:, 1] == 0
        spoilt[40::60, 7] = np.nan

        def fit(Y, X=X, work=work):
            return jg.fit_many(X, Y, our_family(work), dtype=dtype, progress=False)

        seconds = _medians(
            {"clean": lambda Y=clean: fit(Y), "5% bad": lambda Y=spoilt: fit(Y)}, repeats
        )
        _table(f"\nBad models in {work}", seconds)
        others, fits = np.arange(work.models) % 20 != 0, fit(spoilt)
        change = np.abs(fits.coef - fit(clean).coef)[others].max()
        counts = {status.name: int(np.sum(fits.status == status)) for status in jg.Status}
        print(f"  {counts}; the others' coefficients changed by {change:.1e}")
        agree &= change < (1e-9 if dtype == "float64" else 1e-5)
    return agree


def gradients(dtype, scale, repeats):
    """The value and the gradient, in every design, of a sum over the fitted coefficients."""
    import jax
    import jax.numpy as jnp

    import jaxglm as jg

    jax.config.update("jax_enable_x64", dtype == "float64")
    work = Workload("Poisson", max(1, round(1_000 * scale)), 200, 16, own_designs=True)
    X, Y = (jnp.asarray(a, dtype) for a in work.data())
    steps = int(jg.fit_many(X, Y, jg.Poisson()).iterations.max())

    def implicit(X, Y):
        return jnp.sum(jg.fit_many(X, Y, jg.Poisson()).coef ** 2)

    def newton(X, y):
        # The same start, and as many steps as the slowest fit needed; no line search or checks.
        eta = jnp.log((y + y.mean()) / 2)
        for _ in range(steps + 1):
            mean = jnp.exp(eta)
            factor = jax.scipy.linalg.cho_factor((X.T * mean) @ X)
            coef = jax.scipy.linalg.cho_solve(factor, X.T @ (mean * eta + y - mean))
            eta = X @ coef
        return coef

    def unrolled(X, Y):
        with jax.default_matmul_precision("highest"):
            return jnp.sum(jax.vmap(newton)(X, Y) ** 2)

    programs = {
        "fit alone": jax.jit(implicit),
        "value and gradient": jax.jit(jax.value_and_grad(implicit)),
        "the same, of an unrolled Newton loop": jax.jit(jax.value_and_grad(unrolled)),
    }
    calls = {name: lambda f=f: jax.block_until_ready(f(X, Y)) for name, f in programs.items()}
    _table(f"\nGradients of {work}", _medians(calls, repeats))
    ours, theirs = (call()[1] for call in list(calls.values())[1:])
    difference = float(jnp.abs(ours - theirs).max() / jnp.abs(theirs).max())
    print(f"  the gradients differ by {difference:.1e} of the largest")
    return difference < (1e-6 if dtype == "float64" else 1e-3)


STUDIES = {"bad-models": bad_models, "gradients": gradients}
