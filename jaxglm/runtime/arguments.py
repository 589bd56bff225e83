"""From the arguments of `fit` to a `Problem`: defaults, types and shapes, but no values."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm.estimation.model import is_canonical
from jaxglm.estimation.problem import ROW_FIELDS, Problem
from jaxglm.families.base import Family
from jaxglm.families.closed_form import BuiltInFamily
from jaxglm.families.discrete import Bernoulli, Binomial, NegativeBinomial, Poisson
from jaxglm.families.forms import mean_at
from jaxglm.families.links import LINKS, AbstractLink, MeanLink, NaturalLink, is_identity_on_theta
from jaxglm.families.quasi import Quasi
from jaxglm.families.vectors import MultivariateNormal
from jaxglm.inference.clusters import Grouping
from jaxglm.inference.covariance import CLUSTERED, KINDS
from jaxglm.numerics.compiling import recompile_if_changed
from jaxglm.numerics.packing import Packed, is_numeric
from jaxglm.penalties.shrinkage import ElasticNet, Firth, Penalty, Shrinkage
from jaxglm.runtime.arrays import Placement, as_codes, as_numbers
from jaxglm.runtime.layouts import is_built_in, with_layout
from jaxglm.runtime.sources import Source, is_sliceable
from jaxglm.solvers.first_order import Optax
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import AbstractSolver

ARRAYS = ("X", "y", "offset", "weights", "frequency", "start", "time")
_DEFAULT_SOLVER = Newton()


def resolve(
    X: Any,
    y: Any,
    family: Family,
    *,
    cov: str | None = "expected",
    in_axes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Problem:
    """Fill in the defaults, and turn each array into numbers.

    `options` are other fields of `Problem`. `in_axes` is None for one model.
    """
    blank: dict[str, Any] = dict.fromkeys(Problem._fields)
    given = Problem(**blank | options)._replace(X=X, y=y, family=family, cov=cov)
    link = resolve_link(given.family, given.link)
    for name, kind, example in (
        ("penalty", Penalty, "Ridge(0.1)"),
        ("solver", AbstractSolver, "IRLS()"),
    ):
        if not isinstance(value := getattr(given, name), kind | None):
            raise TypeError(f"{name} must be an object such as jaxglm.{example}; got {value!r}.")
    given = given._replace(link=link, **_deferred(given, in_axes is not None))
    given = _with_numbers(given, "y", "offset", "weights", "frequency", "time")
    given = _with_numbers(with_layout(given, in_axes), "X", "start")
    check_penalty(given)
    if given.working is not None and given.layout is not None:
        raise ValueError(
            f"A GEE is for families of one statistic, not {type(given.family).__name__}."
        )
    cluster = None if given.cluster is None else as_codes(_cluster_name(given), given.cluster)
    return given._replace(
        dispersion=_dispersion(given),
        cov=_cov(given),
        cluster=cluster,
        grouping=None if cluster is None else _grouping(given, cluster),
        solver=given.solver or _DEFAULT_SOLVER,
        alpha_method=_alpha_method(given),
    )


def _deferred(given: Problem, batch: bool) -> dict[str, Source]:
    """The arrays that may be read a part at a time: a batch's by model, and one fit's X by row."""
    ranks = {"X": 1} | (dict.fromkeys(("y", "offset", "weights", "frequency"), 1) if batch else {})
    values = {name: value for name in ranks if is_sliceable(value := getattr(given, name))}
    return {name: Source(name, a) for name, a in values.items() if len(a.shape) > ranks[name]}


def _cluster_name(problem: Problem) -> str:
    return "cluster" if problem.working is None else "groups"


def _grouping(given: Problem, codes: Any) -> Grouping:
    count = codes.shape[-1] if isinstance(codes, jax.Array) else int(codes.max(initial=0)) + 1
    p = given.X.shape[-1] if given.X.ndim else 0
    return Grouping.of(count, len(given.layout.columns(p)) if given.layout else p)


def _with_numbers(given: Problem, *names: str) -> Problem:
    return given._replace(
        **{
            name: as_numbers(name, value)
            for name in names
            if (value := getattr(given, name)) is not None or name in ("X", "y")
        }
    )


def _dispersion(given: Problem) -> Any:
    method, family = given.dispersion, given.family
    if method is None:
        return "pearson" if family.has_dispersion else 1.0
    if not isinstance(method, str):
        return as_numbers("dispersion", method)
    if method not in ("pearson", "deviance", "ml"):
        raise ValueError(
            f"dispersion must be a number, 'pearson', 'deviance' or 'ml'; got {method!r}."
        )
    fixed = isinstance(family, BuiltInFamily) and not family.has_dispersion
    vector = given.layout is not None and not isinstance(family, MultivariateNormal)
    if method == "ml" and (
        fixed or vector or type(family).log_base_measure is Family.log_base_measure
    ):
        raise ValueError(
            f"dispersion='ml' needs a density that depends on the dispersion, and "
            f"{type(family).__name__} has none. Use 'pearson'."
        )
    return method


def check_penalty(given: Problem) -> None:
    """Refuse a penalty that does not go with the family or the solver."""
    family, penalty, solver = given.family, given.penalty, given.solver
    if penalty is None:
        return
    served = isinstance(family, Bernoulli | Binomial | Poisson) and is_canonical(family, given.link)
    if isinstance(penalty, Firth) and not served:
        raise ValueError(
            "Firth serves Bernoulli and Binomial with the logit link, and Poisson with the log; "
            f"not {type(family).__name__} with this link. A Ridge also keeps estimates finite."
        )
    by_score = getattr(solver, "stop", None) == "score"
    if isinstance(penalty, ElasticNet | Firth) and isinstance(solver, Optax):
        raise ValueError(f"{type(penalty).__name__} needs the solver Newton or IRLS.")
    if isinstance(penalty, ElasticNet) and by_score:
        raise ValueError("An ElasticNet's optimum has no score of 0: choose another rule to stop.")


def _alpha_method(given: Problem) -> str | None:
    family = given.family
    if not (isinstance(family, NegativeBinomial) and family.alpha is None):
        return None
    for unsuited, reason in (
        (given.working is not None, "in a GEE"),
        (given.dispersion is not None, "beside a dispersion"),
        (isinstance(given.link, NaturalLink), "under a link that depends on it"),
        (given.matrix_free, "without a Hessian"),
        (isinstance(given.penalty, ElasticNet), "under an ElasticNet"),
    ):
        if unsuited:
            raise ValueError(f"A NegativeBinomial's alpha cannot be estimated {reason}: give it.")
    return family.method


def _cov(given: Problem) -> str | None:
    cov = given.cov
    if not (cov is None or (isinstance(cov, str) and cov in KINDS)):
        raise ValueError(f"cov must be one of {', '.join(KINDS)}, or None; got {cov!r}.")
    if cov in CLUSTERED and given.cluster is None:
        raise ValueError(f"cov={cov!r} needs cluster=, with an id for each row.")
    if cov in ("HC2", "HC3") and given.layout is not None:
        raise ValueError(f"cov={cov!r} is for families of one statistic. Use 'HC0' or 'HC1'.")
    if given.cluster is None:
        return cov
    if cov not in ("expected", *CLUSTERED):
        raise ValueError(
            f"{_cluster_name(given)}= asks for a clustered covariance ({', '.join(CLUSTERED)}), "
            f"but cov is {cov!r}."
        )
    return "CR2" if cov == "expected" else cov


def resolve_link(family: Any, link: Any) -> AbstractLink:
    """The link that a name, an object or None stands for."""
    if not isinstance(family, Family):
        advice = (
            f"Call it: {family.__name__}(...)." if isinstance(family, type) else f"Got {family!r}."
        )
        raise TypeError(f"family must be a jaxglm.Family, such as jaxglm.Poisson(). {advice}")
    link = family.default_link if link is None else link
    if isinstance(link, AbstractLink) and is_identity_on_theta(link):
        link = "canonical"
    if isinstance(link, str) and link in LINKS:
        link = type(family).named_link(family, link)  # a bound method of a module is slow to make
    if isinstance(family, Quasi) and (link is None or isinstance(link, NaturalLink)):
        raise ValueError("A Quasi family has no canonical link: give one, such as link='log'.")
    if not isinstance(link, AbstractLink):
        raise ValueError(
            f"link must be one of {', '.join(LINKS)}, or jaxglm.Link(inverse); got {link!r}."
        )
    return link


def row_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """For each argument that has a value for every row, the shape of that value."""
    layout = problem.layout
    shapes = {name: () for name in ROW_FIELDS if name != "X"}
    return shapes | ({"y": layout.response, "offset": layout.predictor} if layout else {})


def check_shapes(one: Problem) -> None:
    """Refuse one model's arguments unless their shapes agree exactly. Nothing broadcasts."""
    if len(one.X.shape) != 2 or 0 in one.X.shape:
        advice = " For a single column use X[:, None]." if len(one.X.shape) == 1 else ""
        raise ValueError(
            "X must have shape (rows, columns), with at least one of each; "
            f"got {one.X.shape}.{advice}"
        )
    n, p = one.X.shape
    for name, each in row_shapes(one).items():
        if (value := getattr(one, name)) is not None and value.shape != (n, *each):
            raise ValueError(
                f"{_cluster_name(one) if name == 'cluster' else name} must have shape "
                f"{(n, *each)}, one {'vector' if each else 'value'} for each row of X; "
                f"got {value.shape}."
            )
    size = len(one.layout.columns(p)) if one.layout else p
    if one.start is not None and one.start.shape != (size,):
        want = f"hold {size} values," if one.layout else f"have shape {(p,)}, one value"
        raise ValueError(f"start must {want} for each column of X; got {one.start.shape}.")
    scalars = {} if isinstance(one.dispersion, str) else {"dispersion": one.dispersion}
    if isinstance(one.family, BuiltInFamily):
        fields = vars(one.family).items()
        scalars |= {f"family's {name}": value for name, value in fields if is_numeric(value)}
    if isinstance(one.penalty, ElasticNet):
        scalars["penalty's l1_ratio"] = one.penalty.l1_ratio
        if np.shape(one.penalty.factors) not in ((), (p,)):
            raise ValueError(
                f"An ElasticNet's factors must have shape ({p},), one for each column of X; "
                f"got {np.shape(one.penalty.factors)}."
            )
    if isinstance(one.penalty, Shrinkage):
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
    if isinstance(one.family, BuiltInFamily) and is_built_in(one.link):
        return []

    def probe(parts: Packed[tuple[Family, AbstractLink]], x: jax.Array) -> Any:
        family, link = parts.unpack()
        if (layout := one.layout) is not None:
            y, eta, theta = (
                jnp.full(shape, x)
                for shape in (layout.response, layout.predictor, (layout.statistics,))
            )
            chart = family.vector_forms(theta).row_chart(y, eta, link)
            return chart.loss(eta), chart.measure
        name, fn = "log_partition", family.log_partition
        if isinstance(family, Quasi):
            name, fn = "variance", family.function
        for label, value in (
            (f"family's {name}", lambda: fn(x)),
            ("link", lambda: link.mean(x) if isinstance(link, MeanLink) else link.natural(x)),  # pyright: ignore[reportAttributeAccessIssue]
        ):
            if (shape := jnp.shape(value())) != ():
                raise ValueError(
                    f"{label} must map one number to one number; it gave shape {shape}."
                )
        return mean_at(family, x, link), fn(x), family.statistic(x), family.log_base_measure(x, x)

    parts = Packed.of((one.family, one.link))
    traced = jax.make_jaxpr(probe)(parts, 1.0)
    recompile_if_changed((parts.static, one.layout, tuple(traced.in_avals)), traced)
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
