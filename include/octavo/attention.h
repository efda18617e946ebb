// Attention over paged or ragged keys: decode, prefill, chunked prefill, speculative verify and any
// mix of them are one operation on requests that have some query rows and some keys.
#pragma once

#include <array>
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
  int head_dim_v = 0;     ///< Of values and the output. 0: as `head_dim`.
  /// Decode context parallelism: this rank holds the positions p with p % dcp_world == dcp_rank of
  /// every sequence, packed densely.
  int dcp_world = 1;
  int dcp_rank = 0;
  /// A request's bits depend neither on its batch mates, nor on how its prefill was chunked.
  bool batch_invariant = false;
  /// A plan finds the requests that begin with the same pages, and runs read those once for each
  /// group. Page ids must then stay as they are until the next plan, and each run needs an `lse`.
  bool share_prefixes = false;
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
  Tensor page_table;      ///< A plan reads only its shape, unless it shares prefixes.
  bool causal = false;    ///< Aligned bottom-right: the last query sees the last key.
  int window_left = -1;   ///< Positions before its own that a query sees. -1: all.
  int chunk_size = 0;     ///< A query sees only its own chunk of this many positions. 0: no chunks.
  Tensor global_kv_lens;  ///< [requests]: each sequence's length over all ranks, if dcp_world > 1.
};

/// A multiplier: `value`, times `tensor` if that is present.
struct AttentionScale {
  float value = 1.0F;
  Tensor tensor;  ///< float32 on the device: one element, or [kv_heads].
};

/// The tensors and options of one layer.
struct AttentionArgs {
  Tensor q;    ///< [rows, qo_heads, dim]. Rows beyond the plan's are padding: output 0, LSE -inf.
  KvCache kv;  ///< Of the dtype of `q`, or FP8.
  Tensor page_table;       ///< On the device, shaped as when planning. Ids are read on every run.
  Tensor out;              ///< [rows, qo_heads, dim of values].
  Tensor lse;              ///< Optional, float32 [rows, qo_heads].
  bool lse_base2 = false;  ///< Default: natural log.

  /// These override the plan's.
  std::optional<bool> causal;
  std::optional<int> window_left;
  std::optional<int> chunk_size;

  std::optional<AttentionScale> scale;  ///< Multiplies the logits. Default: 1 / sqrt(dim).
  AttentionScale k_scale;               ///< Multiplies the stored keys.
  AttentionScale v_scale;               ///< Multiplies the stored values.
  AttentionScale out_scale;             ///< Multiplies the output, and leaves the LSE alone.

  float soft_cap = 0;   ///< If positive, logits become soft_cap * tanh(logit / soft_cap).
  Tensor sinks;         ///< float32 [qo_heads]: one more logit, which has no value. Rank 0 adds it.
  Tensor alibi_slopes;  ///< float32 [qo_heads]: adds slope * (key's position - query's).

  /// Hides keys that the options above leave visible. It is bool, or uint8 with 8 entries a byte
  /// from the lowest bit; true allows. [requests, queries, keys]; or [queries, keys] for one
  /// request; or flat, with each request's [q_len, kv_len] in turn, starting on a byte.
  Tensor mask;
  /// In place of `mask`, for draft trees: [rows, queries] over the positions of the request's own
  /// queries. Earlier keys stay visible.
  Tensor draft_mask;

  /// Kernels read and write 16-bit floats. An FP8 `q` is first converted into `wide_q`, and an FP8
  /// `out` is converted from `wide_out`. They have the same shapes, and may be dirty.
  Tensor wide_q;
  Tensor wide_out;
};

/// Plan once a step, run once a layer. The object is a trivially copyable record that owns nothing:
/// every call receives `state` and `scratch`, dense uint8 tensors on its device. `state` starts as
/// zeros, belongs to this object and serves one stream at a time; `scratch` may be dirty and shared
/// along a stream. No call waits for the GPU or allocates on it, and all can be captured in a CUDA
/// graph.
class Attention {
 public:
  Attention(const AttentionSpec& spec, Device device);

  size_t state_bytes() const { return state_bytes_; }
  /// The most scratch that a run can use. With less, a plan makes fewer splits. The first plan
  /// settles how much is used, and later calls must bring as much.
  size_t scratch_bytes() const { return scratch_bytes_; }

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
    int longest_keys = -1;  // Of one request; -1 as above.
    bool planned = false;
    bool captured = false;  // A replay may have planned since, so the counts say nothing.
    bool may_decode = true;
    bool may_prefill = true;
  };

  AttentionSpec spec_;
  Device device_;
  alignas(8) std::array<std::byte, 320> layout_{};  // Sizes that follow from the spec.
  size_t state_bytes_ = 0;
  size_t scratch_bytes_ = 0;
  uint32_t fault_owner_ = 0;
  Facts facts_;
  Tensor shared_table_;  // The one in which the last plan looked for shared prefixes, if any.
};

/// The fields of AttentionSpec that `attend` cannot take from the tensors.
struct AttendOptions {
  int max_query_len = 0;
  int dcp_world = 1;
  int dcp_rank = 0;
  bool batch_invariant = false;
};

/// Plans and runs in one call and keeps nothing, so lengths on the device may change between graph
/// replays. Heads and page size come from the tensors, the table from `batch`. `scratch` may be
/// dirty and must hold at least `Attention::state_bytes()`; adding `scratch_bytes()` gives full
/// speed.
void attend(const AttentionBatch& batch, const AttentionArgs& args, const Tensor& scratch,
            const AttendOptions& options = {}, Stream stream = nullptr);

/// The scratch with which that call of `attend` runs at full speed.
size_t attend_scratch_bytes(const AttentionBatch& batch, const AttentionArgs& args,
                            const AttendOptions& options = {});

/// The kernels that attention uses on `device`, in words.
std::string attention_kernels(Device device);

}  // namespace octavo
