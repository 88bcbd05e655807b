"""Every keyword of the attention function is applied, or rejected by name."""

import logging
import types

import pytest
import torch
import transformers
from support import assert_close, launching, math_sdpa
from transformers_support import (
    DOCUMENT_LENGTHS,
    GROUPED,
    IS_TRANSFORMERS_4,
    compare_models,
    make_config,
    make_model_pair,
    make_packed_batch,
    make_padded_batch,
    run_documents_separately,
)

import attnc
from attnc.transformers import attention_forward

CAUSAL_LAYER = types.SimpleNamespace(is_causal=True)
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def make_llamas(device):
    return make_model_pair(device, make_config("llama", **GROUPED))


def run_layer(layer, q, k, v, mask=None, **keywords):
    with launching(1):
        return attention_forward(layer, q, k, v, mask, **keywords)[0].transpose(1, 2)


@pytest.mark.parametrize("use_cache", [None, False])
@pytest.mark.parametrize("boundaries", ["cu_seq_lens", "seq_idx", "position_ids"])
@torch.no_grad()
def test_each_form_of_document_boundaries(device, boundaries, use_cache):
    model, eager = make_llamas(device)
    batch = make_packed_batch(device)
    batch["seq_idx"] = (batch["position_ids"] == 0).cumsum(-1).int()
    batch = {name: x for name, x in batch.items() if name.startswith(("input_ids", boundaries))}
    with launching(2):
        logits = model(**batch, use_cache=use_cache).logits
    assert_close(logits, run_documents_separately(eager, batch["input_ids"]), 1e-4)


@torch.no_grad()
def test_cu_seq_lens_become_offsets(device, monkeypatch):
    calls = []

    def record_call(*arguments, **keywords):
        calls.append(keywords)
        return attnc.torch.attention(*arguments, **keywords)

    monkeypatch.setattr(attnc.transformers._attention, "attention", record_call)
    make_llamas(device)[0](**make_packed_batch(device))
    assert [call["q_offsets"].tolist() for call in calls] == [[0, 7, 10, 19]] * 2
    assert all(call["mask"] is None and "keep" not in call for call in calls)


@torch.no_grad()
def test_documents_in_two_rows(device):
    model, eager = make_llamas(device)
    lengths = (4, 0, 6, 1, 9)
    batch = make_packed_batch(device, lengths)
    expected = run_documents_separately(eager, batch["input_ids"], [n for n in lengths if n])
    batch |= {name: batch[name].view(2, 10) for name in ("input_ids", "position_ids")}
    assert_close(model(**batch).logits, expected.view(2, 10, -1), 1e-4)


@pytest.mark.parametrize("has_mask", [False, True])
@torch.no_grad()
def test_documents_followed_by_padding(device, has_mask):
    model, eager = make_llamas(device)
    batch = make_packed_batch(device)
    expected = run_documents_separately(eager, batch["input_ids"])
    for name in "input_ids", "position_ids":
        batch[name] = torch.nn.functional.pad(batch[name], (0, 5))
    if has_mask:
        batch["attention_mask"] = batch["input_ids"] != 0
    logits = model(**batch).logits
    assert logits.isfinite().all()
    assert_close(logits[:, : sum(DOCUMENT_LENGTHS)], expected, 1e-4)


@torch.no_grad()
def test_chunks_restart_in_each_document(device):
    config = make_config("llama4_text", **GROUPED, **EXPERTS, attention_chunk_size=4)
    model, eager = make_model_pair(device, config)
    batch = make_packed_batch(device)
    assert_close(model(**batch).logits, run_documents_separately(eager, batch["input_ids"]), 1e-4)


def test_invalid_document_boundaries(device, make):
    q, k, v = make(*[(2, 2, 6, 8)] * 3)
    offsets = torch.tensor([0, 4, 9], device=device)
    with pytest.raises(attnc.InputError, match="cu_seq_lens_q ends at 9, but the layer has 12"):
        attention_forward(CAUSAL_LAYER, q, k, v, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    with pytest.raises(attnc.InputError, match="only one of cu_seq_lens_q and cu_seq_lens_k"):
        attention_forward(CAUSAL_LAYER, q, k, v, None, cu_seq_lens_q=offsets)
    with pytest.raises(attnc.InputError, match=r"seq_idx has shape \(3,\); expected \(2, 6\)"):
        attention_forward(CAUSAL_LAYER, q, k, v, None, seq_idx=offsets)


@pytest.mark.parametrize(
    ("name", "group_count"), [("indices", None), ("indices", 2), ("block_indices", 2)]
)
def test_selected_keys(device, make, name, group_count):
    q, k, v = make((2, 4, 5, 8), (2, 2, 11, 8), (2, 2, 11, 8))
    block_size = 3 if name == "block_indices" else 1
    # With repeated indices, -1 and indices past the last key.
    indices = torch.randint(-1, 13 // block_size + 1, (2, group_count or 1, 5, 4), device=device)
    indices[..., 0] = 0
    key_blocks = torch.arange(11, device=device) // block_size
    is_selected = (indices[..., None] == key_blocks).any(-2)
    is_selected = is_selected.repeat_interleave(4 // indices.shape[1], 1)
    bias = torch.randn(2, 1, 5, 11, device=device)
    layer = types.SimpleNamespace(indexer=types.SimpleNamespace(block_size=block_size))
    out = run_layer(layer, q, k, v, bias, **{name: indices if group_count else indices[:, 0].int()})
    assert_close(out, math_sdpa(q, k, v, bias.where(is_selected, -torch.inf), enable_gqa=True))


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_attention_models(device, model_type):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    sizes |= {"v_head_dim": 8, "num_key_value_heads": 4, "n_routed_experts": 8}
    sizes |= {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 16, "num_hidden_layers": 1}
    models = make_model_pair(device, make_config(model_type, **sizes))
    compare_models(*models, make_padded_batch(device))


def test_sliding_window_without_a_mask(device, make):
    q, k, v = make(*[(1, 2, 9, 8)] * 3)
    is_visible = torch.ones(9, 9, dtype=torch.bool, device=device).tril().triu(-2)
    expected = math_sdpa(q, k, v, is_visible)
    assert_close(run_layer(CAUSAL_LAYER, q, k, v, sliding_window=3), expected)
    assert_close(run_layer(CAUSAL_LAYER, q[:, :, -1:], k, v, sliding_window=3), expected[:, :, -1:])


def test_head_mask(device, make):
    q, k, v = make(*[(2, 3, 5, 8)] * 3)
    head_mask = torch.tensor([1.0, 0.0, 0.5], device=device)
    expected = math_sdpa(q, k, v, is_causal=True) * head_mask[:, None, None]
    for shape in (3,), (1, 3, 1, 1):
        assert_close(run_layer(CAUSAL_LAYER, q, k, v, head_mask=head_mask.view(shape)), expected)


@pytest.mark.skipif(not IS_TRANSFORMERS_4, reason="5.0 removed head_mask")
def test_head_mask_in_place_of_the_attention_mask(device):
    config = make_config("vit", image_size=8, patch_size=4)
    model, eager = make_model_pair(device, config, auto_class=transformers.AutoModel)
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8, device=device)}
    inputs["head_mask"] = torch.tensor([1.0, 0.0, 0.5, 1.0], device=device)
    assert_close(model(**inputs).last_hidden_state, eager(**inputs).last_hidden_state, 1e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 5} | EXPERTS),
        ("llama4_text", {"attention_chunk_size": 6} | EXPERTS),
    ],
)
def test_output_attentions_is_a_counted_fallback(device, model_type, options):
    model, eager = make_model_pair(device, make_config(model_type, **GROUPED, **options))
    batch = make_padded_batch(device)
    is_real = batch["attention_mask"].bool()
    fallback_count = attnc.stats()["fallbacks"]
    actual, expected = (x(**batch, output_attentions=True) for x in (model, eager))
    assert attnc.stats()["fallbacks"] == fallback_count + 2
    assert any("output_attentions" in reason for reason in attnc.torch.fallbacks())
    assert_close(actual.logits[is_real], expected.logits[is_real], 1e-4)
    assert len(actual.attentions) == 2
    for pair in zip(actual.attentions, expected.attentions, strict=True):
        assert_close(*(weights.transpose(1, 2)[is_real] for weights in pair), 1e-4)


@pytest.mark.parametrize("use_cache", [None, False])
def test_output_attentions_with_documents(device, use_cache):
    model, eager = make_llamas(device)
    batch = make_packed_batch(device)
    output = model(**batch, use_cache=use_cache, output_attentions=True)
    assert_close(output.logits, run_documents_separately(eager, batch["input_ids"]), 1e-4)
    assert not output.attentions[0][:, :, 7:, :7].any()


class LayerWithNewKeyword(torch.nn.Module):
    def forward(self, q, **keywords):
        return attention_forward(self, q, q, q, None, temperature=keywords.pop("value"), **keywords)


def test_unknown_keyword_of_a_layer_is_rejected(make):
    (q,) = make((1, 2, 5, 8))
    with pytest.raises(attnc.UnsupportedError, match=r"LayerWithNewKeyword .* temperature"):
        LayerWithNewKeyword()(q, value=2.0)
    with pytest.raises(attnc.UnsupportedError, match="keyword page_ids"):
        attention_forward(CAUSAL_LAYER, q, q, q, None, page_ids=q)
    with pytest.raises(attnc.UnsupportedError, match="block_indices"):
        attention_forward(CAUSAL_LAYER, q, q, q, None, block_indices=q.long())
    with launching(1):
        LayerWithNewKeyword()(q, value=None)


def test_keyword_that_only_another_implementation_reads_is_rejected(device, monkeypatch):
    def attend_with_alibi(module, query, key, value, attention_mask, alibi_slopes=None, **keywords):
        raise AssertionError("only the signature is used")

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "alibi", attend_with_alibi)
    with pytest.raises(attnc.UnsupportedError, match=r"LlamaAttention .* alibi_slopes"):
        make_llamas(device)[0](**make_padded_batch(device), alibi_slopes=torch.ones(4))


def test_keyword_that_a_model_only_forwards_is_logged_once(device, caplog):
    batch = make_padded_batch(device) | {"row_number": torch.arange(2)}
    with caplog.at_level(logging.WARNING, "attnc"):
        compare_models(*make_llamas(device), batch)
    assert sum("row_number" in message for message in caplog.messages) == 1
