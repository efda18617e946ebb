#include "core/parallel.h"
#include "octavo/runtime.h"
#include "simd/dispatch.h"

namespace octavo {

BuildInfo build_info() {
  return {OCTAVO_VERSION,    OCTAVO_COMPILER,     OCTAVO_CUDA_VERSION,
          OCTAVO_CUDA_ARCHS, simd::target_name(), num_threads()};
}

}  // namespace octavo
