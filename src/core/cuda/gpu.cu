// Device facts, the current device and kernel launches.
#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>
#include <string>

#include "core/checker.h"
#include "core/cuda/driver.cuh"
#include "core/cuda/launch.cuh"
#include "core/environment.h"
#include "core/gpu.h"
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

void log_launch(const void* kernel, const Launch& shape) {
  const char* symbol = nullptr;
  check_cuda(cudaFuncGetName(&symbol, kernel), "naming a kernel");
  char* readable = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  const std::string name = readable != nullptr ? readable : symbol;
  std::free(readable);
  log_line("  kernel " + name + ", " + std::to_string(shape.grid.x * shape.grid.y * shape.grid.z) +
           " blocks of " + std::to_string(shape.block.x * shape.block.y * shape.block.z));
}

std::atomic<bool>& is_forced() {
  static std::atomic<bool> forced = is_switched_on("OCTAVO_PORTABLE");
  return forced;
}

// A GPU as it is, as this build can use it, and under force_portable.
struct Views {
  int compute_capability;
  Facts usable;
  Facts forced;
};

Views read_views(int device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int capability = 10 * major + attribute(cudaDevAttrComputeCapabilityMinor, device);
  const int sms = attribute(cudaDevAttrMultiProcessorCount, device);
  const int smem = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  // A GPU whose family was not built runs the PTX of sm_80, which lacks the later instructions.
  constexpr std::array kArchs{__CUDA_ARCH_LIST__};
  const bool built = std::any_of(kArchs.begin(), kArchs.end(), [&](int arch) {
    return arch / 100 == major && arch / 10 <= capability;
  });
  return {
      capability, {built ? capability : 80, sms, smem}, {80, sms, std::min(smem, kLeastSmemBytes)}};
}

const Views& views_of(int device) {
  static std::array<Views, kMaxDevices> table;
  static std::array<std::atomic<bool>, kMaxDevices> known;
  static std::mutex mutex;
  Checker("octavo", {}).range("the GPU index", device, 0, kMaxDevices - 1);
  if (!known[device].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[device].load(std::memory_order_relaxed)) {
      table[device] = read_views(device);
      known[device].store(true, std::memory_order_release);
    }
  }
  return table[device];
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// CUDA's own words for these two do not say what is wrong.
std::string cause_of(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) return "no NVIDIA driver is installed";
    return "the driver supports CUDA " + version_text(driver) +
           ", but this build of Octavo needs CUDA " + version_text(CUDART_VERSION / 1000 * 1000) +
           " or later; update the driver, or build Octavo with an older toolkit";
  }
  std::string text = cudaGetErrorString(status);
  if (status == cudaErrorInitializationError) {
    text += "; a process that was forked after CUDA started cannot use it, so spawn workers";
  }
  return text;
}

// Lifts the limits on shared memory and cluster size, once for each kernel and GPU.
void prepare(const void* kernel, const Views& views) {
  const Facts& gpu = views.usable;
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw Error(Error::Kind::kRuntime, "this build of Octavo has kernels for sm_" OCTAVO_CUDA_ARCHS
                                       " but the GPU is sm_" +
                                           std::to_string(views.compute_capability) +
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
              std::string("CUDA failed while ") + what + ": " + cause_of(status));
}

const Facts& facts(int device) {
  const Views& views = views_of(device);
  return is_forced().load(std::memory_order_relaxed) ? views.forced : views.usable;
}

bool force_portable(bool on) { return is_forced().exchange(on); }

bool is_hopper(int device) { return facts(device).compute_capability == 90; }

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
  if (shape.smem_bytes > gpu.max_smem_bytes) {
    throw Error(Error::Kind::kRuntime, "a kernel needs " + std::to_string(shape.smem_bytes) +
                                           " bytes of shared memory, but the GPU has " +
                                           std::to_string(gpu.max_smem_bytes));
  }
  const uint64_t bit = uint64_t{1} << device;
  if ((cache.prepared_devices.load(std::memory_order_acquire) & bit) == 0) {
    prepare(kernel, views_of(device));
    cudaKernel_t handle = nullptr;
    check_cuda(cudaGetKernel(&handle, kernel), "loading a kernel");
    cache.handle.store(handle, std::memory_order_relaxed);
    cache.prepared_devices.fetch_or(bit, std::memory_order_release);
  }
  if (is_logging()) log_launch(kernel, shape);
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
