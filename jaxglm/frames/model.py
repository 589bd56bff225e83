"""What `glm` returns: one model with its names and its data, or one for each of many responses."""

from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
import pandas as pd

from jaxglm.estimation.status import Status
from jaxglm.frames.constraints import contrast_of
from jaxglm.frames.effects import marginal_effects
from jaxglm.frames.named import NamedFit
from jaxglm.frames.summary import Summary, summarise
from jaxglm.inference.hypotheses import Test
from jaxglm.methods import diagnostics
from jaxglm.runtime.hypotheses import adjust_pvalues

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Model(NamedFit):
    """A fitted formula. Results for each row have the data's index, with NaN in dropped rows."""

    def _named(self, values: Any) -> Any:
        layout, names = self.fit._layout, pd.Index(self._study.encoding.names, name="term")
        if self._predictors and layout is not None and not layout.widths:
            return pd.DataFrame(
                np.asarray(values), names, pd.Index(self._predictors, name="predictor")
            )
        return pd.Series(np.asarray(self.fit._flat(values)), self._labels)

    @property
    def coef(self) -> Any:
        """A Series by term; for a vector family with one design, a frame of terms by predictors."""
        return self._named(self.fit.coef)

    @property
    def stderr(self) -> Any:
        return self._named(self.fit.stderr)

    @property
    def pvalues(self) -> Any:
        return self._named(self.fit.pvalues)

    @property
    def cov(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.cov), self._labels, self._labels)

    @property
    def message(self) -> str:
        """What the status means and what to do about it, with any diverging terms by name."""
        status, names = Status(int(self.fit.status)), self._names_where(self.fit.diverging)
        if status != Status.SEPARATED:
            return self.fit.message
        return f"{status.name}. Diverging: {', '.join(names)}. {status.message}"

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each coefficient, with its test and its interval."""
        return pd.DataFrame(self._columns(level), self._labels)

    def conf_int(
        self, level: float = 0.95, method: Literal["wald", "profile"] = "wald"
    ) -> pd.DataFrame:
        """Wald intervals, or profile-likelihood ones as R's `confint` gives."""
        if method not in ("wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile'; got {method!r}.")
        if method == "wald":
            return self.to_frame(level).loc[:, ["low", "high"]]
        ends = diagnostics.profile_interval(self.fit, level=level, **self._study.arrays)
        return pd.DataFrame(np.asarray(ends), self._labels, pd.Index(["low", "high"]))

    def summary(self, level: float = 0.95) -> Summary:
        """A report that prints in a terminal and renders in a notebook."""
        return summarise(self, self._study, level)

    def __repr__(self) -> str:
        family, status = type(self.fit.family).__name__, Status(int(self.fit.status)).name
        return f"<Model {self.formula!r}: {family}, {self.fit.nobs:,.0f} rows, {status}>"

    def _by_row(self, values: Any, index: pd.Index, columns: list[Any] | None) -> Any:
        if np.ndim(values) == 1:
            return pd.Series(values, index)
        named = columns is not None and len(columns) == np.shape(values)[1]
        return pd.DataFrame(values, index, pd.Index(columns) if named else None)

    def predict(
        self,
        frame: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        scale: Literal["response", "link"] = "response",
    ) -> Any:
        """The mean for each row of a frame, or of the fit's own data; NaN where a row has a gap.

        An offset or an exposure is read from the column that the fit used, unless it is given.
        """
        names = self._study.response.levels if scale == "response" else self._predictors
        return self._by_row(*self._predicted(frame, offset, exposure, scale), names)

    def predict_interval(
        self,
        frame: Any = None,
        level: float = 0.95,
        *,
        offset: Any = None,
        exposure: Any = None,
        kind: Literal["mean", "observation"] = "mean",
        weights: Any = None,
    ) -> pd.DataFrame:
        """The mean, with the `low` and `high` ends of `Fit.predict_interval`.

        An observation's weight is read from the column that the fit used, unless it is given.
        """
        X, offset, index = self._new_rows(frame, offset, exposure)
        weights = self._new_weights(frame, weights) if kind == "observation" else 1.0
        with np.errstate(divide="ignore"):
            ends = self.fit.predict_interval(X, offset, level, kind=kind, weights=weights)
        ends = np.asarray(ends)
        parts = {"mean": self.fit.predict(X, offset), "low": ends[..., 0], "high": ends[..., 1]}
        levels = self._study.response.levels
        return pd.concat({k: self._by_row(v, index, levels) for k, v in parts.items()}, axis=1)

    def residuals(self, kind: Any = "deviance", *, key: Any = 0) -> Any:
        """Deviance, Pearson, response, working or quantile residuals; see `jaxglm.residuals`."""
        found = diagnostics.residuals(self.fit, kind=kind, key=key, **self._study.arrays)
        return self._by_row(
            self._in_all_rows(found), self._study.index, self._study.response.levels
        )

    def influence(self) -> pd.DataFrame:
        """Each row's leverage, Cook's distance and standardized residual."""
        found = diagnostics.influence(self.fit, **self._study.arrays)._asdict()
        return pd.DataFrame({k: self._in_all_rows(v) for k, v in found.items()}, self._study.index)

    def overdispersion_test(self, alternative: Any = "greater") -> Test:
        """A test that the dispersion is 1; see `jaxglm.overdispersion_test`."""
        return diagnostics.overdispersion_test(
            self.fit, alternative=alternative, **self._study.arrays
        )

    def wald(self, hypothesis: Any, value: Any = 0.0) -> Test:
        """A Wald test of a contrast, or of text such as `"age = 0, region[T.b] = region[T.c]"`."""
        if not isinstance(hypothesis, str):
            return self.fit.wald(hypothesis, value)
        names = self._names_where(jax.tree.map(np.ones_like, self.fit.aliased))
        L, target = contrast_of(hypothesis, names)
        return self.fit.wald(L, target + value)

    def marginal_effects(self, level: float = 0.95) -> pd.DataFrame:
        """The mean's slope in each numeric variable, averaged over the rows by their weights.

        For a factor or a boolean it is the mean change from the first level. The slope runs
        through every term that holds the variable, and the errors are the delta method's.
        """
        means = self.predict()
        outcomes = list(means.columns) if isinstance(means, pd.DataFrame) else []
        return marginal_effects(self._study, self.fit, level, outcomes)

    def plot_diagnostics(self) -> "Figure":
        """Residuals against predictions, their normal Q-Q plot, their spread, and leverage."""
        from jaxglm.frames import plots

        return plots.diagnostics(self)

    def plot_effect(self, variable: str, level: float = 0.95, *, ax: Any = None) -> "Figure":
        """The mean against one variable, with its band, while the others are at typical values."""
        from jaxglm.frames import plots

        return plots.effect(self, variable, level, ax=ax)

    def plot_coefficients(self, level: float = 0.95, *, ax: Any = None) -> "Figure":
        """The coefficients, but for the intercept, with their intervals."""
        from jaxglm.frames import plots

        return plots.coefficients(self, level, ax=ax)


class Models(NamedFit):
    """One formula fitted to each of many responses. `models[name]` is one of them as a `Model`."""

    @property
    def responses(self) -> pd.Index:
        return pd.Index(self._study.left.columns, name="response")

    def _named(self, values: Any) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit._flat(values)), self.responses, self._labels)

    @property
    def coef(self) -> pd.DataFrame:
        """A frame of responses by terms."""
        return self._named(self.fit.coef)

    @property
    def stderr(self) -> pd.DataFrame:
        return self._named(self.fit.stderr)

    @property
    def pvalues(self) -> pd.DataFrame:
        return self._named(self.fit.pvalues)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each response and term. `qvalue` bounds the false discovery rate of a term."""
        columns, size = self._columns(level), len(self._labels)
        columns["qvalue"] = np.asarray(adjust_pvalues(columns["pvalue"]))
        labels = self._labels.to_frame(index=False)
        names = {name: np.tile(labels[name].to_numpy(), len(self)) for name in labels}
        status = np.array([status.name for status in Status])[np.asarray(self.fit.status)]
        return pd.DataFrame(
            {"response": self.responses.repeat(size), **names}
            | {name: np.ravel(values) for name, values in columns.items()}
            | {"status": status.repeat(size)}
        )

    def predict(
        self,
        frame: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        scale: Literal["response", "link"] = "response",
    ) -> pd.DataFrame:
        """A column of means for each response, as `Model.predict`."""
        values, index = self._predicted(frame, offset, exposure, scale)
        return pd.DataFrame(values.T, index, self.responses)

    def __len__(self) -> int:
        return len(self.responses)

    def __iter__(self) -> Any:
        return iter(self.responses)

    def __getitem__(self, response: Any) -> Model:
        study = self._study.alone(response)
        # A response with gaps of its own has other rows, and perhaps fewer levels.
        same = np.array_equal(study.kept, self._study.kept)
        return Model(study, self.fit[self.responses.get_loc(response)] if same else study.fit())

    def __repr__(self) -> str:
        counts = pd.Series([Status(int(s)).name for s in self.fit.status]).value_counts()
        listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        return f"<Models {self.formula!r}: {type(self.fit.family).__name__}, {listed}>"

    def plot_volcano(self, term: str, fdr: float = 0.05, *, ax: Any = None) -> "Figure":
        """Each response's coefficient of a term against its p-value."""
        from jaxglm.frames import plots

        return plots.volcano(self, term, fdr, ax=ax)

    def plot_pvalues(self, term: str, *, ax: Any = None) -> "Figure":
        """A Q-Q plot of a term's p-values against the uniform."""
        from jaxglm.frames import plots

        return plots.pvalue_qq(self, term, ax=ax)
