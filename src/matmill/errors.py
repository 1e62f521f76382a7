"""The one exception that Python and NumPy lack, and the wording of quantities in messages."""


class DeviceError(RuntimeError):
    """A device is missing or unusable, a kernel did not compile, or CUDA reported a failure."""


def format_bytes(count: float) -> str:
    """A size as people read it, for messages."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_seconds(seconds: float) -> str:
    """A time as people read it, for messages."""
    if seconds >= 999:
        return f"{seconds:,.0f} s"
    for unit in ("s", "ms", "µs", "ns"):
        if seconds >= 0.9995:
            return f"{seconds:.3g} {unit}"
        seconds *= 1000
    return "under 1 ns"
