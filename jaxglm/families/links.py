"""Links: maps from one row's linear predictor η to its mean μ, or to its natural parameter θ."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.numerics import special
from jaxglm.numerics.pickling import HoldsFunctions
from jaxglm.numerics.shapes import Flag, Scalar
from jaxglm.numerics.special import where


def as_pytree(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A module keeps its parameters as leaves; a plain function becomes static."""
    if not callable(fn):
        raise TypeError(f"A function is needed here, not a {type(fn).__name__}.")
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


def _guarded_log(x: Scalar) -> Scalar:
    """log x; where x has all but underflowed, a vast negative constant.

    A row whose response is at that edge then adds nothing, where it would have added 0 × ∞, and
    any other row makes the point unacceptable.
    """
    vanished = (x >= 0) & (x < special.largest(x) ** (-1 / 3))
    return where(vanished, -special.largest(x) / 100, jnp.log(where(vanished, 1, x)))


class AbstractLink(eqx.Module, HoldsFunctions):
    """Any link."""

    @abc.abstractmethod
    def __call__(self, eta: Array) -> Array:
        """μ or θ, whichever the link leads to."""

    def allows(self, eta: Array) -> Flag:
        """Whether η is on the branch of the link that a fit may use."""
        return True

    @property
    def is_self_contained(self) -> bool:
        """Whether it holds no function of the user's."""
        return False

    @property
    def name(self) -> str:
        """What a summary calls it."""
        return next((name for name, link in LINKS.items() if type(link) is type(self)), "custom")


class MeanLink(AbstractLink):
    """A link given by the map η → μ."""

    @abc.abstractmethod
    def mean(self, eta: Scalar) -> Scalar:
        """μ."""

    def log_mean(self, eta: Scalar) -> Scalar:
        """log μ."""
        return _guarded_log(self.mean(eta))

    def log_complement(self, eta: Scalar) -> Scalar:
        """log(1 − μ)."""
        return _guarded_log(1 - self.mean(eta))

    def __call__(self, eta: Array) -> Array:
        return self.mean(eta)


class NaturalLink(AbstractLink):
    """A link given by the map η → θ. With no map it is the canonical link, θ = η."""

    fn: Callable[[Array], Array] | None = None

    def natural(self, eta: Scalar) -> Scalar:
        """θ."""
        return eta if self.fn is None else self.fn(eta)

    def __call__(self, eta: Array) -> Array:
        return self.natural(eta)

    @property
    def is_self_contained(self) -> bool:
        return self.fn is None or getattr(self.fn, "is_self_contained", False)

    @property
    def name(self) -> str:
        return "canonical" if self.fn is None else getattr(self.fn, "link_name", "custom")


def is_identity_on_theta(link: AbstractLink) -> bool:
    """Whether a link is θ = η as it stands, whatever the family."""
    return isinstance(link, NaturalLink) and link.fn is None


class Link(MeanLink):
    """A link from its inverse alone: a monotone map from one row's η to its mean.

    The map may be an equinox module with parameters. A new function object compiles anew, so make
    the link once and reuse it.

        squareplus = jg.Link(jax.nn.squareplus)
    """

    inverse: Callable[[Array], Array] = eqx.field(converter=as_pytree)

    def mean(self, eta: Scalar) -> Scalar:
        return self.inverse(eta)

    @staticmethod
    def from_natural(fn: Callable[[Array], Array]) -> NaturalLink:
        """A link from the map η → θ, which saves solving for θ at each mean."""
        return NaturalLink(as_pytree(fn))


class NamedLink(MeanLink):
    """A built-in link, which also knows the map μ → η and its own range."""

    means: ClassVar[tuple[float, float]]
    whole_line: ClassVar[bool] = True
    """Whether every η is allowed."""
    asymptotes: ClassVar[dict[float, int]] = {}
    """Each finite mean that is reached only as η runs to ±∞, with that sign."""

    @property
    def is_self_contained(self) -> bool:
        return True

    @abc.abstractmethod
    def predictor(self, mean: Scalar) -> Scalar:
        """η."""


class Identity(NamedLink):
    """μ = η."""

    means = (-math.inf, math.inf)

    def mean(self, eta: Scalar) -> Scalar:
        return eta

    def log_mean(self, eta: Scalar) -> Scalar:
        return jnp.log(eta)

    def log_complement(self, eta: Scalar) -> Scalar:
        return jnp.log1p(-eta)

    def predictor(self, mean: Scalar) -> Scalar:
        return mean


class Log(NamedLink):
    """μ = exp(η)."""

    means = (0.0, math.inf)
    asymptotes: ClassVar = {0.0: -1}

    def mean(self, eta: Scalar) -> Scalar:
        return jnp.exp(eta)

    def log_mean(self, eta: Scalar) -> Scalar:
        return eta

    def log_complement(self, eta: Scalar) -> Scalar:
        return special.log1mexp(eta)

    def predictor(self, mean: Scalar) -> Scalar:
        return jnp.log(mean)


class Softplus(NamedLink):
    """μ = log(1 + exp(η))."""

    means = (0.0, math.inf)
    asymptotes: ClassVar = {0.0: -1}

    def mean(self, eta: Scalar) -> Scalar:
        return special.softpluses(eta)[0]

    def log_mean(self, eta: Scalar) -> Scalar:
        return special.log_softplus(eta)

    def log_complement(self, eta: Scalar) -> Scalar:
        return jnp.log1p(-self.mean(eta))

    def predictor(self, mean: Scalar) -> Scalar:
        return special.log_expm1(mean)


class _Sigmoid(NamedLink):
    means = (0.0, 1.0)
    asymptotes: ClassVar = {0.0: -1, 1.0: 1}


class Logit(_Sigmoid):
    """μ = 1 / (1 + exp(−η))."""

    def mean(self, eta: Scalar) -> Scalar:
        return special.sigmoids(eta)[0]

    def log_mean(self, eta: Scalar) -> Scalar:
        return -special.softpluses(eta)[1]

    def log_complement(self, eta: Scalar) -> Scalar:
        return -special.softpluses(eta)[0]

    def predictor(self, mean: Scalar) -> Scalar:
        return jnp.log(mean / (1 - mean))


class Probit(_Sigmoid):
    """μ = Φ(η)."""

    def mean(self, eta: Scalar) -> Scalar:
        return special.ndtr(eta)

    def log_mean(self, eta: Scalar) -> Scalar:
        return special.log_ndtr(eta)

    def log_complement(self, eta: Scalar) -> Scalar:
        return special.log_ndtr(-eta)

    def predictor(self, mean: Scalar) -> Scalar:
        return jax.scipy.special.ndtri(mean)


class CLogLog(_Sigmoid):
    """μ = 1 − exp(−exp(η))."""

    def mean(self, eta: Scalar) -> Scalar:
        return -special.expm1(self.log_complement(eta))

    def log_mean(self, eta: Scalar) -> Scalar:
        return special.log_gumbel(eta)

    def log_complement(self, eta: Scalar) -> Scalar:
        return -special.capped_exp(eta)

    def predictor(self, mean: Scalar) -> Scalar:
        return jnp.log(-jnp.log1p(-mean))


class LogLog(_Sigmoid):
    """μ = exp(−exp(−η))."""

    def mean(self, eta: Scalar) -> Scalar:
        return jnp.exp(self.log_mean(eta))

    def log_mean(self, eta: Scalar) -> Scalar:
        return -special.capped_exp(-eta)

    def log_complement(self, eta: Scalar) -> Scalar:
        return special.log_gumbel(-eta)

    def predictor(self, mean: Scalar) -> Scalar:
        return -jnp.log(-jnp.log(mean))


class Cauchit(_Sigmoid):
    """μ = 1/2 + arctan(η) / π."""

    def mean(self, eta: Scalar) -> Scalar:
        return jnp.arctan2(1, -eta) / math.pi

    def log_mean(self, eta: Scalar) -> Scalar:
        lesser = self.mean(where(eta > 0, -eta, eta))
        return where(eta > 0, jnp.log1p(-lesser), jnp.log(lesser))

    def log_complement(self, eta: Scalar) -> Scalar:
        return self.log_mean(-eta)

    def predictor(self, mean: Scalar) -> Scalar:
        return jnp.sign(mean - 0.5) / jnp.tan(math.pi * jnp.minimum(mean, 1 - mean))


class _Power(NamedLink):
    """μ = η ** exponent, for η > 0 as in R."""

    exponent: ClassVar[float]
    means = (0.0, math.inf)
    whole_line = False

    def mean(self, eta: Scalar) -> Scalar:
        return eta**self.exponent

    def log_mean(self, eta: Scalar) -> Scalar:
        return self.exponent * jnp.log(eta)

    def log_complement(self, eta: Scalar) -> Scalar:
        return jnp.log1p(-self.mean(eta))

    def predictor(self, mean: Scalar) -> Scalar:
        return mean ** (1 / self.exponent)

    def allows(self, eta: Scalar) -> Flag:
        return eta > 0


class Sqrt(_Power):
    """μ = η², for η > 0."""

    exponent = 2


class InverseSquared(_Power):
    """μ = 1 / √η, for η > 0."""

    exponent = -0.5
    asymptotes: ClassVar = {0.0: 1}


class Inverse(_Power):
    """μ = 1 / η. It may be negative where the family allows that."""

    exponent = -1
    asymptotes: ClassVar = {0.0: 1}
    means = (-math.inf, math.inf)

    def allows(self, eta: Scalar) -> Flag:
        return True


LINKS: dict[str, AbstractLink] = {
    "canonical": NaturalLink(),
    "identity": Identity(),
    "log": Log(),
    "softplus": Softplus(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": CLogLog(),
    "loglog": LogLog(),
    "cauchit": Cauchit(),
    "inverse": Inverse(),
    "inverse_squared": InverseSquared(),
    "sqrt": Sqrt(),
}
