"""attnc against "sdpa" over models, caches, compilation, padding, packing and checkpointing.

Every uncompiled case runs by default, with enough compiled ones to pair each model and each feature
with both kinds of compilation. `--full-matrix` runs them all.
"""

import itertools

import pytest
import torch
import transformers
from support import assert_close, launching
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers_support import (
    GROUPED,
    IS_TRANSFORMERS_4,
    SIZES,
    assert_gradients_close,
    enable_checkpointing,
    make_cache_argument,
    make_config,
    make_model_pair,
    make_packed_batch,
    make_padded_batch,
    run_documents_separately,
)

COMPILATIONS = ("uncompiled", "whole_model", "per_layer")
CACHES = ("dynamic", "static")
DECODERS = ("decoder", "window")
DEFAULT_COMPILED_CASES = {
    "training": {
        ("decoder", "whole_model", "packing", "checkpointing"),
        ("window", "per_layer", "padding", "checkpointing"),
        ("encoder", "per_layer", "packing", "plain"),
        ("encoder", "whole_model", "padding", "plain"),
        ("encoder_decoder", "per_layer", "padding", "plain"),
    },
    "generation": {
        ("decoder", "per_layer", "static"),
        ("window", "whole_model", "static"),
        ("window", "per_layer", "dynamic"),
        ("encoder_decoder", "whole_model", "static"),
    },
    "packed_prefill": {("decoder", "whole_model", "dynamic"), ("window", "per_layer", "static")},
}
AXES = {
    "training": (
        (*DECODERS, "encoder", "encoder_decoder"),
        COMPILATIONS,
        ("padding", "packing"),
        ("plain", "checkpointing"),
    ),
    "generation": ((*DECODERS, "encoder_decoder"), COMPILATIONS, CACHES),
    "packed_prefill": (DECODERS, COMPILATIONS, CACHES),
}
NEW_TOKEN_COUNT = 4


def pytest_generate_tests(metafunc):
    name = metafunc.function.__name__.removeprefix("test_")
    cases = [
        case
        for case in itertools.product(*AXES[name])
        if metafunc.config.option.full_matrix
        or "uncompiled" in case
        or case in DEFAULT_COMPILED_CASES[name]
    ]
    metafunc.parametrize("case", cases, ids="-".join)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    # Past the recompilation limit, a frame would run uncompiled and hide its failures.
    settings = {"fail_on_recompile_limit_hit": True, "recompile_limit": 16}
    # Transformers' layers set a global if `kernels` is installed, which a checkpoint would reject.
    settings["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
    with torch._dynamo.config.patch(settings):
        yield


def make_models(device, kind, compilation, is_packed=False):
    """Returns the attnc model, the "sdpa" model, and the attention calls in one forward."""
    # A second layer adds nothing to a whole-model graph but compilation time.
    layer_count = 1 if compilation == "whole_model" else 2
    sizes = {"num_hidden_layers": layer_count}
    auto_class, call_count = transformers.AutoModelForCausalLM, layer_count
    if kind == "decoder":
        config = make_config("llama", **sizes, **GROUPED)
    elif kind == "window":
        config = make_config("mistral", **sizes, **GROUPED, sliding_window=5)
    elif kind == "encoder":
        # BERT uses the attention interface from 5.0 on.
        sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        if IS_TRANSFORMERS_4:
            config = make_config("esm", **sizes, position_embedding_type="rotary")
        else:
            config = make_config("bert", **sizes)
        auto_class = transformers.AutoModelForMaskedLM
    else:
        config = make_encoder_decoder_config(layer_count, is_packed)
        auto_class, call_count = transformers.AutoModelForSeq2SeqLM, 3 * layer_count
    reference = "eager" if config.model_type == "t5gemma" else "sdpa"  # It has no "sdpa" in 5.27.
    return *make_model_pair(device, config, reference, auto_class), call_count


def make_encoder_decoder_config(layer_count, is_packed):
    if is_packed:  # BART's positions cannot restart.
        half = SIZES | GROUPED | {"num_hidden_layers": layer_count, "sliding_window": 64}
        half |= {"attn_logit_softcapping": None, "query_pre_attn_scalar": 8}
        return transformers.T5GemmaConfig(
            encoder=half, decoder=dict(half), vocab_size=50, initializer_range=0.3
        )
    sizes = {"layers": layer_count, "attention_heads": 4, "ffn_dim": 32}
    sizes = {f"{half}_{name}": x for half in ("encoder", "decoder") for name, x in sizes.items()}
    return transformers.BartConfig(
        vocab_size=50, d_model=32, init_std=0.3, dropout=0.0, forced_eos_token_id=None, **sizes
    )


def compile_model(model, compilation, backend):
    """Compiles in place. Returns a list that receives the attnc nodes of the compiled graphs."""
    nodes = []

    def record_nodes(graph_module, inputs):
        assert all(
            type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if torch.is_tensor(x)
        )
        for module in graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                nodes.extend(x for x in module.graph.nodes if str(x.target).startswith("attnc."))
        return torch._dynamo.lookup_backend(backend)(graph_module, inputs)

    if compilation == "whole_model":
        model.forward = torch.compile(model.forward, backend=record_nodes, fullgraph=True)
    elif compilation == "per_layer":
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = torch.compile(layer.forward, backend=record_nodes, fullgraph=True)
    return nodes


def test_training(device, case):
    kind, compilation, layout, checkpointing = case
    is_packed = layout == "packing"
    model, reference, call_count = make_models(device, kind, compilation, is_packed)
    if is_packed:
        batch = make_packed_batch(device)
        is_real = torch.ones_like(batch["input_ids"], dtype=torch.bool)
        if kind == "encoder_decoder":
            batch["decoder_input_ids"] = batch["input_ids"]
            batch["decoder_position_ids"] = batch["position_ids"]
        expected = run_documents_separately(reference, batch["input_ids"])[is_real]
    else:
        batch = make_padded_batch(device)
        is_real = batch["attention_mask"].bool()
        if kind == "encoder_decoder":
            target = make_padded_batch(device, length=11)
            batch |= {f"decoder_{name}": tensor for name, tensor in target.items()}
            is_real = target["attention_mask"].bool()
        expected = reference(**batch).logits[is_real]
    d_logits = torch.randn_like(expected)
    expected.backward(d_logits)

    model.train()
    if checkpointing == "checkpointing":
        enable_checkpointing(model)
        if kind != "encoder":  # Transformers would log that it sets this, which breaks a graph.
            batch["use_cache"] = False
    nodes = compile_model(model, compilation, "aot_eager")
    with launching(call_count):
        logits = model(**batch).logits[is_real]
    with launching(call_count * (2 if checkpointing == "checkpointing" else 1)):
        logits.backward(d_logits)

    assert bool(nodes) == (compilation != "uncompiled")
    assert_close(logits, expected, 1e-4)
    assert_gradients_close(model, reference)


def test_generation(device, case):
    kind, compilation, cache = case
    model, reference, call_count = make_models(device, kind, compilation)
    options = make_padded_batch(device) | {"cache_implementation": cache, "disable_compile": True}
    options |= {"max_new_tokens": NEW_TOKEN_COUNT, "min_new_tokens": NEW_TOKEN_COUNT}
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected = reference.generate(**options)

    nodes = compile_model(model, compilation, "eager")
    encoder_call_count = call_count // 3 if kind == "encoder_decoder" else 0
    with launching(encoder_call_count + NEW_TOKEN_COUNT * (call_count - encoder_call_count)):
        actual = model.generate(**options)

    assert bool(nodes) == (compilation != "uncompiled")
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)


@torch.no_grad()
def test_packed_prefill(device, case):
    kind, compilation, cache_kind = case
    model, reference, call_count = make_models(device, kind, compilation)
    batch = make_packed_batch(device)
    expected = run_documents_separately(reference, batch["input_ids"])

    if cache_kind == "static":
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    else:
        cache = transformers.DynamicCache(config=model.config)
    batch |= make_cache_argument(model, cache)
    nodes = compile_model(model, compilation, "eager")
    with launching(call_count):
        logits = model(**batch).logits

    assert bool(nodes) == (compilation != "uncompiled")
    assert_close(logits, expected, 1e-4)
