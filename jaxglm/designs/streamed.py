"""An out-of-core design, which stays on the host and is only asked for products.

The solver needs Q x, Qᵀ s and Qᵀ W Q, and a cluster sandwich the first two by group. Here each is a
call back to the host, which goes through X a block of rows at a time, so X may be sparse or larger
than memory.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.base import Design
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.callbacks import on_host
from jaxglm.numerics.inverse import refined_inverse
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Coefficients, Rows, Scalar, Square


class HostMatrix(Protocol):
    """The host's side. Q is X T."""

    def linear(self, coef: np.ndarray) -> np.ndarray: ...
    def project(self, s: np.ndarray) -> np.ndarray: ...
    def gram(self, T: np.ndarray, w: np.ndarray, rough: bool, refined: bool) -> np.ndarray: ...
    def linear_by(self, coefs: np.ndarray, ids: np.ndarray) -> np.ndarray: ...
    def project_by(self, s: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray: ...


_OPEN: dict[int, HostMatrix] = {}


@contextlib.contextmanager
def opened(rows: HostMatrix) -> Iterator[np.int32]:
    """A handle by which programs reach a design. It is data, so a new design does not compile."""
    handle = next(k for k in itertools.count() if _OPEN.setdefault(k, rows) is rows)
    try:
        yield np.int32(handle)
    finally:
        del _OPEN[handle]


def _answer(
    method: str, dtype: np.dtype, extra: tuple, handle: np.ndarray, *words: np.ndarray
) -> np.ndarray:
    def decoded(a: np.ndarray) -> np.ndarray:
        return a.view(dtype)[..., 0].astype(float, copy=False) if a.dtype == np.uint32 else a

    arguments = (decoded(np.ascontiguousarray(a)) for a in words)
    product = getattr(_OPEN[int(handle)], method)(*arguments, *extra)
    return np.ascontiguousarray(product, dtype)[..., None].view(np.uint32)


class Streamed(Design):
    """Q = Z T, for a host's matrix Z that spans X's columns."""

    handle: Int[Array, ""]
    T: Square
    sizes: Coefficients
    """A bound on the size of each column of Z."""
    n: int = eqx.field(static=True)
    precision: np.dtype = eqx.field(static=True)
    """If lower than T's, Gram matrices may be as rough as that."""

    @staticmethod
    def of(
        basis: Basis, handle: np.int32, T: ArrayLike, sizes: ArrayLike, n: int, dtype: DTypeLike
    ) -> "Streamed":
        """From the host's values, to pass to a program."""
        T, sizes = np.asarray(T, dtype), np.asarray(sizes, dtype)
        return Streamed(basis, handle, T, sizes, n, np.dtype(dtype))  # pyright: ignore[reportArgumentType]

    @property
    def dtype(self) -> np.dtype:
        return self.precision

    def astype(self, dtype: DTypeLike) -> Self:
        return dataclasses.replace(self, precision=np.dtype(dtype))

    def _ask(
        self, method: str, shape: tuple[int, ...], *arguments: Array, extra: tuple = ()
    ) -> Array:
        # As words, because the thread that answers may not have 64-bit types switched on.
        dtype, width = self.T.dtype, self.T.dtype.itemsize // 4
        words = (
            jax.lax.bitcast_convert_type(a.astype(dtype), jnp.uint32).reshape(*a.shape, width)
            if a.dtype != jnp.int32
            else a
            for a in arguments
        )
        like = jax.ShapeDtypeStruct((*shape, width), jnp.uint32)
        answer = partial(_answer, method, dtype, extra)
        product = on_host(answer, like, self.handle, *words)
        return jax.lax.bitcast_convert_type(product if width > 1 else product[..., 0], dtype)

    def mv(self, x: Coefficients) -> Rows:
        return self._ask("linear", (self.n,), jnp.sum(self.T * x, axis=1)).astype(self.dtype)

    def rmv(self, score: Rows) -> Coefficients:
        sums = self._ask("project", self.sizes.shape, score)
        return jnp.sum(self.T * sums[:, None], axis=0).astype(score.dtype)

    def mv_by(self, V: Float[Array, "g p"], ids: Int[Array, " n"], like: Rows) -> Rows:
        return self._ask("linear_by", (self.n,), dot(V, self.T.T), ids.astype(jnp.int32)).astype(
            V.dtype
        )

    def rmv_by(self, score: Rows, ids: Int[Array, " n"], count: int) -> Float[Array, "g p"]:
        sums = self._ask(
            "project_by", (count, len(self.T)), score, ids.astype(jnp.int32), extra=(count,)
        )
        return dot(sums, self.T).astype(score.dtype)

    def gram(self, w: Rows, M: Square | None = None) -> Square:
        """With M it is that of Q Mᵀ, which the host forms row by row."""
        T, how = (
            self.T if M is None else dot(self.T, M.T),
            (self.dtype != self.T.dtype, M is not None),
        )
        return self._ask("gram", T.shape[1:] * 2, T, w, extra=how).astype(w.dtype)

    def inverse(
        self, w: Rows, extra: Square | None, refine: bool
    ) -> tuple[Square, Bool[Array, ""]]:
        return refined_inverse(self.gram(w), partial(self.gram, w), extra, self.aliased, refine)

    def bound_mv(self, sizes: Coefficients, by_row: bool) -> Scalar:
        return jnp.sum(jnp.abs(self.T) * sizes * self.sizes[:, None])
