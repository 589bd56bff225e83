"""Least squares in closed form, for a large batch of Normal models with the identity link.

It settles only the fits whose residuals are far above rounding error, and leaves the rest, as
stragglers, to `estimate`.
"""

import jax.numpy as jnp

from jaxglm.designs.base import Design
from jaxglm.estimation.certificate import Certificate
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.families.rows import Sums
from jaxglm.numerics.products import apply, fused_sum
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.terms import Term


def least_squares(model: Model, design: Design) -> Optimum:
    """Solve the normal equations, and then again for the residuals, which is the check."""
    data = model.data
    inverse, accurate = design.inverse(data.weight, None, False)
    x = apply(inverse, design.rmv(data.weigh(data.y - data.offset)))
    eta = design.mv(x) + data.offset
    gradient = design.rmv(score := data.weigh(eta - data.y))
    step, squares = apply(inverse, gradient), fused_sum(score * (eta - data.y))
    # A residual must have half the digits of the terms of η, and the step none of the errors'.
    terms = design.reach(x) + jnp.max(jnp.abs(data.offset)) + model.unit
    assert design.basis.scale is not None
    terms += jnp.sum(jnp.abs(apply(design.basis.T, x)) / design.basis.scale)
    eps, total = epsilon(x), jnp.sum(data.weight)
    regular = accurate & design.basis.sound & (squares > eps * total * terms**2)
    regular &= jnp.abs(jnp.sum(gradient * step)) < eps**0.6 * squares / len(data.y)
    regular &= squares < jnp.inf
    sums = Sums(squares, squares)
    certificate = Certificate(eta, sums, Term(), inverse, step, regular, regular, False, False)
    objective, once = model.objective(design), jnp.int32(1)
    return Optimum(model, objective, x - step, certificate, once, regular, straggler=~regular)
