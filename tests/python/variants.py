"""Runs the calls of reference_variants.py in poisoned memory, and judges them."""

import ml_dtypes
import numpy as np
import reference_variants
from harness import DENSE, Output, assert_each_within, assert_within, random_inputs
from reference import TOLERANCE, precision_of, relative_error
from reference_variants import differentiable
from training import naming, statistics_shape

import attnc


def call_of(rng, dtype, *shape, kv_heads=None, kv_len=None, v_dim=None, **keywords):
    sizes = {"kv_heads": kv_heads, "kv_len": kv_len, "v_dim": v_dim}
    return dict(zip("qkv", random_inputs(rng, dtype, *shape, **sizes), strict=True)) | keywords


def placed(device, values):
    if isinstance(values, dict):
        return {name: placed(device, x) for name, x in values.items()}
    return device.put(values) if isinstance(values, np.ndarray) else values


def like(rng, x):
    return np.asarray(rng.standard_normal(x.shape)).astype(x.dtype)


def outputs_for(device, call, lse, layout=DENSE):
    q, v = call["q"], call["v"]
    outputs = {"out": Output(device, (*q.shape[:-1], v.shape[-1]), q.dtype, layout)}
    return outputs | ({"lse": Output(device, q.shape[:-1], precision_of(q))} if lse else {})


def arrays(outputs):
    return {name: output.array for name, output in outputs.items()}


def read(outputs):
    return {name: output.read() for name, output in outputs.items()}


def infer(device, call, layout=DENSE):
    """The output, computed with a poisoned workspace of exactly the size that attnc asks for."""
    (out,) = outputs_for(device, call, False, layout).values()
    arguments = placed(device, call) | {"out": out.array}
    workspace = Output(device, [attnc.forward_workspace_bytes(**arguments)], np.uint8)
    attnc.attention(**arguments, workspace=workspace.array)
    workspace.read()
    return out.read()


def underflow(expected, size, *arrays):
    """What an element may lose below the range of these arrays' dtypes, unless it is exactly 0."""
    smallest = max(float(ml_dtypes.finfo(x.dtype).smallest_subnormal) for x in arrays)
    return np.where((size > 0) | (expected != 0), 8 * smallest, 0)


def assert_forward_right(actual, call):
    expected, sizes = reference_variants.forward(call)
    rounded, _ = reference_variants.forward(call, rounded=True)
    rounding = relative_error(rounded["out"], expected["out"])
    bound = max(TOLERANCE[call["q"].dtype.type], 2 * rounding)
    with naming("out"):
        assert_within(actual["out"], expected["out"], bound)
        limits = 3 * bound * (abs(expected["out"]) + sizes["out"])
        limits += underflow(expected["out"], sizes["out"], call["q"])
        assert_each_within(actual["out"], expected["out"], limits)
    if "lse" in actual:
        tolerance = TOLERANCE[precision_of(call["q"])]
        np.testing.assert_allclose(
            actual["lse"], expected["lse"], tolerance, tolerance, err_msg="lse"
        )


def assert_derivatives_right(actual, call, find, prefix):
    (expected, sizes), (rounded, _) = find(False), find(True)
    for name, values in actual.items():
        wanted, size = expected[name], sizes[name]
        # What vanishes is measured against its terms. So is a sum with only a few elements.
        norm = np.hypot(np.linalg.norm(wanted), np.linalg.norm(size[abs(wanted) < 1e-9 * size]))
        if name not in ("q", "k", "v", "out"):
            norm = max(norm, np.linalg.norm(size))
        stated = max(TOLERANCE[x.dtype.type] for x in (call["q"], values))
        bound = 2 * max(stated, relative_error(rounded[name], wanted, norm))
        limits = 2 * bound * (abs(wanted) + size) + underflow(wanted, size, call["q"], values)
        with naming(prefix + name):
            assert_within(*np.atleast_1d(values, wanted), bound, norm)
            assert_each_within(*np.atleast_1d(values, wanted, limits))


def check_inference(device, call, layout=DENSE):
    out = infer(device, call, layout)
    assert_forward_right({"out": out}, call)
    return out


class Step:
    """A checked forward, whose derivatives can then be checked."""

    def __init__(self, device, rng, call, lse=False):
        self.device, self.rng, self.call, self.lse = device, rng, call, lse
        outputs = outputs_for(device, call, lse)
        q = call["q"]
        statistics = Output(device, statistics_shape(q, q, q), precision_of(q))
        self.saved = attnc.forward(
            **placed(device, call), **arrays(outputs), statistics=statistics.array
        )
        self.results = read(outputs)
        assert_forward_right(self.results, call)

    def check_backward(self, wrt=None):
        device, inputs = self.device, differentiable(self.call)
        seeds = {f"d_{name}": like(self.rng, x) for name, x in self.results.items()}
        outputs = {
            name: Output(device, inputs[name].shape, inputs[name].dtype) for name in wrt or inputs
        }
        arguments = placed(device, seeds) | {"out": arrays(outputs)}
        workspace = Output(device, [attnc.workspace_bytes(self.saved, **arguments)], np.uint8)
        attnc.backward(self.saved, **arguments, workspace=workspace.array)
        workspace.read()

        def find(rounded):
            return reference_variants.gradients(self.call, **seeds, rounded=rounded)

        gradients = read(outputs)
        assert_derivatives_right(gradients, self.call, find, "d_")
        return gradients

    def check_jvp(self, wrt=None, layout=None):
        inputs = differentiable(self.call)
        tangents = {name: like(self.rng, inputs[name]) for name in wrt or inputs}
        tangents |= {name: layout(tangents[name]) for name in "qkv" if layout and name in tangents}
        outputs = outputs_for(self.device, self.call, self.lse, layout or DENSE)
        attnc.jvp(self.saved, placed(self.device, tangents), **arrays(outputs))

        def find(rounded):
            return reference_variants.jvp(self.call, tangents, rounded)

        results = read(outputs)
        assert_derivatives_right(results, self.call, find, "t_")
        return results


def check_training(device, rng, call, lse=False, jvp=None):
    """By default the forward mode is checked on the CPU only, where kernels are cheap to build."""
    step = Step(device, rng, call, lse)
    gradients = step.check_backward()
    if device.name == "cpu" if jvp is None else jvp:
        step.check_jvp()
    return step.results["out"], gradients


def packed(rng, dtype, heads, dim, q_lens, kv_lens, *, kv_heads=None, spare=0, **keywords):
    """`spare` rows of NaN follow the last sequence."""
    totals = sum(q_lens) + spare, sum(kv_lens) + spare
    call = call_of(
        rng, dtype, 1, heads, totals[0], dim, kv_heads=kv_heads, kv_len=totals[1], **keywords
    )
    for name in "qkv":
        call[name][:, :, call[name].shape[2] - spare :] = np.nan
    offsets = {"q_offsets": q_lens, "kv_offsets": kv_lens}
    offsets = {name: np.cumsum([0, *x], dtype=np.int32) for name, x in offsets.items()}
    return call | {"tensors": call.get("tensors", {}) | offsets}


def with_lengths(call, kv_lens, beyond=np.nan):
    call = call | {"tensors": call.get("tensors", {}) | {"kv_lens": np.int32(kv_lens)}}
    for name in "kv":
        call[name] = call[name].copy()
        for b, length in enumerate(kv_lens):
            call[name][b, :, length:] = beyond
    return call


def paged(rng, call, page_size, layout=DENSE):
    """Scatters the keys of a call that has `kv_lens`. All else in the pages is NaN."""
    lengths = call["tensors"]["kv_lens"]
    width = -(-call["k"].shape[2] // page_size)
    pages = len(lengths) * width + 2
    table = rng.permutation(pages)[2:].reshape(len(lengths), width).astype(np.int32)
    result = call | {"tensors": call["tensors"] | {"page_table": table}}
    for name in "kv":
        _, heads, _, dim = call[name].shape
        result[name] = layout.poisoned((pages, heads, page_size, dim), call[name].dtype)
        for b, length in enumerate(lengths):
            entry, within = np.divmod(np.arange(length), page_size)
            result[name][table[b, entry], :, within] = call[name][b, :, :length].swapaxes(0, 1)
    table[np.arange(width) * page_size >= lengths[:, None]] = -1
    return result
