// Shared prefixes on the CPU: finding the groups, and moving rows between the two passes.
#include <cstring>

#include "attention/cpu/serial_crew.h"
#include "attention/prefix_rows.h"
#include "core/floats.h"
#include "core/parallel.h"

namespace octavo::attention::cpu {
namespace {

// Calls visit(own row, prefix row, head).
template <class Visit>
void for_each_vector(const PrefixRows& p, const Visit& visit) {
  parallel_for(p.header->num_requests, [&](int64_t i) {
    p.for_each_row(static_cast<int>(i), [&](int own_row, int prefix_row) {
      for (int head = 0; head < p.num_heads; ++head) visit(own_row, prefix_row, head);
    });
  });
}

}  // namespace

void plan_prefixes(const PrefixParams& p) {
  choose_groups(SerialCrew{}, p);
  for (int i = 0; i < p.num_requests(); ++i) {
    p.members[i].keys = compare_pages(p, i, p.members[i], 0, 1);
  }
  cut_passes(SerialCrew{}, p);
}

void gather_queries(const PrefixRows& p) {
  const size_t bytes = static_cast<size_t>(p.head_dim) * element_bytes(p.dtype);
  for_each_vector(p, [&](int own_row, int prefix_row, int head) {
    std::memcpy(p.prefix.q.at(prefix_row, head), p.own.q.at(own_row, head), bytes);
  });
}

void merge_prefixes(const PrefixRows& p) {
  with_host_type(p.dtype, [&]<class T>(T) {
    for_each_vector(p, [&](int own_row, int prefix_row, int head) {
      const PrefixRows::Merge merge = p.merge_of(own_row, prefix_row, head);
      T* out = reinterpret_cast<T*>(p.own.out.at(own_row, head));
      const T* prefix = reinterpret_cast<const T*>(p.prefix.out.at(prefix_row, head));
      for (int i = 0; i < p.head_dim_v; ++i) {
        out[i] = from_float<T>(to_float(out[i]) * merge.own_weight +
                               to_float(prefix[i]) * merge.prefix_weight);
      }
      *reinterpret_cast<float*>(p.own.lse.at(own_row, head)) = merge.lse;
    });
  });
}

}  // namespace octavo::attention::cpu
