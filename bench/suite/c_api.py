"""Calls the C interface of the library that the Python package has loaded."""

import ctypes
import json
from typing import Any

from torch.utils.dlpack import to_dlpack

import attnc  # noqa: F401 (it loads the library)
from suite.problem import Call, Tensor

# The members of attnc_forward_args and attnc_backward_args after `size`. Each has 8 bytes.
_MEMBERS = {
    "forward": "q k v mask out stream lse statistics random random_used tensors tensor_count "
    "workspace workspace_bytes",
    "backward": "q k v mask out statistics random d_out d_lse d_q d_k d_v d_mask workspace "
    "workspace_bytes stream tensors tensor_count gradients gradient_count",
}

_library = ctypes.CDLL("libattnc.so.0")
_library.attnc_last_error.restype = ctypes.c_char_p
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def bind(direction: str, keys: dict[str, Any], tensors: dict[str, Tensor], result: Any) -> Call:
    """Returns a callable that runs on the default stream, with prebuilt arguments.

    The callable returns `result`.
    """
    spec = ctypes.c_void_p()
    if _library.attnc_spec_create(json.dumps(keys).encode(), ctypes.byref(spec)):
        raise RuntimeError(_library.attnc_last_error().decode())

    members = ["size", *_MEMBERS[direction].split()]
    arguments: Any = (ctypes.c_void_p * len(members))(8 * len(members))
    arguments.capsules = {name: to_dlpack(tensor) for name, tensor in tensors.items()}
    for name, capsule in arguments.capsules.items():
        arguments[members.index(name)] = _get_capsule_pointer(capsule, b"dltensor")
    function = _library[f"attnc_{direction}"]

    def call() -> Any:
        if function(spec, arguments):
            raise RuntimeError(_library.attnc_last_error().decode())
        return result

    return call
