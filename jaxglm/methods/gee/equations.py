"""Generalized estimating equations, solved from the fit that takes the rows as independent.

With Z = W^½ Q and e the Pearson residuals, the equations are Zᵀ R⁻¹ e = 0, where R is estimated
anew at each point. They are the gradient of nothing, so the Newton loop judges its steps by slopes.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.designs.dense import Dense
from jaxglm.estimation.method import Method
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.problem import Problem
from jaxglm.families.rows import RowTerms
from jaxglm.inference.covariance import CovarianceEstimate, by_cluster
from jaxglm.methods.gee.correlation import CORRELATIONS, Correlation, CorrelationStructure, Sequence
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Flag, Rows, Scalar, Square
from jaxglm.numerics.special import root
from jaxglm.solvers.objective import Objective


class _Correlated(Dense):
    """Its weights are a pair: the roots of the working weights, and R's parameters."""

    correlation: Correlation

    def weigh(self, w: Array, linear: Rows) -> Rows:
        return w[0] * self.correlation.solve(w[1], (w[0] * linear)[:, None])[:, 0]

    def gram(self, w: Array) -> Square:
        Z = (self.basis.Qt * w[0]).T
        return dot(Z.T, self.correlation.solve(w[1], Z))

    def mass(self, w: Array) -> Scalar:
        return jnp.sum(w[0] ** 2)


@dataclass(frozen=True)
class GEE(Method):
    structure: CorrelationStructure

    has_likelihood = False

    def faults(self, problem: Problem, used: Bool[Array, " n"]) -> dict[str, Flag]:
        if problem.cluster is None or problem.time is None:
            return {}
        repeated = Sequence(problem.cluster, problem.time, used).gap == 0
        return {"time": used & (repeated | ~jnp.isfinite(problem.time))}

    def _correlation(self, model: Model) -> Correlation:
        groups, time, used = model.problem.cluster, model.problem.time, model.data.used
        assert groups is not None
        return CORRELATIONS[self.structure.kind](self.structure, groups, time, used)

    def equations(self, model: Model, design: Design) -> Objective:
        correlation = self._correlation(model)

        def rows(linear: Rows, _: Flag) -> RowTerms:
            loss, score, w = model.terms(model.predictors(linear), True)
            roots = root(w)
            residuals = score / jnp.where(w > 0, roots, 1)
            square = jnp.sum(residuals**2) / jnp.maximum(jnp.sum(model.data.used), 1)
            parameters = correlation.estimate(
                residuals / jnp.sqrt(jnp.where(square > 0, square, 1))
            )
            score = roots * correlation.solve(parameters, residuals[:, None])[:, 0]
            return RowTerms(jnp.where(jnp.isfinite(loss), 0, loss), score, (roots, parameters))  # pyright: ignore[reportArgumentType]

        changes = {"canonical": True, "uniform": False, "coupled": True}
        return replace(
            model.objective(design),
            design=_Correlated(design.basis, correlation),
            rows=rows,
            **changes,
        )

    def finish(self, optimum: Optimum) -> Optimum:
        model, design = optimum.model, optimum.objective.design
        start = jnp.where(optimum.regular, optimum.x, jnp.nan)
        x, iterations, converged, _ = model.problem.solver.minimise(
            self.equations(model, design), start
        )
        x = jnp.where(jnp.all(jnp.isfinite(x)), x, optimum.x)
        eta = model.predictors(design.mv(x))
        certificate = optimum.certificate._replace(eta=eta, sums=model.sums(eta))
        return optimum._replace(
            x=x,
            certificate=certificate,
            iterations=optimum.iterations + iterations,
            regular=converged,
        )

    def covariance(self, optimum: Optimum) -> CovarianceEstimate:
        model = optimum.model
        equations = self.equations(model, optimum.objective.design)
        _, score, w = equations.terms(optimum.x)
        bread = CovarianceEstimate(symmetric_inverse(equations.hessian(w))[0])
        sandwich = by_cluster(model, equations.design, score, w, bread)
        return sandwich._replace(correlation=self._correlation(model).reported(w[1]))
