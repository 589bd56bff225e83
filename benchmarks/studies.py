"""Comparisons of jaxglm with itself: bad models, gradients, own families, growth and more."""

import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from calls import JOBS, OwnTime, factor_frame
from contenders import CORES, our_family
from own_families import conway_maxwell_job, scalar_jobs
from survey import GROUPS, survey
from workloads import Workload


def _timed(calls, repeats):
    """Each call's times and its last result. They take turns, so a busy moment falls on all."""
    times, results = {name: [] for name in calls}, {}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            time.sleep(0.1)  # for the last call's BLAS threads to stop spinning
            start = time.perf_counter()
            result = call()
            if not isinstance(result, OwnTime):
                result = OwnTime(result, time.perf_counter() - start)
            results[name] = result.result
            times[name].append(result.seconds)
    return times, results


def _medians(calls, repeats):
    """Compiled times."""
    times, _ = _timed(calls, repeats)
    return {name: float(np.median(seconds[1:])) for name, seconds in times.items()}


def beside_baseline(job, dtype, scale, repeats):
    """A job of `calls`, in its default dtype."""
    title, calls, agrees = job(scale)
    times, results = _timed(calls, repeats)
    print(f"\n{title}")
    baseline, *others = results.values()
    for name, (first, *later) in times.items():
        ratio = np.median(later) / np.median(next(iter(times.values()))[1:])
        print(f"  {name:30}first{first:7.2f} s  later{np.median(later):9.4f} s{ratio:8.2f}x")
    if not (agree := all(agrees(baseline, result) for result in others)):
        print("  DISAGREES")
    return agree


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


def own_families(dtype, scale, repeats):
    """Batches of a family that is only its log-partition function."""
    agree = True
    for title, calls in [*scalar_jobs(dtype, scale), conway_maxwell_job(dtype, scale)]:
        _table(f"\n{title}", _medians(calls, repeats))
        theirs, ours = (call() for call in calls.values())
        print(f"  the coefficients differ by {(gap := np.abs(ours - theirs).max()):.1e}")
        agree &= gap < (1e-7 if dtype == "float64" else 1e-2)
    return agree


def apart(function, *arguments):
    """A call in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _peak_gigabytes():
    status = Path("/proc/self/status")
    if status.exists():
        # Linux's `getrusage` would count the memory of the process that started this one.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def _from_disk(X, path, dtype):
    import jaxglm as jg

    Y = np.load(path, mmap_mode="r")
    jg.fit_many(X, Y[:2048], jg.Poisson(), dtype=dtype, progress=False)
    start = time.perf_counter()
    fits = jg.fit_many(X, Y, jg.Poisson(), dtype=dtype, progress=False)
    return time.perf_counter() - start, _peak_gigabytes(), fits.converged.all()


def growth(dtype, scale, repeats):
    """Time and peak memory, with the responses in a file, at ten times each size in turn."""
    print("\nPoisson from a memory map, each in a fresh process, compiled")
    agree = True
    for models, rows, columns in [
        (10, 1, 10),
        (100, 1, 10),
        (200, 1, 10),
        (10, 10, 10),
        (10, 1, 100),
    ]:
        models, rows = max(round(1000 * models * scale), 2), 1000 * rows
        rng = np.random.default_rng(0)
        X = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
        some = rng.poisson(np.exp(1 + rng.normal(0, 0.95 / columns**0.5, (500, columns)) @ X.T))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "Y.npy"
            Y = np.lib.format.open_memmap(path, "w+", float, (models, rows))
            for first in range(0, models, len(some)):
                Y[first : first + len(some)] = some[: models - first]
            Y.flush()
            seconds, peak, converged = apart(_from_disk, X, path, dtype)
        agree &= converged
        print(
            f"  {models:7,} x ({rows:6,} x {columns:3}) {Y.nbytes / 1e9:5.2f} GB source"
            f"{seconds:8.2f} s  peak {peak:.2f} GB",
            flush=True,
        )
    return agree


def _twice(kind, *sizes):
    """The seconds of a compiled call, and the process's peak memory after the first."""
    import jaxglm as jg

    if kind == "levels":
        call = partial(jg.glm, "y ~ x + a", factor_frame(*sizes), jg.Poisson())
    elif kind == "ridge":
        X = np.random.default_rng(0).normal(size=sizes)
        call = partial(jg.fit, X, X[:, 0] > 0, jg.Bernoulli(), penalty=jg.Ridge(1.0), cov=None)
    else:
        call = list(JOBS[kind](*sizes)[1].values())[-1]
    call()
    peak, start = _peak_gigabytes(), time.perf_counter()
    call()
    return time.perf_counter() - start, peak


def growth_of_calls(dtype, scale, repeats):
    """Time and peak memory at ten times the rows, levels, columns, responses or candidates."""
    print("\nCalls at ten times the size, each in a fresh process, compiled")
    for title, *job in [
        ("a factor of 200 levels, 50,000 rows", "levels", 50_000, 200),
        ("the same, 500,000 rows", "levels", 500_000, 200),
        ("the same, 2,000 levels", "levels", 500_000, 2_000),
        ("a ridge on 200 x 5,000", "ridge", 200, 5_000),
        ("the same, 50,000 columns", "ridge", 200, 50_000),
        ("a table of 20,000 responses", "many-responses", 1),
        ("the same, 200,000", "many-responses", 10),
        ("a Normal scan of 10,000 candidates", "normal-scan", 1),
        ("the same, 100,000", "normal-scan", 10),
    ]:
        seconds, peak = apart(_twice, *job)
        print(f"  {title:40}{seconds:8.2f} s  peak {peak:.2f} GB", flush=True)
    return True


def floor(dtype, scale, repeats):
    """The Poisson batch against its products and transcendental calls alone, at best rates."""
    import jax
    import jax.numpy as jnp

    import jaxglm as jg

    jax.config.update("jax_enable_x64", True)
    work = Workload("Poisson", max(2, round(10_000 * scale)), 1_000, 10)
    X, Y = work.data()
    steps = jg.fit_many(X, Y, jg.Poisson(), dtype=dtype).iterations.mean()

    def seconds_for_one(fn, shape, kind, count):
        run = jax.jit(lambda a: jax.lax.fori_loop(0, 100, lambda _, a: fn(a), a))
        a = jnp.full(shape, 1 / shape[0], kind)
        with ThreadPoolExecutor(CORES) as pool:
            call = {
                "": lambda: jax.block_until_ready(
                    list(pool.map(lambda a: run(a).block_until_ready(), [a] * CORES))
                )
            }
            return _medians(call, repeats)[""] / (100 * CORES * count)

    # For each row of each model: the start and every step take an exp, two products with X and a
    # packed Hessian in single precision. The last step's score and the statistics are in `dtype`,
    # as are the two logarithms of the deviance and the likelihood.
    counts = {"float32": np.array([(steps + 1) * 75, steps + 2])}
    counts[dtype] = counts.get(dtype, 0) + np.array([20 + 75, 4])
    total = 0
    print(f"\nThe floor of {work}, at {steps:.1f} steps a model")
    for kind, (products, calls) in counts.items():
        product = seconds_for_one(lambda a: a @ a, (256, 256), kind, 256**3)
        call = seconds_for_one(lambda a: jnp.exp(-a), (128, 256), kind, 128 * 256)
        total += Y.size * (products * product + calls * call)
        print(
            f"  {kind}: {products:.0f} multiply-adds a row at {1e-9 / product:.0f} a ns, "
            f"{calls:.0f} calls at {call * 1e9:.2f} ns"
        )
    ours = _medians({"": lambda: jg.fit_many(X, Y, jg.Poisson(), dtype=dtype)}, repeats)[""]
    print(f"  floor {total:.3f} s, fit_many {ours:.3f} s: {ours / total:.1f} times the floor")
    return True


def resident(dtype, scale, repeats):
    """Fits a second, with the data already on the device."""
    import jax
    import jax.numpy as jnp

    import jaxglm as jg

    jax.config.update("jax_enable_x64", dtype == "float64")
    copies = 1 if jax.default_backend() == "cpu" else 16
    work = Workload("Poisson", max(2, round(16_384 * scale)), 1_000, 10)
    X, Y = work.data()
    want = jg.fit_many(X, Y, jg.Poisson(), progress=False)
    X, Y = jnp.asarray(X, dtype), jnp.tile(jnp.asarray(Y, dtype), (copies, 1))
    jitted = jax.jit(lambda X, Y: jg.fit_many(X, Y, jg.Poisson()))
    calls = {
        "fit_many": lambda: jax.block_until_ready(jg.fit_many(X, Y, jg.Poisson(), progress=False)),
        "jit(fit_many)": lambda: jax.block_until_ready(jitted(X, Y)),
    }
    print(f"\n{work._replace(models=len(Y))}, resident")
    agree = True
    for name, seconds in _medians(calls, repeats).items():
        gap = np.max(
            np.abs(np.asarray(calls[name]().coef)[: work.models] - want.coef) / want.stderr
        )
        print(f"  {name:16}{seconds:9.3f} s{len(Y) / seconds:12,.0f} fits a second  {gap:.0e} se")
        agree &= gap < 0.01
    return agree


STUDIES = {
    **{name: partial(beside_baseline, job) for name, job in JOBS.items()},
    **{f"survey-{group.__name__}": partial(survey, group) for group in GROUPS},
    "bad-models": bad_models,
    "own-families": own_families,
    "gradients": gradients,
    "growth": growth,
    "growth-of-calls": growth_of_calls,
    "floor": floor,
    "resident": resident,
}
