// Loads of several panels, barriers held for cp.async, and warp-uniform values.
#include "ptx/tma.cuh"

#include <cooperative_groups.h>

#include "core/cuda/tensor_map.cuh"
#include "gpu_fixture.cuh"
#include "ptx/cluster.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/hints.cuh"

namespace octavo::testing {
namespace {

using PanelCopies = GpuTest<90>;

constexpr int kBoxRows = 8;
constexpr int kPanels = 4;
constexpr int kWidth = 64 * kPanels;
constexpr int kFirstRow = 3;
constexpr int kValidRows = 5;

// Half of the panels come by multicast, from the first block.
__global__ void __cluster_dims__(2)
    panels_kernel(const __grid_constant__ CUtensorMap map, bool evict_first, uint4* out) {
  __shared__ __align__(1024) uint4 smem[kPanels * kBoxRows * 8];
  __shared__ ptx::Barrier landed;
  if (threadIdx.x == 0) landed.init(1);
  ptx::fence_barrier_init();
  cooperative_groups::this_cluster().sync();
  const uint32_t to = ptx::smem_address(smem);
  const ptx::RowBox box = ptx::row_box(2 * kWidth * kFirstRow, kValidRows, kBoxRows, 2 * kWidth);
  if (threadIdx.x == 0) {
    landed.arrive_expecting(sizeof(smem));
    ptx::load_panels(to, map, landed, 0, box, evict_first);
    if (blockIdx.x == 0) {
      ptx::multicast_panels(to + sizeof(smem) / 2, map, landed, kPanels / 2, box, 0b11,
                            evict_first);
    }
  }
  landed.wait(0);
  const int row = threadIdx.x / (8 * kPanels);
  const int panel = threadIdx.x / 8 % kPanels;
  out[blockIdx.x * blockDim.x + threadIdx.x] =
      ptx::load_shared_16(to + ptx::swizzled<128>(panel * kBoxRows + row, threadIdx.x % 8));
  cooperative_groups::this_cluster().sync();
}

TEST_F(PanelCopies, LandInOrderWithZerosForAbsentRows) {
  const std::vector<uint16_t> values = numbered(16 * kWidth);
  const DeviceArray<uint16_t> in(values);
  std::vector<uint16_t> wanted(2 * kBoxRows * kWidth);
  for (int i = 0; i < kValidRows * kWidth; ++i) {
    wanted[i] = wanted[kBoxRows * kWidth + i] = values[kFirstRow * kWidth + i];
  }
  for (const bool evict_first : {false, true}) {
    const DeviceArray<uint16_t> out(wanted.size());
    panels_kernel<<<2, kPanels * kBoxRows * 8>>>(
        gpu::make_panel_map(in.data(), kPanels, kPanels / 2, kBoxRows, 2 * kWidth), evict_first,
        reinterpret_cast<uint4*>(out.data()));
    EXPECT_EQ(out.read(), wanted);
  }
}

// The barrier expects one arrival, and still waits for the copies of all lanes.
__global__ void hold_kernel(const uint4* in, uint4* out) {
  __shared__ uint4 smem[32];
  __shared__ ptx::Barrier landed;
  smem[threadIdx.x] = {};
  if (threadIdx.x == 0) landed.init(1);
  __syncwarp();
  ptx::copy_async(ptx::smem_address(smem + threadIdx.x), in + threadIdx.x, true);
  ptx::hold_for_copies(landed);
  __syncwarp();
  if (threadIdx.x == 0) landed.arrive();
  landed.wait(0);
  out[threadIdx.x ^ 31] = smem[threadIdx.x ^ 31];
}

TEST_F(PanelCopies, HoldDelaysThePhase) {
  const DeviceArray<uint16_t> in(numbered(256));
  const DeviceArray<uint16_t> out(256);
  hold_kernel<<<1, 32>>>(reinterpret_cast<uint4*>(in.data()), reinterpret_cast<uint4*>(out.data()));
  EXPECT_EQ(out.read(), numbered(256));
}

__global__ void uniform_kernel(int* out) { out[threadIdx.x] = ptx::uniform(threadIdx.x + 7); }

TEST_F(PanelCopies, UniformGivesTheFirstLanesValue) {
  const DeviceArray<int> out(32);
  uniform_kernel<<<1, 32>>>(out.data());
  EXPECT_EQ(out.read(), std::vector<int>(32, 7));
}

}  // namespace
}  // namespace octavo::testing
