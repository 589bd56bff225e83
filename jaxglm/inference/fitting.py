"""The programs that fit one problem: the fast one and the careful one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxglm.designs.base import Design
from jaxglm.designs.dense import Dense
from jaxglm.estimation.certificate import certify
from jaxglm.estimation.diagnosis import Reduction, diagnose, diagnose_reduced, fit_rest
from jaxglm.estimation.estimate import estimate
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.separation import Separation
from jaxglm.inference.report import Estimates, report
from jaxglm.inference.wide import Wide
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.ldl import back_substitute, diagonal
from jaxglm.numerics.packing import floats_as
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Flag, Scalar, Vector
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.base import EarlyExit


class FirstPass(NamedTuple):
    estimates: Estimates
    straggler: Flag
    """Whether it was interrupted on its way to an optimum, so that only more time is needed."""


def first_pass(
    problem: Problem,
    basis: Basis | None = None,
    *,
    early_exit: EarlyExit | None = None,
    fast: bool = True,
) -> FirstPass:
    """Fit a problem, in a basis that a batch shares or else in its own.

    What it cannot certify it leaves `NOT_CONVERGED`, for `careful_fit`.
    """
    if problem.kept_columns is not None:
        wide = Wide.of(problem)
        estimates, straggler = first_pass(wide.narrow(), early_exit=early_exit, fast=fast)
        return FirstPass(wide.estimates(estimates), straggler)
    model = Model.of(problem)
    optimum = estimate(model, model.design(basis), fast=fast, early_exit=early_exit)
    return FirstPass(report(optimum), optimum.straggler)


def careful_fit(problem: Problem) -> Estimates:
    """The fit that tells `SEPARATED` and `BOUNDARY` from `NOT_CONVERGED`.

    It is in float64 where JAX has that, and so are its results.
    """
    dtype = problem.y.dtype
    if problem.design is not None and problem.design.basis.null is None:
        problem = problem._replace(X=problem.matrix.X)  # its columns have yet to be orthogonalised
    if dtype == jax.dtypes.canonicalize_dtype(float):
        if problem.kept_columns is None:
            return report(diagnose(Model.of(problem)))
        return (wide := Wide.of(problem)).estimates(careful_fit(wide.narrow()))
    if problem.kept_columns is not None:
        return careful_fit(floats_as(float, problem)).from_data_in(dtype)
    # A column that was aliased but for the rounding of the data is made exactly so.
    null, wide = problem.columns.basis().null, floats_as(float, problem)
    assert null is not None
    own = diagonal(null)
    residuals = dot(wide.matrix.cleaned(), null.astype(float)) / jnp.where(own != 0, own, 1)
    wide = wide._replace(X=wide.X - residuals, rounding=epsilon(problem.y))
    return careful_fit(wide).from_data_in(dtype)


class RestFit(NamedTuple):
    """Where the ordinary fit of the rows that are not separated converged."""

    coef: Vector
    alpha: Scalar | None
    iterations: Int[Array, ""]


def reduced_fit(
    problem: Problem,
    whole: Basis,
    rest: Basis,
    separation: Separation,
    fitted: RestFit | None = None,
) -> Estimates:
    """`careful_fit`, given the separated rows and the bases with and without them.

    The fit of the other rows, if that is given too, needs only to be certified again.
    """

    def certified(model: Model, design: Design) -> Optimum:
        assert fitted is not None
        model = model if fitted.alpha is None else model.with_alpha(fitted.alpha)
        objective, x = model.objective(design), back_substitute(rest.T, fitted.coef)
        certificate = certify(model, objective, x, refine=False, margin=False)
        regular = certificate.accurate & certificate.interior
        return Optimum(model, objective, x, certificate, fitted.iterations, regular)

    model, X = Model.of(problem), Dense(whole._replace(Qt=problem.matrix.cleaned().T))
    reduction = Reduction(X, whole, model.design(rest), separation)
    return report(diagnose_reduced(model, reduction, fit_rest if fitted is None else certified))
