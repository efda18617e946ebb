// Cuts arrays out of a buffer of any alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace octavo::attention {

inline constexpr size_t kAlignment = 128;

inline char* aligned(void* address) {
  return static_cast<char*>(address) + (-reinterpret_cast<uintptr_t>(address) & (kAlignment - 1));
}

// Hands out consecutive arrays. Without a buffer it only counts.
class Carver {
 public:
  explicit Carver(void* buffer) : base_(aligned(buffer)) {}

  template <class T>
  T* take(size_t count) {
    T* array = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), kAlignment);
    return array;
  }
  // What the buffer must hold, with room to round its address up.
  size_t bytes() const { return used_ + kAlignment; }

 private:
  char* base_;
  size_t used_ = 0;
};

}  // namespace octavo::attention
