"""The host's side of a streamed design: products with X, a block of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from jaxglm.api.sources import Source

_CACHED, _READ = 2**18, 2**22  # elements in a block for arithmetic, and in one that is read


class RowBlocks:
    """X, in memory, on disk or sparse. Rows that are not `used` count as zeros.

    The products are called from compiled code, which an exception cannot pass through. The first
    is kept as `error`, and NaN from then on brings the solver to a stop.
    """

    def __init__(self, X: np.ndarray | Source, used: np.ndarray):
        self.X, self.used, (self.n, self.p) = X, used, X.shape
        self.sparse = isinstance(X, Source) and X.sparse
        self.error: BaseException | None = None
        self.direct = False
        """Whether X is so well conditioned that Xᵀ W X may be formed as it stands."""
        self.typical = False
        """Whether a sample of X's rows is like the whole, and of moderate size."""
        self._steps, self._last = 0, None

    def blocks(self, cells: int = _READ) -> Iterator[tuple[slice, Any]]:
        X, width = self.X, max(self.X.array.nnz // self.n, 1) if self.sparse else self.p  # pyright: ignore[reportAttributeAccessIssue]
        read = max((_READ if isinstance(X, Source) else cells) // width, self.p)
        step = read if self.sparse else max(cells // width, self.p)
        for first in range(0, self.n, read):
            end = min(first + read, self.n)
            part = X.stored(first, end) if isinstance(X, Source) else X[first:end]
            for start in range(first, end, step):
                rows = slice(start, min(start + step, end))
                block = (
                    part if self.sparse else part[start - first : start - first + step]
                ).astype(float, copy=False)
                yield rows, block if self.used[rows].all() else self._zeroed(block, self.used[rows])

    def _zeroed(self, block: Any, used: np.ndarray) -> Any:
        if not self.sparse:
            return np.where(used[:, None], block, 0)
        data = np.where(np.repeat(used, np.diff(block.indptr)), block.data, 0)
        return scipy.sparse.csr_array((data, block.indices, block.indptr), block.shape)

    def _guarded(self, shape: tuple[int, ...], product: Callable[[], np.ndarray]) -> np.ndarray:
        if self.error is None:
            try:
                with np.errstate(all="ignore"):
                    return product()
            except BaseException as error:
                self.error = error
        return np.full(shape, np.nan)

    def linear(self, coef: np.ndarray) -> np.ndarray:
        return self._guarded(
            (self.n,), lambda: np.concatenate([block @ coef for _, block in self.blocks()])
        )

    def project(self, s: np.ndarray) -> np.ndarray:
        return self._guarded(
            (self.p,), lambda: np.sum([s[rows] @ block for rows, block in self.blocks()], axis=0)
        )

    def gram(self, T: np.ndarray, w: np.ndarray, rough: bool) -> np.ndarray:
        def product() -> np.ndarray:
            if not (self.direct or self.sparse):
                return self._weighted(w, T, single=rough)
            return T.T @ (self._steering(w) if rough and self.typical else self._weighted(w)) @ T

        return self._guarded(T.shape, product)

    def _weighted(
        self, w: np.ndarray, T: np.ndarray | None = None, stride: int = 1, single: bool = False
    ) -> np.ndarray:
        """Xᵀ W X, or that of X T; estimated from one row in `stride`."""
        signed, total = (w < 0).any(), np.zeros((self.p, self.p))
        for rows, block in self.blocks(_CACHED * stride):
            part = w[rows][::stride]
            if self.sparse:
                total += (block.T @ (scipy.sparse.diags_array(part) @ block)).toarray()
                continue
            block = block[::stride] if T is None else block @ T
            if signed:
                total += (block.T * part) @ block
            else:
                scaled = np.multiply(block, np.sqrt(part[:, None]), dtype="f4" if single else "f8")
                total += scaled.T @ scaled
        return total * stride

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
        squares, sample = np.zeros(self.p), []
        with np.errstate(all="ignore"):
            for rows, block in self.blocks():
                squares += (
                    np.ravel(block.power(2).sum(0))
                    if self.sparse
                    else np.einsum("ij,ij->j", block, block)
                )
                if stride > 1:
                    some = block[-rows.start % stride :: stride]
                    sample.append(some.toarray() if self.sparse else some.copy())
        return squares, np.concatenate(sample) if sample else None

    def inner_products(self) -> np.ndarray:
        """Xᵀ X."""
        return self._weighted(np.ones(self.n))

    def triangle(self) -> np.ndarray:
        """The R of X's QR factorisation, which loses half the digits that Xᵀ X does."""
        R: Any = np.zeros((self.p, self.p))
        for _, block in self.blocks(_CACHED):
            R = np.linalg.qr(np.concatenate([R, block]), "r")
        return R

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
