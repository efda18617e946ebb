// Tensor maps, which tell the tensor memory accelerator how a tensor lies in memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace octavo::gpu {

struct MapAxis {
  int64_t size;
  int64_t stride;  // In bytes; ignored for the innermost axis.
  int box;         // Elements that one copy moves along it.
};

inline bool is_map_stride(int64_t bytes) {
  return bytes >= 0 && bytes < (int64_t{1} << 40) && bytes % 16 == 0;
}

// A map of 16-bit elements whose boxes land under the 128-byte swizzle. Axes run from the
// innermost, and none is empty.
CUtensorMap make_tensor_map(const void* base, std::initializer_list<MapAxis> axes);

inline constexpr int64_t kOffsetDigit = int64_t{1} << 30;

// A map for ptx::row_box: boxes of 64 channels by `box_rows` rows, anywhere at all. `base` must
// be mapped memory, because TMA may touch it even for a box that reads nothing.
inline CUtensorMap make_row_map(const void* base, int channels, int box_rows, int64_t row_stride) {
  return make_tensor_map(base, {{channels, 0, 64},
                                {box_rows, row_stride, box_rows},
                                {kOffsetDigit, 16, 1},
                                {kOffsetDigit, 16 * kOffsetDigit, 1}});
}

// The same for ptx::load_panels: rows of `panels` times 64 channels, of which a box takes
// `box_panels`.
inline CUtensorMap make_panel_map(const void* base, int panels, int box_panels, int box_rows,
                                  int64_t row_stride) {
  return make_tensor_map(base, {{64, 0, 64},
                                {box_rows, row_stride, box_rows},
                                {panels, 128, box_panels},
                                {kOffsetDigit, 16, 1},
                                {kOffsetDigit, 16 * kOffsetDigit, 1}});
}

}  // namespace octavo::gpu
