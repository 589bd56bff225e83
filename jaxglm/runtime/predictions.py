"""New rows for a fit's predictions: checked, read in blocks, and padded to share programs."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array, PyTree

from jaxglm.inference.predictions import Predictor
from jaxglm.numerics.compiling import filter_jit
from jaxglm.numerics.precision import holds_jax, numpy_in_numpy_out, over_axes
from jaxglm.runtime.arrays import as_numbers
from jaxglm.runtime.layouts import designs_of, holds_designs, joined
from jaxglm.runtime.padding import padded_rows
from jaxglm.runtime.sources import Source, codes_of, is_sliceable

_BLOCK = 2**22  # elements of an X on disk that are read at a time


def predict_rows(
    method: Callable[..., Array], predictor: Predictor, X: PyTree, offset: PyTree, *more: PyTree
) -> PyTree:
    """A method of `Predictor` with a value for each row, at the X and offset that a user gave."""
    rows_are_free = predictor.coef.ndim == 1 and not any(map(np.ndim, more))
    if is_sliceable(X):
        source, step = Source("X", X), max(_BLOCK // max(X.shape[-1], 1), 1)
        if _suits_codes(source, predictor) and not more and not holds_jax((predictor, offset)):
            offset = _checked(predictor, source, offset)[1]
            return predict(method, predictor.for_means(), codes_of(source.array), offset)
        if rows_are_free and source.ndim == 2 and len(source) > step:
            spans = (slice(k, k + step) for k in range(0, len(source), step))
            blocks = ((source[s], None if offset is None else offset[s]) for s in spans)
            return np.concatenate([predict_rows(method, predictor, *b, *more) for b in blocks])
        X = np.asarray(source)
    X, offset = _checked(predictor, X, offset)
    if not rows_are_free or holds_jax((predictor, X, offset, more)):
        return predict(method, predictor, X, offset, *more)
    return predict(method, predictor, padded_rows(X), padded_rows(offset), *more)[: len(X)]


@numpy_in_numpy_out
@filter_jit
def ancillary_parameters(predictor: Predictor) -> dict[str, tuple[Array, Array]]:
    """`Predictor.ancillary` for each model."""
    return over_axes(Predictor.ancillary, predictor.coef.ndim - 1)(predictor)


def _suits_codes(X: Source, predictor: Predictor) -> bool:
    return X.sparse and X.ndim == 2 and predictor.layout is None and 4 * X.widest_row <= X.shape[1]


def _checked(
    predictor: Predictor, X: PyTree, offset: PyTree
) -> tuple[np.ndarray, np.ndarray | None]:
    (*models, p), layout = predictor.coef.shape, predictor.layout
    if layout is not None and layout.widths:
        wanted = layout.given_widths
        X = designs_of(X, len(wanted)) if layout.added else X
        X, widths = joined(X) if holds_designs(X) else (X, None)
        if widths != wanted and layout.added and len(wanted) == 1:
            raise ValueError(f"X must have {wanted[0]} columns; got shape {np.shape(X)}.")
        if widths != wanted:
            raise ValueError(f"X must be a tuple of designs with {wanted} columns.")
        X = layout.with_added(X, 1)
    elif layout is not None:
        p //= layout.predictors
    X, each = as_numbers("X", X), layout.predictor if layout and not layout.added else ()
    if X.ndim < 2 or X.shape[-1] != p or list(X.shape[:-2]) not in ([], models):
        either = f" or {(*models, 'rows', p)}" if models else ""
        raise ValueError(
            f"X must have shape ('rows', {p}){either}; got {X.shape}.".replace("'", "")
        )
    if offset is not None:
        offset, n = as_numbers("offset", offset), X.shape[-2]
        if offset.shape not in ((n, *each), (*models, n, *each)):
            raise ValueError(
                f"offset must have shape {(n, *each)}, for each of X's {n} rows; "
                f"got shape {offset.shape}."
            )
    return X, layout.offsets(offset) if layout else offset


@numpy_in_numpy_out
@filter_jit
def predict(
    method: Callable[..., PyTree],
    predictor: Predictor,
    X: Array,
    offset: Array | None,
    *more: object,
) -> PyTree:
    """A method of `Predictor` for each model. X and the offset are shared or each model's own."""
    shared_rank = 1 + (len(predictor.layout.predictor) if predictor.layout else 0)
    own_offset = offset is not None and offset.ndim > shared_rank
    axes = (0, 0 if X.ndim > 2 else None, 0 if own_offset else None)
    each = over_axes(lambda *given: method(*given, *more), predictor.coef.ndim - 1, axes)
    return each(predictor, X, offset)
