// Prefill on Hopper: tiles of 128 query rows by 128 keys, so the tensor cores are the limit. One
// persistent block for each SM.
//
// Warps:     0 draws items and loads their queries, 1 loads keys, 2 loads values, 3 fills padding
//            rows (prefill_load.cuh); 4 to 11 multiply (prefill_math.cuh) and store
//            (prefill_store.cuh).
// Layout:    a tile is one or two panels of 128 rows by 64 channels, under the 128-byte swizzle.
// Invariant: keys past an item's end are never read. Their rows are zero and their scores masked.
//            Query rows past its end may hold anything, and are never stored.
#include <algorithm>
#include <numeric>

#include "attention/cuda/kernels.h"
#include "attention/cuda/padding.cuh"
#include "attention/sm90/prefill_load.cuh"
#include "attention/sm90/prefill_math.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/tensor_map.cuh"
#include "ptx/grid.cuh"

namespace octavo::attention::sm90 {
namespace {

constexpr int kThreads = 128 + 32 * kMathWarps;

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillArgs args) {
  // The three warpgroups start with 168 registers each, and may only trade them.
  constexpr int kLoadRegisters = Cfg::kLoader == KvLoader::kTma ? 40 : 56;
  constexpr int kMathRegisters = (3 * 168 - kLoadRegisters) / 2;
  extern __shared__ __align__(1024) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem<Cfg>*>(raw_smem);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    smem.q_ring.init(1);
    for (auto& ring : smem.kv_rings) ring.init(Cfg::kLoader == KvLoader::kTma ? 1 : 32);
    for (ptx::Barrier& barrier : smem.work_ready) barrier.init(1);
    smem.work_wanted.init(1);
    ptx::fence_async_proxy();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(args.q_map);
    if constexpr (Cfg::kLoader == KvLoader::kTma) {
      for (const CUtensorMap& map : args.kv_maps) ptx::prefetch_map(map);
    }
  }
  __syncthreads();
  if (args.first) {
    ptx::wait_for_prior_grid();
  } else {
    // The decode kernel has done the waiting, but this SM's L1 may still hold an older plan.
    __threadfence();
  }
  ptx::release_next_grid();

  if (warp < 4) {
    ptx::shrink_registers<kLoadRegisters>();
    if (warp == 0) {
      if (threadIdx.x == 0) schedule(args, smem);
    } else if (warp < 3) {
      load_side(args, smem, warp - 1);
    } else if (args.first) {
      cuda::fill_padding(args.run, *args.run.plan.header, blockIdx.x, gridDim.x);
    } else if (blockIdx.x == 0) {
      // Whoever waits for this kernel must find the decode kernel finished too.
      ptx::wait_for_prior_grid();
    }
  } else {
    ptx::grow_registers<kMathRegisters>();
    MathWarp<Cfg>(args.run, smem).run();
  }
}

CUtensorMap query_map(const RunParams& p) {
  const Geometry& g = p.geometry;
  return gpu::make_tensor_map(p.q.data, {{g.head_dim, 0, 64},
                                         {g.group, p.q.head_stride, g.pack},
                                         {p.kv.num_heads, p.q.head_stride * g.group, 1},
                                         {p.num_rows, p.q.row_stride, g.tile_tokens}});
}

// The keys of one TMA box, or 0 if TMA cannot load them. The swizzle repeats every 8 rows.
int box_keys_of(const RunParams& p) {
  for (const KvPlane& plane : {p.kv.k, p.kv.v}) {
    if (plane.token_stride == 0 || !gpu::is_map_stride(plane.token_stride)) return 0;
  }
  const int keys = std::gcd(p.geometry.page_size, kPrefillKeys);
  return keys >= 8 && p.kv.k.data != nullptr && p.kv.num_pages > 0 ? keys : 0;
}

template <class T, KvLoader kLoader>
void launch(const PrefillArgs& args, Stream stream) {
  const unsigned blocks = gpu::facts(gpu::current_device()).num_sms;
  const auto start = [&]<class Cfg>(Cfg) {
    static_assert(sizeof(Smem<Cfg>) <= 227 * 1024);
    gpu::launch<prefill_kernel<Cfg>>({blocks, kThreads, sizeof(Smem<Cfg>), stream}, args);
  };
  if (args.run.geometry.tile_dim == 64) return start(Config<T, 64, kLoader>{});
  start(Config<T, 128, kLoader>{});
}

}  // namespace

bool can_prefill(const RunParams& p) {
  return p.num_rows > 0 && gpu::is_map_stride(p.q.row_stride) &&
         gpu::is_map_stride(p.q.head_stride * p.geometry.group);
}

void launch_prefill(const RunParams& params, cuda::Turn turn) {
  PrefillArgs args{query_map(params), {}, params, box_keys_of(params), 0, turn.first};
  if (args.box_keys != 0) {
    args.num_boxes = kPrefillKeys / args.box_keys;
    for (const int side : {kKeys, kValues}) {
      const KvPlane& plane = plane_of(params, side);
      args.kv_maps[side] = gpu::make_row_map(plane.data, params.geometry.head_dim, args.box_keys,
                                             plane.token_stride);
    }
  }
  gpu::with_half_type(params.kv.dtype, [&]<class T>(T) {
    if (args.box_keys != 0) return launch<T, KvLoader::kTma>(args, turn.stream);
    launch<T, KvLoader::kGather>(args, turn.stream);
  });
}

}  // namespace octavo::attention::sm90
