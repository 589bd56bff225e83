"""The functions of one problem that the passes of a fit compile."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxglm.estimation.least_squares import least_squares
from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.inference.differentiable import differentiable_fit
from jaxglm.inference.fitting import FirstPass, RestFit, first_pass, reduced_fit
from jaxglm.inference.report import Estimates, report
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.host_basis import clear_basis
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import holds_jax
from jaxglm.penalties.base import PenalisedMatrix
from jaxglm.runtime.driver import MODELS
from jaxglm.solvers.base import EarlyExit

_MOST_CELLS = 2**18  # of a design whose basis is tried in NumPy


@partial(host_jit, static_argnums=1)
def _basis(columns: Packed[PenalisedMatrix], matrix_free: bool) -> Basis:
    return columns.unpack().basis(matrix_free)


def find_basis(
    columns: PenalisedMatrix,
    matrix_free: bool = False,
    prepare: Callable[[Basis], object] = lambda _: None,
) -> Basis:
    """The basis of concrete columns, by a program that all families share, or without one.

    While that program compiles, `prepare` is given the basis's shapes, to begin the next.
    """
    (X, *_, layout), penalty = columns
    plain = penalty is None and not matrix_free and not (layout and layout.widths)
    plain &= isinstance(X, np.ndarray) and X.dtype == np.float64 and X.size <= _MOST_CELLS
    if plain and (basis := clear_basis(np.asarray(X), np.asarray(columns.matrix.used_rows()))):
        return basis
    packed = Packed.of(columns)
    return _basis.then(prepare, jax.device_put(packed) if holds_jax(X) else packed, matrix_free)


def differentiable(problem: Problem) -> Estimates:
    return differentiable_fit(Packed.of(problem))


def fit_alone(problem: Problem, basis: Basis | None) -> Estimates:
    return first_pass(problem, basis).estimates


def fit_in_chunk(problem: Problem, basis: Basis | None, exit_early: Array) -> FirstPass:
    return first_pass(problem, basis, early_exit=EarlyExit(MODELS, exit_early))


def solve_in_chunk(problem: Problem, basis: Basis, _: Array) -> FirstPass:
    """`fit_in_chunk`, for least squares."""
    model = Model.of(problem)
    optimum = least_squares(model, model.design(basis))
    return FirstPass(report(optimum), optimum.straggler & model.valid)


def sides_of(problem: Problem) -> Int[Array, " n"] | None:
    """Each row's side, if the likelihood says how a row's loss can fall for ever."""
    model = Model.of(problem)
    recession = model.domain.recession(model.data)
    return None if recession is None else (recession.sides * model.valid).astype(jnp.int8)


def to_limit(model: tuple[Problem, RestFit], *reduction: PyTree) -> Estimates:
    return reduced_fit(model[0], *reduction, fitted=model[1])
