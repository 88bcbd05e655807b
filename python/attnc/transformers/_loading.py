"""Adapts models that bypass Transformers' attention interface, when "attnc" is selected."""

import functools
import inspect
import re
import sys
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel

from attnc import _fallbacks
from attnc.torch._ops import assume_constant_result
from attnc.transformers._positions import add_seq_idx

# A test of a mask's type, unless it only looks for an unprepared mask of rank below 4.
_MASK_TYPE_TEST = re.compile(
    r"isinstance\(\w*mask, (torch\.)?Tensor\)(?! and \w+\.ndim (< 4|== 2))|is_tensor\(\w*mask\)"
)
_INTERFACE_SUBSCRIPT = "ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]"
_tensor_mask_model_types: set[str] = set()


@assume_constant_result
def requires_tensor_mask(model_type: str | None) -> bool:
    """Whether the model's code branches on its mask being a tensor, which `LazyMask` is not."""
    return model_type in _tensor_mask_model_types


def install_hook() -> None:
    """Wraps the method that validates the implementation, which runs before layers are built."""
    select_implementation = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(select_implementation)
    def adapt_and_select(
        model: Any, requested_attention: str | None, *arguments: Any, **keywords: Any
    ) -> Any:
        if requested_attention == "attnc":
            requested_attention = _adapt_model(model)
        return select_implementation(model, requested_attention, *arguments, **keywords)

    PreTrainedModel.get_correct_attn_implementation = adapt_and_select


def _adapt_model(model: Any) -> str:
    """Returns the implementation that `model` is to use."""
    name = type(model).__name__
    # Transformers accepts a registered name even for a model that never looks it up.
    if not _uses_attention_interface(model):
        _fallbacks.record(f"{name} does not use Transformers' attention interface")
        return "eager"
    is_modernbert = any(base.__name__ == "ModernBertModel" for base in type(model).__mro__)
    if is_modernbert and add_seq_idx not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(add_seq_idx, with_kwargs=True)
    for module in _get_defining_modules(type(model)):
        if _tests_mask_type(module):
            _tensor_mask_model_types.add(model.config.model_type)
        for table_name, table in vars(module).items():
            if _is_attention_class_table(table):
                table.setdefault("attnc", table.get("sdpa", table["eager"]))
                _fallbacks.record(f"{name} takes attention layers from {table_name}")
    return "attnc"


def _get_defining_modules(model_class: type) -> list[ModuleType]:
    """Returns the Python modules of the class and its bases, without Transformers' own bases."""
    names = {base.__module__ for base in model_class.__mro__ if base not in PreTrainedModel.__mro__}
    return [
        sys.modules[name]
        for name in sorted(names)
        if name in sys.modules and not name.startswith("transformers.generation")
    ]


def _uses_attention_interface(model: Any) -> bool:
    if model._can_set_attn_implementation():
        return True
    # That test recognizes one spelling of the lookup, and some models of the same release use this.
    source = _get_source(sys.modules.get(type(model).__module__))
    return "eager_attention_forward" in source and _INTERFACE_SUBSCRIPT in source


@functools.cache
def _tests_mask_type(module: ModuleType) -> bool:
    return _MASK_TYPE_TEST.search(_get_source(module)) is not None


def _get_source(module: Any) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):  # There is no source file, as in an interactive session.
        return ""


def _is_attention_class_table(value: Any) -> bool:
    eager_class = value.get("eager") if type(value) is dict else None
    return isinstance(eager_class, type) and issubclass(eager_class, torch.nn.Module)
