// Joining keys: x runs over the words of a head, the widest that every address allows, and y over
// heads. A thread has several heads' loads in flight before it stores.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "mla/concat.h"

namespace octavo::mla {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsEach = 4;

template <class Word>
__global__ void __launch_bounds__(kThreads) concat_kernel(const __grid_constant__ ConcatParams p) {
  constexpr int kBytes = sizeof(Word);
  const int first_row = blockIdx.x * blockDim.y * kRowsEach + threadIdx.y;
  gpu::wait_for_turn();
  const int rows = p.live_heads();
#pragma unroll 1
  for (int byte = threadIdx.x * kBytes; byte < p.shape.width; byte += blockDim.x * kBytes) {
    const bool in_nope = byte < p.nope_bytes;
    const RowView from = in_nope ? p.nope : p.rope;
    const int offset = in_nope ? byte : byte - p.nope_bytes;
    Word words[kRowsEach];
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = first_row + i * blockDim.y;
      if (row < rows) words[i] = *reinterpret_cast<Word*>(from.row(p.shape.index(row)) + offset);
    }
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = first_row + i * blockDim.y;
      if (row < rows) *reinterpret_cast<Word*>(p.out.row(p.shape.index(row)) + byte) = words[i];
    }
  }
}

template <class Word>
void launch(const ConcatParams& p, Stream stream) {
  const int width = min_of<int>(p.shape.width / sizeof(Word), kThreads);
  const int height = kThreads / width;
  gpu::launch<concat_kernel<Word>>(
      {dim3(ceil_div(p.shape.rows(), height * kRowsEach)), dim3(width, height), 0, stream}, p);
}

}  // namespace

void concat_on_gpu(const ConcatParams& p, Stream stream) {
  const bool aligned = gpu::all_aligned(16, p.nope_bytes, p.shape.width) &&
                       rows_aligned(p.nope, 16) && rows_aligned(p.rope, 16) &&
                       rows_aligned(p.out, 16);
  if (aligned) return launch<uint4>(p, stream);
  launch<uint8_t>(p, stream);
}

}  // namespace octavo::mla
