"""Decides whether `enable()` applies to a call.

It does while it is on. But a checkpointer repeats its forward inside the backward, and gets the
same dropout mask and saved tensors only from the same attention. So a call inside a backward
follows the state in which the running autograd node was created, on that thread alone.
"""

import math
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from attnc import UnsupportedError, _fallbacks

_METADATA_KEY = "attnc_period"
_MAX_CLOSED_PERIODS = 1024

_get_current_node = torch._C._current_autograd_node
_get_sequence_number = torch._C._autograd._get_sequence_nr
_get_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_is_forward_ad_enabled = torch._C._is_fwd_grad_enabled


class _Period:
    """The time from an `enable()` to its `disable()`, in autograd's sequence numbers."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.start = _get_sequence_number()
        self.end = math.inf
        self.has_repeatable_calls = False
        # Each thread numbers its own nodes, so `start` and `end` say nothing about other threads'.
        self.has_other_threads = False
        # The objects through which a backward could repeat a call of this period.
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_unknown_owner = False

    def record_call(self) -> None:
        self.has_repeatable_calls = True
        self.has_other_threads |= threading.current_thread() is not self.thread

    def add_owner(self, owner: object) -> None:
        self.record_call()
        try:
            self._owners[id(owner)] = owner
        except TypeError:  # None, or another object that has no weak references.
            self._has_unknown_owner = True

    def close(self) -> None:
        is_same_thread = threading.current_thread() is self.thread
        self.end = _get_sequence_number() if is_same_thread else self.start
        self.has_other_threads |= not is_same_thread

    def is_referenced(self) -> bool:
        return self._has_unknown_owner or len(self._owners) > 0

    def contains(self, sequence_number: int) -> bool:
        if self.has_other_threads and self.end == math.inf:
            return True
        return self.has_repeatable_calls and self.start <= sequence_number < self.end


_open_period: _Period | None = None
_closed_periods: list[_Period] = []


def is_enabled() -> bool:
    return _open_period is not None


def set_enabled(enabled: bool) -> None:
    global _open_period, _closed_periods
    periods = _closed_periods[-_MAX_CLOSED_PERIODS:]
    if _open_period and not enabled:
        _open_period.close()
        periods.append(_open_period)
    _closed_periods = [period for period in periods if period.is_referenced()]
    _open_period = (_open_period or _Period()) if enabled else None


def needs_routing() -> bool:
    """Whether attnc is enabled, or a backward may still repeat a call from when it was."""
    return bool(_open_period or _closed_periods)


def should_route_call(has_dropout: bool) -> bool:
    """Also records what a repetition of this call will need to get the same answer."""
    node = _get_current_node()
    hooks = _get_saved_tensor_hooks(True)  # A non-reentrant checkpoint sets them, in both passes.
    period = _open_period if node is None else _find_period(node, has_dropout, hooks is not None)

    # Forward-mode AD is off inside `Function.forward`, and in inference mode.
    is_in_function = not _is_forward_ad_enabled() and not torch.is_inference_mode_enabled()
    contexts = list(_find_function_contexts()) if is_in_function else ()
    for context in contexts:
        context.metadata[_METADATA_KEY] = period
        if period:
            period.add_owner(context)
    if period is None:
        if _open_period:
            _fallbacks.record("a backward repeats a call that ran without enable()")
        return False
    if hooks:
        period.add_owner(hooks[1])
    if has_dropout and not contexts and not torch.is_grad_enabled():
        period.add_owner(None)
    elif has_dropout:
        period.record_call()
    return True


def _find_period(node: Any, has_dropout: bool, has_hooks: bool) -> _Period | None:
    """The period of the forward that created `node`, or None if attnc was disabled then."""
    period = _open_period
    if isinstance(node, BackwardCFunction) and _METADATA_KEY in node.metadata:
        period = node.metadata[_METADATA_KEY]
    elif has_dropout or has_hooks:
        periods = filter(None, (_open_period, *_closed_periods))
        period = next((x for x in periods if x.contains(node._sequence_nr())), None)
        if not (period or has_hooks) and any(x.has_other_threads for x in _closed_periods):
            raise _make_state_error("its forward may have run on another thread")
    if bool(period) != is_enabled() and torch._guards.TracingContext.try_get():
        # torch.compile's caches would store this graph under the key of the current state.
        if has_dropout:
            raise _make_state_error("torch.compile is tracing it")
        return _open_period
    return period


def _make_state_error(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"a backward repeats an attention call with dropout, but {cause}, so the dropout mask "
        "could differ. Run the forward and backward() in the same attnc.torch.enable() block"
    )


def _find_function_contexts() -> Iterator[Any]:
    """The `ctx` of each `Function.forward` on this thread's stack. Torch has no getter for it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        # Reading a module's `f_locals` would keep its activations alive until it returns.
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, BackwardCFunction):
                yield context
        frame = frame.f_back
