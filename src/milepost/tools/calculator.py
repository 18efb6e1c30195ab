"""The built-in calculator. It walks an expression's tree, and never runs it as code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

MAX_CHARACTERS = 2000
MAX_BITS = 10_000

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FUNCTIONS: dict[str, Any] = {"abs": abs, "min": min, "max": max} | {
    name: getattr(math, name)
    for name in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "floor", "ceil", "gcd")
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4 ^ 2 or sqrt(2) / pi.
    """
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"an expression may have {MAX_CHARACTERS} characters")
    plain = expression.strip().replace("^", "**").translate(str.maketrans("×÷−", "*/-"))
    value = _value(ast.parse(plain, "the expression", "eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value):
            pass
        case ast.Name(id="pi" | "e" as name):
            value = getattr(math, name)
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            base, power = _value(left), _value(right)
            if abs(base) > 1 and power * math.log2(abs(base)) > MAX_BITS:
                raise OverflowError("the result is too large")
            value = base**power
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise ValueError(f"{ast.unparse(node)} is not arithmetic")
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise OverflowError("the result is too large")
    return value
