#include "attention/sm90/prefill/kernel.cuh"

namespace octavo::attention::sm90 {

template void launch_tiling<find_tiling(256, /*fp8=*/true)>(const PrefillArgs&, Stream);

}  // namespace octavo::attention::sm90
