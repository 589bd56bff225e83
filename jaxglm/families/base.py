"""The base class of all families: everything that follows from a log-partition function."""

import abc
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.distribution import Derivation
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import LINKS, AbstractLink, MeanLink, NaturalLink, is_identity_on_theta
from jaxglm.families.ranks import has_scalar_response, theta_rank
from jaxglm.families.scalar import FamilyLikelihood, ScalarLikelihood
from jaxglm.families.vector import VectorLikelihood
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed, parameter
from jaxglm.numerics.precision import as_floats, numpy_in_numpy_out, over_arrays
from jaxglm.numerics.shapes import Flag, Rows, Scalar, Vector
from jaxglm.numerics.special import derivative, epsilon, where
from jaxglm.numerics.tails import Tails


class Family(AbstractFamily):
    """An exponential family, with density exp((⟨T(y), θ⟩ − A(θ)) / φ + c(y, φ)).

    A subclass needs only A, written for one θ: a number or a vector. Its fields are its parameters.

        class Poisson(jg.Family):
            def log_partition(self, theta):
                return jnp.exp(theta)

    Every other method is optional, and is derived from A where that is possible.
    """

    has_link = True
    default_link: ClassVar[str | None] = "canonical"
    canonical_link: ClassVar[str | None] = None
    """The named link that equals the canonical one, if there is one."""
    has_log_partition: ClassVar[bool] = True
    is_vector: ClassVar[bool | None] = None
    """Whether θ is a vector. By default that is read from what A and T accept."""
    response_rank: ClassVar[int | None] = None
    """For a vector family, whether one y is a number (0) or a vector (1). By default, as T says."""

    # What an author writes. Only A is needed.

    @abc.abstractmethod
    def log_partition(self, theta: Array) -> Scalar:
        """A(θ), a convex function."""

    def in_domain(self, theta: Array) -> Flag:
        """Whether θ is a natural parameter. Needed only where A is finite outside its domain."""
        return True

    def initial(self, y: Array) -> Array | None:
        """A θ in the domain that suits y. Needed only where the domain is narrow and far from 0."""
        return None

    def log_base_measure(self, y: Array, dispersion: Scalar) -> Scalar:
        """c(y, φ). Without it a likelihood is NaN, never off by a constant."""
        conjugate = self.conjugate(self.statistic(y))
        if conjugate is None or not self.defines("saturated_log_prob"):
            return jnp.full((), jnp.nan, y.dtype)
        return self.saturated_log_prob(y, dispersion) - conjugate / dispersion

    def log_tails(self, y: Scalar, mean: Array, dispersion: Scalar, /) -> tuple[Tails, Tails]:
        """The distribution function, for quantile residuals. `dispersion` is φ / weight.

        It gives (log P(Y ≤ y), log P(Y > y)) and (log P(Y < y), log P(Y ≥ y)), which are equal for
        a continuous y. By default the density is summed or integrated, which needs
        `log_base_measure`, and the result is NaN where the density's total is not 1.

        A vector family is given θ in place of the mean, and has no default.
        """
        return Derivation(self, y).log_tails(y, mean, dispersion)

    # Closed forms of what is otherwise derived from A, for speed or for accuracy in the tails.

    def inverse_mean(self, mean: Array) -> Array | None:
        """θ(μ)."""
        return None

    def conjugate(self, t: Scalar) -> Scalar | None:
        """A*(t), the supremum over θ of t θ − A(θ)."""
        return None

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar | None:
        """A(θ) − t θ, give or take a function of t, from the link's mean and its logarithms.

        It may be None for the canonical link, which then uses A.
        """
        return None

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        """The unit deviance, written in the same way."""
        raise NotImplementedError

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        """The log-density of y when its mean is T(y). It stands in for `log_base_measure`."""
        return jnp.full_like(y, jnp.nan)

    def saturated_log_probs(self, y: Rows, dispersion: Array) -> Rows | None:
        """The same for all the rows, where together they can be had for less."""
        return None

    def interior_point(self, mean: Vector) -> Vector | None:
        """For a vector family with no redundant statistic, a θ from which to search for θ(μ)."""
        return None

    # What follows from A, over any leading axes.

    def mean(self, theta: ArrayLike) -> Array:
        """μ = ∇A(θ), the mean of T(y)."""
        return self._map(_mean, theta)

    def covariance(self, theta: ArrayLike) -> Array:
        """∇²A(θ), the covariance of T(y) at φ = 1."""
        return self._map(_covariance, theta)

    def natural(self, mean: ArrayLike) -> Array:
        """θ(μ), the inverse of `mean`: NaN beyond its range, and for a number ±∞ at its ends."""
        return self._map(_natural, mean)

    def variance(self, mean: ArrayLike) -> Array:
        """V(μ) = ∇²A(θ(μ))."""
        return self._map(_variance, mean)

    def kl_divergence(self, theta: ArrayLike, other: ArrayLike) -> Array:
        """KL(p_θ ‖ p_other) = A(other) − A(θ) − ⟨∇A(θ), other − θ⟩, at φ = 1; else divide by φ."""
        return self._map(_divergence, theta, other)

    def deviance(self, y: ArrayLike, theta: ArrayLike) -> Array:
        """The unit deviance, 2 (A*(T(y)) − ⟨T(y), θ⟩ + A(θ))."""
        return over_arrays(_deviance, self, (y, theta), self._ranks(y, theta))

    def log_prob(self, y: ArrayLike, theta: ArrayLike, dispersion: ArrayLike = 1.0) -> Array:
        """The log-density of y; −∞ outside the range of the mean or the support."""
        return over_arrays(_log_prob, self, (y, theta, dispersion), (*self._ranks(y, theta), 0))

    def sample(
        self,
        key: PRNGKeyArray | int,
        theta: ArrayLike,
        shape: int | tuple[int, ...] | None = None,
        *,
        dispersion: ArrayLike = 1.0,
    ) -> Array:
        """Draws of y from a built-in family. With an integer seed and host data they are NumPy.

        As in `jax.random`, `shape` is that of the draws, and θ must broadcast to it.
        """
        theta, rank = parameter(theta), theta_rank(self, np.shape(theta))
        batch = np.shape(theta)[: np.ndim(theta) - rank]
        if not rank:
            batch = np.broadcast_shapes(batch, np.shape(dispersion))
        want = batch if shape is None else tuple(map(int, np.atleast_1d(shape)))
        if np.broadcast_shapes(batch, want) != want:
            raise ValueError(f"theta, for {batch} draws, does not broadcast to the shape {want}.")
        whole = want + np.shape(theta)[np.ndim(theta) - rank :]
        return _sample(Packed.of((self, whole)), key, theta, parameter(dispersion))

    def draw(self, key: PRNGKeyArray, theta: Array, dispersion: Array) -> Array:
        """One y for each θ in an array. Override it to give a family `sample`."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot be sampled: A alone does not say how. Give it a method "
            "draw(key, theta, dispersion)."
        )

    # What a fit asks.

    @property
    def has_density(self) -> bool:
        return self.defines("log_base_measure") or self.defines("saturated_log_prob")

    def takes_vector_response(self, size: int) -> bool:
        return theta_rank(self, (size,)) == 1 and not has_scalar_response(self)

    def named_link(self, name: str) -> AbstractLink:
        """The link that a name stands for in this family."""
        return LINKS[(self.canonical_link or name) if name == "canonical" else name]

    def is_canonical(self, link: AbstractLink) -> bool:
        """Whether θ = η under a link."""
        return is_identity_on_theta(link) or type(link) is type(
            LINKS.get(self.canonical_link or "")
        )

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> Likelihood:
        if layout is None:
            return ScalarLikelihood(self, link, dtype)
        return VectorLikelihood(self, link, layout.statistics, dtype, y)

    def _map(self, fn: Callable[..., Array], *thetas: ArrayLike) -> Array:
        rank = theta_rank(self, np.shape(thetas[0]))
        return over_arrays(fn, self, thetas, [rank] * len(thetas))

    def _ranks(self, y: ArrayLike, theta: ArrayLike) -> tuple[int, int]:
        rank = theta_rank(self, np.shape(theta))
        return int(rank and not has_scalar_response(self)), rank


def _mean(family: Family, theta: Array) -> Array:
    return (jax.grad if theta.ndim else derivative)(family.log_partition)(theta)


def _covariance(family: Family, theta: Array) -> Array:
    return jax.jacfwd(lambda theta: _mean(family, theta))(theta)


def _on_theta(family: Family, theta: Array, y: Array | None = None) -> FamilyLikelihood:
    """The likelihood whose predictor is θ."""
    layout = Layout(() if y is None else y.shape, len(theta), theta.shape) if theta.ndim else None
    likelihood = family.likelihood(NaturalLink(), layout, theta.dtype, y)
    assert isinstance(likelihood, FamilyLikelihood)
    return likelihood


def _natural(family: Family, mean: Array) -> Array:
    return _on_theta(family, mean).natural(mean)


def _variance(family: Family, mean: Array) -> Array:
    theta = _natural(family, mean)
    at_end = False if mean.ndim else jnp.isinf(theta) & jnp.isfinite(mean)
    return where(at_end, 0, _covariance(family, theta))


def _divergence(family: Family, theta: Array, other: Array) -> Scalar:
    gap, eps = other - theta, epsilon(theta)
    first, linear = jax.jvp(family.log_partition, (theta,), (gap,))
    second = family.log_partition(other)
    direct, size = second - first - linear, jnp.abs(first) + jnp.abs(second)
    # Where that has cancelled, Taylor's remainder: an integral of ∇²A along the segment.
    nodes, weights = (jnp.asarray(a / 2, theta.dtype) for a in np.polynomial.legendre.leggauss(12))
    H = jax.vmap(lambda s: _covariance(family, theta + (0.5 + s) * gap))(nodes)
    terms = (H * jnp.tensordot(gap, gap, 0, precision="highest")).reshape(len(nodes), -1)
    terms *= (weights * (0.5 - nodes))[:, None]
    close = (direct < eps**0.3 * size) & (jnp.sum(jnp.abs(terms)) < size)
    inside = jnp.all(family.in_domain(theta)) & jnp.all(family.in_domain(other))
    return where(inside, where(close, jnp.sum(terms), direct), jnp.nan)


def _deviance(family: Family, y: Array, theta: Array) -> Scalar:
    likelihood = _on_theta(family, theta, y)
    trials = likelihood.row_trials(y)
    return likelihood.unit_deviance(y, theta) * (1 if trials is None else trials)


def _log_prob(family: Family, y: Array, theta: Array, dispersion: Scalar) -> Scalar:
    likelihood = _on_theta(family, theta, y)
    density = likelihood.log_density(y, theta, dispersion)
    return where(likelihood.is_valid(y) | jnp.any(jnp.isnan(y)), density, -jnp.inf)


@numpy_in_numpy_out
@jit
def _sample(
    packed: Packed[tuple[Family, tuple[int, ...]]], key: Array, theta: Array, dispersion: Array
) -> Array:
    family, shape = packed.unpack()
    key = key if key.ndim or jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.key(key)
    theta, dispersion = as_floats(theta, dispersion)
    return family.draw(key, jnp.broadcast_to(theta, shape), dispersion)
