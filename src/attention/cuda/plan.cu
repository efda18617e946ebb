// Runs the planner as one thread block. Lengths that lie on the host travel as kernel parameters,
// which the launch copies, so the caller may overwrite them at once and nothing waits.
#include <algorithm>
#include <cstring>
#include <vector>

#include "attention/backends.h"
#include "core/cuda/launch.cuh"
#include "ptx/grid.cuh"

namespace octavo::attention::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// A launch's cost grows with its parameters, which may total 32,764 bytes.
constexpr int kFewValues = 640;
constexpr int kSomeValues = 2560;
constexpr int kMostValues = 7936;

template <class T>
__device__ T shuffle_up(const T& value, int lanes) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  for (uint32_t& word : words) word = __shfl_up_sync(~0U, word, lanes);
  T moved;
  memcpy(&moved, words, sizeof(T));
  return moved;
}

struct BlockCrew {
  template <class Body>
  __device__ void for_each(int count, const Body& body) const {
    for (int i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  }

  template <class Value, class Use>
  __device__ auto scan(int count, const Value& value, const Use& use) const {
    using T = decltype(value(0));
    __shared__ alignas(T) unsigned char storage[kWarps * sizeof(T)];
    T* warp_sums = reinterpret_cast<T*>(storage);
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    T total{};
    for (int base = 0; base < count; base += kThreads) {
      const int i = base + threadIdx.x;
      const T one = i < count ? value(i) : T{};
      T through = one;
      for (int lanes = 1; lanes < 32 && lanes < count; lanes *= 2) {
        const T earlier = shuffle_up(through, lanes);
        if (lane >= lanes) through = earlier + through;
      }
      if (i < count && (lane == 31 || i + 1 == count)) warp_sums[warp] = through;
      T before = shuffle_up(through, 1);
      if (lane == 0) before = T{};
      __syncthreads();
      for (int other = 0; other < kWarps && base + 32 * other < count; ++other) {
        if (other == warp) before = total + before;
        total = total + warp_sums[other];
      }
      if (i < count) use(i, one, before);
      __syncthreads();
    }
    return total;
  }
};

// Where each array starts among the values, or -1 if it lies on the device.
struct Starts {
  int qo_indptr = -1;
  int kv_indptr = -1;
  int counts = -1;
};

template <int kValues>
struct PlanArgs {
  PlanParams params;
  Starts starts;
  bool staged;  // The values lie in PlanView::staging.
  int32_t values[kValues];
};

template <int kValues>
struct StageArgs {
  int32_t* destination;
  int count;
  int32_t values[kValues];
};

// The parameters as the device sees them. `pending` spares a small batch its trips to global
// memory.
__device__ PlanParams resolve(PlanParams params, Starts starts, const int32_t* values,
                              Pending (&pending)[2][kThreads]) {
  const auto redirect = [&](IndexView& view, int start) {
    if (start >= 0) view = {values + start, view.size, 1, false, view.present};
  };
  redirect(params.lengths.qo_indptr, starts.qo_indptr);
  redirect(params.lengths.kv_indptr, starts.kv_indptr);
  redirect(params.lengths.kv_lens, starts.counts);
  redirect(params.lengths.last_page_lens, starts.counts);
  if (params.lengths.num_requests <= kThreads) {
    params.plan.pending_decodes = pending[0];
    params.plan.pending_prefills = pending[1];
  }
  return params;
}

template <int kValues>
__global__ void __launch_bounds__(kThreads, 1)
    plan_kernel(const __grid_constant__ PlanArgs<kValues> args) {
  __shared__ Pending pending[2][kThreads];
  __shared__ alignas(PlanParams) unsigned char storage[sizeof(PlanParams)];
  auto& params = *reinterpret_cast<PlanParams*>(storage);
  ptx::release_next_grid();
  if (threadIdx.x == 0) {
    params = resolve(args.params, args.starts, args.staged ? args.params.plan.staging : args.values,
                     pending);
  }
  __syncthreads();
  ptx::wait_for_prior_grid();
  make_plan(BlockCrew{}, params);
}

__global__ void __launch_bounds__(kThreads, 1)
    stage_kernel(const __grid_constant__ StageArgs<kMostValues> args) {
  ptx::wait_for_prior_grid();
  for (int i = threadIdx.x; i < args.count; i += kThreads) args.destination[i] = args.values[i];
}

// The arrays that lie on the host, end to end as int32.
class HostLengths {
 public:
  HostLengths(const Lengths& lengths, OnHost on_host) {
    if (on_host.qo_indptr) starts_.qo_indptr = add(lengths.qo_indptr);
    if (on_host.kv_indptr) starts_.kv_indptr = add(lengths.kv_indptr);
    if (on_host.counts) {
      starts_.counts = add(lengths.kv_lens.present ? lengths.kv_lens : lengths.last_page_lens);
    }
  }

  int size() const { return size_; }
  Starts starts() const { return starts_; }

  void copy_to(int32_t* values) const {
    for (int a = 0; a < num_arrays_; ++a) {
      const IndexView& array = arrays_[a];
      if (!array.wide && array.stride == 1) {
        std::copy_n(static_cast<const int32_t*>(array.data), array.size, values);
      } else {
        for (int64_t i = 0; i < array.size; ++i) values[i] = static_cast<int32_t>(array[i]);
      }
      values += array.size;
    }
  }

 private:
  int add(const IndexView& array) {
    arrays_[num_arrays_++] = array;
    size_ += static_cast<int>(array.size);
    return size_ - static_cast<int>(array.size);
  }

  IndexView arrays_[3];
  int num_arrays_ = 0;
  int size_ = 0;
  Starts starts_;
};

template <int kValues>
void launch_plan(const PlanParams& params, const HostLengths& host, bool staged, Stream stream) {
  PlanArgs<kValues> args;
  args.params = params;
  args.starts = host.starts();
  args.staged = staged;
  if (!staged) host.copy_to(args.values);
  gpu::launch<plan_kernel<kValues>>({1, kThreads, 0, stream}, args);
}

void stage(const HostLengths& host, int32_t* staging, Stream stream) {
  std::vector<int32_t> values(host.size());
  host.copy_to(values.data());
  for (int done = 0; done < host.size(); done += kMostValues) {
    StageArgs<kMostValues> args;
    args.destination = staging + done;
    args.count = std::min(host.size() - done, kMostValues);
    std::copy_n(values.data() + done, args.count, args.values);
    gpu::launch<stage_kernel>({1, kThreads, 0, stream}, args);
  }
}

}  // namespace

void plan(const PlanParams& params, OnHost on_host, Stream stream) {
  const HostLengths host(params.lengths, on_host);
  if (host.size() <= kFewValues) return launch_plan<kFewValues>(params, host, false, stream);
  if (host.size() <= kSomeValues) return launch_plan<kSomeValues>(params, host, false, stream);
  if (host.size() <= kMostValues) return launch_plan<kMostValues>(params, host, false, stream);
  stage(host, params.plan.staging, stream);
  launch_plan<kFewValues>(params, host, true, stream);
}

}  // namespace octavo::attention::cuda
