"""Whether a family's θ and y are numbers or vectors, found by tracing what its author wrote."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
from jaxtyping import Array

if TYPE_CHECKING:
    from jaxglm.families.base import Family

Shape = tuple[int, ...]


def shape_of(fn: Callable[[Array], Array], shape: Shape) -> Shape | None:
    """The shape of `fn` of an argument of this shape; None if it cannot take one."""
    try:
        like = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))
        return jax.eval_shape(lambda x: jax.numpy.asarray(fn(x)), like).shape
    except (TypeError, ValueError, IndexError):
        return None


def has_scalar_response(family: "Family") -> bool:
    """Whether a vector family makes its statistics from one number."""
    if family.response_rank is not None:
        return family.response_rank == 0
    return len(shape_of(family.statistic, ()) or ()) == 1


def takes_vectors(family: "Family", k: int | None) -> bool | None:
    """Whether θ is a vector, of length k if so. None where A would take either."""
    if family.is_vector is not None:
        return family.is_vector
    on_number = shape_of(family.statistic, ())
    if on_number != ():
        return True
    if k is None or shape_of(family.log_partition, (k,)) != ():
        return False
    return True if shape_of(family.log_partition, ()) != () else None


def theta_rank(family: "Family", shape: Shape) -> int:
    """How many of an array's last axes belong to one θ."""
    vector = takes_vectors(family, shape[-1] if shape else None)
    # A sum over θ takes any length. One that takes only this length, or a number, is in doubt.
    if vector is None and shape_of(family.log_partition, (shape[-1] + 1,)) != ():
        raise ValueError(
            f"The log_partition of {type(family).__name__} takes both one number and a vector of "
            f"{shape[-1]}. Say which θ is, with `is_vector = True` or `False` in the class."
        )
    if vector and not shape:
        raise ValueError(f"{type(family).__name__} takes a vector of parameters, not a number.")
    return int(vector is not False)
