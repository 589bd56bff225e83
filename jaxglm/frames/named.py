"""A fit with the names of its terms: what one model and many have in common."""

import dataclasses
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from jaxglm.families.categorical import Multinomial
from jaxglm.families.vectors import Beta, GammaShapeRate, NormalMeanVariance, VonMises
from jaxglm.frames.anova import analysis_of_deviance
from jaxglm.frames.study import Study, on_first_predictor
from jaxglm.frames.tables import Table, numbers
from jaxglm.methods.paths.api import CrossValidation, Path, path
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import wald_table

_PREDICTORS = {
    Beta: ["mean", "precision"],
    GammaShapeRate: ["mean", "shape"],
    NormalMeanVariance: ["mean", "sd"],
    VonMises: ["cos", "sin"],
}


class NamedFit:
    """`fit` holds the arrays. Those of its attributes that need no names are found here too."""

    def __init__(self, study: Study, fit: Fit, cv: CrossValidation | None = None):
        self._study, self.fit, self.cv = study, fit, cv

    def __getstate__(self) -> dict[str, Any]:
        return {"_study": self._study, "fit": self.fit, "cv": self.cv}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "fit" or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self.fit, name)

    @property
    def formula(self) -> str:
        return self._study.formula

    @property
    def rows_dropped(self) -> int:
        """How many rows had a gap."""
        return int(np.sum(~self._study.kept))

    @cached_property
    def _predictors(self) -> list[Any]:
        """A name for each element of η; none if it is a number."""
        layout, levels = self.fit._layout, self._study.response.levels
        if layout is None or not layout.predictor:
            return []
        names = _PREDICTORS.get(type(self.fit.family), levels or [])
        names = names[1:] if isinstance(self.fit.family, Multinomial) else names
        return names if len(names) == layout.predictors else list(range(layout.predictors))

    @cached_property
    def _labels(self) -> pd.Index:
        """A label for each coefficient, in the order of `cov`."""
        names, layout = self._study.encoding.names, self.fit._layout
        if not self._predictors or layout is None:
            return pd.Index(names, name="term")
        pairs = zip(layout.owners(len(names)), layout.columns(len(names)), strict=True)
        labels = [(self._predictors[owner], names[column]) for owner, column in pairs]
        return pd.MultiIndex.from_tuples(labels, names=["predictor", "term"])

    def _names_where(self, flags: Any) -> list[str]:
        chosen = self._labels[np.asarray(self.fit._flat(flags))]
        return [": ".join(map(str, a)) if isinstance(a, tuple) else str(a) for a in chosen]

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        """The table of coefficients, flat, with any models' axis first."""
        fit = self.fit
        found = wald_table(*fit._tested, level, "coef")
        flags = {name: fit._flat(getattr(fit, name)) for name in ("aliased", "diverging")}
        return {name: np.asarray(values) for name, values in (found | flags).items()}

    @cached_property
    def null_deviance(self) -> Any:
        """The deviance of a refit with the intercept, if there is one, and the offset alone."""
        encoding = self._study.encoding
        columns = np.zeros(len(encoding.names), bool)
        for term in encoding.terms:
            columns[term.columns] = not term.factors
        null = self._study.fit(columns, family=self.fit.family, penalty=None)
        return np.where(null.status <= 2, null.deviance, np.nan)[()]

    def anova(self, kind: Literal["sequential", "drop"] = "sequential") -> pd.DataFrame:
        """The deviance of each term: added in turn, as by R's `anova`, or left out, as by `drop1`.

        The tests are F where a dispersion is estimated, and χ² otherwise. For a GEE or a robust
        covariance, under which deviances do not test, they are Wald's.
        """
        return analysis_of_deviance(self._study, self.fit, kind, self._predictors)

    def path(self, **options: Any) -> Path:
        """This model's `jaxglm.path`: under its own kind of penalty, or else the lasso."""
        names = self._names_where(
            jax.tree.map(
                np.ones_like, self.fit[0].aliased if self._study.many else self.fit.aliased
            )
        )
        return dataclasses.replace(path(**self._study.along_a_path() | options), names=tuple(names))

    def _new_rows(self, frame: Any, offset: Any, exposure: Any) -> tuple[Any, Any, pd.Index]:
        """The design and the offset of a frame, or of the fit's own rows; and their index."""
        study, encoding = self._study, self._study.encoding
        if frame is None:
            if offset is not None or exposure is not None:
                raise ValueError("An offset or an exposure goes with a frame to predict for.")
            own = study.arrays["offset"]
            own = None if own is None else self._in_all_rows(own)
            return encoding.designs(self._in_all_rows(encoding.X)), own, study.index
        table = Table(frame)
        table.require(encoding.variables, "The model uses")
        total = study.offset_of(
            self._for_rows(table, "offset", offset), self._for_rows(table, "exposure", exposure)
        )
        total = (
            None if total is None else on_first_predictor(total, self.fit.family, self.fit._layout)
        )
        return (
            encoding.designs(encoding.encode(table.columns(encoding.variables))),
            total,
            table.index,
        )

    def _for_rows(self, table: Table, name: str, given: Any) -> np.ndarray | None:
        """An option's values in new rows: as given, or from the column that the fit used."""
        source = self._study.sources.get(name)
        given = source if given is None and source in table.names else given
        if given is None and name in self._study.by_row:
            column = f"the column {source!r}, or " if source else ""
            raise ValueError(
                f"The model was fitted with {name if name == 'weights' else f'an {name}'}, so new "
                f"rows need the same: give {column}{name}= as a column, an array or a number."
            )
        if given is not None and not isinstance(given, str) and np.ndim(given) == 0:
            given = np.full(len(table.index), given)
        return None if given is None else numbers(name, table.values(name, given))

    def _new_weights(self, frame: Any, given: Any) -> Any:
        """The weight of each row of a frame, or of the fit's own."""
        study = self._study
        if frame is None:
            frame = pd.DataFrame(index=study.index)
            if given is None and "weights" in study.by_row:
                given = study.by_row["weights"].to_numpy()
        weights = self._for_rows(Table(frame), "weights", given)
        if weights is not None and np.any(weights < 0):
            raise ValueError(f"weights cannot be negative; got {weights[weights < 0][0]:g}.")
        return 1.0 if weights is None else weights

    def _in_all_rows(self, values: Any) -> np.ndarray:
        whole = np.full((len(self._study.kept), *np.shape(values)[1:]), np.nan)
        whole[self._study.kept] = values
        return whole

    def _predicted(
        self, frame: Any, offset: Any, exposure: Any, scale: str
    ) -> tuple[Any, pd.Index]:
        if scale not in ("response", "link"):
            raise ValueError(f"scale must be 'response' or 'link'; got {scale!r}.")
        X, offset, index = self._new_rows(frame, offset, exposure)
        method = self.fit.predict if scale == "response" else self.fit.linear_predictor
        return np.asarray(method(X, offset)), index
