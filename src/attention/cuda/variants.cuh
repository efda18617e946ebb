// The variants of the tuned kernels that run on every GPU. Each source has the five head sizes
// below, for one type of queries.
//
//   Source                                  Cache
//   decode/f16.cu, decode/bf16.cu           As the queries
//   decode/f16_fp8.cu, decode/bf16_fp8.cu   e4m3 or e5m2
//   prefill/f16.cu, prefill/bf16.cu         Any
#pragma once

#include "attention/cuda/kernel_args.cuh"
#include "core/cuda/launch.cuh"
#include "core/gpu.h"

namespace octavo::attention::cuda {

// Calls body<tile_dim, tile_dim_v>().
template <class Body>
void with_tile_dims(const Geometry& geometry, const Body& body) {
  switch (geometry.tile_dim) {
    case 64: return body.template operator()<64, 64>();
    case 192: return body.template operator()<192, 128>();
    case 256: return body.template operator()<256, 256>();
    case 512: return body.template operator()<512, 512>();
    default: return body.template operator()<128, 128>();
  }
}

namespace prefill {
// Prefill work.
template <class T>
void launch_for(const KernelArgs& args, Stream stream);
}  // namespace prefill

}  // namespace octavo::attention::cuda
