// The one-sided fences of ptx/global.cuh.
#include "gpu_fixture.cuh"
#include "ptx/global.cuh"

namespace octavo::testing {
namespace {

using Ordering = GpuTest<90>;

// Each block adds to the value of the one before it, whose old value it first brings into L1.
__global__ void relay_kernel(uint64_t* turn, int* values) {
  const int old = values[blockIdx.x];
  if (blockIdx.x % 2 == 0) {
    while (ptx::load_acquire(turn) != blockIdx.x) {
    }
  } else {
    while (*static_cast<volatile uint64_t*>(turn) != blockIdx.x) {
    }
    ptx::fence_acquire();
  }
  values[blockIdx.x + 1] = max(old, values[blockIdx.x]) + 1;
  ptx::fence_release();
  *static_cast<volatile uint64_t*>(turn) = blockIdx.x + 1;
}

TEST_F(Ordering, AnAcquireSeesWhatCameBeforeARelease) {
  constexpr int kBlocks = 100;
  const DeviceArray<uint64_t> turn(std::vector<uint64_t>{0});
  const DeviceArray<int> values(std::vector<int>(kBlocks + 1));
  relay_kernel<<<kBlocks, 1>>>(turn.data(), values.data());
  EXPECT_EQ(values.read().back(), kBlocks);
}

}  // namespace
}  // namespace octavo::testing
