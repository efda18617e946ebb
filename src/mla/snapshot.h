// A plan: the checked lengths of a batch, copied into the state tensor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mla/params.h"

namespace octavo::mla {

// The arrays of a state tensor, end to end from its first aligned byte.
struct State {
  PlanHeader* header;
  Request* requests;
  int32_t* global_lens;
  int32_t* staging;  // Host lengths too long to travel as one kernel's parameters.

  static constexpr size_t bytes(size_t max_requests) {
    const size_t integers = max_requests + (4 * max_requests + 2);
    return alignof(PlanHeader) + sizeof(PlanHeader) + max_requests * sizeof(Request) +
           integers * sizeof(int32_t);
  }

  static State in(void* memory, int max_requests) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(memory) % alignof(PlanHeader);
    auto* header = reinterpret_cast<PlanHeader*>(static_cast<char*>(memory) + skipped);
    auto* requests = reinterpret_cast<Request*>(header + 1);
    auto* global_lens = reinterpret_cast<int32_t*>(requests + max_requests);
    return {header, requests, global_lens, global_lens + max_requests};
  }
};

struct Snapshot {
  batch::Lengths lengths;
  PlanHeader header;
  State state;
  FaultSink faults;

  // Copies every `step`-th request from `first` on.
  OCTAVO_HD void take(int first, int step) const {
    if (first == 0) *state.header = header;
    for (int i = first; i < lengths.num_requests; i += step) {
      const Request request = read_request(lengths, i, faults);
      state.requests[i] = request;
      state.global_lens[i] = lengths.global_length(i, request.kv_len, faults);
    }
  }
};

}  // namespace octavo::mla
