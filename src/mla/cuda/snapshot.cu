// Takes a plan's snapshot, a thread for each request.
#include "batch/cuda/carry.cuh"
#include "core/cuda/launch.cuh"
#include "mla/backends.h"
#include "ptx/grid.cuh"

namespace octavo::mla::cuda {
namespace {

constexpr int kThreads = 256;

template <int kValues>
struct SnapshotArgs {
  Snapshot snapshot;
  batch::Carried<kValues> carried;
};

template <int kValues>
__global__ void __launch_bounds__(kThreads)
    snapshot_kernel(const __grid_constant__ SnapshotArgs<kValues> args) {
  Snapshot snapshot = args.snapshot;
  args.carried.redirect(snapshot.lengths);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  snapshot.take(blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

}  // namespace

void take_snapshot(const Snapshot& snapshot, batch::OnHost on_host, Stream stream) {
  const batch::HostLengths host(snapshot.lengths, on_host);
  const int blocks = max_of(ceil_div(snapshot.lengths.num_requests, kThreads), 1);
  batch::with_capacity(host, [&]<int kValues>() {
    SnapshotArgs<kValues> args;
    args.snapshot = snapshot;
    args.carried.load(host, snapshot.state.staging, stream);
    gpu::launch<snapshot_kernel<kValues>>({dim3(blocks), kThreads, 0, stream}, args);
  });
}

}  // namespace octavo::mla::cuda
