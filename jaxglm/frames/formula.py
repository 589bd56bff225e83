"""`glm`: a model from a formula and a data frame."""

import dataclasses
import inspect
import warnings
from collections import ChainMap
from typing import TYPE_CHECKING, Any, Literal

from jax.typing import ArrayLike, DTypeLike

from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.inference.covariance import Covariance
from jaxglm.penalties.shrinkage import Penalty, Shrinkage
from jaxglm.runtime.arguments import resolve_link
from jaxglm.runtime.failures import FitWarning
from jaxglm.solvers.objective import AbstractSolver

if TYPE_CHECKING:
    from jaxglm.frames.model import Model, Models

Column = str | ArrayLike | None


def glm(
    formula: str,
    data: Any,
    family: Family,
    *,
    link: str | AbstractLink | None = None,
    offset: Column = None,
    exposure: Column = None,
    weights: Column = None,
    frequency: Column = None,
    trials: Column = None,
    cluster: Column = None,
    groups: Column = None,
    time: Column = None,
    correlation: Literal["independence", "exchangeable", "ar1", "unstructured"] | None = None,
    responses: Any = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance = "expected",
    penalty: Penalty | None = None,
    standardize: bool = False,
    folds: int | Column = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    max_columns: int = 1000,
) -> "Model | Models":
    """Fit a formula to a pandas, polars or Arrow frame, less the rows with a gap in a column used.

        model = jg.glm("claims ~ age + C(region)", df, jg.Poisson(), exposure="years")
        print(model.summary())

    Args:
        formula: in formulaic's syntax. For a vector family, `y ~ x | z` gives each predictor its
            own terms. `successes + failures ~ x` is one Binomial response.
        exposure: its logarithm is added to the offset.
        trials: a Binomial's. The response is then a count of successes, or a proportion.
        groups: makes the model a GEE, with `correlation` and `time` as in `gee`.
        responses: for many responses against one right side: a list of columns, or a frame with
            the same rows as `data`. Several terms left of the ~ do the same.
        standardize: whether the penalty acts as if each column had a standard deviation of 1.
            Coefficients stay in the units of the data.
        folds: for a penalty whose strength is None, the folds that choose it: how many (5 by
            default), or a label for each row. The model's `cv` is then the `CrossValidation`.
        max_columns: the most that one term may expand to.

    The other arguments are those of `fit`. One with a value for each row may name a column.
    """
    options = {k: v for k, v in locals().items() if k not in _STRUCTURE}
    # These import pandas, which `import jaxglm` does not.
    from jaxglm.frames.model import Model, Models
    from jaxglm.frames.study import Study

    resolve_link(family, link)
    if cov is None:
        raise ValueError("A model from a formula reports its errors, so cov cannot be None.")
    if groups is None and (correlation is not None or time is not None):
        raise ValueError("correlation and time are for a GEE: give groups too.")
    unsuited = ("frequency", "cluster", "dispersion", "penalty")
    if groups is not None and any(options[k] is not None for k in unsuited):
        raise ValueError(f"A GEE takes no {', '.join(unsuited)}.")
    options |= _penalty_options(penalty, standardize, folds)
    caller: Any = inspect.currentframe()
    scope = ChainMap(caller.f_back.f_locals, caller.f_back.f_globals)
    study = Study.of(formula, data, family, responses, scope, max_columns, options)
    validated = study.cross_validate() if options["fold_count"] is not None else None
    if validated is not None:
        study = study.at_strength(validated.best_strength)
    model = (Models if study.many else Model)(study, study.fit(), validated)
    if not model.fit.converged.all():
        warnings.warn(f"The fit ended {model.message}", FitWarning, stacklevel=2)
    return model


_STRUCTURE = ("formula", "data", "family", "responses", "max_columns", "standardize")


def _penalty_options(penalty: Penalty | None, standardize: bool, folds: Any) -> dict[str, Any]:
    if standardize:
        if not isinstance(penalty, Shrinkage):
            raise ValueError("standardize is for a Ridge or an ElasticNet penalty.")
        penalty = dataclasses.replace(penalty, standardize=True)
    if not (isinstance(penalty, Shrinkage) and penalty.strength is None):
        if folds is not None:
            raise ValueError("folds chooses a strength: give a penalty such as ElasticNet(None).")
        return {"penalty": penalty, "fold_count": None}
    counted = folds is None or isinstance(folds, int)
    count = 5 if folds is None else folds if counted else 0
    return {"penalty": penalty, "fold_count": count, "folds": None if counted else folds}
