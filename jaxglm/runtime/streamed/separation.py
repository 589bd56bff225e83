"""The separated rows of a streamed design, by the facial reduction of `estimation.separation`.

Its rounds run on the host, since each takes a new basis, and hold nothing larger than a column.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxglm.designs.streamed import Streamed
from jaxglm.estimation.separation import Separation
from jaxglm.families.rows import RowTerms
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.precision import host_dtype
from jaxglm.numerics.sizes import rounded_up
from jaxglm.runtime.arrays import generator
from jaxglm.runtime.streamed.basis import Factored
from jaxglm.runtime.streamed.blocks import RowBlocks
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Objective

_PROBES = 8


def find_separation(whole: Factored, aliased: np.ndarray, sides: np.ndarray) -> Separation:
    """The separated rows of a factorised design."""
    rows = whole.given
    fixed = sides == 0
    for _ in range(rows.p + 1):
        if fixed.all():
            break
        null = np.where(aliased, 0, whole.on(rows.used & fixed).basis(keeping=False).null)  # pyright: ignore
        if not (count := int(np.sum(open_ := null.any(axis=0)))):
            break
        width = min(max(rounded_up(count), 8), rows.p)
        basis = whole.basis(within=np.pad(null[:, open_], ((0, 0), (0, width - count))))
        lengths = np.where(fixed, 0, _lengths(rows, basis))
        if not (free := lengths > 0).any():
            break
        # Rows are brought to one length, so that a far one hides no other.
        factors = (sides * free / np.where(free, lengths, 1)).astype(host_dtype())
        squares = basis.reach * free.mean() / basis.reach.sum()
        with whole.opened(basis._replace(squares=squares), host_dtype()) as opened:
            x, losses = rows.run(_least_losses, opened, factors)
        if losses.sum() < 0.9:
            return Separation(free, basis.T @ x)  # pyright: ignore[reportArgumentType]
        if not np.any(losses > 0.01):
            break
        fixed = ~free | (losses > 0.01)
    return Separation(np.zeros(rows.n, bool), np.zeros(rows.p))  # pyright: ignore[reportArgumentType]


def _lengths(rows: RowBlocks, basis: Basis) -> np.ndarray:
    """About the length of each row of X T, from a few projections; 0 if it is rounding error."""
    T, draws = np.asarray(basis.T), generator(0).normal(size=(len(basis.reach), _PROBES))
    probes, bound = T @ draws, np.finfo(float).eps ** 0.7 * np.linalg.norm(T, axis=1)

    def lengths(_: slice, block: np.ndarray) -> np.ndarray:
        length = np.sqrt(np.mean((block @ probes) ** 2, axis=1))
        return np.where(length > abs(block) @ bound, length, 0)

    return rows.by_row(lengths, _PROBES)


@host_jit
def _least_losses(design: Streamed, factors: Array) -> tuple[Array, Array]:
    """Minimise Σ exp(−factors · Q x) over the rows whose factor is not 0."""

    def rows(linear: Array, _: object) -> RowTerms:
        loss = jnp.where(factors != 0, jnp.exp(-factors * linear), 0)
        return RowTerms(loss, -factors * loss, factors**2 * loss)

    start = jnp.zeros_like(design.basis.reach)
    x = Newton().minimise(Objective(design, rows), start, enough=0.9).x
    return x, rows(design.mv(x), False).loss
