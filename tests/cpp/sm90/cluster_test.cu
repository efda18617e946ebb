// What crosses the blocks of a cluster: ptx/cluster.cuh, and the multicasts of ptx/tma.cuh.
#include <cooperative_groups.h>

#include "core/cuda/tensor_map.cuh"
#include "gpu_fixture.cuh"
#include "ptx/cluster.cuh"
#include "ptx/tma.cuh"

namespace octavo::testing {
namespace {

using Cluster = GpuTest<90>;

// The first thread of each block writes to the other block; the second declines.
__global__ void __cluster_dims__(2) cluster_store_kernel(uint32_t* out) {
  __shared__ uint32_t words[2];
  words[threadIdx.x] = 0;
  cooperative_groups::this_cluster().sync();
  ptx::store_in_block_if(
      threadIdx.x == 0, ptx::address_in_block(words + threadIdx.x, 1 - blockIdx.x), 7 + blockIdx.x);
  cooperative_groups::this_cluster().sync();
  out[2 * blockIdx.x + threadIdx.x] = words[threadIdx.x];
}

TEST_F(Cluster, StoreInBlockReachesTheNamedBlock) {
  const DeviceArray<uint32_t> out(4);
  cluster_store_kernel<<<2, 2>>>(out.data());
  EXPECT_EQ(out.read(), (std::vector<uint32_t>{8, 0, 7, 0}));
}

__device__ void init_in_cluster(ptx::Barrier& barrier, int arrivals) {
  if (threadIdx.x == 0) barrier.init(arrivals);
  ptx::fence_barrier_init();
  cooperative_groups::this_cluster().sync();
}

// Each block's barrier needs its own arrival, that of one thread of the other block, and its bytes.
__global__ void __cluster_dims__(2) send_kernel(float4* out) {
  __shared__ float4 inbox[2];
  __shared__ ptx::Barrier landed;
  init_in_cluster(landed, 2);
  const int other = 1 - static_cast<int>(blockIdx.x);
  const auto first = static_cast<float>(8 * blockIdx.x + 4 * threadIdx.x);
  if (threadIdx.x == 0) landed.arrive_expecting(sizeof(inbox));
  ptx::arrive_in_block_if(threadIdx.x == 1, ptx::address_in_block(&landed, other));
  ptx::send_to_block(ptx::address_in_block(inbox + threadIdx.x, other),
                     ptx::address_in_block(&landed, other),
                     {first, first + 1, first + 2, first + 3});
  landed.wait(0);
  out[2 * blockIdx.x + threadIdx.x] = inbox[threadIdx.x];
}

TEST_F(Cluster, SendAndArriveReachTheOtherBlock) {
  const DeviceArray<float> out(16);
  send_kernel<<<2, 2>>>(reinterpret_cast<float4*>(out.data()));
  EXPECT_EQ(out.read(), (std::vector<float>{8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7}));
}

enum class Way : uint8_t { kHintedMulticast, kMulticast, kEachItself };

// In a multicast each block loads 8 of the 16 rows for both.
__global__ void __cluster_dims__(2)
    multicast_kernel(const __grid_constant__ CUtensorMap map, Way way, uint4* out) {
  __shared__ __align__(1024) uint4 smem[16 * 8];
  __shared__ ptx::Barrier landed;
  init_in_cluster(landed, 1);
  const int row = 8 * static_cast<int>(blockIdx.x);
  if (threadIdx.x == 0) {
    landed.arrive_expecting(sizeof(smem));
    ptx::prefetch_tile(map, 0, 100, 0, 0, ptx::evict_first_policy());  // Outside, and harmless.
    const uint32_t own = ptx::smem_address(smem + 8 * row);
    if (way == Way::kHintedMulticast) {
      ptx::multicast_tile(own, map, landed, 0, row, 0, 0, 0b11, ptx::evict_first_policy());
    } else if (way == Way::kMulticast) {
      ptx::multicast_tile(own, map, landed, 0, row, 0, 0, 0b11);
    } else {
      ptx::load_tile(ptx::smem_address(smem), map, landed, 0, 0, 0, 0);
      ptx::load_tile(ptx::smem_address(smem + 64), map, landed, 0, 8, 0, 0);
    }
  }
  landed.wait(0);
  out[blockIdx.x * blockDim.x + threadIdx.x] = ptx::load_shared_16(
      ptx::smem_address(smem) + ptx::swizzled<128>(threadIdx.x / 8, threadIdx.x % 8));
  cooperative_groups::this_cluster().sync();
}

TEST_F(Cluster, EachWayOfLoadingFillsBothBlocks) {
  const std::vector<uint16_t> values = numbered(1024);
  const DeviceArray<uint16_t> in(values);
  const CUtensorMap map =
      gpu::make_tensor_map(in.data(), {{64, 0, 64}, {16, 128, 8}, {1, 0, 1}, {1, 0, 1}});
  std::vector<uint16_t> twice = values;
  twice.insert(twice.end(), values.begin(), values.end());
  for (const Way way : {Way::kHintedMulticast, Way::kMulticast, Way::kEachItself}) {
    const DeviceArray<uint16_t> out(std::vector<uint16_t>(2048, 0xFFFF));
    multicast_kernel<<<2, 128>>>(map, way, reinterpret_cast<uint4*>(out.data()));
    EXPECT_EQ(out.read(), twice) << static_cast<int>(way);
  }
}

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
  init_in_cluster(landed, 1);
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

TEST_F(Cluster, PanelsLandInOrderWithZerosForAbsentRows) {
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

}  // namespace
}  // namespace octavo::testing
