"""Generalized linear models in JAX: thousands at once, from a log-partition function alone."""

from jaxglm import nn, special
from jaxglm.api.check import FamilyReport, check_family
from jaxglm.api.correlated import gee, gls
from jaxglm.api.failures import FitWarning
from jaxglm.api.hypotheses import Test, adjust_pvalues
from jaxglm.api.maxent import MaxEnt, maxent
from jaxglm.api.mle import MLE, mle
from jaxglm.api.result import Fit
from jaxglm.api.single import fit
from jaxglm.batch.diagnostics import overdispersion_test
from jaxglm.batch.many import fit_many
from jaxglm.families.base import Family
from jaxglm.families.categorical import Multinomial
from jaxglm.families.continuous import Exponential, Gamma, InverseGaussian, Normal, Tweedie
from jaxglm.families.discrete import Bernoulli, Binomial, NegativeBinomial, Poisson
from jaxglm.families.quasi import Quasi
from jaxglm.families.vectors import (
    Beta,
    Dirichlet,
    GammaShapeRate,
    MultivariateNormal,
    NormalMeanVariance,
    VonMises,
)
from jaxglm.links import Link
from jaxglm.models.penalties import Ridge
from jaxglm.models.status import Status
from jaxglm.solvers.first_order import Optax
from jaxglm.solvers.newton import IRLS, Newton
from jaxglm.special import log_expm1

__all__ = [
    "IRLS",
    "MLE",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Dirichlet",
    "Exponential",
    "Family",
    "FamilyReport",
    "Fit",
    "FitWarning",
    "Gamma",
    "GammaShapeRate",
    "InverseGaussian",
    "Link",
    "MaxEnt",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Newton",
    "Normal",
    "NormalMeanVariance",
    "Optax",
    "Poisson",
    "Quasi",
    "Ridge",
    "Status",
    "Test",
    "Tweedie",
    "VonMises",
    "adjust_pvalues",
    "check_family",
    "fit",
    "fit_many",
    "gee",
    "gls",
    "log_expm1",
    "maxent",
    "mle",
    "nn",
    "overdispersion_test",
    "special",
]
