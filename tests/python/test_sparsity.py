"""Tiles in which every score is hidden are skipped, with no help from the caller."""

import numpy as np
import pytest
from counters import launches_in, needs_counters
from harness import normal
from variants import Step, assert_forward_right, call_of, check_training, infer, placed

import attnc


def holes(rng, shape):
    """Blocks that are all true, all false or mixed, whose edges are not those of tiles."""
    *outer, queries, keys = shape
    density = rng.choice([0, 0, 1, 0.5], (*outer, queries // 150 + 1, keys // 200 + 1))
    density = density.repeat(150, -2).repeat(200, -1)[..., :queries, :keys]
    keep = rng.random(shape) < density
    keep[..., -1, 0] = keep[..., 0, -1] = True  # One score is enough to keep a tile.
    return keep


@pytest.mark.parametrize("kind", ["bool", "additive", pytest.param("table", marks=pytest.mark.cpu)])
def test_masks_with_holes(device, rng, kind):
    call = call_of(rng, "f16", 1, 2, 420, 32, kv_heads=1, kv_len=790)
    keep = holes(rng, (1, 2, 420, 790))
    call |= {
        "bool": {"mask": keep},
        "additive": {"mask": np.where(keep, normal(rng, keep.shape, "f16"), np.float16(-np.inf))},
        "table": {"keep": "seen[b, h, i, j]", "tensors": {"seen": keep}},
    }[kind]
    check_training(device, rng, call)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "keep",
    [
        "j / 100 % 3 == i / 100 % 3",
        "abs(i - j) < 20 or j < 4 or j > 880",
        "doc[i] == doc[j]",
        "doc[i] != doc[j] and doc[j] >= 0",
        "start[i] <= j and j <= i",
        "blocks[i / 128, j / 128] and j != i",
        "(i - j) * 4611686018427387904 == 0",
        "float(i - j) / 0.0 < 5",
        "-i >> 6 == -j >> 6",
    ],
)
def test_expressions_with_holes(device, rng, keep):
    tensors = {"doc": np.repeat([3, -1, 5, 3, 2**40], [200, 130, 1, 400, 169])}
    tensors |= {
        "start": np.arange(900, dtype=np.int32) // 333 * 333,
        "blocks": rng.random((8, 8)) < 0.4,
    }
    Step(
        device, rng, call_of(rng, "f32", 1, 1, 900, 8, keep=keep, tensors=tensors)
    ).check_backward()


def test_sparse_program_past_65536_keys(device, rng):
    keywords = {"keep": "abs(j - diag) < 40 or j / 50 == 1311 or j < 3", "align": "bottom_right"}
    check_training(
        device, rng, call_of(rng, "bf16", 1, 1, 20, 16, kv_len=70_001, **keywords), jvp=False
    )


@pytest.mark.native
def test_documents_past_65536_queries_and_keys(device, rng):
    doc = np.arange(70_000, dtype=np.int32) // 100
    call = call_of(rng, "f32", 1, 1, 70_000, 8, keep="doc[i] == doc[j]", tensors={"doc": doc})
    out = infer(device, call).reshape(700, 1, 100, 8)
    assert_forward_right({"out": out}, {name: call[name].reshape(out.shape) for name in "qkv"})


def products_in(work):
    """How many tensor-core instructions the simulator runs for `work`."""
    counts = (item for launch in launches_in(work) for item in launch["opcodes"].items())
    return sum(count for opcode, count in counts if opcode in ("mma", "wgmma"))


@pytest.mark.cuda
@needs_counters
@pytest.mark.parametrize("form", ["expression", "mask"])
def test_work_follows_the_visible_scores(device, rng, form):
    """Each form is compared with the same kernels when they are told to hide nothing."""
    call = call_of(rng, "bf16", 1, 1, 4096, 16)
    behind = np.subtract.outer(np.arange(4096), np.arange(4096))

    def windowed(low, high):
        if form == "mask":
            return call | {"mask": (behind >= low) & (behind < high)}
        return call | {
            "keep": "i - j >= w[0] && i - j < w[1]",
            "tensors": {"w": np.int32([low, high])},
        }

    def count(variant):
        arguments, saved = placed(device, variant), []
        forward = products_in(lambda: saved.append(attnc.forward(**arguments)))
        return np.array([forward, products_in(lambda: attnc.backward(saved[0], arguments["q"]))])

    ratios = count(windowed(-4096, 4096)) / count(windowed(0, 256))
    print("fewer products, forward and backward:", ratios)
    assert ratios.min() >= 6
