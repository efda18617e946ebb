// The pinned fault records of the process. Each owner has one, so that its own fault is not hidden
// behind another's; owners whose numbers differ by a multiple of kSlots - 1 share it.
#include <memory>
#include <mutex>
#include <optional>

#include "core/cuda/launch.cuh"
#include "octavo/error.h"

namespace octavo {
namespace gpu {
namespace {

constexpr uint32_t kSlots = 4096;

std::atomic<FaultRecord*> table{nullptr};
std::atomic<uint64_t> used_devices{0};
std::mutex table_mutex;

uint32_t slot_of(uint32_t owner) { return owner == 0 ? 0 : 1 + owner % (kSlots - 1); }

// Never freed: captured graphs keep its address.
FaultRecord* create_table() {
  const std::lock_guard lock(table_mutex);
  if (table.load() != nullptr) return table.load();
  // The first call may come under graph capture, which by default forbids pinning memory.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing graph capture");
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, kSlots * sizeof(FaultRecord),
                                           cudaHostAllocPortable | cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check_cuda(status, "pinning the fault records");
  std::uninitialized_value_construct_n(static_cast<FaultRecord*>(memory), kSlots);
  table.store(static_cast<FaultRecord*>(memory));
  return table.load();
}

bool is_ready(FaultRecord& record) {
  return std::atomic_ref(record.written).load(std::memory_order_acquire) != record.taken;
}

// Frees the record for the next fault. Hold table_mutex.
FaultRecord take(FaultRecord& record) {
  FaultRecord copy = record;
  record.counted = copy.count;
  std::atomic_ref(record.taken).store(copy.written, std::memory_order_release);
  copy.count -= copy.counted;
  return copy;
}

std::optional<FaultRecord> take_earliest() {
  const std::lock_guard lock(table_mutex);
  FaultRecord* records = table.load();
  std::optional<FaultRecord> earliest;
  uint32_t total = 0;
  for (uint32_t slot = 0; records != nullptr && slot < kSlots; ++slot) {
    if (!is_ready(records[slot])) continue;
    const FaultRecord record = take(records[slot]);
    total += record.count;
    if (!earliest || record.time_ns < earliest->time_ns) earliest = record;
  }
  if (earliest) earliest->count = total;
  return earliest;
}

bool has_fault(uint32_t owner) {
  FaultRecord* records = table.load(std::memory_order_acquire);
  return records != nullptr && is_ready(records[slot_of(owner)]) &&
         records[slot_of(owner)].owner == owner;
}

}  // namespace

FaultSink fault_sink(const char* op, uint32_t owner) {
  FaultRecord* records = table.load(std::memory_order_acquire);
  if (records == nullptr) records = create_table();
  const uint64_t bit = uint64_t{1} << current_device();
  if ((used_devices.load(std::memory_order_relaxed) & bit) == 0) used_devices.fetch_or(bit);
  return {records + slot_of(owner), op, owner};
}

void throw_fault_of(uint32_t owner) {
  if (!has_fault(owner)) return;
  const std::lock_guard lock(table_mutex);
  if (has_fault(owner)) throw_fault(take(table.load()[slot_of(owner)]));
}

}  // namespace gpu

void check(bool wait) {
  if (!wait) return gpu::throw_fault_of(0);
  const uint64_t used = gpu::used_devices.load();
  for (int device = 0; device < gpu::kMaxDevices; ++device) {
    if ((used >> device & 1) == 0) continue;
    const gpu::Scope scope({DeviceType::kCuda, device});
    gpu::check_cuda(cudaDeviceSynchronize(), "waiting for the GPU");
  }
  if (const auto record = gpu::take_earliest()) throw_fault(*record);
}

}  // namespace octavo
