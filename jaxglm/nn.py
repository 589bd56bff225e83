"""GLMs as layers of an equinox network."""

from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxglm.api.arguments import resolve_link
from jaxglm.api.arrays import as_numbers
from jaxglm.api.single import fit_as_traced
from jaxglm.families.base import Family
from jaxglm.families.forms import mean_at
from jaxglm.links import AbstractLink, MeanLink
from jaxglm.models.geometry import Geometry
from jaxglm.models.penalties import Ridge
from jaxglm.numerics.precision import as_floats
from jaxglm.numerics.products import dot
from jaxglm.solvers.objective import AbstractSolver


class GLMLayer(eqx.Module):
    """Fits a ridge GLM to one task's rows and predicts others. Gradients flow through the fit.

    The strength is learnable, and held as its logarithm so that it stays positive. The intercept
    is not penalised. For many tasks, use `jax.vmap(layer)`.

        eta, status = jg.nn.GLMLayer(jg.Poisson(), strength=0.1)(X, y, X_new)
    """

    family: Family
    link: AbstractLink
    log_strength: Float[Array, ""]
    intercept: bool = eqx.field(static=True)
    solver: AbstractSolver | None

    def __init__(
        self,
        family: Family,
        strength: ArrayLike = 1.0,
        intercept: bool = True,
        *,
        link: str | AbstractLink | None = None,
        solver: AbstractSolver | None = None,
    ):
        value = as_numbers("strength", strength)
        if value.ndim or not (isinstance(value, jax.core.Tracer) or 0 < value < np.inf):
            raise ValueError(f"strength must be one positive, finite number; got {strength!r}.")
        self.family, self.link = family, resolve_link(family, link)
        self.log_strength = jnp.log(*as_floats(value))
        self.intercept, self.solver = intercept, solver

    @property
    def strength(self) -> Float[Array, ""]:
        return jnp.exp(self.log_strength)

    def __call__(
        self,
        X: Float[Array, "n p"],
        y: Float[Array, " n"],
        X_new: Float[Array, "m p"],
        *,
        offset: Float[Array, " n"] | None = None,
        weights: Float[Array, " n"] | None = None,
    ) -> tuple[Float[Array, " m"], Int[Array, ""]]:
        """η for `X_new`, before any offset of its own, and the fit's status.

        η is always finite. A task whose fit fails gets the constant η of a mean near its data,
        with no gradient, and so does a row of `X_new` that is not finite. Weights of 0 pad tasks
        to one size.
        """
        X, X_new, y = as_floats(X, X_new, y)
        if X.ndim != 2 or X_new.ndim != 2 or X_new.shape[1] != X.shape[1]:
            raise ValueError(
                "X and X_new must be matrices with the same columns (for a batch of tasks use "
                f"jax.vmap); got shapes {X.shape} and {X_new.shape}."
            )
        factors = np.ones(self.intercept + X.shape[1], X.dtype)
        if self.intercept:
            X, X_new = (jnp.pad(a, ((0, 0), (1, 0)), constant_values=1) for a in (X, X_new))
            factors[0] = 0
        fit = fit_as_traced(
            X,
            y,
            self.family,
            link=self.link,
            offset=offset,
            weights=weights,
            penalty=Ridge(self.strength.astype(X.dtype), factors),
            solver=self.solver,
        )
        known = jnp.all(jnp.isfinite(X_new), axis=1)
        eta = dot(jnp.where(known[:, None], X_new, 0), jnp.where(fit.converged, fit.coef, 0))
        fallback = _plain_predictor(self.family, self.link, y, offset, weights)
        return jnp.where(fit.converged & known & jnp.isfinite(eta), eta, fallback), fit.status


def _plain_predictor(
    family: Family, link: AbstractLink, y: Array, offset: Any, weights: Any
) -> Float[Array, ""]:
    """A feasible η for a mean near the usable responses."""
    family, link, y, offset, weights = jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf,
        (family, link, y, offset, weights),
    )
    forms, offset = family.forms(y.dtype), 0.0 if offset is None else offset
    usable = (
        jax.vmap(forms.row_valid)(y)
        & jnp.isfinite(offset)
        & (True if weights is None else weights > 0)
    )
    eta = Geometry.of(
        family, forms, link, jnp.where(usable, y, 0), usable.astype(y.dtype)
    ).typical_predictor
    eta -= jnp.sum(jnp.where(usable, offset, 0)) / jnp.maximum(jnp.sum(usable), 1)
    return jnp.where(jnp.isfinite(eta), eta, 0).astype(y.dtype)


class GLMHead(eqx.Module):
    """The last layer of a network whose output is a GLM's η, trained by its likelihood.

    head = jg.nn.GLMHead(jg.Poisson(), 32, key=key)
    loss = head.loss(features, y)
    """

    family: Family
    link: AbstractLink
    coef: Float[Array, " p"]
    intercept: Float[Array, ""] | None

    def __init__(
        self,
        family: Family,
        in_features: int,
        *,
        key: PRNGKeyArray,
        link: str | AbstractLink | None = None,
        intercept: bool = True,
    ):
        if not (isinstance(in_features, int | np.integer) and in_features > 0):
            raise ValueError(f"in_features must be a positive integer; got {in_features!r}.")
        self.family, self.link = family, resolve_link(family, link)
        # Small coefficients about a feasible η, so that the first loss is finite under any link.
        self.coef = jax.random.normal(key, (in_features,)) * 0.01 / in_features**0.5
        nothing = jnp.full(1, jnp.nan, self.coef.dtype)
        self.intercept = (
            _plain_predictor(family, self.link, nothing, None, None) if intercept else None
        )

    def __call__(
        self, X: Float[Array, "*rows p"], offset: Float[Array, "*rows"] | None = None
    ) -> Float[Array, "*rows"]:
        """η, for one row of features or for many."""
        if jnp.shape(X)[-1:] != self.coef.shape:
            raise ValueError(
                f"X must have {len(self.coef)} features on its last axis; got shape {jnp.shape(X)}."
            )
        _check_rows(X, offset=offset)
        return (
            dot(X, self.coef)
            + (0 if self.intercept is None else self.intercept)
            + (0 if offset is None else offset)
        )

    def predict(
        self, X: Float[Array, "*rows p"], offset: Float[Array, "*rows"] | None = None
    ) -> Float[Array, "*rows"]:
        """The mean."""
        eta = self(X, offset)
        forms = self.family.forms(eta.dtype)
        return jnp.vectorize(lambda eta: forms.row_mean(eta, self.link))(eta)

    def loss(
        self,
        X: Float[Array, "*rows p"],
        y: Float[Array, "*rows"],
        *,
        offset: Float[Array, "*rows"] | None = None,
        weights: Float[Array, "*rows"] | None = None,
    ) -> Float[Array, ""]:
        """The weighted mean negative log-likelihood at φ = 1.

        Where the family has no density it is half the mean deviance, which differs by a constant.
        A weight of 0 removes its row. It is NaN if any other row is invalid or infeasible.
        """
        _check_rows(X, y=y, offset=offset, weights=weights)
        X, y, w = as_floats(X, y, jnp.ones(jnp.shape(y)) if weights is None else weights)
        used, forms = w != 0, self.family.forms(y.dtype)
        eta = self(
            jnp.where(used[..., None], X, 0), None if offset is None else jnp.where(used, offset, 0)
        )
        spare = _plain_predictor(self.family, self.link, y.ravel(), None, w.ravel())
        eta = jnp.where(used, eta, spare).astype(y.dtype)
        y = jnp.where(used, y, jax.lax.stop_gradient(mean_at(self.family, spare, self.link)))

        def row(y: Array, eta: Array) -> Array:
            peak = forms.row_log_peak(y, jnp.ones_like(y))
            valid = forms.row_valid(y) & (
                self.link.allows(eta) if isinstance(self.link, MeanLink) else True
            )
            loss = forms.row_deviance(y, eta, self.link) / 2 - jnp.where(jnp.isnan(peak), 0, peak)
            return jnp.where(valid & jnp.isfinite(forms.row_loss(eta, self.link)(y)), loss, jnp.nan)

        total = jnp.sum(jnp.where(w < 0, jnp.nan, w) * jnp.vectorize(row)(y, eta))
        return total / jnp.where(jnp.any(used), jnp.sum(w), 1)


def _check_rows(X: Array, **others: Array | None) -> None:
    for name, value in others.items():
        if value is not None and jnp.shape(value) != jnp.shape(X)[:-1]:
            raise ValueError(
                f"{name} must have shape {jnp.shape(X)[:-1]}, one value for each row of X; "
                f"got {jnp.shape(value)}."
            )
