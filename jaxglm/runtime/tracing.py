"""A user's family, link and penalty, traced before a fit to check them and see what they read."""

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.numerics.compiling import recompile_if_changed
from jaxglm.numerics.packing import Packed


def closed_over(one: Problem) -> list[jax.core.Tracer]:
    """The tracers that one model's functions close over. Raises if a result has the wrong shape."""
    own = (one.family, one.link, one.penalty)
    if all(part is None or part.is_self_contained for part in own):
        return []
    layout, size = one.layout, len(one.coefficient_columns)
    shapes = (layout.response, layout.predictor) if layout else ((), ())

    def number(label: str, value: Array) -> Array:
        if jnp.shape(value) != ():
            raise ValueError(f"{label} to one number; it gave shape {jnp.shape(value)}.")
        return value

    def probe(parts: Packed, x: Array) -> PyTree:
        family, link, penalty = parts.unpack()
        (y, eta), values = (
            (jnp.full(shape, x) for shape in shapes),
            [family.in_support(jnp.full(shapes[0], x))],
        )
        if penalty is not None and not penalty.is_self_contained:
            coef = layout.shaped(jnp.full(size, x)) if layout else jnp.full(size, x)
            values.append(number("penalty's value must map the coefficients", penalty.value(coef)))
        if family.is_self_contained and link.is_self_contained:
            return values
        if not isinstance(family, Family):
            label = f"The loss must map one y, of shape {y.shape}, and one η, of shape {eta.shape},"
            try:
                loss = number(label, family.loss(y, eta))
            except (TypeError, IndexError) as error:
                raise TypeError(
                    f"{label} to one number. For a vector η, give a tuple of designs or give the "
                    f"class its predictor_names. It raised: {error}"
                ) from error
            return (
                values,
                loss,
                family.saturated(y),
                family.information(y, eta),
                family.defines("mean") and family.mean(eta),
            )
        theta = link(eta) if layout else number("link must map one number", link(eta))
        if not family.has_log_partition:
            return (
                values,
                theta,
                number("family's variance must map one number", vars(family)["function"](x)),
            )
        partition = family.log_partition(theta)
        values.append(
            partition if layout else number("family's log_partition must map one number", partition)
        )
        return values, family.statistic(y), family.in_domain(theta), family.log_base_measure(y, x)

    parts = Packed.of(own)
    traced = jax.make_jaxpr(probe)(parts, 1.0)
    recompile_if_changed(
        (parts.static, layout, size * (one.penalty is not None), tuple(traced.in_avals)), traced
    )
    return [const for const in traced.consts if isinstance(const, jax.core.Tracer)]
