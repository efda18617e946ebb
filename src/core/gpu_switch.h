// The switch that runs any GPU as the least capable of the supported ones. While it is on,
// gpu::facts reports sm_80 and kLeastSmemBytes, and a launch that needs more fails as it would
// there. OCTAVO_PORTABLE=1 turns it on for a whole process.
#pragma once

namespace octavo::gpu {

// What a block may have on sm_86, sm_89 and sm_120.
inline constexpr int kLeastSmemBytes = 99 * 1024;

// For tests and benchmarks. Returns the setting before. Plans do not outlive a change.
bool force_portable(bool on);

// Whether the kernels in the sm90 folders may run.
bool is_hopper(int device);

}  // namespace octavo::gpu
