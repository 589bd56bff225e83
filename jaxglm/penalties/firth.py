"""Firth's penalty as a change to the rows' terms.

With H = Qᵀ W Q, the slope of −½ log det H in ηᵢ is −½ w′ᵢ qᵢᵀ H⁻¹ qᵢ. The curvature that steers is
that of the data with hᵢ more trials in each row, hᵢ being its leverage, which is exact for a
saturated model. Rows are coupled through H, so a derivative takes the whole Jacobian.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.inference.sandwich import leverages
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.products import gram
from jaxglm.numerics.shapes import Rows
from jaxglm.solvers.objective import Objective, RowTerms


def penalised(objective: Objective, whole: Basis) -> Objective:
    """The objective under the penalty of the design `whole`, which may have more columns."""
    plain: Callable[..., RowTerms] = objective.rows

    def rows(linear: Rows, _: Bool[Array, ""] | bool) -> RowTerms:
        (loss, score, w), (_, _, slope) = jax.jvp(
            lambda linear: plain(linear, False), (linear,), (jnp.ones_like(linear),)
        )
        spare = whole.aliased | jnp.all(w == 0)
        inverse, log_det = symmetric_inverse(gram(whole.Qt, w) + jnp.diag(spare))
        spread = leverages(whole.Qt, inverse, jnp.ones_like(w))
        pseudo = jnp.where(w > 0, w * spread * _per_trial(w, slope), 0)
        return RowTerms(loss - log_det / (2 * len(w)), score - slope * spread / 2, w + pseudo)

    return replace(objective, rows=rows, uniform=False, coupled=True)


def _per_trial(w: Rows, slope: Rows) -> Rows:
    """μ (1 − μ) for a proportion, from w′ / w = 1 − 2μ; and 0 for a count, where w′ = w."""
    return (1 - (slope / jnp.where(w > 0, w, 1)) ** 2) / 4
