// Runs the planner on one host thread.
#include "attention/backends.h"

namespace octavo::attention::cpu {
namespace {

struct SerialCrew {
  template <class Body>
  void for_each(int count, const Body& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Value, class Use>
  auto scan(int count, const Value& value, const Use& use) const {
    decltype(value(0)) sum{};
    for (int i = 0; i < count; ++i) {
      const auto one = value(i);
      use(i, one, sum);
      sum = sum + one;
    }
    return sum;
  }
};

}  // namespace

void plan(const PlanParams& params) { make_plan(SerialCrew{}, params); }

void place_masks(const PlanView& plan, bool packed) {
  attention::place_masks(SerialCrew{}, plan, packed);
}

}  // namespace octavo::attention::cpu
