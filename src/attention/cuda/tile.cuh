// Rows of queries, keys or values in shared memory, and how a warp fills them.
#pragma once

#include <numeric>

#include "attention/cuda/tile_rows.cuh"
#include "ptx/hints.cuh"
#include "ptx/shared.cuh"

namespace octavo::attention::cuda {

using ptx::uniform;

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

  // The address `rows` and `chunks` further on. They must share no bit with the row and the chunk
  // at `address`. For constants this takes fewer instructions and registers than `at`.
  static __device__ __forceinline__ uint32_t beyond(uint32_t address, int rows, int chunks) {
    const uint32_t offset = at(rows, chunks);
    return (address ^ offset % 128) + offset / 128 * 128;
  }
};

// kRows rows of global memory. Lane i holds the address of row i.
struct WarpRows {
  const char* own;
  uint32_t present;  // A bit for each row.
  int width;         // In chunks. The rest of a row is absent.
};

// Shares the chunks of kRows rows among a warp, at most kMostLanes lanes to a row:
// visit(a chunk's address in `tile`, its global address, whether it is present).
template <int kRows, class Layout, int kMostLanes, int kChunks = Layout::kChunks, class Visit>
__device__ __forceinline__ void for_each_chunk(uint32_t tile, const WarpRows& rows,
                                               const Visit& visit,
                                               uint32_t lane = threadIdx.x % 32) {
  constexpr int kLanes = std::gcd(kChunks, kMostLanes);
  const int first_row = lane / kLanes;
  const int first_chunk = lane % kLanes;
  const uint32_t first = tile + Layout::at(first_row, first_chunk);
#pragma unroll
  for (int i = 0; i < kRows; i += 32 / kLanes) {
    const char* row = shuffle_pointer(rows.own, first_row + i) + 16 * first_chunk;
#pragma unroll
    for (int j = 0; j < kChunks; j += kLanes) {
      const uint32_t present = first_chunk + j < rows.width ? rows.present >> first_row : 0;
      visit(Layout::beyond(first, i, j), row + 16 * j, (present & 1U << i) != 0);
    }
  }
}

}  // namespace octavo::attention::cuda
