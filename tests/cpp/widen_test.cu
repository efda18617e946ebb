// Widener on every FP8 code, and the PTX wrappers that only FP8 needs.
#include "core/cuda/widen.cuh"

#include <cmath>

#include "core/float8.h"
#include "gpu_fixture.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"

namespace octavo::testing {
namespace {

using Widen = GpuTest<0>;

__global__ void extend_kernel(uint32_t* words) { words[0] = ptx::extend_bytes<3, 1>(words[0]); }

TEST_F(Widen, ExtendBytesCopiesTheSigns) {
  const DeviceArray<uint32_t> words(std::vector<uint32_t>{0x81027304});
  extend_kernel<<<1, 1>>>(words.data());
  EXPECT_EQ(words.read()[0], 0x0073FF81U);
}

// Odd threads copy nothing.
__global__ void copy_8_kernel(uint2* words) {
  __shared__ uint2 smem[2];
  smem[threadIdx.x] = {~0U, ~0U};
  ptx::copy_async_8(ptx::smem_address(smem + threadIdx.x), words + threadIdx.x, threadIdx.x == 0);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  words[threadIdx.x] = {smem[threadIdx.x].y, smem[threadIdx.x].x};
}

TEST_F(Widen, CopyOfEightBytesFillsWithZeros) {
  const DeviceArray<uint32_t> words(std::vector<uint32_t>{1, 2, 3, 4});
  copy_8_kernel<<<1, 2>>>(reinterpret_cast<uint2*>(words.data()));
  EXPECT_EQ(words.read(), (std::vector<uint32_t>{2, 1, 0, 0}));
}

__global__ void copy_with_line_kernel(uint4* words) {
  __shared__ uint4 smem[2];
  smem[threadIdx.x] = {~0U, ~0U, ~0U, ~0U};
  ptx::copy_async_with_line(ptx::smem_address(smem + threadIdx.x), words + 2, threadIdx.x == 0);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  words[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(Widen, CopyWithLineFillsWithZeros) {
  const DeviceArray<uint32_t> words(std::vector<uint32_t>{9, 9, 9, 9, 9, 9, 9, 9, 1, 2, 3, 4});
  copy_with_line_kernel<<<1, 2>>>(reinterpret_cast<uint4*>(words.data()));
  EXPECT_EQ(words.read(), (std::vector<uint32_t>{1, 2, 3, 4, 0, 0, 0, 0, 1, 2, 3, 4}));
}

template <class T>
__global__ void widen_kernel(gpu::Widener widener, const uint8_t* codes, T* out) {
  const uint2 words = reinterpret_cast<const uint2*>(codes)[threadIdx.x];
  reinterpret_cast<uint4*>(out)[threadIdx.x] = widener.eight<T>(words.x, words.y);
}

template <class Narrow, class T>
void expect_exact(DType narrow, DType wide) {
  std::vector<uint8_t> codes(256);
  // An odd step gives every code, beside neighbours of either sign.
  for (int i = 0; i < 256; ++i) codes[i] = static_cast<uint8_t>(77 * i);
  const DeviceArray<uint8_t> in(codes);
  const DeviceArray<T> out(256);
  widen_kernel<<<1, 32>>>(gpu::Widener::between(narrow, wide), in.data(), out.data());
  const std::vector<T> found = out.read();
  for (int i = 0; i < 256; ++i) {
    const float wanted = to_float(Narrow{codes[i]});
    if (std::isfinite(wanted)) EXPECT_EQ(static_cast<float>(found[i]), wanted) << int{codes[i]};
  }
}

TEST_F(Widen, IsExactForEveryFiniteCode) {
  expect_exact<Float8E4M3, __half>(DType::kFloat8E4M3, DType::kFloat16);
  expect_exact<Float8E5M2, __half>(DType::kFloat8E5M2, DType::kFloat16);
  expect_exact<Float8E4M3, __nv_bfloat16>(DType::kFloat8E4M3, DType::kBFloat16);
  expect_exact<Float8E5M2, __nv_bfloat16>(DType::kFloat8E5M2, DType::kBFloat16);
}

}  // namespace
}  // namespace octavo::testing
