// One host thread that runs the planner's rules, with the calls of batch::BlockCrew.
#pragma once

namespace octavo::attention::cpu {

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

}  // namespace octavo::attention::cpu
