"""The result of a fit."""

import operator
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.api.arrays import as_numbers
from jaxglm.families.base import Family
from jaxglm.inference.tails import critical_value, log_two_sided
from jaxglm.links import AbstractLink
from jaxglm.models.problem import Estimates, Problem
from jaxglm.models.status import Status
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import numpy_in_numpy_out, permissive
from jaxglm.numerics.products import dot


class Fit(eqx.Module):
    """One fitted model, or a batch of them with the models on the first axis of every array.

    It holds NumPy arrays if it came from host data, and JAX arrays otherwise. A quantity that does
    not exist is NaN. A batch has `len`, iteration and indexing: `fits[3]`, `fits[fits.converged]`.
    """

    coef: Float[Array, "*models p"]
    cov: Float[Array, "*models p p"] | None
    """The covariance of `coef`: φ (expected information + any penalty)⁻¹."""
    stderr: Float[Array, "*models p"]
    dispersion: Float[Array, "*models"]
    deviance: Float[Array, "*models"]
    log_likelihood: Float[Array, "*models"]
    aic: Float[Array, "*models"]
    df_model: Float[Array, "*models"]
    """The rank of the design; under a penalty, the effective degrees of freedom."""
    df_resid: Float[Array, "*models"]
    df_dispersion: Float[Array, "*models"]
    """The degrees of freedom of an estimated dispersion and of t tests. It is `df_resid`, except
    that a `SEPARATED` fit counts only the remaining rows and their rank."""
    aliased: Bool[Array, "*models p"]
    """The columns that depend on those before them. Their coefficients are 0."""
    diverging: Bool[Array, "*models p"]
    """The coefficients of a `SEPARATED` fit that have no finite estimate."""
    iterations: Int[Array, "*models"]
    status: Int[Array, "*models"]
    """The value of a `Status`."""
    _parts: Packed[tuple[Family, AbstractLink]] = eqx.field(repr=False)
    _uses_t: bool = eqx.field(static=True, repr=False)

    @staticmethod
    def of(estimates: Estimates, problem: Problem) -> "Fit":
        return Fit(
            *estimates,
            Packed.of((problem.family, problem.link)),
            isinstance(problem.dispersion, str),
        )

    @property
    def family(self) -> Family:
        return self._parts.unpack()[0]

    @property
    def link(self) -> AbstractLink:
        return self._parts.unpack()[1]

    @property
    def converged(self) -> Bool[Array, "*models"]:
        """Whether the status is `CONVERGED`."""
        return self.status == Status.CONVERGED.value

    @property
    def message(self) -> str:
        """What the status means and what to do about it; for a batch, a count by status."""
        if self.status.ndim == 0:
            status = Status(int(self.status))
            named = (
                f" Diverging columns: {np.flatnonzero(self.diverging).tolist()}."
                if status == Status.SEPARATED
                else ""
            )
            return f"{status.name}.{named} {status.message}"
        counts = zip(Status, np.bincount(np.ravel(self.status), minlength=len(Status)), strict=True)
        return "\n".join(
            f"{count} {status.name}. {status.message}" for status, count in counts if count
        )

    @property
    def log_pvalues(self) -> Float[Array, "*models p"]:
        """The natural logarithms of `pvalues`, which do not underflow."""
        return _log_pvalues(self.coef, self.stderr, self._test_df)

    @property
    def pvalues(self) -> Float[Array, "*models p"]:
        """Two-sided tests that a coefficient is 0: t if the dispersion was estimated, else z."""
        log = self.log_pvalues
        return jnp.exp(log) if isinstance(log, jax.Array) else np.exp(log)

    @property
    def _test_df(self) -> Float[Array, "*models 1"] | None:
        return self.df_dispersion[..., None] if self._uses_t else None

    def conf_int(self, level: float = 0.95) -> Float[Array, "*models p 2"]:
        """Wald intervals, from the same distribution as `pvalues`."""
        if not isinstance(level, jax.core.Tracer) and not (np.ndim(level) == 0 and 0 < level < 1):
            raise ValueError(
                f"level must be one number between 0 and 1, such as 0.95; got {level!r}."
            )
        return _intervals(self.coef, self.stderr, self._test_df, 1 - level)

    def linear_predictor(
        self, X: ArrayLike, offset: ArrayLike | None = None
    ) -> Float[Array, "*models n"]:
        """η = X β + offset. For a batch, each of X and offset is shared or has the models' axis."""
        return self._predict(X, offset, False)

    def predict(self, X: ArrayLike, offset: ArrayLike | None = None) -> Float[Array, "*models n"]:
        """The mean at each row of X, which is (n, p). No offset means an offset of 0."""
        return self._predict(X, offset, True)

    def _predict(self, X: Any, offset: Any, as_mean: bool) -> Array:
        X, (*models, p) = as_numbers("X", X), self.coef.shape
        if X.ndim < 2 or X.shape[-1] != p or list(X.shape[:-2]) not in ([], models):
            either = f" or {(*models, 'rows', p)}" if models else ""
            raise ValueError(
                f"X must have shape ('rows', {p}){either}; got {X.shape}.".replace("'", "")
            )
        if offset is not None:
            offset, n = as_numbers("offset", offset), X.shape[-2]
            if offset.shape not in ((n,), (*models, n)):
                raise ValueError(
                    f"offset must have one value for each of X's {n} rows; "
                    f"got shape {offset.shape}."
                )
        return _predict(self.coef, X, offset, self._parts if as_mean else None)

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)

    def __len__(self) -> int:
        if self.status.ndim == 0:
            raise TypeError("This Fit is one model, not a batch.")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Fit":
        models = len(self)
        if isinstance(index, tuple) and len(index) > self.status.ndim:
            raise IndexError("A Fit is indexed by model alone.")
        # JAX would clamp an index that is out of range, and refuses a list.
        if isinstance(index, int | np.integer) and not -models <= operator.index(index) < models:
            raise IndexError(f"Model {index} is out of range for a batch of {models}.")
        index = np.asarray(index, None if index else int) if isinstance(index, list) else index
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))


@numpy_in_numpy_out
@jax.jit
@permissive()
def _log_pvalues(coef: Array, stderr: Array, df: Array | None) -> Array:
    good = stderr > 0
    statistic = jnp.where(good, coef, 0) / jnp.where(good, stderr, 1)
    return log_two_sided(jnp.where(good, statistic, jax.lax.stop_gradient(coef / stderr)), df)


@numpy_in_numpy_out
@jax.jit
@permissive()
def _intervals(coef: Array, stderr: Array, df: Array | None, tail: Array) -> Array:
    known = ~jnp.isnan(stderr)
    critical = critical_value(jnp.asarray(tail, coef.dtype), df)
    half = jnp.where(known, critical, 0) * jnp.where(known, stderr, 0)
    return jnp.where(known[..., None], jnp.stack([coef - half, coef + half], axis=-1), jnp.nan)


@numpy_in_numpy_out
@jax.jit
@permissive()
def _predict(
    coef: Array, X: Array, offset: Array | None, parts: Packed[tuple[Family, AbstractLink]] | None
) -> Array:
    eta = dot(coef, X.T) if X.ndim == 2 else dot(X, coef[..., None])[..., 0]
    eta = eta if offset is None else eta + offset
    if parts is None:
        return eta

    def means(parts: Packed[tuple[Family, AbstractLink]], eta: Array) -> Array:
        family, link = parts.unpack()
        forms = family.forms(eta.dtype)
        return jax.vmap(lambda eta: forms.row_mean(eta, link))(eta)

    for _ in coef.shape[:-1]:
        means = jax.vmap(means)
    return means(parts, eta)
