"""Penalties on the coefficients."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.numerics.ldl import diagonal, ldl
from jaxglm.numerics.packing import parameter
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import epsilon


class Penalty(eqx.Module):
    """Any penalty."""

    shrinks: ClassVar[bool] = True

    def valid_parameters(self) -> Bool[Array, ""]:
        """Whether the penalty is finite and convex."""
        return jnp.array(True)


class Shrinkage(Penalty):
    """A penalty with a strength, and a factor for each column."""

    strength: eqx.AbstractVar[Any]
    factors: eqx.AbstractVar[Any]
    standardize: eqx.AbstractVar[bool]

    def __check_init__(self) -> None:
        if isinstance(self.strength, float) and not 0 <= self.strength < float("inf"):
            raise ValueError(
                f"A penalty's strength must be finite and at least 0, not {self.strength}."
            )

    def valid_parameters(self) -> Bool[Array, ""]:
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


class Ridge(Shrinkage):
    """Adds strength · Σ factorⱼ βⱼ² / 2 to the weighted mean of the row losses, as glum does.

    By default the first column of ones has factor 0 and every other column 1. A (p, p) `factors`
    is a positive semi-definite matrix P, and the penalty is then strength · βᵀ P β / 2. With
    `standardize`, each βⱼ is penalised as if its column had a standard deviation of 1.

        fit = jg.fit(X, y, jg.Poisson(), penalty=jg.Ridge(0.1))
    """

    strength: Any = eqx.field(converter=parameter)
    factors: Any = eqx.field(default=None, converter=parameter)
    standardize: bool = eqx.field(default=False, static=True, kw_only=True)


class ElasticNet(Shrinkage):
    """Adds strength · Σ factorⱼ (l1_ratio |βⱼ| + (1 − l1_ratio) βⱼ² / 2), as glum does.

    `l1_ratio=1` is the lasso. Factors and `standardize` are as for `Ridge`. A coefficient that is
    left out is exactly 0, and none has a standard error.

        fit = jg.fit(X, y, jg.Poisson(), penalty=jg.ElasticNet(0.05, 1.0))
    """

    strength: Any = eqx.field(converter=parameter)
    l1_ratio: Any = eqx.field(default=1.0, converter=parameter)
    factors: Any = eqx.field(default=None, converter=parameter)
    standardize: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if self.l1_ratio is None or (
            isinstance(self.l1_ratio, float) and not 0 <= self.l1_ratio <= 1
        ):
            raise ValueError(f"l1_ratio must lie between 0 and 1, not {self.l1_ratio}.")

    def valid_parameters(self) -> Bool[Array, ""]:
        return super().valid_parameters() & (self.l1_ratio >= 0) & (self.l1_ratio <= 1)


class Firth(Penalty):
    """Subtracts ½ log det of the information from the loss: Jeffreys' prior.

    That removes the estimates' leading bias, and keeps them finite under separation. It serves
    Bernoulli and Binomial with the logit link, and Poisson with the log.

        fit = jg.fit(X, y, jg.Bernoulli(), penalty=jg.Firth())
    """

    shrinks = False


def default_factors(X: Any, used: Any) -> Any:
    """Whether each column is penalised: all but the first that is 1 in every row in use."""
    ones = ((X == 1) | ~used[:, None]).all(axis=0)
    return ~ones | (ones.cumsum() > 1)


def root(P: Float[Array, "p p"] | Float[Array, " p"]) -> Float[Array, "p p"]:
    """R with Rᵀ R = P: the rows of pseudo-data that have the penalty's effect."""
    if P.ndim == 1:
        return jnp.diag(jnp.sqrt(P))
    done = ldl(P, 1000 * epsilon(P))
    return jnp.where(
        done.kept[:, None], jnp.triu(dot(done.lower, P)) / jnp.sqrt(done.pivots)[:, None], 0
    )
