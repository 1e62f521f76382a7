"""A PTX function as an LLVM one: its registers, its control flow and its calls."""

from __future__ import annotations

from matmill.runtime.emulator.translator.flow import registers_of
from matmill.runtime.emulator.translator.ir import Value, type_of
from matmill.runtime.emulator.translator.ptx import (
    Function,
    Instruction,
    Line,
    UnsupportedError,
    Variable,
    bits_of,
    items_of,
)
from matmill.runtime.emulator.translator.writer import RULES, Unit, Writer, kind_of, rule

UNSUPPORTED = "cannot run"  # The verb of a site that the emulator has no rule for.


def symbol_of(unit: Unit, name: str, caller: Line | None) -> str:
    """A library's function is translated for each line that calls it, to report that line."""
    own = unit.module.functions[name].line
    key = name, None if own and unit.is_users(own.file) else caller
    suffix = f".{len(unit.symbols)}" if key[1] else ""
    symbol = unit.symbols.setdefault(key, f"{unit.prefix}{name}{suffix}")
    unit.declarations[symbol] = ""
    return symbol


def translate_function(unit: Unit, function: Function, caller: Line | None) -> str:
    w = Writer(unit, function, caller)
    code, unset = w.code, w.flow.perhaps_unset() if unit.finds_unset else set()
    w.stored |= unset
    arguments = [w.thread] if unit.layout else []
    if unit.layout:
        code.lines.append("%.registers = inttoptr i64 %.thread to ptr")
    code.lines.append(f"{w.carry} = alloca i1")
    for name in sorted(w.stored):
        declared = function.registers[name]
        code.lines.append(f'%"{name}" = alloca {type_of(bits_of(declared), kind_of(declared))}')
    for name, x in w.variables.items():
        if name not in w.own_parameters and (x.space == "param" or not unit.layout):
            code.lines.append(f'%"{name}" = alloca [{x.size} x i8], align {max(x.alignment, 8)}')
    for name in sorted(unset):
        code.lines.append(f'%"{name} is unset" = alloca i1\nstore i1 1, ptr %"{name} is unset"')
        w.write(name, w.special("poison"))
    for index, x in enumerate(() if function.is_kernel else function.parameters):
        arguments.append(Value(code, f"%.argument{index}", 8 * x.size, "u"))
        code.store(f'%"{x.name}"', arguments[-1])
        _copy_to_frame(w, x)

    passed = set[str]()
    for each in function.body:
        if isinstance(each, str):
            code.begin(each)
            passed.add(each)
        else:
            _translate_instruction(w, each, passed, unset)
    _return(w, Instruction("ret", [], [], None, None))
    result = f"i{8 * function.result.size}" if function.result else "void"
    symbol, listed = symbol_of(unit, function.name, caller), ", ".join(x.typed for x in arguments)
    attributes = "noinline " * (not unit.layout)  # NVRTC has inlined all that it should.
    head = f'define {result} @"{symbol}"({listed}) {attributes}#0 {{'
    return "\n".join([head, *code.lines, "unreachable\n}"])


def _copy_to_frame(w: Writer, x: Variable) -> None:
    """A parameter whose address is taken needs a place that the runtime knows."""
    moves = (y for y in w.function.instructions if y.opcode == "mov")
    if w.unit.layout and any(y.operands[1] == x.name for y in moves):
        step, site = min(x.alignment, 8), w.site("st.local", "writes")
        for offset in range(0, x.size, step):
            w.code.store(w.word(0), w.code.load(w.code.offset(f'%"{x.name}"', offset), 8 * step))
            w.runtime("store", site, w.read(x.name, "u64") + offset, step)


def _translate_instruction(w: Writer, x: Instruction, passed: set[str], unset: set[str]) -> None:
    code, unit = w.code, w.unit
    if x.line and unit.layout and unit.is_users(x.line.file):
        w.line = x.line
    results, sources = registers_of(w.function, x) if unset else ([], [])
    flags = [code.load(f'%"{name} is unset"', 1) for name in sources if name in unset]
    if x.opcode == "bra":
        if x.operands[0] in passed and unit.layout:
            w.runtime("loop", w.site(x.name))
        _report_unset(w, x, flags)
        code.branch(w.read(x.guard, "pred") if x.guard else code.constant(1, 1), x.operands[0])
        return
    after = code.new_name()
    if x.guard:
        code.branch(~w.read(x.guard, "pred"), after)
    _report_unset(w, x, flags if x.opcode != "mov" else [])
    try:
        RULES[x.opcode](w, x)
    except (UnsupportedError, LookupError, ValueError) as error:
        if not unit.layout:
            raise
        # It matters only if a thread gets here.
        what = str(error) if isinstance(error, UnsupportedError) else ""
        w.runtime("call_host", w.site(what or f"the instruction {x.name}", UNSUPPORTED))
        for name in registers_of(w.function, x)[0]:
            w.write(name, w.thread)
    for name in unset.intersection(results):
        is_copied = flags and x.opcode == "mov" and len(sources) == 1
        code.store(f'%"{name} is unset"', flags[0] if is_copied else code.constant(0, 1))
    if x.guard:
        code.begin(after)


def _report_unset(w: Writer, x: Instruction, flags: list[Value]) -> None:
    for flag in flags:
        w.code.branch(~flag, after := w.code.new_name())
        w.runtime("use_unset_register", w.site(x.name, "uses"))
        w.code.begin(after)


@rule("ret")
def _return(w: Writer, x: Instruction) -> None:
    result = w.function.result
    value = w.code.load(f'%"{result.name}"', 8 * result.size).typed if result else "void"
    w.code.end(f"ret {value}")


@rule("exit")
def _exit(w: Writer, x: Instruction) -> None:
    w.runtime("exit_thread", 0)


@rule("trap", "brkpt")
def _trap(w: Writer, x: Instruction) -> None:
    if w.unit.layout:
        w.runtime("call_host", w.site(x.opcode, "calls"))


@rule("brx")
def _switch(w: Writer, x: Instruction) -> None:
    body = w.function.body
    targets = body[body.index(x.operands[1]) + 1]
    assert isinstance(targets, Instruction)
    cases = " ".join(f'i32 {i}, label %"{label}"' for i, label in enumerate(targets.operands))
    index, default = w.read(x.operands[0], "u32"), targets.operands[0]
    w.code.end(f'switch {index.typed}, label %"{default}" [{cases}]')


@rule("call")
def _call(w: Writer, x: Instruction) -> None:
    code, unit, has_result = w.code, w.unit, x.operands[0][0] == "("
    name, *rest = x.operands[has_result:]
    if name in w.function.registers:
        raise UnsupportedError("a call through a pointer")
    passed = items_of(rest[0]) if rest else []
    arguments = [code.load(f'%"{y}"', 8 * w.variables[y].size) for y in passed]
    result = items_of(x.operands[0])[0] if has_result else None
    bits = 8 * w.variables[result].size if result else 0
    if name in unit.module.functions:
        thread = [w.thread] if unit.layout else []
        value = code.call(symbol_of(unit, name, w.line), [*thread, *arguments], bits)
    elif not unit.layout:
        value = code.call(unit.prefix + name, arguments, bits)
    else:
        for index, argument in enumerate(arguments):  # Two words each: a dim3 has 12 bytes.
            code.store(w.word(2 * index), argument.to(128))
        w.runtime("call_host", w.site(name, "calls"))
        value = code.load(w.word(0), bits or 64)
    if result:
        code.store(f'%"{result}"', value)
