// Appending: x runs over the pieces of one token's heads, y over tokens. A thread moves one piece
// of K and one of V, the widest that every address allows.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "kv_cache/append.h"

namespace octavo::kv_cache {
namespace {

constexpr int kThreads = 256;

template <class Word>
class CopiedPiece {
 public:
  static constexpr int kBytes = sizeof(Word);

  __device__ void load(const AppendSide& side, int64_t token, int head, int piece) {
    word_ = reinterpret_cast<const Word*>(side.tokens.row(0, token, head))[piece];
  }

  __device__ void store(DType /*dtype*/, char* row, int piece) const {
    reinterpret_cast<Word*>(row)[piece] = word_;
  }

 private:
  Word word_;
};

template <class T, int N>
class ConvertedPiece {
 public:
  static constexpr int kBytes = N * sizeof(T);

  __device__ void load(const AppendSide& side, int64_t token, int head, int piece) {
    elements_.load(reinterpret_cast<const T*>(side.tokens.row(0, token, head)) + piece * N);
    factor_ = side.scale.factor(head);
  }

  __device__ void store(DType dtype, char* row, int piece) const {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = elements_[i] * factor_;
    gpu::store_output<T>(values, dtype, row, piece * N);
  }

 private:
  gpu::Loaded<T, N> elements_;
  float factor_;
};

struct KernelParams {
  AppendParams op;
  int k_pieces;  // In a head.
  int v_pieces;
  Divisor head_pieces;  // The larger of those.
  int token_pieces;
};

template <class Piece>
__global__ void __launch_bounds__(kThreads, 5)
    append_kernel(const __grid_constant__ KernelParams p) {
  const AppendParams& op = p.op;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  gpu::wait_for_turn();
  if (token >= live_rows(op.num_rows, op.num_tokens)) return;
#pragma unroll 1
  for (int index = threadIdx.x; index < p.token_pieces; index += blockDim.x) {
    const int head = p.head_pieces.divide(index);
    const int piece = index - head * p.head_pieces.value();
    // These loads are in flight while the chain of index loads resolves.
    Piece k;
    Piece v;
    k.load(op.k, token, head, min_of(piece, p.k_pieces - 1));
    v.load(op.v, token, head, min_of(piece, p.v_pieces - 1));
    const Place place = op.locator.find(token, op.faults, index == 0);
    if (!place.valid()) return;
    if (piece < p.k_pieces) {
      k.store(op.cache_dtype, op.k.cache.row(place.page, place.offset, head), piece);
    }
    if (piece < p.v_pieces) {
      v.store(op.cache_dtype, op.v.cache.row(place.page, place.offset, head), piece);
    }
  }
}

bool is_aligned(const KvPlane& plane, int bytes) {
  return gpu::all_aligned(bytes, plane.data, plane.page_stride, plane.token_stride,
                          plane.head_stride);
}

// Returns false, and launches nothing, if some address is not aligned to a Piece.
template <class Piece>
bool try_launch(const AppendParams& op, Stream stream) {
  const int bytes = element_bytes(op.token_dtype);
  const int stored_bytes = Piece::kBytes * element_bytes(op.cache_dtype) / bytes;
  for (const AppendSide* side : {&op.k, &op.v}) {
    if (side->head_dim * bytes % Piece::kBytes != 0 || !is_aligned(side->tokens, Piece::kBytes) ||
        !is_aligned(side->cache, stored_bytes)) {
      return false;
    }
  }
  const int k_pieces = op.k.head_dim * bytes / Piece::kBytes;
  const int v_pieces = op.v.head_dim * bytes / Piece::kBytes;
  const int head_pieces = max_of(k_pieces, v_pieces);
  const int token_pieces = head_pieces * op.num_heads;
  const int width = min_of(token_pieces, kThreads);
  const int tokens_per_block = kThreads / width;
  gpu::launch<append_kernel<Piece>>(
      {.grid = dim3(ceil_div<int64_t>(op.num_tokens, tokens_per_block)),
       .block = dim3(width, tokens_per_block),
       .stream = stream},
      KernelParams{op, k_pieces, v_pieces, Divisor(head_pieces), token_pieces});
  return true;
}

template <class... Pieces>
void launch_first_that_fits(const AppendParams& op, Stream stream) {
  static_cast<void>((try_launch<Pieces>(op, stream) || ...));
}

}  // namespace

void append_on_gpu(const AppendParams& params, Stream stream) {
  if (!params.converts) {
    return launch_first_that_fits<CopiedPiece<uint4>, CopiedPiece<uint32_t>, CopiedPiece<uint8_t>>(
        params, stream);
  }
  gpu::with_float_type(params.token_dtype, [&]<class T>(T) {
    launch_first_that_fits<ConvertedPiece<T, gpu::kPackSize<T>>, ConvertedPiece<T, 1>>(params,
                                                                                       stream);
  });
}

}  // namespace octavo::kv_cache
