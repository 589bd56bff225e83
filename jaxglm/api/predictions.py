"""Predictions from the numbers in a `Fit`, with their intervals and marginal effects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.families.base import Family
from jaxglm.families.categorical import Multinomial
from jaxglm.families.vectors import Beta, Dirichlet
from jaxglm.inference.contrasts import stderr_of
from jaxglm.inference.tails import critical_value
from jaxglm.links import AbstractLink, MeanLink
from jaxglm.models.layout import Layout, forms_of
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Rows, Scalar


class Predictor(NamedTuple):
    """What one model predicts with. In a batch every array has the models' axes too."""

    coef: Float[Array, " P"]
    cov: Float[Array, "P P"] | None
    aliased: Bool[Array, " P"]
    df: Scalar | None
    dispersion: Array
    parts: Packed[tuple[Family, AbstractLink]]
    layout: Layout | None

    def linear(self, X: Float[Array, "n p"], offset: Array | None = None) -> Float[Array, "n *m"]:
        if self.layout is None:
            eta = dot(X, self.coef)
        else:
            eta = self.layout.linear(self.coef, X.T).T.reshape(len(X), *self.layout.predictor)
        return eta if offset is None else eta + offset

    def means(self, eta: Float[Array, "n *m"]) -> Float[Array, "n *k"]:
        family, link = self.parts.unpack()
        forms = forms_of(family, self.layout, eta.dtype)
        return jax.vmap(lambda eta: forms.row_mean(eta, link))(eta)

    def mean(self, X: Float[Array, "n p"], offset: Array | None) -> Float[Array, "n *k"]:
        return self.means(self.linear(X, offset))

    def with_errors(self, fn: Callable[["Predictor"], Array]) -> tuple[Array, Array]:
        """A function of the coefficients, and its standard errors by the delta method."""
        assert self.cov is not None
        value, change = jax.linearize(lambda coef: fn(self._replace(coef=coef)), self.coef)
        J = jax.vmap(change, out_axes=-1)(jnp.eye(len(self.coef), dtype=self.coef.dtype))
        errors = stderr_of(J.reshape(value.size, -1), self.cov, self.aliased)
        return value, errors.reshape(value.shape)

    def interval(
        self, X: Float[Array, "n p"], offset: Array | None, tail: Scalar, noise: Rows | None
    ) -> Float[Array, "n *k 2"]:
        """For the mean; or, given each row's 1 / weight as `noise`, for a Normal's response."""
        assert self.cov is not None
        family = self.parts.unpack()[0]
        critical = critical_value(jnp.asarray(tail, self.coef.dtype), self.df)
        signs = jnp.array([-1, 1], self.coef.dtype)
        if self.layout is None and noise is None:
            # On the scale of η, where the estimate is nearest to normal.
            eta = self.linear(X, offset)[:, None]
            half = critical * stderr_of(X.astype(eta.dtype), self.cov, self.aliased)[:, None]
            return self._through_link(eta, eta + signs * half)
        shares = isinstance(family, Multinomial | Beta | Dirichlet)
        there, back = (jax.scipy.special.logit, jax.nn.sigmoid) if shares else (jnp.asarray,) * 2
        value, errors = self.with_errors(lambda one: there(one.mean(X, offset)))
        errors = errors if noise is None else jnp.sqrt(errors**2 + self.dispersion * noise)
        return back(value[..., None] + signs * critical * errors[..., None])

    def effect(
        self, X: Array, offset: Array | None, other: Array, share: Rows, discrete: bool
    ) -> tuple[Array, Array]:
        """The mean change from X to `other`, or the mean slope along `other`; and its error."""

        def average(one: Predictor) -> Array:
            if discrete:
                changes = one.mean(other, offset) - one.mean(X, offset)
            else:
                changes = jax.jvp(one.means, (one.linear(X, offset),), (one.linear(other),))[1]
            return dot(share, changes)

        return self.with_errors(average)

    def _through_link(self, eta: Float[Array, "n 1"], ends: Float[Array, "n 2"]) -> Array:
        """The means at the ends, low first. Off the link's branch, the end of the mean's range."""
        family, link = self.parts.unpack()
        centre, slope = jax.jvp(self.means, (eta[:, 0],), (jnp.ones_like(eta[:, 0]),))
        allowed = link.allows(ends) if isinstance(link, MeanLink) else True
        means = jnp.where(allowed, jax.vmap(self.means)(ends), jnp.nan)
        low, high = jnp.where(slope < 0, means.T[::-1], means.T)
        least, most, *_ = family.forms(eta.dtype).mean_range()
        low = jnp.maximum(jnp.where(low <= centre, low, -jnp.inf), least)
        high = jnp.minimum(jnp.where(high >= centre, high, jnp.inf), most)
        return jnp.where(jnp.isnan(ends), jnp.nan, jnp.stack([low, high], axis=1))


def predict(
    method: Callable[..., Any], predictor: Predictor, X: Any, offset: Any, *more: Any
) -> Any:
    """A method of `Predictor` for each model. X and the offset are shared or each model's own."""
    return _predict(Packed.of((method, more)), predictor, X, offset)


@numpy_in_numpy_out
@jit
def _predict(call: Packed[Any], predictor: Predictor, X: Array, offset: Array | None) -> Any:
    method, more = call.unpack()
    shared_rank = 1 + (len(predictor.layout.predictor) if predictor.layout else 0)
    axes = (
        0,
        0 if X.ndim > 2 else None,
        0 if offset is not None and offset.ndim > shared_rank else None,
    )

    def each(one: Predictor, X: Array, offset: Array | None) -> Any:
        return method(one, X, offset, *more)

    for _ in predictor.coef.shape[:-1]:
        each = jax.vmap(each, axes)
    return each(predictor, X, offset)
