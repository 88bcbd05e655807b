"""FlexAttention's interface, compiled by attnc."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc import InputError, UnsupportedError
from attnc.torch._attention import attention, autocast, constant
from attnc.torch._flex._tracer import Tracer


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    mask_mod: Callable[..., Any] | None = None,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with no need of `torch.compile`.

    `mask_mod` takes the place of a `block_mask`, which attnc does not need. If both are given, a
    key must pass both. `kernel_options` are Triton's, and are ignored.
    """
    if torch.jit.is_tracing():
        raise UnsupportedError("torch.jit.trace of flex_attention is unsupported. Use torch.export")
    q, k, v = query, key, value
    shapes = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    if any(len(shape) != 4 for shape in shapes):
        raise InputError(f"q, k and v have shapes {shapes}, but must have 4 dims")
    if not enable_gqa and q.shape[1] != k.shape[1]:
        raise InputError(f"q has {q.shape[1]} heads and k has {k.shape[1]}; set enable_gqa")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("return_aux asks for max_scores, but attnc gives only lse")

    q, k, v, _ = autocast(q, k, v, None)
    dtype, score_dtype = q.dtype, torch.promote_types(q.dtype, torch.float32)
    sizes = dict(zip("bhij", (*q.shape[:3], k.shape[2]), strict=True))
    tracer = Tracer(
        q.device, score_dtype, sizes, supports_float64=_has_float64_kernels(q), passes_numbers=True
    )
    masks = [] if block_mask is None else _get_mask_mods(block_mask, q, k)
    masks += [] if mask_mod is None else [mask_mod]
    if score_mod is not None:
        tracer.trace_score_mod(score_mod)
    if masks:
        tracer.trace_mask_mods(masks)

    # An expression has one floating type, so float64 operations in it need a float64 kernel.
    is_widened = tracer.compute_dtype != score_dtype and k.dtype == v.dtype == dtype
    if is_widened:
        q, k, v = q.double(), k.double(), v.double()
    if k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    returns_lse = return_lse or (return_aux is not None and return_aux.lse)
    results = attention(q, k, v, return_lse=returns_lse, scale=scale, **tracer.build_keywords())
    out, lse = results if returns_lse else (results, None)
    if is_widened:
        out, lse = out.to(dtype), lse if lse is None else lse.to(score_dtype)
    if return_aux is not None:
        return out, torch.nn.attention.flex_attention.AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _has_float64_kernels(q: Tensor) -> bool:
    return bool(q.device.type != "cuda" or q.dtype == torch.float64)


def _get_mask_mods(block_mask: Any, q: Tensor, k: Tensor) -> list[Callable[..., Any]]:
    """A key must lie in a listed block, and pass the mask's own function."""
    scores = (*q.shape[:3], k.shape[2])
    shape = (1,) * (4 - len(block_mask.shape)) + tuple(block_mask.shape)
    if shape[2:] != scores[2:] or shape[0] not in (1, scores[0]) or shape[1] not in (1, scores[1]):
        raise InputError(f"block_mask has shape {shape}, but the scores have {scores}")
    rows, columns = constant(block_mask.BLOCK_SIZE)
    width = (k.shape[2] + columns - 1) // columns
    listed = _build_block_table(block_mask.kv_num_blocks, block_mask.kv_indices, width)
    if block_mask.full_kv_num_blocks is not None:
        listed = listed | _build_block_table(
            block_mask.full_kv_num_blocks, block_mask.full_kv_indices, width
        )
    listed = listed[(None,) * (4 - listed.ndim)]
    listed = listed.expand(*scores[:2], -1, -1)

    def is_listed(b: Any, h: Any, i: Any, j: Any) -> Any:
        # The block size is compiled in, which keeps these divisions cheap.
        row, column = i // i.tracer.make_constant(rows), j // j.tracer.make_constant(columns)
        return listed[b, h, row, column]

    return [is_listed, block_mask.mask_mod]


def _build_block_table(counts: Tensor, indices: Tensor, width: int) -> Tensor:
    """Whether each row lists each block. Entries beyond a row's count set an extra column."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    blocks = torch.where(used, indices, width).clamp(0, width).long()
    table = torch.zeros(*counts.shape, width + 1, dtype=torch.bool, device=indices.device)
    return table.scatter(-1, blocks, True)[..., :width]
