// The host's checks of a batch of requests, for every op that plans and runs.
#pragma once

#include <cstdint>

#include "batch/lengths.h"
#include "core/checker.h"

namespace octavo::batch {

// The tensors that describe a batch, as in AttentionBatch.
struct Tensors {
  const Tensor& qo_indptr;
  int query_len;
  const Tensor& kv_lens;
  const Tensor& kv_indptr;
  const Tensor& last_page_lens;
  const Tensor& page_table;
  const Tensor* global_kv_lens = nullptr;
};

template <class Batch>
Tensors tensors_of(const Batch& batch) {
  return {batch.qo_indptr, batch.query_len,      batch.kv_lens,
          batch.kv_indptr, batch.last_page_lens, batch.page_table};
}

struct Bounds {
  int page_size;  // 0: ragged.
  int max_requests;
  int max_query_len;  // 0: no bound.
  int max_rows;
  int64_t all_keys = -1;  // The length of a single request that names none. -1: it must name one.
};

// A checked batch, and what could be learned from the lengths that lie on the host.
struct Checked {
  Lengths lengths;
  OnHost on_host;
  int64_t num_rows = -1;   // -1: only the device knows, and the next two say nothing.
  int shortest_query = 0;  // Among the requests that have queries.
  int longest_query = 0;
  int64_t num_keys = -1;  // Ragged keys named; -1 as above.
  int longest_keys = -1;  // Of one request; -1 as above.
};

int64_t count_requests(const Tensors& batch);

Checked check_lengths(const Checker& check, const Tensors& batch, const Bounds& bounds);

// For a capturing stream: a replay would not read them again.
void refuse_host_lengths(const Checker& check, const Checked& batch);

// A run's page table, against the rank and the requests of the plan.
void check_planned_table(const Checker& check, const Tensor& table, int rank, int64_t num_requests);

// A dense uint8 tensor on the device with at least `min_bytes`. Returns its size.
int64_t check_bytes(const Checker& check, const char* name, const Tensor& buffer,
                    int64_t min_bytes);

}  // namespace octavo::batch
