"""Small random models, for each kind of mask and score, against their eager attention."""

import itertools

import pytest
import torch
import transformers
from support import assert_close, launching
from torch._subclasses import FakeTensorMode
from transformers import masking_utils
from transformers_support import (
    GROUPED,
    compare_models,
    enable_checkpointing,
    make_cache_argument,
    make_config,
    make_model_pair,
    make_packed_batch,
    make_padded_batch,
    requires_transformers_5,
)

DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED
    | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED
    | {"attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 32},
}


def make_decoders(device, model_type, **options):
    return make_model_pair(device, make_config(model_type, **DECODERS[model_type], **options))


@pytest.fixture
def no_dense_masks(monkeypatch):
    """The eager model is not affected: it takes the function from the registry."""
    monkeypatch.delattr(masking_utils, "eager_mask")


@pytest.mark.parametrize("model_type", DECODERS)
def test_training_with_padding(device, no_dense_masks, model_type):
    compare_models(*make_decoders(device, model_type), make_padded_batch(device))


# In some releases, `generate` itself fails for Llama 4 with a static cache.
@pytest.mark.parametrize(
    ("model_type", "cache"),
    [*itertools.product(["gemma2", "gpt_oss"], ["dynamic", "static"]), ("llama4_text", "dynamic")],
)
def test_generation(device, model_type, cache):
    model, eager = make_decoders(device, model_type)
    options = make_padded_batch(device) | {"cache_implementation": cache, "disable_compile": True}
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with launching(8):
        logits = model.generate(**options, min_new_tokens=4).logits
    expected = eager.generate(**options, min_new_tokens=4).logits
    assert_close(torch.stack(logits), torch.stack(expected), 1e-4)


def test_generate_compiles_a_chunked_prefill(device):
    model, eager = make_decoders(device, "llama", num_hidden_layers=1)
    options = make_padded_batch(device) | {"cache_implementation": "static"}
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "prefill_chunk_size": 10}
    layer_calls = []
    eager.model.layers[0].register_forward_hook(lambda *arguments: layer_calls.append(arguments))
    expected = eager.generate(**options, disable_compile=True)
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
    config._compile_all_devices = True  # As on a GPU.
    torch.compiler.reset()
    with launching(len(layer_calls)):
        assert torch.equal(model.generate(**options, compile_config=config), expected)


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "llama4_text"])
@torch.no_grad()
def test_prefill_in_two_calls(device, no_dense_masks, model_type, cache_kind):
    model, eager = make_decoders(device, model_type)
    ids = make_padded_batch(device)["input_ids"]
    if cache_kind == "static":
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    else:
        cache = transformers.DynamicCache(config=model.config)
    with launching(4):
        logits = [model(x, **make_cache_argument(model, cache)).logits for x in ids.split(10, 1)]
    assert_close(torch.cat(logits, 1), eager(ids).logits, 1e-4)


@requires_transformers_5
def test_encoder_with_a_window_on_both_sides(device, no_dense_masks):
    token_ids = {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    config = make_config("modernbert", local_attention=6, **token_ids)
    models = make_model_pair(device, config, auto_class=transformers.AutoModelForMaskedLM)
    compare_models(*models, make_padded_batch(device))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("buffers", ["attention_mask", "position_ids", "cu_seq_lens"])
def test_checkpointing_with_reused_buffers(device, no_dense_masks, buffers, reentrant):
    model, _ = make_decoders(device, "mistral")
    enable_checkpointing(model, reentrant)
    batch = make_padded_batch(device) if buffers == "attention_mask" else make_packed_batch(device)
    batch = {name: x for name, x in batch.items() if name.startswith(("input_ids", buffers))}
    if buffers == "attention_mask":
        batch[buffers] = batch[buffers].bool()  # Transformers then makes no copy.

    def compute_gradient(overwrites_buffers):
        model.zero_grad()
        loss = model(**batch).logits[:, 6:].square().mean()
        for name, buffer in batch.items():
            if overwrites_buffers and name != "input_ids":
                buffer.fill_(1)
        loss.backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    expected = compute_gradient(overwrites_buffers=False)
    assert_close(compute_gradient(overwrites_buffers=True), expected)


@pytest.mark.parametrize("layout", ["padding", "packing"])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_fake_tensors(device, no_dense_masks, model_type, layout):
    model, _ = make_decoders(device, model_type)
    batch = make_padded_batch(device) if layout == "padding" else make_packed_batch(device)
    with launching(0), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        inputs = {name: mode.from_tensor(x) for name, x in batch.items() if torch.is_tensor(x)}
        logits = model(**inputs).logits
    assert logits.shape == (*batch["input_ids"].shape, 50)


def test_export_with_a_dynamic_length(device, no_dense_masks):
    model, eager = make_decoders(device, "mistral", num_hidden_layers=1)
    batch = make_padded_batch(device)
    example = {name: tensor[:, -15:].clone() for name, tensor in batch.items()}
    sizes = {name: {1: torch.export.Dim.DYNAMIC} for name in batch} | {"use_cache": None}
    program = torch.export.export(model, (), example | {"use_cache": False}, dynamic_shapes=sizes)
    compare_models(model, eager, batch | {"use_cache": False}, program.module())


def write_mask(mask):
    mask[:, :, 9:, 8] = -torch.inf
    return mask


def write_mask_through_view(mask):
    mask[:, :, 9:].select(-1, 8).fill_(-torch.inf)
    return mask


def compute_new_mask(mask):
    bias = torch.arange(mask.size(-1), device=mask.device).to(mask.dtype) / 9
    return torch.cat([(bias + mask)[:1], torch.where(mask == 0, 0.0, mask * 0.5).clamp(max=0)[1:]])


@pytest.mark.parametrize(
    ("modify_mask", "mode"),
    [
        (write_mask, "uncompiled"),
        (write_mask_through_view, "uncompiled"),
        (compute_new_mask, "uncompiled"),
        (write_mask_through_view, "compiled"),
        (compute_new_mask, "compiled_checkpoint"),
    ],
)
def test_layer_that_uses_its_mask_gets_the_eager_one(device, modify_mask, mode):
    def replace_mask(module, arguments, keywords):
        return arguments, keywords | {"attention_mask": modify_mask(keywords["attention_mask"])}

    model, eager = make_decoders(
        device, "llama", num_hidden_layers=2 if mode == "uncompiled" else 1
    )
    for each in model, eager:
        each.model.layers[-1].self_attn.register_forward_pre_hook(replace_mask, with_kwargs=True)
    if mode == "compiled_checkpoint":
        enable_checkpointing(model)
    torch.compiler.reset()
    forward = torch.compile(
        model, backend="aot_eager", fullgraph=True, disable=mode == "uncompiled"
    )
    # With `kernels` installed, Transformers' layers set a global.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        compare_models(model, eager, make_padded_batch(device) | {"use_cache": False}, forward)


def test_dense_mask_from_the_caller(device):
    model, eager = make_decoders(device, "llama")
    batch = make_padded_batch(device) | {"attention_mask": torch.randn(2, 1, 19, 19, device=device)}
    with torch.no_grad(), launching(2):
        assert_close(model(**batch).logits, eager(**batch).logits, 1e-4)
