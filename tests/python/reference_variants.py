"""The oracle for calls with expressions, sinks or ragged batches: one sequence at a time.

A call is a dict of attnc's keywords, with q, k and v of rank 4 and all named arrays in `tensors`.
Each function also gives, for each element, the root of the sum of the squares of its terms.
"""

import numpy as np
import reference_dropout
from reference import for_each_query_head, precision_of, summed_over_groups, visible_keys
from reference_expressions import Dual, Evaluator, chained


def inputs_of(call):
    named = {name: call.get(name) for name in ("q", "k", "v", "mask")} | call.get("tensors", {})
    return {name: x for name, x in named.items() if x is not None}


class Sequence:
    """With `rounded`, it rounds wherever a fused kernel has to."""

    def __init__(self, call, b, rounded):
        self.call, self.b, self.inputs = call, b, inputs_of(call)
        self.precision = precision_of(call["q"]) if rounded else np.float64
        self.stored = call["q"].dtype if rounded else np.float64
        self.find_places()
        self.q = self.rows(call["q"])
        self.k, self.v = self.keys(call["k"]), self.keys(call["v"])
        self.scale = call.get("scale", self.q.shape[-1] ** -0.5)
        with np.errstate(all="ignore"):
            self.weigh(self.scores())
        self.out = self.round(self.round(self.weights) @ self.v)

    def round(self, x):
        return x.astype(self.stored).astype(self.precision)

    def find_places(self):
        """Each is an index into the batch dim and one into the length dim."""
        inputs, b = self.inputs, self.b

        def place(x, offsets):
            if offsets not in inputs:
                return np.full(x.shape[2], b), np.arange(x.shape[2])
            along = np.arange(*inputs[offsets][b : b + 2])
            return 0 * along, along

        self.row_place = place(inputs["q"], "q_offsets")
        self.key_place = place(inputs["k"], "kv_offsets")
        if "page_table" in inputs:
            entry, within = np.divmod(np.arange(inputs["kv_lens"][b]), inputs["k"].shape[2])
            self.key_place = inputs["page_table"][b, entry], within
        elif "kv_lens" in inputs:
            self.key_place = tuple(x[: inputs["kv_lens"][b]] for x in self.key_place)

    def rows(self, x):
        return x.swapaxes(0, 1)[:, self.row_place[0], self.row_place[1]].astype(self.precision)

    def keys(self, x):
        return for_each_query_head(
            x.swapaxes(0, 1)[:, self.key_place[0], self.key_place[1]], self.q, self.precision
        )

    def scores(self):
        call, (heads, q_len, _), kv_len = self.call, self.q.shape, self.k.shape[1]
        h, i, j = np.indices((heads, q_len, kv_len), sparse=True)
        diag = i + (kv_len - q_len if call.get("align") == "bottom_right" else 0)
        names = {
            "b": self.b,
            "h": h,
            "i": i,
            "j": j,
            "diag": diag,
            "q_len": q_len,
            "kv_len": kv_len,
        }
        evaluate = Evaluator(names, self.inputs, self.precision)
        score = Dual(self.scale * (self.q @ self.k.mT), {"s": np.ones(())})
        if cap := call.get("softcap"):
            squashed = np.tanh(score.value / cap)
            score = chained(cap * squashed, (score, 1 - squashed**2))
        band = {key: call.get(key) for key in ("causal", "window", "align")}
        visible = np.broadcast_to(visible_keys(q_len, kv_len, **band), score.value.shape)
        if call.get("keep") and visible.size:
            visible = visible & (evaluate(call["keep"], score).value != 0)
        if call.get("score") and visible.size:
            score = evaluate.real(evaluate(call["score"], score))
        self.reads, self.slopes, values = evaluate.reads, score.slopes, score.value
        if (mask := call.get("mask")) is not None:
            whole = (self.b, h, i, j)[4 - mask.ndim :]
            place = tuple(np.minimum(x, n - 1) for x, n in zip(whole, mask.shape, strict=True))
            if mask.dtype == bool:
                visible = visible & mask[place]
            else:
                values = values + mask[place].astype(self.precision)
                self.slopes = self.slopes | {len(self.reads): np.ones(())}
                self.reads.append(("mask", place))
        self.dropout = 1
        if p := call.get("dropout"):
            self.dropout = reference_dropout.kept_at(self.b, h, i, j, p, call["seed"]) / (1 - p)
        return np.where(visible, values, -np.inf)

    def weigh(self, scores):
        sinks = self.inputs.get("sinks", np.full(len(scores), -np.inf))
        sinks = sinks.astype(self.precision)[:, None, None]
        top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
        shift = np.where(top == -np.inf, 0, top)
        total = np.exp(scores - shift).sum(-1, keepdims=True) + np.exp(sinks - shift)
        self.lse = (top + np.log(total))[..., 0]
        total = np.where(total == 0, 1, total)
        self.p, self.p_sink = np.exp(scores - shift) / total, np.exp(sinks - shift) / total
        self.weights = (self.p * self.dropout).astype(self.precision)
        hidden = scores == -np.inf
        self.slopes = {"s": np.zeros(())} | self.slopes
        self.slopes = {leaf: np.where(hidden, 0, slope) for leaf, slope in self.slopes.items()}

    def put_rows(self, whole, x):
        whole.swapaxes(0, 1)[:, self.row_place[0], self.row_place[1]] = x

    def pass_back(self, sums, d_scores, d_sinks, d_out, power):
        """With a power of 2, everything is a square."""
        q, k = ((x if power == 1 else x**2 + 1) for x in (self.q, self.k))
        d_products = d_scores * self.slopes["s"] ** power
        weights = self.weights**power
        if power == 1:
            d_products, weights = self.round(d_products), self.round(weights)
        self.put_rows(sums["q"], self.scale**power * d_products @ k)
        for name, x in ("k", self.scale**power * d_products.mT @ q), ("v", weights.mT @ d_out):
            sums[name].swapaxes(0, 1)[:, self.key_place[0], self.key_place[1]] = summed_over_groups(
                x, sums[name]
            )
        if "sinks" in sums:
            sums["sinks"] += d_sinks.sum((1, 2))
        for leaf, slope in self.slopes.items():
            if leaf != "s":
                name, place = self.reads[leaf]
                terms, *place = np.broadcast_arrays(d_scores * slope**power, *place)
                np.add.at(sums[name], tuple(place), terms if place else terms.sum())

    def backward(self, sums, squares, d_out, d_lse):
        d_out, d_lse = self.rows(d_out), self.rows(d_lse)[..., None]
        mean = (d_out * self.out).sum(-1, keepdims=True) - d_lse
        d_p = d_out @ self.v.mT * self.dropout
        self.pass_back(sums, self.p * (d_p - mean), -self.p_sink * mean, d_out, 1)
        d_out = d_out**2 + 1
        mean = (d_out * self.out**2).sum(-1, keepdims=True) + d_lse**2
        d_p = d_out @ (self.v**2 + 1).mT * self.dropout**2
        self.pass_back(squares, self.p**2 * (d_p + mean), self.p_sink**2 * mean, d_out, 2)

    def jvp(self, tangents):
        """The tangents of the output and of the log-sum-exp, and the sizes of their terms."""
        t_q, t_k, t_v = self.rows(tangents["q"]), self.keys(tangents["k"]), self.keys(tangents["v"])
        t_scores = self.slopes["s"] * self.scale * (t_q @ self.k.mT + self.q @ t_k.mT)
        for leaf, slope in self.slopes.items():
            if leaf != "s":
                name, place = self.reads[leaf]
                t_scores = t_scores + slope * tangents[name][place].astype(self.precision)
        t_sinks = tangents.get("sinks", np.zeros(1)).astype(self.precision)[:, None, None]
        t_lse = (self.p * t_scores).sum(-1, keepdims=True) + self.p_sink * t_sinks
        t_out = self.round(self.weights * t_scores) @ self.v + self.round(self.weights) @ t_v
        lse_size = np.sqrt(
            (self.p * (t_scores**2 + 1)).sum(-1) + (self.p_sink * t_sinks**2)[..., 0]
        )
        spread = (self.weights**2 * (t_scores**2 + 1)) @ (self.v**2 + 1) + (t_lse * self.out) ** 2
        return (t_out - t_lse * self.out, t_lse[..., 0]), (np.sqrt(spread), lse_size)


def sequences(call, rounded=False):
    inputs = inputs_of(call)
    count = len(inputs["q_offsets"]) - 1 if "q_offsets" in inputs else len(call["q"])
    return (Sequence(call, b, rounded) for b in range(count))


def blank_results(call):
    rows = call["q"].shape[:-1]
    return {"out": np.zeros((*rows, call["v"].shape[-1])), "lse": np.zeros(rows)}


def forward(call, rounded=False):
    results, sizes = blank_results(call), blank_results(call)
    results["lse"][...] = -np.inf
    for part in sequences(call, rounded):
        part.put_rows(results["out"], part.out)
        part.put_rows(results["lse"], part.lse)
        part.put_rows(sizes["out"], np.sqrt(part.weights**2 @ (part.v**2 + 1)))
    return results, sizes


def differentiable(call):
    return {name: x for name, x in inputs_of(call).items() if x.dtype.kind not in "bi"}


def gradients(call, d_out, d_lse=None, rounded=False):
    """Of sum(out * d_out) + sum(lse * d_lse), by the input's name."""
    sums = {name: np.zeros(x.shape) for name, x in differentiable(call).items()}
    squares = {name: np.zeros(x.shape) for name, x in sums.items()}
    for part in sequences(call, rounded):
        part.backward(sums, squares, d_out, np.zeros(d_out.shape[:-1]) if d_lse is None else d_lse)
    return sums, {name: np.sqrt(x) for name, x in squares.items()}


def jvp(call, tangents, rounded=False):
    tangents = {name: np.zeros(x.shape) for name, x in differentiable(call).items()} | tangents
    both = blank_results(call), blank_results(call)
    for part in sequences(call, rounded):
        for wholes, parts in zip(both, part.jvp(tangents), strict=True):
            for whole, x in zip(wholes.values(), parts, strict=True):
                part.put_rows(whole, x)
    return both
