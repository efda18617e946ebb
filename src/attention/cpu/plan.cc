// Runs the planner on one host thread.
#include "attention/backends.h"
#include "attention/cpu/serial_crew.h"

namespace octavo::attention::cpu {

void plan(const PlanParams& params) { make_plan(SerialCrew{}, params); }

void place_masks(const PlanView& plan, bool packed) {
  attention::place_masks(SerialCrew{}, plan, packed);
}

}  // namespace octavo::attention::cpu
