"""One GLM as a row loss: its data cleaned, and its objective in a given basis."""

import functools
import operator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.families.base import Family
from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.families.forms import Forms
from jaxglm.links import LINKS, AbstractLink, MeanLink, NaturalLink
from jaxglm.models.geometry import Geometry
from jaxglm.models.problem import Problem
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms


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
    """One row's loss and its derivatives. The expected curvature is the observed one at y = μ.

    `expected` is as in `Objective.rows`.
    """
    observed = expected is False or is_canonical(family, link)
    other = y if observed else forms.row_mean(eta, link).astype(y.dtype)

    def losses(eta: Scalar) -> tuple[Scalar, Scalar]:
        loss = forms.row_loss(eta, link)
        value = loss(y).astype(y.dtype)
        return value, value if observed else loss(other).astype(y.dtype)

    one = (jnp.ones_like(eta),)
    ((loss, _), (score, _)), (_, (curvature, information)) = jax.jvp(
        lambda eta: jax.jvp(losses, (eta,), one), (eta,), one
    )
    if expected is True:
        curvature = information
    elif not observed:
        curvature = jnp.where(expected, jnp.maximum(curvature, information), curvature)
    if isinstance(link, MeanLink):
        loss = jnp.where(link.allows(eta), loss, jnp.nan)
    return RowTerms(loss, score, curvature)


@dataclass(frozen=True)
class Model:
    """A `Problem` whose removed rows hold harmless values, so that no NaN reaches a derivative."""

    problem: Problem
    forms: Forms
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
    plain: bool
    """Whether every row is known to have weight 1. XLA does not see that inside a loop."""

    @staticmethod
    def of(problem: Problem) -> "Model":
        forms = problem.family.forms(problem.y.dtype)
        used = problem.design.used_rows()
        valid = ~functools.reduce(operator.or_, map(jnp.any, problem.faults(forms).values()))
        ones = jnp.ones_like(problem.y)
        prior = ones if problem.weights is None else jnp.where(used, problem.weights, 1)
        frequency = jnp.where(used, ones if problem.frequency is None else problem.frequency, 0)
        offset = 0.0 if problem.offset is None else jnp.where(used, problem.offset, 0)
        geometry = Geometry.of(
            problem.family, forms, problem.link, jnp.where(used, problem.y, 0), prior * frequency
        )
        y = jnp.where(used, problem.y, geometry.typical_mean)
        ridge, plain = None, problem.weights is None and problem.frequency is None
        if problem.penalty is not None:
            ridge = jnp.sum(prior * frequency) * problem.penalty.matrix(problem.X, used)
        return Model(
            problem, forms, geometry, valid, used, y, offset, prior, frequency, ridge, plain
        )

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
        T, P = basis.T, self.ridge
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
            eta = self.predictors(linear)
            terms = self.terms_at(eta, expected)
            if not coarse:
                return terms
            return self.terms_at(eta.astype(jnp.float32), expected)._replace(score=terms.score)

        return Objective(
            basis,
            rows,
            quadratic,
            unit=self.geometry.unit,
            shift=0.0 if self.problem.offset is None else jnp.max(jnp.abs(self.offset)),
            canonical=is_canonical(self.problem.family, self.problem.link),
            uniform=self.geometry.unconstrained,
            user_score=user_score,
            coarse=basis.Qt.astype(jnp.float32) if coarse else None,
        )
