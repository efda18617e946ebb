// Products with few rows in a group, whose time goes into reading the weights.
//
// The weights are wgmma's first operand, one half for each warpgroup, so that 16 rows of A cost no
// more than 16. Sums then pass through shared memory in float32, where they turn back into rows,
// and where the blocks of a cluster that has split k add theirs up in the order of their ranks.
#include "core/cuda/launch.cuh"
#include "gemm/sm90/load.cuh"
#include "gemm/sm90/results.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::gemm::sm90 {
namespace {

template <class Element, int kHalf>
struct Config {
  using T = Element;
  static constexpr bool kScaled = sizeof(T) == 1;
  static constexpr int kHalfRows = kHalf;
  static constexpr int kSlices = kHalfRows / 64;  // Of a half, one for each wgmma.
  static constexpr int kPitch =
      2 * kHalfRows + 4;  // Of a row of sums, which avoids bank conflicts.
};

// The ring follows, and then the sums. With a single tile the sums reuse the ring.
struct alignas(1024) Smem {
  Control control;
  StageScales<kFewRows> scales[kMaxStages];
};

template <class Cfg>
class MathWarp {
 public:
  __device__ MathWarp(const Args& args, Smem& smem, int warp)
      : args_(args),
        smem_(smem),
        reader_(args, smem.control, reinterpret_cast<char*>(&smem + 1)),
        warp_(warp),
        half_(warp / 4) {}

  __device__ void run() {
    const Plan& plan = args_.plan;
    char* ring = reinterpret_cast<char*>(&smem_ + 1);
    auto* sums =
        reinterpret_cast<float*>(plan.splits > 1 ? ring : ring + plan.stages * plan.stage_bytes());
    for (uint32_t count = 0;; ++count) {
      const Tile tile = smem_.control.take(count);
      if (tile.rows < 0) return;
      if (tile.rows <= 16) {
        multiply<16>(sums);
      } else if (tile.rows <= 32) {
        multiply<32>(sums);
      } else {
        multiply<64>(sums);
      }
      if (plan.splits > 1) {
        sync_cluster();
      } else {
        sync_math_warps();
      }
      finish(tile, sums);
      if (plan.splits > 1) {
        __cluster_barrier_arrive_relaxed();
        __cluster_barrier_wait();
      }
    }
  }

 private:
  static __device__ void sync_math_warps() { ptx::named_sync(1, 32 * kMathWarps); }

  template <int kRows>
  __device__ __forceinline__ void multiply(float* sums) {
    const int lane = thread_among<32>();
    const StepRange steps(args_);
    float sum[Cfg::kSlices][kRows / 2] = {};
    for (int step = steps.begin; step < steps.end; ++step, reader_.advance()) {
      const auto stage = ptx::Descriptor::at(reader_.wait());
      const ptx::Descriptor rows = stage + 2 * Cfg::kHalfRows * kStepBytes;
#pragma unroll
      for (int slice = 0; slice < Cfg::kSlices; ++slice) {
        const ptx::Descriptor weights = stage + (half_ * Cfg::kHalfRows + 64 * slice) * kStepBytes;
        const auto product = [&](float(&d)[kRows / 2], bool accumulate) {
          ptx::pin(d);
          ptx::wgmma_fence();
#pragma unroll
          for (int k = 0; k < kStepBytes; k += 32) {
            ptx::wgmma<typename Cfg::T>(d, weights + k, rows + k, accumulate || k > 0);
          }
          ptx::wgmma_commit();
          ptx::wgmma_wait<0>();
          ptx::pin(d);
        };
        if constexpr (Cfg::kScaled) {
          float part[kRows / 2];
          product(part, false);
          const StageScales<kFewRows>& scales = smem_.scales[reader_.stage()];
          const float of_weights = scales.halves[half_];
#pragma unroll
          for (int i = 0; i < kRows / 2; i += 4) {
            const auto pair = reinterpret_cast<const float2&>(scales.rows[2 * i + 2 * (lane % 4)]);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
              sum[slice][i + j] += part[i + j] * (of_weights * (j % 2 == 0 ? pair.x : pair.y));
            }
          }
          __syncwarp();
        } else {
          product(sum[slice], true);
        }
      }
      reader_.free(reader_.stage());
    }
    sync_math_warps();  // Whatever lay where the sums go has now been read.
    float* own =
        sums + 2 * (lane % 4) * Cfg::kPitch + half_ * Cfg::kHalfRows + warp_ % 4 * 16 + lane / 4;
#pragma unroll
    for (int slice = 0; slice < Cfg::kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        own[(i / 4 * 8 + i % 2) * Cfg::kPitch + 64 * slice + i / 2 % 2 * 8] = sum[slice][i];
      }
    }
  }

  // Eight sums of the whole of k, plus their biases.
  __device__ __forceinline__ void total(float (&values)[8], const float* sums, int weight,
                                        int b_row) const {
    const auto add = [&](const void* from) {
      const float4 low = static_cast<const float4*>(from)[0];
      const float4 high = static_cast<const float4*>(from)[1];
      const float parts[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += parts[i];
    };
    if (args_.plan.splits == 1) {
      add(sums);
    } else {
#pragma unroll 1
      for (int rank = 0; rank < args_.plan.splits; rank += 2) {
        add(__cluster_map_shared_rank(sums, rank));
        add(__cluster_map_shared_rank(sums, rank + 1));
      }
    }
    if (args_.p.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += bias_of(args_.p, weight, b_row + i);
    }
  }

  // A thread takes 8 columns of a row. The warps of the whole cluster take turns down the rows.
  __device__ __forceinline__ void finish(const Tile& tile, const float* sums) const {
    const Params& p = args_.p;
    const int splits = args_.plan.splits;
    const int row_shift = __ffs(args_.tile_columns / 8) - 1;
    const int lane = thread_among<32>();
    const int in_tile = 8 * (lane & ((1 << row_shift) - 1));
    const int column = tile.column + in_tile;
    for (int first = 32 * (warp_ * splits + args_.rank()) >> row_shift; first < tile.rows;
         first += 32 * kMathWarps * splits >> row_shift) {
      const int row = first + (lane >> row_shift);
      const bool wanted = row < tile.rows && column < p.n;
      const float* own = sums + row * Cfg::kPitch + in_tile;
      float values[8] = {};
      total(values, own, tile.weight, column + args_.half_start[0]);
      if (p.gated()) {
        float ups[8] = {};
        total(ups, own + Cfg::kHalfRows, tile.weight, column + args_.half_start[1]);
        apply_gate<8>(GateFunction(p.gate, tile.weight), values, ups);
      } else if (p.epilogue == Epilogue::kReluSquared) {
#pragma unroll
        for (float& value : values) value = relu_squared(value);
      }
      char* out = p.out.at(tile.batch, tile.first_row + row);
      if (Cfg::kScaled && p.out.dtype == DType::kFloat8E4M3) {
        float factor = p.out_factor.of(tile.weight);
        if (p.out_scales.data != nullptr) {
          float largest = 0.0F;
#pragma unroll
          for (const float value : values) largest = fmaxf(largest, fabsf(value));
          float* scale =
              p.out_scales.at<float>(tile.batch, tile.first_row + row, column / kScaleBlock);
          factor = settle_scale<kScaleBlock / 8>(largest, scale, wanted);
        }
        const auto pair = [&](int i) -> uint32_t {
          return pack_e4m3(values[i] * factor, values[i + 1] * factor);
        };
        const uint2 packed{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
        if (wanted) *reinterpret_cast<uint2*>(out + column) = packed;
      } else if (wanted) {
        const auto pair = [&](int i) { return pack_pair(p.out.dtype, values[i], values[i + 1]); };
        *reinterpret_cast<uint4*>(out + 2 * column) = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }

  const Args& args_;
  Smem& smem_;
  Reader reader_;
  int warp_;
  int half_;
};

// Two blocks fit on an SM, so that the next kernel can start loading while this one ends.
template <class Cfg>
__global__ void __launch_bounds__(kThreads, Cfg::kSlices == 1 ? 2 : 1)
    few_rows_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem*>(raw_smem);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  prepare<Cfg::kScaled>(args, smem.control);
  if (warp < kLoadWarps) {
    load<kFewRows, Cfg::kScaled, false>(args, smem.control, raw_smem + sizeof(Smem), smem.scales,
                                        warp);
  } else {
    MathWarp<Cfg>(args, smem, warp - kLoadWarps).run();
  }
}

template <class Cfg>
void launch(const Params& p, const Plan& plan, Stream stream) {
  const int ring_bytes = plan.stages * plan.stage_bytes();
  const int sum_bytes = plan.tile_rows * Cfg::kPitch * static_cast<int>(sizeof(float));
  const int bytes = static_cast<int>(sizeof(Smem)) +
                    (plan.splits > 1 ? max_of(ring_bytes, sum_bytes) : ring_bytes + sum_bytes);
  gpu::launch<few_rows_kernel<Cfg>>({dim3(plan.blocks), kThreads, bytes, stream, plan.cluster()},
                                    make_args(p, plan));
}

}  // namespace

void launch_few_rows(const Params& p, const Plan& plan, Stream stream) {
  if (p.a.dtype != DType::kFloat8E4M3) {
    gpu::with_half_type(p.a.dtype, [&]<class T>(T) { launch<Config<T, 64>>(p, plan, stream); });
  } else if (plan.half_rows == 64) {
    launch<Config<__nv_fp8_e4m3, 64>>(p, plan, stream);
  } else {
    launch<Config<__nv_fp8_e4m3, 128>>(p, plan, stream);
  }
}

}  // namespace octavo::gemm::sm90
