// Converts rows to and from FP8: one thread for each N neighbouring elements.
#include "batch/convert.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"

namespace octavo::batch::cuda {
namespace {

constexpr int kThreads = 256;

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    convert_kernel(const __grid_constant__ ConvertParams p) {
  gpu::wait_for_turn();
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= p.shape.rows()) return;
  const RowIndex at = p.shape.index(row);
  const bool is_e4m3 = p.from.dtype == DType::kFloat8E4M3;
  for (int column = N * threadIdx.x; column < p.shape.width; column += N * blockDim.x) {
    float values[N];
    if (is_e4m3 || p.from.dtype == DType::kFloat8E5M2) {
      const auto bytes = gpu::Pack<uint8_t, N>::load(p.from.row(at) + column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        values[i] = __half2float(is_e4m3 ? __nv_cvt_fp8_to_halfraw(bytes.items[i], __NV_E4M3)
                                         : __nv_cvt_fp8_to_halfraw(bytes.items[i], __NV_E5M2));
      }
    } else {
      gpu::load_floats(p.from.row<T>(at) + column, values);
    }
    gpu::store_output<T>(values, p.to.dtype, p.to.row(at), column);
  }
}

template <class T, int N>
void launch(const ConvertParams& p, Stream stream) {
  const int lanes = gpu::threads_for(min_of(p.shape.width / N, gpu::kWarpThreads));
  const int rows = kThreads / lanes;
  gpu::launch<convert_kernel<T, N>>(
      {dim3(ceil_div(p.shape.rows(), rows)), dim3(lanes, rows), 0, stream}, p);
}

}  // namespace

void convert(const ConvertParams& p, Stream stream) {
  constexpr int kPack = 8;
  const DType wide = element_bytes(p.from.dtype) == 1 ? p.to.dtype : p.from.dtype;
  const bool aligned =
      p.shape.width % kPack == 0 && rows_aligned(p.from, kPack) && rows_aligned(p.to, kPack);
  gpu::with_half_type(wide, [&]<class T>(T) {
    if (aligned) return launch<T, kPack>(p, stream);
    launch<T, 1>(p, stream);
  });
}

}  // namespace octavo::batch::cuda
