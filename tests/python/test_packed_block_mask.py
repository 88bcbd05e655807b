"""The block mask of a packed batch, whose size follows the mean sequence length."""

import numpy as np
import pytest
from variants import Step, check_training, packed, placed

import attnc

pytestmark = pytest.mark.everywhere

KEEP = "(pad[kv_offsets[b] + j] != 0) and (i + 2 * j) % 5 != 0"


def make_call(rng, q_lens, kv_lens, keep=KEEP):
    pad = (np.arange(sum(kv_lens)) // 150 % 3 != 1).astype(np.int32)
    return packed(rng, "f16", 1, 16, q_lens, kv_lens, keep=keep, tensors={"pad": pad})


@pytest.mark.parametrize("has_kv_offsets", [True, False])
def test_workspace_is_linear_in_the_sequence_count(device, rng, has_kv_offsets):
    def get_workspace_bytes(sequence_count):
        call = make_call(rng, [8] * sequence_count, [8] * sequence_count)
        if not has_kv_offsets:
            del call["tensors"]["kv_offsets"]
            call["keep"] = KEEP.replace("kv_offsets", "q_offsets")
            call |= {name: call[name].reshape(sequence_count, 1, 8, 16) for name in "kv"}
        arguments = placed(device, call)
        saved = attnc.forward(**arguments)
        backward_bytes = attnc.workspace_bytes(saved, arguments["q"])
        return np.array([attnc.forward_workspace_bytes(**arguments), backward_bytes])

    small, large = map(get_workspace_bytes, (30, 300))
    assert small.min() > 0
    assert (large <= 11 * small).all(), (small, large)


@pytest.mark.parametrize("keep", [KEEP, "(i // 200 + j // 300) % 2 == 0", "ids[j] != ids[i]"])
def test_sequence_far_longer_than_the_mean(device, rng, keep):
    """Its block mask has several tiles per entry, and those of the other sequences have one."""
    long = 2200 if device.name == "cpu" else 4300
    q_lens, kv_lens = [3, long, 0, 70] + [1] * 20, [long, 70, 5, 200] + [1] * 20
    call = make_call(rng, q_lens, kv_lens, keep)
    call["tensors"]["ids"] = np.arange(long, dtype=np.int32) // 400 % 2
    check_training(device, rng, call, jvp=False)


def test_gradient_of_a_relative_position_table(device, rng):
    call = make_call(rng, [3, 2200, 70] + [1] * 20, [150, 40, 200] + [1] * 20)
    call["score"] = "s + bias[clamp(j - i + 4, 0, 8)]"
    call["tensors"]["bias"] = rng.standard_normal(9).astype(np.float32)
    Step(device, rng, call).check_backward(["bias"])
