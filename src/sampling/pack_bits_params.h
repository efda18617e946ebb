// Checked arguments of pack_bits, and the rule for one byte that both back ends run.
#pragma once

#include <cstdint>

#include "sampling/views.h"

namespace octavo::sampling {

struct PackBitsParams {
  Rows bits;
  Rows out;
  int64_t num_rows = 0;
  int64_t row_bits = 0;
  int64_t row_bytes = 0;
  bool high_bit_first = false;
  IndexView indptr;
  IndexView out_indptr;
  FaultSink faults;

  OCTAVO_HD int64_t num_segments() const { return indptr.present ? indptr.size - 1 : 0; }

  OCTAVO_HD bool check_segment(int64_t i, const Guard& guard) const {
    const int64_t first_bit = indptr[i];
    const int64_t first_byte = out_indptr[i];
    if (!guard.expect(FaultKind::kSegmentBits, i, first_bit, 0, row_bits) ||
        !guard.expect(FaultKind::kSegmentBits, i, indptr[i + 1], first_bit, row_bits) ||
        !guard.expect(FaultKind::kSegmentBytes, i, first_byte, 0, row_bytes)) {
      return false;
    }
    const int64_t bytes = ceil_div<int64_t>(indptr[i + 1] - first_bit, 8);
    return guard.expect(FaultKind::kSegmentBytes, i, out_indptr[i + 1], first_byte + bytes,
                        row_bytes);
  }

  // Writes one byte. With segments, a byte that belongs to none is left alone.
  OCTAVO_HD void pack(int64_t row, int64_t byte) const {
    int64_t first = byte * 8;
    int64_t end = row_bits;
    if (indptr.present) {
      int64_t low = 0;
      int64_t high = num_segments();
      while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        (out_indptr[middle] <= byte ? low : high) = middle;
      }
      if (high == 0 || byte < out_indptr[low] || byte >= out_indptr[high]) return;
      const bool sound = check_segment(low, {faults, false});
      first = sound ? indptr[low] + (byte - out_indptr[low]) * 8 : 0;
      end = sound ? indptr[high] : 0;
    }
    const uint8_t* from = bits.row<const uint8_t>(row);
    unsigned packed = 0;
    for (int i = 0; i < 8; ++i) {
      const bool set = first + i < end && from[first + i] != 0;
      packed |= static_cast<unsigned>(set) << (high_bit_first ? 7 - i : i);
    }
    out.row<uint8_t>(row)[byte] = static_cast<uint8_t>(packed);
  }
};

namespace cpu {
void pack_bits(const PackBitsParams& params);
}

namespace cuda {
void pack_bits(const PackBitsParams& params, Stream stream);
}

}  // namespace octavo::sampling
