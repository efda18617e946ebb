// Hopper's wrappers, each on its own.
#include <cooperative_groups.h>

#include "core/cuda/tensor_map.cuh"
#include "gpu_fixture.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::testing {
namespace {

using HopperPtx = GpuTest<90>;

__global__ void store_matrices_kernel(const uint32_t* in, uint4* out) {
  __shared__ uint4 smem[32];
  uint32_t r[4];
  for (int matrix = 0; matrix < 4; ++matrix) r[matrix] = in[32 * matrix + threadIdx.x];
  ptx::store_matrices(ptx::smem_address(smem + threadIdx.x), r);
  __syncwarp();
  out[threadIdx.x] = smem[threadIdx.x];
}

TEST_F(HopperPtx, StoreMatricesWritesRows) {
  const DeviceArray<uint16_t> in(numbered(256));
  const DeviceArray<uint16_t> out(256);
  store_matrices_kernel<<<1, 32>>>(reinterpret_cast<uint32_t*>(in.data()),
                                   reinterpret_cast<uint4*>(out.data()));
  EXPECT_EQ(out.read(), numbered(256));
}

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

TEST_F(HopperPtx, BarriersHandOverABuffer) {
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

TEST_F(HopperPtx, HasEndedAsksWithoutWaiting) {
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

TEST_F(HopperPtx, NamedBarriersPassATurn) {
  const DeviceArray<int> order(6);
  named_barrier_kernel<<<1, 64>>>(order.data(), 3);
  EXPECT_EQ(order.read(), (std::vector<int>{0, 1, 0, 1, 0, 1}));
}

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

TEST_F(HopperPtx, StoreInBlockReachesTheNamedBlock) {
  const DeviceArray<uint32_t> out(4);
  cluster_store_kernel<<<2, 2>>>(out.data());
  EXPECT_EQ(out.read(), (std::vector<uint32_t>{8, 0, 7, 0}));
}

// The second warpgroup can grow only after the first has shrunk.
__global__ void __launch_bounds__(384, 1) registers_kernel(int* out) {
  if (threadIdx.x < 128) {
    ptx::shrink_registers<40>();
  } else {
    ptx::grow_registers<232>();
  }
  out[threadIdx.x] = 1;
}

TEST_F(HopperPtx, WarpgroupsTradeRegisters) {
  const DeviceArray<int> out(384);
  registers_kernel<<<1, 384>>>(out.data());
  EXPECT_EQ(out.read(), std::vector<int>(384, 1));
}

constexpr int kBoxRows = 16;
constexpr int kWidth = 72;  // So the second panel of a row is mostly outside it.
constexpr int kRows = 40;

struct BoxArgs {
  CUtensorMap map;
  uint4* out;
  int channel;
  int row;
  int valid;  // -1: a plain tile.
};

__global__ void box_kernel(const __grid_constant__ BoxArgs args) {
  __shared__ __align__(1024) uint4 smem[kBoxRows * 8];
  __shared__ ptx::Barrier landed;
  smem[threadIdx.x] = {~0U, ~0U, ~0U, ~0U};
  if (threadIdx.x == 0) landed.init(1);
  ptx::fence_async_proxy();
  __syncthreads();
  const uint32_t to = ptx::smem_address(smem);
  if (threadIdx.x < 32 && ptx::elect_one()) {
    ptx::prefetch_map(args.map);
    landed.arrive_expecting(sizeof(smem));
    if (args.valid < 0) {
      ptx::load_tile(to, args.map, landed, args.channel, args.row, 0, 0, ptx::evict_first_policy());
    } else {
      const ptx::RowBox box = ptx::row_box(2 * kWidth * args.row, args.valid, kBoxRows, 2 * kWidth);
      ptx::load_tile(to, args.map, landed, args.channel, box.row, box.low, box.high,
                     ptx::evict_normal_policy());
    }
  }
  landed.wait(0);
  args.out[threadIdx.x] =
      ptx::load_shared_16(to + ptx::swizzled<128>(threadIdx.x / 8, threadIdx.x % 8));
}

void check_box(int channel, int row, int valid) {
  const std::vector<uint16_t> values = numbered(kRows * kWidth);
  const DeviceArray<uint16_t> in(values);
  const DeviceArray<uint16_t> out(kBoxRows * 64);
  const CUtensorMap map =
      valid >= 0
          ? gpu::make_row_map(in.data(), kWidth, kBoxRows, 2 * kWidth)
          : gpu::make_tensor_map(
                in.data(), {{kWidth, 0, 64}, {kRows, 2 * kWidth, kBoxRows}, {1, 0, 1}, {1, 0, 1}});
  box_kernel<<<1, kBoxRows * 8>>>({map, reinterpret_cast<uint4*>(out.data()), channel, row, valid});
  const int end = valid >= 0 ? row + valid : kRows;
  std::vector<uint16_t> wanted(kBoxRows * 64);
  for (int i = 0; i < kBoxRows * 64; ++i) {
    if (row + i / 64 < end && channel + i % 64 < kWidth) {
      wanted[i] = values[(row + i / 64) * kWidth + channel + i % 64];
    }
  }
  EXPECT_EQ(out.read(), wanted) << "channel " << channel << ", row " << row << ", valid " << valid;
}

TEST_F(HopperPtx, LoadTileSwizzlesAndZeroesWhatIsOutside) {
  for (const int channel : {0, 64}) {
    for (const int row : {0, 3, 30}) check_box(channel, row, -1);
  }
}

TEST_F(HopperPtx, RowBoxZeroesTheRestOfTheBox) {
  for (const int channel : {0, 64}) {
    for (const int row : {0, 5, 24}) {
      for (const int valid : {0, 1, 9, kBoxRows}) check_box(channel, row, valid);
    }
  }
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

TEST_F(HopperPtx, WgmmaFromSharedMemory) {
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

TEST_F(HopperPtx, WgmmaFromAStrip) { check_widest_wgmma<false>(); }

TEST_F(HopperPtx, WgmmaFromSharedMemoryWithTransposedB) { check_widest_wgmma<true>(); }

TEST_F(HopperPtx, WgmmaFromRegistersWithTransposedB) {
  check_wgmma<__half, 64, true>();
  check_wgmma<__half, 128, true>();
  check_wgmma<__nv_bfloat16, 64, true>();
  check_wgmma<__nv_bfloat16, 128, true>();
}

}  // namespace
}  // namespace octavo::testing
