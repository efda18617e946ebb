// Multi-head latent attention (MLA) over a paged cache. The key and value projections are absorbed
// into the queries and the output, so every head reads the same cached vector of each token.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "octavo/attention.h"
#include "octavo/mla_cache.h"
#include "octavo/tensor.h"

namespace octavo {

/// What stays fixed from step to step.
struct MlaSpec {
  int num_heads = 0;
  int page_size = 0;
  int max_requests = 0;
  /// Decode context parallelism: this rank holds the positions p with p % dcp_world == dcp_rank of
  /// every sequence, packed densely.
  int dcp_world = 1;
  int dcp_rank = 0;
};

/// The requests of one step. The fields are those of AttentionBatch, for a dense or CSR table.
struct MlaBatch {
  Tensor qo_indptr;
  int query_len = 1;
  Tensor kv_lens;
  Tensor kv_indptr;
  Tensor last_page_lens;
  Tensor page_table;
  bool causal = false;
  Tensor global_kv_lens;
};

/// The tensors and options of one layer. In `q`, `q_rope`, `out` and `lse` the rows may be two
/// axes, [requests, queries], if those can be viewed as one.
struct MlaArgs {
  /// [rows, heads, 512 + the cache's rotary width], or with `q_rope` [rows, heads, 512]. Rows
  /// beyond the plan's are padding: output 0, LSE -inf.
  Tensor q;
  Tensor q_rope;
  MlaCache cache;  ///< Of the dtype of `q`, or FP8. The packed form goes with bfloat16.
  Tensor out;      ///< [rows, heads, 512].
  Tensor lse;      ///< Optional, float32 [rows, heads].
  /// As in AttentionArgs. `wide_q` is [rows, heads, 512 + the rotary width].
  Tensor wide_q;
  Tensor wide_out;
  bool lse_base2 = false;
  AttentionScale scale;      ///< Multiplies the logits, and is positive. A tensor has one element.
  AttentionScale out_scale;  ///< Multiplies the output, and leaves the LSE alone.
  Tensor sinks;  ///< Optional, float32 [heads]: one more logit, which has no value. Rank 0 adds it.
};

/// Plan once a step, run once a layer. As for Attention, the object owns nothing, `state` starts as
/// zeros, and no call waits for the GPU. A plan only takes a snapshot of the lengths; each run
/// divides the work itself, into as many splits as its `scratch` has room for.
class Mla {
 public:
  Mla(const MlaSpec& spec, Device device);

  size_t state_bytes() const;

  /// As Attention::plan. `global_kv_lens` is given in every plan or in none.
  void plan(const Tensor& state, const MlaBatch& batch, Stream stream = nullptr,
            std::string* fault = nullptr);

  /// `page_table` is on the device and shaped as when planning. `causal` overrides the plan's. A
  /// captured run stays valid after any later plan.
  void run(const Tensor& state, const Tensor& scratch, const MlaArgs& args,
           const Tensor& page_table, std::optional<bool> causal = {},
           Stream stream = nullptr) const;

 private:
  // What the host knows of the last plan.
  struct Facts {
    int64_t num_rows = -1;  // -1: only the device knows.
    int num_requests = 0;
    int table_rank = 0;
    bool has_global_lens = false;
    bool planned = false;
    bool captured = false;  // A replay may have planned since, so the counts say nothing.
  };

  MlaSpec spec_;
  Device device_;
  uint32_t fault_owner_ = 0;
  Facts facts_;
};

/// The fields of MlaSpec that `mla_attend` cannot tell from its tensors.
struct MlaAttendOptions {
  int dcp_world = 1;
  int dcp_rank = 0;
};

/// Runs without a plan and keeps nothing, so lengths on the device may change between graph
/// replays. `batch.query_len` may be AttentionBatch::kEqualShares. Lengths on the host take a
/// second launch and the front of `scratch`.
void mla_attend(const MlaBatch& batch, const MlaArgs& args, const Tensor& scratch,
                const MlaAttendOptions& options = {}, Stream stream = nullptr);

/// Each row of `q` attends to its own tokens: `slots` is [rows, top_k], each page id * page size +
/// place in the page, or -1 for none. The optional `counts` says how many of a row's slots to read
/// at most: one for each row, or for each of equal runs of rows. Both lie on the device.
void mla_attend_sparse(const MlaArgs& args, const Tensor& slots, const Tensor& counts,
                       const Tensor& scratch, Stream stream = nullptr);

/// The scratch with which all of these run at full speed, whatever the batch. It may be dirty, and
/// shared along a stream.
size_t mla_scratch_bytes(Device device);

}  // namespace octavo
