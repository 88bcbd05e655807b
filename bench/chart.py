"""Draws the ratios in a JSON file of speed.py as an SVG image."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

LEFT, TOP, PANEL_WIDTH, GAP, LINE_HEIGHT = 130, 62, 270, 30, 15
TICKS = 0.25, 0.5, 1, 2, 4, 8
COLOURS = {"bf16": "#0072b2", "f32": "#d55e00", "f16": "#009e73"}
PANELS = "forward", "backward"


def ratio_to_x(panel: int, ratio: float) -> int:
    fraction = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + panel * (PANEL_WIDTH + GAP) + PANEL_WIDTH * min(max(fraction, 0), 1))


def make_text(
    x: float, y: float, content: str, anchor: str = "middle", colour: str = "#222"
) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(content)}</text>'


def draw(results: dict[str, Any]) -> str:
    records = sorted(results["rows"], key=lambda record: record["group"])
    names = dict.fromkeys(record["name"] for record in records)
    y_by_case = {name: TOP + LINE_HEIGHT * n for n, name in enumerate(names)}
    width, bottom = LEFT + 2 * PANEL_WIDTH + 2 * GAP, TOP + LINE_HEIGHT * len(names)

    machine = results["machine"]
    title = f"attnc's speed over the fastest peer's: {machine['name']}; torch {machine['torch']}"
    parts = [make_text(10, 16, title, "start")]
    dtypes = dict.fromkeys(record["dtype"] for record in records)
    parts += [
        make_text(10 + 42 * n, 42, f"● {x}", "start", COLOURS[x]) for n, x in enumerate(dtypes)
    ]
    for name, y in y_by_case.items():
        parts.append(make_text(LEFT - 10, y + 4, name, "end"))
        parts.append(f'<path d="M{LEFT} {y}H{width - GAP}" stroke="#eee"/>')
    for panel, direction in enumerate(PANELS):
        parts.append(make_text(LEFT + panel * (PANEL_WIDTH + GAP) + PANEL_WIDTH / 2, 42, direction))
        for tick in TICKS:
            x, colour = ratio_to_x(panel, tick), "#222" if tick == 1 else "#ccc"
            parts.append(f'<path d="M{x} {TOP - 10}V{bottom}" stroke="{colour}"/>')
            bound = {TICKS[0]: "≤", TICKS[-1]: "≥"}.get(tick, "")
            parts.append(make_text(x, bottom + 14, f"{bound}{tick:g}"))
    for record in records:
        if ratio := record.get("ratios", {}).get(record["interfaces"][0]):
            x, y = ratio_to_x(record["direction"] == "backward", ratio), y_by_case[record["name"]]
            parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{COLOURS[record["dtype"]]}"/>')

    size = f'width="{width}" height="{bottom + 24}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    options.svg.write_text(draw(json.loads(options.json.read_text())), encoding="utf-8")


if __name__ == "__main__":
    main()
