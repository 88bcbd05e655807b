"""Computes speedup ratios and their means from each case's metrics, and formats the table."""

import collections
import statistics
from dataclasses import asdict
from typing import Any

from suite.rows import INTERFACES, Row

MAX_RATIO = 4  # So that a few cases with slow baselines cannot dominate a mean.
UNFUSED = ("math", "unfused")
MIN_MEGABYTES = 1  # Below this, memory measurements are too coarse to compare.

Record = dict[str, Any]

HEADER = f"""\
ratio: the fastest accurate peer's time over attnc's.  rate: of visible scores, or of K and V read.
memory: attnc's peak over the leanest fused peer's.  first result: seconds, cold/cached.
{"":30}{"µs":>9}{"rate":>12} limit  ratio {"peer":<16}memory{"attnc":>11}{"flex":>10}"""


def _is_valid(metrics: Record) -> bool:
    return "seconds" in metrics and metrics.get("error_over_tolerance", 0) <= 1


def _get_failure_reason(metrics: Record) -> str:
    if (error := metrics.get("error_over_tolerance", 0)) > 1:
        return f"the error is {error:.3g} times the tolerance"
    return "; ".join(metrics[key] for key in ("failure", "lost") if key in metrics)


def record_of(row: Row, direction: str, metrics: dict[str, Record], failure: str) -> Record:
    implementations = {name: x for name, x in metrics.items() if name != "limit"}
    record = asdict(row) | {"direction": direction, "contenders": implementations}
    del record["directions"]
    for name in row.interfaces:
        if not _is_valid(attnc_metrics := implementations.get(name, {})):
            record.setdefault("failure", f"{name}: {_get_failure_reason(attnc_metrics) or failure}")
    baselines = {
        name: x for name, x in implementations.items() if name not in INTERFACES and _is_valid(x)
    }
    if baselines:
        record["fastest_peer"] = fastest = min(
            baselines, key=lambda name: baselines[name]["seconds"]
        )
        record["ratios"] = {
            name: baselines[fastest]["seconds"] / implementations[name]["seconds"]
            for name in row.interfaces
            if _is_valid(implementations.get(name, {}))
        }
    if not _is_valid(attnc_metrics := implementations.get(row.interfaces[0], {})):
        return record

    record |= {"limit": metrics["limit"], "share": attnc_metrics["rate"] / metrics["limit"]["rate"]}
    fused = [x for name, x in baselines.items() if name not in UNFUSED and "peak_megabytes" in x]
    min_fused_megabytes = min((x["peak_megabytes"] for x in fused), default=0)
    if min_fused_megabytes >= MIN_MEGABYTES and "peak_megabytes" in attnc_metrics:
        record["memory_ratio"] = attnc_metrics["peak_megabytes"] / min_fused_megabytes
    if "flex" in baselines:
        record["first_result_ratio"] = (
            baselines["flex"]["cold_seconds"] / attnc_metrics["cold_seconds"]
        )
    return record


def means_of(records: list[Record]) -> list[Record]:
    """Geometric means of the ratios. A tangent counts as a forward."""
    ratios: dict[tuple[str, ...], dict[str, float]] = collections.defaultdict(dict)
    sizes: collections.Counter[tuple[str, ...]] = collections.Counter()
    for record in records:
        direction = record["direction"].replace("jvp", "forward")
        dtype = record["dtype"] if record["name"] != "f32" else records[0]["dtype"]
        is_random_case = record["group"] == "fresh"
        for name in record["interfaces"][: None if is_random_case else 1]:
            key = record["group"], direction, dtype, name if is_random_case else ""
            sizes[key] += 1
            if name in record.get("ratios", {}):
                ratios[key][record["name"]] = record["ratios"][name]
    return [
        dict(zip(("group", "direction", "dtype", "interface"), key, strict=True))
        | {
            "mean": statistics.geometric_mean(min(ratio, MAX_RATIO) for ratio in rows.values()),
            "rows": len(rows),
            "rows_without_ratio": sizes[key] - len(rows),
            "worst_row": min(rows, key=rows.__getitem__),
            "worst_ratio": min(rows.values()),
        }
        for key, rows in sorted(ratios.items())
    ]


def _format_first_results(metrics: Record) -> str:
    if "cold_seconds" not in metrics:
        return ""
    cached = f"{metrics['cached_seconds']:.2g}" if "cached_seconds" in metrics else "?"
    return f"{metrics['cold_seconds']:.1f}/{cached}"


def line_of(record: Record) -> str:
    implementations, first = record["contenders"], record["interfaces"][0]
    line = f"{record['name']:<16} {record['dtype']:<4} {record['direction']:<8}"
    ratios = record.get("ratios", {})
    if "share" in record:
        attnc_metrics = implementations[first]
        unit = (
            "GB/s" if record["q_len"] == 1 else "TF/s" if attnc_metrics["rate"] > 5e12 else "GF/s"
        )
        rate = attnc_metrics["rate"] / (1e12 if unit == "TF/s" else 1e9)
        ratio = f"{ratios[first]:.2f}" if ratios else ""
        memory = f"{record['memory_ratio']:.2f}" if "memory_ratio" in record else ""
        line += f"{attnc_metrics['seconds'] * 1e6:9.1f}{rate:7.0f} {unit}"
        line += f"{record['share']:6.0%}{ratio:>7} "
        line += f"{record.get('fastest_peer', 'none'):<16}{memory:>6}"
        line += f"{_format_first_results(attnc_metrics):>11}"
        line += f"{_format_first_results(implementations.get('flex', {})):>10}"
    notes = [f"{name} {ratio:.2f}" for name, ratio in ratios.items() if name != first]
    for name, metrics in implementations.items():
        if name not in INTERFACES and "lost" in metrics:
            notes.append(f"{name} lost")
        elif name not in INTERFACES and metrics.get("error_over_tolerance", 0) > 1:
            notes.append(f"{name} inaccurate")
    if len(kernels := implementations.get(first, {}).get("kernels", [])) > 1:
        notes.append(" + ".join(f"{kernel['seconds'] * 1e6:.0f}" for kernel in kernels) + " µs")
    if "failure" in record:
        notes.append(f"FAILED {record['failure'][:150]}")
    return f"{line}  {', '.join(notes)}".rstrip()


def format_summary(records: list[Record]) -> str:
    lines = [f"Geometric means of the ratios, each capped at {MAX_RATIO}:"]
    for mean in means_of(records):
        name = " ".join(mean[key] for key in ("group", "direction", "dtype", "interface"))
        rows = f"{mean['rows']} of {mean['rows'] + mean['rows_without_ratio']} rows"
        worst = f"{mean['worst_row']} {mean['worst_ratio']:.2f}"
        lines.append(f"  {name:<32}{mean['mean']:5.2f}  {rows}; the worst is {worst}")
    extremes: list[tuple[str, str, Any]] = [
        ("Most memory, over the leanest fused peer's", "memory_ratio", max),
        ("Least lead over FlexAttention to a first result", "first_result_ratio", min),
    ]
    for title, key, extreme in extremes:
        if found := [(x[key], x["name"], x["dtype"], x["direction"]) for x in records if key in x]:
            ratio, *where = extreme(found)
            lines.append(f"{title}: {ratio:.2f}, in {' '.join(where)}")
    return "\n".join(lines)
