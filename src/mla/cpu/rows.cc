#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "mla/cpu/rows.cc"
#include "mla/cpu/rows.h"

#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/convert-inl.h"
#include "simd/dispatch.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::mla::cpu::HWY_NAMESPACE {
namespace {

namespace sv = simd::HWY_NAMESPACE;

template <class T>
void load_as(const char* from, float* to, int count, float scale) {
  sv::convert_row(reinterpret_cast<const T*>(from), to, count, scale);
}

template <class T>
void store_as(const float* from, char* to, int count, float scale) {
  sv::convert_row(from, reinterpret_cast<T*>(to), count, scale);
}

}  // namespace

void load(DType dtype, const char* from, float* to, int count, float scale) {
  with_stored_type(dtype, []<class T>(T) { return &load_as<T>; })(from, to, count, scale);
}

void store(DType dtype, const float* from, char* to, int count, float scale) {
  with_stored_type(dtype, []<class T>(T) { return &store_as<T>; })(from, to, count, scale);
}

}  // namespace octavo::mla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::mla::cpu {

void load_row(DType dtype, const char* from, float* to, int count, float scale) {
  static const auto kLoad = OCTAVO_SIMD_DISPATCH(load);
  kLoad(dtype, from, to, count, scale);
}

void store_row(DType dtype, const float* from, char* to, int count, float scale) {
  static const auto kStore = OCTAVO_SIMD_DISPATCH(store);
  kStore(dtype, from, to, count, scale);
}

}  // namespace octavo::mla::cpu
#endif
