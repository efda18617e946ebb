#include "core/environment.h"

#include <cstdio>
#include <cstdlib>

#include "core/checker.h"
#include "core/gpu.h"
#include "octavo/runtime.h"

namespace octavo {

bool is_switched_on(const char* name) {
  const char* found = std::getenv(name);
  const std::string value = found != nullptr ? found : "";
  if (!value.empty() && value != "0" && value != "1") {
    Checker("octavo", {}).fail(name, "be 0 or 1", value);
  }
  return value == "1";
}

void log_line(const std::string& text) { std::fprintf(stderr, "octavo: %s\n", text.c_str()); }

void check_after_call(Device device, Stream stream) {
  const gpu::Scope scope(device);
  if (!gpu::is_capturing(stream)) check(true);
}

}  // namespace octavo
