"""From the arguments of `fit` to a `Problem`: defaults, types and shapes, but no values."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm.estimation.alpha import ProfileAlpha
from jaxglm.estimation.method import Method
from jaxglm.estimation.nested import FromSimpler
from jaxglm.estimation.problem import ROW_FIELDS, Grouping, Problem
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.base import Family
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import LINKS, AbstractLink, NaturalLink, is_identity_on_theta
from jaxglm.inference.clusters import grouping
from jaxglm.inference.covariance import CLUSTERED, KINDS
from jaxglm.numerics.packing import Packed, is_numeric
from jaxglm.numerics.precision import holds_tracer
from jaxglm.penalties.base import Penalty
from jaxglm.runtime.arrays import Placement, as_codes, as_numbers
from jaxglm.runtime.layouts import with_layout
from jaxglm.runtime.sources import Source, is_sliceable
from jaxglm.runtime.tracing import closed_over
from jaxglm.solvers.base import AbstractSolver
from jaxglm.solvers.newton import Newton

ARRAYS = ("X", "y", "offset", "weights", "frequency", "start", "time")
_DEFAULT_SOLVER, _MAXIMUM_LIKELIHOOD = Newton(), Method()
_FEWEST_WIDE = 48  # columns


def resolve(
    X: Any,
    y: Any,
    family: AbstractFamily,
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
    defaults = {
        "solver": given.solver or _DEFAULT_SOLVER,
        "method": given.method or _MAXIMUM_LIKELIHOOD,
        "diagnose": bool(given.diagnose) or None,
    }
    given = given._replace(link=link, **defaults, **_deferred(given, in_axes is not None))
    given = _with_numbers(given, "y", "offset", "weights", "frequency", "time")
    given = _with_numbers(with_layout(given, in_axes), "start")
    if given.design is not None and (given.predictor_shape or not given.method.has_likelihood):
        raise ValueError("A Design as X serves one predictor, and no GEE.")
    check_penalty(given)
    if not given.method.has_likelihood and (given.layout or not isinstance(given.family, Family)):
        raise ValueError(
            "A GEE needs one mean and its variance, so it is for families of one statistic, "
            f"not {type(given.family).__name__}."
        )
    given = _with_codes(given)
    return given._replace(
        dispersion=_dispersion(given),
        cov=_cov(given),
        grouping=None if given.cluster is None else _grouping(given, given.cluster),
        method=_method(given),
    )


def _deferred(given: Problem, batch: bool) -> dict[str, Source]:
    """The arrays that may be read a part at a time: a batch's by model, and one fit's X by row."""
    ranks = {"X": 1} | (dict.fromkeys(("y", "offset", "weights", "frequency"), 1) if batch else {})
    values = {name: value for name in ranks if is_sliceable(value := getattr(given, name))}
    return {name: Source(name, a) for name, a in values.items() if len(a.shape) > ranks[name]}


def in_memory(problem: Problem) -> Problem:
    """The problem with an X that is sparse or on disk read whole."""
    return problem._replace(X=np.asarray(problem.X)) if isinstance(problem.X, Source) else problem


def in_row_space(problem: Problem) -> Problem:
    """The problem marked to be fitted in the span of its rows, if a ridge makes that cheaper."""
    layout, (n, p) = problem.layout, problem.X.shape[-2:]
    if problem.penalty is None or p < max(1.5 * n, _FEWEST_WIDE) or problem.design:
        return problem
    plain = type(problem.method) is Method and problem.solver.uses_hessian
    plain &= problem.cluster is None and not (layout and layout.widths)
    plain &= not (isinstance(problem.family, Family) and problem.family.has_matrix_dispersion)
    count = problem.penalty.unpenalised_count() if plain else None
    # Two more places serve columns so large that the others would be lost in their rounding.
    return (
        problem if count is None or 2 * count > p - n else problem._replace(kept_columns=count + 2)
    )


def _cluster_name(problem: Problem) -> str:
    return "cluster" if problem.method.has_likelihood else "groups"


def _with_codes(given: Problem) -> Problem:
    """The problem with its clusters numbered. A tuple of two arrays of ids is a two-way one."""
    ids: Any = given.cluster
    if not (isinstance(ids, tuple) and len(ids) and np.ndim(ids[0])):
        return given if ids is None else given._replace(cluster=as_codes(_cluster_name(given), ids))
    pair = [as_codes("cluster", one) for one in ids]
    alike = len(pair) == 2 and pair[0].ndim == 1 and pair[0].shape == pair[1].shape
    if not alike or holds_tracer(pair) or not given.method.has_likelihood:
        raise ValueError(
            "Two-way clusters are a tuple of two arrays, each with an id for every row. The models "
            "of a batch share them, they cannot be traced, and a GEE has none."
        )
    ways, cells = np.unique(pair, axis=1, return_inverse=True)
    cells = np.where(np.min(pair, axis=0) < 0, -1, cells.ravel()).astype(np.int32)
    return given._replace(cluster=cells, ways=np.maximum(ways, 0))


def _grouping(given: Problem, codes: Any) -> Grouping:
    count = codes.shape[-1] if isinstance(codes, jax.Array) else int(codes.max(initial=0)) + 1
    p = given.X.shape[-1] if given.X.ndim else 0
    return grouping(count, len(given.layout.columns(p)) if given.layout else p)


def _with_numbers(given: Problem, *names: str) -> Problem:
    return given._replace(
        **{
            name: as_numbers(name, value)
            for name in names
            if (value := getattr(given, name)) is not None or name == "y"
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
    if not isinstance(family, Family):
        raise ValueError(
            f"{type(family).__name__} has no dispersion to estimate. Give its scale a predictor of "
            "its own, with a tuple of designs, or use a robust cov such as 'HC3'."
        )
    vector = given.layout is not None and not family.has_matrix_dispersion
    if method == "ml" and (family.has_fixed_dispersion or vector or not family.has_density):
        raise ValueError(
            f"dispersion='ml' needs a density that depends on the dispersion, and "
            f"{type(family).__name__} has none. Use 'pearson'."
        )
    return method


def check_penalty(given: Problem) -> None:
    """Refuse a penalty that does not go with the family or the solver."""
    penalty, solver = given.penalty, given.solver
    if penalty is None:
        return
    penalty.check_family(given.family, given.link)
    name = type(penalty).__name__
    if not (solver.uses_hessian or (penalty.is_smooth and penalty.shrinks)):
        raise ValueError(f"{name} needs the solver Newton or IRLS.")
    if solver.reads_score and not penalty.is_smooth:
        raise ValueError(
            f"The optimum under {name} has no score of 0: choose another rule to stop."
        )


def _method(given: Problem) -> Method:
    if isinstance(family := given.family, Likelihood) and family.ancillary_columns() is not None:
        rows = family.likelihood(given.link, given.layout, np.float32)
        return FromSimpler() if rows.simpler() else given.method
    if (criterion := given.family.alpha_method) is None:
        return given.method
    for unsuited, reason in (
        (not given.method.has_likelihood, "in a GEE"),
        (given.dispersion is not None, "beside a dispersion"),
        (isinstance(given.link, NaturalLink), "under a link that depends on it"),
        (given.matrix_free, "without a Hessian"),
        (
            given.penalty and not given.penalty.is_smooth,
            "under an ElasticNet or another penalty with a kink",
        ),
    ):
        if unsuited:
            raise ValueError(f"A NegativeBinomial's alpha cannot be estimated {reason}: give it.")
    return ProfileAlpha(criterion)


def _cov(given: Problem) -> str | None:
    cov = given.cov
    if not (cov is None or (isinstance(cov, str) and cov in KINDS)):
        raise ValueError(f"cov must be one of {', '.join(KINDS)}, or None; got {cov!r}.")
    if cov in CLUSTERED and given.cluster is None:
        raise ValueError(f"cov={cov!r} needs cluster=, with an id for each row.")
    if given.cluster is None:
        observed = not (isinstance(given.family, Family) or given.family.defines("information"))
        return "observed" if observed and cov == "expected" else cov
    if cov not in ("expected", *CLUSTERED):
        raise ValueError(
            f"{_cluster_name(given)}= asks for a clustered covariance ({', '.join(CLUSTERED)}), "
            f"but cov is {cov!r}."
        )
    if given.ways is None:
        return "CR2" if cov == "expected" else cov
    if cov == "CR2":
        raise ValueError("CR2 is for one clustering. With two, use cov='cluster' or 'CR0'.")
    return "cluster" if cov == "expected" else cov


def resolve_link(family: object, link: object) -> AbstractLink:
    """The link that a name, an object or None stands for."""
    if not isinstance(family, AbstractFamily):
        advice = (
            f"Call it: {family.__name__}(...)." if isinstance(family, type) else f"Got {family!r}."
        )
        raise TypeError(
            f"family must be a jaxglm.Family, such as jaxglm.Poisson(), or a "
            f"jaxglm.Likelihood. {advice}"
        )
    if not isinstance(family, Family):
        if isinstance(family, Likelihood) and (linked := family.linked_family()) is not None:
            return resolve_link(linked, link)
        if not (link is None or (isinstance(link, AbstractLink) and is_identity_on_theta(link))):
            raise ValueError(f"{type(family).__name__} takes no link: its loss is written in η.")
        return LINKS["canonical"]
    link = family.default_link if link is None else link
    if isinstance(link, AbstractLink) and is_identity_on_theta(link):
        link = "canonical"
    if isinstance(link, str) and link in LINKS:
        link = type(family).named_link(family, link)  # a bound method of a module is slow to make
    if not family.has_log_partition and (link is None or isinstance(link, NaturalLink)):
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
    if one.family.has_scalar_parameters:
        fields = vars(one.family).items()
        scalars |= {f"family's {name}": value for name, value in fields if is_numeric(value)}
    if one.penalty is not None:
        one.penalty.check_shapes(p - sum((one.layout and one.layout.added) or ()))
    for name, value in scalars.items():
        if value is None or np.shape(value) != ():
            got = "None" if value is None else f"shape {np.shape(value)}"
            raise ValueError(f"{name} must be one number for a model; got {got}.")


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
