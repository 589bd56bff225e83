"""What a solver is given, and what it returns."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Real

from jaxglm.numerics.shapes import Coefficients, Flag, Scalar
from jaxglm.solvers.objective import Objective


class Solution(NamedTuple):
    """Where a solver stopped, and why."""

    x: Coefficients
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    interrupted: Bool[Array, ""]
    """Whether it stopped because its batch was nearly done, and might still converge."""


class EarlyExit(NamedTuple):
    """A named `vmap` axis of solves, and whether its slowest members may be interrupted."""

    axis: str
    enabled: Bool[Array, ""]

    def leaves(self, done: Bool[Array, ""], evaluations: Real[Array, ""]) -> Bool[Array, ""]:
        """Whether to interrupt. The longer a batch has run, the more of it may be left."""
        running = jax.lax.pmean((~done).astype(jnp.float32), self.axis)
        return self.enabled & ~done & (running * 12 <= evaluations - 2)


class AbstractSolver(eqx.Module):
    """A way to minimise an `Objective`."""

    max_iter: eqx.AbstractVar[int]
    tol: eqx.AbstractVar[float | None]

    uses_hessian: ClassVar[bool] = True

    def __check_init__(self) -> None:
        most, tol = self.max_iter, self.tol
        if not isinstance(most, jax.Array) and (most != int(most) or most < 0):
            raise ValueError(f"max_iter must be a whole number of at least 0, not {most!r}.")
        if tol is not None and not isinstance(tol, jax.Array) and not tol >= 0:
            raise ValueError(f"tol must be at least 0, not {tol!r}.")

    @abc.abstractmethod
    def minimise(
        self,
        objective: Objective,
        start: Coefficients,
        early_exit: EarlyExit | None = None,
        enough: float | None = None,
    ) -> Solution:
        """Minimise from `start`. If that is infeasible, stop at once.

        `enough` is for a loss that may have no minimum: stop at that value, or once it is flat.
        """

    def accepts(self, objective: Objective, step: Coefficients, change: Scalar) -> Flag:
        """Whether a point is the optimum, given the exact scoring step from it.

        `change` is the mean square of that step in η, weighted by the rows' information.
        """
        return True

    @property
    def has_default_tolerance(self) -> bool:
        """Whether how near it comes is left to the fit, which may then use mixed precision and
        judge the result for itself."""
        return False

    @property
    def reads_score(self) -> bool:
        """Whether it stops by the gradient in the user's coefficients."""
        return False
