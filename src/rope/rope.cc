// RoPE and its fused form: checks and dispatch.
#include "octavo/rope.h"

#include <algorithm>
#include <cmath>

#include "core/gpu.h"
#include "octavo/limits.h"
#include "rope/params.h"

namespace octavo {
namespace {

using rotary::Params;
using rotary::Part;

// Returns [tokens, heads, head_dim].
Tensor split_heads(const Checker& check, const char* name, const Tensor& tensor,
                   std::optional<int> head_dim) {
  check.present(name, tensor);
  if (tensor.rank == 3) return tensor;
  if (tensor.rank != 2 || !head_dim || tensor.shape[1] % *head_dim != 0) {
    check.fail(name,
               head_dim
                   ? "have 3 axes, or shape [tokens, heads * " + std::to_string(*head_dim) + "]"
                   : "have 3 axes when head_dim is not given",
               "shape " + shape_text(tensor));
  }
  check.dense_last_axis(name, tensor);
  Tensor split = tensor.unsqueeze(1);
  split.shape = {tensor.shape[0], tensor.shape[1] / *head_dim, *head_dim};
  split.strides = {tensor.strides[0], *head_dim, 1};
  return split;
}

// Holds the checks of one call, which fill in its parameters.
class Call {
 public:
  Call(const char* op, const RopeArgs& args) : check_(op, args.q.device), args_(args) {
    if (args.head_dim) check_.range("head_dim", *args.head_dim, 1, limits::kMaxVectorLength);
    const Tensor q = split_heads(check_, "q", args.q, args.head_dim);
    check_.range("the head size", q.shape[2], 1, limits::kMaxVectorLength);
    p_.tokens = row_shape(check_, "q", q).tokens;
    p_.head_dim = args.head_dim.value_or(static_cast<int>(q.shape[2]));
    read_input(rotary::kQueries, "q", args.q);
    read_input(rotary::kKeys, "k", args.k);
    read_output(rotary::kQueries, "q_out", args.q_out);
    Part& queries = p_.parts[rotary::kQueries];
    Part& keys = p_.parts[rotary::kKeys];
    queries.norm = view_weights(check_, "q_norm", args.q_norm, q.dtype, p_.head_dim);
    keys.norm = view_weights(check_, "k_norm", args.k_norm, q.dtype, p_.head_dim);
    queries.scale = view_scale(check_, "q_scale", args.q_scale, queries.heads);
    keys.scale = view_scale(check_, "k_scale", args.k_scale, keys.heads);
    check_.at_least("eps", args.eps, 0);
    check_.finite("weight_offset", args.weight_offset);
    p_.eps = args.eps;
    p_.weight_offset = args.weight_offset;
    p_.num_rows = check_.row_count("num_rows", args.num_rows);
    read_positions();
    read_rotary(args.rotary);
  }

  void read_output(int index, const char* name, const Tensor& tensor) {
    Part& part = p_.parts[index];
    const Tensor like = Tensor::dense(nullptr, args_.q.dtype, {p_.tokens, part.heads, p_.head_dim});
    const RowView out =
        view_output_rows(check_, name, split_heads(check_, name, tensor, args_.head_dim), like);
    part.out = {out.data, 0, out.token_stride, out.head_stride};
    part.out_dtype = out.dtype;
  }

  void read_append(const RopeAppendArgs& append) {
    check_.absent("k_out", args_.k_out, "when keys go to the cache");
    const KvView cache = kv_cache::view_writable_kv(check_, append.cache);
    check_.dtype("kv_cache", append.cache.k,
                 {args_.q.dtype, DType::kFloat8E4M3, DType::kFloat8E5M2});
    Part& keys = p_.parts[rotary::kKeys];
    Part& values = p_.parts[rotary::kValues];
    check_.range("the heads of k", keys.heads, 1, limits::kMaxHeads);
    if (cache.num_heads != keys.heads || cache.head_dim != p_.head_dim) {
      check_.fail("kv_cache",
                  "have " + std::to_string(keys.heads) + " heads of " + std::to_string(p_.head_dim),
                  std::to_string(cache.num_heads) + " of " + std::to_string(cache.head_dim));
    }
    read_input(rotary::kValues, "v", append.v, keys.heads);
    values.scale = view_scale(check_, "v_scale", append.v_scale, keys.heads);
    keys.out = cache.k;
    values.out = cache.v;
    keys.out_dtype = values.out_dtype = cache.dtype;
    p_.locator = kv_cache::Locator(check_, append.places, cache, p_.tokens);
    p_.appends = true;
  }

  void run(Stream stream) {
    if (p_.tokens == 0 || p_.heads() == 0) return;
    if (check_.device().is_cuda()) {
      const gpu::Scope scope(check_.device());
      if constexpr (gpu::kBuilt) {
        p_.faults = gpu::fault_sink(check_.op());
        rotary::run_on_gpu(p_, stream);
      }
      return;
    }
    HostFaults faults(check_.op());
    p_.faults = faults.sink();
    rotary::run_on_cpu(p_);
    faults.throw_if_any();
  }

 private:
  void read_input(int index, const char* name, const Tensor& tensor, int64_t heads = kAny) {
    const Tensor split = split_heads(check_, name, tensor, args_.head_dim);
    check_.input(name, split, {args_.q.dtype}, {p_.tokens, heads, p_.head_dim});
    p_.parts[index].heads = row_shape(check_, name, split).heads;
    p_.parts[index].in = view_rows(check_, name, split);
  }

  void read_positions() {
    const bool by_request = args_.indptr.present();
    rotary::Positions& positions = p_.positions;
    positions.tokens = p_.tokens;
    positions.values = check_.indices("positions", args_.positions, by_request ? kAny : p_.tokens);
    if (!by_request) return;
    check_.range("the number of requests", positions.values.size, 0, limits::kMaxRequests);
    positions.indptr = check_.indices("indptr", args_.indptr, positions.values.size + 1);
  }

  void read_rotary(const Rotary& rotary) {
    const Tensor& table = rotary.table;
    if (table.present()) {
      check_.input("table", table, {DType::kFloat32}, {kAny, kAny});
      if (rotary.dim) check_.shape("table", table, {kAny, *rotary.dim});
      p_.table = {static_cast<const float*>(table.data), table.strides[0], table.shape[0]};
    }
    const int64_t dim = table.present() ? table.shape[1] : rotary.dim.value_or(p_.head_dim);
    check_.range("the rotary dim", dim, 0, p_.head_dim);
    if (dim % 2 != 0) check_.fail("the rotary dim", "be even", std::to_string(dim));
    p_.rotary_dim = static_cast<int>(dim);
    p_.interleaved = rotary.interleaved;
    if (table.present()) {
      if (rotary.theta || rotary.scale != 1 || rotary.llama3) {
        check_.fail("theta, scale and llama3", "be left out when there is a table", "one of them");
      }
    } else if (rotary.theta) {
      read_frequencies(rotary);
    } else if (dim > 0) {
      check_.fail("rotary", "have a table or theta", "neither");
    }
  }

  void read_frequencies(const Rotary& rotary) {
    const double theta = rotary.theta.value_or(0);
    check_.positive("theta", theta);
    check_.positive("scale", rotary.scale);
    rotary::Frequencies& frequencies = p_.frequencies;
    frequencies.ratio = std::pow(theta, -2.0 / std::max(p_.rotary_dim, 2));
    frequencies.inverse_scale = 1 / rotary.scale;
    if (!rotary.llama3) return;
    const auto [low, high, context] = *rotary.llama3;
    check_.positive("low_freq_factor", low);
    check_.at_least("high_freq_factor", high, low);
    check_.positive("original_context", context);
    // Equal factors, as in Llama 4, make the blend a step.
    const double band = std::max(high - low, low * 1e-12);
    frequencies.share_slope = context / band;
    frequencies.share_at_zero = -low / band;
  }

  Checker check_;
  const RopeArgs& args_;
  Params p_;
};

}  // namespace

void rope(const RopeArgs& args, Stream stream) {
  Call call("rope", args);
  call.read_output(rotary::kKeys, "k_out", args.k_out);
  call.run(stream);
}

void rope_append_kv(const RopeArgs& args, const RopeAppendArgs& append, Stream stream) {
  Call call("rope_append_kv", args);
  call.read_append(append);
  call.run(stream);
}

}  // namespace octavo
