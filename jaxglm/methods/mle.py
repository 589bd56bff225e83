"""`mle`: one distribution for independent samples."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.estimation.status import Status
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import LINKS, AbstractLink, NaturalLink
from jaxglm.families.scalar import FamilyLikelihood
from jaxglm.fit import fit_problem
from jaxglm.numerics.compiling import filter_jit
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.numerics.products import dot
from jaxglm.runtime.arguments import resolve
from jaxglm.runtime.arrays import as_numbers


class MLE(eqx.Module):
    """A maximum-likelihood estimate. For a family of one statistic, each field is a number."""

    theta: Float[Array, "*k"]
    cov: Float[Array, "*k k"]
    """(n ∇²A)⁻¹, at φ = 1. NaN unless the status is `CONVERGED`."""
    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED.value


def mle(
    family: AbstractFamily,
    samples: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> MLE:
    """The θ at which ∇A(θ) is the samples' mean of T. It has the statuses of `fit`.

    It is solved in the parameters of the family's default link, in which a normal far from 0
    loses no digits. For a `Likelihood`, θ is its η. `weights` counts a sample more or less
    than once.

        theta = jg.mle(jg.Beta(), proportions).theta
    """
    y = as_numbers("samples", samples)
    if not (y.ndim and len(y)):
        raise ValueError(f"samples must have at least one row; got shape {y.shape}.")
    link = None if getattr(family, "is_self_contained", False) else LINKS["canonical"]
    intercept = np.ones((len(y), 1), bool)
    problem = resolve(intercept, y, family, link=link, weights=weights, dispersion=1.0)
    fit = fit_problem(problem, dtype)
    theta, cov = _to_natural(fit.family, fit.link, fit.coef, fit.cov, fit.converged)
    return MLE(theta, cov, fit.log_likelihood, fit.status)


@numpy_in_numpy_out
@filter_jit
def _to_natural(
    family: AbstractFamily, link: AbstractLink, coef: Array, cov: Array, ok: Array
) -> tuple[Array, Array]:
    def theta(eta: Array) -> Array:
        if isinstance(link, NaturalLink):
            return link.natural(eta)
        likelihood = family.likelihood(link, None, eta.dtype)
        assert isinstance(likelihood, FamilyLikelihood)
        return likelihood.natural(likelihood.mean(eta))

    eta = jnp.where(ok, coef[0], 0.5)
    J = jnp.atleast_2d(jax.jacfwd(theta)(eta))
    cov = dot(J, dot(jnp.where(ok, cov, 0), J.T)).reshape(2 * eta.shape)
    failed = jax.lax.stop_gradient(theta(coef[0]))
    return jnp.where(ok, theta(eta), failed), jnp.where(ok, cov, jnp.nan)
