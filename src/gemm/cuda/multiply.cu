// Any product on any GPU from sm_80, with mma.sync and cp.async.
// Tile:     64 rows of one group by 128 columns; a gated product has two halves of B for them. Each
//           of 8 warps takes 16 columns of all rows.
// Pipeline: a step is 128 bytes of k, swizzled. All threads load it: by cp.async if the operand is
//           made of aligned 16 bytes, and otherwise element by element.
// FP8:      widened to float16. Every warp needs all of A, so A passes through registers a step
//           ahead and is widened once; B is widened as it is read. A step is one block of scales,
//           so its sums start from zero and are scaled into the totals.
#include "core/cuda/launch.cuh"
#include "core/gpu.h"
#include "gemm/backends.h"
#include "gemm/cuda/load.cuh"
#include "gemm/cuda/store.cuh"
#include "ptx/mma.cuh"

namespace octavo::gemm {
namespace portable {
namespace {

// What a lane passes to load_matrices for 16 rows of 32 bytes.
__device__ __forceinline__ uint32_t fragment_address(const void* panel, int first_row, int slice) {
  const int lane = threadIdx.x % kLanes;
  return ptx::smem_address(panel) +
         ptx::swizzled<kStageBytes>(first_row + lane % 16, 2 * slice + lane / 16);
}

// Adds one step to the first kTiles row tiles.
template <class Cfg, int kTiles>
__device__ __forceinline__ void add_step(const Params& /*p*/, const typename Smem<Cfg>::PlainA& a,
                                         const typename Smem<Cfg>::B& b, Sums<Cfg>& sums) {
  const int first_column = threadIdx.x / kLanes * 16;
#pragma unroll 2
  for (int slice = 0; slice < kChunks / 2; ++slice) {
    uint32_t right[Cfg::kHalves][4];
#pragma unroll
    for (int half = 0; half < Cfg::kHalves; ++half) {
      ptx::load_matrices(right[half], fragment_address(b[half], first_column, slice));
    }
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      uint32_t left[4];
      ptx::load_matrices(left, fragment_address(a.panel, m * 16, slice));
#pragma unroll
      for (int half = 0; half < Cfg::kHalves; ++half) {
        ptx::mma<typename Cfg::T>(sums[half][m][0], left, right[half][0], right[half][2]);
        ptx::mma<typename Cfg::T>(sums[half][m][1], left, right[half][1], right[half][3]);
      }
    }
  }
}

// The odd bytes of 32 form one mma's k, and the even bytes another's: A and B agree on that order.
template <class Cfg, int kTiles>
__device__ __forceinline__ void add_step(const Params& p, const typename Smem<Cfg>::WidenedA& a,
                                         const typename Smem<Cfg>::B& b, Sums<Cfg>& sums) {
  const int lane = threadIdx.x % kLanes;
  const int first_column = threadIdx.x / kLanes * 16;
  const bool e4m3 = p.b.dtype == DType::kFloat8E4M3;
  Sums<Cfg> block = {};
#pragma unroll 1
  for (int slice = 0; slice < kChunks / 2; ++slice) {
    uint32_t bytes[Cfg::kHalves][4];
#pragma unroll
    for (int half = 0; half < Cfg::kHalves; ++half) {
      ptx::load_matrices(bytes[half], fragment_address(b[half], first_column, slice));
    }
#pragma unroll
    for (int even = 0; even < 2; ++even) {
      uint32_t right[Cfg::kHalves][4];
#pragma unroll
      for (int i = 0; i < 4 * Cfg::kHalves; ++i) {
        right[i / 4][i % 4] = widen_odd_bytes(bytes[i / 4][i % 4] << 8 * even, e4m3);
      }
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        uint32_t left[4];
        ptx::load_matrices(left, fragment_address(a.panels[even], m * 16, slice));
#pragma unroll
        for (int half = 0; half < Cfg::kHalves; ++half) {
          ptx::mma<__half>(block[half][m][0], left, right[half][0], right[half][2]);
          ptx::mma<__half>(block[half][m][1], left, right[half][1], right[half][3]);
        }
      }
    }
  }
#pragma unroll
  for (int half = 0; half < Cfg::kHalves; ++half) {
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float a_scale = a.a_scales[m * 16 + lane / 4 + i % 4 / 2 * 8];
        const float b_scale = a.b_scales[half][first_column + i / 4 * 8 + lane % 4 * 2 + i % 2];
        sums[half][m][i / 4][i % 4] += block[half][m][i / 4][i % 4] * (a_scale * b_scale);
      }
    }
  }
}

template <class Cfg>
__device__ __forceinline__ void add_up_tile(const Tiling& tiling, const Group& tile,
                                            int first_column, typename Smem<Cfg>::Operands& smem,
                                            Sums<Cfg>& sums) {
  const Params& p = tiling.params;
  Loader<Cfg> loader(tiling, tile, first_column);
  const int steps = ceil_div(p.k, Cfg::kDepth);
  const bool few_rows = tile.end - tile.begin <= 16;
#pragma unroll 1
  for (int step = 1 - Cfg::kStages; step < steps; ++step) {
    if (step >= 0) {
      if constexpr (Cfg::kFloat8) loader.widen_a(smem.a[step % 2]);
      ptx::wait_for_copies<Cfg::kStages - 2>();
      __syncthreads();
    }
    const int ahead = step + Cfg::kStages - 1;
    if (ahead < steps) {
      loader.copy_b(smem.b[ahead % Cfg::kStages], ahead);
      if constexpr (!Cfg::kFloat8) loader.copy_a(smem.a[ahead % Cfg::kStages], ahead);
    }
    ptx::commit_copies();
    if constexpr (Cfg::kFloat8) {
      if (step + 1 >= 0 && step + 1 < steps) loader.fetch_a(step + 1);
    }
    if (step < 0) continue;
    const auto& a = smem.a[step % (Cfg::kFloat8 ? 2 : Cfg::kStages)];
    if (few_rows) {
      add_step<Cfg, 1>(p, a, smem.b[step % Cfg::kStages], sums);
    } else {
      add_step<Cfg, kRowTiles>(p, a, smem.b[step % Cfg::kStages], sums);
    }
  }
}

template <class Cfg>
__global__ void __launch_bounds__(kThreads, Cfg::kBlocksPerSm)
    multiply(const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(128) char memory[];
  auto& smem = *reinterpret_cast<Smem<Cfg>*>(memory);
  const Params& p = tiling.params;
  const int first_tile = tiling.column_tiles.divide(blockIdx.x);
  const int first_column = (blockIdx.x - first_tile * tiling.column_tiles.value()) * kColumns;
  gpu::wait_for_turn();
  if (blockIdx.x == 0) {
    for (int g = threadIdx.x; g < p.num_groups; g += kThreads) group_of(p, g, true);
  }
  // One turn, unless bad offsets make groups overlap.
  const int launched = tiling.column_tiles.divide(gridDim.x);
  for (int index = first_tile;; index += launched) {
    bool exists = false;
    const Group tile = find_tile(p, index, exists);
    if (!exists) return;
    if (tile.begin >= tile.end) continue;
    Sums<Cfg> sums = {};
    add_up_tile<Cfg>(tiling, tile, first_column, smem.operands, sums);
    store_tile<Cfg>(tiling, tile, first_column, sums, smem);
  }
}

template <class Cfg>
void launch_tiles(const Params& p, Stream stream) {
  static_assert(sizeof(Smem<Cfg>) <= gpu::kLeastSmemBytes);
  const auto aligned = [&](const Matrices& m) {
    return m.column_stride == sizeof(typename Cfg::T) &&
           gpu::all_aligned(16, m.data, m.batch_stride, m.row_stride, p.k * m.column_stride);
  };
  const int row_tiles = p.offsets.present ? p.rows / kRows + min_of(p.num_groups, p.rows)
                                          : ceil_div(p.rows, kRows) * p.num_groups;
  const Tiling tiling{p, Divisor(ceil_div(p.n, kColumns)), aligned(p.a), aligned(p.b),
                      gpu::all_aligned(8, p.out.data, p.out.batch_stride, p.out.row_stride)};
  gpu::launch<multiply<Cfg>>({.grid = dim3(row_tiles * tiling.column_tiles.value()),
                              .block = dim3(kThreads),
                              .smem_bytes = sizeof(Smem<Cfg>),
                              .stream = stream},
                             tiling);
}

}  // namespace
}  // namespace portable

void multiply_on_any_gpu(const Params& p, Stream stream) {
  const auto launch = [&]<class T>(T) {
    if (p.gated()) return portable::launch_tiles<portable::Config<T, 2>>(p, stream);
    portable::launch_tiles<portable::Config<T, 1>>(p, stream);
  };
  if (element_bytes(p.b.dtype) == 1) return launch(uint8_t{});
  gpu::with_half_type(p.b.dtype, launch);
}

}  // namespace octavo::gemm
