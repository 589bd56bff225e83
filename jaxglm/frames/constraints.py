"""A hypothesis in text, such as "age = 0, region[T.b] = region[T.c]", as a contrast."""

import ast
import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np

_NUMBER = re.compile(r"[\d.]+(e\d+)?")


def contrast_of(hypothesis: str, labels: Mapping[str, object]) -> tuple[np.ndarray, np.ndarray]:
    """L and the value in L · coef = value.

    `labels` gives each coefficient's printed name its term, or its pair (predictor, term).
    """
    pairs = {label: k for k, label in enumerate(labels.values()) if isinstance(label, tuple)}
    terms, p = (
        [term for term in dict.fromkeys(t for _, t in pairs) if term not in labels],
        len(labels),
    )

    def in_each_predictor(equation: np.ndarray) -> Iterator[np.ndarray]:
        used = np.flatnonzero(equation[p:-1])
        for predictor in dict.fromkeys(predictor for predictor, _ in pairs):
            if all((predictor, terms[j]) in pairs for j in used):
                row = np.r_[equation[:p], equation[-1]]
                row[[pairs[predictor, terms[j]] for j in used]] += equation[p + used]
                yield row

    rows = []
    for equation in _equations(hypothesis, [*labels, *terms]):
        each = list(in_each_predictor(equation)) if equation[p:-1].any() else [equation]
        if not each:
            raise ValueError(
                f"No predictor has all the terms of an equation in {hypothesis!r}. Name each with "
                f"its predictor, as in {next(iter(labels))!r}."
            )
        rows += each
    return np.array([row[:p] for row in rows]), -np.array([row[-1] for row in rows])


def _equations(hypothesis: str, names: list[str]) -> list[np.ndarray]:
    """Each equation as the weights of the names and a constant, which add up to 0.

    formulaic's own parser reads neither `1e-3` nor `a = b = c`.
    """
    size = len(names)
    # A name that could be a number needs its backticks. Where names overlap, the longest counts.
    spelled = {f"`{name}`": k for k, name in enumerate(names)}
    spelled |= {name: k for k, name in enumerate(names) if not _NUMBER.fullmatch(name)}
    either = "|".join(map(re.escape, sorted(spelled, key=len, reverse=True)))
    text = re.sub(rf"(?<![\w.])({either})(?![\w.])", lambda m: f"_[{spelled[m[1]]}]", hypothesis)

    def affine(node: ast.expr) -> np.ndarray:
        match node:
            case ast.Subscript(ast.Name("_"), ast.Constant(int(k))):
                return np.eye(1, size + 1, k)[0]
            case ast.Constant(int(value) | float(value)):
                return value * np.eye(1, size + 1, size)[0]
            case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
                return affine(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, operator, right):
                a, b = affine(left), affine(right)
                match operator:
                    case ast.Add():
                        return a + b
                    case ast.Sub():
                        return a - b
                    case ast.Mult() if not (a[:size].any() and b[:size].any()):
                        return a * b[size] if a[:size].any() else a[size] * b
                    case ast.Div() if b[size] and not b[:size].any():
                        return a / b[size]
        raise SyntaxError

    rows = []
    try:
        for equation in text.split(","):
            sides = [ast.parse(side.strip(), mode="eval") for side in re.split("==?", equation)]
            forms = [affine(side.body) for side in sides]
            rows += [a - b for a, b in itertools.pairwise(forms)] or forms
    except SyntaxError:
        raise ValueError(
            f"The hypothesis {hypothesis!r} is not linear, or names something for which the model "
            f"has no coefficient. Write one such as 'a = 0, b = 2 * c', in the names {names}."
        ) from None
    return rows
