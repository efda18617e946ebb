// Attention over paged or ragged keys: decode, prefill, chunked prefill, speculative verify and any
// mix of them are one operation on requests that have some query rows and some keys.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "octavo/kv_layout.h"
#include "octavo/tensor.h"

namespace octavo {

/// What stays fixed from step to step. Grids and addresses depend on this alone.
struct AttentionSpec {
  int num_qo_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int page_size = 0;  ///< 0: keys are ragged, not paged.
  int max_requests = 0;
  int max_query_len = 0;  ///< 0: no bound. A bound of 1 saves a launch.
};

/// The requests of one step. Index tensors are int32 or int64 with any strides, on the host or on
/// the device. Keys are named in one of these ways:
///
///   dense table  page_table [requests, pages], kv_lens
///   CSR table    page_table [pages], kv_indptr, and kv_lens or last_page_lens
///   ragged       kv_indptr in tokens, and optionally kv_lens
///   one request  nothing: it owns all the ragged keys (`attend` only)
struct AttentionBatch {
  /// As `query_len`, for `attend`: the requests share the rows of `q` equally.
  static constexpr int kEqualShares = std::numeric_limits<int>::min();

  Tensor qo_indptr;  ///< [requests + 1], from 0. Absent: each request has `query_len` rows.
  int query_len = 1;
  Tensor kv_lens;         ///< [requests], in tokens.
  Tensor kv_indptr;       ///< [requests + 1].
  Tensor last_page_lens;  ///< [requests].
  Tensor page_table;      ///< Only its shape is read when planning.
  bool causal = false;    ///< Aligned bottom-right: the last query sees the last key.
};

/// The tensors and options of one layer.
struct AttentionArgs {
  Tensor q;  ///< [rows, qo_heads, dim]. Rows beyond the plan's are padding: output 0, LSE -inf.
  KvCache kv;
  Tensor page_table;  ///< On the device, shaped as when planning. Ids are read on every run.
  Tensor out;         ///< As `q`.
  Tensor lse;         ///< Optional, float32 [rows, qo_heads].
  std::optional<bool> causal;  ///< Overrides the plan's.
  std::optional<float> scale;  ///< Multiplies the logits. Default: 1 / sqrt(dim).
  float out_scale = 1.0F;      ///< Multiplies the output, and leaves the LSE alone.
  bool lse_base2 = false;      ///< Default: natural log.
};

/// Plan once a step, run once a layer. The object is a trivially copyable record that owns nothing:
/// every call receives `state` and `scratch`, dense uint8 tensors on its device. `state` starts as
/// zeros, belongs to this object and serves one stream at a time; `scratch` may be dirty and shared
/// along a stream. No call waits for the GPU or allocates on it, and all can be captured in a CUDA
/// graph.
class Attention {
 public:
  Attention(const AttentionSpec& spec, Device device);

  size_t state_bytes() const;
  /// The most scratch that a run can use. With less, a plan makes fewer splits. The first plan
  /// settles how much is used, and later calls must bring as much.
  size_t scratch_bytes() const;

  /// Snapshots the lengths and cuts the batch into work. Host tensors are consumed before this
  /// returns, and are refused under graph capture. First throws any fault that this object's
  /// earlier GPU work has reported, unless the stream is capturing; given `fault`, puts its text
  /// there instead and goes on.
  void plan(const Tensor& state, const Tensor& scratch, const AttentionBatch& batch,
            Stream stream = nullptr, std::string* fault = nullptr);

  /// A captured run stays valid after any later plan.
  void run(const Tensor& state, const Tensor& scratch, const AttentionArgs& args,
           Stream stream = nullptr) const;

 private:
  // What the host knows of the last plan.
  struct Facts {
    int64_t num_rows = -1;  // -1: only the device knows.
    int64_t num_keys = -1;  // Ragged keys named; -1 as above.
    int64_t scratch_bytes = 0;
    int num_requests = 0;
    int table_rank = 0;
    bool planned = false;
    bool captured = false;  // A replay may have planned since, so the counts say nothing.
    bool may_decode = true;
    bool may_prefill = true;
  };

  AttentionSpec spec_;
  Device device_;
  int num_workers_ = 1;
  uint32_t fault_owner_ = 0;
  Facts facts_;
};

/// Plans and runs in one call and keeps nothing, so lengths on the device may change between graph
/// replays. Heads and page size come from the tensors, the table from `batch`. `max_query_len` is
/// as in AttentionSpec. `scratch` may be dirty and must hold at least `Attention::state_bytes()`;
/// adding `scratch_bytes()` gives full speed.
void attend(const AttentionBatch& batch, const AttentionArgs& args, const Tensor& scratch,
            int max_query_len = 0, Stream stream = nullptr);

/// The scratch with which that call of `attend` runs at full speed.
size_t attend_scratch_bytes(const AttentionBatch& batch, const AttentionArgs& args,
                            int max_query_len = 0);

/// The kernels that attention uses on `device`, in words.
std::string attention_kernels(Device device);

}  // namespace octavo
