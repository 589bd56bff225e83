"""The objective of a model with m predictors in each row, so that a row's curvature is a matrix."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxglm.designs.layout import Layout
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import checked_inverse
from jaxglm.numerics.ldl import back_substitute, diagonal, ldl
from jaxglm.numerics.products import dot, gram
from jaxglm.numerics.shapes import Rows, Scalar, Vector
from jaxglm.numerics.special import epsilon
from jaxglm.solvers.objective import Coefficients, Objective

Scores = Float[Array, "m n"]
Curvatures = Float[Array, "m m n"] | Float[Array, " n"]
"""A matrix for each row, or a multiple of the identity."""


def lifted(basis: Basis, layout: Layout, unit: Vector) -> Basis:
    """A basis of the design as one of all the coefficients, with each predictor in its unit."""
    p, m = len(basis.T), layout.predictors
    columns, owners = layout.columns(p), layout.owners(p)
    Qt = basis.Qt
    if layout.widths:
        Qt = jnp.where((owners[:, None] == np.arange(m))[..., None], Qt[:, None], 0)
    T = basis.T * unit[owners] if layout.widths else jnp.kron(basis.T, jnp.diag(unit))
    aliased, reach, squares = (a[columns] for a in (basis.aliased, basis.reach, basis.squares))
    null, scale = _lifted_null(basis, layout, unit)
    return Basis(Qt, T, aliased, null, reach, basis.sound, squares, scale)


def _lifted_null(basis: Basis, layout: Layout, unit: Vector) -> tuple[Array | None, Array | None]:
    if basis.null is None or basis.scale is None:
        return None, None
    columns, owners = layout.columns(len(basis.T)), layout.owners(len(basis.T))
    null = basis.null[columns][:, columns] * (owners[:, None] == owners)
    return null, basis.scale[columns] * unit[owners]


@dataclass(frozen=True)
class VectorObjective(Objective):
    """`basis.Qt` is (p, n) where the predictors share a design, and otherwise (P, m, n)."""

    @property
    def predictors(self) -> int:
        Qt = self.basis.Qt
        return Qt.shape[1] if Qt.ndim == 3 else len(self.basis.T) // len(Qt)

    def linear(self, x: Coefficients) -> Scores:
        Qt = self.basis.Qt
        x = x.astype(Qt.dtype)
        if Qt.ndim == 2:
            return dot(x.reshape(len(Qt), -1).T, Qt)
        return dot(x, Qt.reshape(len(Qt), -1)).reshape(Qt.shape[1:])

    def project(self, score: Scores) -> Coefficients:
        Qt = self.basis.Qt
        if Qt.ndim == 2:
            return dot(score, Qt.T).T.ravel()
        return dot(Qt.reshape(len(Qt), -1), score.ravel())

    def row_gradients(self, score: Scores) -> Float[Array, "P n"]:
        Qt = self.basis.Qt
        if Qt.ndim == 2:
            return (Qt[:, None] * score).reshape(-1, Qt.shape[1])
        return jnp.sum(Qt * score, axis=1)

    def gram(self, Qt: Array, w: Curvatures) -> Float[Array, "P P"]:
        m, size = self.predictors, len(self.basis.T)
        if Qt.ndim == 3:
            weighted = Qt * w if w.ndim == 1 else jnp.sum(Qt[:, None] * w, axis=2)
            return dot(weighted.reshape(size, -1), Qt.reshape(size, -1).T)
        if w.ndim == 1:
            return jnp.kron(gram(Qt, w), jnp.eye(m, dtype=w.dtype))
        # Each pair of predictors is like one more model of a batch that shares the design.
        first, second = np.triu_indices(m)
        position = np.zeros((m, m), np.int32)
        position[first, second] = position[second, first] = np.arange(first.size)
        upper = jnp.concatenate([w[a, a:] for a in range(m)])
        pairs = jax.vmap(gram, (None, 0))(Qt, upper)
        return pairs[position].transpose(2, 0, 3, 1).reshape(size, size)

    def mass(self, w: Curvatures) -> Scalar:
        return jnp.sum(w) if w.ndim == 1 else jnp.sum(jnp.trace(w)) / len(w)

    def hessian_diagonal(self, w: Curvatures) -> Coefficients:
        return diagonal(self.hessian(w))

    def reach(self, step: Coefficients) -> Scalar:
        moves = self.basis.reach * jnp.abs(step)
        columns = self.predictors if self.basis.Qt.ndim == 2 else 1
        return jnp.max(jnp.sum(moves.reshape(-1, columns), axis=0))

    def _inverse(self, w: Curvatures, refine: bool) -> tuple[Float[Array, "P P"], Bool[Array, ""]]:
        H = self.gram(self.basis.Qt, w)
        H = H if self.quadratic is None else H + self.quadratic
        return checked_inverse(H, self.basis.aliased, not refine)


@dataclass(frozen=True)
class IdentifiedObjective(VectorObjective):
    """An objective in which coefficients are aliased though their columns of Q are not zeros."""

    def linear(self, x: Coefficients) -> Scores:
        return super().linear(jnp.where(self.basis.aliased, 0, x))

    def project(self, score: Scores) -> Coefficients:
        return jnp.where(self.basis.aliased, 0, super().project(score))

    def row_gradients(self, score: Scores) -> Float[Array, "P n"]:
        return jnp.where(self.basis.aliased[:, None], 0, super().row_gradients(score))

    def gram(self, Qt: Array, w: Curvatures) -> Float[Array, "P P"]:
        return self.masked(super().gram(Qt, w))

    def masked(self, H: Float[Array, "P P"]) -> Float[Array, "P P"]:
        return jnp.where(self.basis.aliased | self.basis.aliased[:, None], 0, H)


def identified(objective: Objective, null: Float[Array, "m m"], weight: Rows) -> Objective:
    """The objective without the coefficients that move η only along the columns of `null`, which
    change no row's loss, and that no penalty determines."""
    basis, P, weight = jax.lax.stop_gradient((objective.basis, objective.quadratic, weight))
    scale = jnp.ones_like(basis.reach) if basis.scale is None else basis.scale

    def find(state: tuple[Array, ...]) -> tuple[Array, ...]:
        v, eps = jnp.where(state[0], null, 0), epsilon(null)
        inverse = ldl(dot(v.T, v), eps).inverse()
        rest = jnp.eye(len(v), dtype=v.dtype) - dot(v, dot(inverse, v.T))
        rest = jnp.where(jnp.abs(rest) > eps**0.6, rest, 0)
        H = objective.gram(basis.Qt, rest[..., None] * (weight > 0))
        if P is not None:
            # However weak a penalty is, it determines what it sees.
            H += P * jnp.max(diagonal(H)) / jnp.maximum(jnp.max(diagonal(P)), 1e-30)
        factors = ldl(H, eps**0.6)
        lost = ~factors.kept & ~basis.aliased
        directions = dot(basis.T, jnp.where(lost, factors.lower.T, 0))
        # Each direction is made to move one lost coefficient, and then used to hold that at 0.
        solve = jax.vmap(back_substitute, (None, 1), 1)
        units = jnp.diag(lost).astype(v.dtype)
        directions = dot(directions, solve(directions * lost[:, None], units))
        T = jnp.where(lost | lost[:, None], 0, basis.T - dot(directions, basis.T))
        parts = jnp.abs(directions) / scale[:, None]
        return ~state[0], lost, T, jnp.where(parts > eps**0.6 * parts.max(axis=0), directions, 0)

    # A loop, so that a family with no redundancy skips it under `vmap` too.
    state = (jnp.any(null != 0), jnp.zeros_like(basis.aliased), basis.T, jnp.zeros_like(basis.T))
    _, lost, T, directions = jax.lax.while_loop(lambda state: state[0], find, state)
    directions = None if basis.null is None else basis.null + directions
    basis = objective.basis._replace(T=T, aliased=basis.aliased | lost, null=directions)
    found = IdentifiedObjective(**vars(replace(objective, basis=basis)))
    if objective.quadratic is None:
        return found
    return replace(found, quadratic=found.masked(objective.quadratic))


@dataclass(frozen=True)
class SymmetricObjective(VectorObjective):
    """A multinomial logit with coefficients for class 0 too, so that an L1 norm treats all alike.

    γ is (p, classes), and the logits come from its differences. In a column that is not penalised,
    that of class 0 is aliased.
    """

    def _differences(self, x: Coefficients) -> Coefficients:
        x = jnp.where(self.basis.aliased, 0, x).reshape(-1, self.predictors + 1)
        return (x[:, 1:] - x[:, :1]).ravel()

    def _pulled_back(self, v: Array) -> Array:
        """The transpose of `_differences`, on the last axis."""
        v = v.reshape(*v.shape[:-1], -1, self.predictors)
        v = jnp.concatenate([-jnp.sum(v, axis=-1, keepdims=True), v], axis=-1)
        return jnp.where(self.basis.aliased, 0, v.reshape(*v.shape[:-2], -1))

    @property
    def aliased(self) -> Bool[Array, " P"]:
        return self.basis.aliased.reshape(-1, self.predictors + 1)[:, 1:].ravel()

    def linear(self, x: Coefficients) -> Scores:
        return super().linear(self._differences(x))

    def project(self, score: Scores) -> Coefficients:
        return self._pulled_back(super().project(score))

    def row_gradients(self, score: Scores) -> Float[Array, "P n"]:
        return self._pulled_back(super().row_gradients(score).T).T

    def gram(self, Qt: Array, w: Curvatures) -> Float[Array, "P P"]:
        return self._pulled_back(self._pulled_back(super().gram(Qt, w)).T)

    def reach(self, step: Coefficients) -> Scalar:
        moves = (self.basis.reach * jnp.abs(step)).reshape(-1, self.predictors + 1)
        return 2 * jnp.max(jnp.sum(moves, axis=0))

    def penalised_part(self, coef: Coefficients) -> Coefficients:
        assert self.sparsity is not None
        m, real = self.predictors, self.sparsity.penalised & ~self.basis.aliased
        whole = jnp.pad(coef.reshape(-1, m), ((0, 0), (1, 0)))
        whole -= jnp.sort(whole, axis=1)[:, m // 2, None]
        scales = jnp.repeat(diagonal(self.basis.T[::m, 1 :: m + 1]), m + 1)
        return jnp.where(real, whole.ravel() / jnp.where(real, scales, 1), 0)


def symmetric(basis: Basis, penalised: Bool[Array, " p"], m: int) -> Basis:
    """A basis of the design as one of a `SymmetricObjective`."""
    aliased = (basis.aliased[:, None] | (~penalised[:, None] & (np.arange(m + 1) == 0))).ravel()
    differences = jnp.asarray(np.c_[-np.ones(m), np.eye(m)], basis.T.dtype)
    T = jnp.where(aliased, 0, jnp.kron(basis.T, differences))
    reach, squares = (jnp.repeat(a, m + 1) for a in (basis.reach, basis.squares))
    null, scale = _lifted_null(basis, Layout((), m, (m,)), jnp.ones(m, T.dtype))
    return Basis(basis.Qt, T, aliased, null, reach, basis.sound, squares, scale)
