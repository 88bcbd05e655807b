"""Pretrained models give the same results with attnc as with their stock attention, in f32."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from support import assert_close, launching

import attnc.transformers  # noqa: F401

pytestmark = pytest.mark.pretrained

TEXTS = ["The ferry to the island left at six, and the harbour was", "A woman sold coffee"]
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(kind, name, device):
    # Evaluation mode turns dropout off, and gradients still flow.
    model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="attnc")
    return model.to(device).eval()


def tokens(name, device, side="right", texts=TEXTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    assert not batch["attention_mask"].all()
    return dict(batch)


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def both_ways(model, run):
    """What `run` gives with attnc, and with torch's attention."""
    with launching():
        ours = run(model)
    use(model, "sdpa")
    with launching(0):
        theirs = run(model)
    use(model, "attnc")
    return ours, theirs


def use(model, implementation):
    for module in model.modules():  # T5's two halves have a copy of the configuration each.
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation(implementation)


def compare_logits(model, batch, real=slice(None)):
    with torch.no_grad():
        assert_close(*both_ways(model, lambda model: model(**batch).logits[real]), 1e-4)


def compare_text(model, batch):
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(*both_ways(model, lambda model: model.generate(**batch, **options)))


def compare_fine_tuning(model, batch, trained, rate):
    """Trains attention's own parameters, whose names hold one of the words in `trained`."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(word in name for word in trained))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    start = copy.deepcopy(parameters)

    def losses(model):
        optimizer = torch.optim.SGD(parameters, rate)
        history = []
        for _ in range(3):
            history.append(model(**batch).loss)
            history[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for parameter, value in zip(parameters, start, strict=True):
                parameter.copy_(value)
        return torch.stack(history).detach()

    ours, theirs = both_ways(model, losses)
    assert theirs[0] - theirs[-1] > 0.05
    assert (ours - theirs).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("name", "trained"), [(GPT2, ["c_attn"]), (SMOLLM2, ["q_proj", "k_proj", "v_proj"])]
)
def test_decoders(device, name, trained):
    model = load(transformers.AutoModelForCausalLM, name, device)
    batch = tokens(name, device, "left")
    compare_logits(model, batch, batch["attention_mask"].bool())
    compare_text(model, batch)
    batch = tokens(name, device)
    compare_fine_tuning(model, batch | {"labels": labels_of(batch)}, trained, 2e-3)


def test_bert_with_a_padded_batch(device):
    name = "google-bert/bert-base-uncased"
    model, batch = load(transformers.AutoModelForMaskedLM, name, device), tokens(name, device)
    compare_logits(model, batch)
    compare_fine_tuning(model, batch | {"labels": labels_of(batch)}, ["attention.self"], 2e-3)


def test_vit(device):
    model = load(
        transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", device
    )
    batch = {
        "pixel_values": torch.randn(1, 3, 96, 96, device=device),
        "interpolate_pos_encoding": True,
    }
    compare_logits(model, batch)
    batch["labels"] = torch.tensor([7], device=device)
    compare_fine_tuning(model, batch, ["attention"], 2e-4)


def test_t5_and_its_learned_bias(device):
    name = "google-t5/t5-small"
    model = load(transformers.AutoModelForSeq2SeqLM, name, device)
    batch = tokens(name, device, texts=[f"translate English to German: {text}" for text in TEXTS])
    compare_text(model, batch)
    batch["labels"] = labels_of(tokens(name, device))
    compare_logits(model, batch)
    compare_fine_tuning(model, batch, ["relative_attention_bias"], 10)


GENERATE = """
import sys, torch, transformers, attnc.transformers
model = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], n_layer=2, attn_implementation="attnc").to(sys.argv[2])
model.lm_head = torch.nn.Linear(768, 500, device=sys.argv[2])  # Attention is what counts here.
prompt = torch.arange(20, device=sys.argv[2])[None]
model.generate(prompt, min_new_tokens=200, max_new_tokens=200, eos_token_id=0, pad_token_id=1)
print(attnc.stats()["compiles"], attnc.stats()["launches"])
"""


def test_generating_compiles_four_kernels_at_most_and_then_none(device, tmp_path):
    def run():
        environment = os.environ | {"ATTNC_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", GENERATE, GPT2, device]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return tuple(map(int, done.stdout.split()))

    compiles, launches = run()
    assert 0 < compiles <= 4 and launches == 400
    assert run() == (0, 400)
