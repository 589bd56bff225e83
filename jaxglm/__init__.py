"""Generalized linear models in JAX: thousands at once, from a log-partition function alone."""

from jaxglm import nn
from jaxglm.api.failures import FitWarning
from jaxglm.api.result import Fit
from jaxglm.api.single import fit
from jaxglm.batch.many import fit_many
from jaxglm.families.base import Family
from jaxglm.families.continuous import Exponential, Gamma, InverseGaussian, Normal, Tweedie
from jaxglm.families.discrete import Bernoulli, Binomial, NegativeBinomial, Poisson
from jaxglm.links import Link
from jaxglm.models.penalties import Ridge
from jaxglm.models.status import Status
from jaxglm.solvers.first_order import Optax
from jaxglm.solvers.newton import IRLS, Newton

__all__ = [
    "IRLS",
    "Bernoulli",
    "Binomial",
    "Exponential",
    "Family",
    "Fit",
    "FitWarning",
    "Gamma",
    "InverseGaussian",
    "Link",
    "NegativeBinomial",
    "Newton",
    "Normal",
    "Optax",
    "Poisson",
    "Ridge",
    "Status",
    "Tweedie",
    "fit",
    "fit_many",
    "nn",
]
