"""A quadrature for an interval, placed where a density with given moments must lie.

The interval is opened out to the whole line by a logarithm or a logit, and the nodes there are
centre + scale · sinh(u) for even steps of u. They resolve a narrow bulk, a heavy tail and a pole at
an end alike, once the centre is within some tens of standard deviations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Rows, Scalar, Vector
from jaxglm.numerics.special import epsilon, largest, sigmoids, with_derivative
from jaxglm.stored import stored_as

_NODES = 16385


@stored_as("Interval")
class Interval(NamedTuple):
    """An end that is None is infinite."""

    low: Scalar | None
    high: Scalar | None

    def point(self, v: Array) -> Array:
        """The point of the interval for each real number."""
        if self.low is None:
            return v if self.high is None else self.high - jnp.exp(-v)
        if self.high is None:
            return self.low + jnp.exp(v)
        up, down = sigmoids(v)
        width = self.high - self.low
        return jnp.where(v < 0, self.low + width * up, self.high - width * down)

    def ends(self) -> tuple[Scalar | float, Scalar | float]:
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else self.high,
        )


class Nodes(NamedTuple):
    """Where the nodes lie on the whole line, and how much of it each stands for."""

    v: Rows
    log_step: Rows
    distance: Rows
    """From the centre of the interval's own points, in rough standard deviations."""

    def on(self, interval: Interval) -> tuple[Rows, Rows]:
        """The points, and the logs of their weights."""
        x, stretch = with_derivative(interval.point)(self.v)
        return x, self.log_step + jnp.log(stretch)


def place_nodes(statistic: Callable[[Array], Vector], moments: Vector, interval: Interval) -> Nodes:
    """The nodes for a density with these moments. They have no derivative."""
    moments, interval = jax.lax.stop_gradient((moments, interval))
    whole, span = interval.low is None and interval.high is None, math.log(largest(moments))
    v = jax.lax.stop_gradient(_centre(statistic, moments, interval))
    centre, stretch = with_derivative(interval.point)(v)
    scale = jax.lax.stop_gradient(_scale(statistic, moments, interval, centre))
    step = scale if whole else jnp.minimum(scale / stretch, 1)
    reach = 1.2 * -math.log(epsilon(v)) if whole else jnp.arcsinh(0.9 * span / step)
    u = reach * jnp.linspace(-1, 1, _NODES, dtype=v.dtype)
    v += step * jnp.sinh(u)
    log_step = jnp.log(step * jnp.cosh(u) * (2 * reach / (_NODES - 1)))
    return Nodes(v, log_step, jnp.abs(interval.point(v) - centre) / scale)


def _centre(statistic: Callable[[Array], Vector], moments: Vector, interval: Interval) -> Scalar:
    """A point whose statistics are nearest the moments, by a search over every magnitude."""
    whole, span = interval.low is None and interval.high is None, math.log(largest(moments)) / 4

    def opened(u: Array) -> Array:
        return jnp.sinh(2 * u) * math.exp(-span) if whole else u

    def discrepancy(u: Scalar) -> Scalar:
        t = statistic(interval.point(opened(u)))
        size = jnp.abs(t) + jnp.abs(moments)
        total = jnp.sum(jnp.abs(t - moments) / jnp.where(size > 0, size, 1))
        return jnp.where(jnp.isfinite(total), total, jnp.inf)

    def zoom(k: Array, best: Scalar) -> Scalar:
        # Ties go to the middle, which comes first.
        offsets = np.array(sorted(range(-1024, 1025), key=abs)) / 1024
        u = best + jnp.asarray(offsets, best.dtype) * (span * 512.0**-k).astype(best.dtype)
        return u[jnp.argmin(jax.vmap(discrepancy)(u))]

    return opened(jax.lax.fori_loop(0, 5, zoom, jnp.zeros((), moments.dtype)))


def _scale(
    statistic: Callable[[Array], Vector], moments: Vector, interval: Interval, centre: Scalar
) -> Scalar:
    """The widest window about the centre whose own moments are about as near as any window's."""
    low, high = interval.ends()
    most = jnp.finfo(moments.dtype).maxexp // 4
    scales = jnp.asarray(2.0 ** np.arange(-most, most, 0.5), moments.dtype)

    def distance(scale: Scalar) -> Scalar:
        first, last = (
            jnp.maximum(centre - 1.7 * scale, low),
            jnp.minimum(centre + 1.7 * scale, high),
        )
        x = first + (last - first) * ((jnp.arange(32, dtype=scale.dtype) + 0.5) / 32)
        deviations: Float[Array, "32 k"] = jax.vmap(statistic)(x) - moments
        mean = jnp.mean(deviations, axis=0)
        covariance = dot((deviations - mean).T, deviations - mean) / 32
        mahalanobis = jnp.sum(mean * ldl(covariance, epsilon(mean)).solve(mean))
        still = diagonal(covariance) == 0
        useless = jnp.all(still) | jnp.any(still & (mean != 0)) | (scale > high - low)
        return jnp.where(
            useless | ~jnp.isfinite(mahalanobis + jnp.sum(covariance)), jnp.inf, mahalanobis
        )

    distances = jax.vmap(distance)(scales)
    return jnp.max(scales, where=distances <= jnp.min(distances) + 0.1, initial=scales[0])
