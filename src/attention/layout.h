// Sizes and addresses that follow from an AttentionSpec and the number of workers alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/carver.h"
#include "attention/planner.h"
#include "attention/work.h"
#include "octavo/attention.h"

namespace octavo::attention {

// State and scratch may have any alignment: their sizes allow for rounding the address up.
class Layout {
 public:
  enum class Work : uint8_t { kAsSpecified, kOnlyPrefill };

  Layout(const AttentionSpec& spec, DeviceType device, int num_workers,
         Work work = Work::kAsSpecified, bool on_hopper = false);

  const Geometry& geometry() const { return geometry_; }
  bool on_hopper() const { return on_hopper_; }
  int num_workers() const { return num_workers_; }
  int num_teams() const { return num_teams_; }
  // Whether the spec lets any request be a prefill.
  bool may_prefill() const { return may_prefill_; }

  const Divisor& by_page_size() const { return by_page_size_; }
  const Divisor& by_pack() const { return by_pack_; }

  size_t state_bytes() const { return state_bytes_; }
  PlanView view(void* state) const;

  size_t scratch_bytes() const;
  Resources resources(size_t scratch_bytes) const;
  float* decode_partials(void* scratch) const;
  float* prefill_partials(void* scratch, size_t scratch_bytes) const;

 private:
  PlanView carve(Carver& carver) const;
  size_t team_bytes() const;
  size_t prefill_slot_bytes() const;
  size_t split_teams(size_t scratch_bytes) const;

  Geometry geometry_;
  int max_requests_;
  int num_workers_;
  int num_teams_;
  bool may_prefill_;
  int max_prefill_slots_;
  bool on_gpu_;
  bool on_hopper_;
  Divisor by_page_size_;
  Divisor by_pack_;
  size_t units_per_request_;
  size_t state_bytes_;
};

}  // namespace octavo::attention
