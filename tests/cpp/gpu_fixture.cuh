// What the tests of PTX wrappers share. Inputs are small integers, so results are exact.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <vector>

#include "core/cuda/launch.cuh"
#include "octavo/runtime.h"

namespace octavo::testing {

// Skips without a GPU of this compute capability, or of any if it is 0.
template <int kCapability>
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::vector<GpuInfo> found = gpus();
    if (found.empty() || (kCapability != 0 && found[0].compute_capability != kCapability)) {
      GTEST_SKIP() << "no suitable GPU";
    }
  }
};

template <class T>
class DeviceArray {
 public:
  // Every byte is 0xFF: NaN in any float type.
  explicit DeviceArray(size_t size) : size_(size) {
    gpu::check_cuda(cudaMalloc(&data_, size * sizeof(T)), "allocating");
    gpu::check_cuda(cudaMemset(data_, 0xFF, size * sizeof(T)), "poisoning");
  }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    gpu::check_cuda(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyDefault),
                    "copying");
  }
  ~DeviceArray() { cudaFree(data_); }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  T* data() const { return data_; }
  std::vector<T> read() const {
    gpu::check_cuda(cudaGetLastError(), "launching");
    std::vector<T> values(size_);
    gpu::check_cuda(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDefault),
                    "reading");
    return values;
  }

 private:
  T* data_ = nullptr;
  size_t size_;
};

template <class T>
std::vector<T> small_integers(size_t size, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<T> values(size);
  for (T& value : values) value = static_cast<T>(static_cast<float>(random() % 15) - 7);
  return values;
}

// 1, 2, 3 and so on.
inline std::vector<uint16_t> numbered(size_t size) {
  std::vector<uint16_t> values(size);
  for (size_t i = 0; i < size; ++i) values[i] = static_cast<uint16_t>(i + 1);
  return values;
}

// A (m x k) times B, where B's element (row k, column n) is b[k * k_stride + n * n_stride].
template <class T>
std::vector<float> product(const std::vector<T>& a, const std::vector<T>& b, int m, int n, int k,
                           int k_stride, int n_stride) {
  std::vector<float> d(m * n);
  for (int i = 0; i < m * n; ++i) {
    for (int j = 0; j < k; ++j) {
      d[i] += static_cast<float>(a[i / n * k + j]) *
              static_cast<float>(b[j * k_stride + i % n * n_stride]);
    }
  }
  return d;
}

// A warp's or a warpgroup's A operand for columns [k, k + 16) of a row-major matrix.
template <class T>
__device__ void load_operand(uint32_t* operand, const T* a, int width, int k) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  for (int j = 0; j < 4; ++j) {
    const int column = k + 8 * (j / 2) + 2 * (threadIdx.x % 4);
    operand[j] = *reinterpret_cast<const uint32_t*>(a + (row + 8 * (j % 2)) * width + column);
  }
}

// Writes an accumulator as a row-major matrix.
template <int N>
__device__ void store_accumulator(float* d, const float (&accumulator)[N]) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    d[(row + 8 * (i / 2 % 2)) * 2 * N + 8 * (i / 4) + 2 * (threadIdx.x % 4) + i % 2] =
        accumulator[i];
  }
}

}  // namespace octavo::testing
