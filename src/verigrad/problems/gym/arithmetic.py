"""Check a sum that must reach a target with given numbers. It is parsed, and never run."""

import ast
import operator
import re
from collections.abc import Sequence
from fractions import Fraction

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = str.maketrans("\u00d7\u00f7\u2212", "*/-")


def reaches(text: str, numbers: Sequence[int], target: int) -> bool:
    """Whether it uses each number once, with + - * / and brackets. It may end in "= target"."""
    text = re.sub(rf"=\s*{target}$", "", text.translate(_SPELLINGS)).strip()
    if not re.fullmatch(r"[-+*/() 0-9]{1,500}", text):
        return False
    if sorted(map(int, re.findall("[0-9]+", text))) != sorted(numbers):
        return False
    try:
        return _value(ast.parse(text, mode="eval").body) == target
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return False


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return Fraction(_OPERATORS[type(node.op)](_value(node.left), _value(node.right)))
    raise ValueError("it is no sum")
