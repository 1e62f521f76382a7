"""Rewrites the tables of performance.md and the README's chart from the benchmark's output.

python docs/generate.py gpu.csv cpu.csv
"""

from __future__ import annotations

import csv
import itertools
import sys
from pathlib import Path

from matplotlib.figure import Figure

from matmill.bench.chart import Record, save
from matmill.errors import format_seconds

DOCS = Path(__file__).parent
PEERS = {"torch": "PyTorch", "cupy": "CuPy", "jax": "JAX", "numpy": "NumPy"}
CHARTED = {
    "bool-4096": "bool, 4096³",
    "i32-4096-small": "int32, 4096³, small values",
    "i32-4096-full": "int32, 4096³, full range",
    "i64-4096-full": "int64, 4096³, full range",
    "c64-2x2": "16 million complex64 2×2",
    "f32-4x4": "8 million float32 4×4",
    "f32-points": "32 million points, rotated",
    "f16-odd": "float16, 4097×4099×4095",
    "f32-8192": "float32, 8192³",
    "bf16-8192": "bfloat16, 8192³",
    "f64-8192": "float64, 8192³ (through cuBLAS)",
}


def time(microseconds: str) -> str:
    return (
        microseconds
        if microseconds in ("", "refuses")
        else format_seconds(float(microseconds) / 1e6)
    )


def ratio(number: str) -> str:
    return number and f"{float(number):,.{0 if float(number) >= 20 else 2}f}"


def cells(row: Record) -> dict[str, str]:
    least, most = row["min_speedup"], row["max_over_floor"]
    target = least and f"≥ {float(least):.3g}" + f", ≤ {most}" * bool(most)
    return {
        "row": row["name"],
        "strategy": row["strategy"],
        "matmill": time(row["matmill_us"]) if row["check"] == "ok" else f"**{row['check']}**",
        **{name: time(row.get(f"{peer}_us", "")) for peer, name in PEERS.items()},
        "other": row["other_us"] and f"{time(row['other_us'])} ({row['best_peer']})",
        "speed-up": ratio(row["speedup"]),
        "over floor": most and ratio(row["over_floor"]),
        "target": target + " **missed**" * (row["met"] == "no"),
        "note": row["note"] if row["family"] == "shapes" else "",
    }


def tables(rows: list[Record]) -> str:
    about = "{device}, copying {copy_gb_per_s} GB/s; {library} arrays; {versions}; {date}."
    parts = [about.format(**rows[0])]
    for family, group in itertools.groupby(rows, lambda row: row["family"]):
        body = [cells(row) for row in group]
        columns = [column for column in body[0] if any(row[column] for row in body)]
        lines = [columns, ["---"] * len(columns), *([row[c] for c in columns] for row in body)]
        parts += [f"### {family}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts)


def draw_headline(rows: list[Record]) -> None:
    speedups = {row["name"]: row["speedup"] for row in rows if row["check"] == "ok"}
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(0.7, 300))
    widths = [float(speedups[name]) - 1 for name in CHARTED]
    axes.barh(list(CHARTED.values()), widths, left=1, color="#0072B2")
    for place, name in enumerate(CHARTED):
        end = max(1, float(speedups[name]))
        axes.text(end * 1.06, place, f"{ratio(speedups[name])}×", va="center")
    axes.axvline(1, color="#666666", linewidth=0.8)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel(f"speed over the fastest of PyTorch, CuPy and JAX\n{rows[0]['device']}")
    save(figure, DOCS / "images" / "headline.svg")


def main(*paths: str) -> None:
    gpu, cpu = (list(csv.DictReader(Path(x).read_text("utf-8").splitlines())) for x in paths)
    page = DOCS / "performance.md"
    text = page.read_text("utf-8")
    for name, rows in (("gpu", gpu), ("cpu", cpu)):
        before, _, after = text.split(f"<!-- {name} -->")
        text = f"<!-- {name} -->".join([before, f"\n{tables(rows)}\n\n", after])
    page.write_text(text, "utf-8")
    draw_headline(gpu)


if __name__ == "__main__":
    main(*sys.argv[1:])
