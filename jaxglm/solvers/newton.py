"""The one Newton loop.

The loop is flat: each turn evaluates one trial point, and either accepts it and finds the next
step, or shortens the step. A batch therefore never waits on a nested line search, and the state
that `vmap` has to carry does not grow with the rows.
"""

from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.loops import while_loop
from jaxglm.numerics.products import apply
from jaxglm.numerics.shapes import Coefficients, Flag, Predictors, Scalar
from jaxglm.numerics.special import epsilon, where
from jaxglm.solvers.base import AbstractSolver, EarlyExit, Solution
from jaxglm.solvers.objective import Objective

_RULES = ("decrement", "score", "step", "relative_step")


class _State(NamedTuple):
    x: Coefficients
    loss: Scalar
    step: Coefficients
    reach: Scalar
    """A bound on how far `step` moves any η."""
    decrement: Scalar
    """Minus the derivative of the loss along `step`."""
    length: Scalar
    """The multiple of `step` to try next; 0 evaluates x itself."""
    last_size: Scalar
    """The multiple of the last step that was taken."""
    expected: Bool[Array, ""]
    """Whether the next evaluation falls back to the expected information."""
    iterations: Int[Array, ""]
    evaluations: Int[Array, ""]
    converged: Bool[Array, ""]
    interrupted: Bool[Array, ""]
    done: Bool[Array, ""]


class _Trial(NamedTuple):
    x: Coefficients
    loss: Scalar
    gradient: Coefficients
    score: Predictors
    step: Coefficients
    decrement: Scalar
    mass: Scalar
    """About the sum of the rows' curvatures."""
    definite: Bool[Array, ""]


class _SecondOrder(AbstractSolver):
    max_iter: int = 100
    tol: float | None = None
    stop: Literal["decrement", "score", "step", "relative_step"] = eqx.field(
        default="decrement", static=True
    )
    norm: float | Callable[[Array], Array] = eqx.field(default=2, static=True)

    always_expected: ClassVar[bool]

    def __check_init__(self) -> None:
        if self.stop not in _RULES:
            raise ValueError(f"stop must be one of {', '.join(_RULES)}; got {self.stop!r}.")
        if not (callable(self.norm) or (isinstance(self.norm, int | float) and self.norm >= 1)):
            raise ValueError(
                f"norm must be an order (1, 2, math.inf) or a function; got {self.norm!r}."
            )

    @property
    def reads_score(self) -> bool:
        return self.stop == "score"

    def minimise(
        self,
        objective: Objective,
        start: Coefficients,
        early_exit: EarlyExit | None = None,
        enough: float | None = None,
    ) -> Solution:
        def turn(state: _State) -> _State:
            fallback = not objective.canonical and state.expected
            x = state.x + state.length * state.step
            trial = _evaluate(objective, x, self.always_expected or fallback, fallback)
            new = self._advance(objective, state, trial, enough)
            if early_exit is None:
                return new
            leave = early_exit.leaves(state.done | new.done, new.evaluations) & ~new.done
            return new._replace(interrupted=leave, done=new.done | leave)

        zero, no, count = np.zeros((), start.dtype), np.False_, np.int32(0)
        first: PyTree = (
            objective.penalty.project(start),
            zero,
            jnp.zeros_like(start),
            *[zero] * 4,
            no,
            count,
            count,
            no,
            no,
            no,
        )
        with jax.named_scope("newton"):  # by which a profile shows it
            end = while_loop(lambda state: ~state.done, turn, _State(*first))
        return Solution(end.x, end.iterations, end.converged, end.interrupted)

    def _advance(
        self, objective: Objective, state: _State, trial: _Trial, enough: float | None
    ) -> _State:
        design, penalty, eps = objective.design, objective.penalty, epsilon(trial.x)
        fresh, moved, reach = (
            state.length == 0,
            state.length * state.reach,
            design.reach(trial.step),
        )
        size = objective.unit + objective.shift + design.reach(state.x)
        feasible = jnp.isfinite(trial.loss) & jnp.all(jnp.isfinite(trial.gradient))

        # Armijo's rule; and where rounding hides the change in the loss, the same rule from slopes.
        decreased = trial.loss <= state.loss - 0.1 * state.length * state.decrement
        hidden = (moved <= 0.1 * objective.unit) | (
            trial.loss <= state.loss + 16 * objective.precision * jnp.abs(state.loss)
        )
        flattened = penalty.slope(trial.x, trial.gradient, state.step) <= 0.8 * state.decrement
        accepted = feasible & (fresh | decreased | (hidden & flattened))
        iterations = state.iterations + (accepted & ~fresh)

        # Step-size expansion: double the step while successive Newton steps barely change, as they
        # do down an exponential slope.
        taken = where(fresh, state.last_size, state.length)
        repeats = (taken >= 1) & (design.reach(trial.step - state.step) < 0.2 * reach)
        if not penalty.is_smooth:
            repeats &= jnp.all(penalty.is_smooth_along(trial.x, 32 * trial.step))
        length = where(repeats & (reach > eps**0.5 * size), jnp.minimum(2 * taken, 32), 1)
        length = jnp.minimum(length, 16 * size / reach)

        flat, settled = self._settled(objective, state, trial, reach, size)
        converged, stepping, expected = settled & trial.definite, accepted, state.expected
        hopeless = (flat & ~trial.definite) | ~(jnp.isfinite(trial.decrement) & (length > 0))
        if not (objective.canonical or self.always_expected):
            # Where the observed information is indefinite, evaluate the same point with the
            # expected. That also grows towards an edge of the domain, and so steers away from it.
            again = accepted & ~trial.definite & ~expected
            stepping, hopeless, length = (
                accepted & ~again,
                hopeless & ~again,
                where(again, 0, length),
            )
            converged &= ~expected  # only the observed information tells a minimum from a saddle
            expected = again | (~accepted & (expected | ~feasible))
        converged = accepted & (converged if enough is None else flat | (trial.loss < enough))
        # The last step is too short to need a line search, so it saves one evaluation.
        x = where(converged, trial.x + trial.step, trial.x) if enough is None else trial.x
        stuck = where(accepted, hopeless, fresh | ~(moved > eps * size))
        if objective.yields_at_edge is not False:
            stuck |= objective.yields_at_edge & ~feasible & (state.length < 0.1) & (iterations > 1)
        # No line search needs 64 evaluations, so the loop ends whatever happens.
        spent = (iterations >= self.max_iter) | (state.evaluations >> 6 > self.max_iter)
        return _State(
            x=where(accepted, x, state.x),
            loss=where(accepted, trial.loss, state.loss),
            step=where(stepping, trial.step, state.step),
            reach=where(stepping, reach, state.reach),
            decrement=where(stepping, trial.decrement, state.decrement),
            length=where(accepted, length, jnp.minimum(state.length / 2, 1)),
            last_size=taken,
            expected=expected,
            iterations=jnp.minimum(iterations + converged, self.max_iter),
            evaluations=state.evaluations + 1,
            converged=converged,
            interrupted=state.interrupted,
            done=converged | stuck | spent,
        )

    def _settled(
        self, objective: Objective, state: _State, trial: _Trial, reach: Scalar, size: Scalar
    ) -> tuple[Flag, Flag]:
        """Whether the loss has stopped falling, and whether the stopping rule is met."""
        eps, unit = epsilon(trial.x), objective.unit
        double, resolution, near = eps < 1e-10, 4 * eps * size, eps**0.6 * size
        # A step that converges quadratically leaves an error of its own square. Steps in mixed
        # precision are followed by an exact one, when the optimum is checked.
        quadratic = objective.uniform & (
            objective.canonical or (not self.always_expected and ~state.expected)
        )
        loose, tight = (5e-10 if objective.single else 1e-12, 1e-20) if double else (1e-7, 1e-11)
        tol = (
            quadratic * (loose - tight) + tight
            if self.tol is None or self.stop != "decrement"
            else self.tol
        )
        flat = trial.decrement <= trial.mass * (tol * unit**2 + resolution**2)
        stalled = (state.length > 0) & (reach <= near) & (trial.decrement >= state.decrement)
        rounding = stalled | (reach <= resolution)
        if self.stop == "decrement":
            # Rows of little weight hardly show in the decrement, so every η must be at rest too.
            return flat, rounding | (flat & (reach <= tol ** (1 / 3) * unit + near))

        def norm(v: Coefficients) -> Scalar:
            return self.norm(v) if callable(self.norm) else jnp.linalg.norm(v, self.norm)

        T, tol = (
            objective.design.basis.T,
            (1e-8 if double else 1e-4) if self.tol is None else self.tol,
        )
        if self.stop == "score":
            assert objective.user_score is not None
            return flat, rounding | (norm(objective.user_score(trial.x, trial.score)) <= tol)
        scale = norm(apply(T, trial.x)) if self.stop == "relative_step" else 1
        return flat, rounding | (norm(apply(T, trial.step)) <= tol * scale)


def _evaluate(objective: Objective, x: Coefficients, expected: Flag, fallback: Flag) -> _Trial:
    terms = objective.terms(x, expected)
    gradient = objective.gradient(x, terms.score)
    H = objective.at(x, fallback).hessian(terms.curvature)
    step, decrement, definite = objective.step(x, gradient, H)
    if objective.penalty.hessian is None:
        squares = jnp.sum(objective.design.basis.squares)
        mass = jnp.sum(diagonal(H)) / where(squares > 0, squares, 1)
    else:
        mass = objective.design.mass(terms.curvature).astype(x.dtype)
    value = objective.value(x, terms)
    return _Trial(x, value, gradient, terms.score, step, decrement, mass, definite)


class Newton(_SecondOrder):
    """Newton's method with a line search. This is the default solver.

    It uses the observed information. Where that is not positive definite, or a step has left the
    domain, each row falls back to its expected information if that is greater. Under a
    non-smooth penalty each step is a proximal one.

    `stop` picks the rule, which is tested on the step about to be taken:

    - `"decrement"`: the mean square change in η, weighted by the rows' information and measured in
      the link's own scale, is below `tol`, and no row's η moves by more than the cube root of
      `tol`. This rule alone does not depend on how the data are scaled.
    - `"score"`: ‖gradient of the summed loss‖ ≤ `tol`.
    - `"step"`: ‖Δβ‖ ≤ `tol`.
    - `"relative_step"`: ‖Δβ‖ ≤ `tol` ‖β‖.

    `norm` is an order, such as 2 or `math.inf`, or a function. The default `tol` follows the dtype.
    Every rule is also met once the step is only rounding error.
    """

    always_expected = False

    @property
    def has_default_tolerance(self) -> bool:
        return self.tol is None and self.stop == "decrement"

    def accepts(self, objective: Objective, step: Coefficients, change: Scalar) -> Flag:
        return objective.single is None or change <= (1e-9 * objective.unit) ** 2


class IRLS(_SecondOrder):
    """Fisher scoring with a line search: `Newton` with the expected information throughout."""

    always_expected = True
