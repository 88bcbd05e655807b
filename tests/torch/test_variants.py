"""`attnc.torch.attention` with attnc's own keywords, against unfused torch."""

import contextlib

import pytest
import torch
from support import assert_close, check, launching, math_sdpa, scores_of, weigh

import attnc
from attnc.torch import attention

SHAPES = [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]


def distances(queries, keys, device):
    """From the bottom right diagonal."""
    columns = torch.arange(keys, device=device)
    return columns - torch.arange(keys - queries, keys, device=device)[:, None]


def causally(q, k, v):
    hidden = distances(q.shape[-2], k.shape[-2], q.device) > 0
    return weigh(scores_of(q, k).masked_fill(hidden, -torch.inf), v)[0]


def capped_with_sinks(q, k, v, sinks, slopes):
    keys = {"softcap": 2, "score": "s + slopes[h] * (j - diag)", "align": "bottom_right"}
    return attention(q, k, v, sinks=sinks, tensors={"slopes": slopes}, return_lse=True, **keys)


def unfused_with_sinks(q, k, v, sinks, slopes):
    scores = 2 * torch.tanh(scores_of(q, k) / 2) + slopes[:, None, None] * distances(5, 7, q.device)
    scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return weigh(scores, torch.nn.functional.pad(v, (0, 0, 0, 1)))


@pytest.mark.parametrize("compiled", [False, True])
def test_softcap_sinks_and_a_score_with_a_learned_tensor(make, compiled):
    attend = capped_with_sinks
    if compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    check(attend, unfused_with_sinks, *make(*SHAPES, (4,), (4,)))


def test_key_lengths(make, device):
    lengths = [7, 6]

    def each(q, k, v):
        return torch.stack(
            [causally(q[b], k[b, :, :n], v[b, :, :n]) for b, n in enumerate(lengths)]
        )

    keys = {
        "kv_lens": torch.tensor(lengths, device=device),
        "causal": True,
        "align": "bottom_right",
    }
    check(lambda *x: attention(*x, **keys), each, *make(*SHAPES))


def test_packed_sequences(make, device):
    offsets = torch.tensor([0, 3, 3, 11], device=device)

    def packed(*inputs):
        keys = {"q_offsets": offsets, "kv_offsets": offsets, "causal": True, "align": "top_left"}
        return attention(*[x.transpose(0, 1) for x in inputs], **keys)

    def each(*inputs):
        sequences = zip(*[x.transpose(0, 1).split([3, 8], 1) for x in inputs], strict=True)
        return torch.cat([causally(*sequence) for sequence in sequences], 1)

    check(packed, each, *make((11, 4, 8), (11, 2, 8), (11, 2, 8)))


def test_paged_keys(make, device):
    table, lengths = torch.tensor([[4, 0, 2], [1, 3, 0]], device=device), [8, 5]
    keys = {"page_table": table, "kv_lens": torch.tensor(lengths, device=device)}

    def each(q, *pools):
        def sequence(b):
            return [x[table[b]].transpose(0, 1).flatten(1, 2)[:, : lengths[b]] for x in pools]

        return torch.stack([causally(q[b], *sequence(b)) for b in range(2)])

    inputs = make((2, 4, 1, 8), (5, 2, 3, 8), (5, 2, 3, 8), requires_grad=False)
    check(lambda *x: attention(*x, **keys), each, *inputs)


def test_vmap_over_a_named_tensor_keeps_the_batch_index(make):
    q, k, v, weights = make(*SHAPES, (3, 2), requires_grad=False)

    def attend(weight):
        return attention(q, k, v, score="s * weight[b]", tensors={"weight": weight})

    expected = [weigh(scores_of(q, k) * weight[:, None, None, None], v)[0] for weight in weights]
    assert_close(torch.vmap(attend)(weights), torch.stack(expected))


def test_forward_mode_reaches_every_input(make):
    inputs, tangents = (make(*SHAPES, (4,), (4,), requires_grad=False) for _ in range(2))
    with launching(2):
        _, results = torch.func.jvp(capped_with_sinks, tuple(inputs), tuple(tangents))
    exact = (tuple(x.double() for x in values) for values in (inputs, tangents))
    for result, expected in zip(
        results, torch.func.jvp(unfused_with_sinks, *exact)[1], strict=True
    ):
        assert_close(result, expected, 2e-5)


def test_errors_name_the_argument(make):
    q, k, v, sinks = make(*SHAPES, (4,))
    with pytest.raises(attnc.InputError, match="sinks is given twice"):
        attention(q, k, v, sinks=sinks, tensors={"sinks": sinks})
    with pytest.raises(attnc.InputError, match="sinks has shape"):
        attention(q, k, v, sinks=sinks[:3])
    with pytest.raises(attnc.InputError, match='"causal"'):
        attention(q, k, v, casual=True)


def compute_packed_causal(x, lengths):
    return torch.cat([math_sdpa(y, y, y, is_causal=True) for y in x.split(lengths, 1)], 1)


@pytest.mark.parametrize("mode", ["eager", "compiled", "offloaded", "in tensors"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_shared_offsets_need_no_align(make, device, dtype, mode):
    offsets = torch.tensor([0, 3, 10], dtype=dtype, device=device)

    def attend(x):
        named = {"q_offsets": offsets, "kv_offsets": offsets}
        keywords = {"tensors": named} if mode == "in tensors" else named
        return attnc.torch.attention(x, x, x, causal=True, **keywords)

    if mode == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
    with hooks if mode == "offloaded" else contextlib.nullcontext():
        check(attend, lambda x: compute_packed_causal(x, [3, 7]), *make((2, 10, 16)))


@pytest.mark.parametrize("attend", [attnc.attention, attnc.torch.attention])
def test_both_front_ends_have_the_same_keyword_rules(make, device, attend):
    (x,) = make((2, 10, 16), requires_grad=False)
    offsets = torch.tensor([0, 3, 10], device=device)
    shared = {"q_offsets": offsets, "kv_offsets": offsets, "causal": True}
    out = attend(x, x, x, **shared, tensors={"unused": None}, sinks=None)
    assert_close(out, compute_packed_causal(x, [3, 7]))
    for change in {"kv_offsets": offsets.clone()}, {"kv_lens": offsets.diff()}:
        with pytest.raises(attnc.InputError, match="align is missing"):
            attend(x, x, x, **shared | change)
    with pytest.raises(attnc.InputError, match="q_offsets is given twice"):
        attend(x, x, x, **shared, tensors={"q_offsets": offsets})
    with pytest.raises(TypeError, match="tensors is a list"):
        attend(x, x, x, tensors=[x])


@pytest.mark.cpu
def test_int64_length_does_not_wrap(make):
    (x,) = make((1, 2, 10, 16))
    with pytest.raises(attnc.InputError, match=r"kv_lens\[0\] is 2147483647"):
        attnc.torch.attention(x, x, x, kv_lens=torch.tensor([2**32 + 3]))


def test_dropout_key_follows_torchs_generator_in_any_letter_case(make):
    inputs = make(*[(1, 2, 10, 16)] * 3)
    outs = []
    for key in "dropout", "Dropout":
        torch.manual_seed(0)
        outs.append(attnc.torch.attention(*inputs, **{key: 0.5}))
    assert torch.equal(*outs)
