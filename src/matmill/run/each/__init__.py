"""Many separate products in one call: all are checked before any is written.

They go one of two ways: together, `by_address`; or kind by kind, `by_matmul`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from matmill.arrays import LIBRARIES
from matmill.arrays.base import Library
from matmill.arrays.numpy_arrays import NUMPY
from matmill.kernels.listed import FEWEST_LARGE
from matmill.options import Options, Scalars
from matmill.run import plan
from matmill.run.each import by_address, by_matmul
from matmill.run.each.overlaps import with_inputs_safe
from matmill.run.each.pairs import Kind, Pairs, Step, indices_by
from matmill.run.jobs import devices_differ, kernel_device
from matmill.run.operands import Operands


def multiply_each(pairs: Pairs, scalars: Scalars, stream: Any, options: Options) -> list[Any]:
    """The results, in order. `pairs` is as the caller gave it, and not empty."""
    if stream is None and (kinds := pairs.kinds_if_plain(options)):
        lead = LIBRARIES[type(pairs.a[0])]
        if len(gpus := {kind.gpu for kind in kinds}) > 1:
            raise devices_differ(gpus)
        results = _run(pairs, kinds, lead, gpus.pop(), scalars, options)
        for out in pairs.out:
            lead.written(out, out)
        return list(map(NUMPY.from_numpy, results)) if lead is NUMPY and not pairs.out else results

    operands = Operands([*pairs.a, *pairs.b], pairs.out)
    operands.check_exact(options)
    if not pairs.out and operands.gpu is not None and operands.maker is None:
        jobs = (plan(*pairs[i], scalars, stream, options) for i in range(len(pairs.a)))
        made = [operands.new_foreign(job.request.out) for job in jobs]
        return multiply_each(Pairs(pairs.a, pairs.b, made), scalars, stream, options)
    with operands.opened(stream) as arrays:
        b_start, out_start = len(pairs.a), len(pairs.a) + len(pairs.b)
        plain = Pairs(arrays[:b_start], arrays[b_start:out_start], arrays[out_start:])
        kinds = plain.kinds(options)
        results = _run(plain, kinds, operands.lead, operands.gpu, scalars, options)
    if pairs.out or operands.lead is not NUMPY:
        return pairs.out or results
    return [operands.from_numpy(result, *pairs[i][:2]) for i, result in enumerate(results)]


def _run(
    pairs: Pairs,
    kinds: list[Kind],
    lead: Library,
    gpu: int | None,
    scalars: Scalars,
    options: Options,
) -> list[Any]:
    device = kernel_device(gpu, options)
    if scalars is not None:
        for kind in set(kinds):
            kind.request.check_scalars(scalars)
    if pairs.out and (safe := with_inputs_safe(pairs, kinds, lead, gpu)):
        return _run(safe, safe.kinds(options), lead, gpu, scalars, options)

    def share_of(kind: Kind) -> Hashable:
        """Products with the same go together. Those that have their kind go by `matmul`."""
        if device and kind.member:
            launch = kind.member.launch
            return launch if isinstance(launch, str) or counts[launch] >= FEWEST_LARGE else kind
        return (device and kind.is_listed_with(scalars)) or kind

    def step(share: Hashable, members: Sequence[int]) -> Step:
        if isinstance(share, Kind):
            return by_matmul.step(pairs, share, members, lead, scalars, options)
        assert device
        return by_address.step(pairs, kinds, members, device, lead, scalars)

    distinct, counts = Counter(kinds), Counter[Hashable]()
    if any(kind.as_gram for kind in distinct):
        kinds = pairs.with_grams_alone(kinds)
        distinct = Counter(kinds)
    for kind, count in distinct.items():
        counts[kind.member and kind.member.launch] += count
    numbers: dict[Hashable, int] = {}  # A spec is slow to hash.
    number_of = {kind: numbers.setdefault(share_of(kind), len(numbers)) for kind in distinct}
    shares, by_number = list(numbers), indices_by(list(map(number_of.__getitem__, kinds)))
    # All are planned first, so that a refusal comes before anything is written.
    steps = [(members, step(shares[x], members)) for x, members in by_number.items()]
    if len(steps) == 1:
        return steps[0][1]()
    results = [None] * len(kinds)
    for members, run in steps:
        for index, result in zip(members, run(), strict=True):
            results[index] = result
    return results
