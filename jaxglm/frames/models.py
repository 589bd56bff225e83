"""What `glm` returns: one model with its names and its data, or one for each of many responses."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray, PyTree

from jaxglm.estimation.status import Status
from jaxglm.frames import means
from jaxglm.frames.constraints import contrast_of
from jaxglm.frames.effects import marginal_effects
from jaxglm.frames.formula import Column
from jaxglm.frames.named import NamedFit, Pandas, by_row, exponentiated, label_text
from jaxglm.frames.summary import Summary, summarise
from jaxglm.frames.tables import Table
from jaxglm.inference.hypotheses import Test
from jaxglm.methods import diagnostics
from jaxglm.runtime.hypotheses import adjust_pvalues
from jaxglm.stored import stored_as

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@stored_as("jaxglm.Model")
class Model(NamedFit):
    """A fitted formula. Results for each row have the data's index, with NaN in dropped rows."""

    @property
    def cov(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.cov), self._labels, self._labels)

    @property
    def message(self) -> str:
        """What the status means and what to do about it, with any diverging terms by name."""
        status, names = Status(int(self.fit.status)), self._names_where(self.fit.diverging)
        if status != Status.SEPARATED:
            return self.fit.message
        return f"{status.name}. Diverging: {', '.join(names)}. {self.fit._advice(status)}"

    @property
    def thresholds(self) -> pd.Series:
        """Those of an `Ordinal`, each named by the classes on its two sides."""
        pairs = itertools.pairwise(self._frame.response.levels or [])
        return pd.Series(self.fit.thresholds, pd.Index([f"{a}|{b}" for a, b in pairs]))

    @cached_property
    def alpha_stderr(self) -> np.ndarray:
        """The standard error of an estimated α; see `jaxglm.alpha_stderr`."""
        return np.asarray(diagnostics.alpha_stderr(self.fit, **self._specification.arrays))[()]

    def to_frame(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """A row for each coefficient, with its test and its interval.

        To `exponentiate` gives odds ratios under the logit, and rate ratios under the log link.
        """
        return pd.DataFrame(self._columns(level, exponentiate), self._labels)

    def conf_int(
        self,
        level: float = 0.95,
        method: Literal["wald", "profile"] = "wald",
        *,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """Wald intervals, or profile-likelihood ones as R's `confint` gives."""
        if method not in ("wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile'; got {method!r}.")
        if method == "wald":
            return self.to_frame(level, exponentiate=exponentiate).loc[:, ["low", "high"]]
        ends = diagnostics.profile_interval(self.fit, level=level, **self._specification.arrays)
        ends = np.concatenate(ends) if isinstance(ends, tuple) else np.reshape(ends, (-1, 2))
        with np.errstate(over="ignore"):
            ends = np.exp(ends) if exponentiate else ends
        return pd.DataFrame(ends, self._labels, pd.Index(["low", "high"]))

    def summary(self, level: float = 0.95, *, exponentiate: bool = False) -> Summary:
        """A report that prints in a terminal and renders in a notebook."""
        return summarise(self, level, exponentiate)

    def __repr__(self) -> str:
        family, status = type(self.fit.family).__name__, Status(int(self.fit.status)).name
        return f"<Model {self.formula!r}: {family}, {self.fit.nobs:,.0f} rows, {status}>"

    def predict_interval(
        self,
        frame: object = None,
        level: float = 0.95,
        *,
        offset: Column = None,
        exposure: Column = None,
        kind: Literal["mean", "observation"] = "mean",
        weights: Column = None,
    ) -> pd.DataFrame:
        """The mean, with the `low` and `high` ends of `Fit.predict_interval`.

        An observation's weight is read from the column that the fit used, unless it is given.
        """
        X, total, index = self._new_rows(frame, offset, exposure)
        own = self._new_weights(frame, weights) if kind == "observation" else 1.0
        with np.errstate(divide="ignore"):
            ends = np.asarray(self.fit.predict_interval(X, total, level, kind=kind, weights=own))
        parts = {"mean": self.fit.predict(X, total), "low": ends[..., 0], "high": ends[..., 1]}
        levels = self._frame.response.levels
        return pd.concat({k: by_row(v, index, levels) for k, v in parts.items()}, axis=1)

    def _new_weights(self, data: object, given: Column) -> np.ndarray | float:
        """The weight of each row of a frame, or of the fit's own."""
        if data is None:
            data = pd.DataFrame(index=self._frame.index)
            if given is None and "weights" in self._frame.by_row:
                given = self._frame.by_row["weights"].to_numpy()
        weights = self._option(Table(data), "weights", given)
        if weights is not None and np.any(weights < 0):
            raise ValueError(f"weights cannot be negative; got {weights[weights < 0][0]:g}.")
        return 1.0 if weights is None else weights

    def residuals(
        self,
        kind: Literal["deviance", "pearson", "response", "working", "quantile"] = "deviance",
        *,
        key: PRNGKeyArray | int = 0,
    ) -> Pandas:
        """Each row's residual; see `jaxglm.residuals`."""
        values = diagnostics.residuals(self.fit, kind=kind, key=key, **self._specification.arrays)
        frame = self._frame
        return by_row(frame.in_all_rows(values), frame.index, frame.response.levels)

    def influence(self) -> pd.DataFrame:
        """Each row's leverage, Cook's distance and standardized residual."""
        columns = diagnostics.influence(self.fit, **self._specification.arrays)._asdict()
        whole = {name: self._frame.in_all_rows(a) for name, a in columns.items() if a is not None}
        return pd.DataFrame(whole, self._frame.index)

    def overdispersion_test(
        self, alternative: Literal["greater", "less", "two-sided"] = "greater"
    ) -> Test:
        """A test that the dispersion is 1; see `jaxglm.overdispersion_test`."""
        return diagnostics.overdispersion_test(
            self.fit, alternative=alternative, **self._specification.arrays
        )

    def wald(self, hypothesis: str | ArrayLike, value: ArrayLike = 0.0) -> Test:
        """A Wald test of a contrast, or of text such as `"age = 0, region[T.b] = region[T.c]"`.

        With several predictors a coefficient is written "predictor: term". An equation in terms
        alone is tested jointly in every predictor that has them.
        """
        if not isinstance(hypothesis, str):
            return self.fit.wald(hypothesis, value)
        L, target = contrast_of(hypothesis, {label_text(label): label for label in self._labels})
        return self.fit.wald(L, target + value)

    def marginal_effects(
        self, level: float = 0.95, *, variables: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """The mean's derivative in each numeric variable, averaged over the rows by their weights.

        For a factor or a boolean it is the mean change from the first level. Every term that
        holds the variable counts, and the standard errors are by the delta method.
        `variables` names those that are wanted; by default all are.
        """
        first: PyTree = self._frame.encoding.designs(self._frame.X[:1])
        mean = by_row(self.fit.predict(first), pd.RangeIndex(1), self._frame.response.levels)
        outcomes = list(mean.columns) if isinstance(mean, pd.DataFrame) else []
        return marginal_effects(self._specification, self.fit, level, outcomes, _listed(variables))

    def marginal_means(
        self,
        factor: str,
        level: float = 0.95,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, object] | None = None,
        offset: float | None = None,
        scale: Literal["response", "link"] = "response",
    ) -> pd.DataFrame:
        """The mean at each level of a factor, within each level of any factors `by`, as by emmeans.

        η is averaged equally over the levels of the other factors. Each number is at its mean, or
        at the values that `at` gives it, and so is the offset: `offset=0` gives rates.
        """
        rows = means.reference_rows(self._frame, [*_listed(by), factor], at or {})
        if offset is None and (own := self._specification.arrays["offset"]) is not None:
            offset = np.mean(own[self._frame.total_weights > 0])
        return means.marginal_means(self.fit, *rows, offset or 0.0, level, scale)

    def pairwise(
        self,
        factor: str,
        level: float = 0.95,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, object] | None = None,
        adjust: means.Adjustment = "tukey",
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """The difference in η of each pair of `marginal_means`, the first less the second.

        The p-values and intervals are adjusted for the number of pairs, within each level of `by`.
        """
        rows = means.reference_rows(self._frame, [*_listed(by), factor], at or {})
        table = means.pairwise(self.fit, *rows, adjust, level)
        return exponentiated(table, "estimate") if exponentiate else table

    def plot_diagnostics(self) -> "Figure":
        """Residuals against predictions, their normal Q-Q plot, their spread, and leverage."""
        from jaxglm.frames import plots

        return plots.diagnostics(self)

    def plot_effect(
        self, variable: str, level: float = 0.95, *, ax: "Axes | None" = None
    ) -> "Figure":
        """The mean against one variable, with its band, while the others are at typical values."""
        from jaxglm.frames import plots

        return plots.effect(self, variable, level, ax=ax)

    def plot_coefficients(self, level: float = 0.95, *, ax: "Axes | None" = None) -> "Figure":
        """The coefficients, but for the intercept, with their intervals."""
        from jaxglm.frames import plots

        return plots.coefficients(self, level, ax=ax)


@stored_as("jaxglm.Models")
class Models(NamedFit):
    """One formula fitted to each of many responses. `models[name]` is one of them as a `Model`."""

    @property
    def responses(self) -> pd.Index:
        return pd.Index(self._frame.left.columns, name="response")

    def to_frame(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """A row for each response and term. `qvalue` bounds the false discovery rate of a term."""
        columns, size = self._columns(level, exponentiate), len(self._labels)
        columns["qvalue"] = np.asarray(adjust_pvalues(columns["pvalue"]))
        labels = self._labels.to_frame(index=False)
        names = {name: np.tile(labels[name].to_numpy(), len(self)) for name in labels}
        status = np.array([status.name for status in Status])[np.asarray(self.fit.status)]
        return pd.DataFrame(
            {"response": self.responses.repeat(size), **names}
            | {name: np.ravel(values) for name, values in columns.items()}
            | {"status": status.repeat(size)}
        )

    def __len__(self) -> int:
        return len(self.responses)

    def __iter__(self) -> Iterator[object]:
        return iter(self.responses)

    def __getitem__(self, response: object) -> Model:
        alone = self._specification.alone(response)
        # A response with missing values of its own has other rows, and perhaps fewer levels.
        same = np.array_equal(alone.frame.kept, self._frame.kept)
        return Model(alone, self.fit[self.responses.get_loc(response)] if same else alone.fit())

    def __repr__(self) -> str:
        counts = pd.Series([Status(int(s)).name for s in self.fit.status]).value_counts()
        listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        return f"<Models {self.formula!r}: {type(self.fit.family).__name__}, {listed}>"

    def plot_volcano(self, term: str, fdr: float = 0.05, *, ax: "Axes | None" = None) -> "Figure":
        """Each response's coefficient of a term against its p-value."""
        from jaxglm.frames import plots

        return plots.volcano(self, term, fdr, ax=ax)

    def plot_pvalues(self, term: str, *, ax: "Axes | None" = None) -> "Figure":
        """A Q-Q plot of a term's p-values against the uniform."""
        from jaxglm.frames import plots

        return plots.pvalue_qq(self, term, ax=ax)
