// Checked arguments of top_k, and its index rules for both back ends.
#pragma once

#include <cstdint>

#include "sampling/views.h"

namespace octavo::sampling {

// The part of a row that is ranked, and where its positions lead.
struct Window {
  int start;
  int length;
  int64_t offset;  // Added to positions; with a page table, the first column.
  int64_t table_row;
};

struct TopKParams {
  Rows scores;
  DType dtype = DType::kFloat32;
  int width = 0;
  int k = 0;
  bool sorted = false;
  bool prefer_last = false;
  IndexView row_count;
  int64_t num_rows = 0;
  IndexView starts;
  IndexView lengths;
  IndexView offsets;  // With a page table: table_starts.
  IndexMatrix page_table;
  IndexView table_rows;
  int64_t table_height = 0;
  int64_t table_width = 0;
  int page_size = 1;
  IndexMatrix indices;
  IndexMatrix positions;
  Rows values;
  FaultSink faults;

  // Empty after a fault.
  OCTAVO_HD Window window(int64_t row, const Guard& guard) const {
    const int64_t start = starts.present ? starts[row] : 0;
    const int64_t offset = offsets.present ? offsets[row] : 0;
    const int64_t table_row = table_rows.present ? table_rows[row] : row;
    if (!guard.expect(FaultKind::kWindowStart, row, start, 0, width)) return {};
    const int64_t length = lengths.present ? lengths[row] : width - start;
    if (!guard.expect(FaultKind::kWindowLength, row, length, 0, width - start)) return {};
    if (page_table.present && length > 0) {
      if (!guard.expect(FaultKind::kTableRow, row, table_row, 0, table_height - 1) ||
          !guard.expect(FaultKind::kTableStart, row, offset, 0, table_width) ||
          !guard.expect(FaultKind::kWindowLength, row, length, 0,
                        (table_width - offset) * page_size)) {
        return {};
      }
    }
    return {static_cast<int>(start), static_cast<int>(length), offset, table_row};
  }

  // Writes the index outputs of one result. A position of -1 is padding.
  OCTAVO_HD void write(int64_t row, const Window& window, int column, int position) const {
    if (positions.present) positions.set(row, column, position);
    indices.set(row, column, position < 0 ? -1 : translate(row, window, position));
  }

 private:
  OCTAVO_HD int64_t translate(int64_t row, const Window& window, int position) const {
    const int64_t largest = indices.wide ? INT64_MAX : INT32_MAX;
    if (!page_table.present) {
      const bool fits =
          faults.expect(FaultKind::kWindowOffset, row, window.offset, -largest, largest - position);
      return fits ? window.offset + position : -1;
    }
    const int64_t page = page_table.get(window.table_row, window.offset + position / page_size);
    const int slot = position % page_size;
    const int64_t last_page = indices.wide ? INT32_MAX : (INT32_MAX - slot) / page_size;
    return faults.expect(FaultKind::kPageId, row, page, 0, last_page) ? page * page_size + slot
                                                                      : -1;
  }
};

namespace cpu {
void top_k(const TopKParams& params);
}

namespace cuda {
void top_k(const TopKParams& params, Stream stream);
}

}  // namespace octavo::sampling
