"""The one derivative rule for a solved model.

A solution x(a) satisfies g(x, a) = 0, with g the gradient of the loss, so dx = −H⁻¹ (∂g/∂a) da with
H the observed Hessian. Whatever is reported from x and a then follows by ordinary autodiff. The
rule is written in terms of the solve itself, so it can be differentiated again, and it keeps
nothing of the iterations.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from jaxglm.numerics.loops import hoist


class Solved(NamedTuple):
    """What a solve hands to the rule."""

    x: Float[Array, " p"]
    frame: PyTree
    """Choices that the answer does not depend on, such as a basis. They have no derivative."""
    ok: Bool[Array, ""]
    report: PyTree


def _gate(ok: Bool[Array, ""], value: Array) -> Array:
    """A parameter that, unless `ok`, is finite and has no derivative.

    Larger arrays are left to the caller: selecting one would give every model of a `vmap` a copy.
    """
    if value.ndim > 0 or not eqx.is_inexact_array(value):
        return value
    return jnp.where(ok, value, jax.lax.stop_gradient(jnp.where(jnp.isfinite(value), value, 1)))


def _zero(value: Array) -> PyTree:
    return SymbolicZero(jax.typeof(value).to_tangent_aval())


def implicit(
    solve: Callable[[PyTree], Solved],
    gradient: Callable[[Array, PyTree, PyTree], Array],
    linear_solve: Callable[[Array, PyTree, PyTree, Array], Array],
    report: Callable[[Array, PyTree, PyTree], PyTree],
    args: PyTree,
) -> PyTree:
    """`solve(args).report`, with derivatives that are exact where `ok` and zero elsewhere.

    `gradient(x, frame, args)` is g, `linear_solve(x, frame, args, b)` is H⁻¹ b, and `report(x,
    frame, args)` gives the report again, differentiably. Any of them may close over tracers. For
    second derivatives to be free of NaN they must stay finite, at x = 0, where the solve failed.
    """
    # A tracer closed over by a user's function would escape the rule, so each becomes an argument.
    solve_with, solve_consts = hoist(solve, args)
    like = jax.eval_shape(solve_with, solve_consts, args)
    gradient_with, gradient_consts = hoist(gradient, like.x, like.frame, args)
    linear_solve_with, linear_solve_consts = hoist(linear_solve, like.x, like.frame, args, like.x)
    report_with, report_consts = hoist(report, like.x, like.frame, args)
    leaves, structure = jax.tree.flatten(
        (args, solve_consts, gradient_consts, linear_solve_consts, report_consts)
    )

    @jax.custom_jvp
    def run(*leaves: Array) -> Solved:
        args, consts, *_ = structure.unflatten(leaves)
        solved = solve_with(consts, args)
        # Every derivative depends on `ok`, so every value must. If `vmap` batches the one and not
        # the other, JAX's second derivatives are silently wrong.
        x, report = jax.tree.map(lambda a: jnp.where(solved.ok, a, a), (solved.x, solved.report))
        return solved._replace(x=x, report=report)

    @partial(run.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array | SymbolicZero, ...]):
        solved = x, frame, ok, _ = run(*primals)
        x = jnp.where(ok, x, 0)
        # Selected, not multiplied, so that in reverse mode too a failed model's NaN stays put.
        primals = tuple(_gate(ok, jnp.asarray(leaf)) for leaf in primals)
        moving = {
            i: jnp.where(ok, t, 0)
            for i, t in enumerate(tangents)
            if not isinstance(t, SymbolicZero)
        }
        at = {i: primals[i] for i in moving}

        def whole(part: dict[int, Array]) -> PyTree:
            return structure.unflatten([part.get(i, leaf) for i, leaf in enumerate(primals)])

        # Recomputing these in the backward pass is faster than keeping arrays the size of the data.
        @partial(jax.checkpoint, prevent_cse=False)
        def g(part: dict[int, Array]) -> Array:
            args, _, consts, *_ = whole(part)
            return gradient_with(consts, x, frame, args)

        @partial(jax.checkpoint, prevent_cse=False)
        def reported(x: Array, part: dict[int, Array]) -> PyTree:
            args, *_, consts = whole(part)
            return report_with(consts, x, frame, args)

        args, _, _, consts, _ = whole({})
        dx = -linear_solve_with(consts, x, frame, args, jax.jvp(g, (at,), (moving,))[1])
        _, dreport = jax.jvp(reported, (x, at), (dx, moving))

        def leaving(value: Array, tangent: Array) -> PyTree:
            return jnp.where(ok, tangent, 0) if eqx.is_inexact_array(value) else _zero(value)

        dreport = jax.tree.map(leaving, solved.report, dreport)
        return solved, Solved(leaving(x, dx), jax.tree.map(_zero, frame), _zero(ok), dreport)

    return run(*leaves).report
