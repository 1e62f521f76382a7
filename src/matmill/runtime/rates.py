"""Every rate that the planner's estimates rest on, in one table for each kind of card.

The peak rates are NVIDIA's published ones. The rest are fitted to timings on an H100, by
`python -m matmill.tuning`, and stand for the other cards too. Clocks are an SM's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rates:
    # Peak multiply-adds of one SM in a clock.
    float32_lanes: int = 128
    float64_lanes: int = 64
    int32_lanes: int = 64
    float64_tensor_lanes: int = 128  # As fast as the card multiplies them, on any of its units.
    int8_tensor_lanes: int = 4096  # A type of n bytes gets 1/n of this.

    # What the planner prefers. A kernel that serves few shapes must repay its compile.
    shared_kernel_handicap: float = 1e-6
    special_kernel_handicap: float = 2e-6
    fused_caution: float = 1.04  # A near tie goes to cuBLAS.

    # Fitted: the host's seconds for a call.
    host_call: float = 7e-06
    host_launch: float = 3.5e-06
    host_cublas: float = 1.5e-05

    # Fitted: what all kernels share. A `traffic` is the time for a byte, over that of a copy's.
    launch_seconds: float = 1.5e-06
    l2_speedup: float = 1.5  # Over memory, for arrays that stay in the cache.
    l2_bytes_per_clock: float = 42
    split_k_seconds: float = 2.5e-06
    split_k_traffic: float = 2

    general_float_issue: float = 1.4  # Issue slots for a multiply-add.
    general_integer_issue: float = 1.02
    general_step_clocks: float = 47  # A warp's.
    general_load_clocks: float = 1.5
    general_store_clocks: float = 7.1
    general_step_latency: float = 380
    general_arithmetic_latency: float = 5.2  # A lone warp's time over its share of the SM's.
    general_traffic: float = 1.13

    skinny_multiply_issue: float = 1.56
    skinny_unpack_clocks: float = 0.38  # For an element narrower than a register.
    skinny_load_clocks: float = 3.1
    skinny_store_clocks: float = 10
    skinny_shuffle_clocks: float = 1.3
    skinny_read_line_clocks: float = 0.6  # For each cache line that a warp's access touches.
    skinny_write_line_clocks: float = 3.7
    skinny_step_latency: float = 965
    skinny_issue_latency: float = 5.9
    skinny_traffic: float = 0.94

    tiny_multiply_issue: float = 1.5
    tiny_shared_clocks: float = 0.002  # Reading shared memory, for each byte that is multiplied.
    tiny_traffic: float = 1

    outer_term_clocks: float = 0.04  # Loading A, for each term of a thread's results.
    outer_result_clocks: float = 0.1
    outer_traffic: float = 1.04

    fused_mma_issue: float = 2.1  # The time of `mma.sync` over that at the peak rate.
    fused_float64_issue: float = 0.9
    fused_promotion_issue: float = 1.5  # Of float64 sums that start from zero.
    fused_step_clocks: float = 200  # A warp's.
    fused_load_clocks: float = 12.6
    fused_cut_clocks: float = 5  # For each register that is cut into planes.
    fused_tile_clocks: float = 200
    fused_staging_clocks: float = 59  # For each accumulator that leaves through shared memory.
    fused_ragged_clocks: float = 3550  # For the ends of a tile's rows, of one-byte elements.
    fused_warp_latency: float = 1.83
    fused_staging_latency: float = 1370
    fused_traffic: float = 1.08

    pack_seconds: float = 1.6e-06
    pack_traffic: float = 1.25
    pack_load_clocks: float = 3
    unaligned_store_traffic: float = 2.2  # More bytes, for each result that is stored singly.
    spill_clocks: float = 2.2  # For each 64-bit total.

    mma_issue: float = 2
    mma_fragment_clocks: float = 2.7  # For each line of a step.
    mma_tile_latency: float = 4000
    mma_store_clocks: float = 0.4

    wgmma_issue: float = 1.05
    wgmma_promotion_issue: float = 8  # Over the tile's rows.
    wgmma_step_latency: float = 260
    wgmma_cluster_latency: float = 100
    wgmma_unaligned_traffic: float = 1.2  # A line then touches two cache lines.
    wgmma_tile_latency: float = 1500
    wgmma_store_bytes_per_clock: float = 20
    wgmma_traffic: float = 1

    cublas_seconds: float = 4e-06
    cublas_half_issue: float = 1.4
    cublas_float32_issue: float = 1.47
    cublas_float64_issue: float = 1.33
    cublas_unaligned_half_issue: float = 6
    cublas_half_epilogue: float = 63  # As so many more elements of K.
    cublas_float_epilogue: float = 16
    cublas_matrix_clocks: float = 830
    cublas_split_k_seconds: float = 7.5e-08  # Times the square root of K.
    cublas_chain_clocks: float = 2.1  # For each byte along K, in a batch, where it is not split.
    cublas_unaligned_chain_clocks: float = 9
    cublas_traffic: float = 1.02
    cublas_unaligned_traffic: float = 0.7


H100 = Rates()
_MMA_SHARE = 0.62  # On Hopper, `mma.sync` reaches only this much of the peak. Elsewhere, all of it.
_UNTIMED = replace(
    H100,
    fused_caution=1.6,
    mma_issue=_MMA_SHARE * H100.mma_issue,
    fused_mma_issue=_MMA_SHARE * H100.fused_mma_issue,
)
_CONSUMER = replace(_UNTIMED, float64_lanes=2, float64_tensor_lanes=2, int8_tensor_lanes=1024)

_BY_CAPABILITY = {
    (7, 5): replace(_CONSUMER, float32_lanes=64),
    (8, 0): replace(
        _UNTIMED,
        float32_lanes=64,
        float64_lanes=32,
        float64_tensor_lanes=64,
        int8_tensor_lanes=2048,
    ),
    (9, 0): H100,
    (10, 0): replace(_UNTIMED, float64_tensor_lanes=64),
}


def rates_of(capability: tuple[int, int]) -> Rates:
    return _BY_CAPABILITY.get(capability, _CONSUMER)
