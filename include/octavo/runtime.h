// What this build is, and what it finds on this machine.
#pragma once

#include <string>
#include <vector>

namespace octavo {

struct BuildInfo {
  std::string version;
  std::string compiler;
  std::string cuda_version;  ///< Empty in a CPU-only build.
  std::string cuda_archs;    ///< Such as "90a"; separated by commas.
  std::string simd_target;   ///< The instruction set that CPU kernels use here, such as "avx2".
  int cpu_threads = 1;
};

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  ///< 90 for an H100.
  int num_sms = 0;
};

BuildInfo build_info();
/// The visible GPUs; empty without a driver or in a CPU-only build. Creates no CUDA context.
std::vector<GpuInfo> gpus();

}  // namespace octavo
