#include <algorithm>
#include <vector>

#include "batch/cuda/carry.cuh"
#include "core/cuda/launch.cuh"
#include "ptx/grid.cuh"

namespace octavo::batch {
namespace {

constexpr int kThreads = 256;

struct StageArgs {
  int32_t* destination;
  int count;
  int32_t values[kMostValues];
};

__global__ void __launch_bounds__(kThreads, 1)
    stage_kernel(const __grid_constant__ StageArgs args) {
  ptx::wait_for_prior_grid();
  for (int i = threadIdx.x; i < args.count; i += kThreads) args.destination[i] = args.values[i];
}

}  // namespace

HostLengths::HostLengths(const Lengths& lengths, OnHost on_host) {
  if (on_host.qo_indptr) starts_.qo_indptr = add(lengths.qo_indptr);
  if (on_host.kv_indptr) starts_.kv_indptr = add(lengths.kv_indptr);
  if (on_host.global_kv_lens) starts_.global_kv_lens = add(lengths.global_kv_lens);
  if (on_host.counts) starts_.counts = add(lengths.counts());
}

int HostLengths::add(const IndexView& array) {
  arrays_[num_arrays_++] = array;
  size_ += static_cast<int>(array.size);
  return size_ - static_cast<int>(array.size);
}

void HostLengths::copy_to(int32_t* values) const {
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

void HostLengths::stage(int32_t* staging, Stream stream) const {
  std::vector<int32_t> values(size_);
  copy_to(values.data());
  for (int done = 0; done < size_; done += kMostValues) {
    StageArgs args;
    args.destination = staging + done;
    args.count = std::min(size_ - done, kMostValues);
    std::copy_n(values.data() + done, args.count, args.values);
    gpu::launch<stage_kernel>({1, kThreads, 0, stream}, args);
  }
}

}  // namespace octavo::batch
