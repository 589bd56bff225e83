import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import draw, exhaustive

import jaxglm as jg

X, COUNTS = draw("counts", n=120, p=4)
X = X[:, 1:]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        jg.GLMRegressor(),
        exhaustive(jg.GLMClassifier()),
        exhaustive(jg.GLMRegressor(jg.Poisson(), strength=0.01)),
    ],
    ids=repr,
)
def test_scikit_learns_own_checks(estimator):
    assert len(check_estimator(estimator)) > 40


def test_a_grid_search_over_a_pipeline_matches_scikit_learn():
    found = [
        GridSearchCV(make_pipeline(StandardScaler(), model), {name: [0.01, 1, 100]}, cv=3).fit(
            X, COUNTS
        )
        for model, name in [
            (jg.GLMRegressor(jg.Poisson()), "glmregressor__strength"),
            (PoissonRegressor(tol=1e-10, solver="newton-cholesky"), "poissonregressor__alpha"),
        ]
    ]
    np.testing.assert_allclose(
        *(search.cv_results_["mean_test_score"] for search in found), atol=1e-7
    )


@pytest.mark.filterwarnings("ignore:.C. was deprecated")
@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_matches_logistic_regression(classes):
    y = np.array(["low", "mid", "high"])[np.digitize(COUNTS, [5, 8][: classes - 1])]
    ours = jg.GLMClassifier(strength=0.05).fit(X, y)
    theirs = LogisticRegression(C=1 / (0.05 * 120), tol=1e-12, solver="newton-cg").fit(X, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert ours.predict(X).tolist() == theirs.predict(X).tolist()


@pytest.mark.exhaustive
def test_an_estimator_predicts_from_its_coefficients_where_the_fit_gives_nan():
    regressor = jg.GLMRegressor().fit(np.c_[X, np.zeros(120)], COUNTS)
    new = np.c_[X, np.ones(120)]
    np.testing.assert_allclose(regressor.predict(new), new @ regressor.coef_ + regressor.intercept_)
    classifier = jg.GLMClassifier(strength=0).fit(np.c_[:6], [0, 0, 0, 1, 1, 1])
    between = np.c_[2.05:3:0.1]
    assert (classifier.predict(between) == (classifier.decision_function(between) > 0)).all()
