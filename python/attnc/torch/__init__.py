"""attnc for PyTorch. Importing it registers the `attnc::` ops, and changes nothing of torch's."""

from attnc._fallbacks import fallbacks
from attnc.torch import _companions, _fake, _vmap  # noqa: F401 (they register their rules)
from attnc.torch._activation import is_enabled
from attnc.torch._attention import attention
from attnc.torch._flex import flex_attention
from attnc.torch._override import disable, enable
from attnc.torch._sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "disable",
    "enable",
    "fallbacks",
    "flex_attention",
    "is_enabled",
    "scaled_dot_product_attention",
]
