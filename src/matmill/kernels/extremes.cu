// How far below zero and how far above it an array's integers go. Each index is WIDTH of them,
// and the last come first, so that the array's start is what stays in the cache.
#include "axes.cuh"

extern "C" __global__ void extremes(const __grid_constant__ Call call,
                                    const __grid_constant__ Axes axes) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  constexpr int IN_FLIGHT = 8;
  Source least = 0, most = 0;
  for (int64 first = first_index(); first < axes.count; first += IN_FLIGHT * all_threads()) {
    Vector<Source, WIDTH> values[IN_FLIGHT] = {};
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int64 index = axes.count - 1 - first - i * all_threads(); index >= 0)
        values[i] = load<WIDTH>(
            reinterpret_cast<const Source*>(call.first + axes.offset(axes.source, index)));
    UNROLL
    for (int i = 0; i < IN_FLIGHT * WIDTH; ++i) {
      const Source value = values[i / WIDTH][i % WIDTH];
      least = smaller(least, value), most = larger(most, value);
    }
  }
  report_largest<2>(call, 0, -uint64(least));
  report_largest<2>(call, 1, most);
}
