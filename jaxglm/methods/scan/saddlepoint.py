"""The tails of a weighted sum of independent rows, by a saddlepoint approximation."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.families.base import Family
from jaxglm.numerics.products import fused_sum
from jaxglm.numerics.roots import search
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import (
    HALF_LOG_2PI,
    derivative,
    epsilon,
    log_ndtr,
    polynomial,
    root,
    with_derivative,
)

_NODES = 128  # on each side of 0, in the table of an empirical distribution


class AbstractResiduals(eqx.Module):
    """The distribution of each row's residual, scaled to mean 0 and variance 1."""

    skewness: Rows
    kurtosis: Rows
    """The excess over a normal's."""
    span: Rows
    """The distance between the values that a count can take, or 0 if it is no count."""

    @abc.abstractmethod
    def cgf(self, u: Rows) -> Rows:
        """Each row's cumulant generating function; not finite where it does not exist."""


class FamilyResiduals(AbstractResiduals):
    """At a dispersion of 1 / m, y has the cumulant generating function m (A(θ + t / m) − A(θ))."""

    family: Family
    theta: Rows
    step: Rows
    """±1 / √(m A″(θ)), or 0 for a row that is left out."""
    precision: Rows
    """m."""

    @staticmethod
    def of(
        family: Family, theta: Rows, step: Rows, precision: Rows, span: Rows
    ) -> "FamilyResiduals":
        def cumulants(theta: Scalar, step: Scalar) -> Float[Array, " 2"]:
            second = derivative(derivative(lambda u: family.log_partition(theta + u * step)))
            return jnp.stack(with_derivative(derivative(second))(0 * theta))

        skewness, kurtosis = precision * jax.vmap(cumulants)(theta, step).T.astype(theta.dtype)
        return FamilyResiduals(skewness, kurtosis, span, family, theta, step, precision)

    def cgf(self, u: Rows) -> Rows:
        def rise(theta: Scalar, step: Scalar, u: Scalar) -> Scalar:
            A, moved = self.family.log_partition, theta + u * step
            value, linear = jax.jvp(A, (theta,), (step,))
            return jnp.where(self.family.in_domain(moved), A(moved) - value - u * linear, jnp.inf)

        direct = self.precision * jax.vmap(rise)(self.theta, self.step, u).astype(u.dtype)
        # Where that difference cancels, Taylor's series is the more accurate.
        near = u**2 * (self.skewness**2 + jnp.abs(self.kurtosis)) < epsilon(u) ** 0.4
        return jnp.where(
            near, u**2 * (0.5 + u * (self.skewness + u * self.kurtosis / 4) / 6), direct
        )


class EmpiricalResiduals(AbstractResiduals):
    """Each row's residual is drawn from those observed, which needs no family.

    The function is a sum over all the rows, so it is tabulated once: its derivative as a cubic
    Hermite spline, on nodes that are evenly spaced in asinh(u / scale).
    """

    scale: Scalar
    spacing: Scalar
    pieces: Float[Array, "6 intervals"]
    """Each interval's left end, and the coefficients of its polynomial about that end."""

    @staticmethod
    def of(residuals: Rows, frequency: Rows) -> "EmpiricalResiduals":
        share = frequency / jnp.sum(frequency)
        r = jnp.where(share > 0, residuals - jnp.sum(share * residuals), 0)
        variance = jnp.sum(share * r**2)
        r /= jnp.sqrt(jnp.where(variance > 0, variance, 1))
        scale = jax.lax.stop_gradient(0.5 / jnp.maximum(jnp.max(jnp.abs(r)), 1))
        spacing = jnp.arcsinh(1e3 / scale) / _NODES
        nodes = scale * jnp.sinh(spacing * jnp.arange(-_NODES, _NODES + 1, dtype=r.dtype))

        def tilted(u: Scalar) -> tuple[Scalar, Scalar]:
            w = share * jnp.exp(u * r - jax.lax.stop_gradient(jnp.max(u * r)))
            mean = jnp.sum(w * r) / jnp.sum(w)
            return mean, jnp.sum(w * (r - mean) ** 2) / jnp.sum(w)

        first, second = jax.lax.map(tilted, nodes)
        h, left, right = jnp.diff(nodes), second[:-1], second[1:]
        secant = jnp.diff(first) / h
        rises = h * (first[:-1] + first[1:]) / 2 + h**2 * (left - right) / 12
        values = jnp.concatenate(
            [-jnp.cumsum(rises[_NODES - 1 :: -1])[::-1], 0 * h[:1], jnp.cumsum(rises[_NODES:-1])]
        )
        cubic, quartic = (3 * secant - 2 * left - right) / h, (left + right - 2 * secant) / h**2
        pieces = jnp.stack([nodes[:-1], values, first[:-1], left / 2, cubic / 3, quartic / 4])
        skewness, fourth = (jnp.full_like(r, jnp.sum(share * r**k)) for k in (3, 4))
        return EmpiricalResiduals(skewness, fourth - 3, 0 * r, scale, spacing, pieces)

    def cgf(self, u: Rows) -> Rows:
        position = jnp.floor(jnp.arcsinh(u / self.scale) / self.spacing) + _NODES
        index = jnp.clip(position, 0, 2 * _NODES - 1).astype(jnp.int32)
        left, *terms = (row[index] for row in self.pieces)
        return jnp.where(position == index, polynomial(u - left, terms), jnp.inf)


class Sum(NamedTuple):
    """S = Σ aᵢ rᵢ, of variance 1, in which row i has `frequency` independent residuals r."""

    residuals: AbstractResiduals
    a: Rows
    frequency: Rows

    def _terms(self, t: Scalar) -> list[Rows]:
        def along_a(u: Rows) -> tuple[Rows, Rows]:
            return jax.jvp(self.residuals.cgf, (u,), (self.a,))

        (value, first), (_, second) = jax.jvp(along_a, (t * self.a,), (self.a,))
        return [self.frequency * term for term in (value, first, second)]

    def at(self, t: Scalar) -> list[Scalar]:
        """The cumulant generating function K(t), and its first two derivatives."""
        return [fused_sum(term) for term in self._terms(t)]

    def span(self, t: Scalar) -> Scalar:
        """The step of S, averaged over the rows by their shares of K″(t)."""
        shares = self._terms(t)[2]
        total = fused_sum(shares)
        steps = jnp.abs(self.a) * self.residuals.span
        return fused_sum(shares * steps) / jnp.where(total > 0, total, 1)

    def is_far_from_normal(self) -> Bool[Array, ""]:
        """Whether S is skewed or heavy-tailed enough to need a saddlepoint."""
        cubes, rows = self.frequency * self.a**3, self.residuals
        skewness, kurtosis = (fused_sum(cubes * k) for k in (rows.skewness, self.a * rows.kurtosis))
        return (jnp.abs(skewness) > 0.03) | (kurtosis > 0.01)


def _mills(c: Scalar) -> Scalar:
    """Mills' ratio Φ(−x) / φ(x) at x = 1 / c, continued through 0 as an odd function of c."""
    small = jnp.abs(c) < 1 / 8
    x, near = 1 / jnp.where(small, 1, jnp.abs(c)), jnp.where(small, c, 0)
    direct = jnp.sign(c) * jnp.exp(log_ndtr(-x) + x**2 / 2 + HALF_LOG_2PI)
    return jnp.where(small, near * polynomial(near**2, [1, -1, 3, -15, 105, -945]), direct)


def _log_tail(law: Sum, s: Scalar, wanted: Bool[Array, ""]) -> tuple[Scalar, Bool[Array, ""]]:
    """log P(S beyond s), and whether s is inside the range of S. Otherwise, Chernoff's bound."""
    fixed = jax.tree.map(lambda a: jax.lax.stop_gradient(a) if eqx.is_array(a) else a, law)
    sign, size = jnp.sign(s), jax.lax.stop_gradient(jnp.abs(s))

    def residual(t: Scalar) -> tuple[Scalar, Scalar]:
        value, first, second = fixed.at(sign * t)
        return jnp.where(jnp.isfinite(value), sign * first - size, jnp.inf), second

    # The start is where no row's variance has changed by more than a few times.
    rate = jnp.abs(fixed.residuals.skewness) + root(jnp.abs(fixed.residuals.kurtosis))
    first = jnp.minimum(size, 4 / jnp.maximum(jnp.max(jnp.abs(fixed.a) * rate), 1e-30))
    end = search(
        residual,
        first,
        0,
        tolerance=epsilon(s) ** 0.5 * size,
        give_up=lambda t, _: t >= 1e3 * size,
        wanted=wanted,
        max_evaluations=50,
    )
    solved = end.converged
    t = sign * jnp.where(solved, end.x, end.low)
    # One more Newton step, outside the search, gives t its derivative.
    _, first, second = law.at(t)
    t -= jnp.where(solved, first - s, 0) / jnp.where(solved, second, 1)
    value, _, second = law.at(t)
    bound = value - t * s
    # On a lattice, the mid-p value has tanh(t h / 2) in place of t h / 2.
    half = jnp.maximum(jnp.abs(t) * law.span(t) / 2, 1e-6)
    v = jnp.abs(t) * root(second) * jnp.tanh(half) / half
    w, v = (jnp.where(solved, a, 1) for a in (root(-2 * bound), v))
    # Lugannani and Rice's tail is φ(w) (M(w) − 1/w + 1/v), with M Mills' ratio. For a very skewed
    # sum that is negative, and r* is far too small. This form is exact for an inverse Gaussian.
    own, rest = _mills(1 / w), _mills(1 / w - 1 / v)
    factor = jnp.log(jnp.maximum(own - rest, epsilon(s) * own)) - HALF_LOG_2PI
    return bound + jnp.where(solved, jnp.minimum(factor, 0), 0), solved


def log_two_tails(law: Sum, s: Scalar, wanted: Bool[Array, ""]) -> Scalar:
    """log P(|S| ≥ |s|) where that is wanted, and −∞ elsewhere."""
    s = jnp.where(wanted, s, 1)
    (own, other), (_, reached) = jax.vmap(lambda s: _log_tail(law, s, wanted))(jnp.stack([s, -s]))
    both = jnp.logaddexp(own, jnp.where(reached, other, own - 100))
    return jnp.where(wanted, jnp.minimum(both, 0), -jnp.inf)
