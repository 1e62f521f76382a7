"""Breaks right kernels in every small way of a list, and counts how many `check` catches.

MATMILL_TEST_DEPTH above 1 tries them all. With -rP it prints how many had each exit status.
"""

import re

import pytest
from checking import changed, check_text
from compositions import DEPTH

pytestmark = pytest.mark.emulator

CHANGES = [
    (r" < ", " <= "),
    (r" < ", " > "),
    (r" >= ", " > "),
    (r" \+ ", " - "),
    (r" \* ", " + "),
    (r" \+= ", " = "),
    (r" = 0\b", " = 1"),
    (r" = 0;", ";"),
    (r" && ", " || "),
    (r" \|\| ", " && "),
    (r": 0", ": 1"),
    (r"\+\+", " += 2"),
    (r"\bM\b", "N"),
    (r"\bN\b", "K"),
    (r"\bK\b", "M"),
    (r"\brow\b", "col"),
    (r"\bcol\b", "row"),
    (r"Idx\.x", "Idx.y"),
    (r"__syncthreads\(\);|__pipeline_(commit|wait_prior)\(1?\);", ""),
]
LAUNCHES = {
    "naive": {"block": "16x16", "grid": "ceil(N/16),ceil(M/16)"},
    "tiled": {"block": "16x16", "grid": "ceil(N/16),ceil(M/16)"},
    "pipelined": {"block": "16x16", "grid": "ceil(N/16),ceil(M/16)"},
    "warp_rows": {"block": "128", "grid": "ceil(M/4)"},
}
# These are still right: a step too many, or one tile's padding, is multiplied by zeros.
EQUIVALENT = re.compile(
    r"<= K( \+ TILE)?; (first|step)|\] : 1;|else [ab]\[next\]\[y\]\[x\]( = 1)?;"
)


def mutants(name):
    head, brace, body = changed(name).partition(") {\n")
    for pattern, new in CHANGES:
        for found in re.finditer(pattern, body):
            mutant = body[: found.start()] + new + body[found.end() :]
            yield (
                head + brace + mutant,
                mutant.splitlines()[body.count("\n", 0, found.start())].strip(),
            )


@pytest.mark.parametrize("name", LAUNCHES)
def test_every_mutant_is_caught_or_is_still_right(name, tmp_path):
    chosen = list(mutants(name))[:: 1 if DEPTH > 1 else 16]
    statuses = [
        (check_text(text, tmp_path, **LAUNCHES[name]).status, line) for text, line in chosen
    ]
    print(name, [sum(status == x for status, _ in statuses) for x in range(4)])
    assert [
        line for status, line in statuses if status in (0, 3) and not EQUIVALENT.search(line)
    ] == []
    assert sum(status == 1 for status, _ in statuses) >= len(chosen) / 2
