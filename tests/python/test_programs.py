"""`score`, `keep`, softcap and sinks."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import reference
from harness import Layout, Output, assert_right, assert_same_bits, normal
from random_variants import RandomVariant
from training import statistics_shape
from variants import Step, call_of, check_inference, check_training, infer, placed

import attnc

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/variants").glob("*.py"))


def call_in(example, monkeypatch):
    """Runs the example, and gives the call that it made."""
    calls = []
    with monkeypatch.context() as patch:
        for name in "attention", "forward":

            def record(q, k, v, *, real=getattr(attnc, name), **keywords):  # noqa: B008
                calls.append({"q": q, "k": k, "v": v} | keywords)
                return real(q, k, v, **keywords)

            patch.setattr(attnc, name, record)
        runpy.run_path(str(example))
    (call,) = calls
    return call | (
        {"tensors": {"sinks": call.pop("sinks")}, "sinks": None} if "sinks" in call else {}
    )


@pytest.mark.everywhere
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example(device, rng, example, monkeypatch):
    call = call_in(example, monkeypatch)
    dtype = np.float32 if device.name == "cpu" else reference.DTYPES["bf16"]
    check_training(device, rng, call | {name: call[name].astype(dtype) for name in "qkv"})


@pytest.mark.everywhere
def test_random_variant(device, variant_number, set_threads):
    variant = RandomVariant(variant_number, device.dtypes)
    call = variant.draw_call()
    with np.printoptions(threshold=0, edgeitems=0):
        print(variant.kind, call)
    set_threads(variant.pick(1, 16))
    if variant.kind == "paged" or device.name == "cpu":
        check_inference(device, call)
    if variant.kind != "paged":
        jvp = device.name == "cpu" or variant_number % 2 == 1
        check_training(device, variant.rng, call, lse=variant.chance(0.4), jvp=jvp)


# Each is read for a table `x`, so that its derivative is checked too. Each element of that
# is held to its own size, which f32 cannot meet where the terms of a slope happen to cancel.
FUNCTIONS = [
    "sqrt(exp(y) + 0.1) - rsqrt(exp(y / 2) + 0.5) - exp2(-y / 2) + expm1(y / 3)",
    "log(abs(y) + 0.1) + log2(abs(y) + 1) - log10(abs(y) + 0.1) + log1p(abs(y) - 0.4)",
    "sin(3 * y) + cos(y) + tan(y / 5) + tanh(y) + sigmoid(4 * y) - softplus(y) + relu(y)",
    "floor(y) - ceil(y) + round(y) - trunc(y) + sign(y) + y % 0.75 + y % -1.5 + y // 2",
    "fmod(y, 0.75) + clamp(y, -1.1, 0.6) + min(y, 0.3, s) + max(y, -0.2) + int(y) * bool(y)",
    "y ** 2 / 4 + y ** 3 / 20 + pow(abs(y) + 1, 0.5) + 1.5 ** y + (y - 9) ** -1 + isnan(y)",
    "round(j * 0.5 - 9) % 3 + (j - 20) // 7 % 4 + fmod(j - 20, 3) + (i - j) ** 2 % 3 + j // i % 2",
    "((j << i) % 5 + (-j >> i) % 3 + (j << 70 - i) % 7 + (~j & 3 | i ^ j) % 4) * 0.25 + y",
    "bf16(y) + f16(y) * y + f32(y) + y % (x[j, i] + 9) + 17 % (y - 9) + fmod(23.5, y + 9)",
]


@pytest.mark.cpu
@pytest.mark.parametrize("number", range(len(FUNCTIONS)))
def test_functions(device, rng, number):
    dtype = "f64" if number % 2 else "f32"
    score = f"y = x[i, j]; s + {FUNCTIONS[number]}"
    call = call_of(rng, dtype, 1, 1, 20, 8, kv_len=40, score=score)
    Step(device, rng, call | {"tensors": {"x": normal(rng, (20, 40), dtype)}}).check_backward(
        ["q", "x"]
    )


@pytest.mark.cuda
def test_all_functions_in_one_kernel(device, rng):
    cases = "".join(f"where(h == {n}, {text}, " for n, text in enumerate(FUNCTIONS))
    score = f"y = x[i, j]; s + {cases}0{')' * len(FUNCTIONS)}"
    call = call_of(rng, "f32", 1, len(FUNCTIONS), 20, 8, kv_len=40, score=score)
    Step(device, rng, call | {"tensors": {"x": normal(rng, (20, 40), "f32")}}).check_backward(["x"])


@pytest.mark.cpu
@pytest.mark.parametrize(
    "function", ["sigmoid(y)", "softplus(-abs(y))", "expm1(-abs(y))", "tanh(y)"]
)
def test_functions_are_finite_at_extremes(device, rng, function):
    x = np.float32([1e-30, -1e-9, 1e-4, 88, -88, 200, -200, 1e30, -1e30])
    call = call_of(rng, "f32", 1, 1, 8, 8, kv_len=len(x), score=f"y = x[j]; s + {function}")
    Step(device, rng, call | {"tensors": {"x": x}}).check_backward(["x"])


@pytest.mark.cpu
@pytest.mark.parametrize("function", ["log1p", "expm1"])
def test_functions_keep_the_digits_of_tiny_values(device, rng, function):
    tensors = {"x": np.float32([1e-20, -3e-9, 5e-8, 2e-7, -1e-5, 1e-3, 0.3, 0.7])}
    score = f"s + {function}(x[j]) / x[j]"
    check_inference(device, call_of(rng, "f32", 1, 1, 8, 8, score=score, tensors=tensors))


def test_indices_out_of_range_wrap_once_and_are_clamped(device, rng):
    far = np.int64([-(2**63), -(2**32), -8, -7, -1, 0, 6, 7, 2**31, 2**32 + 1, 2**63 - 1])
    table = Layout(steps=(1, 1, -1, 2))(normal(rng, (1, 1, 5, 7), "f32"))[0, 0]
    score = "s + table[i - 20, far[j % 11]] + table[int(1e30 * (j - 9)), j * 1000000007]"
    tensors = {"far": far, "table": table}
    check_training(device, rng, call_of(rng, "f16", 1, 2, 40, 32, score=score, tensors=tensors))


def test_nan_under_hidden_scores_has_no_effect(device, rng):
    """The score is NaN above the diagonal, and so are its derivatives."""
    bias = normal(rng, (70, 70), "f32")
    i, j = np.indices(bias.shape)
    bias[(i + j) % 3 == 0] = np.nan
    score = "s * sqrt(i - j + 1) / 4 + w[h] * log(i - j + 1) + bias[i, j] * w[0]"
    keywords = {"score": score, "keep": "(i + j) % 3 != 0", "causal": True}
    tensors = {"bias": bias, "w": np.float32([0.5, -0.25])}
    check_training(device, rng, call_of(rng, "bf16", 1, 2, 70, 32, **keywords, tensors=tensors))


@pytest.mark.cpu
def test_nan_on_the_side_not_taken_has_no_effect(device, rng):
    score = "where(s > 0.5, log(s) * w[0], s) + where(j > i, w[1] / (j - i), 0)"
    tensors = {"w": np.float32([0.5, -0.25])}
    check_training(device, rng, call_of(rng, "f32", 1, 1, 40, 8, score=score, tensors=tensors))


@pytest.mark.cpu
def test_nan_in_a_visible_score_reaches_its_row(device, rng):
    out = infer(device, call_of(rng, "f32", 1, 1, 4, 8, score="i == 2 && j == 1 ? nan : s"))
    assert np.isnan(out[0, 0]).all(-1).tolist() == [False, False, True, False]


@pytest.mark.cpu
@pytest.mark.parametrize(
    "keywords",
    [
        {"score": "where(j <= i - 3, s, -inf)"},
        {"score": "0"},
        {"score": "x[j]"},
        {"score": "s + floor(x[j]) + (x[i] > 0)"},
        {"keep": "x[j] > 0"},
        {"keep": "false"},
        {"keep": "s > -0.5 and j != 3", "softcap": 2, "score": "2 * s"},
    ],
    ids=str,
)
def test_programs_that_leave_an_input_without_a_gradient(device, rng, keywords):
    tensors = {"x": normal(rng, 30, "f32")}
    check_training(
        device, rng, call_of(rng, "f32", 1, 2, 30, 8, **keywords, tensors=tensors), lse=True
    )


@pytest.mark.cpu
def test_sixteen_tensors_of_rank_four(device, rng):
    tensors = {f"x{n}": normal(rng, (2, 2, 9, 9), "f32") / 4 for n in range(16)}
    score = "s + " + " + ".join(f"{name}[b, h, i, j]" for name in tensors)
    call = call_of(rng, "f32", 2, 2, 9, 8, score=score, tensors=tensors)
    Step(device, rng, call).check_backward(["x15"])


@pytest.mark.cpu
def test_a_value_that_is_reused_many_times(device, rng):
    """Written out as a tree, each expression would have 2^40 operations."""
    steps = "".join(f"x{n + 1} = x{n} * 0.5 + x{n} * 0.51; " for n in range(40))
    masks = "".join(f"m{n + 1} = m{n} && (m{n} || j != {n}); " for n in range(20))
    masks += "".join(f"m{n + 1} = m{n} && m{n}; " for n in range(20, 40))
    expressions = {"score": f"x0 = s; {steps} x40", "keep": f"m0 = j <= i; {masks} m40"}
    check_training(device, rng, call_of(rng, "f32", 1, 1, 9, 8, **expressions))


@pytest.mark.everywhere
def test_nested_functions(device, rng):
    score = "s"
    for function in ["softplus", "sigmoid", "log1p", "expm1"] * 2:
        score = f"{function}({score})"
    check_training(device, rng, call_of(rng, "f32", 1, 1, 9, 8, score=f"s + 4 * {score}"))


def evaluate_elementwise(device, dtype, expression, **tensors):
    """With one key and zero inputs, the log-sum-exp is the score. x is `x[i]`, and y is `y[i]`."""
    q = np.zeros((1, 1, len(tensors["x"]), 8), dtype)
    names = {f"{name}s": values for name, values in tensors.items()}
    score = "".join(f"{name} = {name}s[i]; " for name in tensors) + expression
    call = placed(device, {"q": q, "k": q[:, :, :1], "v": q[:, :, :1], "tensors": names})
    lse = Output(device, q.shape[:-1], dtype)
    out = Output(device, q.shape, dtype)
    statistics = Output(device, statistics_shape(q, q, q), dtype)
    attnc.forward(**call, score=score, out=out.array, lse=lse.array, statistics=statistics.array)
    return lse.read().ravel()


def check_exact_values(device, dtype, expression, expected, **tensors):
    """Compares in the kernel, since the log-sum-exp is rounded and cannot hold inf or NaN."""
    comparison = "r == expected and 1 / r == 1 / expected or isnan(r) and isnan(expected)"
    text = f"r = {expression}; float({comparison})"
    is_equal = evaluate_elementwise(device, dtype, text, expected=expected, **tensors) > 0.5
    assert is_equal.all(), {name: values[~is_equal][:9] for name, values in tensors.items()}


def get_compute_dtypes(device):
    return [np.float32, np.float64] if device.name == "cpu" else [np.float32]


@pytest.mark.everywhere
def test_float_remainders_are_numpys(device, rng):
    magnitudes = [0, 1e-44, 1e-30, 0.1, 0.75, 1, 2, 5, 7, 2**24 - 1, 1e9, 3e38, np.inf, np.nan]
    values = [*magnitudes, *(-x for x in magnitudes), *rng.standard_normal(6) * 100]
    for dtype in get_compute_dtypes(device):
        x, y = (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))
        with np.errstate(all="ignore"):
            check_exact_values(device, dtype, "x % y", np.mod(x, y), x=x, y=y)
            check_exact_values(device, dtype, "x % 4", np.mod(x, 4), x=x)
            check_exact_values(device, dtype, "fmod(x, y) + 0.0", np.fmod(x, y) + 0, x=x, y=y)


@pytest.mark.everywhere
@pytest.mark.parametrize("function", ["f16", "bf16", "f32"])
def test_rounding_to_a_dtype(device, rng, function):
    half_dtype = reference.DTYPES["bf16" if function == "bf16" else "f16"]
    with np.errstate(all="ignore"):
        representable = np.arange(0, 2**16, 61, dtype=np.uint16).view(half_dtype).astype(np.float32)
        ties = np.concatenate([representable * np.float32(1 + 2.0**-n) for n in (8, 11)])
        edges = np.float32([65519.9, 65520, 2**-25, -(2**-25), 3 * 2**-25, 3.4e38, -np.inf, np.nan])
        x = np.concatenate([representable, ties, edges, normal(rng, 200, "f32")])
        for dtype in get_compute_dtypes(device):
            # NumPy rounds float64 to bfloat16 by way of float32, so only f32 gets more digits.
            values = x.astype(dtype) * (1 + 1e-9 * (function == "f32"))
            expected = values.astype(reference.DTYPES[function]).astype(dtype)
            check_exact_values(device, dtype, f"{function}(x)", expected, x=values)


@pytest.mark.everywhere
def test_softcap_comes_before_the_mask(device):
    q, k = np.zeros((2, 1, 1, 2, 1), np.float32)
    v, mask = np.float32([1, 100]).reshape(k.shape), np.float32([0, -np.inf])
    assert infer(device, {"q": q, "k": k, "v": v, "mask": mask, "softcap": 1}).ravel().tolist() == [
        1,
        1,
    ]


def test_sinks_of_any_size_beside_rows_with_no_key(device, rng):
    tensors = {"sinks": np.float32([-np.inf, -1e30, 0, 3, 200, 1e30])}
    keywords = {"causal": True, "align": "bottom_right", "tensors": tensors}
    call = call_of(rng, "f32", 1, 6, 24, 16, kv_heads=2, kv_len=20, **keywords)
    check_training(device, rng, call, lse=True)


@pytest.mark.cpu
def test_no_keys_give_zeros_in_every_direction(device, rng):
    tensors = {
        "sinks": np.float32([1, 2]),
        "x": np.ones((2, 0), np.float32),
        "w": np.ones(3, np.float32),
    }
    call = call_of(rng, "f32", 1, 2, 5, 8, kv_len=0, score="s + x[h, j] * w[h]", tensors=tensors)
    out, gradients = check_training(device, rng, call)
    assert not any(x.any() for x in (out, *gradients.values()))


def test_new_values_names_and_spellings_compile_nothing(device, rng):
    def call(name, text, heads, cap):
        tensors = {name: normal(rng, heads, "f32") / 16}
        return call_of(rng, "f16", 1, heads, 40, 32, score=text, softcap=cap, tensors=tensors)

    check_inference(device, call("slope", "s + slope[h] * (j - i)", 2, 3))
    before = attnc.stats()["compiles"]
    check_inference(device, call("m", "ahead = j-i; unused = exp(s); (s + m[h]*ahead)", 3, 50))
    assert attnc.stats()["compiles"] == before


@pytest.mark.cpu
def test_types_of_tensors_are_part_of_the_kernel(device, rng):
    for dtype in np.float32, np.int32, np.int64, np.float16, bool:
        tensors = {"x": np.arange(9).astype(dtype)}
        check_inference(
            device, call_of(rng, "f32", 1, 1, 9, 8, score="s + x[j] / 2.0", tensors=tensors)
        )


@pytest.mark.cpu
def test_causal_expression_has_the_bits_of_causal(device, rng):
    call = call_of(rng, "f32", 1, 2, 150, 16, kv_len=200, align="bottom_right")
    out = infer(device, call | {"keep": "j <= diag"})
    assert_right(out, *(call[name] for name in "qkv"), causal=True, align="bottom_right")
    assert_same_bits(out, infer(device, call | {"causal": True}))


@pytest.mark.parametrize(("dtype", "dim", "v_dim"), [("bf16", 512, 512), ("f32", 328, 500)])
def test_head_dims_above_256(device, rng, dtype, dim, v_dim):
    call = call_of(rng, dtype, 1, 2, 70, dim, kv_heads=1, v_dim=v_dim, causal=True)
    check_training(device, rng, call)


@pytest.mark.cuda
def test_deterministic_refuses_only_the_gradient_of_a_table(device, rng):
    keywords = {"score": "s + x[j]", "tensors": {"x": normal(rng, 9, "f32")}, "deterministic": True}
    call = call_of(rng, "f16", 1, 1, 9, 16, **keywords)
    step = Step(device, rng, call)
    step.check_backward(["q"])
    with pytest.raises(attnc.UnsupportedError, match="gradient of x in no fixed order"):
        attnc.backward(step.saved, placed(device, call["q"]), wrt=["q", "x"])
