// The wrappers of ptx/wgmma.cuh.
#include "gpu_fixture.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::testing {
namespace {

using Wgmma = GpuTest<90>;

// The second warpgroup can grow only after the first has shrunk.
__global__ void __launch_bounds__(384, 1) registers_kernel(int* out) {
  if (threadIdx.x < 128) {
    ptx::shrink_registers<40>();
  } else {
    ptx::grow_registers<232>();
  }
  out[threadIdx.x] = 1;
}

TEST_F(Wgmma, WarpgroupsTradeRegisters) {
  const DeviceArray<int> out(384);
  registers_kernel<<<1, 384>>>(out.data());
  EXPECT_EQ(out.read(), std::vector<int>(384, 1));
}

// Lays a row-major matrix out as panels of 64 columns.
template <class T>
__device__ ptx::Descriptor to_panels(char* smem, const T* matrix, int rows, int columns) {
  for (int i = threadIdx.x; i < rows * columns / 8; i += blockDim.x) {
    const int row = i / (columns / 8);
    const int chunk = i % (columns / 8);
    *reinterpret_cast<uint4*>(smem + chunk / 8 * rows * 128 + ptx::swizzled<128>(row, chunk % 8)) =
        reinterpret_cast<const uint4*>(matrix)[i];
  }
  ptx::fence_async_proxy();
  __syncthreads();
  return ptx::Descriptor::at(ptx::smem_address(smem), rows * 128);
}

// A is 64 x 32 in registers and B 32 x N, or A is 64 x 64 in shared memory and B' N x 64.
template <class T, int N, bool kRegisterA>
__global__ void __launch_bounds__(128) wgmma_kernel(const T* a, const T* b, float* d) {
  __shared__ __align__(1024) char smem[2][128 * 128];
  float accumulator[N / 2];
  for (float& value : accumulator) value = __int_as_float(-1);
  if constexpr (kRegisterA) {
    uint32_t operand[8];
    for (int k = 0; k < 2; ++k) load_operand(operand + 4 * k, a, 32, 16 * k);
    const ptx::Descriptor smem_b = to_panels(smem[1], b, 32, N);
    ptx::pin(operand);
    ptx::pin(accumulator);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 2; ++k)
      ptx::wgmma<T>(accumulator, operand + 4 * k, smem_b + 2048 * k, k > 0);
  } else {
    const ptx::Descriptor smem_a = to_panels(smem[0], a, 64, 64);
    const ptx::Descriptor smem_b = to_panels(smem[1], b, N, 64);
    ptx::pin(accumulator);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) ptx::wgmma<T>(accumulator, smem_a + 32 * k, smem_b + 32 * k, k > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(accumulator);
  store_accumulator(d, accumulator);
}

template <class T, int N, bool kRegisterA>
void check_wgmma() {
  constexpr int kDepth = kRegisterA ? 32 : 64;
  const auto a = small_integers<T>(64 * kDepth, 3);
  const auto b = small_integers<T>(N * kDepth, 4);
  const DeviceArray<T> device_a(a);
  const DeviceArray<T> device_b(b);
  const DeviceArray<float> d(64 * N);
  wgmma_kernel<T, N, kRegisterA><<<1, 128>>>(device_a.data(), device_b.data(), d.data());
  EXPECT_EQ(d.read(), product(a, b, 64, N, kDepth, kRegisterA ? N : 1, kRegisterA ? 1 : kDepth));
}

TEST_F(Wgmma, FromSharedMemory) {
  check_wgmma<__half, 128, false>();
  check_wgmma<__nv_bfloat16, 128, false>();
}

// A is 64 x 16 in a strip and B' 256 x 64, of which 16 columns count. Or A is in a panel and B 16 x
// 256.
template <bool kTransposedB>
__global__ void __launch_bounds__(128) strip_kernel(const __half* a, const __half* b, float* d) {
  __shared__ __align__(1024) char panels[256 * 128];
  __shared__ __align__(1024) char strip[64 * 128];
  float accumulator[128];
  const int row = threadIdx.x / 2;
  const int chunk = threadIdx.x % 2;
  const uint32_t offset = kTransposedB ? ptx::swizzled<128>(row, chunk) : 16 * (64 * chunk + row);
  *reinterpret_cast<uint4*>(strip + offset) = reinterpret_cast<const uint4*>(a)[threadIdx.x];
  const ptx::Descriptor smem_b =
      kTransposedB ? to_panels(panels, b, 16, 256) : to_panels(panels, b, 256, 64);
  ptx::wgmma_fence();
  if constexpr (kTransposedB) {
    ptx::wgmma<__half, ptx::Major::kMn>(accumulator, ptx::Descriptor::at(ptx::smem_address(strip)),
                                        smem_b, false);
  } else {
    ptx::wgmma<__half>(accumulator, ptx::Strip{ptx::smem_address(strip)}, smem_b, false);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(accumulator);
  store_accumulator(d, accumulator);
}

template <bool kTransposedB>
void check_widest_wgmma() {
  const auto a = small_integers<__half>(64 * 16, 3);
  const auto b = small_integers<__half>(256 * 64, 4);
  const DeviceArray<__half> device_a(a);
  const DeviceArray<__half> device_b(b);
  const DeviceArray<float> d(64 * 256);
  strip_kernel<kTransposedB><<<1, 128>>>(device_a.data(), device_b.data(), d.data());
  EXPECT_EQ(d.read(), product(a, b, 64, 256, 16, kTransposedB ? 256 : 1, kTransposedB ? 1 : 64));
}

TEST_F(Wgmma, FromAStrip) { check_widest_wgmma<false>(); }

TEST_F(Wgmma, FromSharedMemoryWithTransposedB) { check_widest_wgmma<true>(); }

TEST_F(Wgmma, FromRegistersWithTransposedB) {
  check_wgmma<__half, 64, true>();
  check_wgmma<__half, 128, true>();
  check_wgmma<__nv_bfloat16, 64, true>();
  check_wgmma<__nv_bfloat16, 128, true>();
}

}  // namespace
}  // namespace octavo::testing
