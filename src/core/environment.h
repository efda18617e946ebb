// The environment variables that turn something on. Each is read once.
#pragma once

#include <string>

#include "octavo/tensor.h"

namespace octavo {

// Throws unless the variable is unset, empty, 0 or 1.
bool is_switched_on(const char* name);

inline bool is_logging() {
  static const bool on = is_switched_on("OCTAVO_LOG");
  return on;
}

inline bool is_checking() {
  static const bool on = is_switched_on("OCTAVO_CHECK");
  return on;
}

// Written at once, so that the last line before a crash names its cause.
void log_line(const std::string& text);

// `check`, unless the stream of a GPU is being captured, when nothing may wait.
void check_after_call(Device device, Stream stream);

}  // namespace octavo
