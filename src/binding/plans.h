// What the bindings of the ops that plan and run share.
#pragma once

#include <new>
#include <string>
#include <type_traits>

#include "binding/call.h"
#include "core/checker.h"
#include "octavo/attention.h"

namespace octavo::binding {

// Python keeps the bytes of an `Object` in a CPU tensor, the record, and hands it to each call.
template <class Object, int kKind>
class PlanRecord {
 public:
  // Reads the record, and then calls make(call).
  template <class Make>
  static void create(Call& call, const char* op, const Make& make) {
    void* memory = read_memory(call, Checker(op, {}));
    new (memory) PlanRecord(make(call));
  }

  static Object& read(Call& call, const char* op) {
    const Checker check(op, {});
    auto* record = static_cast<PlanRecord*>(read_memory(call, check));
    if (record->tag_ != kTag) check.fail("record", "come from the constructor", "other bytes");
    return record->object_;
  }

 private:
  static_assert(std::is_trivially_copyable_v<Object>);
  static constexpr uint64_t kTag = 0x6f63'7461'766f'0000 + kKind;

  explicit PlanRecord(const Object& object) : object_(object) {}

  static void* read_memory(Call& call, const Checker& check) {
    const Tensor record = call.tensor("record");
    check.input("record", record, {DType::kUInt8}, {sizeof(PlanRecord)});
    if (reinterpret_cast<uintptr_t>(record.data) % alignof(PlanRecord) != 0) {
      check.fail("record", "be aligned", "a view at an odd offset");
    }
    return record.data;
  }

  uint64_t tag_ = kTag;
  Object object_;
};

// A GPU's index, or -1 for the CPU.
inline Device read_device(Call& call) {
  const int gpu = call.int32("device");
  return gpu < 0 ? Device{} : Device{DeviceType::kCuda, gpu};
}

// An int from 1, or None for 0.
inline int read_optional_size(Call& call, const char* op, const char* name) {
  if (call.skip_none()) return 0;
  const int size = call.int32(name);
  if (size < 1) Checker(op, {}).fail(name, "be positive or None", std::to_string(size));
  return size;
}

inline AttentionScale read_scale(Call& call, const char* name) {
  if (call.next_is_tensor()) return {1, call.tensor(name)};
  return {static_cast<float>(call.real(name)), {}};
}

// qo_indptr, or the rows of every request.
template <class Batch>
void read_rows(Call& call, Batch& batch) {
  if (call.next_is_tensor()) {
    batch.qo_indptr = call.tensor("qo_indptr");
  } else {
    batch.query_len = call.int32("qo_indptr, if not a tensor,");
  }
}

// The same, or None for equal shares.
template <class Batch>
void read_rows_or_shares(Call& call, Batch& batch) {
  if (!call.skip_none()) return read_rows(call, batch);
  batch.query_len = AttentionBatch::kEqualShares;
}

}  // namespace octavo::binding
