"""Seeded random calls. Those of one spec number mostly share a kernel, which is costly to build."""

from dataclasses import dataclass

import numpy as np
from harness import BSHD, DENSE, SBHD, Layout, normal, random_inputs
from reference import DTYPES, precision_of

NAMES = ("q", "k", "v", "mask", "d_out", "d_lse")
TILE_EDGES = (16, 32, 48, 64, 80, 96, 112, 128, 176, 192, 256, 352, 384)
COMMON_DIMS = (32, 40, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256, 256)
SHORT = 64  # Up to this many queries get a schedule of their own.
SHORT_BACKWARD = 256
FEWEST_OUTPUTS = 64  # Below this, one cancellation could dominate the relative error.


@dataclass
class Call:
    tensors: tuple  # q, k, v, mask
    spec: dict
    out_layout: Layout

    def __str__(self):
        lines = [
            f"{name}: {x.dtype}{list(x.shape)}, strides {[s // x.itemsize for s in x.strides]}"
            for name, x in zip(NAMES, self.tensors, strict=False)
            if x is not None
        ]
        return "\n".join([*lines, f"out: {self.out_layout}", f"spec: {self.spec}"])


class RandomSpec:
    work_limit = 25_000_000  # Multiply-adds of a call, above which it gets no more heads or batch.

    def __init__(self, number, dtypes):
        self.rng = np.random.default_rng(number)
        # Two specs in three are 16-bit and aligned, which is what the fastest schedules take.
        self.aligned = number % 3 != 2
        self.dtype = self.pick(*(("f16", "bf16") if self.aligned else (*dtypes, "f32")))
        self.dim = self.draw_dim()
        self.v_dim = self.draw_dim() if self.chance(0.25) else self.dim
        self.q_lens = (1, SHORT) if self.chance(0.25) else (SHORT + 1, 400)
        self.causal = self.chance(0.4)
        self.window_sides = self.pick(*[(False, False)] * 5, (True, False), (False, True), (1, 1))
        self.mask_dtype = self.pick(None, None, None, None, "bool", "bool", self.dtype, "f32")
        self.mask_dims = [self.chance(p) for p in (0.5, 0.5, 0.7, 0.9)]
        self.mask_layout = self.draw_any_layout() if self.chance(0.4) else DENSE
        draw = self.draw_aligned_layout if self.aligned else self.draw_any_layout
        self.layouts = [draw(dim) for dim in (self.dim, self.dim, self.v_dim)]
        self.out_layout = draw(self.v_dim) if self.chance(0.8) else self.draw_any_layout()

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def draw_dim(self):
        return self.pick(*COMMON_DIMS) if self.chance(0.6) else self.between(1, 256)

    def draw_length(self, low, high):
        near_edges = [edge + step for edge in TILE_EDGES for step in (-1, 0, 1)]
        if self.chance(0.3):
            return self.between(low, high)
        return self.pick(*(n for n in (1, 1, 2, *near_edges) if low <= n <= high))

    def draw_aligned_layout(self, dim):
        padding = (0, self.pick(0, 1), self.pick(0, 0, 3), -dim % 8 + self.pick(0, 0, 8))
        return Layout(self.pick(DENSE, BSHD, SBHD).order, padding, offset=self.pick(0, 8))

    def draw_any_layout(self, dim=None):
        if self.chance(0.25):
            return self.pick(DENSE, BSHD)
        order = self.rng.permutation(4).tolist() if self.chance(0.4) else DENSE.order
        padding = tuple(self.pick(0, 0, 1, 3) for _ in range(4))
        steps = tuple(self.pick(1, 1, 1, 1, 1, 2, -1) for _ in range(4))
        return Layout(tuple(order), padding, steps, self.between(0, 7))

    def draw_spec(self, q_len, kv_len):
        spec = {}
        if self.causal:
            spec["causal"] = True
        if any(self.window_sides):
            sizes = 0, 1, self.between(2, 40), self.between(41, 300), self.between(41, 300), 2**40
            spec["window"] = tuple(self.pick(*sizes) if on else None for on in self.window_sides)
        if spec and (q_len != kv_len or self.chance(0.5)):
            spec["align"] = self.pick("top_left", "bottom_right")
        if self.chance(0.4):
            spec["scale"] = self.pick(0, -1, -1.7, 0.3, 2) * self.dim**-0.5
        return spec

    def draw_mask(self, scores):
        if self.mask_dtype is None:
            return None
        shape = [n if full else 1 for n, full in zip(scores, self.mask_dims, strict=True)]
        keep = self.rng.random(shape) < self.pick(0.1, 0.7, 0.95)
        if self.chance(0.5):  # Whole tiles of hidden keys, at either end.
            cut = self.between(0, shape[-1] - 1)
            keep[..., self.pick(slice(cut), slice(cut + 1, None))] = False
        mask = keep
        if self.mask_dtype != "bool":
            mask = normal(self.rng, shape, self.mask_dtype)
            if self.chance(0.6):
                mask[~keep] = DTYPES[self.mask_dtype](-np.inf)
        mask = self.mask_layout(mask)
        if self.chance(0.2):
            return np.broadcast_to(mask, scores)
        while mask.ndim > 1 and len(mask) == 1 and self.chance(0.5):
            mask = mask[0]
        return mask

    def draw_call(self):
        q_len = self.draw_length(*self.q_lens)
        kv_len = q_len if self.chance(0.3) else self.draw_length(1, 540)
        batch, kv_heads, group = self.between(1, 3), self.between(1, 3), self.pick(1, 1, 2, 3, 4)
        counts = [batch, kv_heads, group]
        work = max(q_len, SHORT) * kv_len * max(self.dim, self.v_dim, 64)
        while work * np.prod(counts) > self.work_limit and np.prod(counts) > 2:
            counts[self.pick(*(i for i in range(3) if counts[i] > 1))] -= 1
        batch, kv_heads, group = counts
        heads = kv_heads * group
        batch = max(batch, -(-FEWEST_OUTPUTS // (heads * q_len * self.v_dim)))

        sizes = {"kv_heads": kv_heads, "kv_len": kv_len, "v_dim": self.v_dim}
        values = random_inputs(self.rng, self.dtype, batch, heads, q_len, self.dim, **sizes)
        tensors = [layout(x) for layout, x in zip(self.layouts, values, strict=True)]
        if self.chance(0.2):  # One tensor is shared by the whole batch.
            shared = self.between(0, 2)
            tensors[shared] = np.broadcast_to(tensors[shared][:1], tensors[shared].shape)
        mask = self.draw_mask((batch, heads, q_len, kv_len))
        return Call((*tensors, mask), self.draw_spec(q_len, kv_len), self.out_layout)


class RandomTrainingSpec(RandomSpec):
    """Odd numbers get the long class of backward, and even ones the short."""

    work_limit = 12_000_000

    def __init__(self, number, dtypes):
        super().__init__(number, dtypes)
        short = self.pick((1, SHORT), (SHORT + 1, SHORT_BACKWARD))
        self.q_lens = (SHORT_BACKWARD + 1, 400) if number % 2 else short
        self.threads = 1 if number % 2 else 16
        self.dropout = self.chance(0.35)
        self.deterministic = self.chance(0.2)
        self.lse_layout = self.draw_any_layout() if self.chance(0.3) else None
        names = ["q", "k", "v", *["mask"] * (self.mask_dtype not in (None, "bool"))]
        subset = [name for name in names if self.chance(0.5)]
        self.wrt = subset if subset and self.chance(0.4) else names

        def draw(dim):
            aligned = self.aligned and self.chance(0.85)
            return self.draw_aligned_layout(dim) if aligned else self.draw_any_layout()

        self.d_out_layout = draw(self.v_dim)
        self.results = {"q": draw(self.dim), "k": draw(self.dim), "v": draw(self.v_dim)}
        self.results |= {"mask": self.draw_any_layout(), "lse": self.draw_any_layout()}

    def draw_call(self):
        """Its tensors go on with d_out and d_lse."""
        call = super().draw_call()
        rows = call.tensors[0].shape[:-1]
        d_out = self.d_out_layout(normal(self.rng, (*rows, self.v_dim), self.dtype))
        d_lse = self.rng.standard_normal((*rows, 1)).astype(precision_of(d_out))
        call.tensors += d_out, self.lse_layout and self.lse_layout(d_lse)[..., 0]
        if self.dropout:
            seed, offset = self.rng.integers(2**64, size=2, dtype=np.uint64).tolist()
            call.spec |= {"dropout": self.pick(0.1, 0.25, 0.5), "seed": seed, "offset": offset}
        if self.deterministic:
            call.spec["deterministic"] = True
        return call
