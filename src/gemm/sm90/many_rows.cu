// 16-bit products with many rows in a group: tiles of 256 weight rows by up to 160 rows of A.
//
// The weights are wgmma's first operand, so a tile costs only the rows that it has, rounded up to
// 16: a group of 260 rows is tiles of 144 and 128, not three of 128. Each warpgroup takes 64 rows
// of both halves, which gives a thread the gate and the linear value of the same result.
#include "gemm/sm90/results.cuh"
#include "gemm/sm90/roles.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::gemm::sm90 {
namespace {

constexpr int kHalfBytes = 128 * kStepBytes;
constexpr int kChunkRows = 32;  // Results leave in chunks of this many rows by 64 columns.
constexpr int kChunkBytes = kChunkRows * 128;

// The ring follows.
struct alignas(1024) Smem {
  char chunks[2][2][kChunkBytes];  // Each warpgroup uses two in turn.
  Control control;
};

template <class T>
class MathWarp {
 public:
  __device__ MathWarp(const Args& args, Smem& smem, int warp)
      : args_(args),
        control_(smem.control),
        reader_(args, smem.control, reinterpret_cast<char*>(&smem + 1)),
        warpgroup_(warp / 4),
        chunk_(ptx::smem_address(smem.chunks[warp / 4])) {}

  __device__ void run() {
    for (uint32_t count = 0;; ++count) {
      const Tile tile = control_.take(count);
      if (tile.rows < 0) return;
      Sums sums;
      ptx::define(sums[0]);
      ptx::define(sums[1]);
      with_rounded_rows<kManyRows>(tile.rows, [&]<int kRows>() {
        multiply(first<kRows / 2>(sums[0]), first<kRows / 2>(sums[1]));
      });
      finish(tile, sums);
    }
  }

 private:
  using Sums = float[2][kManyRows / 2];

  // Waiting for each step frees its stage soonest; the other warpgroup fills the gap.
  template <int kCount>
  __device__ __forceinline__ void multiply(float (&low)[kCount], float (&high)[kCount]) {
    int step = 0;
#pragma unroll 1
    do {
      const auto stage = ptx::Descriptor::at(reader_.wait());
      const ptx::Descriptor weights = stage + warpgroup_ * 64 * kStepBytes;
      const ptx::Descriptor rows = stage + 2 * kHalfBytes;
      ptx::pin(low);
      ptx::pin(high);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kStepBytes; k += 32) {
        ptx::wgmma<T>(low, weights + k, rows + k, step > 0 || k > 0);
        ptx::wgmma<T>(high, weights + kHalfBytes + k, rows + k, step > 0 || k > 0);
      }
      ptx::wgmma_commit();
      const int used = reader_.stage();
      reader_.advance();
      ptx::wgmma_wait<0>();
      ptx::pin(low);
      ptx::pin(high);
      reader_.free(used);
    } while (++step < args_.steps);
  }

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums) {
    const Params& p = args_.p;
    const int thread = static_cast<int>(threadIdx.x % 128);
    const int column = tile.column + 64 * warpgroup_;
    float biases[2][2] = {};
    if (p.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int in_half = thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
        biases[i / 2][i % 2] = bias_of(p, tile.weight, column + args_.half_start[i / 2] + in_half);
      }
    }
    const GateFunction gate(p.gate, tile.weight);
    char* out = p.out.at(tile.batch, tile.first_row + thread / 8) + 2 * column + thread % 8 * 16;
#pragma unroll
    for (int row = 0; row < kManyRows; row += kChunkRows) {
      if (row >= tile.rows) break;
      constexpr int kCount = kChunkRows / 2;
      float* low = sums[0] + row / 2;
      float* high = sums[1] + row / 2;
      if (p.bias.data != nullptr) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          low[i] += biases[0][i / 2 % 2];
          high[i] += biases[1][i / 2 % 2];
        }
      }
      if (p.gated()) {
        apply_gate<kCount>(gate, low, high);
      } else if (p.epilogue == Epilogue::kReluSquared) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          low[i] = relu_squared(low[i]);
          high[i] = relu_squared(high[i]);
        }
      }
      store_chunk(low, out, tile.rows - row, p.n - column);
      if (!p.gated()) store_chunk(high, out + 2 * 128, tile.rows - row, p.n - column - 128);
      out += kChunkRows * p.out.row_stride;
    }
  }

  // Turns a chunk back into rows. `out` is this thread's 16 bytes in the first 16 of them.
  __device__ __forceinline__ void store_chunk(const float* values, char* out, int rows,
                                              int columns) {
    const int thread = static_cast<int>(threadIdx.x % 128);
    const int lane = thread % 32;
    const uint32_t to =
        chunk_ + ptx::swizzled<128>(lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kChunkRows / 16; ++i) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = ptx::pack_pair<T>(values[8 * i + 2 * j], values[8 * i + 2 * j + 1]);
      }
      ptx::store_matrices_transposed(to + i * 16 * 128, pairs);
    }
    ptx::named_sync(1 + warpgroup_, 128);
    uint4 pieces[kChunkRows / 16];
#pragma unroll
    for (int i = 0; i < kChunkRows / 16; ++i) {
      pieces[i] =
          ptx::load_shared_16(chunk_ + ptx::swizzled<128>(thread / 8, thread % 8) + i * 16 * 128);
    }
#pragma unroll
    for (int i = 0; i < kChunkRows / 16; ++i) {
      if (16 * i + thread / 8 < rows && thread % 8 * 8 < columns) {
        *reinterpret_cast<uint4*>(out + 16 * i * args_.p.out.row_stride) = pieces[i];
      }
    }
    chunk_ += turn_;
    turn_ = -turn_;
  }

  const Args& args_;
  Control& control_;
  Reader reader_;
  int warpgroup_;
  uint32_t chunk_;
  int turn_ = kChunkBytes;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) many_rows_kernel(const __grid_constant__ Args args) {
  constexpr Roles kRoles{.max_rows = kManyRows,
                         .scaled = false,
                         .even_tiles = true,
                         .load_registers = 72,
                         .math_registers = 216};
  take_roles<kRoles, Smem, MathWarp<T>>(args);
}

}  // namespace

void launch_many_rows(const Params& p, const Plan& plan, Stream stream) {
  gpu::with_half_type(p.a.dtype, [&]<class T>(T) {
    launch_plan<many_rows_kernel<T>>(p, plan, sizeof(Smem), stream);
  });
}

}  // namespace octavo::gemm::sm90
