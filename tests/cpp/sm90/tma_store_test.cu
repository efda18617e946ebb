// Tile stores.

#include "core/cuda/tensor_map.cuh"
#include "gpu_fixture.cuh"
#include "ptx/barrier.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace octavo::testing {
namespace {

using TmaStore = GpuTest<90>;
using TmaUnhinted = GpuTest<90>;
constexpr int kBoxRows = 8;

__global__ void store_kernel(const __grid_constant__ CUtensorMap map, const uint4* in, int row) {
  __shared__ __align__(1024) uint4 smem[kBoxRows * 8];
  smem[ptx::swizzled<128>(threadIdx.x / 8, threadIdx.x % 8) / 16] = in[threadIdx.x];
  __syncthreads();
  if (threadIdx.x != 0) return;
  ptx::fence_async_proxy();
  ptx::store_tile(ptx::smem_address(smem), map, 0, row, 0, 0, 1, ptx::evict_normal_policy());
  ptx::wait_for_tile_reads();
  // The store must not see this.
  for (volatile uint4& chunk : smem) chunk.x = 0;
}

TEST_F(TmaStore, UndoesTheSwizzleAndSkipsWhatIsOutside) {
  constexpr int kWidth = 40;
  constexpr int kPlane = kBoxRows * kWidth;
  const std::vector<uint16_t> values = numbered(size_t{kBoxRows} * 64);
  const DeviceArray<uint16_t> in(values);
  for (const int row : {0, 3}) {
    const DeviceArray<uint16_t> out(size_t{3} * kPlane);
    const CUtensorMap map = gpu::make_tensor_map(out.data(), {{kWidth, 0, 64},
                                                              {kBoxRows, 2 * kWidth, kBoxRows},
                                                              {1, 0, 1},
                                                              {1, 0, 1},
                                                              {3, 2 * kPlane, 1}});
    store_kernel<<<1, kBoxRows * 8>>>(map, reinterpret_cast<const uint4*>(in.data()), row);
    std::vector<uint16_t> wanted(size_t{3} * kPlane, 0xFFFF);
    for (int i = 0; i < (kBoxRows - row) * kWidth; ++i) {
      wanted[kPlane + row * kWidth + i] = values[i / kWidth * 64 + i % kWidth];
    }
    EXPECT_EQ(out.read(), wanted) << "row " << row;
  }
}

__global__ void load_kernel(const __grid_constant__ CUtensorMap map, uint4* out) {
  __shared__ __align__(1024) uint4 smem[kBoxRows * 8];
  __shared__ ptx::Barrier landed;
  if (threadIdx.x == 0) {
    landed.init(1);
    ptx::fence_async_proxy();
    landed.arrive_expecting(sizeof(smem));
    ptx::load_tile(ptx::smem_address(smem), map, landed, 0, 0, 0, 1);
  }
  __syncthreads();
  landed.wait(0);
  out[threadIdx.x] = smem[ptx::swizzled<128>(threadIdx.x / 8, threadIdx.x % 8) / 16];
}

TEST_F(TmaUnhinted, LoadsTheBoxAskedFor) {
  constexpr int kBox = kBoxRows * 64;
  const std::vector<uint16_t> values = numbered(size_t{2} * kBox);
  const DeviceArray<uint16_t> in(values);
  const DeviceArray<uint16_t> out(kBox);
  const CUtensorMap map = gpu::make_tensor_map(
      in.data(), {{64, 0, 64}, {kBoxRows, 128, kBoxRows}, {1, 0, 1}, {2, 2 * kBox, 1}});
  load_kernel<<<1, kBoxRows * 8>>>(map, reinterpret_cast<uint4*>(out.data()));
  EXPECT_EQ(out.read(), std::vector(values.begin() + kBox, values.end()));
}

}  // namespace
}  // namespace octavo::testing
