"""The `matmill` command. Each subcommand is a module, which imports what is heavy when it runs."""

from __future__ import annotations

import io
import re
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import matmill
from matmill.cli import bench, check, compare, demo, explain, info, multiply, power, verify
from matmill.cli.output import BAD_INPUT, INTERRUPTED, SYSTEM_FAILURE, note
from matmill.dtypes import narrowest_holding
from matmill.files.whole import exiting_on_signals

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    multiply.multiply,
    power.power,
    verify.verify,
    check.check,
    explain.explain,
    compare.compare,
    demo.demo,
    info.info,
    bench.bench,
):
    app.command()(command)

# A path that names nothing usable is bad input; any other OSError is the system's failure.
_BAD_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"matmill {matmill.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Multiply matrices of any type, shape and layout, on an NVIDIA GPU or the CPU."""


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        command = typer.main.get_command(app)
        status = command.main(list(arguments) or ["--help"], "matmill", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        status, message = _explain(error)
        note(f"matmill: {message}")
    return int(status or 0)


def _explain(error: Exception) -> tuple[int, str]:
    if hasattr(error, "format_message"):  # A usage error; Typer does not export their class.
        return BAD_INPUT, f"{error.format_message()} (see --help)"
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return BAD_INPUT if isinstance(error, _BAD_PATH) else SYSTEM_FAILURE, message
    if isinstance(error, OverflowError) and hasattr(error, "value"):
        wider = narrowest_holding(error.value)
        remedy = (
            f"{wider} would hold it: pass --dtype {wider}"
            if wider
            else "no integer type holds it: pass --modulus M or --dtype float64"
        )
        return BAD_INPUT, f"{str(error).partition(';')[0]}; {remedy}, or --overflow wrap"
    if isinstance(error, ValueError | TypeError | OverflowError):
        return BAD_INPUT, _in_flags(str(error))
    if isinstance(error, matmill.DeviceError | MemoryError):
        return SYSTEM_FAILURE, str(error) or "out of memory"
    return SYSTEM_FAILURE, f"unexpected {type(error).__name__}: {error}"


def _in_flags(message: str) -> str:
    message = message.replace("through dtype= or out=", "through --dtype")
    return re.sub(r"^modulus= (.*): convert it with astype$", r"--modulus \1", message)


def main() -> None:
    if hasattr(signal, "SIGPIPE"):  # End quietly when a reader such as `head` has had enough.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if sys.stdout is None:
        note("matmill: standard output is closed: send it to a file, or to /dev/null")
        sys.exit(BAD_INPUT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has µ and ×.
    with exiting_on_signals():
        sys.exit(run(sys.argv[1:]))
