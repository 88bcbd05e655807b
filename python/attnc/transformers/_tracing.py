"""Helpers for code that runs eagerly, under Dynamo and on fake tensors."""

import torch
from torch import Tensor

from attnc.torch._ops import assume_constant_result

_ModeKey = torch._C._TorchDispatchModeKey


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the values of `tensor`: they exist, and no trace is active."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._get_dispatch_mode(_ModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(_ModeKey.PROXY) is not None
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@assume_constant_result
def is_tracing_subgraph() -> bool:
    """Whether Dynamo is inside a higher-order op, such as a checkpoint: it bans side effects."""
    if not torch.compiler.is_dynamo_compiling() and not torch._guards.CompileContext.try_get():
        return False
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return translator is not None and translator.output.current_tracer.parent is not None
