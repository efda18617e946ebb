// How a block of the MLA kernel for few query vectors finds its segments.
//
// That takes about 3 us, so it does not wait for the prior kernel. The value warps schedule from
// the lengths that they find, which that kernel may still be writing. Meanwhile the score warps ask
// L2 for likely keys, wait, and read the lengths again. Only if any has changed is the work redone.
#pragma once

#include "mla/sm90/few/shared.cuh"
#include "ptx/global.cuh"
#include "ptx/grid.cuh"

namespace octavo::mla::few {

// The requests as first read lie in the ring.
inline constexpr int kMostKept = 4096;

// A plan that is being written may hold anything. What passes this test is safe to schedule.
__device__ __forceinline__ Request plausible(const RunParams& p, const Request& request) {
  const bool passes = (request.q_begin | request.q_len | request.kv_begin | request.kv_len) >= 0 &&
                      request.q_len <= p.num_rows - request.q_begin &&
                      request.kv_len <= limits::kMaxSequenceLength;
  return passes ? request : Request{};
}

// A warpgroup calls use(i, request i) for each i below `count`.
template <class Use>
__device__ __forceinline__ void read_requests(const RunParams& p, int count, const Use& use) {
  constexpr int kAtOnce = 4;
  const bool in_bulk = p.plan != nullptr && count > kGroupThreads;
  const int own = threadIdx.x % kGroupThreads;
#pragma unroll 1
  for (int i = own; !in_bulk && i < count; i += kGroupThreads) use(i, p.request(i, Unreported{}));
#pragma unroll 1
  for (int first = own; in_bulk && first < count; first += kAtOnce * kGroupThreads) {
    Request requests[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      requests[i] =
          reinterpret_cast<const Request*>(p.plan + 1)[min(first + i * kGroupThreads, count - 1)];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kGroupThreads < count) use(first + i * kGroupThreads, requests[i]);
    }
  }
}

// Asks L2 for the queries and keys at which this block would start if all requests were alike.
// Where they are not, some other block needs them. Each of 128 threads takes a key.
template <class Cfg>
__device__ __forceinline__ void prefetch_likely_start(const Args& args, int thread) {
  const RunParams& p = args.run;
  const Guess& guess = args.guess;
  const int group = guess.parts.divide(blockIdx.x);
  const int index = group * guess.requests_each;
  if (index >= guess.requests) return;
  const Request request = plausible(p, p.request(index, Unreported{}));
  const int part = blockIdx.x - group * guess.parts.value();
  const int block = guess.parts.divide(part * blocks_in(request.kv_len) + guess.parts.value() / 2);
  const int key = block * kBlockKeys + thread;
  const auto prefetch_row = [](const char* latent, int bytes, const char* rotary, bool has_rotary) {
    ptx::prefetch_range_l2(latent, bytes);
    if (has_rotary) ptx::prefetch_l2(rotary);
  };
  if (key < request.kv_len && p.keys_exist(request, index, Unreported{})) {
    const Segment segment{.first_entry = p.first_entry(request, index)};
    const auto [page, token] = p.place_of(segment.entry(p, key), key, 0, Unreported{});
    if (page >= 0) {
      prefetch_row(row_of(p.cache.latent, page, token), Cfg::kLatentBytes,
                   row_of(p.cache.rotary, page, token), p.cache.rotary.data != nullptr);
    }
  }
  if (thread < min(request.q_len * p.num_heads.value(), p.workers.tile_rows)) {
    const auto [token, head] = p.vector_at(request.q_begin * p.num_heads.value() + thread);
    prefetch_row(p.q_latent.at(token, head), 2 * kLatent, p.q_rotary.at(token, head),
                 p.q_rotary.data != nullptr);
  }
}

// The value warps call this: Walk::start on requests that they keep, and then the first segment.
template <class Cfg>
__device__ __forceinline__ void schedule_early(const Args& args, Smem<Cfg>& smem) {
  static_assert(kMostKept * sizeof(Request) <= sizeof(smem.ring));
  const RunParams& p = args.run;
  auto* kept = reinterpret_cast<Request*>(smem.ring);
  const PlanHeader seen{p.num_requests(), p.is_causal() ? 1 : 0};
  const uint32_t count = min(args.guess.requests, kMostKept);
  read_requests(p, count, [&](int i, const Request& request) { kept[i] = plausible(p, request); });
  if (threadIdx.x == 0) {
    smem.kept_batch = {seen.num_requests <= count ? seen.num_requests : 0, seen.causal};
    smem.segments[0] = {};
    smem.has_first_segment = true;
  }
  ptx::named_arrive(kMathBarrier, 2 * kGroupThreads);
  sync_values();
  const PlanHeader batch = smem.kept_batch;
  const auto read = [&](int i) { return kept[i]; };
  const Census all = smem.walk.template place<kGroupWarps>(
      p, batch, read, smem.warp_sums, [] { sync_values(); },
      [&](Cursor& cursor) {
        Segment segment;
        if (cursor.next(p, batch, blockIdx.x, segment, read)) smem.segments[0] = segment;
      });
  if (threadIdx.x == 0) smem.all = all;
}

// The score warps call this. True in some thread if the value warps have scheduled another batch.
template <class Cfg>
__device__ __forceinline__ bool has_changed(const Args& args, Smem<Cfg>& smem) {
  const RunParams& p = args.run;
  const auto* kept = reinterpret_cast<const Request*>(smem.ring);
  ptx::named_sync(kMathBarrier, 2 * kGroupThreads);
  ptx::fence_acquire();  // L1 may hold what was read too early.
  const PlanHeader batch{p.num_requests(), p.is_causal() ? 1 : 0};
  int differences = p.global_lens.present ? 1 : 0;  // Those are not kept.
  read_requests(p, smem.kept_batch.num_requests, [&](int i, const Request& request) {
    const Request old = kept[i];
    differences |= (old.q_begin ^ request.q_begin) | (old.q_len ^ request.q_len) |
                   (old.kv_begin ^ request.kv_begin) | (old.kv_len ^ request.kv_len);
  });
  return differences != 0 || batch.num_requests != smem.kept_batch.num_requests ||
         batch.causal != smem.kept_batch.causal;
}

// All threads call this. It includes the wait for the prior kernel.
template <class Cfg>
__device__ __forceinline__ void find_start(const Args& args, Smem<Cfg>& smem, Role role) {
  const RunParams& p = args.run;
  if (role == Role::kValues) schedule_early(args, smem);
  if (role == Role::kScores) prefetch_likely_start<Cfg>(args, threadIdx.x % kGroupThreads);
  __syncwarp();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (__syncthreads_or(role == Role::kScores && has_changed(args, smem)) == 0) [[likely]] {
    return;
  }
  if (role == Role::kValues) {
    ptx::fence_acquire();
    const Census all =
        smem.walk.template place<kGroupWarps>(p, smem.warp_sums, [] { sync_values(); });
    if (threadIdx.x == 0) {
      smem.all = all;
      smem.has_first_segment = false;
    }
  }
  __syncthreads();
}

}  // namespace octavo::mla::few
