"""The covariance that a fit was asked for, where that is not the expected information's inverse."""

from typing import Any, Literal, get_args

import jax.numpy as jnp

from jaxglm.inference.estimability import generic
from jaxglm.inference.sandwich import by_cluster, leverages
from jaxglm.models.measures import Measures
from jaxglm.models.shape import covariance_slope
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.objective import Coefficients, Objective

Covariance = Literal["expected", "observed", "HC0", "HC1", "HC2", "HC3", "cluster"]
KINDS = get_args(Covariance)


def with_covariance(model: Any, objective: Objective, x: Coefficients, found: Measures) -> Measures:
    """`found`, with `covariance` in the objective's basis. `model` is of either kind."""
    problem, bread = model.problem, found.inverse
    kind = problem.cov
    if problem.shape == "cox_reid" and kind == "expected" and bread is not None:
        return found._replace(slope=covariance_slope(model, objective, x, bread))
    if (
        kind in ("expected", None)
        or problem.working is not None
        or bread is None
        or objective.sparsity
    ):
        return found
    _, score, w = model.terms_at(model.predictors(objective.linear(x)), kind != "observed")
    if kind == "observed":
        if found.covariance is not None:
            return found
        inverse, accurate = objective.inverse(w, True)
        return found._replace(covariance=inverse, unknown=~accurate)

    if kind == "cluster":
        covariance, count = by_cluster(
            bread, objective.row_gradients(score), problem.cluster, model.used
        )
        factor = (count / jnp.maximum(count - 1, 1)).astype(x.dtype)
        return found._replace(covariance=covariance * factor, scaling="none", unknown=count < 2)

    # A row's score holds all its copies, each of which is an observation of its own.
    share, unseen = 1 / jnp.where(model.used, model.frequency, 1), None
    if kind in ("HC2", "HC3"):
        Qt = objective.row_gradients(jnp.ones_like(w))
        free = 1 - leverages(Qt, bread, w * share)
        # A row that is fitted exactly, whatever its y, says nothing of the variance that it adds.
        exact = free < epsilon(x) ** 0.6
        moves = jnp.where(exact, w, 0) * generic(len(w), x.dtype)
        unseen = dot(dot(moves, Qt.T), bread)
        share /= jnp.where(exact, 1, free) ** (int(kind[2]) - 1)
    squares = share * (score**2 if score.ndim == 1 else score * score[:, None])
    covariance = dot(bread, dot(objective.gram(objective.basis.Qt, squares), bread))
    return found._replace(
        covariance=covariance, scaling="df" if kind == "HC1" else "none", unseen=unseen
    )
