// Routing: one warp for each token.
// Layout: lane l holds the keys of experts l, l + 32, ... in registers, and ends with slot l of the
//         result. Scores and merits are in shared memory, where any lane can look them up.
#include "core/any_float.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "moe/route_params.h"
#include "octavo/limits.h"

namespace octavo::routing {
namespace {

constexpr int kWarps = 4;
constexpr int kLanes = gpu::kWarpThreads;
static_assert(limits::kMaxExpertsPerToken <= kLanes && limits::kMaxExpertGroups <= kLanes);

// Logits past the last expert are -inf.
template <int kItems>
__device__ __forceinline__ void score(const Params& p, const float (&logits)[kItems],
                                      float (&scores)[kItems]) {
  if (p.scoring == Scoring::kSigmoid) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) scores[i] = __fdividef(1.0F, 1.0F + expf(-logits[i]));
    return;
  }
  float largest = -kInfinity;
#pragma unroll
  for (int i = 0; i < kItems; ++i) largest = fmaxf(largest, logits[i]);
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, step));
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) sum += scores[i] = expf(logits[i] - largest);
  const float inverse = __fdividef(1.0F, gpu::sum_over_lanes(sum, kLanes));
#pragma unroll
  for (int i = 0; i < kItems; ++i) scores[i] *= inverse;
}

// A bit for each of the best groups. A power of two of lanes shares each group.
__device__ __forceinline__ uint32_t best_groups(const Params& p, const float* merits, int lane) {
  const int shift = 31 - __clz(kLanes / p.num_groups);
  const int team = 1 << shift;
  const int group = lane >> shift;
  const int size = p.group_size.value();
  BestTwo best;
  if (group < p.num_groups) {
#pragma unroll 4
    for (int i = lane & (team - 1); i < size; i += team) best.add(merits[group * size + i]);
  }
  for (int step = 1; step < team; step *= 2) {
    const float first = __shfl_xor_sync(~0U, best.first, step);
    const float second = __shfl_xor_sync(~0U, best.second, step);
    best.add(first);
    best.add(second);
  }
  const uint32_t key = best.group_key(p);
  int better = 0;
#pragma unroll 8
  for (int other = 0; other < p.num_groups; ++other) {
    const uint32_t rival = __shfl_sync(~0U, key, other << shift);
    better += rival > key || (rival == key && other < group) ? 1 : 0;
  }
  return __reduce_or_sync(~0U, group < p.num_groups && better < p.top_groups ? 1U << group : 0U);
}

// The lowest expert with the largest key, which then drops out.
template <int kItems>
__device__ __forceinline__ int take_best(uint32_t (&keys)[kItems], int lane) {
  uint32_t mine = kExcluded;
#pragma unroll
  for (int i = 0; i < kItems; ++i) mine = max(mine, keys[i]);
  const uint32_t largest = __reduce_max_sync(~0U, mine);
  uint32_t expert = ~0U;
#pragma unroll
  for (int i = kItems - 1; i >= 0; --i) expert = keys[i] == mine ? i * kLanes + lane : expert;
  expert = __reduce_min_sync(~0U, mine == largest ? expert : ~0U);
#pragma unroll
  for (int i = 0; i < kItems; ++i) keys[i] = i * kLanes + lane == expert ? kExcluded : keys[i];
  return static_cast<int>(expert);
}

// One branch on the type for all items, so that their loads are in flight together.
template <int kItems>
__device__ __forceinline__ void load_items(const void* from, DType dtype, int experts, int lane,
                                           float (&values)[kItems]) {
  const auto load = [&](DType known) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      values[i] = read_float(from, known, min(i * kLanes + lane, experts - 1));
    }
  };
  if (dtype == DType::kFloat32) return load(DType::kFloat32);
  if (dtype == DType::kFloat16) return load(DType::kFloat16);
  load(DType::kBFloat16);
}

template <int kItems>
__global__ void __launch_bounds__(kWarps* kLanes) route_tokens(const __grid_constant__ Params p) {
  __shared__ float smem_scores[kWarps][kItems * kLanes];
  __shared__ float smem_merits[kWarps][kItems * kLanes];
  const int lane = threadIdx.x;
  const int warp = threadIdx.y;
  const int token = blockIdx.x * kWarps + warp;
  gpu::wait_for_turn();
  if (token >= live_rows(p.num_rows, p.tokens)) return;

  float merits[kItems];
  float bias[kItems] = {};
  float scores[kItems];
  if (p.biased()) load_items(p.bias.data, p.bias.dtype, p.experts, lane, bias);
  load_items(p.logits.row({token, 0}), p.logits.dtype, p.experts, lane, merits);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i * kLanes + lane >= p.experts) merits[i] = -kInfinity;
  }
  score(p, merits, scores);

  uint32_t keys[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int expert = i * kLanes + lane;
    // Without a bias, logits rank as scores do, and do not tie where scores round to 0 or 1.
    if (p.biased()) merits[i] = scores[i] + bias[i];
    keys[i] = expert < p.experts ? key_of(merits[i]) : kExcluded;
    smem_scores[warp][expert] = scores[i];
    smem_merits[warp][expert] = merits[i];
  }
  __syncwarp();
  if (p.grouped()) {
    const uint32_t groups = best_groups(p, smem_merits[warp], lane);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int group = p.group_size.divide(i * kLanes + lane) % kLanes;
      if ((groups >> group & 1) == 0) keys[i] = kExcluded;
    }
  }

  int chosen = 0;
  for (int slot = 0; slot < p.top_k; ++slot) {
    const int expert = take_best(keys, lane);
    if (lane == slot) chosen = expert;
  }
  const float weight = lane < p.top_k ? smem_scores[warp][chosen] : 0.0F;
  const float factor = p.factor(gpu::sum_over_lanes(weight, kLanes));
  if (lane >= p.top_k) return;
  p.write_id(token, lane, chosen);
  write_float(p.weights.row({token, 0}), p.weights.dtype, lane, weight * factor);
}

}  // namespace

void run_on_gpu(const Params& p, Stream stream) {
  const gpu::Launch shape{
      .grid = dim3(ceil_div(p.tokens, kWarps)), .block = dim3(kLanes, kWarps), .stream = stream};
  if (p.experts <= 4 * kLanes) return gpu::launch<route_tokens<4>>(shape, p);
  if (p.experts <= 8 * kLanes) return gpu::launch<route_tokens<8>>(shape, p);
  if (p.experts <= 16 * kLanes) return gpu::launch<route_tokens<16>>(shape, p);
  gpu::launch<route_tokens<limits::kMaxExperts / kLanes>>(shape, p);
}

}  // namespace octavo::routing
