"""A vector family whose statistics are not all free."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxglm as jg


class Softmax(jg.Family):
    """All k classes, so the statistics sum to 1 and one direction of θ changes nothing."""

    is_vector = True

    def log_partition(self, theta):
        return jax.nn.logsumexp(theta)


def five_classes():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(500), rng.normal(size=(500, 2))])
    return X, np.argmax(X @ rng.normal(size=(3, 5)) / 2 + rng.gumbel(size=(500, 5)), axis=1)


def test_redundant_statistics_converge():
    X, y = five_classes()
    fit, right = jg.fit(X, np.eye(5)[y], Softmax()), sm.MNLogit(y, X).fit(disp=0)
    assert fit.status == jg.Status.CONVERGED
    assert_allclose(fit.deviance, -2 * right.llf, rtol=1e-6)
    assert_allclose(fit.predict(X), right.predict(X), atol=1e-6)
    # The last class is the reference, and the others' errors are those against it.
    assert np.all(fit.aliased == (np.arange(5) == 4))
    last = sm.MNLogit((y + 1) % 5, X).fit(disp=0)
    assert_allclose(fit.coef, np.c_[last.params, np.zeros(3)], atol=1e-7)
    assert_allclose(fit.stderr[:, :4], last.bse, rtol=1e-6)
    assert (fit.df_model, fit.df_resid) == (12, 4 * 500 - 12)


def test_redundant_statistics_converge_under_a_ridge():
    X, y = five_classes()

    def loss(b):
        return -special.log_softmax(X @ b.reshape(3, 5), axis=1)[np.arange(500), y].mean()

    right = optimize.minimize(lambda b: loss(b) + 0.01 * b[5:] @ b[5:] / 2, np.zeros(15), tol=1e-8)
    fit = jg.fit(X, np.eye(5)[y], Softmax(), penalty=jg.Ridge(0.01))
    assert fit.status == jg.Status.CONVERGED
    assert_allclose(fit.deviance, 2 * 500 * loss(right.x), rtol=1e-5)
    assert np.flatnonzero(fit.aliased).tolist() == [4]
    assert_allclose(fit.coef[1:], right.x.reshape(3, 5)[1:], atol=1e-4)
    assert_allclose(loss(fit.coef), loss(right.x), rtol=1e-5)


@pytest.mark.exhaustive
def test_a_layer_of_them_has_the_multinomials_predictions_and_gradient():
    X, y = five_classes()
    X, y = jnp.asarray(X[:60, 1:]), y[:60]

    def score(X, family, response):
        eta, status = jg.nn.GLMLayer(family, 0.05)(X, response, X)
        eta = jnp.pad(eta, ((0, 0), (5 - eta.shape[1], 0)))
        return jax.nn.log_softmax(eta)[np.arange(60), y].mean(), status

    both = jax.value_and_grad(score, has_aux=True)
    got, want = both(X, Softmax(), np.eye(5)[y]), both(X, jg.Multinomial(5), y)
    assert got[0][1] == jg.Status.CONVERGED
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_allclose(a, b, atol=1e-5)


def test_a_response_that_breaks_their_constraint_is_refused():
    X, y = five_classes()
    Y = np.eye(5)[y]
    Y[7, :2] = 1
    with pytest.raises(ValueError, match="row 7"):
        jg.fit(X, Y, Softmax())


def test_check_family_says_that_y_is_one_response():
    with pytest.raises(ValueError, match="one response"):
        jg.check_family(Softmax(), y=np.eye(3))
    assert not jg.check_family(Softmax(), y=np.eye(3)[0]).convexity
