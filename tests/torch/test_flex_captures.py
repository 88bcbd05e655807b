"""What flex_attention's functions capture: numbers, sizes, vectors and tensors of any dtype."""

import functools

import numpy
import pytest
import torch
from support import assert_close, check, launching
from test_flex import SHAPES, unfused
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import gelu, leaky_relu

import attnc
from attnc.torch import flex_attention

attend = functools.partial(flex_attention, enable_gqa=True)


def count_compiles():
    stats = attnc.stats()
    return stats["compiles"] + stats["disk_hits"]


def make_modifiers(temperature, window, shift):
    return {
        "score_mod": lambda s, b, h, i, j: temperature * s + (i // window == j // window),
        "mask_mod": lambda b, h, i, j: (shift >= j - i) & (i - j < window),
    }


def test_new_python_numbers_compile_nothing(make):
    compile_counts = []
    for numbers in [
        (0.5, 4, 6),
        (1.25, 9, 0),
        (numpy.float32(-2), numpy.int64(1), -3),
        (1e-3, 30, 2),
    ]:
        check(attend, unfused, *make(*SHAPES), **make_modifiers(*numbers))
        compile_counts.append(count_compiles())
    assert len(set(compile_counts)) == 1


def test_integers_beyond_32_bits_stay_exact(make):
    base = 2**62 + 1
    check(attend, unfused, *make(*SHAPES), mask_mod=lambda b, h, i, j: (j + base) % 7 < i)


def test_numbers_beside_the_maximum_count_of_tensors(make):
    q, k, v, *biases = make(*SHAPES, *[(27,)] * 16, requires_grad=False)
    factor, window = 0.25, 9
    check(
        attend, unfused, q, k, v,
        score_mod=lambda s, b, h, i, j: s + sum(bias[j] for bias in biases) * factor,
        mask_mod=lambda b, h, i, j: i - j < window,
    )  # fmt: skip


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_numbers_and_sizes_are_dynamic(make, backend):
    def run(function, q, k, v, bias, temperature, window):
        modifiers = make_modifiers(temperature, window, k.shape[2] - q.shape[2])
        scale_score = modifiers.pop("score_mod")
        return function(
            q, k, v, lambda s, b, h, i, j: scale_score(s, b, h, i, j) + bias[j], **modifiers
        )

    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(
        functools.partial(run, flex_attention), backend=counter, fullgraph=True
    )
    counts = []
    for step in range(5):
        inputs = make((1, 2, 3, 8), *[(1, 2, 11 + step, 8)] * 2, (11 + step,), requires_grad=False)
        check(compiled, functools.partial(run, unfused), *inputs, 0.5 + step / 7, 3 + step)
        counts.append((counter.frame_count, count_compiles()))
    assert len(set(counts[1:])) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_mask_follows_the_key_length(make, strict):
    class Decode(torch.nn.Module):
        def forward(self, q, k, function=flex_attention):
            shift = k.shape[2] - q.shape[2]
            return function(q, k, k, mask_mod=lambda b, h, i, j: j <= i + shift)

    inputs = tuple(make((1, 2, 3, 8), (1, 2, 9, 8), requires_grad=False))
    shapes = None, {2: torch.export.Dim("kv_len", min=2, max=4096)}
    program = torch.export.export(Decode(), inputs, dynamic_shapes=shapes, strict=strict)
    inputs = make((1, 2, 3, 8), (1, 2, 40, 8), requires_grad=False)
    check(program.module(), functools.partial(Decode(), function=unfused), *inputs)


@pytest.mark.cuda
def test_numbers_need_no_synchronization_and_can_be_captured_in_a_graph(make):
    q, k, v = make(*SHAPES, requires_grad=False)
    modifiers = make_modifiers(torch.tensor(0.5), 4, 6)
    expected = attend(q, k, v, **modifiers)
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(q, k, v, **modifiers)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(q, k, v, **modifiers)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("shape", "read", "message"),
    [
        ((1, 27), lambda x, b, h, i, j: x[b, j], "dim 0 .* size 1; b is 1 and batch is 2"),
        ((2,), lambda x, b, h, i, j: x[h], "size 2; h is 3 and heads is 4"),
        ((4, 20), lambda x, b, h, i, j: x[h][i], "dim 1 .* size 20; i is 20 and q_len is 21"),
        ((21,), lambda x, b, h, i, j: x[j.int()], "size 21; j is 26 and kv_len is 27"),
        ((46,), lambda x, b, h, i, j: x[i - j + 26], "with 46, but that dim has size 46"),
        ((25,), lambda x, b, h, i, j: x[i - j], "with -26, but that dim has size 25"),
        ((3,), lambda x, b, h, i, j: x[j // 8], "with 3, but that dim has size 3"),
        ((7,), lambda x, b, h, i, j: x[j % 8], "with 7, but that dim has size 7"),
        ((9,), lambda x, b, h, i, j: x[(i - j).abs().clamp(max=9)], "with 9, but"),
        ((4, 3), lambda x, b, h, i, j: x[h][3], "with 3, but that dim has size 3"),
        ((27,), lambda x, b, h, i, j: x[j + torch.tensor(3)], "with 29, but"),
        ((13,), lambda x, b, h, i, j: x[j >> 1], "with 13, but"),
        ((7,), lambda x, b, h, i, j: x[j & 7], "with 7, but"),
        ((26,), lambda x, b, h, i, j: x[torch.where(i > j, i - j, j - i)], "with 26, but"),
        ((13,), lambda x, b, h, i, j: x[j.div(2, rounding_mode="trunc")], "with 13, but"),
        ((13,), lambda x, b, h, i, j: x[(j / 2).long()], "with 13, but"),
        ((169,), lambda x, b, h, i, j: x[j * (26 - j)], "with 169, .* j is 13"),
        ((4,), lambda x, b, h, i, j: x[(j + 1).log2().long()], "with 4, but"),
        ((2,), lambda x, b, h, i, j: x[torch.ones(27, 2).long()[j].sum()], "with 2, but"),
    ],
)
def test_an_index_out_of_range_is_an_error(make, device, shape, read, message):
    q, k, v, short = make(*SHAPES, shape, requires_grad=False)
    with launching(0), pytest.raises(attnc.InputError, match=f"score_mod indexes .*{message}"):
        attend(q, k, v, lambda s, *position: s + read(short, *position))
    with launching(0), pytest.raises(attnc.InputError, match=f"mask_mod indexes .*{message}"):
        attend(q, k, v, mask_mod=lambda *position: read(short, *position) > 0)


def test_indices_that_just_fit_are_accepted(make):
    q, k, v, x = make(*SHAPES, (26,), requires_grad=False)

    def score_mod(s, b, h, i, j):
        return s + x[i - j] + x[j % 26] + x[j - j // 2 * 2 + 24] + x[torch.clamp(j + 9, max=25)]

    check(attend, unfused, q, k, v, score_mod=score_mod)
    check(
        attend, unfused, q, k, v,
        score_mod=lambda s, b, h, i, j: s + x[torch.where(j < 26, j, 0)] + x[(j * 0.99).long()],
    )  # fmt: skip


def test_an_index_is_checked_along_each_axis_of_a_large_call(make):
    q, bias = make((1, 1, 300, 8), (7,), requires_grad=False)
    with pytest.raises(attnc.InputError, match="with 7, but"):
        attend(q, q, q, lambda s, b, h, i, j: s + bias[(i ^ j) & 7])


def test_a_compiled_call_checks_a_symbolic_length(make):
    (bias,) = make((12,), requires_grad=False)

    @torch.compile(backend="eager", dynamic=True)
    def run(q):
        return flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j])

    with launching(1):
        run(*make((2, 2, 11, 8)))
    with pytest.raises(attnc.InputError, match="size 12; j is 12 and kv_len is 13"):
        run(*make((2, 2, 13, 8)))


def test_a_compiled_call_with_static_sizes_checks_any_index(make):
    def run(q, bias):
        return flex_attention(
            q, q, q, lambda s, b, h, i, j: s + bias[(j / 2).long() & 7] + bias[i >> 2]
        )

    with launching(1):
        torch.compile(run, backend="eager", fullgraph=True)(*make((1, 1, 12, 8), (6,)))
    with pytest.raises(attnc.InputError, match="with 5, but that dim has size 5"):
        torch.compile(run, backend="eager", dynamic=False)(*make((1, 1, 12, 8), (5,)))


VECTOR_TERMS = {
    "dot": lambda s, x, y: torch.dot(x, y) / 2 + x[:2] @ y[-2:],
    "sum": lambda s, x, y: (x * y).sum(-1) + (x - y).square().mean() * s + y[::2].prod() / 4,
    "outer": lambda s, x, y: (x.unsqueeze(-1) * y[None, :]).tanh().sum(0).amax() + (x > y).sum(),
    "ties": lambda s, x, y: x.min() + (y.floor() + s).amax(0) + sum(y),
    "activations": lambda s, x, y: (
        gelu(3 * s) + gelu(x, approximate="tanh").sum() + leaky_relu(y[0]) - leaky_relu(s, 0.3)
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[(name, torch.float32) for name in VECTOR_TERMS],
        pytest.param("activations", torch.float64, marks=pytest.mark.cpu),
    ],
)
def test_vector_operations_and_their_gradients(make, name, dtype):
    def run(function, q, k, v, q_features, k_features):
        def score_mod(s, b, h, i, j):
            term = VECTOR_TERMS[name]
            for _ in range(s.ndim):  # The oracle passes whole tensors.
                term = torch.vmap(term)
            return s + term(s, q_features[b, i], k_features[h // 2, j])

        return function(q, k, v, score_mod)

    inputs = make(*SHAPES, (2, 21, 3), (2, 27, 3), dtype=dtype)
    check(functools.partial(run, attend), functools.partial(run, unfused), *inputs)


def test_a_mask_from_lists_of_selected_tiles(make, device):
    selected = torch.randint(7, (2, 6, 3), device=device, dtype=torch.int32)
    mask_mod = lambda b, h, i, j: (selected[b, i // 4] == (j // 4).unsqueeze(-1)).any(dim=-1)  # noqa: E731
    check(attend, unfused, *make(*SHAPES), mask_mod=mask_mod)


def test_a_vector_of_indices(make, device):
    edge_types = torch.randint(5, (2, 21, 27, 3), device=device)

    def run(function, q, k, v, weights):
        def score_mod(s, b, h, i, j):
            return s + weights[edge_types[b, i, j]].mean(-1).sum(-1)

        return function(q, k, v, score_mod)

    check(functools.partial(run, attend), functools.partial(run, unfused), *make(*SHAPES, (5, 2)))


def test_an_update_through_a_view_of_a_captured_vector_is_rejected(make):
    q, k, v, features = make(*SHAPES, (21, 2), requires_grad=False)

    def score_mod(s, b, h, i, j):
        row = features[i]
        first = row[0]
        first += 1
        return s + row.sum()

    with pytest.raises(attnc.UnsupportedError, match="in-place update through a view"):
        attend(q, k, v, score_mod)


def test_rounding_passes_gradients_through(make):
    q, k, v, slopes = make(*SHAPES, (4,))

    def score_mod(s, b, h, i, j):
        return s + (slopes[h] * 0.125).bfloat16().float() * (j - i)

    out, expected = attend(q, k, v, score_mod), unfused(q, k, v.double(), score_mod).float()
    assert_close(out, expected)
    d_out = torch.randn_like(out)
    gradients = [torch.autograd.grad(x, slopes, d_out)[0] for x in (out, expected)]
    assert_close(*gradients, tolerance=8e-3)  # Torch rounds the gradient to bfloat16 too.


@pytest.fixture(params=[pytest.param(True, marks=pytest.mark.cpu), False])
def has_float64_kernels(request, monkeypatch):
    """Without them, the CPU takes the path of a GPU."""
    monkeypatch.setattr(
        "attnc.torch._flex._attention._has_float64_kernels", lambda q: request.param
    )
    return request.param


def test_float64_timestamps_beside_float32_inputs(make, device, has_float64_kernels):
    # Neighbours differ in the last bits of a float64.
    times = 1.75e9 + torch.randint(4, (27,), device=device).cumsum(0).double() * 2**-22
    slopes = torch.rand(4, device=device, dtype=torch.float64) * 1e5
    start = times[3].item()

    def score_mod(s, b, h, i, j):
        return s - slopes[h] * (times[i] - times[j]).abs() + (times[j] > i + 1749999990)

    def mask_mod(b, h, i, j):
        return (times[j] <= times[i]) & (times[j] != start) | (times[j] > 1750000000.000008)

    options = {"score_mod": score_mod, "mask_mod": mask_mod, "return_lse": True}
    out, lse = check(attend, unfused, *make(*SHAPES), **options)
    assert out.dtype == lse.dtype == torch.float32


def test_float64_without_a_float64_kernel_is_rejected_by_name(make, device, has_float64_kernels):
    times = 1.75e9 + 0.1 * torch.arange(27, device=device, dtype=torch.float64)
    for name, mask_mod in {
        "le": lambda b, h, i, j: times[i] - times[j] <= 0.5,
        "remainder": lambda b, h, i, j: times[j] % 0.7 < 0.3,
        r"to\(torch.int64\)": lambda b, h, i, j: times[j].long() == times[i].long(),
    }.items():
        if has_float64_kernels:
            check(attend, unfused, *make(*SHAPES, requires_grad=False), mask_mod=mask_mod)
            continue
        with pytest.raises(attnc.UnsupportedError, match=f"the operation {name} in float64"):
            attend(*make(*SHAPES), mask_mod=mask_mod)
