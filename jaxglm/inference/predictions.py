"""Predictions from the numbers in a `Fit`, with their intervals and marginal effects."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.designs.coded import Codes
from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink, MeanLink
from jaxglm.inference.clusters import Satterthwaite
from jaxglm.inference.contrasts import stderr_of, wald_statistic
from jaxglm.inference.estimability import Undetermined, tolerance
from jaxglm.inference.hypotheses import Test, test_of
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.numerics.tails import critical_value


class Predictor(NamedTuple):
    """What one model predicts with. In a batch every array has the models' axes too."""

    coef: Float[Array, " P"]
    cov: Float[Array, "K K"] | None
    basis: Float[Array, "P K"] | None
    """`cov` is the covariance of γ, where `coef` is this times γ."""
    undetermined: Undetermined | None
    """None if it is known that the data determine every direction."""
    df: Scalar | None
    """Of every t test, unless `satterthwaite` gives each its own; None for z tests."""
    satterthwaite: Satterthwaite | None
    dispersion: Array
    mean_response: Scalar
    parts: Packed[tuple[AbstractFamily, AbstractLink]]
    layout: Layout | None

    def _product(self, X: Float[Array, "n p"], coef: Float[Array, " P"]) -> Float[Array, "n *m"]:
        if self.layout is None:
            return X @ coef if isinstance(X, Codes) else dot(X, coef)
        return self.layout.linear(coef, X.T).T.reshape(len(X), *self.layout.predictor)

    def _eta(self, X: Float[Array, "n p"], offset: Array | None = None) -> Float[Array, "n *m"]:
        """η as the coefficients give it, estimable or not."""
        eta = self._product(X, self.coef)
        return eta if offset is None else eta + offset

    def means(self, eta: Float[Array, "n *m"]) -> Float[Array, "n *k"]:
        return jax.vmap(self._likelihood(eta).mean)(eta)

    def _likelihood(self, eta: Array) -> Likelihood:
        family, link = self.parts.unpack()
        return family.likelihood(link, self.layout, eta.dtype)

    def linear(self, X: Float[Array, "n p"], offset: Array | None) -> Float[Array, "n *m"]:
        return self.where_estimable(self._eta(X, offset), X, offset)

    def mean(self, X: Float[Array, "n p"], offset: Array | None) -> Float[Array, "n *k"]:
        return self.where_estimable(self.means(self._eta(X, offset)), X, offset)

    @property
    def _at_limit(self) -> Scalar:
        """The derivative in η below which a mean counts as having reached its limit."""
        return epsilon(self.coef) ** 0.5 * jnp.maximum(jnp.abs(self.mean_response), 1)

    def where_estimable(self, values: Array, X: Float[Array, "n p"], offset: Array | None) -> Array:
        """`values`, with NaN in each row whose mean is neither estimable nor at its limit."""
        if self.undetermined is None:
            return values
        eta, scale = jax.lax.stop_gradient(self._eta(X, offset)), self.undetermined.scale
        n, m = len(eta), math.prod(eta.shape[1:])
        has_mean = self._likelihood(eta).defines("mean")
        means, change = jax.linearize(self.means if has_mean else jnp.asarray, eta)
        units = jnp.eye(m, dtype=eta.dtype).reshape(m, *eta.shape[1:])
        derivatives = jax.vmap(lambda unit: change(jnp.broadcast_to(unit, eta.shape)), out_axes=-1)(
            units
        )
        k = math.prod(means.shape[1:])
        means, derivatives = jax.lax.stop_gradient(
            (means.reshape(n, k), derivatives.reshape(n, k, m))
        )

        def along(direction: Float[Array, " P"]) -> tuple[Array, Array, Array]:
            """Whether η moves, by how much the mean does, and the rounding error of that."""
            step = self._product(X, direction).reshape(n, 1, m)
            sizes = jnp.where(direction != 0, scale, 0) * jnp.max(jnp.abs(direction) / scale)
            noise = tolerance(scale) * self._product(abs(X), sizes).reshape(n, 1, m)
            moves = jnp.any(jnp.abs(step) > noise, axis=2)
            return (
                moves,
                jnp.abs(jnp.sum(derivatives * step, 2)),
                jnp.sum(jnp.abs(derivatives) * noise, 2),
            )

        # Where a family's statistics are redundant, η can move while the mean stays.
        moves, size, noise = jax.vmap(along)(self.undetermined.aliasing)
        rounding = 16 * epsilon(scale) * jnp.abs(means)
        aliased = moves & (m == 1 or ~(size <= noise + rounding))
        moves, size, _ = jax.vmap(along)(self.undetermined.separation)
        unknown = jnp.any(aliased | (moves & ~(size <= self._at_limit)), axis=(0, 2))
        return jnp.where(unknown.reshape(n, *[1] * (values.ndim - 1)), jnp.nan, values)

    def _in_basis(self, J: Float[Array, "q P"]) -> tuple[Float[Array, "q K"], Float[Array, "K K"]]:
        assert self.cov is not None and self.basis is not None
        return dot(J, self.basis), self.cov

    def errors(self, J: Float[Array, "q P"]) -> Float[Array, " q"]:
        """The standard errors of the functions with these gradients."""
        errors = stderr_of(*self._in_basis(J))
        if self.undetermined is None:
            return errors
        return jnp.where(self.undetermined.has_error(J), errors, jnp.nan)

    @property
    def _stderr(self) -> Float[Array, " P"]:
        return stderr_of(*self._in_basis(jnp.eye(len(self.coef), dtype=self.coef.dtype)))

    def degrees(self, J: Float[Array, "q P"]) -> Float[Array, " q"] | Scalar | None:
        """The degrees of freedom of those standard errors."""
        if self.satterthwaite is None:
            return self.df
        return self.satterthwaite.each(jnp.where(jnp.isfinite(J), J, 0), self._stderr)

    def wald(self, aliased: Bool[Array, " P"], L: Float[Array, "*q P"], value: Array) -> Test:
        """The test that L · coef = value."""
        rows, open_ = jnp.atleast_2d(L).astype(self.coef.dtype), self.undetermined
        # A column can be left out with no direction on record, as under a penalty.
        unexplained = aliased & (open_ is None or jnp.all(open_.aliasing == 0, axis=0))
        known = ~jnp.any((rows != 0) & unexplained, axis=1)
        known &= open_ is None or open_.has_estimate(rows)
        estimate = dot(rows, self.coef)
        chi_square, kept = wald_statistic(*self._in_basis(rows), estimate - value)
        estimate, stderr = (
            jnp.where(known, a, jnp.nan).reshape(L.shape[:-1])
            for a in (estimate, self.errors(rows))
        )
        known, q, df = ~jnp.any(jnp.isnan(stderr)), jnp.sum(kept).astype(rows.dtype), self.df
        if self.satterthwaite is not None:
            # Hotelling's T² as an F.
            wishart = self.satterthwaite.joint(rows, kept, self._stderr)
            df = wishart - q + 1
            known &= df > 0
            chi_square *= jnp.where(known, df, 1) / jnp.where(known, wishart, 1)
        chi_square = jnp.where(known, chi_square, jnp.nan)
        return test_of(chi_square, q, df, estimate=estimate, stderr=stderr)

    def _linearised(self, fn: Callable[["Predictor"], Array]) -> tuple[Array, Float[Array, "q P"]]:
        """A function of the coefficients, and the gradient of each of its elements."""
        value, change = jax.linearize(lambda coef: fn(self._replace(coef=coef)), self.coef)
        J = jax.vmap(change, out_axes=-1)(jnp.eye(len(self.coef), dtype=self.coef.dtype))
        return value, J.reshape(value.size, len(self.coef))

    def linear_functions(
        self, L: Float[Array, "q P"], offset: Rows | None
    ) -> tuple[Array, Array, Array]:
        """L · coef where it is estimable, its standard errors and their df. With an offset, the
        first two are those of the mean at that predictor."""
        L, open_ = L.astype(self.coef.dtype), self.undetermined
        value, errors, df = dot(L, self.coef), self.errors(L), self.degrees(L)
        if offset is None:
            value = value if open_ is None else jnp.where(open_.has_estimate(L), value, jnp.nan)
        else:
            slopes = jax.jvp(self.means, (value + offset,), (jnp.ones_like(value),))[1]
            value, errors = self.mean(L, offset), errors * jnp.abs(slopes)
        return value, errors, jnp.broadcast_to(jnp.inf if df is None else df, errors.shape)

    def ancillary(self) -> dict[str, tuple[Array, Array]]:
        """The likelihood's ancillary parameters, each with its error by the delta method."""
        family, layout, results = self.parts.unpack()[0], self.layout, {}
        assert isinstance(family, Likelihood) and layout is not None
        for name in family.ancillary(layout.ancillary(self.coef)):
            value, J = self._linearised(
                lambda a, k=name: family.ancillary(layout.ancillary(a.coef))[k]
            )
            errors = jnp.full(len(J), jnp.nan, J.dtype) if self.cov is None else self.errors(J)
            # A parameter that no coefficient moves is on its boundary.
            results[name] = value, jnp.where(errors > 0, errors, jnp.nan).reshape(value.shape)
        return results

    def interval(
        self, X: Float[Array, "n p"], offset: Array | None, tail: Scalar, noise: Rows | None
    ) -> Float[Array, "n *k 2"]:
        """For the mean; or, given each row's 1 / weight as `noise`, for a Normal's response."""
        family = self.parts.unpack()[0]
        signs = jnp.array([-1, 1], self.coef.dtype)

        def critical(df: Array | None) -> Array:
            return critical_value(jnp.asarray(tail, self.coef.dtype), df)

        eta, one_statistic = self._eta(X, offset), not self.layout or self.layout.statistics == 1
        if one_statistic and noise is None and eta.ndim == self.means(eta).ndim == 1:
            # On the scale of η, where the estimate is nearest to normal.
            eta, J = eta[:, None], X.astype(eta.dtype)
            half = (critical(self.degrees(J)) * self.errors(J))[:, None]
            return self.where_estimable(self._through_link(eta, eta + signs * half), X, offset)
        shares = family.predicts_shares
        there, back = (jax.scipy.special.logit, jax.nn.sigmoid) if shares else (jnp.asarray,) * 2
        value, J = self._linearised(lambda one: there(one.means(one._eta(X, offset))))
        errors, df = self.errors(J), self.degrees(J)
        if noise is not None:
            variance = errors**2 + self.dispersion * noise
            share, errors = errors**2 / variance, jnp.sqrt(variance)
            if self.satterthwaite is not None and df is not None:
                rest = 1e-12 if self.df is None else (1 - share) ** 2 / self.df
                df = 1 / (share**2 / df + rest)
        ends = back(value[..., None] + signs * (critical(df) * errors).reshape(*value.shape, 1))
        return self.where_estimable(ends, X, offset)

    def for_means(self) -> "Predictor":
        """Without the covariance, which would be copied in each call."""
        return self._replace(cov=None, basis=None, satterthwaite=None)

    def mean_slopes(self, eta: Float[Array, "n *m"]) -> tuple[Float[Array, "n k"], Array]:
        """Each row's mean, and its Jacobian in η."""
        mean = self._likelihood(eta).mean
        return self.means(eta).reshape(len(eta), -1), jax.vmap(jax.jacfwd(mean))(eta)

    def mean_changes(self, eta: Array, change: Array) -> tuple[Float[Array, "n k"], Array, Array]:
        """Each row's derivative of the mean along a change in η, and its Jacobians in the two."""

        def along(eta: Array, change: Array) -> Array:
            return jnp.atleast_1d(jax.jvp(self._likelihood(eta).mean, (eta,), (change,))[1])

        return jax.vmap(along)(eta, change), *jax.vmap(jax.jacfwd(along, (0, 1)))(eta, change)

    def effects(
        self, value: Float[Array, " q"], J: Float[Array, "parts q P"]
    ) -> tuple[Array, Array, Array]:
        """Estimates where they exist, their standard errors and their df.

        J holds their gradients, and then those of any means of which they are differences.
        """
        errors = self.errors(J[0])
        if (open_ := self.undetermined) is not None:
            separated = jax.vmap(open_.moves, (0, None))(J, open_.separation)
            limit = jnp.all(jnp.abs(dot(J[0], open_.separation.T)) <= self._at_limit, axis=1)
            gone = open_.moves(J[0], open_.aliasing) | (separated[0] & ~limit)
            value = jnp.where(gone, jnp.nan, value)
            # A mean that is only a limit has no standard error, nor has a difference from it.
            errors = jnp.where(jnp.any(separated, axis=0), jnp.nan, errors)
        df = self.degrees(J[0])
        return value, errors, jnp.broadcast_to(jnp.inf if df is None else df, errors.shape)

    def _through_link(self, eta: Float[Array, "n 1"], ends: Float[Array, "n 2"]) -> Array:
        """The means at the ends, low first. Off the link's branch, the end of the mean's range."""
        link = self.parts.unpack()[1]
        centre, slope = jax.jvp(self.means, (eta[:, 0],), (jnp.ones_like(eta[:, 0]),))
        allowed = link.allows(ends) if isinstance(link, MeanLink) else True
        means = jnp.where(allowed, jax.vmap(self.means)(ends), jnp.nan)
        low, high = jnp.where(slope < 0, means.T[::-1], means.T)
        least, most, *_ = self._likelihood(eta).range()
        low = jnp.maximum(jnp.where(low <= centre, low, -jnp.inf), least)
        high = jnp.minimum(jnp.where(high >= centre, high, jnp.inf), most)
        return jnp.where(jnp.isnan(ends), jnp.nan, jnp.stack([low, high], axis=1))
