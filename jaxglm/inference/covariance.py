"""The covariance of the coefficients: the inverse information, or a sandwich around it."""

from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.designs.base import Design, Weights
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.inference.clusters import Satterthwaite, from_matrices, from_products
from jaxglm.inference.leverage import Leverage, row_products
from jaxglm.numerics.draws import generic
from jaxglm.numerics.inverse import checked_inverse
from jaxglm.numerics.ldl import ldl
from jaxglm.numerics.products import dot, gram, inner_products
from jaxglm.numerics.shapes import Flag, Predictors, Square
from jaxglm.numerics.special import epsilon

Clustered = Literal["CR2", "CR0", "cluster"]
Covariance = Literal["expected", "observed", "HC0", "HC1", "HC2", "HC3", Clustered]
KINDS, CLUSTERED = get_args(Covariance), get_args(Clustered)
SANDWICHES = tuple(kind for kind in KINDS if kind not in ("expected", "observed"))


class CovarianceEstimate(NamedTuple):
    """A covariance of the coefficients on a design."""

    matrix: Square
    scaling: Literal["dispersion", "df", "none"] = "dispersion"
    """What multiplies it: φ, the observations over the residual degrees of freedom, or 1."""
    known: Flag = True
    unseen: Float[Array, "2 p"] | None = None
    """Generic directions of a variance that it leaves out."""
    satterthwaite: Satterthwaite | None = None
    correlation: Array | None = None
    """A GEE's working correlation."""
    basis: Square | None = None
    """The T of the coefficients that it is for, if that is not the design's."""


def covariance(optimum: Optimum) -> CovarianceEstimate | None:
    """The covariance that a problem asks for."""
    model, certificate, x = optimum.model, optimum.certificate, optimum.x
    kind, data, bread, design = (
        model.problem.cov,
        model.data,
        certificate.inverse,
        optimum.objective.design,
    )
    if kind is None or bread is None:
        return None
    if (own := model.problem.method.covariance(optimum)) is not None:
        return own
    plain = CovarianceEstimate(bread, known=jnp.logical_not(certificate.inexact_inverse))
    pooled = model.likelihood.pooled_covariance(
        data, bread, certificate.sums, model.domain.null.unit
    )
    if pooled is not None:
        scaling = "none" if data.dispersion == "ml" else "df"
        plain = plain._replace(matrix=pooled[0], unseen=pooled[1], scaling=scaling)
    diagnosed = optimum.on_boundary is not None and model.problem.alpha_method is None
    if kind == "expected" and diagnosed and model.problem.penalty is None and not pooled:
        return _on_weighted_basis(optimum, plain)
    if kind == "expected" or (
        kind == "observed" and (pooled or not model.likelihood.has_information)
    ):
        return plain
    _, score, w = model.terms(model.predictors(design.mv(x)), kind != "observed")
    if kind == "observed":
        objective = optimum.objective.at_optimum(x, optimum.objective.gradient(x, score), w)
        inverse, accurate = objective.inverse(w, True)
        return CovarianceEstimate(inverse, known=accurate)
    plain = plain._replace(matrix=bread)
    if kind in CLUSTERED:
        return by_cluster(model, design, score, w, plain, certificate.penalty.hessian)
    # A row's score holds all its copies, each of which is an observation of its own.
    share, unseen = 1 / jnp.where(data.used, data.frequency, 1), plain.unseen
    if kind in ("HC2", "HC3"):
        # The curvatures are those of the bread, so that a leverage of 1 comes out as 1.
        w = model.terms(certificate.eta, True).curvature
        leverage = Leverage.of(w * share, design.row_covariances(bread))
        for _ in range(int(kind[2]) - 1):
            score = row_products(leverage.inverse_root, score)

        # A row that is fitted exactly, whatever its y, says nothing of the variance that it adds.
        def blind(probe: Predictors) -> Array:
            pull = row_products(w, probe * model.domain.null.unit[..., None])
            return dot(design.rmv(row_products(leverage.exact, pull)), bread)

        probes = generic(score.size, x.dtype).reshape(2, *score.shape)
        unseen = jax.vmap(blind)(probes) + (0 if unseen is None else unseen)
    meat = design.gram(share * (score**2 if score.ndim == 1 else score * score[:, None]))
    scaling = "df" if kind == "HC1" else "none"
    return plain._replace(matrix=dot(bread, dot(meat, bread)), scaling=scaling, unseen=unseen)


def _on_weighted_basis(optimum: Optimum, plain: CovarianceEstimate) -> CovarianceEstimate:
    """The inverse information again if it was too rough, on columns that are orthogonal under the
    working weights."""
    model, design = optimum.model, optimum.objective.design
    if design.basis.Qt is None or model.problem.layout is not None:
        return plain
    w = model.terms(model.predictors(design.mv(optimum.x)), True).curvature
    M = ldl(design.gram(w), 4 * epsilon(w)).lower
    inverse, accurate = checked_inverse(gram(dot(M, design.basis.Qt), w), design.aliased, False)
    return plain._replace(
        matrix=jnp.where(plain.known, plain.matrix, inverse),
        basis=jnp.where(plain.known, design.basis.T, dot(design.basis.T, M.T)),
        known=plain.known | accurate,
    )


def by_cluster(
    model: Model,
    design: Design,
    score: Predictors,
    w: Weights,
    plain: CovarianceEstimate,
    penalty: Square | None = None,
) -> CovarianceEstimate:
    """A cluster sandwich around `plain`. The design may weigh the rows of a cluster together."""
    problem, used, bread = model.problem, model.data.used, plain.matrix
    assert problem.cluster is not None and problem.grouping is not None
    ids, (count, small) = jnp.where(used, problem.cluster, 0), problem.grouping

    def sums(score: Predictors) -> Float[Array, "clusters p"]:
        return design.rmv_by(score, ids, count)

    sizes = jax.ops.segment_sum(used.astype(jnp.int32), ids, count)
    plain = plain._replace(scaling="none", known=(jnp.sum(sizes > 0) > 1) & plain.known)

    def sandwich(sums: Float[Array, "clusters p"], sizes: Array) -> Square:
        present = jnp.sum(sizes > 0)
        factor = present / jnp.maximum(present - 1, 1) if problem.cov == "cluster" else 1
        return inner_products(dot(bread, sums.T)) * jnp.asarray(factor, bread.dtype)

    if problem.ways is not None:
        # Cameron, Gelbach and Miller's: the two one-way sandwiches, less that of the intersections.
        cells, ways = (
            (sums(score), sizes),
            jnp.pad(problem.ways, ((0, 0), (0, count - problem.ways.shape[1]))),
        )
        both = [[jax.ops.segment_sum(a, way, count) for a in cells] for way in ways]
        matrix = sandwich(*both[0]) + sandwich(*both[1]) - sandwich(*cells)
        several = (jnp.sum(both[0][1] > 0) > 1) & (jnp.sum(both[1][1] > 0) > 1)
        return plain._replace(matrix=matrix, known=plain.known & several)
    if problem.cov != "CR2":
        return plain._replace(matrix=sandwich(sums(score), sizes))

    def times(V: Float[Array, "clusters p"]) -> Float[Array, "clusters p"]:
        return sums(design.weigh(w, design.mv_by(V, ids, score)))

    def refined(information: Square) -> Square:
        # A leverage of 1 must come out as 1, but the bread may be from before a solver's last step.
        total = information if penalty is None else information + penalty
        inverse = 2 * bread - dot(bread, dot(total, bread))
        return (inverse + inverse.T) / 2

    T, axes = design.basis.T, jnp.eye(len(bread), dtype=bread.dtype)
    if small:
        H = jax.lax.map(lambda axis: sums(design.weigh(w, design.mv(axis))), axes).swapaxes(0, 1)
        matrix, unseen, df = from_matrices(sums(score), H, refined(jnp.sum(H, axis=0)), T)
    else:
        matrix, unseen, df = from_products(sums(score), times, refined(design.gram(w)), T)
    unseen += 0 if plain.unseen is None else plain.unseen
    return plain._replace(matrix=matrix, unseen=unseen, satterthwaite=df)
