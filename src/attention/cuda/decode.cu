// Decode: at most 16 query rows for each KV head, so memory is the limit. One block is one member
// of a team, and walks the team's segments.
//
// Pipeline:  a step gives each warp its own few keys. A warp copies them into a private ring with
//            cp.async, kStages steps ahead and straight on into the next segment, so the main loop
//            has no block-wide barrier. cp.async rather than TMA: it takes any page size at the
//            same speed, fills with zeros, and needs no tensor map on the host.
// Merging:   each warp keeps its own maximum, sum and output. They meet once a segment, in the ring
//            slots just consumed. Of the blocks that share a request, the last to arrive merges.
// Invariant: keys past a segment's end are never read. Their rows are zero and their scores masked.
#include "attention/cuda/fragments.cuh"
#include "attention/cuda/kernels.h"
#include "attention/cuda/key_finder.cuh"
#include "attention/cuda/padding.cuh"
#include "core/cuda/launch.cuh"
#include "octavo/limits.h"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace octavo::attention::cuda {
namespace {

template <class Element, int kTileDim>
struct Config {
  using T = Element;
  static constexpr int kDim = kTileDim;
  static constexpr int kWarps = 8;
  // 128 KB in flight. Deeper rings measured about 2% slower.
  static constexpr int kStages = 2;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kRowBytes = 2 * kDim;
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kKeys = 2048 / kDim;  // Of one warp in one step.
  static constexpr int kStepKeys = kKeys * kWarps;
  static constexpr int kTileBytes = kKeys * kRowBytes;
};

template <class Cfg>
struct Smem {
  union Slot {
    char kv[2][Cfg::kTileBytes];
    float out[kDecodeRows][Cfg::kDim];
  };
  Slot ring[Cfg::kWarps][Cfg::kStages];
  // Loads run at most kStages segments ahead.
  char q[Cfg::kStages][kDecodeRows * Cfg::kRowBytes];
  Segment segments[Cfg::kStages];
  float2 top_and_sum[kDecodeRows][Cfg::kWarps];
  int merges;
};

__device__ int member() { return blockIdx.x; }
__device__ int team() { return blockIdx.y; }

__device__ TileRows rows_of(const RunParams& p, const Segment& segment) {
  return {segment.request.q_begin, p.tokens_present(segment.request),
          p.geometry.pack_at(segment.first_pack + member())};
}

template <class Cfg>
__device__ int next_stage(int stage) {
  return stage + 1 == Cfg::kStages ? 0 : stage + 1;
}

// A warp's place in the stream of steps that it loads. Every load that an address depends on is
// started a step early, or it would wait behind the copies in flight.
template <class Cfg>
class Loader {
 public:
  __device__ Loader(const RunParams& p, Smem<Cfg>& smem, const Segment& first)
      : p_(p), smem_(smem), segment_(first) {
    enter_segment();
    finder_.fetch(p_, lane_key(), page_id_);
  }

  // Starts the copies of the next step, as one group.
  __device__ void load_step(int stage) {
    if (!finished_) {
      if (key_ == segment_.key_begin) load_queries();
      const KeyPlace place = finder_.place(p_, lane_key(), page_id_);
      const char* k = place.row(p_.kv.k, k_head_);
      const char* v = place.row(p_.kv.v, v_head_);
      const bool has_keys = warp_key() < segment_.key_end;
      advance();
      if (has_keys) copy_rows(stage, k, v, __ballot_sync(~0U, place.exists));
    }
    ptx::commit_copies();
  }

 private:
  static constexpr int kSegmentWords = sizeof(Segment) / 4;

  __device__ int warp_key() const { return key_ + threadIdx.x / 32 * Cfg::kKeys; }
  __device__ int lane_key() const { return warp_key() + threadIdx.x % Cfg::kKeys; }

  __device__ void enter_segment() {
    if (segment_.next >= 0) {
      upcoming_word_ = reinterpret_cast<const int*>(
          p_.plan.segments + segment_.next)[threadIdx.x % 32 % kSegmentWords];
    }
    if (!p_.keys_exist(segment_.request, segment_.request_index, segment_.key_end)) {
      segment_.key_end = segment_.key_begin;
    }
    key_ = segment_.key_begin;
    finder_ = {p_, segment_.request, segment_.request_index, segment_.key_end};
    const int kv_head = p_.geometry.pack_at(segment_.first_pack + member()).kv_head;
    k_head_ = p_.kv.k.row(0, 0, kv_head);
    v_head_ = p_.kv.v.row(0, 0, kv_head);
  }

  __device__ void advance() {
    key_ += Cfg::kStepKeys;
    if (key_ >= segment_.key_end) {
      finder_.report_bad_page(p_, segment_.request, segment_.request_index);
      finished_ = segment_.next < 0;
      if (finished_) return;
      int words[kSegmentWords];
#pragma unroll
      for (int i = 0; i < kSegmentWords; ++i) words[i] = __shfl_sync(~0U, upcoming_word_, i);
      memcpy(&segment_, words, sizeof(Segment));
      enter_segment();
    }
    finder_.fetch(p_, lane_key(), page_id_);
  }

  // Hands the segment and its queries to the main loop.
  __device__ void load_queries() {
    if (threadIdx.x == 0) smem_.segments[q_stage_] = segment_;
    const TileRows rows = rows_of(p_, segment_);
    for (int i = threadIdx.x; i < kDecodeRows * Cfg::kChunks; i += Cfg::kThreads) {
      const int chunk = i % Cfg::kChunks;
      const TileRows::Row row = rows.at(p_, i / Cfg::kChunks);
      const bool valid = row.exists && 8 * chunk < p_.geometry.head_dim;
      ptx::copy_async(ptx::smem_address(smem_.q[q_stage_]) +
                          ptx::swizzled<Cfg::kRowBytes>(i / Cfg::kChunks, chunk),
                      rows.address(p_.q, row) + 16 * chunk, valid);
    }
    q_stage_ = next_stage<Cfg>(q_stage_);
  }

  // Lane i holds the addresses of row i.
  __device__ void copy_rows(int stage, const char* k, const char* v, uint32_t valid_rows) const {
    constexpr int kRowsAtOnce = 32 / Cfg::kChunks;
    const int chunk = threadIdx.x % Cfg::kChunks;
    if (8 * chunk >= p_.geometry.head_dim) valid_rows = 0;
    const int offset = 16 * chunk;
    const uint32_t slot = ptx::smem_address(smem_.ring[threadIdx.x / 32][stage].kv);
    const uint64_t policy = ptx::evict_first_policy();
#pragma unroll
    for (int i = 0; i < Cfg::kKeys; i += kRowsAtOnce) {
      const int row = i + threadIdx.x % 32 / Cfg::kChunks;
      const bool valid = (valid_rows >> row & 1) != 0;
      const uint32_t to = slot + ptx::swizzled<Cfg::kRowBytes>(row, chunk);
      ptx::copy_async(to, shuffle_pointer(k, row) + offset, valid, policy);
      ptx::copy_async(to + Cfg::kTileBytes, shuffle_pointer(v, row) + offset, valid, policy);
    }
  }

  const RunParams& p_;
  Smem<Cfg>& smem_;
  Segment segment_;
  int upcoming_word_ = 0;  // Lane i fetches word i of the next segment.
  PageId page_id_;
  int key_ = 0;  // The first of the step.
  KeyFinder finder_;
  const char* k_head_;
  const char* v_head_;
  int q_stage_ = 0;
  bool finished_ = false;
};

// One warp's attention over its keys of a segment.
template <class Cfg>
struct Accumulator {
  using T = typename Cfg::T;

  uint32_t q[Cfg::kDim / 16][4];
  float out[Cfg::kDim / 2] = {};
  float top[2] = {-kInfinity, -kInfinity};
  float sum[2] = {};
  int limits[2];

  __device__ void begin(const RunParams& p, const Segment& segment, bool causal, uint32_t smem_q) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = p.by_pack.divide(lane / 4 + 8 * half);
      limits[half] = min(segment.key_end, segment.request.visible_keys(token, causal));
    }
#pragma unroll
    for (int d = 0; d < Cfg::kDim / 16; ++d) {
      ptx::load_matrices(q[d],
                         smem_q + ptx::swizzled<Cfg::kRowBytes>(lane % 16, 2 * d + lane / 16));
    }
  }

  __device__ void add(uint32_t slot, int first_key, float scale_log2) {
    const int lane = threadIdx.x % 32;
    float scores[Cfg::kKeys / 2] = {};
#pragma unroll
    for (int d = 0; d < Cfg::kDim / 16; ++d) {
#pragma unroll
      for (int n = 0; n < Cfg::kKeys; n += 16) {
        uint32_t k[4];
        ptx::load_matrices(k, slot + ptx::swizzled<Cfg::kRowBytes>(n + lane % 8 + lane / 16 * 8,
                                                                   2 * d + lane / 8 % 2));
        ptx::mma<T>(scores + n / 2, q[d], k[0], k[1]);
        ptx::mma<T>(scores + n / 2 + 4, q[d], k[2], k[3]);
      }
    }
    mask(scores, first_key, limits);
    exponentiate(scores, scale_log2);
#pragma unroll
    for (int n = 0; n < Cfg::kKeys; n += 16) {
      uint32_t weights[4];
      narrow<T>(scores + n / 2, weights);
#pragma unroll
      for (int d = 0; d < Cfg::kDim / 16; ++d) {
        uint32_t v[4];
        ptx::load_matrices_transposed(
            v, slot + Cfg::kTileBytes +
                   ptx::swizzled<Cfg::kRowBytes>(n + lane % 16, 2 * d + lane / 16));
        ptx::mma<T>(out + 8 * d, weights, v[0], v[1]);
        ptx::mma<T>(out + 8 * d + 4, weights, v[2], v[3]);
      }
    }
  }

  __device__ void exponentiate(float (&scores)[Cfg::kKeys / 2], float scale_log2) {
    float keep[2];
    float offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_top = fmaxf(top[half], row_max(lane_max(scores, half)));
      offset[half] = finite_or_zero(new_top);
      keep[half] = ptx::exp2((top[half] - offset[half]) * scale_log2);
      top[half] = new_top;
      sum[half] *= keep[half];
    }
#pragma unroll
    for (int i = 0; i < Cfg::kKeys / 2; ++i) {
      scores[i] = ptx::exp2((scores[i] - offset[half_of(i)]) * scale_log2);
      sum[half_of(i)] += scores[i];
    }
    scale_rows(out, keep);
  }
};

// Spreads the rows that a half-warp writes at once over the banks.
__device__ int spread(int row, int column) { return column ^ (row & 3) << 3; }

template <class Cfg>
__device__ void publish(const Accumulator<Cfg>& acc, Smem<Cfg>& smem, int stage, int num_rows) {
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    const float sum = row_sum(acc.sum[half]);
    if (row >= num_rows) continue;
    if (lane % 4 == 0) smem.top_and_sum[row][warp] = {acc.top[half], sum};
#pragma unroll
    for (int n = 0; n < Cfg::kDim / 8; ++n) {
      float* to = &smem.ring[warp][stage].out[row][spread(row, 8 * n + 2 * (lane % 4))];
      *reinterpret_cast<float2*>(to) = {acc.out[4 * n + 2 * half], acc.out[4 * n + 2 * half + 1]};
    }
  }
}

// Four neighbouring channels of one row.
struct Quad {
  float4 value = {};
  float lse = 0;

  __device__ void add(float keep, float4 x, float weight) {
    value = {value.x * keep + x.x * weight, value.y * keep + x.y * weight,
             value.z * keep + x.z * weight, value.w * keep + x.w * weight};
  }
  __device__ void scale(float factor) {
    value = {value.x * factor, value.y * factor, value.z * factor, value.w * factor};
  }
};

template <class Cfg>
__device__ Quad merge_warps(const Smem<Cfg>& smem, int stage, int row, int column,
                            float scale_log2) {
  float top = -kInfinity;
#pragma unroll
  for (int warp = 0; warp < Cfg::kWarps; ++warp) top = fmaxf(top, smem.top_and_sum[row][warp].x);
  Quad quad;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < Cfg::kWarps; ++warp) {
    const float2 own = smem.top_and_sum[row][warp];
    const float weight = ptx::exp2((own.x - finite_or_zero(top)) * scale_log2);
    const float* from = &smem.ring[warp][stage].out[row][spread(row, column)];
    quad.add(1, *reinterpret_cast<const float4*>(from), weight);
    sum += own.y * weight;
  }
  quad.scale(inverse_or_zero(sum));
  quad.lse = top * scale_log2 + __log2f(sum);
  return quad;
}

__device__ float* partial_of(const RunParams& p, const Segment& segment, int part) {
  return p.decode_partials +
         decode_slot(p.geometry, segment, part, member()) * p.geometry.partial_floats(kDecodeRows);
}

template <class Cfg>
__device__ Quad merge_parts(const RunParams& p, const Segment& segment, int row, int column) {
  constexpr int kInFlight = 16;
  Quad quad;
  MergeWeights weights;
  for (int first = 0; first < segment.parts; first += kInFlight) {
    Quad parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= segment.parts) break;
      const float* from = partial_of(p, segment, first + i);
      parts[i] = {__ldcg(reinterpret_cast<const float4*>(from + row * Cfg::kDim + column)),
                  __ldcg(from + kDecodeRows * Cfg::kDim + row)};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= segment.parts) break;
      const auto [keep, weight] = weights.add(parts[i].lse);
      quad.add(keep, parts[i].value, weight);
    }
  }
  quad.scale(inverse_or_zero(weights.sum));
  quad.lse = weights.lse();
  return quad;
}

// Shares the quads of the first `num_rows` rows among the block: visit(row, column).
template <class Cfg, class Visit>
__device__ void for_each_quad(int num_rows, const Visit& visit) {
  for (int i = 4 * threadIdx.x; i < num_rows * Cfg::kDim; i += 4 * Cfg::kThreads) {
    visit(i / Cfg::kDim, i % Cfg::kDim);
  }
}

template <class T>
__device__ void store_output(const RunParams& p, const TileRows& rows, int row, int column,
                             Quad quad) {
  const TileRows::Row place = rows.at(p, row);
  if (!place.exists || column >= p.geometry.head_dim) return;
  quad.scale(p.out_scale);
  *reinterpret_cast<uint2*>(rows.address(p.out, place) + 2 * column) = {
      ptx::pack_pair<T>(quad.value.x, quad.value.y), ptx::pack_pair<T>(quad.value.z, quad.value.w)};
  if (column == 0) rows.store_lse(p, place, quad.lse);
}

// Turns the warps' published results into output, and frees their slots.
template <class Cfg>
__device__ void finish_segment(const RunParams& p, Smem<Cfg>& smem, const Segment& segment,
                               const TileRows& rows, int stage) {
  const int num_rows = rows.tokens * p.geometry.pack;
  float* partial = partial_of(p, segment, team() - segment.first_team);
  __syncthreads();
  for_each_quad<Cfg>(num_rows, [&](int row, int column) {
    const Quad quad = merge_warps(smem, stage, row, column, p.scale_log2);
    if (segment.parts == 1) return store_output<typename Cfg::T>(p, rows, row, column, quad);
    *reinterpret_cast<float4*>(partial + row * Cfg::kDim + column) = quad.value;
    if (column == 0) partial[kDecodeRows * Cfg::kDim + row] = quad.lse;
  });
  __syncthreads();
  if (segment.parts == 1) return;
  if (threadIdx.x == 0) {
    smem.merges = ptx::arrive_last(
        p.plan.decode_counters + segment.first_team * p.geometry.team_size + member(),
        segment.parts);
  }
  __syncthreads();
  if (smem.merges == 0) return;
  for_each_quad<Cfg>(num_rows, [&](int row, int column) {
    store_output<typename Cfg::T>(p, rows, row, column, merge_parts<Cfg>(p, segment, row, column));
  });
}

template <class Cfg>
__device__ void run_segments(const RunParams& p, Smem<Cfg>& smem, const Segment& first,
                             bool causal) {
  const int warp = threadIdx.x / 32;
  Loader<Cfg> loader(p, smem, first);
  int stage = 0;
  int free_stages = Cfg::kStages;
  for (int q_stage = 0;; q_stage = next_stage<Cfg>(q_stage)) {
    Accumulator<Cfg> acc;
    int step_key = -1;
    int key_end = 0;
    do {
      // The one call of load_step: short batches spend much of their time fetching instructions.
#pragma unroll 1
      for (; free_stages > 0; --free_stages, stage = next_stage<Cfg>(stage))
        loader.load_step(stage);
      free_stages = 1;
      ptx::wait_for_copies<Cfg::kStages - 1>();
      if (step_key < 0) {
        __syncthreads();
        const Segment& segment = smem.segments[q_stage];
        acc.begin(p, segment, causal, ptx::smem_address(smem.q[q_stage]));
        step_key = segment.key_begin;
        key_end = segment.key_end;
      }
      __syncwarp();
      const int key = step_key + warp * Cfg::kKeys;
      if (key < key_end) acc.add(ptx::smem_address(smem.ring[warp][stage].kv), key, p.scale_log2);
      __syncwarp();
      step_key += Cfg::kStepKeys;
    } while (step_key < key_end);

    const Segment segment = smem.segments[q_stage];
    const TileRows rows = rows_of(p, segment);
    publish(acc, smem, stage, rows.tokens * p.geometry.pack);
    finish_segment(p, smem, segment, rows, stage);
    if (segment.next < 0) return;
  }
}

// Asks L2 for the block's first keys while the kernel before this one still runs. That kernel may
// be rewriting the plan or the table, so nothing read here is trusted, reported or left in L1. In
// the one-call form it is the planner, and the plan found here is the previous layer's or garbage.
__device__ void warm_cache(const RunParams& p, const Segment* first_segment) {
  constexpr int kWarmKeys = 192;
  int4 words[sizeof(Segment) / 16];
  for (int i = 0; i < sizeof(Segment) / 16; ++i)
    words[i] = __ldcg(reinterpret_cast<const int4*>(first_segment) + i);
  Segment segment;
  memcpy(&segment, words, sizeof(Segment));
  const uint32_t pack = segment.first_pack + member();
  if (segment.parts == 0 || !p.is_paged() || pack >= p.geometry.num_packs ||
      static_cast<uint32_t>(segment.request_index) >= p.table_rows ||
      segment.request.kv_begin < 0 ||
      static_cast<uint32_t>(segment.key_begin) > limits::kMaxSequenceLength) {
    return;
  }
  const int kv_head = p.geometry.pack_at(pack).kv_head;
  const int end = min(segment.key_end, segment.key_begin + kWarmKeys);
  for (int key = segment.key_begin + threadIdx.x; key < end; key += blockDim.x) {
    const int page = p.by_page_size.divide(key);
    if (int64_t{segment.request.kv_begin} + page >= p.page_table.size) return;
    const int32_t id = __ldcg(reinterpret_cast<const int32_t*>(
        p.first_page_id(segment.request, segment.request_index) + page * p.page_id_step));
    if (id < 0 || id >= p.kv.num_pages) return;
    for (const KvPlane* plane : {&p.kv.k, &p.kv.v}) {
      const char* row = plane->row(id, key - page * p.geometry.page_size, kv_head);
      for (int byte = 0; byte < 2 * p.geometry.head_dim; byte += 128) ptx::prefetch_l2(row + byte);
    }
  }
}

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    decode_kernel(const __grid_constant__ RunParams p) {
  extern __shared__ __align__(128) char raw_smem[];
  const Segment* first_segment = p.plan.first_segments + team();
  warm_cache(p, first_segment);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const Segment first = *first_segment;
  const PlanHeader header = *p.plan.header;
  if (first.parts != 0) {
    run_segments(p, *reinterpret_cast<Smem<Cfg>*>(raw_smem), first, p.is_causal(header));
  }
  const int block = team() * gridDim.x + member();
  fill_padding(p, header, block * Cfg::kWarps + threadIdx.x / 32,
               gridDim.x * gridDim.y * Cfg::kWarps);
}

template <class Cfg>
void launch(const RunParams& params, Stream stream) {
  const dim3 blocks(params.geometry.team_size, params.num_teams);
  gpu::launch<decode_kernel<Cfg>>({blocks, Cfg::kThreads, sizeof(Smem<Cfg>), stream}, params);
}

}  // namespace

bool can_decode(int device) {
  return sizeof(Smem<Config<__half, 128>>) <=
         static_cast<size_t>(gpu::facts(device).max_smem_bytes);
}

void launch_decode(const RunParams& params, Stream stream) {
  gpu::with_half_type(params.kv.dtype, [&]<class T>(T) {
    if (params.geometry.tile_dim == 64) return launch<Config<T, 64>>(params, stream);
    launch<Config<T, 128>>(params, stream);
  });
}

}  // namespace octavo::attention::cuda
