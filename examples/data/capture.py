"""Captures the Q, K and V that one layer of a pretrained model gives to attention.

Needs `pip install torch transformers safetensors`, and downloads the model.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 11
TEXT = """\
The ferry to the island left at six, and by half past five the quay was crowded with people who \
had nothing to do but wait. A woman sold coffee from the back of a van. Two boys carried a crate \
of hens between them and argued about which of them had the heavier end. The harbour master, who \
had worked there for thirty-one years, stood at the top of the steps with a notebook and wrote \
down the height of the tide, as he did every morning, although a machine on the wall behind him \
had been recording the same number since the spring.

When a visitor asked him why he still did it, he said that the machine knew the height of the \
water but not what the water was going to do. He pointed at a line of foam beyond the breakwater. \
If the foam lay straight, the crossing would take forty minutes. If it curled to the north, the \
captain would go round the long way, behind the rocks, and the hens would be sick. That morning \
the foam curled to the north.

The visitor thought about this during the crossing, which took an hour and a quarter. She had come \
to count the seals, and she had brought a camera that could count them for her. On the second day \
the camera reported two hundred and twelve seals on a beach where she could see nothing but \
boulders. On the third day she walked to the shop, bought a pencil and a notebook, and asked when \
the next ferry would bring the harbour master over, because she had a few questions for him."""


def main() -> None:
    tensors: dict[str, Any] = {}

    def record(module: Any, q: Any, k: Any, v: Any, *arguments: Any, **keywords: Any) -> Any:
        if module.layer_idx == LAYER:
            tensors.update(q=q.contiguous(), k=k.contiguous(), v=v.contiguous())
        return sdpa_attention_forward(module, q, k, v, *arguments, **keywords)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="record")
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens)
    about = f"Layer {LAYER} of {MODEL} (Apache-2.0), after the rotary embedding. Causal."
    save_file(tensors, Path(__file__).with_name("smollm2.safetensors"), {"about": about})


if __name__ == "__main__":
    main()
