// The table of a row: the best score and the mass of each group of tokens.
// Layout: thread t owns entries 8t to 8t + 7.
#pragma once

#include "ptx/math.cuh"
#include "sampling/cuda/shared.cuh"

namespace octavo::sampling::cuda {

__device__ __forceinline__ int first_owned() { return thread_id() * kOwned; }

__device__ __forceinline__ void copy_four(float* to, const float* from) {
  *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
}

__device__ __forceinline__ float add_weights(float sum, const LaneScores& x, float floor,
                                             const Weigher& weigh) {
#pragma unroll
  for (const float score : x) {
    const float weight = weigh(score);
    if (score >= floor) sum += weight;
  }
  return sum;
}

template <class Source, class Visit>
__device__ __forceinline__ void sweep_slice(const Source& scores, Slice slice, const Visit& visit) {
  sweep(
      scores, slice.count, [slice](int place) { return slice.first + place; }, visit);
}

// Masses are relative to their group's maximum. Returns whether this thread met a NaN.
template <bool kWithMasses, class Source>
__device__ __forceinline__ int scan_slice(const Source& scores, Slice own, Scale meaning) {
  RowSmem::Table& table = row_smem().table;
  const float lowest = meaning.lowest();
  int saw_nan = 0;
  float group_max = 0;
  float sum = 0;
  sweep_slice(scores, own, [&](const Step& step, const LaneScores& x) {
    const float earlier = step.opens_group ? -kInfinity : group_max;
    group_max = earlier;
#pragma unroll
    for (const float score : x) group_max = fmaxf(group_max, score);
    ptx::flag_nan(x, saw_nan);
    group_max = lanes_max<kTeamLanes>(group_max);
    if (step.writes()) table.group_max[step.group] = group_max;
    if constexpr (kWithMasses) {
      const Weigher weigh = meaning.relative_to(group_max);
      const float carried = sum * weigh(earlier);
      sum = add_weights(earlier >= lowest ? carried : 0.0F, x, lowest, weigh);
      const float total = lanes_sum<kTeamLanes>(sum);
      if (step.writes()) table.group_mass[step.group] = total;
    }
  });
  return saw_nan;
}

__device__ __forceinline__ void load_maxima(float (&maxima)[kOwned]) {
  gpu::load_floats(row_smem().table.group_max + first_owned(), maxima);
}

// Of this thread's groups that reach `floor`. Returns their sum.
__device__ __forceinline__ Mass load_masses(float floor, Mass (&masses)[kOwned]) {
  float maxima[kOwned];
  float weights[kOwned];
  load_maxima(maxima);
  gpu::load_floats(row_smem().table.group_mass + first_owned(), weights);
  Mass sum = 0;
#pragma unroll
  for (int i = 0; i < kOwned; ++i) sum += masses[i] = to_mass(maxima[i] >= floor ? weights[i] : 0);
  return sum;
}

}  // namespace octavo::sampling::cuda
