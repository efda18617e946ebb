// Appending: x runs over the words of one token's heads, y over tokens. A thread moves one word of
// K and one of V, the widest that every address allows.
#include "core/cuda/floats.cuh"
#include "core/cuda/launch.cuh"
#include "kv_cache/append.h"
#include "ptx/grid.cuh"

namespace octavo::kv_cache {
namespace {

constexpr int kThreads = 256;

struct KernelParams {
  AppendParams op;
  Divisor head_words;
  int token_words;
};

template <class Word>
__global__ void __launch_bounds__(kThreads, 6)
    append_kernel(const __grid_constant__ KernelParams p) {
  const AppendParams& op = p.op;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (token >= live_rows(op.num_rows, op.num_tokens)) return;
#pragma unroll 1
  for (int word = threadIdx.x; word < p.token_words; word += blockDim.x) {
    const int head = p.head_words.divide(word);
    const int column = word - head * p.head_words.value();
    // These loads are in flight while the chain of index loads resolves.
    const Word k = reinterpret_cast<const Word*>(op.new_k.row(0, token, head))[column];
    const Word v = reinterpret_cast<const Word*>(op.new_v.row(0, token, head))[column];
    const Place place = op.locator.find(token, op.faults, word == 0);
    if (!place.valid()) return;
    reinterpret_cast<Word*>(op.cache.k.row(place.page, place.offset, head))[column] = k;
    reinterpret_cast<Word*>(op.cache.v.row(place.page, place.offset, head))[column] = v;
  }
}

// Returns false, and launches nothing, if some address is not aligned to a Word.
template <class Word>
bool try_launch(const AppendParams& op, Stream stream) {
  constexpr int kBytes = sizeof(Word);
  for (const KvPlane& plane : {op.new_k, op.new_v, op.cache.k, op.cache.v}) {
    if (!gpu::all_aligned(kBytes, plane.data, plane.page_stride, plane.token_stride,
                          plane.head_stride, op.head_bytes)) {
      return false;
    }
  }
  const int head_words = op.head_bytes / kBytes;
  const int token_words = head_words * static_cast<int>(op.cache.num_heads);
  const int width = min_of(token_words, kThreads);
  const int tokens_per_block = kThreads / width;
  gpu::launch<append_kernel<Word>>(
      {.grid = dim3(ceil_div<int64_t>(op.num_tokens, tokens_per_block)),
       .block = dim3(width, tokens_per_block),
       .stream = stream},
      KernelParams{op, Divisor(head_words), token_words});
  return true;
}

}  // namespace

void append_on_gpu(const AppendParams& params, Stream stream) {
  if (try_launch<uint4>(params, stream) || try_launch<uint32_t>(params, stream)) return;
  try_launch<uint8_t>(params, stream);
}

}  // namespace octavo::kv_cache
