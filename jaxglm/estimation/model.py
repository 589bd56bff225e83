"""A model: a row likelihood with its data, a design and a penalty."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.designs.constrained import identified
from jaxglm.estimation.problem import Problem
from jaxglm.families.domain import Domain, NullPredictor
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.rows import Data, RowTerms, Sums
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.packing import floats_as
from jaxglm.numerics.products import apply
from jaxglm.numerics.shapes import Coefficients, Flag, Predictors, Scalar
from jaxglm.numerics.special import where
from jaxglm.penalties.terms import Term
from jaxglm.solvers.objective import Objective


@dataclass(frozen=True)
class Model:
    """A `Problem`, cleaned and ready to be minimised in any basis of its columns."""

    problem: Problem
    likelihood: Likelihood
    data: Data
    domain: Domain
    penalty: Callable[[Design], Term]
    valid: Bool[Array, ""]

    @staticmethod
    def of(problem: Problem, null: NullPredictor | None = None) -> "Model":
        """`null` saves finding a null predictor, and keeps the units of another model's design."""
        likelihood, used, y = problem.likelihood(), problem.matrix.used_rows(), problem.y.T
        valid, shape = problem.is_valid(likelihood), problem.predictor_shape
        trials, ones = jax.vmap(likelihood.row_trials, -1)(y), jnp.ones(len(used), y.dtype)
        if trials is not None:
            used &= trials > 0
            valid &= jnp.any(used)
        unweighted = problem.weights is None and problem.frequency is None and trials is None
        prior = ones if problem.weights is None else where(used, problem.weights, 1)
        frequency = ones if problem.frequency is None else problem.frequency
        frequency = ones if unweighted else where(used, frequency, 0)
        weight = prior * frequency if trials is None else prior * frequency * where(used, trials, 1)
        offset = 0.0 if problem.offset is None else where(used, problem.offset.T, 0)
        domain = likelihood.domain(y, weight, shape, null)
        data = Data(
            domain.y, offset, used, prior, frequency, weight, unweighted, problem.dispersion
        )
        if problem.penalty is None:
            return Model(problem, likelihood, data, domain, lambda _: Term(), valid)
        penalty = problem.penalty.bind(problem.matrix, jnp.sum(weight), problem.has_logits)
        return Model(problem, likelihood, data, domain, penalty, valid)

    def with_alpha(self, alpha: Scalar | float) -> "Model":
        """The model at a value of the α that its family leaves to be estimated."""
        problem = self.problem._replace(family=self.problem.family.with_alpha(alpha))
        return replace(self, problem=problem, likelihood=problem.likelihood())

    def without(self, rows: Bool[Array, " n"]) -> "Model":
        """The model with more rows removed, under the same penalty."""
        data = self.data
        frequency, weight = (where(rows, 0, a) for a in (data.frequency, data.weight))
        data = data._replace(
            used=data.used & ~rows, frequency=frequency, weight=weight, unweighted=False
        )
        return replace(self, data=data)

    @property
    def unit(self) -> Scalar | float:
        """The null predictor's unit, as a solver sees it. A design for several has absorbed it."""
        return 1.0 if self.problem.predictor_shape else self.domain.null.unit

    @property
    def allows_mixed_precision(self) -> bool:
        problem = self.problem
        suited = problem.y.dtype == jnp.float64 and problem.solver.has_default_tolerance
        suited &= problem.penalty is None or problem.penalty.allows_mixed_precision
        suited &= problem.design is None or problem.design.allows_mixed_precision
        return suited and self.domain.allows_mixed_precision

    def predictors(self, linear: Predictors) -> Predictors:
        """η, from X β. In a removed row it is the null predictor."""
        data = self.data
        eta = linear if isinstance(data.offset, float) else linear + data.offset
        return eta if data.unweighted else where(data.used, eta, self.domain.null.eta[..., None])

    def terms(self, eta: Predictors, expected: Flag) -> RowTerms:
        return self.likelihood.terms(self.data, eta, expected)

    def sums(self, eta: Predictors) -> Sums:
        return self.likelihood.sums(self.data, eta, self.terms(eta, True))

    def means(self, eta: Predictors) -> Array:
        return jax.vmap(self.likelihood.mean, -1, -1)(eta)

    def design(self, basis: Basis | None = None) -> Design:
        """The design on a basis of X's columns; by default on the model's own."""
        problem, unit = self.problem, self.domain.null.unit
        design, penalty = problem.design, problem.penalty
        if design is None:
            basis = problem.columns.basis(problem.matrix_free) if basis is None else basis
            design = problem.matrix.design(basis, unit)
        if penalty is not None and not penalty.is_smooth:
            return penalty.design(problem.matrix, design, problem.has_logits)
        if (null := self.likelihood.redundancy()) is None:
            return design
        return identified(design, null, unit, self.data.weight, self.penalty(design).hessian)

    def objective(self, design: Design, mixed: bool = False) -> Objective:
        """The penalised loss as a function of coefficients on `design`.

        Only the score decides where the optimum is. In `mixed` precision the loss and the
        curvature, which steer towards it, are taken in float32 at less than half the cost.
        """
        penalty, coupled = self.penalty(design), self.likelihood.couples_rows(self.data)

        def rows(linear: Predictors, expected: Flag) -> RowTerms:
            eta = self.predictors(linear).astype(linear.dtype)
            terms = self.terms(eta, expected)
            if not mixed or eta.dtype == jnp.float32:
                return terms
            rough = (
                self.terms(eta.astype(jnp.float32), expected)
                if self.domain.holds_in_single
                else floats_as(jnp.float32, terms)
            )
            return rough._replace(score=terms.score)

        def user_score(x: Coefficients, score: Predictors) -> Coefficients:
            return self.problem.matrix.rmv(score) + penalty.coef_gradient(apply(design.basis.T, x))

        shift = 0.0
        if self.problem.offset is not None:
            shift = self.unit * jnp.max(
                jnp.max(jnp.abs(self.data.offset), -1) / self.domain.null.unit
            )
        uniform = self.domain.unconstrained if penalty.is_smooth else mixed
        return Objective(
            design,
            penalty.rows(rows),
            penalty,
            unit=self.unit,
            shift=shift,
            canonical=(self.likelihood.is_canonical or coupled) and penalty.is_convex,
            uniform=not penalty.couples_rows and uniform,
            coupled=coupled or penalty.couples_rows,
            single=design.astype(jnp.float32) if mixed else None,
            user_score=user_score,
        )
