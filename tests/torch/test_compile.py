"""The registered ops, under torch.compile and torch.export."""

import functools

import pytest
import torch
from support import assert_close, check, launching, math_sdpa
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export

import attnc.torch
from attnc.torch import scaled_dot_product_attention as sdpa

OPS = torch.ops.attnc


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def attnc_nodes(graph):
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("attnc.")]


def recording(graphs):
    def compiler(module, inputs):
        graphs.append(attnc_nodes(module.graph))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    return aot_autograd(fw_compiler=compiler)


def heads_inside(*tensors):
    return [x.detach().transpose(1, 2).requires_grad_(x.requires_grad) for x in tensors]


@pytest.mark.parametrize("dropout", [False, True])
def test_opcheck(make, device, dropout):
    q, k, v = heads_inside(*make((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)))
    (mask,) = make((4, 1, 7))
    random = torch.tensor([3, 4], device=device) if dropout else None
    spec = '{"dropout": 0.5}' if dropout else "{}"
    inputs = (q, k, v, mask, random, spec, [], [])
    with launching():
        torch.library.opcheck(OPS.attention.default, (*inputs, dropout, not dropout))

    inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    out, lse, statistics = OPS.attention(*inputs, True, True)
    wrt = ["q", "mask"] if dropout else ["q", "k", "v"]
    with launching():
        torch.library.opcheck(
            OPS.attention_backward.default, (*inputs, out, statistics, out, lse, wrt)
        )


def test_opcheck_of_the_drop_in(make):
    inputs = make((4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8))
    options = {"is_causal": True, "enable_gqa": True}
    with launching():
        torch.library.opcheck(OPS.scaled_dot_product_attention.default, inputs, options)


def test_one_graph_with_one_node_serves_every_size(make):
    graphs = []
    compiled = torch.compile(sdpa, backend=recording(graphs), fullgraph=True, dynamic=True)
    for batch, queries, keys in (2, 5, 7), (3, 16, 9), (5, 33, 33):
        q, k, v = heads_inside(*make((batch, queries, 4, 8), *[(batch, keys, 4, 8)] * 2))
        check(compiled, math_sdpa, q, k, v, is_causal=True, scale=0.25)
    assert graphs == [["attnc.attention.default"], ["attnc.attention_backward.default"]]


def test_attncs_own_keys_compile(make):
    def attend(q, k, v, left):
        return attnc.torch.attention(q, k, v, window=(left, 0), scale=0.3, return_lse=True)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for left in 2, 3:
        inputs = make(*[(2, 4, 9, 8)] * 3)
        assert all(map(torch.equal, compiled(*inputs, left), attend(*inputs, left)))


@pytest.mark.parametrize("batch", [2, 65536])
def test_inductor_finds_the_strides_that_it_was_promised(make, batch):
    """Its code asserts the strides of each result, the gradients' included."""
    inputs = heads_inside(*make(*[(batch, 2, 2, 8)] * 3))
    check(torch.compile(sdpa, fullgraph=True), math_sdpa, *inputs)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiling_follows_enable_through_the_disk_cache(make, mode):
    inputs = make(*[(2, 4, 5, 8)] * 3)

    def attend(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs)

    for switch, launches in (
        (attnc.torch.disable, 0),
        (attnc.torch.enable, 1),
        (attnc.torch.disable, 0),
    ):
        torch.compiler.reset()
        with switch(), mode(), launching(launches):
            assert_close(torch.compile(attend, fullgraph=True)(*inputs), math_sdpa(*inputs))


def test_a_refused_call_goes_back_while_compiling(make):
    inputs = make(*[(1, 1, 3, 1999)] * 3)
    backend = CompileCounterWithBackend("aot_eager")
    attend = torch.compile(
        lambda *x: torch.nn.functional.scaled_dot_product_attention(*x),
        backend=backend,
        fullgraph=True,
    )
    with attnc.torch.enable():
        assert_close(attend(*inputs), math_sdpa(*inputs))
    assert backend.frame_count == 1
    assert any("head_dim is 1999" in reason for reason in attnc.torch.fallbacks())


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return sdpa(q, k, v, mask, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_one_node_and_every_form_agrees(make, device, tmp_path, strict):
    def inputs(batch, length):
        q, k, v = heads_inside(*make((batch, length, 4, 8), *[(batch, length, 2, 8)] * 2))
        mask = torch.rand(batch, 1, length, length, device=device) > 0.3
        mask[:, :, 1] = False
        return q, k, v, mask

    batch, length = Dim("batch"), Dim("length")
    sizes = [{0: batch, 2: length}] * 3 + [{0: batch, 2: length, 3: length}]
    program = export(Attend(), inputs(3, 5), dynamic_shapes=sizes, strict=strict)
    assert attnc_nodes(program.graph) == ["attnc.scaled_dot_product_attention.default"]
    decomposed = program.run_decompositions()
    assert attnc_nodes(decomposed.graph) == ["attnc.attention.default"]
    torch.export.save(decomposed, tmp_path / "model.pt2")

    other = inputs(2, 11)
    eager = Attend()(*other)
    with FakeTensorMode() as mode:
        assert Attend()(*map(mode.from_tensor, other)).stride() == eager.stride()
    for form in program, decomposed, torch.export.load(tmp_path / "model.pt2"):
        out = form.module()(*other)
        assert torch.equal(out, eager) and out.stride() == eager.stride()
        assert not out[:, :, 1].any()
        assert torch.equal(
            *(torch.autograd.grad(x.sum(), other[0], retain_graph=True)[0] for x in (out, eager))
        )


def test_sizes_that_depend_on_data(make):
    def attend(x, chosen):
        x = x[:, :, chosen.nonzero()[:, 0]]
        return sdpa(x, x, x)

    (x,) = make((2, 4, 9, 8), requires_grad=False)
    chosen = x[0, 0, :, 0] > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), launching(1):
        out = torch.compile(attend, backend="aot_eager", fullgraph=True)(x, chosen)
    assert torch.equal(out, attend(x, chosen))


@pytest.mark.filterwarnings("error::UserWarning")
def test_dynamo_leaves_attncs_python_alone_in_the_eager_parts_of_a_model(make):
    @functools.partial(torch.compiler.disable, recursive=False)
    def eager_part(*inputs):
        torch.nn.functional.scaled_dot_product_attention(*inputs).sum().backward()

    backend = CompileCounterWithBackend("eager")
    inputs = make(*[(2, 4, 5, 8)] * 3)
    with attnc.torch.enable(), launching(2):
        torch.compile(lambda: eager_part(*inputs), backend=backend)()
    assert backend.frame_count == 0
