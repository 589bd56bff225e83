"""Which fits stream their X from the host: those in which it is on disk or sparse, or just large.

On a CPU, a large X in memory is streamed too. A pass through the cache is several times faster than
the copies that XLA would make of it. An accelerator takes any X that it has room for.
"""

import numpy as np

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.numerics.platforms import device_of, platform_of
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.memory import free_bytes
from jaxglm.runtime.sources import Source

_LARGE = 2**23  # elements of an X in memory
_COPIES = 10  # of a dense X, for which a fit may need room
_SHORT = 12  # entries in a sparse row


def obstacle(problem: Problem, placement: Placement) -> str | None:
    """What a fit has that needs X whole, if anything."""
    penalty, solver = problem.penalty, problem.solver
    plain = penalty is None or penalty.is_streamable
    reasons = {
        "a JAX array among the arguments": placement.origin != Origin.HOST,
        "a Design": problem.design is not None,
        "more columns than rows": problem.kept_columns is not None,
        "a vector family": problem.layout is not None,
        "a Likelihood": not isinstance(problem.family, Family),
        "a GEE": not problem.method.has_likelihood,
        f"cov={problem.cov!r}": problem.cov in ("HC2", "HC3"),
        "this penalty": not plain,
        "this solver": solver.reads_score or not solver.uses_hessian,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_streamed(problem: Problem, placement: Placement) -> bool:
    if obstacle(problem, placement) is not None:
        return False
    n, p = problem.X.shape
    if platform_of() != "cpu":
        return _COPIES * n * p * placement.dtype.itemsize > free_bytes(device_of())
    return isinstance(problem.X, Source) or (n * p >= _LARGE and n >= 20 * p)


def is_coded(problem: Problem, placement: Placement, many: bool = False) -> bool:
    """Whether X is sparse enough to be held as codes, whose Hessian costs the square of the
    entries in a row. Longer rows are streamed if they can be."""
    X = problem.X
    if not (isinstance(X, Source) and X.sparse and placement == (Origin.HOST, np.float64)):
        return False
    if problem.layout is not None or problem.kept_columns or not problem.method.has_likelihood:
        return False
    only_way = many or obstacle(problem, placement) is not None
    return 4 * X.widest_row <= problem.p and (X.widest_row <= _SHORT or only_way)
