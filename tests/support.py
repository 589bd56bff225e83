"""What several test files share: families as a user writes them, data, and reference fits."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import optimize, stats

import jaxglm as jg

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
NUMBERS = ("coef", "stderr", "cov", "dispersion", "deviance", "log_likelihood", "aic", "df_resid")


def exhaustive(*values, **options):
    """A parameter set that only the exhaustive run takes."""
    return pytest.param(
        *values, marks=[pytest.mark.exhaustive, *options.pop("marks", [])], **options
    )


class OwnPoisson(jg.Family):
    def log_partition(self, theta):
        return jnp.exp(theta)


class OwnPoissonWithMeasure(OwnPoisson):
    def log_base_measure(self, y, dispersion):
        return -gammaln(y + 1)


class OwnBernoulli(jg.Family):
    def log_partition(self, theta):
        return jnp.log(1 + jnp.exp(theta))


class OwnGamma(jg.Family):
    def log_partition(self, theta):
        return -jnp.log(-theta)


class OwnNegativeBinomial(jg.Family):
    alpha: float

    def log_partition(self, theta):
        return -jnp.log1p(-self.alpha * jnp.exp(theta)) / self.alpha


class ZeroTruncated(jg.Family):
    def log_partition(self, theta):
        return jnp.log(jnp.expm1(jnp.exp(theta)))


class ContinuousBernoulli(jg.Family):
    """Smooth through θ = 0, but 0 / 0 there as written."""

    def log_partition(self, theta):
        return jnp.log(jnp.expm1(theta) / theta)


class FromAlone(jg.Family):
    """Any family, stripped of all but its log-partition function."""

    inner: jg.Family

    def log_partition(self, theta):
        return self.inner.log_partition(theta)


class Known(NamedTuple):
    """A built-in family, with SciPy's distribution at a mean and a dispersion."""

    family: jg.Family
    law: object
    means: tuple
    responses: tuple


def _negative_binomial(alpha):
    return lambda mean, phi: stats.nbinom(1 / alpha, 1 / (1 + alpha * mean))


def _gamma(mean, phi):
    return stats.gamma(1 / phi, scale=mean * phi)


def _inverse_gaussian(mean, phi):
    return stats.invgauss(mean * phi, scale=1 / phi)


def _poisson(mean, phi):
    return stats.poisson(mean)


_UNIT, _POSITIVE = (1e-6, 0.2, 0.5, 0.97), (1e-6, 0.3, 1.0, 40.0, 1e4)
_COUNTS, _SIZES = (0.0, 1.0, 7.0, 250.0), (0.01, 1.0, 33.0)

# A family listed here inherits every test of families.
FAMILIES = {
    "normal": Known(
        jg.Normal(), lambda m, phi: stats.norm(m, phi**0.5), (-3e4, 0.0, 2.5), (-4.0, 0.0, 9.0)
    ),
    "bernoulli": Known(jg.Bernoulli(), lambda m, phi: stats.bernoulli(m), _UNIT, (0.0, 1.0)),
    "binomial": Known(jg.Binomial(), lambda m, phi: stats.binom(1, m), _UNIT, (0.0, 1.0)),
    "poisson": Known(jg.Poisson(), _poisson, _POSITIVE, _COUNTS),
    "nb": Known(jg.NegativeBinomial(0.4), _negative_binomial(0.4), _POSITIVE, _COUNTS),
    "nb-small": Known(
        jg.NegativeBinomial(0.004), _negative_binomial(0.004), _POSITIVE[1:], _COUNTS
    ),
    "nb-0": Known(jg.NegativeBinomial(0), _poisson, _POSITIVE, _COUNTS),
    "exponential": Known(jg.Exponential(), lambda m, phi: stats.expon(scale=m), _POSITIVE, _SIZES),
    "gamma": Known(jg.Gamma(), _gamma, _POSITIVE, _SIZES),
    "inverse-gaussian": Known(jg.InverseGaussian(), _inverse_gaussian, _POSITIVE, _SIZES),
    "tweedie-1": Known(jg.Tweedie(1), _poisson, _POSITIVE, _COUNTS),
    "tweedie-1.5": Known(jg.Tweedie(1.5), None, _POSITIVE, _COUNTS),
    "tweedie-2": Known(jg.Tweedie(2), _gamma, _POSITIVE, _SIZES),
    "tweedie-3": Known(jg.Tweedie(3), _inverse_gaussian, _POSITIVE, _SIZES),
}


class KnownVector(NamedTuple):
    """A vector family, with SciPy's distribution at one θ."""

    family: jg.Family
    theta: np.ndarray
    law: object

    def log_prob(self, y):
        if isinstance(self.family, jg.Multinomial):
            return self.law.logpmf(y)
        return self.law.logpdf(y.T if isinstance(self.family, jg.Dirichlet) else y)


VECTORS = {
    name: KnownVector(family, np.array(theta, float), law)
    for name, family, theta, law in [
        ("classes", jg.Multinomial(), np.log([2, 5]), stats.multinomial(1, [1 / 8, 2 / 8, 5 / 8])),
        ("multivariate", jg.MultivariateNormal(), [1, -2], stats.multivariate_normal([1, -2])),
        ("normal", jg.NormalMeanVariance(), [3 / 4, -1 / 8], stats.norm(3, 2)),
        ("beta", jg.Beta(), [-0.3, 2], stats.beta(0.7, 3)),
        ("gamma", jg.GammaShapeRate(), [-4, 1.5], stats.gamma(2.5, scale=1 / 4)),
        ("dirichlet", jg.Dirichlet(), [1, 4, -0.2], stats.dirichlet([2, 5, 0.8])),
        ("angles", jg.VonMises(), [3 * np.cos(2), 3 * np.sin(2)], stats.vonmises(3, 2)),
    ]
}


def draw(kind, n=60, p=3, seed=0, models=None):
    """A design with an intercept, and responses of one kind that any link can fit."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.uniform(-1, 1, (n, p - 1))])
    signal = rng.uniform(-0.4, 0.4, (models or 1, p - 1)) @ X[:, 1:].T / max(p - 2, 1) ** 0.5
    Y = {
        "counts": lambda: rng.poisson(6 * np.exp(signal)),
        "binary": lambda: rng.random(signal.shape) < 0.4 * np.exp(signal / 2),
        "positive": lambda: rng.gamma(8, np.exp(signal) / 4),
    }[kind]().astype(float)
    return X, Y if models else Y[0]


def assert_same(got, want, rtol=1e-9, names=NUMBERS):
    """Two fits agree, and not merely in having failed."""
    np.testing.assert_array_equal(got.status, want.status)
    assert np.all(np.asarray(want.status) < jg.Status.NOT_CONVERGED), want.status
    assert any(np.isfinite(getattr(want, name)).any() for name in names)
    for name in names:
        a, b = np.asarray(getattr(got, name)), np.asarray(getattr(want, name))
        floor = rtol * np.max(np.abs(b), initial=1e-3, where=np.isfinite(b))
        np.testing.assert_allclose(a, b, rtol=rtol, atol=floor, err_msg=name)


def separated_rows(X, sides):
    """By linear programming: the rows that some direction improves while it harms none."""
    edge, (n, p) = sides != 0, X.shape
    Z, k = X[edge] * sides[edge, None], edge.sum()
    found = optimize.linprog(
        np.r_[np.zeros(p), -np.ones(k)],
        np.c_[-Z, np.eye(k)],
        np.zeros(k),
        np.c_[X[~edge], np.zeros((n - k, k))],
        np.zeros(n - k),
        [(None, None)] * p + [(0, 1)] * k,
    )
    assert found.success
    rows = np.zeros(n, bool)
    rows[edge] = found.x[p:] > 0.5
    return rows


def slope_of(fn, step=1e-4):
    """The derivative at 0, by central differences of fourth order."""
    return (8 * (fn(step) - fn(-step)) - (fn(2 * step) - fn(-2 * step))) / (12 * step)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
