"""The public functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, Unpack

from matmill import run
from matmill.dtypes import Casting
from matmill.errors import format_bytes, format_seconds
from matmill.frameworks import multiply, multiply_each, multiply_grouped
from matmill.options import KEYWORDS, Given, Scalars, parse_options, parse_scalars
from matmill.run.each.pairs import Pairs
from matmill.run.job import Job
from matmill.strategies import Strategy
from matmill.strategy import Mirror

_ONE, _ZERO = 1, 0


class MatmulOptions(TypedDict, total=False):
    """`matmul`'s keywords, for the functions that pass them on."""

    dtype: Any
    casting: Casting
    alpha: complex
    beta: complex
    modulus: int | None
    overflow: Literal["wrap", "raise"]
    precision: Literal["highest", "high"]
    device: Any
    stream: Any
    strategy: str | Strategy | None
    memory_limit: int | str | None
    batch_invariant: bool


def matmul(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Casting = "same_kind",
    alpha: complex = _ONE,
    beta: complex = _ZERO,
    modulus: int | None = None,
    overflow: Literal["wrap", "raise"] = "wrap",
    precision: Literal["highest", "high"] = "highest",
    device: Any = None,
    stream: Any = None,
    strategy: str | Strategy | None = None,
    memory_limit: int | str | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`alpha * (a @ b) + beta * out`, with the meaning of `numpy.matmul`.

    The result is an array of the operands' library, on their device.

    Args:
        a, b: NumPy, CuPy, PyTorch or JAX arrays, nested lists, or any DLPack producer's arrays.
        out: Receives the result, and is returned. It may be strided, or overlap an operand.
        dtype: The type of the arithmetic. A wider `out` alone does not widen it.
        casting: Which conversions of the operands and the result are allowed, as in NumPy.
        alpha, beta: Integers for an integer result. With `beta=0`, `out` is never read.
        modulus: From 2 to 2**64 - 1. The true integer result is reduced to [0, modulus).
        overflow: "raise" gives an OverflowError, with `out` untouched, exactly when a true integer
            result does not fit its type. It waits for the GPU.
        precision: "high" lets a GPU round float32 and complex64 operands to TF32.
        device: "cpu", "cuda", "cuda:1" or "emulator". By default device arrays are multiplied
            where they are, and host arrays wherever is faster.
        stream: The CUDA stream to work on, instead of the array library's current one.
        strategy: A name or an object from `matmill.strategies`, instead of the planner's choice.
        memory_limit: Bytes, or text such as "2GiB": the most to use beside the operands and the
            result. Host arrays that need more go in panels.
        batch_invariant: A row's bits then depend only on that row, `b`, the types and the device.
    """
    scalars = None if alpha is _ONE and beta is _ZERO else parse_scalars(alpha, beta, out)
    given = (
        dtype,
        casting,
        modulus,
        overflow,
        precision,
        device,
        strategy,
        memory_limit,
        batch_invariant,
    )
    return multiply(a, b, out if out is None else single_out(out), scalars, stream, given)


def matmul_each(
    a_list: Iterable[Any],
    b_or_list: Any,
    /,
    out: Sequence[Any] | None = None,
    **options: Unpack[MatmulOptions],
) -> list[Any]:
    """`[matmul(a, b) for a, b in zip(a_list, b_list)]`, with hundreds of products in each launch.

    Every product is checked before any is written. The options are `matmul`'s, and hold for
    every product.

    Args:
        a_list: Separately allocated arrays, of any sizes, on one device.
        b_or_list: One operand for them all, or a list or tuple with one for each.
        out: A list with an array for each result. It is returned.
    """
    results = multiply_each(Pairs.of(a_list, b_or_list, out), *split_options(out, options))
    return out if isinstance(out, list) else results


def grouped_matmul(
    a: Any, b: Any, offsets: Any, /, out: Any = None, **options: Unpack[MatmulOptions]
) -> Any:
    """Each group of `a`'s rows times its own matrix of `b`, in one launch.

    The options are `matmul`'s.

    Args:
        a: Rows × K.
        b: Groups × K × N.
        offsets: The row at which each group ends, on the operands' device. They never fall, and
            the last is the number of rows. Others are a ValueError on the host. A GPU does not
            wait to tell: it clamps each between its group's start and the last row's end, and
            rows in no group have a product of zero.
    """
    return multiply_grouped((a, b, offsets), single_out(out), *split_options(out, options))


def plan(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    **options: Unpack[MatmulOptions],
) -> Plan:
    """What `matmul` would do with the same arguments. Print it to see why; call it to run it."""
    scalars, stream, given = split_options(out, options)
    job = run.plan(a, b, single_out(out), scalars, stream, parse_options(given, scalars)).current
    return Plan(job, (a, b, out), {**options, "device": job.device_name})


def split_options(out: Any, options: MatmulOptions) -> tuple[Scalars, Any, Given]:
    """As `matmul` does: alpha and beta, the stream, and the rest."""
    defaults = matmul.__kwdefaults__ or {}
    if unknown := [name for name in options if name not in defaults]:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}: use {', '.join(defaults)}")
    given = {**defaults, **options}
    scalars = parse_scalars(given["alpha"], given["beta"], out)
    return scalars, given["stream"], tuple([given[name] for name in KEYWORDS])


def single_out(out: Any) -> Any:
    """NumPy also takes `out` as a tuple of one."""
    return out[0] if type(out) is tuple and len(out) == 1 else out


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """A product that has been planned, from shapes alone. Made by `plan`."""

    _job: Job
    _arrays: tuple[Any, Any, Any]
    _options: dict[str, Any] = field(default_factory=dict)

    @property
    def strategy(self) -> str:
        """The name of the strategy that runs."""
        name: str = self._job.choice.strategy.name
        return name

    @property
    def device(self) -> str:
        return self._job.device_name

    @property
    def scratch_bytes(self) -> int:
        """Device memory used beside the operands and the result."""
        return self._job.choice.scratch_bytes

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        """Runs it on the arrays it was planned for, as they are now, or on two others."""
        if operands:
            return matmul(*operands, out=out, **self._options)  # type: ignore[misc]
        a, b, planned_out = self._arrays
        return matmul(a, b, planned_out if out is None else out, **self._options)

    def __repr__(self) -> str:
        choice = self._job.choice
        why = "asked for" if self._job.request.strategy else "the lowest estimate"
        lines = [
            f"{choice.problem} on {self.device}",
            f"strategy: {self.strategy} ({choice.strategy.summary})",
            f"why: {why}, about {format_seconds(choice.seconds)}",
        ]
        if self._job.parts > 1:
            whole = self._job.request.problem()
            lines.insert(0, f"{whole}, in {self._job.parts:,} parts, of which the first is")
        for name, verdict in self._job.others():
            reason = verdict if isinstance(verdict, str) else f"about {format_seconds(verdict)}"
            lines.append(f"  not {name}: {reason}")
        if choice.panels:
            repeats = f", for each of {len(choice.panels)} panels" if len(choice.panels) > 1 else ""
            program = choice.panels[0].program
            if program.loop:
                streams = min(program.loop.streams, program.problem.count)
                repeats += ", for each matrix" + (f", on {streams} streams" if streams > 1 else "")
            lines.append(f"launches{repeats}:")
            lines += [f"  {launch}" for launch in program.launches]
            if program.gemm:
                lines.insert(len(lines) - program.gemm.launches_after, "  one call of cuBLAS")
            if program.mirror:
                diagonal = ", and the diagonal summed again" * (program.mirror > Mirror.TRIANGLE)
                lines.append(f"  mirror: the lower triangle to the upper{diagonal}")
            lines.append(f"scratch: {format_bytes(self.scratch_bytes)}")
        return "\n".join(lines)
