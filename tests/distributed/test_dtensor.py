import pytest
import torch
import torch.distributed as dist
from comparison import alone, assert_close, differentiate, draw
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import attnc.torch
from attnc.torch import attention

BATCH, HEADS, LENGTH = Shard(0), Shard(1), Shard(2)


@pytest.fixture(scope="module")
def line(pytestconfig):
    return init_device_mesh(pytestconfig.option.device, (dist.get_world_size(),))


@pytest.fixture(scope="module")
def grid(pytestconfig):
    return init_device_mesh(pytestconfig.option.device, (2, dist.get_world_size() // 2))


def sample(batch=4, heads=8, kv_heads=4):
    keys = batch, kv_heads, 37
    inputs = draw(q=(batch, heads, 37, 16), k=(*keys, 16), v=(*keys, 8))
    return inputs, torch.randn(batch, heads, 37, 8), torch.randn(batch, heads, 37)


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements or None, src_data_rank=None)


def together(mesh, placements, inputs, d_out, d_lse, attention=attention, **spec):
    """q, k and v get `placements`, and all else is replicated."""
    shards = {
        name: spread(x, mesh, *(placements if name in ("q", "k", "v") else ()))
        for name, x in inputs.items()
    }
    return differentiate(attention, shards, spread(d_out, mesh), spread(d_lse, mesh), **spec)


def gathered(results):
    return {name: x.full_tensor() for name, x in results.items()}


@pytest.mark.parametrize("placement", [BATCH, HEADS, Replicate()], ids=str)
def test_needs_no_communication(line, placement):
    case = sample()
    before = attnc.stats()["launches"]
    with CommDebugMode() as communication:
        results = together(line, [placement], *case, causal=True)
    assert communication.get_total_counts() == 0
    assert attnc.stats()["launches"] - before == 2
    assert {x.placements for x in results.values()} == {(placement,)}
    assert_close(gathered(results), alone(*case, causal=True))


@pytest.mark.parametrize(
    "sizes, given, chosen",
    [
        ((3, 8, 4), BATCH, BATCH),  # Uneven, and with four processes one has nothing.
        ((2, 5, 5), HEADS, HEADS),
        ((2, 8, 1), HEADS, HEADS),  # Every process needs the one key head.
        ((4, 12, 3), HEADS, BATCH),  # A query head would be parted from its key head.
        ((1, 12, 3), HEADS, Replicate()),
        ((1, 8, 4), LENGTH, HEADS),
    ],
    ids=str,
)
def test_awkward_sizes(line, sizes, given, chosen):
    case = sample(*sizes)
    results = together(line, [given], *case, causal=True)
    assert results["out"].placements == (chosen,)
    assert_close(gathered(results), alone(*case, causal=True))


@pytest.mark.parametrize(
    "placements", [(BATCH, HEADS), (HEADS, HEADS), (Replicate(), BATCH)], ids=str
)
def test_a_mesh_of_two_dims_and_a_bias_that_the_batch_shares(grid, placements):
    inputs, *seeds = sample()
    inputs["mask"] = torch.randn(8, 37, 37)
    results = together(grid, placements, inputs, *seeds)
    assert results["out"].placements == placements
    assert_close(gathered(results), alone(inputs, *seeds))


@pytest.mark.parametrize("placements", [(BATCH, HEADS), (BATCH, BATCH)], ids=str)
def test_programs_see_whole_positions_and_sinks_and_lengths_are_divided(grid, placements):
    inputs, *seeds = sample(batch=5)
    inputs |= draw(slope=(5, 8), sinks=(8,)) | {"kv_lens": torch.tensor([37, 0, 9, 20, 1]).int()}
    spec = {"score": "s + slope[b, h] * (j - i) / 16"}
    results = together(grid, placements, inputs, *seeds, **spec)
    assert results["out"].placements == placements
    assert_close(gathered(results), alone(inputs, *seeds, **spec))


def test_a_paged_cache_is_divided_by_head(line):
    inputs = draw(q=(3, 8, 1, 16), k=(6, 4, 5, 16), v=(6, 4, 5, 16))
    pages = {"page_table": torch.randperm(6).view(3, 2), "kv_lens": torch.tensor([10, 3, 7])}
    out = attention(*(spread(x, line, HEADS) for x in inputs.values()), **pages)
    assert out.placements == (HEADS,)
    assert_close({"out": out.full_tensor()}, {"out": attention(**inputs, **pages)})


def test_a_plain_mask_counts_as_replicated(line):
    inputs, d_out, d_lse = sample()
    bias = torch.randn(8, 37, 37)
    shards = {name: spread(x, line, BATCH) for name, x in inputs.items()} | {"mask": bias}
    results = differentiate(attention, shards, spread(d_out, line), spread(d_lse, line))
    d_bias = {"mask": results.pop("mask")}
    assert type(d_bias["mask"]) is torch.Tensor
    assert_close(gathered(results) | d_bias, alone(inputs | {"mask": bias}, d_out, d_lse))


def test_partial_sums_are_reduced_first(line):
    inputs, *seeds = sample()
    shards = (DTensor.from_local(x / line.size(), line, [Partial()]) for x in inputs.values())
    assert_close({"out": attention(*shards).full_tensor()}, {"out": alone(inputs, *seeds)["out"]})


@pytest.mark.parametrize("seed", [None, 5])
def test_dropout_differs_between_shards_and_agrees_between_replicas(grid, seed):
    inputs = draw(q=(1, 2, 64, 16), k=(1, 2, 64, 16)) | {"v": torch.eye(64).repeat(1, 2, 1, 1)}
    seeds = torch.randn(1, 2, 64, 64), torch.zeros(1, 2, 64)
    torch.manual_seed(dist.get_rank())
    results = gathered(together(grid, (HEADS, Replicate()), inputs, *seeds, dropout=0.5, seed=seed))
    kept = results["out"] != 0
    assert 0.4 < (kept[0, 0] == kept[0, 1]).float().mean() < 0.6
    everywhere = results["out"].clone()
    dist.broadcast(everywhere, 0)
    assert torch.equal(everywhere, results["out"])

    def unfused(q, k, v, return_lse):
        scores = q @ k.mT / 4
        return (2 * kept * scores.softmax(-1)) @ v, scores.logsumexp(-1)

    assert_close(results, differentiate(unfused, inputs, *seeds))


def test_compiles_as_one_graph(line):
    case = sample()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    results = together(line, [HEADS], *case, attention=compiled, causal=True)
    assert_close(gathered(results), alone(*case, causal=True))


def test_a_tensor_parallel_layer_under_enable(line):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (torch.nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            heads = (f(x).unflatten(-1, (4, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
            out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            return self.out(out.transpose(1, 2).flatten(2))

    def run(layer):
        out = layer(x)
        return {"out": out, "x": torch.autograd.grad(out, x, d_out)[0]}

    layer, x, d_out = Layer(), torch.randn(2, 37, 64, requires_grad=True), torch.randn(2, 37, 64)
    expected = run(layer)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallelize_module(layer, line, plan | {"out": RowwiseParallel()})
    before = attnc.stats()["launches"]
    with attnc.torch.enable():
        assert_close(run(layer), expected)
    assert attnc.stats()["launches"] - before == 2
