// Tile moves within a cluster, word copies, transposed stores and the reciprocal.
#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

#include <cooperative_groups.h>

#include "core/cuda/tensor_map.cuh"
#include "core/portable.h"
#include "gpu_fixture.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"
#include "ptx/tma.cuh"

namespace octavo::testing {
namespace {

using TileMoves = GpuTest<90>;

__global__ void transpose_kernel(const uint32_t* in, uint4* out) {
  __shared__ uint4 smem[32];
  uint32_t r[4];
  for (int matrix = 0; matrix < 4; ++matrix) r[matrix] = in[32 * matrix + threadIdx.x];
  ptx::store_matrices_transposed(ptx::smem_address(smem + threadIdx.x), r);
  __syncwarp();
  out[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(TileMoves, StoreMatricesTransposedWritesColumns) {
  const std::vector<uint16_t> values = numbered(256);
  const DeviceArray<uint16_t> in(values);
  const DeviceArray<uint16_t> out(256);
  transpose_kernel<<<1, 32>>>(reinterpret_cast<uint32_t*>(in.data()),
                              reinterpret_cast<uint4*>(out.data()));
  std::vector<uint16_t> wanted(256);
  for (int i = 0; i < 256; ++i) wanted[i] = values[i / 64 * 64 + i % 8 * 8 + i / 8 % 8];
  EXPECT_EQ(out.read(), wanted);
}

__global__ void words_kernel(const int* in, int* out) {
  __shared__ int smem[3];
  ptx::copy_word_async(ptx::smem_address(smem + threadIdx.x), in + 2 * threadIdx.x + 1);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  out[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(TileMoves, CopyWordTakesAnyWord) {
  const DeviceArray<int> in(std::vector<int>{1, 2, 3, 4, 5, 6});
  const DeviceArray<int> out(3);
  words_kernel<<<1, 3>>>(in.data(), out.data());
  EXPECT_EQ(out.read(), (std::vector<int>{2, 4, 6}));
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

TEST_F(TileMoves, SendAndArriveReachTheOtherBlock) {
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

TEST_F(TileMoves, EachWayOfLoadingFillsBothBlocks) {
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

__global__ void reciprocal_kernel(float* x) { x[threadIdx.x] = ptx::reciprocal(x[threadIdx.x]); }

TEST_F(TileMoves, ReciprocalOfInfinityIsZero) {
  const DeviceArray<float> x(std::vector<float>{1, -4, 0.5F, kInfinity});
  reciprocal_kernel<<<1, 4>>>(x.data());
  EXPECT_EQ(x.read(), (std::vector<float>{1, -0.25F, 2, 0}));
}

}  // namespace
}  // namespace octavo::testing
