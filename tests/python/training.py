"""Runs a forward and its backward in poisoned memory, and judges the gradients."""

import contextlib

import ml_dtypes
import numpy as np
import reference
from harness import DENSE, Output, assert_each_within, assert_right, assert_within, keywords
from reference import TOLERANCE, precision_of

import attnc
from attnc import _core
from attnc._libraries import LIBRARY_OF


def random_d_out(rng, q, v):
    return rng.standard_normal((*q.shape[:-1], v.shape[-1])).astype(q.dtype)


def random_d_lse(rng, q):
    return rng.standard_normal(q.shape[:-1]).astype(precision_of(q))


def statistics_shape(*inputs):
    capsules = (LIBRARY_OF[type(x)].export("input", x, 0) for x in inputs)
    return _core.result_layout(_core.Spec.parse("{}"), "statistics", *capsules, None)[0]


def step(device, q, k, v, mask, d_out, d_lse=None, *, wrt=None, layouts=None, **spec):
    """Gives "out", "lse" if there is a `d_lse`, and each gradient under its input's name."""
    inputs = {"q": q, "k": k, "v": v, "mask": mask}
    wrt = wrt or [name for name, x in inputs.items() if x is not None and x.dtype != bool]
    models = {name: inputs[name] for name in wrt} | {"out": d_out, "lse": d_lse}
    outputs = {
        name: Output(device, x.shape, x.dtype, (layouts or {}).get(name, DENSE))
        for name, x in models.items()
        if x is not None
    }
    statistics = Output(device, statistics_shape(q, k, v), precision_of(q))
    saved = attnc.forward(
        **{name: device.put(x) for name, x in inputs.items()},
        **{name: outputs[name].array for name in outputs.keys() - wrt},
        statistics=statistics.array,
        **keywords(**spec),
    )
    gradients = {name: outputs[name].array for name in wrt}
    arguments = {"d_out": device.put(d_out), "d_lse": device.put(d_lse), "out": gradients}
    workspace = Output(device, [attnc.workspace_bytes(saved, **arguments)], np.uint8)
    attnc.backward(saved, **arguments, workspace=workspace.array)
    statistics.read()
    workspace.read()
    return {name: output.read() for name, output in outputs.items()}


@contextlib.contextmanager
def naming(name):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def norm_for(gradient, d_out, vanishing_rows=False):
    """What an error is divided by: the gradient's norm, with `d_out` in place of what vanishes."""
    parts = gradient, d_out, d_out[vanishing_rows]
    own, given, lost = (np.linalg.norm(np.nan_to_num(x.astype(np.float64))) for x in parts)
    return np.hypot(own, lost) if own > 1e-9 * given else given


def sizes_of_terms(q, k, v, mask, d_out, d_lse=None, **spec):
    """For each element of each gradient, the root of the sum of the squares of its terms."""
    parts = reference.softmax(q, k, mask, **spec)
    p = parts.terms / parts.total
    weights, values = p * parts.dropout, reference.for_each_query_head(v, q)
    q2, k2, d_out2 = (x.astype(np.float64) ** 2 + 1 for x in (q, k, d_out))
    d_p2 = d_out2 @ (values**2 + 1).mT * parts.dropout**2
    mean2 = (d_out2 * (weights @ values) ** 2).sum(-1) + (0 if d_lse is None else d_lse**2)
    d_scores2 = p**2 * (d_p2 + mean2[..., None])
    squares = reference.passed_back(q2, k2, mask, d_out2, weights**2, d_scores2, parts.scale**2)
    return {name: np.sqrt(x) for name, x in squares.items()}


def assert_gradients_right(actual, q, k, v, mask, d_out, d_lse=None, **spec):
    """For inputs of unit variance. As in the forward, each element is checked too."""
    tolerance = 2 * TOLERANCE[q.dtype.type]
    expected = reference.gradients(q, k, v, mask, d_out, d_lse, **spec)
    sizes = sizes_of_terms(q, k, v, mask, d_out, d_lse, **spec)
    # A softmax over one key is constant, yet the rounding of `out` leaves that row a residue.
    one_key = np.count_nonzero(reference.softmax(q, k, mask, **spec).terms, -1) == 1
    for name in sorted(actual.keys() & expected.keys()):
        wanted, size = expected[name], sizes[name]
        stored = TOLERANCE[actual[name].dtype.type]  # An f32 mask may go with f64 inputs.
        bound = max(tolerance, 2 * stored)
        underflow = np.where(size > 0, 8 * float(ml_dtypes.finfo(q.dtype).smallest_subnormal), 0)
        norm = norm_for(wanted, d_out, name != "v" and one_key)
        with naming(f"d_{name}"):
            assert_within(actual[name], wanted, bound, norm)
            assert_each_within(actual[name], wanted, bound * (abs(wanted) + size) + underflow)


def assert_lse_right(actual, q, k, mask=None, **spec):
    expected = reference.softmax(q, k, mask, **spec).lse
    tolerance = TOLERANCE[precision_of(q)]
    assert actual.dtype == precision_of(q)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg="lse")


def check_step(device, q, k, v, mask, d_out, d_lse=None, *, wrt=None, layouts=None, **spec):
    actual = step(device, q, k, v, mask, d_out, d_lse, wrt=wrt, layouts=layouts, **spec)
    with naming("out"):
        assert_right(actual["out"], q, k, v, mask, **spec)
    if d_lse is not None:
        assert_lse_right(actual["lse"], q, k, mask, **spec)
    assert_gradients_right(actual, q, k, v, mask, d_out, d_lse, **spec)
    return actual


def check_backward(device, rng, q, k, v, mask=None, **options):
    return check_step(device, q, k, v, mask, random_d_out(rng, q, v), **options)


def check_step_on_any_values(device, q, k, v, mask, d_out, **spec):
    """For inputs on which rounding alone may cost more than the usual tolerance."""
    actual = step(device, q, k, v, mask, d_out, **spec)
    rounded = reference.gradients_with_flash_roundings(q, k, v, mask, d_out, **spec)
    for name, expected in reference.gradients(q, k, v, mask, d_out, **spec).items():
        norm = norm_for(expected, d_out)
        rounding = reference.relative_error(rounded[name], expected, norm)
        with naming(f"d_{name}"):
            assert_within(actual[name], expected, 2 * max(TOLERANCE[q.dtype.type], rounding), norm)
    return actual
