"""Rewrites the tables of performance.md and the README's chart from the benchmark's output.

python docs/generate.py gpu.csv cpu.csv
"""

from __future__ import annotations

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure

from matmill.bench.chart import Record, save
from matmill.errors import format_seconds

DOCS = Path(__file__).parent
PEERS = {"torch": "PyTorch", "cupy": "CuPy", "jax": "JAX", "numpy": "NumPy", "flint": "FLINT"}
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
    "f64-8192": "float64, 8192³",
    "bf16-8192": "bfloat16, 8192³",
}
# By the start of a row's name, where its type and shapes do not say all. {} stands for those.
WORK = {
    "each-4x4": "a list of 10,000 4×4 tensors",
    "each-8": "a list of 1,000 pairs, of sides 8 to 200",
    "modulus-251": "{}, modulo 251",
    "modulus-2": "{}, modulo 2, beside `_int_mm`",
    "modulus-": "{}, modulo 2³¹-1",
    "bool-16384": "{}, beside `_int_mm`",
    "overflow-": '{}, `overflow="raise"`',
    "round-trip": "{}, from the host and back",
    "auto-": "{}, choosing the device",
    "limit-": "{}, in a quarter of the memory",
    "first-seen": "\\*Llama 3's weights, by each M to 256 once; median call",
    "2048-shapes": "the same to M = 512; a round, once seen",
    "empty-cache": "\\*the first, with no kernels on disk; total",
    "attention": "\\*attention with growing keys; median call",
    "random-100": "\\*100 random shapes, with no kernels on disk; total",
    "first-i32": "\\*{}, with no kernels on disk",
    "worst-layer": "Llama 3's weights, by M from 1 to 2048; the worst",
    "parameter": "{}, by a parameter",
    "backward": "{}, with gradients",
    "enabled-training": "a float32 transformer layer's training step, after `enable()`",
    "enabled-": "{}, `@` after `enable()`",
    "einsum-": "`einsum` of 2 million float64 finite elements",
    "tensordot-": "{}, `tensordot` over permuted axes",
    "conjugate-": "`a.mH @ b`, complex128, 1,000,000×32",
    "gram-": "{}, `a.T @ a`",
    "experts-grouped": "128 bfloat16 experts, `grouped_matmul`",
    "experts-each": "the same, `matmul_each`",
    "invariant-": "{}, `batch_invariant`",
    "f64-long-tails": "{} of `exp(8·normal)`",
    "f32-subnormal": "{}, with subnormals",
    "cublas-": "{}, on `cublas`",
    "mma-": "{}, on `mma`",
    "csv-": "loading a 2000×2000 CSV",
}


def work(row: Record) -> str:
    a, b = ([int(n) for n in row[x].split("x")] for x in ("a_shape", "b_shape"))
    sides = *a[-2:], b[-1] if len(b) > 1 else 1
    shape = "×".join(f"{n:,}" if n > 99_999 else str(n) for n in sides)
    if len(set(sides)) == 1 and sides[0] > 32:
        shape = f"{sides[0]}³"
    words = [f"{row['dtype']} {shape}" if len(a) < 3 else f"{a[0]:,} of {row['dtype']} {shape}"]
    words += ["one B"] * (len(a) > len(b) > 1)
    words += ["small values"] * (row["values"] == "small")
    words += ["column-major"] * (row["a_order"] == "F")
    wording = next((x for start, x in WORK.items() if row["name"].startswith(start)), "{}")
    return wording.format(", ".join(words))


def ratio(number: str) -> str:
    return f"{float(number):,.{0 if float(number) >= 20 else 2}f}"


def line(row: Record) -> str:
    if row["check"] != "ok":
        raise SystemExit(f"{row['name']} is {row['check']}: {row['note']}")
    peer = row["best_peer"]
    times = row["matmill_us"], row["other_us"] or row[f"{peer}_us"]
    ours, theirs = (format_seconds(float(x) / 1e6) for x in times)
    return f"| {work(row)} | {ours} | {theirs}, {PEERS.get(peer, peer)} | {ratio(row['speedup'])} |"


def tables(rows: list[Record]) -> str:
    lines = ["{device}, copying {copy_gb_per_s} GB/s; {versions}; {date}.".format(**rows[0])]
    for family in dict.fromkeys(row["family"] for row in rows):
        lines += ["", f"| `{family}` | matmill | best peer | speed-up |", "|---|---|---|---|"]
        lines += [line(row) for row in rows if row["family"] == family]
    return "\n".join(lines)


def draw_headline(rows: list[Record]) -> None:
    speedups = {row["name"]: row["speedup"] for row in rows}
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(0.7, 700))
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
