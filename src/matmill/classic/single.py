"""One product of a batch, for the strategies that hand it to another."""

from __future__ import annotations

from dataclasses import replace

from matmill.problem import Matrices, Problem, alignment_of


def single(problem: Problem, listed: bool) -> Problem:
    """It has only the alignment that every matrix of the batch has."""

    def one(x: Matrices) -> Matrices:
        steps = () if listed else (stride * x.dtype.itemsize for stride in x.batch_strides)
        alignment = alignment_of(x.alignment, *steps)
        return replace(x, batch=(1,), batch_strides=(0,), alignment=alignment)

    return replace(problem, a=one(problem.a), b=one(problem.b), out=one(problem.out))


def oriented_like(one: Problem, problem: Problem) -> Problem:
    """The batch, transposed if a strategy has transposed its single product."""
    return problem if one.swapped == problem.swapped else problem.transposed()
