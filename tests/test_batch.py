import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import OwnNegativeBinomial, assert_same, draw

import jaxglm as jg

X, Y = draw("counts", 30, models=50)
rng = np.random.default_rng(0)


def test_each_model_equals_its_single_fit():
    designs = X + rng.normal(0, 0.1, (50, *X.shape))
    designs[3, :, 2] = designs[3, :, 1]
    each = {
        "offset": rng.normal(0, 0.1, Y.shape),
        "weights": rng.integers(0, 3, Y.shape),
        "dispersion": rng.uniform(1, 2, 50),
    }
    alpha = np.r_[0, rng.random(49)]
    fits = jg.fit_many(
        designs, Y.astype(np.int16), jg.NegativeBinomial(alpha), chunk_size=16, **each
    )
    assert len(fits) == 50
    assert all(
        leaf.shape[0] == 50 and isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(fits)
    )
    predictions = fits.predict(X)
    for i, fit in enumerate(fits):
        single = jg.fit(
            designs[i], Y[i], jg.NegativeBinomial(alpha[i]), **{k: v[i] for k, v in each.items()}
        )
        assert_same(fit, single)
        assert fit.family.alpha == alpha[i]
        np.testing.assert_allclose(predictions[i], single.predict(X))


def test_weights_may_alias_or_excuse_part_of_a_shared_design():
    design, weights = np.column_stack([X, np.arange(30) < 4]), np.ones_like(Y)
    design[29, 1], weights[1:, 29] = np.nan, 0
    weights[5, :4], weights[6, 2:], weights[7] = 0, 0, 0
    fits = jg.fit_many(design, Y, jg.Poisson(), weights=weights)
    np.testing.assert_array_equal(np.flatnonzero(fits.status == jg.Status.INVALID), [0, 7])
    for i in (1, 5, 6):
        assert_same(fits[i], jg.fit(design, Y[i], jg.Poisson(), weights=weights[i]))


def test_a_wild_row_that_one_model_uses_aliases_nothing_for_the_others():
    design, weights = X.copy(), np.ones_like(Y)
    design[0, 1:], weights[1:, 0] = 1e15, 0
    fits = jg.fit_many(design, Y, jg.Poisson(), weights=weights)
    assert_same(fits[1], jg.fit(X[1:], Y[1, 1:], jg.Poisson()))


def test_bad_models_leave_the_others_alone():
    design = np.column_stack([X[:, :2], X[:, 2] > 0])
    bad = Y.copy()
    bad[0], bad[9, 3], bad[20, 5], bad[49] = 0, np.nan, -1, Y[49] * design[:, 2]
    with pytest.warns(
        jg.FitWarning, match=r"(?s)4 of 50 .*46 CONVERGED.*2 SEPARATED.*2 INVALID"
    ) as caught:
        fits = jg.fit_many(design, bad, jg.Poisson())
    assert len(caught) == 1
    assert np.isnan([fits[9].coef, fits[20].stderr]).all()
    assert_same(fits[fits.converged], jg.fit_many(design, Y, jg.Poisson())[fits.converged], 1e-12)
    assert_same(fits[49], jg.fit(design, bad[49], jg.Poisson()))
    assert np.all(jg.fit_many(design, np.nan * Y, jg.Poisson()).status == jg.Status.INVALID)


def test_only_a_parameter_need_vary():
    strengths = np.array([0.0, 0.1, 10.0])
    for fit, strength in zip(
        jg.fit_many(X, Y[0], jg.Poisson(), penalty=jg.Ridge(strengths)), strengths, strict=True
    ):
        assert_same(fit, jg.fit(X, Y[0], jg.Poisson(), penalty=jg.Ridge(strength)))


def test_in_axes_settles_what_shapes_leave_open():
    assert_same(
        jg.fit_many(X, Y.T, jg.Poisson(), in_axes={"y": 1}), jg.fit_many(X, Y, jg.Poisson()), 0
    )
    alpha = np.linspace(0.01, 0.1, 50)
    with pytest.raises(ValueError, match=r"family's alpha .* in_axes"):
        jg.fit_many(X, Y, OwnNegativeBinomial(alpha))
    with pytest.raises(ValueError, match=r"penalty's factors .* in_axes"):
        jg.fit_many(X, Y[:3], jg.Poisson(), penalty=jg.Ridge(1, np.eye(3)))
    fits = jg.fit_many(X, Y, OwnNegativeBinomial(alpha), in_axes={"family": 0})
    want = jg.fit(X, Y[49], jg.NegativeBinomial(0.1), link="canonical")
    assert_same(fits[49], want, names=("coef", "stderr", "deviance"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[0]}, "No argument has an axis of models"),
        ({"y": Y.T}, r"y must have shape \(30,\)"),
        ({"y": Y[:0]}, "no models"),
        ({"offset": np.zeros((1, 30))}, "y has 50, offset has 1"),
        ({"offset": np.zeros((50, 1))}, "offset must have shape"),
        ({"weights": np.ones(50)}, "weights must have shape"),
        ({"family": jg.NegativeBinomial(np.ones(30))}, "family's alpha has 30"),
        ({"X": X * np.where(np.arange(30) == 4, np.nan, 1)[:, None]}, "X must be finite.*row 4"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"in_axes": {"Y": 0}}, "in_axes must be"),
        ({"in_axes": {"y": 2}}, "in_axes gives y the axis 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jg.fit_many(**{"X": X, "y": Y, "family": jg.Poisson()} | changes)


def test_indexing_and_jax_arrays():
    fits = jg.fit_many(jnp.asarray(X), Y, jg.Poisson())
    assert isinstance(fits.pvalues, jax.Array)
    assert fits.coef.dtype == jnp.float32
    np.testing.assert_allclose(fits.coef, jg.fit_many(X, Y, jg.Poisson()).coef, atol=1e-5)
    np.testing.assert_array_equal(fits[[4, -1]].coef, fits.coef[np.array([4, 49])])
    assert len(fits[10:20]) == 10
    with pytest.raises(IndexError):
        fits[50]
    with pytest.raises(TypeError, match="one model"):
        len(fits[0])


def test_progress_is_shown_when_asked(capsys):

    jg.fit_many(X, Y, jg.Poisson())
    capsys.readouterr()
    jg.fit_many(X, Y, jg.Poisson())
    assert capsys.readouterr().err == ""
    jg.fit_many(X, Y, jg.Poisson(), progress=True)
    assert "50/50" in capsys.readouterr().err


def test_a_later_pass_leaves_the_bar_full_and_the_warning_at_the_caller(capsys):
    counts = np.where(np.arange(50)[:, None] == 7, 0, Y)
    with pytest.warns(jg.FitWarning, match="1 of 50") as caught:
        fits = jg.fit_many(X, counts, jg.Poisson(), progress=True)
    assert fits.status[7] == jg.Status.SEPARATED
    assert "50/50" in capsys.readouterr().err.split("\r")[-1]
    with pytest.warns(jg.FitWarning) as by_block:
        list(jg.fit_blocks(X, counts, jg.Poisson()))
    assert {warning.filename for warning in (*caught, *by_block)} == {__file__}


def test_large_chunks_on_threads_finish():
    """Batched LAPACK on two threads hangs at this size on jaxlib 0.10."""
    X, Y = draw("counts", 20, p=10, models=6000)
    fits = jg.fit_many(X, Y, jg.Poisson(), chunk_size=1000)
    np.testing.assert_allclose(fits.predict(X) @ X, Y @ X, atol=1e-9)
    assert not any(thread.name.startswith("jaxglm") for thread in threading.enumerate())


def test_tall_models_under_vmap():
    """jaxlib 0.10.2 miscomputes vmapped sums past 16,384 rows."""
    X, Y = draw("positive", 32_769, models=3)
    fits = jg.fit_many(X, Y, jg.Normal())
    coef, squares, *_ = np.linalg.lstsq(X, Y.T)
    np.testing.assert_allclose(fits.coef, coef.T, rtol=1e-9)
    np.testing.assert_allclose(
        fits.cov, squares[:, None, None] / 32_766 * np.linalg.inv(X.T @ X), rtol=1e-8
    )


def test_jax_strengths_make_a_jax_path_of_host_data():
    strengths = np.array([0.1, 0.01])
    path = jg.path(X, Y[0], jg.Poisson(), strengths=jnp.asarray(strengths))
    assert isinstance(path.coef, jax.Array)
    for coef, strength in zip(path.coef, strengths, strict=True):
        alone = jg.fit(X, Y[0], jg.Poisson(), penalty=jg.ElasticNet(strength, 1.0))
        np.testing.assert_allclose(coef, alone.coef, atol=1e-4)
