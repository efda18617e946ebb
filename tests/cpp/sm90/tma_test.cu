// The copies of ptx/tma.cuh within one block.
#include "core/cuda/tensor_map.cuh"
#include "gpu_fixture.cuh"
#include "ptx/tma.cuh"

namespace octavo::testing {
namespace {

using Tma = GpuTest<90>;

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

TEST_F(Tma, LoadTileSwizzlesAndZeroesWhatIsOutside) {
  for (const int channel : {0, 64}) {
    for (const int row : {0, 3, 30}) check_box(channel, row, -1);
  }
}

TEST_F(Tma, RowBoxZeroesTheRestOfTheBox) {
  for (const int channel : {0, 64}) {
    for (const int row : {0, 5, 24}) {
      for (const int valid : {0, 1, 9, kBoxRows}) check_box(channel, row, valid);
    }
  }
}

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

TEST_F(Tma, StoreUndoesTheSwizzleAndSkipsWhatIsOutside) {
  constexpr int kColumns = 40;
  constexpr int kPlane = kBoxRows * kColumns;
  const std::vector<uint16_t> values = numbered(size_t{kBoxRows} * 64);
  const DeviceArray<uint16_t> in(values);
  for (const int row : {0, 3}) {
    const DeviceArray<uint16_t> out(size_t{3} * kPlane);
    const CUtensorMap map = gpu::make_tensor_map(out.data(), {{kColumns, 0, 64},
                                                              {kBoxRows, 2 * kColumns, kBoxRows},
                                                              {1, 0, 1},
                                                              {1, 0, 1},
                                                              {3, 2 * kPlane, 1}});
    store_kernel<<<1, kBoxRows * 8>>>(map, reinterpret_cast<const uint4*>(in.data()), row);
    std::vector<uint16_t> wanted(size_t{3} * kPlane, 0xFFFF);
    for (int i = 0; i < (kBoxRows - row) * kColumns; ++i) {
      wanted[kPlane + row * kColumns + i] = values[i / kColumns * 64 + i % kColumns];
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

TEST_F(Tma, LoadWithoutAPolicyTakesTheBoxAskedFor) {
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
