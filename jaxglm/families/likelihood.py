"""The row likelihood, which is all that a fit knows of the responses."""

import abc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.domain import Domain, MeanRange, NullPredictor, fit_constant
from jaxglm.families.links import AbstractLink
from jaxglm.families.rows import Data, RowTerms, Sums
from jaxglm.numerics.convex import derivatives
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar
from jaxglm.numerics.special import where
from jaxglm.numerics.tails import Tails


class Simpler(NamedTuple):
    """A model within another, whose fit gives that one a start and a likelihood to beat."""

    likelihood: "Likelihood"
    """On the same predictors."""
    start: Callable[[Predictors], Predictors]
    """From its fitted predictors to a start for the larger model."""
    limit: Callable[[Predictors], Predictors]
    """From those to predictors at which the larger model is as good as the same."""


class Likelihood(AbstractFamily):
    """Any regression model, from one row's negative log-likelihood. It goes where a family does.

        class StudentT(jg.Likelihood):
            df: float

            def loss(self, y, eta):
                return (self.df + 1) / 2 * jnp.log1p((y - eta) ** 2 / self.df)

    With a tuple of designs, η is a vector with an element for each. One y may be a vector too.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for name in vars(cls).get("__annotations__", ()):
            if callable(getattr(Likelihood, name, None)):
                raise TypeError(
                    f"{cls.__name__} has a field {name!r}, which would hide the method of that "
                    "name that every Likelihood has. Rename the field."
                )

    # What an author writes. Only `loss` is needed.

    @abc.abstractmethod
    def loss(self, y: Array, eta: Array) -> Scalar:
        """The negative log-likelihood of one row. It is NaN or infinite where η is infeasible."""

    def mean(self, eta: Array) -> Array:
        """What a fit predicts."""
        raise TypeError(
            f"{type(self).__name__} has no mean to predict. Give it a method mean(eta), or use "
            "linear_predictor."
        )

    def information(self, y: Array, eta: Array) -> Array | None:
        """The expected Hessian of the loss in η, to use in place of the observed one."""
        return None

    def initial(self, y: Array) -> Array | None:
        """A feasible η that suits y."""
        return None

    def saturated(self, y: Array) -> Scalar:
        """The least loss that any η gives y. Without it the deviance is NaN."""
        return jnp.full((), jnp.nan, y.dtype)

    def draw(self, key: PRNGKeyArray, eta: Array, weight: Scalar, dispersion: Array) -> Array:
        """One response, for a row with this prior weight."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot be sampled: a loss does not say how. Give it a method "
            "draw(key, eta, weight, dispersion)."
        )

    def log_tails(self, y: Array, eta: Array) -> tuple[Tails, Tails]:
        """For quantile residuals: (log P(Y ≤ y), log P(Y > y)) and (log P(Y < y), log P(Y ≥ y))."""
        raise NotImplementedError

    # What a model with more structure declares.

    def linked_family(self) -> AbstractFamily | None:
        """The family whose links it takes, if `likelihood` reads one."""
        return None

    def ancillary_columns(self) -> tuple[int, int] | None:
        """`Layout.added`, for parameters that are the same in every row, such as thresholds."""
        return None

    def ancillary(self, coef: Array) -> dict[str, Array]:
        """Those parameters by name, from the coefficients of those columns on the last axis."""
        return {}

    def with_ancillary(self, coef: Array) -> Self:
        """The likelihood with those estimates in any fields that it has for them."""
        return self

    def simpler(self) -> tuple[Simpler, ...]:
        """Models to fit first, where there may be several peaks."""
        return ()

    def absent_classes(self, y: Array, used: Bool[Array, " n"]) -> Flag:
        """Which classes must occur and do not. Such a model is `INVALID`."""
        return False

    def is_on_boundary(self, data: Data, eta: Predictors) -> Flag:
        """Whether diverging coefficients have only led to a simpler model."""
        return False

    # What follows for one row.

    @property
    def is_canonical(self) -> bool:
        """Whether the loss is convex and its observed information is the expected."""
        return False

    @property
    def has_information(self) -> bool:
        """Whether there is an expected information, as well as the observed."""
        return self.defines("information")

    @property
    def has_deviance(self) -> bool:
        """Whether a row has a least loss, from which to measure its own."""
        return self.defines("saturated") or self.defines("unit_deviance")

    @property
    def can_separate(self) -> bool:
        """Whether a vanishing information at large predictors shows that there is no minimum."""
        return True

    def range(self) -> MeanRange:
        """The limits of a scalar mean."""
        return MeanRange(*self.mean_range() or (-jnp.inf, jnp.inf))

    def is_valid(self, y: Array) -> Bool[Array, ""]:
        """Whether y can be fitted."""
        return jnp.all(jnp.isfinite(y)) & jnp.all(self.in_support(y))

    def has_free_dispersion(self, y: Array) -> Flag:
        """Whether the density exists at any φ. Otherwise another φ gives a quasi-likelihood."""
        return False

    def row_trials(self, y: Array) -> Scalar | None:
        """How many observations y is the sum of, if that is not always one."""
        return None

    def row_terms(self, y: Array, eta: Array, expected: Flag) -> RowTerms:
        """The loss and its derivatives in η. `expected` is as in `terms`."""
        loss, score, observed = terms = second_order(partial(self.loss, y), eta)
        if (information := None if expected is False else self.information(y, eta)) is None:
            return self.positive_if(expected, jnp.max(jnp.abs(y)), eta, terms)
        return RowTerms(loss, score, where(expected, information, observed).astype(eta.dtype))

    def positive_if(self, expected: Flag, size: Array, eta: Array, terms: RowTerms) -> RowTerms:
        """Under a traced flag, the terms with a positive diagonal for a curvature. That gives a way
        down where the loss is straight or concave. `size` is that of y, for one row or for all."""
        if isinstance(expected, bool):
            return terms
        (_, score, w), vector = terms, eta.ndim > size.ndim
        size = where(size > 0, jnp.minimum(size, 1), 1) + jnp.abs(eta)
        own = jnp.maximum(jnp.abs(jnp.diagonal(w).T if vector else w), jnp.abs(score) / size)
        if vector:
            own = where(
                np.eye(len(w), dtype=bool).reshape(w.shape[:2] + (1,) * (w.ndim - 2)), own, 0
            )
        return terms._replace(curvature=where(expected, own, w).astype(eta.dtype))

    def unit_deviance(self, y: Array, eta: Array) -> Scalar:
        """Twice the loss above that of the saturated model, for one trial."""
        return 2 * (self.loss(y, eta) - self.saturated(y))

    def log_prob(self, y: Array, eta: Array, weight: Scalar, dispersion: Array) -> Scalar:
        """The log-likelihood of a valid row with this prior weight."""
        return where(dispersion == 1, -weight * self.loss(y, eta), jnp.nan)

    def residual(self, y: Array, eta: Array) -> Array:
        """The response less its mean."""
        return self.statistic(y) - self.mean(eta)

    def pearson_residual(self, y: Array, eta: Array) -> Array:
        """The residual over its standard deviation, which is the score over its own."""
        _, score, w = self.row_terms(y, eta, True)
        return -score / jnp.sqrt(jnp.diagonal(w) if eta.ndim else w)

    # What follows for all the rows of a model, which are on the last axis.

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> "Likelihood":
        return self

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        """Where predictors of this shape may lie, about a `null` one unless that is to be found.

        `y` may hold anything where `weight` is 0.
        """
        y = self.placeholders(y, weight != 0)
        null = null or fit_constant(self.loss, self.initial, y, weight, shape)
        _, score, w = jax.vmap(lambda y: self.row_terms(y, null.eta, False), -1, -1)(y)
        w = jnp.mean(jnp.abs(jnp.diagonal(w).T if shape else w), axis=-1)
        size = jax.lax.stop_gradient(jnp.abs(score) + (w * null.unit)[..., None])
        return Domain(null, y, self._guess(y, null.eta), size)

    def _guess(self, y: Array, null: Array) -> Predictors | None:
        if self.defines("initial"):
            return jax.vmap(self.initial, -1, -1)(y)
        if y.ndim > 1 or null.ndim:
            return None
        # A loss of y − η is least at η = y. Any other may be far greater there, or overflow.
        return jax.vmap(lambda y: where(self.loss(y, y) <= self.loss(y, null), y, null))(y)

    def placeholders(self, y: Array, used: Bool[Array, " n"]) -> Array:
        """y, with a valid response in each row that is not in use."""
        valid = y[..., jnp.argmax(jax.vmap(self.is_valid, -1)(y) * (1 + used)), None]
        return where(used, y, jax.lax.stop_gradient(valid))

    def terms(self, data: Data, eta: Predictors, expected: Flag) -> RowTerms:
        """The rows' weighted losses and derivatives, in the dtype of η.

        `expected` is False for the observed curvature and True for the information. A traced flag
        asks for a positive curvature, to take a step with where the observed one has failed.
        """
        each = jax.vmap(partial(self.row_terms, expected=expected), -1, -1)
        return RowTerms(*map(data.weigh, each(data.y.astype(eta.dtype), eta)))

    def couples_rows(self, data: Data) -> bool:
        """Whether a row's score depends on other rows' η."""
        return False

    def redundancy(self) -> Float[Array, "m m"] | None:
        """Columns of zeros, or directions of η along which no row's loss changes."""
        return None

    def observations(self, data: Data) -> Scalar:
        """The degrees of freedom in the responses."""
        return jnp.sum(data.frequency)

    def sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        """The deviance and Pearson's statistic, given the terms with the expected information."""
        deviance = data.total(jax.vmap(self.unit_deviance, -1)(data.y, eta))
        return Sums(deviance, jnp.full_like(deviance, jnp.nan))

    def fast_sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        """`sums`, for a caller that takes no derivative of them."""
        return self.sums(data, eta, terms)

    def log_likelihood(
        self, data: Data, eta: Predictors, sums: Sums, dispersion: Array
    ) -> tuple[Scalar, Array | int]:
        """The log-likelihood, and how many parameters it has beside the coefficients."""
        each = jax.vmap(self.log_prob, (-1, -1, 0, None))(data.y, eta, data.prior, dispersion)
        return data.total(each, data.frequency), 0

    def ml_dispersion(self, data: Data, sums: Sums) -> Array:
        """The maximum-likelihood dispersion."""
        return jnp.full_like(sums.deviance, jnp.nan)

    def rough_dispersion(self, data: Data, sums: Sums, coefficients: int) -> Array:
        """About the estimated φ that divides the rows' terms, to broadcast against them."""
        return sums.pearson / jnp.maximum(self.observations(data) - coefficients, 1)

    def pooled_covariance(
        self, data: Data, inverse: Float[Array, "p p"], sums: Sums, unit: Array
    ) -> tuple[Float[Array, "p p"], Float[Array, "2 p"] | None] | None:
        """Where the dispersion is a matrix: the covariance at its maximum-likelihood estimate, and
        the directions of any responses that are fitted exactly."""
        return None


def second_order(fn: Callable[[Array], Scalar], eta: Array) -> RowTerms:
    """A function's value, gradient and Hessian, for a number or a vector."""
    if eta.ndim:
        return RowTerms(*derivatives(fn, eta))
    one = (jnp.ones_like(eta),)
    (value, first), (_, second) = jax.jvp(lambda eta: jax.jvp(fn, (eta,), one), (eta,), one)
    return RowTerms(*(a.astype(eta.dtype) for a in (value, first, second)))


def second_order_by_row(
    losses: Callable[..., Rows], predictors: list[Rows]
) -> tuple[Rows, list[Rows], list[list[Rows]]]:
    """The same for every row, with an array for each element, which XLA computes far faster."""

    def scores(*predictors: Rows) -> tuple[tuple[Rows, ...], Rows]:
        loss, pull = jax.vjp(losses, *predictors)
        return pull(jnp.ones_like(loss)), loss

    score, change, loss = jax.linearize(scores, *predictors, has_aux=True)
    k = range(len(predictors))
    columns = [change(*(jnp.full_like(predictors[a], a == b) for b in k)) for a in k]
    return loss, list(score), [[columns[min(a, b)][max(a, b)] for b in k] for a in k]
