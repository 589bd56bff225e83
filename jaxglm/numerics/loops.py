"""A loop and a branch that are made for `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

State = TypeVar("State")


@custom_vmap
def _together(leaves: list[Array]) -> list[Array]:
    return leaves


@_together.def_vmap
def _together_vmap(
    size: int, batched: list[list[bool]], leaves: list[Array]
) -> tuple[list[Array], list[bool]]:
    pairs = zip(leaves, batched[0], strict=True)
    leaves = [a if own else jnp.broadcast_to(a, (size, *jnp.shape(a))) for a, own in pairs]
    return _together(leaves), [True] * len(leaves)


def while_loop(
    going: Callable[[State], Bool[Array, ""]], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, for a loop that each member of a batch leaves in its own time.

    All the state is then batched. JAX would find that out by batching the body again and again,
    and a nested loop's body that many times over.
    """
    leaves, structure = jax.tree.flatten(state)
    return jax.lax.while_loop(going, body, structure.unflatten(_together(leaves)))


def hoist(
    fn: Callable[..., PyTree], *examples: PyTree
) -> tuple[Callable[..., PyTree], list[Array]]:
    """`fn` with the arrays that it closes over as a first argument, and those arrays."""
    traced, like = jax.make_jaxpr(fn, return_shape=True)(*examples)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(like)

    def converted(consts: list[Array], *args: PyTree) -> PyTree:
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves(args)))

    return converted, list(traced.consts)


def rarely(needed: Bool[Array, ""], fn: Callable[[], State], usual: State, groups: int) -> State:
    """`fn() if needed else usual`, with no derivative.

    Under `vmap`, `lax.cond` would call `fn` for every member. This gathers those that need it, and
    takes at a time as many as one of so many `groups` of the batch would hold.
    """
    call, inputs = hoist(fn)

    @custom_vmap
    def branch(needed: Array, inputs: list[Array], usual: State) -> State:
        return jax.lax.cond(needed, call, lambda _: usual, inputs)

    @branch.def_vmap
    def _(size: int, batched: PyTree, needed: Array, inputs: list[Array], usual: State) -> PyTree:
        needed, usual = jax.tree.map(
            lambda a, own: a if own else jnp.broadcast_to(a, (size, *a.shape)),
            (needed, usual),
            (batched[0], batched[2]),
        )
        group, axes = -(-size // groups), [0 if own else None for own in batched[1]]
        (members,) = jnp.nonzero(needed, size=group * groups, fill_value=size)

        def take_group(k: Array, results: State) -> State:
            places = members.reshape(groups, group)[k]
            index = jnp.where(places < size, places, places[0])
            own = [a if axis is None else a[index] for a, axis in zip(inputs, axes, strict=True)]
            part = jax.vmap(call, (axes,), axis_size=group)(own)
            return jax.tree.map(lambda a, b: a.at[places].set(b, mode="drop"), results, part)

        results = jax.lax.fori_loop(0, -(-jnp.sum(needed) // group), take_group, usual)
        return results, jax.tree.map(lambda _: True, results)

    return branch(needed, inputs, usual)
