"""Type promotion and scalar rounding under vmap, for each operation and each kind of operand."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from attnc.torch import flex_attention

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]

OPERATIONS = [
    "X + Y", "X * Y", "Y * X", "X / Y", "Y / X", "X // Y", "X % Y", "X > Y", "X.clone().mul_(Y)",
    "X.clone().add_(Y)", "X.clone().div_(Y)", "X.div(Y, rounding_mode='trunc')", "X.clamp(min=Y)",
    "X.clamp_min(Y)", "torch.where(j > 9, X, Y)",
]  # fmt: skip
OPERANDS = [
    ("bfloats[j]", "0.37"), ("halves[j]", "0.37"), ("bfloats[j]", "zero_dim"),
    ("bfloats[j]", "zero_dim_integer"), ("vectors[j]", "0.37"), ("vectors[j]", "floats[j]"),
    ("uint8s[j]", "zero_dim_integer"),
]  # fmt: skip


def check_expressions(expressions):
    """Compares one expression for each head with torch's eager `flex_attention`."""
    floats = torch.rand(64, generator=torch.Generator().manual_seed(0)) * 90 + 0.1
    namespace = {
        "torch": torch, "floats": floats, "bfloats": floats.bfloat16(), "halves": floats.half(),
        "vectors": floats.bfloat16()[:, None], "uint8s": (floats + 1).to(torch.uint8),
        "zero_dim": torch.tensor(0.37), "zero_dim_integer": torch.tensor(1001),
    }  # fmt: skip
    terms = [
        f"torch.where(h == {head}, ({expression}).float().sum() * 64 % 7, 0)"
        for head, expression in enumerate(expressions)
    ]
    score_mod = eval(f"lambda s, b, h, i, j: s + {' + '.join(terms)}", namespace)
    k = torch.zeros(1, len(expressions), 64, 16)
    arguments = k[:, :, :1], k, torch.eye(64).expand(1, len(expressions), -1, -1), score_mod
    errors = (flex_attention(*arguments) - flex.flex_attention(*arguments)).abs().amax((0, 2, 3))
    assert [x for x, error in zip(expressions, errors, strict=True) if not error < 1e-6] == []


@pytest.mark.parametrize(("left", "right"), OPERANDS)
def test_binary_operations_match_eager_torch(left, right):
    operations = [x for x in OPERATIONS if "uint8" not in left or "div_" not in x]
    check_expressions([x.replace("X", left).replace("Y", right) for x in operations])


def test_true_division_wraps_the_divisor_of_a_batched_integer():
    check_expressions(["uint8s[j] / 259", "uint8s[j][None] / (j + 257)", "uint8s[j][None] / 259"])


def test_an_integer_subscript_copies_and_a_slice_aliases():
    check_expressions(
        [
            f"(lambda x: x[{subscript}].add_(1).sum() + x)(floats[j][None].clone())"
            for subscript in ("0", ":1", "0, ...")
        ]
    )
