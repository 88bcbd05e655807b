"""Exports the arrays of one call as DLPack capsules, and allocates its outputs."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from attnc import _core
from attnc._core import Direction, InputError
from attnc._libraries import LIBRARY_OF
from attnc._spec import parse_spec

POSITIONAL = ("q", "k", "v", "mask")
RAGGED = ("q_offsets", "kv_offsets", "kv_lens", "page_table")
# The keywords that hold arrays, and so are not spec keys.
ARRAY_KEYWORDS = frozenset(("tensors", "sinks", *RAGGED))


@dataclass(frozen=True)
class RandomState:
    """The Philox seed and offset that determine the dropout mask.

    Seed and offset are integers below 2**64. Or both are arrays of one 64-bit integer on the
    inputs' device, which are read when the kernel runs, so that replays of a CUDA graph can differ.
    """

    seed: Any
    offset: Any = 0


def export(name: str, array: Any, stream: int) -> object:
    return None if array is None else LIBRARY_OF[type(array)].export(name, array, stream)


def export_random(random: RandomState | None, stream: int) -> tuple[object, object] | None:
    if random is None:
        return None
    if not isinstance(random, RandomState):
        raise TypeError(f"random is a {type(random).__name__}; it must be an attnc.RandomState")

    def export_field(name: str, value: Any) -> object:
        if not isinstance(value, numbers.Integral):
            return LIBRARY_OF[type(value)].export(name, value, stream)
        if not 0 <= int(value) < 2**64:
            raise InputError(f"{name} is {value}; it must be from 0 to 2**64 - 1")
        return int(value)

    return export_field("random.seed", random.seed), export_field("random.offset", random.offset)


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits `keywords` into the spec keys and the named tensors."""
    spec = dict(keywords)
    provided = spec.pop("tensors", None)
    if provided is not None and not isinstance(provided, Mapping):
        raise TypeError(f"tensors is a {type(provided).__name__}; it must be a dict of arrays")
    tensors = {name: array for name, array in (provided or {}).items() if array is not None}
    for name in ("sinks", *RAGGED):
        if (array := spec.pop(name, None)) is not None:
            if name in tensors:
                raise InputError(f"{name} is given twice: as a keyword, and in tensors")
            tensors[name] = array
    return spec, tensors


def convert_tensors(
    tensors: Mapping[str, Any], convert: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """Applies `convert(name, array)` to each tensor.

    Aliased `q_offsets` and `kv_offsets` stay aliased, so that the call needs no `align`.
    """
    offsets = tensors.get("q_offsets")
    is_shared = offsets is not None and offsets is tensors.get("kv_offsets")
    sources = {
        name: "q_offsets" if is_shared and name == "kv_offsets" else name for name in tensors
    }
    converted = {name: convert(name, x) for name, x in tensors.items() if sources[name] == name}
    return {name: converted[source] for name, source in sources.items()}


def get_narrowed_dtypes(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the dtype of each array or dtype in `tensors`; int64 RAGGED tensors become i32."""
    dtypes = {
        name: x if isinstance(x, type) else getattr(x, "dtype", x) for name, x in tensors.items()
    }
    int64_names = [name for name in RAGGED if "int64" in str(dtypes.get(name))]
    return dtypes | dict.fromkeys(int64_names, "i32")


class CallBuilder:
    def __init__(
        self,
        inputs: tuple[Any, Any, Any, Any],
        tensors: Mapping[str, Any],
        spec: Mapping[str, Any],
        stream: int | None,
    ) -> None:
        self.spec = parse_spec(spec)
        self._q = inputs[0]
        self._current_stream = LIBRARY_OF[type(self._q)].current_stream(self._q)
        self.stream = self._current_stream if stream is None else stream
        self._int32_copies: list[Any] = []
        self.inputs = [
            LIBRARY_OF[type(array)].export(name, array, self.stream)
            for name, array in zip("qkv", inputs, strict=False)
        ]
        self.inputs.append(export("mask", inputs[3], self.stream))
        self.inputs.append(convert_tensors(tensors, self._export_named))
        self._derivatives: dict[str, object] = {}
        self._extra_capsules: dict[str, object] = {"derivatives": self._derivatives}
        self._results: dict[str, Any] = {}

    def _export_named(self, name: str, array: Any) -> object:
        if not isinstance(name, str):
            raise TypeError(f"tensors has the key {name!r}; its keys must be names")
        capsule = export(name, array, self.stream)
        if name not in RAGGED or not _core.is_int64(capsule):
            return capsule
        if self.stream != self._current_stream:
            # The int32 copy would be allocated and freed on the current stream, not on `stream`.
            raise InputError(f"stream is not the current one, so {name} must be int32")
        self._int32_copies.append(LIBRARY_OF[type(array)].to_int32(array))
        return export(name, self._int32_copies[-1], self.stream)

    def _add(self, name: str, capsule: object) -> None:
        if name.startswith(("d_", "t_")) and name[2:] not in (*POSITIONAL, "out", "lse"):
            self._derivatives[name[2:]] = capsule
        else:
            self._extra_capsules[name] = capsule

    def add_input(self, name: str, array: Any) -> None:
        self._add(name, export(name, array, self.stream))

    def add_output(self, name: str, provided: Any, like: Any) -> None:
        """Adds the output `name`: `provided`, or if that is None, a new array modeled on `like`."""
        if provided is not None:
            self._results[name] = provided
            self._add(name, LIBRARY_OF[type(provided)].export_to_write(name, provided, self.stream))
            return
        layout = _core.result_layout(self.spec, name.removeprefix("t_"), *self.inputs)
        self._results[name] = LIBRARY_OF[type(like)].empty(like, *layout)
        self.add_input(name, self._results[name])

    def prepare(self, direction: Direction, random: RandomState | None) -> None:
        """Builds the native call. Must follow every `add_input` and `add_output`."""
        state = export_random(random, self.stream)
        self._call = _core.Call(direction, *self.inputs, state, self._extra_capsules)

    def workspace_bytes(self) -> int:
        return self._call.workspace_bytes(self.spec)

    def run(self, workspace: Any) -> tuple[dict[str, Any], RandomState]:
        """Returns the results by name, and the random state that a forward used."""
        workspace_capsule = None
        if workspace is not None:
            workspace_capsule = LIBRARY_OF[type(workspace)].export_to_write(
                "workspace", workspace, self.stream
            )
        allocate = LIBRARY_OF[type(self._q)].allocate_workspace
        used_random = self._call.run(self.spec, workspace_capsule, self.stream, allocate, self._q)
        results = {name: LIBRARY_OF[type(x)].publish(x) for name, x in self._results.items()}
        return results, RandomState(*used_random)
