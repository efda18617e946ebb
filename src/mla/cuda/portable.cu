// MLA with mma.sync and cp.async, for sm_80 and later: one block for each SM.
//
// Layout:    the 8 warps divide the channels. Each holds its 64 latent channels of the tile's
// queries
//            and output in registers, and loads only those of the keys; the first four add 16
//            rotary channels each. So no query lies in shared memory, and 99 KB are enough.
// Pipeline:  a warp has its own ring of 16-key stages. In a step every warp posts its share of the
//            scores; the last four add those up, take the softmax of 8 rows each and post the
//            weights, while one of the first finds the keys that refill the stage; and every warp
//            multiplies the weights into its channels, and starts its copies.
// Invariant: a key that does not exist is not read. It is zeros in the ring, and its score is
// masked.
#include "core/cuda/floats.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/widen.cuh"
#include "core/gpu.h"
#include "mla/cuda/combine.h"
#include "mla/cuda/merge.cuh"
#include "mla/cuda/portable.h"
#include "mla/cuda/start.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/fragment.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace octavo::mla::portable {
namespace {

constexpr int kWarps = 8;
constexpr int kKeys = 16;
constexpr int kStages = 3;
constexpr int kChannels = kLatent / kWarps;
constexpr int kSlices = kChannels / 16;  // Of 16 channels, the depth of one mma.
constexpr int kRotaryWarps = kRotary / 16;
constexpr int kBands = kTileRows / 8;  // Of 8 rows. Two make one mma.
constexpr int kFirstSoftmaxWarp = kWarps - kBands;
static_assert(kStages <= kFirstSoftmaxWarp);

// A warp's part of one key. FP8 arrives in the front half of its field, and is widened in place.
// The odd number of 16-byte chunks spreads neighbouring keys over the banks.
struct KeyPart {
  uint4 latent[kChannels / 8];
  uint4 rotary[2];
  float scales[kLatent / kScaleGroup];
};
static_assert(sizeof(KeyPart) / 16 % 2 == 1);

using Stage = KeyPart[kKeys];

// A lane's part of a band's weights, as two registers of an A operand, and a factor for its row.
struct alignas(16) Weights {
  uint32_t low;
  uint32_t high;
  float factor;
};

// Where the keys of a stage lie.
struct Addresses {
  const char* latent[kKeys];
  const char* rotary[kKeys];
  const char* scales[kKeys];
  uint32_t exists;  // A bit for each key.
};

struct Shared {
  Stage ring[kWarps][kStages];
  float4 scores[kWarps][kBands][32];
  Weights weights[kBands][32];
  Addresses addresses[kStages];
  cuda::Walk walk;
  Census warp_sums[kWarps];
  Segment segment;
  bool has_segment;
};
static_assert(sizeof(Shared) <= gpu::kLeastSmemBytes);

struct Args {
  RunParams p;
  gpu::Widener widener;
  bool narrow_latent;
  bool narrow_rotary;
  bool aligned;  // The cache, to 16 bytes.
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

__device__ __forceinline__ bool takes_rotary(const RunParams& p) {
  return warp_index() < kRotaryWarps && p.cache.rotary.data != nullptr;
}

// A row of the tile.
struct Row {
  int token;
  int head;
  bool exists;

  __device__ Row(const RunParams& p, const Tile& tile, int row) : exists(row < tile.rows) {
    const int vector = tile.first_vector + (exists ? row : 0);
    token = p.num_heads.divide(vector);
    head = vector - token * p.num_heads.value();
  }
};

// Warp s finds the keys that pass through stage s, a lane for each. It fetches a table entry one
// turn ahead, and keeps it in raw words until then, since widening it would wait for the load.
class Finder {
 public:
  __device__ Finder(const RunParams& p, const Segment& segment)
      : key_(warp_index() < kStages && lane_index() < kKeys
                 ? segment.key_begin + warp_index() * kKeys + lane_index()
                 : segment.key_end) {
    fetch_entry(p, segment);
  }

  __device__ void post_next(const RunParams& p, const Segment& segment, Addresses& posted) {
    RunParams::Place place{-1, 0};
    if (key_ < segment.key_end) {
      const int64_t entry =
          p.table.wide ? int64_t{high_} << 32 | static_cast<uint32_t>(low_) : low_;
      place = p.place_of(entry, key_, segment.request_index, p.faults);
      key_ += kStages * kKeys;
      fetch_entry(p, segment);
    }
    const uint32_t exists = __ballot_sync(~0U, place.page >= 0);
    const int lane = lane_index();
    if (lane >= kKeys) return;
    const int page = max(place.page, 0);
    posted.latent[lane] = p.cache.latent.at(page, place.token);
    posted.rotary[lane] = p.cache.rotary.at(page, place.token);
    posted.scales[lane] = p.cache.scales.at(page, place.token);
    if (lane == 0) posted.exists = exists;
  }

 private:
  __device__ void fetch_entry(const RunParams& p, const Segment& segment) {
    if (key_ >= segment.key_end) return;
    const int64_t offset = segment.first_entry + p.entry_keys.divide(key_) * p.table.stride;
    const auto* words = static_cast<const int32_t*>(p.table.data) + (offset << p.table.wide);
    low_ = words[0];
    high_ = words[p.table.wide];
  }

  int key_;
  int32_t low_ = 0;
  int32_t high_ = 0;
};

// Out of line, to keep the main loop short.
__device__ __noinline__ void copy_bytes(void* to, const char* from, bool exists) {
#pragma unroll 4
  for (int i = 0; i < 16; ++i) static_cast<char*>(to)[i] = exists ? from[i] : 0;
}

// Copies this warp's channels of a stage. Its part of a latent is kChunks of 16 bytes, which as
// many neighbouring lanes take, so that an instruction touches few cache lines.
template <int kChunks, bool kAligned>
__device__ __forceinline__ void copy_keys(const Args& args, const Addresses& from, Stage& stage) {
  const uint32_t exists = from.exists;
  const auto copy = [&](void* to, const char* source, int key) {
    if constexpr (kAligned) {
      ptx::copy_async(ptx::smem_address(to), source, (exists >> key & 1) != 0);
    } else {
      copy_bytes(to, source, (exists >> key & 1) != 0);
    }
  };
  const int chunk = lane_index() % kChunks;
  const char* latents[kKeys * kChunks / 32];
#pragma unroll
  for (int i = 0; i < kKeys * kChunks / 32; ++i) {
    latents[i] = from.latent[(32 * i + lane_index()) / kChunks];
  }
#pragma unroll
  for (int i = 0; i < kKeys * kChunks / 32; ++i) {
    const int key = (32 * i + lane_index()) / kChunks;
    copy(stage[key].latent + chunk, latents[i] + 16 * (warp_index() * kChunks + chunk), key);
  }
  const int key = lane_index() / 2;
  const int side = lane_index() % 2;
  const int rotary_chunks = args.narrow_rotary ? 1 : 2;
  if (takes_rotary(args.p) && side < rotary_chunks) {
    const int offset = 16 * (warp_index() * rotary_chunks + side);
    copy(stage[key].rotary + side, from.rotary[key] + offset, key);
  }
  if (kChunks < kChannels / 8 && args.p.cache.scales.data != nullptr && side == 0) {
    copy(stage[key].scales, from.scales[key], key);
  }
}

// Refills a stage, unless the segment ends before `first_key`.
__device__ __forceinline__ void start_copies(const Args& args, const Segment& segment,
                                             int first_key, const Addresses& from, Stage& stage) {
  if (first_key < segment.key_end) {
    constexpr int kWide = kChannels / 8;
    if (args.aligned) {
      args.narrow_latent ? copy_keys<kWide / 2, true>(args, from, stage)
                         : copy_keys<kWide, true>(args, from, stage);
    } else {
      args.narrow_latent ? copy_keys<kWide / 2, false>(args, from, stage)
                         : copy_keys<kWide, false>(args, from, stage);
    }
  }
  ptx::commit_copies();
}

template <class T>
__device__ __forceinline__ uint4 scaled(uint4 eight, float scale) {
  float values[8];
  reinterpret_cast<const gpu::Pack<T>&>(eight).to_floats(values);
  const auto pair = [&](int i) {
    return ptx::pack_pair<T>(values[2 * i] * scale, values[2 * i + 1] * scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Turns the FP8 of a stage into T. Two lanes take a key.
template <class T>
__device__ __forceinline__ void widen(const Args& args, Stage& stage) {
  KeyPart& key = stage[lane_index() / 2];
  const int side = lane_index() % 2;
  const uint4 codes[2] = {key.latent[2 * side], key.latent[2 * side + 1]};
  const uint2 rotary = reinterpret_cast<const uint2*>(key.rotary)[side];
  const float scale = key.scales[warp_index() * kChannels / kScaleGroup];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4& words = codes[i / 2];
    const uint4 wide = i % 2 == 0 ? args.widener.eight<T>(words.x, words.y)
                                  : args.widener.eight<T>(words.z, words.w);
    key.latent[4 * side + i] = args.p.cache.scales.data != nullptr ? scaled<T>(wide, scale) : wide;
  }
  if (args.narrow_rotary) key.rotary[side] = args.widener.eight<T>(rotary.x, rotary.y);
  __syncwarp();
}

// One warp's channels of a tile.
template <class T>
class Channels {
 public:
  // Reads element by element, which serves any alignment.
  __device__ Channels(const RunParams& p, const Tile& tile) : mmas_(ceil_div(tile.rows, 16)) {
    const int column = 2 * (lane_index() % 4);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const Row row(p, tile, 8 * band + lane_index() / 4);
#pragma unroll
      for (int slice = 0; slice <= kSlices; ++slice) {
        const bool is_rotary = slice == kSlices;
        const auto* from = reinterpret_cast<const uint16_t*>(
            (is_rotary ? p.q_rotary : p.q_latent).at(row.token, row.head));
        from += column + (is_rotary ? 16 * warp_index() : kChannels * warp_index() + 16 * slice);
        const bool exists = row.exists && (!is_rotary || takes_rotary(p));
        q_[band / 2][slice][band % 2] = exists ? from[0] | uint32_t{from[1]} << 16 : 0;
        q_[band / 2][slice][band % 2 + 2] = exists ? from[8] | uint32_t{from[9]} << 16 : 0;
      }
    }
  }

  __device__ void post_scores(const RunParams& p, const Stage& stage,
                              float4 (&posted)[kBands][32]) const {
    const int lane = lane_index();
    const uint32_t address =
        ptx::smem_address(stage[lane % 8 + lane / 16 * 8].latent + lane / 8 % 2);
    float scores[kBands / 2][8] = {};
    const auto add = [&](int slice) {
      uint32_t keys[4];
      ptx::load_matrices(keys, address + 32 * slice);
#pragma unroll
      for (int m = 0; m < kBands / 2; ++m) {
        if (m >= mmas_) break;
        ptx::mma<T>(scores[m], q_[m][slice], keys[0], keys[1]);
        ptx::mma<T>(scores[m] + 4, q_[m][slice], keys[2], keys[3]);
      }
    };
    if (takes_rotary(p)) {
      add(kSlices);
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) scores[i / 8][i % 8] *= p.cache.rotary_scale;
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) add(slice);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const float* own = scores[band / 2] + 2 * (band % 2);
      if (band / 2 < mmas_) posted[band][lane] = {own[0], own[1], own[4], own[5]};
    }
  }

  __device__ void add_values(const Stage& stage, const Weights (&posted)[kBands][32]) {
    const int lane = lane_index();
    const uint32_t address = ptx::smem_address(stage[lane % 16].latent + lane / 16);
    uint32_t values[kSlices][4];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      ptx::load_matrices_transposed(values[slice], address + 32 * slice);
    }
#pragma unroll
    for (int m = 0; m < kBands / 2; ++m) {
      if (m >= mmas_) break;
      const Weights upper = posted[2 * m][lane];
      const Weights lower = posted[2 * m + 1][lane];
      if (__any_sync(~0U, upper.factor != 1 || lower.factor != 1)) {
        ptx::scale_rows(out_[m], {upper.factor, lower.factor});
      }
      const uint32_t weights[4] = {upper.low, lower.low, upper.high, lower.high};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        ptx::mma<T>(out_[m] + 8 * slice, weights, values[slice][0], values[slice][1]);
        ptx::mma<T>(out_[m] + 8 * slice + 4, weights, values[slice][2], values[slice][3]);
      }
    }
  }

  // The posted factors normalise the rows.
  __device__ void store(const RunParams& p, const Share& share,
                        const Weights (&posted)[kBands][32]) const {
    const int column = kChannels * warp_index() + 2 * (lane_index() % 4);
    const float scale = share.parts == 1 ? p.out_scale.load() : 1;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int index = 8 * band + lane_index() / 4;
      const Row row(p, share.tile, index);
      if (!row.exists) continue;
      const float factor = posted[band][lane_index()].factor * scale;
      float4* quad =
          cuda::own_quad(partial_of(p.workers, slot_of(blockIdx.x, share.part)), index, column);
      T* out = reinterpret_cast<T*>(p.out.at(row.token, row.head));
#pragma unroll
      for (int i = 0; i < kChannels / 8; ++i) {
        const float* own = out_[band / 2] + 4 * i + 2 * (band % 2);
        const float2 pair{own[0] * factor, own[1] * factor};
        if (share.parts > 1) {
          reinterpret_cast<float2*>(quad + i / 2 * 32)[i % 2] = pair;
        } else {
          out[column + 8 * i] = gpu::from_float<T>(pair.x);
          out[column + 8 * i + 1] = gpu::from_float<T>(pair.y);
        }
      }
    }
  }

 private:
  int mmas_;                                // Those that have rows.
  uint32_t q_[kBands / 2][kSlices + 1][4];  // The last slice is rotary.
  float out_[kBands / 2][kChannels / 2] = {};
};

// The running softmax of one band. Four lanes share a row.
template <class T>
class Softmax {
 public:
  __device__ Softmax(const RunParams& p, const Segment& segment)
      : band_(warp_index() - kFirstSoftmaxWarp), scale_(p.positive_logit_scale()) {
    if (band_ >= round_up(segment.share.tile.rows, 16) / 8) band_ = -1;
    const Row row(p, segment.share.tile, index());
    visible_end_ = row.exists ? segment.visible_end(p, row.token) : 0;
  }

  // Whether this warp has a band.
  __device__ bool is_active() const { return band_ >= 0; }

  __device__ void step(Shared& smem, int first_key, uint32_t exists) {
    float scores[4] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 share = smem.scores[warp][band_][lane_index()];
      scores[0] += share.x;
      scores[1] += share.y;
      scores[2] += share.z;
      scores[3] += share.w;
    }
    float top = top_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = 2 * (lane_index() % 4) + i % 2 + 8 * (i / 2);
      if (first_key + key >= visible_end_ || (exists >> key & 1) == 0) scores[i] = -kInfinity;
      top = fmaxf(top, scores[i]);
    }
    top = ptx::row_max(top);
    const float keep = top == top_ ? 1 : ptx::exp2((top_ - top) * scale_);
    top_ = top;
    sum_ *= keep;
#pragma unroll
    for (float& score : scores) {
      score = ptx::exp2((score - ptx::finite_or_zero(top)) * scale_);
      sum_ += score;
    }
    smem.weights[band_][lane_index()] = {ptx::pack_pair<T>(scores[0], scores[1]),
                                         ptx::pack_pair<T>(scores[2], scores[3]), keep};
  }

  // Writes the LSEs, and posts the factors that normalise the rows.
  __device__ void finish(const RunParams& p, const Share& share, Shared& smem) const {
    const Row row(p, share.tile, index());
    const float own = top_ * scale_;
    const bool has_sink = p.sinks != nullptr && share.part == 0;
    const float sink = has_sink ? p.sinks[row.head] * kLog2E : -kInfinity;
    const float top = ptx::finite_or_zero(fmaxf(own, sink));
    const float keep = ptx::exp2(__fsub_rn(own, top));
    const float sum = ptx::row_sum(sum_) * keep + ptx::exp2(sink - top);
    smem.weights[band_][lane_index()].factor = keep * ptx::inverse_or_zero(sum);
    if (!row.exists || lane_index() % 4 != 0) return;
    const float lse = top + __log2f(sum);
    if (share.parts > 1) {
      partial_of(p.workers, slot_of(blockIdx.x, share.part))[kTileRows * kLatent + index()] = lse;
    } else if (p.lse.data != nullptr) {
      *reinterpret_cast<float*>(p.lse.at(row.token, row.head)) = lse * p.lse_scale;
    }
  }

 private:
  __device__ int index() const { return 8 * max(band_, 0) + lane_index() / 4; }

  int band_;
  float scale_;
  int visible_end_;
  float top_ = -kInfinity;
  float sum_ = 0;
};

template <class T>
__device__ void run_segment(const Args& args, const Segment& segment, Shared& smem) {
  const RunParams& p = args.p;
  Stage* ring = smem.ring[warp_index()];
  Finder finder(p, segment);
  if (warp_index() < kStages) finder.post_next(p, segment, smem.addresses[warp_index()]);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) {
    start_copies(args, segment, segment.key_begin + i * kKeys, smem.addresses[i], ring[i]);
  }
  Channels<T> channels(p, segment.share.tile);
  Softmax<T> softmax(p, segment);

  int slot = 0;
  for (int key = segment.key_begin; key < segment.key_end; key += kKeys) {
    Stage& stage = ring[slot];
    ptx::wait_for_copies<kStages - 1>();
    __syncwarp();
    if (args.narrow_latent) widen<T>(args, stage);
    channels.post_scores(p, stage, smem.scores[warp_index()]);
    const uint32_t exists = smem.addresses[slot].exists;
    __syncthreads();
    if (softmax.is_active()) softmax.step(smem, key, exists);
    if (warp_index() == slot) finder.post_next(p, segment, smem.addresses[slot]);
    __syncthreads();
    channels.add_values(stage, smem.weights);
    __syncwarp();
    start_copies(args, segment, key + kStages * kKeys, smem.addresses[slot], stage);
    slot = slot + 1 == kStages ? 0 : slot + 1;
  }

  __syncthreads();
  if (softmax.is_active()) softmax.finish(p, segment.share, smem);
  __syncthreads();
  channels.store(p, segment.share, smem.weights);
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 1) mla_kernel(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  Shared& smem = *reinterpret_cast<Shared*>(memory);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  smem.walk.template start<kWarps>(args.p, smem.warp_sums, [] { __syncthreads(); });
  while (true) {
    if (threadIdx.x == 0) smem.has_segment = smem.walk.next(args.p, smem.segment);
    __syncthreads();
    if (!smem.has_segment) return;
    const Segment segment = smem.segment;
    run_segment<T>(args, segment, smem);
  }
}

}  // namespace

void run(const RunParams& p, Stream stream) {
  const Cache& cache = p.cache;
  const Args args{
      p, gpu::Widener::between(cache.latent_dtype, p.dtype), element_bytes(cache.latent_dtype) == 1,
      element_bytes(cache.rotary_dtype) == 1,
      cache.latent.is_aligned() && cache.rotary.is_aligned() && cache.scales.is_aligned()};
  const dim3 grid(p.workers.num_teams * p.workers.team_size);
  gpu::with_half_type(p.dtype, [&]<class T>(T) {
    gpu::launch<mla_kernel<T>>({grid, 32 * kWarps, sizeof(Shared), stream}, args);
  });
  cuda::combine(p, stream);
}

}  // namespace octavo::mla::portable
