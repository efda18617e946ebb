// Booleans to bit masks.
#pragma once

#include "octavo/tensor.h"

namespace octavo {

struct PackBitsArgs {
  Tensor bits;  ///< [n] or [rows, n] of bool or uint8. Anything but 0 is a set bit.
  Tensor out;   ///< uint8, with ceil(n / 8) in place of n. Spare bits are 0.
  bool high_bit_first = false;
  /// Optional, [segments + 1] each, for one-dimensional `bits`: segment i starts at bits[indptr[i]]
  /// and fills `out` from out_indptr[i] to out_indptr[i + 1]. `out` may then have any length.
  Tensor indptr;
  Tensor out_indptr;
};

void pack_bits(const PackBitsArgs& args, Stream stream = nullptr);

}  // namespace octavo
