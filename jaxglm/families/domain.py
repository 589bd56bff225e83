"""Where one model's predictors may lie, as far as its likelihood says. No derivative is taken."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxglm.families.rows import Data, RowTerms
from jaxglm.numerics.convex import descend
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar, Vector
from jaxglm.numerics.special import derivative, epsilon, where, with_derivative

if TYPE_CHECKING:
    from jaxglm.families.likelihood import Likelihood

NEAR = 1e-3
"""The Newton decrement of a null predictor. A smaller would chase a class that never occurs."""


class MeanRange(NamedTuple):
    """The ends of the mean's range. A response within `slack` of an end counts as on it."""

    low: Scalar | float
    high: Scalar | float
    low_slack: Scalar | float = 0.0
    high_slack: Scalar | float = 0.0


class NullPredictor(NamedTuple):
    """A constant, feasible η that suits the data."""

    eta: Float[Array, "*m"]
    unit: Float[Array, "*m"]
    """For each predictor, a change over which a row's curvature changes markedly."""

    @staticmethod
    def of(eta: Array, unit: Array) -> "NullPredictor":
        """With 0 and 1 for what is not finite, as in a model of invalid data."""
        unit = where(jnp.isfinite(unit) & (unit > 0), unit, 1)
        return jax.lax.stop_gradient(NullPredictor(where(jnp.isfinite(eta), eta, 0), unit))


class Recession(NamedTuple):
    """The ways in which rows' losses can fall for ever, for the search for separation."""

    sides: Float[Array, "*k n"]
    """±1 where the loss falls all the way as a predictor runs to ±∞, and 0 elsewhere."""
    limit: Float[Array, "*k n"]
    """For those, a predictor at which the loss is as good as at its limit."""
    contrasts: Float[Array, "k n m"] | None = None
    """If the predictors meant are not η itself, each as a combination of η's elements."""
    y: Array | None = None
    """The responses, as the likelihood takes them with those predictors."""
    without: Callable[[Bool[Array, "k n"]], tuple["Likelihood", Array]] | None = None
    """If it cannot take them: from the separated ones, a likelihood of η that has those at their
    limits, and its responses."""


@dataclass(frozen=True)
class Domain:
    """The domain of a likelihood of which nothing is known but a feasible point."""

    null: NullPredictor
    y: Float[Array, "*response n"]
    """The responses, with a valid one in each removed row."""
    guess: Predictors | None = None
    """An η for each row, near the one that would fit it best."""
    score_size: Predictors | None = None
    """That of the terms in each row's score, if the loss may not be a log-likelihood."""

    longest_step: ClassVar[float] = 0.02
    """In units of η, the Newton step that may be left at a point that is taken as interior."""
    has_interval: ClassVar[bool] = False
    """Whether there is a `feasible_interval`."""

    @property
    def unconstrained(self) -> Flag:
        """Whether every η is feasible. Traced, it is only a guide to what is worth trying."""
        return False

    @property
    def allows_mixed_precision(self) -> bool:
        """Whether losses and curvatures in float32 are likely to steer a solver well."""
        return self.unconstrained is not False

    @property
    def holds_in_single(self) -> bool:
        """Whether they do so far into the tails too. Otherwise they serve only for a start."""
        return True

    def starting_predictors(self, dtype: DTypeLike) -> Predictors | None:
        """For each row a feasible η near its response."""
        if self.guess is None:
            return None
        return where(jnp.isfinite(self.guess), self.guess, self.null.eta[..., None]).astype(dtype)

    def feasible_interval(self, wanted: Flag = True) -> tuple[Scalar, Scalar] | None:
        """The least and the greatest feasible η, if η is a number and they can be found.

        The search is skipped unless it is `wanted`.
        """
        return None

    def recession(self, data: Data) -> Recession | None:
        """None if the directions in which a row's loss falls for ever are not known."""
        return None

    def fitted_in_limit(self, data: Data) -> Flag:
        """Which rows, if separated, add nothing to the deviance."""
        return False

    def certain_terms(self, data: Data, terms: RowTerms) -> RowTerms:
        """The terms without any curvature that `is_interior` could not rely on."""
        return terms

    def score_rounding(self, data: Data, score: Predictors) -> Predictors:
        """Each score's rounding error over ε. That of a difference does not fall as it does."""
        size = 1 / self.null.unit[..., None] if self.score_size is None else self.score_size
        return jnp.abs(score) + data.weight * size

    def is_interior(self, data: Data, terms: RowTerms, moves: Array) -> Bool[Array, ""]:
        """Whether a finite optimum exists away from any edge, if the Newton step that is left
        `moves` each row by at most this many units."""
        return jnp.all(moves <= self.longest_step)


def fit_constant(
    loss: Callable[[Array, Array], Scalar],
    initial: Callable[[Array], Array | None],
    y: Float[Array, "*response n"],
    weight: Rows,
    shape: tuple[int, ...],
) -> NullPredictor:
    """The null predictor of any loss, by Newton's method from the best of a few points."""
    y, share = jax.lax.stop_gradient((y, weight / jnp.sum(weight)))

    def mean_loss(eta: Vector, y: Array = y, share: Rows | float = share) -> Scalar:
        return jnp.sum(share * jax.vmap(loss, (-1, None))(y, eta.reshape(shape))).astype(y.dtype)

    size = int(np.prod(shape))
    axes, ones, ramp = np.eye(size), np.ones((1, size)), np.linspace(-1, 1, size)[None]
    mean = jnp.sum(share * y.reshape(-1, len(share))[0])
    points = [0 * ones, ones, -ones, ones / 2, ramp, -ramp, axes, -axes]
    points += [level * axes + rest for level in (mean, jnp.log(mean)) for rest in (0, 1 - axes)]
    if (guess := jax.vmap(initial, -1, -1)(y)) is not None:
        guess = guess.reshape(size, -1)
        points = [jnp.sum(share * guess, axis=1)[None], guess[None, :, 0], *points]
    points, few = jnp.concatenate(points).astype(y.dtype), y[..., :: max(len(share) // 32, 1)]
    values = jax.vmap(lambda eta: mean_loss(eta, few, 1.0))(points)
    best = points[jnp.argmin(where(jnp.isfinite(values), values, jnp.inf))]
    eta = descend(mean_loss, best, enough=NEAR).x

    def unit(axis: Vector) -> Scalar:
        def scores(t: Scalar) -> Rows:
            def row(y: Array) -> Scalar:
                return derivative(lambda t: loss(y, (eta + t * axis).reshape(shape)))(t)

            return jax.vmap(row, -1)(y).astype(y.dtype)

        return _unit(scores, share, jnp.abs(jnp.sum(eta * axis)))

    units = jax.vmap(unit)(jnp.asarray(axes, y.dtype))
    return NullPredictor.of(eta.reshape(shape), units.reshape(shape))


def _unit(scores: Callable[[Scalar], Rows], share: Rows, size: Scalar) -> Scalar:
    """The change in a predictor of this `size` that moves the mean score by the scores' standard
    deviation, or that changes the curvature markedly if that is less.

    Neither depends on the loss's own units, which mean nothing unless it is a log-likelihood.
    """

    def mean(t: Scalar) -> Scalar:
        return jnp.sum(share * scores(t))

    zero, eps = jnp.zeros_like(size), epsilon(size)
    curvature, change = with_derivative(derivative(mean))(zero)
    at_null = scores(zero)
    width = jnp.ptp(at_null)
    spread = width * jnp.sqrt(jnp.sum(share * ((at_null - mean(zero)) / width) ** 2))
    # Where the loss is straight in every row, the change is found by trial.
    trial = jax.lax.while_loop(
        lambda t: (curvature <= 0) & (t < jnp.inf) & (mean(t) - mean(-t) < spread),
        lambda t: 4 * t,
        jnp.maximum(eps * size, 1e-30),
    )
    unit = where(curvature > 0, spread / curvature, trial)
    unit = where(width > 0, jnp.maximum(unit, eps**0.5 * size), curvature**-0.5)
    return jnp.fmin(unit, where(curvature > 0, curvature / jnp.abs(change), jnp.nan))
