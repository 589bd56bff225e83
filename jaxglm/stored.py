"""The fields of a `Fit` that an earlier release pickled, as today's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.inference.estimability import Undetermined


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2 a fit had no undetermined directions, and held `cov` with its NaN."""
    if "cov" not in state:
        return state
    state, layout = dict(state), state["_layout"]
    coef, aliased = state["coef"], state["aliased"]
    if layout is not None:
        coef, aliased = layout.flat(coef), layout.flat(aliased)
    xp: Any = jnp if isinstance(coef, jax.Array) else np
    fixed = aliased[..., None] | aliased[..., None, :]
    for old, new in (("cov", "_covariance"), ("cov_slope", "cov_slope")):
        square = state.pop(old)
        state[new] = None if square is None else xp.where(fixed, 0, square)
    if state["correlation"] is not None:
        state["_cov"] = "CR0"  # a GEE had no other
    none = xp.zeros((*coef.shape[:-1], 2, coef.shape[-1]), coef.dtype)
    square = state["_covariance"]
    identity = xp.eye(coef.shape[-1], dtype=coef.dtype)
    return state | {
        "_basis": None if square is None else xp.broadcast_to(identity, square.shape),
        "_undetermined": Undetermined(none, none, xp.ones_like(coef)),
        "_satterthwaite": None,
    }
