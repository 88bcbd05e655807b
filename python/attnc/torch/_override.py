"""Installs and removes all that `enable()` changes in torch.

The kernels of aten ops are replaced, so every caller is reached, however it named the function.
"""

import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.compiler.config

from attnc.torch import _activation
from attnc.torch._activation import is_enabled
from attnc.torch._multi_head import route_multi_head_attention
from attnc.torch._routing import route_attention

_ATTENTION_OP = torch.ops.aten.scaled_dot_product_attention.default
# Each key to register for, with a runtime key that it serves. Under vmap, torch has kernels that
# call its own attention directly.
_ATTENTION_KEYS = {
    "CompositeImplicitAutograd": "CPU",
    "FuncTorchBatchedDecomposition": "FuncTorchBatched",
    "FuncTorchVmapMode": "FuncTorchVmapMode",
}
_MULTI_HEAD_OP = torch.ops.aten._native_multi_head_attention.default
_MULTI_HEAD_KEYS = ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA")
_CACHE_TAG = "+attnc"

_lock = threading.Lock()
_library: torch.library.Library | None = None  # Not None while the overrides are installed.
# Another thread may have entered a kernel, and be waiting for the GIL, when that is deregistered.
_retired_kernels: deque[object] = deque(maxlen=8192)
# The owner, the attribute's name, the original and the replacement.
_attribute_overrides: list[tuple[object, str, object, object]] = []


def register_attribute_override(owner: object, name: str, replacement: object) -> None:
    """For a Python function of torch's that computes attention without the aten op."""
    with _lock:
        _attribute_overrides.append((owner, name, vars(owner)[name], replacement))
        if _library:
            setattr(owner, name, replacement)


def _get_kernel(op: Any, key: str) -> Callable[..., Any]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return functools.partial(torch.library.get_kernel(op, key).call_boxed, keys)


def _install_overrides() -> torch.library.Library:
    composite = _get_kernel(_ATTENTION_OP, "CPU")  # It serves every device.

    def run_torch_attention(*arguments: Any) -> Any:
        return composite(*arguments[:6], scale=arguments[6], enable_gqa=arguments[7])

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in _ATTENTION_KEYS:
            library.impl(
                _ATTENTION_OP, functools.partial(route_attention, run_torch_attention), key
            )
        for key in _get_multi_head_keys():
            kernel = functools.partial(route_multi_head_attention, _get_kernel(_MULTI_HEAD_OP, key))
            library.impl(_MULTI_HEAD_OP, kernel, key)
    for owner, name, _, replacement in _attribute_overrides:
        setattr(owner, name, replacement)
    return library


def _remove_overrides(library: torch.library.Library) -> None:
    _retired_kernels.extend(_get_kernel(_ATTENTION_OP, key) for key in _ATTENTION_KEYS.values())
    _retired_kernels.extend(_get_kernel(_MULTI_HEAD_OP, key) for key in _get_multi_head_keys())
    library._destroy()
    for owner, name, original, _ in _attribute_overrides:
        setattr(owner, name, original)


def _get_multi_head_keys() -> list[str]:
    """A build of torch without CUDA has no kernels for it."""
    return [key for key in _MULTI_HEAD_KEYS if _MULTI_HEAD_OP.has_kernel_for_dispatch_key(key)]


def _set_enabled(enabled: bool) -> bool:
    """Returns the previous state."""
    global _library
    with _lock:
        was_enabled = is_enabled()
        if enabled != was_enabled:
            # torch.compile's caches on disk would not tell the two meanings of the op apart.
            config = torch.compiler.config
            tag = config.cache_key_tag
            config.cache_key_tag = tag + _CACHE_TAG if enabled else tag.removesuffix(_CACHE_TAG)
        _activation.set_enabled(enabled)
        # Torch does not lock its table of kernels, so a backward cannot install them again. They
        # stay while it may need them, and forward every other call to torch.
        if _activation.needs_routing():
            _library = _library or _install_overrides()
        elif _library:
            _remove_overrides(_library)
            _library = None
        return was_enabled


class _StateContext:
    def __init__(self, enabled: bool) -> None:
        self._was_enabled = _set_enabled(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        _set_enabled(self._was_enabled)


def enable() -> _StateContext:
    """Routes torch's attention to attnc, in all threads. As a context manager, until its end.

    A call that attnc cannot take falls back to torch. It is counted, and its reason logged once.
    """
    return _StateContext(True)


def disable() -> _StateContext:
    """Gives torch its own attention back. As a context manager, until its end."""
    return _StateContext(False)
