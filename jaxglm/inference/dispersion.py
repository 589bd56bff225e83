"""The maximum-likelihood dispersion."""

import jax
import jax.numpy as jnp

from jaxglm.families.forms import Forms
from jaxglm.numerics.convex import argmin
from jaxglm.numerics.shapes import Rows, Scalar, Vector


def most_likely(forms: Forms, y: Rows, prior: Rows, frequency: Rows, deviance: Scalar) -> Scalar:
    """The φ under which the data are likeliest, where row i has dispersion φ / wᵢ.

    It is sought as a multiple of deviance / n, which for a Normal or an InverseGaussian it is.
    """
    usable = (deviance > 0) & (jnp.sum(frequency) > 0)
    count = jnp.where(usable, jnp.sum(frequency), 1)
    rough = jnp.where(usable, deviance, 1) / count

    def loss(log_ratio: Vector) -> Scalar:
        peaks = jax.vmap(forms.row_log_peak)(y, rough * jnp.exp(log_ratio[0]) / prior)
        total = jnp.sum(frequency * jnp.where(frequency > 0, peaks, 0))
        return jnp.exp(-log_ratio[0]) / 2 - jnp.where(usable, total / count, -log_ratio[0] / 2)

    return jnp.where(usable, rough * jnp.exp(argmin(loss, jnp.zeros(1, y.dtype))[0]), deviance)
