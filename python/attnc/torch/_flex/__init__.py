"""FlexAttention's interface, and the tracer that turns its functions into expressions."""

from attnc.torch._flex._attention import flex_attention
from attnc.torch._flex._tracer import trace_mask_mod

__all__ = ["flex_attention", "trace_mask_mod"]
