"""Seeded random `score_mod` and `mask_mod` functions, and their values in eager torch."""

import random
import re
from collections import namedtuple

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

BATCH, HEAD_COUNT, Q_LEN, KV_LEN = 2, 6, 10, 16
INTEGER_DTYPES = ["uint8", "int8", "int16", "int32", "int64"]
FLOAT_DTYPES = ["float16", "bfloat16", "float32", "float64"]

# In a statement, X and Y are earlier variables, and Z is one of those or a captured scalar. C is a
# condition, D a dtype, N a number, I an index and V a vector. R is the new variable.
READS = [
    "R = T[I]",
    "R = T[I]",
    "R = T[I]",
    "R = i - j",
    "R = j * N",
    "R = i * 0.1 + j * 0.3",
]
CASTS = [
    "R = X.to(D)", "R = X.to(D)", "R = X.to(dtype=D, copy=True)", "R = X.type_as(Y)", "R = X.to(Y)",
    "R = X.float()", "R = X.long()", "R = X.int()", "R = X.bool()", "R = X.half()", "R = +X",
    "R = X.bfloat16()", "R = X.clone()", "R = X.contiguous()", "R = X.unsqueeze(0).squeeze(-1)",
    "R = torch.full_like(X, N)", "R = X.new_ones(())", "R = torch.zeros_like(X, dtype=D)",
]  # fmt: skip
UPDATES = [
    "X += Z", "X -= Z", "X *= Z", "X /= N", "X //= N", "X %= N", "X &= Z", "X |= Z", "X ^= Z",
    "X <<= 3", "X.clamp_(max=N)", "X.neg_()", "X.masked_fill_(C, N)", "F.relu(X, inplace=True)",
    "R = X.to(D); R += 16", "R = X.to(D); R *= Y", "R = X[None]; R -= 1; R = R[0]",
]  # fmt: skip
OPERATORS = "+ - * + - * & | ^ << >> < <= == != >= > %"
EXACT_FUNCTIONS = "abs neg sign floor ceil round trunc square relu isnan isinf isfinite logical_not"
FLOAT_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh sigmoid"
ARITHMETIC = [
    *[f"R = X {operator} Z" for operator in OPERATORS.split()],
    *[f"R = N {operator} X" for operator in ("+", "-", "*", "<", "%")],
    *[f"R = X.{name}()" for name in EXACT_FUNCTIONS.split()],
    *[f"R = torch.{name}(X, Y)" for name in ("minimum", "maximum", "logical_and", "logical_xor")],
    "R = torch.where(C, Z, Z)", "R = X.where(C, Z)", "R = X.masked_fill(C, N)", "R = X.fmod(Z)",
    "R = X.clamp(N, N)", "R = torch.clamp(X, min=Y)", "R = torch.sub(X, Y, alpha=2)", "R = X ** 2",
    "R = X.long() ** 3", "R = 3 ** (j * 5 + i)", "R = 2 ** X.long().abs()", "R = ~X",
    "R = F.leaky_relu(X, 0.25)", "R = (V == X).any(-1)", "R = (V > X.unsqueeze(-1)).all()",
    "R = (V < Z).sum()", "R = V.amax(0)", "R = V[1:].min()", "R = (V * X)[2]",
    "R = torch.dot(V.long(), V.long())", "R = T[V.long() % 7].amin()",
]  # fmt: skip
DIVISIONS = [
    "R = X / Z", "R = N / X", "R = X // Z", "R = N // X", "R = X.reciprocal()",
    "R = torch.div(X, Z, rounding_mode='trunc')", "R = X.div(Z, rounding_mode='floor')",
]  # fmt: skip
# Operands of different dtypes and ranks, which the other groups seldom combine in a final result.
PROMOTIONS = [
    *[
        f"R = {left} {operator} {right}"
        for left in ("float16s[I]", "bfloat16s[I]", "T[I]")
        for operator in "*/+"
        for right in ("N", "1.3", "zero_dim")
    ],
    "R = (V + X)[0]", "R = (V < X).sum()", "R = torch.where(C, V, X)[1]",
]  # fmt: skip
# These differ from torch by rounding errors, which a later step could amplify, so they come last.
APPROXIMATE = [
    *[f"R = torch.{name}(X)" for name in FLOAT_FUNCTIONS.split()],
    *[f"R = F.{name}(X)" for name in ("softplus", "silu", "gelu", "leaky_relu")],
    "R = F.gelu(X, approximate='tanh')", "R = F.softplus(X, 2, 3)", "R = X ** 3", "R = 2 ** X",
    "R = X.abs() ** 0.5", "R = (V * V).sum(-1)", "R = torch.dot(V, V)", "R = V.mean()", "R = V @ V",
]  # fmt: skip
NUMBERS = [0, 1, 2, 3, -1, -5, 7, 100, 200, 70000, 2**31 + 5, 0.1, 0.5, -2.75, 1.3, 300.7, 1e-6]

Program = namedtuple("Program", "function source relative_error")


def evaluate_eagerly(function, scores):
    """Applies a `score_mod` as torch's eager `flex_attention` does."""
    for dim in range(4):
        in_dims = [0, *[0 if n == 3 - dim else None for n in range(4)]]
        function = torch.vmap(function, in_dims=tuple(in_dims))
    with TransformGetItemToIndex():
        return function(scores.clone(), *[torch.arange(size) for size in scores.shape])


def encode(x):
    """Maps any value to a score from -12 to 12, from which softmax does not lose it."""
    if not x.dtype.is_floating_point:
        return (x.long() % 1021).float() / 128
    x = x.float()
    return torch.where(x.isnan(), 11.5, (x.sign() * x.abs().log1p() / 8).clamp(-12, 12))


def is_cast_defined(source, result):
    """A float that the integer dtype cannot hold has no defined cast, except that uint8 wraps."""
    if not source.is_floating_point() or result.is_floating_point() or result.dtype == torch.bool:
        return True
    limit = 1e9 if result.dtype == torch.uint8 else torch.iinfo(result.dtype).max / 2
    return bool((source.double().abs() < limit).all())


class RandomModifiers:
    """Draws a short program for each head. Every statement is one that eager torch accepts."""

    def __init__(self, seed, scores):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.scores = scores
        # Only some seeds use float64, which makes the whole kernel compute in it.
        self.dtypes = ["bool", *INTEGER_DTYPES, *FLOAT_DTYPES[: 4 if seed % 3 == 0 else 3]]
        self.namespace = {"torch": torch, "F": torch.nn.functional}
        self.namespace |= {f"{dtype}s": self.draw_tensor(dtype, KV_LEN) for dtype in self.dtypes}
        self.namespace["zero_dim"] = self.draw_tensor(self.random.choice(self.dtypes), 1)[0]
        vector_dtype = self.random.choice(self.dtypes[1:] + self.dtypes[6:])
        vectors = torch.randn(KV_LEN, 3, generator=self.generator) * 2
        self.namespace["vectors"] = vectors.abs().to(getattr(torch, vector_dtype))

    def draw_tensor(self, dtype_name, size):
        dtype = getattr(torch, dtype_name)
        values = torch.randn(size, generator=self.generator, dtype=torch.float64)
        if dtype == torch.bool:
            return values > 0
        if dtype == torch.float64 and self.random.random() < 0.5:
            return 1.75e9 + values  # Float32 cannot tell these apart.
        if dtype.is_floating_point:
            values *= self.random.choice([1e-4, 1, 1, 4, 300])
            if size > 1 and self.random.random() < 0.3:
                values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
            return values.to(dtype)
        limit = self.random.choice([9, torch.iinfo(dtype).max])
        low = max(-limit, torch.iinfo(dtype).min)
        return torch.randint(low, limit, (size,), generator=self.generator).to(dtype)

    def draw_number(self):
        number = self.random.choice(NUMBERS)
        if self.random.random() < 0.5:
            return f"({number})"
        name = f"captured{len(self.namespace)}"
        self.namespace[name] = number
        return name

    def fill(self, template, x, variables):
        choose = self.random.choice
        substitutions = {
            "R": lambda: f"x{len(variables)}",
            "X": lambda: x,
            "Y": lambda: choose(variables),
            "Z": lambda: choose([*[choose(variables)] * 5, *[self.draw_number()] * 3, "zero_dim"]),
            "C": lambda: choose([f"({choose(variables)} > 1)", "(j % 3 == 0)"]),
            "D": lambda: f"torch.{choose(self.dtypes)}",
            "N": self.draw_number,
            "T": lambda: f"{choose(self.dtypes)}s",
            "I": lambda: choose(["i", "j", "j", "i - j", "h + b", "(i * j) % 16", "j.int()"]),
            "V": lambda: f"vectors[{choose('ij')}]",
        }
        return re.sub(r"\b[RXYZCDNTIV]\b", lambda match: substitutions[match[0]](), template)

    def define(self, statements, result):
        source = "\n    ".join(["def program(s, b, h, i, j):", *statements, f"return {result}"])
        exec(source, self.namespace)
        return self.namespace.pop("program"), source

    def draw_statement(self, templates, statements, variables):
        """Returns a statement that is well defined, the variable that it sets, and its values."""
        while True:
            template = self.random.choice(templates)
            x = self.random.choice([*variables[-2:], self.random.choice(variables)])
            statement = self.fill(template, x, variables)
            name = f"x{len(variables)}" if template.startswith("R") else x
            function, _ = self.define([*statements, statement], f"{x}, {name}")
            try:
                source, values = evaluate_eagerly(function, self.scores)
            except (RuntimeError, TypeError, OverflowError):
                continue
            # A division by zero would expose the sign of a zero, on which torch's devices disagree.
            divides_by_zero = (template in DIVISIONS or " / " in template) and values.isinf().any()
            if is_cast_defined(source, values) and not divides_by_zero:
                return statement, name, values

    def draw_program(self, reads_score):
        statements, variables = ["x0 = s.clone()" if reads_score else "x0 = j - i"], ["x0"]
        groups = [READS, READS]
        groups += self.random.choices(
            [CASTS, UPDATES, ARITHMETIC, DIVISIONS], [2, 2, 5, 1], k=self.random.randint(1, 5)
        )
        groups += [PROMOTIONS] if self.random.random() < 0.2 else []
        groups += [APPROXIMATE] if reads_score and self.random.random() < 0.3 else []
        for group in groups:
            statement, name, values = self.draw_statement(group, statements, variables)
            statements.append(statement)
            variables += [name] if name not in variables else []
        is_rounded = groups[-1] is APPROXIMATE and values.is_floating_point()
        error = 4 * torch.finfo(values.dtype).eps if is_rounded else 0
        # After an update, any variable may be an alias that has changed.
        name = self.random.choice(variables) if groups[-1] is UPDATES else name
        return Program(*self.define(statements, name), error)
