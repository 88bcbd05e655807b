"""The forward and its derivatives as separate calls, for a runtime that keeps its own tape."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from attnc import _core
from attnc._call import POSITIONAL, CallBuilder, RandomState, export, export_random, split_keywords
from attnc._core import Direction, InputError
from attnc._spec import parse_spec


class _VersionSlot:
    """Keeps the versions out of the fields and of `vars()`, from which a `Saved` can be rebuilt."""

    __slots__ = ("_versions",)
    _versions: list[tuple[str, Any, int]]


@dataclass(frozen=True)
class Saved(_VersionSlot):
    """The state that a forward saves for its derivatives. The arrays must not be modified.

    For torch tensors, `backward` and `jvp` check that with the version counter.
    """

    q: Any
    k: Any
    v: Any
    mask: Any
    spec: Mapping[str, Any]
    out: Any
    statistics: Any
    random: RandomState | None = None
    lse: Any = None
    tensors: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_versions", _read_versions(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied tensor has a new version counter, so a copy goes through `__post_init__`."""
        return type(self), tuple(getattr(self, member.name) for member in fields(self))


def _read_versions(saved: Saved) -> list[tuple[str, Any, int]]:
    """Returns the name, tensor and version of each torch tensor that a derivative reads."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    arrays = {name: getattr(saved, name) for name in POSITIONAL} | dict(saved.tensors)
    if isinstance(saved.random, RandomState):
        arrays |= {"random.seed": saved.random.seed, "random.offset": saved.random.offset}
    # Slices of an arena share one counter, which each later forward into the arena increments.
    for name, result in ("out", saved.out), ("statistics", saved.statistics):
        if isinstance(result, torch.Tensor) and result.nbytes == result.untyped_storage().nbytes():
            arrays[name] = result
    return [
        (name, array, array._version)
        for name, array in arrays.items()
        if isinstance(array, torch.Tensor) and not array.is_inference()
    ]


def _check_versions(saved: Saved) -> None:
    for name, tensor, version in saved._versions:
        if tensor._version != version:
            raise InputError(
                f"{name} was modified in place after the forward: its version is "
                f"{tensor._version}, but was {version}. Pass a clone to the forward"
            )


def prepare_forward(
    inputs: tuple[Any, Any, Any, Any],
    keywords: Mapping[str, Any],
    requested_outputs: Mapping[str, Any],
    random: RandomState | None,
    stream: int | None,
) -> CallBuilder:
    """`requested_outputs` maps each result's name to its array, or to None to allocate one."""
    spec, tensors = split_keywords(keywords)
    call = CallBuilder(inputs, tensors, spec, stream)
    for name, provided in requested_outputs.items():
        call.add_output(name, provided, inputs[0])
    call.prepare(Direction.FORWARD, random)
    return call


def forward(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    return_lse: bool = False,
    random: RandomState | None = None,
    out: Any = None,
    lse: Any = None,
    statistics: Any = None,
    workspace: Any = None,
    stream: int | None = None,
    **keywords: Any,
) -> Saved:
    """Like `attention`, but returns a `Saved` for `backward` and `jvp`. The output is its `out`.

    `out`, `lse` and `statistics` receive those results, instead of new arrays.
    """
    requested_outputs = {"out": out, "statistics": statistics}
    if return_lse or lse is not None:
        requested_outputs["lse"] = lse
    results, used_random = prepare_forward(
        (q, k, v, mask), keywords, requested_outputs, random, stream
    ).run(workspace)
    spec, tensors = split_keywords(keywords)
    saved_random = (random or used_random) if parse_spec(spec).dropout else None
    return Saved(q, k, v, mask, spec, random=saved_random, tensors=tensors, **results)


def _create_derivative_call(saved: Saved, names: Iterable[str], stream: int | None) -> CallBuilder:
    """Creates a call that reads `saved`, for derivatives with respect to the inputs `names`."""
    input_names = (*POSITIONAL, *saved.tensors)
    for name in names:
        if name not in input_names:
            raise InputError(
                f"there is no gradient or tangent of {name!r}; choose from {input_names}"
            )
    _check_versions(saved)
    call = CallBuilder((saved.q, saved.k, saved.v, saved.mask), saved.tensors, saved.spec, stream)
    call.add_input("out", saved.out)
    call.add_input("statistics", saved.statistics)
    return call


def _prepare_backward(
    saved: Saved,
    d_out: Any,
    d_lse: Any,
    wrt: Iterable[str] | None,
    out: Mapping[str, Any] | None,
    stream: int | None,
) -> CallBuilder:
    out = out or {}
    if wrt is None:
        wrt = out or ("q", "k", "v")
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    call = _create_derivative_call(saved, names, stream)
    if unused := [name for name in out if name not in names]:
        raise InputError(f"out has an array for {unused[0]!r}, but wrt is {names}")
    call.add_input("d_out", d_out)
    call.add_input("d_lse", d_lse)
    for name in names:
        like = getattr(saved, name) if name in POSITIONAL else saved.tensors[name]
        call.add_output(f"d_{name}", out.get(name), like)
    call.prepare(Direction.BACKWARD, saved.random)
    return call


def backward(
    saved: Saved,
    d_out: Any,
    *,
    d_lse: Any = None,
    wrt: Iterable[str] | None = None,
    out: Mapping[str, Any] | None = None,
    workspace: Any = None,
    stream: int | None = None,
) -> dict[str, Any]:
    """Computes the gradients of a loss with respect to the inputs of a `forward` call.

    Args:
        saved: The result of `forward`.
        d_out: The gradient of the output, with any strides.
        d_lse: The gradient of the log-sum-exp, if the loss depends on it.
        wrt: Which to compute, of "q", "k", "v", "mask", "sinks" and the names in `tensors`. By
            default those in `out`, or else the first three.
        out: Arrays that receive gradients, by the same names, instead of new arrays.
        workspace: A dense array of at least `workspace_bytes`, instead of a new one.
        stream: The handle of a CUDA stream, instead of the array library's current stream.

    Returns:
        Each gradient by its input's name, with that input's shape, dtype and dimension order.
    """
    call = _prepare_backward(saved, d_out, d_lse, wrt, out, stream)
    gradients, _ = call.run(workspace)
    return {name.removeprefix("d_"): gradient for name, gradient in gradients.items()}


def jvp(
    saved: Saved,
    tangents: Mapping[str, Any],
    *,
    return_lse: bool = False,
    out: Any = None,
    lse: Any = None,
    stream: int | None = None,
) -> Any:
    """Computes the forward-mode derivative (Jacobian-vector product) of a `forward` call.

    Args:
        saved: The result of `forward`.
        tangents: Arrays like the inputs, by the names that `backward` takes. The rest are zero.
        return_lse: Whether to return the tangent of the log-sum-exp too.
        out, lse: Receive the tangents of those results, instead of new arrays.
        stream: The handle of a CUDA stream, instead of the array library's current stream.
    """
    call = _create_derivative_call(saved, tangents, stream)
    for name, tangent in tangents.items():
        if tangent is not None:
            call.add_input(f"t_{name}", tangent)
    call.add_output("t_out", out, saved.q)
    if return_lse or lse is not None:
        call.add_output("t_lse", lse, saved.q)
    call.prepare(Direction.JVP, saved.random)
    results, _ = call.run(None)
    return (results["t_out"], results["t_lse"]) if return_lse else results["t_out"]


def workspace_bytes(
    saved: Saved,
    d_out: Any,
    *,
    d_lse: Any = None,
    wrt: Iterable[str] | None = None,
    out: Mapping[str, Any] | None = None,
) -> int:
    """Returns the workspace size of `backward` for these arguments and the current thread count."""
    return _prepare_backward(saved, d_out, d_lse, wrt, out, None).workspace_bytes()


def forward_workspace_bytes(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    return_lse: bool = False,
    random: RandomState | None = None,
    out: Any = None,
    training: bool = False,
    **keywords: Any,
) -> int:
    """Returns the workspace size of `attention`, or of `forward` if `training` is true."""
    optional = {"lse": return_lse, "statistics": training}
    requested_outputs = {"out": out} | {
        name: None for name, is_requested in optional.items() if is_requested
    }
    return prepare_forward(
        (q, k, v, mask), keywords, requested_outputs, random, None
    ).workspace_bytes()


def dropout_mask(
    shape: Sequence[int],
    dropout: float,
    random: RandomState,
    *,
    origin: Sequence[int] = (0, 0, 0, 0),
) -> Any:
    """Returns a NumPy array that is true where dropout keeps a weight, on every target.

    It is the slice of (batch, heads, q_len, kv_len) that has `shape` and starts at `origin`.
    """
    import numpy

    keep = numpy.empty(shape, bool)
    spec = parse_spec({"dropout": dropout})
    _core.dropout_mask(spec, export_random(random, 0), export("keep", keep, 0), origin)
    return keep
