"""`check_family`: where a family is not convex, not normalised or not accurate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxglm.families.base import Family
from jaxglm.families.ranks import has_scalar_response, shape_of, takes_vectors
from jaxglm.families.vector import search_domain
from jaxglm.methods.maxent.quadrature import Interval, Nodes
from jaxglm.numerics.precision import evaluating, host_dtype
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import derivative
from jaxglm.runtime.arguments import resolve_link

_SIZES = 2.0 ** np.arange(-10, 5.6, 0.125)
_LINE = np.concatenate([-_SIZES[::-1], [0], _SIZES])
_Derivatives = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Array, ...]]
_Support = ArrayLike | tuple[float, float] | None


@dataclass(frozen=True)
class FamilyReport:
    """What `check_family` found. It is true if nothing is wrong, and prints as a list."""

    convexity: tuple[str, ...]
    normalisation: tuple[str, ...]
    accuracy: tuple[str, ...]
    unchecked: tuple[str, ...]

    @property
    def problems(self) -> tuple[str, ...]:
        return self.convexity + self.normalisation + self.accuracy

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        notes = (f"Not checked: {note}" for note in self.unchecked)
        return "\n".join([*(self.problems or ["No problem found."]), *notes])


def check_family(
    family: Family,
    *,
    y: ArrayLike | None = None,
    support: ArrayLike | tuple[float, float] | None = None,
) -> FamilyReport:
    """Look for faults in a family, along lines of θ that reach 45 from a point in its domain.

        print(jg.check_family(MyFamily()))

    Args:
        y: any one response. Needed only where responses are vectors.
        support: the points, or the interval (low, high), on which the density should sum to 1. By
            default the counts, the integers and the real numbers are tried in turn.
    """
    resolve_link(family, "log")
    with evaluating(dtype := host_dtype()), np.errstate(all="ignore"):
        sample = jnp.asarray(0.5 if y is None else y, dtype)
        if sample.ndim > 1:
            raise ValueError(f"y must be one response, such as y[0]; got shape {sample.shape}.")
        vector = takes_vectors(family, 2) is True or sample.ndim > 0
        if vector and not sample.ndim and not has_scalar_response(family):
            raise ValueError(f"A response of {type(family).__name__} is a vector: give one as y.")
        origin, directions = np.zeros(()), np.ones(1)
        if vector:
            (k,) = shape_of(family.statistic, sample.shape) or (0,)
            origin = np.asarray(search_domain(family, k, dtype, sample))
            slanted = np.random.default_rng(0).uniform(-1, 1, (4, k))
            directions = np.concatenate([np.eye(k)[:8], slanted])
        elif (hint := family.initial(sample)) is not None:
            origin = np.asarray(hint)
        derivatives = _derivatives(family)
        lines = [_Line(origin, np.asarray(direction), derivatives) for direction in directions]
        convexity = [next((fault for line in lines for fault in line.convexity()), None)]
        accuracy = next(filter(None, (list(line.accuracy()) for line in lines)), [])
        normalisation, unchecked = [], []
        if not family.has_density:
            unchecked = ["normalisation, because there is no log_base_measure."]
        elif sample.ndim and support is None:
            unchecked = ["normalisation, which for vector responses needs the points as support."]
        else:
            thetas = [theta for line in lines[:2] for theta in line.moderate()]
            normalisation = list(_normalisation(family, thetas, support)) if thetas else []
    return FamilyReport(
        tuple(filter(None, convexity)), tuple(normalisation), tuple(accuracy), tuple(unchecked)
    )


def _derivatives(family: Family) -> _Derivatives:
    def one(origin: Array, direction: Array, t: Scalar) -> tuple[Array, ...]:
        def along(t: Scalar) -> Scalar:
            return family.log_partition(origin + t * direction)

        allowed = jnp.all(family.in_domain(origin + t * direction))
        return along(t), derivative(along)(t), derivative(derivative(along))(t), allowed

    return jax.jit(jax.vmap(one, (None, None, 0)))


def _show(theta: np.ndarray) -> str:
    return np.array2string(np.asarray(theta), formatter={"float": "{:.3g}".format})


class _Line:
    """A and its first two derivatives along one line."""

    def __init__(self, origin: np.ndarray, direction: np.ndarray, derivatives: _Derivatives):
        self.origin, self.direction, self.derivatives = origin, direction, derivatives
        self.value, self.mean, self.variance, self.allowed = self.at(_LINE)
        self.inside = np.isfinite(self.value) & self.allowed
        size = (
            np.abs(self.value)
            + np.abs(self.mean)
            + np.minimum(self.mean**2, 1e4 * np.abs(self.mean))
        )
        self.concave = self.inside & (self.variance < -1e-7 * size)

    def at(self, t: np.ndarray) -> list[np.ndarray]:
        values = self.derivatives(self.origin, self.direction, np.resize(t, _LINE.shape))
        return [np.asarray(a)[: len(t)] for a in values]

    def theta(self, t: float) -> np.ndarray:
        return self.origin + t * self.direction

    def nearest(self, where: np.ndarray) -> str:
        return _show(self.theta(min(_LINE[where], key=abs)))

    def moderate(self) -> list[np.ndarray]:
        usable = _LINE[self.inside & (self.variance > 0)]
        # Well inside the domain, where the density is easy to integrate.
        inner = usable[np.isfinite(self.at(2.5 * usable)[0])]
        picks = {
            min(inner, key=lambda t, aim=aim: abs(t - aim))
            for aim in (-1.5, -0.5, 0.5)
            if inner.size
        }
        return [self.theta(t) for t in sorted([t for t in picks if abs(t) > 0.1] or picks)]

    def convexity(self) -> Iterator[str]:
        if not self.inside.any():
            yield "A is not finite anywhere that was tried. Give `initial`, for a θ in its domain."
        elif self.concave.any():
            yield (
                f"A is not convex: the variance is negative at θ = {self.nearest(self.concave)}. "
                "Check its sign, or exclude that region with `in_domain`."
            )
        elif not np.any(self.variance[self.inside] > 0):
            yield f"A is flat along {_show(self.direction)}: a statistic is redundant."

    def accuracy(self) -> Iterator[str]:
        if not self.inside.any():
            return
        first, last = np.flatnonzero(self.inside)[[0, -1]]
        index = np.arange(len(_LINE))
        between = (index >= first) & (index <= last) & self.allowed
        if (holes := between & ~np.isfinite([self.value, self.mean, self.variance]).all(0)).any():
            yield f"A or a derivative is not finite at θ = {self.nearest(holes)}, in its domain."
        # The fourth difference of a smooth function's logarithm is all rounding error.
        step = 1e-3 * np.maximum(np.abs(_LINE), 1e-3)
        logs = [np.log(self.at(_LINE + j * step)[2]) for j in range(-2, 3)]
        noise = np.abs(np.diff(logs, 4, axis=0)[0]) / 8
        clear = np.all([np.isfinite(self.at(_LINE + j * step)[0]) for j in (-100, 100)], axis=0)
        noisy = self.inside & ~holes & ~self.concave & clear & ~(noise < 1e-6)
        if noisy.any():
            yield (
                "The variance has lost accuracy, to fewer than 6 digits, "
                f"at θ = {self.nearest(noisy)}. "
                "Write A with the functions in jaxglm.special, whose derivatives do not cancel."
            )
        for inner, outer in ((first, first - 1), (last, last + 1)):
            if 0 <= outer < len(_LINE) and self.allowed[outer]:
                yield from self._overflow(float(_LINE[inner]), float(_LINE[outer]))

    def _overflow(self, inner: float, outer: float) -> Iterator[str]:
        """At a true end of the domain the mean grows without bound; at an overflow it does not."""
        width = outer - inner
        for _ in range(4):
            t = np.linspace(inner, outer, len(_LINE))
            k = max(int(np.argmin(np.isfinite(self.at(t)[0]))), 1)
            inner, outer = t[k - 1], t[k]
        value, mean, *_ = self.at(inner - width * np.array([1e-6, 1e-3]))
        if (
            abs(value[0]) < 1e100
            and not np.inf > abs(mean[0] - mean[1]) > 0.1 * abs(mean[1]) + 1e-3
        ):
            yield (
                f"A overflows at θ = {_show(self.theta(inner))}, where it is only {value[0]:.3g}. "
                "Write it with the functions in jaxglm.special, such as log_expm1."
            )


def _quadrature(low: float, high: float) -> tuple[Rows, Rows]:
    u = np.linspace(-6.5, 6.5, 8001)
    whole = np.isinf(low) and np.isinf(high)
    nodes = Nodes(*map(jnp.asarray, (np.sinh(u), np.log(np.cosh(u) * (u[1] - u[0])), u)))
    x, log_weight = nodes.on(
        Interval(*(None if np.isinf(e) else jnp.asarray(e, float) for e in (low, high)))
    )
    return x, jnp.where(whole | ((x > low) & (x < high)), log_weight, -np.inf)


def _normalisation(family: Family, thetas: list[np.ndarray], support: _Support) -> Iterator[str]:
    if support is None:
        counts, integers = np.arange(20_000.0), np.arange(-10_000.0, 10_000)
        ranges = [(0, np.inf), (0, 1), (-np.inf, np.inf), (-np.pi, np.pi)]
        rules = [(x, 0) for x in (counts, counts[1:], counts[:2], integers)]
        rules += [_quadrature(*ends) for ends in ranges]
    elif isinstance(support, tuple) and len(support) == 2:
        rules = [_quadrature(*support)]
    else:
        rules = [(np.asarray(support, float), 0)]

    def log_density(y: Array, theta: Array) -> Scalar:
        value = jnp.sum(theta * family.statistic(y)) - family.log_partition(theta)
        value += jnp.sum(family.log_base_measure(y, jnp.ones(())))
        return jnp.where(jnp.all(family.in_support(y)) & (value < jnp.inf), value, -jnp.inf)

    table = jax.jit(jax.vmap(jax.vmap(log_density, (0, None)), (None, 0)))
    logs = np.array([jax.nn.logsumexp(table(x, np.array(thetas)) + w, axis=1) for x, w in rules])
    # The support on which the total is nearest 1, or else does not depend on θ.
    misses, spreads = np.abs(logs).max(axis=1), np.ptp(logs, axis=1)
    scores = np.where((spreads < 1e-6) & (len(thetas) > 1), 1e-6 * misses, misses + 1e-3)
    best = logs[np.argmin(np.nan_to_num(scores, nan=np.inf))]
    if not np.abs(best).max() < 1e-6:
        worst = np.argmax(np.abs(best))
        advice = " If the support is none of the usual ones, give it." if support is None else ""
        yield (
            f"The density is not normalised: its total is {np.exp(min(best[worst], 700)):.6g} at "
            f"θ = {_show(thetas[worst])}. Check log_base_measure against A.{advice}"
        )
