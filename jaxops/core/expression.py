"""The arithmetic that specs are written in: a small subset of Python, parsed and never executed."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
}

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
    "ceil_div": lambda size, step: (size + step - 1) // step,
    "widest": lambda dtypes: max(dtypes, key=lambda name: jnp.dtype(name).itemsize),
}


@dataclass(frozen=True)
class Expression:
    """A formula over an op's dims, attributes and dtypes, such as `2*span`."""

    text: str

    def __call__(self, scope: Mapping[str, Any]) -> Any:
        return _evaluate(_parse(self.text), scope)

    def __str__(self) -> str:
        return self.text

    @property
    def names(self) -> list[str]:
        """The variables that the formula reads."""
        found = (node.id for node in ast.walk(_parse(self.text)) if isinstance(node, ast.Name))
        return [name for name in dict.fromkeys(found) if name not in _FUNCTIONS]


@functools.cache
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _evaluate(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    value = functools.partial(_evaluate, scope=scope)
    match node:
        case ast.Constant(int() as number):
            return number
        case ast.Name(name):
            return scope[name]
        case ast.Tuple(items):
            return tuple(map(value, items))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.BoolOp(op, [*leading, last]):
            for term in map(value, leading):
                if bool(term) == isinstance(op, ast.Or):
                    return term
            return value(last)
        case ast.IfExp(condition, body, otherwise):
            return value(body if value(condition) else otherwise)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(value, arguments))
    raise SyntaxError(f"a spec cannot hold the expression {ast.unparse(node)!r}")
