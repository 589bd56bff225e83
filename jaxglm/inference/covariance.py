"""The covariance that a fit was asked for, where that is not the expected information's inverse."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.estimation.alpha import covariance_slope
from jaxglm.estimation.certificate import Measures
from jaxglm.inference.clusters import from_matrices, from_products
from jaxglm.inference.estimability import generic
from jaxglm.inference.sandwich import leverages
from jaxglm.numerics.products import dot, inner_products
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.objective import Coefficients, Objective

Clustered = Literal["CR2", "CR0", "cluster"]
Covariance = Literal["expected", "observed", "HC0", "HC1", "HC2", "HC3", Clustered]
KINDS, CLUSTERED = get_args(Covariance), get_args(Clustered)
SANDWICHES = tuple(kind for kind in KINDS if kind not in ("expected", "observed"))


def with_covariance(model: Any, objective: Objective, x: Coefficients, found: Measures) -> Measures:
    """`found`, with `covariance` in the objective's basis. `model` is of either kind."""
    problem, bread = model.problem, found.inverse
    kind = problem.cov
    if problem.alpha_method == "cox_reid" and kind == "expected" and bread is not None:
        return found._replace(slope=covariance_slope(model, objective, x, bread))
    if kind in ("expected", None) or problem.working is not None or bread is None:
        return found
    _, score, w = model.terms_at(model.predictors(objective.linear(x)), kind != "observed")
    if kind == "observed":
        if found.covariance is not None:
            return found
        inverse, accurate = objective.on_active_set(x, w).inverse(w, True)
        return found._replace(covariance=inverse, unknown=~accurate)

    if kind in CLUSTERED:

        def weigh(linear: Array) -> Array:
            return w * linear if w.ndim == 1 else jnp.sum(w * linear, axis=1)

        return by_cluster(model, objective, score, w, weigh, found)

    # A row's score holds all its copies, each of which is an observation of its own.
    share, unseen = 1 / jnp.where(model.used, model.frequency, 1), found.unseen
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


def by_cluster(
    model: Any,
    objective: Objective,
    score: Array,
    w: Any,
    weigh: Callable[[Array], Array],
    found: Measures,
) -> Measures:
    """`found`, with a cluster sandwich around the bread `found.inverse`.

    `w` is the rows' information as the objective takes it, and `weigh` multiplies a change of η by
    that. It may couple the rows of a cluster.
    """
    problem, bread = model.problem, found.inverse
    assert bread is not None
    ids, (count, small) = jnp.where(model.used, problem.cluster, 0), problem.grouping

    def sums(score: Array) -> Float[Array, "clusters p"]:
        return objective.project_by(score, ids, count)

    present = jnp.sum(jax.ops.segment_sum(model.used.astype(jnp.int32), ids, count) > 0)
    found = found._replace(scaling="none", unknown=(present < 2) | found.unknown)
    if problem.cov != "CR2":
        factor = present / jnp.maximum(present - 1, 1) if problem.cov == "cluster" else 1
        plain = inner_products(dot(bread, sums(score).T))
        return found._replace(covariance=plain * jnp.asarray(factor, plain.dtype))

    def times(V: Float[Array, "clusters p"]) -> Float[Array, "clusters p"]:
        return sums(weigh(objective.linear_by(V, ids, score)))

    def refined(information: Float[Array, "p p"]) -> Float[Array, "p p"]:
        # A leverage of 1 must come out as 1, but the bread may be from before a solver's last step.
        total = information + (0 if objective.quadratic is None else objective.quadratic)
        inverse = 2 * bread - dot(bread, dot(total, bread))
        return (inverse + inverse.T) / 2

    T, units = objective.basis.T, jnp.eye(len(bread), dtype=bread.dtype)
    if small:
        H = jax.lax.map(lambda unit: sums(weigh(objective.linear(unit))), units).swapaxes(0, 1)
        adjusted = from_matrices(sums(score), H, refined(jnp.sum(H, axis=0)), T)
    else:
        whole = objective.gram(objective.basis.Qt, w)
        adjusted = from_products(sums(score), times, refined(whole), T)
    unseen = adjusted.unseen + (0 if found.unseen is None else found.unseen)
    return found._replace(**adjusted._replace(unseen=unseen)._asdict())
