// Times the Hopper variants of a product.
#include <algorithm>
#include <array>

#include "core/cuda/launch.cuh"
#include "gemm/backends.h"
#include "gemm/tuner.h"
#include "gemm/tuning.h"
#include "ptx/grid.cuh"

namespace octavo::gemm::tuning {
namespace {

constexpr int kRounds = 5;
// A variant this many times slower than the best so far is not timed again.
constexpr float kHopeless = 1.5F;
// The default knows the exact size and the table only its bucket, so a variant must win clearly.
constexpr float kMargin = 0.97F;

struct Sweep {
  uint4* words;
  int count;
};

// Reading leaves L2 clean, where a memset would leave the timed kernel its write-backs.
__global__ void read_through_l2(const __grid_constant__ Sweep sweep) {
  ptx::wait_for_prior_grid();
  uint32_t mixed = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < sweep.count;
       i += gridDim.x * blockDim.x) {
    const uint4 word = __ldcg(sweep.words + i);
    mixed += word.x ^ word.y ^ word.z ^ word.w;
  }
  if (mixed == 0x9E3779B9U) sweep.words[0].x = 0;  // Keeps the loads alive.
}

// Times launches with L2 cold, as a model's weights are. The sweep also keeps the GPU busy while
// the host launches. Without memory for it, L2 stays warm.
class Stopwatch {
 public:
  explicit Stopwatch(Stream stream) : stream_(static_cast<cudaStream_t>(stream)) {
    int l2_bytes = 0;
    check(cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, gpu::current_device()));
    for (cudaEvent_t& event : events_) check(cudaEventCreate(&event));
    if (cudaMalloc(&sweep_.words, 2 * l2_bytes) == cudaSuccess) {
      sweep_.count = 2 * l2_bytes / static_cast<int>(sizeof(uint4));
      check(cudaMemsetAsync(sweep_.words, 0, 2 * l2_bytes, stream_));
    } else {
      cudaGetLastError();
    }
  }

  ~Stopwatch() {
    cudaFree(sweep_.words);
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  float milliseconds(const Params& p, int variant) const {
    if (sweep_.count > 0) {
      gpu::launch<read_through_l2>({.grid = dim3(2048), .block = dim3(256), .stream = stream_},
                                   sweep_);
    }
    check(cudaEventRecord(events_[0], stream_));
    sm90::launch(p, variant, stream_);
    check(cudaEventRecord(events_[1], stream_));
    check(cudaEventSynchronize(events_[1]));
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, events_[0], events_[1]));
    return elapsed;
  }

 private:
  static void check(cudaError_t status) { gpu::check_cuda(status, "timing a kernel"); }

  cudaStream_t stream_;
  std::array<cudaEvent_t, 2> events_{};
  Sweep sweep_{};
};

struct Candidate {
  int variant;
  std::array<float, kRounds> times{};

  float median() {
    std::sort(times.begin(), times.end());
    return times[kRounds / 2];
  }
};

int fastest_variant(const Params& p, Stream stream) {
  const int usual = sm90::default_variant(p);
  std::vector<Candidate> field{{usual}};
  for (int variant = 0; variant < sm90::num_variants(); ++variant) {
    if (variant != usual && sm90::variant_fits(p, variant)) field.push_back({variant});
  }
  for (const Candidate& one : field) sm90::launch(p, one.variant, stream);  // Loads the kernels.

  // Variants take turns, so that a change of the clock touches all alike.
  const Stopwatch stopwatch(stream);
  for (int round = 0; round < kRounds; ++round) {
    float least = kInfinity;
    for (Candidate& one : field) {
      least = std::min(least, one.times[round] = stopwatch.milliseconds(p, one.variant));
    }
    std::erase_if(field, [&](const Candidate& one) {
      const float own = *std::min_element(one.times.begin(), one.times.begin() + round + 1);
      return one.variant != usual && own > kHopeless * least;
    });
  }
  int best = kDefault;
  float to_beat = kMargin * field[0].median();
  for (Candidate& one : field) {
    if (one.median() >= to_beat) continue;
    to_beat = one.median();
    best = one.variant;
  }
  return best;
}

Key key_here(const Params& p) { return key_of(p, first_of_model(gpu::current_device())); }

}  // namespace

int variant_for(const Params& p) {
  const int tuned = table().size() == 0 ? kDefault : table().find(key_here(p)).value_or(kDefault);
  const bool usable = tuned >= 0 && tuned < sm90::num_variants() && sm90::variant_fits(p, tuned);
  return usable ? tuned : sm90::default_variant(p);
}

bool lacks(const Params& p) {
  return table().size() < Table::kCapacity && !table().find(key_here(p)).has_value();
}

void tune(const Params& p, Stream stream) { table().set(key_here(p), fastest_variant(p, stream)); }

TrialIndices::TrialIndices(const std::vector<int32_t>& values, Stream stream) {
  const size_t bytes = values.size() * sizeof(int32_t);
  gpu::check_cuda(cudaMalloc(&data_, bytes), "allocating for the tuner");
  // From pageable memory, the values have left `values` when this returns.
  gpu::check_cuda(cudaMemcpyAsync(data_, values.data(), bytes, cudaMemcpyHostToDevice,
                                  static_cast<cudaStream_t>(stream)),
                  "copying for the tuner");
}

TrialIndices::~TrialIndices() {
  cudaDeviceSynchronize();
  cudaFree(data_);
}

}  // namespace octavo::gemm::tuning
