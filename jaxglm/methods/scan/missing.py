"""A scan's candidates as the device takes them, with the code that marks their missing values."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import holds_tracer
from jaxglm.runtime.arrays import Placement
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.chunks import Index
from jaxglm.runtime.devices import copied
from jaxglm.runtime.driver import models_of, read_chunk
from jaxglm.runtime.padding import padded_models
from jaxglm.runtime.sources import Source, plain

Candidate = tuple[jax.Array, jax.Array | None]
"""A row of G, and the code of a missing value in the same dtype; None if it can have none."""
_Values = np.ndarray | jax.Array


@dataclass(frozen=True)
class Candidates:
    """G, which is sent in its stored dtype wherever JAX has that one, since it is the smallest."""

    values: _Values | Source
    missing: float | None
    placement: Placement
    check: bool = True
    """Whether to refuse values that look like an undeclared code for missing ones."""
    mesh: Mesh | None = None
    fewest: int = 1
    rows: int | None = None
    """The length to which each candidate is padded."""

    @property
    def arrays(self) -> tuple[object, ...]:
        return (self.values,)

    def __len__(self) -> int:
        return len(self.values)

    def read(self, index: Index) -> Batch[Candidate]:
        part, dtype = self._stored(index), self.placement.dtype
        code = _code_in(part, self.missing)
        if self.check and code is None and isinstance(part, _Values) and not holds_tracer(part):
            with jax.ensure_compile_time_eval():
                _refuse_undeclared(part, self.missing)
        if part.dtype.itemsize > dtype.itemsize and not isinstance(part, jax.Array):
            # Rounding could turn a value into the code, so the code is matched first.
            with np.errstate(over="ignore"):
                rounded = part.astype(dtype)
            part, code = rounded if code is None else np.where(part == code, np.nan, rounded), None
        if code is None and jnp.issubdtype(part.dtype, jnp.floating):
            code = np.asarray(np.nan, part.dtype)
        if self.rows is not None and self.rows > part.shape[1]:
            part = padded_models(part, (self.rows,))
        if not self.placement.traced:
            (part,) = read_chunk([part], [part.dtype], slice(0, part.shape[0]), self.mesh)
            code = copied(self.mesh, code)
        return Batch(Packed.of((part, code)), (True,) if code is None else (True, False))

    def _stored(self, index: Index) -> PyTree:
        """Some candidates. Sparse ones stay so unless they may hold a code."""
        values = self.values
        if self.placement.traced:
            return plain(part) if isinstance(part := values[index], np.ndarray) else part
        if isinstance(values, jax.Array):
            return models_of(values, index)
        part = values.as_stored(index) if isinstance(values, Source) else values[index]
        if not isinstance(part, np.ndarray):
            uncoded = self.missing is None or math.isnan(self.missing)
            if uncoded and not np.any(_signed(part.data) < 0):
                return part
            part = part.toarray()
        return plain(part)


def _code_in(part: _Values, code: float | None) -> np.ndarray | None:
    """The code as these candidates hold it, or None if their dtype cannot."""
    dtype = part.dtype
    if code is None or math.isnan(code):
        return None
    if not jnp.issubdtype(dtype, jnp.floating):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(int(code), dtype) if low <= code <= high and code == int(code) else None
    with np.errstate(over="ignore"):
        exact = np.asarray(code).astype(dtype)
        # A mask or a data frame may have widened the values, and with them a rounded code.
        for stored in (np.float32, np.float16) if isinstance(part, np.ndarray) else ():
            rounded = np.asarray(code).astype(stored).astype(dtype)
            present = np.isfinite(rounded) and rounded != exact and np.any(part == rounded)
            if present and np.array_equal(part.astype(stored), part, equal_nan=True):
                return rounded
    return exact


def _signed(part: PyTree) -> PyTree:
    """Cast to an unsigned type, a negative code wraps round."""
    return part.view(f"i{part.dtype.itemsize}") if part.dtype.kind == "u" else part


def _is_stray(values: PyTree, code: ArrayLike) -> PyTree:
    """Whether each value is neither a dosage nor the code."""
    return (values > 2) | ((values < 0) & (values != code))


@jit
def _may_hold_a_code(part: jax.Array) -> jax.Array:
    """False if `_apparent_code` would find none, which saves fetching the candidates."""
    values = _signed(part)

    def closely() -> jax.Array:
        low = jnp.nanmin(values, axis=1)
        suspect = (low < -2) | ((low == -1) & ((jnp.nanmax(values) > 1) | (jnp.nanmin(low) < -2)))
        return jnp.any(suspect & ~_is_stray(values, low[:, None]).any(axis=1))

    return jax.lax.cond(jnp.nanmin(values) <= -1, closely, lambda: False)


def _refuse_undeclared(part: _Values, missing: float | None) -> None:
    if part.dtype.kind == "b" or (missing is not None and math.isnan(missing)):
        return
    if isinstance(part, jax.Array):
        if not jax.device_get(_may_hold_a_code(part)):
            return
        part = jax.device_get(part)
    if (code := _apparent_code(_signed(part))) is not None:
        shown = str(code.view(part.dtype)).removesuffix(".0")
        raise ValueError(
            f"G looks like genotypes with {shown} for a missing one. Say so with "
            f"missing={shown}, or pass missing=np.nan if {shown} is a value."
        )


def _apparent_code(part: np.ndarray) -> np.generic | None:
    """The one negative value of a candidate that otherwise holds genotypes or dosages, 0 to 2."""
    low = np.fmin.reduce(part, axis=1)
    suspect = ((low < -2) | (low == -1)) & np.isfinite(low)
    if not suspect.any():
        return None
    # A few columns clear a continuous candidate, for far less than a pass over all.
    suspect &= ~_is_stray(part[:, :32], low[:, None]).any(axis=1)
    if not suspect.any():
        return None
    # A code near the genotypes could be a value of another scale, such as −1, 0, 1, or of a count
    # with a sign. It is believed only if every candidate agrees.
    least = np.fmin.reduce(low)
    agreed = (least < -2 or np.fmax.reduce(part, None) > 1) and not _is_stray(part, least).any()
    for row in np.flatnonzero(suspect & (agreed | (low <= -9))):
        g, code = part[row].astype(float), low[row]
        g = g[~np.isnan(g)]
        whole = code % 1 == 0 or np.all(g[g >= 0] % 1 == 0)
        # A standardised binary candidate has one negative value too.
        centred = np.any(g[g >= 0] % 1) and abs(np.sum(g)) < 1e-3 * np.sum(np.abs(g))
        if whole and not centred and not _is_stray(g, float(code)).any():
            return code
    return None
