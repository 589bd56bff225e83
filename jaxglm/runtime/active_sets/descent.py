"""Proximal Newton along falling strengths, on working sets chosen by the strong rule.

What it finds is only a proposal, which `runtime.active_sets.fit` checks. For a tall X a Hessian
costs many gradients, and a gradient at several strengths little more than one. So there the
strengths go in blocks that share a Hessian, and each corrects its copy by BFGS.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpocon, dpotrf, dpotri, dpstrf

from jaxglm.runtime.active_sets.columns import WorkingSet, transposed_product
from jaxglm.runtime.active_sets.norms import Norm
from jaxglm.runtime.memory import refuse_bytes

_CHEAP = 2**26  # multiply-adds in a Hessian that is formed for every step
_RATIO = 0.6  # the least of one strength to the one before; more are put in between
_MOST_STEPS = 200
_ROUGH, _HIDDEN, _STALLED = 1e-3, 1e-5, 3e-7  # root mean squares of steps in η


class Terms(NamedTuple):
    """The rows' terms at one strength, or with a first axis for several."""

    loss: Any
    score: np.ndarray
    curvature: Any
    mass: Any
    """The sum of the curvatures, in the predictors' units."""


class Point(NamedTuple):
    """Where the descent ended at one strength."""

    coef: np.ndarray
    df: float
    """The effective number of coefficients."""
    iterations: int
    converged: bool


@dataclass
class _Iterate:
    """The state at one strength, on a working set."""

    norm: Norm
    l2: np.ndarray
    x: np.ndarray
    gradient: np.ndarray
    """The loss's alone, as is H."""
    H: np.ndarray
    value: float
    step: np.ndarray
    length: float = 1.0
    decrement: float = np.inf
    gap: float = np.inf
    """How far the step moves any gradient, as a share of its L1 weight."""
    iterations: int = 0
    converged: bool = False
    done: bool = False

    def penalty(self, x: np.ndarray) -> float:
        return self.norm.value(x) + float(self.l2 @ x**2 / 2)

    def find_step(self) -> None:
        H = self.H + np.diag(self.l2) if self.l2.any() else self.H
        z = self.norm.minimum(H, self.gradient + self.l2 * self.x, self.x)
        self.done, self.length = z is None, 1.0
        self.step = 0 * self.x if z is None else z - self.x
        self.decrement = abs(float(self.step @ (change := H @ self.step)))
        l1 = self.norm.weights
        self.gap = np.max(self.norm.sizes(change) / l1, where=l1 > 0, initial=0)

    def correct(self, gradient: np.ndarray) -> None:
        """The BFGS update, for the step that has just been taken."""
        s, y = self.length * self.step, gradient - self.gradient
        if (expected := s @ (Hs := self.H @ s)) > 0 and 0.1 < s @ y / expected < 10:
            self.H = self.H + np.stack([y, Hs], 1) @ np.stack([y / (s @ y), -Hs / expected])


@dataclass(frozen=True)
class Descent:
    """The loss plus strength · (norm(β) + Σ l2 β² / 2), in the coefficients that are `free`."""

    X: Any
    loadings: np.ndarray
    terms: Callable[..., Terms]
    """From X β at several strengths, and optionally whether to take the expected information."""
    block: int
    norm: Norm
    l2: np.ndarray
    free: np.ndarray

    @property
    def l1(self) -> np.ndarray:
        return self.norm.weights

    def linear(self, coef: np.ndarray) -> np.ndarray:
        """X β, as (strengths, m, n), for each row of `coef`."""
        some = WorkingSet(self.X, self.loadings, np.flatnonzero(coef.any(axis=0)))
        return some.mv(coef[:, some.members])

    def gradients(self, coef: np.ndarray) -> tuple[np.ndarray, Terms]:
        """The loss's gradient in every coefficient, for each row of `coef`."""
        terms = self.terms(self.linear(coef))
        return transposed_product(self.X, self.loadings, terms.score), terms

    def along(
        self, strengths: np.ndarray, coef: np.ndarray, tolerance: float, df: bool
    ) -> Iterator[Point]:
        """A point for each of the falling strengths, from the fit of the unpenalised columns.

        `tolerance` is for the root mean square of the last step in η, in the link's unit.
        """
        (gradient,), at = self.gradients(coef[None])
        at, last = Terms(*(a[0] for a in at)), self._pressures(gradient).max(initial=0)
        yield from [Point(coef, 0.0, 0, True)] * np.count_nonzero(strengths >= last)
        grid, wanted = _filled_in(strengths[~(strengths >= last)], last)
        for first in range(0, len(grid), self.block):
            block, asked = grid[first : first + self.block], wanted[first : first + self.block]
            floor = max(2 * block[-1] - max(last, block[0]), block[-1] / 2)
            members = self._grown(
                self.free & ((coef != 0) | (self.l1 == 0)), self._pressures(gradient), floor
            )
            coefs, iterations = np.tile(coef, (len(block), 1)), np.zeros(len(block), int)
            while True:
                working = WorkingSet(self.X, self.loadings, np.flatnonzero(members))
                states, G, ends = self._solve(working, block, coef, gradient, at, tolerance, asked)
                coefs[:, working.members] = [state.x for state in states]
                iterations += [state.iterations for state in states]
                gradients = self._whole_gradients(working, states, ends)
                pressures = self._pressures(gradients) / block[:, None]
                worst = np.where(members, 0, pressures.max(axis=0))
                if not (np.any(worst > 1) and all(state.converged for state in states)):
                    break
                members = self._grown(members, worst, 1.0)
                coef, gradient, at = coefs[0].copy(), gradients[0], ends[0]
            for k in np.flatnonzero(asked):
                # The last step is too short to need a line search. The next strengths start before
                # it, where the gradient is known.
                state, end = states[k], coefs[k].copy()
                state.x = end[working.members] = state.x + state.converged * state.step
                count = self._df(working, state, G) if df else np.nan
                yield Point(end, count, iterations[k], state.converged)
            if states[-1].converged:
                coef, gradient, at, last = coefs[-1].copy(), gradients[-1], ends[-1], block[-1]

    def _pressures(self, gradient: np.ndarray) -> np.ndarray:
        """The strength below which each coefficient would leave 0."""
        penalised = self.free & (self.l1 > 0)
        return self.norm.sizes(gradient * self.free) * (penalised / np.where(penalised, self.l1, 1))

    def _grown(self, members: np.ndarray, pressures: np.ndarray, floor: float) -> np.ndarray:
        """With the coefficients whose pressure is above a floor, or the first of them."""
        pressures = np.where(members, 0, pressures)
        most = max(members.sum() // 2, 64 * self.block)
        entering = np.flatnonzero(pressures > floor)
        members = members.copy()
        members[entering[np.argsort(-pressures[entering])[:most]]] = True
        members = self.free & (self.norm.sizes(members) > 0)
        return self.free if 2 * members.sum() > self.free.sum() and self.block > 1 else members

    def _whole_gradients(
        self, working: WorkingSet, states: list[_Iterate], ends: list[Terms]
    ) -> np.ndarray:
        if len(working.members) < self.free.sum():
            return transposed_product(self.X, self.loadings, np.stack([end.score for end in ends]))
        gradients = np.zeros((len(states), len(self.free)))
        gradients[:, working.members] = [state.gradient for state in states]
        return gradients

    def _hessian(self, working: WorkingSet, w: np.ndarray, single: bool) -> tuple[np.ndarray, bool]:
        """In float32 if it is costly and well conditioned; and whether it was."""
        if single and len(working.members):
            H = working.gram(w, True)
            sizes = np.sqrt(H.diagonal())
            scaled = H / sizes / sizes[:, None]
            factor, failed = dpotrf(scaled)
            if not failed and dpocon(factor, np.abs(scaled).sum(axis=0).max())[0] > 1e-4:
                return H, True
        return working.gram(w), False

    def _solve(
        self,
        working: WorkingSet,
        strengths: np.ndarray,
        coef: np.ndarray,
        gradient: np.ndarray,
        at: Terms,
        tolerance: float,
        asked: np.ndarray,
    ) -> tuple[list[_Iterate], np.ndarray, list[Terms]]:
        """Each strength's optimum on the working set, from one point; the last Hessian that was
        formed; and each one's terms."""
        members, size = working.members, len(working.members)
        remedy = "Ask for greater strengths or a greater l1_ratio."
        refuse_bytes(8 * size**2 * (len(strengths) + 5), f"{size:,} active coefficients", remedy)
        cheap = self.X.shape[0] * size**2 < _CHEAP
        G, single = self._hessian(working, at.curvature, self.block > 1 and not cheap)
        x, states, ends = coef[members], [], [at] * len(strengths)
        for strength in strengths:
            norm, l2 = self.norm.of(members, strength), strength * self.l2[members]
            states.append(state := _Iterate(norm, l2, x, gradient[members], G, 0.0, x))
            state.value = at.loss + state.penalty(x)
            state.find_step()
        for _ in range(_MOST_STEPS):
            for state, end, exact in zip(states, ends, asked, strict=True):
                short = state.decrement <= (tolerance if exact else _ROUGH) ** 2 * end.mass
                if not state.done and short and (state.gap < 5e-3 or not exact):
                    state.converged = state.done = True
            if not (going := [k for k, state in enumerate(states) if not state.done]):
                break
            trials = np.array([states[k].x + states[k].length * states[k].step for k in going])
            terms, fresh = self.terms(working.mv(trials)), None
            slopes = working.rmv(terms.score)
            for k, trial, slope, *own in zip(going, trials, slopes, *terms, strict=True):
                state, end = states[k], Terms(*own)
                value, before = end.loss + state.penalty(trial), state.decrement
                # Rounding hides the change in the loss over a very short step.
                fell = value <= state.value - 1e-4 * state.length * before + 1e-13 * abs(value)
                hidden = before < _HIDDEN**2 * ends[k].mass
                if not ((fell or hidden) and np.isfinite(value + slope.sum())):
                    state.length /= 2
                    state.done = state.length < 1e-10
                    continue
                if cheap:
                    G = state.H = working.gram(end.curvature)
                else:
                    state.H = state.H * (end.mass / ends[k].mass)
                    state.correct(slope)
                shortened, ends[k] = state.length < 1, end
                state.x, state.gradient, state.value = trial, slope, value
                state.iterations += 1
                state.find_step()
                # Along nearly dependent columns rounding stops the steps from shrinking.
                if 0.9 * before < state.decrement < _STALLED**2 * end.mass and not state.done:
                    state.converged = state.done = True
                elif not cheap and fresh is None and (shortened or state.decrement > 0.1 * before):
                    G, single = fresh = self._hessian(working, end.curvature, single)
                    state.H = G
                    state.find_step()
        return states, G, ends

    def _df(self, working: WorkingSet, state: _Iterate, G: np.ndarray) -> float:
        """The number of independent penalised coefficients that are not 0, less what the penalty's
        curvature takes. Any weights give the rank, but that trace needs the optimum's own."""
        l1 = state.norm.weights
        active = np.flatnonzero((state.norm.sizes(state.x) > 0) | (l1 == 0))
        if len(active) == (others := np.sum(l1 == 0)):
            return 0.0
        H = G[active][:, active]
        P = np.diag(state.l2[active]) + state.norm.of(active).curvature(state.x[active])
        if P.any():
            own = WorkingSet(self.X, self.loadings, working.members[active])
            H = own.gram(self.terms(own.mv(state.x[None, active]), True).curvature[0])
        H = H + P
        sizes = np.sqrt(H.diagonal())
        H /= (scales := np.outer(sizes := np.where(sizes > 0, sizes, 1), sizes))
        # An unpenalised coefficient that diverges has no information left, and counts all the same.
        H[np.diag_indices_from(H)] += (l1[active] == 0) * 1e-11
        factor, order, rank, _ = dpstrf(H, tol=2e-13)
        if not P.any():
            return rank - others
        kept, upper = order[:rank] - 1, np.triu(dpotri(factor[:rank, :rank])[0])
        P = (P / scales)[kept][:, kept]
        return rank - others - 2 * np.sum(upper * P) + upper.diagonal() @ P.diagonal()


def _filled_in(strengths: np.ndarray, largest: float) -> tuple[np.ndarray, np.ndarray]:
    """Falling strengths with no long jump from λ_max on, and which of them were asked for."""
    grid, wanted, last = [], [], largest
    for strength in strengths:
        while strength < _RATIO * last and last > 1e-8 * largest:
            grid.append(last := last * _RATIO**0.5)
            wanted.append(False)
        grid.append(strength)
        wanted.append(True)
        last = min(last, strength)
    return np.array(grid), np.array(wanted, bool)
