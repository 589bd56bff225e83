"""`bootstrap`: refits to resampled rows or clusters, as frequencies."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxglm.estimation.status import Status
from jaxglm.families.abstract import AbstractFamily
from jaxglm.fit import fit, fit_batch, fit_problem
from jaxglm.inference.report import Estimates
from jaxglm.numerics.precision import holds_tracer, numpy_in_numpy_out
from jaxglm.result import Fit
from jaxglm.runtime.arguments import resolve
from jaxglm.runtime.arrays import as_codes, concrete, generator, tail_of
from jaxglm.runtime.axes import resolve_batch
from jaxglm.runtime.failures import warn_user
from jaxglm.runtime.sources import Source


class Bootstrap(eqx.Module):
    """A fit, and a batch of refits. The summaries skip what a refit does not determine."""

    fit: Fit
    fits: Fit

    def __len__(self) -> int:
        return len(self.fits)

    @property
    def coef(self) -> Float[Array, "replicates p"]:
        """Each refit's coefficients: infinite where they diverge, and NaN where there are none."""
        return self.fit._shaped(self._flat)

    @property
    def _flat(self) -> Array:
        return _draws(self.fits._estimates(), self.fit._whole("aliased"))

    @property
    def stderr(self) -> Float[Array, " p"]:
        """The standard deviation of `coef`; infinite if any refit diverges in it."""
        return self.fit._shaped(_spread(self._flat))

    def conf_int(self, level: float = 0.95) -> Float[Array, "p 2"]:
        """Percentile intervals."""
        return self.fit._intervals(*_percentiles(self._flat, tail_of(level)))


@numpy_in_numpy_out
def _draws(refits: Estimates, absent: Bool[Array, " p"]) -> Float[Array, "replicates p"]:
    """`absent` marks the columns that are aliased in the whole data."""
    coef, aliased, diverging = refits.coef, refits.aliased, refits.diverging
    # Where a refit has lost a column, the coefficients that stand in for it change their meaning.
    usable = refits.status <= Status.BOUNDARY
    lost = jnp.any(aliased & ~absent, axis=1)
    along = refits.undetermined.aliasing != 0  # nowhere, if the directions are not on record
    changed = lost[:, None] & (jnp.any(along, axis=1) | ~jnp.any(along, axis=(1, 2))[:, None])
    coef = jnp.where(diverging, jnp.where(coef > 0, jnp.inf, -jnp.inf), coef)
    return jnp.where(usable[:, None] & ~changed & ~aliased, coef, jnp.nan)


@numpy_in_numpy_out
def _spread(draws: Array) -> Array:
    finite = jnp.isfinite(draws)
    spread = jnp.std(jnp.where(finite, draws, 0), axis=0, ddof=1, where=finite)
    return jnp.where(jnp.any(jnp.isinf(draws), axis=0), jnp.inf, spread)


@numpy_in_numpy_out
def _percentiles(draws: Array, tail: Array) -> Array:
    vast = jnp.finfo(draws.dtype).max / 4
    levels = jnp.array([tail / 2, 1 - tail / 2], draws.dtype)
    ends = jnp.nanquantile(jnp.clip(draws, -vast, vast), levels, axis=0)
    return jnp.where(jnp.abs(ends) > vast**0.5, jnp.sign(ends) * jnp.inf, ends)


class _Resamples:
    """Each replicate's frequencies, drawn when they are asked for, from its own seed."""

    dtype = np.dtype("float32")

    def __init__(
        self,
        replicates: int,
        key: PRNGKeyArray | int,
        frequency: np.ndarray,
        units: np.ndarray | None,
    ):
        self.shape, self.key = (replicates, len(frequency)), key
        self.frequency, self.units = frequency, units

    def _draw(self, replicate: int) -> np.ndarray:
        rng, f = generator(self.key, replicate), self.frequency
        if self.units is not None:
            count = self.units.max() + 1
            return f * np.bincount(rng.integers(count, size=count), minlength=count)[self.units]
        if f.max() == 1:
            rows = np.flatnonzero(f)
            return np.bincount(rng.choice(rows, len(rows)), minlength=len(f))
        return rng.multinomial(int(f.sum()), f / f.sum())

    def __getitem__(self, index: slice) -> np.ndarray:
        return np.array([self._draw(k) for k in range(self.shape[0])[index]], self.dtype)


def bootstrap(
    X: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    family: AbstractFamily,
    *,
    replicates: int = 1000,
    cluster: ArrayLike | None = None,
    key: PRNGKeyArray | int = 0,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: PyTree,
) -> Bootstrap:
    """Refit to rows drawn with replacement, or with `cluster` to whole clusters of them.

        low, high = jg.bootstrap(X, y, jg.Poisson(), cluster=clinic).conf_int().T

    `key` is a seed or a JAX key. The other options are those of `fit`. The weights, frequencies,
    clusters and key decide the draws, so they cannot be traced.
    """
    if not (isinstance(replicates, int | np.integer) and replicates > 1):
        raise ValueError(f"replicates must be a whole number of at least 2; got {replicates!r}.")
    if unknown := options.keys() - (fit.__kwdefaults__ or {}).keys():
        raise TypeError(f"bootstrap has no option {min(unknown)!r}.")
    if holds_tracer((key, cluster, options.get("weights"), options.get("frequency"))):
        raise ValueError(
            "key, cluster, weights and frequency decide the draws, so they cannot be traced."
        )
    dtype, devices = options.pop("dtype", None), options.pop("devices", None)
    problem = resolve(X, y, family, cluster=cluster, **options)
    if problem.ways is not None:
        raise ValueError("The bootstrap resamples the clusters of one clustering, not of two.")
    whole = fit_problem(problem, dtype)

    n, weights, given = len(problem.X), concrete(problem.weights), concrete(problem.frequency)
    frequency = (np.ones(n) if given is None else given) * (1 if weights is None else weights != 0)
    frequency, units = np.nan_to_num(frequency), None
    if cluster is not None:
        units = np.maximum(as_codes("cluster", np.where(frequency > 0, problem.cluster, np.nan)), 0)  # pyright: ignore
    elif np.any(frequency % 1):
        raise ValueError(
            "Rows are resampled one copy at a time, so frequency must be whole numbers."
        )
    resamples = _Resamples(replicates, key, frequency, units)
    options["frequency"] = Source("frequency", resamples, thread_safe=True)
    options["cov"] = options.get("cov") if cluster is None else None
    shared = {"y": None, "family": None, "link": None, "penalty": None}
    batch = resolve_batch(X, y, problem.family, shared, **options)
    refits = fit_batch(batch, dtype, chunk_size, progress, warn=False, devices=devices)
    result = Bootstrap(whole, refits)
    if (draws := concrete(result._flat)) is not None:
        missing = np.isnan(draws) & ~np.asarray(whole._whole("aliased"))
        if gone := int(missing.any(axis=1).sum()):
            warn_user(
                f"{gone} of {replicates} refits failed or lost a column. They are left out for the "
                "coefficients that they do not determine."
            )
    return result
