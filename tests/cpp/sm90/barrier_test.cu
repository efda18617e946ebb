// The wrappers of ptx/barrier.cuh, and the copies that signal a barrier.
#include "gpu_fixture.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"

namespace octavo::testing {
namespace {

using Barriers = GpuTest<90>;

// One warp copies rounds of values through a single buffer, and the other takes them out.
__global__ void barrier_kernel(const uint4* in, uint4* out, int rounds) {
  __shared__ uint4 buffer[32];
  __shared__ ptx::Barrier filled;
  __shared__ ptx::Barrier freed;
  if (threadIdx.x == 0) {
    filled.init(32);
    freed.init(32);
  }
  __syncthreads();
  const int lane = threadIdx.x % 32;
  for (int round = 0; round < rounds; ++round) {
    if (threadIdx.x < 32) {
      freed.sleep_until(round % 2 ^ 1);
      ptx::copy_async(ptx::smem_address(buffer + lane), in + 32 * round + lane, true);
      ptx::arrive_after_copies(filled.address());
    } else {
      filled.wait(round % 2);
      out[32 * round + lane] = buffer[lane];
      freed.arrive();
    }
  }
  __syncthreads();
}

TEST_F(Barriers, BarriersHandOverABuffer) {
  const DeviceArray<uint16_t> in(numbered(256 * 9));
  const DeviceArray<uint16_t> out(256 * 9);
  barrier_kernel<<<1, 64>>>(reinterpret_cast<uint4*>(in.data()),
                            reinterpret_cast<uint4*>(out.data()), 9);
  EXPECT_EQ(out.read(), numbered(256 * 9));
}

__global__ void has_ended_kernel(int* out) {
  __shared__ ptx::Barrier barrier;
  barrier.init(2);
  for (int arrivals = 0; arrivals < 3; ++arrivals) {
    out[arrivals] = barrier.has_ended(0) ? 1 : 0;
    barrier.arrive();
  }
}

TEST_F(Barriers, HasEndedAsksWithoutWaiting) {
  const DeviceArray<int> out(3);
  has_ended_kernel<<<1, 1>>>(out.data());
  EXPECT_EQ(out.read(), (std::vector<int>{0, 0, 1}));
}

// Two warps take turns at appending their number to `order`.
__global__ void named_barrier_kernel(int* order, int turns) {
  __shared__ int count;
  const int warp = threadIdx.x / 32;
  if (warp == 1) {
    count = 0;
    ptx::named_arrive(1, 64);
  }
  for (int turn = 0; turn < turns; ++turn) {
    ptx::named_sync(1 + warp, 64);
    if (threadIdx.x % 32 == 0) order[count++] = warp;
    __syncwarp();
    ptx::named_arrive(2 - warp, 64);
  }
  if (warp == 0) ptx::named_sync(1, 64);
}

TEST_F(Barriers, NamedBarriersPassATurn) {
  const DeviceArray<int> order(6);
  named_barrier_kernel<<<1, 64>>>(order.data(), 3);
  EXPECT_EQ(order.read(), (std::vector<int>{0, 1, 0, 1, 0, 1}));
}

}  // namespace
}  // namespace octavo::testing
