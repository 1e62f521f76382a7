"""`matmill check`"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from matmill.cli.output import printable
from matmill.cli.progress import progress_bar
from matmill.run import progress

_SOURCES = ".cu", ".cpp", ".cc", ".cxx", ".c"


def check(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE.cu", help="A program, a kernel, or a host function that launches one."
        ),
    ],
    rest: Annotated[
        list[str] | None,
        Argument(
            metavar="[MORE.cu]... [-- ARGUMENTS]",
            help="The program's other source files, and then its arguments.",
        ),
    ] = None,
    kernel: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Check this kernel or host function, such as 'gemm<float,32>'."
        ),
    ] = None,
    block: Annotated[
        str | None,
        Option(metavar="16x16", help="A kernel's threads; by default they are found by trying."),
    ] = None,
    grid: Annotated[
        str | None, Option(metavar="X,Y", help="Its blocks, such as 'ceil(N/16),ceil(M/16)'.")
    ] = None,
    shared: Annotated[
        str | None, Option(metavar="BYTES", help="Its dynamic shared memory.")
    ] = None,
    size: Annotated[
        list[str] | None, Option(metavar="MxKxN", help="Check only these sizes.")
    ] = None,
    role: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=ROLE",
            help="What a parameter is: A, B, C, M, K, N, batch, lda, alpha, a number...",
        ),
    ] = None,
    layout: Annotated[
        str | None, Option(help="row, col, or one for each of A, B and C, as in row,col,row.")
    ] = None,
    define: Annotated[
        list[str] | None, Option("-D", metavar="NAME=VALUE", help="Define a macro.")
    ] = None,
    include: Annotated[
        list[str] | None, Option("-I", metavar="FOLDER", help="Look for headers here too.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="Give up after so long.")] = 300,
    memory_limit: Annotated[
        str | None,
        Option(metavar="SIZE", help="For the host's code, and for the card; 4GiB by default."),
    ] = None,
    gpu: Annotated[
        bool, Option(help="Also run and time a right kernel on a GPU, if there is one.")
    ] = True,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Find the fault in your own CUDA kernel, with no GPU. It runs your code, and is no sandbox."""
    from matmill.checker import check_file
    from matmill.checker.settings import parse_settings

    words = rest or []
    count = next((i for i, x in enumerate(words) if not x.endswith(_SOURCES)), len(words))
    settings = parse_settings(
        kernel=kernel, block=block, grid=grid, shared=shared, size=size or [], roles=role or [],
        layout=layout, defines=define or [], includes=include or [], sources=words[:count],
        arguments=words[count:], timeout=timeout, memory_limit=memory_limit, gpu=gpu,
    )  # fmt: skip

    def watch(name: str, value: Any) -> None:
        if name == "progress":
            progress.report(*value)
        elif name == "output" and not as_json:
            text = printable(value.replace("\r\n", "\n").expandtabs())
            print(text, end="", file=sys.stderr, flush=True)

    with progress_bar():
        report = check_file(str(file), settings, watch=watch)
    print(report.to_json() if as_json else printable(str(report).expandtabs()))
    raise Exit(report.status)
