// The wrappers of ptx/shared.cuh that need Hopper.
#include "gpu_fixture.cuh"
#include "ptx/shared.cuh"

namespace octavo::testing {
namespace {

using StoreMatrices = GpuTest<90>;

__global__ void store_matrices_kernel(const uint32_t* in, uint4* out) {
  __shared__ uint4 smem[32];
  uint32_t r[4];
  for (int matrix = 0; matrix < 4; ++matrix) r[matrix] = in[32 * matrix + threadIdx.x];
  ptx::store_matrices(ptx::smem_address(smem + threadIdx.x), r);
  __syncwarp();
  out[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(StoreMatrices, WritesRows) {
  const DeviceArray<uint16_t> in(numbered(256));
  const DeviceArray<uint16_t> out(256);
  store_matrices_kernel<<<1, 32>>>(reinterpret_cast<uint32_t*>(in.data()),
                                   reinterpret_cast<uint4*>(out.data()));
  EXPECT_EQ(out.read(), numbered(256));
}

__global__ void transpose_kernel(const uint32_t* in, uint4* out) {
  __shared__ uint4 smem[32];
  uint32_t r[4];
  for (int matrix = 0; matrix < 4; ++matrix) r[matrix] = in[32 * matrix + threadIdx.x];
  ptx::store_matrices_transposed(ptx::smem_address(smem + threadIdx.x), r);
  __syncwarp();
  out[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(StoreMatrices, TransposedWritesColumns) {
  const std::vector<uint16_t> values = numbered(256);
  const DeviceArray<uint16_t> in(values);
  const DeviceArray<uint16_t> out(256);
  transpose_kernel<<<1, 32>>>(reinterpret_cast<uint32_t*>(in.data()),
                              reinterpret_cast<uint4*>(out.data()));
  std::vector<uint16_t> wanted(256);
  for (int i = 0; i < 256; ++i) wanted[i] = values[i / 64 * 64 + i % 8 * 8 + i / 8 % 8];
  EXPECT_EQ(out.read(), wanted);
}

}  // namespace
}  // namespace octavo::testing
