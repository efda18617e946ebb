// Comparisons that the compiler does not find by itself.
#pragma once

namespace octavo::ptx {

// Sets `flag` if any value is NaN, at one comparison for two of them.
__device__ __forceinline__ void flag_nan(const float (&x)[8], int& flag) {
  asm("{.reg .pred p;\n"
      "setp.nan.f32 p, %1, %2;\n"
      "setp.nan.or.f32 p, %3, %4, p;\n"
      "setp.nan.or.f32 p, %5, %6, p;\n"
      "setp.nan.or.f32 p, %7, %8, p;\n"
      "@p mov.s32 %0, 1;}"
      : "+r"(flag)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
}

}  // namespace octavo::ptx
