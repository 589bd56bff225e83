"""A scalar family's distribution function, by summing or integrating its density.

Nothing says whether a family is discrete, so that is read from the measure under which its density
has a total of 1. Each row's total is then checked again, at its own mean and dispersion.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxglm.families.links import Identity, NaturalLink
from jaxglm.families.scalar import ScalarLikelihood
from jaxglm.numerics.monotone import Monotone
from jaxglm.numerics.roots import last_inside
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import derivative, epsilon, where
from jaxglm.numerics.tails import Tails, from_one_tail

if TYPE_CHECKING:
    from jaxglm.families.base import Family

_EXACT = 48  # the terms at each end of a sum that are added one by one
# Takahasi and Mori's exp-sinh rule on (0, ∞), which forgives a scale that is wrong a hundredfold.
_U = np.linspace(-4, 4, 201)
_NODES = np.exp(np.pi / 2 * np.sinh(_U))
_LOG_WEIGHTS = np.log(_NODES * np.pi / 2 * np.cosh(_U) * (_U[1] - _U[0]))


class _Support(NamedTuple):
    ends: Float[Array, " 2"]
    spacing: Scalar
    """Of the lattice that the responses lie on, or 0 if they are continuous."""


class _Density(NamedTuple):
    """One member of a family, and roughly where its mass lies."""

    family: "Family"
    theta: Scalar
    dispersion: Scalar
    centre: Scalar
    scale: Scalar
    tolerance: Scalar
    """For its total, whose terms are differences of large numbers where the counts are large."""

    def log(self, y: Scalar, nearest: Scalar | None = None) -> Scalar:
        """The log-density. Between the points of a lattice, the `nearest` decides the support."""
        family = self.family
        value = (
            self.theta * family.statistic(y) - family.log_partition(self.theta)
        ) / self.dispersion
        value = (value + family.log_base_measure(y, self.dispersion)).astype(y.dtype)
        allowed = family.in_support(y if nearest is None else nearest)
        return where(allowed & (value < np.inf), value, -np.inf)

    def log_beyond(self, support: _Support, start: Scalar, side: Scalar, scale: Scalar) -> Scalar:
        """The log of the mass strictly to one side of `start`, without any atom at the end.

        On a lattice, all but the first and last terms are summed by the Euler–Maclaurin formula:
        they are an integral, corrected by the derivative at each of its limits over 24.
        """
        discrete, end = support.spacing > 0, where(side > 0, support.ends[1], support.ends[0])
        h = where(discrete, support.spacing, 1)
        count = where(discrete, jnp.round(side * (end - start) / h), 0)
        long, j = count > 2 * _EXACT, np.arange(1, _EXACT + 2, dtype=start.dtype)
        corrected = np.r_[np.ones(_EXACT - 1), 23 / 24, 1 / 24].astype(start.dtype)
        weights = where(long, corrected, j <= _EXACT)
        index = jnp.concatenate([j, count + 1 - j])
        listed = jnp.concatenate([j <= count, (count + 1 - j > _EXACT) & (count < np.inf)])
        points = where(listed, h * (jnp.round(start / h) + side * index), self.centre)
        terms = where(listed, jax.vmap(self.log)(points), -np.inf)

        step = side * support.spacing
        wanted = where(discrete, long, side * (end - start) > 0)
        first = where(wanted, start + step * (_EXACT + 0.5), self.centre)
        last = where(wanted, end - step * (_EXACT - 0.5), first + side * scale)
        x, log_weights = _rule(first, last, scale)
        between = jax.vmap(self.log)(x, where(discrete, h * jnp.round(x / h), x))
        between = where(wanted, between + log_weights - jnp.log(h), -np.inf)
        return _log_sum(jnp.concatenate([terms + jnp.log(jnp.tile(weights, 2)), between]))

    def log_total(self, support: _Support) -> Scalar:
        """The log of the whole mass, without any atoms at the ends."""
        centre, sides = _nearest(self.centre, support), np.array([-1, 1], self.centre.dtype)
        halves = jax.vmap(lambda side: self.log_beyond(support, centre, side, self.scale))(sides)
        return _log_sum(jnp.append(halves, where(support.spacing > 0, self.log(centre), -np.inf)))

    def log_at_ends(self, support: _Support, atoms: Bool[Array, "*choices 2"]) -> Array:
        finite = jnp.isfinite(support.ends)
        logs = jax.vmap(self.log)(where(finite, support.ends, self.centre))
        return where(atoms & finite, logs, -np.inf)


def _log_sum(terms: Float[Array, " k"]) -> Scalar:
    """`logsumexp`, with a derivative of 0 where every term is −∞."""
    some = jnp.any(terms > -np.inf)
    return where(some, jax.nn.logsumexp(where(some, terms, 0)), -np.inf)


def _nearest(y: Scalar, support: _Support) -> Scalar:
    h = where(support.spacing > 0, support.spacing, 1)
    return where(support.spacing > 0, jnp.clip(h * jnp.round(y / h), *support.ends), y)


def _rule(first: Scalar, last: Scalar, scale: Scalar) -> tuple[Array, Array]:
    """Nodes and the logs of their weights, for a density that falls from `first` on this scale.

    A finite `last` is approached exponentially, so the density may have a pole there.
    """
    side, finite = jnp.sign(last - first), jnp.isfinite(last)
    last = where(finite, last, first + side)
    length = jnp.abs(last - first)
    scale = jax.lax.stop_gradient(where(finite, jnp.minimum(scale, length), scale))
    s = scale * _NODES.astype(first.dtype)
    decay = where(finite, jnp.minimum(s / length, -0.9 * np.log(jnp.finfo(s.dtype).tiny)), 0)
    near, far = first - (last - first) * jnp.expm1(-decay), last + (first - last) * jnp.exp(-decay)
    x = where(finite, where(decay < 1, near, far), first + side * s)
    return x, jnp.log(scale) + _LOG_WEIGHTS.astype(s.dtype) - where(finite, s / length, 0)


class Derivation:
    """What the distribution functions of a family's members have in common."""

    def __init__(self, family: "Family", like: Scalar):
        self.family, self.likelihood = family, ScalarLikelihood(family, NaturalLink(), like.dtype)
        self.statistic = Monotone(family.statistic, like.dtype)
        self.means = jax.lax.stop_gradient(jnp.asarray(self.likelihood.range(), like.dtype))
        # Near an end of the range a count is far from continuous, so there the two cannot be mixed.
        low, high = self.means[:2]
        inset = 0.3 * jnp.minimum(high - low, 1)
        mean = where(low > -np.inf, low + inset, where(high < np.inf, high - inset, inset))
        probe = self.member(mean, jnp.ones_like(mean))
        ends = self._ends(probe.centre)
        continuous, lattice = _Support(ends, 0 * mean), _on_lattice(ends, 1 + 0 * mean)
        both = jax.tree.map(lambda *a: jnp.stack(a), continuous, lattice)
        integral, total = jnp.exp(jax.vmap(probe.log_total)(both))
        choices = jnp.array([[False, False], [True, False], [False, True], [True, True]])
        totals = integral + jnp.sum(jnp.exp(probe.log_at_ends(continuous, choices)), axis=1)
        normalised = jnp.abs(totals - 1) < probe.tolerance
        self.ends, self.discrete = ends, ~jnp.any(normalised)
        self.atoms = choices[jnp.argmax(normalised)]
        self.exists = ~self.discrete | (jnp.abs(total - 1) < probe.tolerance)

    def _ends(self, start: Scalar) -> Float[Array, " 2"]:
        """The least and the greatest response."""
        family, (low, high, *_) = self.family, self.means

        def possible(y: Scalar) -> Bool[Array, ""]:
            return family.in_support(y) & (family.log_base_measure(y, jnp.ones_like(y)) > -np.inf)

        def inside(y: Scalar) -> Bool[Array, ""]:
            # If `start` is not possible, the support is a lattice, and says nothing between points.
            t = family.statistic(y)
            return (t >= low) & (t <= high) & (possible(y) | ~possible(start))

        steps = jnp.maximum(jnp.abs(start), 1) * np.array([-1, 1], start.dtype)
        ends = jax.lax.stop_gradient(jax.vmap(lambda s: last_inside(inside, start, s))(steps))
        return where(jnp.abs(ends) < 1e-20, 0, ends)

    def member(self, mean: Scalar, dispersion: Scalar) -> _Density:
        """The density with this mean, which is moved just inside its range if it is at an end."""
        eps, A, ends = epsilon(mean), self.family.log_partition, self.means[:2]
        gaps = 2 * self.means[2:] + eps * where(jnp.isinf(ends), 0, jnp.abs(ends)) + 1e-30
        mean = jnp.clip(mean, ends[0] + gaps[0], ends[1] - gaps[1])
        theta, centre = self.likelihood.natural(mean), self.statistic.solve(mean)
        deviation = jnp.sqrt(dispersion * derivative(derivative(A))(theta))
        scale = deviation / jnp.abs(derivative(self.family.statistic)(centre))
        size = (jnp.abs(theta * mean) + jnp.abs(A(theta))) / dispersion
        tolerance = jnp.minimum(1e-6 + 8 * eps * (size + 20), 0.01)
        rough = jax.lax.stop_gradient([a.astype(mean.dtype) for a in (centre, scale, tolerance)])
        return _Density(self.family, theta, dispersion, *rough)

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        """`Family.log_tails`; NaN where the density's total is not 1."""
        # A base measure that does not depend on φ, such as the Poisson's, is one for φ = 1.
        c, one = self.family.log_base_measure, jnp.ones_like(y)
        points = jnp.stack([y, self.statistic.solve(mean)])
        scaled = jnp.any(jax.vmap(lambda t: jnp.abs(c(t, dispersion) - c(t, one)) > 0)(points))
        density = self.member(mean, where(scaled, dispersion, 1))
        # The mean of 1 / φ counts lies on the multiples of φ.
        lattice = _on_lattice(self.ends, jax.lax.stop_gradient(density.dispersion))
        support = jax.tree.map(
            lambda a, b: where(self.discrete, a, b), lattice, _Support(self.ends, 0 * one)
        )
        y, atoms = _nearest(y, support), density.log_at_ends(support, self.atoms)
        total = _log_sum(jnp.append(atoms, density.log_total(support)))

        upper, on_end = y > density.centre, y == support.ends
        steepness = jnp.nan_to_num(jnp.abs(derivative(density.log)(y)), posinf=0)
        scale = jax.lax.stop_gradient(
            1 / (1 / (density.scale + jnp.abs(y - density.centre)) + steepness)
        )
        beyond = density.log_beyond(support, y, where(upper, one, -1), scale)
        atom_beyond = where((upper == np.array([False, True])) & ~on_end, atoms, -np.inf)
        beyond = _log_sum(jnp.append(atom_beyond, beyond))
        mass = where(self.discrete, density.log(y), jnp.max(where(on_end, atoms, -np.inf)))
        including = _log_sum(jnp.stack([beyond, mass]))
        tails = (
            from_one_tail(where(upper, beyond, including) - total, upper),
            from_one_tail(where(upper, including, beyond) - total, upper),
        )
        known = self.exists & (jnp.abs(total) < density.tolerance) & ~jnp.isnan(y)
        return jax.tree.map(lambda a: where(known, a, np.nan), tails)


def _on_lattice(ends: Float[Array, " 2"], spacing: Scalar) -> _Support:
    inwards = jnp.array([1, -1], ends.dtype)
    return _Support(inwards * spacing * jnp.ceil(inwards * ends / spacing - 0.01), spacing)


def power_variance_tails(
    family: "Family", power: Scalar | float, y: Scalar, mean: Scalar, dispersion: Scalar
) -> tuple[Tails, Tails]:
    """`Family.log_tails` for the variance φ μ ** power, with a power above 1.

    The support is known and the density is costly, so one short rule in log y takes only the tail
    that leads away from the mean.
    """
    upper = y > mean

    def log_density(t: Scalar) -> Scalar:
        deviance = family.unit_deviance(t, mean, Identity())
        return family.saturated_log_prob(t, dispersion) - deviance / (2 * dispersion)

    start = where(y > 0, y, mean)
    spread = jnp.sqrt(dispersion * start ** (power - 2))
    width = 1 / (1 / spread + start * jnp.abs(start - mean) / (dispersion * mean**power) / 4 + 0.2)
    u = jnp.linspace(-3.2, 3.2, 97, dtype=y.dtype)
    s = width * jnp.exp(u - jnp.exp(-u) + 2.5 * jax.nn.softplus(u - 2))
    log_ds = jnp.log(s * (1 + jnp.exp(-u) + 2.5 * jax.nn.sigmoid(u - 2)) * (u[1] - u[0]))
    t = start * jnp.exp(where(upper, s, -s))
    terms = jax.vmap(log_density)(t) + jnp.log(t) + log_ds
    tail = jax.nn.logsumexp(where(terms < np.inf, terms, -np.inf))
    atom = where(power < 2, log_density(0 * y), -np.inf)
    at = from_one_tail(where(upper, tail, where(y > 0, jnp.logaddexp(tail, atom), atom)), upper)
    return at, (where(y > 0, at[0], -np.inf), where(y > 0, at[1], 0))
