"""Maximum entropy given moments m, as a Poisson loss on the points or nodes of the support.

With Z = T − m, the mass of node i is its weight times exp(a + ⟨θ, Zᵢ⟩). At the minimum of
Σ massᵢ − a the masses sum to 1 and Z has mean 0, so the entropy is −a.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.dense import Dense
from jaxglm.estimation.separation import find_separation
from jaxglm.estimation.status import Status
from jaxglm.families.rows import RowTerms
from jaxglm.methods.maxent.quadrature import Interval, Nodes, place_nodes
from jaxglm.numerics.basis import Basis, orthogonalise
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import apply, dot, gram
from jaxglm.numerics.shapes import Rows, Scalar, Vector
from jaxglm.numerics.special import epsilon, largest
from jaxglm.solvers.implicit import Solved, implicit
from jaxglm.solvers.newton import Newton
from jaxglm.solvers.objective import Objective
from jaxglm.stored import stored_as

Mask = Bool[Array, " n"]
_ROUNDS = 30


@stored_as("Constraints")
class Constraints(NamedTuple):
    """The arguments of `maxent`."""

    function: Callable[[Array], Array]
    moments: Vector
    support: Float[Array, "n *point"] | Interval

    def statistic(self, x: Array) -> Vector:
        return jnp.asarray(self.function(x), self.moments.dtype).reshape(-1)

    def table(self, nodes: Nodes | None, kept: Mask | None = None) -> tuple[Array, Rows, Mask]:
        """The rows (1, Z), the logs of their weights, and which are finite and `kept`."""
        if isinstance(self.support, Interval):
            assert nodes is not None
            if kept is not None:
                nodes = nodes._replace(v=jnp.where(kept, nodes.v, nodes.v[len(kept) // 2]))
            (x, log_weight), (low, high) = nodes.on(self.support), self.support.ends()
            usable = (x > low) & (x < high) & jnp.isfinite(log_weight)
        else:
            x, usable = self.support, jnp.ones(len(self.support), bool)
            log_weight = jnp.zeros(len(x), self.moments.dtype)
        Z = jax.vmap(self.statistic)(x) - self.moments
        # The square of a statistic must not overflow, even where its mass is 0.
        usable &= jnp.all(jnp.abs(Z) < largest(Z) ** 0.4, axis=1) & (True if kept is None else kept)
        rows = jnp.where(usable[:, None], jnp.pad(Z, ((0, 0), (1, 0)), constant_values=1), 0)
        return rows, jnp.where(usable, log_weight, 0), usable


class Density(NamedTuple):
    """What `maxent` finds."""

    theta: Vector
    entropy: Scalar
    status: Int[Array, ""]


class _Round(NamedTuple):
    number: Array
    coef: Vector
    """(a, θ)."""
    T: Float[Array, "k k"]
    active: Mask
    window: Scalar
    """How far the nodes of a first solve reach. It is NaN once there has been one."""
    ok: Bool[Array, ""]
    done: Bool[Array, ""]


def _minimise(rows: Array, log_mass: Rows, active: Mask) -> tuple[Vector, Array, Bool[Array, ""]]:
    """The change in (a, θ) from these masses, its basis, and whether it is proved."""
    # The term −a is one more row, which has no curvature.
    rows = jnp.concatenate(
        [jnp.where(active[:, None], rows, 0), jnp.eye(1, rows.shape[1], dtype=rows.dtype)]
    )
    mass = jnp.where(active, jnp.exp(log_mass), 0)
    weighted = orthogonalise(rows * jnp.sqrt(jnp.append(mass, 1))[:, None])
    sizes = jnp.sqrt(weighted.squares * len(rows))
    Qt = dot(weighted.T.T, rows.T)
    basis = Basis(Qt, weighted.T, weighted.aliased, None, sizes, weighted.sound, sizes**2)

    def terms(eta: Rows, _: object) -> RowTerms:
        mass = jnp.where(active, jnp.exp(log_mass + eta[:-1]), 0)
        return RowTerms(jnp.append(mass, -eta[-1]), jnp.append(mass, -1), jnp.append(mass, 0))

    objective = Objective(Dense(basis), terms)
    x, _, converged, _ = Newton().minimise(objective, jnp.zeros_like(sizes))
    # As for a GLM: if the step left takes no mass near 0, the moments are inside the hull.
    _, score, w = objective.terms(x)
    inverse, accurate = objective.inverse(w, True)
    step = jnp.abs(apply(inverse, objective.gradient(x, score)))
    moves = dot(step + 4 * epsilon(x) * apply(jnp.abs(inverse), sizes), jnp.abs(Qt))
    return apply(basis.T, x), basis.T, converged & accurate & jnp.all((w == 0) | (moves < 0.5))


def _widen(rows: Array, log_weight: Rows, usable: Mask, distance: Rows) -> _Round:
    """Solve near the centre, then take in the other nodes as their masses come under control."""
    eps = epsilon(rows)

    def advance(state: _Round) -> _Round:
        first = ~jnp.isnan(state.window)
        near = usable & (distance <= state.window)
        uniform = jnp.zeros_like(state.coef).at[0].set(-jax.nn.logsumexp(log_weight, where=near))
        coef = jnp.where(first, uniform, state.coef)
        log_mass = log_weight + dot(rows, coef)
        active = jnp.where(first, near, usable & (log_mass < 1))
        change, T, ok = _minimise(rows, log_mass, active)
        coef += change
        # A far node whose mass is large only by the rounding of θ does not count.
        sizes = jnp.sum(jnp.abs(dot(rows, T)), axis=1) / jnp.abs(T[0, 0])
        log_effect = log_weight + dot(rows, coef) + jnp.log1p(sizes) - eps**0.75 * sizes
        complete = ~jnp.any(usable & ~active & (log_effect > jnp.log(eps)))
        retry = first & ~ok & jnp.any(usable & ~near) & ~_refuted(rows, usable, coef)
        window = jnp.where(retry, 8 * state.window, jnp.nan)
        done = jnp.where(ok, complete, ~retry)
        return _Round(state.number + 1, coef, T, active, window, ok & complete, done)

    zeros, no = jnp.zeros_like(rows[0]), jnp.array(False)
    start = _Round(jnp.int32(0), zeros, jnp.diag(zeros), usable, zeros[0] + 6, no, no)
    return jax.lax.while_loop(lambda s: ~s.done & (s.number < _ROUNDS), advance, start)


def _refuted(rows: Array, usable: Mask, coef: Vector) -> Bool[Array, ""]:
    """Whether θ is a plane that parts the moments from every point."""
    Z, theta = rows[:, 1:], coef[1:]
    margin = epsilon(rows) ** 0.5 * dot(jnp.abs(Z), jnp.abs(theta))
    return jnp.all(~usable | (dot(Z, theta) < -margin))


def _integrated(rows: Array, log_weight: Rows, usable: Mask, solution: _Round) -> Bool[Array, ""]:
    """Whether the quadrature holds: no mass is at its ends, and half its nodes give the same."""
    mass = jnp.where(solution.active, jnp.exp(log_weight + dot(rows, solution.coef)), 0)
    Q = jnp.where(mass[:, None] > 0, dot(rows, solution.T), 0)
    parts = mass[:, None] * Q
    parts /= jnp.maximum(jnp.sqrt(jnp.sum(parts * Q, axis=0)), 1e-30)
    last = usable & ~(jnp.roll(usable, 1) & jnp.roll(usable, -1)).at[jnp.array([0, -1])].set(False)
    halves = jnp.sum(parts[::2], axis=0) - jnp.sum(parts[1::2], axis=0)
    lost = jnp.sum(jnp.abs(parts) * last[:, None])
    return (lost < max(1e-7, 100 * epsilon(rows))) & jnp.all(jnp.abs(halves) < 2e-4)


def _nodes(given: Constraints) -> Nodes | None:
    on_interval = isinstance(given.support, Interval)
    return place_nodes(given.statistic, given.moments, given.support) if on_interval else None  # pyright: ignore[reportArgumentType]


class _Frame(NamedTuple):
    nodes: Nodes | None
    solution: _Round


def _solve(packed: Packed[Constraints]) -> Solved:
    given = packed.unpack()
    nodes = _nodes(given)
    rows, log_weight, usable = given.table(nodes)
    solution = _widen(rows, log_weight, usable, 0 * log_weight if nodes is None else nodes.distance)
    valid = jnp.all(usable) if nodes is None else jnp.any(usable)
    ok = solution.ok & valid & (nodes is None or _integrated(rows, log_weight, usable, solution))
    valid &= ok | ~_refuted(rows, usable, solution.coef)
    status = jnp.where(ok, Status.CONVERGED, jnp.where(valid, Status.NOT_CONVERGED, Status.INVALID))
    coef = jnp.where(ok, solution.coef, jnp.nan)
    solution = jax.tree.map(lambda a: jnp.where(ok, a, jnp.zeros_like(a)), solution)
    density = Density(coef[1:], -coef[0], status.astype(jnp.int32))
    return Solved(jnp.zeros_like(coef), _Frame(nodes, solution), ok, density)


def _masses(x: Vector, frame: _Frame, packed: Packed[Constraints]) -> tuple[Array, Rows]:
    solution = frame.solution
    rows, log_weight, usable = packed.unpack().table(frame.nodes, solution.active)
    log_mass = log_weight + dot(rows, solution.coef + apply(solution.T, x))
    live = usable & (log_mass > -700)
    Qt = dot(solution.T.T, jnp.where(live, rows.T, 0))
    return Qt, jnp.where(live, jnp.exp(jnp.where(live, log_mass, 0)), 0)


def _gradient(x: Vector, frame: _Frame, packed: Packed[Constraints]) -> Vector:
    return dot(*_masses(x, frame, packed)) - frame.solution.T[0]


def _divide(x: Vector, frame: _Frame, packed: Packed[Constraints], b: Vector) -> Vector:
    return apply(symmetric_inverse(gram(*_masses(x, frame, packed)))[0], b)


def _report(x: Vector, frame: _Frame, _: Packed[Constraints]) -> Density:
    coef = frame.solution.coef + apply(frame.solution.T, x)
    return Density(coef[1:], -coef[0], jnp.int32(Status.CONVERGED))


def maximise_entropy(packed: Packed[Constraints]) -> Density:
    """The density of greatest entropy, for use under any JAX transform."""
    return implicit(_solve, _gradient, _divide, _report, packed)


def diagnose(packed: Packed[Constraints]) -> Density:
    """For moments that were not met: are they outside the hull of T, on its edge, or neither?"""
    given = packed.unpack()
    rows, log_weight, usable = given.table(_nodes(given))
    Z = jnp.where(jnp.abs(rows[:, 1:]) > 4 * epsilon(rows) * jnp.abs(given.moments), rows[:, 1:], 0)
    sizes = jnp.max(jnp.abs(Z), axis=1, keepdims=True)
    unit_rows = Z / jnp.where(sizes > 0, sizes, 1)
    excluded, direction = find_separation(unit_rows, -usable.astype(Z.dtype))
    face, nothing = usable & ~excluded, jnp.full_like(given.moments, jnp.nan)
    if isinstance(given.support, Interval):
        status = jnp.where(jnp.any(excluded), Status.INVALID, Status.NOT_CONVERGED)
        return Density(nothing, nothing[0], status)
    rows = rows.at[:, 1:].set(Z)
    solution = _widen(rows, log_weight, face, log_weight)
    needed = (2 * jnp.log(epsilon(Z)) - dot(rows, solution.coef)) / dot(Z, direction)
    theta = solution.coef[1:] + jnp.max(needed, where=excluded, initial=0) * direction
    status = jnp.select(
        [~jnp.any(face), ~solution.ok, jnp.any(excluded)],
        [Status.INVALID, Status.NOT_CONVERGED, Status.SEPARATED],
        Status.CONVERGED,
    )
    return Density(
        jnp.where(solution.ok, theta, nothing),
        jnp.where(solution.ok, -solution.coef[0], jnp.nan),
        status,
    )
