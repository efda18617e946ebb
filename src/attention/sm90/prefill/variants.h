// The built variants of the Hopper prefill kernel.
#pragma once

#include <array>

namespace octavo::attention::sm90 {

// A group of variants, built by one source for float16 and bfloat16 queries.
struct Tiling {
  int dim;  // Geometry::tile_dim.
  int dim_v;
  bool fp8;
  int rows;          // Geometry::prefill_rows.
  int keys;          // In a tile.
  int general_keys;  // The same with general logits, which take more registers. 0: not built.
  int q_stages;
  int kv_stages;

  constexpr int keys_for(bool general) const { return general ? general_keys : keys; }
  // Whether shared memory has room for the output to pass through.
  constexpr bool stages_output() const { return dim <= (fp8 ? 64 : 128); }
};

// Shared memory bounds the stages; registers, and from 256 channels shared memory too, the keys.
// Heads of 64 are bound by the softmax, so they get a third warpgroup.
// clang-format off
inline constexpr std::array kTilings{
    //     dim  dim_v fp8    rows keys general q_stages kv_stages
    Tiling{64,  64,   false, 192, 128, 96,     2,       4},
    Tiling{64,  64,   true,  192, 96,  64,     2,       4},
    Tiling{128, 128,  false, 128, 128, 128,    2,       2},
    Tiling{128, 128,  true,  128, 128, 128,    2,       2},
    Tiling{192, 128,  false, 128, 128, 0,      1,       2},
    Tiling{256, 256,  false, 128, 80,  64,     1,       2},
    Tiling{256, 256,  true,  128, 64,  48,     1,       2},
    Tiling{512, 512,  false, 64,  32,  0,      1,       2},
};
// clang-format on

// An index into kTilings, or -1.
constexpr int find_tiling(int dim, bool fp8) {
  for (int i = 0; i < static_cast<int>(kTilings.size()); ++i) {
    if (kTilings[i].dim == dim && kTilings[i].fp8 == fp8) return i;
  }
  return -1;
}

}  // namespace octavo::attention::sm90
