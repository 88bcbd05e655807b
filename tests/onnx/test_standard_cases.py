"""The Attention cases of the installed onnx package, with its expected values and tolerances."""

import numpy as np
import onnx
import onnx.backend.test.case.node.attention
import pytest
from ml_dtypes import bfloat16
from onnx.backend.test.case import node as node_cases

# The `_expanded` twins hold the op's definition in other ops, and no Attention node.
CASES = {
    case.name: case
    for case in node_cases._NodeTestCases
    if [node.op_type for node in case.model.graph.node] == ["Attention"]
}


def without_scores(model):
    """Drops qk_matmul_output, the whole matrix of scores, which attnc exists not to store."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if len(model.graph.node[0].output) == 4:
        model.graph.output.pop()
    return model


def test_finds_the_cases():
    assert len(CASES) > 70


@pytest.mark.parametrize("name", CASES)
def test_case(name, run):
    case = CASES[name]
    ((inputs, outputs),) = case.data_sets
    names = [value.name for value in case.model.graph.input]
    results = run(without_scores(case.model), dict(zip(names, inputs, strict=True)))
    for actual, expected in zip(results, outputs, strict=False):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        rtol = max(case.rtol, 2**-6) if actual.dtype == bfloat16 else case.rtol  # As onnx's runner.
        np.testing.assert_allclose(
            actual.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=case.atol
        )
