// How the decode kernel loads.
#pragma once

#include "attention/cuda/decode/shared.cuh"
#include "attention/cuda/key_finder.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"

namespace octavo::attention::cuda::decode {

inline constexpr int kSegmentWords = sizeof(Segment) / 4;

// A warp's place in the stream of steps that it loads. Every load that an address depends on is
// started a step early, or it would wait behind the copies in flight. A warp fetches a segment as
// one word in each lane.
template <class Cfg>
class Loader {
 public:
  __device__ Loader(const RunParams& p, const Member<Cfg>& member)
      : p_(p), member_(member), own_(member.own_smem().loading), segment_(own_.segment) {}

  // Takes up the first segment. Later ones lie in `segments`.
  __device__ __forceinline__ void start(int word, const Mask& mask, const Segment* segments) {
    if (lane() == 0) {
      own_.mask = mask;
      own_.segments = segments;
    }
    enter_segment(word);
    fetch_page_id();
  }

  // Starts the copies of the next step, as one group.
  __device__ __forceinline__ void load_step(int stage) {
    if (!finished_) {
      if (key_ == keys_.begin) load_queries();
      const KeyPlace place = finder_.place(p_, lane_key(), page_id_);
      const char* k = place.exists ? place.row(p_.kv.k, k_head_) : no_row();
      const char* v = place.exists ? place.row(p_.kv.v, v_head_) : no_row();
      const bool has_keys = warp_key() < keys_.end;
      advance();
      if (has_keys) {
        auto& tiles = member_.own_smem().ring[stage].tiles;
        copy_rows<typename Cfg::KTile>(tiles.k, k, p_.geometry.head_dim);
        copy_rows<typename Cfg::VTile>(tiles.v, v, p_.geometry.head_dim_v);
      }
    }
    ptx::commit_copies();
  }

 private:
  // A copy takes kRowsAtOnce rows, with kRowLanes lanes to each. Lane i of these finds the key that
  // they copy in round i.
  static constexpr int kRowLanes = std::gcd(std::gcd(Cfg::KTile::kChunks, Cfg::VTile::kChunks), 8);
  static constexpr int kRowsAtOnce = 32 / kRowLanes;
  static constexpr int kRounds = Cfg::kKeys / kRowsAtOnce;

  __device__ int step_keys() const { return member_.crews() * Cfg::kKeys; }
  __device__ int warp_key() const { return key_ + member_.crew() * Cfg::kKeys; }
  __device__ int lane_key() const {
    return warp_key() + lane() % kRounds * kRowsAtOnce + lane() / kRowLanes;
  }

  __device__ __forceinline__ void fetch_page_id() { finder_.fetch(p_, lane_key(), page_id_); }

  __device__ __forceinline__ void enter_segment(int word) {
    __syncwarp();
    if (lane() < kSegmentWords) reinterpret_cast<int*>(&segment_)[lane()] = word;
    __syncwarp();
    if (segment_.next >= 0) {
      next_word_ =
          reinterpret_cast<const int*>(own_.segments + segment_.next)[lane() % kSegmentWords];
    }
    keys_ = segment_keys(p_.geometry, own_.mask, segment_);
    const bool exist = p_.keys_exist(segment_.request, segment_.request_index, keys_.end, Doubts{});
    if (lane() == 0) own_.missing_keys = exist ? 0 : keys_.end;
    if (!exist) keys_ = {};
    keys_ = {uniform(keys_.begin), uniform(keys_.end)};
    key_ = keys_.begin;
    finder_ = {p_, segment_.request, segment_.request_index, keys_.end};
    const int kv_head = p_.geometry.pack_at(segment_.first_pack + member_.rank()).kv_head;
    k_head_ = p_.kv.k.row(0, 0, kv_head) + member_.slice() * Cfg::kDim * Cfg::kCacheBytes;
    v_head_ = p_.kv.v.row(0, 0, kv_head) + member_.slice() * Cfg::kDimV * Cfg::kCacheBytes;
  }

  __device__ __forceinline__ void advance() {
    key_ += step_keys();
    if (key_ >= keys_.end) {
      const int missing_keys = lane() == 0 ? own_.missing_keys : 0;
      if (__any_sync(~0U, missing_keys != 0 || finder_.has_bad_page())) [[unlikely]] {
        p_.keys_exist(segment_.request, segment_.request_index, missing_keys);
        finder_.report_bad_page(p_, segment_.request, segment_.request_index);
      }
      finished_ = uniform(segment_.next) < 0;
      if (finished_) return;
      enter_segment(next_word_);
    }
    fetch_page_id();
  }

  // Hands the segment and its queries to the main loop.
  __device__ __forceinline__ void load_queries() {
    using QTile = typename Cfg::QTile;
    const Request& request = segment_.request;
    const TileRows rows{request.q_begin, p_.tokens_present(request),
                        p_.geometry.pack_at(segment_.first_pack + member_.rank())};
    const int num_rows = rows.tokens * p_.geometry.pack;
    // The last warp is the likeliest to have no keys, and no queries to copy.
    if (member_.is_last_warp() && lane() == 0) {
      Work& work = member_.smem().works[q_stage_];
      work = {
          {request, segment_.request_index, 0, rows, own_.mask, keys_, keys_, {}, p_.scale_log2},
          segment_.first_team,
          segment_.parts,
          num_rows,
          segment_.next < 0};
      if (p_.general_logits || p_.has_head_values || request.q_len != 1) work.settle_options(p_);
    }
    const uint32_t chunks = min(num_rows + 1, kDecodeRows) * QTile::kChunks;
#pragma unroll 1
    for (uint32_t i = member_.thread(); i < chunks; i += member_.threads()) {
      const int chunk = i % QTile::kChunks;
      const TileRows::Row row = rows.at(p_, i / QTile::kChunks);
      ptx::copy_async(
          ptx::smem_address(member_.smem().q[q_stage_]) + QTile::at(i / QTile::kChunks, chunk),
          rows.address(p_.q, row) + 16 * chunk, row.exists && 8 * chunk < p_.geometry.head_dim);
    }
    __syncwarp();
    q_stage_ = next_stage<Cfg>(q_stage_);
  }

  // No address is negative.
  static __device__ const char* no_row() { return reinterpret_cast<const char*>(INT64_MIN); }

  // `own` is the row of lane_key.
  template <class Layout>
  __device__ __forceinline__ void copy_rows(char* tile, const char* own, uint32_t head_dim) const {
    const int first_row = lane() / kRowLanes;
    const int first_chunk = lane() % kRowLanes;
    const int chunks = head_dim * Cfg::kCacheBytes / 16 - member_.slice() * Layout::kChunks;
    const uint32_t first = ptx::smem_address(tile) + Layout::at(first_row, first_chunk);
    const uint64_t policy = ptx::evict_first_policy();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int64_t row = __shfl_sync(~0U, reinterpret_cast<int64_t>(own), round, kRowLanes);
#pragma unroll
      for (int j = 0; j < Layout::kChunks; j += kRowLanes) {
        const uint32_t to = Layout::beyond(first, round * kRowsAtOnce, j);
        const char* from = reinterpret_cast<const char*>(row) + 16 * first_chunk + 16 * j;
        const bool valid = row >= 0 && first_chunk + j < chunks;
        if constexpr (Layout::kPitch < 128) {
          // The next head's member wants the other half. Half lines measured a quarter slower.
          ptx::copy_async_with_line(to, from, valid);
        } else {
          ptx::copy_async(to, from, valid, policy);
        }
      }
    }
  }

  const RunParams& p_;
  const Member<Cfg>& member_;
  Loading& own_;
  Segment& segment_;
  int next_word_ = 0;
  KeyRange keys_;
  PageId page_id_;
  int key_ = 0;  // The first of the step.
  KeyFinder finder_{p_, {}, 0, 0};
  const char* k_head_;
  const char* v_head_;
  int q_stage_ = 0;
  bool finished_ = false;
};

}  // namespace octavo::attention::cuda::decode
