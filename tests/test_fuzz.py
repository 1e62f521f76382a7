"""Whatever our parsers are given, the outcome is the right answer or a refusal in our own words.

The cases are seeded. MATMILL_TEST_DEPTH multiplies their number.
"""

import functools
import io
import math
import os
import random
import re
import signal
import struct
import subprocess
import traceback
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pytest
from checking import KERNELS

from matmill import files
from matmill.checker.settings import Settings, evaluate, parse_settings
from matmill.files import limits
from matmill.files.cells import DecimalMark
from matmill.files.grid import Margins
from matmill.files.source import Source

DEPTH = int(os.environ.get("MATMILL_TEST_DEPTH", "1"))


@pytest.fixture(autouse=True)
def _caps(monkeypatch):
    """A signal, unlike a thread, interrupts a regular expression."""
    monkeypatch.setattr(limits, "memory", lambda: 256 << 20)
    if not hasattr(signal, "SIGVTALRM"):
        yield
        return
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("it hangs"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 30 * DEPTH)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def cases(count):
    """A generator of random numbers for each, so that one can be run alone."""
    return map(random.Random, range(count * DEPTH))


def mutated(r, text, pieces):
    words = re.findall(r"\w+|\W", text)
    for _ in range(r.randint(1, 3)):
        place = r.randint(0, len(words))
        words[place : place + r.choice([0, 1, 1, 3])] = [r.choice([*pieces, *words, ""])]
    return "".join(words)


def unless_refused(function, *arguments, **options):
    """None if a `raise` of ours refuses it. Python's own ValueErrors name no cause."""
    try:
        with warnings.catch_warnings(action="error"):
            return function(*arguments, **options)
    except (ValueError, MemoryError) as error:
        is_only_named = error.__context__ and str(error) == f"file: {error.__context__}"
        last = traceback.extract_tb((error.__context__ if is_only_named else error).__traceback__)[
            -1
        ]
        if "matmill" not in last.filename or not last.line.startswith("raise"):
            raise
        return None


# Text and Matrix Market.

TEXTS = [
    "1,2,3\n4,5,6\n",
    "1.5 -2e3\n3 4\n",
    "a;b\n1,5;2,5\n3;1.234,5\n",
    'sep=;\n"x";"y"\n"1";2\n',
    ",a,b\nr,1.5,2e3\ns,inf,nan\n",
    "# c\n1 2\n3 4\nend\n",
    "(1+2j)\t3\n4\t5j\n",
    "# name: A\n# type: matrix\n# rows: 2\n# columns: 2\n 1 2\n 3 4\n",
    '"a" "b"\n"1" 2 3\n"2" 4 5\n',
    "1:2:3:4\n5:6:7:8\n",
    "18446744073709551615\n1\n",
]
PIECES = [
    *",;|\t \n\r\"#%/.-+eDji()_'019:=\\\0\f\x1c\x85\xa0\u2028\u2212\ufeff\u0663²İ\udca0\udcff",
    *("inf", "nan(1)", "1e999", "1e-999", "1e" + "9" * 20, "sep=", '""', "0x1", str(2**63)),
    *("9" * 18, "9" * 400, "9" * 5000, "0" * 5000),
]
DTYPES = [None] * 6 + list(map(np.dtype, ["?", "i1", "i8", "u8", "f2", "f8", "c8"]))
SKIPS = [None] * 8 + [0, 1, 2, 10**30]


def load(content, *options):
    return files.load("file", *options, read=lambda _: Source(content, len(content)))


def encoded(r, text):
    if r.random() < 0.9:
        return text.encode(errors="surrogateescape")
    return text.encode(r.choice(["utf-16", "utf-16-be", "utf-32"]), "replace")[
        : r.choice([None, -1])
    ]


def random_matrix(r, kind, shape):
    def real():
        (any_float,) = struct.unpack("d", r.randbytes(8))
        return r.choice([any_float, r.randint(-999, 999) / 8, -0.0, math.inf])

    number = {
        "integer": lambda: r.randint(-(2**62), 2**62) >> r.randrange(63),
        "real": real,
        "complex": lambda: complex(real(), real()),
    }[kind]
    return np.array([number() for _ in range(math.prod(shape))]).reshape(shape)


def random_market(r):
    """With its matrix. NaN and infinity are left out, since mirroring them is not exact."""
    field, side = r.choice(["integer", "real", "complex"]), r.randint(1, 4)
    symmetry = r.choice(["general", "symmetric", "skew-symmetric", "hermitian"])
    shape = side, r.randint(1, 4) if symmetry == "general" else side
    stored = matrix = np.nan_to_num(random_matrix(r, field, shape))
    places = [(i, j) for j in range(shape[1]) for i in range(side)]
    if symmetry != "general":
        is_skew = symmetry == "skew-symmetric"
        places, below = [(i, j) for i, j in places if i >= j + is_skew], np.tril(stored, -1).T
        above = -below if is_skew else below.conj() if symmetry == "hermitian" else below
        matrix = np.tril(stored, -is_skew) + above
    is_array, gap = r.random() < 0.5, r.choice([" ", "\t", "  "])
    rows = [[*shape] + [len(places)] * (not is_array)]
    for i, j in places if is_array else r.sample(places, len(places)):
        value = stored[i, j].item()
        parts = [value.real, value.imag] if field == "complex" else [value]
        rows.append([i + 1, j + 1] * (not is_array) + parts)
    lines = [f"%%MatrixMarket matrix {'array' if is_array else 'coordinate'} {field} {symmetry}"]
    lines += [r.choice(["", "", "\n", "% 1 2\n"]) + gap.join(map(str, row)) for row in rows]
    return r.choice(["\n", "\r\n"]).join(lines), matrix


@pytest.mark.parametrize("kind", ["text", "market"])
def test_a_mutated_file_is_a_matrix_or_refused(kind):
    read = 0
    for r in cases(2500):
        text = mutated(r, r.choice(TEXTS) if kind == "text" else random_market(r)[0], PIECES)
        options = r.choice(DTYPES), r.choice([None, *DecimalMark]), Margins(*r.choices(SKIPS, k=2))
        if loaded := unless_refused(load, encoded(r, text), *options):
            assert loaded.array.ndim == 2, text
            assert options[0] is None or loaded.array.dtype == options[0], text
            read += 1
    assert read > 50 * DEPTH


def test_mutated_text_that_numpy_reads_too_has_its_values():
    compared = 0
    for r in cases(4000):
        text, delimiter = r.choice([("1,-2.5,3e2\n4,5,6\n", ","), ("1.5 -2e3\n3 4\n", None)])
        text = mutated(r, text, [*"0123456789.e+- \n", "inf", "nan", "9" * 17])
        try:
            with warnings.catch_warnings(action="error"):
                expected = np.loadtxt(io.StringIO(text), delimiter=delimiter, ndmin=2)
        except (ValueError, UserWarning):
            continue
        if loaded := unless_refused(load, text.encode()):
            np.testing.assert_array_equal(loaded.array, expected, text, strict=False)
            compared += 1
    assert compared > 500 * DEPTH


def test_what_numpy_writes_is_read_back():
    for r in cases(500):
        kind = r.choice(["integer", "real", "complex"])
        matrix, file = random_matrix(r, kind, (r.randint(1, 4), r.randint(1, 4))), io.StringIO()
        np.savetxt(
            file, matrix, "%d" if kind == "integer" else "%.18e", r.choice([*",;|\t ", ", "]),
            r.choice(["\n", "\r\n", "\r"]), r.choice(["", "a, b"]), r.choice(["", "1 2"]),
        )  # fmt: skip
        content = file.getvalue().encode(r.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        np.testing.assert_array_equal(load(content).array, matrix, file.getvalue(), strict=True)


def test_matrix_market_is_read_back():
    for r in cases(500):
        text, matrix = random_market(r)
        np.testing.assert_array_equal(load(text.encode()).array, matrix, text, strict=True)


@pytest.mark.parametrize(
    ("text", "run", "values"),
    [
        ("% @!\n1,2\n", "a", [[1, 2]]),
        ("% @!\n1,2\n", "a,", [[1, 2]]),
        ("(1@2j),3\n", " ", None),
        ("# name: a\n# type: matrix\n# rows: @\n1\n", "9", [[1]]),
        ("# name: a\n# type: matrix\n# rows: @\n1\n", " ", [[1]]),
    ],
)
def test_a_long_run_of_one_thing_is_no_hang(text, run, values):
    loaded = unless_refused(load, text.replace("@", run * 400_000).encode())
    assert (loaded and loaded.array.tolist()) == values


def test_rows_of_words_are_not_kept():
    content = (b"abcdefghijklmno " * 10 + b"\n") * 20_000 + b"1\n"
    tracemalloc.start()
    try:
        assert load(content).array.tolist() == [[1]]
        assert tracemalloc.get_traced_memory()[1] < 2 * len(content)
    finally:
        tracemalloc.stop()


# Grids and sizes.

NAMES = {"M": 100, "K": 7, "N": 33}
FLAG_PIECES = [
    *"+-*/%(),x×. #='\0\n²\u0663",
    *("**", "9**9**9", "True", "1e9", "M.real", "exit()", "lambda:", "key=", "()"),
    *("9" * 19, "9" * 5000, "(" * 90, "-" * 190, "-" * 9000, "+1" * 9000),
]


def random_arithmetic(r, depth, is_exact=False):
    """With its value: C's, except inside ceil."""
    if not depth or r.random() < 0.2:
        word = r.choice([*NAMES, str(r.randint(1, 99))])
        return word, Fraction(NAMES.get(word, word))
    is_ceiling = r.random() < 0.2
    (a, x), (b, y) = (random_arithmetic(r, depth - 1, is_exact or is_ceiling) for _ in "ab")
    if is_ceiling:
        return (f"ceil({a}/{b})", Fraction(-(-x // y))) if y else ("0", Fraction(0))
    forms = {"({}+{})": x + y, "({} - {})": x - y, "({}*{})": x * y, "min({},{})": min(x, y)}
    forms |= {"({}/{})": x / y if is_exact else int(x / y), "({}%{})": x % y} if y else {}
    form = r.choice(list(forms))
    return form.format(a, b), Fraction(forms[form])


def test_a_grid_has_its_value():
    assert evaluate("(N+15)/16*((M+15)/16)", {"M": 40, "N": 40}) == [9]
    for r in cases(1000):
        texts, values = zip(*(random_arithmetic(r, 2) for _ in range(r.randint(1, 3))), strict=True)
        grid = parse_settings(grid=",".join(texts)).grid
        assert evaluate(grid, NAMES) == list(values), grid


def test_a_mutated_grid_is_arithmetic_or_refused():
    for r in cases(4000):
        text = mutated(r, random_arithmetic(r, 2)[0], FLAG_PIECES)
        if (values := unless_refused(evaluate, text, NAMES)) is not None:
            assert np.array(values, np.int64).size, text
            assert not re.search(r"\*\*|[#='.]|True|exit", text)


def test_a_mutated_size_or_block_has_its_numbers_or_is_refused():
    for r in cases(2000):
        text = mutated(r, r.choice(["16", "16x8", "64x32x48", "10x4x5x6"]), FLAG_PIECES)
        if settings := unless_refused(parse_settings, block=text):
            assert settings.block == (*map(int, re.findall(r"\d+", text)), 1, 1)[:3]
        if settings := unless_refused(parse_settings, size=text):
            *batch, m, k, n = (x := list(map(int, re.findall(r"\d+", text)))) * (1 if x[1:] else 3)
            assert settings.sizes == ((m, k, n, *(batch or [1])),)
            assert max(m * k, k * n, m * n) <= 2**28


# PTX. The translator is given only what ptxas has taken, so the rest may fail in any way.

REGISTERS = {"%r": "b32", "%rd": "b64", "%rs": "b16", "%f": "f32", "%fd": "f64", "%p": "pred"}
OPERANDS = [
    *(f"{x}1" for x in REGISTERS),
    *("_", "0", "-1", "010", "1.5", "0f3F800000", "1+2", "!%p1", "%p1|%p2", "%r1|%p1"),
    *("{%r1,%r2}", "{%r1,_}", "[%rd1]", "%tid.x", "out"),
]


def kernel_with(body):
    """It stores %r1."""
    registers = "".join(f".reg .{kind} {name}<10>;" for name, kind in REGISTERS.items())
    return f""".version 8.0\n.target sm_90a\n.address_size 64\n.entry k(.param .u64 out) {{
        {registers} mov.b32 %r1, 0;\n{body}
        ld.param.u64 %rd0, [out]; st.global.b32 [%rd0], %r1; ret; }}\n.file 1 "a.cu"\n"""


def assembles(ptx):
    from matmill.checker.building.compilers import toolkit

    command = [toolkit() / "bin" / "ptxas", "-arch=sm_90a", "-o", os.devnull, "-"]
    if not command[0].exists():
        pytest.skip("it needs ptxas")
    return not subprocess.run(command, input=ptx.encode(), capture_output=True).returncode


@functools.cache
def real_ptx(name):
    from matmill.checker.building import compilers, source

    return compilers.with_nvrtc(source.Source(str(KERNELS / name)), Settings(), "sm_90a").ptx


def translated(ptx):
    """The IR of its first kernel, once LLVM has verified it."""
    from llvmlite import binding as llvm

    from matmill.runtime.emulator.translator import translate
    from matmill.runtime.emulator.translator.ptx import parse

    module = parse(ptx)
    text, _ = translate(module, next(iter(module.functions)), "", lambda file: True, {})
    llvm.parse_assembly(text, llvm.create_context()).verify()
    return text


def assert_translated_or_refused(ptx):
    from matmill.runtime.emulator.translator.ptx import UnsupportedError

    try:
        translated(ptx)
    except UnsupportedError:
        pass
    except Exception:
        assert not assembles(ptx), ptx


def result_of(body):
    from matmill.runtime.emulator import executables, machine
    from matmill.runtime.emulator.translator.ptx import parse

    ptx, out = kernel_with(body), np.zeros(1, np.uint32)
    assert assembles(ptx)
    kernel = executables.executable([ptx], lambda: parse(ptx), "k")
    grid = machine.Grid(kernel, (1, 1, 1), (1, 1, 1), 0, [struct.pack("Q", out.ctypes.data)])
    assert not machine.run(grid, [machine.HOST_MEMORY]).faults
    return out[0]


@pytest.mark.emulator
def test_a_mutated_instruction_is_translated_or_refused():
    ptx = re.sub(r"(%[a-z]+)\d*(\d)", r"\1\2", real_ptx("instructions.cu"))
    real = dict(re.findall(r"^\s*([a-z][\w.:]+)\s+([^;\n]*%[^;\n]*);", ptx, re.MULTILINE))
    modifiers = sorted({y for x in real for y in x.split(".")[1:]})
    for r in cases(600):
        name = r.choice(list(real))
        (opcode, *words), operands = name.split("."), re.findall(r"\{.*?\}|[^, ]+", real[name])
        if r.random() < 0.2:
            r.shuffle(words)
        else:
            parts, others = r.choice([(words, modifiers), (operands, OPERANDS)])
            place = r.randint(0, len(parts))
            parts[place : place + r.choice([0, 1, 1])] = r.sample(others, r.choice([0, 1, 1]))
        body = f"{'.'.join([opcode, *words])} {','.join(operands)};"
        assert_translated_or_refused(kernel_with(body))


@pytest.mark.emulator
def test_a_mutated_kernel_is_translated_or_refused():
    pieces = [*'{}[]()<>;:,.@!%$"#\n ', "/*", "*/", "//", "9" * 10, ".reg", ".loc 9 9 9", "t1:"]
    head, brace, body = real_ptx("naive.cu").partition("{")
    for r in cases(100):
        assert_translated_or_refused(head + brace + mutated(r, body, pieces))


def respelled(r, body):
    def number(found):
        return r.choice(["{}", "{}U", "0{:o}", "0x{:x}", "0X{:X}U", "0b{:b}"]).format(int(found[0]))

    gaps = [" ", "\n", "\t ", "/**/", ' /* ;}" */', "// /* {\n", "\r\n"]
    body = re.sub(r"(?<=[ +<])\d+\b", number, body)
    return re.sub(r"[ \t]+|(?<=[@!,;<])|(?=[,;>]|\.[fsu]\d)", lambda _: r.choice(gaps), body)


@pytest.mark.emulator
def test_spaces_comments_and_bases_change_no_translation():
    head, brace, body = re.sub(r"//.*", "", real_ptx("naive.cu")).partition("{")
    expected = translated(head + brace + body)
    for r in cases(20):
        assert assembles(ptx := head + brace + respelled(r, body))
        assert translated(ptx) == expected


@pytest.mark.emulator
@pytest.mark.parametrize(
    "body",
    [
        "selp.b32 %r1, 3, 4, 2;",
        "setp.and.lt.s32 %p1, %r1, 1, 1; selp.b32 %r1, 3, 4, %p1;",
        "bra t2; t2: bra %l; %l: mov.b32 %r1, 3;",
        ".reg .b32 carry, thread; mov.b32 carry, 1; add.s32 carry, carry, 2; mov.b32 %r1, carry;",
        ".reg .b32 a$1; mov.b32 a$1, 3; { .reg .b32 a; mov.b32 a, 4; } mov.b32 %r1, a$1;",
        "{ .reg .b32 a; mov.b32 a, 3; { mov.b32 %r1, a; .reg .b32 a; } }",
        *(
            f".{x} .b32 s; st.{x}.b32 [s], 3; {{ .{x} .b32 s; st.{x}.b32 [s], 4; }} "
            f"ld.{x}.b32 %r1, [s];"
            for x in ("shared", "local")
        ),
        '.pragma "; //"; mov.b32 %r1, 3;',
        ".loc 7 1 1 mov.b32 %r1, 3;",
        '#line 1 "a"\nmov.b32 %r1, 3;',
    ],
)
def test_unusual_ptx_gives_three(body):
    assert result_of(body) == 3


@pytest.mark.emulator
def test_the_stack_has_room_for_the_parameters_of_calls():
    from matmill.runtime.emulator.translator import translate
    from matmill.runtime.emulator.translator.ptx import parse

    module = parse(kernel_with(".param .b8 s[400000];"))
    assert translate(module, "k", "", lambda file: True, None)[1].stack_bytes > 400_000


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("mov.b32 %r1, !7;", "!7"),
        (".reg .v2 .b32 v; mov.v2.b32 v, {1, 3};", "reg.v2"),
        (".reg .b32 q<2000000>;", "over 1,000,000 registers"),
        (".local .b8 s[600000];", "over 512 KiB"),
        ("ld.param.b32 %r1, [out+8];", "outside its parameter"),
        ("all: .branchtargets A<2>; brx.idx %r1, all; A0: A1:", "a jump to A<2>"),
    ],
)
def test_ptx_that_cannot_be_run_is_named(body, words):
    from matmill.runtime.emulator.translator.ptx import UnsupportedError

    with pytest.raises(UnsupportedError, match=words):
        result_of(body)
