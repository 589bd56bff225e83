"""A ridge fit with more columns than rows, by way of the narrow design of a `RowSpace`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxglm.designs.matrix import Columns
from jaxglm.designs.row_space import RowSpace
from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.covariance import SANDWICHES
from jaxglm.inference.estimability import Undetermined
from jaxglm.inference.report import Estimates
from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import root, where


class Wide(NamedTuple):
    """A problem, with what takes it to its narrow form and back."""

    problem: Problem
    space: RowSpace
    factors: Columns
    """The ridge is Σ factorⱼ βⱼᵀ `hessian` βⱼ / 2, times the rows' total weight."""
    hessian: Float[Array, "m m"]

    @staticmethod
    def of(problem: Problem, space: RowSpace | None = None) -> "Wide":
        assert problem.penalty is not None and problem.kept_columns is not None
        factors, hessian = problem.penalty.separable(problem.matrix, problem.has_logits)
        space = space or RowSpace.of(problem.matrix.cleaned(), factors, problem.kept_columns)
        return Wide(problem, space, factors, hessian)

    def narrow(self) -> Problem:
        problem, given = self.problem, self.problem.matrix
        assert problem.penalty is not None
        X, factors = self.space.narrowed(given.cleaned(), self.factors)
        # A row that was not finite stays so.
        X = X.at[:, 0].set(where(jnp.all(jnp.isfinite(given.X), axis=1), X[:, 0], jnp.nan))
        if (start := problem.start) is not None:
            start = self.space.coordinates(start.reshape(problem.p, -1), self.factors).ravel()
        penalty = problem.penalty.with_factors(factors)
        return problem._replace(X=X, penalty=penalty, start=start, kept_columns=None)

    def widened(self, narrow: Float[Array, "R *q"]) -> Float[Array, "P *q"]:
        """Flat coefficients of the narrow problem, as the problem's own."""
        columns = narrow.reshape(len(narrow) // len(self.hessian), -1)
        return self.space.widened(columns, self.factors).reshape(-1, *narrow.shape[1:])

    def _on_kept(self, narrow: Array, others: Array) -> Array:
        """A value for each coefficient: the narrow fit's own in the kept columns."""
        m, kept = len(self.hessian), self.space.kept
        return others.reshape(-1, m).at[kept].set(narrow.reshape(-1, m)[: len(kept)]).ravel()

    def estimates(self, narrow: Estimates) -> Estimates:
        """The problem's, from those of its narrow form."""
        X, coef = self.problem.matrix.cleaned(), self.widened(narrow.coef)
        sound = self.space.holds(X, self.factors) & (self.hessian[0, 0] > 0)
        status = where(sound, narrow.status, jnp.maximum(narrow.status, Status.NOT_CONVERGED))
        aliasing, separation, scale, variance = narrow.undetermined
        # In each predictor's unit, which is the ratio of a kept column's scale to its size.
        sizes = reciprocal_scale(jnp.max(jnp.abs(X), axis=0))
        scale = jnp.outer(sizes, scale[: len(self.hessian)] / sizes[self.space.kept[0]]).ravel()
        aliasing, separation, variance = jax.tree.map(
            lambda directions: self.widened(directions.T).T, (aliasing, separation, variance)
        )
        wide = narrow._replace(
            coef=coef,
            stderr=jnp.full_like(coef, jnp.nan),
            aliased=self._on_kept(narrow.aliased, jnp.zeros(len(coef), bool)),
            diverging=self._on_kept(narrow.diverging, jnp.zeros(len(coef), bool)),
            status=status.astype(jnp.int32),
            undetermined=Undetermined(aliasing, separation, scale, variance),
        )
        if narrow.cov is None or narrow.basis is None:
            return wide
        T, cov = self.widened(narrow.basis), where(sound, narrow.cov, jnp.nan)
        variances, known = jnp.sum(dot(T, cov) * T, axis=1), ~(wide.aliased | wide.diverging)
        if self.problem.cov not in SANDWICHES:
            # Outside the span the data say nothing, and the covariance is the penalty's alone.
            total = jnp.sum(Model.of(self.problem).data.weight)
            outside = self.space.outside(jnp.diag(self.space.scales(self.factors)))
            prior = symmetric_inverse(total * self.hessian)[0]
            prior = where(jnp.isnan(cov[0, 0]), jnp.nan, narrow.dispersion * prior)
            variances += jnp.outer(jnp.sum(outside**2, axis=1), jnp.diagonal(prior)).ravel()
            T = jnp.hstack([T, jnp.kron(outside, jnp.eye(len(prior), dtype=T.dtype))])
            cov = block_diag(cov, jnp.kron(jnp.eye(len(outside), dtype=T.dtype), prior))
        if variance is not None:
            known &= ~wide.undetermined.moves(jnp.eye(len(T), dtype=T.dtype), variance)
        stderr = where(known & ~jnp.isnan(variances), root(variances), jnp.nan)
        return wide._replace(cov=cov, basis=T, stderr=stderr)
