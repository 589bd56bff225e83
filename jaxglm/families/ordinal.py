"""The cumulative link model for ordered classes.

Its predictors are X β − θ₀ and the distances θₖ − θ₀ of the other thresholds. With θ₀ as an
intercept, X's columns are centred like any model's, and a constant among them is aliased.
"""

from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.discrete import Bernoulli
from jaxglm.families.domain import Domain, NullPredictor, Recession
from jaxglm.families.likelihood import Likelihood, second_order_by_row
from jaxglm.families.links import AbstractLink, Cauchit, Logit, MeanLink, NamedLink
from jaxglm.families.rows import Data, RowTerms, Sums
from jaxglm.numerics.precision import namespace
from jaxglm.numerics.products import fused_sum
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar, Vector
from jaxglm.numerics.special import epsilon, expm1, where
from jaxglm.numerics.tails import Tails


class Ordinal(Likelihood):
    """Ordered labels 0 to K − 1, with P(y ≤ k) = g⁻¹(thresholds[k] − X β), as in `MASS::polr`.

    The link g is the logit unless the fit is given another. The thresholds take the place of an
    intercept. A fit predicts the probabilities of all the classes.

        fit = jg.fit(X, grade, jg.Ordinal(), link="probit")
        fit.coef, fit.thresholds
    """

    num_classes: int | None = eqx.field(default=None, static=True)

    response_type = "ordered"
    is_self_contained = True
    predicts_shares = True
    support_advice = " A label is a whole number from 0 to num_classes − 1."
    status_messages: ClassVar = {
        "SEPARATED": (
            "No finite optimum exists: the coefficients marked in `diverging` put some rows in "
            "their classes for certain, so those have no estimate. Test them with lr_test, merge "
            "classes or levels, or add penalty=jaxglm.Ridge(strength)."
        ),
        "INVALID": (
            "A class never occurs, where the models of a batch must all have the same classes; or "
            "a label is not a whole number from 0; or the input holds a value that is not finite, "
            "or a negative weight. Fit that model alone."
        ),
    }

    def __check_init__(self) -> None:
        count = self.num_classes
        if count is not None and not (isinstance(count, int | np.integer) and count >= 2):
            raise ValueError(f"num_classes must be a whole number of at least 2; got {count!r}.")

    def loss(self, y: Array, eta: Array) -> Scalar:
        return _Cumulative(Logit(), len(eta) + 1).loss(y, eta)

    def mean(self, eta: Array) -> Vector:
        return _Cumulative(Logit(), len(eta) + 1).mean(eta)

    def log_tails(self, y: Array, eta: Array) -> tuple[Tails, Tails]:
        return _Cumulative(Logit(), len(eta) + 1).log_tails(y, eta)

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> Likelihood:
        if not isinstance(link, MeanLink) or getattr(link, "means", (0, 1)) != (0, 1):
            raise ValueError(
                "The link of an Ordinal must lead to a probability, as the logit, probit and "
                f"cloglog do; got {link.name!r}."
            )
        assert layout is not None
        return _Cumulative(link, layout.predictors + 1)

    def linked_family(self) -> AbstractFamily:
        return Bernoulli()

    def takes_vector_response(self, size: int) -> bool:
        return False

    def class_count(self) -> int | None:
        return self.num_classes

    def with_classes(self, count: int) -> "Ordinal":
        return Ordinal(count)

    def ancillary_columns(self) -> tuple[int, int]:
        return 1, (self.num_classes or 2) - 2

    def ancillary(self, coef: Array) -> dict[str, Array]:
        first = -coef[..., :1]
        return {"thresholds": namespace(coef).concatenate([first, first + coef[..., 1:]], axis=-1)}


class _Cumulative(Likelihood):
    """A row's loss depends on two numbers only: the ends of its class, less its X β."""

    link: MeanLink
    classes: int = eqx.field(static=True)

    @property
    def is_canonical(self) -> bool:
        """The loss is convex where the link's density is log-concave."""
        return isinstance(self.link, NamedLink) and not isinstance(self.link, Cauchit)

    def in_support(self, y: Array) -> Flag:
        return (y >= 0) & (y < self.classes) & (y == jnp.round(y))

    def absent_classes(self, y: Rows, used: Bool[Array, " n"]) -> Bool[Array, " classes"]:
        return ~jnp.any((y == self._labels(y)) & used, axis=1)

    def _labels(self, y: Array) -> Array:
        return np.arange(self.classes, dtype=y.dtype).reshape(-1, *[1] * y.ndim)  # pyright: ignore[reportReturnType]

    def _read(self, y: Array) -> tuple[Array, Array, Array]:
        """The label, and whether its class has no lower end and no upper."""
        return y, y == 0, y == self.classes - 1

    def slopes(self, y: Array) -> tuple[Array, Array]:
        """The derivatives in η of the lower end and of the upper, which are linear in it."""
        k = self._labels(y := self._read(y)[0])[:-1]
        low, high = (where(k == 0, -1, (k == end).astype(y.dtype)) for end in (y - 1, y))
        return low, high

    def _between(self, y: Array, low: Array, high: Array) -> Array:
        """−log(F(high) − F(low)), from the tail in which the two do not cancel."""
        link, (_, first, last) = self.link, self._read(y)
        upper = last | (~first & (low + high > 0))
        large = where(upper, link.log_complement(low), link.log_mean(high))
        small = where(upper, link.log_complement(high), link.log_mean(low))
        share = -expm1(where(first | last, -1, small - large))
        return where(first & last, 0, -large - where(first | last, 0, jnp.log(share)))

    def loss(self, y: Array, eta: Array) -> Scalar:
        return self._between(y, *(jnp.sum(slope * eta) for slope in self.slopes(y)))

    def saturated(self, y: Array) -> Scalar:
        return jnp.zeros((), y.dtype)

    def terms(self, data: Data, eta: Predictors, expected: Flag) -> RowTerms:
        if not (self.is_canonical or isinstance(expected, bool)):
            return super().terms(data, eta, expected)
        y = data.y.astype(eta.dtype)
        low, high = self.slopes(y)
        ends: PyTree = [sum(slope[k] * eta[k] for k in range(len(eta))) for slope in (low, high)]
        loss, (down, up), ((a, b), (_, c)) = second_order_by_row(
            lambda *ends: data.weigh(jax.vmap(self._between, -1)(y, *ends)), ends
        )
        curvature = low[:, None] * (a * low + b * high) + high[:, None] * (b * low + c * high)
        return RowTerms(loss, down * low + up * high, curvature)

    def sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        deviance = 2 * fused_sum(terms.loss)
        return Sums(deviance, jnp.full_like(deviance, jnp.nan))

    def log_likelihood(
        self, data: Data, eta: Predictors, sums: Sums, dispersion: Array
    ) -> tuple[Scalar, int]:
        return where(dispersion == 1, -sums.deviance / 2, jnp.nan), 0

    def mean(self, eta: Array) -> Vector:
        labels = jnp.arange(self.classes, dtype=eta.dtype)
        return jnp.exp(-jax.vmap(self.loss, (0, None))(labels, eta))

    def log_tails(self, y: Array, eta: Array) -> tuple[Tails, Tails]:
        link, (low, high) = self.link, (jnp.sum(slope * eta) for slope in self.slopes(y))
        first, last = y == 0, y == self.classes - 1
        at = where(last, 0, link.log_mean(high)), where(last, -np.inf, link.log_complement(high))
        return at, (
            where(first, -np.inf, link.log_mean(low)),
            where(first, 0, link.log_complement(low)),
        )

    def residual(self, y: Array, eta: Array) -> Vector:
        return (y == self._labels(y)) - self.mean(eta)

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar, dispersion: Array) -> Array:
        label = jax.random.categorical(key, jnp.log(self.mean(eta))).astype(eta.dtype)
        return where(jnp.all(jnp.isfinite(eta)), label, jnp.nan)

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        y = self.placeholders(y, weight != 0)
        if null is None:
            # With half a row more in each class, the thresholds are in order whatever the data.
            counts = jnp.sum((y == self._labels(y)) * weight, axis=1) + jnp.mean(weight) / 2
            quantile = (self.link if isinstance(self.link, NamedLink) else Logit()).predictor
            cuts = jax.vmap(quantile)(jnp.cumsum(counts)[:-1] / jnp.sum(counts))
            units = jnp.minimum(jnp.diff(cuts, prepend=-jnp.inf), 1)
            null = NullPredictor.of(jnp.append(-cuts[0], cuts[1:] - cuts[0]), units)
        return _InOrder(null, y, likelihood=self)


class _Censored(_Cumulative):
    """A response is a label, and two flags for the ends of its class that are at infinity."""

    def _read(self, y: Array) -> tuple[Array, Array, Array]:
        label, first, last = super()._read(y[0])
        return label, first | (y[1] > 0), last | (y[2] > 0)


@dataclass(frozen=True, kw_only=True)
class _InOrder(Domain):
    """Thresholds that cross have no loss. But since each class occurs, the loss rises without limit
    before they meet, so no optimum is near that edge."""

    likelihood: _Cumulative

    @property
    def unconstrained(self) -> Flag:
        return True

    def recession(self, data: Data) -> Recession | None:
        """A row gains as the lower end of its class falls, and as the upper rises."""
        own, y = self.likelihood, data.y
        if not (own.is_canonical and isinstance(own.link, NamedLink)):
            return None
        exist = jnp.stack([y > 0, y < own.classes - 1]) & data.used
        sides = (exist * np.c_[[-1, 1]]).astype(y.dtype)
        limits = jax.vmap(own.link.predictor)(jnp.array([epsilon(y), 1 - epsilon(y)], y.dtype))
        contrasts = where(exist[..., None], jnp.stack(own.slopes(y)).mT, 0)

        def without(ends: Bool[Array, "2 n"]) -> tuple[Likelihood, Array]:
            return _Censored(own.link, own.classes), jnp.vstack([y, ends])

        return Recession(
            sides, jnp.broadcast_to(limits[:, None], sides.shape), contrasts, None, without
        )
