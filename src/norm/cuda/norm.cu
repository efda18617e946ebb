// RMSNorm and LayerNorm.
// Layout:    blockDim.x threads share a row, in packs of 16 bytes. That is either the whole block,
//            or part of a warp with blockDim.y rows to the block.
// Kernels:   `resident` reads a row once and keeps it in registers. `streaming` reads it again for
//            each pass, and serves any width and alignment.
// Invariant: the threads of a row, and so the order of its sums, follow from its width and
//            alignment alone. A row gives the same bits in any batch.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "norm/params.h"
#include "ptx/global.cuh"

namespace octavo::norm {
namespace {

using gpu::kWarpThreads;
using gpu::Loaded;

constexpr int kMaxThreads = 512;
constexpr int kMaxWarps = kMaxThreads / kWarpThreads;
constexpr int kMaxPacks = 4;            // That a thread keeps in registers.
constexpr int kNarrowRowThreads = 128;  // In a block of several rows.

struct Work {
  Params params;
  int rows_ahead;  // Of the row that a block prefetches; 0 for none.
};

template <int N>
__device__ __forceinline__ float sum_of(const float* values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    return sum_of<N / 2>(values) + sum_of<N / 2>(values + N / 2);
  }
}

// Serves one sum over the threads of a row.
struct alignas(16) RowSum {
  float of_warp[kMaxWarps];

  // Of the warps that the block lacks.
  __device__ void clear_the_rest() {
    if (threadIdx.x < kMaxWarps && threadIdx.x * kWarpThreads >= blockDim.x && threadIdx.y == 0) {
      of_warp[threadIdx.x] = 0;
    }
  }

  __device__ float operator()(float value) {
    if (blockDim.x <= kWarpThreads) return gpu::sum_over_lanes(value, blockDim.x);
    value = gpu::sum_over_lanes(value, kWarpThreads);
    if (threadIdx.x % kWarpThreads == 0) of_warp[threadIdx.x / kWarpThreads] = value;
    __syncthreads();
    // Four wide reads are quicker than a second round of shuffles.
    float parts[kMaxWarps];
    gpu::load_floats(of_warp, parts);
    return sum_of<kMaxWarps>(parts);
  }
};

template <class T>
struct Row {
  const T* x;
  T* residual;
  char* out;
  int token;

  __device__ explicit Row(const Params& p) {
    const RowIndex at = p.shape.index(blockIdx.x * blockDim.y + threadIdx.y);
    x = p.x.row<T>(at);
    residual = p.residual.row<T>(at);
    out = p.out.row(at);
    token = at.token;
  }

  // 0 past the last row, whose threads stay for the shuffles of their warp.
  __device__ int live_width(const Params& p) const {
    return token < live_rows(p.num_rows, p.shape.tokens) ? p.shape.width : 0;
  }
};

template <class T>
__device__ __forceinline__ void prefetch_row(const Work& work) {
  const Params& p = work.params;
  const RowIndex at = p.shape.index(blockIdx.x + work.rows_ahead);
  if (at.token >= p.shape.tokens) return;
  const int bytes = p.shape.width * sizeof(T);
  ptx::prefetch_range_l2(p.x.row(at), bytes);
  if (p.residual.data != nullptr) ptx::prefetch_range_l2(p.residual.row(at), bytes);
}

template <class T, int N>
__device__ __forceinline__ void add_pack(const Loaded<T, N>& pack, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += pack[i];
}

// Subtracts the mean, and returns the sum of the squares of what is left.
template <int N>
__device__ __forceinline__ float centre(float (&values)[N], float mean) {
  float sum = 0;
#pragma unroll
  for (float& value : values) {
    value -= mean;
    sum = fmaf(value, value, sum);
  }
  return sum;
}

template <int N>
__device__ __forceinline__ void weigh(float (&values)[N], const float (&weights)[N], float offset,
                                      float gain) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= gain * (weights[i] + offset);
}

// Applies weights and bias of either type. `gain` includes `factor`.
template <class T, int N>
__device__ __forceinline__ void apply_affine(const Params& p, int column, float gain, float factor,
                                             float (&values)[N]) {
  float terms[N];
  gpu::load_weights<T>(p.weight, column, terms);
  weigh(values, terms, p.weight_offset, gain);
  if (p.bias.data == nullptr) return;
  gpu::load_weights<T>(p.bias, column, terms);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = fmaf(terms[i], factor, values[i]);
}

// kPlain: RMSNorm with weights of type T and no bias. Its weights load along with the row.
template <class T, int kPacks, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads) resident(const __grid_constant__ Work work) {
  gpu::release_next_grid_if_small();
  const Params& p = work.params;
  constexpr int N = gpu::kPackSize<T>;
  __shared__ RowSum sums[2];
  sums[0].clear_the_rest();
  if (!kPlain) sums[1].clear_the_rest();
  const Row<T> row(p);
  const auto column_of = [](int pack) -> int { return (pack * blockDim.x + threadIdx.x) * N; };
  const auto* weight = reinterpret_cast<const T*>(p.weight.data);
  const bool adds = p.residual.data != nullptr;
  if (kPlain && blockIdx.x == 0) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column_of(k) < p.shape.width) ptx::prefetch_l2(weight + column_of(k));
    }
  }
  gpu::wait_for_turn_with(row.x, row.residual, row.out);

  const int width = row.live_width(p);
  Loaded<T> x[kPacks];
  Loaded<T> residual[kPacks];
  Loaded<T> weights[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int column = column_of(k);
    if (column < width) x[k].load(row.x + column);
    if (column < width && adds) residual[k].load(row.residual + column);
    if (column < width && kPlain) weights[k].load(weight + column);
  }
  if (work.rows_ahead != 0 && threadIdx.x == 0 && width != 0) prefetch_row<T>(work);
  const float factor = p.scale.factor();

  float values[kPacks][N];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) x[k].to_floats(values[k]);
  if (adds) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      add_pack(residual[k], values[k]);
      if (column_of(k) < width) gpu::store_floats(values[k], row.residual + column_of(k));
    }
  }
  const float mean =
      !kPlain && p.centred ? sums[1](sum_of<kPacks * N>(&values[0][0])) * p.per_column : 0.0F;
  float squares[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) squares[k] = centre(values[k], column_of(k) < width ? mean : 0);
  const float gain = rsqrtf(fmaf(sums[0](sum_of<kPacks>(squares)), p.per_column, p.eps)) * factor;

#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    if constexpr (kPlain) {
      float terms[N];
      weights[k].to_floats(terms);
      weigh(values[k], terms, p.weight_offset, gain);
    } else {
      apply_affine<T>(p, min(column_of(k), p.shape.width - N), gain, factor, values[k]);
    }
  }
  gpu::with_output<T>(p.out.dtype, [&](auto store) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column_of(k) < width) store(values[k], row.out, column_of(k));
    }
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) streaming(const __grid_constant__ Work work) {
  const Params& p = work.params;
  __shared__ RowSum sums[2];
  for (RowSum& sum : sums) sum.clear_the_rest();
  const Row<T> row(p);
  gpu::wait_for_turn();

  const int width = row.live_width(p);
  const bool adds = p.residual.data != nullptr;
  // The residual is written in the last pass only, so every pass sees the unrounded sum.
  const auto each_pack = [&](auto&& step) {
    for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
      float values[N];
      Loaded<T, N> x;
      Loaded<T, N> residual;
      x.load(row.x + column);
      if (adds) residual.load(row.residual + column);
      x.to_floats(values);
      if (adds) add_pack(residual, values);
      step(column, values);
    }
  };
  float mean = 0;
  if (p.centred) {
    each_pack([&](int, float(&values)[N]) { mean += sum_of<N>(values); });
    mean = sums[0](mean) * p.per_column;
  }
  float squares = 0;
  each_pack([&](int, float(&values)[N]) { squares += centre(values, mean); });
  const float factor = p.scale.factor();
  const float gain = rsqrtf(fmaf(sums[1](squares), p.per_column, p.eps)) * factor;
  each_pack([&](int column, float(&values)[N]) {
    if (adds) gpu::store_floats(values, row.residual + column);
    centre(values, mean);
    apply_affine<T>(p, column, gain, factor, values);
    gpu::store_output<T>(values, p.out.dtype, row.out, column);
  });
}

template <auto Kernel>
void launch_rows(const Params& p, int items_per_row, Stream stream) {
  const int threads = min_of(gpu::threads_for(items_per_row), kMaxThreads);
  const int rows = threads <= kWarpThreads ? kNarrowRowThreads / threads : 1;
  const int64_t bytes_read =
      int64_t{p.shape.width} * element_bytes(p.x.dtype) * (p.residual.data != nullptr ? 2 : 1);
  const Work work{p, rows == 1 ? gpu::rows_to_prefetch_ahead(p.shape.rows(), bytes_read) : 0};
  gpu::launch<Kernel>({.grid = dim3(ceil_div(p.shape.rows(), rows)),
                       .block = dim3(threads, rows),
                       .stream = stream},
                      work);
}

template <class T, int kPacks>
void launch_resident(const Params& p, int packs, Stream stream) {
  const bool plain = !p.centred && p.bias.data == nullptr && p.weight.dtype == p.x.dtype;
  if (plain) return launch_rows<resident<T, kPacks, true>>(p, ceil_div(packs, kPacks), stream);
  launch_rows<resident<T, kPacks, false>>(p, ceil_div(packs, kPacks), stream);
}

}  // namespace

void run_on_gpu(const Params& p, Stream stream) {
  gpu::with_float_type(p.x.dtype, [&]<class T>(T) {
    constexpr int N = gpu::kPackSize<T>;
    bool aligned = p.shape.width % N == 0;
    for (const RowView* view : {&p.x, &p.residual, &p.out, &p.weight, &p.bias}) {
      aligned = aligned && rows_aligned(*view, N);
    }
    if (!aligned) return launch_rows<streaming<T, 1>>(p, ceil_div(p.shape.width, 4), stream);
    const int packs = p.shape.width / N;
    if (packs > kMaxPacks * kMaxThreads) return launch_rows<streaming<T, N>>(p, packs, stream);
    if (packs > 2 * kMaxThreads) return launch_resident<T, kMaxPacks>(p, packs, stream);
    // Two packs to a thread were the fastest or close to it at every row count, but for narrow
    // rows.
    if (packs > kWarpThreads) return launch_resident<T, 2>(p, packs, stream);
    launch_resident<T, 1>(p, packs, stream);
  });
}

}  // namespace octavo::norm
