"""`lr_test`: two nested fits compared."""

import numpy as np
from jaxtyping import Array

from jaxglm.families.discrete import Poisson
from jaxglm.inference.comparisons import likelihood_ratio, ratio_at_boundary
from jaxglm.inference.hypotheses import Test
from jaxglm.inference.report import BY_BASIS, BY_COEFFICIENT
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.sizes import in_blocks
from jaxglm.result import Fit, HasFit
from jaxglm.runtime.arrays import concrete

_REFUSALS = {
    "rows": "are not on the same rows: their numbers of rows, weights or responses differ",
    "rank": "are not nested: the full one, which comes first, has no more coefficients",
    "density": "have neither a deviance nor a log-likelihood to compare. Use wald, or give a "
    "Family its log_base_measure and a Likelihood its saturated",
    "loss": "are not nested: the reduced one fits better",
}
# Without these, designs of any width share one program.
_UNUSED = dict.fromkeys((*BY_COEFFICIENT, *BY_BASIS))


def lr_test(full: Fit | HasFit, reduced: Fit | HasFit) -> Test:
    """The likelihood-ratio test of a model against one nested in it; batches go pair by pair.

    The statistic is χ², or F where the full fit estimated a dispersion. Separated fits have a
    test too. It is NaN for a pair of which either fit has failed. A negative binomial whose α
    was estimated may be tested against a Poisson, with the p-value that α = 0 as a boundary needs.

        jg.lr_test(jg.fit(X, y, family), jg.fit(X[:, :2], y, family)).pvalues

    Raises:
        ValueError: if the fits are plainly not nested or not on the same rows. In a batch, if that
            is so of every pair; others like them are NaN.
    """
    full, reduced = (getattr(a, "fit", a) for a in (full, reduced))
    if not (isinstance(full, Fit) and isinstance(reduced, Fit)):
        raise TypeError("lr_test compares two results of jaxglm.fit, fit_many or glm.")
    at_zero = _tests_alpha(full, reduced)
    _check(full, reduced, at_zero)
    if at_zero:
        pair = (fit._as_fitted()._replace(**_UNUSED, alpha=None) for fit in (full, reduced))
        counted = full._alpha_method is None
        test, faults = in_blocks(ratio_at_boundary, full.status.shape, *pair, counted)
    else:
        test, faults = compare(full, reduced, full)
    faults = {name: concrete(fault) for name, fault in faults.items()}
    if (usable := faults.pop("usable")) is not None and usable.any():
        for name, reason in _REFUSALS.items():
            # A few pairs can reach different optima, but not a tenth of a nested batch.
            if np.mean(np.asarray(faults[name])[usable]) > (0.1 if name == "loss" else 0.999):
                raise ValueError(f"The two fits {reason}.")
    return test


def compare(full: Fit, reduced: Fit, largest: Fit) -> tuple[Test, dict[str, Array]]:
    """The test, at the dispersion of `largest`; and the signs that the fits are not nested."""
    estimates = full._as_fitted()
    if not full.family.has_matrix_dispersion:
        estimates = estimates._replace(
            dispersion=largest.dispersion, df_dispersion=largest.df_dispersion
        )
    ratio = 1.0 if largest.moderation is None else largest.moderation.ratio
    extra = 0.0 if largest.moderation is None else largest.moderation.df_prior
    pair = (a._replace(**_UNUSED) for a in (estimates, reduced._as_fitted()))
    return in_blocks(likelihood_ratio, full.status.shape, *pair, ratio, extra, *_statistic_of(full))


def _tests_alpha(full: Fit, reduced: Fit) -> bool:
    """Whether the full fit estimated an α, and the reduced one is the same model of Poissons."""
    families = [fit._parts.unpack()[0] for fit in (full, reduced)]
    if type(families[0]) is type(families[1]):
        families = [getattr(family, "family", family) for family in families]
    return bool(full._alpha_method or families[0].alpha_method) and type(families[1]) is Poisson


def _check(full: Fit, reduced: Fit, at_zero: bool) -> None:
    if full.status.shape != reduced.status.shape:
        raise ValueError(
            f"The batches differ in shape: {full.status.shape} and {reduced.status.shape}."
        )
    if full.correlation is not None or reduced.correlation is not None:
        raise ValueError("A GEE has no likelihood. Test its coefficients with `wald`.")
    for fit in (full, reduced):
        fit._refuse_if_robust("lr_test")
    if full.penalty is not None and not full.penalty.shrinks:
        raise ValueError("Two Firth fits have different penalties. Use jaxglm.firth_test.")
    if full.penalty is not None or reduced.penalty is not None:
        raise ValueError("The deviances of penalised fits do not give a test. Fit them without.")
    if type(getattr(full.family, "family", None)) is type(reduced.family):
        raise ValueError(
            f"The likelihood ratio of a {type(full.family).__name__} and its count family alone "
            "has no χ² distribution. Compare their aic."
        )
    if at_zero and type(full.link) is type(reduced.link) and full.moderation is None:
        return
    if full._alpha_method != reduced._alpha_method:
        raise ValueError("Estimate alpha in both fits by the same method, or give both the same.")
    for k, name in enumerate(("family", "link")):
        parts = [fit._parts.unpack()[k] for fit in (full, reduced)]
        values = zip(*(map(concrete, Packed.of(part).leaves) for part in parts), strict=False)
        kinds = {(type(part), type(getattr(part, "family", None))) for part in parts}
        differs = any(
            a is not None and b is not None and not np.allclose(a, b, equal_nan=True)
            for a, b in values
        )
        if len(kinds) > 1 or (differs and name == "family" and full._alpha_method is None):
            raise ValueError(f"The two fits are not nested: they differ in their {name}.")


def _statistic_of(fit: Fit) -> tuple[str, bool]:
    """What to compare, and whether by F."""
    if fit.family.has_matrix_dispersion and fit._uses_t:
        return "wilks", True
    return fit._alpha_method or "deviance", fit._uses_t
