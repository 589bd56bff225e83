"""Adjusting p-values for their number."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

METHODS = ("BH", "BY", "holm", "bonferroni")


def adjusted(p: Float[Array, "*batch tests"], method: str) -> Float[Array, "*batch tests"]:
    """Along the last axis, leaving out NaN."""
    last, known = p.ndim - 1, ~jnp.isnan(p)
    count = jnp.sum(known, axis=-1, keepdims=True).astype(p.dtype)
    order = jnp.argsort(jnp.where(known, p, 2), axis=-1)
    rank = jnp.arange(1, p.shape[-1] + 1, dtype=p.dtype)
    rising = jnp.take_along_axis(jnp.where(known, p, jnp.inf), order, axis=-1)
    if method == "bonferroni":
        bound = rising * count
    elif method == "holm":
        bound = jax.lax.cummax(rising * jnp.maximum(count + 1 - rank, 1), axis=last)
    else:
        harmonic = jnp.sum((rank <= count) / rank, axis=-1, keepdims=True) if method == "BY" else 1
        bound = jax.lax.cummin(rising * (count * harmonic / rank), axis=last, reverse=True)
    bound = jnp.put_along_axis(jnp.zeros_like(p), order, bound, axis=-1, inplace=False)
    return jnp.where(known, jnp.minimum(bound, 1), jnp.nan)
