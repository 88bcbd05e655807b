"""The oracle and the harness are tested too."""

import harness
import numpy as np
import pytest
import reference
import reference_dropout
import reference_variants
import training
from random_specs import RandomSpec, RandomTrainingSpec
from random_variants import RandomVariant
from variants import like

pytestmark = pytest.mark.cpu


def torch_inputs(torch, call):
    """Leaves for q, k, v and the mask, and one additive mask that holds the band too."""
    q, k, v, mask = (
        None if x is None else torch.tensor(x.astype(np.float64).copy(), requires_grad=True)
        for x in call.tensors[:4]
    )
    q_len, kv_len = q.shape[2], k.shape[2]
    diagonal = kv_len - q_len if call.spec.get("align") == "bottom_right" else 0
    left, right = call.spec.get("window", (None, None))
    keep = torch.ones(q_len, kv_len, dtype=torch.bool)
    keep = keep.tril(diagonal) if call.spec.get("causal") else keep
    keep = keep if left is None else keep.triu(diagonal - left)
    keep = keep if right is None else keep.tril(diagonal + right)
    bias = q.new_zeros(())
    if mask is not None and call.tensors[3].dtype == bool:
        keep = keep & mask.bool()
    elif mask is not None:
        bias = mask
    return {"q": q, "k": k, "v": v, "mask": mask}, bias.where(keep, -torch.inf)


def torch_math(torch, q, k, v, bias, scale):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, scale=scale, enable_gqa=True
        )


@pytest.mark.parametrize("number", range(40))
def test_reference_agrees_with_torch_math(number):
    torch = pytest.importorskip("torch")
    call = RandomSpec(number, ["f64"]).draw_call()
    leaves, bias = torch_inputs(torch, call)
    expected = torch_math(torch, *map(leaves.get, "qkv"), bias, call.spec.get("scale"))
    actual = reference.attention(*call.tensors, **call.spec)
    np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("number", range(24))
def test_reference_gradients_agree_with_torch_math(number):
    torch = pytest.importorskip("torch")
    call = RandomTrainingSpec(number, ["f64"]).draw_call()
    leaves, bias = torch_inputs(torch, call)
    q, k, v = map(leaves.get, "qkv")
    d_out, d_lse = (x if x is None else torch.tensor(x.astype(float)) for x in call.tensors[4:])
    scale, group = call.spec.get("scale", q.shape[-1] ** -0.5), q.shape[1] // k.shape[1]
    if p := call.spec.get("dropout"):  # With the identity for v, torch's output is the weights.
        identity = torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:3], -1)
        weights = torch_math(torch, q, k, identity, bias, scale)
        kept = reference_dropout.kept(weights.shape, p, call.spec["seed"], call.spec["offset"])
        out = weights * torch.tensor(kept) / (1 - p) @ v.repeat_interleave(group, 1)
    else:
        out = torch_math(torch, q, k, v, bias, scale)
    loss = (out * d_out).sum()
    if d_lse is not None:
        scores = scale * q @ k.repeat_interleave(group, 1).mT + bias
        seen = scores.isfinite().any(-1)
        loss += (scores[seen].logsumexp(-1) * d_lse[seen]).sum()
    loss.backward()
    for name, actual in reference.gradients(*call.tensors, **call.spec).items():
        np.testing.assert_allclose(actual, leaves[name].grad.numpy(), rtol=0, atol=1e-11)


def test_reference_generator_gives_philoxs_known_answer():
    """From the vectors of Random123, whose counter and key are the first digits of pi."""
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    words = reference_dropout.philox(counter, key)
    assert words == (0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A)


@pytest.mark.parametrize("number", range(40))
def test_harness_accepts_the_roundings_of_the_flash_form(number):
    call = RandomSpec(number, list(reference.DTYPES)).draw_call()
    rounded = reference.attention_with_flash_roundings(*call.tensors, **call.spec)
    harness.assert_right(rounded, *call.tensors, **call.spec)


def test_harness_sees_one_row_that_lost_one_key(rng):
    q, k, v = harness.random_inputs(rng, "bf16", 2, 4, 300, 64)
    keep = np.ones((2, 4, 300, 300), bool)
    keep[1, 2, 77, 128] = False
    with pytest.raises(AssertionError, match="elements are wrong"):
        harness.assert_right(reference.attention(q, k, v, keep).astype(q.dtype), q, k, v)


@pytest.mark.parametrize("number", range(24))
def test_harness_accepts_the_gradients_of_the_flash_form(number):
    call = RandomTrainingSpec(number, list(reference.DTYPES)).draw_call()
    rounded = reference.gradients_with_flash_roundings(*call.tensors, **call.spec)
    training.assert_gradients_right(rounded, *call.tensors, **call.spec)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_harness_sees_a_gradient_that_lost_one_score(rng, name):
    q, k, v = harness.random_inputs(rng, "bf16", 2, 4, 300, 64)
    d_out = training.random_d_out(rng, q, v)
    keep = np.ones((2, 4, 300, 300), bool)
    keep[1, 2, 77, reference.weights(q, k)[1, 2, 77].argmax()] = False
    wrong = {name: reference.gradients(q, k, v, keep, d_out)[name].astype(q.dtype)}
    with pytest.raises(AssertionError, match="elements are wrong"):
        training.assert_gradients_right(wrong, q, k, v, None, d_out)


@pytest.mark.cpu
@pytest.mark.parametrize("number", [n for n in range(15) if n % 5 != 4])
def test_derivatives_of_variants_match_finite_differences(rng, number):
    call = RandomVariant(number, ["f64"]).draw_call()
    inputs = {
        name: x.astype(np.float64) for name, x in reference_variants.differentiable(call).items()
    }
    tangents = {name: like(rng, x) for name, x in inputs.items()}

    def moved(step):
        values = {name: np.asarray(x + step * tangents[name]) for name, x in inputs.items()}
        named = {name: values.pop(name) for name in call["tensors"] if name in values}
        return reference_variants.forward(call | values | {"tensors": call["tensors"] | named})[0][
            "out"
        ]

    slope = (moved(1e-8) - moved(-1e-8)) / 2e-8
    t_out = reference_variants.jvp(call, tangents)[0]["out"]
    np.testing.assert_allclose(t_out, slope, atol=1e-5)
    d_out = like(rng, t_out)
    gradients, _ = reference_variants.gradients(call, d_out)
    through_inputs = sum((gradients[name] * tangents[name]).sum() for name in inputs)
    assert through_inputs == pytest.approx((t_out * d_out).sum(), rel=1e-9, abs=1e-9)


@pytest.mark.cpu
def test_both_references_agree(rng):
    q, k, v = (
        rng.standard_normal((2, heads, length, 8)) for heads, length in [(4, 9), (2, 7), (2, 7)]
    )
    spec = {"causal": True, "align": "bottom_right", "dropout": 0.3, "seed": 2, "scale": -0.2}
    mask = rng.standard_normal((4, 1, 7))
    results, _ = reference_variants.forward({"q": q, "k": k, "v": v, "mask": mask} | spec)
    np.testing.assert_allclose(
        results["out"], reference.attention(q, k, v, mask, **spec), atol=1e-14
    )
