"""The ways in which a function's parameters might describe a product, the likeliest first."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from matmill.checker.building.debug_info import Field, Signature
from matmill.checker.products.model import LAYOUTS, B, Layout
from matmill.checker.report import CompileError, NoProductError
from matmill.checker.settings import Settings, Size, evaluate_one

PITCHES = "lda", "ldb", "ldc"
STRIDES = "stride_a", "stride_b", "stride_c"

_RESULT = re.compile(r"c|d|y|r|out\w*|res\w*|dst|dest|answer|prod\w*")
_VECTOR = re.compile(r"x|v|vec\w*")
_BATCH = re.compile(r"batch\w*|count|bs|matrices|mats|nmat\w*|nb")
_ROWS, _COLUMNS = {"rows", "row", "height", "h", "r"}, {"cols", "col", "columns", "width", "w", "c"}
_FILLERS = {"dev", "device", "ptr", "gpu", "mat", "matrix", "num"}
_AXES = ("M", "K"), ("K", "N"), ("M", "N")
_MOST_CONSTANTS = 4

Triple: TypeAlias = tuple[Field, Field, Field]  # A, B and C.


@dataclass(frozen=True)
class Convention:
    operands: Triple
    numbers: tuple[tuple[Field, str], ...]  # Each as arithmetic on the sizes, alpha and beta.
    ties: tuple[tuple[str, str], ...] = ()  # The sizes that no parameter gives.
    layout: Layout | None = None  # Unless the results are to tell.

    def gives(self, name: str) -> bool:
        return any(re.search(rf"\b{name}\b", text) for _, text in self.numbers)

    def allowed(self, size: Size) -> Size:
        """The nearest that it can describe."""
        names = size.names | ({} if self.gives("batch") else {"batch": 1})
        names |= {name: evaluate_one(text, names) for name, text in self.ties}
        return Size(*names.values())

    @property
    def follows_names(self) -> bool:
        return all(text == "M" for x, text in self.numbers if x.name.upper() == "M")

    def __str__(self) -> str:
        roles = [f"{x.name} = {text}" for x, text in self.numbers if x.name.lower() != text.lower()]
        return ", ".join([*roles, *(f"{name} = {text}" for name, text in self.ties)])


def words_of(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z](?![a-z])|\d+", name)
    plain = [x for x in map(str.lower, words) if x not in _FILLERS]
    return plain[plain[:1] == ["d"] and len(plain) > 1 :]


def operands_of(pointers: list[Field], stated: Mapping[str, str]) -> list[Triple]:
    def is_named(x: Field, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words_of(x.name.partition(".")[0])))

    def playing(role: str, others: list[Field]) -> list[Field]:
        return [x for x in pointers if stated.get(x.name) == role] or others

    def is_added(x: Field) -> bool:
        return is_named(x, _RESULT) or "bias" in words_of(x.name)

    def is_second(x: Field) -> bool:
        return words_of(x.name) == ["b"] or is_named(x, _VECTOR)

    writable = [x for x in reversed(pointers) if not x.is_const and x.name not in stated]
    triples = []
    for c in playing("C", sorted(writable, key=lambda x: not is_named(x, _RESULT))):
        inputs = sorted((x for x in pointers if x != c and x.name not in stated), key=is_added)
        a = playing("A", sorted(inputs, key=lambda x: (is_added(x), is_second(x)))[:1])
        b = playing("B", [x for x in inputs if x not in a])
        if a and b:
            triples.append((a[0], b[0], c))
    return triples


def _owner(x: Field, operands: Triple) -> tuple[int | None, set[str]]:
    """The operand that a number describes, and the other words of its name."""
    record, _, member = x.name.rpartition(".")
    words = words_of(re.sub(r"^(ld|stride_?)(?=[abcd])(.)", r"\1_\2_", member))
    beside = [which for which, y in enumerate(operands) if y.name.startswith(f"{record}.")]
    if record and len(beside) == 1:
        return beside[0], set(words)
    for which, operand in enumerate(operands):
        marks = {*words_of(operand.name)[:1], "abc"[which], "123"[which]}
        if len(words) > 1 and (mark := next((y for y in reversed(words) if y in marks), None)):
            return which, set(words) - {mark}
    return None, set(words)


def _by_name(x: Field, operands: Triple, is_batched: bool) -> str | None:
    which, words = _owner(x, operands)
    if named := words & {"alpha", "beta"}:
        return named.pop()
    if which is not None and words & {"ld", "pitch", "stride"}:
        if words & {"m", "k", "n"}:  # As Triton names the step along each axis.
            return PITCHES[which] if _AXES[which][0].lower() in words else "1"
        is_between_matrices = is_batched and "stride" in words and "." not in x.name
        return (STRIDES if is_between_matrices else PITCHES)[which]
    if which is not None and words & (_ROWS | _COLUMNS):
        return _AXES[which][not words & _ROWS]
    if any(map(_BATCH.fullmatch, words)):
        return "batch"
    return "0" if x.dtype is not None and x.dtype.kind == "b" else None


def _likeness(x: Field, role: str) -> int:
    words = set(words_of(x.name))
    return 3 * (role.lower() in words) + 2 * bool(words & (_ROWS if role == "M" else _COLUMNS))


def _tied(
    given: list[str], constants: Mapping[str, int], is_vector: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """What the sizes that no parameter gives may be, each with its likelihood."""
    missing, choices = [x for x in "MKN" if x not in given], []
    for role in missing:
        options = {str(value): 4 * (name.upper() == role) - 2 for name, value in constants.items()}
        options |= dict.fromkeys(given[:1] if role != "N" else given[-1:], 1)
        if role == "N":
            options["1"] = 2 if is_vector else 0
        elif role == "M" and len(missing) == 1:
            options["M"] = 2  # The grid alone gives it.
        choices.append([(likelihood, role, text) for text, likelihood in options.items()])
    for chosen in itertools.product(*choices):
        ties = {role: text for _, role, text in chosen if text != role}
        is_square = len(missing) == 3 and len(set(ties.values())) == 1
        yield sum(likelihood for likelihood, _, _ in chosen) + is_square, ties


def _plain_roles(
    numbers: list[Field], operands: Triple, stated: Mapping[str, str]
) -> dict[Field, str]:
    """Those that a name, a type or a place gives away."""
    is_batched = any(_by_name(x, operands, False) == "batch" for x in numbers)
    named = {x: stated.get(x.name) or _by_name(x, operands, is_batched) for x in numbers}
    roles = {x: role for x, role in named.items() if role}
    scalars = [y for y in ("alpha", "beta") if y not in roles.values()]
    roles.update(zip([x for x in numbers if not (named[x] or x.is_whole)], scalars, strict=False))
    free = [x for x in numbers if x not in roles]
    if len(free) >= 6:  # As BLAS has them, each after its pointer.
        places = {y.parameter + 1: pitch for y, pitch in zip(operands, PITCHES, strict=True)}
        roles |= {x: places[x.parameter] for x in free if x.parameter in places}
    return roles


def _for_operands(
    signature: Signature, operands: Triple, sides: Mapping[str, int], settings: Settings
) -> Iterator[tuple[int, Convention]]:
    """Each with its likelihood."""
    b = operands[B].name
    is_vector = b in ("x", "v") or bool(re.search(r"vec|mv", f"{signature.name} {b}", re.I))
    roles = _plain_roles(signature.numbers, operands, dict(settings.roles))
    free = [x for x in signature.numbers if x not in roles]
    wanted = [role for role in (*"MKN", "batch") if role not in roles.values()]
    for chosen in itertools.permutations(wanted, len(free)):
        likeness = sum(map(_likeness, free, chosen)) - 4 * ("batch" in chosen)
        likeness += "".join(chosen) in "MKN MNK"  # The usual orders, or a part of one.
        given = [role for role in "MKN" if role in chosen or role not in wanted]
        numbers = *roles.items(), *zip(free, chosen, strict=True)
        for likelihood, ties in _tied(given, sides, is_vector):
            convention = Convention(operands, numbers, tuple(ties.items()), settings.layout)
            yield likeness + likelihood, convention


def conventions(
    signature: Signature, constants: Mapping[str, int], settings: Settings
) -> list[Convention]:
    stated, names = dict(settings.roles), [x.name for x in signature.fields]
    if unknown := stated.keys() - set(names):
        listed = ", ".join(names)
        raise CompileError(f"{signature.name} has no parameter {min(unknown)}: it has {listed}")
    pointers = [x for x in signature.fields if x.is_pointer and x.dtype is not None]
    if not (triples := operands_of(pointers, stated)):
        raise NoProductError(
            f"{signature.name} has no three pointers to numbers to take for A, B and C: "
            "check it in a program, whose main launches it"
        )
    likeliest = sorted(constants.items(), key=lambda x: (x[0].upper() not in [*"MKN"], -x[1]))
    sides = dict(likeliest[:_MOST_CONSTANTS]) | (settings.sizes[0].names if settings.sizes else {})
    found = [
        (likelihood - 5 * rank, x)
        for rank, operands in enumerate(triples[:2])
        for likelihood, x in _for_operands(signature, operands, sides, settings)
    ]
    if not found:
        raise NoProductError(
            f"cannot tell what the parameters of {signature.name} are: state the sizes with "
            "--size MxKxN, and parameters with --role, as in --role width=N --role flag=0"
        )
    ranked = []
    for _, x in sorted(found, key=lambda pair: -pair[0]):
        # A leading dimension depends on the layout, which must then be chosen before the call.
        needs_layout = any(map(x.gives, PITCHES)) and not x.layout
        ranked += [replace(x, layout=y) for y in LAYOUTS[:4]] if needs_layout else [x]
    return ranked
