"""Precision rules, transforms, compiling and lowering."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import OwnGamma, assert_same, compilations, draw, exhaustive

import jaxglm as jg

X, Y = draw("counts", models=4)


def test_host_data_is_float64_and_leaves_the_settings_alone():
    before = dict(jax.config.values)
    fit = jg.fit(X.astype("float32"), Y[0], jg.Poisson())
    for value in (fit.coef, fit.deviance, fit.pvalues, fit.conf_int(), fit.predict(X)):
        assert isinstance(value, np.ndarray | np.generic)
        assert value.dtype == np.float64
    assert jax.config.values == before
    assert jnp.ones(1).dtype == jnp.float32


def test_a_host_fit_under_an_outer_jit_is_a_constant():
    def f(x):
        coef = jg.fit(X, Y[0], jg.Poisson()).coef
        assert isinstance(coef, np.ndarray)
        assert coef.dtype == np.float64
        return x * coef

    np.testing.assert_allclose(jax.jit(f)(2.0), 2 * jg.fit(X, Y[0], jg.Poisson()).coef, rtol=1e-6)


def test_one_jax_parameter_makes_a_jax_fit():
    fit = jg.fit(X, Y[0], jg.NegativeBinomial(jnp.asarray(0.1)))
    assert isinstance(fit.coef, jax.Array)
    assert fit.coef.dtype == fit.predict(X).dtype == fit.conf_int().dtype == jnp.float32
    with pytest.raises(ValueError, match="y must"):
        jg.fit(X, -Y[0], jg.NegativeBinomial(jnp.asarray(0.1)))


def test_a_fit_leaves_jit_and_vmap_with_its_statuses(x64):
    link, bad = jg.Link(lambda eta: jnp.exp(eta)), Y.copy()
    design = np.column_stack([X, X[:, 1]])
    bad[2, 0] = -1
    fits = jax.jit(jax.vmap(lambda y: jg.fit(design, y, jg.Poisson(), link=link)))(bad)
    assert fits.status.tolist() == [0, 0, jg.Status.INVALID, 0]
    assert_same(fits[1], jg.fit(design, Y[1], jg.Poisson()))
    assert max(leaf.size for leaf in jax.tree.leaves(fits)) == 4 * 4 * 4
    with pytest.raises(ValueError, match="y must have shape"):
        jax.jit(lambda y: jg.fit(X, y, jg.Poisson()))(Y)


def test_float32_stays_float32_in_64_bit_mode(x64):
    single = (X.astype("float32"), Y[0].astype("float32"))
    like = jax.eval_shape(
        lambda X, y: jg.fit(X, y + 1, OwnGamma(), link="log", penalty=jg.Ridge(0.1)), *single
    )
    assert like.coef.dtype == like.deviance.dtype == like.log_likelihood.dtype == jnp.float32


def test_a_float32_diagnosis_in_64_bit_mode(x64):
    design, y = (
        jnp.array([[1, 0], [1, 0], [1, 1.0]], "float32"),
        jnp.array([3 * 10**9, 5 * 10**9, 0]),
    )
    fit = jg.fit(design, y, jg.Poisson())
    assert fit.status == jg.Status.SEPARATED
    assert fit.coef.dtype == fit.stderr.dtype == fit.df_dispersion.dtype == jnp.float32
    np.testing.assert_allclose(fit.coef[0], np.log(4e9), rtol=1e-6)


def test_strict_promotion_rules_are_for_the_users_own_code():
    def f(X, y):
        fit = jg.fit(X, y, jg.Gamma())
        return jnp.sum(fit.pvalues) + jnp.sum(fit.predict(X))

    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.vmap(jax.grad(f), (None, 0)), X, Y).shape == (4, *X.shape)


def test_new_values_and_small_changes_of_shape_do_not_compile():
    jg.fit(X, Y[0], jg.NegativeBinomial(0.1), penalty=jg.Ridge(0.5))
    with compilations() as seen:
        jg.fit(X, Y[1], jg.NegativeBinomial(2), penalty=jg.Ridge(3))
        jg.fit(
            X[:41, :2], Y[1, :41], jg.NegativeBinomial(0.3), penalty=jg.Ridge(0.2), offset=X[:41, 2]
        )
        assert not seen
        jax.jit(lambda x: x + 1)(1.0)
        assert seen


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("family", "link"), [(jg.NegativeBinomial(0.1), None), (OwnGamma(), "sqrt")]
)
def test_lowering_for_accelerators(platform, family, link):
    def f(X, Y):
        fits = jax.vmap(lambda y: jg.fit(X, y, family, link=link, dispersion="pearson"))(Y)
        return jnp.sum(fits.coef + fits.stderr + fits.pvalues) + jnp.sum(fits.predict(X))

    program = jax.value_and_grad(f) if link is None else f
    text = jax.jit(program).trace(X, Y).lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "callback" not in text
    assert "xf64>" not in text


@pytest.mark.parametrize("family", [jg.Poisson(), exhaustive(jg.Ordinal(3))])
def test_a_function_that_returns_a_fit_survives_export(family):
    def f(X, Y):
        return jg.fit_many(X, Y % 3, family, penalty=jg.Ridge(0.1))

    arrays = jnp.asarray(X), jnp.asarray(Y)
    loaded = jax.export.deserialize(jax.export.export(jax.jit(f))(*arrays).serialize())
    got, want = loaded.call(*arrays), jax.jit(f)(*arrays)
    assert jax.tree.structure(got) == jax.tree.structure(want) and got.converged.all()
    np.testing.assert_allclose(got.predict(X), want.predict(X), rtol=1e-5)
