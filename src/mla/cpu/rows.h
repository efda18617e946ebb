// Rows whose type is known only at run time, to and from float32. `count` is a multiple of 64.
#pragma once

#include "octavo/tensor.h"

namespace octavo::mla::cpu {

void load_row(DType dtype, const char* from, float* to, int count, float scale = 1.0F);
void store_row(DType dtype, const float* from, char* to, int count, float scale = 1.0F);

}  // namespace octavo::mla::cpu
