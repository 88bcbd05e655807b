"""Seeded random expressions, and combinations of them with every other feature."""

import numpy as np
from harness import BSHD, DENSE, normal
from random_specs import RandomSpec
from variants import call_of, packed, paged, with_lengths


class RandomVariant(RandomSpec):
    """Reals stay small, and nothing jumps with the score, so that rounding cannot change much."""

    def __init__(self, number, dtypes):
        self.rng = np.random.default_rng(number)
        self.dtype = self.pick(*(("f16", "bf16") if number % 3 != 2 else (*dtypes, "f32")))
        self.kind = ("dense", "packed", "dense", "lengths", "paged")[number % 5]
        self.batch, self.kv_heads = self.between(1 + (self.kind != "dense"), 3), self.between(1, 2)
        self.heads = self.kv_heads * self.pick(1, 2, 3 if self.kv_heads == 1 else 1)
        few = self.chance(0.7 if self.kind == "paged" else 0.15)
        self.q_len = self.pick(1, 1, 3, 5) if few else self.draw_length(17, 300)
        self.kv_len = self.draw_length(60, 390)
        self.tensors = {}

    def read(self, kind, depth):
        """A new tensor, with indices that may well be out of range."""
        if len(self.tensors) >= 8:
            return {"bool": "true", "int": "3", "real": "0.5"}[kind]
        name = f"{kind}{len(self.tensors)}"
        self.tensors[name] = None
        sizes = {"b": self.batch, "h": self.heads, "i": self.q_len, "j": self.kv_len}
        indices = [
            self.pick(*sizes, "j - i") if self.chance(0.7) else self.integer(depth - 1)
            for _ in range(self.pick(0, 1, 1, 2, 2, 3))
        ]
        shape = [
            min(sizes.get(index, self.between(1, 90)), 400 // len(indices)) for index in indices
        ]
        if kind == "real":
            values = normal(self.rng, shape, self.pick("f32", "f32", "f16", "bf16", self.dtype))
        elif kind == "int":
            values = self.rng.integers(-3, 9, shape).astype(self.pick(np.int32, np.int64))
            values = np.sort(values) if indices and self.chance(0.5) else values
        else:
            values = self.rng.random(shape) < 0.8
        values = np.asarray(values)
        self.tensors[name] = np.asfortranarray(values) if indices and self.chance(0.3) else values
        return f"{name}[{', '.join(indices)}]" if indices else name

    def fill(self, form, depth):
        """Capital letters stand for an integer, a bool and a real, and N for a small number."""
        parts = {"I": self.integer, "B": self.boolean, "R": self.real}
        parts["N"] = lambda _: str(self.between(2, 70))
        return "".join(parts[x](depth - 1) if x in parts else x for x in form)

    def integer(self, depth):
        if depth <= 0:
            return self.pick(
                "i", "j", "i", "j", "diag", "(j - diag)", "h", "b", "kv_len", "q_len", "7"
            )
        if self.chance(0.15):
            return self.read("int", depth)
        forms = "(I + I)", "(I - I)", "(I // N)", "(I % N)", "(I // -N)", "(I % -N)", "abs(I - N)"
        forms += "min(I, I)", "max(I, N)", "(I * 3)", "(I & N)", "(I ^ I)", "(I >> 2)", "(~I)"
        return self.fill(self.pick(*forms, "where(B, I, I)", "(I // (I % 3))", "(h << 2)"), depth)

    def boolean(self, depth):
        if depth > 0 and self.chance(0.15):
            return self.read("bool", depth)
        forms = "(I <= I + N)", "(I > I - N)", "(I != I)", "(abs(I - j) < N)", "(I / N == j / N)"
        joins = "(B and B)", "(B or B)", "(B or B)", "(not B)", "(B ^ B)", "(B | B)"
        return self.fill(self.pick(*forms, *(joins if depth > 0 else ())), depth)

    def real(self, depth):
        if depth <= 0:
            return self.pick("s", "s", "0.75", "(float(j - i) / 100)", "(h * 0.25)")
        if self.chance(0.3):
            return self.read("real", depth)
        forms = "(R + R)", "(R - R)", "(R * tanh(R))", "(R / (1 + abs(R)))", "sigmoid(R)", "sin(R)"
        forms += "log1p(R ** 2)", "exp(-abs(R))", "where(B, R, R)", "min(R, 1.25)", "relu(R)"
        forms += "sqrt(1 + R ** 2)", "(I % 5 * 0.25)", "softplus(R)", "pow(1.5, cos(R))"
        return self.fill(self.pick(*forms), depth)

    def draw_keywords(self):
        keywords = {"align": self.pick("top_left", "bottom_right")}
        if self.chance(0.75):
            keywords["score"] = self.fill(
                self.pick("s + R", "s + R", "s * tanh(R) + R", "R - s"), 3
            )
        if self.chance(0.65):
            keywords["keep"] = self.fill("B or j % N == 1" if self.chance(0.3) else "B", 3)
        if self.chance(0.3):
            self.tensors["sinks"] = normal(self.rng, self.heads, self.pick("f32", self.dtype))
        optional = [{"causal": True}, {"window": (self.between(0, 150), self.between(0, 40))}]
        optional += [
            {"softcap": self.pick(1.5, 30)},
            {"dropout": 0.25, "seed": self.between(0, 99)},
        ]
        for keys in optional:
            keywords |= keys if self.chance(0.22) else {}
        return keywords | {"tensors": self.tensors}

    def lengths(self, longest):
        lengths = [self.pick(0, 1, self.between(1, longest), longest) for _ in range(self.batch)]
        lengths[self.between(0, self.batch - 1)] = longest
        return lengths

    def draw_call(self):
        keywords = self.draw_keywords() | {"kv_heads": self.kv_heads}
        dim = self.pick(16, 24, 32, 64, 64, 80, 128)
        if self.kind == "packed":
            lengths = self.lengths(self.q_len), self.lengths(self.kv_len)
            return packed(
                self.rng, self.dtype, self.heads, dim, *lengths, spare=self.pick(0, 3), **keywords
            )
        shape = self.batch, self.heads, self.q_len
        call = call_of(self.rng, self.dtype, *shape, dim, kv_len=self.kv_len, **keywords)
        call["q"] = self.pick(DENSE, BSHD)(call["q"])
        if self.kind != "dense":
            call = with_lengths(call, self.lengths(self.kv_len))
        if self.kind == "paged":
            return paged(self.rng, call, self.pick(1, 5, 16, 64, 100, 256), self.pick(DENSE, BSHD))
        self.mask_dtype = self.pick(None, None, None, "bool", "f32")
        self.mask_dims, self.mask_layout = [self.chance(0.6) for _ in range(4)], DENSE
        return call | {"mask": self.draw_mask((*shape, self.kv_len))}
