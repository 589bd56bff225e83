"""The group lasso, by its optimality conditions. `test_cases.py` holds its answers from R."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import OwnPoisson, draw, exhaustive, slope_of

import jaxglm as jg
from jaxglm.runtime.active_sets import choice


def violation(X, y, coef, strength, groups):
    """How far a Poisson fit is from the optimality conditions, as a share of a group's weight."""
    gradient, worst = (np.exp(X @ coef) - y) @ X / len(y), 0
    for label in np.unique(groups):
        own = groups == label
        weight, size = strength * own.sum() ** 0.5, np.linalg.norm(coef[own])
        pull = weight * coef[own] / size if size and label != -1 else 0
        gap = np.linalg.norm(gradient[own] + pull) - weight * (size == 0)
        worst = max(worst, gap / weight)
    return worst


@pytest.mark.parametrize(("n", "p"), [(80, 9), (300, 40), (40, 150), exhaustive(20_000, 110)])
def test_a_path_meets_the_conditions_from_the_first_strength_that_keeps_nothing(n, p):
    X, y = draw("counts", n=n, p=p)
    groups = np.r_[-1, np.random.default_rng(p).integers(p // 3, size=p - 1)]
    X[:, 2], X[:, 3], X[:, 4] = X[:, 1], X[:, 3] * 100 + 500, 0
    groups[2] = groups[1]
    path = jg.path(X, y, jg.Poisson(), penalty=jg.GroupLasso(None, groups), strengths=15)
    assert path.fits.converged.all()
    assert not path.coef[0, 1:].any() and path.coef[1, 1:].any()
    for coef, strength in zip(path.coef, path.strengths, strict=True):
        assert violation(X, y, coef, strength, groups) < 1e-5


@pytest.mark.parametrize("family", [OwnPoisson(), exhaustive(jg.Multinomial())])
def test_active_sets_give_the_fit_in_all_the_columns(family, monkeypatch):
    X, y = draw("counts", n=200, p=28)
    y, penalty = y % 3 if family.is_vector else y, jg.GroupLasso(0.03, np.arange(-1, 27) // 3)
    fast = jg.fit(X, y, family, penalty=penalty)
    monkeypatch.setattr(choice, "_MANY_IN_GROUPS", 1000)
    whole = jg.fit(X, y, family, penalty=penalty)
    assert fast.converged and whole.converged
    assert_allclose(fast.coef, whole.coef, atol=1e-7)
    assert_allclose([fast.df_model, fast.deviance], [whole.df_model, whole.deviance], rtol=1e-6)


def test_the_gradient_in_the_strength(x64):
    X, y = draw("counts", p=7)

    def coef(t):
        return jg.fit(
            X, y, jg.Poisson(), penalty=jg.GroupLasso(0.2 + t, [-1, 0, 0, 1, 1, 2, 2])
        ).coef

    assert_allclose(jax.jit(jax.jacrev(coef))(0.0), slope_of(coef), atol=1e-6)


def test_each_term_of_a_formula_is_a_group():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"a": rng.choice(list("pqrs"), 300), "b": rng.choice(list("uvw"), 300)})
    data["y"] = rng.poisson(np.exp(1 + 0.6 * (data.a == "q")))
    model = jg.glm("y ~ a + b", data, jg.Poisson(), penalty=jg.GroupLasso(0.1))
    assert (model.coef != 0).tolist() == [True] * 4 + [False] * 2
    assert (
        violation(model._frame.X, data.y, model.coef.to_numpy(), 0.1, np.r_[-1, 0, 0, 0, 1, 1])
        < 1e-6
    )
    chosen = jg.glm("y ~ a + b", data, jg.Poisson(), penalty=jg.GroupLasso(None))
    assert chosen.converged and chosen.penalty.strength == chosen.cv.best_strength


def test_groups_of_the_wrong_length_and_labels_of_text():
    X, y = draw("counts", p=4)
    for groups in [0, 0, 1], None:
        with pytest.raises(ValueError, match="a label for each of X's 4 columns"):
            jg.fit(X, y, jg.Poisson(), penalty=jg.GroupLasso(0.1, groups))
    fits = [
        jg.fit(X, y, jg.Poisson(), penalty=jg.GroupLasso(0.1, groups))
        for groups in ([-1, 7, 7, 2], [-1, "age", "age", "sex"])
    ]
    assert_allclose(fits[0].coef, fits[1].coef)
    batch = jg.fit_many(X, y, jg.Poisson(), penalty=jg.GroupLasso([0.1, np.nan], [-1, 7, 7, 2]))
    assert batch.status.tolist() == [0, 4]
