"""Each kind of model under `jit` in JAX's default float32, against its fit on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import draw

import jaxglm as jg

X, COUNTS = draw("counts", n=200)
COUNTS = COUNTS * (1 + np.arange(200) % 2)
_, SIZES = draw("positive", n=200)
SHARES = np.c_[SIZES, SIZES[::-1], np.roll(SIZES, 7)]
SHARES /= SHARES.sum(axis=1, keepdims=True)
SQUARED = jg.Quasi(lambda mu: mu**2)


def powers(x):
    return jnp.array([x, x**2])


CALLS = {
    "multinomial": lambda X: jg.fit(X, COUNTS % 3, jg.Multinomial(3)),
    "beta": lambda X: jg.fit(X, SHARES[:, 0], jg.Beta()),
    "dirichlet": lambda X: jg.fit(X, SHARES, jg.Dirichlet()),
    "normal": lambda X: jg.fit(X, 100 + SIZES, jg.NormalMeanVariance()),
    "gamma": lambda X: jg.fit(X, SIZES, jg.GammaShapeRate()),
    "angles": lambda X: jg.fit(X, SIZES, jg.VonMises()),
    "multivariate": lambda X: jg.fit(X, SHARES[:, :2], jg.MultivariateNormal()),
    "quasi": lambda X: jg.fit(X, SIZES, SQUARED, link="log"),
    "ml": lambda X: jg.fit(X, SIZES, jg.Gamma(), dispersion="ml"),
    "gee": lambda X: jg.gee(X, COUNTS, jg.Poisson(), groups=np.arange(200) // 4, correlation="ar1"),
    "alpha": lambda X: jg.fit(X, COUNTS, jg.NegativeBinomial()),
    "lasso": lambda X: jg.fit(X, COUNTS, jg.Poisson(), penalty=jg.ElasticNet(0.3)),
    "firth": lambda X: jg.fit(X, X[:, 1] > 0, jg.Bernoulli(), penalty=jg.Firth()),
    "maxent": lambda X: jg.maxent(powers, X[0, 0] * np.array([3.0, 13]), (-np.inf, np.inf)),
    "scan": lambda X: jg.scan(X, SHARES.T, COUNTS, jg.Poisson()),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_float32_agrees_with_float64(name):
    got, want = jax.jit(CALLS[name])(X.astype("float32")), CALLS[name](X)
    assert not np.any(got.status)
    for field in ("theta", "entropy", "coef", "stderr", "log_likelihood", "log_pvalues"):
        if hasattr(want, field):
            value, scale = getattr(got, field), np.nan_to_num(np.abs(getattr(want, field))).max()
            assert value.dtype == jnp.float32
            np.testing.assert_allclose(
                value, getattr(want, field), atol=1e-3 * scale, err_msg=field
            )
