"""Rows that a fit has not seen, scored or drawn at their η, for one model or for a batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.inference.heldout import Predictive, draw_rows, score_rows
from jaxglm.numerics.compiling import filter_jit, jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import as_floats, numpy_in_numpy_out, over_axes
from jaxglm.runtime.arrays import as_numbers, check_count, concrete


class HeldOut(NamedTuple):
    """Each new row's η, and what makes it a distribution. Every array has the models' axes."""

    eta: Float[Array, "..."]
    """Its axes are the models', the rows', and any of a vector family's predictors."""
    dispersion: Array
    parts: Packed[tuple[AbstractFamily, AbstractLink]]
    layout: Layout | None

    @property
    def _rows(self) -> tuple[int, ...]:
        """The models' axes, and that of the rows."""
        return self.eta.shape[: self.eta.ndim - len(self.layout.predictor if self.layout else ())]

    def _checked(self, name: str, value: ArrayLike, each: tuple[int, ...]) -> Array:
        array, whole = as_numbers(name, value), (*self._rows, *each)
        if array.shape not in (shared := (self._rows[-1], *each), whole):
            either = f" or {whole}" * (whole != shared)
            raise ValueError(
                f"{name} must have shape {shared}{either}, for each of the {shared[0]} rows; "
                f"got shape {array.shape}."
            )
        return array

    def _weights(self, weights: ArrayLike | None) -> Array:
        if weights is None:
            return np.ones(self._rows[-1], self.eta.dtype)  # pyright: ignore[reportReturnType]
        weights = self._checked("weights", weights, ())
        if (known := concrete(weights)) is not None and np.any(known < 0):
            raise ValueError(f"weights cannot be negative; got {known[known < 0][0]:g}.")
        return weights

    def score(
        self, method: Callable[..., Array], y: ArrayLike, weights: ArrayLike | None
    ) -> Float[Array, "*models n"]:
        """A method of `Predictive` for each row. It is 0 where the weight is."""
        y = self._checked("y", y, self.layout.response if self.layout else ())
        return _score(method, self, y, self._weights(weights))

    def sample(
        self, key: PRNGKeyArray | int, weights: ArrayLike | None, replicates: int | None
    ) -> Array:
        """A response for each row, with any axis of replicates before that of the rows."""
        family = self.parts.unpack()[0]
        if (
            weights is not None
            and family.has_fixed_dispersion
            and not family.weights_are_precisions
        ):
            raise ValueError(
                f"A {type(family).__name__} has no dispersion for weights to divide, so it cannot "
                "be sampled with them. Give an exposure as an offset, and trials to a Binomial."
            )
        check_count("replicates", replicates)
        copies = () if replicates is None else (int(replicates),)
        return _sample(Packed.of(copies), self, key, self._weights(weights))

    def _predictive(self, y: Array | None = None) -> Predictive:
        family, link = self.parts.unpack()
        likelihood = family.likelihood(link, self.layout, self.eta.dtype, y)
        return Predictive(likelihood, self.dispersion.astype(self.eta.dtype))


@numpy_in_numpy_out
@filter_jit
def _score(method: Callable[..., Array], rows: HeldOut, y: Array, weights: Array) -> Array:
    eta, y, weights = as_floats(rows.eta, y, weights)
    y = jnp.broadcast_to(y, rows._rows + (rows.layout.response if rows.layout else ()))

    def one(rows: HeldOut, y: Array, weights: Array) -> Array:
        return score_rows(method, rows._predictive, y, rows.eta, weights)

    each = over_axes(one, len(rows._rows) - 1)
    return each(rows._replace(eta=eta), y, jnp.broadcast_to(weights, rows._rows))


@numpy_in_numpy_out
@jit
def _sample(copies: Packed[tuple[int, ...]], rows: HeldOut, key: Array, weights: Array) -> Array:
    key = key if key.ndim or jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.key(key)
    *models, n = rows._rows

    def one(rows: HeldOut, keys: Array, weights: Array) -> Array:
        return draw_rows(rows._predictive(), keys, rows.eta, weights, len(copies.unpack()))

    keys = jax.random.split(key, (*models, *copies.unpack(), n))
    weights = jnp.broadcast_to(weights.astype(rows.eta.dtype), rows._rows)
    return over_axes(one, len(models))(rows, keys, weights)
