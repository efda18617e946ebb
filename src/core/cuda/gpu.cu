// Device facts, the current device and kernel launches.
#include <array>
#include <mutex>
#include <string>

#include "core/checker.h"
#include "core/cuda/driver.cuh"
#include "core/cuda/launch.cuh"
#include "octavo/runtime.h"

namespace octavo {
namespace gpu {
namespace {

thread_local int scoped_device = -1;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
  return value;
}

// Lifts the limits on shared memory and cluster size, once for each kernel and GPU.
void prepare(const void* kernel, const Facts& gpu) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw Error(Error::Kind::kRuntime, "this build of Octavo has kernels for sm_" OCTAVO_CUDA_ARCHS
                                       " but the GPU is sm_" +
                                           std::to_string(gpu.compute_capability) +
                                           "; build it again with OCTAVO_CUDA_ARCHS set");
  }
  check_cuda(status, "loading a kernel");
  const int room = gpu.max_smem_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
             "raising a kernel's shared memory");
  if (gpu.compute_capability >= 90) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "raising a kernel's cluster size");
  }
}

}  // namespace

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw Error(Error::Kind::kRuntime,
              std::string("CUDA failed while ") + what + ": " + cudaGetErrorString(status));
}

const Facts& facts(int device) {
  static std::array<Facts, kMaxDevices> table;
  static std::array<std::atomic<bool>, kMaxDevices> known;
  static std::mutex mutex;
  Checker("octavo", {}).range("the GPU index", device, 0, kMaxDevices - 1);
  if (!known[device].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[device].load(std::memory_order_relaxed)) {
      table[device] = {10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                           attribute(cudaDevAttrComputeCapabilityMinor, device),
                       attribute(cudaDevAttrMultiProcessorCount, device),
                       attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
      known[device].store(true, std::memory_order_release);
    }
  }
  return table[device];
}

Scope::Scope(Device device) {
  int current = 0;
  check_cuda(cudaGetDevice(&current), "finding the current GPU");
  if (current != device.index) {
    check_cuda(cudaSetDevice(device.index), "selecting the GPU");
    previous_ = current;
  }
  scoped_device = device.index;
}

Scope::~Scope() {
  if (previous_ < 0) return;
  cudaSetDevice(previous_);
  scoped_device = previous_;
}

int current_device() { return scoped_device; }

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
             "asking whether the stream is capturing");
  return status != cudaStreamCaptureStatusNone;
}

// Goes straight to the driver, which takes a tenth less of the host's time than the runtime does.
void launch_kernel(const void* kernel, const Launch& shape, const void* params,
                   KernelCache& cache) {
  static const auto kLaunch = OCTAVO_DRIVER_FUNCTION(cuLaunchKernelEx);
  const int device = scoped_device;
  const Facts& gpu = facts(device);
  const uint64_t bit = uint64_t{1} << device;
  if ((cache.prepared_devices.load(std::memory_order_acquire) & bit) == 0) {
    prepare(kernel, gpu);
    cudaKernel_t handle = nullptr;
    check_cuda(cudaGetKernel(&handle, kernel), "loading a kernel");
    cache.handle.store(handle, std::memory_order_relaxed);
    cache.prepared_devices.fetch_or(bit, std::memory_order_release);
  }
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (gpu.compute_capability >= 90) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const CUlaunchConfig config{shape.grid.x,
                              shape.grid.y,
                              shape.grid.z,
                              shape.block.x,
                              shape.block.y,
                              shape.block.z,
                              static_cast<unsigned>(shape.smem_bytes),
                              static_cast<CUstream>(shape.stream),
                              attributes.data(),
                              count};
  auto* function = reinterpret_cast<CUfunction>(cache.handle.load(std::memory_order_relaxed));
  void* argument = const_cast<void*>(params);
  call_driver("launching a kernel", [&] { return kLaunch(&config, function, &argument, nullptr); });
}

}  // namespace gpu

std::vector<GpuInfo> gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<GpuInfo> found;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    gpu::check_cuda(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
    found.push_back({properties.name, 10 * properties.major + properties.minor,
                     properties.multiProcessorCount});
  }
  return found;
}

}  // namespace octavo
