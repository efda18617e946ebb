// How ops fail.
#pragma once

#include <stdexcept>
#include <string>

namespace octavo {

/// The one exception that ops throw. Its text names the op, the argument, what was wanted and what
/// came. The process and the GPU keep working after it.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kValue,    ///< A shape, stride, device, length or index is wrong.
    kType,     ///< A dtype is wrong, or an argument is missing.
    kRuntime,  ///< The build, the driver or the GPU cannot do what was asked.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

/// Waits for every GPU that Octavo has used, then throws the first fault that a kernel met in
/// device-side lengths or indices since the last call, if there was one.
///
/// Without `wait` it costs next to nothing, and sees only faults that have arrived from ops that
/// keep no state: those of an Attention or Mla object come from its own next plan.
void check(bool wait = true);

}  // namespace octavo
