"""One response's lasso at any strengths: the descent, its check, and the statistics.

The check shares nothing with the descent but the products. With the penalised part of η as an
offset, the ordinary fit of the unpenalised columns certifies those, and gives the status and the
statistics: only they can separate. The optimality conditions then certify the other coefficients.

Callers hold BLAS to one thread. Its waiting threads would take the cores from XLA's between calls,
so the large products are divided by rows instead.
"""

from collections.abc import Callable
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, PyTree

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.estimability import Undetermined
from jaxglm.inference.fitting import careful_fit
from jaxglm.inference.report import Estimates
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import fused_sum
from jaxglm.runtime.active_sets.choice import NeedsAllColumns, is_affordable
from jaxglm.runtime.active_sets.columns import (
    Columns,
    HostModelMatrix,
    dense,
    transposed_product,
    weighted_squares,
)
from jaxglm.runtime.active_sets.descent import Descent, Point, Terms
from jaxglm.runtime.active_sets.norms import GroupNorm, Norm
from jaxglm.runtime.arguments import cast
from jaxglm.runtime.arrays import Origin, Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.driver import PlacedBatch, run_one
from jaxglm.runtime.failures import RowError, find_faults, raise_first
from jaxglm.runtime.kernels import fit_alone
from jaxglm.runtime.padding import Shape, fine_rows, pad, padded
from jaxglm.runtime.passes import raise_if_shared
from jaxglm.runtime.progress import progress_bar
from jaxglm.runtime.threads import Result, blas_limit, in_parts

_HOST = Placement(Origin.HOST, np.dtype(float))
_TOLERANCE, _OPTIMAL = 1e-8, 1e-6  # in η: the last step, and the step in one coefficient alone
_TALL, _BLOCK = 2**21, 16
_UNSETTLED = Status.BOUNDARY, Status.NOT_CONVERGED


@partial(host_jit, static_argnums=2)
def _terms(packed: Packed[Problem], linear: Array, expected: bool) -> tuple[Array, ...]:
    model = Model.of(problem := packed.unpack())
    (m, n), unit = linear.shape, model.domain.null.unit
    eta = model.predictors(linear.reshape(*problem.predictor_shape, n))
    loss, score, w = model.terms(eta, expected)
    if not (expected or model.likelihood.is_canonical):
        # Steps take the observed curvature, as far as it is sure to be positive.
        positive = model.terms(eta, jnp.array(True)).curvature
        w = positive if eta.ndim > 1 else jnp.maximum(w, positive / 100)
    w = w.reshape(m, m, n)
    mass = jnp.mean(jnp.diagonal(jnp.sum(w, axis=2)) * unit**2)
    return fused_sum(loss), score.reshape(m, n), w, mass


@host_jit
def _total_weight(packed: Packed[Problem]) -> Array:
    return jnp.sum(Model.of(packed.unpack()).data.weight)


def _each(fn: Callable[[int], Result], count: int, work: int) -> list[Result]:
    parts = in_parts(lambda part: list(map(fn, range(count)[part])), count, work)
    return [result for part in parts for result in part]


class Lasso:
    """One response, under a penalty whose strength is left open."""

    def __init__(self, problem: Problem, columns: Columns):
        assert problem.penalty is not None
        self.problem, self.columns, (n, p) = problem, columns, columns.X.shape
        matrix = HostModelMatrix(columns.X, problem.weights, problem.frequency, None)
        self.used = np.asarray(matrix.used_rows())
        with np.errstate(all="ignore"):
            self.l1, self.l2, self.least = problem.penalty.lasso_weights(matrix)
        self.m = problem.layout.predictors if problem.layout else 1
        self.groups = problem.penalty.lasso_groups()
        symmetric = problem.has_logits and self.groups is None
        self.loadings = np.c_[-np.ones((self.m, int(symmetric))), np.eye(self.m)]
        self.unpenalised = np.flatnonzero(self.l1 == 0)
        self.U = np.zeros((n, max(len(self.unpenalised), 1)))
        self.U[:, : len(self.unpenalised)] = dense(columns.X[:, self.unpenalised])
        # A model that uses a row which is not finite is invalid.
        narrow = problem._replace(
            X=np.where(columns.bad_rows[:, None], np.nan, self.U),
            penalty=None,
            cov=None,
            cluster=None,
            grouping=None,
            start=np.zeros(self.U.shape[1] * self.m),
        )
        shape = Shape(fine_rows(n), self.U.shape[1], ("weights", "frequency", "offset"))
        self.narrow = jax.device_put(cast(padded(narrow, shape), _HOST))
        self.block = _BLOCK if n * p >= _TALL and n >= 10 * p * self.m else 1
        self._rows = shape.rows
        self.null = self._refit(self.narrow)

    @staticmethod
    def _refit(narrow: Packed[Problem]) -> Estimates:
        estimates = run_one(fit_alone, narrow, _HOST, None)
        settled = estimates.status != Status.NOT_CONVERGED
        return estimates if settled else run_one(careful_fit, narrow, _HOST)

    def raise_if_invalid(self) -> None:
        if np.any(bad := self.columns.bad_rows & self.used):
            row = int(np.argmax(bad))
            error = RowError(
                f"X must be finite, but row {row} is not. A weight of 0 removes a row."
            )
            error.row = row
            raise error
        if self.null.status == Status.INVALID:
            raise_first(self.problem, _HOST.dtype, find_faults(self.narrow))

    def _terms(self, linear: np.ndarray, expected: bool = False) -> Terms:
        n, score = linear.shape[-1], np.empty_like(linear)

        def one(k: int) -> tuple[np.ndarray, ...]:
            terms = _terms(self.narrow, pad(linear[k], (self.m, self._rows)), expected)
            loss, own, w, mass = map(np.asarray, terms)
            score[k] = own[:, :n]
            return loss, w[..., :n], mass

        loss, curvature, mass = zip(*_each(one, len(linear), 8 * linear.size), strict=True)
        return Terms(loss, score, curvature, mass)

    @property
    def _real(self) -> PyTree:
        """Which unpenalised columns are not aliased."""
        return ~np.asarray(self.null.aliased).reshape(-1, self.m).all(axis=1)

    @cached_property
    def _residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """An orthonormal basis of the unpenalised columns on the rows in use, and the norm of what
        it leaves of each column; 0 where that is rounding error."""
        X, used = self.columns.X, self.used
        Q = np.linalg.qr(self.U[:, self._real] * used[:, None])[0]
        squares = self.columns.squares if used.all() else weighted_squares(X, used * 1.0)
        left = squares - np.sum((Q.T @ X) ** 2, axis=0)
        for j in np.flatnonzero((left < 1e-8 * squares) & (self.l1 > 0)):
            column = np.ravel(dense(X[:, [j]])) * used
            left[j] = np.sum((column - Q @ (Q.T @ column)) ** 2)
        return Q, np.sqrt(np.where((left > 1e-22 * squares) & (self.l1 > 0), left, 0))

    def _spread(self, narrow: PyTree, others: PyTree = 0.0) -> PyTree:
        """A flat value for each of the user's coefficients, from the unpenalised columns' own."""
        whole = np.empty((len(self.l1), self.m), narrow.dtype)
        whole[:] = others
        whole[self.unpenalised] = narrow.reshape(-1, self.m)[: len(self.unpenalised)]
        return whole.ravel()

    def _by_class(self, user: np.ndarray) -> np.ndarray:
        """The user's coefficients as the descent's, which for logits has class 0 too."""
        extra = self.loadings.shape[1] - self.m
        return np.pad(user.reshape(-1, self.m), ((0, 0), (extra, 0))).ravel()

    @cached_property
    def descent(self) -> Descent:
        classes, total = self.loadings.shape[1], float(_total_weight(self.narrow))
        l1, l2 = (np.repeat(total * a, classes) for a in (self.l1, self.l2))
        free = self._by_class(self._spread(~self.null.aliased, False))
        free |= np.repeat(self._residuals[1] > 0, classes)
        norm = Norm(l1) if self.groups is None else GroupNorm(l1, self.groups.repeat(classes))
        return Descent(self._centred[0], self.loadings, self._terms, self.block, norm, l2, free)

    @cached_property
    def _centred(self) -> tuple[PyTree, np.ndarray]:
        """X less the penalised columns' regressions on the others, and their coefficients. It is
        X itself unless that would lose digits, as it does for columns far from 0."""
        (Q, norms), X = self._residuals, self.columns.X
        C = np.zeros((len(self.unpenalised), X.shape[1]))
        lossy = (norms > 0) & (self.columns.squares > 30 * norms**2)
        if scipy.sparse.issparse(X) or not (lossy.any() and Q.size):
            return X, C
        U = self.U[:, real := self._real]
        C[real] = np.linalg.solve(Q.T @ U, (Q.T @ X) * (norms > 0))
        return X - U @ C[real], C

    @property
    def _start(self) -> np.ndarray:
        return self._by_class(self._spread(self.null.coef))

    def largest_strength(self) -> float:
        """λ_max; or 1, if there is none."""
        if self.null.status != Status.CONVERGED:
            return 1.0
        descent, classes = self.descent, self.loadings.shape[1]
        penalised = descent.free & (descent.l1 > 0)
        ratios = np.repeat(np.maximum(self.least / np.where(self.l1 > 0, self.l1, 1), 1), classes)
        gradient = descent.norm.sizes(descent.gradients(self._start[None])[0][0] * descent.free)
        return (
            np.max(gradient[penalised] / (descent.l1 * ratios)[penalised], initial=0) * (1 + 1e-6)
            or 1.0
        )

    def points(self, strengths: np.ndarray, tolerance: float, df: bool) -> list[Point]:
        """The descent's, in the order of the strengths."""
        self._give_up_unless(self.null.status not in _UNSETTLED)
        if self.null.status >= Status.NOT_CONVERGED:
            return [Point(np.nan_to_num(self._start), 0.0, 0, False)] * len(strengths)
        falling, order = np.unique(-strengths, return_inverse=True)
        with np.errstate(all="ignore"):
            points = list(self.descent.along(-falling, self._start, tolerance, df))
        self._give_up_unless(all(point.converged for point in points))
        return [points[k] for k in order]

    def _give_up_unless(self, settled: bool) -> None:
        if not settled and is_affordable(self.problem):
            raise NeedsAllColumns

    def estimates(self, strengths: np.ndarray) -> list[Estimates]:
        """The certified fit at each strength."""
        points, fits = self.points(strengths, _TOLERANCE, True), []
        for first in range(0, len(points), _BLOCK):
            block = slice(first, first + _BLOCK)
            fits += self._checked(points[block], strengths[block])
        return fits

    def _checked(self, points: list[Point], strengths: np.ndarray) -> list[Estimates]:
        if self.null.status >= Status.NOT_CONVERGED:
            return [self._whole(self.null, point, False) for point in points]
        descent, narrow = self.descent, self.narrow.unpack()
        coef = np.array([point.coef for point in points])
        linear, k = descent.linear(coef * (descent.l1 > 0)), len(self.unpenalised)

        def refit(index: int) -> Estimates:
            offset = pad(linear[index], (self.m, self._rows)).T.reshape(np.shape(narrow.offset))
            start = pad(self._user(coef[index])[self.unpenalised], (max(k, 1), self.m)).ravel()
            own = narrow._replace(offset=offset + np.asarray(narrow.offset), start=start)
            fit = self._refit(Packed.of(own))
            linear[index] += np.dot(fit.coef.reshape(-1, self.m).T, self.U.T)
            return fit

        refits = _each(refit, len(points), 32 * linear.size)
        self._give_up_unless(all(fit.status not in _UNSETTLED for fit in refits))
        optimal = self._meets_conditions(coef, strengths, self._terms(linear))
        return list(map(self._whole, refits, points, optimal))

    def _meets_conditions(self, coef: np.ndarray, strengths: np.ndarray, at: Terms) -> np.ndarray:
        """Whether each penalised coefficient's gradient is a subgradient of the penalty."""
        descent, (Q, norms) = self.descent, self._residuals
        # A column's part along the unpenalised ones would only magnify their rounding.
        score = at.score.reshape(-1, len(Q))
        score -= np.dot(score @ Q, Q.T)
        gradient = transposed_product(descent.X, self.loadings, at.score)
        l1, l2 = (strengths[:, None] * a for a in (descent.l1, descent.l2))
        norm = descent.norm
        gaps = norm.sizes(descent.free * (gradient + l2 * coef + l1 * norm.directions(coef)))
        gaps -= l1 * (norm.sizes(coef) == 0)
        curvature = (
            np.array([np.einsum("aan->", w) for w in at.curvature]) / self.m / self.used.sum()
        )
        sizes = np.sqrt(np.abs(at.mass * curvature))[:, None] * np.repeat(
            norms, self.loadings.shape[1]
        )
        sizes = norm.sizes(sizes)
        checked = descent.free & (descent.l1 > 0)
        return np.all(
            (gaps <= np.minimum(_OPTIMAL * sizes, 1e-2 * l1) + 1e-9 * l1)[:, checked], axis=1
        )

    def _user(self, coef: np.ndarray) -> np.ndarray:
        return coef.reshape(len(self.l1), -1) @ self.loadings.T

    def _whole(self, narrow: Estimates, point: Point, optimal: bool) -> Estimates:
        """The estimates in all the columns, from those of the unpenalised ones."""
        valid, status = narrow.status != Status.INVALID, narrow.status
        if not (optimal and point.converged):
            status = max(status, np.int32(Status.NOT_CONVERGED))
        coef = self._spread(narrow.coef, self._user(point.coef)).reshape(-1, self.m)
        if self.null.status < Status.NOT_CONVERGED:
            coef[self.unpenalised] -= self._centred[1] @ coef
        coef = coef.ravel() * (1 if valid else np.nan)
        df, dispersion = narrow.df_dispersion - point.df, narrow.dispersion
        if isinstance(self.problem.dispersion, str) and self.problem.dispersion != "ml":
            dispersion = dispersion * narrow.df_dispersion / df if df > 0 else np.float64("nan")
        aliasing, separation, scale, _ = narrow.undetermined
        sizes = np.sqrt(self.columns.squares / len(self.used))
        others = np.outer(
            1 / np.where(sizes > 0, sizes, 1), scale[: self.m] * (np.abs(self.U[:, 0]).max() or 1)
        )
        directions: PyTree = np.array([list(map(self._spread, a)) for a in (aliasing, separation)])
        undetermined = Undetermined(directions[0], directions[1], self._spread(scale, others))
        # No coefficient has a standard error, which one direction of unknown variance says.
        errors = (
            (np.full((1, 1), np.nan), np.ones((len(coef), 1))) if self.problem.cov else (None,) * 2
        )
        return narrow._replace(
            coef=coef,
            cov=errors[0],
            basis=errors[1],
            stderr=np.full_like(coef, np.nan),
            dispersion=dispersion,
            aic=narrow.aic + 2 * point.df,
            df_model=narrow.df_model + point.df,
            df_resid=narrow.df_resid - point.df,
            df_dispersion=df,
            aliased=self._spread(narrow.aliased, valid and self._residuals[1][:, None] == 0),
            diverging=self._spread(narrow.diverging, False),
            iterations=np.int32(point.iterations),
            status=status,
            undetermined=undetermined,
        )


@blas_limit(1)
def fit_lasso(problem: Problem) -> Estimates:
    """One fit, at its penalty's own strength. It raises for invalid values."""
    lasso = Lasso(problem, Columns.of(problem.X))
    lasso.raise_if_invalid()
    return lasso.estimates(np.array([_strength(problem)]))[0]


@blas_limit(1)
def fit_many_lassos(batch: Batch[Problem], progress: bool | None) -> Estimates:
    """The same for each model of a batch that shares X."""
    columns, fits = Columns.of(batch.packed.unpack().X), []
    with progress_bar(batch.size, "fit", progress, _HOST) as bar:
        for model in range(batch.size):
            problem = batch.take(model).unpack()
            fits += Lasso(problem, columns).estimates(np.array([_strength(problem)]))
            bar.update()
    if all(fit.status == Status.INVALID for fit in fits):
        raise_if_shared(PlacedBatch(batch.in_memory(), _HOST))
    return stacked(fits)


def _strength(problem: Problem) -> float:
    return float(vars(problem.penalty)["strength"])


def stacked(results: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
