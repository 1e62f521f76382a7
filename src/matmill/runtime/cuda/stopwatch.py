"""Times work on a GPU by that GPU's own clock."""

from __future__ import annotations

from collections.abc import Callable

from cuda.bindings import driver

from matmill.runtime.cuda.device import CudaDevice, explicit
from matmill.runtime.cuda.status import check


def time_on(device: CudaDevice, stream: int, queue: Callable[[], object]) -> float:
    """The seconds between two events, round whatever `queue` puts on the stream."""
    with device.current():
        start, end = (check(driver.cuEventCreate(0), "making an event") for _ in range(2))
        try:
            check(driver.cuEventRecord(start, explicit(stream)), "recording an event")
            queue()
            check(driver.cuEventRecord(end, explicit(stream)), "recording an event")
            check(driver.cuEventSynchronize(end), "waiting for the GPU")
            return float(check(driver.cuEventElapsedTime(start, end), "reading the clock")) / 1e3
        finally:
            for event in (start, end):
                driver.cuEventDestroy(event)  # After a fault, this would only hide its report.


def fill(device: CudaDevice, pointer: int, byte: int, size: int, stream: int) -> None:
    """So that what is timed next cannot pass on an earlier result."""
    with device.current():
        check(driver.cuMemsetD8Async(pointer, byte, size, explicit(stream)), "filling memory")
