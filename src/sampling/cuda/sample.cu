// Logits or probabilities to tokens: one cluster a row, as row.cuh describes.
#include "ptx/grid.cuh"
#include "sampling/cuda/row.cuh"

namespace octavo::sampling::cuda {
namespace {

// All filters and the draw, for a row whose top k are among the `count` listed entries. Each entry
// is ranked against the others, and thread i then looks after the i-th best.
__device__ __forceinline__ Token draw_from_short_list(Block& block, int count,
                                                      const Filters& filters, float best,
                                                      Mass whole, uint64_t bits) {
  constexpr int kLanes = 4;
  RowSmem& smem = row_smem();
  for (int base = 0; base + warp_id() * (32 / kLanes) < count; base += kThreads / kLanes) {
    const int i = base + thread_id() / kLanes;
    const Entry entry = smem.list.entries[min(i, count - 1)];
    int rank = 0;
#pragma unroll 4
    for (int other = thread_id() % kLanes; other < count; other += kLanes) {
      rank += smem.list.entries[other] > entry ? 1 : 0;
    }
    rank = lanes_sum<kLanes>(rank);
    if (i < count && thread_id() % kLanes == 0) smem.ranked[rank] = entry;
  }
  __syncthreads();

  const float score = thread_id() < count ? entry_score(smem.ranked[thread_id()]) : -kInfinity;
  float floor = entry_score(smem.ranked[min(filters.top_k, count) - 1]);
  const Mass mass = score >= floor ? to_mass(filters.scale.relative_to(best)(score)) : 0;
  const Prefix<Mass> prefix = block.scan(mass);
  if (filters.has_top_p()) {
    const Mass limit = share_of(filters.joint ? whole : prefix.total, filters.top_p);
    floor =
        entry_score(smem.ranked[__syncthreads_count(score >= floor && prefix.before < limit) - 1]);
  }
  floor = fmaxf(floor, filters.min_p_floor(best));
  const Mass target = uniform_below(bits, block.sum(score >= floor ? mass : 0));
  const Entry drawn = smem.ranked[__syncthreads_count(prefix.before <= target) - 1];
  return {entry_token(drawn), entry_score(drawn)};
}

template <class T>
__device__ __forceinline__ Token choose_token(Row<Scores<T>>& row, const Filters& filters,
                                              Mass whole, const Philox& random) {
  if (is_greedy(filters, row.best())) return row.first_best();
  float floor = filters.scale.lowest();
  if (filters.top_k > 0) {
    Search<uint32_t> search = row.start_top_k(filters.top_k);
    const int listed = row.settle(search, !reads_much(filters));
    if (listed > 0) {
      return draw_from_short_list(row.block(), listed, filters, row.best(), whole, random(0).first);
    }
    floor = search.floor();
  }
  return draw_token(row, filters, floor, whole, random);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    sample_kernel(const __grid_constant__ SampleParams p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const int index = Cluster::row();
  if (index >= live_rows(p.row_count, p.num_rows)) return;
  const auto writes = [] { return thread_id() == 0 && Cluster::rank() == 0; };
  const DistributionParams& input = p.distribution;
  const Philox random = p.random.at(index);
  const Filters options = input.filters(index);
  const int64_t source = source_row(p, index, {p.faults, writes()});
  if (source < 0) {
    if (writes()) write_no_sample(p, index);
    return;
  }

  const Scores<T> scores{input.scores.row<const T>(source), input.allowed.row<const uint8_t>(index),
                         input.vocabulary};
  Row<Scores<T>> row;
  if (thread_id() == 0) row_smem().random = random;
  if (!row.scan(scores, options, needs_masses(p, options), reads_much(options))) return;
  const Filters& filters = row.filters();
  if (is_empty(filters, row.best())) {
    if (writes()) write_no_sample(p, index);
    return;
  }
  if (writes()) row_smem().whole = row.mass();
  const Token token = choose_token(row, filters, row.mass(), row_smem().random);
  if (writes()) write_sample(p, index, token, row, filters.scale, row_smem().whole);
}

}  // namespace

void sample(const SampleParams& params, Stream stream) {
  gpu::with_float_type(params.distribution.dtype, [&]<class T>(T) {
    const auto row_bytes = static_cast<int64_t>(params.distribution.vocabulary * sizeof(T));
    gpu::launch<sample_kernel<T>>(row_launch(params.num_rows, row_bytes, sizeof(RowSmem), stream),
                                  params);
  });
}

}  // namespace octavo::sampling::cuda
