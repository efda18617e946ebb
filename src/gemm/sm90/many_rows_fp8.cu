// FP8 products with many rows in a group: tiles of 128 rows of A by 256 or 128 weight rows.
//
// A is wgmma's first operand here, 64 rows for each warpgroup, so that a thread needs only two of
// A's scales in a step. Each step's product with 128 weight rows starts from zero and is then
// scaled and added in float32, while the other warpgroup has the tensor cores.
#include "gemm/sm90/results.cuh"
#include "gemm/sm90/roles.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::gemm::sm90 {
namespace {

constexpr int kBlockBytes = kScaleBlock * kStepBytes;

// The ring follows.
struct alignas(1024) Smem {
  char results[kMathWarps][16 * 128];
  Control control;
  StageScales<kManyRowsFp8> scales[kMaxStagesOfManyRows];
};

// kBlocks: the blocks of 128 weight rows in a tile.
template <int kBlocks>
class MathWarp {
 public:
  __device__ MathWarp(const Args& args, Smem& smem, int warp)
      : args_(args),
        smem_(smem),
        reader_(args, smem.control, reinterpret_cast<char*>(&smem + 1)),
        warp_(warp) {}

  __device__ void run() {
    for (uint32_t count = 0;; ++count) {
      const Tile tile = smem_.control.take(count);
      if (tile.rows < 0) return;
      if (warp_ / 4 * 64 < tile.rows) {
        Sums sums = {};
        multiply(sums);
        finish(tile, sums);
      } else {
        for (int step = 0; step < args_.steps; ++step, reader_.advance()) {
          reader_.wait();
          reader_.free(reader_.stage());
        }
      }
    }
  }

 private:
  using Sums = float[kBlocks][64];

  static __device__ int lane() { return static_cast<int>(threadIdx.x % 32); }

  // What a thread needs of a stage.
  struct Step {
    ptx::Descriptor weights;
    float upper;  // The scales of its two rows.
    float lower;
    float2 halves;
  };

  __device__ __forceinline__ Step wait_for_step() {
    const auto weights = ptx::Descriptor::at(reader_.wait());
    const StageScales<kManyRowsFp8>& scales = smem_.scales[reader_.stage()];
    const float* rows = scales.rows + 16 * warp_ + lane() / 4;
    return {weights, rows[0], rows[8], reinterpret_cast<const float2&>(scales.halves)};
  }

  // A warpgroup must scale one product and start the next while the other's runs. Nothing else fits
  // into that time, so it turns to the next stage while its own last product runs.
  __device__ __forceinline__ void multiply(Sums& sums) {
    Step step = wait_for_step();
    int steps_left = args_.steps;
#pragma unroll 1
    do {
      const int used = reader_.stage();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const ptx::Descriptor weights = step.weights + block * kBlockBytes;
        const ptx::Descriptor rows =
            step.weights + kBlocks * kBlockBytes + warp_ / 4 * 64 * kStepBytes;
        float part[64];
        ptx::pin(part);
        ptx::wgmma_fence();
#pragma unroll
        for (int k = 0; k < kStepBytes; k += 32) {
          ptx::wgmma<__nv_fp8_e4m3>(part, rows + k, weights + k, k > 0);
        }
        ptx::wgmma_commit();
        const float of_weights = block == 0 ? step.halves.x : step.halves.y;
        float factors[2] = {step.upper * of_weights, step.lower * of_weights};
        ptx::pin(factors);
        if (block == kBlocks - 1) {
          reader_.advance();
          if (--steps_left > 0) step = wait_for_step();
        }
        ptx::wgmma_wait<0>();
        ptx::pin(part);
        if (block == kBlocks - 1) reader_.free(used);
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[block][i] += part[i] * factors[i / 2 % 2];
        ptx::pin(sums[block]);
      }
    } while (steps_left > 0);
  }

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums) const {
    const Params& p = args_.p;
    if (p.bias.data != nullptr) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int b_row = tile.column + args_.half_start[block] + 2 * (lane() % 4);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const float bias = bias_of(p, tile.weight, b_row + i / 2 * 8 + i % 2);
          sums[block][i / 2 * 4 + i % 2] += bias;
          sums[block][i / 2 * 4 + i % 2 + 2] += bias;
        }
      }
    }
    if constexpr (kBlocks == 2) {
      if (p.gated()) apply_gate<64>(GateFunction(p.gate, tile.weight), sums[0], sums[1]);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block * kScaleBlock >= args_.tile_columns) break;
      if (p.epilogue == Epilogue::kReluSquared) {
#pragma unroll
        for (float& sum : sums[block]) sum = relu_squared(sum);
      }
      const int column = tile.column + block * kScaleBlock;
      if (p.out.dtype == DType::kFloat8E4M3) {
        store_e4m3(tile, sums[block], column);
      } else {
        store_16_bits(tile, sums[block], column);
        store_16_bits(tile, sums[block] + 32, column + 64);
      }
    }
  }

  __device__ __forceinline__ void store_16_bits(const Tile& tile, const float* values,
                                                int column) const {
    const uint32_t results = ptx::smem_address(smem_.results[warp_]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack_pair(args_.p.out.dtype, values[8 * i + 2 * j], values[8 * i + 2 * j + 1]);
      }
      ptx::store_matrices(results + ptx::swizzled<128>(lane() % 16, 2 * i + lane() / 16), pairs);
    }
    copy_out(tile, 2 * column, 2 * args_.p.n);
  }

  __device__ __forceinline__ void store_e4m3(const Tile& tile, const float (&values)[64],
                                             int column) const {
    const Params& p = args_.p;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = lane() / 4 + 8 * lower;
      float factor = p.out_factor.of(tile.weight);
      if (p.out_scales.data != nullptr) {
        float largest = 0.0F;
#pragma unroll
        for (int i = 2 * lower; i < 64; i += 4) {
          largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
        }
        float* scale = p.out_scales.at<float>(tile.batch, tile.first_row + 16 * warp_ + row,
                                              column / kScaleBlock);
        factor = settle_scale<4>(largest, scale, 16 * warp_ + row < tile.rows && column < p.n);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        char* to =
            smem_.results[warp_] + ptx::swizzled<128>(row, i / 2) + i % 2 * 8 + lane() % 4 * 2;
        *reinterpret_cast<uint16_t*>(to) =
            pack_e4m3(values[4 * i + 2 * lower] * factor, values[4 * i + 2 * lower + 1] * factor);
      }
    }
    copy_out(tile, column, p.n);
  }

  // Moves this warp's 16 rows of 128 bytes to byte `start` of rows that are `row_bytes` long.
  __device__ __forceinline__ void copy_out(const Tile& tile, int start, int row_bytes) const {
    const uint32_t results = ptx::smem_address(smem_.results[warp_]);
    const int byte = start + lane() % 8 * 16;
    const int first_row = 16 * warp_ + lane() / 8;
    char* out = args_.p.out.at(tile.batch, tile.first_row + first_row) + byte;
    __syncwarp();
    uint4 pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pieces[i] = ptx::load_shared_16(results + ptx::swizzled<128>(4 * i + lane() / 8, lane() % 8));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_row + 4 * i < tile.rows && byte < row_bytes) {
        *reinterpret_cast<uint4*>(out + 4 * i * args_.p.out.row_stride) = pieces[i];
      }
    }
  }

  const Args& args_;
  Smem& smem_;
  Reader reader_;
  int warp_;
};

template <int kBlocks>
__global__ void __launch_bounds__(kThreads, 1)
    many_rows_fp8_kernel(const __grid_constant__ Args args) {
  constexpr Roles kRoles{
      .max_rows = kManyRowsFp8, .scaled = true, .load_registers = 56, .math_registers = 224};
  take_roles<kRoles, Smem, MathWarp<kBlocks>>(args);
}

}  // namespace

void launch_many_rows_fp8(const Params& p, const Plan& plan, Stream stream) {
  if (plan.half_rows == 64) {
    return launch_plan<many_rows_fp8_kernel<1>>(p, plan, sizeof(Smem), stream);
  }
  launch_plan<many_rows_fp8_kernel<2>>(p, plan, sizeof(Smem), stream);
}

}  // namespace octavo::gemm::sm90
