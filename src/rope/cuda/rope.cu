// RoPE, with the optional norm before it and the optional append after it.
// Work:    the heads of a token's keys, values and queries are cut into groups, each within one of
//          those parts. blockDim.x threads take a group, and a block takes blockDim.y groups.
// Kernels: in `packed` a thread holds two packs of N elements of each head of its group, one from
//          each half of the turning channels or of the rest. Either pairing then stays within the
//          thread, and its angles serve the whole group, whose heads it loads one ahead.
//          `any_shape` gives a head to a warp, an element at a time.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "ptx/global.cuh"
#include "rope/params.h"

namespace octavo::rotary {
namespace {

using gpu::kWarpThreads;
using gpu::Loaded;

constexpr int kThreads = 128;

struct Work {
  Params params;
  int first_group[kParts + 1];  // Of each part, within a token.
  Divisor groups_per_token;
  int heads_per_group;
  int tokens_ahead;  // Of the token that a thread prefetches; 0 for none.
};

// The groups of a part take its heads in turn, so neighbouring groups touch neighbouring memory.
struct Group {
  int token;
  int part;
  int first_head;
  int head_step;
  bool reports;  // This thread reports the token's faults.

  __device__ explicit Group(const Work& work) {
    const int index = blockIdx.x * blockDim.y + threadIdx.y;
    token = work.groups_per_token.divide(index);
    const int group = index - token * work.groups_per_token.value();
    part = (group >= work.first_group[kValues]) + (group >= work.first_group[kQueries]);
    first_head = group - work.first_group[part];
    head_step = work.first_group[part + 1] - work.first_group[part];
    reports = group == 0 && threadIdx.x == 0;
  }
};

// The first block does it, so that a request without tokens is checked too.
__device__ __forceinline__ void check_requests(const Params& p) {
  if (blockIdx.x != 0) return;
  for (int request = threadIdx.y * blockDim.x + threadIdx.x; request < p.positions.requests();
       request += blockDim.x * blockDim.y) {
    p.positions.check_request(request, p.faults);
  }
}

// May precede the wait: the position may yet change, but it is read past L1 and only steers a hint.
__device__ __forceinline__ void prefetch_angles(const Params& p, int token) {
  const IndexView& values = p.positions.values;
  if (!p.table.present() || p.positions.indptr.present || token >= p.tokens) return;
  const int position =
      __ldcg(static_cast<const int*>(values.data) + token * values.stride * (values.wide ? 2 : 1));
  if (p.table.lacks(position)) return;
  const int column = threadIdx.x * 16;
  if (column < p.rotary_dim) ptx::prefetch_l2(p.table.data + position * p.table.stride + column);
}

// Of N consecutive pairs.
template <int N>
struct Angles {
  float cos[N];
  float sin[N];

  __device__ void find(const Params& p, int64_t position, int pair) {
    if (p.table.present()) [[likely]] {
      const float* row = p.table.data + position * p.table.stride + pair;
      gpu::load_floats(row, cos);
      gpu::load_floats(row + p.rotary_dim / 2, sin);
      return;
    }
    double frequency = p.frequencies.unscaled(pair);
#pragma unroll
    for (int i = 0; i < N; ++i, frequency *= p.frequencies.ratio) {
      // Within 5e-7, since the angle is already reduced.
      __sincosf(p.frequencies.angle(frequency, static_cast<double>(position)), &sin[i], &cos[i]);
    }
  }

  __device__ void turn(int i, float& x, float& y) const {
    const float turned_x = fmaf(x, cos[i], -(y * sin[i]));
    y = fmaf(y, cos[i], x * sin[i]);
    x = turned_x;
  }
};

template <int N>
__device__ __forceinline__ void turn_packs(const Angles<N / 2> (&angles)[2], bool interleaved,
                                           float (&values)[2][N]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        angles[side].turn(i, values[side][2 * i], values[side][2 * i + 1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        angles[side].turn(i, values[0][side * N / 2 + i], values[1][side * N / 2 + i]);
      }
    }
  }
}

// Of the RMSNorm, given this thread's share of the squares. The whole warp calls it.
__device__ __forceinline__ float norm_gain(const Params& p, float squares) {
  const float sum = gpu::sum_over_lanes(squares, blockDim.x);
  return rsqrtf(__fdividef(sum, static_cast<float>(p.head_dim)) + p.eps);
}

template <class T, int N, bool kNorms>
__global__ void __launch_bounds__(kThreads, kNorms ? 4 : 7)
    packed(const __grid_constant__ Work work) {
  gpu::release_next_grid_if_small();
  const Params& p = work.params;
  const Group group(work);
  const Part& part = p.parts[group.part];
  const int half = p.rotary_dim / 2;
  const int offset = threadIdx.x * N;
  const bool in_rotary = offset < half;
  const int columns[2] = {in_rotary ? offset : offset + half,
                          in_rotary ? offset + half : offset + p.head_dim / 2};
  const char* in = part.in.row({group.token, group.first_head});
  int heads_left = part.heads - group.first_head;
  if (work.tokens_ahead == 0 && group.part == kKeys && group.first_head == 0) {
    prefetch_angles(p, group.token);
  }
  gpu::wait_for_turn_with(in, columns[0], columns[1], heads_left, group.head_step);

  // Idle threads stay for the shuffles of their warp.
  const bool live = group.token < live_rows(p.num_rows, p.tokens) && 2 * offset < p.head_dim;
  if (!live) heads_left = 0;
  const bool norms = kNorms && live && part.norm.data != nullptr;
  const bool prefetches = work.tokens_ahead != 0 && group.token + work.tokens_ahead < p.tokens;
  Loaded<T, N> packs[2];
  Loaded<T, N> weights[2];
  const auto load_next_head = [&] {
    packs[0].load(reinterpret_cast<const T*>(in) + columns[0]);
    packs[1].load(reinterpret_cast<const T*>(in) + columns[1]);
    if (prefetches) {
      ptx::prefetch_l2(in + work.tokens_ahead * part.in.token_stride + 2 * offset * sizeof(T));
    }
    in += group.head_step * part.in.head_stride;
  };
  if (heads_left > 0) load_next_head();
  if (norms) {
    weights[0].load(part.norm.row<T>({}) + columns[0]);
    weights[1].load(part.norm.row<T>({}) + columns[1]);
  }
  const Position position = live && group.part != kValues ? p.position_of(group.token) : Position{};
  const bool turns = position.turns && in_rotary && !p.table.lacks(position.value);
  Angles<N / 2> angles[2];
  if (turns) {
    angles[0].find(p, position.value, p.interleaved ? offset / 2 : offset);
    angles[1].find(p, position.value, p.interleaved ? columns[1] / 2 : offset + N / 2);
  }
  // The angles load meanwhile.
  const Token token = live ? p.look_up(group.token, position, group.part, group.reports) : Token{};
  if (!token.place.valid()) heads_left = 0;
  float factor = part.scale.factor(group.first_head);
  char* out = part.out.row(token.place.page, token.place.offset, group.first_head);

#pragma unroll 1
  for (int i = 0; i < work.heads_per_group; ++i) {
    float values[2][N];
    packs[0].to_floats(values[0]);
    packs[1].to_floats(values[1]);
    if (heads_left > group.head_step) load_next_head();
    if constexpr (kNorms) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) squares += values[j / N][j % N] * values[j / N][j % N];
      const float gain = norm_gain(p, squares);
      if (norms) {
#pragma unroll
        for (int j = 0; j < 2 * N; ++j) {
          values[j / N][j % N] *= gain * (weights[j / N][j % N] + p.weight_offset);
        }
      }
    }
    if (heads_left > 0) {
      if (turns) turn_packs(angles, p.interleaved, values);
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) values[j / N][j % N] *= factor;
      gpu::with_output<T>(part.out_dtype, [&](auto store) {
        store(values[0], out, columns[0]);
        store(values[1], out, columns[1]);
      });
    }
    heads_left -= group.head_step;
    if (part.scale.head_stride != 0 && heads_left > 0) {
      factor = part.scale.factor(part.heads - heads_left);
    }
    out += group.head_step * part.out.head_stride;
  }
  check_requests(p);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) any_shape(const __grid_constant__ Work work) {
  const Params& p = work.params;
  const Group group(work);
  const Part& part = p.parts[group.part];
  gpu::wait_for_turn();
  check_requests(p);
  if (group.token >= live_rows(p.num_rows, p.tokens)) return;
  const Token token = p.look_up(group.token, p.position_of(group.token), group.part, group.reports);
  if (!token.place.valid()) return;
  const T* in = part.in.row<T>({group.token, group.first_head});
  char* out = part.out.row(token.place.page, token.place.offset, group.first_head);

  float gain = 1;
  if (part.norm.data != nullptr) {
    float squares = 0;
    for (int column = threadIdx.x; column < p.head_dim; column += kWarpThreads) {
      squares += gpu::to_float(in[column]) * gpu::to_float(in[column]);
    }
    gain = norm_gain(p, squares);
  }
  const auto read = [&](int column) {
    const float value = gpu::to_float(in[column]);
    if (part.norm.data == nullptr) return value;
    float weight[1];
    gpu::load_weights<T>(part.norm, column, weight);
    return value * (gain * (weight[0] + p.weight_offset));
  };
  const float factor = part.scale.factor(group.first_head);
  const auto write = [&](int column, float value) {
    const float values[1] = {value * factor};
    gpu::store_output<T>(values, part.out_dtype, out, column);
  };
  const int pairs = token.position.turns && group.part != kValues ? p.rotary_dim / 2 : 0;
  for (int pair = threadIdx.x; pair < pairs; pair += kWarpThreads) {
    const int first = p.interleaved ? 2 * pair : pair;
    const int second = p.interleaved ? first + 1 : first + pairs;
    float x = read(first);
    float y = read(second);
    Angles<1> angle;
    angle.find(p, token.position.value, pair);
    angle.turn(0, x, y);
    write(first, x);
    write(second, y);
  }
  for (int column = 2 * pairs + threadIdx.x; column < p.head_dim; column += kWarpThreads) {
    write(column, read(column));
  }
}

template <auto Kernel>
void launch_groups(const Params& p, int heads_per_group, int lanes, Stream stream) {
  Work work{p};
  work.heads_per_group = heads_per_group;
  work.tokens_ahead = gpu::rows_to_prefetch_ahead(
      p.tokens, int64_t{p.heads()} * p.head_dim * element_bytes(p.parts[kQueries].in.dtype));
  int groups = 0;
  for (int part = 0; part < kParts; ++part) {
    work.first_group[part] = groups;
    groups += ceil_div(p.parts[part].heads, heads_per_group);
  }
  work.first_group[kParts] = groups;
  work.groups_per_token = Divisor(groups);
  const int groups_per_block = kThreads / lanes;
  gpu::launch<Kernel>({.grid = dim3(ceil_div(p.tokens * groups, groups_per_block)),
                       .block = dim3(lanes, groups_per_block),
                       .stream = stream},
                      work);
}

bool has_norm(const Params& p) {
  return p.parts[kKeys].norm.data != nullptr || p.parts[kQueries].norm.data != nullptr;
}

bool fits_packed(const Params& p, int pack) {
  const int most_lanes = has_norm(p) ? kWarpThreads : kThreads;
  bool fits = p.head_dim % (2 * pack) == 0 && p.rotary_dim % (2 * pack) == 0 &&
              p.head_dim <= 2 * pack * most_lanes &&
              gpu::all_aligned(16, p.table.data, p.table.stride * sizeof(float));
  for (const Part& part : p.parts) {
    if (part.heads == 0) continue;
    const KvPlane& out = part.out;
    fits = fits && rows_aligned(part.in, pack) &&
           gpu::all_aligned(pack * element_bytes(part.out_dtype), out.data, out.page_stride,
                            out.token_stride, out.head_stride) &&
           (part.norm.data == nullptr ||
            (part.norm.dtype == part.in.dtype && rows_aligned(part.norm, pack)));
  }
  return fits;
}

// More heads to a group share more of the work on indices and angles, but take longer in turn. The
// steps are where the times crossed on an H100. The choice changes no result.
int choose_heads_per_group(const Params& p, int lanes) {
  const int64_t threads_per_sm =
      int64_t{p.tokens} * p.heads() * lanes / gpu::facts(gpu::current_device()).num_sms;
  if (threads_per_sm <= 256) return 1;
  return has_norm(p) && threads_per_sm > 2048 ? 4 : 2;
}

template <class T, int N>
void launch_packed(const Params& p, Stream stream) {
  const int lanes = p.head_dim / (2 * N);
  const int heads = choose_heads_per_group(p, lanes);
  if (!has_norm(p)) return launch_groups<packed<T, N, false>>(p, heads, lanes, stream);
  launch_groups<packed<T, N, true>>(p, heads, gpu::threads_for(lanes), stream);
}

}  // namespace

void run_on_gpu(const Params& p, Stream stream) {
  gpu::with_float_type(p.parts[kQueries].in.dtype, [&]<class T>(T) {
    constexpr int N = gpu::kPackSize<T>;
    if (fits_packed(p, N)) return launch_packed<T, N>(p, stream);
    if (fits_packed(p, 4)) return launch_packed<T, 4>(p, stream);  // Head sizes such as 72.
    launch_groups<any_shape<T>>(p, 1, kWarpThreads, stream);
  });
}

}  // namespace octavo::rotary
