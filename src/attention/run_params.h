// The checked arguments of a run, and the reads that every back end makes through them.
#pragma once

#include <cstdint>

#include "attention/logits.h"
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

// In RunParams::mask: whatever the plan says.
inline constexpr int kAsPlanned = -1;

struct RunParams {
  Geometry geometry;
  PlanView plan;
  Rows q;
  Rows out;
  Rows lse;   // data is null when it is not wanted.
  KvView kv;  // Its dtype is `dtype`, or FP8.
  struct {
    const void* data;
    int64_t size;  // Of one row.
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
  Mask mask;         // Read it through mask_in_force.
  float scale_log2;  // The part that the host knows. Read it through logit_scale.
  float out_scale;   // Likewise, through output_scale or finish.
  float lse_scale;   // From base 2 to the caller's.
  DType dtype;       // Of q and out: 16-bit, or on the CPU float32.
  // A row's bits must not depend on the other rows of its tile, on which of its key tiles need
  // masking, or on key tiles that it does not see. All work is then prefill, and none is split.
  bool batch_invariant;
  bool general_logits;   // There is a soft cap, ALiBi or a custom mask.
  bool has_head_values;  // There are sinks, or scales in device memory.

  float soft_cap;              // In natural units; 0: none.
  HeadValues logit_scales[2];  // For each KV head.
  HeadValues out_scales[2];    // For each KV head.
  HeadValues sinks;            // For each query head, in natural units.
  HeadValues alibi_slopes;     // Likewise.
  CustomMask custom_mask;

  OCTAVO_HD bool is_paged() const { return geometry.page_size != 0; }
  OCTAVO_HD bool has_fp8_cache() const { return kv.dtype != dtype; }

  OCTAVO_HD Mask mask_in_force(const PlanHeader& header) const {
    return {mask.causal == kAsPlanned ? header.causal : mask.causal,
            mask.window_left == kAsPlanned ? header.window_left : mask.window_left,
            mask.chunk_size == kAsPlanned ? header.chunk_size : mask.chunk_size, mask.skips_shared};
  }

  // What multiplies a product to give a plain logit in base 2. It is positive, so a kernel may take
  // the maximum, and mask with -inf, before scaling.
  OCTAVO_HD float logit_scale(int kv_head) const {
    if (!has_head_values) return scale_log2;
    const float scale =
        scale_log2 * logit_scales[0].at(kv_head, 1) * logit_scales[1].at(kv_head, 1);
    if (!(scale >= 0)) faults.report({FaultKind::kScaleSign, kv_head, -1, 0, 1});
    return scale >= 0x1p-126F ? scale : 0x1p-126F;
  }
  OCTAVO_HD LogitScale general_scale(int kv_head) const {
    const float cap = soft_cap * kLog2E;
    return {cap == 0 ? logit_scale(kv_head) : logit_scale(kv_head) / cap, cap};
  }
  OCTAVO_HD Bias bias(const Request& request, int token, int head) const {
    return {alibi_slopes.at(head, 0) * kLog2E, request.position + token};
  }

  // For a token below tokens_present. A mask too small for the request is a fault, and allows all.
  OCTAVO_HD MaskRow mask_row(const Request& request, int request_index, int token) const {
    const CustomMask& m = custom_mask;
    if (m.form == MaskForm::kNone) return {};
    MaskRow row{0, 1, 0};
    int64_t columns = request.kv_len;
    bool has_row = true;
    if (m.form == MaskForm::kFlat) {
      row.origin = plan.mask_starts[request_index] + token * columns;
      columns = plan.mask_starts[request_index] + request.q_len * columns;
    } else if (m.form == MaskForm::kDense) {
      row.origin = request_index * m.request_step + token * m.row_step;
      has_row = request_index < m.requests && token < m.rows;
    } else {
      row = {(request.q_begin + token) * m.row_step + geometry.dcp_rank - request.position,
             geometry.dcp_world.value(), geometry.keys_before(request.position)};
      columns =
          max_of(request.q_len, geometry.position_of(request.kv_len - 1) + 1 - request.position);
    }
    const bool fits =
        faults.expect(FaultKind::kMaskSize, request_index, columns, 0, has_row ? m.columns : 0);
    return fits ? row : MaskRow{};
  }

  OCTAVO_HD float output_scale(int kv_head) const {
    if (!has_head_values) return out_scale;
    return out_scale * out_scales[0].at(kv_head, 1) * out_scales[1].at(kv_head, 1);
  }
  // Once for each query vector that exists, after its last merge. It adds the sink and the scales.
  OCTAVO_HD Finish finish(int kv_head, int head, float lse_log2) const {
    const Finish plain{output_scale(kv_head), lse_log2};
    return sinks.data == nullptr ? plain : join_sink(plain, sinks.at(head, 0) * kLog2E);
  }

  // The query tokens of a request that q really has.
  OCTAVO_HD int tokens_present(const Request& request) const {
    return clamp_to(num_rows - request.q_begin, 0, request.q_len);
  }

  // Whether the request's first `keys` keys lie within the page table or the ragged tensors;
  // reports a fault if not. Ask before reading them: a request that fails sees no key.
  OCTAVO_HD bool keys_exist(const Request& request, int request_index, int keys) const {
    return keys_exist(request, request_index, keys, faults);
  }
  template <class Faults>
  OCTAVO_HD bool keys_exist(const Request& request, int request_index, int keys,
                            const Faults& sink) const {
    if (keys <= 0) return true;
    if (!is_paged()) {
      return sink.expect(FaultKind::kKvOffset, request_index, int64_t{request.kv_begin} + keys, 0,
                         kv.page_size);
    }
    return sink.expect(FaultKind::kTableIndex, request_index,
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
