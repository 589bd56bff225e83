"""A transposed design that stays outside JAX, and is only asked for products.

The solver needs Q γ, Qᵀ s and Qᵀ W Q, and a cluster sandwich the first two by group. Here each is a
call back to the host, which goes through X a block of rows at a time, so X may be sparse or larger
than memory.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int


class Rows(Protocol):
    """The host's side. Q is X T."""

    def linear(self, coef: np.ndarray) -> np.ndarray: ...
    def project(self, s: np.ndarray) -> np.ndarray: ...
    def gram(self, T: np.ndarray, w: np.ndarray, rough: bool, refined: bool) -> np.ndarray: ...
    def linear_by(self, coefs: np.ndarray, ids: np.ndarray) -> np.ndarray: ...
    def project_by(self, s: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray: ...


_OPEN: dict[int, Rows] = {}


@contextlib.contextmanager
def opened(rows: Rows) -> Iterator[Any]:
    """A handle by which programs reach a design. It is data, so a new design does not compile."""
    handle = next(k for k in itertools.count() if _OPEN.setdefault(k, rows) is rows)
    try:
        yield np.int32(handle)
    finally:
        del _OPEN[handle]


def _answer(method: str, dtype: np.dtype, extra: tuple, handle: Any, *words: Any) -> np.ndarray:
    def decoded(a: np.ndarray) -> np.ndarray:
        return a.view(dtype)[..., 0].astype(float, copy=False) if a.dtype == np.uint32 else a

    arguments = (decoded(np.ascontiguousarray(a)) for a in words)
    found = getattr(_OPEN[int(handle)], method)(*arguments, *extra)
    return np.ascontiguousarray(found, dtype)[..., None].view(np.uint32)


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["handle", "T", "sizes"],
    meta_fields=["n", "dtype", "refined"],
)
@dataclasses.dataclass(frozen=True)
class Remote:
    """(X T)ᵀ. In a lower `dtype` than T's, its Gram matrices may be as rough as that."""

    handle: Int[Array, ""]
    T: Float[Array, "p p"]
    sizes: Float[Array, " p"]
    """A bound on the size of each column of X."""
    n: int
    dtype: np.dtype
    refined: bool = False
    """Whether T was made for some weights, so that X T must be formed before its Gram matrix."""

    @staticmethod
    def of(handle: Any, T: ArrayLike, sizes: ArrayLike, n: int, dtype: DTypeLike) -> Any:
        """A stand-in for an array, from the host's values, to pass to a program."""
        values: Any = np.asarray(T, dtype), np.asarray(sizes, dtype)
        return Remote(handle, values[0], values[1], n, np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.T), self.n

    def astype(self, dtype: DTypeLike) -> "Remote":
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def combined(self, M: Float[Array, "p p"]) -> "Remote":
        """M Qᵀ."""
        T = jnp.matmul(self.T, M.T, precision="highest")
        return dataclasses.replace(self, T=T, refined=True)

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
        found = jax.pure_callback(answer, like, self.handle, *words, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(found if width > 1 else found[..., 0], dtype)

    def linear(self, x: Float[Array, " p"]) -> Float[Array, " n"]:
        return self._ask("linear", (self.n,), jnp.sum(self.T * x, axis=1)).astype(x.dtype)

    def project(self, s: Float[Array, " n"]) -> Float[Array, " p"]:
        return jnp.sum(self.T * self._ask("project", self.sizes.shape, s)[:, None], 0).astype(
            s.dtype
        )

    def linear_by(self, V: Float[Array, "groups p"], ids: Int[Array, " n"]) -> Float[Array, " n"]:
        """Each row of Q times its own group's row of V."""
        coefs = jnp.matmul(V, self.T.T, precision="highest")
        return self._ask("linear_by", (self.n,), coefs, ids.astype(jnp.int32)).astype(V.dtype)

    def project_by(
        self, s: Float[Array, " n"], ids: Int[Array, " n"], count: int
    ) -> Float[Array, "groups p"]:
        """Qᵀ s over the rows of each group."""
        shape = (count, len(self.T))
        sums = self._ask("project_by", shape, s, ids.astype(jnp.int32), extra=(count,))
        return jnp.matmul(sums, self.T, precision="highest").astype(s.dtype)

    def gram(self, w: Float[Array, " n"]) -> Float[Array, "p p"]:
        how = self.dtype != self.T.dtype, self.refined
        return self._ask("gram", self.T.shape, self.T, w, extra=how).astype(w.dtype)

    def spread(self, sizes: Float[Array, " p"]) -> Float[Array, ""]:
        """A bound on |Q| times `sizes`, in every row."""
        return jnp.sum(jnp.abs(self.T) * sizes * self.sizes[:, None])
