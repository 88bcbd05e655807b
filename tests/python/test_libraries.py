"""attnc.attention with the arrays of each library."""

import gc
import threading

import numpy as np
import pytest
from devices import SIMULATED
from harness import assert_right, random_inputs
from reference import DTYPES
from training import assert_gradients_right, assert_lse_right, random_d_out

import attnc


def import_for(device, name):
    if device.name == "cuda" and SIMULATED:
        pytest.skip(f"{name} uses the CUDA runtime, which the simulator cannot run")
    return pytest.importorskip(name)


@pytest.fixture
def torch(device):
    return import_for(device, "torch")


@pytest.fixture
def to_torch(torch, device):
    def convert(x):
        wide = torch.tensor(x.astype(np.float64), device=device.name)
        return wide.to(getattr(torch, x.dtype.name))

    return convert


def from_torch(tensor):
    return tensor.double().cpu().numpy()


def test_torch(torch, to_torch, rng, every_dtype):
    inputs = random_inputs(rng, every_dtype, 2, 3, 5)
    mask = rng.random((5, 5)) < 0.7
    q, k, v = (to_torch(x).transpose(1, 2).contiguous().transpose(1, 2) for x in inputs)
    out = attnc.attention(q, k, v, mask=to_torch(mask), dtype=q.dtype)
    assert (type(out), out.dtype, out.device) == (torch.Tensor, q.dtype, q.device)
    assert out.transpose(1, 2).is_contiguous()
    assert_right(from_torch(out), *inputs, mask)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "out"])
def test_torch_gradient_is_never_dropped_silently(torch, to_torch, rng, name):
    q, k, v = random_inputs(rng, "f32")
    arrays = {"q": q, "k": k, "v": v, "mask": q[..., :4], "out": q}
    tensors = {key: to_torch(x).requires_grad_(key == name) for key, x in arrays.items()}
    with pytest.raises(attnc.UnsupportedError, match=f"^{name} requires grad"):
        attnc.attention(**tensors)
    with torch.no_grad():
        assert_right(from_torch(attnc.attention(**tensors)), q, k, v, arrays["mask"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torch_tangent_is_never_dropped_silently(torch, to_torch, rng):
    q, k, v = map(to_torch, random_inputs(rng, "f32"))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(attnc.UnsupportedError, match="v has a tangent"):
        attnc.attention(q, k, forward_ad.make_dual(v, k))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torch_trace_is_refused(torch, to_torch, rng):
    tensors = tuple(map(to_torch, random_inputs(rng, "f32")))
    with pytest.raises(attnc.UnsupportedError, match="cannot record"):
        torch.jit.trace(lambda q, k, v: attnc.attention(q, k, v), tensors)


def test_torch_notices_that_out_changed(to_torch, rng):
    q, k, v = map(to_torch, random_inputs(rng, "f32"))
    out = q.clone()
    loss = (out * q.clone().requires_grad_()).sum()
    assert attnc.attention(q, k, v, out=out) is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_inference_mode(torch, to_torch, rng):
    inputs = random_inputs(rng, "f32")
    with torch.inference_mode():
        out = attnc.attention(*map(to_torch, inputs), out=to_torch(inputs[0]))
    assert_right(from_torch(out), *inputs)


def test_torch_tensors_that_are_not_plain_memory(torch, to_torch, rng):
    q, k, v = map(to_torch, random_inputs(rng, "f32"))
    for odd in k.to("meta"), k.to_sparse(), torch.complex(k, k).conj().imag:
        with pytest.raises(attnc.InputError, match=r"^k "):
            attnc.attention(q, odd, v)


def test_torch_backward_inside_an_autograd_function(torch, to_torch, rng):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v, bias):
            context.saved = attnc.forward(q, k, v, mask=bias, return_lse=True, causal=True)
            return context.saved.out.clone(), context.saved.lse.clone()

        @staticmethod
        def backward(context, d_out, d_lse):
            wrt = "q", "k", "v", "mask"
            return tuple(attnc.backward(context.saved, d_out, d_lse=d_lse, wrt=wrt).values())

    q, k, v = random_inputs(rng, "bf16", 2, 3, 9, 64)
    inputs = {"q": q, "k": k, "v": v, "mask": rng.standard_normal((9, 9), np.float32)}
    leaves = {name: to_torch(x).requires_grad_() for name, x in inputs.items()}
    out, lse = Attention.apply(*leaves.values())
    (out.sum() + lse.sum()).backward()
    assert_lse_right(lse.detach().cpu().numpy(), q, k, inputs["mask"], causal=True)
    actual = {name: from_torch(leaves[name].grad).astype(x.dtype) for name, x in inputs.items()}
    given = np.ones_like(q), np.ones(q.shape[:-1])
    assert_gradients_right(actual, *inputs.values(), *given, causal=True)


@pytest.mark.hardware
def test_torch_stream_and_graph(torch, to_torch, rng):
    first, second = (random_inputs(rng, "bf16", 2, 4, 200, 64) for _ in range(2))
    tensors = [to_torch(x) for x in first]
    attnc.attention(*tensors)
    gc.collect()  # Freeing an earlier test's memory would end the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnc.attention(*tensors)
    for tensor, x in zip(tensors, second, strict=True):
        tensor.copy_(to_torch(x))
    graph.replay()
    assert_right(from_torch(out), *second)


@pytest.mark.hardware
def test_cupy_on_its_current_stream(device, rng):
    cupy = import_for(device, "cupy")
    inputs = random_inputs(rng, "f16", 2, 4, 200, 64)
    with cupy.cuda.Stream(non_blocking=True):
        out = attnc.attention(*map(cupy.asarray, inputs))
        assert isinstance(out, cupy.ndarray)
        assert_right(out.get(), *inputs)


@pytest.mark.hardware
def test_cupy_backward(device, rng):
    cupy = import_for(device, "cupy")
    q, k, v = random_inputs(rng, "f16", 2, 4, 300, 64)
    d_out = random_d_out(rng, q, v)
    with cupy.cuda.Stream(non_blocking=True):
        saved = attnc.forward(*map(cupy.asarray, (q, k, v)))
        actual = {name: x.get() for name, x in attnc.backward(saved, cupy.asarray(d_out)).items()}
    assert_gradients_right(actual, q, k, v, None, d_out)


@pytest.fixture
def jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return import_for(device, "jax")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_jax(jax, device, rng, dtype):
    place = jax.devices(device.name)[0]
    calls = [random_inputs(rng, dtype, 2, 3, 5) for _ in range(2)]
    results = [attnc.attention(*jax.device_put(inputs, place)) for inputs in calls]
    for out, inputs in zip(results, calls, strict=True):
        assert isinstance(out, jax.Array)
        assert (out.dtype, out.device) == (DTYPES[dtype], place)
        assert_right(np.asarray(out + 0), *inputs)


def test_jax_backward(jax, device, rng):
    q, k, v = random_inputs(rng, "bf16", 2, 3, 70, 64)
    d_out = random_d_out(rng, q, v)
    *inputs, given = jax.device_put((q, k, v, d_out), jax.devices(device.name)[0])
    gradients = attnc.backward(attnc.forward(*inputs), given)
    actual = {name: np.asarray(x + 0) for name, x in gradients.items()}
    assert_gradients_right(actual, q, k, v, None, d_out)


def test_jax_refusals(jax, rng):
    q, k, v = jax.device_put(random_inputs(rng, "f32"))
    with pytest.raises(attnc.InputError, match="immutable"):
        attnc.attention(q, k, v, out=q + 1)
    with pytest.raises(attnc.UnsupportedError, match="q is traced"):
        jax.grad(lambda q: attnc.attention(q, k, v).sum())(q)


@pytest.mark.cpu
class TestNumPy:
    @pytest.mark.parametrize("dtype", ["f32", "bf16"])
    def test_read_only_arrays(self, rng, dtype):
        inputs = random_inputs(rng, dtype)
        for x in inputs:
            x.flags.writeable = False
        out = attnc.attention(*inputs)
        assert (type(out), out.dtype) == (np.ndarray, inputs[0].dtype)
        assert_right(out, *inputs)
        out.flags.writeable = False
        with pytest.raises(attnc.InputError, match="out is read-only"):
            attnc.attention(*inputs, out=out)

    def test_scalars_as_spec_values(self, rng):
        inputs = random_inputs(rng, "f32")
        spec = {"scale": np.float32(0.25), "causal": np.True_, "window": [np.int64(1), None]}
        assert_right(attnc.attention(*inputs, dtype=np.float32, **spec), *inputs, **spec)

    @pytest.mark.parametrize("dtype", [">f4", object, "U1"])
    def test_dtype_that_dlpack_lacks(self, rng, dtype):
        q, k, v = random_inputs(rng, "f32")
        with pytest.raises(attnc.InputError, match=r"^v, of dtype"):
            attnc.attention(q, k, v.astype(dtype))

    def test_not_an_array(self, rng):
        q, k, v = random_inputs(rng, "f32")
        with pytest.raises(TypeError, match="k is a list"):
            attnc.attention(q, k.tolist(), v)
        with pytest.raises(TypeError, match="mask is a str"):
            attnc.attention(q, k, v, mask="bool")

    def test_other_threads_run_during_a_call(self, rng):
        q, k, v = random_inputs(rng, "f32", 1, 16, 2048, 64)
        out = np.full_like(q, np.nan)
        worker = threading.Thread(target=attnc.attention, args=(q, k, v), kwargs={"out": out})
        worker.start()
        seen_half_written = False
        while worker.is_alive():
            unwritten = np.isnan(out[0, :, 0, 0].tolist())
            seen_half_written |= unwritten.any() and not unwritten.all()
        assert seen_half_written
