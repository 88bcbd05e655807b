"""A program that runs without `enable()` runs with it, and has the same result."""

import functools
import itertools

import pytest
import torch
from support import assert_close, dropout_factors, launching, math_sdpa, scores_of, weigh
from torch._subclasses import FakeTensorMode
from torch.autograd import functional
from torch.func import jacfwd, jacrev
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attnc
from attnc.torch import enable, fallbacks

SHAPES = [(2, 3, 5, 8)] * 3


def count_fallbacks(text):
    return sum(count for reason, count in fallbacks().items() if text in reason)


def get_dimension_order(tensor):
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", ["default", "dropout", "bias", "v_head_dim"])
def test_output_has_torchs_dimension_order(make, dtype, variant, requires_grad):
    make = functools.partial(make, dtype=dtype, requires_grad=requires_grad)
    for shape in (3, 5, 8), (2, 3, 5, 8), (2, 4, 3, 5, 8):
        for order in list(itertools.permutations(range(len(shape) - 1)))[:6]:
            inverse = [*map(order.index, range(len(order))), -1]
            (q,) = make((*(shape[dim] for dim in order), 8))
            q = q.permute(inverse)
            v = torch.cat([q, q], -1) if variant == "v_head_dim" else q
            options = {"dropout": {"dropout_p": 0.5}, "bias": {"attn_mask": make((5, 5))[0]}}
            expected = torch_sdpa(q, q, v, **options.get(variant, {}))
            with enable(), launching(1):
                out = torch_sdpa(q, q, v, **options.get(variant, {}))
            assert get_dimension_order(out) == get_dimension_order(expected)


def test_view_of_the_output_compiles(make):
    def attend(x):
        x = x.transpose(1, 2)
        return torch_sdpa(x, x, x).view(-1, 8)

    (x,) = make((2, 4, 3, 5, 8))
    expected = attend(x)
    torch.compiler.reset()
    with enable(), launching(1):
        out = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    assert_close(out, expected)


@pytest.mark.parametrize("modified", ["out", "q", "k", "mask"])
def test_tensors_that_torchs_math_does_not_save_may_be_modified(make, modified):
    leaves = make(*[(2, 2, 3, 5, 8)] * 3, (5, 5))

    def compute_gradients():
        tensors = dict(zip(("q", "k", "v", "mask"), (x * 1 for x in leaves), strict=True))
        tensors["out"] = torch_sdpa(*tensors.values())
        tensors[modified] += 1
        return torch.autograd.grad(tensors["out"].square().sum(), leaves)

    expected = compute_gradients()
    with enable(), launching():
        for gradient, expected_gradient in zip(compute_gradients(), expected, strict=True):
            assert_close(gradient, expected_gradient, 2e-5)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_view_and_in_place_change_of_the_output_under_vmap(make):
    (x,) = make((2, 2, 5, 3, 8))

    def attend(x):
        x = x.transpose(1, 2)
        return torch_sdpa(x, x, x).view(-1).add_(1)

    (expected,) = torch.autograd.grad(torch.vmap(attend)(x).square().sum(), x)
    with enable(), launching(2):
        assert_close(
            torch.autograd.grad(torch.vmap(attend)(x).square().sum(), x)[0], expected, 2e-5
        )


@pytest.mark.parametrize("is_inference_tensor", [False, True])
def test_boolean_mask_may_be_reused_before_the_backward(make, device, is_inference_tensor):
    q, k, v = make(*SHAPES)

    def compute_gradient():
        with torch.inference_mode(is_inference_tensor):
            mask = torch.ones(5, 5, dtype=torch.bool, device=device).tril()
        out = torch_sdpa(q, k, v, mask.expand(2, 3, 5, 5))
        with torch.inference_mode(is_inference_tensor):
            mask.fill_(True)
        return torch.autograd.grad(out.square().sum(), q)[0]

    expected = compute_gradient()
    with enable(), launching(2):
        assert_close(compute_gradient(), expected, 2e-5)


@pytest.fixture
def encoder(device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, device=device)
    return torch.nn.TransformerEncoder(layer, 2).eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("lengths", [(3, 7), (4, 1, 4)])
def test_torchs_layers_take_nested_input(make, encoder, lengths):
    nested = torch.nested.nested_tensor(make(*[(n, 16) for n in lengths], requires_grad=False))
    attention = encoder.layers[0].self_attn

    def run_layers():
        return encoder(nested), attention(nested, nested, nested, need_weights=False)[0]

    expected = run_layers()
    with enable(), launching(3):
        for out, expected_out in zip(run_layers(), expected, strict=True):
            assert_close(torch.cat(out.unbind()), torch.cat(expected_out.unbind()))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("padding", [None, [0, 0, 0, 1, 1], [0, 1, 0, 0, 1]])
def test_encoder_has_the_same_result_at_padded_positions(make, device, encoder, padding, is_causal):
    (x,) = make((2, 5, 16), requires_grad=False)
    masks = {}
    if padding:
        masks["src_key_padding_mask"] = torch.tensor([[0] * 5, padding], device=device).bool()
    if is_causal:
        masks["mask"] = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    expected = encoder(x, **masks)
    with enable(), launching(2):
        assert_close(encoder(x, **masks), expected)


@pytest.mark.cpu
def test_fast_path_under_autocast(make, encoder):
    (x,) = make((2, 5, 16), requires_grad=False)
    attention = functools.partial(encoder.layers[0].self_attn, x, x, x, need_weights=False)
    expected = attention()[0]
    with enable(), torch.autocast("cpu", torch.bfloat16), launching(1):
        out = attention()[0]
    assert out.dtype == torch.bfloat16
    assert_close(out, expected, 8e-3)


def test_fast_path_with_attention_weights_is_counted(make, encoder):
    (x,) = make((2, 5, 16), requires_grad=False)
    attention = encoder.layers[0].self_attn
    expected = attention(x, x, x)
    before = count_fallbacks("need_weights")
    with enable():
        assert all(map(torch.equal, attention(x, x, x), expected))
    assert count_fallbacks("need_weights") == before + 1


def test_jagged_input_is_counted_or_rejected(make):
    sequences = make((3, 2, 8), (7, 2, 8), requires_grad=False)
    x = torch.nested.nested_tensor(sequences, layout=torch.jagged).transpose(1, 2)
    before = attnc.stats()["fallbacks"], count_fallbacks("jagged")
    expected = torch_sdpa(x, x, x)
    with enable():
        assert torch.equal(torch_sdpa(x, x, x).values(), expected.values())
        assert (attnc.stats()["fallbacks"], count_fallbacks("jagged")) == tuple(
            n + 1 for n in before
        )
        jagged_batch = x.transpose(1, 2).unsqueeze(2)
        with launching(1):
            torch_sdpa(jagged_batch, jagged_batch, jagged_batch)
    for attend in attnc.torch.scaled_dot_product_attention, attnc.torch.attention:
        with pytest.raises(attnc.UnsupportedError, match="nested tensor"):
            attend(x, x, x)


def test_causal_lower_right_runs_without_a_dense_mask(make, device, monkeypatch):
    q, k, v = make((2, 3, 5, 8), *[(2, 3, 7, 8)] * 2)
    mask = torch.ones(5, 7, dtype=torch.bool, device=device).tril(2)
    bias = causal_lower_right(5, 7)
    monkeypatch.delattr(type(bias), "_materialize")
    with enable(), launching(1):
        out = torch_sdpa(q, k, v, bias)
    assert_close(out, math_sdpa(q, k, v, mask))


def compute_gradient_penalty(loss, x):
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


SECOND_DERIVATIVES = {
    "autograd": compute_gradient_penalty,
    "vectorized": functools.partial(functional.hessian, vectorize=True),
    "reverse-reverse": lambda loss, x: jacrev(jacrev(loss))(x),
    "forward-reverse": lambda loss, x: jacfwd(jacrev(loss))(x),
    "reverse-forward": lambda loss, x: jacrev(jacfwd(loss))(x),
    "forward-forward": lambda loss, x: jacfwd(jacfwd(loss))(x),
}


@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_second_derivative_falls_back(make, name):
    (x,) = make((1, 4, 3, 4), requires_grad=False)

    def compute_loss(attend, x):
        bias = x[0, 0, :, :3].triu(-1).where(x[0, 1, :, :3] < 1, -torch.inf)
        return attend(x, x[:, :2].cos(), x[:, 2:], bias, scale=0.7, enable_gqa=True).sin().sum()

    expected = SECOND_DERIVATIVES[name](functools.partial(compute_loss, math_sdpa), x.double())
    before = count_fallbacks("second derivative"), attnc.stats()["launches"]
    with enable():
        actual = SECOND_DERIVATIVES[name](functools.partial(compute_loss, torch_sdpa), x)
    assert_close(actual, expected, 2e-5)
    assert count_fallbacks("second derivative") > before[0]
    assert attnc.stats()["launches"] > before[1]


def test_second_derivative_has_the_forward_dropout_mask(make, device):
    (x,) = make((2, 3, 5, 8))
    factors = dropout_factors(3, (2, 3, 5, 5), 0.25, device)
    future = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    expected = compute_gradient_penalty(
        lambda x: weigh(scores_of(x, x).masked_fill(future, -torch.inf), x, factors)[0].sum(),
        x.double(),
    )
    torch.manual_seed(3)
    with enable():
        actual = compute_gradient_penalty(lambda x: torch_sdpa(x, x, x, None, 0.25, True).sum(), x)
    assert_close(actual, expected, 2e-5)


def test_backward_without_a_kernel_falls_back(make, monkeypatch):
    q, k, v = make(*[(1, 2, 3, 19)] * 3)
    expected = torch.autograd.grad(math_sdpa(q, k, v).square().sum(), (q, k, v))
    with enable(), launching(1):
        loss = torch_sdpa(q, k, v).square().sum()
    monkeypatch.setenv("ATTNC_NO_JIT", "1")
    before = count_fallbacks("ATTNC_NO_JIT")
    assert_close(torch.cat(torch.autograd.grad(loss, (q, k, v))), torch.cat(expected), 2e-5)
    assert count_fallbacks("ATTNC_NO_JIT") == before + 1


@pytest.mark.parametrize("strategy", ["forward-mode", "reverse-mode"])
@pytest.mark.parametrize("batch_shape", [(), (2,), (2, 2), (2, 1, 2)])
def test_vectorized_jacobian(make, batch_shape, strategy):
    inputs = make(*[(*batch_shape, length, 4) for length in (3, 5, 5)], (3, 5))
    jacobian = functools.partial(functional.jacobian, vectorize=True, strategy=strategy)
    for input_count in 3, 4:
        expected = functional.jacobian(math_sdpa, tuple(inputs[:input_count]))
        with enable(), launching():
            actual = jacobian(torch_sdpa, tuple(inputs[:input_count]))
        for block, expected_block in zip(actual, expected, strict=True):
            assert_close(block, expected_block, 2e-5)


class WindowAttention(torch.nn.Module):
    def forward(self, x, bias):
        return torch_sdpa(x, x, x, bias)


@pytest.mark.parametrize("dynamic_dims", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("bias_dim", [0, 1])
def test_export_of_rank_5_with_dynamic_batch_dims(make, dynamic_dims, bias_dim):
    def make_inputs(increment):
        sizes = [size + increment * (dim in dynamic_dims) for dim, size in enumerate((2, 3))]
        bias_sizes = [size if dim == bias_dim else 1 for dim, size in enumerate(sizes)]
        return tuple(make((*sizes, 2, 6, 8), (*bias_sizes, 1, 6, 6), requires_grad=False))

    dims = {dim: torch.export.Dim(f"size_{dim}", min=2, max=64) for dim in dynamic_dims}
    shapes = dims, {dim: dims[dim] for dim in dims.keys() & {bias_dim}}
    inputs = make_inputs(3)
    with enable():
        program = torch.export.export(WindowAttention(), make_inputs(0), dynamic_shapes=shapes)
        for form in program, program.run_decompositions():
            with launching():
                out = form.module()(*inputs)
            assert_close(out, math_sdpa(*[inputs[0]] * 3, inputs[1]))


def test_export_with_a_dynamic_head_dim(make):
    example, inputs = (tuple(make((2, 6, dim), (6, 6), requires_grad=False)) for dim in (16, 8))
    shapes = {2: torch.export.Dim("head_dim", min=8, max=64)}, None
    with enable():
        program = torch.export.export(WindowAttention(), example, dynamic_shapes=shapes)
        with launching(1):
            out = program.module()(*inputs)
    assert_close(out, math_sdpa(*[inputs[0]] * 3, inputs[1]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace_works_or_is_rejected_by_name(make):
    example, inputs = (tuple(make(*[(2, 3, length, 8)] * 3)) for length in (5, 9))
    with enable():
        for attend in torch_sdpa, attnc.torch.scaled_dot_product_attention:
            traced = torch.jit.trace(lambda *x, attend=attend: attend(*x, is_causal=True), example)
            with launching(1):
                out = traced(*inputs)
            assert_close(out, math_sdpa(*inputs, is_causal=True))
    for attend in attnc.torch.attention, attnc.torch.flex_attention:
        with pytest.raises(attnc.UnsupportedError, match=r"torch\.jit\.trace"):
            torch.jit.trace(lambda *x, attend=attend: attend(*x), example)


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_flop_count_is_that_of_torchs_fused_kernels(make, kv_heads):
    q, k, v = make((2, 4, 5, 8), (2, kv_heads, 7, 8), (2, kv_heads, 7, 16))
    shapes = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16)
    attend = functools.partial(torch_sdpa, q, k, v, is_causal=True, enable_gqa=True)
    with enable(), launching():
        assert count_flops(attend) == sdpa_flop_count(*shapes)
        with torch.inference_mode():
            assert count_flops(attend) == sdpa_flop_count(*shapes)
        loss = attend().sum()
        assert count_flops(loss.backward) == sdpa_backward_flop_count((2, 4, 5, 16), *shapes)


def test_flop_count_follows_each_sequences_length(make, device):
    (x,) = make((2, 10, 8))
    offsets = torch.tensor([0, 3, 10], device=device)
    packed = functools.partial(attnc.torch.attention, q_offsets=offsets, kv_offsets=offsets)
    assert count_flops(lambda: packed(x, x, x)) == 4 * 2 * (3 * 3 + 7 * 7) * 8
    padded = functools.partial(attnc.torch.attention, kv_lens=offsets[1:])
    assert count_flops(lambda: padded(*[x[:, None]] * 3)) == 4 * 10 * (3 + 10) * 8


@pytest.mark.cpu
def test_rocm_is_unsupported_and_falls_back(monkeypatch):
    """ROCm's PyTorch has `torch.version.hip`, and devices named cuda. Fake tensors stand in."""
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for target in "cuda", "cuda:1":
        assert "ROCm 7.0" in attnc.supports({"dtype": "f16"}, target).reason
    assert attnc.supports({"dtype": "f16"}, "cpu") and attnc.supports({"dtype": "f16"}, "sm_80")

    before = count_fallbacks("ROCm")
    with FakeTensorMode():
        q = torch.empty(2, 3, 5, 8, device="cuda")
        # Torch's own kernel would ask the missing GPU for its properties.
        with enable():
            assert attnc.torch._routing.route_attention(lambda *_: "torch", q, q, q) == "torch"
    assert count_fallbacks("ROCm") == before + 1
