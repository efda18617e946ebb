// Runs a plan on the CPU, one row at a time.
#include <bit>
#include <cmath>
#include <vector>

#include "attention/backends.h"

namespace octavo::attention::cpu {
namespace {

float load(DType dtype, const char* row, int i) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(row)[i];
  if (dtype == DType::kFloat16) return reinterpret_cast<const _Float16*>(row)[i];
  return std::bit_cast<float>(uint32_t{reinterpret_cast<const uint16_t*>(row)[i]} << 16);
}

void store(DType dtype, char* row, int i, float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  if (dtype == DType::kFloat32) reinterpret_cast<float*>(row)[i] = x;
  if (dtype == DType::kFloat16) reinterpret_cast<_Float16*>(row)[i] = static_cast<_Float16>(x);
  if (dtype == DType::kBFloat16) {
    reinterpret_cast<uint16_t*>(row)[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

struct State {
  std::vector<float> out;
  float max = -kInfinity;
  float sum = 0;

  template <class Value>
  void add(float logit, const Value& value) {
    if (logit == -kInfinity) return;
    const float top = std::max(max, logit);
    const float keep = std::exp2(max - top);
    const float weight = std::exp2(logit - top);
    for (size_t i = 0; i < out.size(); ++i) out[i] = out[i] * keep + weight * value(i);
    sum = sum * keep + weight;
    max = top;
  }
  float at(int i) const { return sum > 0 ? out[i] / sum : 0; }
  float lse() const { return max + std::log2(sum); }
};

void write(const RunParams& p, int row, int head, const State& state) {
  for (int i = 0; i < p.geometry.head_dim; ++i) {
    store(p.kv.dtype, p.out.at(row, head), i, state.at(i) * p.out_scale);
  }
  if (p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.at(row, head)) = state.lse() * p.lse_scale;
  }
}

// One tile over one range of keys. `partial(i)` is the partial result of part i.
template <class Partial>
void run_tile(const RunParams& p, const Request& request, int index, Pack pack, int first_token,
              int rows, KeyRange keys, int part, int parts, uint32_t& counter, Partial partial) {
  const Geometry& g = p.geometry;
  if (!p.keys_exist(request, index, keys.end)) keys.end = 0;
  const bool merges = parts > 1 && ++counter == static_cast<uint32_t>(parts);
  if (merges) counter = 0;
  for (int r = 0; r < rows / g.pack * g.pack; ++r) {
    const int token = first_token + r / g.pack;
    if (token >= p.tokens_present(request) || r % g.pack >= pack.num_heads) continue;
    const int head = pack.first_head + r % g.pack;
    State state{std::vector<float>(g.head_dim)};
    const int end = std::min(keys.end, request.visible_keys(token, p.is_causal(*p.plan.header)));
    for (int key = keys.begin; key < end; ++key) {
      const auto [page, slot] = p.place_of(request, index, key);
      if (page < 0) continue;
      float dot = 0;
      for (int i = 0; i < g.head_dim; ++i) {
        dot += load(p.kv.dtype, p.q.at(request.q_begin + token, head), i) *
               load(p.kv.dtype, p.kv.k.row(page, slot, pack.kv_head), i);
      }
      const char* value = p.kv.v.row(page, slot, pack.kv_head);
      state.add(dot * p.scale_log2, [&](int i) { return load(p.kv.dtype, value, i); });
    }
    if (parts > 1) {
      for (int i = 0; i < g.head_dim; ++i) partial(part)[r * g.tile_dim + i] = state.at(i);
      partial(part)[rows * g.tile_dim + r] = state.lse();
      if (!merges) continue;
      state = {std::vector<float>(g.head_dim)};
      for (int i = 0; i < parts; ++i) {
        const float* from = partial(i);
        state.add(from[rows * g.tile_dim + r], [&](int c) { return from[r * g.tile_dim + c]; });
      }
    }
    write(p, request.q_begin + token, head, state);
  }
}

}  // namespace

void run(const RunParams& p) {
  const Geometry& g = p.geometry;
  const PlanHeader& header = *p.plan.header;
  p.check_rows(header);
  for (int team = 0; team < p.num_teams; ++team) {
    for (const Segment* s = p.plan.first_segments + team; s != nullptr && s->parts != 0;
         s = s->next < 0 ? nullptr : p.plan.segments + s->next) {
      for (int member = 0; member < g.team_size; ++member) {
        run_tile(p, s->request, s->request_index, g.pack_at(s->first_pack + member), 0, kDecodeRows,
                 {s->key_begin, s->key_end}, team - s->first_team, s->parts,
                 p.plan.decode_counters[s->first_team * g.team_size + member], [&](int part) {
                   return p.decode_partials +
                          decode_slot(g, *s, part, member) * g.partial_floats(kDecodeRows);
                 });
      }
    }
  }
  for (int i = 0; i < header.num_items; ++i) {
    const PrefillItem item = prefill_item(g, p.plan.entries, header.num_entries, i);
    const int counter = item.splits > 1 ? item.first_slot * kCountersPerItem : 0;
    run_tile(p, item.request, item.request_index, g.pack_at(item.pack_index), item.first_token,
             kPrefillRows, prefill_keys(g, item, p.is_causal(header)), item.split, item.splits,
             p.plan.prefill_counters[counter], [&](int split) {
               return p.prefill_partials +
                      (item.first_slot + split) * g.partial_floats(kPrefillRows);
             });
  }
  for (int row = p.first_unowned_row(header); row < p.num_rows; ++row) {
    if (!p.is_unowned(header, row)) continue;
    for (int head = 0; head < g.num_qo_heads; ++head) {
      write(p, row, head, {std::vector<float>(g.head_dim)});
    }
  }
}

}  // namespace octavo::attention::cpu
