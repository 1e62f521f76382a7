"""The user's host code as a process: building it, hearing its calls, and reaching its memory."""

from __future__ import annotations

import codecs
import contextlib
import functools
import math
import mmap
import os
import re
import resource
import socket
import struct
import subprocess
import threading
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from elftools.elf.elffile import ELFFile
from numpy.typing import NDArray

from matmill.checker.building.compilers import is_users, run_compiler, toolkit
from matmill.checker.log import Log
from matmill.checker.report import CompileError, ObstacleError
from matmill.checker.settings import Settings
from matmill.runtime.emulator.translator.ptx import Line

GARBAGE = 0xFE  # What fills the host's new memory.

_REQUEST, _ORDER = struct.Struct("64s24QQ8Q"), struct.Struct("4Q")  # In stand_in.cpp.
_FORWARDED = re.compile(r"(__cuda|cuda|cu|cublas|curand|cusparse|cudnn|nvtx)[A-Z]\w*")
_STACK_BYTES = 512 << 20  # So that the check goes on past arrays that a usual stack would not hold.
_LONGEST_HOST_SECONDS = 60

_Bytes: TypeAlias = bytes | memoryview


class Action(IntEnum):
    RETURN, READ, WRITE, MEASURE, MAP, PROTECT, ALLOCATE = range(7)


class Request(NamedTuple):
    name: str
    arguments: tuple[int, ...]
    stack: int  # Its pointer, in the main thread.
    frames: tuple[int, ...]


def link(objects: Sequence[Path], folder: Path, *, may_lack: bool) -> Path:
    """Whatever it needs of NVIDIA's libraries is forwarded, and matters only if it is called."""
    wanted = set[str]()
    for path in objects:
        with path.open("rb") as file:
            symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
            wanted |= {x.name for x in symbols if x["st_shndx"] == "SHN_UNDEF"}
    names = sorted(filter(_FORWARDED.fullmatch, wanted - {"cudaGetDeviceProperties"}))
    (folder / "forwarded.h").write_text("".join(f"FORWARD({name})\n" for name in names))
    stand_in, program = Path(__file__).with_name("stand_in.cpp"), folder / "program"
    ours = folder / "stand_in.o"
    try:
        folders = f"-I{folder}", f"-I{toolkit() / 'include'}"
        run_compiler("g++", "-c", "-w", "-fpermissive", *folders, stand_in, "-o", ours)
        # The sanitizer's own addresses may collide with those of a position-independent program.
        run_compiler(
            *("g++", "-fsanitize=address", "-no-pie", "-pthread", "-o", program, *objects, ours),
            *["-fopenmp"] * any(x.startswith("omp_") for x in wanted),
            *["-Wl,--unresolved-symbols=ignore-all"] * may_lack,
        )
    except CompileError as error:
        if re.search(r"asan_interface|cannot find \S*asan", str(error)):
            why = "host code needs g++'s address sanitizer: install libasan"
            raise ObstacleError(why) from None
        remedy = "Name the program's other source files after the first."
        raise CompileError(f"{error}\n{remedy}") from None
    return program


class Process:
    def __init__(self, program: Path, settings: Settings, log: Log) -> None:
        self.program, self.folder, self._log = program, program.parent, log
        self._channel, theirs = socket.socketpair()
        self.seconds = math.ceil(min(_LONGEST_HOST_SECONDS, settings.timeout / 3))
        options = (
            f"log_path='{self.folder}/crash':symbolize=0:detect_leaks=0:handle_abort=1:handle_sigill=1:"
            f"malloc_fill_byte={GARBAGE}:max_malloc_fill_size={2**31 - 1}:alloc_dealloc_mismatch=0:"
            f"hard_rss_limit_mb={settings.memory_limit >> 20}:"
            f"max_allocation_size_mb={settings.memory_limit >> 20}:"
            "detect_stack_use_after_return=0"
        )
        environment = {"MATMILL_CHANNEL": str(theirs.fileno()), "MATMILL_FOLDER": str(self.folder)}
        with theirs:
            self._process = subprocess.Popen(
                [program, *settings.arguments],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **environment, "ASAN_OPTIONS": options},
                preexec_fn=functools.partial(_limit, self.seconds),
            )
        self._reader = self._channel.makefile("rb")
        self._relay = threading.Thread(target=self._pass_output_on, daemon=True)
        self._relay.start()

    def _pass_output_on(self) -> None:
        assert self._process.stdout
        read = functools.partial(os.read, self._process.stdout.fileno(), 1 << 16)
        for text in codecs.iterdecode(iter(read, b""), "utf-8", "replace"):
            self._log.send("output", text)

    def next_request(self) -> Request | None:
        """None once it has ended."""
        with contextlib.suppress(ConnectionError, struct.error):
            name, *numbers = _REQUEST.unpack(self._reader.read(_REQUEST.size))
            arguments, (stack, *frames) = tuple(numbers[:24]), numbers[24:]
            return Request(name.rstrip(b"\0").decode(), arguments, stack, tuple(frames))
        return None

    def answer(self, value: int) -> None:
        self._channel.sendall(_ORDER.pack(Action.RETURN, 0, 0, value))

    def _order(
        self, action: Action, address: int, size: int, value: int = 0, data: _Bytes = b""
    ) -> bytes:
        self._channel.sendall(_ORDER.pack(action, address, size, value))
        self._channel.sendall(data)
        wanted = 8 + size * (action == Action.READ)
        if len(reply := self._reader.read(wanted)) < wanted:
            raise ConnectionError
        return reply

    def read(self, address: int, size: int) -> bytes:
        return self._order(Action.READ, address, size)[:size]

    def write(self, address: int, data: _Bytes) -> None:
        self._order(Action.WRITE, address, len(data), data=data)

    def measure(self, address: int, size: int) -> int:
        """How many of these bytes it may touch."""
        return int.from_bytes(self._order(Action.MEASURE, address, size), "little")

    def text(self, address: int) -> str:
        content = b""
        while b"\0" not in content:
            content += self.read(address + len(content), 64 - (address + len(content)) % 64)
        return content.partition(b"\0")[0].decode()

    def new_text(self, text: str) -> int:
        address = int.from_bytes(self._order(Action.ALLOCATE, 0, len(text) + 1), "little")
        self.write(address, text.encode())
        return address

    def share(self, address: int, size: int) -> NDArray[np.uint8]:
        """Memory that it has at this address, and that we have too."""
        with (path := self.folder / f"{address:x}").open("w+b") as file:
            file.truncate(size + 4)
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)[:size]
        self._order(Action.MAP, address, size + 4)
        path.unlink()
        return memory

    def protect(self, address: int, size: int, *, is_open: bool) -> None:
        start = address - address % mmap.PAGESIZE
        rights = (mmap.PROT_READ | mmap.PROT_WRITE) * is_open
        self._order(Action.PROTECT, start, address + size - start, rights)

    def line_of(self, frames: Sequence[int]) -> Line | None:
        """The first of some return addresses that is in the user's source."""
        return next(iter(_users_lines(self.program, tuple(frames))), None)

    def end(self) -> tuple[int, str]:
        """Its exit status, and the sanitizer's report."""
        self._reader.close()
        self._channel.close()
        status = self._process.wait()
        self._relay.join(1)
        report = self.folder / f"crash.{self._process.pid}"
        return status, report.read_text(errors="replace") if report.exists() else ""

    def kill(self) -> None:
        self._process.kill()
        self.end()


def _limit(seconds: int) -> None:
    for kind, soft in (
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        allowed = soft if hard == resource.RLIM_INFINITY else min(soft, hard)
        resource.setrlimit(kind, (allowed, hard))


@functools.cache
def _users_lines(program: Path, frames: tuple[int, ...]) -> list[Line]:
    calls = [f"{address - 1:x}" for address in frames if address]
    listing = subprocess.run(
        ["addr2line", "-i", "-e", program, *calls], stdin=subprocess.DEVNULL, capture_output=True
    ).stdout
    places = re.findall(r"^(.*):(\d+)", os.fsdecode(listing), re.MULTILINE)
    return [
        Line(file, int(number))
        for file, number in places
        if int(number) and is_users(file) and str(program.parent) not in file
    ]
