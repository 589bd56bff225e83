"""What goes into one model's fit."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.base import Design
from jaxglm.designs.layout import Layout
from jaxglm.designs.matrix import ModelMatrix
from jaxglm.estimation.method import Method
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.base import Family
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink, Identity, is_identity_on_theta
from jaxglm.numerics.shapes import Flag, Scalar
from jaxglm.penalties.base import PenalisedMatrix, Penalty
from jaxglm.solvers.base import AbstractSolver

ROW_FIELDS = ("X", "y", "offset", "weights", "frequency", "cluster", "time")
"""The fields of a `Problem` that have a value for each row, on their first axis."""


class Grouping(NamedTuple):
    """What is known of the clusters before a program is compiled."""

    size: int
    """A bound on their number."""
    small: bool
    """Whether a matrix for each of them is formed, and kept in the fit."""


class Problem(NamedTuple):
    """The arguments of `fit`, with defaults resolved and shapes checked. Values may be anything."""

    X: Float[Array, "n p"]
    """Or a `Design` in place of the array."""
    y: Float[Array, "n *response"]
    offset: Float[Array, "n *predictor"] | None
    weights: Float[Array, " n"] | None
    frequency: Float[Array, " n"] | None
    start: Float[Array, " p"] | None
    dispersion: Scalar | str
    family: AbstractFamily
    link: AbstractLink
    penalty: Penalty | None
    solver: AbstractSolver
    cov: str | None
    cluster: Int[Array, " n"] | None
    """Codes from 0, and −1 for a missing one."""
    time: Float[Array, " n"] | None
    method: Method
    layout: Layout | None
    """None where one row's y and η are both numbers."""
    rounding: float | None = None
    """The epsilon of a shorter dtype in which the data were held, if they were."""
    grouping: Grouping | None = None
    """Given with `cluster`."""
    ways: Int[Array, "2 cells"] | None = None
    """For two-way clusters, `cluster` numbers their intersections, and these are each one's two."""
    kept_columns: int | None = None
    """Given if the fit is made in the span of X's rows: how many columns stay as they are."""
    diagnose: bool | None = None
    """Whether a model that fails gets the careful fit under a JAX transform, as it does outside."""

    @property
    def p(self) -> int:
        """The number of X's columns."""
        return self.X.shape[-1]

    @property
    def width(self) -> int:
        """The number of columns that a solver works on."""
        return self.p if self.kept_columns is None else self.kept_columns + self.X.shape[-2]

    @property
    def rows(self) -> dict[str, Array]:
        """The per-row arrays that are given, as one pytree."""
        return {name: a for name in ROW_FIELDS if (a := getattr(self, name)) is not None}

    def map_rows(self, fn: Callable[[Array], Array]) -> "Problem":
        """The problem with `fn` applied to each per-row array."""
        return self._replace(**{name: fn(array) for name, array in self.rows.items()})

    @property
    def coefficient_columns(self) -> np.ndarray:
        """For each coefficient, its column of X."""
        return self.layout.columns(self.p) if self.layout else np.arange(self.p)

    @property
    def predictor_shape(self) -> tuple[int, ...]:
        return self.layout.predictor if self.layout else ()

    @property
    def alpha_method(self) -> str | None:
        return self.method.alpha_method

    @property
    def has_logits(self) -> bool:
        """Whether the predictors are the logits of classes against a reference, on one design."""
        shared = self.layout is not None and not self.layout.widths
        return shared and self.family.response_type == "class" and is_identity_on_theta(self.link)

    @property
    def is_least_squares(self) -> bool:
        """Whether the fit is one linear solve, and its covariance the model-based one."""
        normal = isinstance(self.family, Family) and self.family.is_normal and self.layout is None
        plain = self.penalty is None and type(self.method) is Method and self.design is None
        plain &= self.solver.has_default_tolerance and self.cov in ("expected", None)
        return normal and plain and isinstance(self.link, Identity)

    @property
    def reads_residuals(self) -> bool:
        """Whether the standard errors depend on the size of the residuals."""
        return isinstance(self.dispersion, str) or self.cov not in ("expected", "observed", None)

    @property
    def matrix_free(self) -> bool:
        """Whether the fit must do without any p × p matrix."""
        simple = self.layout is None and (self.penalty is None or self.penalty.is_quadratic)
        return simple and self.cov is None and not self.solver.uses_hessian

    @property
    def design(self) -> Design | None:
        """X, if it was given as a design."""
        return self.X if isinstance(self.X, Design) else None

    @property
    def matrix(self) -> ModelMatrix:
        if self.design is not None:
            return self.design.matrix(self.weights, self.frequency)
        return ModelMatrix(self.X, self.weights, self.frequency, self.layout)

    @property
    def columns(self) -> PenalisedMatrix:
        return PenalisedMatrix(self.matrix, self.penalty)

    def likelihood(self) -> Likelihood:
        some = None if self.layout is None else self.y[jnp.argmax(self.matrix.used_rows())]
        return self.family.likelihood(self.link, self.layout, self.y.dtype, some)

    def is_valid(self, likelihood: Likelihood) -> Bool[Array, ""]:
        faults = (fault for fault in self.faults(likelihood).values() if fault is not False)
        return ~functools.reduce(operator.or_, map(jnp.any, faults))

    def faults(self, likelihood: Likelihood) -> dict[str, Flag]:
        """For each argument, which rows in use are invalid; or, if it has none, whether it is."""
        used, faults = self.matrix.used_rows(), {}
        for name, part in (("family", self.family), ("penalty", self.penalty)):
            if part is not None and (valid := part.valid_parameters()) is not True:
                faults[name] = ~jnp.asarray(valid)
        if not isinstance(self.dispersion, str):
            faults["dispersion"] = ~(jnp.isfinite(self.dispersion) & (self.dispersion > 0))
        for name, factor in (("weights", self.weights), ("frequency", self.frequency)):
            if factor is not None:
                faults[name] = used & ~(jnp.isfinite(factor) & (factor > 0))
                faults["rows"] = ~jnp.any(used)
        X = (
            self.X
            if self.design is None
            else self.design.mv(jnp.ones(self.p, self.y.dtype))[:, None]
        )
        faults["X"] = used & ~jnp.all(jnp.isfinite(X), axis=1)
        if self.offset is not None:
            faults["offset"] = used & ~jnp.all(jnp.isfinite(self.offset.reshape(len(used), -1)), 1)
        faults["y"] = used & ~jax.vmap(likelihood.is_valid)(self.y)
        faults["classes"] = likelihood.absent_classes(self.y, used)
        if self.cluster is not None:
            faults["cluster"] = used & (self.cluster < 0)
        return faults | self.method.faults(self, used)
