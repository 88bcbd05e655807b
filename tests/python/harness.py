"""Lays tensors out in poisoned memory, runs attnc on them, and judges the result."""

from dataclasses import dataclass

import numpy as np
import reference
from devices import storage_of

import attnc

POISON = 0xFF  # As every byte of a float, it is NaN.
GUARD = 256  # Elements on each side of an output.


@dataclass(frozen=True)
class Layout:
    order: tuple = (0, 1, 2, 3)  # Outermost dim first.
    padding: tuple = (0, 0, 0, 0)  # Unused places at the end of each dim.
    steps: tuple = (1, 1, 1, 1)
    offset: int = 0

    def poisoned(self, shape, dtype, guard=0):
        """A view of this layout, in storage that is all NaN, or all true."""
        padded = [abs(s) * n + p for n, s, p in zip(shape, self.steps, self.padding, strict=True)]
        count = int(np.prod(padded))
        start = guard + self.offset
        size = (start + count + guard) * np.dtype(dtype).itemsize
        storage = np.full(size, 1 if dtype == np.bool_ else POISON, np.uint8).view(dtype)
        block = storage[start : start + count].reshape([padded[dim] for dim in self.order])
        stepped = block.transpose(np.argsort(self.order))[
            tuple(slice(None, None, step) for step in self.steps)
        ]
        return stepped[tuple(map(slice, shape))]

    def __call__(self, values):
        view = self.poisoned(values.shape, values.dtype)
        view[...] = values
        return view


DENSE = Layout()
BSHD = Layout(order=(0, 2, 1, 3))
SBHD = Layout(order=(2, 0, 1, 3))


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(reference.DTYPES[dtype])


def random_inputs(
    rng, dtype, batch=1, heads=1, q_len=4, dim=8, *, kv_heads=None, kv_len=None, v_dim=None
):
    keys = (batch, heads if kv_heads is None else kv_heads, q_len if kv_len is None else kv_len)
    shapes = (batch, heads, q_len, dim), (*keys, dim), (*keys, v_dim or dim)
    return tuple(normal(rng, shape, dtype) for shape in shapes)


class Output:
    """Starts poisoned, and nothing around it may change. `array` is the view on the device."""

    def __init__(self, device, shape, dtype, layout=DENSE):
        missing = 4 - len(shape)
        self.host = layout.poisoned((1,) * missing + tuple(shape), dtype, GUARD)[
            (0,) * missing + (...,)
        ]
        self.memory, self.array = device.place(self.host)

    def read(self):
        if self.host.size == 0:
            return self.host
        storage = storage_of(self.host).view(np.uint8)
        storage[:] = self.memory.read()
        values = self.host.copy()
        self.host.view(f"i{values.itemsize}")[...] = -1
        assert (storage == POISON).all(), "memory outside the output was written"
        return values


def keywords(offset=None, **spec):
    """attnc's keywords for a spec of the reference, in which dropout's offset is one more key."""
    if offset is not None:
        spec["random"] = attnc.RandomState(spec.pop("seed"), offset)
    return spec


def run(device, q, k, v, mask=None, *, out_layout=DENSE, **spec):
    out = Output(device, (*q.shape[:-1], v.shape[-1]), q.dtype, out_layout)
    inputs = map(device.put, (q, k, v))
    attnc.attention(*inputs, mask=device.put(mask), out=out.array, **keywords(**spec))
    return out.read()


def assert_within(actual, expected, bound, norm=None):
    assert actual.shape == expected.shape
    known = ~np.isnan(expected)
    wrong = np.isnan(actual.astype(np.float64)) == known
    assert not wrong.any(), f"{wrong.sum()} NaNs are extra or lost, first {np.argwhere(wrong)[0]}"
    error = reference.relative_error(actual[known], expected[known], norm)
    assert error <= bound, f"relative error {error:.3g} is above {bound:.3g}"


def assert_each_within(actual, expected, bounds):
    wrong = abs(actual.astype(np.float64) - expected) > bounds
    assert not wrong.any(), (
        f"{wrong.sum()} elements are wrong, first {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][0]} for {expected[wrong][0]}"
    )


def assert_right(actual, q, k, v, mask=None, **spec):
    """For inputs of unit variance."""
    tolerance = reference.TOLERANCE[q.dtype.type]
    weights = reference.weights(q, k, mask, **spec)
    values = reference.for_each_query_head(v, q)
    expected = weights @ values
    assert_within(actual, expected, tolerance)

    # A norm could hide one row that saw a wrong key. So each element is also held to the size of
    # its own terms, which for a row that sees no key is exactly zero.
    size = abs(expected) + np.sqrt(weights**2 @ (values**2 + 1))
    assert_each_within(actual, expected, 3 * tolerance * size)


def check(device, q, k, v, mask=None, *, out_layout=DENSE, **spec):
    actual = run(device, q, k, v, mask, out_layout=out_layout, **spec)
    assert_right(actual, q, k, v, mask, **spec)
    return actual


def check_any_values(device, q, k, v, mask=None, **spec):
    """For inputs on which rounding alone may cost more than the usual tolerance."""
    actual = run(device, q, k, v, mask, **spec)
    expected = reference.attention(q, k, v, mask, **spec)
    rounded = reference.attention_with_flash_roundings(q, k, v, mask, **spec)
    bound = max(reference.TOLERANCE[q.dtype.type], 2 * reference.relative_error(rounded, expected))
    assert_within(actual, expected, bound)
    return actual


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), strict=True)
