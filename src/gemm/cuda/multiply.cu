// Any product on any GPU from sm_80, with mma.sync and cp.async.
// Tile:     64 rows of one group by 128 columns; a gated product has two halves of B for them. Each
//           of 8 warps takes 16 columns of all rows.
// Pipeline: a step is 128 bytes of k, swizzled. All threads load it: by cp.async if the operand is
//           made of aligned 16 bytes, and otherwise element by element.
// FP8:      widened to float16. Every warp needs all of A, so A passes through registers a step
//           ahead and is widened once; B is widened as it is read. A step is one block of scales,
//           so its sums start from zero and are scaled into the totals.
// Epilogue: sums pass through shared memory, so that a warp finishes one whole row at a time.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "core/cuda/warp_scan.cuh"
#include "core/gpu_switch.h"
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
  static constexpr int kStages = kHalves == 1 ? 3 : 2;
  // A second block hides the first one's search for its tile, and its epilogue.
#if __CUDA_ARCH__ >= 900
  static constexpr int kBlocksPerSm = kFloat8 && kHalves == 2 ? 1 : 2;
#else
  static constexpr int kBlocksPerSm = kFloat8 ? 1 : 2;  // With two, FP8 would spill on sm_80.
#endif
};

template <int kHeight>
using Panel = char[kHeight][kStageBytes];

template <class Cfg>
struct alignas(128) Smem {
  struct PlainA {
    Panel<kRows> panel;
  };
  struct WidenedA {
    Panel<kRows> panels[2];  // The odd bytes, and the even ones.
    float a_scales[kRows];
    float b_scales[Cfg::kHalves][kColumns];
  };
  using A = std::conditional_t<Cfg::kFloat8, WidenedA, PlainA>;
  using B = Panel<kColumns>[Cfg::kHalves];
  struct Operands {
    A a[Cfg::kFloat8 ? 2 : Cfg::kStages];
    B b[Cfg::kStages];
  };
  union {
    Operands operands;
    float sums[Cfg::kHalves][kRows][kColumns + 8];  // The padding keeps banks apart.
  };
};

struct Tiling {
  Params params;
  Divisor column_tiles;
  bool a_aligned;
  bool b_aligned;
  bool out_aligned;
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
    const int through = gpu::sum_through_lane(tiles);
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
__device__ __forceinline__ uint4 gather_chunk(const char* from, int64_t stride, int count) {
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

// Bytes 1 and 3 of a word as two halves. e4m3 comes out 256 times too small. Unlike
// gpu::Widener this keeps NaN, as the FP8 tensor cores do.
__device__ __forceinline__ uint32_t widen_odd_bytes(uint32_t word, bool e4m3) {
  if (!e4m3) return word & 0xFF00FF00U;
  const uint32_t size = word >> 1 & 0x3F803F80U;
  const uint32_t nan = (size + 0x00800080U) & 0x40004000U;
  return (word & 0x80008000U) | size | nan;
}

// One thread's share of the loads of a tile: a chunk of every 32nd row. What lies outside is 0.
template <class Cfg>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Tiling& tiling, const Group& tile, int first_column)
      : tiling_(tiling), rows_(tile.end - tile.begin), columns_(tiling.params.n - first_column) {
    const Params& p = tiling.params;
#pragma unroll
    for (int i = 0; i < kPassesOfA; ++i) {
      a_[i] = p.a.at(tile.a_batch, source_row(p, min(tile.begin + row(i), tile.end - 1)));
    }
    b_ = p.b.at(tile.weight, first_column);
    if constexpr (Cfg::kFloat8) {
      // Thread t also fetches the scales of row t of A and of B.
      const int column = threadIdx.x % kColumns;
      const int a_row = source_row(p, min(tile.begin + column, tile.end - 1));
      const int b_row = first_row_of(p, threadIdx.x / kColumns) + first_column;
      a_scales_ = p.a_scales.at(tile.a_batch, a_row);
      b_scales_ = b_scales_of(p, tile.weight, b_row + min(column, columns_ - 1));
    }
  }

  __device__ __forceinline__ void copy_b(typename Smem<Cfg>::B& to, int step) const {
    const Params& p = tiling_.params;
    if (tiling_.b_aligned) {
      const int k = first_k(step, chunk());
#pragma unroll
      for (int half = 0; half < Cfg::kHalves; ++half) {
        const char* from = b_ + (first_row_of(p, half) + row(0)) * p.b.row_stride + k * sizeof(T);
#pragma unroll
        for (int i = 0; i < kPassesOfB; ++i, from += kRowsPerPass * p.b.row_stride) {
          ptx::copy_async(ptx::smem_address(place(to[half], row(i), chunk())), from,
                          row(i) < columns_ && k < p.k);
        }
      }
      return;
    }
    // Lanes take neighbouring rows, which suits a dense n.
    const int my_chunk = threadIdx.x / kRowsPerPass;
    const int k = first_k(step, my_chunk);
#pragma unroll 1
    for (int i = threadIdx.x % kRowsPerPass; i < Cfg::kHalves * kColumns; i += kRowsPerPass) {
      const int column = i % kColumns;
      const char* from = b_ + (first_row_of(p, i / kColumns) + column) * p.b.row_stride;
      *place(to[i / kColumns], column, my_chunk) = gather_chunk<T>(
          from + k * p.b.column_stride, p.b.column_stride, column < columns_ ? p.k - k : 0);
    }
  }

  __device__ __forceinline__ void copy_a(typename Smem<Cfg>::PlainA& to, int step) const {
    const int k = first_k(step, chunk());
#pragma unroll
    for (int i = 0; i < kPassesOfA; ++i) {
      const int left = row(i) < rows_ ? tiling_.params.k - k : 0;
      uint4* slot = place(to.panel, row(i), chunk());
      if (tiling_.a_aligned) {
        ptx::copy_async(ptx::smem_address(slot), a_[i] + k * sizeof(T), left > 0);
      } else {
        *slot = gather_chunk<T>(a_[i] + k * sizeof(T), sizeof(T), left);
      }
    }
  }

  // The two halves of loading an FP8 A, with the scales.
  __device__ __forceinline__ void fetch_a(int step) {
    const Params& p = tiling_.params;
    const int k = first_k(step, chunk());
#pragma unroll
    for (int i = 0; i < kPassesOfA; ++i) {
      fetched_[i] = {};
      if (row(i) >= rows_ || k >= p.k) continue;
      fetched_[i] = tiling_.a_aligned ? *reinterpret_cast<const uint4*>(a_[i] + k)
                                      : gather_chunk<T>(a_[i] + k, 1, p.k - k);
    }
    a_scale_ = *reinterpret_cast<const float*>(a_scales_ + step * p.a_scales.column_stride);
    b_scale_ = *reinterpret_cast<const float*>(b_scales_ + step * p.b_scales.column_stride);
  }

  __device__ __forceinline__ void widen_a(typename Smem<Cfg>::WidenedA& to) const {
    const bool e4m3 = tiling_.params.a.dtype == DType::kFloat8E4M3;
#pragma unroll
    for (int i = 0; i < 2 * kPassesOfA; ++i) {
      const auto widen = [&](uint32_t word) { return widen_odd_bytes(word << i % 2 * 8, e4m3); };
      const uint4& bytes = fetched_[i / 2];
      *place(to.panels[i % 2], row(i / 2), chunk()) = {widen(bytes.x), widen(bytes.y),
                                                       widen(bytes.z), widen(bytes.w)};
    }
    const bool b_is_e4m3 = tiling_.params.b.dtype == DType::kFloat8E4M3;
    const float widening = (e4m3 ? 256.0F : 1.0F) * (b_is_e4m3 ? 256.0F : 1.0F);
    if (threadIdx.x < kRows) to.a_scales[threadIdx.x] = a_scale_ * widening;
    if (threadIdx.x < Cfg::kHalves * kColumns) {
      to.b_scales[threadIdx.x / kColumns][threadIdx.x % kColumns] = b_scale_;
    }
  }

 private:
  using T = typename Cfg::T;
  static constexpr int kPassesOfA = kRows / kRowsPerPass;
  static constexpr int kPassesOfB = kColumns / kRowsPerPass;

  static __device__ __forceinline__ int chunk() { return threadIdx.x % kChunks; }
  static __device__ __forceinline__ int row(int pass) {
    return threadIdx.x / kChunks + pass * kRowsPerPass;
  }
  static __device__ __forceinline__ int first_k(int step, int at_chunk) {
    return step * Cfg::kDepth + at_chunk * (Cfg::kDepth / kChunks);
  }
  static __device__ __forceinline__ uint4* place(char (*panel)[kStageBytes], int at_row,
                                                 int at_chunk) {
    return reinterpret_cast<uint4*>(panel[0] + ptx::swizzled<kStageBytes>(at_row, at_chunk));
  }

  const Tiling& tiling_;
  int rows_;
  int columns_;
  const char* a_[kPassesOfA];
  const char* b_;
  const char* a_scales_ = nullptr;
  const char* b_scales_ = nullptr;
  uint4 fetched_[kPassesOfA] = {};
  float a_scale_ = 0.0F;
  float b_scale_ = 0.0F;
};

// What a lane passes to load_matrices for 16 rows of 32 bytes.
__device__ __forceinline__ uint32_t fragment_address(const void* panel, int first_row, int slice) {
  const int lane = threadIdx.x % kLanes;
  return ptx::smem_address(panel) +
         ptx::swizzled<kStageBytes>(first_row + lane % 16, 2 * slice + lane / 16);
}

// [half][row tile][8 columns][ptx::mma's d]
template <class Cfg>
using Sums = float[Cfg::kHalves][kRowTiles][2][4];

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

constexpr int kPerLane = kColumns / kLanes;

// The first `count` of a lane's results, in one access if they are `whole`.
__device__ __forceinline__ void store_results(const float (&values)[kPerLane], DType dtype,
                                              char* to, int count, bool whole) {
  const bool float8 = dtype == DType::kFloat8E4M3;
  if (whole && float8) return gpu::store_float8<__NV_E4M3>(values, to);
  if (whole && dtype == DType::kFloat16) {
    return gpu::store_floats(values, reinterpret_cast<__half*>(to));
  }
  if (whole && dtype == DType::kBFloat16) {
    return gpu::store_floats(values, reinterpret_cast<__nv_bfloat16*>(to));
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i < count && float8) gpu::store_float8<__NV_E4M3, 1>({values[i]}, to + i);
    if (i < count && !float8) write_float(to, dtype, i, values[i]);
  }
}

template <class Cfg>
__device__ __forceinline__ void store_tile(const Tiling& tiling, const Group& tile,
                                           int first_column, const Sums<Cfg>& sums,
                                           Smem<Cfg>& smem) {
  const Params& p = tiling.params;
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
  const int column = first_column + lane * kPerLane;
  const int count = p.n - column;
  float factor = p.out_factor.of(tile.weight);
  float bias[Cfg::kHalves][kPerLane];
#pragma unroll
  for (int i = 0; i < Cfg::kHalves * kPerLane; ++i) {
    bias[i / kPerLane][i % kPerLane] =
        bias_of(p, tile.weight, i / kPerLane, min(column + i % kPerLane, p.n - 1));
  }
#pragma unroll 1
  for (int row = tile.begin + warp; row < tile.end; row += kWarps) {
    constexpr int kUp = Cfg::kHalves - 1;
    float values[kPerLane];
    float up[kPerLane];
    gpu::load_floats(smem.sums[0][row - tile.begin] + lane * kPerLane, values);
    gpu::load_floats(smem.sums[kUp][row - tile.begin] + lane * kPerLane, up);
    float largest = 0.0F;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] += bias[0][i];
      values[i] =
          kUp == 0 ? ungated(p, values[i]) : gated(p, gate, values[i], up[i] + bias[kUp][i]);
      if (i < count) largest = fmaxf(largest, fabsf(values[i]));
    }
    if constexpr (Cfg::kFloat8) {
      if (p.out_scales.data != nullptr) {
        const float scale =
            block_scale(__uint_as_float(__reduce_max_sync(~0U, __float_as_uint(largest))));
        if (lane == 0) *p.out_scales.at<float>(tile.batch, row, first_column / kColumns) = scale;
        factor = __fdividef(1.0F, scale);
      }
#pragma unroll
      for (float& value : values) value *= factor;
    }
    store_results(values, p.out.dtype, p.out.at(tile.batch, row, column), count,
                  tiling.out_aligned && count >= kPerLane);
  }
  __syncthreads();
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

void multiply_on_any_gpu(const Params& p, Stream stream) {
  const auto launch = [&]<class T>(T) {
    if (p.gated()) return launch_tiles<Config<T, 2>>(p, stream);
    launch_tiles<Config<T, 1>>(p, stream);
  };
  if (element_bytes(p.b.dtype) == 1) return launch(uint8_t{});
  gpu::with_half_type(p.b.dtype, launch);
}

}  // namespace octavo::gemm
