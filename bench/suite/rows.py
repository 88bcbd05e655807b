"""The benchmark cases: a table for each device type, in priority order, and random shapes."""

import math
import random
from dataclasses import dataclass, replace
from typing import Literal

Variant = Literal["padding", "documents", "softcap", "alibi", "bias", "relative"]

DTYPES = {"cpu": ("f32", "bf16", "f16"), "cuda": ("bf16",)}
INTERFACES = ("attnc.torch", "attnc", "attnc-c")


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    heads: int
    q_len: int
    dim: int
    kv_heads: int = 0  # 0 means equal to `heads`.
    kv_len: int = 0
    dtype: str = ""  # Empty means each of DTYPES[device].
    causal: bool = False
    window: int | None = None  # Keys before the diagonal.
    variant: Variant | None = None
    dropout: float = 0
    page_size: int = 0  # attnc reads shuffled pages, and the baselines a contiguous KV cache.
    transposed: bool = False  # Q, K and V are views of (batch, length, heads, dim).
    directions: tuple[str, ...] = ("forward", "backward")
    interfaces: tuple[str, ...] = ("attnc",)  # The first supplies the case's metrics.
    with_host_time: bool = False
    group: str = "dense"  # Each group has separate geometric means.

    @property
    def is_decoding(self) -> bool:
        return self.q_len == 1

    @property
    def has_learned_bias(self) -> bool:
        return self.variant in ("bias", "relative")

    @property
    def needs_dense_mask(self) -> bool:
        """Whether a baseline that supports only `is_causal` needs a mask tensor."""
        return self.window is not None or self.variant not in (None, "softcap")

    def resolved(self, dtype: str, shrink: int) -> "Row":
        """Fills in the defaults, and divides batch and lengths by `shrink`."""

        def shrink_length(size: int) -> int:
            return max(size // shrink, min(size, 2))  # A single key has no gradient.

        return replace(
            self,
            dtype=dtype,
            batch=max(self.batch // shrink, 1),
            q_len=shrink_length(self.q_len),
            kv_heads=self.kv_heads or self.heads,
            kv_len=max(shrink_length(self.kv_len or self.q_len), self.page_size),
            window=self.window and shrink_length(self.window),
        )


_DECODE = Row("decode", 1, 32, 1, 128, kv_heads=8, kv_len=8192, directions=("forward",))
_TINY = Row(
    "tiny", 1, 4, 16, 32, directions=("forward",), interfaces=INTERFACES, with_host_time=True
)


def _make_variant_cases(base: Row, window: int, padded: Row, learned: Row, wide: Row) -> list[Row]:
    causal = replace(base, causal=True)
    rows = [
        replace(padded, name="padding", variant="padding"),
        replace(causal, name="window", window=window),
        replace(causal, name="documents", variant="documents"),
        replace(base, name="dropout", dropout=0.1),
        replace(causal, name="softcap", variant="softcap"),
        replace(causal, name="alibi", variant="alibi"),
        replace(learned, name="bias", variant="bias"),
        replace(learned, name="relative", variant="relative"),
        replace(wide, name="wide"),
        replace(base, name="tangent", q_len=base.q_len // 2, directions=("jvp",)),
    ]
    return [replace(row, group="variant") for row in rows]


def _make_16k_token_cases(*thousands: int) -> list[Row]:
    return [
        Row(f"{kind}-d{dim}-{k}k", 16 // k, 2048 // dim, 1024 * k, dim, causal=kind == "causal")
        for k in thousands
        for dim in (128, 64, 256)
        for kind in ("full", "causal")
    ]


TABLES = {
    "cpu": [
        Row("encoder", 4, 12, 512, 64),
        Row("causal", 1, 8, 2048, 64, causal=True),
        Row("grouped-causal", 1, 8, 2048, 128, kv_heads=2, causal=True),
        Row("diffusion-cross", 1, 8, 4096, 40, kv_len=77),
        _DECODE,
        _TINY,
        *_make_variant_cases(
            Row("", 1, 8, 2048, 64),
            window=256,
            padded=Row("", 4, 8, 2048, 64),
            learned=Row("", 4, 8, 512, 64),
            wide=Row("", 1, 1, 2048, 512),
        ),
        *(replace(_DECODE, name=f"paged-{n}", page_size=n, group="paged") for n in (16, 256)),
    ],
    "cuda": [
        *_make_16k_token_cases(16),
        Row("grouped-causal", 2, 32, 8192, 128, kv_heads=8, causal=True),
        Row("encoder", 32, 16, 512, 64),
        Row("diffusion-cross", 8, 8, 4096, 40, kv_len=77),
        *(
            replace(_DECODE, name=f"{kind}-b{batch}", batch=batch, page_size=page_size)
            for kind, page_size in (("decode", 0), ("paged", 16))
            for batch in (1, 64)
        ),
        _TINY,
        *_make_variant_cases(
            Row("", 2, 16, 8192, 128),
            window=1024,
            padded=Row("", 8, 16, 2048, 128),
            learned=Row("", 16, 16, 1024, 128),
            wide=Row("", 2, 4, 8192, 512),
        ),
        Row("f32", 4, 16, 2048, 64, dtype="f32", group="variant"),
        *_make_16k_token_cases(4, 1),
    ],
}

_RANDOM_HEAD_DIMS = 16, 24, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256
_MAX_LENGTH = {"cpu": 3000, "cuda": 12000}
_MAX_WORK = {"cpu": 2**32, "cuda": 2**38}  # Scores times the head dim.
_SMALL_WORK = 2**20  # Below this, host overhead dominates a call.


def make_random_case(seed: int, device: str) -> Row:
    """Returns a random case that depends only on `seed` and `device`."""
    rng = random.Random(seed)

    def sample_length(min_length: int) -> int:
        return round(math.exp(rng.uniform(math.log(min_length), math.log(_MAX_LENGTH[device]))))

    kind = rng.choice(["full", "full", "causal", "causal", "cross", "decode", "window", "padding"])
    batch, dim = rng.choice([1, 1, 2, 3, 5, 8]), rng.choice(_RANDOM_HEAD_DIMS)
    kv_heads, group_size = rng.choice([1, 2, 3, 5, 8, 12]), rng.choice([1, 1, 1, 2, 4, 7])
    kv_len = sample_length(256 if kind == "decode" else 16)
    q_len = 1 if kind == "decode" else sample_length(16) if kind == "cross" else kv_len
    while (work := batch * kv_heads * group_size * q_len * kv_len * dim) > _MAX_WORK[device]:
        if batch == kv_heads == group_size == 1:
            break
        batch, kv_heads, group_size = ((n + 1) // 2 for n in (batch, kv_heads, group_size))
    return Row(
        f"{seed}-{kind}",
        batch,
        kv_heads * group_size,
        q_len,
        dim,
        kv_heads,
        kv_len,
        causal=kind in ("causal", "window"),
        window=rng.randint(2, kv_len // 2) if kind == "window" else None,
        variant="padding" if kind == "padding" else None,
        transposed=rng.random() < 0.5,
        directions=("forward",) if kind == "decode" else ("forward", "backward"),
        interfaces=INTERFACES,
        with_host_time=work < _SMALL_WORK,
        group="fresh",
    )
