"""Functions' parameters and local arrays, from the DWARF that a build for debugging has."""

from __future__ import annotations

import functools
import io
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile

from matmill.dtypes import DEVICE_DTYPES, DType

_ALIASES = ("typedef", "const_type", "volatile_type", "restrict_type")
_POINTERS = ("pointer_type", "reference_type", "rvalue_reference_type")
_HALVES = {
    "__half": "float16",
    "__half2": "float16",
    "__nv_bfloat16": "bfloat16",
    "__nv_bfloat162": "bfloat16",
}
_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u"}  # By DW_AT_encoding.
_FRAME_BASE, _PLUS = 0x91, 0x23  # DW_OP_fbreg and DW_OP_plus_uconst.


class Field(NamedTuple):
    """A parameter, or a member of one. A pointer's `dtype` is that of its numbers, or None."""

    name: str
    parameter: int
    offset: int
    size: int
    dtype: DType | None
    is_pointer: bool = False
    is_const: bool = False

    @property
    def is_whole(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iub"


class Signature(NamedTuple):
    name: str
    line: int
    fields: list[Field]
    parameter_sizes: list[int]

    @property
    def numbers(self) -> list[Field]:
        return [x for x in self.fields if not x.is_pointer and x.dtype is not None]

    @property
    def template_values(self) -> list[int]:
        return [int(x) for x in re.findall(r"\b\d+", self.name)]


class DebugInfo:
    def __init__(self, binary: bytes) -> None:
        dwarf = ELFFile(io.BytesIO(binary)).get_dwarf_info(relocate_dwarf_sections=False)
        self._units = [x.get_top_DIE() for x in dwarf.iter_CUs()]
        self._functions = [x for unit in self._units for x in _subprograms(unit)]

    def signature(self, symbol: str) -> Signature:
        """By a function's mangled name, or its plain one."""
        named = [x for x in self._functions if symbol in (_symbol(x), _name(x))]
        named += [x for x in self._functions if symbol == _name(x).partition("<")[0]]
        function = next(x for x in named if "DW_AT_declaration" not in x.attributes)
        parameters = [x for x in function.iter_children() if _tag(x) == "formal_parameter"]
        fields = [
            field
            for index, x in enumerate(parameters)
            for field in _fields(_referent(x), _name(x) or f"parameter {index + 1}", index, 0)
        ]
        sizes = [_size(_referent(x)) for x in parameters]
        return Signature(_name(function), _value(function, "decl_line"), fields, sizes)

    @functools.cached_property
    def arrays(self) -> dict[tuple[str, int], list[int]]:
        """The bytes between the indices of each axis of an array, by its name and size."""
        found = ((x, _type(x)) for unit in self._units for x in _variables(unit))
        return {
            (_name(x), _size(kind)): _steps(kind) for x, kind in found if _tag(kind) == "array_type"
        }

    def frames(self) -> dict[str, list[tuple[int, int, str]]]:
        """The offset, size and name of each variable in each function's frame."""
        return {
            _symbol(x): list(_frame(x)) for x in self._functions if "DW_AT_low_pc" in x.attributes
        }


def _value(entry: Any, name: str) -> Any:
    if found := entry.attributes.get(f"DW_AT_{name}"):
        return found.value
    origin = _origin(entry)
    return _value(origin, name) if origin else None


def _origin(entry: Any) -> Any:
    links = (x for x in ("DW_AT_abstract_origin", "DW_AT_specification") if x in entry.attributes)
    return next(map(entry.get_DIE_from_attribute, links), None)


def _tag(entry: Any) -> str:
    return str(entry.tag).removeprefix("DW_TAG_") if entry else "void"


def _name(entry: Any) -> str:
    return os.fsdecode(_value(entry, "name") or b"")


def _symbol(entry: Any) -> str:
    mangled = _value(entry, "MIPS_linkage_name") or _value(entry, "linkage_name")
    return os.fsdecode(mangled) if mangled else _name(entry)


def _declared_type(entry: Any) -> Any:
    if "DW_AT_type" in entry.attributes:
        return entry.get_DIE_from_attribute("DW_AT_type")
    return _declared_type(origin) if (origin := _origin(entry)) else None


def _type(entry: Any) -> Any:
    """Past its aliases and qualifiers."""
    found = _declared_type(entry)
    return _type(found) if _tag(found) in _ALIASES else found


def _referent(parameter: Any) -> Any:
    """A host function's reference is passed what it refers to."""
    return _type(kind) if _tag(kind := _type(parameter)) == "reference_type" else kind


def _is_const(pointer: Any) -> bool:
    found = _declared_type(pointer)
    if _tag(found) == "const_type":
        return True
    return _tag(found) in (*_ALIASES, "array_type") and _is_const(found)


def _members(kind: Any) -> list[Any]:
    if _tag(kind) not in ("structure_type", "class_type"):
        return []
    members = (x for x in kind.iter_children() if _tag(x) in ("member", "inheritance"))
    return [x for x in members if "DW_AT_data_member_location" in x.attributes]


def _size(kind: Any) -> int:
    if _tag(kind) == "array_type":
        return _length(next(kind.iter_children())) * _steps(kind)[0]
    return 8 if _tag(kind) in _POINTERS else (kind and _value(kind, "byte_size")) or 0


def _length(axis: Any) -> int:
    return _value(axis, "count") or (_value(axis, "upper_bound") or 0) + 1


def _steps(array: Any) -> list[int]:
    steps = [_size(_type(array))]
    for axis in list(array.iter_children())[:0:-1]:
        steps.insert(0, steps[0] * _length(axis))
    return steps


def _numbers(kind: Any) -> DType | None:
    """The one type that a number, an array or a vector such as float4 is made of."""
    if _tag(kind) == "base_type":
        letter, size = _KINDS.get(_value(kind, "encoding")), _size(kind)
        return np.dtype(f"{letter}{size}") if letter and size <= 8 else None
    if _tag(kind) == "array_type":
        return _numbers(_type(kind))
    if kind and _name(kind) in _HALVES:
        return DEVICE_DTYPES[_HALVES[_name(kind)]]
    types = {_numbers(_type(x)) for x in _members(kind)}
    is_vector = len(types) == 1 and _name(kind).startswith(("float4", "int4", "char4", "double2"))
    return types.pop() if is_vector else None


def _fields(kind: Any, name: str, parameter: int, offset: int) -> Iterator[Field]:
    if _tag(kind) == "pointer_type":
        yield Field(name, parameter, offset, 8, _numbers(_type(kind)), True, _is_const(kind))
    elif _members(kind) and _name(kind) not in _HALVES:
        for x in _members(kind):
            place = _value(x, "data_member_location")
            within = place if isinstance(place, int) else _last_operand(place)
            member = f"{name}.{_name(x)}".rstrip(".")  # A base class has no name.
            yield from _fields(_type(x), member, parameter, offset + within)
    else:
        dtype = None if _tag(kind) == "array_type" else _numbers(kind)
        yield Field(name, parameter, offset, _size(kind), dtype)


def _last_operand(expression: list[int]) -> int:
    """Of one that ends in DW_OP_plus_uconst. All its bytes but the last have their top bit set."""
    start = len(expression) - 1
    while expression[start - 1] >= 0x80:
        start -= 1
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(expression[start:]))


def _subprograms(scope: Any) -> Iterator[Any]:
    for x in scope.iter_children():
        if _tag(x) == "subprogram":
            yield x
        elif _tag(x) == "namespace" and _name(x) not in ("std", "__gnu_cxx"):
            yield from _subprograms(x)


def _variables(scope: Any) -> Iterator[Any]:
    for x in scope.iter_children():
        yield from [x] if _tag(x) in ("variable", "formal_parameter") else _variables(x)


def _frame(function: Any) -> Iterator[tuple[int, int, str]]:
    for x in _variables(function):
        place = getattr(x.attributes.get("DW_AT_location"), "value", None)
        if isinstance(place, list) and place[:1] == [_FRAME_BASE] and _PLUS in place:
            yield _last_operand(place), _size(_type(x)), _name(x)
