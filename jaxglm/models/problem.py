"""What goes into one model's fit, and what comes out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.families.base import Family
from jaxglm.families.forms import Forms
from jaxglm.links import AbstractLink
from jaxglm.models.design import Design
from jaxglm.models.penalties import Ridge
from jaxglm.numerics.shapes import Scalar
from jaxglm.solvers.first_order import Optax
from jaxglm.solvers.objective import AbstractSolver


class Problem(NamedTuple):
    """The arguments of `fit`, with defaults resolved and shapes checked. Values may be anything."""

    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    offset: Float[Array, " n"] | None
    weights: Float[Array, " n"] | None
    frequency: Float[Array, " n"] | None
    start: Float[Array, " p"] | None
    dispersion: Scalar | str
    family: Family
    link: AbstractLink
    penalty: Ridge | None
    solver: AbstractSolver
    cov: str | None

    @property
    def matrix_free(self) -> bool:
        """Whether the fit must do without any p × p matrix."""
        return isinstance(self.solver, Optax) and self.cov is None

    @property
    def design(self) -> Design:
        return Design(self.X, self.weights, self.frequency, self.penalty)

    def faults(self, forms: Forms) -> dict[str, Bool[Array, "*rows"]]:
        """For each argument, which rows in use are invalid; or, if it has none, whether it is."""
        used = self.design.used_rows()
        found = {"family": ~jnp.asarray(self.family.valid_parameters())}
        if self.penalty is not None:
            found["penalty"] = ~self.penalty.valid_parameters()
        if not isinstance(self.dispersion, str):
            found["dispersion"] = ~(jnp.isfinite(self.dispersion) & (self.dispersion > 0))
        for name, factor in (("weights", self.weights), ("frequency", self.frequency)):
            if factor is not None:
                found[name] = used & ~(jnp.isfinite(factor) & (factor > 0))
        found["rows"] = ~jnp.any(used)
        found["X"] = used & ~jnp.all(jnp.isfinite(self.X), axis=1)
        if self.offset is not None:
            found["offset"] = used & ~jnp.isfinite(self.offset)
        found["y"] = used & ~jax.vmap(forms.row_valid)(self.y)
        return found


class Estimates(NamedTuple):
    """The numbers in a `Fit`, which documents them."""

    coef: Float[Array, " p"]
    cov: Float[Array, "p p"] | None
    stderr: Float[Array, " p"]
    dispersion: Scalar
    deviance: Scalar
    log_likelihood: Scalar
    aic: Scalar
    df_model: Scalar
    df_resid: Scalar
    df_dispersion: Scalar
    aliased: Bool[Array, " p"]
    diverging: Bool[Array, " p"]
    iterations: Int[Array, ""]
    status: Int[Array, ""]
