"""Working correlations within groups: their moment estimates, and their inverses in linear time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.products import dot
from jaxglm.numerics.roots import find_root
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon

_HIGHEST = 0.999
Columns = Float[Array, "n q"]


class CorrelationStructure(NamedTuple):
    """A kind of working correlation. An unstructured one knows how many groups and times it has."""

    kind: str
    groups: int = 0
    times: int = 0


class Sequence:
    """Each row's neighbours in time, among the rows in use of its group."""

    def __init__(self, group: Int[Array, " n"], time: Array | None, used: Bool[Array, " n"]):
        index = jnp.arange(len(used))
        order = jnp.lexsort((index if time is None else time, jnp.where(used, group, -1)))
        back = jnp.zeros_like(order).at[order].set(index)
        follows = (group[order] == jnp.roll(group[order], 1)) & jnp.roll(used[order], 1)
        follows &= index > 0
        self.position = (index - jax.lax.cummax(jnp.where(follows, 0, index)))[back]
        self.follows, self.leads = follows[back], jnp.roll(follows, -1)[back]
        self.before, self.after = jnp.roll(order, 1)[back], jnp.roll(order, -1)[back]
        time = self.position if time is None else time
        self.gap = jnp.where(self.follows, time - time[self.before], 1)


class Correlation:
    """Independence; and what the other kinds share. A removed row has a residual of 0."""

    def __init__(
        self, structure: CorrelationStructure, group: Array, time: Array | None, used: Array
    ):
        self.structure, self.group, self.used = structure, jnp.where(used, group, 0), used

    def estimate(self, residuals: Rows) -> Array:
        """The parameters, from residuals whose mean square is 1."""
        return jnp.zeros((), residuals.dtype)

    def solve(self, parameters: Array, values: Columns) -> Columns:
        """R⁻¹ times each column."""
        return values

    def reported(self, parameters: Array) -> Array:
        return parameters


class Exchangeable(Correlation):
    """One correlation for every pair. It is kept within the range that the largest group allows."""

    def _sums(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.group, len(values))

    def estimate(self, residuals: Rows) -> Scalar:
        sizes = self._sums(self.used.astype(residuals.dtype))
        products = jnp.sum(self._sums(residuals) ** 2) - jnp.sum(residuals**2)
        alpha = products / jnp.maximum(jnp.sum(sizes * (sizes - 1)), 1)
        return jnp.clip(alpha, -0.99 / jnp.maximum(jnp.max(sizes) - 1, 1), _HIGHEST)

    def solve(self, parameters: Scalar, values: Columns) -> Columns:
        sizes = self._sums(self.used.astype(values.dtype))
        shared = self._sums(values) * (parameters / (1 + (sizes - 1) * parameters))[:, None]
        return (values - shared[self.group]) / (1 - parameters)


class Autoregressive(Correlation):
    """α to the power of the time between two rows. Inside, time is in units of the shortest gap."""

    def __init__(
        self, structure: CorrelationStructure, group: Array, time: Array | None, used: Array
    ):
        super().__init__(structure, group, time, used)
        self.rows = Sequence(group, time, used)
        least = jnp.min(self.rows.gap, where=self.rows.follows, initial=jnp.max(self.rows.gap))
        self.least, self.steps = least, jnp.where(self.rows.follows, self.rows.gap / least, 1)

    def estimate(self, residuals: Rows) -> Scalar:
        """The α at which the products of neighbours have their expected sum."""
        follows, steps = self.rows.follows, self.steps.astype(residuals.dtype)
        products = jnp.where(follows, residuals * residuals[self.rows.before], 0)
        count = jnp.maximum(jnp.sum(follows), 1)
        mean = jnp.sum(products) / count
        target = jnp.log(jnp.clip(mean, 1e-30, _HIGHEST))

        pairs = follows | ~jnp.any(follows)

        def residual(rate: Scalar) -> Scalar:
            return target + jnp.log(count) - jax.nn.logsumexp(-rate * steps, where=pairs)

        # The start is exact for equal gaps, and otherwise too low, by Jensen's inequality.
        start = -target / jnp.mean(steps, where=pairs)
        rate = find_root(residual, start, 0, epsilon(start) ** 0.6)
        # A negative α has only whole powers, and is read from the nearest neighbours alone.
        nearest = follows & (steps < 1.001)
        negative = jnp.sum(products * nearest) / jnp.maximum(jnp.sum(nearest), 1)
        whole = jnp.all(jnp.abs(steps - jnp.round(steps)) < 1e-3)
        return jnp.where(mean > 0, jnp.exp(-rate), jnp.clip(negative, -_HIGHEST, 0) * whole)

    def solve(self, parameters: Scalar, values: Columns) -> Columns:
        rows, steps = self.rows, self.steps.astype(values.dtype)
        size = jnp.abs(jnp.where(parameters == 0, 1, parameters)) ** steps * (parameters != 0)
        flipped = (parameters < 0) & (jnp.round(steps) % 2 == 1)
        rho = jnp.where(rows.follows, jnp.where(flipped, -size, size), 0)[:, None]
        news = (values - rho * values[rows.before]) / (1 - rho**2)
        return news - jnp.where(rows.leads[:, None], (rho * news)[rows.after], 0)

    def reported(self, parameters: Scalar) -> Scalar:
        size = jnp.abs(jnp.where(parameters == 0, 1, parameters)) ** (1 / self.least)
        return (jnp.sign(parameters) * size).astype(parameters.dtype)


class Unstructured(Correlation):
    """A correlation for each pair of times. If those are not positive definite, a fit fails."""

    def __init__(
        self, structure: CorrelationStructure, group: Array, time: Array | None, used: Array
    ):
        super().__init__(structure, group, time, used)
        time = Sequence(group, None, used).position if time is None else time.astype(int)
        self.time = jnp.where(used, time, 0)

    def _table(self, values: Array) -> Array:
        shape = (self.structure.groups, self.structure.times, *values.shape[1:])
        return jnp.zeros(shape, values.dtype).at[self.group, self.time].add(values)

    def estimate(self, residuals: Rows) -> Float[Array, "times times"]:
        table, seen = self._table(residuals), self._table(self.used.astype(residuals.dtype))
        products = dot(table.T, table) / jnp.maximum(dot(seen.T, seen), 1)
        return jnp.where(jnp.eye(len(products), dtype=bool), 1, products)

    def solve(self, parameters: Array, values: Columns) -> Columns:
        def one(seen: Array, values: Array) -> Array:
            R = jnp.where((seen > 0) & (seen[:, None] > 0), parameters, jnp.eye(len(seen)))
            inverse, log_det = symmetric_inverse(R.astype(values.dtype))
            return jnp.where(jnp.isnan(log_det), jnp.nan, dot(inverse, values))

        solved = jax.vmap(one)(self._table(self.used.astype(int)), self._table(values))
        return solved[self.group, self.time]


CORRELATIONS: dict[str, type[Correlation]] = {
    "independence": Correlation,
    "exchangeable": Exchangeable,
    "ar1": Autoregressive,
    "unstructured": Unstructured,
}
