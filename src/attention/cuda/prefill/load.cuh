// How the portable prefill kernel finds its work and loads it.
#pragma once

#include "attention/cuda/key_finder.cuh"
#include "attention/cuda/prefill/shared.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/hints.cuh"

namespace octavo::attention::cuda::prefill {

// One thread calls it.
__device__ __forceinline__ void draw_work(const RunParams& p, Work& work) {
  PlanHeader* header = p.plan.header;
  const int index = atomicAdd(&header->next_item, 1);
  if (index >= header->num_items) {
    // Every block draws exactly one number too many, so this is the run's last draw.
    if (index == header->num_items + gridDim.x - 1) header->next_item = 0;
    work.splits = 0;
    return;
  }
  const Geometry& g = p.geometry;
  const Mask mask = p.mask_in_force(*header);
  const PrefillItem item = prefill_item(g, p.plan.entries, header->num_entries, index);
  const Request& request = item.request;
  const TileRows rows{request.q_begin + item.first_token,
                      clamp_to(p.tokens_present(request) - item.first_token, 0, g.tile_tokens),
                      g.pack_at(item.pack_index)};
  KeyRange keys = prefill_keys(g, mask, item);
  if (rows.tokens == 0 || keys.size() == 0 ||
      !p.keys_exist(request, item.request_index, keys.end)) {
    keys = {};
  }
  work = {{request, item.request_index, item.first_token, rows, mask, keys},
          item.split,
          item.splits,
          item.first_slot,
          -1};
  work.settle_options(p);
}

// The block shares a tile so that all of a thread's chunks have the same swizzle.
template <class Cfg>
struct Shares {
  static constexpr int kLanes = max_of(8, Cfg::kThreads / Cfg::kKeys);  // To a row.
  static constexpr int kRowsAtOnce = Cfg::kThreads / kLanes;

  // Opaque, or the main loop would hold the addresses that follow in registers that it lacks.
  uint32_t thread = ptx::opaque(threadIdx.x);
  __device__ __forceinline__ int row() const { return thread / kLanes; }
  __device__ __forceinline__ int chunk() const { return thread % kLanes; }

  // Copies this thread's chunks of `row() + rows_ahead`, or zeros if `from` is null.
  template <class Layout, int kChunkBytes>
  __device__ __forceinline__ void copy(char* tile, int rows_ahead, const char* from,
                                       int head_dim) const {
    const uint32_t to = ptx::smem_address(tile) + Layout::at(row(), chunk());
    const char* own = from + kChunkBytes * chunk();
#pragma unroll
    for (int j = 0; j < Layout::kChunks; j += kLanes) {
      const bool valid = from != nullptr && 8 * (chunk() + j) < head_dim;
      if constexpr (kChunkBytes == 16) {
        ptx::copy_async(Layout::beyond(to, rows_ahead, j), own + 16 * j, valid);
      } else {
        ptx::copy_async_8(Layout::beyond(to, rows_ahead, j), own + 8 * j, valid);
      }
    }
  }
};

template <class Cfg>
__device__ __forceinline__ void load_queries(const RunParams& p, Smem<Cfg>& smem,
                                             const Work& work) {
  using Share = Shares<Cfg>;
  const Share share;
#pragma unroll 1
  for (int i = 0; i < Cfg::kRows; i += Share::kRowsAtOnce) {
    const TileRows::Row row = work.rows.at(p, share.row() + i);
    share.template copy<typename Cfg::KTile, 16>(
        smem.q, i, row.exists ? work.rows.address(p.q, row) : nullptr, p.geometry.head_dim);
  }
  if (p.general_logits && threadIdx.x < Cfg::kRows) {
    smem.mask_rows[threadIdx.x] = work.mask_row(p, threadIdx.x);
  }
}

// One thread finds each row of keys and of values, from a page id fetched a tile earlier, and
// leaves its address in shared memory. An FP8 chunk lands in the first half of its place, and the
// thread that copied it widens it there.
template <class Cfg>
class Loader {
 public:
  __device__ Loader(const KernelArgs& args, Smem<Cfg>& smem, Work& work, int first_key)
      : args_(args), p_(args.run), smem_(smem), work_(work) {
    finder().fetch(p_, own_key(first_key), page_id_);
  }

  // For each tile in turn. A block-wide barrier must come before its copies start.
  __device__ __forceinline__ void find_rows(int tile_key) {
    const uint32_t thread = Share().thread;
    if (thread >= 2 * Cfg::kKeys) return;
    const bool of_keys = thread < Cfg::kKeys;
    const KvPlane& plane = of_keys ? p_.kv.k : p_.kv.v;
    const int key = own_key(tile_key);
    const KeyPlace place = finder().place(p_, key, page_id_);
    if (key < work_.keys.end && !place.exists) atomicMax(&work_.bad_key, key);
    (of_keys ? smem_.key_rows : value_rows(tile_key))[thread % Cfg::kKeys] =
        place.exists ? place.row(plane, plane.row(0, 0, work_.rows.pack.kv_head)) : nullptr;
    finder().fetch(p_, tile_key + Cfg::kKeys + thread % Cfg::kKeys, page_id_);
  }

  __device__ __forceinline__ void start_keys() const {
    start<typename Cfg::KTile>(smem_.k, smem_.key_rows, p_.geometry.head_dim);
  }
  __device__ __forceinline__ void start_values(int tile_key) const {
    start<typename Cfg::VTile>(smem_.v, value_rows(tile_key), p_.geometry.head_dim_v);
  }

  // These are block-wide barriers.
  __device__ __forceinline__ void finish_keys() const { finish<typename Cfg::KTile>(smem_.k); }
  __device__ __forceinline__ void finish_values() const { finish<typename Cfg::VTile>(smem_.v); }

  __device__ __forceinline__ void report_bad_page() const {
    if (threadIdx.x == 0 && work_.bad_key >= 0) {
      p_.place_of(work_.request, work_.request_index, work_.bad_key);
    }
  }

 private:
  using Share = Shares<Cfg>;

  // Made afresh, since the main loop has no registers to keep it in.
  __device__ __forceinline__ KeyFinder finder() const {
    return {p_, work_.request, work_.request_index, work_.keys.end};
  }

  // A key before the item's first is as absent as one past its last.
  __device__ __forceinline__ int own_key(int tile_key) const {
    const int key = tile_key + Share().thread % Cfg::kKeys;
    return key < work_.keys.begin ? work_.keys.end : key;
  }

  __device__ __forceinline__ const char** value_rows(uint32_t tile_key) const {
    return smem_.value_rows[tile_key / Cfg::kKeys % 2];
  }

  template <class Layout>
  __device__ __forceinline__ void start(char* tile, const char* const* rows, int head_dim) const {
    const Share share;
    const char* own[Cfg::kKeys / Share::kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < Cfg::kKeys; i += Share::kRowsAtOnce) {
      own[i / Share::kRowsAtOnce] = rows[share.row() + i];
    }
    const auto copy_all = [&]<int kChunkBytes>() {
#pragma unroll
      for (int i = 0; i < Cfg::kKeys; i += Share::kRowsAtOnce) {
        share.template copy<Layout, kChunkBytes>(tile, i, own[i / Share::kRowsAtOnce], head_dim);
      }
    };
    if (p_.has_fp8_cache()) {
      copy_all.template operator()<8>();
    } else {
      copy_all.template operator()<16>();
    }
    ptx::commit_copies();
  }

  template <class Layout>
  __device__ __forceinline__ void finish(char* tile) const {
    ptx::wait_for_copies<0>();
    if (p_.has_fp8_cache()) {
      const Share share;
#pragma unroll 1
      for (int row = share.row(); row < Cfg::kKeys; row += Share::kRowsAtOnce) {
#pragma unroll
        for (int j = 0; j < Layout::kChunks; j += Share::kLanes) {
          char* chunk = tile + Layout::at(row, share.chunk()) + 16 * j;
          const uint2 codes = *reinterpret_cast<const uint2*>(chunk);
          *reinterpret_cast<uint4*>(chunk) = args_.widener.eight<typename Cfg::T>(codes.x, codes.y);
        }
      }
    }
    __syncthreads();
  }

  const KernelArgs& args_;
  const RunParams& p_;
  Smem<Cfg>& smem_;
  Work& work_;
  PageId page_id_;
};

}  // namespace octavo::attention::cuda::prefill
