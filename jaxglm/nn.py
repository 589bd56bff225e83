"""GLMs as layers of an equinox network."""

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink
from jaxglm.fit import fit_as_traced
from jaxglm.inference.heldout import Predictive
from jaxglm.numerics.compiling import filter_jit, unchecked
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import as_floats
from jaxglm.numerics.products import dot
from jaxglm.penalties.ridge import Ridge
from jaxglm.runtime.arguments import resolve, resolve_link
from jaxglm.runtime.arrays import as_numbers
from jaxglm.runtime.heldout import HeldOut
from jaxglm.solvers.base import AbstractSolver


class GLMLayer(eqx.Module):
    """Fits a ridge GLM to one task's rows and predicts others. Gradients flow through the fit.

    The strength is learnable, and stored as its logarithm so that it stays positive. The intercept
    is not penalised. For many tasks, use `jax.vmap(layer)`.

        eta, status = jg.nn.GLMLayer(jg.Poisson(), strength=0.1)(X, y, X_new)
    """

    family: AbstractFamily
    link: AbstractLink
    log_strength: Float[Array, ""]
    intercept: bool = eqx.field(static=True)
    solver: AbstractSolver | None = eqx.field(static=True)

    def __init__(
        self,
        family: AbstractFamily,
        strength: ArrayLike = 1.0,
        intercept: bool = True,
        *,
        link: str | AbstractLink | None = None,
        solver: AbstractSolver | None = None,
    ):
        value = as_numbers("strength", strength)
        if value.ndim or not (isinstance(value, jax.core.Tracer) or 0 < value < np.inf):
            raise ValueError(f"strength must be one positive, finite number; got {strength!r}.")
        self.family, self.link = family, resolve_link(_without_added_columns(family), link)
        self.log_strength = jnp.log(*as_floats(value))
        self.intercept, self.solver = intercept, solver

    @property
    def strength(self) -> Float[Array, ""]:
        return jnp.exp(self.log_strength)

    def __call__(
        self,
        X: Float[Array, "n p"],
        y: Float[Array, "n *response"],
        X_new: Float[Array, "m p"],
        *,
        offset: Float[Array, "n *k"] | None = None,
        weights: Float[Array, " n"] | None = None,
    ) -> tuple[Float[Array, "m *k"], Int[Array, ""]]:
        """η for `X_new`, before any offset of its own, and the fit's status.

        η is always finite. A task whose fit fails gets the constant η of a mean near its data,
        with no gradient, and so does a row of `X_new` that is not finite. Weights of 0 pad tasks
        to one size. For a vector family each row has a vector η: a Multinomial's holds the logits
        of the classes from 1, against class 0.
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
            cov=None if self.solver is None or self.solver.uses_hessian else "expected",
        )
        known = jnp.all(jnp.isfinite(X_new), axis=1)
        eta = dot(jnp.where(known[:, None], X_new, 0), jnp.where(fit.converged, fit.coef, 0))
        fallback = _plain_predictor(fit.family, self.link, fit._layout, y, offset, weights)
        known &= fit.converged & jnp.all(jnp.isfinite(eta.reshape(len(eta), -1)), axis=1)
        return jnp.where(known.reshape(-1, *[1] * fallback.ndim), eta, fallback), fit.status

    def deviance(
        self,
        y: Float[Array, "m *response"],
        eta: Float[Array, "m *k"],
        *,
        weights: Float[Array, " m"] | None = None,
    ) -> Float[Array, " m"]:
        """Each new row's deviance at the η that the layer gave it, times its weight."""
        return self._held_out(y, eta, 1.0).score(Predictive.deviance, y, weights)

    def log_prob(
        self,
        y: Float[Array, "m *response"],
        eta: Float[Array, "m *k"],
        dispersion: ArrayLike = 1.0,
        *,
        weights: Float[Array, " m"] | None = None,
    ) -> Float[Array, " m"]:
        """Each new row's log-density at the η that the layer gave it, as `Fit.log_prob`."""
        return self._held_out(y, eta, dispersion).score(Predictive.log_prob, y, weights)

    def _held_out(self, y: Array, eta: Array, dispersion: ArrayLike) -> HeldOut:
        eta, family = as_numbers("eta", eta), self.family
        if family.response_type == "class" and not family.class_count() and eta.ndim == 2:
            family = family.with_classes(eta.shape[1] + 1)
        X = np.ones((*eta.shape[:1], 1))
        like = resolve(X, y, family, link=self.link)
        if like.alpha_method is not None:
            raise ValueError(
                "η does not hold a task's estimate of alpha: give the layer its alpha."
            )
        if not eta.ndim or eta.shape[1:] != (like.layout.predictor if like.layout else ()):
            raise ValueError(
                "eta must be the layer's output for one task (for a batch of tasks use jax.vmap); "
                f"got shape {eta.shape}."
            )
        parts = Packed.of((like.family, like.link))
        return HeldOut(eta, as_numbers("dispersion", dispersion), parts, like.layout)


@filter_jit
def _without_added_columns(family: AbstractFamily) -> AbstractFamily:
    if isinstance(family, Likelihood) and family.ancillary_columns() is not None:
        raise ValueError(
            f"A layer has one design for all its predictors, and {type(family).__name__} needs "
            "its own. Call jaxglm.fit in your network: it has the same gradients."
        )
    return family


def _plain_predictor(
    family: AbstractFamily,
    link: AbstractLink,
    layout: Layout | None,
    y: Array,
    offset: Array | None,
    weights: Array | None,
) -> Float[Array, "*k"]:
    """A feasible η for a mean near the usable responses."""
    family, link, y, offset, weights = jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf,
        (family, link, y, offset, weights),
    )
    likelihood, shape = (
        family.likelihood(link, layout, y.dtype, y[0]),
        layout.predictor if layout else (),
    )
    offset = jnp.zeros((len(y), 1)) if offset is None else jnp.reshape(offset, (len(y), -1))
    usable = jax.vmap(likelihood.is_valid)(y) & jnp.all(jnp.isfinite(offset), axis=1)
    usable &= True if weights is None else weights > 0
    eta = likelihood.domain(y.T, usable.astype(y.dtype), shape, None).null.eta
    eta -= jnp.sum(offset, axis=0, where=usable[:, None]) / jnp.maximum(jnp.sum(usable), 1)
    return jnp.where(jnp.isfinite(eta), eta, 0).astype(y.dtype).reshape(shape)


class GLMHead(eqx.Module):
    """The last layer of a network whose output is a GLM's η, trained by its likelihood.

    Where a response is a vector, give its length as `response_size`.

        head = jg.nn.GLMHead(jg.Poisson(), 32, key=key)
        loss = head.loss(features, y)
    """

    family: AbstractFamily
    link: AbstractLink
    coef: Float[Array, "p *k"]
    intercept: Float[Array, "*k"] | None
    _layout: Layout | None = eqx.field(static=True, repr=False)

    def __init__(
        self,
        family: AbstractFamily,
        in_features: int,
        *,
        key: PRNGKeyArray,
        link: str | AbstractLink | None = None,
        intercept: bool = True,
        response_size: int | None = None,
    ):
        if not (isinstance(in_features, int | np.integer) and in_features > 0):
            raise ValueError(f"in_features must be a positive integer; got {in_features!r}.")
        if family.response_type == "class" and not (family.class_count() or response_size):
            raise ValueError("A head must know how many classes there are: give num_classes.")
        nothing = np.full((1, response_size) if response_size else 1, np.nan)
        like = resolve(np.ones((1, 1)), nothing, _without_added_columns(family), link=link)
        if like.alpha_method is not None:
            raise ValueError("A head does not estimate a NegativeBinomial's alpha: give it.")
        self.family, self.link, self._layout = like.family, like.link, like.layout
        # Small coefficients about a feasible η, so that the first loss is finite under any link.
        shape = (in_features, *(like.layout.predictor if like.layout else ()))
        self.coef = jax.random.normal(key, shape) * 0.01 / in_features**0.5
        with unchecked():
            y = jnp.asarray(nothing, self.coef.dtype)
            eta = self._plain(y, None)
            if not family.has_link:
                # A loss tells where it is feasible only by being finite.
                loss = self.family.likelihood(self.link, like.layout, y.dtype).loss
                points = eta + jnp.array([0, 0.5, 1, -1], y.dtype).reshape(-1, *[1] * eta.ndim)
                losses = jax.vmap(loss, (None, 0))(jnp.ones_like(y[0]), points)
                eta = points[jnp.argmax(jnp.isfinite(losses))]
        self.intercept = eta if intercept else None

    def _plain(self, y: Array, weights: Array | None) -> Array:
        return _plain_predictor(self.family, self.link, self._layout, y, None, weights)

    def __call__(
        self, X: Float[Array, "*rows p"], offset: Float[Array, "*rows"] | None = None
    ) -> Float[Array, "*rows"]:
        """η, for one row of features or for many."""
        if jnp.shape(X)[-1:] != self.coef.shape[:1]:
            raise ValueError(
                f"X must have {len(self.coef)} features on its last axis; got shape {jnp.shape(X)}."
            )
        _check_rows(X, self.coef.shape[1:], offset=offset)
        return (
            dot(X, self.coef)
            + (0 if self.intercept is None else self.intercept)
            + (0 if offset is None else offset)
        )

    def predict(
        self, X: Float[Array, "*rows p"], offset: Float[Array, "*rows"] | None = None
    ) -> Float[Array, "*rows"]:
        """The mean."""
        return self._means(self(X, offset))

    @filter_jit
    def _means(self, eta: Array) -> Array:
        means = jax.vmap(self.family.likelihood(self.link, self._layout, eta.dtype).mean)
        values = means(eta.reshape(-1, *self.coef.shape[1:]))
        return values.reshape(eta.shape[: eta.ndim + 1 - self.coef.ndim] + values.shape[1:])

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
        layout, predictor = self._layout, self.coef.shape[1:]
        response = layout.response if layout else ()
        _check_rows(X, response, y=y)
        _check_rows(X, predictor, offset=offset)
        _check_rows(X, (), weights=weights)
        X, y, w = as_floats(X, y, jnp.ones(jnp.shape(X)[:-1]) if weights is None else weights)
        return self._loss(X, y, w, None if offset is None else jnp.asarray(offset))

    @filter_jit
    def _loss(self, X: Array, y: Array, w: Array, offset: Array | None) -> Array:
        layout, predictor, response = self._layout, self.coef.shape[1:], y.shape[w.ndim :]
        X, y, w = X.reshape(-1, X.shape[-1]), y.reshape(-1, *response), w.ravel()
        used, likelihood = w != 0, self.family.likelihood(self.link, layout, y.dtype, y[0])

        def in_use(values: Array, spare: ArrayLike) -> Array:
            return jnp.where(used, values.T, jax.lax.stop_gradient(jnp.asarray(spare))[..., None]).T

        offset = None if offset is None else in_use(offset.reshape(-1, *predictor), 0.0)
        eta = in_use(self(in_use(X, 0.0), offset), self._plain(y, w)).astype(y.dtype)
        y = in_use(y, y[jnp.argmax(jax.vmap(likelihood.is_valid)(y))])

        def row(y: Array, eta: Array) -> Array:
            one, plain = jnp.ones((), y.dtype), likelihood.loss(y, eta)
            loss = (
                plain
                if layout or not likelihood.has_deviance
                else likelihood.unit_deviance(y, eta) / 2
            )
            if self.family.has_density:
                density = likelihood.log_prob(y, eta, one, one)
                loss = jnp.where(jnp.isnan(density), jnp.nan_to_num(loss), -density)
            return jnp.where(likelihood.is_valid(y) & jnp.isfinite(plain), loss, jnp.nan)

        total = jnp.sum(jnp.where(w < 0, jnp.nan, w) * in_use(jax.vmap(row)(y, eta), 0.0))
        return total / jnp.where(jnp.any(used), jnp.sum(w), 1)


def _check_rows(X: Array, each: tuple[int, ...], **others: Array | None) -> None:
    for name, value in others.items():
        if value is not None and jnp.shape(value) != (want := jnp.shape(X)[:-1] + each):
            raise ValueError(
                f"{name} must have shape {want}, one for each row of X; got {jnp.shape(value)}."
            )
