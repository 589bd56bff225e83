"""Which fits stream their X from the host: those in which it is on disk or sparse, or just large.

On a CPU, a large X in memory is streamed too. A pass through the cache is several times faster than
the copies that XLA would make of it.
"""

import jax

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.sources import Source

_LARGE = 2**23  # elements of an X in memory


def obstacle(problem: Problem, placement: Placement) -> str | None:
    """What a fit has that needs X whole, if anything."""
    penalty, solver = problem.penalty, problem.solver
    plain = penalty is None or penalty.is_streamable
    reasons = {
        "a JAX array among the arguments": placement.origin != Origin.HOST,
        "a Design": problem.design is not None,
        "a vector family": problem.layout is not None,
        "a Likelihood": not isinstance(problem.family, Family),
        "a GEE": not problem.method.has_likelihood,
        f"cov={problem.cov!r}": problem.cov in ("HC2", "HC3"),
        "this penalty": not plain,
        "this solver": solver.reads_score or not solver.uses_hessian,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_streamed(problem: Problem, placement: Placement) -> bool:
    X, reason = problem.X, obstacle(problem, placement)
    if not isinstance(X, Source):
        large = reason is None and X.size >= _LARGE and len(X) >= 20 * problem.p
        return large and jax.default_backend() == "cpu"
    if X.sparse and reason is not None:
        raise TypeError(f"X is a sparse matrix, which does not go with {reason}; pass X.toarray().")
    return reason is None
