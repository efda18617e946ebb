// Attention for whatever the tuned kernels cannot take: one warp for each query vector, one key at
// a time, with element-wise loads and no splits.
#include "attention/cuda/kernels.h"
#include "attention/cuda/padding.cuh"
#include "core/cuda/launch.cuh"
#include "octavo/limits.h"
#include "ptx/grid.cuh"

namespace octavo::attention::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 4;
constexpr int kPerLane = limits::kMaxHeadDim / 32;

struct GenericArgs {
  RunParams run;
  bool first;
};

template <class T>
__device__ void attend_vector(const RunParams& p, const Request& request, int index, int token,
                              int head, int keys) {
  const int lane = threadIdx.x % 32;
  const int kv_head = head / p.geometry.group;
  const auto element = [&](const char* row, int i) {
    const int channel = 32 * i + lane;
    return channel < p.geometry.head_dim
               ? static_cast<float>(reinterpret_cast<const T*>(row)[channel])
               : 0.0F;
  };
  float q[kPerLane];
  float out[kPerLane] = {};
  for (int i = 0; i < kPerLane; ++i) q[i] = element(p.q.at(request.q_begin + token, head), i);
  float top = -kInfinity;
  float sum = 0;
  for (int key = 0; key < keys; ++key) {
    const auto [page, slot] = p.place_of(request, index, key);
    if (page < 0) continue;
    float score = 0;
    for (int i = 0; i < kPerLane; ++i) score += q[i] * element(p.kv.k.row(page, slot, kv_head), i);
    for (int lanes = 16; lanes > 0; lanes /= 2) score += __shfl_xor_sync(~0U, score, lanes);
    const float new_top = fmaxf(top, score);
    const float keep = exp2f((top - new_top) * p.scale_log2);
    const float weight = exp2f((score - new_top) * p.scale_log2);
    for (int i = 0; i < kPerLane; ++i) {
      out[i] = out[i] * keep + weight * element(p.kv.v.row(page, slot, kv_head), i);
    }
    sum = sum * keep + weight;
    top = new_top;
  }
  const float factor = sum == 0 ? 0 : p.out_scale / sum;
  T* row = reinterpret_cast<T*>(p.out.at(request.q_begin + token, head));
  for (int i = 0; i < kPerLane; ++i) {
    if (32 * i + lane < p.geometry.head_dim) row[32 * i + lane] = static_cast<T>(out[i] * factor);
  }
  if (lane == 0 && p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.at(request.q_begin + token, head)) =
        (top * p.scale_log2 + log2f(sum)) * p.lse_scale;
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    generic_kernel(const __grid_constant__ GenericArgs args) {
  ptx::wait_for_prior_grid();
  const RunParams& p = args.run;
  const PlanHeader header = *p.plan.header;
  const int heads = p.geometry.num_qo_heads;
  const int num_warps = gridDim.x * kWarps;
  const int warp = blockIdx.x * kWarps + threadIdx.x / 32;
  if (args.first) fill_padding(p, header, warp, num_warps);
  for (int index = 0; index < header.num_requests; ++index) {
    const Request request = p.plan.requests[index];
    if (!args.first && p.geometry.is_decode(request.q_len)) continue;
    // Vector v of the batch goes to warp v mod num_warps.
    const int first = (warp + num_warps - request.q_begin * heads % num_warps) % num_warps;
    for (int vector = first; vector < p.tokens_present(request) * heads; vector += num_warps) {
      const int token = vector / heads;
      const int keys = request.visible_keys(token, p.is_causal(header));
      attend_vector<T>(p, request, index, token, vector - token * heads,
                       p.keys_exist(request, index, keys) ? keys : 0);
    }
  }
}

}  // namespace

void launch_generic(const RunParams& params, Turn turn) {
  const unsigned blocks = kBlocksPerSm * gpu::facts(gpu::current_device()).num_sms;
  gpu::with_half_type(params.kv.dtype, [&]<class T>(T) {
    gpu::launch<generic_kernel<T>>({blocks, 32 * kWarps, 0, turn.stream},
                                   GenericArgs{params, turn.first});
  });
}

}  // namespace octavo::attention::cuda
