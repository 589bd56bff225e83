"""One GLM as a row loss: its data cleaned, and its objective in a given basis."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.families.forms import Forms
from jaxglm.families.links import LINKS, AbstractLink, Identity, MeanLink, NaturalLink
from jaxglm.inference.likelihood import log_likelihood
from jaxglm.models.geometry import Geometry
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.penalties import firth
from jaxglm.penalties.shrinkage import Firth
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms, Sparsity


def is_canonical(family: Family, link: AbstractLink) -> bool:
    """Whether θ = η."""
    if isinstance(link, NaturalLink):
        return link.fn is None
    return isinstance(family, ClosedFormFamily) and type(link) is type(
        LINKS.get(family.canonical_link or "")
    )


def row_terms(
    family: Family,
    forms: Forms,
    link: AbstractLink,
    y: Scalar,
    eta: Scalar,
    expected: Bool[Array, ""] | bool,
) -> RowTerms:
    """One row's loss and its derivatives. The expected curvature is θ′(η) μ′(η).

    `expected` is as in `Objective.rows`.
    """
    observed = expected is False or is_canonical(family, link)

    def values(eta: Scalar) -> tuple[Scalar, ...]:
        loss = forms.row_loss(eta, link)
        if observed:
            return (loss(y).astype(y.dtype),)
        found = (*jax.jvp(loss, (y,), (jnp.ones_like(y),)), forms.row_mean(eta, link))
        return tuple(a.astype(y.dtype) for a in found)

    one = (jnp.ones_like(eta),)
    ((loss, *_), (score, *slopes)), (_, (curvature, *_)) = jax.jvp(
        lambda eta: jax.jvp(values, (eta,), one), (eta,), one
    )
    # The loss's slope in y is −θ.
    information = curvature if observed else -slopes[0] * slopes[1]
    if expected is True:
        curvature = information
    elif not observed:
        curvature = jnp.where(expected, jnp.maximum(curvature, information), curvature)
    if isinstance(link, MeanLink):
        loss = jnp.where(link.allows(eta), loss, jnp.nan)
    return RowTerms(loss, score, curvature)


def is_plain_statistic(family: Family) -> bool:
    """Whether T(y) = y."""
    return type(family).statistic is Family.statistic


def _spared(y: Rows, used: Bool[Array, " n"]) -> Rows:
    return jnp.where(used, y, jax.lax.stop_gradient(y[jnp.argmax(used)]))


def _statistics(problem: Problem, used: Bool[Array, " n"]) -> Rows:
    return jax.vmap(problem.family.statistic)(_spared(problem.y, used)).astype(problem.y.dtype)


@dataclass(frozen=True)
class Model:
    """A `Problem` whose removed rows hold harmless values, so that no NaN reaches a derivative."""

    problem: Problem
    forms: Forms
    geometry: Geometry
    valid: Bool[Array, ""]
    used: Bool[Array, " n"]
    y: Rows
    """The statistic T of each response."""
    offset: Rows | float
    prior: Rows
    """The prior weights, with 1 in removed rows."""
    frequency: Rows
    """With 0 in removed rows."""
    ridge: Float[Array, "p p"] | Float[Array, " p"] | None
    """The Hessian of the penalty that goes with the sum of the row losses, or its diagonal."""
    penalty_weight: Scalar
    """The sum of the weights, by which a penalty on their mean is multiplied."""
    plain: bool
    """Whether every row is known to have weight 1. XLA does not see that inside a loop."""

    pooled: ClassVar[bool] = False

    @staticmethod
    def of(problem: Problem) -> "Model":
        forms = problem.family.forms(problem.y.dtype)
        used = problem.design.used_rows()
        valid = problem.is_valid(forms)
        ones = jnp.ones_like(problem.y)
        prior = ones if problem.weights is None else jnp.where(used, problem.weights, 1)
        frequency = jnp.where(used, ones if problem.frequency is None else problem.frequency, 0)
        offset = 0.0 if problem.offset is None else jnp.where(used, problem.offset, 0)
        y = problem.y if is_plain_statistic(problem.family) else _statistics(problem, used)
        geometry = Geometry.of(
            problem.family, forms, problem.link, jnp.where(used, y, 0), prior * frequency
        )
        y = jnp.where(used, y, geometry.typical_mean)
        ridge, plain = None, problem.weights is None and problem.frequency is None
        total = jnp.sum(prior * frequency)
        if (matrix := problem.design.penalty_matrix()) is not None:
            ridge = total * matrix
        return Model(
            problem, forms, geometry, valid, used, y, offset, prior, frequency, ridge, total, plain
        )

    @property
    def response(self) -> Rows:
        """y as given, for the likelihood."""
        if is_plain_statistic(self.problem.family):
            return self.y
        return _spared(self.problem.y, self.used)

    @property
    def may_be_coarse(self) -> bool:
        """Least squares is solved in one exact step, and gains nothing from coarse ones."""
        exact = isinstance(self.problem.link, Identity) or isinstance(self.problem.penalty, Firth)
        return self.geometry.unconstrained and not exact

    @property
    def observations(self) -> Scalar:
        return jnp.sum(self.frequency)

    @property
    def mean_response(self) -> Scalar:
        total = jnp.sum(self.weight)
        return jnp.sum(self.weigh(self.y)) / jnp.where(total > 0, total, 1)

    @property
    def weight(self) -> Rows:
        """What each row's loss is multiplied by."""
        return self.prior * self.frequency

    def weigh(self, values: Rows) -> Rows:
        """`weight` times the values."""
        return values if self.plain else self.weight.astype(values.dtype) * values

    def without(self, rows: Bool[Array, " n"]) -> "Model":
        """The model with more rows removed, under the same penalty."""
        y = jnp.where(rows, self.geometry.typical_mean, self.y)
        return replace(
            self,
            used=self.used & ~rows,
            y=y,
            plain=False,
            frequency=jnp.where(rows, 0, self.frequency),
        )

    def predictors(self, linear: Rows) -> Rows:
        """η, from X β."""
        eta = linear + self.offset
        return eta if self.plain else jnp.where(self.used, eta, self.geometry.typical_predictor)

    def terms_at(self, eta: Rows, expected: Bool[Array, ""] | bool) -> RowTerms:
        """The rows' weighted losses and derivatives, in the dtype of η."""
        family, link = self.problem.family, self.problem.link
        terms = jax.vmap(lambda y, eta: row_terms(family, self.forms, link, y, eta, expected))(
            self.y.astype(eta.dtype), eta
        )
        return RowTerms(*map(self.weigh, terms))

    def objective(self, basis: Basis, coarse: bool = False) -> Objective:
        """The loss as a function of coefficients on `basis`.

        Only the score decides where the optimum is. With `coarse` the loss and the curvature, which
        steer towards it, are taken in float32 at less than half the cost.
        """
        sparsity = self.problem.design.sparsity()
        T, P = basis.T, self.ridge if sparsity is None else None
        if P is None:
            quadratic = None
        elif T.ndim == 1:
            quadratic = T * P * (T if P.ndim == 1 else T[:, None])
        else:
            quadratic = dot(T.T * P, T) if P.ndim == 1 else dot(T.T, dot(P, T))

        def user_score(x: Coefficients, score: Rows) -> Coefficients:
            return dot(score, self.problem.design.cleaned()) + (
                0 if P is None else apply(P, apply(T, x))
            )

        def rows(linear: Rows, expected: Bool[Array, ""] | bool) -> RowTerms:
            eta = self.predictors(linear).astype(linear.dtype)
            terms = self.terms_at(eta, expected)
            if not coarse:
                return terms
            return self.terms_at(eta.astype(jnp.float32), expected)._replace(score=terms.score)

        objective = Objective(
            basis,
            rows,
            quadratic,
            unit=self.geometry.unit,
            shift=0.0 if self.problem.offset is None else jnp.max(jnp.abs(self.offset)),
            canonical=is_canonical(self.problem.family, self.problem.link),
            uniform=self.geometry.unconstrained,
            user_score=user_score,
            coarse=basis.Qt.astype(jnp.float32) if coarse else None,
            ridge=P,
        )
        if sparsity is not None and self.ridge is not None:
            sparsity = sparsity._replace(weights=self.penalty_weight * sparsity.weights)
            return with_elastic_net(objective, sparsity, self.ridge, diagonal(T))
        return (
            firth.penalised(objective, basis)
            if isinstance(self.problem.penalty, Firth)
            else objective
        )

    def fit_at(self, eta: Rows) -> tuple[Scalar, Scalar]:
        """The deviance, and the log-likelihood at φ = 1."""
        link, one = self.problem.link, jnp.ones((), eta.dtype)
        rows = jax.vmap(lambda y, eta: self.forms.row_deviance(y, eta, link))(self.y, eta)
        deviance, data = jnp.sum(self.weigh(rows)), (self.response, self.prior, self.frequency)
        return deviance, log_likelihood(
            self.problem.family, self.forms, *data, deviance, one, None
        )[0]


def with_elastic_net(
    objective: Objective, sparsity: Sparsity, ridge: Coefficients, scales: Coefficients
) -> Objective:
    """The objective under a penalty on coefficients that are `scales` times its own."""
    return replace(
        objective,
        sparsity=sparsity._replace(weights=sparsity.weights * jnp.abs(scales)),
        quadratic=jnp.diag(ridge * scales**2),
        uniform=objective.coarse is not None,
    )
