"""Problems padded to a few common shapes, so that they share compiled programs.

Compiling takes thousands of times as long as a small fit, so the less work there is, the more
coarsely its shape is rounded. The rows added have weight 0, and the columns added are zeros, which
are aliased. A shape depends on the call alone, so no result depends on what was compiled before.
"""

import math
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxglm.designs.matrix import first_ones
from jaxglm.estimation.problem import Problem
from jaxglm.inference.report import BY_BASIS, BY_COEFFICIENT, Estimates
from jaxglm.numerics.packing import Deferred
from jaxglm.numerics.sizes import aligned_zeros, rounded_up
from jaxglm.runtime.arguments import row_shapes
from jaxglm.runtime.axes import Batch

# The most cells, rows × columns × models, for each way to round.
_ONE_FIT, _TINY, _SMALL, _LARGE = 2**18, 2**19, 2**23, 2**26
_WIDEST = 32  # beyond this many columns, more cost too much


class Shape(NamedTuple):
    """What a problem is padded to."""

    rows: int
    columns: int
    filled: tuple[str, ...]
    """The row arguments that are added if absent, so that calls with and without them are alike."""


_DEFAULTS = {"weights": 1.0, "frequency": 1.0, "offset": 0.0}
_ALL = tuple(_DEFAULTS)


def rounded_rows(n: int) -> int:
    """n rounded up for one fit: by a factor of up to 4 while it is very fast, then 2, then 1.5."""
    if n <= 4096:
        return next(rows for rows in (256, 1024, 4096) if n <= rows)
    return rounded_up(n, 1 if n <= 2**15 else 2)


def fine_rows(n: int) -> int:
    """`rounded_rows`, but by no more than an eighth where the rows are many."""
    return rounded_rows(n) if n < 2**16 else rounded_up(n, 8)


def _predictors(problem: Problem) -> tuple[int, bool]:
    """How many there are, and whether columns may be added to their design."""
    layout = problem.layout
    several = layout is not None and bool(layout.widths)
    return layout.predictors if layout else 1, problem.p <= _WIDEST and not several


def fit_shape(problem: Problem, coarse: bool = False) -> Shape | None:
    """The shape for one fit, if it is small. A `coarse` one serves up to 4,096 × 16."""
    if problem.design or problem.kept_columns:
        return None
    (n, p), (m, widens) = problem.X.shape, _predictors(problem)
    rows, columns, room = rounded_rows(n), max(rounded_up(p), 8), _ONE_FIT * min(m, 4) // (m * m)
    wide = max(rows, 4096), max(columns, 16) if widens else p
    if coarse and wide[0] * wide[1] <= room:
        return Shape(*wide, _ALL)
    columns = columns if widens and rows * columns <= room else p
    return None if rows * columns > 8 * room else Shape(rows, columns, _ALL)


def cost(problem: Problem) -> int:
    """About how many times as long as a plain fit of the same shape it takes."""
    kinked = problem.penalty is not None and not problem.penalty.is_smooth
    return _predictors(problem)[0] ** 2 * 64 ** (problem.cov == "CR2") * 16**kinked


def fewest_models(problem: Problem) -> int:
    """How many small models take hardly longer than one, so that fewer may share their program."""
    n, p = problem.X.shape[-2:]
    return 1 << max((2**16 // (n * p * cost(problem))).bit_length() - 1, 0)


def batch_shape(one: Problem, models: int) -> Shape | None:
    """The shape for each of a batch's models, unless the batch is large.

    Weights alone add a sixth to the time of a fit that had none.
    """
    if one.design or one.kept_columns:
        return None
    (n, p), (_, widens) = one.X.shape, _predictors(one)
    coarse, fine = (max(rounded_up(p), 8), p + p % 2) if widens else (p, p)
    for most, shape in (
        (_TINY, Shape(64 if n <= 64 else rounded_rows(n), coarse, _ALL)),
        (_SMALL, Shape(max(rounded_up(n), 8), coarse, _ALL)),
        (_LARGE, Shape(rounded_up(n, 4), fine, ("frequency",))),
    ):
        if models * cost(one) * shape.rows * shape.columns <= most:
            return shape
    return None


def pad(value: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """An array with zeros after the end of each axis."""
    whole = (aligned_zeros if math.prod(shape) > 2**14 else np.zeros)(shape, dtype)
    whole[tuple(map(slice, np.shape(value)))] = value
    return whole


def padded_rows(array: np.ndarray | None) -> np.ndarray | None:
    """A small array with zeros after its last row."""
    if array is None or len(array) > 2**15:
        return array
    return pad(array, (rounded_rows(len(array)), *array.shape[1:]))


def padded_models(part: PyTree, each: tuple[int, ...]) -> PyTree:
    """An array, or a SciPy matrix in rows, with its last axes padded to the shape of a model."""
    if isinstance(part, np.ndarray):
        return pad(part, (*part.shape[: part.ndim - len(each)], *each), part.dtype)
    return type(part)((part.data, part.indices, part.indptr), (part.shape[0], *each))


class _Padded(Deferred):
    """An array with the models on its first axis, each of which is padded as it is read."""

    def __init__(self, array: np.ndarray | Deferred, each: tuple[int, ...]):
        self.array, self.shape, self.dtype = array, (len(array), *each), array.dtype

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        return padded_models(self.array[index], self.shape[1:])

    def as_stored(self, index: slice | np.ndarray) -> PyTree:
        array = self.array
        part = array.as_stored(index) if isinstance(array, Deferred) else array[index]
        return padded_models(part, self.shape[1:])


def padded(problem: Problem, shape: Shape | None, keep_columns: bool = False) -> Problem:
    """The problem in that shape. An array may have an axis of models."""
    if shape is None:
        return problem
    (n, p), penalty = problem.X.shape[-2:], problem.penalty
    rows, columns = shape.rows, p if keep_columns else shape.columns
    if penalty is not None and not keep_columns and _predictors(problem)[1]:
        intercept = first_ones(problem.X, problem.matrix.used_rows())
        if (penalty := penalty.for_columns(intercept, columns)) is None:
            penalty, columns = problem.penalty, p

    shapes = {name: (rows, *each) for name, each in row_shapes(problem).items()}
    size = len(problem.layout.columns(columns)) if problem.layout else columns
    changes = {}
    for name, each in (shapes | {"X": (rows, columns), "start": (size,)}).items():
        value, dtype = getattr(problem, name), np.int32 if name == "cluster" else float
        if value is None and name in shape.filled:
            changes[name] = np.zeros(each)
            changes[name][:n] = _DEFAULTS[name]
        elif value is not None and value.shape[-len(each) :] != each:
            own = value.ndim > len(each)
            changes[name] = _Padded(value, each) if own else pad(value, each, dtype)
    if (grouping := problem.grouping) is not None:
        changes["grouping"] = grouping._replace(size=(count := max(rounded_up(grouping.size), 16)))
        changes["ways"] = None if problem.ways is None else pad(problem.ways, (2, count), np.int32)
    return problem._replace(penalty=penalty, **changes)


def padded_batch(batch: Batch[Problem], shape: Shape | None) -> Batch[Problem]:
    """The batch with each model in that shape."""
    problem = batch.packed.unpack()
    # A penalty reads its intercept from X, and must be the same for every model once it has.
    same = problem.penalty is None or batch.shares("weights", "frequency", *basis_inputs(problem))
    return batch.holding(padded(problem, shape, keep_columns=not same))


def basis_inputs(problem: Problem) -> tuple[str, str]:
    """The arguments on which a basis depends, besides the rows that are in use."""
    field = None if problem.penalty is None else problem.penalty.basis_field()
    return "X", "penalty" if field is None else f"penalty.{field}"


def padded_estimates(estimates: Estimates, columns: int) -> Estimates:
    """One predictor's coefficients and statistics, for a design with more columns of zeros."""
    vectors = {name: getattr(estimates, name) for name in BY_COEFFICIENT}
    vectors = {name: pad(a, (*a.shape[:-1], columns), a.dtype) for name, a in vectors.items()}
    return estimates._replace(**vectors, **dict.fromkeys(BY_BASIS))


def trimmed(estimates: Estimates, problem: Problem) -> Estimates:
    """The estimates of a model or of a batch, without those of the added columns."""
    size = len(problem.coefficient_columns)
    kept = {name: getattr(estimates, name)[..., :size] for name in BY_COEFFICIENT}
    if estimates.basis is not None:
        k = estimates.basis.shape[-1] * size // estimates.basis.shape[-2]
        kept["basis"] = estimates.basis[..., :size, :k]
        for name in ("cov", "cov_slope"):
            square = getattr(estimates, name)
            kept[name] = None if square is None else square[..., :k, :k]
    kept["undetermined"] = estimates.undetermined._make(
        None if a is None else a[..., :size] for a in estimates.undetermined
    )
    if (clusters := estimates.satterthwaite) is not None and problem.grouping is not None:
        kept["satterthwaite"] = clusters.first(problem.grouping.size, size)
    return estimates._replace(**kept)
