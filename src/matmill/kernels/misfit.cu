// Finds the first wrapped value that lies outside a range, or disagrees with its true residue.
#include "axes.cuh"

struct Rule {
  int64 least, most, modulus;  // With no modulus, there are no residues.
};

extern "C" __global__ void misfit(const __grid_constant__ Call call,
                                  const __grid_constant__ Axes axes, const Rule rule) {
  griddepcontrol_wait();
  uint64 from_end = 0;
  for (int64 index = first_index(); index < axes.count && !from_end; index += all_threads()) {
    const Source value = reinterpret_cast<const Source*>(call.first)[index];
    bool fits = Source(rule.least) <= value && value <= Source(rule.most);
    if (const Source m = rule.modulus)
      fits &= (value % m + m) % m == reinterpret_cast<const Source*>(call.second)[index];
    if (!fits) from_end = axes.count - index;
  }
  report_largest<1>(call, 0, from_end);
}
