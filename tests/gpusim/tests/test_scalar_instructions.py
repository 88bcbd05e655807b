"""Scalar instructions against their definitions in the PTX ISA, on whichever driver is loaded."""

import itertools
import math
import re

import numpy as np
import pytest
from nvrtc_compiler import ptx_of

TYPES = {"u": np.uint32, "s": np.int32, "U": np.uint64, "S": np.int64, "w": np.uint16}
TYPES |= {"v": np.int16, "f": np.float32, "d": np.float64, "h": np.float16}
INTEGERS = [0, 1, 2, 7, 31, 32, 33, 64, 0x80, 0x8001, 0x12345678, 2**31, -1, -7, 2**63, 2**63 - 1]
REALS = [0.0, -0.0, 1, -1.5, 2.5, 1 / 3, -0.1, 65519, 65520, 3e9, -1e19, 6e-8, math.inf, math.nan]


def samples(code):
    if code in "fdh":
        with np.errstate(over="ignore"):
            return np.array(REALS).astype(TYPES[code])
    return np.array([x % 2**64 for x in INTEGERS], np.uint64).astype(TYPES[code])


def evaluate(driver, text, signature, columns):
    """Run `text`, whose result is %0 and whose sources follow, once for each row of `columns`."""
    sizes = [np.dtype(TYPES[code]).itemsize for code in signature]
    names = [{2: "short", 4: "int", 8: "long long"}[size] for size in sizes]
    letters = [{2: "h", 4: "r", 8: "l"}[size] for size in sizes]
    parameters = ", ".join(f"{name}* p{i}" for i, name in enumerate(names))
    inputs = ", ".join(f'"{letters[i]}"(p{i}[at])' for i in range(1, len(signature)))
    source = f"""extern "C" __global__ void kernel({parameters}) {{
        const int at = blockIdx.x * blockDim.x + threadIdx.x;
        asm("{{ {text}; }}" : "={letters[0]}"(p0[at]) : {inputs}); }}"""
    rows = len(columns[0])
    out, threads = driver.empty(rows, TYPES[signature[0]]), math.gcd(rows, 224)
    function = driver.load(ptx_of(source, "80"))
    driver.run(function, [out, *map(driver.upload, columns)], threads, rows // threads)
    return out.read()


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def extract(a, position, length, is_signed):
    position, length = position & 255, length & 255
    sign = is_signed and length > 0 and a >> min(position + length - 1, 31) & 1
    bits = (
        a >> (position + i) & 1 if i < length and position + i < 32 else sign for i in range(32)
    )
    return sum(bit << i for i, bit in enumerate(bits))


def permute(a, b, selectors):
    source, nibbles = (
        (b << 32 | a).to_bytes(8, "little"),
        [selectors >> 4 * i & 15 for i in range(4)],
    )
    picked = [255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in nibbles]
    return int.from_bytes(bytes(picked), "little")


def to_single(value, direction):
    """Round a double to f32 towards `direction`."""
    near = np.float32(value)
    overshoots = (float(near) - value) * (direction - value) < 0
    return np.nextafter(near, np.float32(direction)) if overshoots else near


def to_bfloat(value):
    if math.isnan(value):
        return 0x7FFF
    fraction, exponent = np.frexp(value)
    return int(np.float32(np.ldexp(np.rint(fraction * 256), exponent - 8)).view(np.uint32)) >> 16


def to_half(value):
    return 0x7FFF if math.isnan(value) else int(np.float16(value).view(np.uint16))


def to_tf32(value):
    fraction, exponent = np.frexp(value)
    return np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, value)), exponent - 11)


def to_int(value, low, high):
    return 0 if math.isnan(value) else int(min(max(value, low), high))


def compare(test):
    return f".reg .pred p; setp.{test} p, %1, %2; selp.u32 %0, 1, 0, p"


# The instruction, the types of its result and sources, and the result; None means unspecified.
CASES = [
    ("sub.s16", "vvv", lambda a, b: a - b),
    ("add.sat.s32", "sss", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1)),
    ("mul.hi.s32", "sss", lambda a, b: a * b >> 32),
    ("mul.hi.u64", "UUU", lambda a, b: a * b >> 64),
    ("mul.hi.s64", "SSS", lambda a, b: a * b >> 64),
    ("mul.wide.s16", "svv", lambda a, b: a * b),
    ("mad.wide.s32", "SssS", lambda a, b, c: a * b + c),
    ("mad.hi.u32", "uuuu", lambda a, b, c: (a * b >> 32) + c),
    ("div.s32", "sss", lambda a, b: quotient(a, b) if b else None),
    ("rem.s64", "SSS", lambda a, b: a - b * quotient(a, b) if b else None),
    ("div.u64", "UUU", lambda a, b: a // b if b else None),
    ("min.s16", "vvv", min),
    ("max.u64", "UUU", max),
    ("abs.s32", "ss", abs),
    ("shl.b64", "UUu", lambda a, n: a << min(n, 64)),
    ("shr.s32", "ssu", lambda a, n: a >> min(n, 32)),
    ("shr.u16", "wwu", lambda a, n: a >> min(n, 16)),
    ("shf.l.wrap.b32", "uuuu", lambda a, b, n: (b << 32 | a) << (n & 31) >> 32),
    ("shf.r.clamp.b32", "uuuu", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("bfe.u32", "uuuu", lambda a, p, n: extract(a, p, n, False)),
    ("bfe.s32", "uuuu", lambda a, p, n: extract(a, p, n, True)),
    ("bfi.b32 %0, %1, %2, 28, 8", "uuu", lambda a, b: b & 0x0FFFFFFF | a << 28),
    ("prmt.b32", "uuuu", permute),
    ("lop3.b32 %0, %1, %2, %3, 0xCA", "uuuu", lambda a, b, c: a & b | ~a & c),
    ("popc.b64", "uU", int.bit_count),
    ("clz.b32", "uu", lambda a: 32 - a.bit_length()),
    ("bfind.s32", "us", lambda a: (~a if a < 0 else a).bit_length() - 1),
    ("brev.b32", "uu", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("bmsk.clamp.b32", "uuu", lambda at, n: (2 ** min(n, 32) - 1) << min(at, 32)),
    ("szext.wrap.s32", "suu", lambda a, n: signed(a, n & 31) if n & 31 else 0),
    ("sub.cc.u32 %0, %1, %2; subc.u32 %0, 5, 0", "uuu", lambda a, b: 5 - (a < b)),
    ("cvt.s32.s8", "ss", lambda a: signed(a, 8)),
    ("cvt.sat.u16.s64", "wS", lambda a: min(max(a, 0), 65535)),
    (compare("lo.u32"), "uuu", lambda a, b: a < b),
    (compare("ge.s16"), "uvv", lambda a, b: a >= b),
    (compare("lt.s64"), "uSS", lambda a, b: a < b),
    (compare("ne.f32"), "uff", lambda a, b: a < b or a > b),
    (compare("leu.f64"), "udd", lambda a, b: not a > b),
    (compare("gt.f16"), "uhh", lambda a, b: a > b),
    ("set.eq.u32.f32", "uff", lambda a, b: -(a == b)),
    ("max.f32", "fff", lambda a, b: a + b if a == b == 0 else np.fmax(a, b)),
    ("min.NaN.f32", "fff", lambda a, b: -(-a - b) if a == b == 0 else np.minimum(a, b)),
    ("mul.rz.f32", "fff", lambda a, b: to_single(a * b, 0)),
    ("mul.rm.f32", "fff", lambda a, b: to_single(a * b, -math.inf)),
    ("add.sat.f32", "fff", lambda a, b: min(a + b, 1) if a + b > 0 else 0),
    ("div.rn.f32", "fff", np.divide),
    ("sqrt.rn.f64", "dd", np.sqrt),
    ("copysign.f32", "fff", lambda a, b: math.copysign(b, a)),
    ("mul.ftz.f32 %0, %1, 0f00800000", "ff", lambda a: a * (0 if abs(a) < 1 else 2.0**-126)),
    ("mul.f16", "hhh", lambda a, b: a * b),
    ("cvt.rn.f16.f32", "wf", to_half),
    ("cvt.rn.f16.f64", "hd", lambda a: a),
    ("cvt.rn.f16x2.f32", "uff", lambda a, b: to_half(a) << 16 | to_half(b)),
    ("cvt.rn.bf16x2.f32", "uff", lambda a, b: to_bfloat(a) << 16 | to_bfloat(b)),
    ("cvt.rn.relu.bf16.f32", "wf", lambda a: to_bfloat(0 if a < 0 else a) if a else None),
    ("cvt.rna.tf32.f32", "ff", to_tf32),
    ("cvt.f32.f16", "fh", lambda a: a),
    ("cvt.rp.f32.f64", "fd", lambda a: to_single(a, math.inf)),
    ("cvt.rn.f32.u64", "fU", lambda a: np.uint64(a).astype(np.float32)),
    ("cvt.rzi.s32.f32", "sf", lambda a: to_int(a, -(2**31), 2**31 - 1)),
    ("cvt.rni.u32.f32", "uf", lambda a: to_int(np.rint(a), 0, 2**32 - 1)),
    ("cvt.rmi.f32.f32", "ff", np.floor),
]


@pytest.mark.parametrize(("text", "signature", "define"), CASES, ids=[case[0] for case in CASES])
def test_instruction(driver, text, signature, define):
    if "%" not in text:
        text += " " + ", ".join(f"%{i}" for i in range(len(signature)))
    rows = list(itertools.product(*(samples(code) for code in signature[1:])))
    results = evaluate(
        driver, text, signature, [np.array(column) for column in zip(*rows, strict=True)]
    )
    with np.errstate(all="ignore"):
        for row, result in zip(rows, results, strict=True):
            expected = define(*(value.item() for value in row))
            if expected is None:
                continue
            if signature[0] not in "fdh":
                assert (int(result) - int(expected)) % 2 ** (8 * result.itemsize) == 0, row
            elif math.isnan(expected):
                assert math.isnan(result), row
            else:
                assert result.tobytes() == result.dtype.type(expected).tobytes(), row


ORDINARY_CODE = """
struct Inputs { double scale; int table[5]; };
__constant__ float weights[] = {0.5f, -2, 3.25f};
__device__ __noinline__ long long collatz(long long n, int* steps) {
  long long peak = n;
  for (*steps = 0; n != 1; ++*steps) peak = max(peak, n = n % 2 ? 3 * n + 1 : n / 2);
  return peak;
}
extern "C" __global__ void kernel(double* out, const __grid_constant__ Inputs inputs) {
  const int i = threadIdx.x;
  const double x = inputs.scale * (i + 1);
  int steps, n = 0;
  out += 10 * i;
  out[n++] = collatz(i + 1, &steps);
  out[n++] = steps;
  out[n++] = inputs.table[i % 5] * weights[i % 3];
  out[n++] = (long long)(((unsigned __int128)~0ULL * (i + 3) + 0x1234) >> 62);
  out[n++] = expf(x);
  out[n++] = tanhf(x / 8);
  out[n++] = log1pf(x);
  out[n++] = sinf(1e6f * (i + 1));
  out[n++] = pow(x, 2.5);
  out[n++] = __log2f(x + 2) + __fdividef(1, x) + rsqrtf(x) + exp2f(-x);
}"""


@pytest.mark.parametrize("sm", ["80", "120"])
def test_ordinary_code(driver, sm):
    """Calls, divergent loops, wide integers and libdevice, from both of NVRTC's back ends."""
    ptx = re.sub(r"\.target \w+", ".target sm_80", ptx_of(ORDINARY_CODE, sm, "--device-int128"))
    table, scale, threads = [3, 1, 4, 1, 5], 0.375, 50
    inputs = np.array((scale, table), np.dtype([("", "f8"), ("", "i4", 5)], align=True))
    out = driver.empty((threads, 10), np.float64)
    driver.run(
        driver.load(ptx), [out, np.ctypeslib.as_ctypes(inputs.reshape(1).view("u1"))], threads
    )
    for i, row in enumerate(out.read()):
        x, path = scale * (i + 1), [i + 1]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        exact = [max(path), len(path) - 1, table[i % 5] * [0.5, -2, 3.25][i % 3]]
        assert row[:4].tolist() == [*exact, ((2**64 - 1) * (i + 3) + 0x1234) >> 62]
        close = [math.exp(x), math.tanh(x / 8), math.log1p(x), math.sin(1e6 * (i + 1)), x**2.5]
        close.append(math.log2(x + 2) + 1 / x + x**-0.5 + 2**-x)
        np.testing.assert_allclose(row[4:], close, rtol=2**-21)  # Four units in the last place.
