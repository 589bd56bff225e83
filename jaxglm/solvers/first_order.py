"""Any optax optimiser as a solver."""

from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.numerics.pickling import HoldsFunctions
from jaxglm.numerics.shapes import Coefficients, Scalar
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.base import AbstractSolver, EarlyExit, Solution
from jaxglm.solvers.objective import Objective

if TYPE_CHECKING:
    import optax


class Optax(AbstractSolver, HoldsFunctions):
    """An optax optimiser, for designs too wide for a p × p Hessian.

    With `cov=None` no such matrix is formed, in the fit or in its derivative.

        fit = jg.fit(X, y, family, solver=jg.Optax(optax.lbfgs()), cov=None)

    The optimiser sees a problem scaled to a curvature near 1, whatever the units of the data, so
    one learning rate serves all. It stops when that problem's gradient is below `tol` (by default
    1e-9, or 1e-5 in float32). A new optimiser object compiles anew: make it once.
    """

    optimizer: "optax.GradientTransformation" = eqx.field(static=True)
    max_iter: int = 10_000
    tol: float | None = None

    uses_hessian = False

    def __check_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                "optimizer must be an optax optimiser, such as optax.lbfgs(); "
                f"got {self.optimizer!r}."
            )

    def _tolerance(self, x: Coefficients) -> float:
        return (1e-9 if epsilon(x) < 1e-10 else 1e-5) if self.tol is None else self.tol

    def minimise(
        self,
        objective: Objective,
        start: Coefficients,
        early_exit: EarlyExit | None = None,
        enough: float | None = None,
    ) -> Solution:
        import optax  # It is slow to import, and whoever has an optimiser has imported it already.

        optimizer = optax.with_extra_args_support(self.optimizer)
        w = objective.terms(start, True).curvature
        mass = objective.design.mass(w)
        curvatures = (
            objective.at(start, True).hessian_diagonal(jnp.abs(w) if w.ndim == 1 else w) / mass
        )
        scale = jnp.where(curvatures > 0, objective.unit / jnp.sqrt(curvatures), 0)
        height = mass * objective.unit**2

        def value_and_gradient(z: Coefficients) -> tuple[Scalar, Coefficients]:
            x = start + scale * z
            terms = objective.terms(x)
            value = objective.value(x, terms) / height
            return jnp.where(jnp.isnan(value), jnp.inf, value), scale * objective.gradient(
                x, terms.score
            ) / height

        @jax.custom_jvp
        def value_fn(z: Coefficients) -> Scalar:
            return value_and_gradient(z)[0]

        value_fn.defjvps(lambda dz, _, z: jnp.sum(value_and_gradient(z)[1] * dz))

        def step(carry: tuple) -> tuple:
            count, z, value, gradient, state = carry
            updates, state = optimizer.update(
                gradient, state, z, value=value, grad=gradient, value_fn=value_fn
            )
            new = z + jnp.asarray(updates, z.dtype)
            value, gradient = value_and_gradient(new)
            return count + 1, jnp.where(jnp.isfinite(value), new, z), value, gradient, state

        def small(gradient: Coefficients) -> Bool[Array, ""]:
            return jnp.max(jnp.abs(gradient)) <= self._tolerance(start)

        def running(carry: tuple) -> Bool[Array, ""]:
            count, _, value, gradient, _ = carry
            return (count < self.max_iter) & jnp.isfinite(value) & ~small(gradient)

        z = jnp.zeros_like(start)
        first = (jnp.int32(0), z, *value_and_gradient(z), optimizer.init(z))
        with jax.default_matmul_precision("highest"):
            count, z, value, gradient, _ = jax.lax.while_loop(running, step, first)
        return Solution(
            start + scale * z, count, jnp.isfinite(value) & small(gradient), jnp.array(False)
        )

    def accepts(self, objective: Objective, step: Coefficients, change: Scalar) -> Bool[Array, ""]:
        # In a narrow valley a small gradient says little about the distance left.
        return (
            jnp.max(objective.design.basis.reach * jnp.abs(step))
            <= 1e3 * self._tolerance(step) * objective.unit
        )
