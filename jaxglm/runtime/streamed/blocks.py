"""The host's side of a streamed design: products with X, a block of rows at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import numpy as np
import scipy.sparse

from jaxglm.designs.coded import Codes
from jaxglm.numerics.precision import in_this_context
from jaxglm.runtime.arrays import as_numpy
from jaxglm.runtime.sources import Source, codes_of

_CACHED, _READ = 2**18, 2**22  # elements in a block for arithmetic, and in one that is read
Blocks = Iterator[tuple[slice, Any]]


class RowBlocks:
    """X, in memory, on disk or sparse. Rows that are not `used` count as zeros.

    The products are called from compiled code, which an exception cannot pass through. The first
    is kept, and NaN from then on brings the solver to a stop.
    """

    def __init__(self, X: np.ndarray | Source, used: np.ndarray, threads: int):
        self.X, self.used, self.threads, (self.n, self.p) = X, used, threads, X.shape
        self.sparse = isinstance(X, Source) and X.sparse
        self.typical = False
        """Whether a sample of X's rows is like the whole, and of moderate size."""
        self._errors: list[BaseException] = []  # shared with the views
        self._steps, self._last = 0, None
        self._changed, self._change = np.zeros(0, int), None

    def view(self, used: np.ndarray | None = None, M: np.ndarray | None = None) -> "RowBlocks":
        """X M on the rows that are `used`, for an M that is the identity in most columns."""
        view = RowBlocks(self.X, self.used if used is None else used, self.threads)
        view._errors = self._errors
        if M is not None:
            view._changed = np.flatnonzero(np.any(np.eye(self.p) != M, axis=0))
            view._change = scipy.sparse.csr_array(M) if self.sparse else M[:, view._changed]
        return view

    def blocks(self, cells: int = _READ, span: range | None = None, dense: int = 0) -> Blocks:
        """Blocks of about `cells` elements, counting `dense` columns that are made from each."""
        X: Any = self.X
        stored = max(X.array.nnz // self.n, 1) + len(self._changed) if self.sparse else self.p
        width = max(stored, dense)
        read = max((_READ if isinstance(X, Source) else cells) // width, self.p)
        step = read if self.sparse else max(cells // width, self.p)
        span = range(self.n) if span is None else span
        for first in span[::read]:
            if self._errors:
                raise self._errors[0]
            end = min(first + read, span.stop)
            part = X.stored(first, end) if isinstance(X, Source) else X[first:end]
            for start in range(first, end, step):
                rows = slice(start, min(start + step, end))
                block = (
                    part if self.sparse else part[start - first : start - first + step]
                ).astype(float, copy=False)
                block = block if self.used[rows].all() else self._zeroed(block, self.used[rows])
                yield rows, self._changed_columns(block) if len(self._changed) else block

    def codes(self) -> Codes:
        """The whole of a sparse X."""
        blocks = [block for _, block in self.blocks()]
        return codes_of(scipy.sparse.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0])

    def _changed_columns(self, block: Any) -> Any:
        if self.sparse:
            return block @ self._change
        block = block.copy()
        block[:, self._changed] = block @ self._change
        return block

    @contextmanager
    def _pool(self) -> Iterator[ThreadPoolExecutor]:
        """Threads that stop at their next block if whoever waits for them raises."""
        with ThreadPoolExecutor(self.threads, "jaxglm") as pool:
            try:
                yield pool
            except BaseException as error:
                self._errors.append(error)
                raise

    def run(self, program: Callable[..., Any], *args: Any) -> Any:
        """The results, as NumPy, of a program that asks this design or its views for products."""
        # A thread inside a compiled program does not hear Ctrl-C, so this one only waits.
        with self._pool() as pool:
            result = pool.submit(in_this_context(lambda: as_numpy(program(*args)))).result()
        if self._errors:
            raise self._errors[0]
        return result

    def _in_parts(self, fn: Callable[[Blocks], Any], cells: int = _READ, dense: int = 0) -> list:
        """`fn` of the blocks of each part of the rows, side by side."""
        size = -(-self.n // self.threads)

        def part(first: int) -> Any:
            with np.errstate(all="ignore"):
                return fn(self.blocks(cells, range(self.n)[first : first + size], dense))

        with self._pool() as pool:
            return list(pool.map(part, range(0, self.n, size)))

    def _sum(self, fn: Callable[[slice, Any], Any], cells: int = _READ, dense: int = 0) -> Any:
        return sum(self._in_parts(lambda blocks: sum(starmap(fn, blocks)), cells, dense))

    def by_row(self, fn: Callable[[slice, Any], np.ndarray], dense: int = 0) -> np.ndarray:
        """`fn` of each block, which gives a number for each of its rows."""
        values = np.empty(self.n)

        def fill(blocks: Blocks) -> None:
            for rows, block in blocks:
                values[rows] = fn(rows, block)

        self._in_parts(fill, dense=dense)
        return values

    def _zeroed(self, block: Any, used: np.ndarray) -> Any:
        if not self.sparse:
            return np.where(used[:, None], block, 0)
        data = np.where(np.repeat(used, np.diff(block.indptr)), block.data, 0)
        return scipy.sparse.csr_array((data, block.indices, block.indptr), block.shape)

    def _guarded(self, shape: tuple[int, ...], product: Callable[[], np.ndarray]) -> np.ndarray:
        if not self._errors:
            try:
                with np.errstate(all="ignore"):
                    return product()
            except BaseException as error:
                self._errors.append(error)
        return np.full(shape, np.nan)

    def linear(self, coef: np.ndarray) -> np.ndarray:
        return self._guarded((self.n,), lambda: self.by_row(lambda _, block: block @ coef))

    def project(self, s: np.ndarray) -> np.ndarray:
        return self._guarded((self.p,), lambda: self._sum(lambda rows, block: block.T.dot(s[rows])))

    def linear_by(self, coefs: np.ndarray, ids: np.ndarray) -> np.ndarray:
        def product(rows: slice, block: Any) -> np.ndarray:
            if not self.sparse:
                return np.einsum("ij,ij->i", block, coefs[ids[rows]])
            row = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
            terms = block.data * coefs[ids[rows][row], block.indices]
            return np.bincount(row, terms, block.shape[0])

        return self._guarded((self.n,), lambda: self.by_row(product))

    def project_by(self, s: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
        # SciPy does not check indices, and the −1 of a missing id is reported only after the fit.
        ids = np.maximum(ids, 0)

        def term(rows: slice, block: Any) -> np.ndarray:
            size = block.shape[0]
            members = scipy.sparse.csc_array(
                (s[rows], ids[rows], np.arange(size + 1)), (count, size)
            )
            return (members @ block).toarray() if self.sparse else members @ block

        return self._guarded((count, self.p), lambda: self._sum(term))

    def gram(self, T: np.ndarray, w: np.ndarray, rough: bool, refined: bool) -> np.ndarray:
        def product() -> np.ndarray:
            if refined:
                return self._weighted(w, T, single=rough)
            return T.T @ (self._steering(w) if rough and self.typical else self._weighted(w)) @ T

        return self._guarded(T.shape[1:] * 2, product)

    def _weighted(
        self, w: np.ndarray, T: np.ndarray | None = None, stride: int = 1, single: bool = False
    ) -> np.ndarray:
        """Xᵀ W X, or that of X T; estimated from one row in `stride`."""
        signed = (w < 0).any()

        def term(rows: slice, block: Any) -> np.ndarray:
            part = w[rows][::stride]
            if self.sparse and T is None:
                return (block.T @ (scipy.sparse.diags_array(part) @ block)).toarray()
            block = block[::stride] if T is None else block @ T
            if signed:
                return (block.T * part) @ block
            scaled = np.multiply(block, np.sqrt(part[:, None]), dtype="f4" if single else "f8")
            return (scaled.T @ scaled).astype(float, copy=False)

        return self._sum(term, _CACHED * stride, 0 if T is None else self.p) * stride

    def _steering(self, w: np.ndarray) -> np.ndarray:
        """Xᵀ W X, only as exactly as the step needs: the first from a fifth of the rows, and one
        whose weights have hardly moved as the last whole one plus a sample of the change."""
        self._steps += 1
        if self._steps == 1:
            return self._weighted(w, stride=5, single=True)
        if self._last is not None and np.sum(np.abs(w - self._last[0])) < 3e-3 * np.sum(np.abs(w)):
            return self._last[1] + self._weighted(w - self._last[0], stride=31)
        self._last = w.copy(), self._weighted(w, single=True)
        return self._last[1]

    def survey(self, stride: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The sums of the columns' squares; and one row in `stride`, if that is above 1."""
        sample = np.empty((-(-self.n // stride), self.p)) if stride > 1 else None

        def squares(rows: slice, block: Any) -> np.ndarray:
            if sample is not None:
                some, first = block[-rows.start % stride :: stride], -(-rows.start // stride)
                sample[first : first + some.shape[0]] = some.toarray() if self.sparse else some
            if self.sparse:
                return np.ravel(block.power(2).sum(0))
            return np.einsum("ij,ij->j", block, block)

        return self._sum(squares), sample

    def inner_products(self) -> np.ndarray:
        """Xᵀ X."""
        return self._weighted(np.ones(self.n))

    def products_with(self, C: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Xᵀ D and Dᵀ D, for D = X C. They keep the digits that Xᵀ X loses where C cancels."""

        def term(_: slice, block: Any) -> np.ndarray:
            D = block @ C
            return np.concatenate([block.T @ D, D.T @ D])

        both = self._sum(term, dense=C.shape[1])
        return both[: self.p], both[self.p :]

    def first_bad_row(self) -> tuple[int, np.ndarray] | None:
        for rows, block in self.blocks():
            with np.errstate(all="ignore"):
                bad = ~np.isfinite(block @ np.zeros(self.p))
            if bad.any():
                row = block[[np.argmax(bad)]]
                return rows.start + int(np.argmax(bad)), np.ravel(
                    row.toarray() if self.sparse else row
                )
        return None

    def first_column_of_ones(self, squares: np.ndarray) -> np.ndarray:
        """A column is all ones if its sum and its sum of squares are both n."""
        ones = (squares == self.used.sum()) & (self.project(np.ones(self.n)) == self.used.sum())
        return ones & (ones.cumsum() == 1)
