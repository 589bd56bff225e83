"""One candidate column added to a model whose fit without it is known."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.designs.bordered import Bordered
from jaxglm.estimation.certificate import certify
from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.comparisons import ratio_as_f
from jaxglm.inference.fitted import Fitted, constant_basis
from jaxglm.inference.report import Estimates, report
from jaxglm.inference.restricted import penalised_drop
from jaxglm.numerics.basis import Basis, reciprocal_scale
from jaxglm.numerics.ldl import ldl
from jaxglm.numerics.products import dot, gram, project
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import epsilon, root
from jaxglm.numerics.tails import log_two_sided
from jaxglm.penalties.firth import Firth
from jaxglm.solvers.base import EarlyExit


class Null(NamedTuple):
    """The fit without a candidate, less its separated rows, on which no candidate can improve."""

    problem: Problem
    """With the fit's η as its offset, so that every candidate starts from zeros."""
    basis: Basis
    score: Rows
    w: Rows
    solved: Float[Array, "p n"]
    """H⁻¹ Qᵀ W: the coefficients of a column's weighted regression on the covariates."""
    estimates: Estimates
    rounding: Scalar
    """The Pearson statistic that rounding alone could give an exact fit."""

    @staticmethod
    def of(problem: Problem, estimates: Estimates) -> "Null":
        fitted = Fitted.of(problem, estimates)
        model, w = fitted.model, fitted.model.terms(fitted.eta, True).curvature
        gone = jnp.any(estimates.diverging) & (
            jnp.abs(w) <= epsilon(w) ** 0.8 * jnp.maximum(jnp.max(w), 1)
        )
        frequency = jnp.where(fitted.regular & ~gone, model.data.frequency, 0)
        sizes = dot(problem.matrix.cleaned() ** 2, estimates.coef**2) + model.data.offset**2
        problem = problem._replace(offset=fitted.eta, frequency=frequency, start=None)
        basis = problem.matrix.with_rows(constant_basis(problem))._replace(null=None, scale=None)
        model = Model.of(problem)
        _, score, w = model.terms(model.predictors(0 * w), True)
        solved = dot(model.design(basis).inverse(w, None, True)[0], basis.Qt * w)
        # What the solver's tolerance left of the covariates' score is taken out.
        score -= dot(project(basis.Qt, score), solved)
        rounding = (2 * epsilon(w)) ** 2 * jnp.sum(w * (sizes + model.domain.null.unit**2))
        return Null(problem, basis, score, w, solved, estimates, rounding)

    @property
    def used(self) -> Bool[Array, " n"]:
        return self.problem.matrix.used_rows()

    @property
    def status(self) -> Int[Array, ""]:
        return jnp.where(
            self.estimates.status == Status.SEPARATED, Status.CONVERGED, self.estimates.status
        )

    @property
    def has_dispersion(self) -> Bool[Array, ""]:
        """Whether φ is known. An exact fit leaves no degree of freedom to estimate it."""
        given = not isinstance(self.problem.dispersion, str)
        return (self.estimates.dispersion > 0) & (given | (self.estimates.df_dispersion > 0))

    @property
    def dispersion(self) -> Scalar:
        """φ, or 1 if it is not known."""
        return jnp.where(self.has_dispersion, self.estimates.dispersion, 1)

    def pearson(self, score: Rows) -> Scalar:
        """Pearson's statistic for the rows' scores."""
        return jnp.sum(jnp.where(self.w > 0, score * (score / jnp.where(self.w > 0, self.w, 1)), 0))

    def residual(self, g: Rows) -> tuple[Rows, Bool[Array, ""], Int[Array, ""]]:
        """What the covariates leave of a candidate, whether that is anything, and a status."""
        finite, used, Qt = jnp.all(jnp.isfinite(g)), self.used, self.basis.Qt
        g = jnp.where(finite, g, 0)
        left = g - dot(project(self.solved, g), Qt)
        left = jnp.where(used, left - dot(project(self.solved, left), Qt), 0)
        varies = jnp.max(g, where=used, initial=-jnp.inf) > jnp.min(g, where=used, initial=jnp.inf)
        least = max(1e-22, (50 * epsilon(g)) ** 2) * jnp.sum(jnp.abs(self.w) * g**2)
        real = varies & (jnp.sum(jnp.abs(self.w) * left**2) > least)
        return left, real, jnp.where(finite, self.status, Status.INVALID)

    def table(self) -> Float[Array, "p+2 n"]:
        """Rows whose products with a candidate g give Σ w g, its score, and its projection."""
        H = jax.lax.stop_gradient(gram(self.basis.Qt, self.w))  # no traced scan reads the table
        factors = ldl(H, 4 * epsilon(H))
        whitened = dot(
            factors.lower * jnp.sqrt(factors.reciprocals)[:, None], self.basis.Qt * self.w
        )
        return jnp.concatenate([self.w[None], self.score[None], whitened])


class Association(NamedTuple):
    """One candidate's test."""

    statistic: Scalar
    log_pvalues: Scalar
    coef: Scalar
    stderr: Scalar
    status: Int[Array, ""]

    @staticmethod
    def of(
        chi_square: Array, coef: Array, stderr: Array, status: Array, df: Array | None
    ) -> "Association":
        log = log_two_sided(jnp.where(jnp.isnan(chi_square), jnp.nan, root(chi_square)), df)
        return Association(chi_square, log, coef, stderr, jnp.asarray(status, jnp.int32))


def imputed(g: Array, missing: Array | None, used: Bool[Array, " n"], dtype: jnp.dtype) -> Rows:
    """Candidates, along the last axis, with their mean over the rows in use for each gap."""
    if missing is None:
        return g.astype(dtype)
    known, g = used & (g != missing) & (g == g), g.astype(dtype)
    g = jnp.where(known, g, 0)
    mean = jnp.sum(g, -1, keepdims=True) / jnp.maximum(jnp.sum(known, -1, keepdims=True), 1)
    return jnp.where(known, g, jnp.where(used, mean, 0))


def refit(
    null: Null, g: Rows, lr: bool, early_exit: EarlyExit
) -> tuple[Association, Bool[Array, ""]]:
    """The Wald or likelihood-ratio test, by a fast fit; and whether it only needs more time.

    A candidate that is nonzero only in rows that it can carry to their edges is separated, as a
    rare variant with no cases is. Its limit is the fit of the other rows.
    """
    left, real, status = null.residual(g)
    whole, shared = Model.of(null.problem), null.basis
    recession = whole.domain.recession(whole.data)
    pull = jnp.sign(g) * (0 if recession is None else recession.sides)
    carriers = whole.data.used & (g != 0)
    upwards = jnp.all(~carriers | (pull > 0))
    separated = real & (upwards | jnp.all(~carriers | (pull < 0)))
    model, kept = whole.without(carriers & separated), real & ~separated
    scale = jnp.where(kept, reciprocal_scale(jnp.max(jnp.abs(left))), 0)
    design, solver, mixed = (
        Bordered.of(shared, left, scale),
        null.problem.solver,
        model.allows_mixed_precision,
    )
    objective, basis, column = model.objective(design, mixed), design.basis, design.column
    start = (
        jnp.zeros_like(basis.reach)
        .at[-1]
        .set(-jnp.sum(column * null.score) / jnp.maximum(jnp.sum(null.w * column**2), 1e-30))
    )
    # The score's step is the first of Newton's. Where it is long, the line search must take it.
    near = model.domain.unconstrained & (objective.design.reach(start) < objective.unit)
    start = jnp.where(real & (status == Status.CONVERGED), jnp.where(near, start, 0), jnp.nan)
    x, iterations, converged, interrupted = solver.minimise(objective, start, early_exit)
    certificate = certify(model, objective, x, refine=False)
    ok = converged & certificate.accurate & certificate.interior
    x = x - certificate.step if mixed else x
    full = report(
        Optimum(replace(model, valid=jnp.array(True)), objective, x, certificate, iterations, ok)
    )
    full = full._replace(
        status=jnp.where(ok, jnp.where(separated, Status.SEPARATED, status), Status.NOT_CONVERGED),
        coef=jnp.where(separated, jnp.where(upwards, jnp.inf, -jnp.inf), full.coef),
    )
    return _summed_up(null, full, real, status, lr), interrupted & certificate.interior


def with_candidate(null: Null, g: Rows) -> Problem:
    """The whole problem of one candidate, for the fits that `refit` cannot make."""
    X = jnp.column_stack([null.problem.X, jnp.where(jnp.isfinite(g), g, 0)])
    return null.problem._replace(X=X)


def from_whole_fit(null: Null, g: Rows, full: Estimates, lr: bool) -> Association:
    """The test, from the estimates of `with_candidate`."""
    _, real, status = null.residual(g)
    limit = jnp.where(full.coef > 0, jnp.inf, -jnp.inf)
    full = full._replace(coef=jnp.where(full.diverging, limit, full.coef))
    return _summed_up(null, full, real & ~full.aliased[-1], status, lr)


def firth_refit(
    problem: Problem, null: Null, g: Rows, fit: Callable[[Problem], Estimates]
) -> Association:
    """A candidate's Firth fit and its penalised test. `problem` has the separated rows too."""
    whole = problem._replace(X=jnp.column_stack([problem.X, g]), penalty=Firth(), start=None)
    full = fit(whole)
    last = jnp.arange(whole.p) == problem.p
    drop = penalised_drop(Fitted.of(whole, full), last, 0 * full.coef)
    known = null.residual(g)[1] & (full.status == Status.CONVERGED)
    values = (
        jnp.where(known, a, jnp.nan)
        for a in (drop / full.dispersion, full.coef[-1], full.stderr[-1])
    )
    chi_square, coef, stderr = values
    return Association.of(chi_square, coef, stderr, full.status, None)


def _summed_up(null: Null, full: Estimates, real: Array, status: Array, lr: bool) -> Association:
    real &= status == Status.CONVERGED
    known, coef, stderr = real & (full.status <= Status.BOUNDARY), full.coef[-1], full.stderr[-1]
    stderr = jnp.where(null.has_dispersion, stderr, jnp.nan)
    shape, df = null.problem.alpha_method, full.df_dispersion
    if lr:
        tested = known & null.has_dispersion & (full.dispersion > 0)
        drop = jnp.where(tested, null.estimates.deviance - full.deviance, 1)
        gain = drop / jnp.where(tested, full.dispersion, 1)
        if shape is not None or not null.problem.likelihood().has_deviance:
            gain = 2 * jnp.where(tested, full.log_likelihood - null.estimates.log_likelihood, 1)
        if shape == "cox_reid":
            gain = ratio_as_f(gain, drop, null.estimates.nobs, null.estimates.df_resid)
            df = null.estimates.df_resid - 1
        chi_square = jnp.maximum(gain, 0)
    else:
        tested = known & (stderr > 0)
        chi_square = (jnp.where(tested, coef, 1) / jnp.where(tested, stderr, 1)) ** 2
    df = df if isinstance(null.problem.dispersion, str) or shape == "cox_reid" else None
    df = df if full.satterthwaite is None else full.satterthwaite.df[-1]
    coef, stderr = (jnp.where(known, a, jnp.nan) for a in (coef, stderr))
    status = jnp.where(real, full.status, status)
    return Association.of(jnp.where(tested, chi_square, jnp.nan), coef, stderr, status, df)
