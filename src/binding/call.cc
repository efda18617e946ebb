#include "binding/call.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <limits>
#include <new>

#include "core/checker.h"

namespace octavo::binding {
namespace {

DType dtype_of(DLDataType type) {
  if (type.lanes != 1) return DType::kOther;
  switch (type.code << 8 | type.bits) {
    case kDLFloat << 8 | 16: return DType::kFloat16;
    case kDLFloat << 8 | 32: return DType::kFloat32;
    case kDLFloat << 8 | 64: return DType::kFloat64;
    case kDLBfloat << 8 | 16: return DType::kBFloat16;
    case kDLFloat8_e4m3fn << 8 | 8: return DType::kFloat8E4M3;
    case kDLFloat8_e5m2 << 8 | 8: return DType::kFloat8E5M2;
    case kDLInt << 8 | 32: return DType::kInt32;
    case kDLInt << 8 | 64: return DType::kInt64;
    case kDLUInt << 8 | 8: return DType::kUInt8;
    case kDLUInt << 8 | 32: return DType::kUInt32;
    case kDLUInt << 8 | 64: return DType::kUInt64;
    case kDLBool << 8 | 8: return DType::kBool;
    default: return DType::kOther;
  }
}

const DLTensor* as_dlpack(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  return nullptr;
}

const char* type_text(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone: return "None";
    case kTVMFFIInt: return "an int";
    case kTVMFFIBool: return "a bool";
    case kTVMFFIFloat: return "a float";
    case kTVMFFIArray: return "a sequence";
    case kTVMFFIRawStr:
    case kTVMFFISmallStr:
    case kTVMFFIStr: return "a string";
    default: return as_dlpack(value) != nullptr ? "a tensor" : "another type";
  }
}

const char* python_class(Error::Kind kind) {
  if (kind == Error::Kind::kValue) return "ValueError";
  return kind == Error::Kind::kType ? "TypeError" : "RuntimeError";
}

}  // namespace

const TVMFFIAny& Call::next(const char* name) {
  if (position_ == count_) Checker(op_, {}).fail(name, "be given", "nothing", Error::Kind::kType);
  return args_[position_++];
}

void Call::refuse(const char* name, const char* wanted, const TVMFFIAny& found) const {
  Checker(op_, {}).fail(name, wanted, type_text(found), Error::Kind::kType);
}

bool Call::skip_none() {
  const bool none = position_ < count_ && args_[position_].type_index == kTVMFFINone;
  position_ += none ? 1 : 0;
  return none;
}

bool Call::next_is_tensor() const {
  return position_ < count_ && as_dlpack(args_[position_]) != nullptr;
}

Tensor Call::tensor(const char* name) {
  Tensor view;  // The one object returned, so that it is built in place.
  if (skip_none()) return view;
  const TVMFFIAny& value = next(name);
  const DLTensor* source = as_dlpack(value);
  if (source == nullptr) refuse(name, "be a tensor", value);
  if (source->ndim > Tensor::kMaxRank) {
    Checker(op_, {}).fail(name, "have at most " + std::to_string(Tensor::kMaxRank) + " axes",
                          std::to_string(source->ndim));
  }
  view.data = static_cast<char*>(source->data) + source->byte_offset;
  view.dtype = dtype_of(source->dtype);
  view.rank = source->ndim;
  const DLDeviceType place = source->device.device_type;
  if (place == kDLCUDA) {
    view.device = {DeviceType::kCuda, source->device.device_id};
    if (gpu_ < 0) gpu_ = view.device.index;
  } else if (place != kDLCPU && place != kDLCUDAHost) {
    Checker(op_, {}).fail(name, "be on the CPU or a CUDA GPU",
                          "DLPack device type " + std::to_string(place));
  }
  int64_t dense_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = source->shape[axis];
    view.strides[axis] = source->strides != nullptr ? source->strides[axis] : dense_stride;
    dense_stride *= view.shape[axis];
  }
  return view;
}

int64_t Call::integer(const char* name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIInt) refuse(name, "be an int", value);
  return value.v_int64;
}

int Call::int32(const char* name) {
  const int64_t value = integer(name);
  Checker(op_, {}).range(name, value, std::numeric_limits<int>::min(),
                         std::numeric_limits<int>::max());
  return static_cast<int>(value);
}

double Call::real(const char* name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index == kTVMFFIInt) return static_cast<double>(value.v_int64);
  if (value.type_index != kTVMFFIFloat) refuse(name, "be a number", value);
  return value.v_float64;
}

bool Call::flag(const char* name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIBool && value.type_index != kTVMFFIInt) {
    refuse(name, "be a bool", value);
  }
  return value.v_int64 != 0;
}

QuantScale Call::quant_scale(const char* name) {
  if (skip_none()) return {};
  if (next_is_tensor()) return {.tensor = tensor(name)};
  return {.value = static_cast<float>(real(name))};
}

KvCache Call::kv_cache() {
  return {tensor("k"), tensor("v"), flag("layout") ? KvLayout::kHND : KvLayout::kNHD};
}

Stream Call::stream() const { return gpu_ < 0 ? nullptr : TVMFFIEnvGetStream(kDLCUDA, gpu_); }

void Call::give(int64_t value) {
  result_->type_index = kTVMFFIInt;
  result_->v_int64 = value;
}

void Call::give(const std::string& text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  if (TVMFFIStringFromByteArray(&bytes, result_) != 0) throw std::bad_alloc();
}

int guard(void (*body)(Call&), Call call) noexcept {
  try {
    body(call);
    return 0;
  } catch (const Error& error) {
    TVMFFIErrorSetRaisedFromCStr(python_class(error.kind()), error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace octavo::binding
