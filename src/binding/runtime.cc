#include "octavo/runtime.h"

#include "binding/call.h"
#include "core/gpu.h"
#include "core/parallel.h"
#include "octavo/attention.h"
#include "octavo/error.h"

OCTAVO_BIND(check, "check") { octavo::check(call.flag("wait")); }

OCTAVO_BIND(note_fork, "note_fork") { octavo::note_fork(); }

// Gives the setting before, as 0 or 1.
OCTAVO_BIND(force_portable, "force_portable") {
  call.give(int64_t{octavo::gpu::force_portable(call.flag("on"))});
}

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

// Takes the index of a GPU, or None for the CPU.
OCTAVO_BIND(chosen_attention_kernels, "info") {
  octavo::Device device;
  if (!call.skip_none()) device = {octavo::DeviceType::kCuda, call.int32("gpu")};
  call.give(octavo::attention_kernels(device));
}
