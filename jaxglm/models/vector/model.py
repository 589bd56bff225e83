"""One GLM of a vector family as a row loss: its data cleaned, and its objective in a basis."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxglm.designs.layout import Layout
from jaxglm.estimation.certificate import Measures
from jaxglm.estimation.model import with_elastic_net
from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.families.categorical import Multinomial
from jaxglm.families.links import is_identity_on_theta
from jaxglm.families.vector_forms import VectorForms
from jaxglm.models.vector.landmarks import Landmarks, expected_statistic
from jaxglm.models.vector.objective import (
    Scores,
    SymmetricObjective,
    VectorObjective,
    identified,
    lifted,
    symmetric,
)
from jaxglm.models.vector.softmax import MOST_CLASSES, softmax_terms
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.convex import derivatives
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Rows, Scalar, Vector
from jaxglm.penalties.shrinkage import Ridge
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms, Sparsity


@dataclass(frozen=True)
class VectorModel:
    """As `Model`. Rows are on the last axis, and derivatives are in the predictors' units."""

    problem: Problem
    layout: Layout
    forms: VectorForms
    landmarks: Landmarks
    valid: Bool[Array, ""]
    used: Bool[Array, " n"]
    y: Float[Array, "*response n"]
    offset: Scores | float
    prior: Rows
    frequency: Rows
    weight: Rows
    """What each row's loss is multiplied by: its weight, its frequency and its trials."""
    ridge: Float[Array, "P P"] | None
    plain: bool

    pooled: ClassVar[bool] = False
    """Whether the degrees of freedom are counted for each response, not for all together."""

    @classmethod
    def of(cls, problem: Problem, landmarks: Landmarks | None = None) -> "VectorModel":
        layout, forms, used = problem.layout, problem.forms(), problem.design.used_rows()
        assert layout is not None
        assert isinstance(forms, VectorForms)
        valid, n = problem.is_valid(forms), len(used)
        plain = problem.weights is None and problem.frequency is None
        trials = jax.vmap(forms.row_trials)(problem.y)
        if trials is not None:
            used, plain = used & (trials > 0), False
            valid &= jnp.any(used)
        ones = jnp.ones(n, problem.y.dtype)
        prior = ones if problem.weights is None else jnp.where(used, problem.weights, 1)
        frequency = jnp.where(used, ones if problem.frequency is None else problem.frequency, 0)
        weight = prior * frequency * (1 if trials is None else jnp.where(used, trials, 1))
        spare = problem.y[jnp.argmax(jax.vmap(forms.row_valid)(problem.y))]
        y = problem.y.T if plain else jnp.where(used, problem.y.T, _column(spare))
        offset = 0.0
        if problem.offset is not None:
            offset = jnp.where(used, problem.offset.reshape(n, -1).T, 0)
        landmarks = landmarks or Landmarks.of(forms, problem.link, layout, y.T, weight)
        ridge = (
            None
            if not isinstance(problem.penalty, Ridge)
            else jnp.sum(weight) * _ridge(problem, layout)
        )
        return cls(
            problem, layout, forms, landmarks, valid, used, y, offset, prior, frequency, weight,
            ridge, plain,
        )  # fmt: skip

    @property
    def is_softmax(self) -> bool:
        """Whether it is the multinomial logit, for which every η is feasible."""
        return isinstance(self.forms, Multinomial) and is_identity_on_theta(self.problem.link)

    @property
    def may_be_coarse(self) -> bool:
        return self.is_softmax

    @property
    def observations(self) -> Scalar:
        null = self.forms.redundancy()
        count = self.layout.statistics - (0 if null is None else jnp.sum(diagonal(null)))
        return count * jnp.sum(self.frequency)

    @property
    def mean_response(self) -> Scalar:
        """The mean of the statistics, weighted so that it tells their order."""
        sums = dot(self.weight, jax.vmap(self.forms.row_statistic, -1)(self.y))
        total = jnp.sum(self.weight)
        return jnp.sum(sums * jnp.arange(1, len(sums) + 1)) / jnp.where(total > 0, total, 1)

    def predictors(self, linear: Scores) -> Scores:
        """η, from X β in the predictors' units."""
        eta = self.landmarks.unit[:, None] * linear + self.offset
        return eta if self.plain else jnp.where(self.used, eta, self.landmarks.predictor[:, None])

    def terms_at(self, eta: Scores, expected: Bool[Array, ""] | bool) -> RowTerms:
        """The rows' weighted losses and derivatives. A traced `expected` picks one or the other."""
        link, unit = self.problem.link, self.landmarks.unit.astype(eta.dtype)
        if self.is_softmax and len(eta) < MOST_CLASSES:
            y = self.y.astype(eta.dtype)
            if y.ndim == 1:
                shares = (y == jnp.arange(len(eta) + 1)[:, None]).astype(y.dtype)
            else:
                shares = y / jnp.where(self.used, jnp.sum(y, axis=0), 1)
            return RowTerms(*map(self.weigh, softmax_terms(shares, eta)))

        def row(y: Array, eta: Vector) -> RowTerms:
            shape = self.layout.predictor
            chart = self.forms.row_chart(y, eta.reshape(shape), link)

            def loss(eta: Vector, statistic: Vector | None = None) -> Scalar:
                return chart.loss(eta.reshape(shape), statistic)

            value, score, curvature = derivatives(loss, eta)
            if expected is not False and not is_identity_on_theta(link):
                mean = expected_statistic(chart, eta.reshape(shape))
                at = jnp.where(expected, mean, chart.statistic)
                curvature = derivatives(lambda eta: loss(eta, at), eta)[2]
            return RowTerms(value, score * unit, curvature * unit * unit[:, None])

        terms = jax.vmap(row, -1, -1)(self.y.astype(eta.dtype), eta)
        return RowTerms(*map(self.weigh, terms))

    def weigh(self, values: Array) -> Array:
        if self.plain:
            return values
        return self.weight.astype(values.dtype) * jnp.where(self.used, values, 0)

    def objective(self, basis: Basis, coarse: bool = False) -> Objective:
        """The loss as a function of coefficients on `basis`, which is one of the design."""
        layout, sparsity = self.layout, self.problem.design.sparsity()
        if sparsity is None:
            objective = self.objective_in(lifted(basis, layout, self.landmarks.unit), coarse)
            null = self.forms.redundancy()
            if null is None or not is_identity_on_theta(self.problem.link):
                return objective
            return identified(objective, null / self.landmarks.unit[:, None], self.weight)
        plain, total = replace(self, ridge=None), jnp.sum(self.weight)
        ridge, scales, p = self.problem.design.penalty_matrix(), diagonal(basis.T), self.problem.p
        if self.is_softmax and not layout.widths:
            objective = plain.objective_in(
                symmetric(basis, sparsity.penalised, layout.predictors), coarse
            )
            objective, unit = SymmetricObjective(**vars(objective)), 1
            columns = np.repeat(np.arange(p), layout.predictors + 1)
        else:
            objective = plain.objective_in(lifted(basis, layout, self.landmarks.unit), coarse)
            columns, unit = layout.columns(p), self.landmarks.unit[layout.owners(p)]
        assert ridge is not None
        sparsity = Sparsity(total * sparsity.weights[columns], sparsity.penalised[columns])
        return with_elastic_net(objective, sparsity, total * ridge[columns], scales[columns] * unit)

    def objective_in(self, basis: Basis, coarse: bool = False) -> Objective:
        """The same, for a basis of all the coefficients."""
        T, unit = basis.T, self.landmarks.unit

        def user_score(x: Coefficients, score: Scores) -> Coefficients:
            sums, p = dot(score / unit[:, None], self.problem.design.cleaned()), self.problem.p
            pull = 0 if self.ridge is None else apply(self.ridge, apply(T, x))
            return sums[self.layout.owners(p), self.layout.columns(p)] + pull

        def rows(linear: Scores, expected: Bool[Array, ""] | bool) -> RowTerms:
            eta = self.predictors(linear).astype(linear.dtype)
            terms = self.terms_at(eta, expected)
            if not coarse:
                return terms
            return self.terms_at(eta.astype(jnp.float32), expected)._replace(score=terms.score)

        offset = self.problem.offset
        return VectorObjective(
            basis,
            rows,
            None if self.ridge is None else dot(T.T, dot(self.ridge, T)),
            shift=0.0 if offset is None else jnp.max(jnp.abs(self.offset) / unit[:, None]),
            canonical=is_identity_on_theta(self.problem.link),
            uniform=self.is_softmax,
            user_score=user_score,
            coarse=basis.Qt.astype(jnp.float32) if coarse else None,
            ridge=self.ridge,
        )

    def dispersions(self, found: Measures) -> Array:
        """About the φ that divides each predictor's terms, to broadcast against the rows."""
        given = self.problem.dispersion
        return found.pearson / self.observations if isinstance(given, str) else given

    def fit_at(self, eta: Scores) -> tuple[Scalar, Scalar]:
        """The deviance, and the log-likelihood at φ = 1."""
        unit = replace(self, problem=self.problem._replace(dispersion=jnp.ones((), eta.dtype)))
        blank = jnp.zeros(())
        found = unit.summed(eta, Measures(blank, blank, None, blank, blank, blank))
        assert found.likelihood is not None
        return found.deviance, found.likelihood[0]

    def summed(self, eta: Scores, found: Measures) -> Measures:
        """`found`, with the deviance, Pearson's statistic and the likelihood at η."""
        forms, link, problem = self.forms, self.problem.link, self.problem
        eta = eta.reshape(*self.layout.predictor, -1)

        def pearson(y: Array, eta: Array) -> Scalar:
            gap = forms.row_statistic(y)
            _, mean, covariance = derivatives(forms.partition, forms.row_theta(eta, link))
            return jnp.sum((gap - mean) * apply(symmetric_inverse(covariance)[0], gap - mean))

        nan = jnp.full((), jnp.nan, eta.dtype)
        deviances = jax.vmap(lambda y, eta: forms.row_deviance(y, eta, link), -1)(self.y, eta)
        squares, likelihood = nan, nan
        if isinstance(problem.dispersion, str):
            squares = _total(self.weight, jax.vmap(pearson, -1)(self.y, eta))
        elif type(problem.family).log_base_measure is not Family.log_base_measure:
            each = jax.vmap(lambda y, eta, w: forms.row_log_prob(y, eta, link, w), -1)
            total = _total(self.frequency, each(self.y, eta, self.prior))
            likelihood = jnp.where(problem.dispersion == 1, total, jnp.nan)
        return found._replace(
            deviance=_total(self.weight, deviances), pearson=squares, likelihood=(likelihood, 0)
        )


def _column(value: Array) -> Array:
    return jax.lax.stop_gradient(value)[..., None]


def _total(weight: Rows, values: Rows) -> Scalar:
    """The weighted sum. A NaN is put in last, where it spoils no other derivative."""
    finite = jnp.isfinite(values)
    total = jnp.sum(weight * jnp.where(finite, values, 0))
    return jnp.where(jnp.all(finite | (weight == 0)), total, jnp.nan)


def _ridge(problem: Problem, layout: Layout) -> Float[Array, "P P"]:
    S = problem.design.penalty_matrix()
    assert S is not None
    S, m = S if S.ndim == 2 else jnp.diag(S), layout.predictors
    if layout.widths:
        return S
    # The least Σ βⱼ² over all classes, among the β that have these differences from class 0.
    alike = isinstance(problem.family, Multinomial) and is_identity_on_theta(problem.link)
    return jnp.kron(S, jnp.asarray(np.eye(m) - alike / (m + 1), S.dtype))
