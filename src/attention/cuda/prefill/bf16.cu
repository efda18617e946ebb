// One group of the variants in variants.cuh.
#include "attention/cuda/prefill/kernel.cuh"

namespace octavo::attention::cuda::prefill {

template void launch_for<__nv_bfloat16>(const KernelArgs&, Stream);

}  // namespace octavo::attention::cuda::prefill
