"""`diagnose=True`: separation and boundaries under a JAX transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import OwnBernoulli, assert_same, draw, exhaustive, separated_rows

import jaxglm as jg
from jaxglm.numerics.loops import rarely

X, Y = draw("binary", n=40, models=70)
X[:, 2] = np.arange(40) < 12
Y[:, :2] = [0, 1]
Y[[3, 40, 41, 42, 69], :12] = 0
Y[7] = X[:, 1] > 0
Y[5, 0] = np.nan
FAILED = [3, 7, 40, 41, 42, 69]
KNOWN = ("stderr", "deviance", "df_resid", "df_dispersion", "diverging")


@pytest.mark.parametrize("needed", [[], [4], [0, 1, 2, 8, 9], range(10)])
def test_a_rare_branch_runs_only_for_the_members_that_need_it(needed):
    seen, flags = set(), np.isin(np.arange(10), needed)

    def one(flag, x):
        def branch():
            jax.debug.callback(lambda x: seen.add(int(x)), x)
            return -x

        return rarely(flag, branch, x, 4)

    x = jnp.arange(10)
    np.testing.assert_array_equal(jax.jit(jax.vmap(one))(flags, x), np.where(flags, -x, x))
    jax.effects_barrier()
    assert seen == set(needed)
    both = np.stack([flags, ~flags])
    nested = jax.vmap(jax.vmap(lambda flag, x: rarely(flag, lambda: -x, x, 4)), (0, None))
    np.testing.assert_array_equal(nested(both, x), np.where(both, -x, x))


@pytest.mark.parametrize("family", [jg.Bernoulli(), exhaustive(OwnBernoulli())])
def test_a_jitted_batch_equals_the_eager_one(family, x64):
    got = jax.jit(lambda Y: jg.fit_many(X, Y, family, diagnose=True, chunk_size=35))(Y)
    want = jg.fit_many(X, Y, family)
    assert np.flatnonzero(got.status == jg.Status.SEPARATED).tolist() == FAILED
    assert got.status[5] == jg.Status.INVALID
    valid = np.arange(70) != 5
    assert_same(got[valid], want[valid], 1e-6, KNOWN[:-1])
    np.testing.assert_array_equal(got.diverging, want.diverging)


def test_float32_finds_the_separation_that_linear_programming_does():
    rng = np.random.default_rng(0)
    X = np.concatenate([np.ones((300, 14, 1)), rng.normal(size=(300, 14, 3))], axis=2)
    X *= [1, 1e-3, 1, 300]
    X = X.astype(np.float32)
    Y = rng.logistic(size=(300, 14)) < 2 * X[..., 2]
    status = jax.jit(lambda X, Y: jg.fit_many(X, Y, jg.Bernoulli(), diagnose=True).status)(X, Y)
    pairs = zip(X / [1, 1e-3, 1, 300], Y, strict=True)
    separated = np.array([separated_rows(X, 2.0 * y - 1).any() for X, y in pairs])
    assert 50 < separated.sum() < 250
    assert not np.any(status[~separated] == jg.Status.SEPARATED)
    assert not np.any(status[separated] == jg.Status.CONVERGED)
    assert np.mean(status[separated] == jg.Status.SEPARATED) > 0.95


@pytest.mark.exhaustive
def test_a_diagnosed_model_has_no_derivative_and_spoils_no_other(x64):
    def loss(X, scale, Y, diagnose):
        link = jg.Link(lambda eta: jax.nn.sigmoid(scale * eta))  # it closes over a tracer
        fit = jax.vmap(lambda y: jg.fit(X, y, jg.Bernoulli(), link=link, diagnose=diagnose))(Y)
        return jnp.nansum(fit.coef**2), fit.status

    slope = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=3)
    got, status = slope(X, 1.5, Y[:8], True)
    want, _ = slope(X, 1.5, Y[[0, 1, 2, 4, 6]], False)
    assert status.tolist() == [0, 0, 0, 1, 0, 4, 0, 1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9), got, want)


@pytest.mark.exhaustive
def test_one_jitted_fit_on_a_boundary(x64):
    X, y = np.c_[np.ones(8), np.arange(8.0)], np.array([0, 0, 0, 1, 4, 6, 9, 12.0])
    got = jax.jit(lambda y: jg.fit(X, y, jg.Poisson(), link="identity", diagnose=True))(y)
    assert got.status == jg.Status.BOUNDARY
    np.testing.assert_allclose(got.coef, [0, y.sum() / 28], atol=1e-6)


@pytest.mark.exhaustive
def test_a_jitted_scan_tests_a_separated_candidate(x64):
    G = np.random.default_rng(0).binomial(2, 0.3, (5, 40))
    G[1] = (Y[0] == 0) & (np.arange(40) < 20)
    got = jax.jit(lambda G: jg.scan(X, G, Y[0], jg.Bernoulli(), "lr", diagnose=True))(G)
    want = jg.scan(X, G, Y[0], jg.Bernoulli(), "lr")
    assert got.status.tolist() == [0, 1, 0, 0, 0]
    np.testing.assert_allclose(got.statistic, want.statistic, rtol=1e-5)
