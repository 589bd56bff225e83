import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import (
    FAMILIES,
    ContinuousBernoulli,
    FromAlone,
    OwnBernoulli,
    OwnGamma,
    OwnPoisson,
    ZeroTruncated,
    exhaustive,
)

import jaxglm as jg
from jaxglm.families.links import LINKS

every_family = pytest.mark.parametrize("known", FAMILIES.values(), ids=FAMILIES)


def compiled(fn, *args):
    """Run as one program: operation by operation, the generic derivation is slow."""
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(fn)(*args))


@every_family
def test_moments_and_density_match_scipy(known):
    family, means = known.family, np.array(known.means)
    scaled = family.has_dispersion and getattr(family, "power", 2) > 1
    y, phi = np.array(known.responses)[:, None], 0.7 if scaled else 1.0

    def derived(family, means):
        theta = family.natural(means)
        return (
            family.mean(theta),
            family.covariance(theta),
            family.variance(means),
            family.log_prob(y, theta, phi),
        )

    mean, covariance, variance, log_prob = compiled(derived, family, means)
    law = known.law and known.law(means, 1.0)
    want = law.var() if law else means**family.power
    np.testing.assert_allclose(mean, means, rtol=1e-10)
    np.testing.assert_allclose([covariance, variance], [want, want], rtol=1e-9)
    if known.law:
        law = known.law(means, phi)
        np.testing.assert_allclose(
            log_prob, law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y), rtol=1e-8
        )


@pytest.mark.parametrize(
    "known",
    [
        (pytest.param if k in ("poisson", "binomial", "gamma", "nb") else exhaustive)(v, id=k)
        for k, v in FAMILIES.items()
    ],
)
@pytest.mark.xdist_group("closed-forms")
def test_closed_forms_match_the_derivation_from_A(known):
    y, means = (a.ravel() for a in np.meshgrid(known.responses, known.means))
    link = LINKS["identity"]

    def answers(family, y, mean):
        likelihood = family.likelihood(link, None, y.dtype)
        loss, score, curvature = likelihood.row_terms(y, mean, False)
        change = loss - likelihood.loss(y, jnp.asarray(known.means[-2]))
        return (
            likelihood.natural(mean),
            (likelihood.table or family).conjugate(y),
            likelihood.unit_deviance(y, mean),
            change,
            score,
            curvature,
        )

    both = jax.vmap(
        lambda y, mean: (answers(known.family, y, mean), answers(FromAlone(known.family), y, mean))
    )
    for closed, generic in zip(*compiled(both, y, means), strict=True):
        # At y = 0 a curvature is the difference of terms that grow as the mean falls.
        assert np.all(
            np.abs(closed - generic)
            <= 1e-7 * np.abs(closed) + 1e-9 + 1e-14 / np.abs(means).clip(1e-6)
        )


def test_binomial_density_takes_trials_as_a_dispersion():
    got = jg.Binomial().log_prob(np.arange(8) / 7, 0.3, dispersion=1 / 7)
    np.testing.assert_allclose(
        got, stats.binom.logpmf(np.arange(8), 7, 1 / (1 + np.exp(-0.3))), rtol=1e-12
    )


class Shifted(jg.Family):
    """A Gamma whose θ must be below −50."""

    def log_partition(self, theta):
        return -jnp.log(-50 - theta)


class Narrow(jg.Family):
    """θ lies in (3.05, 3.15), which only `initial` reveals."""

    def log_partition(self, theta):
        return -jnp.log(0.05**2 - (theta - 3.1) ** 2)

    def initial(self, y):
        return 3.1


@pytest.mark.parametrize(
    ("family", "means", "rtol"),
    [
        (OwnPoisson(), 10.0 ** np.arange(-100, 101, 12.5), 1e-12),
        (OwnGamma(), 10.0 ** np.arange(-60, 61, 7.5), 1e-12),
        (OwnBernoulli(), [1e-12, 0.01, 0.5, 0.99, 1 - 1e-9], 1e-12),
        (ZeroTruncated(), [1 + 1e-8, 1.5, 20, 300], 1e-12),
        (ContinuousBernoulli(), [1e-9, 0.2, 0.499, 0.50001, 0.9, 0.995], 1e-9),
        (Shifted(), [1e-5, 1, 1e4], 1e-9),
        (Narrow(), [-1e4, -3, 0.5, 200], 1e-9),
    ],
    ids=lambda value: type(value).__name__,
)
def test_natural_inverts_the_mean(family, means, rtol):
    got = compiled(lambda means: family.mean(family.natural(means)), np.array(means))
    np.testing.assert_allclose(got, means, rtol=rtol)


@pytest.mark.parametrize(
    ("family", "valid", "invalid"),
    [
        (OwnPoisson(), [0, 0.5, 3e9], [-1e-9, np.nan, np.inf]),
        (OwnGamma(), [1e-12, 1e12], [0, -1]),
        (OwnBernoulli(), [0, 0.3, 1], [-0.01, 1.01]),
        (ContinuousBernoulli(), [1e-9, 0.5, 0.99], [0, 1]),
        (ZeroTruncated(), [1, 2, 90], [0, 0.99]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_range_of_y_follows_from_A(family, valid, invalid):
    got = compiled(
        jax.vmap(lambda y: family.likelihood(LINKS["identity"], None, y.dtype).is_valid(y)),
        np.array(valid + invalid, float),
    )
    assert got.tolist() == [True] * len(valid) + [False] * len(invalid)


def test_a_derived_deviance_survives_cancellation():
    y, theta = 3e12 + np.array([0, 1e6, -4e6]), np.log(3e12 + 1e5)
    got, want = compiled(
        lambda y: (OwnPoisson().deviance(y, theta), jg.Poisson().deviance(y, theta)), y
    )
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_the_ends_of_the_range():
    theta, variance = compiled(
        lambda m: (OwnBernoulli().natural(m), OwnBernoulli().variance(m)), np.array([-1.0, 0, 1, 2])
    )
    np.testing.assert_array_equal(theta, [np.nan, -np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(variance, [np.nan, 0, 0, np.nan])


def test_host_values_stay_in_float64():
    mean = jg.Poisson().mean([1, 2])
    assert isinstance(mean, np.ndarray)
    np.testing.assert_allclose(mean, np.exp([1, 2]), rtol=1e-15)
    assert jg.Poisson().mean(jnp.ones(2)).dtype == jnp.float32
    assert jg.Poisson().log_prob(-1, 0.0) == -np.inf


def test_a_built_in_family_cannot_be_given_another_A():
    with pytest.raises(TypeError, match="closed forms"):

        class Changed(jg.Poisson):
            def log_partition(self, theta):
                return 2 * jnp.exp(theta)
