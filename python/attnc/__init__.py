"""Fused attention kernels, compiled on first call for the CPU or GPU that holds the arrays."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from attnc import _core
from attnc._call import ARRAY_KEYWORDS, RandomState, get_narrowed_dtypes, split_keywords
from attnc._core import Direction, InputError, UnsupportedError, get_threads, set_threads
from attnc._deploying import Tuned, load_bundle, tune
from attnc._fallbacks import fallbacks
from attnc._libraries import LIBRARY_OF
from attnc._spec import parse_spec
from attnc._training import (
    Saved,
    backward,
    dropout_mask,
    forward,
    forward_workspace_bytes,
    jvp,
    prepare_forward,
    workspace_bytes,
)

__all__ = [
    "InputError",
    "RandomState",
    "Saved",
    "Support",
    "Tuned",
    "UnsupportedError",
    "attention",
    "backward",
    "dropout_mask",
    "forward",
    "forward_workspace_bytes",
    "get_threads",
    "jvp",
    "load_bundle",
    "set_threads",
    "stats",
    "supports",
    "tune",
    "workspace_bytes",
]
__version__: str = _core.version

Array = TypeVar("Array")


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **keywords: Any
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **keywords: Any
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **keywords: Any
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Any = None,
    return_lse: bool = False,
    random: RandomState | None = None,
    out: Array | None = None,
    workspace: Any = None,
    stream: int | None = None,
    **keywords: Any,
) -> Array | tuple[Array, Array]:
    """Computes softmax(scale * q @ k.T + mask) @ v, without ever storing the scores.

    Args:
        q: (batch, heads, q_len, head_dim), as a NumPy, PyTorch, CuPy, JAX or other DLPack array
            with any strides. Batch, or batch and heads, may be omitted from q, k and v together.
        k: (batch, kv_heads, kv_len, head_dim), where kv_heads divides heads (GQA or MQA).
        v: (batch, kv_heads, kv_len, v_head_dim).
        mask: Broadcasts to (batch, heads, q_len, kv_len). True keeps a key; a float mask is
            added to the scores.
        return_lse: Whether to return each row's log-sum-exp too, as (batch, heads, q_len).
        random: The random state for `dropout`; overrides `seed`. With neither, each call uses a
            new random seed.
        out: Receives the result, instead of a new array.
        workspace: A dense array of at least `forward_workspace_bytes`, instead of a new one.
        stream: The handle of a CUDA stream, instead of the array library's current stream.
        **keywords: The keys of a spec, such as `scale=0.1`, `causal=True`, `window=(1024, 0)`,
            `align="bottom_right"`, `softcap=30` and `score="s + slope[h] * (j - i)"`. `tensors` is
            a dict of the arrays that `score` and `keep` index. `sinks`, `kv_lens`, `q_offsets`,
            `kv_offsets` and `page_table` are arrays.

    Returns:
        (batch, heads, q_len, v_head_dim): an array of q's library, dense in q's dimension order.

    Raises:
        InputError: The spec or the arrays are invalid or unsupported. It is a ValueError.
        TypeError: An argument is not an array.
    """
    has_arrays = keywords and not ARRAY_KEYWORDS.isdisjoint(keywords)
    if has_arrays or return_lse or random is not None or workspace is not None:
        requested_outputs = {"out": out, "lse": None} if return_lse else {"out": out}
        results, _ = prepare_forward(
            (q, k, v, mask), keywords, requested_outputs, random, stream
        ).run(workspace)
        return (results["out"], results["lse"]) if return_lse else results["out"]

    # Fast path without CallBuilder: for small inputs, Python overhead dominates the call.
    spec = parse_spec(keywords)
    library = LIBRARY_OF[type(q)]
    if stream is None:
        stream = library.current_stream(q)
    inputs = (
        library.export("q", q, stream),
        LIBRARY_OF[type(k)].export("k", k, stream),
        LIBRARY_OF[type(v)].export("v", v, stream),
        None if mask is None else LIBRARY_OF[type(mask)].export("mask", mask, stream),
    )
    if out is not None:
        target = LIBRARY_OF[type(out)].export_to_write("out", out, stream)
        _core.forward(spec, *inputs, target, stream, library.allocate_workspace, q)
        return out
    result = library.empty(q, *_core.result_layout(spec, "out", *inputs))
    target = library.export("out", result, stream)
    # JAX would reuse the workspace's memory if it were released before `publish` has waited.
    _workspace = _core.forward(spec, *inputs, target, stream, library.allocate_workspace, q)
    return library.publish(result)


@dataclass(frozen=True)
class Support:
    """True if a spec runs on a target. Otherwise `reason` holds the error message."""

    reason: str

    def __bool__(self) -> bool:
        return not self.reason


def supports(
    spec: Mapping[str, Any] | str, target: str, *, backward: bool = False, jvp: bool = False
) -> Support:
    """Checks whether `spec` runs on "cpu", "cuda", "cuda:N" or an architecture such as "sm_90a".

    `spec` holds a spec's keys, or is its JSON text. A malformed spec or an unknown target raises
    InputError. With `backward` the answer is for all the gradients, and with `jvp` for the
    forward-mode derivative. Compiles nothing.
    """
    if isinstance(spec, str):
        parsed = _core.Spec.parse(spec)
    else:
        keys, tensors = split_keywords(spec)
        parsed = parse_spec(keys | {"tensors": get_narrowed_dtypes(tensors)})
    direction = Direction.BACKWARD if backward else Direction.JVP if jvp else Direction.FORWARD
    reason = _core.why_unsupported(parsed, target, direction)
    hip_version = getattr(sys.modules.get("torch.version"), "hip", None)
    if hip_version and target.lower().startswith("cuda"):
        reason = (
            f'PyTorch is built for ROCm {hip_version}, so "{target}" is an AMD GPU, but attnc '
            "supports only NVIDIA GPUs"
        )
    return Support(reason)


def stats() -> dict[str, int]:
    """Counts "compiles", "cache_hits", "disk_hits", "bundle_hits", "launches" and "fallbacks"."""
    return _core.stats() | {"fallbacks": sum(fallbacks().values())}
