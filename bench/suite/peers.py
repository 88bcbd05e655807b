"""The baselines, each in its fastest configuration: masks and layouts are built before timing."""

import functools
import importlib
from dataclasses import replace
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from suite.onnx_peers import OPERATORS, prepare_onnx_runtime
from suite.problem import SOFTCAP, Call, Prepare, Problem, Tensor, make_autograd_call
from suite.rows import Row


def prepare_sdpa(backend: Any, problem: Problem, direction: str) -> Call:
    """If `backend` is None, torch selects one, and the call has no `sdpa_kernel` overhead."""
    row = problem.row
    if row.variant == "softcap":
        raise NotImplementedError("has no softcap")
    attend = functools.partial(
        scaled_dot_product_attention,
        attn_mask=problem.additive_mask if row.needs_dense_mask else None,
        dropout_p=row.dropout,
        is_causal=row.causal and not row.needs_dense_mask,
        enable_gqa=row.kv_heads != row.heads,
    )

    def attend_with_backend(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(*inputs)

    return make_autograd_call(
        attend if backend is None else attend_with_backend, problem, direction
    )


def prepare_unfused(problem: Problem, direction: str) -> Call:
    """Unlike the math back end, it does not upcast 16-bit inputs."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ((q * problem.row.dim**-0.5) @ k.mT).softmax(-1) @ v

    return make_autograd_call(attend, problem, direction)


def prepare_flex(problem: Problem, direction: str) -> Call:
    row = problem.row
    if row.dropout or (direction == "backward" and problem.device == "cpu"):
        raise NotImplementedError("has no dropout, and no backward on the CPU")
    import torch._functorch.config
    import torch._inductor.compile_fx  # Excludes this import from the compile time.
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._functorch.config.donated_buffer = False  # Or a backward could run only once.
    options: dict[str, Any] = {"enable_gqa": row.kv_heads != row.heads}
    # FlexAttention counts a function's parameters, and would count a method's `self`.
    if row.variant in ("softcap", "alibi") or row.has_learned_bias:
        options["score_mod"] = lambda s, b, h, i, j: problem.score(s, b, h, i, j)
    if problem.has_mask:
        sizes = row.batch if row.variant == "padding" else None, None, row.q_len, row.kv_len
        options["block_mask"] = create_block_mask(
            lambda b, h, i, j: problem.mask_mod(b, h, i, j), *sizes, device=problem.device
        )
    compiled = torch.compile(flex_attention, dynamic=False)
    return make_autograd_call(functools.partial(compiled, **options), problem, direction)


def prepare_flash_attention(module: str, problem: Problem, direction: str) -> Call:
    row = problem.row
    function = importlib.import_module(module).flash_attn_func
    if row.variant not in (None, "softcap") or row.dropout:
        raise NotImplementedError("takes no mask, and has no dropout")
    options: dict[str, Any] = {"softcap": SOFTCAP} if row.variant else {}
    if row.window is not None:
        options["window_size"] = row.window, 0

    def attend(*inputs: Tensor) -> Tensor:
        result = function(*(x.transpose(1, 2) for x in inputs), causal=row.causal, **options)
        return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)

    return make_autograd_call(attend, problem, direction)


def prepare_packed_gqa(prepare: Prepare, problem: Problem, direction: str) -> Call:
    """GQA packing for decoding: passes a group's heads as queries, so K and V are read once."""
    row = problem.row
    packed = replace(row, heads=row.kv_heads, q_len=row.heads // row.kv_heads)
    q = problem.q.reshape(row.batch, packed.heads, packed.q_len, row.dim)
    call = prepare(problem.with_values(row=packed, q=q), direction)
    return lambda: call().reshape(problem.q.shape)


def peers_of(row: Row, device: str, direction: str) -> dict[str, Prepare]:
    partial = functools.partial
    math = partial(prepare_sdpa, SDPBackend.MATH)
    if direction == "jvp":  # No fused baseline has a forward mode.
        return {"math": math, "unfused": prepare_unfused}

    baselines: dict[str, Prepare] = {}
    if device == "cuda":
        baselines["cudnn"] = partial(prepare_sdpa, SDPBackend.CUDNN_ATTENTION)
        baselines["flash"] = partial(prepare_sdpa, SDPBackend.FLASH_ATTENTION)
        baselines["efficient"] = partial(prepare_sdpa, SDPBackend.EFFICIENT_ATTENTION)
    if device == "cpu" and (row.dropout or (row.has_learned_bias and direction == "backward")):
        baselines["math"] = math  # torch's own choice, named so that it counts as unfused.
    elif device == "cpu" or row.with_host_time:
        baselines["sdpa"] = partial(prepare_sdpa, None)
    if device == "cpu" and direction == "forward":
        baselines |= {name: partial(prepare_onnx_runtime, name) for name in OPERATORS}
    if row.is_decoding and row.kv_heads != row.heads:
        baselines |= {
            f"{name}-folded": partial(prepare_packed_gqa, baselines[name]) for name in baselines
        }
    if device == "cuda":
        baselines["fa3"] = partial(prepare_flash_attention, "flash_attn_interface")
        baselines["fa4"] = partial(prepare_flash_attention, "flash_attn.cute")
    return baselines | {"flex": prepare_flex}
