// The wrappers that every GPU has, each on its own.
#include <cmath>
#include <set>

#include "gpu_fixture.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/grid.cuh"
#include "ptx/hints.cuh"
#include "ptx/math.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace octavo::testing {
namespace {

using Ptx = GpuTest<0>;

__global__ void exp2_kernel(float* values) { values[threadIdx.x] = ptx::exp2(values[threadIdx.x]); }

TEST_F(Ptx, Exp2IsExactAtIntegersAndMinusInfinity) {
  const DeviceArray<float> values({-INFINITY, 0, 3, -2});
  exp2_kernel<<<1, 4>>>(values.data());
  EXPECT_EQ(values.read(), (std::vector<float>{0, 1, 8, 0.25}));
}

__global__ void tanh_kernel(float* values) { values[threadIdx.x] = ptx::tanh(values[threadIdx.x]); }

TEST_F(Ptx, TanhIsCloseAndSaturates) {
  const std::vector<float> inputs{-INFINITY, 0, 1e-6F, -0.3F, 2, 1e30F};
  const DeviceArray<float> values(inputs);
  tanh_kernel<<<1, inputs.size()>>>(values.data());
  const std::vector<float> found = values.read();
  for (size_t i = 0; i < inputs.size(); ++i) {
    EXPECT_NEAR(found[i], std::tanh(inputs[i]), 0x1p-11 * std::abs(std::tanh(inputs[i])));
  }
}

__global__ void reciprocal_kernel(float* x) { x[threadIdx.x] = ptx::reciprocal(x[threadIdx.x]); }

TEST_F(Ptx, ReciprocalOfInfinityIsZero) {
  const DeviceArray<float> x(std::vector<float>{1, -4, 0.5F, INFINITY});
  reciprocal_kernel<<<1, 4>>>(x.data());
  EXPECT_EQ(x.read(), (std::vector<float>{1, -0.25F, 2, 0}));
}

__global__ void words_kernel(const int* in, int* out) {
  __shared__ int smem[3];
  ptx::copy_word_async(ptx::smem_address(smem + threadIdx.x), in + 2 * threadIdx.x + 1);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  out[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(Ptx, CopyWordTakesAnyWord) {
  const DeviceArray<int> in(std::vector<int>{1, 2, 3, 4, 5, 6});
  const DeviceArray<int> out(3);
  words_kernel<<<1, 3>>>(in.data(), out.data());
  EXPECT_EQ(out.read(), (std::vector<int>{2, 4, 6}));
}

__global__ void uniform_kernel(int* out) { out[threadIdx.x] = ptx::uniform(threadIdx.x + 7); }

TEST_F(Ptx, UniformGivesTheFirstLanesValue) {
  const DeviceArray<int> out(32);
  uniform_kernel<<<1, 32>>>(out.data());
  EXPECT_EQ(out.read(), std::vector<int>(32, 7));
}

__global__ void sm_number_kernel(uint32_t* numbers) { numbers[blockIdx.x] = ptx::sm_number(); }

TEST_F(Ptx, SmNumbersTellTheSmsApart) {
  const DeviceArray<uint32_t> numbers(4096);
  sm_number_kernel<<<4096, 1>>>(numbers.data());
  const std::vector<uint32_t> found = numbers.read();
  const std::set<uint32_t> distinct(found.begin(), found.end());
  EXPECT_GT(distinct.size(), 1U);
  EXPECT_LE(distinct.size(), static_cast<size_t>(gpu::facts(0).num_sms));
}

__global__ void pack_kernel(uint32_t* out) {
  out[0] = ptx::pack_pair<__half>(1, -2);
  out[1] = ptx::pack_pair<__nv_bfloat16>(1, -2);
}

TEST_F(Ptx, PackPairPutsItsFirstValueLow) {
  const DeviceArray<uint32_t> out(2);
  pack_kernel<<<1, 1>>>(out.data());
  EXPECT_EQ(out.read(), (std::vector<uint32_t>{0xC0003C00, 0xC0003F80}));
}

// Thread i has a NaN in place i; the ninth has none.
__global__ void flag_nan_kernel(int* flags) {
  float values[8];
  for (int i = 0; i < 8; ++i) values[i] = i == threadIdx.x ? NAN : -INFINITY;
  int flag = 0;
  ptx::flag_nan(values, flag);
  flags[threadIdx.x] = flag;
}

TEST_F(Ptx, FlagNanSeesEveryPlace) {
  const DeviceArray<int> flags(9);
  flag_nan_kernel<<<1, 9>>>(flags.data());
  EXPECT_EQ(flags.read(), (std::vector<int>{1, 1, 1, 1, 1, 1, 1, 1, 0}));
}

// Odd threads copy nothing. The second half of the threads use a cache policy. The prefetches must
// change nothing.
__global__ void copy_kernel(const uint4* in, uint4* out) {
  __shared__ uint4 smem[32];
  smem[threadIdx.x] = {~0U, ~0U, ~0U, ~0U};
  const uint32_t to = ptx::smem_address(smem + threadIdx.x);
  const bool valid = threadIdx.x % 2 == 0;
  ptx::prefetch_l2(in);
  ptx::prefetch_range_l2(in, sizeof(smem));
  if (threadIdx.x < 16) {
    ptx::copy_async(to, valid ? in + threadIdx.x : nullptr, valid);
  } else {
    ptx::copy_async(to, valid ? in + threadIdx.x : nullptr, valid, ptx::evict_first_policy());
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  out[threadIdx.x] = ptx::load_shared_16(to);
}

TEST_F(Ptx, CopyAsyncCopiesOrZeroes) {
  std::vector<uint16_t> values = numbered(256);
  const DeviceArray<uint16_t> in(values);
  const DeviceArray<uint16_t> out(256);
  copy_kernel<<<1, 32>>>(reinterpret_cast<uint4*>(in.data()), reinterpret_cast<uint4*>(out.data()));
  for (int i = 0; i < 256; ++i) values[i] *= i / 8 % 2 == 0 ? 1 : 0;
  EXPECT_EQ(out.read(), values);
}

// Row r of the 32 goes to chunk 3 of a swizzled row of 128 bytes.
__global__ void matrices_kernel(const uint4* in, uint32_t* out, bool transposed) {
  __shared__ __align__(128) char smem[32 * 128];
  const uint32_t offset = ptx::swizzled<128>(threadIdx.x, 3);
  *reinterpret_cast<uint4*>(smem + offset) = in[threadIdx.x];
  __syncwarp();
  uint32_t r[4];
  if (transposed) {
    ptx::load_matrices_transposed(r, ptx::smem_address(smem) + offset);
  } else {
    ptx::load_matrices(r, ptx::smem_address(smem) + offset);
  }
  for (int matrix = 0; matrix < 4; ++matrix) out[32 * matrix + threadIdx.x] = r[matrix];
}

TEST_F(Ptx, LoadMatricesGivesRowsOrColumns) {
  const std::vector<uint16_t> values = numbered(256);
  const DeviceArray<uint16_t> in(values);
  for (const bool transposed : {false, true}) {
    const DeviceArray<uint16_t> out(256);
    matrices_kernel<<<1, 32>>>(reinterpret_cast<uint4*>(in.data()),
                               reinterpret_cast<uint32_t*>(out.data()), transposed);
    std::vector<uint16_t> wanted = values;
    for (int i = 0; transposed && i < 256; ++i)
      wanted[i] = values[i / 64 * 64 + i % 8 * 8 + i / 8 % 8];
    EXPECT_EQ(out.read(), wanted);
  }
}

template <class T>
__global__ void mma_kernel(const T* a, const T* b_transposed, float* d) {
  uint32_t operand[4];
  load_operand(operand, a, 16, 0);
  const auto* b =
      reinterpret_cast<const uint32_t*>(b_transposed) + threadIdx.x / 4 * 8 + threadIdx.x % 4;
  float accumulator[4] = {};
  ptx::mma<T>(accumulator, operand, b[0], b[4]);
  store_accumulator(d, accumulator);
}

template <class T>
void check_mma() {
  const auto a = small_integers<T>(16 * 16, 1);
  const auto b = small_integers<T>(8 * 16, 2);
  const DeviceArray<T> device_a(a);
  const DeviceArray<T> device_b(b);
  const DeviceArray<float> d(16 * 8);
  mma_kernel<<<1, 32>>>(device_a.data(), device_b.data(), d.data());
  EXPECT_EQ(d.read(), product(a, b, 16, 8, 16, 1, 16));
}

TEST_F(Ptx, MmaMultiplies) {
  check_mma<__half>();
  check_mma<__nv_bfloat16>();
}

// Words: the counter, the last arriver's total, then one for each block.
__global__ void arrive_kernel(uint32_t* words) {
  words[2 + blockIdx.x] = blockIdx.x;
  if (!ptx::arrive_last(words, gridDim.x)) return;
  for (unsigned block = 0; block < gridDim.x; ++block)
    atomicAdd(words + 1, __ldcg(words + 2 + block));
}

TEST_F(Ptx, ArriveLastPicksOneThatSeesEverything) {
  const DeviceArray<uint32_t> words(std::vector<uint32_t>(2 + 500));
  arrive_kernel<<<500, 1>>>(words.data());
  const std::vector<uint32_t> found = words.read();
  EXPECT_EQ(found[0], 0U);
  EXPECT_EQ(found[1], 500U * 499 / 2);
}

__global__ void slow_increment_kernel(int* value) {
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();
  const int before = *static_cast<volatile int*>(value);
  __nanosleep(20000);
  *value = before + 1;
}

TEST_F(Ptx, WaitingForThePriorGridOrdersOverlappedLaunches) {
  const DeviceArray<int> value(std::vector<int>{0});
  const gpu::Scope scope({DeviceType::kCuda, 0});
  for (int i = 0; i < 50; ++i) gpu::launch<slow_increment_kernel>({1, 1}, value.data());
  EXPECT_EQ(value.read()[0], 50);
}

}  // namespace
}  // namespace octavo::testing
