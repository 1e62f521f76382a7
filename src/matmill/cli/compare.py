"""`matmill compare`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from matmill.cli import inputs, settings
from matmill.cli.output import check_reports


def compare(
    a: Annotated[
        str | None, Argument(metavar="A", help="A file, or a shape such as 10x4x4.")
    ] = None,
    b: Annotated[str | None, Argument(metavar="B", help="Likewise.")] = None,
    size: Annotated[
        int | None, Option(min=1, metavar="N", help="Generate N×N matrices; 512 by default.")
    ] = None,
    batch: Annotated[int | None, Option(min=1, metavar="N", help="Generate N of each.")] = None,
    fill: Annotated[
        str | None, Option(help="random, row, column or a number; or one for each operand: 2,3.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="The type of the arithmetic; float32 for generated operands.")
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or emulator; by default a GPU, if usable.")
    ] = None,
    strategy: Annotated[
        list[str] | None, Option(help=f"Run only these; each is {settings.HELP}.")
    ] = None,
    sweep: Annotated[
        str | None, Option(metavar="NAME=VALUES", help="Vary size, batch or a setting: tw=1,2,4.")
    ] = None,
    whole_map: Annotated[
        bool, Option("--map", help="Find the winner for each batch count and size.")
    ] = False,
    interactive: Annotated[
        bool, Option("--interactive", help="Ask for N, TW, block and grid, run, and ask again.")
    ] = False,
    show: Annotated[bool, Option("--show", help="Print the matrices, if they are small.")] = False,
    time_limit: Annotated[
        float | None,
        Option(min=0, metavar="SECONDS", help="Skip slower strategies: 10, or 0.1 in the map."),
    ] = None,
    csv_path: Annotated[
        Path | None, Option("--csv", help="Also write every run to this file.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw a chart in this .png, .svg or .pdf.")] = None,
    from_csv: Annotated[
        Path | None, Option(help="Measure nothing: show, and --plot, an earlier --csv.")
    ] = None,
    decimal: inputs.Decimal = None,
    skip_rows: inputs.SkipRows = None,
    skip_columns: inputs.SkipColumns = None,
) -> None:
    """Run strategies on the same operands, check each, and rank them."""
    from matmill.bench.compare.arenas import open_arena
    from matmill.bench.compare.cases import Case
    from matmill.cli import compare_report, compare_run
    from matmill.cli.compare_ask import converse

    _refuse_clashes(
        {
            "A B": a, "--size": size, "--batch": batch, "--fill": fill, "--dtype": dtype,
            "--device": device, "--strategy": strategy, "--sweep": sweep, "--map": whole_map,
            "--interactive": interactive, "--show": show, "--time-limit": time_limit,
            "--csv": csv_path, "--plot": plot, "--from-csv": from_csv,
        }
    )  # fmt: skip
    check_reports([a, b, from_csv], csv_path, plot)
    if from_csv:
        compare_report.conclude(compare_report.read(from_csv), plot)
        return

    requested = inputs.named_dtype(dtype)
    named = [settings.parse_strategy(text) for text in strategy or ["coarsened"] * interactive]
    source = compare_run.Source(requested, fill or "random", size, batch)
    if a is not None:
        if b is None:
            raise ValueError("give both A and B, or neither")
        source.shapes = inputs.as_shapes(a, b)
        if source.shapes is None:
            if fill:
                raise ValueError("--fill is for generated operands, not files")
            readings = inputs.readings_of(2, decimal, skip_rows, skip_columns)
            x, y = inputs.load_operands((Path(a), Path(b)), requested, readings)
            source.given = Case.given(x, y, requested)
    arena = open_arena(inputs.choose_device(device, named))
    if not arena.is_timed and (plot or whole_map):
        raise ValueError("the emulator has no speeds to map or plot: use --device cpu or cuda")
    limit = (0.1 if whole_map else 10) if time_limit is None else time_limit
    session = compare_run.Session(arena, named, source, limit, show)
    if interactive:
        converse(session)
        return
    rounds = session.map() if whole_map else session.sweep(sweep) if sweep else session.once()
    compare_report.conclude(compare_report.collect(rounds, csv_path), plot)


# What each of these leaves no room for.
_CLASHES = {
    "A B": "--size, --batch, --map, --interactive",
    "--map": "--size, --batch, --fill, --sweep, --interactive, --show",
    "--interactive": "--sweep, --csv, --plot",
}


def _refuse_clashes(options: dict[str, object]) -> None:
    given = [name for name, value in options.items() if value is not None and value is not False]
    clashes = {name: others.split(", ") for name, others in _CLASHES.items()}
    clashes["--from-csv"] = [name for name in options if name not in ("--from-csv", "--plot")]
    for name in given:
        for other in clashes.get(name, ()):
            if other in given:
                raise ValueError(f"{name} does not go with {other}")
