"""attnc's own interface, with autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc import UnsupportedError, _torch
from attnc._call import ARRAY_KEYWORDS, RAGGED, convert_tensors, split_keywords
from attnc._libraries import LIBRARY_OF
from attnc._spec import parse_spec
from attnc.torch._autograd import Attention
from attnc.torch._ops import assume_constant_result, forward_op, is_unobserved, run_forward, spec_of

_TORCH = LIBRARY_OF[Tensor]

_any_requires_grad = torch._C._any_requires_grad
_is_grad_enabled = torch.is_grad_enabled


@functools.lru_cache(maxsize=1024, typed=True)
def _cached_text(**keys: Any) -> str:
    return _torch.text_of(parse_spec(keys))


@assume_constant_result
def spec_text(**keys: Any) -> str:
    try:
        return _cached_text(**keys)
    except TypeError:  # A value is unhashable, such as a window given as a list.
        return _cached_text.__wrapped__(**keys)


@assume_constant_result
def _needs_random_state(spec: str) -> bool:
    return _torch.needs_random_state(spec_of(spec))


def autocast(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    """Casts as autocast does for torch's attention, except that a float32 mask can stay."""
    device = q.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return q, k, v, mask
    dtype = torch.get_autocast_dtype(device)

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    stays = mask is None or mask.dtype == torch.float32
    return cast(q), cast(k), cast(v), mask if stays else cast(mask)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spec: str,
    draws: bool,
    direct: bool,
    lse: bool = False,
    names: Sequence[str] = (),
    tensors: Sequence[Tensor] = (),
) -> tuple[Tensor, Any, Any]:
    """Calls the forward op, or what that would run if `direct`. `draws` takes a random state."""
    # Drawn by an ordinary op, the state follows seeds, checkpoints, vmap and graph replays.
    random = torch.randint(2**62, (2,), device=q.device) if draws else None
    results: tuple[Tensor, Any, Any]
    if not direct:
        results = forward_op(q, k, v, mask, random, spec, names, tensors, lse, False)
    elif _is_grad_enabled() and _any_requires_grad(q, k, v, mask, *tensors):
        results = Attention.apply(run_forward, spec, names, lse, random, q, k, v, mask, *tensors)
    else:
        results = run_forward(q, k, v, mask, random, spec, names, tensors, lse, False)
    return results


def constant(value: Any) -> Any:
    """Dynamo makes symbols of numbers that change, but the spec is text."""
    if isinstance(value, list | tuple):
        return tuple(constant(item) for item in value)
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def reject_nested_tensors(*tensors: Tensor | None) -> None:
    if any(isinstance(x, Tensor) and x.is_nested for x in tensors):
        raise UnsupportedError(
            "an input is a nested tensor. Pass its values() to attnc.torch.attention as a packed "
            "batch, with its offsets() as q_offsets and kv_offsets"
        )


def _convert_named_tensor(name: str, tensor: Tensor) -> Tensor:
    if name not in RAGGED:
        return tensor
    return _TORCH.to_int32(tensor) if tensor.dtype == torch.int64 else tensor.contiguous()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    return_lse: bool = False,
    **keywords: Any,
) -> Any:
    """`attnc.attention` as a torch op, differentiable in the output and the log-sum-exp.

    `keywords` are the keys of a spec, `tensors`, `sinks`, `kv_lens`, `q_offsets`, `kv_offsets` and
    `page_table`. Gradients reach q, k, v, an additive mask, `sinks` and the floating `tensors`.
    Dropout follows torch's generator, unless `seed` is given.
    """
    spec_keys = keywords
    named: dict[str, Tensor] = {}
    if any(name in ARRAY_KEYWORDS for name in keywords):
        spec_keys, named = split_keywords(keywords)
        named = convert_tensors(named, _convert_named_tensor)
    names, values = list(named), list(named.values())

    compiling = torch.compiler.is_compiling()
    if compiling:
        spec_keys = {key: constant(value) for key, value in spec_keys.items()}
    spec = spec_text(**spec_keys)
    q, k, v, mask = autocast(q, k, v, mask)
    direct = not compiling and is_unobserved(q, k, v, mask, *values)
    if not direct:
        reject_nested_tensors(q, k, v, mask)
        if torch.jit.is_tracing():  # TorchScript's tracer cannot record the op's lists of strings.
            raise UnsupportedError(
                "torch.jit.trace of attnc.torch.attention is unsupported. Use torch.export"
            )
    draws = _needs_random_state(spec)
    out, lse, _ = attend(q, k, v, mask, spec, draws, direct, return_lse, names, values)
    return (out, lse) if return_lse else out
