"""flex_attention, against the same functions applied to whole tensors."""

import functools
import math

import numpy
import pytest
import torch
from support import assert_close, check, launching, scores_of, weigh
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import silu, softplus

import attnc
from attnc.torch import flex_attention

SHAPES = [(2, 4, 21, 8), (2, 2, 27, 8), (2, 2, 27, 8)]


def unfused(q, k, v, score_mod=None, mask_mod=None, scale=None, return_lse=False, **_):
    scores = scores_of(q, k, scale)
    position = torch.meshgrid(
        *[torch.arange(n, device=q.device) for n in scores.shape], indexing="ij"
    )
    if score_mod:
        scores = score_mod(scores, *position).double()
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*position), -torch.inf)
    out, lse = weigh(scores, v)
    return (out, lse) if return_lse else out


def causal(b, h, i, j):
    return i >= j


def test_a_score_and_a_mask_with_grouped_heads_and_the_log_sum_exp(make):
    options = {"score_mod": lambda s, b, h, i, j: 5 * torch.tanh(s / 5) + (j - i) / 2 ** (h + 1)}
    options |= {"mask_mod": flex.and_masks(causal, lambda b, h, i, j: i - j < 9)}
    check(flex_attention, unfused, *make(*SHAPES), **options, enable_gqa=True, return_lse=True)


def test_captured_tensors_get_gradients_and_new_values_compile_nothing(make, device):
    def run(attend, q, k, v, table, slopes, temperature):
        def score_mod(s, b, h, i, j):
            # On whole tensors, indices in a chain would mean something else.
            bias = table[h, i - j + 26] if attend is unfused else table[h][i - j + 26]
            return s * temperature + bias + slopes[:, 1][h] * (j - i) / 16

        def mask_mod(b, h, i, j):
            return (documents[b, i] == documents[b, j]) | (j < prefix[b])

        return attend(q, k, v, score_mod=score_mod, mask_mod=mask_mod, enable_gqa=True)

    compiles = []
    for _ in range(2):
        documents = torch.randint(3, (2, 27), device=device).sort().values
        prefix = torch.randint(5, (2,), device=device, dtype=torch.uint8)
        inputs = make(*SHAPES, (4, 47), (4, 2), ())
        check(functools.partial(run, flex_attention), functools.partial(run, unfused), *inputs)
        compiles.append(attnc.stats()["compiles"])
    assert compiles[0] == compiles[1]


# Each is a term of the score, or a mask. `n` runs through negative and positive integers.
TERMS = {
    "division": lambda s, n: n / 3 + n // 3 + n % -4 + 7 // (abs(n) + 1) + torch.fmod(n, 3) + s,
    "rounding": lambda s, n: (
        s + torch.div(n, 4, rounding_mode="trunc") - n.div(3, rounding_mode="floor")
        + (n / 2).round() - (n / 4).ceil() + (n / 5).long() + torch.floor(n / 8) * n.sign()
    ),
    "functions": lambda s, n: (
        s.sigmoid() + torch.exp(-s.square()) + softplus(s) - silu(s) + torch.log1p(s.abs())
        + (s**2 + 1).rsqrt() + 2**s.clamp(max=1) + s.sin() * math.pi
        + torch.relu(s) / numpy.float32(2)
    ),
    "selection": lambda s, n: (
        torch.where(n > 2, s, 1 - s) + s.where(n != 1, 0.5) + s.masked_fill(n < -3, 2)
        + torch.maximum(s, torch.zeros_like(s)) + torch.clamp(n, -2, 2).to(s.dtype)
        + torch.sub(s, n, alpha=0.25)
    ),
    "bits": lambda s, n: (
        s + ((n & 3) ^ (n >> 2) | (n > 0)) / 4 + ((n > 1) + (n > 3)) + (~(n < 0) * (n < 5))
        + torch.logical_xor(n % 2, n < 0) + (1 << (n % 2)) + ~n % 3
    ),
    "hiding": lambda s, n: torch.where(n % 3 == 0, -float("inf"), s),
}  # fmt: skip


@pytest.mark.parametrize("name", TERMS)
def test_operations_mean_what_they_do_in_torch(make, name):
    def score_mod(s, b, h, i, j):
        return TERMS[name](s, i - j)

    check(flex_attention, unfused, *make(*[(1, 2, 12, 8)] * 3), score_mod=score_mod)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "score_mod uses the operation lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), "the operation cumsum"),
        (lambda s, b, h, i, j: s.max(0), "the operation max with these arguments"),
        (lambda s, b, h, i, j: s.real, "the operation real"),
        (lambda s, b, h, i, j: s.to(torch.float8_e5m2), "a cast to torch.float8_e5m2"),
        (lambda s, b, h, i, j: s + i.add_(0.5), "dtype torch.float32 .* cannot be stored"),
        (lambda s, b, h, i, j: torch.ones(()).add_(s), "a change to a captured tensor"),
        (lambda s, b, h, i, j: torch.ones(12, 300)[i].sum(), r"shape \(300,\), where 1 to 256"),
        (lambda s, b, h, i, j: s if i > j else 0, "Python's if.*torch.where"),
        (lambda s, b, h, i, j: math.exp(s), "as a Python number"),
        (lambda s, b, h, i, j: s + torch.ones(3), r"whole tensor of shape \(3,\)"),
        (lambda s, b, h, i, j: torch.ones(3, 2)[h] + s, r"whole tensor of shape \(2,\)"),
        (lambda s, b, h, i, j: torch.ones(3)[s], "an index that is no integer"),
        (lambda s, b, h, i, j: None, "type NoneType"),
    ],
)
def test_what_is_unsupported_is_named(make, score_mod, message):
    with launching(0), pytest.raises(attnc.UnsupportedError, match=message):
        flex_attention(*make(*[(1, 2, 12, 8)] * 3), score_mod)


def test_a_block_mask_from_a_function(make, device):
    def mask_mod(b, h, i, j):
        return (i + 6 >= j) & (i - j < 4 + 8 * b)

    block_mask = flex.create_block_mask(mask_mod, 2, None, 21, 27, device, BLOCK_SIZE=4)
    attend = functools.partial(flex_attention, block_mask=block_mask, enable_gqa=True)
    check(attend, functools.partial(unfused, mask_mod=mask_mod), *make(*SHAPES))
    with pytest.raises(attnc.InputError, match=r"block_mask has shape \(2, 1, 21, 27\)"):
        attend(*make(*[(2, 2, 21, 8)] * 3))


def test_a_block_mask_from_lists_of_blocks(make, device):
    def integers(values):
        return torch.tensor([[values]], dtype=torch.int32, device=device)

    partial = integers([1, 0, 2]), integers([[1, 0, 0, 0], [2, 0, 0, 0], [3, 0, 1, 1]])
    full = integers([1, 0, 0]), integers([[2, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    block_mask = flex.BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=8, seq_lengths=(21, 27))
    listed = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]], device=device).bool()
    check(
        functools.partial(flex_attention, block_mask=block_mask, enable_gqa=True),
        functools.partial(unfused, mask_mod=lambda b, h, i, j: listed[i // 8, j // 8]),
        *make(*SHAPES),
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_agrees_with_torchs_own(make, device):
    q, k, v, slopes = make((2, 4, 21, 8), *[(1, 2, 27, 8)] * 2, (4,), requires_grad=False)
    arguments = (q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i) / 16)
    options = {"block_mask": flex.create_block_mask(causal, 2, None, 21, 27, device)}
    options |= {"scale": 0.3, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
    with launching(1):
        out, aux = flex_attention(*arguments, **options)
    expected, expected_aux = flex.flex_attention(*arguments, **options)
    assert_close(out, expected)
    assert_close(aux.lse, expected_aux.lse)


def test_it_compiles_into_one_graph(make, device):
    block_mask = flex.create_block_mask(causal, None, None, 21, 27, device)

    def run(attend, q, k, v, slopes, **options):
        return attend(
            q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i) / 16, enable_gqa=True, **options
        )

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    check(
        functools.partial(compiled, flex_attention, block_mask=block_mask),
        functools.partial(run, unfused, mask_mod=causal),
        *make(*SHAPES, (4,)),
    )


def test_integer_powers_ties_and_changes_in_place(make):
    def run(attend, q, k, v, zeros):
        def score_mod(s, b, h, i, j):
            s = same = s.clone()
            s += 3 ** (j + 12) % 7 / 8
            torch.nn.functional.relu(s, inplace=True)
            return same + torch.maximum(zeros[h], torch.zeros_like(s)) * j

        return attend(query=q, key=k, value=v, score_mod=score_mod, enable_gqa=True)

    def named(query, key, value, **options):
        return unfused(query, key, value, **options)

    q, k, v, zeros = make(*SHAPES, (4,))
    zeros.data.zero_()
    check(functools.partial(run, flex_attention), functools.partial(run, named), q, k, v, zeros)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_traced_values_are_instances_of_tensor(make, is_compiled):
    def score_mod(s, b, h, i, j):
        if torch.is_tensor(j) and isinstance(s + 1, torch.Tensor) and not isinstance(i, int):
            return s + torch.clamp(j, min=i) / 8
        return s

    def attend(q, k, v):
        return flex_attention(q, k, v, score_mod, enable_gqa=True)

    if is_compiled:
        attend = torch.compile(attend, backend="eager", fullgraph=True)
    check(attend, functools.partial(unfused, score_mod=score_mod), *make(*SHAPES))
