// Device facts, the current device and kernel launches.
#include <array>
#include <mutex>
#include <string>

#include "core/checker.h"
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

void launch_kernel(const void* kernel, const Launch& shape, const void* params,
                   std::atomic<uint64_t>& prepared_devices) {
  const Facts& gpu = facts(scoped_device);
  const uint64_t bit = uint64_t{1} << scoped_device;
  if ((prepared_devices.load(std::memory_order_acquire) & bit) == 0) {
    prepare(kernel, gpu);
    prepared_devices.fetch_or(bit, std::memory_order_release);
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (gpu.compute_capability >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{shape.grid,
                                  shape.block,
                                  static_cast<size_t>(shape.smem_bytes),
                                  static_cast<cudaStream_t>(shape.stream),
                                  attributes.data(),
                                  count};
  void* argument = const_cast<void*>(params);
  check_cuda(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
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
