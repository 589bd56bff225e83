"""A model frame with the options of `glm`: all that is needed to fit a model, or to refit it."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxglm.designs.layout import Layout
from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.links import AbstractLink
from jaxglm.fit import fit_batch, fit_problem
from jaxglm.frames.encoding import only
from jaxglm.frames.model_frame import ModelFrame
from jaxglm.inference.covariance import Covariance
from jaxglm.methods.gee.api import gee_arguments
from jaxglm.methods.paths.api import CrossValidation, cross_validate
from jaxglm.penalties.base import Penalty
from jaxglm.result import Fit
from jaxglm.runtime.arguments import resolve
from jaxglm.runtime.axes import resolve_batch
from jaxglm.runtime.failures import RowError
from jaxglm.solvers.base import AbstractSolver
from jaxglm.stored import stored_as

Arguments = dict[str, Any]


@stored_as("Specification")
@dataclass(frozen=True)
class Specification:
    frame: ModelFrame
    link: str | AbstractLink | None
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None
    cov: Covariance
    penalty: Penalty | None
    solver: AbstractSolver | None
    start: ArrayLike | None
    dtype: DTypeLike | None
    correlation: str | None
    fold_count: int | None = None
    """How many folds chose the penalty's strength: 0 if the frame labels them, None if none did."""

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def arrays(self) -> Arguments:
        """X, y, offset, weights and frequency, as `fit` takes them."""
        frame, y, weights = self.frame, self.frame.response.y, self.frame.weights
        frame.refuse_invalid()
        if frame.many and np.isnan(y).any():
            weights = np.where(np.isnan(y), 0, 1 if weights is None else weights)
        arrays = {"X": frame.encoding.designs(frame.X), "y": y, "weights": weights}
        arrays["frequency"], layout = frame.numbers("frequency"), None
        offset, exposure = frame.numbers("offset"), frame.numbers("exposure")
        if offset is not None or exposure is not None:
            axes = {"y": 0} if frame.many else None
            layout = resolve(**arrays, family=frame.family, link=self.link, in_axes=axes).layout
        return arrays | {"offset": total_offset(offset, exposure, frame.family, layout)}

    def fit(self, columns: np.ndarray | None = None, **changes: object) -> Fit:
        """The fit, without a warning; with the mask `columns`, that of those columns alone."""
        frame = self.frame
        first, second = frame.ids("cluster"), frame.ids("second cluster")
        given = self.arrays | {
            "family": frame.family,
            "link": self.link,
            "dispersion": self.dispersion,
            "cov": self.cov,
            "cluster": first if second is None else (first, second),
            "penalty": self.penalty,
            "solver": self.solver,
            "start": self.start,
            **changes,
        }
        if columns is not None:
            # Zeros in place of the others keep the shape, and so the compiled program.
            given |= {"X": frame.encoding.designs(only(frame.X, columns)), "start": None}
        if (groups := frame.ids("groups")) is not None:
            time = frame.times() if self.correlation == "ar1" else frame.ids("time")
            given = gee_arguments(groups, self.correlation or "independence", time, **given)
        try:
            if frame.many:
                return fit_batch(resolve_batch(**given, in_axes={"y": 0}), self.dtype, warn=False)
            return fit_problem(resolve(**given), self.dtype, warn=False, coarse=True)
        except RowError as error:
            message = str(error).replace(f"row {error.row}", frame.row(error.row), 1)
            raise ValueError(message) from None

    def alone(self, response: object) -> "Specification":
        """The specification of one of many responses."""
        alone = dataclasses.replace(self, frame=self.frame.alone(response))
        strength = np.asarray(getattr(self.penalty, "strength", None))
        position = self.frame.left.columns.get_loc(response)
        return alone.at_strength(strength[position]) if strength.ndim else alone

    def at_strength(self, strength: ArrayLike) -> "Specification":
        assert self.penalty is not None
        penalty = dataclasses.replace(self.penalty, strength=strength)
        return dataclasses.replace(self, penalty=penalty)

    def path_arguments(self) -> Arguments:
        """The arguments of `path` and `cross_validate`."""
        given = self.arrays | {"family": self.frame.family, "link": self.link, "dtype": self.dtype}
        if self.penalty is None or not self.penalty.shrinks:
            return given
        if not hasattr(self.penalty, "standardize"):
            return given | {"penalty": self.penalty}
        shape = {name: getattr(self.penalty, name) for name in ("factors", "standardize")}
        return given | shape | {"l1_ratio": getattr(self.penalty, "l1_ratio", 0.0)}

    def cross_validate(self) -> CrossValidation:
        by_row, kept = self.frame.by_row, self.frame.kept
        folds = by_row["folds"][kept] if "folds" in by_row else self.fold_count or 0
        cv = cross_validate(**self.path_arguments(), folds=folds)
        # Where no strength could be validated, the model is fitted at the greatest, for its status.
        best = np.where(np.isnan(cv.best_strength), np.max(cv.strengths, -1), cv.best_strength)
        return dataclasses.replace(cv, best_strength=best[()])


def total_offset(
    offset: np.ndarray | None,
    exposure: np.ndarray | None,
    family: AbstractFamily,
    layout: Layout | None,
) -> np.ndarray | None:
    """offset + log(exposure), in the shape of η. It belongs to the first predictor."""
    if exposure is not None:
        with np.errstate(all="ignore"):
            offset = np.log(exposure) + (0 if offset is None else offset)
    if offset is None or layout is None or not layout.predictor or layout.added:
        return offset
    if layout.response or family.response_type == "class":
        raise ValueError(f"One offset for each row has no meaning for a {type(family).__name__}.")
    return np.pad(offset[:, None], ((0, 0), (0, layout.predictors - 1)))
