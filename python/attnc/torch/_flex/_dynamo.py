"""Lets Dynamo compare a traced tensor with a number, as in `4 >= j`, and report it as a tensor.

Dynamo assumes that anything compared with a symbolic number is a node of its graph, and that a
constant on the left gives a Python bool. The handlers here apply only to traced tensors.
"""

import functools
import operator
from typing import Any

import torch

from attnc.torch._flex._instance_check import is_user_module
from attnc.torch._flex._tensors import TracedTensor
from attnc.torch._ops import assume_constant_result

_REFLECTED_NAMES = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _call_comparison(name: str, traced_index: int, translator: Any, *operands: Any) -> Any:
    """Returning None leaves the comparison to Dynamo's next handler."""
    traced, number = operands[traced_index], operands[1 - traced_index]
    if not isinstance(traced.value, TracedTensor):
        return None
    return traced.call_method(translator, f"__{name}__", [number], {})


def _insert_instance_checks(variables: Any) -> None:
    """Dynamo evaluates `isinstance` and `torch.is_tensor` itself, and does not read `__class__`."""
    call_isinstance = variables.BuiltinVariable.call_isinstance
    handlers = variables.TorchInGraphFunctionVariable._get_handlers()
    call_is_tensor = handlers[torch.is_tensor]

    def is_traced(translator: Any, x: Any) -> bool:
        return (
            issubclass(type(x), variables.UserDefinedObjectVariable)
            and isinstance(x.value, TracedTensor)
            and is_user_module(translator.f_globals.get("__name__", ""))
        )

    def check_instance(self: Any, translator: Any, x: Any, classes: Any) -> Any:
        if is_traced(translator, x) and issubclass(torch.Tensor, classes.as_python_constant()):
            return variables.ConstantVariable.create(True)
        return call_isinstance(self, translator, x, classes)

    def check_tensor(self: Any, translator: Any, arg: Any) -> Any:
        if is_traced(translator, arg):
            return variables.ConstantVariable.create(True)
        return call_is_tensor(self, translator, arg)

    variables.BuiltinVariable.call_isinstance = check_instance
    handlers[torch.is_tensor] = check_tensor


@functools.cache
def _insert_handlers() -> None:
    from torch._dynamo import variables

    builtin = variables.BuiltinVariable
    table = builtin._binop_handlers() if hasattr(builtin, "_binop_handlers") else {}
    number_types = variables.SymNodeVariable, variables.ConstantVariable
    types = variables.UserDefinedObjectVariable, number_types
    for name, reflected_name in _REFLECTED_NAMES.items():
        table.get(getattr(operator, name), [])[:0] = [
            (types, functools.partial(_call_comparison, name, 0)),
            (types[::-1], functools.partial(_call_comparison, reflected_name, 1)),
        ]
    _insert_instance_checks(variables)
    # Dynamo may already have chosen handlers for these operand types.
    getattr(builtin, "call_function_handler_cache", {}).clear()


@assume_constant_result  # Dynamo runs it instead of tracing it.
def register_symbolic_comparisons() -> None:
    _insert_handlers()
