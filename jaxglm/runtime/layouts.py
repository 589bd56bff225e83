"""Whether a call is for a vector family, and if so the shapes of its rows."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxglm.designs.layout import Layout
from jaxglm.estimation.problem import Problem
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.base import Family
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink
from jaxglm.families.ranks import Shape, has_scalar_response, shape_of, takes_vectors
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Deferred
from jaxglm.numerics.precision import holds_tracer, namespace
from jaxglm.runtime.arrays import as_numbers

_MOST_CLASSES = 1000  # that labels may imply; more are ids, or a mistake


def holds_designs(X: Any) -> bool:
    """Whether X is a tuple of matrices."""
    return isinstance(X, tuple) and len(X) > 0 and np.ndim(X[0]) >= 2


def joined(X: Any) -> tuple[Any, Shape]:
    """A tuple of designs side by side, and their widths."""
    designs = [as_numbers("X", design) for design in X]
    if len({design.shape[-2:-1] for design in designs}) > 1:
        raise ValueError(f"X's designs must have the same rows; got {[d.shape for d in designs]}.")
    xp = jnp if any(isinstance(design, jax.Array) for design in designs) else np
    leading = np.broadcast_shapes(*(design.shape[:-1] for design in designs))
    X = xp.concatenate([xp.broadcast_to(d, (*leading, d.shape[-1])) for d in designs], axis=-1)
    return X, tuple(design.shape[-1] for design in designs)


def with_layout(given: Problem, in_axes: Mapping[str, Any] | None) -> Problem:
    """`given`, whose y is numbers, with its layout and one X. `in_axes` is None for one model."""
    X: Any = given.X
    given = given if holds_designs(X) or given.design else given._replace(X=as_numbers("X", X))
    rows = np.shape(X[0] if holds_designs(X) else given.X)[-2:-1]
    response = _response(given.family, given.y.shape, rows, in_axes)
    if given.family.response_type in ("class", "ordered"):
        count = _classes(given.family.class_count(), given, response or ())
        given = given._replace(family=given.family.with_classes(count))
    if isinstance(given.family, Likelihood):
        assert response is not None
        if (added := given.family.ancillary_columns()) is not None:
            return _with_added_columns(given, response, added)
        X, widths = joined(X) if holds_designs(X) else (given.X, None)
        if not (m := len(widths or given.family.predictor_names or ())):
            return given._replace(layout=Layout(response, 1, ()) if response else None)
        layout = Layout(response, m, (m,), widths)
        return given._replace(X=X, layout=layout, start=_start(given.start, layout))
    if response is None:
        if holds_designs(X) and in_axes is None:
            raise ValueError(
                f"X is a tuple of designs, but {type(given.family).__name__} has one predictor."
            )
        return given
    family = given.family
    assert isinstance(family, Family)
    k = _statistics(family, response)
    if not holds_designs(X):
        layout = Layout(response, k, predictor_shape(given.link, k))
        return given._replace(family=family, layout=layout, start=_start(given.start, layout))

    X, widths = joined(X)
    fits = [s for s in [(len(widths),), ()][: 1 + (len(widths) == 1)] if _maps(given.link, s, k)]
    if not fits or (len(widths) < k and fits[0] and not _reads_all(given.link, len(widths), k)):
        raise ValueError(
            f"X has {len(widths)} designs, but the link does not take that many predictors. "
            f"{type(family).__name__} has {k} statistics."
        )
    layout = Layout(response, k, fits[0], widths)
    return given._replace(X=X, family=family, layout=layout, start=_start(given.start, layout))


def designs_of(X: Any, count: int) -> tuple[Any, ...]:
    """A tuple of designs as it is, and one design for each of `count` predictors."""
    return X if holds_designs(X) else (np.asarray(X) if isinstance(X, Deferred) else X,) * count


def _with_added_columns(given: Problem, response: Shape, added: tuple[int, int]) -> Problem:
    family, (before, after) = given.family, added
    count = len(family.predictor_names or [0])
    X, (first, *others) = joined(designs_of(given.X, count))
    if len(others) + 1 != count or X.ndim < 2:
        raise ValueError(
            f"{type(family).__name__} takes {count} design(s) of shape (rows, columns) as X; got "
            f"{len(others) + 1}, which together have shape {X.shape}."
        )
    widths = (before + first, *others, *[1] * after)
    layout = Layout(response, len(widths), (len(widths),), widths, added)
    offset: Any = given.offset
    if offset is not None:
        offset = np.asarray(offset) if isinstance(offset, Deferred) else offset
        if X.shape[-2] not in offset.shape[-2:]:
            raise ValueError(f"offset must have a value for each row of X; got {offset.shape}.")
    if (start := _start(given.start, layout)) is not None:
        start = layout.with_added(start, 1).astype(float)
    X, offset = layout.with_added(X, 1), layout.offsets(offset)
    return given._replace(X=X, layout=layout, offset=offset, start=start)


def _start(start: Any, layout: Layout) -> Any:
    if start is None:
        return None
    if (
        len(layout.given_widths) > bool(layout.added)
        and layout.widths
        and isinstance(start, tuple | list)
        and np.ndim(start[0])
    ):
        return layout.flat([as_numbers("start", part) for part in start])
    start = as_numbers("start", start)
    if not layout.widths and layout.predictor:
        if start.ndim < 2 or start.shape[-1:] != layout.predictor:
            want = f"(columns, {layout.predictors})"
            raise ValueError(f"start must have shape {want}, as coef does; got {start.shape}.")
        return layout.flat(start)
    return start


def _response(
    family: AbstractFamily, shape: Shape, rows: Shape, in_axes: Mapping[str, Any] | None
) -> Shape | None:
    """The shape of one row's y; None for a family of one statistic."""
    axis = ... if in_axes is None else in_axes.get("y", ...)
    if isinstance(axis, int) and -len(shape) <= axis < len(shape):
        shape = tuple(np.delete(shape, axis).tolist())
    # Whether the last axis runs within a row. Only a batch leaves that open.
    within: bool | None = len(shape) > 1
    if in_axes is not None and axis is ... and len(shape) == 2 and shape[1:] == rows:
        within = None if shape[:1] == rows else False

    if family.response_type == "class" or not isinstance(family, Family):
        if (
            within is None
            and family.response_type == "class"
            and family.class_count() in (None, shape[1])
        ):
            raise ValueError(
                f"y has shape {shape}, which could be each model's labels or shared counts. Say "
                "which, with in_axes={'y': 0} or in_axes={'y': None}."
            )
        vector = family.response_type == "class" or (
            within and family.takes_vector_response(shape[-1])
        )
        return shape[-1:] if within and vector else ()
    vector = takes_vectors(family, shape[-1] if len(shape) > 1 else None)
    if not (vector or (vector is None and within)):
        return None
    if has_scalar_response(family):
        return ()
    if len(shape) < 2:
        raise ValueError(f"y must have shape (rows, k) for {type(family).__name__}; got {shape}.")
    return shape[-1:]


def _largest_label(labels: PyTree, factors: list[PyTree]) -> PyTree:
    usable = (xp := namespace(labels)).isfinite(labels)
    for factor in factors:
        usable &= factor != 0
    return xp.max(labels, initial=1, where=usable)


_largest_label_there = jit(_largest_label)


def _classes(count: int | None, given: Problem, response: Shape) -> int:
    if response:
        if response[0] < 2 or count not in (None, response[0]):
            raise ValueError(
                f"y must be labels, or have a column of counts for each of "
                f"{count or 'at least 2'} classes; it has {response[0]}."
            )
        return response[0]
    if count is not None:
        return count
    if holds_tracer(labels := given.y):
        raise ValueError("Traced labels do not tell how many classes there are: give num_classes.")
    factors = [
        factor if isinstance(factor, jax.Array) else np.asarray(factor)
        for factor in (given.weights, given.frequency)
        if factor is not None
        and factor.shape in (labels.shape, labels.shape[-1:])
        and not holds_tracer(factor)
    ]
    if isinstance(labels, jax.Array):
        with jax.core.eval_context():
            most = jax.device_get(_largest_label_there(labels, jax.device_put(factors)))
    else:
        most = _largest_label(np.asarray(labels), list(map(np.asarray, factors)))
    if most >= _MOST_CLASSES:
        raise ValueError(
            f"y has the label {most:g}, which implies as many classes. Number the classes from 0; "
            "if there are that many, give num_classes."
        )
    return int(most) + 1


def _statistics(family: Family, response: Shape) -> int:
    name, shape = type(family).__name__, shape_of(family.statistic, response)
    if shape is None or len(shape) != 1:
        raise ValueError(
            f"The statistic of {name} must map one y, of shape {response}, to a vector; "
            + ("it cannot take one." if shape is None else f"it gave shape {shape}.")
        )
    if (result := shape_of(family.log_partition, shape)) != ():
        raise ValueError(
            f"The log_partition of {name} must map a vector of {shape[0]} to one number; "
            + ("it cannot take one." if result is None else f"it gave shape {result}.")
        )
    return shape[0]


def _maps(link: AbstractLink, shape: Shape, k: int) -> bool:
    return shape == (k,) if link.is_self_contained else shape_of(link, shape) == (k,)


def _reads_all(link: AbstractLink, m: int, k: int) -> bool:
    """Whether m predictors are all that a link reads. JAX would clamp an index beyond them."""
    return not _maps(link, (k,), k) or _predictors_read(link, k) <= m


def _predictors_read(link: AbstractLink, size: int) -> int:
    """One more than the last element of η that a link reads: a NaN there reaches its result."""
    with jax.core.eval_context():
        eta = np.linspace(0.3, 0.7, size, dtype=np.float32)
        traced = jax.make_jaxpr(lambda eta: jnp.asarray(link(eta)))(eta)
        consts = [
            np.ones(c.shape, c.dtype) if isinstance(c, jax.core.Tracer) else c
            for c in traced.consts
        ]
        for last in range(size, 0, -1):
            probe = jnp.asarray(np.where(np.arange(size) == last - 1, np.float32("nan"), eta))
            pair = [
                jax.core.eval_jaxpr(traced.jaxpr, consts, e)[0] for e in (jnp.array(eta), probe)
            ]
            if not np.array_equal(*pair, equal_nan=True):
                return last
    return size


def predictor_shape(link: AbstractLink, k: int) -> Shape:
    """The shape of η where the predictors share a design: as many as the link reads, up to k."""
    if link.is_self_contained:
        return (k,)
    if _maps(link, (k,), k):
        read = _predictors_read(link, k)
        return (read,) if _maps(link, (read,), k) else (k,)
    for shape in [(), *((m,) for m in range(k - 1, 0, -1))]:
        if _maps(link, shape, k):
            return shape
    raise ValueError(
        f"link must map a number, or a vector of at most {k}, to a vector of {k}: one value for "
        "each of the family's statistics."
    )
