"""Kernels that other compilers made must give the right numbers, on whichever driver is loaded.

Run it under gpusim to calibrate the simulator, or on a GPU to check these expectations.
GPUSIM_CORPUS names the file that make_corpus.py wrote.
"""

import ctypes as c
import json
import os
import pathlib
import re

import numpy as np
import pytest

CORPUS = json.loads(pathlib.Path(os.environ["GPUSIM_CORPUS"]).read_text())
DRIVER_TYPE_OF_TRITON_TYPE = {8: 10, 9: 8, 10: 9}
PRECISION = {"fp32": 11, "fp16": 11, "bf16": 8, "fp8e4nv": 4, "fp8e5": 3}  # fp32 is read as tf32.


def rounded(values, dtype):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fraction, PRECISION[dtype])), exponent - PRECISION[dtype])


def encoded(values, dtype):
    """The bits of values that `dtype` holds exactly."""
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    if dtype == "fp8e5":
        return (values.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8)
    if dtype == "fp8e4nv":
        half = (values / 256).astype(np.float16).view(np.uint16)  # The biases differ by eight.
        return ((half >> 8 & 0x80) | (half >> 7 & 0x7F)).astype(np.uint8)
    return values.astype({"fp16": np.float16, "fp32": np.float32}[dtype])


class Case:
    """One kernel, with the means to feed and launch it."""

    def __init__(self, driver, name):
        self.driver, self.info = driver, CORPUS["kernels"][name]
        self.ptx = CORPUS["modules"][self.info["module"]]
        self.constants = self.info.get("constexprs")
        self.dtype = re.search(r"(?:fp|bf)\w+", self.info.get("types", ["fp16"])[0]).group()
        self.maps = iter(self.info.get("tensor_maps") or [])
        self.random = np.random.default_rng(1)

    def integers(self, *shape):
        """Small whole numbers, whose products sum exactly in any order and rounding."""
        return self.random.integers(-2, 3, shape).astype(np.float64)

    def upload(self, values):
        return self.driver.upload(encoded(values, self.dtype))

    def descriptor(self, buffer):
        """Triton passes the map, then each extent, then each stride in elements."""
        meta = next(self.maps)
        data_type = DRIVER_TYPE_OF_TRITON_TYPE.get(meta["elem_type"], meta["elem_type"])
        strides = [int(np.prod(buffer.shape[i + 1 :])) for i in range(len(buffer.shape))]
        tensor_map = self.driver.tensor_map(buffer, data_type, meta["block_size"], meta["swizzle"])
        return [tensor_map, *map(c.c_int32, buffer.shape), *map(c.c_int64, strides)]

    def run(self, *arguments):
        scratch = [c.c_uint64(0), c.c_uint64(0)]
        function = self.driver.load(self.ptx, self.info["entry"])
        self.driver.run(
            function, [*arguments, *scratch], self.info["threads"], 1, self.info["shared"]
        )


def check_matmul(case):
    m, n, k, a_transposed, b_transposed = (case.constants[x] for x in ("M", "N", "K", "TA", "TB"))
    a, b, out = case.integers(m, k), case.integers(k, n), case.driver.empty((m, n), np.float32)
    case.run(case.upload(a.T if a_transposed else a), case.upload(b.T if b_transposed else b), out)
    np.testing.assert_array_equal(out.read(), a @ b)


def check_chain(case):
    a, b, v = (case.integers(64, 64) for _ in range(3))
    out = case.driver.empty((64, 64), np.float32)
    case.run(case.upload(a), case.upload(b.T), case.upload(v.T), out)
    np.testing.assert_array_equal(out.read(), rounded(a @ b, case.dtype) @ v)


def check_tma_copy(case):
    """The tile hangs over two edges: of the source, which fills, and of the target, which clips."""
    width = int(re.search(r"\[64, (\d+)\]", case.info["types"][0]).group(1))
    row, column = 40, 8
    source, target = case.integers(70, width + 8 - 8 * (width > 8)), case.integers(90, width + 8)
    if width > 16:
        source, target = source[:, : width - 8], target[:, :width]
    src, dst = case.upload(source), case.upload(target)
    case.run(*case.descriptor(src), *case.descriptor(dst), c.c_int32(row), c.c_int32(column))
    padded = np.zeros_like(target)
    padded[: source.shape[0], : source.shape[1]] = source
    tile = np.s_[row : row + 64, column : column + width]
    target[tile] = 2 * padded[tile] + 1 + (target[tile] if case.constants["ADD"] else 0)
    np.testing.assert_array_equal(dst.read(), target)


def check_pipelined_matmul(case):
    n, steps = case.constants.get("N", 64), 5
    a, b = case.integers(64, steps * n), case.integers(steps * n, n)
    out = case.driver.empty((64, n), np.float16)
    maps = [part for x in (case.upload(a), case.upload(b), out) for part in case.descriptor(x)]
    case.run(*maps, c.c_int32(steps * n if case.constants else steps))
    np.testing.assert_array_equal(out.read(), a @ b)


def check_attention(case):
    keys, depth, scale = 300, case.constants["D"], 0.125
    shapes = (64, depth), (keys, depth), (keys, depth)
    q, k, v = (rounded(case.random.standard_normal(shape), "bf16") for shape in shapes)
    key_values = [case.upload(x[None, None]) for x in (k, v)]
    if case.constants["TMA"]:
        key_values = [part for x in key_values for part in case.descriptor(x)]
    out = case.driver.empty((64, depth), np.uint16)
    case.run(case.upload(q), *key_values, out, c.c_int32(keys), c.c_float(scale))
    weights = np.exp2(scale * q @ k.T)
    weights /= weights.sum(1, keepdims=True)
    result = (out.read().astype(np.uint32) << 16).view(np.float32)
    # Two roundings to bf16, of the weights and of the result, each within 2^-8.
    bound = 2.0**-8 * (weights @ np.abs(v) + np.abs(weights @ v))
    np.testing.assert_array_less(np.abs(result - weights @ v), bound)


def check_cute_tile(case):
    a, b = case.integers(64, 64), case.integers(128, 64)
    out = case.driver.empty((64, 128), np.float32)
    case.run(case.upload(a), case.upload(b), out)
    np.testing.assert_array_equal(out.read(), a @ b.T)


CHECKS = {
    "matmul": check_matmul,
    "chain": check_chain,
    "tma_copy": check_tma_copy,
    "tma_matmul": check_pipelined_matmul,
    "specialised": check_pipelined_matmul,
    "attention": check_attention,
}


def test_the_corpus_is_complete():
    assert len(CORPUS["kernels"]) == 55


@pytest.mark.parametrize("name", CORPUS["kernels"])
def test_kernel_gives_the_right_numbers(driver, name):
    case = Case(driver, name)
    sm, specific = re.search(r"\.target sm_(\d+)(a?)", case.ptx).groups()
    if driver.sm() < int(sm) or (specific and driver.sm() != int(sm)):
        pytest.skip(f"needs sm_{sm}{specific}")
    check = check_cute_tile if name.startswith("cute") else CHECKS[case.info["entry"]]
    check(case)
