"""The grammar of expressions, and the messages for bad variants. Little here runs a kernel."""

import numpy as np
import pytest
from variants import call_of, check_inference, infer

import attnc

pytestmark = pytest.mark.cpu

TENSORS = {"slope": "f32", "doc": "i32", "pad": "bool"}

BAD_EXPRESSIONS = [
    ("score", "s + slop[h]", 5, 'unknown name "slop"; the nearest is "slope"'),
    ("score", "S + 1", 1, 'the nearest is "s"'),
    ("score", "s + kvlen", 5, 'the nearest is "kv_len"'),
    ("score", "s + sigmod(s)", 5, 'the nearest is "sigmoid"'),
    ("score", "s + clamp(s, 1)", 5, "clamp takes 3 arguments, but is given 2"),
    ("score", "s +", 4, "expected a value, but the text ends"),
    ("score", "(s + 1", 7, 'expected ")"'),
    ("score", "s 1", 3, "expected an operator"),
    ("score", "s; s", 4, "expected the end"),
    ("score", "s ^ 2", 3, "A power is written **"),
    ("score", "s + 2x", 5, '"2x" is not a number'),
    ("score", "s + 010", 5, "octal"),
    ("score", "s + 9223372036854775808", 5, "does not fit"),
    ("score", "s \N{MINUS SIGN} 1", 3, "not printable ASCII"),
    ("score", 's + "x"', 5, 'the character " has no meaning'),
    ("score", "s + slope[s]", 11, "an index must be an integer"),
    ("score", "s + slope[h] + slope[h, i]", 16, "is 2 here, but 1 before"),
    ("score", "s + doc[0, 0, 0, 0, 0]", 5, "limit is 4"),
    ("score", "s[0]", 1, "is no tensor"),
    ("score", "s << 1", 3, "must be an integer"),
    ("score", "s + exp2(-8 * (h + 1) / 12) * (j - i)", 23, "x // y for floor division, or float"),
    ("score", "j / 4", 3, "its result becomes a float"),
    ("score", "d = abs(i - j) / 4; s - (d + 1) % 3", 16, "its result becomes a float"),
    ("score", "s * (1 / 8)", 8, "its result becomes a float"),
    ("score", "s + float(doc[j] / 2)", 18, "its result becomes a float"),
    ("score", "s + int(j / 2)", 11, "its result becomes a float"),
    ("score", "s + floor(j / 2 * 3)", 13, "its result becomes a float"),
    ("score", "i > j ? s : max(j / 2, 1)", 19, "its result becomes a float"),
    ("score", "s + 2 ** (h / 4)", 13, "its result becomes a float"),
    ("keep", "j / kv_len < 0.5", 3, "its result becomes a float"),
    ("keep", "j <= ceil(i / 64) * 64", 13, "its result is rounded"),
    ("keep", "j == round(i / 3)", 14, "its result is rounded"),
    ("score", "i >= j", 1, "use keep"),
    ("keep", "i = j", 1, "To compare, write =="),
    ("keep", "0 < j < i", 7, "comparisons do not chain"),
    ("keep", "i < j == pad[j]", 7, "comparisons do not chain"),
    ("keep", "j & 1 == 0", 3, "one of each"),
    ("keep", "!i == j", 4, "covers only its left side"),
    ("keep", "slope[h]", 1, "no condition"),
    ("keep", "(" * 300 + "j" + ")" * 300, 257, "nested deeper than the limit of 256"),
    ("keep", "j" + "+1" * 300, 512, "nested deeper than the limit of 256"),
]


@pytest.mark.parametrize(
    ("key", "text", "column", "words"), BAD_EXPRESSIONS, ids=lambda x: str(x)[:20]
)
def test_bad_expression_points_at_its_column(key, text, column, words):
    with pytest.raises(attnc.InputError) as raised:
        attnc.supports({key: text, "tensors": TENSORS}, "cpu")
    message, shown, pointer = str(raised.value).split("\n")
    assert message.startswith(f"{key}, column {column}: ")
    assert words in message
    assert (
        shown[pointer.index("^") :][:1]
        == text[column - 1 :][:1].encode("ascii", "replace").decode()
    )


def test_an_expression_of_several_lines_names_the_line():
    with pytest.raises(attnc.InputError, match=r"line 2, column 5: .*\n  s \+ \* x\n {6}\^"):
        attnc.supports({"score": "x = i - j;\r\ns + * x\r\n"}, "cpu")


def test_limits_are_stated():
    sums = (" + ".join(str(100 * row + n) for n in range(100)) for row in range(11))
    for text, words in [
        ("s" + " " * 65536, "limit is 65536"),
        ("softplus(" * 256 + "s" + ")" * 256, "nested deeper than the limit of 256"),
        (f"min({'s, ' * 300} 0)", "nested deeper than the limit of 256"),
        (" + ".join(f"({part})" for part in sums), "distinct operations than the limit of 2000"),
        (" + ".join(f"x{n}" for n in range(17)), "more tensors than the limit of 16"),
    ]:
        with pytest.raises(attnc.InputError, match=words):
            attnc.supports({"score": text}, "cpu")


@pytest.mark.parametrize(
    "keys",
    [
        {"keep": "i / 64 == j / 64"},
        {"keep": "abs(i / 8 - j / 8) <= 1 and slope[j / 2] > 0.5"},
        {"score": "s + slope[(j - i) / 4] + (i / 4 == j / 4) + (j / 4 & 1)"},
        {"score": "s + floor(j / 4) + j // 4 + float(j) / 4 + j / 4.0 + slope[h] / 2 + 8 / 2"},
        {"score": "s + div(j, 4) + div(s, 4)"},
        {"score": "softplus(" * 255 + "s" + ")" * 255},
        {
            "score": " + ".join(
                f"({' + '.join(f'softplus(s * {m}.{n}1)' for n in range(60))})" for m in range(8)
            )
        },
    ],
    ids=lambda keys: str(keys)[:40],
)
def test_unambiguous_divisions_and_expressions_within_the_limits_are_accepted(keys):
    assert attnc.supports(keys | {"tensors": TENSORS}, "cpu")


def test_a_division_is_checked_with_the_dtypes_of_the_call(device, rng):
    call = call_of(rng, "f32", score="s + x[j] / 2")
    check_inference(device, call | {"tensors": {"x": np.float32([1, 2, 3, 5])}})
    with pytest.raises(attnc.InputError, match="column 10: this / divides two integers"):
        infer(device, call | {"tensors": {"x": np.int32([1, 2, 3, 5])}})


def test_precedence_and_other_spellings(device, rng):
    """Both forms are one program, so the second compiles nothing."""
    pairs = [
        ("i < 1 ? 2 : j < 3 ? 4 : 5", "where(i < 1, 2, where(j < 3, 4, 5))"),
        ("i || j && !b", "(i or (j and (not b)))"),
        ("not i < j and h", "(!(j > i)) && h"),
        ("i | j ^ b & h", "i | (j ^ (b & h))"),
        ("i >= j & j != 0", "(j <= i) & (j != 0)"),
        ("i << 1 + j % 3 * 2 - b", "i << ((1 + ((j % 3) * 2)) - b)"),
        ("-i ** 2 + 2 ** -s ** 2", "-(i * i) + pow(2, -(s * s))"),
        ("x[i][0x1] // 2 + +.5e1", "floor(x[i, 1] / 2) + 5.0"),
    ]
    call = call_of(rng, "f32", tensors={"x": np.ones((4, 2), np.int32)})
    compiles = []
    for form in zip(*pairs, strict=True):
        infer(device, call | {"score": "s" + "".join(f" + ({text})" for text in form)})
        compiles.append(attnc.stats()["compiles"])
    assert compiles[0] == compiles[1]


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.int32(values)


PACKED = {"q": ones(4, 6, 8), "k": ones(2, 9, 8), "v": ones(2, 9, 8)}
PACKED |= {"q_offsets": ints(0, 2, 6), "kv_offsets": ints(0, 4, 9)}
PAGED = {"kv_lens": ints(7, 3), "page_table": ints([0, 1], [1, -1])}
BAD_CALLS = [
    ({"softcap": -1}, "softcap is -1"),
    ({"sinks": ones(2)}, "sinks has shape (2), but must have (heads) = (4)"),
    ({"sinks": np.ones(4)}, "sinks has dtype f64"),
    ({"sinks": ints(1, 2, 3, 4)}, "must be floating"),
    ({"sinks": ones(4), "score": "s + sinks[h]"}, "under another name"),
    ({"sinks": ones(4), "tensors": {"sinks": ones(4)}}, "given twice"),
    ({"score": "s + x[h]"}, 'unknown name "x"'),
    (
        {"score": "s + x[h]", "tensors": {"x": ones(4, 1)}},
        "(4, 1), but the expression gives it 1 index",
    ),
    ({"score": "s + x[h]", "tensors": {"x": ones(0)}}, "needs an element"),
    ({"keep": "x[0, j]", "tensors": {"x": np.broadcast_to(True, (2**16, 2**16))}}, "2^31"),
    ({"keep": "j <= diag"}, "diag needs it when q_len (3) and kv_len (5)"),
    *(({"tensors": {name: ones(1)}}, "may not be named") for name in ["j", "q", "d_x", "a;b", ""]),
    ({"kv_lens": ints(1, 2, 3)}, "kv_lens has shape (3), but must have (batch) = (2)"),
    ({"kv_lens": ones(2)}, "must be i32"),
    ({"kv_lens": ints(1, 2, 3, 4)[::2]}, "the last must be 1"),
    ({"kv_lens": ints(5, 6)}, "kv_lens[1] is 6, but must be from 0 to 5"),
    ({"kv_lens": np.array([2**32 + 1, 1])}, "kv_lens[0] is 2147483647"),
    ({"kv_lens": ints(5, 5), "causal": True}, "each sequence has lengths of its own"),
    ({"kv_offsets": ints(0, 1, 2)}, "kv_offsets needs q_offsets"),
    ({"q_offsets": ints(0, 1, 2)}, "with q_offsets must have (heads, total length, dim)"),
    (PACKED | {"q_offsets": ints(0, 4, 3)}, "q_offsets[2] is 3, but must be from 4"),
    (PACKED | {"kv_offsets": ints(0, 4, 10)}, "kv_offsets[2] is 10"),
    (PACKED | {"kv_offsets": ints(0, 9)}, "must have (batch + 1) = (3)"),
    (PACKED | {"kv_offsets": None}, "If k is packed too, pass kv_offsets"),
    (PACKED | {"kv_lens": ints(5, 5)}, "kv_lens[0] is 5, but must be from 0 to 4"),
    (PACKED | {"mask": ones(1)}, "mask does not go with q_offsets"),
    (PAGED | {"kv_lens": None}, "page_table needs kv_lens"),
    (PAGED | {"kv_lens": ints(7, 6)}, "page_table[1, 1] is -1, but k has 2 pages"),
    (PAGED | {"kv_lens": ints(11, 3)}, "from 0 to 10"),
    (PAGED | {"page_size": 16}, "page_size 5, but the spec says 16"),
    ({"page_size": 5}, "page_table is missing"),
]


@pytest.mark.parametrize(("changes", "words"), BAD_CALLS, ids=[words for _, words in BAD_CALLS])
def test_bad_call_is_explained_and_launches_nothing(changes, words):
    before = attnc.stats()
    with pytest.raises(attnc.InputError) as raised:
        attnc.attention(
            **{"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 8)} | changes
        )
    assert words in str(raised.value)
    assert attnc.stats() == before


def test_pages_have_no_derivative():
    q = ones(2, 2, 5, 8)
    saved = attnc.forward(q, q, q, **PAGED)
    for derive in lambda: attnc.backward(saved, q), lambda: attnc.jvp(saved, {"q": q}):
        with pytest.raises(attnc.UnsupportedError, match="page_table has no derivative"):
            derive()


LEARNED = {"score": "s + x[h]", "tensors": {"x": "f32"}}


@pytest.mark.parametrize(
    ("spec", "target", "direction", "reason"),
    [
        (PAGED, "sm_90", {}, ""),
        (PAGED, "cpu", {"backward": True}, "no derivative"),
        (PAGED, "sm_80", {"jvp": True}, "no derivative"),
        (PAGED | {"kv_offsets": "i32", "q_offsets": np.int64}, "cpu", {}, "Pass only one"),
        ({"q_offsets": "i32", "mask": "bool"}, "cpu", {}, "mask does not go"),
        ({"kv_lens": "i32", "causal": True}, "cpu", {}, "align is missing"),
        ({"keep": "j < 3", "kv_len": 2**29}, "cpu", {}, "at most 268435456"),
        ({"score": "s + x[h]"}, "cpu", {}, 'unknown name "x"'),
        ({"sinks": "f64"}, "sm_80", {}, "sinks has dtype f64"),
        (LEARNED | {"deterministic": True}, "sm_90", {"backward": True}, "gradient of x"),
        (LEARNED | {"deterministic": True}, "sm_90", {"jvp": True}, ""),
        (LEARNED | {"deterministic": True}, "cpu", {"backward": True}, ""),
        ({"dtype": "bf16", "batch_invariant": True, "kv_len": 2**21}, "sm_90", {}, "1048576"),
        ({"head_dim": 512}, "sm_80", {"backward": True}, ""),
    ],
)
def test_supports(spec, target, direction, reason):
    support = attnc.supports(spec, target, **direction)
    assert bool(support) == (not reason)
    assert reason in support.reason
