// Copies one strided array to another, converting each Source to a Target.
#include "axes.cuh"

extern "C" __global__ void copy(const __grid_constant__ Call call,
                                const __grid_constant__ Axes axes) {
  griddepcontrol_wait();
  for (int64 index = first_index(); index < axes.count; index += all_threads()) {
    const auto* from =
        reinterpret_cast<const Source*>(call.first + axes.offset(axes.source, index));
    auto* to = reinterpret_cast<Target*>(call.target + axes.offset(axes.target, index));
    *to = convert<Target>(load<1>(from)[0]);
  }
}
