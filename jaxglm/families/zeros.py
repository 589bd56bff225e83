"""Counts with a part of their own for the zeros: zero-inflated and hurdle models.

The predictors are the count's, the zero part's and, if α is estimated, an s with α = sinh² s. Then
α = 0 is an ordinary optimum at s = 0, and a large α grows exponentially, as the mean does.
"""

import abc
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.base import Family
from jaxglm.families.domain import Domain, NullPredictor
from jaxglm.families.likelihood import Likelihood, Simpler, second_order, second_order_by_row
from jaxglm.families.links import AbstractLink
from jaxglm.families.rows import Data, RowTerms
from jaxglm.families.scalar import ScalarLikelihood
from jaxglm.numerics.precision import namespace
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar
from jaxglm.numerics.special import epsilon, log1mexp, sigmoids, softpluses, where
from jaxglm.numerics.tails import Tails

_FIRST_S = 0.5
_TRIES = 2000  # at a count above 0


class _ZeroModel(Likelihood):
    """What a user passes as the family."""

    family: Family

    predictor_names = ("count", "zero")
    has_scalar_parameters = property(lambda self: self.family.has_scalar_parameters)  # pyright: ignore[reportAssignmentType]
    is_self_contained = property(lambda self: self.family.is_self_contained)  # pyright: ignore[reportAssignmentType]
    support_advice = " A count is a whole number of at least 0."
    status_messages: ClassVar = {
        "SEPARATED": (
            "No finite optimum exists, and the coefficients marked in `diverging` have no "
            "estimate. The zero part diverges where some rows have no zeros, or only zeros. Give "
            "it fewer terms, or add penalty=jaxglm.Ridge(strength)."
        ),
        "BOUNDARY": (
            "y has no more zeros than the count family explains, so the probability of a "
            "structural zero is 0. The count part is the fit without inflation, with valid errors."
        ),
    }
    _rows: ClassVar[type["_TwoParts"]]

    def __check_init__(self) -> None:
        family = self.family
        counts = isinstance(family, Family) and family.response_type == "number"
        if not counts or family.has_dispersion or family.is_vector or not family.has_log_partition:
            raise TypeError(
                f"{type(self).__name__} takes a family of counts, such as jaxglm.Poisson() or "
                f"jaxglm.NegativeBinomial(); got {family!r}."
            )

    def loss(self, y: Array, eta: Array) -> Scalar:
        return self._by_default().loss(y, jnp.asarray(eta))

    def mean(self, eta: Array) -> Scalar:
        return self._by_default().mean(eta)

    def log_tails(self, y: Array, eta: Array) -> tuple[Tails, Tails]:
        return self._by_default().log_tails(y, eta)

    def _by_default(self) -> "_TwoParts":
        return self._rows(self.family, self.family.named_link(self.family.default_link or "log"))

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> Likelihood:
        return self._rows(self.family, link)

    def linked_family(self) -> Family:
        return self.family

    def valid_parameters(self) -> Flag:
        return self.family.valid_parameters()

    def takes_vector_response(self, size: int) -> bool:
        return False

    def ancillary_columns(self) -> tuple[int, int]:
        return 0, int(self.family.alpha_method is not None)

    def ancillary(self, coef: Array) -> dict[str, Array]:
        alpha = namespace(coef).sinh(coef) ** 2
        return {"alpha": (alpha * (alpha > epsilon(coef)))[..., 0]} if coef.shape[-1] else {}

    def with_ancillary(self, coef: Array) -> Self:
        estimates = self.ancillary(coef)
        return replace(self, family=self.family.with_alpha(**estimates)) if estimates else self


class _TwoParts(Likelihood):
    """The row likelihood of either model."""

    family: Family
    link: AbstractLink

    @property
    def _has_alpha(self) -> bool:
        return self.family.alpha_method is not None

    def _count(self, eta: Array, s: Scalar | float = _FIRST_S) -> ScalarLikelihood:
        alpha = jnp.sinh(jnp.asarray(s, eta.dtype)) ** 2
        family = self.family.with_alpha(alpha) if self._has_alpha else self.family
        return ScalarLikelihood(family, self.link, eta.dtype)

    def _measure(self, y: Scalar, *s: Scalar) -> Scalar:
        """What the count family's loss lacks of log f(y), if that depends on an estimate."""
        return (
            self._count(y, *s).family.log_base_measure(y, jnp.ones_like(y))
            if s
            else jnp.zeros_like(y)
        )

    def _zero_loss(self, eta: Scalar, *s: Scalar) -> Scalar:
        """−log f(0). From A alone it is half the deviance, since a mean of 0 makes a 0 certain."""
        count, zero = self._count(eta, *s), jnp.zeros((), eta.dtype)
        return count.loss(zero, eta) if s else count.unit_deviance(zero, eta) / 2

    @abc.abstractmethod
    def _loss(self, y: Scalar, count: Scalar, zero: Scalar, *s: Scalar) -> Scalar:
        """The loss without `_measure`."""

    def loss(self, y: Array, eta: Array) -> Scalar:
        return self._loss(y, *eta) - self._measure(y, *eta[2:])

    def terms(self, data: Data, eta: Predictors, expected: Flag) -> RowTerms:
        y = data.y.astype(eta.dtype)
        loss, score, w = second_order_by_row(lambda *a: jax.vmap(self._loss)(y, *a), list(eta))
        if len(eta) > 2:
            # It is costly, and XLA would repeat it in every derivative of the whole.
            c = jax.vmap(lambda y, s: second_order(partial(self._measure, y), s))(y, eta[2])
            loss, score[2], w[2][2] = loss - c.loss, score[2] - c.score, w[2][2] - c.curvature
        terms = RowTerms(loss, jnp.stack(score), jnp.stack(list(map(jnp.stack, w))))
        return RowTerms(*map(data.weigh, self.positive_if(expected, y, eta, terms)))

    def is_valid(self, y: Array) -> Bool[Array, ""]:
        valid = (y >= 0) & (y == jnp.round(y)) & self._count(y).is_valid(y)
        # `_zero_loss` relies on this, which holds for any A that vanishes with the mean.
        return valid & (
            not self._has_alpha or jnp.abs(self._measure(0 * y, 0 * y + _FIRST_S)) < 1e-5
        )

    def log_prob(self, y: Array, eta: Array, weight: Scalar, dispersion: Array) -> Scalar:
        count, one = self._count(y, *eta[2:]), jnp.ones_like(y)
        left_out = (
            count.log_density(y, eta[0], one) + count.loss(y, eta[0]) - self._measure(y, *eta[2:])
        )
        whole = where(y > 0, left_out, 0) - self.loss(y, eta)
        return where(dispersion == 1, weight * whole, jnp.nan)

    def _log_share(self, eta: Array) -> Scalar:
        """log P(y > k) less the count family's own, which is the same for every k from 0."""
        return -softpluses(eta[1])[0]

    def log_tails(self, y: Array, eta: Array) -> tuple[Tails, Tails]:
        count = self._count(eta, *eta[2:])
        (_, at), (_, below) = count.family.log_tails(y, count.mean(eta[0]), jnp.ones_like(y))
        at, below = (jnp.minimum(upper + self._log_share(eta), 0) for upper in (at, below))
        below = where(y == 0, 0, below)
        return (log1mexp(at), at), (log1mexp(below), below)

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        y = self.placeholders(y, weight != 0)
        counts = self._count(y).domain(y, weight, (), None)
        eta = jnp.array([counts.null.eta, 0, _FIRST_S][: shape[0]], y.dtype)
        unit = jnp.array([counts.null.unit, 1, 0.5][: shape[0]], y.dtype)
        return _Counts(null or NullPredictor.of(eta, unit), y, counts=counts)

    def _without_alpha(self) -> tuple[Simpler, ...]:
        """The model at α = 0, which is a saddle if the counts are overdispersed."""
        if not self._has_alpha:
            return ()
        start, limit = (lambda eta, s=s: eta.at[2].set(s) for s in (_FIRST_S / 2, 1e-4))
        return (Simpler(_AtZeroAlpha(self.family, self.link, type(self)), start, limit),)


@dataclass(frozen=True, kw_only=True)
class _Counts(Domain):
    """Only the count's predictor can be infeasible."""

    counts: Domain

    @property
    def unconstrained(self) -> Flag:
        return self.counts.unconstrained

    @property
    def holds_in_single(self) -> bool:
        return self.counts.holds_in_single

    def score_rounding(self, data: Data, score: Predictors) -> Predictors:
        """The zero part's score keeps its digits far into both tails."""
        return super().score_rounding(data, score).at[1].set(4 * jnp.abs(score[1]))


class _AtZeroAlpha(_TwoParts):
    """A model whose count family has α = 0. Its measure only holds the idle predictor."""

    rows: type[_TwoParts] = eqx.field(static=True)

    def _measure(self, y: Scalar, *s: Scalar) -> Scalar:
        return -((s[0] - _FIRST_S) ** 2)

    def _loss(self, y: Scalar, count: Scalar, zero: Scalar, *s: Scalar) -> Scalar:
        return self.rows(self.family.with_alpha(0.0), self.link)._loss(y, count, zero)


class _Apart(_TwoParts):
    """The count family's own model of all the rows, beside a logistic regression in which half the
    zeros are structural."""

    @property
    def is_canonical(self) -> bool:
        return not self._has_alpha and self.family.is_canonical(self.link)

    def _loss(self, y: Scalar, count: Scalar, zero: Scalar, *s: Scalar) -> Scalar:
        logistic = softpluses(zero)[0] - where(y == 0, 0.5, 0.01) * zero
        return self._count(y, *s).loss(y, count) + logistic


class _Inflated(_TwoParts):
    def _loss(self, y: Scalar, count: Scalar, zero: Scalar, *s: Scalar) -> Scalar:
        own, none = self._count(y, *s).loss(y, count), self._zero_loss(count, *s)
        # The odds of a zero's being structural decide which of the two terms can be neglected.
        not_structural, structural = softpluses(zero)
        by_chance, by_structure = softpluses(odds := zero + none)
        either = where(odds > 0, structural - by_structure, not_structural + none - by_chance)
        return where(y == 0, either, not_structural + own)

    def mean(self, eta: Array) -> Scalar:
        return sigmoids(eta[1])[1] * self._count(eta, *eta[2:]).mean(eta[0])

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar, dispersion: Array) -> Array:
        first, second = jax.random.split(key)
        count = self._count(eta, *eta[2:]).draw(first, eta[0], weight, dispersion)
        return count * ~jax.random.bernoulli(second, sigmoids(eta[1])[0], mode="high")

    def simpler(self) -> tuple[Simpler, ...]:
        def limit(eta: Predictors) -> Predictors:
            return eta.at[1].set(0.75 * math.log(epsilon(eta)))

        def start(eta: Predictors) -> Predictors:
            return eta.at[2:].set(jnp.maximum(jnp.abs(eta[2:]), _FIRST_S / 2))

        return Simpler(_Apart(self.family, self.link), start, limit), *self._without_alpha()

    def is_on_boundary(self, data: Data, eta: Predictors) -> Flag:
        return jnp.all(~data.used | (eta[1] < 0.4 * math.log(epsilon(eta))))


class _Hurdle(_TwoParts):
    @property
    def is_canonical(self) -> bool:
        """A truncated family has the same θ."""
        return not self._has_alpha and self.family.is_canonical(self.link)

    def _loss(self, y: Scalar, count: Scalar, zero: Scalar, *s: Scalar) -> Scalar:
        own, (below, above) = self._count(y, *s).loss(y, count), softpluses(zero)
        return where(y == 0, below, above + own + log1mexp(-self._zero_loss(count, *s)))

    def _log_share(self, eta: Array) -> Scalar:
        return -softpluses(eta[1])[1] - log1mexp(-self._zero_loss(eta[0], *eta[2:]))

    def _truncated_mean(self, eta: Array) -> Scalar:
        return self._count(eta, *eta[2:]).mean(eta[0]) / -jnp.expm1(
            -self._zero_loss(eta[0], *eta[2:])
        )

    def mean(self, eta: Array) -> Scalar:
        return sigmoids(eta[1])[0] * self._truncated_mean(eta)

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar, dispersion: Array) -> Array:
        counts, (first, second) = self._count(eta, *eta[2:]), jax.random.split(key)

        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            own = jax.random.fold_in(first, state[0])
            return state[0] + 1, counts.draw(own, eta[0], weight, dispersion)

        state = (jnp.int32(0), jnp.zeros((), eta.dtype))
        count = jax.lax.while_loop(lambda s: (s[1] == 0) & (s[0] < _TRIES), again, state)[1]
        # Where a count above 0 is that rare, it is nearly always 1.
        count = where(count == 0, where(self._truncated_mean(eta) < 1.01, 1, jnp.nan), count)
        return where(
            jax.random.bernoulli(second, sigmoids(eta[1])[0], mode="high"), count, 0 * eta[1]
        )

    def simpler(self) -> tuple[Simpler, ...]:
        return self._without_alpha()


class ZeroInflated(_ZeroModel):
    """A count from `family` or, with a probability of its own, a structural zero.

    X is (count design, zero design), or one design for both. The zero part is the logit of that
    probability, as in `pscl::zeroinfl`. A link and an offset are the count's.

        fit = jg.fit((X, Z), y, jg.ZeroInflated(jg.NegativeBinomial()))
        count, zero = fit.coef
    """

    _rows = _Inflated


class Hurdle(_ZeroModel):
    """A zero or, with a probability of its own, a count from `family` given that it is above 0.

    X is (count design, zero design), or one design for both. The zero part is the logit of
    P(y > 0), as in `pscl::hurdle`. A link and an offset are the count's.
    """

    _rows = _Hurdle
