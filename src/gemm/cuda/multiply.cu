// Any product on any GPU from sm_80, with mma.sync and cp.async.
// Tile:     64 rows of one group by 128 columns; a gated product has two halves of B for them. Each
//           of 8 warps takes 16 columns of all rows, and skips rows that the group lacks.
// Pipeline: a stage is 128 bytes of k, swizzled. All threads fill it: 16 aligned bytes by cp.async,
//           anything else element by element.
// FP8:      widened to float16 in registers. A stage is one block of scales, so its sums start from
//           zero and are scaled into the totals.
// Epilogue: sums pass through shared memory, so that a warp finishes one whole row at a time.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "gemm/backends.h"
#include "gemm/epilogue.h"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace octavo::gemm {
namespace {

constexpr int kLanes = gpu::kWarpThreads;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kRows = 64;
constexpr int kRowTiles = kRows / 16;
constexpr int kColumns = kScaleBlock;
constexpr int kStageBytes = 128;  // Of a row.
constexpr int kChunks = kStageBytes / 16;
constexpr int kRowsPerPass = kThreads / kChunks;

// T is __half, __nv_bfloat16, or uint8_t for either FP8 type.
template <class Element, int kHalvesOfB>
struct Config {
  using T = Element;
  static constexpr int kHalves = kHalvesOfB;
  static constexpr bool kFloat8 = sizeof(T) == 1;
  static constexpr int kDepth = kStageBytes / sizeof(T);
  static constexpr int kStages = kHalves == 1 ? 4 : 2;
};

template <class Cfg>
struct alignas(128) Smem {
  struct Stage {
    char a[kRows][kStageBytes];
    char b[Cfg::kHalves][kColumns][kStageBytes];
  };
  struct Scales {
    float a[kRows];
    float b[Cfg::kHalves][kColumns];
  };
  union {
    Stage stages[Cfg::kStages];
    float sums[Cfg::kHalves][kRows][kColumns + 8];  // The padding keeps banks apart.
  };
  Scales scales[2];
};

struct Tiling {
  Params params;
  Divisor column_tiles;
  bool a_aligned;
  bool b_aligned;
};

// The rows of row tile `index`, counted over all groups; empty past the last. A warp calls it.
__device__ __forceinline__ Group find_tile(const Params& p, int index, bool& exists) {
  int g = -1;
  if (!p.offsets.present) {
    const int per_group = ceil_div(p.rows, kRows);
    if (index / per_group < p.num_groups) g = index / per_group;
    index %= per_group;
  }
  const int lane = threadIdx.x % kLanes;
  for (int first = 0; p.offsets.present && g < 0 && first < p.num_groups; first += kLanes) {
    const Group mine = first + lane < p.num_groups ? group_of(p, first + lane, false) : Group{};
    const int tiles = ceil_div(mine.end - mine.begin, kRows);
    int through = tiles;
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      const int earlier = __shfl_up_sync(~0U, through, step);
      if (lane >= step) through += earlier;
    }
    const int passed = __popc(__ballot_sync(~0U, through <= index));
    if (passed < kLanes) g = first + passed;
    index -= __reduce_add_sync(~0U, lane < passed ? tiles : 0);
  }
  exists = g >= 0;
  if (!exists) return {};
  Group tile = group_of(p, g, false);
  tile.begin += index * kRows;
  tile.end = min(tile.end, tile.begin + kRows);
  return tile;
}

__device__ __forceinline__ int source_row(const Params& p, int row) {
  return p.source_rows != nullptr ? p.source_rows[row] : row;
}

// Up to 16 bytes of elements that are `stride` bytes apart, then zeros.
template <class T>
__device__ __noinline__ uint4 gather_chunk(const char* from, int64_t stride, int count) {
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
  constexpr int kPerWord = 4 / sizeof(T);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i) {
    const uint32_t bits = i < count ? *reinterpret_cast<const Bits*>(from + i * stride) : 0;
    words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(T));
  }
  return {words[0], words[1], words[2], words[3]};
}

// One thread's share of the loads of a tile: a chunk of every 32nd row.
template <class Cfg>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Tiling& tiling, const Group& tile, int first_column)
      : tiling_(tiling), rows_(tile.end - tile.begin), columns_(tiling.params.n - first_column) {
    const Params& p = tiling.params;
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerPass; ++i) {
      const int row = min(tile.begin + a_row() + i * kRowsPerPass, tile.end - 1);
      a_[i] = p.a.at(tile.a_batch, source_row(p, row));
    }
    b_ = p.b.at(tile.weight, first_column + b_row());
  }

  __device__ __forceinline__ void load(typename Smem<Cfg>::Stage& stage, int step) const {
    const Params& p = tiling_.params;
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerPass; ++i) {
      const int row = a_row() + i * kRowsPerPass;
      if (row < rows_) {
        copy(stage.a, row, threadIdx.x % kChunks, step, a_[i], sizeof(T), tiling_.a_aligned);
      }
    }
    const int chunk = tiling_.b_aligned ? threadIdx.x % kChunks : threadIdx.x / kRowsPerPass;
#pragma unroll
    for (int half = 0; half < Cfg::kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < kColumns; i += kRowsPerPass) {
        if (b_row() + i >= columns_) break;
        copy(stage.b[half], b_row() + i, chunk, step,
             b_ + (first_row_of(p, half) + i) * p.b.row_stride, p.b.column_stride,
             tiling_.b_aligned);
      }
    }
  }

 private:
  using T = typename Cfg::T;

  __device__ __forceinline__ int a_row() const { return threadIdx.x / kChunks; }
  // Where B is read by elements, lanes take neighbouring rows, which suits a dense n.
  __device__ __forceinline__ int b_row() const {
    return tiling_.b_aligned ? threadIdx.x / kChunks : threadIdx.x % kRowsPerPass;
  }

  __device__ __forceinline__ void copy(char (*panel)[kStageBytes], int row, int chunk, int step,
                                       const char* source, int64_t stride, bool aligned) const {
    constexpr int kItems = 16 / sizeof(T);
    const int k = step * Cfg::kDepth + chunk * kItems;
    const int left = tiling_.params.k - k;
    char* to = panel[0] + ptx::swizzled<kStageBytes>(row, chunk);
    if (aligned && left >= kItems) {
      ptx::copy_async(ptx::smem_address(to), source + k * sizeof(T), true);
    } else {
      *reinterpret_cast<uint4*>(to) = gather_chunk<T>(source + k * stride, stride, left);
    }
  }

  const Tiling& tiling_;
  int rows_;
  int columns_;
  const char* a_[kRows / kRowsPerPass];
  const char* b_;
};

// Bytes 1 and 3 of a word as two halves. e4m3 comes out 256 times too small. Unlike
// gpu::Widener this keeps NaN, as the FP8 tensor cores do.
__device__ __forceinline__ uint32_t widen_odd_bytes(uint32_t word, bool e4m3) {
  if (!e4m3) return word & 0xFF00FF00U;
  const uint32_t size = word >> 1 & 0x3F803F80U;
  const uint32_t nan = (size + 0x00800080U) & 0x40004000U;
  return (word & 0x80008000U) | size | nan;
}

// What a lane passes to load_matrices for 16 rows of 32 bytes.
__device__ __forceinline__ uint32_t fragment_address(const void* panel, int first_row, int slice) {
  const int lane = threadIdx.x % kLanes;
  return ptx::smem_address(panel) +
         ptx::swizzled<kStageBytes>(first_row + lane % 16, 2 * slice + lane / 16);
}

// [half][row tile][8 columns][ptx::mma's d]
template <class Cfg>
using Sums = float[Cfg::kHalves][kRowTiles][2][4];

template <class Cfg>
__device__ __forceinline__ void add_stage(const typename Smem<Cfg>::Stage& stage, int rows,
                                          Sums<Cfg>& sums) {
  const int first_column = threadIdx.x / kLanes * 16;
#pragma unroll
  for (int slice = 0; slice < kChunks / 2; ++slice) {
    uint32_t b[Cfg::kHalves][4];
#pragma unroll
    for (int half = 0; half < Cfg::kHalves; ++half) {
      ptx::load_matrices(b[half], fragment_address(stage.b[half], first_column, slice));
    }
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (m * 16 >= rows) break;
      uint32_t a[4];
      ptx::load_matrices(a, fragment_address(stage.a, m * 16, slice));
#pragma unroll
      for (int half = 0; half < Cfg::kHalves; ++half) {
        ptx::mma<typename Cfg::T>(sums[half][m][0], a, b[half][0], b[half][2]);
        ptx::mma<typename Cfg::T>(sums[half][m][1], a, b[half][1], b[half][3]);
      }
    }
  }
}

// The odd bytes of 32 form one step of k, and the even bytes another: A and B agree on that order.
template <class Cfg>
__device__ __forceinline__ void add_float8_stage(const Params& p,
                                                 const typename Smem<Cfg>::Stage& stage,
                                                 const typename Smem<Cfg>::Scales& scales, int rows,
                                                 Sums<Cfg>& sums) {
  const int lane = threadIdx.x % kLanes;
  const int first_column = threadIdx.x / kLanes * 16;
  const bool a_is_e4m3 = p.a.dtype == DType::kFloat8E4M3;
  const bool b_is_e4m3 = p.b.dtype == DType::kFloat8E4M3;
  const float widening = (a_is_e4m3 ? 256.0F : 1.0F) * (b_is_e4m3 ? 256.0F : 1.0F);
  const auto load = [](uint32_t address, bool e4m3, uint32_t(&steps)[2][4]) {
    uint32_t bytes[4];
    ptx::load_matrices(bytes, address);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      steps[0][i] = widen_odd_bytes(bytes[i], e4m3);
      steps[1][i] = widen_odd_bytes(bytes[i] << 8, e4m3);
    }
  };
#pragma unroll
  for (int half = 0; half < Cfg::kHalves; ++half) {
    float block[kRowTiles][2][4] = {};
#pragma unroll 1
    for (int slice = 0; slice < kChunks / 2; ++slice) {
      uint32_t b[2][4];
      load(fragment_address(stage.b[half], first_column, slice), b_is_e4m3, b);
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        if (m * 16 >= rows) break;
        uint32_t a[2][4];
        load(fragment_address(stage.a, m * 16, slice), a_is_e4m3, a);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          ptx::mma<__half>(block[m][0], a[step], b[step][0], b[step][2]);
          ptx::mma<__half>(block[m][1], a[step], b[step][1], b[step][3]);
        }
      }
    }
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float a_scale = scales.a[m * 16 + lane / 4 + i % 4 / 2 * 8] * widening;
        const float b_scale = scales.b[half][first_column + i / 4 * 8 + lane % 4 * 2 + i % 2];
        sums[half][m][i / 4][i % 4] += block[m][i / 4][i % 4] * (a_scale * b_scale);
      }
    }
  }
}

template <class Cfg>
__device__ __forceinline__ void add_up_tile(const Tiling& tiling, const Group& tile,
                                            int first_column, Smem<Cfg>& smem, Sums<Cfg>& sums) {
  const Params& p = tiling.params;
  const Loader<Cfg> loader(tiling, tile, first_column);
  const int steps = ceil_div(p.k, Cfg::kDepth);
  const int rows = tile.end - tile.begin;
  // Thread t fetches the scales of row t of A and of B, one step ahead.
  const int half = threadIdx.x / kColumns;
  const int column = threadIdx.x % kColumns;
  const int a_row = source_row(p, min(tile.begin + column, tile.end - 1));
  const int b_row = first_row_of(p, half) + min(first_column + column, p.n - 1);
  float a_scale = 0.0F;
  float b_scale = 0.0F;

#pragma unroll 1
  for (int step = 1 - Cfg::kStages; step < steps; ++step) {
    if (step >= 0) {
      if constexpr (Cfg::kFloat8) {
        if (threadIdx.x < kRows) smem.scales[step % 2].a[threadIdx.x] = a_scale;
        if (half < Cfg::kHalves) smem.scales[step % 2].b[half][column] = b_scale;
      }
      ptx::wait_for_copies<Cfg::kStages - 2>();
      __syncthreads();
    }
    const int ahead = step + Cfg::kStages - 1;
    if (ahead < steps) loader.load(smem.stages[ahead % Cfg::kStages], ahead);
    ptx::commit_copies();
    if (Cfg::kFloat8 && step + 1 >= 0 && step + 1 < steps) {
      a_scale = *p.a_scales.at<float>(tile.a_batch, a_row, step + 1);
      b_scale = b_scale_of(p, tile.weight, b_row, step + 1);
    }
    if (step < 0) continue;
    const auto& stage = smem.stages[step % Cfg::kStages];
    if constexpr (Cfg::kFloat8) {
      add_float8_stage<Cfg>(p, stage, smem.scales[step % 2], rows, sums);
    } else {
      add_stage<Cfg>(stage, rows, sums);
    }
  }
}

template <class Cfg>
__device__ __forceinline__ void store_tile(const Params& p, const Group& tile, int first_column,
                                           const Sums<Cfg>& sums, Smem<Cfg>& smem) {
  const int lane = threadIdx.x % kLanes;
  const int warp = threadIdx.x / kLanes;
  __syncthreads();
#pragma unroll
  for (int half = 0; half < Cfg::kHalves; ++half) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = sums[half][m][i / 2] + i % 2 * 2;
        float* to = smem.sums[half][m * 16 + lane / 4 + i % 2 * 8];
        *reinterpret_cast<float2*>(to + warp * 16 + i / 2 * 8 + lane % 4 * 2) = {pair[0], pair[1]};
      }
    }
  }
  __syncthreads();

  const GateFunction gate(p.gate, tile.weight);
  const int width = min(kColumns, p.n - first_column);
  for (int r = warp; r < tile.end - tile.begin; r += kWarps) {
    const int row = tile.begin + r;
    float* values = smem.sums[0][r];
    float largest = 0.0F;
#pragma unroll 1
    for (int j = lane; j < width; j += kLanes) {
      values[j] = finish(p, gate, tile.weight, first_column + j, values[j],
                         smem.sums[Cfg::kHalves - 1][r][j]);
      largest = fmaxf(largest, fabsf(values[j]));
    }
    float factor = p.out_factor.of(tile.weight);
    if (p.out_scales.data != nullptr) {
      const float scale =
          block_scale(__uint_as_float(__reduce_max_sync(~0U, __float_as_uint(largest))));
      if (lane == 0) *p.out_scales.at<float>(tile.batch, row, first_column / kColumns) = scale;
      factor = __fdividef(1.0F, scale);
    }
    char* out = p.out.at(tile.batch, row);
#pragma unroll 1
    for (int j = lane; j < width; j += kLanes) {
      if (p.out.dtype == DType::kFloat8E4M3) {
        gpu::store_float8<__NV_E4M3, 1>({values[j] * factor}, out + first_column + j);
      } else {
        write_float(out, p.out.dtype, first_column + j, values[j]);
      }
    }
  }
  __syncthreads();
}

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Tiling tiling) {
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
    add_up_tile<Cfg>(tiling, tile, first_column, smem, sums);
    store_tile<Cfg>(p, tile, first_column, sums, smem);
  }
}

template <class Cfg>
void launch_tiles(const Params& p, Stream stream) {
  static_assert(sizeof(Smem<Cfg>) <= 99 * 1024, "too large for sm_86");
  const auto aligned = [](const Matrices& m) {
    return m.column_stride == sizeof(typename Cfg::T) &&
           gpu::all_aligned(16, m.data, m.batch_stride, m.row_stride);
  };
  const int row_tiles = p.offsets.present ? p.rows / kRows + min_of(p.num_groups, p.rows)
                                          : ceil_div(p.rows, kRows) * p.num_groups;
  const Tiling tiling{p, Divisor(ceil_div(p.n, kColumns)), aligned(p.a), aligned(p.b)};
  gpu::launch<multiply<Cfg>>({.grid = dim3(row_tiles * tiling.column_tiles.value()),
                              .block = dim3(kThreads),
                              .smem_bytes = sizeof(Smem<Cfg>),
                              .stream = stream},
                             tiling);
}

}  // namespace

void multiply_on_any_gpu(const Params& p, Stream stream) {
  const auto launch = [&]<class T>(T) {
    if (p.gated()) return launch_tiles<Config<T, 2>>(p, stream);
    launch_tiles<Config<T, 1>>(p, stream);
  };
  if (element_bytes(p.b.dtype) == 1) return launch(uint8_t{});
  gpu::with_half_type(p.b.dtype, launch);
}

}  // namespace octavo::gemm
