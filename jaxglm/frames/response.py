"""From the left side of a formula to a family's y."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxglm.families.abstract import AbstractFamily
from jaxglm.frames.factors import Factor
from jaxglm.frames.tables import complete, is_text, numbers, plain


class Response(NamedTuple):
    """What a model predicts."""

    y: np.ndarray
    trials: np.ndarray | None
    label: str
    """What is modelled, for the summary."""
    levels: list | None = None
    """The classes, or the columns of a vector."""


def left_columns(factors: list[Factor], frame: pd.DataFrame) -> pd.DataFrame:
    """Each term of the left side, missing wherever one of its own variables is."""
    columns = {}
    for factor in factors:
        if factor.is_column:
            columns[factor.name] = frame[factor.name]
            continue
        own = frame[factor.variables]
        kept = own.notna().all(axis=1).to_numpy()
        computed = factor(complete(own, kept))
        if computed.encoder is not None or (matrix := computed.array()).shape[1] != 1:
            raise ValueError(
                f"The response {factor.name} must be one column of numbers. For classes, make it "
                "a column of the data, and name that without C(...)."
            )
        values = np.full(len(frame), np.nan)
        # Only a missing value drops a row. A value that cannot be computed is an error.
        values[kept] = np.nan_to_num(matrix[:, 0], nan=np.inf, posinf=np.inf, neginf=-np.inf)
        columns[factor.name] = values
    return pd.DataFrame(columns)


def is_one_response(family: AbstractFamily, columns: int) -> bool:
    """Whether this many columns on the left are one response, and not one each."""
    if columns == 1 or (family.response_type, columns) == ("proportion", 2):
        return True
    return family.response_type == "class" or family.takes_vector_response(columns)


def read_response(
    family: AbstractFamily, left: pd.DataFrame, trials: np.ndarray | None, alone: bool = True
) -> Response:
    """One response, from columns with no missing values. It is `alone`, or one of many."""
    names = [str(name) for name in left]
    if len(names) > 1:
        y = np.column_stack([numbers(f"The response {name!r}", left[name]) for name in left])
        if family.response_type != "proportion":
            return Response(y, trials, ", ".join(names), names)
        if trials is not None:
            raise ValueError("Give successes and failures, or successes and trials=, not both.")
        total = y.sum(axis=1)
        return Response(_proportion(y[:, 0], total), total, f"{names[0]} against {names[1]}")

    name, series = names[0], plain(left.iloc[:, 0])
    if family.response_type == "ordered":
        return _ordered(name, left.iloc[:, 0], alone)
    binary = family.response_type in ("binary", "proportion")
    if family.response_type == "class" or (binary and is_text(series)):
        classes = pd.Categorical(series).remove_unused_categories()
        levels = classes.categories.tolist()
        if len(levels) < 2 or (binary and len(levels) > 2):
            advice = " For more classes use Multinomial()." if len(levels) > 2 else ""
            raise ValueError(
                f"The response {name!r} needs {'' if binary else 'at least '}two levels, but has "
                f"{len(levels)}: {', '.join(map(repr, levels[:10]))}.{advice}"
            )
        if len(levels) > max(len(series) // 2, 20):
            raise ValueError(
                f"The response {name!r} has {len(levels):,} classes in {len(series):,} rows."
            )
        label = f"{name} = {levels[1]}" if binary else f"{name}, against {levels[0]}"
        return Response(np.asarray(classes.codes, float), trials, label, None if binary else levels)
    y = numbers(f"The response {name!r}", series)
    # With trials, whole numbers are counts of successes and fractions are proportions.
    proportions = trials is None or (np.all(y <= 1) and np.any(y % 1 != 0))
    label = f"{name} = True" if series.dtype.kind == "b" else name
    return Response(y if proportions or trials is None else _proportion(y, trials), trials, label)


def _ordered(name: str, series: pd.Series, alone: bool) -> Response:
    """Classes in the order of an ordered categorical, or of numbers."""
    if is_text(series) and not getattr(series.dtype, "ordered", False):
        raise ValueError(
            f"The response {name!r} has no order: its levels would be sorted as text. Give it one, "
            f"as with pd.Categorical(df[{name!r}], ['low', 'middle', 'high'], ordered=True)."
        )
    classes = pd.Categorical(series)
    levels = classes.categories.tolist()
    absent = [levels[k] for k in np.setdiff1d(np.arange(len(levels)), classes.codes)]
    if alone and absent:
        raise ValueError(
            f"The class {absent[0]!r} of the response {name!r} never occurs in the rows used, so "
            "it has no thresholds. Leave it out, with .cat.remove_unused_categories()."
        )
    if alone and not 2 <= len(levels) <= max(len(series) // 2, 20):
        raise ValueError(
            f"The response {name!r} has {len(levels):,} classes in {len(series):,} rows."
        )
    return Response(np.asarray(classes.codes, float), None, name, levels)


def _proportion(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    if np.any(wrong := (successes > trials) | (successes < 0)):
        row = np.argmax(wrong)
        raise ValueError(f"A row has {successes[row]:g} successes in {trials[row]:g} trials.")
    return successes / np.where(trials == 0, 1, trials)
