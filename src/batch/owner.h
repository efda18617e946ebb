// An object that plans and runs owns the faults of its GPU work.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "core/gpu.h"
#include "octavo/error.h"

namespace octavo::batch {

inline uint32_t new_fault_owner() {
  static std::atomic<uint32_t> owners{0};
  return ++owners;
}

// Throws a fault of this owner, if one has arrived; given `fault`, puts its text there instead.
inline void surface_fault(uint32_t owner, std::string* fault) {
  try {
    gpu::throw_fault_of(owner);
  } catch (const Error& error) {
    if (fault == nullptr) throw;
    *fault = error.what();
  }
}

// Makes the device current, if it is a GPU.
inline std::optional<gpu::Scope> enter(Device device) {
  return device.is_cuda() ? std::optional<gpu::Scope>(std::in_place, device) : std::nullopt;
}

}  // namespace octavo::batch
