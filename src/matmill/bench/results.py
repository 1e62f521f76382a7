"""What one workload's run found, and how it stands against its targets."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from matmill.bench.workloads import Workload, format_shape


@dataclass
class Result:
    workload: Workload
    floor: float | None = None
    check: Literal["ok", "wrong", "failed", "refuses"] = "failed"
    note: str = ""  # What went wrong, if anything did.
    strategy: str = ""
    seconds: float | None = None
    peer_seconds: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    peer_error: float | None = None
    compiling: float = 0.0  # The share of a program's calls that compiled a kernel.

    @property
    def best_peer(self) -> str | None:
        return min(self.peer_seconds, key=self.peer_seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        if self.seconds is None or self.best_peer is None:
            return None
        return self.peer_seconds[self.best_peer] / self.seconds

    @property
    def over_floor(self) -> float | None:
        return None if self.seconds is None or self.floor is None else self.seconds / self.floor

    @property
    def is_behind(self) -> bool:
        """Slower than the best peer by more than 5%."""
        if self.seconds is None or self.best_peer is None:
            return False
        return self.seconds > 1.05 * self.peer_seconds[self.best_peer]

    @property
    def met(self) -> bool | None:
        """None with no target, or where the verdict would need a peer and none ran."""
        least, most = self.workload.min_speedup, self.workload.max_over_floor
        if self.workload.most_compiling and self.check != "refuses":
            return self.check == "ok" and self.compiling <= self.workload.most_compiling
        if (least is None and most is None) or self.check == "refuses":
            return None
        if self.check != "ok" or (most and self.over_floor and self.over_floor > most):
            return False
        if least is None:
            return True
        return None if self.speedup is None else self.speedup >= least

    def other_seconds(self, peers: Collection[str]) -> float | None:
        """The best peer's time, where that is none of the libraries that have a column."""
        best = self.best_peer
        return None if best is None or best in peers else self.peer_seconds[best]

    def record(self, peers: Collection[str]) -> dict[str, str]:
        """A row of CSV. Times are in microseconds."""
        workload = self.workload
        return {
            "family": workload.family,
            "name": workload.name,
            "dtype": workload.dtype.name,
            "out_dtype": workload.out_dtype.name,
            "a_shape": format_shape(workload.a_shape),
            "b_shape": format_shape(workload.b_shape),
            "values": workload.values,
            "a_order": workload.a_order,
            "b_order": workload.b_order,
            "strategy": self.strategy,
            "matmill_us": format_number(self.seconds, 1e6),
            **{
                f"{peer}_us": "refuses"
                if peer in self.refusals
                else format_number(self.peer_seconds.get(peer), 1e6)
                for peer in peers
            },
            "other_us": format_number(self.other_seconds(peers), 1e6),
            "floor_us": format_number(self.floor, 1e6),
            "best_peer": self.best_peer or "",
            "speedup": format_number(self.speedup),
            "over_floor": format_number(self.over_floor),
            "min_speedup": format_number(workload.min_speedup),
            "max_over_floor": format_number(workload.max_over_floor),
            "met": {True: "yes", False: "no", None: ""}[self.met],
            "check": self.check,
            "error_eps": format_number(self.error),
            "peer_error_eps": format_number(self.peer_error),
            "note": self.note,
        }


def format_number(value: float | None, scale: float = 1) -> str:
    if value is None:
        return ""
    value *= scale
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
