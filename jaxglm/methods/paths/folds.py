"""The folds of a cross-validation, and the summary of their held-out losses."""

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxglm.estimation.problem import Problem
from jaxglm.methods.paths.warm_starts import HeldOut
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.runtime.arrays import as_codes, concrete, generator
from jaxglm.runtime.axes import Batch
from jaxglm.runtime.memory import refuse_bytes

_MOST_FOLDS = 1000


def fold_masks(
    folds: int | ArrayLike, key: PRNGKeyArray | int, batch: Batch[Problem]
) -> Bool[np.ndarray, "folds n"]:
    """For each fold, the rows that it holds out."""
    problem = batch.packed.unpack()
    n = problem.X.shape[-2]
    used = np.ones(n, bool)
    for name in ("weights", "frequency"):
        if batch.shares(name) and (factor := concrete(getattr(problem, name))) is not None:
            used &= factor != 0
    if isinstance(key, jax.core.Tracer) or isinstance(folds, jax.core.Tracer):
        raise ValueError("folds and key decide how many fits there are, so they cannot be traced.")
    if isinstance(folds, int | np.integer):
        if not 2 <= folds <= used.sum():
            raise ValueError(
                f"folds must be between 2 and the {used.sum()} rows in use, or one is empty; "
                f"got {folds}."
            )
        # Each fold's fit holds a few vectors with an element for every row.
        refuse_bytes(32 * int(folds) * n, f"{folds:,} folds of {n:,} rows", "Ask for fewer folds.")
        codes = np.full(n, -1)
        codes[used] = generator(key).permutation(np.arange(used.sum()) % folds)
        return codes == np.arange(folds)[:, None]
    if (
        np.shape(folds)[-1:] != (n,)
        or np.ndim(folds) > 2
        or (np.ndim(folds) == 2 and np.asarray(folds).dtype != bool)
    ):
        raise ValueError(
            f"folds must be a count, a label for each of the {n} rows, or booleans of shape "
            f"(folds, {n}); got shape {np.shape(folds)}."
        )
    if np.ndim(folds) == 2:
        masks, names = np.asarray(folds), np.arange(np.shape(folds)[0])
    else:
        codes = as_codes("folds", folds)
        if np.any(used & (codes < 0)):
            raise ValueError(
                f"folds must not be missing, but row {np.argmax(used & (codes < 0))} is."
            )
        if codes.max() >= _MOST_FOLDS:
            raise ValueError(
                f"folds has {codes.max() + 1:,} labels. Put the groups into fewer folds."
            )
        masks = codes == np.arange(codes.max() + 1)[:, None]
        names = np.asarray(folds)[masks.argmax(axis=1)]
    for name, mask in zip(names.tolist(), masks, strict=True):
        if not (mask & used).any():
            raise ValueError(f"Fold {name!r} is empty: it holds no row in use.")
        if not (~mask & used).any():
            raise ValueError(f"Fold {name!r} holds every row in use, and leaves none to fit.")
    return masks


@numpy_in_numpy_out
@jit
def summarise(strengths: Float[Array, "responses strengths"], sums: HeldOut) -> dict[str, Array]:
    """The fields of a `CrossValidation`, from sums with the folds on their second axis."""
    used = jnp.any(jnp.isfinite(sums.deviance), axis=2) & (sums.weight > 0)
    weight, count = jnp.where(used, sums.weight, 0)[..., None], jnp.sum(used, axis=1)
    total = jnp.sum(weight, axis=1)
    deviance, likelihood = (jnp.sum(a, axis=1, where=used[..., None]) / total for a in sums[:2])
    squares = weight * (sums.deviance / weight - deviance[:, None]) ** 2
    variance = jnp.sum(squares, axis=1, where=used[..., None]) / total / (count[:, None] - 1)
    stderr = jnp.sqrt(variance)

    def at_best(values: Array) -> Array:
        best = jnp.argmin(jnp.where(jnp.isnan(deviance), jnp.inf, deviance), axis=1, keepdims=True)
        return jnp.take_along_axis(values, best, axis=1)

    near = deviance <= at_best(deviance) + jnp.nan_to_num(at_best(stderr))
    chosen = (at_best(strengths)[:, 0], jnp.max(strengths, axis=1, where=near, initial=0))
    best, one_se = (jnp.where(jnp.isfinite(at_best(deviance)[:, 0]), a, jnp.nan) for a in chosen)
    fields = {"deviance": deviance, "stderr": stderr, "log_likelihood": likelihood}
    return fields | {"folds_used": count, "best_strength": best, "one_se_strength": one_se}
