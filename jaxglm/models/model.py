"""One GLM as a row loss: its data cleaned, and its objective in a given basis."""

import functools
import operator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.families.base import Family, Scalar
from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.links import LINKS, AbstractLink, MeanLink, NaturalLink
from jaxglm.models.geometry import Geometry, Rows
from jaxglm.models.penalties import root
from jaxglm.models.problem import Problem
from jaxglm.numerics.basis import Basis, orthogonalise, rescale_only
from jaxglm.numerics.elimination import diagonal
from jaxglm.numerics.products import apply, dot
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms


def is_canonical(family: Family, link: AbstractLink) -> bool:
    """Whether θ = η."""
    if isinstance(link, NaturalLink):
        return link.fn is None
    return isinstance(family, ClosedFormFamily) and type(link) is type(
        LINKS.get(family.canonical_link or "")
    )


def row_terms(
    family: Family, link: AbstractLink, y: Scalar, eta: Scalar, expected: Bool[Array, ""] | bool
) -> RowTerms:
    """One row's loss and its derivatives. The expected curvature is the observed one at y = μ."""
    observed = expected is False or is_canonical(family, link)
    other = y if observed else jnp.where(expected, family.row_mean(eta, link), y)

    def losses(eta: Scalar) -> tuple[Scalar, Scalar]:
        loss = family.row_loss(eta, link)
        value = loss(y).astype(y.dtype)
        return value, value if observed else loss(other).astype(y.dtype)

    one = (jnp.ones_like(eta),)
    ((loss, _), (score, _)), (_, (_, curvature)) = jax.jvp(
        lambda eta: jax.jvp(losses, (eta,), one), (eta,), one
    )
    if isinstance(link, MeanLink):
        loss = jnp.where(link.allows(eta), loss, jnp.nan)
    return RowTerms(loss, score, curvature)


@dataclass(frozen=True)
class Model:
    """A `Problem` whose removed rows hold harmless values, so that no NaN reaches a derivative."""

    problem: Problem
    geometry: Geometry
    valid: Bool[Array, ""]
    used: Bool[Array, " n"]
    y: Rows
    offset: Rows | float
    prior: Rows
    """The prior weights, with 1 in removed rows."""
    frequency: Rows
    """With 0 in removed rows."""
    ridge: Float[Array, "p p"] | Float[Array, " p"] | None
    """The Hessian of the penalty that goes with the sum of the row losses, or its diagonal."""

    @staticmethod
    def of(problem: Problem) -> "Model":
        used = problem.used_rows()
        valid = ~functools.reduce(operator.or_, map(jnp.any, problem.faults().values()))
        ones = jnp.ones_like(problem.y)
        prior = ones if problem.weights is None else jnp.where(used, problem.weights, 1)
        frequency = jnp.where(used, ones if problem.frequency is None else problem.frequency, 0)
        offset = 0.0 if problem.offset is None else jnp.where(used, problem.offset, 0)
        geometry = Geometry.of(
            problem.family, problem.link, jnp.where(used, problem.y, 0), prior * frequency
        )
        y = jnp.where(used, problem.y, geometry.typical_mean)
        ridge = None
        if problem.penalty is not None:
            ridge = jnp.sum(prior * frequency) * problem.penalty.matrix(problem.X, used)
        return Model(problem, geometry, valid, used, y, offset, prior, frequency, ridge)

    @property
    def weight(self) -> Rows:
        """What each row's loss is multiplied by."""
        return self.prior * self.frequency

    @property
    def X(self) -> Float[Array, "n p"]:
        """The design, with zeros in removed rows and in place of anything not finite."""
        X = self.problem.X
        return jnp.where(self.used[:, None] & jnp.isfinite(X), X, 0)

    def without(self, rows: Bool[Array, " n"]) -> "Model":
        """The model with more rows removed, under the same penalty."""
        y = jnp.where(rows, self.geometry.typical_mean, self.y)
        return replace(
            self, used=self.used & ~rows, y=y, frequency=jnp.where(rows, 0, self.frequency)
        )

    def predictors(self, linear: Rows) -> Rows:
        """η, from X β."""
        return jnp.where(self.used, linear + self.offset, self.geometry.typical_predictor)

    def terms_at(self, eta: Rows, expected: Bool[Array, ""] | bool) -> RowTerms:
        """The rows' weighted losses and derivatives."""
        family, link = self.problem.family, self.problem.link
        terms = jax.vmap(lambda y, eta: row_terms(family, link, y, eta, expected))(self.y, eta)
        return RowTerms(*(self.weight * term for term in terms))

    def _ridge_per_weight(self) -> Array:
        """The penalty beside rows of weight 1."""
        assert self.problem.penalty is not None
        used = self.problem.used_rows()
        ridge = jnp.sum(used) * self.problem.penalty.matrix(self.problem.X, used)
        return jnp.where(jnp.isfinite(ridge) & self.problem.penalty.valid_parameters(), ridge, 0)

    def augmented(self) -> Float[Array, "rows p"]:
        """X over the penalty's pseudo-rows. A direction that the penalty sees is never aliased."""
        return (
            self.X
            if self.ridge is None
            else jnp.concatenate([self.X, root(self._ridge_per_weight())])
        )

    def basis(self, columns: Bool[Array, " p"] | None = None) -> Basis:
        """A basis for the rows in use, and for the given columns or all."""
        if self.problem.matrix_free:
            P = jnp.zeros_like(self.X[0]) if self.ridge is None else self._ridge_per_weight()
            return rescale_only(self.X, P if P.ndim == 1 else diagonal(P))
        X = self.augmented()
        basis = orthogonalise(X if columns is None else jnp.where(columns, X, 0))
        return basis._replace(Q=basis.Q[: len(self.y)])

    def objective(self, basis: Basis) -> Objective:
        """The loss as a function of coefficients on `basis`."""
        T, P = basis.T, self.ridge
        if P is None:
            quadratic = None
        elif T.ndim == 1:
            quadratic = T * P * (T if P.ndim == 1 else T[:, None])
        else:
            quadratic = dot(T.T * P, T) if P.ndim == 1 else dot(T.T, dot(P, T))

        def user_score(x: Coefficients, score: Rows) -> Coefficients:
            return dot(score, self.X) + (0 if P is None else apply(P, apply(T, x)))

        return Objective(
            basis,
            lambda linear, expected: self.terms_at(self.predictors(linear), expected),
            quadratic,
            unit=self.geometry.unit,
            shift=jnp.max(jnp.abs(self.offset)),
            canonical=is_canonical(self.problem.family, self.problem.link),
            uniform=self.geometry.unconstrained,
            user_score=user_score,
        )
