"""Memory and time of an exported Transformer layer in ONNX Runtime, with attnc and without."""

import argparse
import timeit
from typing import Any

import numpy as np
import onnxruntime
import torch
from peak_memory import peak_megabytes

import attnc.onnx
import attnc.torch

HIDDEN_SIZE, HEADS = 256, 4
PROVIDERS = ["CPUExecutionProvider"]


class Layer(torch.nn.Module):  # type: ignore[misc]
    """Causal attention with a padding mask, and an MLP."""

    def __init__(self) -> None:
        super().__init__()
        linear = torch.nn.Linear
        self.qkv, self.out = linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE), linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.perceptron = torch.nn.Sequential(
            linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE),
            torch.nn.GELU(),
            linear(4 * HIDDEN_SIZE, HIDDEN_SIZE),
        )

    def forward(self, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mask = padding[:, None, None]
        y = attnc.torch.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


def make_inputs(length: int) -> dict[str, Any]:
    x = np.random.default_rng(0).standard_normal((1, length, HIDDEN_SIZE), np.float32)
    return {"x": x, "padding": np.arange(length)[None] < 0.9 * length}


def export_model() -> Any:
    example = tuple(map(torch.from_numpy, make_inputs(16).values()))
    sizes = [{1: torch.export.Dim.DYNAMIC}] * 2
    layer = Layer().eval()
    program = torch.onnx.export(
        layer, example, dynamic_shapes=sizes, opset_version=23, verbose=False
    )
    return program.model_proto


def measure(session: Any, length: int) -> tuple[Any, float, float]:
    """Returns the result, the peak in MiB, and the best time in seconds. `session` must be new."""
    inputs = make_inputs(length)
    session.run(None, make_inputs(300))  # Compiles.
    peak = peak_megabytes(lambda: session.run(None, inputs))
    seconds = min(timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=3))
    return session.run(None, inputs)[0], peak, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[1024, 2048, 4096, 8192])
    lengths = parser.parse_args().lengths
    model = export_model()
    print("length  attnc MiB  stock MiB  attnc ms  stock ms  speed-up")
    for length in lengths:
        launches = attnc.stats()["launches"]
        attnc_out, attnc_peak, attnc_seconds = measure(
            attnc.onnx.session(model, providers=PROVIDERS), length
        )
        assert attnc.stats()["launches"] > launches
        baseline_session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=PROVIDERS
        )
        baseline_out, baseline_peak, baseline_seconds = measure(baseline_session, length)
        del baseline_session  # Its threads would keep spinning.
        assert np.linalg.norm(attnc_out - baseline_out) < 1e-5 * np.linalg.norm(baseline_out)
        print(
            f"{length:6} {attnc_peak:10.0f} {baseline_peak:10.0f} {attnc_seconds * 1e3:9.1f} "
            f"{baseline_seconds * 1e3:9.1f} {baseline_seconds / attnc_seconds:8.1f}x"
        )


if __name__ == "__main__":
    main()
