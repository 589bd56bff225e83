"""The fit of one GLM: fast, and `CONVERGED` only when that is proved.

Whatever it cannot prove it leaves `NOT_CONVERGED`, for `diagnose` to look into.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.estimation import alpha as shape
from jaxglm.estimation import certificate as measures
from jaxglm.estimation import diagnosis, start
from jaxglm.estimation.certificate import Measures
from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.families.vectors import MultivariateNormal
from jaxglm.inference.covariance import with_covariance
from jaxglm.inference.report import Outcome, estimates
from jaxglm.methods.gee import equations as gee
from jaxglm.models.vector import diagnosis as vector_diagnosis
from jaxglm.models.vector import steps
from jaxglm.models.vector.landmarks import Landmarks
from jaxglm.models.vector.model import VectorModel
from jaxglm.models.vector.multivariate import MultivariateModel
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.packing import Packed, floats_as
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.special import epsilon
from jaxglm.penalties.shrinkage import ElasticNet, Firth
from jaxglm.solvers.implicit import Solved, implicit
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Coefficients, EarlyExit, Objective, Solution


class _Steps(NamedTuple):
    """What differs between a family of one statistic and a family of several."""

    start: Callable[..., Coefficients]
    measure: Callable[..., Measures]
    diagnose: Callable[..., Estimates]


_SCALAR = _Steps(start.starting_point, measures.measure, diagnosis.diagnose)
_VECTOR = _Steps(steps.starting_point, steps.measure, vector_diagnosis.diagnose)


def _steps(problem: Problem) -> _Steps:
    return _SCALAR if problem.layout is None else _VECTOR


def model_of(problem: Problem, landmarks: Landmarks | None = None) -> Model | VectorModel:
    """The row loss of a problem."""
    if problem.layout is None:
        return Model.of(problem)
    normal = isinstance(problem.family, MultivariateNormal)
    return (MultivariateModel if normal else VectorModel).of(problem, landmarks)


class Frame(NamedTuple):
    """The coordinates in which a fit was made, without their rows; and whether it converged."""

    basis: Basis
    landmarks: Landmarks | None
    ok: Bool[Array, ""]


class Attempt(NamedTuple):
    """A first fit."""

    estimates: Estimates
    straggler: Bool[Array, ""]
    """Whether it was interrupted with an optimum in sight, so that only more time is needed."""
    x: Coefficients
    frame: Frame


def _report(
    model: Any, objective: Objective, x: Coefficients, found: Measures, ok: Array, iterations: Array
) -> Estimates:
    basis, status = objective.basis, jnp.where(ok, Status.CONVERGED, Status.NOT_CONVERGED)
    if model.problem.working is not None:
        found = gee.measure(model, objective, x, found)
    found = with_covariance(model, objective, x, found)
    outcome = Outcome(status, iterations, objective.aliased, jnp.zeros_like(objective.aliased), ok)
    return estimates(model, objective, apply(basis.T, x), found, outcome)


def _fit_of_a_sample(model: Any, basis: Basis, stride: int) -> Solution:
    """A rough optimum, in the same coordinates."""
    names = ("X", "y", "offset", "weights", "frequency")
    rows = {name: a[::stride] for name in names if (a := getattr(model.problem, name)) is not None}
    problem = model.problem._replace(**rows, cluster=None, time=None, working=None)
    sample = model_of(problem, getattr(model, "landmarks", None))
    objective = sample.objective(basis._replace(Qt=basis.Qt[:, ::stride]), True)
    return Newton(12, 1e-4).minimise(objective, _steps(problem).start(sample, objective, True))


def first_point(model: Any, objective: Objective) -> Coefficients:
    """Where a solver starts; NaN, so that it stops at once, if the model is invalid."""
    return jnp.where(model.valid, _steps(model.problem).start(model, objective, False), jnp.nan)


def _start(
    model: Any, objective: Objective, basis: Basis, fast: bool, given: Coefficients | None
) -> Coefficients:
    def usual() -> Coefficients:
        return _steps(model.problem).start(model, objective, fast)

    if given is not None:
        # Where some predictors are infeasible, a start from elsewhere is only a hint.
        loss = 0 if model.geometry.unconstrained else objective.value(given, objective.terms(given))
        x = jax.lax.cond(jnp.isfinite(jnp.sum(given) + loss), lambda: given, usual)
        return jnp.where(model.valid, x, jnp.nan)
    stride = start.sample_stride(len(model.used), len(objective.basis.T))
    if objective.coarse is None or stride == 1 or model.problem.start is not None:
        return jnp.where(model.valid, usual(), jnp.nan)
    rough = _fit_of_a_sample(model, basis, stride)
    return jnp.where(model.valid, jax.lax.cond(rough.converged, lambda: rough.x, usual), jnp.nan)


def _may_warm_up(problem: Problem) -> bool:
    """A solver that has been given few iterations must not be helped to more."""
    smooth = problem.layout is None and not isinstance(problem.penalty, ElasticNet)
    return smooth and isinstance(problem.solver.max_iter, int) and problem.solver.max_iter >= 50


def _with_shape(
    model: Model,
    basis: Basis,
    fast: bool,
    coarse: bool,
    early_exit: EarlyExit | None,
    first: Coefficients | None,
) -> tuple[Model, Objective, Solution]:
    """Estimate α. A coarse search leaves β as near its optimum as the solver would."""
    rough = shape.with_alpha(model, shape.ROUGH_ALPHA)
    first = _start(rough, rough.objective(basis, coarse), basis, fast, first)
    quick = fast and model.geometry.unconstrained
    alpha, *found = shape.estimate(
        model, basis, first, fast=quick, coarse=coarse, early_exit=early_exit
    )
    model, solution = shape.with_alpha(model, alpha), Solution(*found)
    solution = solution._replace(converged=solution.converged & (alpha < shape.LARGEST_ALPHA))
    objective = model.objective(basis, coarse)
    if coarse:
        return model, objective, solution
    x, _, converged, _ = model.problem.solver.minimise(objective, solution.x)
    return model, objective, solution._replace(x=x, converged=solution.converged & converged)


def attempt(
    problem: Problem,
    basis: Basis | None = None,
    *,
    early_exit: EarlyExit | None = None,
    fast: bool = True,
    first: Coefficients | None = None,
) -> Attempt:
    """Fit a model, in a basis that a batch shares or else in its own.

    A `fast` attempt takes short cuts that now and then leave an optimum unproved, so it is for
    callers that can follow it with `diagnose`. `first` is a start in the basis, or NaN for none.
    """
    model: Any = model_of(problem)
    how, fast = _steps(problem), fast and not problem.matrix_free
    basis = problem.design.basis(problem.matrix_free) if basis is None else basis
    coarse = fast and problem.y.dtype == jnp.float64 and problem.solver.has_default_tolerance
    coarse = coarse and model.may_be_coarse
    if problem.alpha_method is None:
        objective = model.objective(basis, coarse)
        x, taken = _start(model, objective, basis, fast, first), 0
        if early_exit is not None and coarse and _may_warm_up(problem):
            x, taken = start.warmed(objective, x)
        solution = problem.solver.minimise(objective, x, early_exit)
        solution = solution._replace(iterations=solution.iterations + taken)
    else:
        model, objective, solution = _with_shape(model, basis, fast, coarse, early_exit, first)
    found = how.measure(model, objective, solution.x, refine=not fast)
    straggler = solution.interrupted & found.interior
    ok = solution.converged & found.accurate & found.interior
    # The exact step that is left corrects the coarse ones. It must not take a coefficient past 0.
    x = solution.x
    if coarse:
        x = jnp.where(ok & (found.free is None or x * (x - found.step) > 0), x - found.step, x)
    iterations = solution.iterations
    if problem.working is not None:
        x, iterations, ok, _ = gee.solve(model, objective, solution._replace(x=x, converged=ok))
    landmarks = getattr(model, "landmarks", None)
    frame = Frame(basis._replace(Qt=None, null=None), landmarks, ok & model.valid)
    return Attempt(_report(model, objective, x, found, ok, iterations), straggler, x, frame)


def diagnose(problem: Problem) -> Estimates:
    """The careful fit, which tells `SEPARATED` and `BOUNDARY` from `NOT_CONVERGED`.

    It is in float64 where JAX has that, and so are its results.
    """
    dtype = problem.y.dtype
    if dtype != jax.dtypes.canonicalize_dtype(float):
        return diagnose(_in_double_precision(problem)).from_data_in(dtype)
    if isinstance(problem.penalty, Firth):
        return attempt(problem, fast=False).estimates
    return _steps(problem).diagnose(model_of(problem))


def _in_double_precision(problem: Problem) -> Problem:
    """The same problem. A column that was aliased but for rounding is now exactly so."""
    null, wide = problem.design.basis(False).null, floats_as(float, problem)
    assert null is not None
    own = diagonal(null)
    residuals = dot(wide.design.cleaned(), null.astype(float)) / jnp.where(own != 0, own, 1)
    return wide._replace(X=wide.X - residuals, rounding=epsilon(problem.y))


def _solve(packed: Packed[Problem]) -> Solved:
    result, _, x, frame = attempt(packed.unpack(), fast=False)
    return Solved(
        x if result.alpha is None else jnp.append(x, result.alpha), frame, frame.ok, result
    )


def _rebuild(frame: Frame, packed: Packed[Problem]) -> tuple[Any, Basis]:
    """The model and its basis again, differentiably. A failed one has all its rows removed."""
    problem = packed.unpack()
    X, T = problem.design.cleaned(), frame.basis.T
    Qt = (X * T).T if T.ndim == 1 else dot(T.T, X.T)
    frequency = jnp.ones(len(X), X.dtype) if problem.frequency is None else problem.frequency
    model = model_of(problem._replace(frequency=jnp.where(frame.ok, frequency, 0)), frame.landmarks)
    return model, frame.basis._replace(Qt=Qt)


def _equations(frame: Frame, packed: Packed[Problem]) -> Objective | shape.JointEquations:
    """What the solution solves."""
    model, basis = _rebuild(frame, packed)
    if model.problem.alpha_method is not None:
        return shape.JointEquations(model, basis)
    objective = model.objective(basis)
    return objective if model.problem.working is None else gee.equations(model, objective)


def _gradient(x: Coefficients, frame: Frame, packed: Packed[Problem]) -> Coefficients:
    return _equations(frame, packed).residual(x)


def _divide(
    x: Coefficients, frame: Frame, packed: Packed[Problem], b: Coefficients
) -> Coefficients:
    return _equations(frame, packed).divide(x, b)


def _report_again(x: Coefficients, frame: Frame, packed: Packed[Problem]) -> Estimates:
    model, basis = _rebuild(frame, packed)
    if model.problem.alpha_method is not None:
        model, x = shape.with_alpha(model, x[-1]), x[:-1]
    objective = model.objective(basis)
    found = _steps(model.problem).measure(model, objective, x, refine=True)
    # A fit that converged is valid, and looking at every element again would cost a pass.
    return _report(replace(model, valid=frame.ok), objective, x, found, frame.ok, jnp.int32(0))


def differentiable_fit(packed: Packed[Problem]) -> Estimates:
    """`attempt`, for use under any JAX transform."""
    return implicit(_solve, _gradient, _divide, _report_again, packed)
