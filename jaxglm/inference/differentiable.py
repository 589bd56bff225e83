"""A fit under a JAX transform: one pass, with its derivatives by the implicit function theorem."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.designs.base import Design
from jaxglm.designs.row_space import RowSpace
from jaxglm.estimation.certificate import certify
from jaxglm.estimation.estimate import estimate
from jaxglm.estimation.method import Equations
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.families.domain import NullPredictor
from jaxglm.inference.fitted import constant_basis
from jaxglm.inference.fitting import careful_fit
from jaxglm.inference.report import Estimates, report
from jaxglm.inference.wide import Wide
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import back_substitute
from jaxglm.numerics.loops import rarely
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Vector
from jaxglm.solvers.implicit import Solved, implicit
from jaxglm.solvers.objective import Objective


def differentiable_fit(packed: Packed[Problem]) -> Estimates:
    """A first pass with no short cuts, for use under any JAX transform."""
    if packed.unpack().kept_columns is None:
        solve, rule = _solve, (_residual, _linear_solve, _report_at)
    else:
        solve, rule = _solve_wide, (_residual_wide, _linear_solve_wide, _report_wide)
    return implicit(lambda packed: _diagnosed(solve(packed), packed.unpack()), *rule, packed)


def _diagnosed(solved: Solved, problem: Problem) -> Solved:
    """With the careful fit's report, if that is asked for and finds the cause of a failure."""
    if not problem.diagnose or problem.matrix_free:
        return solved

    def careful() -> Estimates:
        found = careful_fit(problem)
        # An optimum that it alone can certify would have no derivative, and so stays a failure.
        explained = (found.status == Status.SEPARATED) | (found.status == Status.BOUNDARY)
        return jax.tree.map(
            lambda a, b: jnp.where(explained, a.astype(b.dtype), b), found, solved.report
        )

    failed = solved.report.status == Status.NOT_CONVERGED
    # Each careful fit has its own copies of the design.
    return solved._replace(report=rarely(failed, careful, solved.report, max(2 * problem.p, 32)))


class _Coordinates(NamedTuple):
    """Those in which a fit was made, without their rows; and whether it converged."""

    basis: Basis
    null: NullPredictor
    ok: Bool[Array, ""]


def _solve(packed: Packed[Problem]) -> Solved:
    problem = packed.unpack()
    model, basis = Model.of(problem), problem.columns.basis(problem.matrix_free)
    optimum = estimate(model, model.design(basis))
    ok = optimum.regular & model.valid
    coordinates = _Coordinates(basis._replace(Qt=None, null=None), model.domain.null, ok)
    return Solved(
        problem.method.unknowns(optimum.model, optimum.x), coordinates, ok, report(optimum)
    )


def _rebuild(coordinates: _Coordinates, packed: Packed[Problem]) -> tuple[Model, Design]:
    """The model and its design again, differentiably. A failed one has all its rows removed."""
    problem = packed.unpack()
    frequency = (
        jnp.ones(len(problem.y), problem.y.dtype)
        if problem.frequency is None
        else problem.frequency
    )
    model = Model.of(
        problem._replace(frequency=jnp.where(coordinates.ok, frequency, 0)), coordinates.null
    )
    # A fit that converged is valid, and looking at every element again would cost a pass.
    model = replace(model, valid=coordinates.ok)
    return model, model.design(problem.matrix.with_rows(coordinates.basis))


def _equations(coordinates: _Coordinates, packed: Packed[Problem]) -> Equations:
    model, design = _rebuild(coordinates, packed)
    return model.problem.method.equations(model, design)


def _residual(unknowns: Vector, coordinates: _Coordinates, packed: Packed[Problem]) -> Vector:
    return _equations(coordinates, packed).residual(unknowns)


def _linear_solve(
    unknowns: Vector, coordinates: _Coordinates, packed: Packed[Problem], b: Vector
) -> Vector:
    return _equations(coordinates, packed).linear_solve(unknowns, b)


def _report_at(unknowns: Vector, coordinates: _Coordinates, packed: Packed[Problem]) -> Estimates:
    model, design = _rebuild(coordinates, packed)
    model, x = model.problem.method.at_unknowns(model, unknowns)
    objective = model.objective(design)
    certificate = certify(model, objective, x, refine=True)
    return report(Optimum(model, objective, x, certificate, jnp.int32(0), coordinates.ok))


# A wide problem is solved in the span of its rows, but a change in X moves that span. So the
# unknowns are the narrow problem's x and then δ, the scaled coefficients outside the span that was
# found. At the optimum δ is 0, and so are the rows' parts outside the span, by which it moves η.


class _Spanned(NamedTuple):
    narrow: _Coordinates
    space: RowSpace


def _solve_wide(packed: Packed[Problem]) -> Solved:
    wide = Wide.of(packed.unpack())
    x, narrow, ok, estimates = _solve(Packed.of(wide.narrow()._replace(cov=None)))
    estimates = wide.estimates(estimates)
    ok &= estimates.status == Status.CONVERGED
    unknowns = jnp.concatenate([x, jnp.zeros_like(estimates.coef)])
    frame = _Spanned(narrow._replace(ok=ok), wide.space)
    if wide.problem.cov is not None:
        whole = _report_wide(unknowns, frame, packed)
        errors = {name: getattr(whole, name) for name in ("cov", "basis", "stderr", "undetermined")}
        estimates = estimates._replace(**errors)
    return Solved(unknowns, frame, ok, estimates)


class _WideAt(NamedTuple):
    """A wide problem at some unknowns, with δ's part of η in the narrow problem's offset."""

    wide: Wide
    model: Model
    objective: Objective
    x: Vector
    delta: Array
    outside: Array

    @staticmethod
    def of(unknowns: Vector, frame: _Spanned, packed: Packed[Problem]) -> "_WideAt":
        wide = Wide.of(problem := packed.unpack(), frame.space)
        size = problem.p * len(wide.hessian)
        x, delta = unknowns[:-size], unknowns[-size:].reshape(problem.p, -1)
        Z = problem.matrix.cleaned() * wide.space.scales(wide.factors)
        outside = wide.space.outside(Z - jax.lax.stop_gradient(Z))
        offset = dot(outside, delta).reshape(-1, *problem.predictor_shape)
        offset = offset if problem.offset is None else offset + problem.offset
        model, design = _rebuild(frame.narrow, Packed.of(wide.narrow()._replace(offset=offset)))
        return _WideAt(wide, model, model.objective(design), x, delta, outside)

    def hessian(self, ok: Bool[Array, ""]) -> Array:
        """The penalty's, in one column's δ."""
        hessian = self.wide.hessian
        whole = jnp.sum(self.model.data.weight) * hessian
        return jnp.where(ok, whole, jnp.eye(len(hessian), dtype=hessian.dtype))


def _residual_wide(unknowns: Vector, frame: _Spanned, packed: Packed[Problem]) -> Vector:
    at = _WideAt.of(unknowns, frame, packed)
    score = at.objective.sharpened_score(at.x)
    across = dot(jnp.atleast_2d(score), at.outside).T + dot(at.delta, at.hessian(frame.narrow.ok))
    return jnp.concatenate([at.objective.gradient(at.x, score), across.ravel()])


def _linear_solve_wide(
    unknowns: Vector, frame: _Spanned, packed: Packed[Problem], b: Vector
) -> Vector:
    """At the optimum the Jacobian is block diagonal. Its derivatives come from the residual."""
    at = _WideAt.of(*jax.lax.stop_gradient((unknowns, frame, packed)))
    inverse, size = symmetric_inverse(at.hessian(frame.narrow.ok))[0], len(at.x)
    solve_narrow = at.objective.linear_solver(at.x)

    def product(v: Vector) -> Vector:
        return jax.jvp(lambda u: _residual_wide(u, frame, packed), (unknowns,), (v,))[1]

    def solve(_: object, b: Vector) -> Vector:
        across = dot(b[size:].reshape(at.delta.shape), inverse)
        return jnp.concatenate([solve_narrow(b[:size]), across.ravel()])

    return jax.lax.custom_linear_solve(product, b, solve, symmetric=True)


def _report_wide(unknowns: Vector, frame: _Spanned, packed: Packed[Problem]) -> Estimates:
    """The statistics of the whole problem. A program finds its p × p matrices only if it reads the
    covariance, or the derivative of the degrees of freedom."""
    at = _WideAt.of(unknowns, frame, packed)
    coef = at.wide.widened(apply(at.objective.design.basis.T, at.x))
    coef += (at.wide.space.scales(at.wide.factors)[:, None] * at.delta).ravel()
    basis = constant_basis(at.wide.problem)._replace(Qt=None, null=None)
    model, design = _rebuild(frame.narrow._replace(basis=basis), packed)
    objective, x = model.objective(design), back_substitute(design.basis.T, coef)
    eta = at.model.predictors(at.objective.design.mv(at.x))
    certificate = certify(model, objective, x, refine=True)._replace(eta=eta, sums=model.sums(eta))
    optimum = Optimum(model, objective, x, certificate, jnp.int32(0), frame.narrow.ok)
    return report(optimum)._replace(coef=coef)
