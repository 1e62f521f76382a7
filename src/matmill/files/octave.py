"""Octave's text format. Only a full matrix is written as its rows."""

from __future__ import annotations

import re

from matmill.files.rows import lines_of
from matmill.files.source import Source

_FIELD = re.compile(r"# (name|type|rows|columns|ndims): (.*)")
_AS_ROWS = re.compile(r"(global )?((float )?matrix|(float |u?int\d+ )?scalar|bool)")


def promised_shape(source: Source) -> tuple[int, ...] | None:
    """None unless it is Octave's text. Refuses what would be misread as rows of numbers."""
    if not re.search(rb"# name: .*\n# type: ", source.start[:1000].replace(b"\0", b"")):
        return None
    found = [x for line in lines_of(source) if "#" in line and (x := _FIELD.match(line))]
    fields = {x[1]: x[2].strip() for x in reversed(found)}
    kind = fields.get("type", "")
    if not _AS_ROWS.fullmatch(kind):
        content = f"the type {kind[:40]!r}"
    elif sum(x[1] == "name" for x in found) > 1:
        content = "several variables"
    elif "ndims" in fields:
        content = "an array of over two dimensions"
    else:
        sizes = fields.get("rows", "1"), fields.get("columns", "1")
        is_given = "rows" in fields and all(re.fullmatch(r"\d{1,18}", x) for x in sizes)
        return tuple(map(int, sizes)) if is_given else None
    raise ValueError(
        f"this is Octave's text for {content}, which is not one table of rows: "
        'write a matrix A with csvwrite("a.csv", full(A))'
    )
