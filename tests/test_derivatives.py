"""Derivatives through a fit, against central differences."""

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import OwnNegativeBinomial, draw, exhaustive

import jaxglm as jg

pytestmark = pytest.mark.usefixtures("x64")


def floats(fit):
    """Every float that a fit reports and that exists, as one vector."""
    names = (
        "coef",
        "stderr",
        "cov",
        "dispersion",
        "deviance",
        "log_likelihood",
        "aic",
        "df_resid",
        "pvalues",
    )
    values = jnp.concatenate(
        [jnp.ravel(a) for a in (*(getattr(fit, name) for name in names), fit.conf_int())]
    )
    return jnp.where(jnp.isnan(values), 0, values)


def inputs(kind, n=25):
    rng = np.random.default_rng(1)
    X, y = draw(kind, n)
    y = y + 0.5 if kind == "counts" else 0.1 + 0.8 * y if kind == "binary" else y
    return {
        "X": X,
        "y": y,
        "offset": rng.normal(0, 0.02, n),
        "weights": rng.uniform(1, 3, n),
        "a": np.array(0.4),
    }


def directions(at):
    """One random direction for each input."""
    rng = np.random.default_rng(2)
    return [{k: rng.normal(size=np.shape(v)) * (k == name) for k, v in at.items()} for name in at]


def moved(at, direction, h):
    return jax.tree.map(lambda a, d: a + h * d, at, direction)


def assert_near(got, want, rtol=1e-6):
    np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * 1e-2 * np.abs(want).max() + 1e-8)


class Softplus(eqx.Module):
    sharpness: jax.Array

    def __call__(self, eta):
        return jax.nn.softplus(self.sharpness * eta) / self.sharpness


MODELS = {
    "normal-log": ("positive", lambda a: {"family": jg.Normal(), "link": "log"}),
    "bernoulli-probit": ("binary", lambda a: {"family": jg.Bernoulli(), "link": "probit"}),
    "binomial-ridge": (
        "binary",
        lambda a: {"family": jg.Binomial(), "penalty": jg.Ridge(a, jnp.stack([0 * a, 1 + a, a]))},
    ),
    "poisson-module": ("counts", lambda a: {"family": jg.Poisson(), "link": jg.Link(Softplus(a))}),
    "exponential-closure": (
        "positive",
        lambda a: {
            "family": jg.Exponential(),
            "link": jg.Link.from_natural(lambda eta: -jnp.exp(-eta) - a / 9),
        },
    ),
    "gamma-log": ("positive", lambda a: {"family": jg.Gamma()}),
    "inverse-gaussian": (
        "positive",
        lambda a: {"family": jg.InverseGaussian(), "link": "inverse", "dispersion": a},
    ),
    "nb": ("counts", lambda a: {"family": jg.NegativeBinomial(a), "solver": jg.IRLS()}),
    "tweedie-2": ("positive", lambda a: {"family": jg.Tweedie(1.6 + a)}),
    "own-log": ("counts", lambda a: {"family": OwnNegativeBinomial(a), "link": "log"}),
}


def models(*usual, others=MODELS):
    """Each goes to whichever worker is free."""
    return pytest.mark.parametrize(
        "name",
        [
            (pytest.param if name in usual else exhaustive)(
                name, marks=[pytest.mark.xdist_group(name)]
            )
            for name in dict.fromkeys([*usual, *others])
        ],
    )


@models("binomial-ridge", "poisson-module", "nb", "own-log")
def test_every_float_in_every_input(name):
    kind, options = MODELS[name]
    at = inputs(kind)

    def f(at):
        return floats(
            jg.fit(at["X"], at["y"], offset=at["offset"], weights=at["weights"], **options(at["a"]))
        )

    forward = jax.jit(lambda at, direction: jax.jvp(f, (at,), (direction,)))
    for direction in directions(at):
        value, got = forward(at, direction)
        high, low = (forward(moved(at, direction, h), direction)[0] for h in (1e-5, -1e-5))
        assert np.all(value[3:6] > 0)
        assert_near(got, (high - low) / 2e-5)


@models("gamma-log", "exponential-closure", others=["own-log", "bernoulli-probit", "nb"])
def test_reverse_mode_and_second_order(name):
    kind, options = MODELS[name]
    at = inputs(kind)

    def f(at):
        fit = jg.fit(
            at["X"], at["y"], offset=at["offset"], weights=at["weights"], **options(at["a"])
        )
        return (
            jnp.sum(fit.coef**2) + (fit.stderr[1] + fit.log_likelihood)
            if name == "gamma-log"
            else jnp.sum(fit.coef**2)
        )

    both = jax.jit(lambda at, direction: jax.jvp(jax.value_and_grad(f), (at,), (direction,)))
    for direction in directions(at):
        (_, gradient), (_, curvature) = both(at, direction)
        high, low = (both(moved(at, direction, h), direction)[0] for h in (1e-5, -1e-5))
        assert_near(sum(np.sum(gradient[k] * direction[k]) for k in at), (high[0] - low[0]) / 2e-5)
        for k in at:
            assert_near(curvature[k], (high[1][k] - low[1][k]) / 2e-5)


def test_failed_models_and_removed_rows_contribute_zero():
    X, Y = draw("counts", 30, models=5)
    X = np.column_stack([X, X[:, 1]])
    weights = np.r_[0.0, np.ones(29)]
    X[0], Y[:, 0], Y[1], Y[3, 4] = np.nan, np.inf, 0, np.nan

    def total(shared, Y, scales):
        X, weights, alpha = shared
        fits = jg.fit_many(X, Y, jg.NegativeBinomial(alpha), weights=weights, chunk_size=3)
        each = (
            jnp.sum(fits.coef**2, axis=1)
            + fits.stderr[:, 1]
            + fits.log_likelihood
            + fits.pvalues[:, 2]
        )
        return jnp.sum(scales * each), fits.status

    gradient = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    (got, in_y), status = gradient((X, weights, 0.1), Y, np.ones(5))
    (want, _), _ = gradient((X, weights, 0.1), Y[[0, 0, 2, 0, 4]], np.array([1.0, 0, 1, 0, 1]))
    assert status.tolist() == [0, jg.Status.NOT_CONVERGED, 0, jg.Status.INVALID, 0]
    for a, b in zip(got, want, strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)
    assert np.all(got[0][0] == 0)
    assert got[1][0] == 0
    np.testing.assert_array_equal(np.any(in_y != 0, axis=1), status == 0)


def test_vmap_and_grad_nest_either_way_and_twice_in_reverse():
    X, Y = draw("counts", 30, models=4)
    Y[1], Y[3, 0] = 0, np.nan

    def one(strength, X, y):
        return jg.fit(X, y, jg.Poisson(), penalty=jg.Ridge(strength)).coef[1]

    def total(strength, X):
        return jnp.sum(jax.vmap(one, (None, None, 0))(strength, X, Y))

    each = jax.jit(jax.vmap(jax.grad(one), (None, None, 0)))
    slope, (curvature, mixed) = jax.jit(jax.value_and_grad(jax.grad(total), (0, 1)))(0.5, X)
    np.testing.assert_array_equal(each(0.5, X, Y)[1::2], 0)
    assert_near(slope, each(0.5, X, Y).sum())
    assert_near(curvature, (each(0.5 + 1e-5, X, Y) - each(0.5 - 1e-5, X, Y)).sum() / 2e-5)
    h = 1e-5 * np.random.default_rng(0).normal(size=X.shape) * [0, 1, 1]
    assert_near(np.sum(mixed * h) * 1e5, (each(0.5, X + h, Y) - each(0.5, X - h, Y)).sum() / 2e-5)


def test_float32_gradients_agree_with_float64():
    X, y = draw("positive", 500)
    X[:, 1] = 2010 + np.round(10 * X[:, 1])
    X, y = X.astype("float32"), y.astype("float32")

    def f(X, y):
        fit = jg.fit(X, y, jg.Gamma())
        return fit.coef[1] + fit.stderr[2]

    want = jax.grad(f, (0, 1))(X.astype(float), y.astype(float))
    with jax.enable_x64(False):
        got = jax.grad(f, (0, 1))(X, y)
    for a, b in zip(got, want, strict=True):
        assert a.dtype == "float32"
        assert np.abs(np.asarray(a) - b).max() < 1e-3 * np.abs(b).max()


def shapes_in(jaxpr):
    for equation in jaxpr.eqns:
        yield from (getattr(var.aval, "shape", ()) for var in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from shapes_in(inner)


def test_optax_and_its_derivative_form_no_square_matrix():
    X, y = draw("positive", 30, p=47)
    solver = jg.Optax(optax.lbfgs())

    def f(strength, X, solver=solver):
        fit = jg.fit(X, y, jg.Gamma(), penalty=jg.Ridge(strength), solver=solver, cov=None)
        return jnp.sum(fit.coef**2) + fit.deviance, fit.status

    traced = jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True)).trace(0.1, X)
    assert not any(shape.count(47) > 1 for shape in shapes_in(traced.jaxpr.jaxpr))
    (value, status), got = traced.lower().compile()(0.1, X)
    (exact, _), want = jax.jit(
        jax.value_and_grad(lambda s, X: f(s, X, None), (0, 1), has_aux=True)
    )(0.1, X)
    assert status == jg.Status.CONVERGED
    for a, b in zip((value, *got), (exact, *want), strict=True):
        assert_near(a, b, 1e-5)


def test_memory_does_not_follow_the_iterations():
    X, y = draw("counts")

    def kept(max_iter):
        def f(X):
            return jg.fit(X, y, jg.Poisson(), solver=jg.Newton(max_iter)).coef

        return sum(
            leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda X: jax.vjp(f, X)[1], X))
        )

    assert kept(10) == kept(10_000)
