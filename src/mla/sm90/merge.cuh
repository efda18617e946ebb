// Merges split tiles at the end of the Hopper MLA kernel. Each of a tile's n blocks takes one n-th
// of it from all n partial results. That is one result's worth whatever n is, so it fits the ring
// and is fetched all at once.
#pragma once

#include "mla/sm90/meeting.cuh"
#include "mla/sm90/store.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/fragment.cuh"
#include "ptx/math.cuh"
#include "ptx/shared.cuh"

namespace octavo::mla::sm90 {

// All threads of the block call `run`.
template <class T>
class SliceMerge {
 public:
  __device__ SliceMerge(const RunParams& p, Smem& smem, const Share& share, int slice)
      : p_(p), smem_(smem), share_(share) {
    const uint32_t patches = ceil_div(share.tile.rows, kPatchRows) * kBandPatches;
    begin_ = patches * slice / share.parts;
    count_ = patches * (slice + 1) / share.parts - begin_;
  }

  __device__ __forceinline__ void run() {
    if (count_ == 0) return;
    fetch();
    ptx::wait_for_copies<1>();
    __syncthreads();
    weigh();
    ptx::wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = threadIdx.x / 32; i < count_; i += kThreads / 32) add_up(i);
  }

 private:
  // [parts, kTileRows]: the LSEs, and then the weights.
  __device__ float* weights() const { return reinterpret_cast<float*>(smem_.keys); }
  // [parts, count_, 32]
  __device__ float4* patches() const {
    return reinterpret_cast<float4*>(weights() + share_.parts * kTileRows);
  }
  __device__ bool touches(uint32_t row) const {
    const uint32_t first = row / kPatchRows * kBandPatches;
    return first < begin_ + count_ && first + kBandPatches > begin_;
  }

  __device__ __forceinline__ void fetch() const {
    const auto partial = [&](int part) {
      return partial_of(p_.workers, slot_of(p_.workers, blockIdx.x, share_, part));
    };
#pragma unroll 1
    for (uint32_t i = 4 * threadIdx.x; i < share_.parts * kTileRows; i += 4 * kThreads) {
      ptx::copy_async(ptx::smem_address(weights() + i),
                      partial(i / kTileRows) + kTileRows * kLatent + i % kTileRows,
                      touches(i % kTileRows));
    }
    ptx::commit_copies();
    const uint32_t inverse = ceil_div(1U << 20, count_);  // Exact for such small numbers.
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < 32 * count_ * share_.parts; i += kThreads) {
      const uint32_t part = i / 32 * inverse >> 20;
      const uint32_t quad = 32 * begin_ + i - 32 * count_ * part;
      ptx::copy_async(ptx::smem_address(patches() + i), partial(part) + 4 * quad, true);
    }
    ptx::commit_copies();
  }

  // Four lanes take each row.
  __device__ __forceinline__ void weigh() const {
    const uint32_t row = threadIdx.x / 4;
    if (!touches(row)) return;
    float* const first = weights() + threadIdx.x % 4 * kTileRows + row;
    float* const end = weights() + share_.parts * kTileRows;
    float top = -kInfinity;
#pragma unroll 2
    for (const float* lse = first; lse < end; lse += 4 * kTileRows) top = fmaxf(top, *lse);
    top = ptx::row_max(top);
    float sum = 0;
#pragma unroll 2
    for (float* lse = first; lse < end; lse += 4 * kTileRows) {
      *lse = ptx::exp2(*lse - ptx::finite_or_zero(top));
      sum += *lse;
    }
    sum = ptx::row_sum(sum);
    if (threadIdx.x % 4 != 0) return;
    smem_.factors[row] = ptx::inverse_or_zero(sum) * p_.out_scale.load();
    if (row / kPatchRows * kBandPatches >= begin_) {
      store_lse(p_, {share_.tile, 0, 1}, row, top + __log2f(sum));
    }
  }

  __device__ __forceinline__ void add_up(uint32_t index) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t patch = begin_ + index;
    const int row = patch / kBandPatches * kPatchRows + lane / 4;
    const float2* values = reinterpret_cast<const float2*>(patches() + 32 * index) + lane;
    float total[4] = {};
#pragma unroll 4
    for (int part = 0; part < share_.parts; ++part, values += 64 * count_) {
      const float weight = weights()[part * kTileRows + row];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 pair = values[32 * half];
        total[2 * half] += weight * pair.x;
        total[2 * half + 1] += weight * pair.y;
      }
    }
    for (float& value : total) value *= smem_.factors[row];
    uint32_t pairs[2];
    ptx::narrow<T>(total, pairs);
    // Even lanes store four neighbours among the first 8 channels, and odd ones among the last.
    const bool odd = lane % 2 != 0;
    const uint32_t other = __shfl_xor_sync(~0U, odd ? pairs[0] : pairs[1], 1);
    if (row >= share_.tile.rows) return;
    const auto [token, head] = p_.vector_at(share_.tile.first_vector + row);
    auto* out = reinterpret_cast<uint2*>(p_.out.at(token, head)) + patch % kBandPatches * 4;
    out[lane % 2 * 2 + lane % 4 / 2] = odd ? uint2{other, pairs[1]} : uint2{pairs[0], other};
  }

  const RunParams& p_;
  Smem& smem_;
  const Share& share_;
  uint32_t begin_;  // In patches.
  uint32_t count_;
};

// All threads call this after their last segment. One of the score warps, which end first, does the
// waiting.
template <class T>
__device__ __forceinline__ void merge_shares(const RunParams& p, Smem& smem) {
  if (blockIdx.x >= p.workers.split_teams * p.workers.team_size) return;
  const bool leads = threadIdx.x == kValueThreads;
  struct Task {
    Share share;
    int slice;
  };
  auto& posted = *reinterpret_cast<Task*>(smem.q_strip);
  Share shares[2] = {};
  if (leads) {
    for (int i = 0; i < 2; ++i) shares[i] = p.workers.shares[2 * blockIdx.x + i];
  }
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const Share own = i == 0 ? shares[0] : shares[1];
    Meeting meeting(p.workers, own);
    if (own.parts != 0) meeting.wait([&] { return smem.all_stored.has_ended(0); });
    for (;;) {
      __syncthreads();
      if (leads) posted = {own, meeting.next_slice(own.part)};
      __syncthreads();
      const Task task = posted;
      if (task.slice >= task.share.parts) break;
      SliceMerge<T>(p, smem, task.share, task.slice).run();
    }
    if (own.parts != 0) meeting.finish();
  }
}

}  // namespace octavo::mla::sm90
