// The checked arguments of an MLA run, and the reads that every back end makes through them.
//
// A request's query vectors are numbered token * heads + head, and all of them read the same keys.
// A key is a latent vector and a rotary part; its value is the latent vector again.
#pragma once

#include <cmath>
#include <cstdint>

#include "batch/lengths.h"
#include "core/fault.h"
#include "core/index_view.h"
#include "octavo/tensor.h"

namespace octavo::mla {

inline constexpr int kLatent = 512;
inline constexpr int kRotary = 64;
inline constexpr int kWidth = kLatent + kRotary;
inline constexpr int kScaleGroup = 128;  // Latent channels that share a scale.
inline constexpr int kScaleGroups = kLatent / kScaleGroup;

// [outer, inner, ...]: rows and heads of a query tensor, or pages and tokens of a cache. Strides
// are in bytes. `data` is null for a tensor that is absent.
struct Plane {
  char* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;

  OCTAVO_HD char* at(int64_t outer, int64_t inner) const {
    return data + outer * outer_stride + inner * inner_stride;
  }
  // Whether every row starts on a boundary of `bytes`.
  bool is_aligned(int bytes = 16) const {
    return (reinterpret_cast<intptr_t>(data) | outer_stride | inner_stride) % bytes == 0;
  }
};

struct Cache {
  Plane latent;
  Plane rotary;
  Plane scales;        // Only beside an FP8 latent: a float32 for each kScaleGroup channels.
  DType latent_dtype;  // That of q, or FP8.
  DType rotary_dtype;  // That of q, or of the latent.
  float rotary_scale;  // Multiplies an FP8 rotary part.
  int num_pages;
  Divisor page_size;
};

// A product, two factors of which may lie on the device.
struct Scale {
  float value = 1;
  const float* factor = nullptr;
  const float* cache_factor = nullptr;

  OCTAVO_HD float load() const {
    return value * (factor != nullptr ? *factor : 1) *
           (cache_factor != nullptr ? *cache_factor : 1);
  }
};

// The checked lengths of a request. One whose query offsets are bad has q_len -1.
struct alignas(16) Request {
  int q_begin;
  int q_len;
  int kv_begin;  // Its first entry of a CSR table, or 0 in a dense one.
  int kv_len;
};

// What a plan leaves in the state tensor, before its requests. Zeros are a plan with no requests.
struct alignas(16) PlanHeader {
  int num_requests;
  int causal;
  int table_rank;
};

// Takes the place of a FaultSink where another thread reports the same faults.
struct Unreported {
  static OCTAVO_HD bool expect(FaultKind /*kind*/, int64_t /*item*/, int64_t found, int64_t low,
                               int64_t high) {
    return found >= low && found <= high;
  }
};

template <class Faults>
OCTAVO_HD Request read_request(const batch::Lengths& lengths, int i, const Faults& faults) {
  const batch::Span queries = lengths.queries(i, faults);
  const batch::Span keys = lengths.keys(i, faults);
  return {queries.begin, queries.valid ? queries.length : -1, keys.begin, keys.length};
}

struct Share;

// How the work is spread. See schedule.h.
struct Workers {
  int tile_rows;  // Query vectors that a worker takes at once.
  int team_size;
  int num_teams;
  int split_teams;     // Teams whose partial results fit the scratch.
  int split_cost;      // What splitting and merging add to a run, in blocks.
  Share* shares;       // Two for each worker of those teams, in scratch.
  float* partials;     // As many.
  uint64_t* meetings;  // One for each of those workers. See sm90/meeting.cuh.
  bool rereads_keys;   // Requests typically have more tiles than a team takes at once.
  Divisor by_team_size;
  Divisor by_unit_rows;   // tile_rows * team_size
  int segment_cost = 2;   // Loading the queries and storing the results, in blocks.
  int shortest_part = 2;  // Of an even split, in blocks.
};

struct RunParams {
  Plane q_latent;
  Plane q_rotary;
  Plane out;
  Plane lse;
  DType dtype;  // Of q and out.
  int num_rows;
  Divisor num_heads;
  Cache cache;

  // The requests: those of a plan, or without one (null) `lengths`. Sparse attention has a request
  // for each query token; its `lengths` hold only their number, the top-k as kv_len, and as
  // kv_lens any counts, each of which bounds a run of rows.
  const PlanHeader* plan;
  batch::Lengths lengths;
  Divisor rows_per_count;
  int causal;  // -1: as planned.

  // A dense table, a CSR table or sparse attention's slots. `table` is one row of it.
  IndexView table;
  int64_t table_row_stride;  // In elements; 0 for a CSR table.
  int64_t table_rows;
  int table_rank;
  bool sparse;         // Entries are slots, page * page_size + token, and -1 is no key.
  Divisor entry_keys;  // Keys that an entry names: a page of them, or 1 if sparse.

  // Decode context parallelism: local key j is key j * world + rank of the whole request.
  Divisor world;
  int rank;
  IndexView global_lens;  // One for each request. Absent: its kv_len.

  Scale logit_scale;  // Includes log2(e): softmax runs in base 2.
  Scale out_scale;
  float lse_scale;     // From base 2 to the caller's.
  const float* sinks;  // Optional and dense: a natural-log logit for each head.

  Workers workers;
  FaultSink faults;

  OCTAVO_HD int num_requests() const {
    return plan != nullptr ? plan->num_requests : lengths.num_requests;
  }
  OCTAVO_HD bool is_causal() const { return (causal < 0 ? plan->causal : causal) != 0; }

  // Positive whatever lies on the device, so a kernel may take the maximum, and mask with -inf,
  // before scaling.
  OCTAVO_HD float positive_logit_scale() const { return fmaxf(logit_scale.load(), 1e-30F); }

  // The row of q and the head of a query vector.
  struct Vector {
    int token;
    int head;
  };
  OCTAVO_HD Vector vector_at(int index) const {
    const int token = num_heads.divide(index);
    return {token, index - token * num_heads.value()};
  }

  template <class Faults>
  OCTAVO_HD Request request(int i, const Faults& sink) const {
    if (sparse) {
      const IndexView& counts = lengths.kv_lens;
      const int64_t count = counts.present ? counts[rows_per_count.divide(i)] : lengths.kv_len;
      const bool valid = sink.expect(FaultKind::kKvLength, i, count, 0, limits::kMaxSequenceLength);
      return {i, 1, 0, valid ? min_of(static_cast<int>(count), lengths.kv_len) : 0};
    }
    return plan != nullptr ? reinterpret_cast<const Request*>(plan + 1)[i]
                           : read_request(lengths, i, sink);
  }

  // Whether the table and the global lengths have all that a request needs.
  template <class Faults>
  OCTAVO_HD bool keys_exist(const Request& request, int i, const Faults& sink) const {
    if (request.kv_len == 0) return true;
    return sink.expect(FaultKind::kTableIndex, i,
                       int64_t{request.kv_begin} + entry_keys.divide(request.kv_len - 1), 0,
                       (i < table_rows ? table.size : 0) - 1) &&
           (!global_lens.present ||
            sink.expect(FaultKind::kGlobalLength, i, i < global_lens.size ? global_lens[i] : -1, 0,
                        limits::kMaxSequenceLength));
  }

  // The offset of request i's entries in the table, in elements.
  OCTAVO_HD int64_t first_entry(const Request& request, int i) const {
    return i * table_row_stride + request.kv_begin * table.stride;
  }

  // Where the key of a table entry lies. A page of -1 must not be read.
  struct Place {
    int page;
    int token;
  };
  template <class Faults>
  OCTAVO_HD Place place_of(int64_t entry, int key, int request_index, const Faults& sink) const {
    const int page_size = cache.page_size.value();
    if (!sparse) {
      const bool exists =
          sink.expect(FaultKind::kPageId, request_index, entry, 0, cache.num_pages - 1);
      return {exists ? static_cast<int>(entry) : -1, key - cache.page_size.divide(key) * page_size};
    }
    // The host has checked that the slots fit an int.
    if (!sink.expect(FaultKind::kSlot, request_index, entry, -1, cache.num_pages * page_size - 1) ||
        entry < 0) {
      return {-1, 0};
    }
    const int page = cache.page_size.divide(static_cast<int>(entry));
    return {page, static_cast<int>(entry) - page * page_size};
  }
};

}  // namespace octavo::mla
