// The checked arguments of a run, and the reads that every back end makes through them.
#pragma once

#include <cstdint>

#include "attention/work.h"
#include "core/fault.h"
#include "core/kv_view.h"

namespace octavo::attention {

// q, out or lse: [rows, heads, ...]. Strides are in bytes.
struct Rows {
  char* data = nullptr;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  OCTAVO_HD char* at(int64_t row, int head) const {
    return data + row * row_stride + head * head_stride;
  }
};

struct RunParams {
  Geometry geometry;
  PlanView plan;
  Rows q;
  Rows out;
  Rows lse;  // data is null when it is not wanted.
  KvView kv;
  // One row of the page table.
  struct {
    const void* data;
    int64_t size;
    int rank;
    bool wide;  // int64
  } page_table;
  int64_t page_id_step;    // In bytes.
  int64_t table_row_step;  // In bytes; 0 for a CSR table.
  int64_t table_rows;
  Divisor by_page_size;
  Divisor by_pack;
  float* decode_partials;
  float* prefill_partials;
  FaultSink faults;
  int num_rows;  // Of q.
  int num_teams;
  int causal;        // -1: as planned.
  float scale_log2;  // Positive. Softmax runs in base 2.
  float out_scale;
  float lse_scale;  // From base 2 to the caller's.

  OCTAVO_HD bool is_paged() const { return geometry.page_size != 0; }
  OCTAVO_HD bool is_causal(const PlanHeader& header) const {
    return (causal < 0 ? header.causal : causal) != 0;
  }

  // The query tokens of a request that q really has.
  OCTAVO_HD int tokens_present(const Request& request) const {
    return clamp_to(num_rows - request.q_begin, 0, request.q_len);
  }

  // Whether the request's first `keys` keys lie within the page table or the ragged tensors;
  // reports a fault if not. Ask before reading them: a request that fails sees no key.
  OCTAVO_HD bool keys_exist(const Request& request, int request_index, int keys) const {
    if (keys <= 0) return true;
    if (!is_paged()) {
      return faults.expect(FaultKind::kKvOffset, request_index, int64_t{request.kv_begin} + keys, 0,
                           kv.page_size);
    }
    return faults.expect(FaultKind::kTableIndex, request_index,
                         int64_t{request.kv_begin} + by_page_size.divide(keys - 1), 0,
                         (request_index < table_rows ? page_table.size : 0) - 1);
  }

  // Where a request's page ids start. They lie `page_id_step` bytes apart.
  OCTAVO_HD const char* first_page_id(const Request& request, int request_index) const {
    return static_cast<const char*>(page_table.data) + request_index * table_row_step +
           request.kv_begin * page_id_step;
  }

  // Reports a fault for an id outside the pool. Such a page must not be read.
  OCTAVO_HD bool page_exists(int64_t id, int request_index) const {
    return faults.expect(FaultKind::kPageId, request_index, id, 0, kv.num_pages - 1);
  }

  // Where a key lies: pass both fields to KvPlane::row. A page of -1 must not be read.
  struct Place {
    int64_t page;
    int64_t token;
  };
  OCTAVO_HD Place place_of(const Request& request, int request_index, int key) const {
    if (!is_paged()) return {0, int64_t{request.kv_begin} + key};
    const int page = by_page_size.divide(key);
    const char* entry = first_page_id(request, request_index) + page * page_id_step;
    const int64_t id = page_table.wide ? *reinterpret_cast<const int64_t*>(entry)
                                       : *reinterpret_cast<const int32_t*>(entry);
    return {page_exists(id, request_index) ? id : -1, key - page * geometry.page_size};
  }

  // Rows from this one on may belong to no request.
  OCTAVO_HD int first_unowned_row(const PlanHeader& header) const {
    return header.has_gaps != 0 ? 0 : header.num_rows;
  }

  // Such a row gets output 0 and LSE -inf.
  OCTAVO_HD bool is_unowned(const PlanHeader& header, int row) const {
    if (row >= header.num_rows) return true;
    for (int i = 0; i < header.num_requests; ++i) {
      const Request& request = plan.requests[i];
      if (row >= request.q_begin && row - request.q_begin < request.q_len) return false;
    }
    return true;
  }

  // Reports what the host cannot see when a graph replays: a plan for the other form of table, and
  // the first request that has rows beyond q. One thread calls it in each run.
  OCTAVO_HD void check_plan(const PlanHeader& header) const {
    if (is_paged() && header.num_requests > 0) {
      faults.expect(FaultKind::kTableRank, 0, page_table.rank, header.table_rank,
                    header.table_rank);
    }
    if (header.num_rows <= num_rows) return;
    for (int i = 0; i < header.num_requests; ++i) {
      const Request& request = plan.requests[i];
      if (request.q_begin + request.q_len <= num_rows) continue;
      faults.report({FaultKind::kQueryRows, i, header.num_rows, 0, num_rows});
      return;
    }
  }
};

}  // namespace octavo::attention
