"""Small ONNX models, made from the arrays that they will be given."""

import numpy as np
import reference
from onnx import helper


def model_of(nodes, inputs, outputs, opset=25, **graph_keywords):
    """`outputs` has a dtype for each name."""

    def described(name, dtype, shape=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [described(name, array.dtype, array.shape) for name, array in inputs.items()],
        [described(name, dtype) for name, dtype in outputs.items()],
        **graph_keywords,
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("attnc", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def draw(rng, dtype=np.float32, **shapes):
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def assert_close(actual, expected, slack=1):
    """Gradients get a slack of 2."""
    assert actual.shape == expected.shape
    tolerance = slack * reference.TOLERANCE[actual.dtype.type]
    assert reference.relative_error(actual, expected) <= tolerance
