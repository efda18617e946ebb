// One group of the variants in variants.cuh.
#include "attention/cuda/decode/kernel.cuh"

namespace octavo::attention::cuda::decode {

template void launch_for<__nv_bfloat16, true>(const KernelArgs&, Stream);

}  // namespace octavo::attention::cuda::decode
