"""`matmill bench`"""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from matmill.cli import inputs, settings
from matmill.cli.output import check_reports


def bench(
    rows: Annotated[
        list[str] | None, Argument(help="Run only these families or names; globs work: 'f32-*'.")
    ] = None,
    random: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Run N random cases, and list those behind a peer."),
    ] = None,
    seed: Annotated[int | None, Option(help="Picks the random cases; 0 by default.")] = None,
    sizes: Annotated[
        bool, Option("--sizes", help="Run batches of square matrices, of side 2 to 512.")
    ] = False,
    strided: Annotated[
        bool, Option("--strided", help="Run strided and unaligned batches of tiny matrices.")
    ] = False,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N; by default a GPU, if one is usable.")
    ] = None,
    strategy: Annotated[str | None, Option(help=f"Force this strategy: {settings.HELP}.")] = None,
    library: Annotated[
        str | None, Option(help="Whose arrays matmill is called on: torch, cupy or numpy.")
    ] = None,
    peers: Annotated[
        str | None, Option(help="Some of torch,cupy,jax,numpy with commas between, or none.")
    ] = None,
    csv_path: Annotated[
        Path | None, Option("--csv", help="Also write every column, with versions, to this file.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Draw --sizes as a chart in this .png, .svg or .pdf file.")
    ] = None,
    from_csv: Annotated[
        Path | None, Option(help="Measure nothing: draw --plot from an earlier --sizes --csv.")
    ] = None,
) -> None:
    """Time matmill beside other libraries, and check its results."""
    from matmill.bench import scenarios, sweeps, timing, workloads
    from matmill.bench.machine import find_gpu, open_machine
    from matmill.cli.bench_run import conclude, run_all

    if random and (sizes or from_csv):
        raise ValueError("--random goes with neither --sizes nor --from-csv")
    if strided and (random or sizes or from_csv):
        raise ValueError("--strided goes with none of --random, --sizes and --from-csv")
    if seed is not None and not random:
        raise ValueError("--seed needs --random")
    if plot and not (sizes or from_csv):
        raise ValueError("--plot needs --sizes or --from-csv")
    check_reports([from_csv], csv_path, plot)
    if plot:
        from matmill.bench.chart import draw
    if from_csv:
        if not plot:
            raise ValueError("--from-csv needs --plot")
        draw(list(csv.DictReader(from_csv.read_text(encoding="utf-8-sig").splitlines())), plot)
        return

    forced = None if strategy is None else settings.parse_strategy(strategy)
    gpu = find_gpu(inputs.choose_device(device))
    on_gpu = gpu is not None
    if random:
        known, pace = sweeps.random_cases(random, seed or 0, on_gpu), timing.QUICK
    elif sizes:
        known, pace = sweeps.square_batches(on_gpu), timing.QUICK
    elif strided:
        known, pace = sweeps.strided_batches(on_gpu), timing.QUICK
    else:
        known, pace = workloads.table(on_gpu), timing.THOROUGH
        if forced is None:  # These rows are about the planner's own choices.
            known += scenarios.scenarios(on_gpu)
    chosen = workloads.select(known, rows or [])
    # JAX compiles for each shape, which would be most of a sweep's time.
    machine = open_machine(gpu, library, _names(peers), with_jax=pace is timing.THOROUGH)
    results = run_all(chosen, machine, pace, forced, csv_path, only_behind=bool(random))
    if plot:
        draw([result.record(machine.peers) | machine.record() for result in results], plot)
    conclude(results)


def _names(peers: str | None) -> list[str] | None:
    if peers is None:
        return None
    return [] if peers == "none" else [name.strip() for name in peers.split(",")]
