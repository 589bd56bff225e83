"""A user's family, link and penalty, traced before a fit to check them and see what they read."""

import contextlib

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink
from jaxglm.numerics.compiling import recompile_if_changed
from jaxglm.numerics.packing import Packed


def closed_over(one: Problem) -> list[jax.core.Tracer]:
    """The tracers that one model's functions close over. Raises if a result has the wrong shape."""
    own = (one.family, one.link, one.penalty)
    if all(part is None or part.is_self_contained for part in own):
        return []
    layout, size = one.layout, len(one.coefficient_columns)
    shapes = (layout.response, layout.predictor) if layout else ((), ())

    def probe(parts: Packed, x: Array) -> PyTree:
        (family, link, penalty), values = parts.unpack(), []
        y, eta = (jnp.full(shape, x) for shape in shapes)
        if penalty is not None and not penalty.is_self_contained:
            coef = layout.shaped(jnp.full(size, x)) if layout else jnp.full(size, x)
            values.append(_number("penalty's value must map the coefficients", penalty.value(coef)))
            if not penalty.is_smooth:
                values.append(moved := penalty.prox(coef, x))
                wanted, got = (jax.tree.map(jnp.shape, a) for a in (coef, moved))
                if got != wanted:
                    raise ValueError(
                        f"penalty's prox must return all the coefficients, with any intercept, in "
                        f"their shape {wanted}; it gave shape {got}."
                    )
        if not isinstance(family, Family):
            rows = family.likelihood(link, layout, x.dtype)
            values.append(_probe_likelihood(rows, y, eta) if rows is family else rows.loss(y, eta))
        elif not (family.is_self_contained and link.is_self_contained):
            values.append(_probe_family(family, link, y, eta, layout is None))
        return values

    parts = Packed.of(own)
    traced = jax.make_jaxpr(probe)(parts, 1.0)
    name = (parts.static, layout, one.penalty and size, tuple(traced.in_avals))
    recompile_if_changed(name, traced)
    return [const for const in traced.consts if isinstance(const, jax.core.Tracer)]


def _number(label: str, value: Array) -> Array:
    if jnp.shape(value) != ():
        raise ValueError(f"{label} to one number; it gave shape {jnp.shape(value)}.")
    return value


def _probe_family(family: Family, link: AbstractLink, y: Array, eta: Array, scalar: bool) -> PyTree:
    theta = _number("link must map one number", link(eta)) if scalar else link(eta)
    if not family.has_log_partition:
        return theta, _number("family's variance must map one number", vars(family)["function"](y))
    partition = _number("family's log_partition must map one number", family.log_partition(theta))
    measure = family.log_base_measure(y, eta.ravel()[0])
    return partition, measure, family.statistic(y), family.in_domain(theta), family.in_support(y)


def _probe_likelihood(likelihood: Likelihood, y: Array, eta: Array) -> PyTree:
    label = f"The loss must map one y, of shape {y.shape}, and one η, of shape {eta.shape},"
    try:
        # JAX would clamp an index that is out of range, so the loss is first given NumPy's arrays.
        with np.errstate(all="ignore"), contextlib.suppress(TypeError, AttributeError):
            examples: PyTree = [np.full(a.shape, 0.5, np.float32) for a in (y, eta)]
            likelihood.loss(*examples)
        loss = _number(label, likelihood.loss(y, eta))
    except (TypeError, IndexError) as error:
        raise TypeError(
            f"{label} to one number. For a vector η, give a tuple of designs, one for each "
            f"element, or give the class its predictor_names. It raised: {error}"
        ) from error
    mean = likelihood.defines("mean") and likelihood.mean(eta)
    optional = likelihood.in_support(y), likelihood.saturated(y), likelihood.information(y, eta)
    return loss, mean, optional
