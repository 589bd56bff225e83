"""Penalties on the coefficients."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.elimination import diagonal, eliminate
from jaxglm.numerics.packing import parameter
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import epsilon


class Ridge(eqx.Module):
    """Adds strength · Σ factorⱼ βⱼ² / 2 to the weighted mean of the row losses, as glum does.

    By default the first column of ones has factor 0 and every other column 1. A (p, p) `factors`
    is a positive semi-definite matrix P, and the penalty is then strength · βᵀ P β / 2.

        fit = jg.fit(X, y, jg.Poisson(), penalty=jg.Ridge(0.1))
    """

    strength: Any = eqx.field(converter=parameter)
    factors: Any = eqx.field(default=None, converter=parameter)

    def __check_init__(self) -> None:
        if isinstance(self.strength, float) and not 0 <= self.strength < float("inf"):
            raise ValueError(
                f"A Ridge's strength must be finite and at least 0, not {self.strength}."
            )

    def matrix(self, default: Float[Array, " p"]) -> Float[Array, "p p"] | Float[Array, " p"]:
        """The penalty's Hessian, or its diagonal if it has nothing else."""
        if self.factors is None:
            return self.strength * default
        return self.strength * (self.factors + self.factors.T) / 2

    def valid_parameters(self) -> Bool[Array, ""]:
        """Whether the penalty is finite and convex."""
        valid = jnp.isfinite(self.strength) & (self.strength >= 0)
        if self.factors is None:
            return valid
        if self.factors.ndim == 1:
            return valid & jnp.all(jnp.isfinite(self.factors) & (self.factors >= 0))
        P = (self.factors + self.factors.T) / 2
        R, sizes = root(P), jnp.sqrt(diagonal(P))
        return valid & jnp.all(
            jnp.abs(dot(R.T, R) - P) <= 10 * epsilon(P) ** 0.4 * sizes * sizes[:, None]
        )


def default_factors(X: Any, used: Any) -> Any:
    """Whether each column is penalised: all but the first that is 1 in every row in use."""
    ones = ((X == 1) | ~used[:, None]).all(axis=0)
    return ~ones | (ones.cumsum() > 1)


def root(P: Float[Array, "p p"] | Float[Array, " p"]) -> Float[Array, "p p"]:
    """R with Rᵀ R = P: the rows of pseudo-data that have the penalty's effect."""
    if P.ndim == 1:
        return jnp.diag(jnp.sqrt(P))
    done = eliminate(P, 1000 * epsilon(P))
    return jnp.where(
        done.kept[:, None], jnp.triu(dot(done.lower, P)) / jnp.sqrt(done.pivots)[:, None], 0
    )
