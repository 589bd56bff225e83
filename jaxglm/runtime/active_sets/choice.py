"""Which fits are made on active sets: those in which a Hessian of all the columns is the cost."""

import numpy as np

from jaxglm.estimation.method import Method
from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.numerics.platforms import platform_of
from jaxglm.runtime.arrays import Origin, Placement

_MANY, _MANY_IN_GROUPS, _LARGE = 128, 24, 2**22  # coefficients, and elements of X
_AFFORDABLE = 2048  # coefficients


def uses_active_sets(problem: Problem, placement: Placement) -> bool:
    """`problem` has an X that its models share."""
    penalty, family, layout = problem.penalty, problem.family, problem.layout
    if penalty is None or placement != (Origin.HOST, np.float64) or problem.design is not None:
        return False
    if not penalty.is_lasso():
        return False
    many = _MANY if penalty.lasso_groups() is None else _MANY_IN_GROUPS
    large = len(problem.coefficient_columns) >= many or problem.X.shape[-2] * problem.p >= _LARGE
    plain = type(problem.method) is Method and problem.solver.has_default_tolerance
    plain &= problem.cluster is None and not (layout and layout.widths)
    plain &= not (isinstance(family, Family) and family.has_matrix_dispersion)
    # An accelerator forms a moderate Hessian faster than the host takes these steps.
    suited = platform_of() == "cpu" or not is_affordable(problem)
    return bool(large and plain and suited)


def is_affordable(problem: Problem) -> bool:
    """Whether a fit can be made in all the columns."""
    return len(problem.coefficient_columns) <= _AFFORDABLE


class NeedsAllColumns(Exception):
    """A fit in all the columns is affordable, and may find what the descent could not: an optimum
    on the boundary of the means, above all."""
