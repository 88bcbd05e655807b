"""What a program can observe of torch's attention besides its values.

The result's strides decide whether `.view` works. The tensors that autograd saves decide which ones
may be modified in place before the backward. Both depend on the back end that torch would select.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

MATH = int(torch._C._SDPBackend.MATH)
_FLASH = int(torch._C._SDPBackend.FLASH_ATTENTION)
_EFFICIENT = int(torch._C._SDPBackend.EFFICIENT_ATTENTION)
_FLASH_HEAD_DIM_ALIGNMENT = 8
_TRACED_TYPES = FakeTensor, FunctionalTensor

_is_transform_active = torch._C._are_functorch_transforms_active
_is_batched = torch._C._functorch.is_batchedtensor


def _unwrap_levels(*tensors: Tensor | None) -> Iterator[Tensor]:
    """Each tensor, and what it wraps at each level of `torch.func` transforms."""
    for tensor in tensors:
        if tensor is not None:
            yield tensor
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                yield from _unwrap_levels(torch._C._functorch.get_unwrapped(tensor))


@functools.cache
def _get_backend_selector(dispatch_key: str) -> Any:
    """The kernel itself, which reads only metadata. A mode or a subclass would record the op."""
    kernel = torch.library.get_kernel(torch.ops.aten._fused_sdp_choice.default, dispatch_key)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))
    return functools.partial(kernel.call_boxed, keys)


def get_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    direct: bool,
) -> int | None:
    """The `SDPBackend` that torch would use, or None if it would raise.

    `direct` says that nothing observes the ops, so the faster public function will do.
    """
    if _is_transform_active() and q.is_cpu and any(map(_is_batched, _unwrap_levels(q, k, v, mask))):
        return MATH  # Or a loop over the fused kernel, whose stacked results behave the same.
    if mask is not None and mask.requires_grad and q.is_cpu and torch.is_grad_enabled():
        return MATH  # For rank 3, the selector of torch 2.16 overlooks the mask's gradient.
    select = torch._fused_sdp_choice if direct else _get_backend_selector(q.device.type.upper())
    try:
        backend: int = select(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)
    except (RuntimeError, IndexError):
        return None
    return backend


def match_strides(out: Tensor, backend: int | None) -> Tensor:
    """`out` is in the query's dimension order, as it is from FlashAttention and cuDNN."""
    if backend == _EFFICIENT:
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    is_padded = backend == _FLASH and out.is_cuda and out.shape[-1] % _FLASH_HEAD_DIM_ALIGNMENT != 0
    return out.contiguous() if backend == MATH or is_padded else out


def are_inputs_saved(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """A compiler's trace saves nothing itself, and removes in-place ops from the graph."""
    if not torch.is_grad_enabled() or isinstance(q, _TRACED_TYPES):
        return False
    inputs = _unwrap_levels(q, k, v, mask) if _is_transform_active() else (q, k, v, mask)
    return bool(torch._C._any_requires_grad(*inputs))


def copy_unsaved_inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, backend: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """attnc saves every input. Torch converts a boolean mask first, and its math scales Q and K."""
    if mask is not None and (backend == MATH or mask.dtype == torch.bool):
        mask = _copy_tensor(mask)
    if backend == MATH:
        q, k, v = map(_copy_tensor, (q, k, v))
    return q, k, v, mask


def remove_broadcast(tensor: Tensor) -> Tensor:
    """A view that has size 1 in each dim whose stride is 0."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _copy_tensor(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or 0 not in tensor.stride():
        return tensor.clone()
    return remove_broadcast(tensor).clone().expand(tensor.shape)
