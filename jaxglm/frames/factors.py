"""One factor of a formula, such as `age`, `C(region)` or `bs(age, df=4)`, evaluated on a frame."""

import ast
import builtins
import copy
import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.parser import types
from formulaic.transforms import TRANSFORMS, C, basis_spline, stateful_transform
from formulaic.utils.cast import as_columns

from jaxglm.frames.syntax import as_written, identifier
from jaxglm.frames.tables import Foreign, Table, as_column, holds_numbers, numbers
from jaxglm.numerics.pickling import picklable
from jaxglm.stored import stored_as


class Values(NamedTuple):
    """What a factor is in each row."""

    data: Foreign
    """A Series of categories, or numbers as formulaic takes them."""
    encoder: Callable[..., object] | None = None
    """For categories, the function that turns them into contrasts."""
    spans_intercept: bool = True

    def array(self) -> np.ndarray:
        """A row for each row of the frame."""
        if self.encoder is not None:
            return self.data.to_numpy(object)[:, None]
        columns = as_columns(self.data)
        columns = columns.values() if isinstance(columns, dict) else [columns]
        return np.column_stack([np.asarray(column, float) for column in columns])


@stored_as("Factor")
@dataclass
class Factor:
    """A column or a Python expression. Its transforms learn from the first frame that they see."""

    expression: str
    is_column: bool
    variables: list[str]
    """The columns that it reads."""
    context: dict[str, object] = field(default_factory=dict)
    """The caller's functions and constants that it uses."""
    states: dict[int, dict[str, object]] = field(default_factory=dict)
    """What each call has learnt, such as a mean or knots, by the number of the call."""

    @staticmethod
    def of(parsed: types.Factor, columns: Container[str]) -> "Factor":
        variables = [name for name in dict.fromkeys(_Code.of(parsed.expr).names) if name in columns]
        return Factor(parsed.expr, parsed.eval_method.value == "lookup", variables)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "context": picklable(self.context)}

    @property
    def name(self) -> str:
        return as_written(self.expression, "" if self.is_column else "`")

    @property
    def as_levels(self) -> list[str]:
        """The columns that it takes as categories, with `C(...)`."""
        return [name for name in _Code.of(self.expression).as_levels if name in self.variables]

    def capture(self, table: Table, scope: Mapping[str, object]) -> None:
        """Takes its functions and constants from the caller's scope, as they are now."""
        code = _Code.of(self.expression)
        for name in code.functions:
            function = scope.get(name)
            if name in _REMEDIES and not callable(function):
                raise ValueError(_REMEDIES[name])
            # These two have the transforms' names and meanings, in forms that formulaic cannot use.
            same = name in _TRANSFORMS and _library(function) in ("math", "patsy")
            if callable(function) and not same:
                self.context[name] = function
        for name in (name for name in code.names if name not in self.variables):
            if self.is_column or not (name in scope or name in _TRANSFORMS | vars(builtins)):
                table.require([name], "The formula uses")
            if name not in scope or (name in _TRANSFORMS and _library(scope[name]) == "patsy"):
                continue
            value = scope[name]
            if name == "np" and getattr(value, "__name__", "").endswith("numpy"):
                continue
            shape = getattr(value, "shape", None)
            if isinstance(shape, tuple) and shape[:1] == (len(table.index),):
                raise ValueError(f"The formula uses the array {name!r}: make it a column.")
            mutable = isinstance(value, list | dict | set | np.ndarray | pd.Series)
            self.context[name] = copy.deepcopy(value) if mutable else value

    def __call__(self, frame: pd.DataFrame) -> Values:
        """The values in rows that are complete, and numbered from 0."""
        code = _Code.of(self.expression)
        names = _TRANSFORMS | {identifier(name): value for name, value in self.context.items()}
        for name in self.variables:
            # Integers become floats, which do not overflow.
            whole = frame[name].dtype.kind in "iu" and name not in self.as_levels
            names[identifier(name)] = frame[name].astype(float) if whole else frame[name]
        names = {"_number": _number, "_function": self._function} | names
        try:
            with np.errstate(all="ignore"):
                value = eval(code.compiled, names)
        except Exception as error:
            own = [name for name in code.functions if callable(self.context.get(name))]
            hints = [f" Here {name} is your own function." for name in own if name in _TRANSFORMS]
            hints += [" A power is written **, not ^."] * ("^" in self.name)
            raise ValueError(
                f"The term {self.name} cannot be evaluated on this data.{''.join(hints)} "
                f"{type(error).__name__}: {as_written(str(error))}"
            ) from error
        if self._reorders(value, frame):
            raise ValueError(
                f"The term {self.name} gives the rows in another order, so they could be matched "
                "by label or by position. Make it a column of the data."
            )
        return self._by_row(value, len(frame))

    def _reorders(self, value: Foreign, frame: pd.DataFrame) -> bool:
        """Whether a result has the rows' labels in another order, and not as a lookup's keys."""
        index = value.index if isinstance(value, pd.Series | pd.DataFrame) else frame.index
        if index.dtype.kind != "i" or index.is_monotonic_increasing:
            return False
        keys = any(np.array_equal(index, frame[name]) for name in self.variables)
        return not keys and index.sort_values().equals(frame.index)

    def _function(self, function: str | Callable, call: int | None) -> Callable:
        """A function by its name, which no column or constant hides, with this call's state."""
        if isinstance(function, str):
            places = (self.context, _TRANSFORMS, vars(builtins))
            known = [match for place in places if callable(match := place.get(function))]
            if not known:
                raise NameError(f"There is no function {function!r}.")
            function = known[0]
        if call is not None and getattr(function, "__is_stateful_transform__", False):
            return functools.partial(function, _state=self.states.setdefault(call, {}))
        return function

    def _by_row(self, value: Foreign, rows: int) -> Values:
        metadata = getattr(value, "__formulaic_metadata__", None)
        encoder = getattr(metadata, "encoder", None)
        bare = value.__wrapped__ if isinstance(value, FactorValues) else value
        if isinstance(bare, dict) or np.ndim(bare) == 2:
            values = Values(
                value if metadata or isinstance(bare, dict | pd.DataFrame) else np.asarray(bare)
            )
            if len(values.array()) == rows:
                return values
        elif np.shape(bare) == (rows,):
            as_it_is = self.is_column or (encoder and isinstance(bare, pd.Series))
            column = bare if as_it_is else as_column(bare)
            if encoder is None and column.dtype.kind in "mM":
                raise ValueError(
                    f"{self.name!r} holds dates or durations: turn it into numbers, as with "
                    ".dt.year or .dt.days, or use C(...)."
                )
            if encoder is None and holds_numbers(column):
                return Values(numbers(self.name, column))
            contrasts = metadata if metadata and encoder else C(column).__formulaic_metadata__
            return Values(column, contrasts.encoder, contrasts.spans_intercept)
        raise ValueError(
            f"The term {self.name} must have a value for each of the {rows:,} complete rows, but "
            "it does not. Make it a column of the data."
        )


def _library(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


_REMEDIES = {
    "offset": "Give an offset as offset= or exposure=, not in the formula.",
    "cbind": "In place of cbind(successes, failures), write successes + failures.",
    "factor": "In place of factor(...), write C(...).",
    "relevel": "In place of relevel(g, ref='b'), write C(g, contr.treatment('b')).",
    "ordered": "In place of ordered(...), make the column an ordered pd.Categorical.",
    "ifelse": "In place of ifelse(...), write np.where(...).",
    "ns": "In place of ns(x, df=4), write cr(x, df=4, constraints='center').",
}


class _Code(ast.NodeTransformer):
    """An expression's code and the names in it. Its calls and its sums go through `Factor`.

    formulaic's own evaluation lets a column hide a function, and `a + b` of booleans mean `or`.
    """

    def __init__(self, expression: str):
        self.names: list[str] = []
        self.functions: list[str] = []
        self.as_levels: list[str] = []
        self.calls, self.local = 0, None
        tree = self.visit(ast.parse(expression, mode="eval"))
        self.compiled = compile(ast.fix_missing_locations(tree), "<formula>", "eval")

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(expression: str) -> "_Code":
        return _Code(expression)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in (self.local or ()):
            self.names.append(as_written(node.id, ""))
            node.id = identifier(self.names[-1])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            return self.visit(ast.Name(identifier(str(node.args[0].value)), ast.Load()))
        if name is not None and name not in (self.local or ()):
            self.functions.append(as_written(name, ""))
            node.func = ast.Constant(self.functions[-1])
        self.generic_visit(node)
        if name == "C" and node.args and isinstance(node.args[0], ast.Name):
            self.as_levels.append(as_written(node.args[0].id, ""))
        # A call in a lambda or a comprehension runs many times, so it can keep no one state.
        self.calls += 1
        state = ast.Constant(self.calls if self.local is None else None)
        node.func = _call("_function", node.func, state)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub):
            node.left, node.right = _call("_number", node.left), _call("_number", node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = _call("_number", node.operand)
        return node

    def _visit_scope(self, node: ast.AST) -> ast.AST:
        outer, parts = self.local, list(ast.walk(node))
        self.local = {*(outer or ()), *(a.arg for a in parts if isinstance(a, ast.arg))}
        self.local |= {a.id for a in parts if isinstance(a, ast.Name) and type(a.ctx) is ast.Store}
        self.generic_visit(node)
        self.local = outer
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = _visit_scope
    visit_DictComp = visit_GeneratorExp = _visit_scope


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _number(value: np.ndarray) -> np.ndarray:
    """Booleans as 0 and 1. NumPy takes their sum as `or`, and pandas their negative as `not`."""
    return value * 1 if getattr(value, "dtype", None) == np.dtype(bool) else value


@stateful_transform
def _basis_spline(x: pd.Series, *args, extrapolation: str = "na", _state: dict, **more) -> dict:
    """formulaic's `bs`, but with NaN beyond its range, where one row would stop all the others."""
    basis = basis_spline(x, *args, extrapolation=extrapolation, _state=_state, **more)
    if extrapolation == "na":
        inside = np.asarray((x >= _state["lower_bound"]) & (x <= _state["upper_bound"]))
        basis.update({key: np.where(inside, column, np.nan) for key, column in basis.items()})
    return basis


# formulaic's exp10 is x to the power of 10.
_TRANSFORMS = TRANSFORMS | {"bs": _basis_spline, "exp10": lambda x: np.power(10.0, x)}
