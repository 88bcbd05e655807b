"""Packed documents in models that do not pass the boundaries straight to their text layers."""

import pytest
import torch
import transformers
from support import assert_close
from transformers_support import (
    GROUPED,
    SIZES,
    make_cache_argument,
    make_config,
    make_model_pair,
    make_packed_batch,
    requires_transformers_5,
    run_documents_separately,
)

LLAMA4_OPTIONS = GROUPED | {"attention_chunk_size": 4, "num_local_experts": 2}


def make_position_batch(device):
    batch = make_packed_batch(device)
    return {name: batch[name] for name in ("input_ids", "position_ids")}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("olmo3", GROUPED | {"sliding_window": 4}),
        ("llama4_text", LLAMA4_OPTIONS),
        pytest.param("doge", {}, marks=requires_transformers_5),  # It reads its mask.
    ],
)
@torch.no_grad()
def test_layers_that_do_not_receive_position_ids(device, model_type, options):
    model, eager = make_model_pair(device, make_config(model_type, **options))
    batch = make_position_batch(device)
    assert_close(model(**batch).logits, run_documents_separately(eager, batch["input_ids"]), 1e-4)


@pytest.mark.parametrize("is_dense", [False, True])
@torch.no_grad()
def test_compiled_prefill_into_a_static_cache(device, is_dense):
    config = make_config("olmo3", **GROUPED, num_hidden_layers=1, layer_types=["full_attention"])
    model, eager = make_model_pair(device, config)

    def materialize_mask(layer, arguments, keywords):
        return arguments, keywords | {"attention_mask": keywords["attention_mask"][...]}

    if is_dense:
        model.model.layers[0].register_forward_pre_hook(materialize_mask, with_kwargs=True)
    batch = make_position_batch(device)
    cache = transformers.StaticCache(config=model.config, max_cache_len=24)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    logits = compiled(**batch, **make_cache_argument(model, cache)).logits
    assert_close(logits, run_documents_separately(eager, batch["input_ids"]), 1e-4)


@pytest.mark.parametrize("positions", [[1, 2, 3, 1, 2, 3], [0, 0, 1, 2, 3, 4], [0, 1, 2, 7, 8, 9]])
@torch.no_grad()
def test_cache_does_not_change_the_documents(device, positions):
    model, sdpa = make_model_pair(device, make_config("llama", **GROUPED), "sdpa")
    batch = {"input_ids": torch.randint(3, 50, (2, 6), device=device)}
    batch["position_ids"] = torch.tensor([positions], device=device)
    assert_close(model(**batch).logits, sdpa(**batch, use_cache=False).logits, 1e-4)


@torch.no_grad()
def test_compiled_continuation_keeps_its_chunks(device):
    config = make_config("llama4_text", **LLAMA4_OPTIONS, num_hidden_layers=1)
    model, eager = make_model_pair(device, config)
    input_ids = torch.randint(3, 50, (1, 9), device=device)
    cache = make_cache_argument(model, transformers.StaticCache(config=config, max_cache_len=16))
    model(input_ids[:, :3], **cache)
    logits = torch.compile(model, fullgraph=True, backend="eager")(input_ids[:, 3:], **cache).logits
    assert_close(logits, eager(input_ids).logits[:, 3:], 1e-4)


@torch.no_grad()
def test_attention_mask_selects_the_document_to_continue(device):
    model, eager = make_model_pair(device, make_config("llama", **GROUPED))
    batch = make_position_batch(device)
    cache = make_cache_argument(model, transformers.DynamicCache(config=model.config))
    model(**{name: x[:, :-2] for name, x in batch.items()}, **cache)
    mask = torch.arange(19, device=device)[None] >= 10
    output = model(**{name: x[:, -2:] for name, x in batch.items()}, attention_mask=mask, **cache)
    assert_close(output.logits, eager(batch["input_ids"][:, 10:]).logits[:, -2:], 1e-4)


@torch.no_grad()
def test_multimodal_positions_do_not_define_documents(device):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = make_config("qwen3_vl_text", **GROUPED, rope_scaling=rope)
    model, sdpa = make_model_pair(device, config, "sdpa", transformers.AutoModel)
    positions = torch.tensor([0, 1, 2, 2, 2, 2, 4, 5], device=device).expand(3, 1, -1)
    batch = {"input_ids": torch.randint(3, 50, (1, 8), device=device), "position_ids": positions}
    assert_close(model(**batch)[0], sdpa(**batch)[0], 1e-4)


@requires_transformers_5
@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_modernbert_positions(device, is_compiled):
    config = make_config("modernbert", local_attention=4, cls_token_id=1, sep_token_id=2)
    model, eager = make_model_pair(device, config, auto_class=transformers.AutoModelForMaskedLM)
    if is_compiled:
        model = torch.compile(model, fullgraph=True, backend="eager")
    batch = make_position_batch(device)
    assert_close(model(**batch).logits, run_documents_separately(eager, batch["input_ids"]), 1e-4)
    batch["position_ids"] = batch["position_ids"].flip(-1)  # These do not define documents.
    assert_close(model(**batch).logits, eager(**batch).logits, 1e-4)


@pytest.mark.parametrize("boundaries", ["cu_seq_lens", "seq_idx"])
@pytest.mark.parametrize("lengths", [(3, 9), (1, 4)])  # The vision layers have 5 tokens too.
@torch.no_grad()
def test_text_boundaries_do_not_apply_to_vision_layers(device, boundaries, lengths):
    sizes = {name: value for name, value in SIZES.items() if name != "vocab_size"}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=make_config("llama", **GROUPED),
        image_token_index=2,
        image_seq_length=4,
    )
    auto_class = transformers.AutoModelForImageTextToText
    model, sdpa = make_model_pair(device, config, "sdpa", auto_class)
    batch = make_packed_batch(device, lengths)
    batch["input_ids"][:, -4:] = 2
    batch["seq_idx"] = (batch["position_ids"] == 0).cumsum(-1).int()
    batch["pixel_values"] = torch.randn(1, 3, 8, 8, device=device)
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "pixel_values")}
    keywords = {name: x for name, x in batch.items() if name.startswith(boundaries)}
    assert_close(model(**inputs, **keywords).logits, sdpa(**inputs, use_cache=False).logits, 1e-4)
