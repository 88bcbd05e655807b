"""Evaluates and differentiates `score` and `keep` over whole arrays, with Python's own parser.

So it takes the part of the language that Python reads the same way, and && and ||.
"""

import ast
import functools
import re
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np


@dataclass
class Dual:
    value: np.ndarray
    slopes: dict = field(default_factory=dict)  # By "s", or by the place of a read in `reads`.

    @property
    def is_real(self):
        return self.value.dtype.kind == "f"


def chained(value, *parts):
    """`parts` has each operand, with the derivative of the value by it."""
    slopes = {}
    for operand, factor in parts:
        for leaf, slope in operand.slopes.items():
            term = np.where((factor == 0) | (slope == 0), 0, factor * slope)
            slopes[leaf] = slopes.get(leaf, 0) + term
    return Dual(np.asarray(value), slopes)


def where(test, yes, no):
    test = test.astype(bool)
    return chained(np.where(test, yes.value, no.value), (yes, test), (no, ~test))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def to_int(x):
    if x.dtype.kind != "f":
        return x.astype(np.int64)
    inside = np.where(abs(x) < 2.0**63, x, 0).astype(np.int64)
    return np.where(x >= 2.0**63, 2**63 - 1, np.where(x <= -(2.0**63), -(2**63), inside))


# Each with its derivative.
SMOOTH = {
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "rsqrt": (lambda x: x**-0.5, lambda x: -0.5 * x**-1.5),
    "exp": (np.exp, np.exp),
    "exp2": (np.exp2, lambda x: np.exp2(x) * float(np.log(2))),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, lambda x: 1 / x),
    "log2": (np.log2, lambda x: 1 / x / float(np.log(2))),
    "log10": (np.log10, lambda x: 1 / x / float(np.log(10))),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: np.cos(x) ** -2),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "softplus": (lambda x: np.logaddexp(0, x), sigmoid),
    "float": (np.positive, np.ones_like),
}
ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "round": np.round, "trunc": np.trunc}
PRECISIONS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
STEPS = {"sign": np.sign, "int": to_int, "isnan": np.isnan, "bool": lambda x: x != 0}
COMPARISONS = {ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater}
COMPARISONS |= {ast.GtE: np.greater_equal, ast.Eq: np.equal, ast.NotEq: np.not_equal}
BITWISE = {ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or, ast.BitXor: np.bitwise_xor}
SHIFTS = {ast.LShift: np.left_shift, ast.RShift: np.right_shift}
CONSTANTS = {"inf": np.inf, "nan": np.nan, "pi": np.pi, "true": True, "false": False}


class Evaluator:
    def __init__(self, positions, tensors, precision):
        self.names = CONSTANTS | positions
        self.tensors, self.precision = tensors, precision
        self.reads = []  # The name and indices of each read of a floating tensor.

    def __call__(self, text, score):
        self.bound = {"s": score}
        source = " ".join(text.split()).replace("&&", " and ").replace("||", " or ")
        *bindings, result = ast.parse(re.sub(r";\s*", "\n", source)).body
        with np.errstate(all="ignore"):
            for binding in bindings:
                self.bound[binding.targets[0].id] = self.visit(binding.value)
            return self.visit(result.value)

    def constant(self, value):
        return Dual(np.asarray(value, self.precision if isinstance(value, float) else None))

    def real(self, x):
        return Dual(x.value.astype(self.precision), x.slopes)

    def numbers(self, *operands):
        if any(x.is_real for x in operands):
            return [self.real(x) for x in operands]
        return [Dual(x.value.astype(np.int64)) for x in operands]

    def visit(self, node):
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.Name(name) if name in self.bound:
                return self.bound[name]
            case ast.Name(name) if name in self.names:
                return self.constant(self.names[name])
            case ast.Name(name):
                return self.read(name, [])
            case ast.Subscript(ast.Name(name), index):
                return self.read(name, index.elts if isinstance(index, ast.Tuple) else [index])
            case ast.UnaryOp(ast.USub(), operand):
                (x,) = self.numbers(self.visit(operand))
                return chained(-x.value, (x, -1))
            case ast.UnaryOp(ast.Not(), operand):
                return self.constant(self.visit(operand).value == 0)
            case ast.UnaryOp(ast.Invert(), operand):
                return self.constant(~self.visit(operand).value)
            case ast.BoolOp(op, operands):
                join = np.logical_and if isinstance(op, ast.And) else np.logical_or
                return self.constant(
                    functools.reduce(join, (self.visit(x).value for x in operands))
                )
            case ast.Compare(left, [op], [right]):
                x, y = self.numbers(self.visit(left), self.visit(right))
                return self.constant(COMPARISONS[type(op)](x.value, y.value))
            case ast.BinOp(left, op, right):
                return self.binary(type(op), self.visit(left), self.visit(right))
            case ast.Call(ast.Name(name), arguments):
                return self.call(name, *map(self.visit, arguments))
        raise NotImplementedError(ast.dump(node))

    def read(self, name, nodes):
        table = self.tensors[name]
        indices = (self.visit(node).value.astype(np.int64) for node in nodes)
        place = tuple(
            np.clip(np.where(index < 0, index + size, index), 0, size - 1)
            for index, size in zip(indices, table.shape, strict=True)
        )
        if table.dtype.kind in "bi":
            return self.constant(
                np.asarray(table[place], bool if table.dtype == bool else np.int64)
            )
        self.reads.append((name, place))
        return Dual(np.asarray(table[place], self.precision), {len(self.reads) - 1: np.ones(())})

    def binary(self, op, x, y):
        if op in BITWISE:
            return self.constant(BITWISE[op](x.value, y.value))
        x, y = self.numbers(x, y)
        a, b = x.value, y.value
        if op in SHIFTS:
            return self.constant(SHIFTS[op](a, np.clip(b, 0, 63)))
        if op is ast.Pow and not x.is_real and not (b.ndim == 0 and 0 <= b <= 16):
            return self.binary(op, self.real(x), y)
        match op():
            case ast.Add():
                return chained(a + b, (x, 1), (y, 1))
            case ast.Sub():
                return chained(a - b, (x, 1), (y, -1))
            case ast.Mult():
                return chained(a * b, (x, b), (y, a))
            case ast.Div() if x.is_real:
                return chained(a / b, (x, 1 / b), (y, -a / b**2))
            case ast.Div() | ast.FloorDiv():
                return self.constant(np.floor(a / b) if x.is_real else a // b)
            case ast.Mod():
                return chained(a % b, (x, 1), (y, -(a // b)))
            case ast.Pow() if x.is_real:
                return chained(a**b, (x, b * a ** (b - 1)), (y, a**b * np.log(a)))
        return self.constant(a**b)

    def call(self, name, *arguments):
        if name == "where":
            test, *sides = arguments
            both_bool = all(x.value.dtype == bool for x in sides)
            return where(test.value, *(sides if both_bool else self.numbers(*sides)))
        x, *rest = self.numbers(*arguments)
        if name in SMOOTH:
            function, derivative = SMOOTH[name]
            return chained(function(self.real(x).value), (x, derivative(self.real(x).value)))
        if name in PRECISIONS:
            return chained(x.value.astype(PRECISIONS[name]).astype(self.precision), (x, 1))
        if name in ROUNDINGS:
            return self.constant(ROUNDINGS[name](x.value)) if x.is_real else x
        if name in STEPS:
            return self.constant(STEPS[name](x.value))
        match name, rest:
            case "abs", []:
                return chained(abs(x.value), (x, np.sign(x.value)))
            case "relu", []:
                return chained(np.maximum(x.value, 0), (x, x.value > 0))
            case "min" | "max", [y, *more]:
                wins = (x.value < y.value if name == "min" else x.value > y.value) | np.isnan(
                    x.value
                )
                return self.call(name, where(wins, x, y), *more) if more else where(wins, x, y)
            case "clamp", [low, high]:
                return self.call("min", self.call("max", x, low), high)
            case "pow", [y]:
                return self.binary(ast.Pow, x, y)
            case "fmod", [y]:
                return chained(np.fmod(x.value, y.value), (x, 1), (y, -np.trunc(x.value / y.value)))
        raise NotImplementedError(name)
