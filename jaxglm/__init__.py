"""Generalized linear models in JAX: thousands at once, from a log-partition function alone."""

import importlib
from typing import Any

from jaxglm import exporting, nn, special, stored
from jaxglm.estimation.status import Status
from jaxglm.families.base import Family
from jaxglm.families.categorical import Multinomial
from jaxglm.families.continuous import Exponential, Gamma, InverseGaussian, Normal, Tweedie
from jaxglm.families.discrete import Bernoulli, Binomial, NegativeBinomial, Poisson
from jaxglm.families.distributional import (
    Beta,
    Dirichlet,
    GammaShapeRate,
    NormalMeanVariance,
    VonMises,
)
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import Link
from jaxglm.families.multivariate_normal import MultivariateNormal
from jaxglm.families.ordinal import Ordinal
from jaxglm.families.quasi import Quasi
from jaxglm.families.zeros import Hurdle, ZeroInflated
from jaxglm.fit import fit, fit_many
from jaxglm.frames.formula import glm
from jaxglm.inference.hypotheses import Test
from jaxglm.methods.blocks import fit_blocks, scan_blocks
from jaxglm.methods.bootstrap import Bootstrap, bootstrap
from jaxglm.methods.check import FamilyReport, check_family
from jaxglm.methods.comparisons import lr_test
from jaxglm.methods.diagnostics import (
    alpha_stderr,
    firth_test,
    influence,
    overdispersion_test,
    profile_interval,
    residuals,
    score_test,
)
from jaxglm.methods.gee.api import gee
from jaxglm.methods.gls import gls
from jaxglm.methods.maxent.api import MaxEnt, maxent
from jaxglm.methods.mle import MLE, mle
from jaxglm.methods.moderation import moderate
from jaxglm.methods.paths.api import CrossValidation, Path, cross_validate, path
from jaxglm.methods.scan.api import Scan, scan
from jaxglm.numerics.disk_cache import clear_cache
from jaxglm.penalties.base import Penalty
from jaxglm.penalties.elastic_net import ElasticNet
from jaxglm.penalties.firth import Firth
from jaxglm.penalties.group_lasso import GroupLasso
from jaxglm.penalties.ridge import Ridge
from jaxglm.result import Fit
from jaxglm.runtime.failures import FitWarning
from jaxglm.runtime.hypotheses import adjust_pvalues
from jaxglm.solvers.first_order import Optax
from jaxglm.solvers.newton import IRLS, Newton
from jaxglm.special import log_expm1

__all__ = [
    "IRLS",
    "MLE",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Bootstrap",
    "CrossValidation",
    "Dirichlet",
    "ElasticNet",
    "Exponential",
    "Family",
    "FamilyReport",
    "Firth",
    "Fit",
    "FitWarning",
    "Gamma",
    "GammaShapeRate",
    "GroupLasso",
    "Hurdle",
    "InverseGaussian",
    "Likelihood",
    "Link",
    "MaxEnt",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Newton",
    "Normal",
    "NormalMeanVariance",
    "Optax",
    "Ordinal",
    "Path",
    "Penalty",
    "Poisson",
    "Quasi",
    "Ridge",
    "Scan",
    "Status",
    "Test",
    "Tweedie",
    "VonMises",
    "ZeroInflated",
    "adjust_pvalues",
    "alpha_stderr",
    "bootstrap",
    "check_family",
    "clear_cache",
    "cross_validate",
    "firth_test",
    "fit",
    "fit_blocks",
    "fit_many",
    "gee",
    "glm",
    "gls",
    "influence",
    "log_expm1",
    "lr_test",
    "maxent",
    "mle",
    "moderate",
    "nn",
    "overdispersion_test",
    "path",
    "profile_interval",
    "residuals",
    "scan",
    "scan_blocks",
    "score_test",
    "special",
]

_restore = stored.restore  # every pickle calls it by this name
_public = {name: globals()[name] for name in __all__}
stored.register_classes(_public | {"nn.GLMHead": nn.GLMHead, "nn.GLMLayer": nn.GLMLayer})
stored.serve_format_1(_public)
exporting.register_for_export()

# These need pandas, matplotlib or scikit-learn, and are imported when first used.
_ON_USE = {
    "Model": "models",
    "Models": "models",
    "plots": "plots",
    "GLMClassifier": "estimators",
    "GLMRegressor": "estimators",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module 'jaxglm' has no attribute {name!r}")
    module = importlib.import_module(f"jaxglm.frames.{_ON_USE[name]}")
    return module if name == "plots" else getattr(module, name)
