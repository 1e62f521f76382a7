"""`matmill explain`, and the one syntax for a strategy's settings."""

from pathlib import Path

import numpy as np
import pytest
from support import dense_problem

from matmill import cli, strategies
from matmill.cli.settings import format_strategy, parse_strategy
from matmill.floors import floors
from matmill.runtime import cards


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (cli.run(["explain", *line.split()]), *capsys.readouterr())


def test_a_named_card_needs_no_gpu(explain):
    status, out, err = explain("4096x4096 4096x4096 --dtype int32 --card h100")
    assert (status, err) == (0, "")
    for phrase in (
        "-> int32 on H100 SXM",
        "strategy: wgmma",
        "not general: about",
        "not cublas: cuBLAS multiplies only floats",
        "blocks of",
        "scratch:",
        "memory floor: 66.7 µs, to move 192 MiB",
        "arithmetic floor: 642 µs, for 68,719,476,736 multiply-adds (64.2 µs for 8-bit values)",
    ):
        assert phrase in out


@pytest.mark.parametrize("card", cards.NAMES.split(", "))
def test_only_hopper_cards_get_wgmma(explain, card):
    status, out, _ = explain(f"4096x4096 4096x4096 --dtype int8 --card {card}")
    assert (status, "strategy: wgmma" in out) == (0, card.startswith("h"))


@pytest.mark.parametrize(
    ("card", "dtype", "published"),
    [("a100", "float16", 312), ("t4", "int8", 130), ("rtx4090", "int8", 660),
     ("a100", "float64", 624 / 16), ("t4", "float32", 130 / 8)],  # By residues, in int8.
)  # fmt: skip
def test_floors_agree_with_published_peak_rates(card, dtype, published):
    problem = dense_problem((1000, 1000), (1000, 1000), dtype)
    seconds = floors(problem, cards.named_card(card), full_range=True).arithmetic
    assert 2e9 / seconds == pytest.approx(published * 1e12, rel=0.02)


def test_files_bring_their_shapes_and_types(explain):
    np.save("a.npy", np.ones((7, 3, 2), np.int16))
    Path("2x2").write_text("1,2\n3,4\n")
    status, out, _ = explain("a.npy 2x2 --device cpu")
    assert (status, out.splitlines()[0]) == (0, "7 × (3×2 int16) @ (2×2 int64) -> int64 on cpu")


def test_what_a_short_grid_would_miss(explain):
    line = "100x100 100x100 --card t4 --strategy coarsened:tw=4,block=4x4,grid="
    out = explain(line + "2x2")[1]
    assert "2×2 blocks of 4×4 threads" in out
    assert "would miss 8,976 of 10,000 elements" in out
    assert "the planner's choice:" in out
    assert "would miss nothing" in explain(line + "7x7")[1]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("3x4 5x6 --card t4", "mismatch in its core dimension"),
        ("3x4 b.npy", "two files, or two shapes"),
        ("9999999999x1 1x9999999999", "no memory holds"),
        ("4x4 4x4 --card h300", "unknown card 'h300'"),
        ("4x4 4x4 --card t4 --device cpu", "not both"),
        ("4x4 4x4 --card t4 --strategy per-element:block=2048", "1,024"),
        ("4x4 4x4 --strategy magic:tile=2", "unknown strategy 'magic'"),
        ("4x4 4x4 --strategy general:tw=2", "it has tile, splits"),
        ("4x4 4x4 --strategy general:splits=4x4", "use a whole number, or auto"),
        ("4x4 4x4 --strategy general:tile=4x4", "(128, 24)"),
        ("4x4 4x4 --strategy general:tile", "use a whole number"),
        ("4x4 4x4 --strategy general:tile=3", "tile=3"),
        ("4x4 4x4 --strategy general:\x1b[2J=1", "\\x1b[2J"),
    ],
)
def test_bad_input(explain, line, phrase):
    status, out, err = explain(line)
    assert (status, out) == (2, "")
    assert phrase in err


@pytest.mark.parametrize(
    ("text", "strategy"),
    [
        ("numpy", strategies.NumPy()),
        ("wgmma:tile=128x128", strategies.Wgmma((128, 128))),
        ("coarsened:tw=3,block=16x8,grid=5", strategies.Coarsened(3, (16, 8), 5)),
        ("composite:layout=block-diagonal", strategies.Composite("block-diagonal")),
        ("host-loop:inner=tiled", strategies.HostLoop(strategies.Tiled())),
        (
            "streams:streams=2,inner=(tiled:tile=8,grid=1x2)",
            strategies.Streams(2, strategies.Tiled(8, (1, 2))),
        ),
    ],
)
def test_settings_read_and_write_alike(text, strategy):
    assert (parse_strategy(text), format_strategy(strategy)) == (strategy, text)


def test_every_setting_of_every_strategy_can_be_named():
    for name, strategy in strategies.ALL.items():
        assert (
            parse_strategy(name + ":" + ",".join(f"{key}=auto" for key in vars(strategy)))
            == strategy
        )


@pytest.mark.parametrize("command", [["multiply", "a.csv", "a.csv"], ["bench"]])
def test_the_other_commands_take_settings(explain, capsys, command):
    Path("a.csv").write_text("1,2\n3,4\n")
    assert cli.run([*command, "--strategy", "general:tw=2"]) == 2
    assert "has no setting 'tw'" in capsys.readouterr().err


def test_short_times_have_units_to_match(explain):
    _, out, _ = explain("64x64 64x64 --card h100")
    assert "memory floor: 16.3 ns, to move 48 KiB" in out
    _, out, _ = explain("2x2 2x2 --card h100")
    assert "memory floor: under 1 ns" in out
    assert "1 block of" in out
