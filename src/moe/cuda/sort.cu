// Sorts the pairs of an MoE layer by expert, in one launch without atomics or a grid-wide barrier.
// Layout: one block for each expert reads every id. The ids below its own say where its rows start,
//         and the equal ones are its rows. That is experts x pairs reads from L2, but spread over
//         all SMs, and few beside the products' work, which grows with the pairs too.
// Rounds: a warp reads up to 32 steps of 32 ids, and lane i keeps the matches of step i as bits. So
//         threads hold consecutive runs of pairs, and one scan of their counts places them.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "core/cuda/warp_scan.cuh"
#include "moe/params.h"

namespace octavo::moe {
namespace {

constexpr int kLanes = gpu::kWarpThreads;
constexpr int kMaxThreads = kLanes * kLanes;
constexpr int kStepsInFlight = 8;

struct Tiling {
  SortParams params;
  int steps;  // In a round; a multiple of kStepsInFlight.
};

// Reads a warp's run of pairs from `first`. Returns this lane's matches, and adds to `below` the
// ids that it saw of earlier experts.
template <class Id, bool kDense>
__device__ __forceinline__ uint32_t find_matches(const Choices& choices, int pairs, int first,
                                                 int steps, int& below) {
  using Unsigned = std::make_unsigned_t<Id>;
  const int lane = threadIdx.x % kLanes;
  const Unsigned expert = blockIdx.x;
  const auto* ids = static_cast<const Id*>(choices.ids.data);
  uint32_t matches = 0;
  for (int step = 0; step < steps && first + step * kLanes < pairs; step += kStepsInFlight) {
    Id found[kStepsInFlight];
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) {
      const int pair = first + (step + i) * kLanes + lane;
      int64_t at = pair;
      if constexpr (!kDense) {
        at += choices.top_k.divide(pair) * (choices.ids.stride - choices.top_k.value());
      }
      found[i] = pair < pairs ? ids[at] : Id{-1};
    }
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) {
      const Unsigned local = static_cast<Unsigned>(found[i]) - choices.first;
      below += local < expert ? 1 : 0;
      const uint32_t equal = __ballot_sync(~0U, local == expert);
      if (lane == step + i) matches = equal;
    }
  }
  return matches;
}

struct Counts {
  int before;  // In earlier threads.
  int total;
  int extra;  // The total of a second value.
};

__device__ __forceinline__ Counts count_in_block(int count, int extra) {
  __shared__ int2 of_warp[kLanes];
  const int lane = threadIdx.x % kLanes;
  const int warp = threadIdx.x / kLanes;
  const int through = gpu::sum_through_lane(count);
  extra = __reduce_add_sync(~0U, extra);
  if (lane == kLanes - 1) of_warp[warp] = {through, extra};
  __syncthreads();
  const int2 other = lane < blockDim.x / kLanes ? of_warp[lane] : int2{};
  __syncthreads();
  const auto sum = [](int value) { return static_cast<int>(__reduce_add_sync(~0U, value)); };
  return {through - count + sum(lane < warp ? other.x : 0), sum(other.x), sum(other.y)};
}

template <class Id, bool kDense>
__global__ void __launch_bounds__(kMaxThreads) sort_pairs(const __grid_constant__ Tiling tiling) {
  const SortParams& p = tiling.params;
  const int lane = threadIdx.x % kLanes;
  const int round_pairs = blockDim.x * tiling.steps;
  const int warp_first = (threadIdx.x - lane) * tiling.steps;
  gpu::wait_for_turn();
  const int pairs = p.choices.live_tokens() * p.choices.top_k.value();
  const auto find = [&](int round_first, int& below) {
    return find_matches<Id, kDense>(p.choices, pairs, round_first + warp_first, tiling.steps,
                                    below);
  };

  // The start needs all rounds, so the first round comes last, and its matches are at hand.
  int below = 0;
  uint32_t matches = 0;
  for (int first = (pairs - 1) / round_pairs * round_pairs; first >= 0; first -= round_pairs) {
    matches = find(first, below);
  }
  int end = 0;
  for (int first = 0; first < pairs; first += round_pairs) {
    if (first > 0) matches = find(first, below);
    const Counts counts = count_in_block(__popc(matches), below);
    if (first == 0) end = counts.extra;
    for (int row = end + counts.before; matches != 0; matches &= matches - 1, ++row) {
      const int pair = first + warp_first + lane * kLanes + __ffs(matches) - 1;
      p.token_of_row[row] = p.choices.top_k.divide(pair);
      p.row_of_pair[pair] = row;
    }
    end += counts.total;
  }
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) p.offsets[0] = 0;
  p.offsets[blockIdx.x + 1] = end;
}

}  // namespace

void sort_on_gpu(const SortParams& p, Stream stream) {
  const Choices& choices = p.choices;
  const int pairs = choices.tokens * choices.top_k.value();
  const int threads = min_of(round_up(ceil_div(pairs, kStepsInFlight), kLanes), kMaxThreads);
  const Tiling tiling{p, min_of(round_up(ceil_div(pairs, threads), kStepsInFlight), kLanes)};
  const gpu::Launch shape{.grid = dim3(choices.count), .block = dim3(threads), .stream = stream};
  if (choices.ids.wide) return gpu::launch<sort_pairs<int64_t, false>>(shape, tiling);
  if (choices.ids.stride != choices.top_k.value()) {
    return gpu::launch<sort_pairs<int32_t, false>>(shape, tiling);
  }
  gpu::launch<sort_pairs<int32_t, true>>(shape, tiling);
}

}  // namespace octavo::moe
