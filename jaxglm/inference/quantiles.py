"""Quantile residuals: the normal deviates that have each response's tail probability."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.families.base import Family
from jaxglm.families.continuous import Exponential, Gamma, InverseGaussian, Normal, Tweedie
from jaxglm.families.discrete import Bernoulli, Binomial, NegativeBinomial, Poisson
from jaxglm.families.links import LINKS
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import log1mexp
from jaxglm.numerics.tails import log_beta_tails, log_gamma_tails, normal_quantile

Tails = tuple[Scalar, Scalar]
"""log P(Y ≤ y) and log P(Y > y)."""

SERVED = (
    Normal,
    Gamma,
    Exponential,
    InverseGaussian,
    Tweedie,
    Bernoulli,
    Binomial,
    Poisson,
    NegativeBinomial,
)


def _count_tails(family: Family, count: Scalar, mean: Scalar, trials: Scalar) -> Tails:
    shape, mean = jnp.maximum(count, 0) + 1, jnp.maximum(mean, 1e-30)
    upper, lower = log_gamma_tails(shape, mean)
    if isinstance(family, NegativeBinomial):
        spread = family.alpha * jnp.maximum(mean, shape) > 1e-9
        alpha = jnp.where(spread, family.alpha, 1).astype(mean.dtype)
        mixed = log_beta_tails(shape, 1 / alpha, jnp.log(alpha * mean))
        upper, lower = jnp.where(spread, mixed[0], upper), jnp.where(spread, mixed[1], lower)
    elif not isinstance(family, Poisson):
        logit = jnp.clip(jnp.log(mean) - jnp.log1p(-mean), -70, 70)
        upper, lower = log_beta_tails(shape, jnp.maximum(trials - count, 1), logit)
        upper, lower = (
            jnp.where(count < trials, upper, -np.inf),
            jnp.where(count < trials, lower, 0),
        )
    return jnp.where(count < 0, -np.inf, lower), jnp.where(count < 0, 0, upper)


def _integrated_tails(
    family: Tweedie | InverseGaussian, y: Scalar, mean: Scalar, phi: Scalar
) -> Tails:
    """By quadrature in log y, over the tail that leads away from the mean."""
    power = family.power if isinstance(family, Tweedie) else 3

    def log_density(t: Scalar) -> Scalar:
        deviance = family.row_deviance(t, mean, LINKS["identity"])
        return family.row_log_peak(t, phi) - deviance / (2 * phi)

    start = jnp.where(y > 0, y, mean)
    spread = jnp.sqrt(phi * start ** (power - 2))
    width = 1 / (1 / spread + start * jnp.abs(start - mean) / (phi * mean**power) / 4 + 0.2)
    u = jnp.linspace(-3.2, 3.2, 97, dtype=y.dtype)
    s = width * jnp.exp(u - jnp.exp(-u) + 2.5 * jax.nn.softplus(u - 2))
    log_ds = jnp.log(s * (1 + jnp.exp(-u) + 2.5 * jax.nn.sigmoid(u - 2)) * (u[1] - u[0]))
    t = start * jnp.exp(jnp.where(y > mean, s, -s))
    terms = jax.vmap(log_density)(t) + jnp.log(t) + log_ds
    tail = jax.nn.logsumexp(jnp.where(terms < np.inf, terms, -np.inf))
    atom = jnp.where(power < 2, log_density(0 * y), -np.inf)
    tail = jnp.where(y > mean, tail, jnp.where(y > 0, jnp.logaddexp(tail, atom), atom))
    other = log1mexp(jnp.minimum(tail, -1e-30))
    return jnp.where(y > mean, other, tail), jnp.where(y > mean, tail, other)


def quantile_residual(
    family: Family, y: Scalar, mean: Scalar, dispersion: Scalar, weight: Scalar, uniform: Scalar
) -> Scalar:
    """Dunn and Smyth's residual. `uniform` spreads the probability of a y that has some."""
    phi = dispersion / weight
    if isinstance(family, Normal):
        return (y - mean) / jnp.sqrt(phi)
    if isinstance(family, Gamma | Exponential):
        at = below = log_gamma_tails(1 / phi, y / (mean * phi))
    elif isinstance(family, Tweedie | InverseGaussian):
        at = _integrated_tails(family, y, mean, phi)
        below = jnp.where(y > 0, at[0], -np.inf), jnp.where(y > 0, at[1], 0)
    else:
        trials = jnp.round(weight) if isinstance(family, Binomial) else jnp.ones_like(y)
        count = jnp.round(y * trials)
        at, below = (_count_tails(family, c, mean, trials) for c in (count, count - 1))
    lower, upper = (
        jnp.logaddexp(a + jnp.log(uniform), b + jnp.log1p(-uniform))
        for a, b in zip(at, below, strict=True)
    )
    return jnp.where(lower < upper, 1, -1) * normal_quantile(jnp.minimum(lower, upper))
