"""The right kernels in kernels/, changed in small ways, and what `check` says of them."""

import os
import shutil
from pathlib import Path

import pytest

import matmill

KERNELS = Path(__file__).with_name("kernels")
EXAMPLES = Path(__file__).parents[1] / "examples" / "check"

needs_host_code = pytest.mark.skipif(
    not (shutil.which("g++") or os.environ.get("CI")), reason="host code needs g++"
)


def changed(name, *changes):
    """A kernel's text, with each pair of old and new text swapped."""
    text = (KERNELS / f"{name}.cu").read_text("utf-8")
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


def check_text(text, folder, **settings):
    (path := folder / "mine.cu").write_text(text, "utf-8")
    return matmill.check(path, **{"gpu": False, "timeout": 60, **settings})


def assert_errors(report, *expected):
    """Each is a kind, a part of its line of source, and a part of its words."""
    assert [x.kind for x in report.errors] == [kind for kind, _, _ in expected], report
    for error, (_, source, words) in zip(report.errors, expected, strict=True):
        assert source in error.source, report
        assert words in f"{error.message} {error.repair}", report
    assert report.status == bool(expected), report
