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
            raw, signed, total = self.direct or self.sparse, (w < 0).any(), np.zeros(T.shape)
            for rows, block in self.blocks(_CACHED):
                block = block if raw else block @ T
                if self.sparse:
                    total += (block.T @ (scipy.sparse.diags_array(w[rows]) @ block)).toarray()
                elif signed:
                    total += (block.T * w[rows]) @ block
                else:
                    single = np.float32 if rough and not raw else float
                    scaled = np.multiply(block, np.sqrt(w[rows, None]), dtype=single)
                    total += scaled.T @ scaled
            return T.T @ total @ T if raw else total

        return self._guarded(T.shape, product)

    def survey(self, stride: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Xᵀ X; and one row in `stride`, if that is above 1."""
        total, sample = np.zeros((self.p, self.p)), []
        with np.errstate(all="ignore"):
            for rows, block in self.blocks():
                total += (block.T @ block).toarray() if self.sparse else block.T @ block
                if stride > 1:
                    some = block[-rows.start % stride :: stride]
                    sample.append(some.toarray() if self.sparse else some.copy())
        return total, np.concatenate(sample) if sample else None

    def triangle(self) -> np.ndarray:
        """The R of X's QR factorisation, which loses half the digits that Xᵀ X does."""
        R = np.zeros((self.p, self.p))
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

    def first_column_of_ones(self, G: np.ndarray) -> np.ndarray:
        """From Xᵀ X: a column is all ones if its sum and its sum of squares are both n."""
        ones = (np.diag(G) == self.used.sum()) & (self.project(np.ones(self.n)) == self.used.sum())
        return ones & (ones.cumsum() == 1)
