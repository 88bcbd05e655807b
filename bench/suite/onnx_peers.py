"""ONNX Runtime's three operators for attention on the CPU. The fastest depends on the case."""

from typing import Any

import torch

from suite.problem import SOFTCAP, Call, Problem, Tensor

OPERATORS = {"ort": "Attention", "ort-mha": "MultiHeadAttention", "ort-gqa": "GroupQueryAttention"}


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _make_node_arguments(operator: str, problem: Problem) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns the inputs in order, with None for an omitted one, and the attributes."""
    row, q, k, v = problem.row, problem.q, problem.k, problem.v
    softcap = {"softcap": SOFTCAP} if row.variant == "softcap" else {}
    if operator == "GroupQueryAttention":
        if not row.causal or row.variant not in (None, "softcap"):
            raise NotImplementedError("is causal, and takes no other mask")
        lengths = torch.full([row.batch], row.kv_len - 1).int(), torch.tensor(row.kv_len).int()
        window = -1 if row.window is None else row.window + 1
        sizes = {"num_heads": row.heads, "kv_num_heads": row.kv_heads, "local_window_size": window}
        return [*map(_merge_heads, (q, k, v)), None, None, *lengths], sizes | softcap

    mask = problem.additive_mask if row.needs_dense_mask else None
    causal = int(row.causal and mask is None)
    if operator == "Attention":
        return [q, k, v, mask], {"is_causal": causal} | softcap
    if softcap or row.kv_heads != row.heads:
        raise NotImplementedError("has no softcap and no grouped heads")
    return [_merge_heads(q), k, v, None, None, mask], {
        "num_heads": row.heads,
        "unidirectional": causal,
    }


def prepare_onnx_runtime(name: str, problem: Problem, direction: str) -> Call:
    import onnxruntime
    from onnx import helper

    row, operator = problem.row, OPERATORS[name]
    if row.dropout or row.dtype == "bf16":
        raise NotImplementedError("has no dropout and no bf16")
    inputs, attributes = _make_node_arguments(operator, problem)
    names = ["" if x is None else f"input{n}" for n, x in enumerate(inputs)]
    arrays = {n: x.contiguous().numpy() for n, x in zip(names, inputs, strict=True) if n}
    value_infos = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for n, x in arrays.items()
    ]
    outputs = ["out", "keys", "values"] if operator == "GroupQueryAttention" else ["out"]
    domain = "" if operator == "Attention" else "com.microsoft"
    node = helper.make_node(operator, names, outputs, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], name, value_infos, [helper.make_empty_tensor_value_info("out")]
    )
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=11)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Spinning threads would slow down the next implementation.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for input_name, array in arrays.items():
        binding.bind_cpu_input(input_name, array)
    out = problem.q.new_empty(inputs[0].shape)
    binding.bind_ortvalue_output("out", onnxruntime.OrtValue.ortvalue_from_numpy(out.numpy()))
    result = out if out.ndim == 4 else out.unflatten(2, (row.heads, -1)).transpose(1, 2)

    def call(kept_alive: object = arrays) -> Tensor:
        session.run_with_iobinding(binding)
        return result

    return call
