// Faults: bad lengths and indices that a kernel finds where it reads them. The kernel records the
// fault, keeps within bounds and goes on; the host turns the record into an Error later.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/portable.h"

namespace octavo {

// What was out of range. fault.cc holds the words for each.
enum class FaultKind : uint32_t {
  kQueryOffset,
  kQueryLength,
  kQueryRows,
  kKvOffset,
  kKvLength,
  kLastPageLength,
  kGlobalLength,
  kMaskSize,
  kScaleSign,
  kTableRank,
  kTableIndex,
  kPageId,
  kSlot,
  kBatchIndex,
  kPosition,
  kRotaryPosition,
  kTokenOffset,
  kScoreRow,
  kDraftToken,
  kWindowStart,
  kWindowLength,
  kWindowOffset,
  kTableRow,
  kTableStart,
  kSegmentBits,
  kSegmentBytes,
  kGroupOffset,
  kWeightId,
  kGroupLength,
  kExpertId,
};

struct Fault {
  FaultKind kind;
  int64_t item;  // The request, token or row.
  int64_t found;
  int64_t low;  // Wanted: low <= found <= high.
  int64_t high;
};

// The first fault and a count. For a GPU it lies in pinned memory, so the host reads it without
// waiting. A GPU's atomics do not exclude the host's stores, so no word has both as writers.
struct FaultRecord {
  // Written by kernels.
  uint32_t count = 0;
  uint32_t claimed = 0;  // Faults that a thread has set out to write below.
  uint32_t written = 0;  // Those that it has finished.
  uint32_t owner = 0;
  uint64_t time_ns = 0;
  const char* op = nullptr;
  Fault first{};
  // Written by the host: the faults that it has taken, and `count` when it took the last.
  uint32_t taken = 0;
  uint32_t counted = 0;
};

// A kernel parameter.
struct FaultSink {
  FaultRecord* record = nullptr;
  const char* op = nullptr;  // A host pointer, which the device only copies.
  uint32_t owner = 0;

  OCTAVO_HD void report(const Fault& fault) const {
#ifdef __CUDA_ARCH__
    atomicAdd(&record->count, 1U);
    const uint32_t number = *static_cast<volatile uint32_t*>(&record->taken) + 1;
    if (atomicMax(&record->claimed, number) >= number) return;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(record->time_ns));
#else
    if (std::atomic_ref(record->count).fetch_add(1) != 0) return;
#endif
    record->owner = owner;
    record->op = op;
    record->first = fault;
#ifdef __CUDA_ARCH__
    __threadfence_system();
    *static_cast<volatile uint32_t*>(&record->written) = number;
#endif
  }

  // Whether low <= found <= high; reports a fault if not.
  OCTAVO_HD bool expect(FaultKind kind, int64_t item, int64_t found, int64_t low,
                        int64_t high) const {
    if (found >= low && found <= high) [[likely]]
      return true;
    report({kind, item, found, low, high});
    return false;
  }
};

[[noreturn]] void throw_fault(const FaultRecord& record);

// Collects the faults of one call on the host. Threads may share its sink.
class HostFaults {
 public:
  explicit HostFaults(const char* op) : op_(op) {}

  FaultSink sink() { return {&record_, op_}; }
  void throw_if_any() const {
    if (record_.count != 0) throw_fault(record_);
  }

 private:
  const char* op_;
  FaultRecord record_;
};

}  // namespace octavo
