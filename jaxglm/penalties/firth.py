"""Firth's penalty, as a change to the rows' terms.

With H = Qᵀ W Q, the derivative of −½ log det H in ηᵢ is −½ tr(w′ᵢ Sᵢ), where Sᵢ = qᵢᵀ H⁻¹ qᵢ. For a
scalar η, the curvature that steers adds −½ hᵢ (log wᵢ)″, with hᵢ the leverage: that is exact for a
saturated model. Rows are coupled through H, so a derivative of the fit takes the whole Jacobian.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.designs.base import Design
from jaxglm.designs.matrix import ModelMatrix
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.families.rows import RowTerms
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.shapes import Flag, Predictors, Scalar
from jaxglm.numerics.special import derivative
from jaxglm.penalties.base import Penalty
from jaxglm.penalties.terms import RowFunction, Term


class Firth(Penalty):
    """Subtracts ½ log det of the information from the loss: Jeffreys' prior.

    That removes the estimates' leading bias, and keeps them finite under separation. It serves any
    family with a fixed dispersion, under its canonical link.

        fit = jg.fit(X, y, jg.Bernoulli(), penalty=jg.Firth())
    """

    shrinks = False
    is_self_contained = True

    def value(self, coef: Array) -> Scalar:
        raise TypeError("Firth's penalty depends on the design, and not on the coefficients alone.")

    def check_family(self, family: AbstractFamily, link: AbstractLink) -> None:
        name = type(family).__name__
        if family.has_dispersion:
            reason = f"{name} has a free dispersion, by which the penalty would have to be scaled"
        elif not (isinstance(family, Family) and family.is_canonical(link)):
            reason = f"Jeffreys' prior removes the bias only there, and this is not {name}'s"
        else:
            return
        raise ValueError(
            "Firth serves a family with a fixed dispersion under its canonical link, such as the "
            f"logit for a Bernoulli or the log for a Poisson: {reason}. "
            "A Ridge also keeps estimates finite."
        )

    def valid_parameters(self) -> Flag:
        return True

    def for_columns(self, intercept: object, width: int) -> "Firth":
        return self

    def ridge(self, matrix: ModelMatrix) -> None:
        return None

    def bind(self, matrix: ModelMatrix, total: Scalar, logits: bool) -> Callable[[Design], Term]:
        return lambda design: Jeffreys(whole=design)


@dataclass(frozen=True, kw_only=True)
class Jeffreys(Term):
    whole: Design
    """The design whose information is meant. It may have more columns than are being fitted."""

    couples_rows = True

    def rows(self, plain: RowFunction) -> RowFunction:
        def curvatures(linear: Predictors) -> Array:
            return plain(linear, False).curvature

        def rows(linear: Predictors, _: Flag) -> RowTerms:
            loss, score, w = plain(linear, False)
            spare = self.whole.basis.aliased | jnp.all(w == 0)
            inverse, log_det = symmetric_inverse(self.whole.gram(w) + jnp.diag(spare))
            S = self.whole.row_covariances(inverse)
            score -= jax.vjp(curvatures, linear)[1](S)[0] / 2
            if linear.ndim == 1:
                first, second = jax.jvp(derivative(curvatures), (linear,), (jnp.ones_like(linear),))
                w += jnp.maximum(S * (first * (first / jnp.where(w > 0, w, 1)) - second) / 2, 0)
            return RowTerms(loss - log_det / (2 * len(loss)), score, w)

        return rows
