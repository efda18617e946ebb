// Shared prefixes on the CPU: finding the groups, and moving rows between the two passes.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "attention/cpu/serial_crew.h"
#include "attention/prefix_rows.h"
#include "core/floats.h"
#include "core/parallel.h"

namespace octavo::attention::cpu {
namespace {

// Calls visit(SharedRow, head).
template <class Visit>
void for_each_vector(const PrefixRows& p, const Visit& visit) {
  parallel_for(p.header->num_requests, [&](int64_t i) {
    p.for_each_row(static_cast<int>(i), [&](const SharedRow& row) {
      for (int head = 0; head < p.num_heads; ++head) visit(row, head);
    });
  });
}

template <class T>
void merge_vector(const PrefixRows& p, const SharedRow& row, int head) {
  float top = -kInfinity;
  for (int part = 0; part <= row.pieces; ++part)
    top = std::max(top, p.part_lse_log2(row, part, head));
  if (top == -kInfinity) return;
  std::array<float, limits::kMaxHeadDim> total{};
  float sum = 0;
  for (int part = 0; part <= row.pieces; ++part) {
    const float weight = std::exp2(p.part_lse_log2(row, part, head) - top);
    const T* values = reinterpret_cast<const T*>(p.part_out(row, part, head));
    for (int i = 0; i < p.head_dim_v; ++i) total[i] += weight * to_float(values[i]);
    sum += weight;
  }
  T* out = reinterpret_cast<T*>(p.own.out.at(row.own, head));
  for (int i = 0; i < p.head_dim_v; ++i) out[i] = from_float<T>(total[i] / sum);
  p.own_lse(row, head) = (top + std::log2(sum)) * p.lse_scale;
}

}  // namespace

void plan_prefixes(const PrefixParams& p) {
  choose_groups(SerialCrew{}, p);
  for (int i = 0; i < p.num_requests(); ++i) {
    p.candidates[i].keys = compare_pages(p, i, p.candidates[i], 0, 1);
  }
  cut_passes(SerialCrew{}, p);
}

void gather_queries(const PrefixRows& p) {
  const size_t bytes = static_cast<size_t>(p.head_dim) * element_bytes(p.dtype);
  for_each_vector(p, [&](const SharedRow& row, int head) {
    for (int piece = 0; piece < row.pieces; ++piece) {
      std::memcpy(p.prefix.q.at(row.in_piece(piece), head), p.own.q.at(row.own, head), bytes);
    }
  });
}

void merge_prefixes(const PrefixRows& p) {
  with_host_type(p.dtype, [&]<class T>(T) {
    for_each_vector(p, [&](const SharedRow& row, int head) { merge_vector<T>(p, row, head); });
  });
}

}  // namespace octavo::attention::cpu
