"""The method of estimation: maximum likelihood, or an object that changes some of its steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import jax
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.numerics.shapes import Coefficients, Flag, Square, Vector
from jaxglm.solvers.base import EarlyExit, Solution

if TYPE_CHECKING:
    from jaxglm.estimation.model import Model
    from jaxglm.estimation.optimum import Optimum
    from jaxglm.estimation.problem import Problem
    from jaxglm.inference.covariance import CovarianceEstimate


class Settings(NamedTuple):
    """Which short cuts a solve may take."""

    fast: bool = False
    """Those that now and then leave an optimum uncertified, for a caller that then diagnoses it."""
    mixed: bool = False
    """Mixed precision."""
    early_exit: EarlyExit | None = None


class Equations(Protocol):
    """What an optimum solves, for its implicit derivative."""

    def residual(self, x: Vector, /) -> Vector: ...

    def linear_solve(self, x: Vector, b: Vector, /) -> Vector: ...


class Profile(NamedTuple):
    """A model at the estimates of its parameters outside the design."""

    model: "Model"
    solution: Solution
    unbounded: Bool[Array, ""]
    """Whether an estimate grows without limit."""
    solved: bool = False
    """Whether the coefficients are the solver's own, and need no more steps."""


@dataclass(frozen=True)
class Method:
    """Maximum likelihood. A subclass holds only what is known before a program is compiled."""

    has_likelihood: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @property
    def alpha_method(self) -> str | None:
        """How a negative binomial's α is estimated, if it is."""
        return None

    def faults(self, problem: "Problem", used: Bool[Array, " n"]) -> dict[str, Flag]:
        """More of `Problem.faults`."""
        return {}

    def provisional(self, model: "Model") -> "Model":
        """The model in which to find a start."""
        return model

    def profile(
        self, model: "Model", design: Design, x: Coefficients, settings: Settings
    ) -> Profile | None:
        """Estimate the parameters outside the design, if there are any."""
        return None

    def finish(self, optimum: "Optimum") -> "Optimum":
        """Go on from the likelihood's optimum to the method's own."""
        return optimum

    def unknowns(self, model: "Model", x: Coefficients) -> Vector:
        """x and any other estimates, end to end."""
        return x

    def at_unknowns(self, model: "Model", unknowns: Vector) -> tuple["Model", Coefficients]:
        """The inverse of that."""
        return model, unknowns

    def equations(self, model: "Model", design: Design) -> Equations:
        return model.objective(design)

    def covariance(self, optimum: "Optimum") -> "CovarianceEstimate | None":
        """The method's own covariance, in place of the one that `cov` names."""
        return None

    def covariance_derivative(self, optimum: "Optimum") -> Square | None:
        """That of the inverse information in an estimated α, if `moderate` can use it."""
        return None


jax.tree_util.register_static(Method)
