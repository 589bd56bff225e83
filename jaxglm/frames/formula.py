"""`glm`: a model from a formula and a data frame."""

import dataclasses
import sys
from collections import ChainMap
from typing import TYPE_CHECKING, Literal

from jax.typing import ArrayLike, DTypeLike

from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.inference.covariance import Covariance
from jaxglm.penalties.base import Penalty
from jaxglm.runtime.arguments import resolve_link
from jaxglm.runtime.failures import warn_user
from jaxglm.solvers.base import AbstractSolver

if TYPE_CHECKING:
    from jaxglm.frames.models import Model, Models

Column = str | ArrayLike | None


def glm(
    formula: str,
    data: object,
    family: AbstractFamily,
    *,
    link: str | AbstractLink | None = None,
    offset: Column = None,
    exposure: Column = None,
    weights: Column = None,
    frequency: Column = None,
    trials: Column = None,
    cluster: Column | list[str] | tuple[Column, Column] = None,
    groups: Column = None,
    time: Column = None,
    correlation: Literal["independence", "exchangeable", "ar1", "unstructured"] | None = None,
    responses: object = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance = "expected",
    penalty: Penalty | None = None,
    standardize: bool = False,
    folds: int | Column = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    max_columns: int | None = None,
) -> "Model | Models":
    """Fit a formula to a pandas, polars or Arrow frame. Rows with a missing value are dropped.

        model = jg.glm("claims ~ age + C(region)", df, jg.Poisson(), exposure="years")
        print(model.summary())

    Args:
        formula: in formulaic's syntax. For a vector family, `y ~ x | z` gives each predictor its
            own terms. `successes + failures ~ x` is one Binomial response.
        exposure: its logarithm is added to the offset.
        trials: a Binomial's. The response is then a count of successes, or a proportion.
        cluster: ids, or a pair of columns for two-way clusters.
        groups: makes the model a GEE, with `correlation` and `time` as in `gee`.
        responses: for many responses against one right side: a list of columns, or a frame with
            the same rows as `data`. Several terms left of the ~ do the same.
        standardize: whether the penalty acts as if each column had a standard deviation of 1.
            Coefficients stay in the units of the data.
        folds: for a penalty whose strength is None, the folds that choose it: how many (5 by
            default), or a label for each row. The model's `cv` is then the `CrossValidation`.
        max_columns: the most that one term may expand to. By default it is a twentieth of the
            rows, between 1,000 and 5,000.

    The other arguments are those of `fit`. One with a value for each row may name a column.
    """
    # These import pandas, which `import jaxglm` does not.
    from jaxglm.frames.model_frame import ModelFrame
    from jaxglm.frames.models import Model, Models
    from jaxglm.frames.specification import Specification

    resolve_link(family, link)
    if cov is None:
        raise ValueError("A model from a formula reports standard errors, so cov cannot be None.")
    if groups is None and (correlation is not None or time is not None):
        raise ValueError("correlation and time are for a GEE: give groups too.")
    if groups is not None and any(a is not None for a in (frequency, cluster, dispersion, penalty)):
        raise ValueError("A GEE takes no frequency, cluster, dispersion, penalty.")
    if standardize:
        if penalty is None or not hasattr(penalty, "standardize"):
            raise ValueError("standardize is for a Ridge or an ElasticNet penalty.")
        penalty = dataclasses.replace(penalty, standardize=True)
    fold_count = None
    if getattr(penalty, "strength", 0) is None:
        folds = 5 if folds is None else folds
        fold_count, folds = (folds, None) if isinstance(folds, int) else (0, folds)
    elif folds is not None:
        raise ValueError("folds chooses a strength: give a penalty such as ElasticNet(None).")

    # Two ids for two rows would make no model, so a pair is of columns.
    clusters = cluster if isinstance(cluster, list | tuple) and len(cluster) == 2 else [cluster]

    caller = sys._getframe(1)
    frame = ModelFrame.of(
        formula,
        data,
        family,
        ChainMap(caller.f_locals, caller.f_globals),
        responses,
        max_columns,
        offset=offset,
        exposure=exposure,
        weights=weights,
        frequency=frequency,
        trials=trials,
        groups=groups,
        time=time,
        folds=folds,
        **dict(zip(("cluster", "second cluster"), clusters, strict=False)),
    )
    penalty = penalty and penalty.for_terms(frame.encoding.term_numbers())
    specification = Specification(
        frame, link, dispersion, cov, penalty, solver, start, dtype, correlation, fold_count
    )
    cv = None if fold_count is None else specification.cross_validate()
    if cv is not None:
        specification = specification.at_strength(cv.best_strength)
    model = (Models if frame.many else Model)(specification, specification.fit(), cv)
    if frame.many and len(failed := frame.left.columns[~model.fit.converged]):
        warn_user(
            f"{len(failed)} of {len(model.fit)} fits did not end CONVERGED, the first being that "
            f"of {failed[0]!r}; see `status`.\n{model.message}"
        )
    elif not model.fit.converged.all():
        warn_user(f"The fit ended {model.message}")
    return model
