"""A model at its estimates, and the tests that need its rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.alpha import with_alpha
from jaxglm.estimation.certificate import residual_sums
from jaxglm.estimation.model import Model, row_terms
from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.families.forms import slope
from jaxglm.families.links import LINKS
from jaxglm.inference.fitting import model_of
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.objective import Objective


@dataclass(frozen=True)
class Fitted:
    """A model of either kind, with each row's η at the estimates."""

    model: Any
    estimates: Estimates
    eta: Float[Array, "*m n"]

    @staticmethod
    def of(problem: Problem, estimates: Estimates) -> "Fitted":
        model, Xt = model_of(problem), problem.design.cleaned().T
        coef = jnp.where(model.valid, estimates.coef, 0)
        if isinstance(model, Model):
            return Fitted(model, estimates, model.predictors(dot(coef, Xt)))
        linear = model.layout.linear(coef, Xt) / model.landmarks.unit[:, None]
        return Fitted(model, estimates, model.predictors(linear))

    @property
    def regular(self) -> Bool[Array, ""]:
        """Whether the estimates are an optimum, or its limit, away from any boundary."""
        status = self.estimates.status
        return (status == Status.CONVERGED) | (status == Status.SEPARATED)

    @property
    def means(self) -> Rows:
        link, forms = self.model.problem.link, self.model.forms
        return jax.vmap(lambda eta: forms.row_mean(eta, link))(self.eta)

    def information(self) -> tuple[Objective, Rows, Float[Array, "p p"], Bool[Array, ""]]:
        """The objective, the working weights, the inverse information and whether it is sound."""
        model, held = self.model, self.estimates
        design, w = model.problem.design, model.terms_at(self.eta, True).curvature
        # The rows that a separated fit has left behind must not count towards its rank.
        faded = jnp.any(held.diverging) & (w < epsilon(w) ** 0.8 * jnp.max(w))
        basis = jax.lax.stop_gradient(design._replace(weights=model.used & ~faded).basis(False))
        Qt, w = dot(basis.T.T, design.cleaned().T), jnp.where(faded, 0, w)
        objective = model.objective(basis._replace(Qt=Qt))
        if objective.sparsity is not None:
            objective = objective.on_active_set(objective.penalised_part(held.coef), w)
        return objective, w, *objective.inverse(w, True)

    def matches(self) -> Bool[Array, ""]:
        """Whether the rows are the ones that gave the estimates, as far as those can tell."""
        model, held = self.model, self.estimates
        eps = epsilon(self.eta)
        pairs = [(jnp.sum(model.frequency), held.nobs, jnp.zeros(()))]
        if isinstance(model, Model):
            model = model if held.alpha is None else with_alpha(model, held.alpha)
            _, score, w = model.terms_at(self.eta, True)
            deviance, _ = residual_sums(model, self.eta, score, w)
            # A separated row is only near its limit, and its own information has faded.
            typical = jnp.full_like(self.eta, model.geometry.typical_predictor)
            slack = (held.status == Status.SEPARATED) * model.terms_at(typical, True).curvature
            floor = jnp.sum(eps**0.7 * w + eps**0.45 * slack) * model.geometry.unit**2
            pairs.append((deviance, jnp.where(self.regular, held.deviance, jnp.nan), floor))
        differs = [jnp.abs(a - b) > eps**0.3 * jnp.abs(b) + floor for a, b, floor in pairs]
        return (held.status == Status.INVALID) | (model.valid & ~jnp.any(jnp.stack(differs)))


def dispersion_score(fitted: Fitted) -> tuple[Scalar, Scalar, Scalar]:
    """Farrington's statistic for φ = 1, its mean, and its variance.

    It is Pearson's, less the part that the score explains: Σ w (y − μ)² / V − (y − μ) V′ / V. Its
    variance, Σ 2 + V″ / w, holds for small counts, where that of Pearson's own is far above 2n.
    """
    model, held = fitted.model, fitted.estimates
    family, typical = model.problem.family, model.geometry.typical_mean

    def variance(mean: Scalar) -> Scalar:
        return 1 / row_terms(family, model.forms, LINKS["identity"], mean, mean, False).curvature

    # A separated row is fitted exactly, whatever the dispersion.
    w = model.terms_at(fitted.eta, True).curvature / jnp.where(model.used, model.weight, 1)
    informative = model.used & (w > epsilon(w) ** 0.8 * jnp.max(w))
    means = jnp.where(informative, fitted.means, typical)
    V, first, second = (
        jax.vmap(f)(means) for f in (variance, slope(variance), slope(slope(variance)))
    )
    count, gap = jnp.where(informative, model.frequency, 0), model.y - means
    total = jnp.sum(count * gap * (model.prior * gap - first) / V)
    each = 2 + second / model.prior
    spread = jnp.sum(count * jnp.where(each > 1e-3, each, 0)) / jnp.sum(count)
    df = held.df_dispersion
    total -= jnp.sum(count) - df - jnp.minimum(jnp.sum(count) - df, held.df_model)
    return jnp.where(fitted.regular, total, jnp.nan), df, spread * df


def score_statistic(fitted: Fitted, added: Float[Array, "n q"]) -> tuple[Scalar, Scalar]:
    """Rao's statistic for more columns, at φ = 1, and by how much they raise the rank."""
    model, held = fitted.model, fitted.estimates
    problem = model.problem
    wider = problem.design._replace(X=jnp.concatenate([problem.X, added], axis=1))
    basis = jax.lax.stop_gradient(wider.basis(False))
    objective = model.objective(basis._replace(Qt=dot(basis.T.T, wider.cleaned().T)))
    _, score, w = model.terms_at(fitted.eta, True)
    gradient, (inverse, accurate) = objective.project(score), objective.inverse(w, True)
    gained = jnp.sum(~objective.basis.aliased) - held.df_model
    finite = jnp.all(jnp.isfinite(added) | ~model.used[:, None])
    statistic = jnp.sum(gradient * apply(inverse, gradient))
    return jnp.where(fitted.regular & accurate & finite, statistic, jnp.nan), gained
