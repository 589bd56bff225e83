"""The score test of a candidate column, with p-values that hold for a rare one or for few rows."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.model import Model
from jaxglm.estimation.status import Status
from jaxglm.families.scalar import ScalarLikelihood
from jaxglm.methods.scan.candidates import Association, Null
from jaxglm.methods.scan.saddlepoint import (
    AbstractResiduals,
    EmpiricalResiduals,
    FamilyResiduals,
    Sum,
    log_two_tails,
)
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import derivative, epsilon

_TAIL = 4  # the χ² above which a p-value may come from the saddlepoint


def _family_residuals(null: Null) -> FamilyResiduals:
    """The residuals' distribution under the null fit."""
    model = Model.of(null.problem)
    assert isinstance(model.likelihood, ScalarLikelihood)
    family, natural = model.likelihood.family, model.likelihood.theta

    # A row whose mean has rounded to an end of its range has no θ, and adds nothing to a score.
    eta, w = (
        model.predictors(0 * null.w),
        null.w / jnp.where(model.data.used, model.data.frequency, 1),
    )
    kept = (w > epsilon(w) ** 3 * jnp.max(w)) & jnp.isfinite(jax.vmap(natural)(eta))
    eta = jnp.where(kept, eta, model.domain.null.eta)
    step = jax.vmap(derivative(natural))(eta) * jnp.sqrt(null.dispersion / jnp.where(kept, w, 1))
    theta, step = (a.astype(w.dtype) for a in (jax.vmap(natural)(eta), jnp.where(kept, step, 0)))
    totals = jnp.where(
        model.data.used, model.data.prior * jax.vmap(model.likelihood.statistic)(model.data.y), 0
    )
    counts = (null.dispersion == 1) & jnp.all(jnp.abs(totals - jnp.round(totals)) < 1e-3)
    span = jnp.where(counts, jnp.abs(step), 0)
    return FamilyResiduals.of(family, theta, step, model.data.prior / null.dispersion, span)


def _empirical_residuals(null: Null) -> EmpiricalResiduals:
    """Pearson's residuals, where no A gives their distribution. Where one does they are made to
    look normal, so that no test asks for them."""
    model = Model.of(null.problem)
    w = null.w * model.data.frequency
    pearson = jnp.where(w > 0, -null.score, 0) / jnp.sqrt(jnp.where(w > 0, w, 1))
    test = EmpiricalResiduals.of(pearson, model.data.frequency)
    if not null.problem.family.has_log_partition:
        return test
    # A dispersion changes the shape of a continuous family. Counts, which can be at an end of
    # their range, it would only stretch apart, and that describes no real counts.
    ends = jnp.stack([jnp.asarray(end, w.dtype) for end in model.likelihood.range()[:2]])
    quasi = jnp.any(jax.vmap(model.likelihood.is_valid)(ends)) & (null.dispersion != 1)
    return eqx.tree_at(
        lambda r: (r.skewness, r.kurtosis), test, replace_fn=lambda a: jnp.where(quasi, a, 0)
    )


class ScoreTest(NamedTuple):
    """The tests of candidates beside one null fit."""

    residuals: tuple[AbstractResiduals, ...]
    """Distributions for the saddlepoint. Of several, the one with the largest p-value counts."""
    df: Scalar | None
    """For a t test, the degrees of freedom that a candidate leaves."""

    @staticmethod
    def of(null: Null, corrected: bool, dispersed: bool) -> "ScoreTest":
        """Unless `corrected` it is Rao's χ² test. `dispersed` says that the caller chose φ."""
        family, residuals = null.problem.family, []
        if not corrected:
            return ScoreTest((), None)
        if family.has_log_partition:
            residuals.append(_family_residuals(null))
        if not family.has_log_partition or (dispersed and not family.has_dispersion):
            residuals.append(_empirical_residuals(null))
        df = null.estimates.df_dispersion - 1 if isinstance(null.problem.dispersion, str) else None
        return ScoreTest(tuple(residuals), df)

    def _from_sums(
        self,
        null: Null,
        score: Array,
        variance: Array,
        unexplained: Array,
        known: Array,
        status: Array,
    ) -> Association:
        """The test of one scoring step from 0, which is a weighted least-squares fit.

        An estimated φ is the null's, times the share of Pearson's statistic that the step leaves
        `unexplained`. For a Normal that is the t test.
        """
        phi, tested = null.dispersion, known & null.has_dispersion
        if self.df is not None:
            tested &= (self.df > 0) & (unexplained > 0)
            phi *= jnp.where(tested, unexplained, 1) * (1 + 1 / jnp.where(self.df > 0, self.df, 1))
        variance = jnp.where(known, variance, 1)
        chi_square, stderr = (
            jnp.where(tested, a, jnp.nan)
            for a in (score * (score / variance) / phi, jnp.sqrt(phi / variance))
        )
        coef = jnp.where(known, -score / variance, jnp.nan)
        return Association.of(chi_square, coef, stderr, status, self.df)

    def screen(
        self, null: Null, sums: Float[Array, " p+2"], squares: Float[Array, ""]
    ) -> tuple[Association, Bool[Array, ""]]:
        """The test from a candidate's products with `Null.table`, and Σ w g²; and whether it needs
        `test`, because a sum has cancelled or the statistic is in a tail."""
        score, least = sums[1], epsilon(sums) ** 0.3
        variance = squares - jnp.sum(sums[2:] ** 2)
        spread = squares - sums[0] ** 2 / jnp.sum(null.w)
        clear = jnp.minimum(variance, spread) > least * squares
        unexplained = 1 - score * (score / variance) / null.pearson(null.score)
        status = null.status
        test = self._from_sums(null, score, variance, unexplained, clear, status)
        again = ~clear
        if self.df is not None:
            again |= unexplained * variance < least * squares
        for rows in self.residuals:
            again |= (test.statistic > _TAIL) & jnp.any((rows.skewness != 0) | (rows.kurtosis > 0))
        return test, again & (status == Status.CONVERGED)

    def test(self, null: Null, g: Rows) -> Association:
        """One candidate's test, with the saddlepoint's p-value where its score is not normal."""
        left, real, status = null.residual(g)
        score, variance = jnp.sum(left * null.score), jnp.sum(null.w * left**2)
        variance = jnp.where(real, variance, 1)
        rest = null.pearson(null.score - null.w * left * (score / variance))
        total = jnp.where(rest > null.rounding, null.pearson(null.score), jnp.inf)
        test = self._from_sums(null, score, variance, rest / total, real, status)
        if not self.residuals:
            return test
        # The saddlepoint is at the null's φ, which grows with the carriers' residuals. That offsets
        # the error of φ, which for a skewed response is several times what t allows for.
        frequency = jnp.where(null.w > 0, Model.of(null.problem).data.frequency, 0)
        w = jnp.where(null.w > 0, null.w / jnp.where(null.w > 0, frequency, 1), 1)
        a = jnp.where(real & (null.w > 0), left * jnp.sqrt(w / variance), 0)
        z, logs = -score / jnp.sqrt(variance * null.dispersion), []
        for rows in self.residuals:
            law = Sum(rows, a, frequency)
            logs.append(log_two_tails(law, z, (test.statistic > _TAIL) & law.is_far_from_normal()))
        log = jnp.max(jnp.stack(logs), axis=0)
        return test._replace(log_pvalues=jnp.where(log == -jnp.inf, test.log_pvalues, log))
