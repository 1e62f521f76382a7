"""Runs the parts in processes side by side, and says what each finds as soon as it does."""

import argparse
import importlib.util
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from support import CPU, CUDA, EMULATOR, STAGED, TORCH_CUDA, why_no_gpu

from stress import cases, runtime, sanitizer, say
from stress.workers import Task, run_tasks

PARTS = ("threads", "memory", "allocations", "cases", *sanitizer.TOOLS)
_PLACES = {"cuda": CUDA, "emulator": EMULATOR, "cpu": CPU}


def parse():
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all that the device can run)")
    add("--device", choices=_PLACES, help="default: a GPU, or else the emulator and the CPU")
    add("--cases", type=int, help="how many (default: 50,000 on a GPU, and else 1,500)")
    add("--case", type=int, help="run only the case with this number")
    add("--seed", type=int, default=0, help="another seed draws other cases, on other kernels")
    add("--jobs", type=int, default=max(1, (os.cpu_count() or 1) * 7 // 8), help="processes")
    add("--seconds", type=float, default=math.inf, help="stop then, and fail if work is left")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}: use {', '.join(PARTS)}")
    if why_no_gpu() and (arguments.device == "cuda" or set(arguments.parts) & {*sanitizer.TOOLS}):
        parser.error(why_no_gpu())
    if arguments.case is not None:
        arguments.parts = ["cases"]
    return arguments


def tasks_on(device, arguments):
    place, parts, on_gpu = _PLACES[device], arguments.parts or PARTS, device == "cuda"
    if "memory" in parts:
        repeats = 5 if on_gpu else 1  # Of each of 20,000 shapes.
        yield Task(f"memory on {device}", runtime.check_flat_memory, (place, repeats))
    if "threads" in parts:
        for target in [place] + [TORCH_CUDA] * bool(on_gpu and importlib.util.find_spec("torch")):
            yield Task(f"threads on {target}", runtime.check_threads, (target, 8 if on_gpu else 2))
    if "allocations" in parts:
        for target in [place] + [STAGED] * on_gpu:
            yield Task(f"allocations on {target}", runtime.check_failing_allocations, (target,))
    if "cases" in parts:
        every = range(arguments.cases or (50_000 if on_gpu else 1_500))
        every = every if arguments.case is None else [arguments.case]
        for first in range(min(cases.FAMILIES, len(every))):
            numbers = every[first :: cases.FAMILIES]
            name = f"cases {numbers[0]} + {cases.FAMILIES}n on {device}"
            yield Task(name, cases.check_family, (place, arguments.seed, numbers), len(numbers))


def main():
    arguments, start = parse(), time.monotonic()
    # The processes fill the cores already.
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("MATMILL_CACHE_DIR", os.path.abspath(".pytest_cache/kernels"))
    devices = ["emulator", "cpu"] if why_no_gpu() else ["cuda"]
    devices = [arguments.device] if arguments.device else devices
    tasks = [task for device in devices for task in tasks_on(device, arguments)]
    tools = [x for x in sanitizer.TOOLS if x in (arguments.parts or PARTS) and "cuda" in devices]
    deadline = start + arguments.seconds
    with ThreadPoolExecutor(1) as pool:
        watched = pool.submit(sanitizer.sanitize, tools, deadline) if tools else None
        failed = run_tasks(tasks, arguments.jobs, deadline) + (watched.result() if watched else [])
    verdict = f"FAILED or unfinished ({len(failed)}): {'; '.join(failed[:20])}" if failed else "ok"
    say(f"{verdict}, on {' and '.join(devices)} in {time.monotonic() - start:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
