"""attnc, through each of its interfaces."""

import functools
from typing import Any

import torch

import attnc
from suite import c_api
from suite.problem import (
    DROPOUT_SEED,
    MAX_RELATIVE_DISTANCE,
    SOFTCAP,
    Call,
    Prepare,
    Problem,
    Tensor,
    make_autograd_call,
)


def _make_paged_kv_cache(problem: Problem) -> dict[str, Tensor]:
    row = problem.row
    order = torch.randperm(row.batch * row.kv_len // row.page_size, device=problem.device)
    k, v = (
        x.unflatten(2, (-1, row.page_size)).transpose(1, 2).flatten(0, 1)[order.argsort()]
        for x in (problem.k, problem.v)
    )
    table = order.view(row.batch, -1).int()
    return {"k": k, "v": v, "page_table": table, "kv_lens": table.new_full([row.batch], row.kv_len)}


def make_arguments(problem: Problem) -> dict[str, Any]:
    """Returns the keyword arguments of `attnc.attention` for `problem`."""
    row = problem.row
    arguments = {"q": problem.q, "k": problem.k, "v": problem.v}
    if row.causal:
        arguments["causal"] = True
    if row.window is not None:
        arguments["window"] = row.window, 0
    if row.dropout:
        arguments |= {"dropout": row.dropout, "seed": DROPOUT_SEED}
    if row.page_size:
        arguments |= _make_paged_kv_cache(problem)
    match row.variant:
        case "padding":
            arguments["mask"] = problem.make_boolean_mask()
        case "documents":
            arguments |= {"keep": "doc[i] == doc[j]", "tensors": {"doc": problem.documents}}
        case "softcap":
            arguments["softcap"] = SOFTCAP
        case "alibi":
            arguments |= {"score": "s + slope[h] * (j - i)", "tensors": {"slope": problem.slopes}}
        case "bias":
            arguments["mask"] = problem.learned
        case "relative":
            distance = MAX_RELATIVE_DISTANCE
            score = f"s + table[h, clamp(j - i, -{distance}, {distance}) + {distance}]"
            arguments |= {"score": score, "tensors": {"table": problem.learned}}
    return arguments


def with_python(problem: Problem, direction: str) -> Call:
    arguments = make_arguments(problem)
    forward = functools.partial(attnc.forward, **arguments)
    if direction == "jvp":
        return lambda: attnc.jvp(forward(), dict(zip("qkv", problem.tangents, strict=True)))
    if direction == "backward":
        saved = functools.cache(forward)
        wrt = ["q", "k", "v", "mask" if "mask" in arguments else "table"][: len(problem.leaves)]
        return lambda: tuple(attnc.backward(saved(), problem.d_out, wrt=wrt).values())
    return functools.partial(attnc.attention, **arguments)


def prepare_torch(problem: Problem, direction: str) -> Call:
    import attnc.torch

    arguments = {name: x for name, x in make_arguments(problem).items() if name not in tuple("qkv")}
    attend: Any = functools.partial(attnc.torch.attention, **arguments)
    if arguments.keys() <= {"causal", "mask"}:
        attend = functools.partial(
            attnc.torch.scaled_dot_product_attention,
            attn_mask=arguments.get("mask"),
            is_causal=problem.row.causal,
            enable_gqa=problem.row.kv_heads != problem.row.heads,
        )
    return make_autograd_call(attend, problem, direction)


def prepare_c_api(problem: Problem, direction: str) -> Call:
    """Calls the C API with preallocated outputs, as a C program would."""
    spec = make_arguments(problem)
    inputs = {name: spec.pop(name) for name in spec.keys() & {"q", "k", "v", "mask"}}
    if direction == "forward":
        out = torch.empty_like(problem.q)
        return c_api.bind("forward", spec, inputs | {"out": out}, out)
    saved = attnc.forward(**inputs, **spec)
    gradients = {f"d_{name}": torch.empty_like(inputs[name]) for name in "qkv"}
    inputs |= {"out": saved.out, "statistics": saved.statistics, "d_out": problem.d_out}
    return c_api.bind("backward", spec, inputs | gradients, tuple(gradients.values()))


INTERFACES: dict[str, Prepare] = {
    "attnc": with_python,
    "attnc.torch": prepare_torch,
    "attnc-c": prepare_c_api,
}
