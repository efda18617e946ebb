#include "octavo/kv_cache.h"

#include <vector>

#include "binding/call.h"

using octavo::Tensor;

OCTAVO_BIND(append_kv, "append_kv") {
  const Tensor k = call.tensor("k");
  const Tensor v = call.tensor("v");
  const octavo::KvCache cache = call.kv_cache();
  const octavo::KvPlaces places{call.tensor("slots"), call.tensor("batch_indices"),
                                call.tensor("positions"), call.tensor("page_table"),
                                call.tensor("kv_indptr")};
  const octavo::KvScales scales{call.quant_scale("k_scale"), call.quant_scale("v_scale")};
  const Tensor num_rows = call.tensor("num_rows");
  octavo::append_kv(k, v, cache, places, scales, num_rows, call.stream());
}

OCTAVO_BIND(token_positions, "token_positions") {
  const Tensor qo_indptr = call.tensor("qo_indptr");
  const Tensor kv_lens = call.tensor("kv_lens");
  const Tensor batch_indices = call.tensor("batch_indices");
  const Tensor positions = call.tensor("positions");
  const Tensor num_rows = call.tensor("num_rows");
  const Tensor num_requests = call.tensor("num_requests");
  octavo::token_positions(qo_indptr, kv_lens, batch_indices, positions, num_rows, num_requests,
                          call.stream());
}

OCTAVO_BIND(kv_lengths, "kv_lengths") {
  const Tensor kv_indptr = call.tensor("kv_indptr");
  const Tensor last_page_lens = call.tensor("last_page_lens");
  const int64_t page_size = call.integer("page_size");
  const Tensor out = call.tensor("out");
  octavo::kv_lengths(kv_indptr, last_page_lens, page_size, out, call.stream());
}

// A count, that many buffers, and as many values.
OCTAVO_BIND(copy_indices, "copy_indices") {
  std::vector<octavo::IndexCopy> copies(call.int32("count"));
  for (octavo::IndexCopy& copy : copies) copy.buffer = call.tensor("each of buffers");
  for (octavo::IndexCopy& copy : copies) copy.values = call.tensor("each of values");
  octavo::copy_indices(copies, call.stream());
}
