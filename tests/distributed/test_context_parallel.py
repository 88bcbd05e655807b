import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from comparison import OPERANDS, alone, assert_close, differentiate, draw

import attnc
from attnc.torch._ring import block_of, chunks_of
from attnc.torch.distributed import ContextParallel


def sample(length, dtype=torch.float32):
    inputs = draw(dtype, q=(2, 4, length, 16), k=(2, 2, length, 16), v=(2, 2, length, 8))
    real = torch.promote_types(dtype, torch.float32)
    return inputs, torch.randn(2, 4, length, 8).to(dtype), torch.randn(2, 4, length, dtype=real)


def together(inputs, d_out, d_lse, group=None, **spec):
    """Like `alone`, but each process is given only its part."""
    context = ContextParallel(d_out.shape[-2], group)
    has_rows = {
        name: name in OPERANDS and x.ndim > 1 and x.shape[-2] > 1 for name, x in inputs.items()
    }
    shards = {name: context.shard(x) if has_rows[name] else x for name, x in inputs.items()}
    seeds = context.shard(d_out), context.shard(d_lse, -1)
    results = differentiate(context.attention, shards, *seeds, **spec)
    for name, part in results.items():
        if has_rows.get(name, True):
            results[name] = context.gather(part, -1 if name == "lse" else -2)
        else:
            dist.all_reduce(part, group=group)
    return results


@pytest.mark.parametrize("length", [8, 203])
@pytest.mark.parametrize(
    "spec",
    [{}, {"causal": True}, {"causal": True, "window": (30, None)}, {"window": (3, 70)}],
    ids=str,
)
def test_matches_one_process(length, spec):
    case = sample(length)
    before = attnc.stats()["launches"]
    actual = together(*case, **spec)
    assert attnc.stats()["launches"] - before >= 4
    assert_close(actual, alone(*case, **spec))


def test_bfloat16():
    case = sample(203, torch.bfloat16)
    actual = together(*case, causal=True)
    assert {x.dtype for name, x in actual.items() if name != "lse"} == {torch.bfloat16}
    assert_close(actual, alone(*case, causal=True), torch.bfloat16)


def test_a_bias_with_empty_and_absorbed_rows():
    inputs, *seeds = sample(101)
    inputs["mask"] = bias = torch.randn(4, 101, 101)
    bias[:, 5] = -torch.inf
    bias[:, 60, :-1] = -torch.inf
    bias[:, 77] = torch.finfo(torch.float32).min
    actual, expected = together(inputs, *seeds), alone(inputs, *seeds)
    assert not actual["out"][:, :, 5].any() and not actual["q"][:, :, 5].any()
    for results in actual, expected:  # It would dwarf the other rows.
        assert (results["lse"][:, :, 77] == bias[0, 77, 0]).all()
        results["lse"][:, :, 77] = 0
    assert_close(actual, expected)


def test_a_padding_mask_and_a_bias_of_the_keys_alone():
    inputs, *seeds = sample(101)
    for mask in torch.arange(101) < torch.tensor([9, 90]).view(2, 1, 1, 1), torch.randn(101):
        inputs["mask"] = mask
        assert_close(together(inputs, *seeds), alone(inputs, *seeds))


def test_programs_see_whole_positions_and_a_row_has_one_sink():
    inputs, *seeds = sample(101)
    inputs |= draw(table=(4, 201), sinks=(4,))
    inputs["doc"] = torch.randint(3, (2, 101)).sort().values
    spec = {
        "score": "s + table[h, j - diag + q_len - 1] * float(i) / kv_len",
        "keep": "doc[b, i] == doc[b, j]",
        "softcap": 5,
    }
    assert_close(together(inputs, *seeds, **spec), alone(inputs, *seeds, **spec))


def test_a_group_that_is_part_of_the_processes():
    case = sample(203)
    group, _ = dist.new_subgroups(dist.get_world_size() // 2)
    assert_close(together(*case, group, causal=True), alone(*case, causal=True))


def test_dropout_has_one_mask_for_both_directions_and_no_block_repeats_another():
    length = 64
    inputs = draw(q=(1, 1, length, 16), k=(1, 1, length, 16))
    inputs["v"] = torch.eye(length)[None, None]  # So the output shows the weights.
    seeds = torch.randn(1, 1, length, length), torch.zeros(1, 1, length)
    actual = together(inputs, *seeds, dropout=0.5)
    kept = actual["out"] != 0
    assert 0.45 < kept.float().mean() < 0.55
    size = length // (2 * dist.get_world_size())
    blocks = kept[0, 0].unfold(0, size, size).unfold(1, size, size).flatten(0, 1)
    assert len(blocks.unique(dim=0)) == len(blocks)

    def unfused(q, k, v, return_lse):
        scores = q @ k.mT / 4
        return (2 * kept * scores.softmax(-1)) @ v, scores.logsumexp(-1)

    assert_close(actual, differentiate(unfused, inputs, *seeds))
    seeded = functools.partial(together, inputs, *seeds, dropout=0.5, seed=2**64 - 1)
    assert torch.equal(seeded()["out"], seeded()["out"])


def test_saves_only_its_own_share_for_the_backward():
    length = 512
    context = ContextParallel(length)
    inputs = [context.shard(x).requires_grad_() for x in sample(length)[0].values()]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        out = context.attention(*inputs, causal=True)
    statistics = 2 * out[..., 0].nbytes
    share = sum(x.nbytes for x in [*inputs, out]) + statistics
    assert sum(x.untyped_storage().nbytes() for x in saved) == share


def test_a_causal_mask_gives_each_process_the_same_work():
    context = ContextParallel(4096)
    visible = (context.positions + 1).sum()
    assert visible * dist.get_world_size() == 4096 * 4097 // 2


def test_blocks_cover_the_band_exactly():
    sides = None, 0, 1, 3, 4, 9
    for length, window in itertools.product([8, 13, 30], itertools.product(sides, sides)):
        chunks = [chunk for rank in range(4) for chunk in chunks_of(length, rank, 4)]

        def band(queries, keys, window, diagonal=0):
            left, right = (99 if side is None else side for side in window)
            assert left >= 0 and right >= 0
            pairs = itertools.product(range(queries), range(keys))
            return [(i, j) for i, j in pairs if -left <= j - i - diagonal <= right]

        covered = []
        for block in filter(None, (block_of(a, b, window) for a in chunks for b in chunks)):
            rows, keys = block.queries, block.keys
            diagonal = keys.size - rows.size if block.align == "bottom_right" else 0
            pairs = band(rows.size, keys.size, block.window, diagonal)
            covered += [(rows.start + i, keys.start + j) for i, j in pairs]
        assert sorted(covered) == band(length, length, window)


def test_errors_leave_the_group_usable():
    context = ContextParallel(64)
    inputs, *seeds = sample(64)
    q, k, v = map(context.shard, inputs.values())
    for call, message in [
        (lambda: ContextParallel(3), "length is 3"),
        (lambda: context.shard(q), "the sequence has 64"),
        (lambda: context.attention(inputs["q"], k, v), "q has shape"),
        (lambda: context.attention(q, k, v, mask=torch.zeros(len(q[0, 0]))), "mask has shape"),
        (lambda: context.attention(q, k, v, mask=torch.zeros(64, 64)), "must broadcast"),
        (lambda: context.attention(q, k.double(), v), "k has dtype f64"),
        (lambda: context.attention(q, k, v, casual=True), "causal"),
        (lambda: context.attention(q, k, v, score="s + slope[h]"), "slope"),
        (lambda: context.attention(q, k, v, kv_lens=torch.ones(2)), "takes no kv_lens"),
    ]:
        with pytest.raises(attnc.InputError, match=message):
            call()
    assert_close(together(inputs, *seeds), alone(inputs, *seeds))
