// How the decode kernel loads.
#pragma once

#include "attention/cuda/decode/shared.cuh"
#include "attention/cuda/key_finder.cuh"
#include "octavo/limits.h"
#include "ptx/cp_async.cuh"
#include "ptx/cp_async_narrow.cuh"
#include "ptx/global.cuh"

namespace octavo::attention::cuda::decode {

inline constexpr int kSegmentWords = sizeof(Segment) / 4;

// A warp fetches a segment as one word in each lane.
__device__ __forceinline__ int fetch_word(const Segment* segment) {
  return reinterpret_cast<const int*>(segment)[threadIdx.x % kSegmentWords];
}

// A warp's place in the stream of steps that it loads. Every load that an address depends on is
// started a step early, or it would wait behind the copies in flight.
template <class Cfg>
class Loader {
 public:
  __device__ Loader(const RunParams& p, Smem<Cfg>& smem, const Mask& mask, int first_word)
      : p_(p), smem_(smem), mask_(mask), segment_(smem.loading[warp()]), next_word_(first_word) {
    enter_segment();
    finder_.fetch(p_, lane_key(), page_id_);
  }

  // Starts the copies of the next step, as one group.
  __device__ __forceinline__ void load_step(int stage) {
    if (!finished_) {
      if (key_ == keys_.begin) load_queries();
      const KeyPlace place = finder_.place(p_, lane_key(), page_id_);
      const char* k = place.row(p_.kv.k, k_head_);
      const char* v = place.row(p_.kv.v, v_head_);
      const bool has_keys = warp_key() < keys_.end;
      advance();
      if (has_keys) {
        auto& tiles = smem_.ring[warp()][stage].tiles;
        const uint32_t present = __ballot_sync(~0U, place.exists);
        copy_rows<typename Cfg::KTile>(tiles.k, k, present, p_.geometry.head_dim);
        copy_rows<typename Cfg::VTile>(tiles.v, v, present, p_.geometry.head_dim_v);
      }
    }
    ptx::commit_copies();
  }

 private:
  __device__ int warp_key() const { return key_ + crew<Cfg>() * Cfg::kKeys; }
  __device__ int lane_key() const { return warp_key() + threadIdx.x % Cfg::kKeys; }

  __device__ __forceinline__ void enter_segment() {
    static_assert(32 % kSegmentWords == 0);
    __syncwarp();
    if (threadIdx.x % 32 < kSegmentWords) {
      reinterpret_cast<int*>(&segment_)[threadIdx.x % 32] = next_word_;
    }
    __syncwarp();
    if (segment_.next >= 0) next_word_ = fetch_word(p_.plan.segments + segment_.next);
    keys_ = segment_keys(p_.geometry, mask_, segment_);
    if (!p_.keys_exist(segment_.request, segment_.request_index, keys_.end)) keys_ = {};
    key_ = keys_.begin;
    finder_ = {p_, segment_.request, segment_.request_index, keys_.end};
    const int kv_head = p_.geometry.pack_at(segment_.first_pack + member()).kv_head;
    k_head_ = p_.kv.k.row(0, 0, kv_head) + slice<Cfg>() * Cfg::kDim * Cfg::kCacheBytes;
    v_head_ = p_.kv.v.row(0, 0, kv_head) + slice<Cfg>() * Cfg::kDimV * Cfg::kCacheBytes;
  }

  __device__ __forceinline__ void advance() {
    key_ += num_crews<Cfg>() * Cfg::kKeys;
    if (key_ >= keys_.end) {
      finder_.report_bad_page(p_, segment_.request, segment_.request_index);
      finished_ = segment_.next < 0;
      if (finished_) return;
      enter_segment();
    }
    finder_.fetch(p_, lane_key(), page_id_);
  }

  // Hands the segment and its queries to the main loop.
  __device__ __forceinline__ void load_queries() {
    using QTile = typename Cfg::QTile;
    const Request& request = segment_.request;
    const TileRows rows{request.q_begin, p_.tokens_present(request),
                        p_.geometry.pack_at(segment_.first_pack + member())};
    // The last warp is the likeliest to have no keys.
    if (threadIdx.x == blockDim.x - 1) {
      Work work{{request, segment_.request_index, 0, rows, mask_, keys_},
                segment_.first_team,
                segment_.parts,
                segment_.next < 0};
      work.settle_options(p_);
      smem_.works[q_stage_] = work;
    }
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < kDecodeRows * QTile::kChunks; i += blockDim.x) {
      const int chunk = i % QTile::kChunks;
      const TileRows::Row row = rows.at(p_, i / QTile::kChunks);
      ptx::copy_async(ptx::smem_address(smem_.q[q_stage_]) + QTile::at(i / QTile::kChunks, chunk),
                      rows.address(p_.q, row) + 16 * chunk,
                      row.exists && 8 * chunk < p_.geometry.head_dim);
    }
    q_stage_ = next_stage<Cfg>(q_stage_);
  }

  template <class Layout>
  static __device__ __forceinline__ void copy_rows(char* tile, const char* own, uint32_t present,
                                                   uint32_t head_dim) {
    const int chunks = head_dim * Cfg::kCacheBytes / 16;
    const uint64_t policy = ptx::evict_first_policy();
    for_each_chunk<Cfg::kKeys, Layout, 16>(ptx::smem_address(tile),
                                           {own, present, chunks - slice<Cfg>() * Layout::kChunks},
                                           [&](uint32_t to, const char* from, bool valid) {
                                             if constexpr (Layout::kPitch < 128) {
                                               // The next head's block wants the other half. Half
                                               // lines measured a quarter slower.
                                               ptx::copy_async_with_line(to, from, valid);
                                             } else {
                                               ptx::copy_async(to, from, valid, policy);
                                             }
                                           });
  }

  const RunParams& p_;
  Smem<Cfg>& smem_;
  const Mask& mask_;
  Segment& segment_;
  int next_word_;
  KeyRange keys_;
  PageId page_id_;
  int key_ = 0;  // The first of the step.
  KeyFinder finder_;
  const char* k_head_;
  const char* v_head_;
  int q_stage_ = 0;
  bool finished_ = false;
};

// Reads past L1.
template <class Record>
__device__ __forceinline__ Record load_uncached(const Record* from) {
  using Word = std::conditional_t<sizeof(Record) % 16 == 0, int4, int>;
  Word words[sizeof(Record) / sizeof(Word)];
#pragma unroll
  for (size_t i = 0; i < sizeof(Record) / sizeof(Word); ++i) {
    words[i] = __ldcg(reinterpret_cast<const Word*>(from) + i);
  }
  Record record;
  memcpy(&record, words, sizeof(Record));
  return record;
}

// Asks L2 for the block's first keys while the kernel before this one still runs. That kernel may
// be rewriting the plan or the table, so nothing read here is trusted, reported or left in L1. In
// the one-call form it is the planner, and the plan found here is the previous layer's or garbage.
template <class Cfg>
__device__ __forceinline__ void warm_cache(const RunParams& p) {
  const Segment segment = load_uncached(p.plan.first_segments + team<Cfg>());
  const KeyRange keys =
      segment_keys(p.geometry, p.mask_in_force(load_uncached(p.plan.header)), segment);
  const uint32_t pack = segment.first_pack + member();
  if (segment.parts == 0 || !p.is_paged() || pack >= p.geometry.num_packs ||
      static_cast<uint32_t>(segment.request_index) >= p.table_rows ||
      segment.request.kv_begin < 0 ||
      static_cast<uint32_t>(keys.begin) > limits::kMaxSequenceLength) {
    return;
  }
  const int kv_head = p.geometry.pack_at(pack).kv_head;
  // A quarter of the keys, but 64 to 128 KB a block. Less leaves the memory idle until the copies
  // start, and more holds them up.
  constexpr int kLeast = 64 * 1024 / (Cfg::kTeams * Cfg::kSlices * Cfg::kStepBytes) * Cfg::kKeys;
  const int end = min(keys.end, keys.begin + clamp_to(keys.size() >> 2, kLeast, 2 * kLeast));
#pragma unroll 1
  for (int key = keys.begin + threadIdx.x; key < end; key += blockDim.x) {
    const int page = p.by_page_size.divide(key);
    if (int64_t{segment.request.kv_begin} + page >= p.page_table.size) return;
    const int32_t id = __ldcg(reinterpret_cast<const int32_t*>(
        p.first_page_id(segment.request, segment.request_index) + page * p.page_id_step));
    if (id < 0 || id >= p.kv.num_pages) return;
    const auto prefetch = [&](const KvPlane& plane, int head_dim, int tile_dim) {
      const char* row = plane.row(id, key - page * p.geometry.page_size, kv_head);
#pragma unroll
      for (int i = 0; i < tile_dim; i += 128 / Cfg::kCacheBytes) {
        if (i < head_dim) ptx::prefetch_l2(row + i * Cfg::kCacheBytes);
      }
    };
    prefetch(p.kv.k, p.geometry.head_dim, Cfg::kSlices * Cfg::kDim);
    prefetch(p.kv.v, p.geometry.head_dim_v, Cfg::kOutDim);
  }
}

}  // namespace octavo::attention::cuda::decode
