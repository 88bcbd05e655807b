"""Makes `isinstance(x, Tensor)` true for a traced tensor in the user's code, in an eager call.

It must stay false in torch's C++ code, which would read the object's memory as a tensor's.
"""

import dis
import functools
import sys
from types import CodeType

from torch import Tensor


def is_user_module(name: str) -> bool:
    """Includes the module `torch` itself, which defines `is_tensor`."""
    return not name.startswith(("attnc.", "torch."))


@functools.lru_cache(maxsize=256)
def _is_isinstance_call(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` calls the builtin `isinstance`."""
    instructions = [x for x in dis.get_instructions(code) if x.offset <= offset]
    if "CALL" not in instructions[-1].opname:
        return False
    # A call expression pushes one value in total, and starts by loading the function.
    depth = -1 if instructions[-1].opname == "PRECALL" else 0  # Python 3.11 may call in PRECALL.
    for instruction in reversed(instructions):
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        if depth >= 1:
            return (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", "isinstance")
    return False


def get_reported_class(instance: object) -> type:
    """The getter of `__class__`, which `isinstance` reads if the object's type does not match."""
    frame = sys._getframe(1)
    is_instance_check = (
        "isinstance" in frame.f_code.co_names
        and is_user_module(frame.f_globals.get("__name__", ""))
        and _is_isinstance_call(frame.f_code, frame.f_lasti)
    )
    return Tensor if is_instance_check else type(instance)
