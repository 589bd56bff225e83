"""scikit-learn estimators, as `jaxglm.GLMRegressor` and `jaxglm.GLMClassifier`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import optax
from jaxtyping import Array
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from jaxglm.families.base import Family
from jaxglm.families.categorical import Multinomial
from jaxglm.families.continuous import Normal
from jaxglm.families.discrete import Bernoulli
from jaxglm.families.links import LINKS, AbstractLink
from jaxglm.fit import fit
from jaxglm.numerics.precision import over_arrays
from jaxglm.penalties.elastic_net import ElasticNet
from jaxglm.penalties.firth import Firth
from jaxglm.penalties.ridge import Ridge
from jaxglm.solvers.first_order import Optax
from jaxglm.stored import stored_as

Matrix = Any
"""A NumPy array or a SciPy sparse matrix."""
_READING: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}
_MOST_COLUMNS = 2048  # of a penalised fit that forms p × p matrices
_LBFGS = optax.lbfgs()


@dataclass(kw_only=True, eq=False, repr=False)
class _GLM(BaseEstimator):
    link: str | AbstractLink | None = None
    strength: float = 0.0
    l1_ratio: float = 0.0
    firth: bool = False
    fit_intercept: bool = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _design(self, X: Matrix) -> Matrix:
        if not self.fit_intercept:
            return X
        ones = np.ones((X.shape[0], 1))
        return sparse.hstack([ones, X], "csr") if sparse.issparse(X) else np.hstack([ones, X])

    def _new_rows(self, X: ArrayLike) -> Matrix:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_READING)

    def _means(self, X: ArrayLike, offset: Any = None) -> np.ndarray:
        """What `coef_` implies, estimable or not: scikit-learn's scorers cannot take NaN."""
        design = self._design(self._new_rows(X))
        return np.asarray(self.fit_._ignoring("aliasing", "separation").predict(design, offset))

    def _fit(
        self, X: Matrix, y: np.ndarray, family: Family, weights: np.ndarray, **more: Any
    ) -> None:
        factors = np.r_[np.zeros(int(self.fit_intercept)), np.ones(X.shape[1])]
        penalty = ElasticNet(self.strength, self.l1_ratio, factors)
        if self.firth or self.strength == 0:
            penalty = Firth() if self.firth else None
        elif self.l1_ratio == 0:
            penalty = Ridge(self.strength, factors)
        options: dict[str, Any] = {"link": self.link, "weights": weights, "penalty": penalty}
        if X.shape[1] > _MOST_COLUMNS and self.strength > 0 and not self.firth:
            options["cov"] = None
            if sparse.issparse(X) and self.l1_ratio == 0 and family.response_type != "class":
                options["solver"] = Optax(_LBFGS)  # pyright: ignore[reportCallIssue]
        self.fit_ = fit(self._design(X), y, family, **options, **more)
        coef = np.asarray(self.fit_.coef)
        self.intercept_ = coef[0] if self.fit_intercept else 0 * coef[0]
        self.coef_ = coef[int(self.fit_intercept) :].T
        self.n_iter_ = int(self.fit_.iterations)


def _deviance(family: Family, y: Array, mean: Array) -> Array:
    return family.likelihood(LINKS["identity"], None, y.dtype).unit_deviance(y, mean)


@stored_as("jaxglm.GLMRegressor")
@dataclass(eq=False, repr=False)
class GLMRegressor(RegressorMixin, _GLM):
    """A GLM of one response, by default a Normal one. `fit_` is the `Fit`, intercept first.

    `strength` and `l1_ratio` are an `ElasticNet`'s. `firth` takes `Firth` in their place.
    """

    family: Family | None = None

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        rows, response = validate_data(self, X, y, y_numeric=True, **_READING)
        family = Normal() if self.family is None else self.family
        weights = _check_sample_weight(sample_weight, rows, ensure_non_negative=True)
        self._fit(rows, response, family, weights, offset=offset)
        self.has_offset_ = offset is not None
        return self

    def predict(self, X: ArrayLike, offset: ArrayLike | None = None) -> np.ndarray:
        if offset is None and getattr(self, "has_offset_", False):
            raise ValueError(
                "The model was fitted with an offset, so new rows need one: pass offset=, with "
                "zeros for rates. In a search, route it with set_score_request(offset=True)."
            )
        return self._means(X, offset)

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """D², the share of the deviance that is explained. For a Normal it is R².

        The null model has an intercept and any offset.
        """
        mean, y = self.predict(X, offset), np.ravel(y).astype(float)
        weights, own = _check_sample_weight(sample_weight, mean), self.fit_
        null = np.average(y, weights=weights)
        if offset is not None:
            ones, given = np.ones((len(y), 1)), {"offset": offset, "weights": weights}
            null = fit(ones, y, own.family, link=own.link, **given).predict(
                ones, np.asarray(offset)
            )
        left, whole = (
            np.dot(weights, over_arrays(_deviance, own.family, (y, m), (0, 0)))
            for m in (mean, null)
        )
        return float(1 - left / whole) if whole != 0 else float(left == 0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        means = None if self.family is None else self.family.mean_range()
        tags.target_tags.positive_only = means is not None and bool(means[0] == 0)
        return tags


@stored_as("jaxglm.GLMClassifier")
@dataclass(kw_only=True, eq=False, repr=False)
class GLMClassifier(ClassifierMixin, _GLM):
    """Logistic regression, or multinomial for more than two classes. `fit_` is the `Fit`.

    The default `strength` is a slight ridge, so that classes that can be told apart exactly still
    have finite coefficients. With more than two classes `coef_` has a row for each, and those rows
    have a mean of 0, or under an L1 penalty a median. A `link` such as "probit" is for two classes.
    """

    strength: float = 1e-4

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        rows, y = validate_data(self, X, y, **_READING)
        check_classification_targets(y)
        weights = _check_sample_weight(sample_weight, rows, ensure_non_negative=True)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError("A classifier needs at least two classes, but y has only one class.")
        if count > 2 and self.link is not None:
            raise ValueError(f"link is for two classes, and y has {count}.")
        self._fit(rows, labels, Bernoulli() if count == 2 else Multinomial(count), weights)
        self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        if count > 2:
            whole = [np.insert(a, 0, 0, axis=0) for a in (self.coef_, self.intercept_)]
            middle = np.median if self.l1_ratio > 0 else np.mean
            self.coef_, self.intercept_ = whole[0] - middle(whole[0], 0), whole[1] - whole[1].mean()
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """η for two classes; for more, each class's logit."""
        scores = self._new_rows(X) @ self.coef_.T + self.intercept_
        return scores if len(self.classes_) > 2 else scores[:, 0]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        p = self._means(X)
        return p if p.ndim == 2 else np.column_stack([1 - p, p])

    def predict(self, X: ArrayLike) -> np.ndarray:
        likeliest = np.argmax(self.predict_proba(X), axis=1)
        return self.classes_[likeliest]
