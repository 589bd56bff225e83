"""Quantile residuals: the normal deviates that have each response's tail probability."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.base import Family
from jaxglm.families.distribution import Derivation
from jaxglm.numerics.compiling import filter_jit
from jaxglm.numerics.precision import evaluating, host_dtype
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import where
from jaxglm.numerics.tails import Tails, normal_quantile


def derives_tails(family: AbstractFamily) -> bool:
    """Whether a family leaves its distribution function to be derived from its density."""
    return not family.defines("log_tails")


def why_no_quantiles(family: AbstractFamily, layout: Layout | None) -> str | None:
    """Why a family has no distribution function, or None if it should have one."""
    if not isinstance(family, Family):
        if isinstance(inner := getattr(family, "family", None), Family) and not derives_tails(
            family
        ):
            return why_no_quantiles(inner, None)
        reason = "a loss does not say which responses are possible. Add log_tails(y, eta)"
        return reason if derives_tails(family) else None
    if not derives_tails(family):
        return None
    if layout is not None:
        if layout.response or family.response_type == "class":
            return "its responses have no order"
        return "none is derived for several statistics. Add log_tails(y, theta, dispersion)"
    if not family.has_log_partition:
        return "a quasi-likelihood has only a mean and a variance"
    if not family.has_density:
        return "A alone does not give the density. Add the method log_base_measure(y, dispersion)"
    return None


@filter_jit
def _is_normalised(family: AbstractFamily, like: Scalar) -> Bool[Array, ""]:
    assert isinstance(family, Family)
    return Derivation(family, like).exists


def has_quantiles(family: AbstractFamily, layout: Layout | None) -> bool:
    """Whether one concrete family has quantile residuals."""
    if why_no_quantiles(family, layout):
        return False
    with evaluating(dtype := host_dtype()):
        return not derives_tails(family) or bool(_is_normalised(family, jnp.zeros((), dtype)))


def family_tails(
    family: AbstractFamily, y: Scalar, mean: Array, dispersion: Scalar, weight: Scalar
) -> tuple[Tails, Tails]:
    assert isinstance(family, Family)
    # Weights that count trials fix the distribution, whatever dispersion the fit has estimated.
    trials = family.weights_are_precisions and not family.has_dispersion
    return family.log_tails(y, mean, (1 if trials else dispersion) / weight)


def quantile_residual(at: Tails, below: Tails, uniform: Scalar) -> Scalar:
    """Dunn and Smyth's residual. `uniform` places a y that has an atom within its probability."""
    lower, upper = (
        jnp.logaddexp(a + jnp.log(uniform), b + jnp.log1p(-uniform))
        for a, b in zip(at, below, strict=True)
    )
    z = normal_quantile(where(lower < upper, lower, upper))
    return where(lower < upper, z, -z)
