"""What estimation finds, and what inference reads."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxglm.estimation.certificate import Certificate
from jaxglm.estimation.model import Model
from jaxglm.estimation.status import Status
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.products import apply
from jaxglm.numerics.shapes import Coefficients, Scalar
from jaxglm.numerics.special import where
from jaxglm.solvers.objective import Objective


class Separated(NamedTuple):
    """What a fit has set aside, because no finite coefficients fit it."""

    model: Model
    """With all its rows."""
    basis: Basis
    """That of all the rows."""
    aliased: Bool[Array, " p"]
    diverging: Bool[Array, " p"]
    coef: Coefficients
    """With the diverging coefficients so large that the separated rows are at their limits."""
    lost_df: Scalar | float
    """The residual degrees of freedom in those rows, which say nothing of the dispersion."""
    on_boundary: Bool[Array, ""] | bool = False
    """Whether the limit is only a simpler model."""


class Optimum(NamedTuple):
    """Where a fit ended. `model` and `objective` are without any separated rows."""

    model: Model
    objective: Objective
    x: Coefficients
    certificate: Certificate
    iterations: Int[Array, ""]
    regular: Bool[Array, ""]
    """Whether x is certified as an interior optimum, at which standard errors hold."""
    on_boundary: Bool[Array, ""] | None = None
    separated: Separated | None = None
    flat: Bool[Array, ""] | bool = False
    """Whether the gradient has vanished, though the optimum may be too flat to certify."""
    unbounded: Bool[Array, ""] | bool = False
    """Whether the estimate of a parameter outside the design grows without limit."""
    straggler: Bool[Array, ""] | bool = False
    """Whether it was interrupted on its way to an optimum, so that only more time is needed."""

    @property
    def coef(self) -> Coefficients:
        if self.separated is None:
            return apply(self.objective.design.basis.T, self.x)
        return self.separated.coef

    @property
    def status(self) -> Int[Array, ""]:
        status = where(self.regular, Status.CONVERGED, Status.NOT_CONVERGED)
        if self.on_boundary is not None:
            status = where(self.on_boundary, Status.BOUNDARY, status)
        if self.separated is not None:
            settled = (status != Status.NOT_CONVERGED) | self.flat
            limit = where(self.separated.on_boundary, Status.BOUNDARY, Status.SEPARATED)
            status = where(settled & jnp.any(self.separated.diverging), limit, status)
        return where(self.model.valid, status, Status.INVALID).astype(jnp.int32)
