// Rows of queries, keys or values in shared memory, and how a warp fills them.
#pragma once

#include <numeric>

#include "attention/cuda/fragments.cuh"
#include "ptx/shared.cuh"

namespace octavo::attention::cuda {

// Swizzled so that the same 16-byte chunk of 8 neighbouring rows falls into different banks.
template <int kRowBytes>
struct Tile {
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kPitch = kRowBytes == 64 ? 64 : round_up(kRowBytes, 128);

  static __device__ __forceinline__ uint32_t at(int row, int chunk) {
    if constexpr (kPitch == 64) {
      return row * kPitch + ((chunk ^ (row >> 1 & 3)) << 4);
    } else {
      return ptx::swizzled<kPitch>(row, chunk);
    }
  }

  // The address `rows`, a multiple of 8, and `chunks` further on. `chunks` must share no bit with
  // the chunk at `address`. For constants this takes few registers, which `at` would not.
  static __device__ __forceinline__ uint32_t beyond(uint32_t address, int rows, int chunks) {
    return (address ^ chunks % 8 << 4) + rows * kPitch + chunks / 8 * 128;
  }
};

// kRows rows of global memory. Lane i holds the address of row i.
struct WarpRows {
  const char* own;
  uint32_t present;  // A bit for each row.
  int width;         // In chunks. The rest of a row is absent.
};

// Shares the chunks of kRows rows among a warp, at most kMostLanes lanes to a row:
// visit(row, chunk, the chunk's global address, whether it is present).
template <int kRows, int kChunks, int kMostLanes, int kChunkBytes = 16, class Visit>
__device__ __forceinline__ void for_each_chunk(const WarpRows& rows, const Visit& visit) {
  constexpr int kLanes = max_of(std::gcd(kChunks, kMostLanes), 32 / kRows);
  const int first_row = threadIdx.x % 32 / kLanes;
  const int first_chunk = threadIdx.x % kLanes;
#pragma unroll
  for (int i = 0; i < kRows; i += 32 / kLanes) {
    const char* row = shuffle_pointer(rows.own, first_row + i) + kChunkBytes * first_chunk;
#pragma unroll
    for (int j = 0; j < kChunks; j += kLanes) {
      const uint32_t present = first_chunk + j < rows.width ? rows.present >> first_row : 0;
      visit(first_row + i, first_chunk + j, row + kChunkBytes * j, (present >> i & 1) != 0);
    }
  }
}

}  // namespace octavo::attention::cuda
