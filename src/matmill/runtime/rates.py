"""Every rate that the planner's estimates rest on, in one table for each kind of card.

The peak rates are NVIDIA's published ones. The rest are fitted to timings on an H100, by
`python -m matmill.tuning`, and stand for the other cards too. Clocks are an SM's.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Rates:
    # Peak multiply-adds of one SM in a clock.
    float32_lanes: int = 128
    float64_lanes: int = 64
    int32_lanes: int = 64
    float64_tensor_lanes: int = 128  # As fast as the card multiplies them, on any of its units.
    int8_tensor_lanes: int = 4096
    half_tensor_lanes: int = 2048  # With sums in float32.
    int8_mma_lanes: int = 2560  # By `mma.sync`, which reaches those peaks only up to Ada.
    half_mma_lanes: int = 1280

    # What the planner prefers. A kernel that serves few shapes must repay its compile.
    large_tile_handicap: float = 5e-7  # Of `general`, whose small tiles serve the most.
    shared_kernel_handicap: float = 1e-6
    special_kernel_handicap: float = 1.8e-6
    second_best_handicap: float = 2e-5  # `mma` on floats, where the card has `wgmma`.
    refusal_risk: float = 1.1  # Floats by residues must win clearly, since the guard may refuse.
    residue_clocks: float = 0.15  # Reducing and rebuilding, for each residue of a result.
    tiny_caution: float = 1.2  # With a side past 40, since a growing one compiles at each step.
    fused_caution: float = 1.07  # A near tie goes to cuBLAS.
    cublas_vector_caution: float = 1.07  # On an H200 it is 3 to 11% behind `skinny` on vectors.

    # Fitted: the host's seconds for a call.
    host_call: float = 5e-06
    host_launch: float = 5.1e-06
    host_cublas: float = 1.4e-05

    # Fitted: what all kernels share. A `traffic` is the time for a byte, over that of a copy's.
    launch_seconds: float = 1.89e-06
    l2_speedup: float = 1.8  # Over memory, for arrays that stay in the cache.
    l2_bytes_per_clock: float = 27.8
    l2_lone_speedup: float = 1.68
    split_k_seconds: float = 1.41e-06
    split_k_cluster_seconds: float = 8.05e-07
    split_k_cluster_clocks: float = 0.0918  # For each byte of a block's sums.
    split_k_traffic: float = 1.85

    general_float_issue: float = 1.43  # Issue slots for a multiply-add.
    general_integer_issue: float = 1
    general_step_clocks: float = 43.2  # A warp's.
    general_load_clocks: float = 1.71
    general_store_clocks: float = 7.05
    general_step_latency: float = 379
    general_arithmetic_latency: float = 7.32  # A lone warp's time over its share of the SM's.
    general_traffic: float = 1.41
    general_streaming_traffic: float = 1.15  # Where an oblong tile reads long runs across K.

    skinny_multiply_issue: float = 2.07
    skinny_unpack_clocks: float = 0.217  # For an element narrower than a register.
    skinny_load_clocks: float = 2.02
    skinny_store_clocks: float = 11.9
    skinny_shuffle_clocks: float = 1.33
    skinny_read_line_clocks: float = 0.33  # For each cache line that a warp's access touches.
    skinny_write_line_clocks: float = 2.55
    skinny_step_latency: float = 808
    skinny_issue_latency: float = 7.13
    skinny_traffic: float = 1.05

    tiny_shared_clocks: float = 0.007  # Reading shared memory, for each byte that is multiplied.
    tiny_result_clocks: float = 0.0954
    tiny_cut_issue: float = 1.3  # For a batch of rows, whose register tiles are often one row high.
    tiny_crossing_issue: float = 6.62
    tiny_innermost_bytes: float = 2.17  # More traffic, for each element.
    tiny_traffic: float = 0.948

    outer_term_clocks: float = 0.0655  # Loading A, for each term of a thread's results.
    outer_straddling_term_clocks: float = 0.161
    outer_load_clocks: float = 0.191  # Loading an element of B.
    outer_gather_clocks: float = 0.7  # More, where lanes load a line apart, and so from one bank.
    outer_bool_clocks: float = 0.0632
    outer_thread_clocks: float = 0.853
    outer_result_clocks: float = 0.0872
    outer_matrix_clocks: float = 109
    outer_traffic: float = 0.97
    outer_read_traffic: float = 1.12  # Over that, for A, which is loaded an element at a time.

    small_vector_clocks: float = 0.624  # Fetching and aligning a vector of an operand.
    small_fragment_clocks: float = 0.0127  # For each element that a warp reads.
    small_tile_clocks: float = 56.1
    small_chain_clocks: float = 9.86  # For each element of K.
    small_result_clocks: float = 0.107
    small_seconds: float = 2.98e-06  # The launch, and a first group's wait.

    fused_float64_issue: float = 0.64
    fused_promotion_issue: float = 0.757  # Of float64 sums that start from zero.
    fused_complex_issue: float = 1.37  # Of complex128, over either of those.
    fused_step_clocks: float = 253  # A warp's.
    fused_load_clocks: float = 11.8
    fused_cut_clocks: float = 5.3  # For each register that is cut into planes.
    fused_tile_clocks: float = 183
    fused_staging_clocks: float = 70  # For each accumulator that leaves through shared memory.
    fused_ragged_clocks: float = 3840  # For the ends of a tile's rows, of one-byte elements.
    fused_warp_latency: float = 2.14
    fused_tile_latency: float = 405
    fused_traffic: float = 1.06

    pack_seconds: float = 1.82e-06
    pack_traffic: float = 1.2
    pack_shortest_line: float = 58.4  # Bytes. A shorter one leaves lanes idle, and takes as long.
    unaligned_store_traffic: float = 29.7  # More bytes, for each result that is stored singly.
    spill_clocks: float = 2.48  # For each 64-bit total.

    mma_fragment_clocks: float = 4.2  # For each line of a step.
    mma_pair_clocks: float = 2580  # To start and finish a pair of planes.
    mma_pair_latency: float = 6500
    mma_store_clocks: float = 0.296

    wgmma_issue: float = 1.11  # Over what fits best: long runs slow the clock.
    wgmma_load_latency: float = 1800  # The pipeline's stages share it.
    wgmma_cluster_latency: float = 175
    wgmma_l2_traffic: float = 0.796
    wgmma_straddling_traffic: float = 1.19  # For a step that lies in two cache lines.
    wgmma_in_step_traffic: float = 0.65  # The cache answers requests for the same line as one.
    wgmma_pair_clocks: float = 899
    wgmma_store_bytes_per_clock: float = 13.3
    wgmma_ragged_clocks: float = 22.3  # For the two ends of a run that starts inside a sector.
    wgmma_traffic: float = 1.1

    cublas_seconds: float = 4.68e-06
    cublas_half_issue: float = 1.39
    cublas_float32_issue: float = 1.51
    cublas_float64_issue: float = 1.1
    cublas_complex64_issue: float = 0.7  # Over that of its real type.
    cublas_complex128_issue: float = 0.84
    cublas_unaligned_half_issue: float = 6.8
    cublas_unaligned_float64_issue: float = 1.45
    cublas_half_epilogue: float = 49.3  # As so many more elements of K.
    cublas_float32_epilogue: float = 26.9
    cublas_float64_epilogue: float = 55
    cublas_matrix_clocks: float = 707
    cublas_short_k_issue: float = 6.21  # Over that, for halves with no more than a vector of K.
    cublas_split_k_seconds: float = 5.1e-08  # Times the square root of K.
    cublas_float32_chain_clocks: float = 44  # For each element of an unsplit K.
    cublas_float64_chain_clocks: float = 12.5
    cublas_tail: float = 1.2  # What is lost to it, where there is less than a wave of tiles.
    cublas_wave_results: float = 653  # For each SM.
    cublas_wave_k: float = 12000  # Each so much of K counts as its tiles over again.
    cublas_split_results: float = 3410  # For each SM.
    cublas_traffic: float = 1.04
    cublas_unaligned_half_traffic: float = 1.33  # Of the operands.
    cublas_unaligned_traffic: float = 0.45


H100 = Rates()
_UNTIMED = replace(H100, fused_caution=1.6)


def _card(float32: int, float64: int, int8: int, half: int, **others: Any) -> Rates:
    """One whose float64 and `mma.sync` are as fast on any unit, unless `others` say otherwise."""
    lanes = {"float64_tensor_lanes": float64, "int8_mma_lanes": int8, "half_mma_lanes": half}
    return replace(
        _UNTIMED, float32_lanes=float32, float64_lanes=float64, int8_tensor_lanes=int8,
        half_tensor_lanes=half, **lanes | others,
    )  # fmt: skip


_WORKSTATION = _card(128, 2, 1024, 512)
_GEFORCE = _card(128, 2, 1024, 256)  # It sums halves in float32 at half the rate.

#: A capability, a pattern for the model's name, and the rates. The first row that fits is taken.
_CARDS: list[tuple[tuple[int, int], str, Rates]] = [
    ((7, 5), r"GTX|MX\d|\bT\d{3,4}\b", _card(64, 2, 64, 32)),  # These have no tensor cores.
    ((7, 5), "GeForce", _card(64, 2, 1024, 256)),
    ((7, 5), "", _card(64, 2, 1024, 512)),
    ((8, 0), "", _card(64, 32, 2048, 1024, float64_tensor_lanes=64)),
    *(
        row
        for x in ((8, 6), (8, 9), (12, 0))
        for row in ((x, r"GeForce|^RTX \d0\d0$", _GEFORCE), (x, "", _WORKSTATION))
    ),
    ((9, 0), r"H20\b", _card(128, 3, 1024, 512, int8_mma_lanes=640, half_mma_lanes=320)),
    ((9, 0), "H800", replace(H100, float64_lanes=2, float64_tensor_lanes=2)),
    ((9, 0), "", H100),
    ((10, 0), "", _card(128, 64, 8192, 4096, int8_mma_lanes=2048, half_mma_lanes=1024)),
    ((10, 3), "", _card(128, 2, 256, 4096, half_mma_lanes=1024)),
]
# cuBLAS is taken to be fast, and our kernels slow.
_UNKNOWN = _card(
    128,
    32,
    2048,
    2048,
    int8_mma_lanes=512,
    half_mma_lanes=256,
    refusal_risk=3,
)


def rates_of(capability: tuple[int, int], model: str) -> Rates:
    rows = (x for known, pattern, x in _CARDS if known == capability and re.search(pattern, model))
    return next(rows, _UNKNOWN)
