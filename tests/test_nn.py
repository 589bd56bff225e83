import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from support import OwnGamma, draw, exhaustive

import jaxglm as jg


def test_a_layer_is_a_ridge_fit_that_survives_hopeless_tasks():
    X, Y = draw("counts", 20, models=4)
    Y[1], Y[2, 3] = 0, np.nan
    tasks, new = np.tile(X[:, 1:], (4, 1, 1)), X[:5, 1:].copy()
    tasks[3, 0, 0], new[4] = np.inf, np.nan

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(parameters):
        layer, tasks = parameters
        eta, status = jax.vmap(layer, (0, 0, None))(tasks, Y, new)
        return jnp.sum(eta**2), (eta, status)

    layer = jg.nn.GLMLayer(jg.Poisson(), strength=0.3)
    (in_layer, in_tasks), (eta, status) = gradient((layer, jnp.asarray(tasks)))
    assert status.tolist() == [0, jg.Status.NOT_CONVERGED, jg.Status.INVALID, jg.Status.INVALID]
    assert np.isfinite(eta).all()
    assert np.all(in_tasks[1:] == 0)

    def exact(strength):
        return jg.fit(X, Y[0], jg.Poisson(), penalty=jg.Ridge(strength)).linear_predictor(X[:4])

    np.testing.assert_allclose(eta[0, :4], exact(0.3), rtol=1e-5)
    high, low = (np.sum(exact(0.3 * np.exp(h)) ** 2) for h in (1e-5, -1e-5))
    np.testing.assert_allclose(in_layer.log_strength, (high - low) / 2e-5, rtol=1e-3)


def test_a_layer_does_not_raise_on_concrete_bad_data():
    eta, status = jg.nn.GLMLayer(jg.Gamma(), intercept=False)(
        np.eye(3), np.array([1.0, -1, 3]), np.eye(3)
    )
    assert status == jg.Status.INVALID
    np.testing.assert_allclose(eta, np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "kind"), [(jg.Poisson(), "counts"), exhaustive(OwnGamma(), "positive")]
)
def test_a_trained_head_is_the_fit(family, kind):
    X, y = draw(kind, 80)
    weights = np.r_[0, np.ones(79)]
    X[0], y[0] = np.nan, np.nan
    head, optimizer = jg.nn.GLMHead(family, 2, key=jax.random.key(0)), optax.adam(0.01)

    def step(carry, _):
        head, state = carry
        loss, gradient = jax.value_and_grad(lambda head: head.loss(X[:, 1:], y, weights=weights))(
            head
        )
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(head, updates), state), loss

    (head, _), losses = jax.lax.scan(step, (head, optimizer.init(head)), length=1500)
    fit = jg.fit(
        X, y, jg.Gamma() if kind == "positive" else family, link="canonical", weights=weights
    )
    np.testing.assert_allclose(np.r_[head.intercept, head.coef], fit.coef, atol=2e-3)
    mean = head.predict(X[1:, 1:])
    want = -stats.poisson.logpmf(y[1:], mean).mean() if kind == "counts" else fit.deviance / 2 / 79
    np.testing.assert_allclose(losses[-1], want, rtol=1e-3)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="strength must be one positive"):
        jg.nn.GLMLayer(jg.Poisson(), strength=-1)
    with pytest.raises(ValueError, match="X and X_new must be matrices with the same columns"):
        jg.nn.GLMLayer(jg.Poisson())(jnp.ones((4, 2)), jnp.ones(4), jnp.ones((4, 3)))
    with pytest.raises(ValueError, match=r"y must have shape \(4,\)"):
        jg.nn.GLMHead(jg.Poisson(), 2, key=jax.random.key(0)).loss(
            jnp.ones((4, 2)), jnp.ones((4, 1))
        )


@pytest.mark.parametrize(("scale", "strength"), [(16, 0.1), (1, 1e-4), (16, 1e-5)])
def test_a_float32_layer_converges_on_every_few_shot_task(scale, strength):
    digits, rng = pytest.importorskip("sklearn.datasets").load_digits(), np.random.default_rng(0)
    of_class = [np.flatnonzero(digits.target == c) for c in range(10)]
    tasks = [rng.choice(10, 5, replace=False) for _ in range(8)]
    rows = np.array([[rng.choice(of_class[c], 15, replace=False) for c in t] for t in tasks])
    pixels = jnp.asarray(scale * digits.data[rows], "float32")
    seen, new = pixels[:, :, :5].reshape(8, 25, 64), pixels[:, :, 5:].reshape(8, 50, 64)
    layer = jg.nn.GLMLayer(jg.Multinomial(5), strength)
    eta, status = jax.jit(jax.vmap(layer, (0, None, 0)))(seen, np.arange(25) // 5, new)
    assert status.tolist() == [jg.Status.CONVERGED] * 8  # a ridge has one finite optimum
    guess = np.pad(eta, ((0, 0), (0, 0), (1, 0))).argmax(-1)
    assert np.mean(guess == np.arange(50) // 10) > 0.8  # scikit-learn's is about 0.9


@pytest.mark.parametrize("family", [jg.Normal(), exhaustive(jg.Poisson())])
def test_a_wide_layer_under_a_weak_ridge_has_its_gradient_in_float32(family):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 64)).astype("float32"), 1.0 + rng.poisson(3, 10)

    def gradient(X):
        layer = jg.nn.GLMLayer(family, 1e-6)
        return np.asarray(jax.grad(lambda seen: layer(seen, y, X[10:])[0].var())(X[:10]))

    got = gradient(jnp.asarray(X))
    with jax.enable_x64(True):
        want = gradient(jnp.asarray(X, float))
    assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)
