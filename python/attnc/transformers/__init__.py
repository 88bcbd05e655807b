"""Importing this lets Transformers models take `attn_implementation="attnc"`."""

# The version check comes first: older releases lack names that the other modules import.
from attnc.transformers import _version  # noqa: F401

# isort: split
from transformers import AttentionInterface, AttentionMaskInterface

from attnc.transformers import _loading, _positions
from attnc.transformers._attention import attention_forward
from attnc.transformers._mask import build_mask

__all__ = ["attention_forward", "build_mask"]

AttentionInterface.register("attnc", attention_forward)
AttentionMaskInterface.register("attnc", build_mask)  # Without it, padding would be ignored.
_loading.install_hook()
_positions.install_hook()
