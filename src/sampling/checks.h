// What the ops of this folder share between their arguments and their kernels.
#pragma once

#include <initializer_list>

#include "core/checker.h"
#include "core/gpu.h"
#include "sampling/views.h"

namespace octavo::sampling {

inline constexpr std::initializer_list<DType> kScoreTypes = {DType::kFloat32, DType::kFloat16,
                                                             DType::kBFloat16};

inline Rows rows_of(const Tensor& tensor) {
  return tensor.present() ? Rows{tensor.data, tensor.strides[0]} : Rows{};
}

// An int32 or int64 vector or matrix on the device.
inline IndexMatrix index_input(const Checker& check, const char* name, const Tensor& tensor,
                               std::initializer_list<int64_t> shape) {
  check.on_device(name, tensor);
  check.dtype(name, tensor, {DType::kInt32, DType::kInt64});
  check.shape(name, tensor, shape);
  return {tensor.data, tensor.strides[0], tensor.rank > 1 ? tensor.strides[1] : 0,
          tensor.dtype == DType::kInt64, true};
}

inline IndexMatrix index_output(const Checker& check, const char* name, const Tensor& tensor,
                                std::initializer_list<int64_t> shape) {
  const IndexMatrix matrix = index_input(check, name, tensor, shape);
  check.writable(name, tensor);
  return matrix;
}

inline IndexMatrix optional_index_output(const Checker& check, const char* name,
                                         const Tensor& tensor,
                                         std::initializer_list<int64_t> shape) {
  return tensor.present() ? index_output(check, name, tensor, shape) : IndexMatrix{};
}

inline IndexView optional_indices(const Checker& check, const char* name, const Tensor& tensor,
                                  int64_t size = kAny) {
  return tensor.present() ? check.indices(name, tensor, size) : IndexView{};
}

// Hands `params` to the back end of the op's device. `on_gpu` is a generic lambda, so that a
// CPU-only build never refers to the kernel.
template <class Params, class OnGpu>
void run(const Checker& check, Params& params, void (*on_cpu)(const Params&), const OnGpu& on_gpu) {
  constexpr bool kCanFault = requires { params.faults; };
  if (params.num_rows == 0) return;
  if (!check.device().is_cuda()) {
    HostFaults faults(check.op());
    if constexpr (kCanFault) params.faults = faults.sink();
    on_cpu(params);
    if constexpr (kCanFault) params.faults = {};
    faults.throw_if_any();
    return;
  }
  const gpu::Scope scope(check.device());
  if constexpr (kCanFault) params.faults = gpu::fault_sink(check.op());
  if constexpr (gpu::kBuilt) on_gpu(params);
}

}  // namespace octavo::sampling
