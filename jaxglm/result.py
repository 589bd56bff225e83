"""The result of a fit."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxglm.designs.layout import Layout
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.inference.clusters import Satterthwaite
from jaxglm.inference.covariance import SANDWICHES
from jaxglm.inference.estimability import Undetermined
from jaxglm.inference.heldout import Predictive
from jaxglm.inference.hypotheses import Test, wald_intervals, wald_log_pvalues
from jaxglm.inference.predictions import Predictor
from jaxglm.inference.report import BY_COEFFICIENT, Estimates
from jaxglm.numerics.compiling import unchecked
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.precision import exp, namespace
from jaxglm.numerics.products import dot
from jaxglm.penalties.base import Penalty
from jaxglm.runtime.arrays import as_numbers, tail_of
from jaxglm.runtime.heldout import HeldOut
from jaxglm.runtime.hypotheses import wald_test
from jaxglm.runtime.predictions import ancillary_parameters, predict_rows


class Moderation(NamedTuple):
    """What `moderate` did to each model."""

    prior: Float[Array, "*models"]
    """The trend's dispersion or α."""
    df_prior: Float[Array, "*models"]
    """The degrees of freedom that the trend is worth."""
    ratio: Float[Array, "*models"]
    """The moderated variance of a response over the model's own."""


_PRIVATE = {
    "cov": "_covariance",
    "basis": "_basis",
    "undetermined": "_undetermined",
    "satterthwaite": "_satterthwaite",
}
"""The estimates that a `Fit` holds under another name."""


class Fit(eqx.Module):
    """One fitted model, or a batch of them with the models on the first axis of every array.

    It holds NumPy arrays if it came from host data, and JAX arrays otherwise. A quantity that does
    not exist is NaN. A batch has `len`, iteration and indexing: `fits[3]`, `fits[fits.converged]`.

    For a vector family, `coef` and all that has its shape is a (p, m) matrix, or a tuple with a
    vector for each design.
    """

    coef: Float[Array, "*models p"]
    stderr: Float[Array, "*models p"]
    dispersion: Float[Array, "*models"]
    """φ. A MultivariateNormal's is a matrix, the covariance of its residuals."""
    deviance: Float[Array, "*models"]
    pearson: Float[Array, "*models"]
    """Pearson's statistic."""
    mean_response: Float[Array, "*models"]
    """The weighted mean of y over the rows in use."""
    nobs: Float[Array, "*models"]
    """The number of rows in use, each counted as often as it occurs."""
    log_likelihood: Float[Array, "*models"]
    aic: Float[Array, "*models"]
    df_model: Float[Array, "*models"]
    """The rank of the design; under a penalty, the effective degrees of freedom."""
    df_resid: Float[Array, "*models"]
    df_dispersion: Float[Array, "*models"]
    """The degrees of freedom of an estimated dispersion and of t tests. It is `df_resid`, except
    that a `SEPARATED` fit counts only the remaining rows and their rank, and that a fit which is
    exact to rounding has none."""
    aliased: Bool[Array, "*models p"]
    """The columns that depend on those before them. Their coefficients are 0."""
    diverging: Bool[Array, "*models p"]
    """The coefficients of a `SEPARATED` fit that have no finite estimate."""
    iterations: Int[Array, "*models"]
    status: Int[Array, "*models"]
    """The value of a `Status`."""
    correlation: Float[Array, "*models"] | None
    """A GEE's working correlation: a number, or a matrix if it is unstructured."""
    cov_slope: Float[Array, "*models k k"] | None = eqx.field(repr=False)
    """The derivative of `_covariance` in an α that Cox–Reid estimated."""
    moderation: Moderation | None
    _covariance: Float[Array, "*models k k"] | None = eqx.field(repr=False)
    """That of γ, where `coef` is `_basis` times γ. It holds for every estimable function."""
    _basis: Float[Array, "*models p k"] | None = eqx.field(repr=False)
    _undetermined: Undetermined = eqx.field(repr=False)
    _satterthwaite: Satterthwaite | None = eqx.field(repr=False)
    _parts: Packed[tuple[Family, AbstractLink, Penalty | None]] = eqx.field(repr=False)
    _layout: Layout | None = eqx.field(static=True, repr=False)
    _cov: str | None = eqx.field(static=True, repr=False)
    _alpha_method: str | None = eqx.field(static=True, repr=False)
    _uses_t: bool = eqx.field(static=True, repr=False)
    _ancillary: dict[str, Array] | None = eqx.field(default=None, repr=False)
    """What `coef` and its like leave out, for the columns that a likelihood adds."""

    @staticmethod
    def of(estimates: Estimates, problem: Problem) -> "Fit":
        layout = problem.layout
        fields = {_PRIVATE.get(name, name): value for name, value in estimates._asdict().items()}
        if layout is not None and layout.added:
            fields["_ancillary"] = {name: layout.ancillary(fields[name]) for name in BY_COEFFICIENT}
        if layout is not None:
            fields |= {name: layout.shaped(fields[name]) for name in BY_COEFFICIENT}
        family, estimated = problem.family, isinstance(problem.dispersion, str)
        if (alpha := fields.pop("alpha")) is not None:
            family = family.with_alpha(alpha)
        # A module's constructor checks each field, which would take longer than a small fit does.
        fit = object.__new__(Fit)
        vars(fit).update(
            {"_ancillary": None} | fields,
            moderation=None,
            _cov=problem.cov,
            _alpha_method=problem.alpha_method,
            _parts=Packed.of((family, problem.link, problem.penalty)),
            _layout=layout,
            _uses_t=(estimated and problem.method.has_likelihood)
            or problem.alpha_method == "cox_reid",
        )
        return fit

    def _estimates(self) -> Estimates:
        fields: dict[str, PyTree] = {
            name: getattr(self, _PRIVATE.get(name, name), None) for name in Estimates._fields
        }
        fields["alpha"] = getattr(self.family, "alpha", None) if self._alpha_method else None
        fields |= {name: self._whole(name) for name in BY_COEFFICIENT}
        return Estimates(**fields)

    def _as_fitted(self) -> Estimates:
        """The estimates, with α as it was before any moderation. The deviance is at that α."""
        estimates = self._estimates()
        if self.moderation is None or estimates.alpha is None:
            return estimates
        ratio, mean = self.moderation.ratio, estimates.mean_response + (self.moderation.ratio == 1)
        return estimates._replace(alpha=(estimates.alpha / ratio + (1 / ratio - 1) / mean).clip(0))

    def _whole(self, name: str) -> Array:
        """A field that has a value for each coefficient, flat and with any ancillary ones."""
        if self._ancillary is None or self._layout is None:
            return self._flat(getattr(self, name))
        return self._layout.whole(getattr(self, name), self._ancillary[name])

    def _flat(self, values: PyTree) -> Array:
        return values if self._layout is None else self._layout.flat(values)

    def _shaped(self, flat: Array) -> PyTree:
        return flat if self._layout is None else self._layout.shaped(flat)

    @property
    def cov(self) -> Float[Array, "*models p p"] | None:
        """The covariance of `coef`, by default φ (expected information + any penalty)⁻¹.

        For a vector family it is that of `coef.ravel()`, or of the tuple's vectors end to end.
        """
        if self._covariance is None or (T := self._basis) is None:
            return None
        stderr = self._flat(self.stderr)
        T = T if self._layout is None else T[..., self._layout.given, :]
        xp = namespace(stderr)
        times, unknown = dot if xp is jnp else np.matmul, xp.isnan(stderr)
        with np.errstate(all="ignore"), unchecked():
            # NaN is put in last, where it spoils no derivative.
            cov = times(T, times(xp.where(xp.isnan(self._covariance), 0, self._covariance), T.mT))
            return xp.where(unknown[..., None] | unknown[..., None, :], np.nan, (cov + cov.mT) / 2)

    @property
    def family(self) -> Family:
        """With any parameter that the fit estimated."""
        family: PyTree = self._parts.unpack()[0]
        return family if self._ancillary is None else family.with_ancillary(self._ancillary["coef"])

    @property
    def thresholds(self) -> Float[Array, "*models classes-1"]:
        """Those of an `Ordinal`."""
        return self._parameter("thresholds")[0]

    @property
    def thresholds_stderr(self) -> Float[Array, "*models classes-1"]:
        return self._parameter("thresholds")[1]

    def _parameters(self) -> dict[str, tuple[Array, Array]]:
        """Each ancillary parameter and its standard error, by name."""
        return {} if self._ancillary is None else ancillary_parameters(self._predictor())

    def _parameter(self, name: str) -> tuple[Array, Array]:
        if name not in (parameters := self._parameters()):
            raise AttributeError(f"This fit of a {type(self.family).__name__} estimated no {name}.")
        return parameters[name]

    @property
    def link(self) -> AbstractLink:
        return self._parts.unpack()[1]

    @property
    def penalty(self) -> Penalty | None:
        return self._parts.unpack()[2]

    @property
    def converged(self) -> Bool[Array, "*models"]:
        """Whether the status is `CONVERGED`."""
        return self.status == Status.CONVERGED.value

    @property
    def bic(self) -> Float[Array, "*models"]:
        """Schwarz's criterion, which counts the parameters that `aic` does."""
        parameters = self.aic / 2 + self.log_likelihood
        return self.aic + parameters * (namespace(self.nobs).log(self.nobs) - 2)

    @property
    def message(self) -> str:
        """What the status means and what to do about it; for a batch, a count by status."""
        if (codes := jax.device_get(self.status)).ndim == 0:
            status = Status(int(codes))
            columns = np.flatnonzero(jax.device_get(self._flat(self.diverging)))
            if self._layout is not None and not self._layout.widths:
                columns = np.unique(columns // self._layout.predictors)
            named = f" Diverging columns: {columns.tolist()}." * (status == Status.SEPARATED)
            if status == Status.NOT_CONVERGED and getattr(self.correlation, "ndim", 0) == 2:
                named = (
                    " An unstructured correlation may not be positive definite: try a simpler one."
                )
            return f"{status.name}.{named} {self._advice(status)}"
        counts = zip(Status, np.bincount(np.ravel(codes), minlength=len(Status)), strict=True)
        return "\n".join(
            f"{count} {status.name}. {self._advice(status)}" for status, count in counts if count
        )

    def _advice(self, status: Status) -> str:
        return self._parts.unpack()[0].status_messages.get(status.name, status.message)

    @property
    def log_pvalues(self) -> Float[Array, "*models p"]:
        """The natural logarithms of `pvalues`, which do not underflow."""
        return self._shaped(wald_log_pvalues(*self._tested))

    @property
    def pvalues(self) -> Float[Array, "*models p"]:
        """Two-sided tests that a coefficient is 0, by t on `df_coef` degrees of freedom."""
        return jax.tree.map(exp, self.log_pvalues)

    @property
    def df_coef(self) -> Float[Array, "*models p"]:
        """The degrees of freedom of each coefficient's test and interval.

        They are Satterthwaite's under CR2, `df_dispersion` where a dispersion was estimated, and
        otherwise infinite, for a z test.
        """
        _, stderr, df = self._tested
        xp = namespace(stderr)
        df = xp.full_like(stderr, np.inf) if df is None else df
        return self._shaped(xp.where(xp.isnan(stderr), np.nan, df))

    @property
    def _robust(self) -> bool:
        """Whether the covariance is a sandwich."""
        return self._cov in SANDWICHES

    def _refuse_if_robust(self, test: str) -> None:
        if self._robust:
            raise ValueError(
                f"{test} is model-based, but this fit has a robust covariance. Test "
                "with its `wald`, or fit without cov= and cluster=."
            )

    @property
    def _tested(self) -> tuple[Array, Array, Float[Array, "*models #p"] | None]:
        df = self.df_dispersion[..., None] if self._uses_t else None
        df = df if self._satterthwaite is None else self._satterthwaite.df
        return self._whole("coef"), self._whole("stderr"), df

    def conf_int(self, level: float = 0.95) -> Float[Array, "*models p 2"]:
        """Wald intervals, from the same distribution as `pvalues`."""
        return self._intervals(*wald_intervals(*self._tested, tail_of(level)))

    def _intervals(self, low: Array, high: Array) -> PyTree:
        """Flat ends in the shape of `coef`, with a last axis of 2."""
        stack = namespace(low).stack
        return jax.tree.map(lambda *pair: stack(pair, -1), self._shaped(low), self._shaped(high))

    def linear_predictor(
        self, X: ArrayLike, offset: ArrayLike | None = None
    ) -> Float[Array, "*models n"]:
        """η = X β + offset. For a batch, each of X and offset is shared or has the models' axis."""
        if (layout := self._layout) is None or not layout.added:
            return predict_rows(Predictor.linear, self._predictor(), X, offset)
        own = self._predictor()._replace(coef=layout.with_added(self._flat(self.coef)))
        eta, designs = predict_rows(Predictor.linear, own, X, offset), len(layout.given_widths)
        return eta[..., 0] if designs == 1 else eta[..., :designs]

    def predict(self, X: ArrayLike, offset: ArrayLike | None = None) -> Float[Array, "*models n"]:
        """The mean at each row of X, which is (n, p). No offset means an offset of 0.

        It is NaN where the data do not determine it, as in a cell of two factors that had no rows.
        """
        return predict_rows(Predictor.mean, self._predictor(), X, offset)

    def predict_interval(
        self,
        X: ArrayLike,
        offset: ArrayLike | None = None,
        level: float = 0.95,
        *,
        kind: Literal["mean", "observation"] = "mean",
        weights: ArrayLike = 1.0,
    ) -> Float[Array, "*models n 2"]:
        """An interval for the mean at each row of X: that of η, carried through the link.

        For a Normal, `kind="observation"` gives one for a new response with these `weights`.
        """
        if kind not in ("mean", "observation"):
            raise ValueError(f"kind must be 'mean' or 'observation'; got {kind!r}.")
        if kind == "observation" and not self.family.is_normal:
            raise ValueError(
                "Prediction intervals are available only for the Normal family. For another, take "
                "quantiles of the draws from this fit's `sample`."
            )
        noise = 1 / as_numbers("weights", weights) if kind == "observation" else None
        self._require_cov()
        return predict_rows(Predictor.interval, self._predictor(), X, offset, tail_of(level), noise)

    def log_prob(
        self,
        X: ArrayLike,
        y: ArrayLike,
        offset: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> Float[Array, "*models n"]:
        """The log-density of each new response, at the fitted mean and `dispersion` / weight.

        Where the family's dispersion is fixed a weight multiplies it, as in `log_likelihood`. A
        quasi-likelihood has no density, and gives NaN.
        """
        return self._held_out(X, offset).score(Predictive.log_prob, y, weights)

    def unit_deviance(
        self,
        X: ArrayLike,
        y: ArrayLike,
        offset: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> Float[Array, "*models n"]:
        """Each new row's deviance, times its weight. The fit's own rows sum to `deviance`."""
        return self._held_out(X, offset).score(Predictive.deviance, y, weights)

    def sample(
        self,
        key: PRNGKeyArray | int,
        X: ArrayLike,
        offset: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        replicates: int | None = None,
    ) -> Float[Array, "..."]:
        """A response for each row of X, drawn at the fitted mean and `dispersion` / weight.

        `key` is a JAX key or a seed. A Binomial's weights are its trials. `replicates` adds an axis
        before that of the rows.
        """
        return self._held_out(X, offset).sample(key, weights, replicates)

    def _held_out(self, X: ArrayLike, offset: ArrayLike | None) -> HeldOut:
        eta = predict_rows(Predictor.linear, predictor := self._predictor(), X, offset)
        return HeldOut(eta, self.dispersion, predictor.parts, self._layout)

    def wald(self, contrast: ArrayLike, value: ArrayLike = 0.0) -> Test:
        """The Wald test that contrast · coef = value: by χ², or by F where `pvalues` use t.

        `contrast` is a weight for each coefficient, or a row of weights for each of several
        hypotheses to test jointly. One that is not estimable gives NaN.

            fit.wald([0, 1, -1]).pvalues
        """
        self._require_cov()
        return wald_test(self._predictor(), self._whole("aliased"), contrast, value)

    def _ignoring(self, *causes: Literal["aliasing", "separation"]) -> "Fit":
        """The fit that takes `coef` as it stands along the directions that these leave open."""
        closed = {cause: 0 * getattr(self._undetermined, cause) for cause in causes}
        return dataclasses.replace(self, _undetermined=self._undetermined._replace(**closed))

    def _require_cov(self) -> None:
        if self._covariance is None:
            raise ValueError("This fit has no covariance: it was made with cov=None.")

    def _predictor(self) -> Predictor:
        df, undetermined = self.df_dispersion if self._uses_t else None, self._undetermined
        directions = (undetermined.aliasing, undetermined.separation, undetermined.variance)
        if all(a is None or (isinstance(a, np.ndarray) and not a.any()) for a in directions):
            undetermined = None
        covariance = (self._covariance, self._basis, undetermined, df, self._satterthwaite)
        rest = (self.dispersion, self.mean_response, Packed.of(self._parts.unpack()[:2]))
        return Predictor(self._whole("coef"), *covariance, *rest, self._layout)

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)

    def __len__(self) -> int:
        if self.status.ndim == 0:
            raise TypeError("This Fit is one model, not a batch.")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: ArrayLike | slice | list | tuple) -> "Fit":
        models = len(self)
        if isinstance(index, tuple) and len(index) > self.status.ndim:
            raise IndexError("A Fit is indexed by model alone.")
        # JAX would clamp an index that is out of range, and refuses a list.
        if isinstance(index, int | np.integer) and not -models <= operator.index(index) < models:
            raise IndexError(f"Model {index} is out of range for a batch of {models}.")
        index = np.asarray(index, None if index else int) if isinstance(index, list) else index
        with unchecked():
            return jax.tree.map(lambda leaf: leaf[index], self)

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))


class HasFit(Protocol):
    """A result that wraps a `Fit`, such as a `Model`."""

    @property
    def fit(self) -> Fit: ...
