// Reading a row, or chosen groups of it.
//
// Layout: a row is cut into at most kMaxGroups groups of 64 << span_bits tokens, by its length
//         alone. In a step, a team of 8 lanes reads 64 tokens of one group: one or two whole cache
//         lines, 16 bytes a lane. Alignment changes how a lane loads but not which tokens it gets,
//         so sums keep their bits.
// Tokens past the end, and those that the mask forbids, read as -inf.
#pragma once

#include <cstdint>

#include "core/cuda/floats.cuh"
#include "octavo/limits.h"
#include "sampling/cuda/block.cuh"

namespace octavo::sampling::cuda {

inline constexpr int kMaxGroups = 4096;
inline constexpr int kMaxGroupTokens = limits::kMaxVocabulary / kMaxGroups;
inline constexpr int kTeamLanes = 8;
inline constexpr int kTeams = kThreads / kTeamLanes;
inline constexpr int kLaneTokens = 8;
inline constexpr int kStepTokens = kTeamLanes * kLaneTokens;

// A lane's scores in one step.
using LaneScores = float[kLaneTokens];

// They come in packs of 16 bytes, which lie a whole team's load apart.
template <class T>
struct Packs {
  static constexpr int kSize = gpu::kPackSize<T>;
  static constexpr int kCount = kLaneTokens / kSize;

  // The token of a lane's score i, counted from that of its score 0.
  static __device__ constexpr int offset(int i) {
    return i / kSize * kSize * kTeamLanes + i % kSize;
  }

  uint4 bits[kCount];

  // kPlain promises that the row is aligned and that the step lies within it.
  template <bool kPlain>
  static __device__ __forceinline__ Packs fetch(const T* row, int token, int length) {
    __builtin_assume(__isGlobal(row));
    Packs packs;
    if (kPlain || (gpu::all_aligned(16, row) && token + offset(kLaneTokens - 1) < length)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        packs.bits[i] = *reinterpret_cast<const uint4*>(row + token + offset(i * kSize));
      }
      return packs;
    }
    constexpr bool kWide = sizeof(T) == 4;
    constexpr uint32_t kNothing = kWide ? 0xFF800000 : std::is_same_v<T, __half> ? 0xFC00 : 0xFF80;
    const auto* items =
        reinterpret_cast<const std::conditional_t<kWide, uint32_t, uint16_t>*>(row + token);
    const auto item = [&](int i) {
      return offset(i) < length - token ? items[offset(i)] : kNothing;
    };
    const auto word = [&](int i) { return kWide ? item(i) : item(2 * i) | item(2 * i + 1) << 16; };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      packs.bits[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }
    return packs;
  }

  __device__ __forceinline__ void unpack(LaneScores& x) const {
    gpu::load_floats(reinterpret_cast<const T*>(bits), x);
  }
};

struct Groups {
  int span_bits;
  int count;

  __device__ explicit Groups(int length)
      : span_bits(bit_width(max_of(length - 1, 0) / (kMaxGroups * kStepTokens))),
        count(((length - 1) >> span_bits >> 6) + 1) {
    static_assert(kStepTokens == 1 << 6);
  }

  __device__ int span() const { return 1 << span_bits; }
  __device__ int first_token(int group) const { return group * kStepTokens << span_bits; }
};

// A row of scores under an optional bit mask.
template <class T>
struct Scores {
  using Item = T;
  static constexpr int kStepsInFlight = 4;

  struct Fetched {
    Packs<T> packs;
    uint8_t allowed[Packs<T>::kCount];
  };

  const T* data;
  const uint8_t* allowed;
  int length;

  __device__ bool is_plain() const { return allowed == nullptr && gpu::all_aligned(16, data); }

  template <bool kPlain>
  __device__ __forceinline__ Fetched fetch(int token) const {
    Fetched fetched{Packs<T>::template fetch<kPlain>(data, token, length)};
#pragma unroll
    for (int i = 0; i < (kPlain ? 0 : Packs<T>::kCount); ++i) {
      const int first = token + Packs<T>::offset(i * Packs<T>::kSize);
      fetched.allowed[i] = allowed != nullptr && first < length ? allowed[first >> 3] : 0xFF;
    }
    return fetched;
  }

  template <bool kPlain>
  __device__ __forceinline__ void decode(const Fetched& fetched, int token, LaneScores& x) const {
    fetched.packs.unpack(x);
#pragma unroll
    for (int i = 0; i < (kPlain ? 0 : kLaneTokens); ++i) {
      const uint32_t bits = fetched.allowed[i / Packs<T>::kSize] >> (token & 7);
      if ((bits >> i % Packs<T>::kSize & 1) == 0) x[i] = -kInfinity;
    }
  }

  __device__ __forceinline__ float at(int token) const {
    if (token >= length) return -kInfinity;
    const float score = gpu::to_float(data[token]);
    return allowed == nullptr || (allowed[token >> 3] >> (token & 7) & 1) != 0 ? score : -kInfinity;
  }
};

// What one lane is looking at.
struct Step {
  int group;
  int token;  // Of its score 0.
  bool opens_group;
  bool live;  // A team that has run out of groups repeats another's work.

  // Whether this lane keeps its team's results.
  __device__ bool writes() const { return live && thread_id() % kTeamLanes == 0; }
};

// The groups at places `first` to `end`. kPlain also promises groups of one step, which makes the
// steps independent of each other.
template <bool kPlain, class Source, class GroupAt, class Visit, class Stop>
__device__ __forceinline__ void sweep_places(const Source& source, int first, int end,
                                             const GroupAt& group_at, const Visit& visit,
                                             const Stop& stop) {
  constexpr int kInFlight = Source::kStepsInFlight / (kPlain ? 1 : 2);
  const int span_bits = kPlain ? 0 : Groups(source.length).span_bits;
  const auto locate = [&](int step) {
    const int place = first + (step >> span_bits) * kTeams + thread_id() / kTeamLanes;
    const int part = step & ((1 << span_bits) - 1);
    const int group = group_at(min(place, end - 1));
    const int in_step = thread_id() % kTeamLanes * Packs<typename Source::Item>::kSize;
    return Step{group, ((group << span_bits) + part) * kStepTokens + in_step, part == 0,
                place < end};
  };
  const int steps = static_cast<int>(ceil_div<unsigned>(end - first, kTeams)) << span_bits;
#pragma unroll 1
  for (int base = 0; base < steps && !stop(); base += kInFlight) {
    typename Source::Fetched fetched[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      fetched[i] = source.template fetch<kPlain>(locate(base + i).token);
    }
    // Without a fence the compiler moves each load down to its step, and one is in flight, not all.
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i > 0 && base + i >= steps) break;
      const Step step = locate(base + i);
      LaneScores x;
      source.template decode<kPlain>(fetched[i], step.token, x);
      visit(step, x);
    }
  }
}

struct NeverStop {
  __device__ bool operator()() const { return false; }
};

// Calls visit(step, scores) with the whole block, on the groups group_at(0) to group_at(count - 1),
// which rise. A team sees the steps of a group in order. A warp leaves early if stop() says so.
template <class Source, class GroupAt, class Visit, class Stop = NeverStop>
__device__ __forceinline__ void sweep(const Source& source, int count, const GroupAt& group_at,
                                      const Visit& visit, const Stop& stop = {}) {
  int plain = 0;
  if (count > 0 && source.is_plain() && source.length <= kMaxGroups * kStepTokens) {
    plain = group_at(count - 1) < source.length / kStepTokens ? count : count - 1;
    sweep_places<true>(source, 0, plain, group_at, visit, stop);
  }
  sweep_places<false>(source, plain, count, group_at, visit, stop);
}

}  // namespace octavo::sampling::cuda
