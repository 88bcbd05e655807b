"""Times whole Transformers models with attnc and with SDPA, in interleaved rounds.

The models have the layers of well-known ones, fewer of them, and random weights. The output layer,
which takes the same time either way, is omitted.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import attnc.transformers  # noqa: F401

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", NO_DROPOUT),
    "bert": ("bert", {}),
    "smollm2": ("llama", SMOLLM2),
    "smollm2-window": ("mistral", SMOLLM2 | {"sliding_window": 512}),
}


class BenchmarkCase(NamedTuple):
    model: str
    mode: str  # "infer", "train", or "decode" after a prompt of `length`.
    batch: int  # In a batch of more than one, the last sequence is padded by a quarter.
    length: int


CASES = [
    BenchmarkCase("gpt2", "infer", 1, 128),
    BenchmarkCase("gpt2", "infer", 1, 4096),
    BenchmarkCase("gpt2", "train", 1, 128),
    BenchmarkCase("gpt2", "train", 1, 4096),
    BenchmarkCase("bert", "infer", 4, 128),
    BenchmarkCase("bert", "train", 4, 128),
    BenchmarkCase("bert", "train", 2, 1024),
    BenchmarkCase("smollm2", "decode", 1, 2048),
    BenchmarkCase("smollm2", "infer", 1, 8192),
    BenchmarkCase("smollm2", "infer", 2, 2048),
    BenchmarkCase("smollm2", "train", 2, 2048),
    BenchmarkCase("smollm2-window", "infer", 1, 4096),
]
DECODED_TOKENS = 16


def prepare_step(
    case: BenchmarkCase, attention: str, options: argparse.Namespace
) -> Callable[[], torch.Tensor]:
    model_type, sizes = MODELS[case.model]
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=256, bos_token_id=1, eos_token_id=2, **sizes
    )
    config.num_hidden_layers, config.max_position_embeddings = options.layers, case.length + 64
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    model.to(options.device, getattr(torch, options.dtype)).train(case.mode == "train")
    ids = torch.randint(256, (case.batch, case.length), device=options.device)
    mask = torch.ones_like(ids)
    mask[1:][-1:, case.length * 3 // 4 :] = 0

    def infer() -> torch.Tensor:
        with torch.no_grad():
            return model(ids, attention_mask=mask, use_cache=False).last_hidden_state

    def train() -> torch.Tensor:
        out = model(ids, attention_mask=mask, use_cache=False).last_hidden_state
        model.zero_grad()
        out.square().mean().backward()
        return out

    if case.mode != "decode":
        return train if case.mode == "train" else infer
    with torch.no_grad():
        model(ids, past_key_values=(prompt := transformers.DynamicCache(config=config)))

    def decode() -> torch.Tensor:
        cache = copy.deepcopy(prompt)
        with torch.no_grad():
            steps = [model(ids[:, [n]], past_key_values=cache) for n in range(DECODED_TOKENS)]
        return steps[-1].last_hidden_state

    return decode


def time_step(step: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    step().flatten()[0].item()  # Waits for a GPU.
    return time.perf_counter() - start


def measure(case: BenchmarkCase, options: argparse.Namespace) -> str:
    baseline_step, attnc_step = (
        prepare_step(case, attention, options) for attention in ("sdpa", "attnc")
    )
    expected, result = baseline_step().detach().float(), attnc_step().detach().float()
    if not (case.model == "bert" and case.mode == "train"):  # There, dropout differs.
        error = (result - expected).norm() / expected.norm()
        assert error < (1e-4 if options.dtype == "float32" else 5e-2), f"{case} is off by {error}"
    pairs: list[tuple[float, float]] = []
    while len(pairs) < 3 or sum(map(sum, pairs)) < options.seconds:
        pairs.append((time_step(baseline_step), time_step(attnc_step)))
    times = [f"{statistics.median(column) * 1e3:.0f}" for column in zip(*pairs, strict=True)]
    speedup = statistics.median(
        baseline_seconds / attnc_seconds for baseline_seconds, attnc_seconds in pairs
    )
    return " | ".join(
        [case.model, case.mode, f"{case.batch} x {case.length}", *times, f"{speedup:.2f}"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    add("--layers", type=int, default=1)
    add("--seconds", type=float, default=3, help="for each case, with at least three rounds")
    add("--models", nargs="+", default=MODELS, choices=MODELS)
    options = parser.parse_args()
    print("| Model | Work | Batch x length | Stock, ms | attnc, ms | Speed-up |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        if case.model in options.models:
            print(f"| {measure(case, options)} |", flush=True)


if __name__ == "__main__":
    main()
