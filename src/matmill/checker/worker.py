"""The process that checks a file, so that nothing in the user's code can harm its caller.

It takes a pickled request from its folder, and writes pickled events to its standard output.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

from matmill.checker.log import Log
from matmill.checker.report import CompileError, ObstacleError
from matmill.errors import DeviceError
from matmill.runtime.emulator import require_nvrtc
from matmill.runtime.emulator.translator.ptx import UnsupportedError


def main(folder: Path) -> None:
    path, settings = pickle.loads((folder / "request").read_bytes())
    events, turn = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def send(name: str, value: Any) -> None:
        with turn:
            pickle.dump((name, value), events)
            events.flush()

    log = Log(path, send)
    try:
        require_nvrtc()
        from matmill.checker.files import check_source

        check_source(os.path.abspath(path), settings, folder, log)
    except (CompileError, ValueError) as error:
        send("bad input", str(error))
    except UnsupportedError as error:
        what, line = (*error.args, None)[:2]
        place = f"{log.shown(line.file)}:{line.number}" if line else path
        send("obstacle", f"{place}: not checked: the emulator cannot run {what}")
    except (ObstacleError, DeviceError, MemoryError) as error:
        send("obstacle", f"{path}: not checked: {str(error) or 'out of memory'}")
    send("done", None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
