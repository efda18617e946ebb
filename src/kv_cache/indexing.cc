#include "kv_cache/indexing.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/checker.h"
#include "core/gpu.h"
#include "kv_cache/copy_indices.h"
#include "octavo/kv_cache.h"

namespace octavo {
namespace {

kv_cache::IndexOutput index_output(const Checker& check, const char* name, const Tensor& tensor,
                                   int64_t size = kAny) {
  const IndexView view = check.indices(name, tensor, size);
  check.writable(name, tensor);
  return {tensor.data, view.stride, view.wide};
}

template <class Function>
void for_each_index(const Checker& check, Function function, Stream stream) {
  if (function.count() == 0) return;
  if (check.device().is_cuda()) {
    const gpu::Scope scope(check.device());
    if constexpr (gpu::kBuilt) {
      function.faults = gpu::fault_sink(check.op());
      kv_cache::for_each_index_on_gpu(function, stream);
    }
    return;
  }
  HostFaults faults(check.op());
  function.faults = faults.sink();
  for (int64_t i = 0; i < function.count(); ++i) function(i);
  faults.throw_if_any();
}

}  // namespace

void token_positions(const Tensor& qo_indptr, const Tensor& kv_lens, const Tensor& batch_indices,
                     const Tensor& positions, const Tensor& num_rows, const Tensor& num_requests,
                     Stream stream) {
  const Checker check("token_positions", qo_indptr.device);
  check.present("qo_indptr", qo_indptr);
  kv_cache::TokenPositions function;
  function.kv_lens = check.indices("kv_lens", kv_lens);
  check.range("the number of requests", function.kv_lens.size, 0, limits::kMaxRequests);
  function.qo_indptr = check.indices("qo_indptr", qo_indptr, function.kv_lens.size + 1);
  function.num_rows = check.row_count("num_rows", num_rows);
  function.num_requests = check.row_count("num_requests", num_requests);
  function.batch_indices = index_output(check, "batch_indices", batch_indices);
  function.num_tokens = batch_indices.shape[0];
  check.range("the number of tokens", function.num_tokens, 0, limits::kMaxQueryVectors);
  function.positions = index_output(check, "positions", positions, function.num_tokens);
  for_each_index(check, function, stream);
}

void kv_lengths(const Tensor& kv_indptr, const Tensor& last_page_lens, int64_t page_size,
                const Tensor& out, Stream stream) {
  const Checker check("kv_lengths", kv_indptr.device);
  check.present("kv_indptr", kv_indptr);
  check.range("page_size", page_size, 1, limits::kMaxSequenceLength);
  kv_cache::KvLengths function;
  function.last_page_lens = check.indices("last_page_lens", last_page_lens);
  check.range("the number of requests", function.count(), 0, limits::kMaxRequests);
  function.kv_indptr = check.indices("kv_indptr", kv_indptr, function.count() + 1);
  function.out = index_output(check, "out", out, function.count());
  function.page_size = page_size;
  for_each_index(check, function, stream);
}

void copy_indices(std::span<const IndexCopy> copies, Stream stream) {
  if (copies.empty()) return;
  const Checker check("copy_indices", copies[0].buffer.device);
  std::vector<kv_cache::VectorCopy> work;
  work.reserve(copies.size());
  for (const auto& [buffer, values] : copies) {
    const kv_cache::IndexOutput to = index_output(check, "each of buffers", buffer);
    const IndexView from = check.host_or_device_indices("each of values", values);
    if (from.size > buffer.shape[0]) {
      check.fail("each of values", "fit its buffer of " + std::to_string(buffer.shape[0]),
                 std::to_string(from.size));
    }
    const bool in_place = from.data == to.data && from.stride == to.stride && from.wide == to.wide;
    if (from.size > 0 && !in_place) work.push_back({from, to, !values.device.is_cuda()});
  }
  if (!check.device().is_cuda()) {
    for (const kv_cache::VectorCopy& copy : work) {
      for (int64_t i = 0; i < copy.from.size; ++i) copy.put(i, copy.from[i]);
    }
  } else if (!work.empty()) {
    const gpu::Scope scope(check.device());
    if (std::ranges::any_of(work, &kv_cache::VectorCopy::from_host) && gpu::is_capturing(stream)) {
      check.fail("each of values", "be on " + device_text(check.device()) + " under graph capture",
                 "cpu");
    }
    if constexpr (gpu::kBuilt) kv_cache::copy_on_gpu(work, stream);
  }
}

}  // namespace octavo
