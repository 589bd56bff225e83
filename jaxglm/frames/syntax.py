"""The text of a formula, as formulaic's terms."""

import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Factor, Term, Token

_IDENTIFIER = re.compile(r"\b_q((?:[0-9a-f]{2})*)_\b")
_STRING_OR_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`|([^\W\d]\w*)""")


def identifier(name: str) -> str:
    """A Python name that stands for this column and no other.

    formulaic's own gives `CD4+` and `CD4-` the same one, and takes a column `1` for the intercept.
    """
    plain = name.isidentifier() and not keyword.iskeyword(name) and not _IDENTIFIER.fullmatch(name)
    if plain and unicodedata.is_normalized("NFKC", name):
        return name
    return _quoted(name)


def _quoted(name: str) -> str:
    return f"_q{name.encode().hex()}_"


def as_written(code: str, quote: str = "`") -> str:
    """The code with each column's own name in place of its `identifier`."""
    return _IDENTIFIER.sub(lambda match: quote + bytes.fromhex(match[1]).decode() + quote, code)


class Parsed(NamedTuple):
    """A formula's two sides, as tokens in which each column goes by its `identifier`."""

    left: list[str]
    right: list[str]

    @staticmethod
    def of(formula: str) -> "Parsed":
        if not isinstance(formula, str):
            raise TypeError(f"formula must be text, such as 'y ~ x'; got {type(formula).__name__}.")
        if call := re.search(r"\bas\.(factor|numeric|integer)\(", formula):
            ours = "C" if call[1] == "factor" else "I"
            raise ValueError(f"In place of {call[0]}...), write {ours}(...).")
        with _reading():
            tokens = [text for token in tokenize(formula) for text in _texts(token)]
        if tokens.count("~") > 1:
            raise ValueError("The formula has more than one ~. For `not`, write I(~flag).")
        at = tokens.index("~") if "~" in tokens else -1
        return Parsed(tokens[: max(at, 0)], tokens[at + 1 :])

    def responses(self) -> list[Factor]:
        """The factors on the left, where + lists columns and no other operator has a meaning."""
        wrapped = self.left[:1] == ["("] and self.left[-1] == ")"
        tokens = self.left[1:-1] if wrapped else self.left
        items, text = tokens[::2], " ".join(self.left)
        listed = all(token == "+" for token in tokens[1::2]) and len(set(items)) == len(items)
        if not (listed and all(item[0] == "{" or item[0].isidentifier() for item in items)):
            raise ValueError(
                f"The left side, {as_written(text)}, must be one term, or distinct terms joined by "
                "+. Put arithmetic in I(...), as in I(dead / n) or dead + I(n - dead)."
            )
        with _reading():
            terms: Any = formulaic.Formula(f"{text} ~ 1")
        return [term.factors[0] for term in terms.lhs] if tokens else []

    def designs(self, available: Iterable[str]) -> tuple[formulaic.SimpleFormula, ...]:
        """The terms on the right, with a part for each design. A `.` stands for `available`."""
        with _reading():
            parsed: Any = formulaic.Formula(" ".join(self.right), _context=_dot(available))
        parts = parsed if isinstance(parsed, formulaic.SimpleFormula) else parsed.root
        return parts if isinstance(parts, tuple) else (parts,)

    def refuse_arithmetic(self, columns: list[str]) -> None:
        """Refuse an operator on the right that does nothing as a formula's, such as x^2."""
        context = _dot(columns)

        def terms(node: ASTNode | Token) -> set[Term]:
            with _reading():
                return set(node.to_terms(context=context))

        with _reading():
            nodes = [DefaultFormulaParser().get_ast(" ".join(self.right), context=context)]
        while nodes:
            if not isinstance(node := nodes.pop(), ASTNode):
                continue
            symbol, operands = node.operator.symbol, list(node.args)
            nodes += operands
            if symbol == "-":
                gone = {term for term in terms(operands[-1]) if term != "1"}
                if gone and not (len(operands) == 2 and gone & terms(operands[0])):
                    name = as_written(min(map(str, gone)))
                    raise ValueError(
                        f"The formula removes the term {name}, which it does not have. To "
                        f"subtract, write I(... - {name})."
                    )
            elif symbol in ("^", "**", "*", ":", "/"):
                tokens = [operand for operand in operands if isinstance(operand, Token)]
                power = symbol in ("^", "**") and isinstance(operands[0], Token)
                number = symbol in ("*", "/") and any(t.kind is Token.Kind.VALUE for t in tokens)
                if power or number or (len(tokens) == 2 and tokens[0] == tokens[1]):
                    a, b = (
                        as_written(o.token) if isinstance(o, Token) else "(...)" for o in operands
                    )
                    python = {"^": "**", ":": "*"}.get(symbol, symbol)
                    raise ValueError(
                        f"In a formula, {symbol} combines terms, so {a} {symbol} {b} is not "
                        f"arithmetic. Write I({a} {python} {b})."
                    )


def _dot(available: Iterable[str]) -> dict[str, list[str]]:
    return {
        "__formulaic_variables_available__": [identifier(name) for name in available],
        "__formulaic_variables_used_lhs__": [],
    }


def _texts(token: Token) -> list[str]:
    def renamed(match: re.Match[str]) -> str:
        string, quoted, word = match.groups()
        if quoted is not None:
            return f" {_quoted(quoted)} "
        return string or (word if keyword.iskeyword(word) else identifier(word))

    if token.kind is Token.Kind.NAME:
        return [identifier(token.token)]
    if token.kind is Token.Kind.PYTHON:
        return ["{" + _STRING_OR_NAME.sub(renamed, token.token) + "}"]
    if token.kind is Token.Kind.OPERATOR:
        return ["%in%"] if token.token == "in" else re.findall("~|[^~]+", token.token)
    return [token.token]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            "The formula cannot be read. Put a name with spaces in `backticks`, and arithmetic "
            f"in I(...). {as_written(str(error))}"
        ) from None
