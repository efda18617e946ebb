// One call from Python, through the C ABI of apache-tvm-ffi. A bound function reads its arguments
// in order, so it reads them in separate statements or inside one braced initialiser.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <string>

#include "octavo/kv_layout.h"
#include "octavo/quant_scale.h"
#include "octavo/tensor.h"

namespace octavo::binding {

class Call {
 public:
  Call(const char* op, const TVMFFIAny* args, int count, TVMFFIAny* result)
      : op_(op), args_(args), count_(count), result_(result) {}

  // None gives an absent tensor, which the op refuses if it needs one.
  Tensor tensor(const char* name);
  // The same into an absent view, which spares clearing one and copying it.
  void tensor(const char* name, Tensor& view);
  int64_t integer(const char* name);
  int int32(const char* name);
  std::optional<int> optional_int32(const char* name) {
    return skip_none() ? std::nullopt : std::optional(int32(name));
  }
  double real(const char* name);
  bool flag(const char* name);
  // A number, a tensor or None.
  QuantScale quant_scale(const char* name);
  // Three arguments: k, v or None, and whether the layout is HND.
  KvCache kv_cache();

  // Consumes the next argument if it is None.
  bool skip_none() {
    const bool none = position_ < count_ && args_[position_].type_index == kTVMFFINone;
    position_ += none ? 1 : 0;
    return none;
  }
  bool next_is_tensor() const;
  bool has_more() const { return position_ < count_; }

  // The current stream of the first GPU tensor read so far.
  Stream stream() const;

  void give(int64_t value);
  void give(const std::string& text);

 private:
  const TVMFFIAny& next(const char* name);
  [[noreturn]] void refuse(const char* name, const char* wanted, const TVMFFIAny& found) const;

  const char* op_;
  const TVMFFIAny* args_;
  int count_;
  TVMFFIAny* result_;
  int position_ = 0;
  int gpu_ = -1;
};

// Runs `body`, and turns an exception into the matching Python one.
int guard(void (*body)(Call&), Call call) noexcept;

}  // namespace octavo::binding

// Defines the native function `symbol`, whose body follows and sees `Call& call`. Errors in reading
// its arguments name `op`.
#define OCTAVO_BIND(symbol, op)                                                            \
  static void bound_##symbol(::octavo::binding::Call& call);                               \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##symbol(void*, const TVMFFIAny* args,       \
                                                       int32_t count, TVMFFIAny* result) { \
    return ::octavo::binding::guard(bound_##symbol, {op, args, count, result});            \
  }                                                                                        \
  static void bound_##symbol([[maybe_unused]] ::octavo::binding::Call& call)
