import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxglm as jg

FACES, LINE, POSITIVE = np.arange(1, 7), (-np.inf, np.inf), (0, np.inf)


def first(x):
    return x


def two(x):
    return jnp.array([x, x**2])


def with_log(x):
    return jnp.array([x, jnp.log(x)])


def logs(x):
    return jnp.array([jnp.log(x), jnp.log1p(-x)])


def check(found, law):
    x = law.ppf([0.01, 0.3, 0.5, 0.9, 0.999])
    assert found.converged
    rounding = 1e-15 * (law.mean() / law.std()) ** 2
    np.testing.assert_allclose(found.entropy, law.entropy(), atol=1e-7 + rounding, rtol=0)
    np.testing.assert_allclose(found.log_prob(x), law.logpdf(x), atol=1e-6 + 10 * rounding, rtol=0)


@pytest.mark.parametrize("mean", [4.5, 3.5, 1.001, 6 - 1e-9])
def test_the_loaded_die(mean):
    theta = optimize.brentq(lambda t: special.softmax(t * FACES) @ (FACES - mean), -40, 40)
    die, want = jg.maxent(first, mean, FACES), special.softmax(theta * FACES)
    np.testing.assert_allclose(die.theta, [theta], atol=1e-6)
    np.testing.assert_allclose(np.exp(die.log_prob(FACES)), want, atol=1e-10)
    np.testing.assert_allclose(die.entropy, stats.entropy(want), atol=1e-10)
    assert die.log_prob(2.5) == -np.inf


def test_a_repeated_point_counts_once():
    assert np.isclose(jg.maxent(first, 3.5, [*FACES, 6, 6]).entropy, np.log(6))


def test_moments_on_the_edge_give_the_limit():
    with pytest.warns(jg.FitWarning, match="edge"):
        die = jg.maxent(first, 6, FACES)
    assert die.status == jg.Status.SEPARATED
    np.testing.assert_allclose(np.exp(die.log_prob(FACES)), [0, 0, 0, 0, 0, 1], atol=1e-12)
    pair = jg.maxent(two, [3.5, 12.5], FACES)
    assert pair.status == jg.Status.SEPARATED
    np.testing.assert_allclose(np.exp(pair.log_prob(FACES)), [0, 0, 0.5, 0.5, 0, 0], atol=1e-10)


@pytest.mark.parametrize(("low", "scale"), [(0, 1), (0, 1e-9), (0, 3e12), (-1e6, 2), (500, 1e-3)])
def test_the_exponential_from_a_mean(low, scale):
    found = jg.maxent(first, low + scale, (low, np.inf))
    np.testing.assert_allclose(found.theta, [-1 / scale], rtol=1e-6)
    np.testing.assert_allclose(found.entropy, 1 + np.log(scale), atol=1e-6)
    assert found.log_prob(low - scale) == -np.inf


@pytest.mark.parametrize(
    ("mean", "sd"),
    [(0, 1), (0, 1e-8), (0, 1e9), (3, 2), (-1000, 0.01), (1e6, 1), (1e-7, 1e-9), (1, 1e5)],
)
def test_the_normal_from_two_moments(mean, sd):
    check(jg.maxent(two, [mean, mean**2 + sd**2], LINE), stats.norm(mean, sd))


@pytest.mark.parametrize(("shape", "scale"), [(0.1, 1), (0.5, 1e4), (3, 1e-5), (4000, 1)])
def test_a_gamma_with_a_pole_or_a_narrow_peak(shape, scale):
    moments = [shape * scale, special.digamma(shape) + np.log(scale)]
    check(jg.maxent(with_log, moments, POSITIVE), stats.gamma(shape, scale=scale))


@pytest.mark.exhaustive
def test_other_supports_and_tails():
    check(
        jg.maxent(logs, special.digamma([0.6, 2]) - special.digamma(2.6), (0, 1)),
        stats.beta(0.6, 2),
    )
    pareto = jg.maxent(jnp.log, 1 / 1.5, (1, np.inf))
    np.testing.assert_allclose(pareto.theta, [-2.5], rtol=1e-7)
    np.testing.assert_allclose(jg.maxent(first, -2, (-np.inf, 0)).theta, [0.5], rtol=1e-8)
    np.testing.assert_allclose(jg.maxent(jnp.abs, 2, LINE).theta, [-0.5], rtol=2e-4)
    four = jg.maxent(lambda x: x ** jnp.arange(1, 5), [0, 1, 0, 3], LINE)
    np.testing.assert_allclose(four.theta, [0, -0.5, 0, 0], atol=1e-7)


@pytest.mark.parametrize(
    ("statistic", "moments", "support"),
    [
        (first, 6.5, FACES),
        (first, np.nan, FACES),
        (two, [3.5, 12.3], FACES),
        (first, -1, POSITIVE),
        (two, [2, 3], LINE),
    ],
)
def test_impossible_moments_are_named(statistic, moments, support):
    with pytest.raises(ValueError, match="No distribution on the support has these moments"):
        jg.maxent(statistic, moments, support)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("statistic", "moments", "support"), [(first, 1, LINE), (two, [1, 3], POSITIVE)]
)
def test_an_entropy_with_no_maximum_is_not_converged(statistic, moments, support):
    found = jg.maxent(statistic, moments, support)
    assert found.status == jg.Status.NOT_CONVERGED
    assert np.isnan(found.entropy)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="2 values, but there are 1 moments"):
        jg.maxent(two, 1.0, LINE)
    with pytest.raises(ValueError, match="low < high"):
        jg.maxent(first, 1.0, (2, 0))


def test_the_entropy_has_the_slope_minus_theta_in_a_batch(x64):
    def entropy(moments):
        found = jg.maxent(two, moments, LINE)
        return found.entropy, found

    moments = jnp.array([[1.0, 5], [0, 0.01], [2, 3]])
    slopes, found = jax.jit(jax.vmap(jax.grad(entropy, has_aux=True)))(moments)
    assert found.converged.tolist() == [True, True, False]
    np.testing.assert_allclose(slopes[:2], -found.theta[:2], atol=1e-8)
    assert not slopes[2].any()
