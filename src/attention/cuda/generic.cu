// Attention for tensors whose rows are not aligned to 16 bytes: one warp for each query vector, one
// key at a time, with element-wise loads and no splits.
#include "attention/cuda/kernel_args.cuh"
#include "attention/cuda/padding.cuh"
#include "core/cuda/launch.cuh"
#include "core/weigher.h"
#include "octavo/limits.h"
#include "ptx/grid.cuh"

namespace octavo::attention::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 2;
constexpr int kPerLane = limits::kMaxHeadDim / 32;

// A lane's channels of one row, which are 0 from `width` on.
template <class T>
__device__ void load_row(const char* row, int width, const gpu::Widener* widener,
                         float (&values)[kPerLane]) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int channel = 32 * i + threadIdx.x % 32;
    values[i] = 0;
    if (channel >= width) continue;
    const uint16_t bits = widener != nullptr
                              ? widener->pair<T, 0, 0>(static_cast<uint8_t>(row[channel]))
                              : reinterpret_cast<const uint16_t*>(row)[channel];
    values[i] = static_cast<float>(reinterpret_cast<const T&>(bits));
  }
}

template <class T>
__device__ void attend_vector(const KernelArgs& args, const Request& request, int index, int token,
                              int head, KeyRange keys) {
  const RunParams& p = args.run;
  const Geometry& g = p.geometry;
  const gpu::Widener* widener = p.has_fp8_cache() ? &args.widener : nullptr;
  const int kv_head = head / g.group;
  const LogitScale scale = p.general_scale(kv_head);
  const Bias bias = p.bias(request, token, head);
  const MaskRow mask_row = p.mask_row(request, index, token);
  float q[kPerLane];
  float row[kPerLane];
  float out[kPerLane] = {};
  load_row<T>(p.q.at(request.q_begin + token, head), g.head_dim, nullptr, q);
  Weigher weigher(1);
  for (int key = keys.begin; key < keys.end; ++key) {
    const auto [page, slot] = p.place_of(request, index, key);
    if (page < 0 || !mask_row.allows(p.custom_mask, key)) continue;
    load_row<T>(p.kv.k.row(page, slot, kv_head), g.head_dim, widener, row);
    float product = 0;
    for (int i = 0; i < kPerLane; ++i) product += q[i] * row[i];
    for (int lanes = 16; lanes > 0; lanes /= 2) product += __shfl_xor_sync(~0U, product, lanes);
    const float logit =
        scale.scale_product(product, [](float x) { return tanhf(x); }) + bias.at(g, key);
    if (logit == -kInfinity) continue;
    const auto [keep, weight] = weigher.add(logit);
    load_row<T>(p.kv.v.row(page, slot, kv_head), g.head_dim_v, widener, row);
    for (int i = 0; i < kPerLane; ++i) out[i] = out[i] * keep + weight * row[i];
  }
  const int lane = threadIdx.x % 32;
  const Finish finish = p.finish(kv_head, head, weigher.lse());
  const float factor = weigher.normalizer() * finish.factor;
  T* to = reinterpret_cast<T*>(p.out.at(request.q_begin + token, head));
  for (int i = 0; i < kPerLane; ++i) {
    if (32 * i + lane < g.head_dim_v) to[32 * i + lane] = static_cast<T>(out[i] * factor);
  }
  if (lane == 0 && p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.at(request.q_begin + token, head)) =
        finish.lse_log2 * p.lse_scale;
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    generic_kernel(const __grid_constant__ KernelArgs args) {
  ptx::wait_for_prior_grid();
  const RunParams& p = args.run;
  const PlanHeader header = *p.plan.header;
  const Mask mask = p.mask_in_force(header);
  const int heads = p.geometry.num_qo_heads;
  const int num_warps = gridDim.x * kWarps;
  const int warp = blockIdx.x * kWarps + threadIdx.x / 32;
  fill_padding(p, header, warp, num_warps);
  for (int index = 0; index < header.num_requests; ++index) {
    const Request request = p.plan.requests[index];
    // Vector v of the batch goes to warp v mod num_warps.
    const int first = (warp + num_warps - request.q_begin * heads % num_warps) % num_warps;
    for (int vector = first; vector < p.tokens_present(request) * heads; vector += num_warps) {
      const int token = vector / heads;
      KeyRange keys = visible_keys(p.geometry, mask, request, token);
      if (!p.keys_exist(request, index, keys.end)) keys = {};
      attend_vector<T>(args, request, index, token, vector - token * heads, keys);
    }
  }
}

}  // namespace

void launch_generic(const RunParams& params, Stream stream) {
  const unsigned blocks = kBlocksPerSm * gpu::facts(gpu::current_device()).num_sms;
  gpu::with_half_type(params.dtype, [&]<class T>(T) {
    gpu::launch<generic_kernel<T>>({blocks, 32 * kWarps, 0, stream}, KernelArgs(params));
  });
}

}  // namespace octavo::attention::cuda
