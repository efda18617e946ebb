// The text of wgmma for each N. Inline assembly cannot loop over operands, so each N extends the
// lists of the one before it. Use wgmma.cuh.
#pragma once

#include <cstdint>

namespace octavo::ptx::wgmma_shapes {

// `Form` gives the instruction's k and types as kTypes, and its transpose flags as kFlags.
template <int N>
struct Shape;

// clang-format off
#define OCTAVO_D(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define OCTAVO_DESCRIPTOR(name, low, high) ".reg .b64 " name ";\nmov.b64 " name ", {%" #low ", " high "};\n"
// B's high word says: 1024 bytes to the next 8 rows, 128-byte swizzle.
#define OCTAVO_TEXT(n, a, b, accumulate, types, flags) \
  OCTAVO_DESCRIPTOR("b", b, "0x40000040") ".reg .pred p;\nsetp.ne.b32 p, %" #accumulate ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n "%" #types " {" OCTAVO_LIST##n "}, " a ", b, p, 1, 1%" #flags ";\n}"
#ifdef __NVCC__
#define OCTAVO_STRING(text) "C"(text)
#else  // clang-tidy does not know nvcc's constraint for strings.
#define OCTAVO_STRING(text) "n"(sizeof(text))
#endif
#define OCTAVO_INPUTS "r"(b), "r"(int{accumulate}), OCTAVO_STRING(Form::kTypes), OCTAVO_STRING(Form::kFlags)
// i0 to i7 are the numbers of the operands that follow the accumulators.
#define OCTAVO_SHAPE(n, i0, i1, i2, i3, i4, i5, i6, i7) \
  template <> \
  struct Shape<n> { \
    template <class Form, uint32_t kHighA = 0x40000040> \
    static __device__ __forceinline__ void run(float (&d)[(n) / 2], uint32_t a, uint32_t b, bool accumulate) { \
      asm volatile("{\n" OCTAVO_DESCRIPTOR("a", i4, "%" #i5) OCTAVO_TEXT(n, "a", i0, i1, i2, i3) \
                   : OCTAVO_D##n : OCTAVO_INPUTS, "r"(a), "n"(kHighA)); \
    } \
    template <class Form> \
    static __device__ __forceinline__ void run(float (&d)[(n) / 2], const uint32_t* a, uint32_t b, bool accumulate) { \
      asm volatile("{\n" OCTAVO_TEXT(n, "{%" #i4 ", %" #i5 ", %" #i6 ", %" #i7 "}", i0, i1, i2, i3) \
                   : OCTAVO_D##n : OCTAVO_INPUTS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    } \
  };

#define OCTAVO_LIST8 "%0, %1, %2, %3"
#define OCTAVO_LIST16 OCTAVO_LIST8 ", %4, %5, %6, %7"
#define OCTAVO_LIST24 OCTAVO_LIST16 ", %8, %9, %10, %11"
#define OCTAVO_LIST32 OCTAVO_LIST24 ", %12, %13, %14, %15"
#define OCTAVO_LIST40 OCTAVO_LIST32 ", %16, %17, %18, %19"
#define OCTAVO_LIST48 OCTAVO_LIST40 ", %20, %21, %22, %23"
#define OCTAVO_LIST56 OCTAVO_LIST48 ", %24, %25, %26, %27"
#define OCTAVO_LIST64 OCTAVO_LIST56 ", %28, %29, %30, %31"
#define OCTAVO_LIST80 OCTAVO_LIST64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OCTAVO_LIST96 OCTAVO_LIST80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OCTAVO_LIST112 OCTAVO_LIST96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OCTAVO_LIST128 OCTAVO_LIST112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OCTAVO_LIST144 OCTAVO_LIST128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OCTAVO_LIST160 OCTAVO_LIST144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OCTAVO_LIST176 OCTAVO_LIST160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define OCTAVO_LIST192 OCTAVO_LIST176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define OCTAVO_LIST208 OCTAVO_LIST192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define OCTAVO_LIST224 OCTAVO_LIST208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define OCTAVO_LIST240 OCTAVO_LIST224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define OCTAVO_LIST256 OCTAVO_LIST240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define OCTAVO_D8 OCTAVO_D(0)
#define OCTAVO_D16 OCTAVO_D8, OCTAVO_D(4)
#define OCTAVO_D24 OCTAVO_D16, OCTAVO_D(8)
#define OCTAVO_D32 OCTAVO_D24, OCTAVO_D(12)
#define OCTAVO_D40 OCTAVO_D32, OCTAVO_D(16)
#define OCTAVO_D48 OCTAVO_D40, OCTAVO_D(20)
#define OCTAVO_D56 OCTAVO_D48, OCTAVO_D(24)
#define OCTAVO_D64 OCTAVO_D56, OCTAVO_D(28)
#define OCTAVO_D80 OCTAVO_D64, OCTAVO_D(32), OCTAVO_D(36)
#define OCTAVO_D96 OCTAVO_D80, OCTAVO_D(40), OCTAVO_D(44)
#define OCTAVO_D112 OCTAVO_D96, OCTAVO_D(48), OCTAVO_D(52)
#define OCTAVO_D128 OCTAVO_D112, OCTAVO_D(56), OCTAVO_D(60)
#define OCTAVO_D144 OCTAVO_D128, OCTAVO_D(64), OCTAVO_D(68)
#define OCTAVO_D160 OCTAVO_D144, OCTAVO_D(72), OCTAVO_D(76)
#define OCTAVO_D176 OCTAVO_D160, OCTAVO_D(80), OCTAVO_D(84)
#define OCTAVO_D192 OCTAVO_D176, OCTAVO_D(88), OCTAVO_D(92)
#define OCTAVO_D208 OCTAVO_D192, OCTAVO_D(96), OCTAVO_D(100)
#define OCTAVO_D224 OCTAVO_D208, OCTAVO_D(104), OCTAVO_D(108)
#define OCTAVO_D240 OCTAVO_D224, OCTAVO_D(112), OCTAVO_D(116)
#define OCTAVO_D256 OCTAVO_D240, OCTAVO_D(120), OCTAVO_D(124)

OCTAVO_SHAPE(8, 4, 5, 6, 7, 8, 9, 10, 11)
OCTAVO_SHAPE(16, 8, 9, 10, 11, 12, 13, 14, 15)
OCTAVO_SHAPE(24, 12, 13, 14, 15, 16, 17, 18, 19)
OCTAVO_SHAPE(32, 16, 17, 18, 19, 20, 21, 22, 23)
OCTAVO_SHAPE(40, 20, 21, 22, 23, 24, 25, 26, 27)
OCTAVO_SHAPE(48, 24, 25, 26, 27, 28, 29, 30, 31)
OCTAVO_SHAPE(56, 28, 29, 30, 31, 32, 33, 34, 35)
OCTAVO_SHAPE(64, 32, 33, 34, 35, 36, 37, 38, 39)
OCTAVO_SHAPE(80, 40, 41, 42, 43, 44, 45, 46, 47)
OCTAVO_SHAPE(96, 48, 49, 50, 51, 52, 53, 54, 55)
OCTAVO_SHAPE(112, 56, 57, 58, 59, 60, 61, 62, 63)
OCTAVO_SHAPE(128, 64, 65, 66, 67, 68, 69, 70, 71)
OCTAVO_SHAPE(144, 72, 73, 74, 75, 76, 77, 78, 79)
OCTAVO_SHAPE(160, 80, 81, 82, 83, 84, 85, 86, 87)
OCTAVO_SHAPE(176, 88, 89, 90, 91, 92, 93, 94, 95)
OCTAVO_SHAPE(192, 96, 97, 98, 99, 100, 101, 102, 103)
OCTAVO_SHAPE(208, 104, 105, 106, 107, 108, 109, 110, 111)
OCTAVO_SHAPE(224, 112, 113, 114, 115, 116, 117, 118, 119)
OCTAVO_SHAPE(240, 120, 121, 122, 123, 124, 125, 126, 127)
OCTAVO_SHAPE(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace octavo::ptx::wgmma_shapes
