"""What can be told from a CUDA file's text alone: its functions, its constants and its words."""

from __future__ import annotations

import functools
import io
import json
import re
from pathlib import Path
from typing import NamedTuple

from matmill.runtime.emulator.translator.ptx import Line

_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_DIRECTIVE = re.compile(r"(^[ \t]*#(?:.*\\\n)*.*)", re.MULTILINE)
_ATTRIBUTE = re.compile(
    r"__(?:launch_bounds|attribute|cluster_dims|maxnreg)__\s*\([^()]*(?:\([^()]*\)[^()]*)*\)"
)
_NOT_THE_HOSTS = re.compile(
    r"__global__|__device__|constexpr|^\s*\w+\s*$"  # The last is a macro's whole head.
    r"|^\s*(template\s*<[^;]*>\s*)?(static\s+)?[A-Z_]{4,}\s+\w+[\s*&]+\w"
)
_DEFINITION = re.compile(r"#\s*define\s+(\w+)\s+\(?(\d+)\)?\s*$", re.MULTILINE)
_CONSTANTS = re.compile(r"\bconst(?:expr)?\s[^;{}]*;")
_VALUE = re.compile(r"(\w+)\s*=\s*(\d+)\s*[;,]")


class Definition(NamedTuple):
    """A function outside any class."""

    name: str
    head: str
    start: int
    end: int


def base_name(name: str) -> str:
    """A function's, without its namespace or its template's arguments."""
    return name.partition("<")[0].rpartition(":")[2].strip()


def _blanked(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


class Source:
    def __init__(self, path: str) -> None:
        content = Path(path).read_bytes()
        self.path, self.encoding = path, json.detect_encoding(content)
        self.text = io.TextIOWrapper(io.BytesIO(content), self.encoding, "surrogateescape").read()
        self._uncommented = _NOT_CODE.sub(lambda found: _blanked(found[0]), self.text)
        #: With spaces in place of comments, strings and directives.
        self.code = _DIRECTIVE.sub(lambda found: _blanked(found[0]), self._uncommented)

    def line(self, number: int) -> str:
        return "".join(self.text.split("\n")[number - 1 : number]).strip()[:200]

    def code_line(self, number: int) -> str:
        return "".join(self.code.split("\n")[number - 1 : number])

    def line_at(self, position: int) -> Line:
        return Line(self.path, self.code.count("\n", 0, position) + 1)

    @functools.cached_property
    def functions(self) -> list[Definition]:
        found, start, opened, depth = [], 0, 0, 0
        for mark in re.finditer(r"[{};]", self.code):
            head = self.code[start : opened if depth else mark.start()]
            is_namespace = not depth and re.search(r"\b(namespace[\w\s:]*|extern\s*)$", head)
            if mark[0] == "{" and not is_namespace:
                opened, depth = opened if depth else mark.start(), depth + 1
                continue
            if mark[0] == "}" and depth:
                depth -= 1
                name = re.search(r"(\w+)\s*\(", _ATTRIBUTE.sub("", head))
                if not depth and name and re.search(r"\)[\w\s]*(->[^()]*)?$", head):
                    first = start + len(head) - len(head.lstrip())
                    found.append(Definition(name[1], head, first, mark.end()))
            start = start if depth else mark.end()
        return found

    @property
    def host_functions(self) -> list[Definition]:
        """Whatever a macro may have marked as a device's is left out."""
        return [x for x in self.functions if not _NOT_THE_HOSTS.search(x.head.partition("(")[0])]

    @property
    def launchers(self) -> list[Definition]:
        return [x for x in self.host_functions if "<<<" in self.code[x.start : x.end]]

    @property
    def has_main(self) -> bool:
        return any(x.name == "main" for x in self.functions)

    def for_device(self) -> str:
        """Without the host's functions, which NVRTC would refuse."""
        text = self.text
        for x in self.host_functions:
            pieces = _DIRECTIVE.split(self._uncommented[x.start : x.end])
            kept = (y if re.match(r"\s*#\s*(if|el|endif|def)", y) else _blanked(y) for y in pieces)
            text = text[: x.start] + "".join(kept) + text[x.end :]
        return text

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        text = self._uncommented
        pairs = _DEFINITION.findall(text) + _VALUE.findall("".join(_CONSTANTS.findall(text)))
        return {name: int(value) for name, value in pairs if int(value)}

    def definition_of(self, name: str, before: int) -> Line | None:
        """The last line, up to one, that gives a variable its first value."""
        declared = r"\b\w+[\s*&]+(?:\w+(?:\([^()]*\))?\s*,\s*)?"  # Perhaps after another.
        pattern = re.compile(rf"{declared}{re.escape(name)}\s*[=({{\[;,]")
        numbers = range(before, max(0, before - 200), -1)
        found = next((x for x in numbers if pattern.search(self.code_line(x))), None)
        return Line(self.path, found) if found else None


source_of = functools.cache(Source)
