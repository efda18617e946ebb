#include "octavo/runtime.h"

#include "binding/call.h"
#include "octavo/error.h"

OCTAVO_BIND(check, "check") { octavo::check(); }

// One "key=value" a line.
OCTAVO_BIND(build_info, "build_info") {
  const octavo::BuildInfo info = octavo::build_info();
  call.give("version=" + info.version + "\ncompiler=" + info.compiler +
            "\ncuda=" + info.cuda_version + "\ncuda_archs=" + info.cuda_archs +
            "\nsimd=" + info.simd_target + "\nthreads=" + std::to_string(info.cpu_threads));
}

// One "compute capability,SMs,name" a line.
OCTAVO_BIND(gpus, "gpus") {
  std::string text;
  for (const octavo::GpuInfo& gpu : octavo::gpus()) {
    text += std::to_string(gpu.compute_capability) + "," + std::to_string(gpu.num_sms) + "," +
            gpu.name + "\n";
  }
  call.give(text);
}
