// The vectorised passes over a row. A staged row is float, in whole groups, with -inf in place of
// NaN, of tokens that the mask forbids, and of those past the end.
#pragma once

#include <cstdint>

#include "sampling/rules.h"

namespace octavo::sampling::cpu {

inline constexpr int kGroupTokens = 64;

struct Source {
  DType dtype = DType::kFloat32;
  const void* scores = nullptr;
  const void* minus = nullptr;       // Optional; subtracted from the scores.
  const uint8_t* allowed = nullptr;  // Optional.
  int length = 0;
};

// Also finds the maximum of each group. Returns whether it met a NaN.
bool stage(const Source& source, float* staged, float* group_max);

// The mass of each group's tokens from `floor` up. Returns their sum.
Mass weigh_groups(const float* staged, const float* group_max, int num_groups, float floor,
                  const Weigher& weigh, Mass* group_mass);

// Writes the first `length` scores, or with `weigh` their probabilities, if they reach `floor`;
// else -inf or 0.
void write_from(const float* staged, int length, float floor, const Weigher* weigh, float factor,
                DType dtype, void* out);

}  // namespace octavo::sampling::cpu
