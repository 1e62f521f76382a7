"""`check` on products in other layouts, which may be meant or may be a swapped index."""

import pytest
from checking import assert_errors, changed, check_text

pytestmark = pytest.mark.emulator

SWAPPED_B = "(first + y) * N + col", "col * K + first + y"
SWAPPED_C = "C[row * N + col]", "C[col * M + row]"


def test_a_guessed_layout_is_a_note_and_a_stated_one_is_held_to(tmp_path):
    text = changed("tiled", *SWAPPED_B)
    report = check_text(text, tmp_path)
    (note,) = (x for x in report.findings if x.kind == "layout")
    assert (report.status, "B[col * K" in note.source, "A @ B.T" in note.message) == (0, True, True)
    assert check_text(text, tmp_path, layout="row").errors[0].kind == "transposed"
    stated = check_text(text, tmp_path, layout="row,col,row")
    assert (stated.status, "layout" in [x.kind for x in stated.findings]) == (0, False)


def test_a_word_that_excuses_a_layout_leaves_a_note(tmp_path):
    report = check_text("// C is column-major.\n" + changed("tiled", *SWAPPED_C), tmp_path)
    assert (report.status, "layout" in [x.kind for x in report.findings]) == (0, True)


@pytest.mark.parametrize("words", ["row-major, not column-major", "with no transposes"])
def test_a_word_that_is_denied_excuses_nothing(words, tmp_path):
    report = check_text(f"// All are {words}.\n" + changed("tiled", *SWAPPED_C), tmp_path)
    assert_errors(report, ("transposed", "C[col", "stores the transpose"))
