"""What goes into one model's fit, and what comes out."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.layout import Layout, forms_of
from jaxglm.designs.matrix import Design
from jaxglm.families.base import Family
from jaxglm.families.forms import Forms
from jaxglm.families.links import AbstractLink
from jaxglm.families.vector_forms import VectorForms
from jaxglm.inference.clusters import Grouping, Satterthwaite
from jaxglm.inference.estimability import Undetermined
from jaxglm.methods.gee.correlation import CorrelationStructure, Sequence
from jaxglm.numerics.packing import floats_as
from jaxglm.numerics.shapes import Scalar
from jaxglm.penalties.shrinkage import Penalty
from jaxglm.solvers.first_order import Optax
from jaxglm.solvers.objective import AbstractSolver

ROW_FIELDS = ("X", "y", "offset", "weights", "frequency", "cluster", "time")
"""The fields of a `Problem` that have a value for each row, on their first axis."""


class Problem(NamedTuple):
    """The arguments of `fit`, with defaults resolved and shapes checked. Values may be anything."""

    X: Float[Array, "n p"]
    y: Float[Array, "n *response"]
    offset: Float[Array, "n *predictor"] | None
    weights: Float[Array, " n"] | None
    frequency: Float[Array, " n"] | None
    start: Float[Array, " p"] | None
    dispersion: Scalar | str
    family: Family
    link: AbstractLink
    penalty: Penalty | None
    solver: AbstractSolver
    cov: str | None
    cluster: Int[Array, " n"] | None
    """Codes from 0, and −1 for a missing one."""
    time: Float[Array, " n"] | None
    working: CorrelationStructure | None
    """The working correlation within clusters, if the problem is a GEE."""
    layout: Layout | None
    """None for a family with one statistic."""
    alpha_method: str | None
    """The method by which a negative binomial's α is to be estimated, if it is."""
    rounding: float | None = None
    """The epsilon of a shorter dtype in which the data were held, if they were."""
    grouping: Grouping | None = None
    """Given with `cluster`."""

    @property
    def p(self) -> int:
        """The number of X's columns."""
        return self.X.shape[-1]

    @property
    def rows(self) -> dict[str, Array]:
        """The per-row arrays that are given, as one pytree."""
        return {name: a for name in ROW_FIELDS if (a := getattr(self, name)) is not None}

    def map_rows(self, fn: Callable[[Array], Array]) -> "Problem":
        """The problem with `fn` applied to each per-row array."""
        return self._replace(**{name: fn(array) for name, array in self.rows.items()})

    @property
    def matrix_free(self) -> bool:
        """Whether the fit must do without any p × p matrix."""
        return isinstance(self.solver, Optax) and self.cov is None and self.layout is None

    @property
    def design(self) -> Design:
        several = self.layout if self.layout and self.layout.widths else None
        return Design(self.X, self.weights, self.frequency, self.penalty, several)

    def forms(self) -> Forms | VectorForms:
        """What the family says about one row."""
        some = None if self.layout is None else self.y[jnp.argmax(self.design.used_rows())]
        return forms_of(self.family, self.layout, self.y.dtype, some)

    def is_valid(self, forms: Forms | VectorForms) -> Bool[Array, ""]:
        return ~functools.reduce(operator.or_, map(jnp.any, self.faults(forms).values()))

    def faults(self, forms: Forms | VectorForms) -> dict[str, Bool[Array, "*rows"]]:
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
            found["offset"] = used & ~jnp.all(jnp.isfinite(self.offset.reshape(len(used), -1)), 1)
        found["y"] = used & ~jax.vmap(forms.row_valid)(self.y)
        if self.cluster is not None:
            found["cluster"] = used & (self.cluster < 0)
        if self.cluster is not None and self.time is not None:
            repeated = Sequence(self.cluster, self.time, used).gap == 0
            found["time"] = used & (repeated | ~jnp.isfinite(self.time))
        return found


class Estimates(NamedTuple):
    """The numbers in a `Fit`, which documents them."""

    coef: Float[Array, " p"]
    cov: Float[Array, "k k"] | None
    """That of γ, where `coef` is `basis` times γ. The covariance of `coef` itself would cancel in a
    prediction from columns such as a year's powers."""
    basis: Float[Array, "p k"] | None
    stderr: Float[Array, " p"]
    dispersion: Float[Array, "*responses"]
    deviance: Scalar
    pearson: Scalar
    mean_response: Scalar
    nobs: Scalar
    log_likelihood: Scalar
    aic: Scalar
    df_model: Scalar
    df_resid: Scalar
    df_dispersion: Scalar
    aliased: Bool[Array, " p"]
    diverging: Bool[Array, " p"]
    iterations: Int[Array, ""]
    status: Int[Array, ""]
    correlation: Float[Array, "*times"] | None
    alpha: Scalar | None
    cov_slope: Float[Array, "k k"] | None
    undetermined: Undetermined
    satterthwaite: Satterthwaite | None

    def from_data_in(self, dtype: DTypeLike) -> "Estimates":
        """The dtype of the undetermined directions sets their tolerance, so it is the data's."""
        return self._replace(undetermined=floats_as(dtype, self.undetermined))


BY_COEFFICIENT = ("coef", "stderr", "aliased", "diverging")
"""The estimates that are vectors with an element for each coefficient."""
