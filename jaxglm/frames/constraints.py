"""A hypothesis in text, such as "age = 0, region[T.b] = region[T.c]", as a contrast."""

import ast
import itertools
import re

import numpy as np

_NUMBER = re.compile(r"[\d.]+(e\d+)?")


def contrast_of(hypothesis: str, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """L and the value in L · coef = value. Coefficients go by their printed names."""
    size = len(names)
    # A name that could be a number needs its backticks. Where names overlap, the longest counts.
    spelled = {f"`{name}`": k for k, name in enumerate(names)}
    spelled |= {name: k for k, name in enumerate(names) if not _NUMBER.fullmatch(name)}
    either = "|".join(map(re.escape, sorted(spelled, key=len, reverse=True)))
    text = re.sub(rf"(?<![\w.])({either})(?![\w.])", lambda m: f"_[{spelled[m[1]]}]", hypothesis)

    def affine(node: ast.expr) -> np.ndarray:
        """A weight for each coefficient, and then the constant."""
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
    return np.array(rows)[:, :size], -np.array(rows)[:, size]
