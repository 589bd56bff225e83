"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """How a fit ended. `message` says what that means and what to do about it."""

    CONVERGED = 0
    SEPARATED = 1
    BOUNDARY = 2
    NOT_CONVERGED = 3
    INVALID = 4

    @property
    def message(self) -> str:
        """What this status means, and a remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The fit is at the optimum, and needs nothing more.",
    Status.SEPARATED: (
        "No finite optimum exists: some rows are fitted ever better as the coefficients marked in "
        "`diverging` grow, so those have no estimate. Compare deviances to test them, "
        "merge or drop "
        "the terms concerned, or add penalty=jaxglm.Firth() or jaxglm.Ridge(strength)."
    ),
    Status.BOUNDARY: (
        "At the optimum a mean is on the edge of its range, where standard errors do not hold. "
        "Use a link that cannot reach the edge (log for counts, logit for proportions), "
        "or bootstrap. If an estimated alpha is 1e8, there are too few counts to estimate it."
    ),
    Status.NOT_CONVERGED: (
        "The solver stopped short of an optimum. Raise max_iter, give a start, use float64, or try "
        "another link. Under a JAX transform, pass diagnose=True to check for separation or "
        "a boundary."
    ),
    Status.INVALID: (
        "The input holds a value that is not finite, a negative weight, a response outside the "
        "family's range or a parameter outside its own. Fit that model alone to see which, then "
        "mend the row or give it weight 0."
    ),
}
