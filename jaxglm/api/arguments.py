"""From the arguments of `fit` to a `Problem`: defaults, types and shapes, but no values."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm.api.arrays import Placement, as_numbers
from jaxglm.families.base import Family
from jaxglm.families.closed_form import ClosedFormFamily
from jaxglm.families.forms import mean_at
from jaxglm.links import LINKS, AbstractLink, NamedLink, NaturalLink
from jaxglm.models.penalties import Ridge
from jaxglm.models.problem import Problem
from jaxglm.numerics.packing import Packed, is_numeric
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import AbstractSolver

ARRAYS = ("X", "y", "offset", "weights", "frequency", "start")
_DEFAULT_SOLVER = Newton()


def resolve(given: Problem) -> Problem:
    """Fill in the defaults, and turn each array into numbers. `given` may hold anything."""
    family: Any = given.family
    link = resolve_link(family, given.link)
    for name, kind, example in (
        ("penalty", Ridge, "Ridge(0.1)"),
        ("solver", AbstractSolver, "IRLS()"),
    ):
        if not isinstance(value := getattr(given, name), kind | None):
            raise TypeError(f"{name} must be an object such as jaxglm.{example}; got {value!r}.")
    if given.cov not in ("expected", None):
        raise ValueError(f"cov must be 'expected' or None; got {given.cov!r}.")
    dispersion: Any = given.dispersion
    if dispersion is None:
        dispersion = "pearson" if family.has_dispersion else 1.0
    elif not isinstance(dispersion, str):
        dispersion = as_numbers("dispersion", dispersion)
    elif dispersion not in ("pearson", "deviance"):
        raise ValueError(
            f"dispersion must be a number, 'pearson' or 'deviance'; got {dispersion!r}."
        )
    arrays = {
        name: as_numbers(name, value)
        for name in ARRAYS
        if (value := getattr(given, name)) is not None or name in ("X", "y")
    }
    return given._replace(
        **arrays, dispersion=dispersion, link=link, solver=given.solver or _DEFAULT_SOLVER
    )


def resolve_link(family: Any, link: Any) -> AbstractLink:
    """The link that a name, an object or None stands for."""
    if not isinstance(family, Family):
        advice = (
            f"Call it: {family.__name__}(...)." if isinstance(family, type) else f"Got {family!r}."
        )
        raise TypeError(f"family must be a jaxglm.Family, such as jaxglm.Poisson(). {advice}")
    link = family.default_link if link is None else link
    if isinstance(link, str) and link in LINKS:
        link = LINKS[link]
    if not isinstance(link, AbstractLink):
        raise ValueError(
            f"link must be one of {', '.join(LINKS)}, or jaxglm.Link(inverse); got {link!r}."
        )
    if isinstance(link, NaturalLink) and link.fn is None and isinstance(family, ClosedFormFamily):
        return LINKS[family.canonical_link or "canonical"]
    return link


def check_shapes(one: Problem) -> None:
    """Refuse one model's arguments unless their shapes agree exactly. Nothing broadcasts."""
    if len(one.X.shape) != 2 or 0 in one.X.shape:
        advice = " For a single column use X[:, None]." if len(one.X.shape) == 1 else ""
        raise ValueError(
            "X must have shape (rows, columns), with at least one of each; "
            f"got {one.X.shape}.{advice}"
        )
    n, p = one.X.shape
    for name in ARRAYS[1:]:
        want, unit = ((p,), "column") if name == "start" else ((n,), "row")
        if (value := getattr(one, name)) is not None and value.shape != want:
            raise ValueError(
                f"{name} must have shape {want}, one value for each {unit} of X; got {value.shape}."
            )
    scalars = {} if isinstance(one.dispersion, str) else {"dispersion": one.dispersion}
    if isinstance(one.family, ClosedFormFamily):
        scalars |= {f"family's {name}": value for name, value in vars(one.family).items()}
    if one.penalty is not None:
        scalars["penalty's strength"] = one.penalty.strength
        if one.penalty.factors is not None and np.shape(one.penalty.factors) not in ((p,), (p, p)):
            raise ValueError(
                f"penalty's factors must have shape ({p},), one for each column of X, or be a "
                f"({p}, {p}) matrix; got {np.shape(one.penalty.factors)}."
            )
    for name, value in scalars.items():
        if value is None or np.shape(value) != ():
            got = "None" if value is None else f"shape {np.shape(value)}"
            raise ValueError(f"{name} must be one number for a model; got {got}.")


def closed_over(one: Problem) -> list[Any]:
    """The tracers that a user's family or link closes over. Checks that each gives a scalar."""
    if isinstance(one.family, ClosedFormFamily) and (
        isinstance(one.link, NamedLink) or one.link is LINKS["canonical"]
    ):
        return []

    def probe(parts: Packed[tuple[Family, AbstractLink]], x: jax.Array) -> Any:
        family, link = parts.unpack()
        for name, value in (
            ("family's log_partition", lambda: family.log_partition(x)),
            ("link", lambda: mean_at(family, x, link)),
        ):
            if (shape := jnp.shape(value())) != ():
                raise ValueError(
                    f"{name} must map one number to one number; it gave shape {shape}."
                )
        return mean_at(family, x, link), family.log_partition(x), family.log_base_measure(x, x)

    traced = jax.make_jaxpr(probe)(Packed.of((one.family, one.link)), 1.0)
    return [const for const in traced.consts if isinstance(const, jax.core.Tracer)]


def place(problem: Problem, one: Problem, dtype: DTypeLike | None) -> Placement:
    """Check the shapes of `one`, a model of `problem`, and decide where and how to fit."""
    check_shapes(one)
    return Placement.of([*filter(is_numeric, jax.tree.leaves(problem)), *closed_over(one)], dtype)


def cast(problem: Problem, placement: Placement) -> Packed[Problem]:
    """The problem in the fit's dtype. Integer parameters stay integers: they may be indices."""
    data = {
        name: placement.cast(value)
        for name in (*ARRAYS, "dispersion")
        if is_numeric(value := getattr(problem, name))
    }
    packed = Packed.of(problem._replace(**data))
    return packed.holding(
        placement.cast(a) if isinstance(a, float) or jnp.issubdtype(a.dtype, jnp.floating) else a
        for a in packed.leaves
    )
