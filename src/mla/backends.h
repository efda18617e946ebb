// What each back end offers to mla.cc. A run forms its own workers, in `scratch`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mla/params.h"
#include "mla/snapshot.h"

namespace octavo::mla {

// What decides the workers, besides the machine.
struct Room {
  void* scratch;
  size_t bytes;
  int64_t typical_rows;  // Query vectors of a request.
  int num_requests;      // Only a guess: a graph may replay the run after another plan.
};

namespace cpu {
size_t scratch_bytes();
void run(RunParams& params, const Room& room);
}  // namespace cpu

namespace cuda {
size_t scratch_bytes(int device);
// Call these inside a gpu::Scope.
void take_snapshot(const Snapshot& snapshot, batch::OnHost on_host, Stream stream);
void run(RunParams& params, const Room& room, Stream stream);
}  // namespace cuda

}  // namespace octavo::mla
