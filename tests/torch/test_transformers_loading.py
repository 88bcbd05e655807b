"""Importing the adapter, and loading models that bypass parts of the attention interface."""

import runpy

import pytest
import torch
import transformers
from support import assert_close, launching
from transformers_support import (
    GROUPED,
    SIZES,
    compare_models,
    make_config,
    make_model_pair,
    make_padded_batch,
)

import attnc
import attnc.transformers


@pytest.mark.parametrize("version", ["4.56.2", "4.9.0", "3.99.0.dev0"])
def test_older_release_is_rejected(monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ImportError, match=f"4.57 or later, but {version} is installed"):
        runpy.run_path(attnc.transformers._version.__file__)


def test_model_with_its_own_attention_is_a_counted_fallback():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=32, n_layer=1, n_head=4)
    fallback_count = attnc.stats()["fallbacks"]
    model = transformers.AutoModel.from_config(config, attn_implementation="attnc")
    assert model.config._attn_implementation == "eager"
    assert attnc.stats()["fallbacks"] > fallback_count


@pytest.mark.parametrize("model_type", ["sam_vision_model", "sam_hq_vision_model"])
def test_vision_encoder_with_an_attention_class_table(device, model_type):
    sizes = {"image_size": 16, "patch_size": 4, "window_size": 2, "global_attn_indexes": [1]}
    config = make_config(model_type, **sizes, output_channels=8, mlp_dim=16)
    model, eager = make_model_pair(device, config, auto_class=transformers.AutoModel)
    assert any(type(model).__name__ in reason for reason in attnc.torch.fallbacks())
    pixels = torch.randn(2, 3, 16, 16, device=device)
    expected = eager(pixels).last_hidden_state
    assert_close(model(pixels).last_hidden_state, expected, 1e-4)
    with attnc.torch.enable(), launching(2):
        assert_close(model(pixels).last_hidden_state, expected, 1e-4)


def test_decoder_with_an_attention_class_table(device):
    vision_config = {name: x for name, x in SIZES.items() if name != "pad_token_id"}
    config = make_config("git", vision_config=vision_config | {"image_size": 8, "patch_size": 4})
    batch = make_padded_batch(device)
    batch["attention_mask"] = batch["attention_mask"].flip(-1)
    batch["pixel_values"] = torch.randn(2, 3, 8, 8, device=device)
    model, eager = make_model_pair(device, config)
    with launching(2):  # The vision encoder uses the interface.
        logits = model(**batch).logits
    assert_close(logits, eager(**batch).logits, 1e-4)


class ModelThatTestsMaskType(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].register_forward_pre_hook(self.mask_one_key, with_kwargs=True)

    @staticmethod
    def mask_one_key(module, arguments, keywords):
        mask = keywords["attention_mask"]
        if isinstance(mask, torch.Tensor):
            mask[:, :, 9:, 8] = -torch.inf


def test_model_that_tests_its_mask_type_gets_a_tensor(device, monkeypatch):
    monkeypatch.setattr(attnc.transformers._loading, "_tensor_mask_model_types", set())
    model, eager = (
        ModelThatTestsMaskType._from_config(
            make_config("llama", **GROUPED), attn_implementation=name
        ).to(device)
        for name in ("attnc", "eager")
    )
    eager.load_state_dict(model.state_dict())
    compare_models(model, eager, make_padded_batch(device))
