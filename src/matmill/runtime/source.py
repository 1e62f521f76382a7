"""A kernel as one self-contained text, which is what is compiled and what the cache is keyed by."""

from __future__ import annotations

import re
from pathlib import Path

from matmill.runtime.program import Constant, Kernel

_TYPE_NAMES = {"bool": "boolean", "void256": "Wide"}
_INCLUDE = re.compile(r'#include "(.+)"')


def translation_unit(kernel: Kernel, *headers: Path) -> str:
    """The headers, then the kernel; `#include "constants"` declares its constants."""
    seen: set[Path] = set()

    def expand(path: Path) -> list[str]:
        if path in seen:
            return []
        seen.add(path)
        lines = [f'#line 1 "{path.name}"']
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            include = _INCLUDE.match(line)
            if not include:
                lines.append(line)
                continue
            if include[1] == "constants":
                lines += [_declare(name, value) for name, value in kernel.constants]
            else:
                lines += expand((path.parent / include[1]).resolve())
            lines.append(f'#line {number + 1} "{path.name}"')
        return lines

    return "".join(f"{line}\n" for path in (*headers, kernel.source) for line in expand(path))


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr int {name} = {value};"
    type_name = value if isinstance(value, str) else value.name
    return f"using {name} = {_TYPE_NAMES.get(type_name, type_name)};"
