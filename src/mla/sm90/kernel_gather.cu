#include "mla/sm90/kernel.cuh"

namespace octavo::mla::sm90 {

template void launch<Loader::kGather>(const Args&, Stream);

}  // namespace octavo::mla::sm90
