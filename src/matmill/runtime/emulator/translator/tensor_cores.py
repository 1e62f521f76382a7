"""Hands a tensor-core instruction's registers to the runtime, and takes its results back."""

from __future__ import annotations

import re

from matmill.runtime.emulator.abi import TYPES, WORDS
from matmill.runtime.emulator.translator.ptx import Instruction, UnsupportedError, bits_of, items_of
from matmill.runtime.emulator.translator.writer import Writer, rule, space_of


def _shape(x: Instruction) -> list[int]:
    found = re.search(r"\.m(\d+)n(\d+)k(\d+)", x.name)
    if not found or x.among("sp", "sp::ordered_metadata", "satfinite", "xor", "e4m3", "e5m2"):
        raise UnsupportedError
    return list(map(int, found.groups()))


def _types(x: Instruction) -> list[str]:
    return [y for y in x.modifiers if y in TYPES]


def _hand_over(w: Writer, first: int, vector: str, type_name: str) -> int:
    """Returns the next free word."""
    items = items_of(vector)
    for index, item in enumerate(items, first):
        w.code.store(w.word(index), w.read(item, type_name if type_name == "f64" else "b32"))
    return first + len(items)


def _take_back(w: Writer, vector: str, type_name: str) -> None:
    for index, item in enumerate(items_of(vector)):
        w.write(item, w.code.load(w.word(index), 64 if type_name == "f64" else 32))


@rule("mma")
def _multiply(w: Writer, x: Instruction) -> None:
    (m, n, k), (d, a, b, c), types = _shape(x), x.operands, _types(x)
    d_type, a_type, b_type, c_type = types if types[2:] else (types[0], "f16", "f16", types[1])
    if k * bits_of(a_type) < 128:  # Volta's shape, which four pairs of quads work on apart.
        raise UnsupportedError
    a_word = _hand_over(w, 0, c, c_type)
    b_word = _hand_over(w, a_word, a, a_type)
    _hand_over(w, b_word, b, b_type)
    codes = (TYPES[name] for name in (a_type, b_type, c_type, d_type))
    w.runtime("mma", w.site(x.name), m, n, k, *codes, a_word, b_word)
    _take_back(w, d, d_type)


@rule("wmma")
def _warp_matrix(w: Writer, x: Instruction) -> None:
    action, operand = x.modifiers[:2]
    if action == "mma":
        return _multiply(w, x)
    (m, n, k), (name,), stores = _shape(x), _types(x), action == "store"
    if bits_of(name) < 8:
        raise UnsupportedError
    where, vector = x.operands[:2] if stores else x.operands[1::-1]
    lines, depth = {"a": (m, k), "b": (n, k)}.get(operand, (m, n))
    is_across = ("col" in x.modifiers) != (operand == "b")
    stride = x.operands[2] if x.operands[2:] else str(lines if is_across else depth)
    w.code.store(w.word(WORDS - 2), w.address(where, space_of(x)))
    w.code.store(w.word(WORDS - 1), w.read(stride, "s32").to(64))
    if stores:
        _hand_over(w, 0, vector, name)
    count = len(items_of(vector)) * max(1, 32 // bits_of(name))
    settings = lines, depth, TYPES[name], count, operand in "cd", is_across, stores
    w.runtime("wmma_move", w.site(x.name, "writes" if stores else "reads"), *settings)
    return None if stores else _take_back(w, vector, name)


@rule("ldmatrix", "stmatrix")
def _move_matrices(w: Writer, x: Instruction) -> None:
    if not {"m8n8", "b16"} <= set(x.modifiers):
        raise UnsupportedError
    stores = x.opcode == "stmatrix"
    where, vector = x.operands if stores else x.operands[::-1]
    w.code.store(w.word(WORDS - 1), w.address(where, space_of(x)))
    if stores:
        _hand_over(w, 0, vector, "b32")
    site = w.site(x.name, "writes" if stores else "reads")
    w.runtime("move_matrices", site, len(items_of(vector)), "trans" in x.modifiers, stores)
    if not stores:
        _take_back(w, vector, "b32")


@rule("wgmma")
def _warpgroup(w: Writer, x: Instruction) -> None:
    action, site = x.modifiers[0], w.site(x.name, "reads")
    if action == "commit_group":
        w.runtime("wgmma_commit", site)
    elif action == "wait_group":
        w.runtime("wgmma_wait", site, int(x.operands[0]))
    elif action == "mma_async":
        (_, n, k), (d_type, a_type, b_type) = _shape(x), _types(x)
        d, a, b, keeps, *rest = x.operands
        if any(scale != "1" for scale in rest[:2]):
            raise UnsupportedError
        a_word, is_in_registers = _hand_over(w, 0, d, d_type), a[0] == "{"
        if is_in_registers:
            _hand_over(w, a_word, a, a_type)
        a_is_mn_major, b_is_mn_major = map(int, ["0", "0", *rest[2:]][-2:])
        w.runtime(
            "wgmma", site, n, k, TYPES[a_type], TYPES[b_type], TYPES[d_type],
            0 if is_in_registers else w.read(a, "b64"), w.read(b, "b64"), a_word * is_in_registers,
            a_is_mn_major | b_is_mn_major << 1, w.read(keeps, "pred"),
        )  # fmt: skip
        _take_back(w, d, d_type)
