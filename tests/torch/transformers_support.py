"""Small random Transformers models, and the batches that their tests share."""

import copy
import inspect

import pytest
import torch
import transformers
from support import assert_close, launching

import attnc.transformers  # noqa: F401

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
DOCUMENT_LENGTHS = (7, 3, 9)
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")

requires_transformers_5 = pytest.mark.skipif(
    IS_TRANSFORMERS_4, reason="the model does not use the attention interface in 4.57"
)


def make_config(model_type, **options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **SIZES | options)


def make_model_pair(device, config, reference="eager", auto_class=None):
    """Returns a model that uses attnc, and one with the same weights that uses `reference`."""
    auto_class = auto_class or transformers.AutoModelForCausalLM
    model, reference_model = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name).to(device).eval()
        for name in ("attnc", reference)
    )
    reference_model.load_state_dict(model.state_dict())
    return model, reference_model


def make_padded_batch(device, length=19):
    mask = torch.ones(2, length, dtype=torch.long, device=device)
    mask[1, :6] = 0
    return {"input_ids": torch.randint(3, 50, mask.shape, device=device), "attention_mask": mask}


def make_packed_batch(device, lengths=DOCUMENT_LENGTHS):
    """Returns the tensors of `DataCollatorWithFlattening(return_flash_attn_kwargs=True)`."""
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    return {
        "input_ids": torch.randint(3, 50, (1, sum(lengths)), device=device),
        "position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None],
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets.clone(),
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def make_cache_argument(model, cache):
    """Later 5.x releases rename `past_key_values` to `cache`."""
    has_new_name = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if has_new_name else "past_key_values": cache}


def enable_checkpointing(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    model.train()


def run_documents_separately(model, input_ids, lengths=DOCUMENT_LENGTHS):
    """Returns the logits that a packed row must have."""

    def run_document(ids):
        decoder_inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, **decoder_inputs).logits

    return torch.cat([run_document(ids) for ids in input_ids.split(lengths, 1)], 1)


def assert_gradients_close(model, reference):
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        if expected.grad is not None:
            assert_close(parameter.grad, expected.grad, 1e-4, floor=1)


def compare_models(model, reference, batch, forward=None):
    """Compares the logits of the real tokens, and the gradient of every parameter."""
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    expected = reference(**batch).logits[is_real]
    d_logits = torch.randn_like(expected)
    expected.backward(d_logits)
    with launching():
        logits = (model if forward is None else forward)(**batch).logits[is_real]
        logits.backward(d_logits)
    assert_close(logits, expected, 1e-4)
    assert_gradients_close(model, reference)
