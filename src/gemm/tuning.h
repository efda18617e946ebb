// The tuner's table: which Hopper variant each kind and size of product takes.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "gemm/params.h"

namespace octavo::gemm::tuning {

// The fields of a key, in the order that python/octavo/_tuning_file.py relies on.
enum Field : uint8_t {
  kGpu,       // The first GPU of this model.
  kForm,      // 0: a batch of matrices. 1: groups of rows.
  kOperands,  // 0: float16. 1: bfloat16. 2: e4m3.
  kOutput,    // The same.
  kScales,    // 0: none. 1: the same along k. 2: for each block.
  kGated,
  kGroups,  // Rounded up to a power of two, as are the rows.
  kRows,
  kN,
  kK,
  kNumFields,
};

using Key = std::array<int32_t, kNumFields>;

// The result of a tuning that found nothing better than the default for each exact size.
inline constexpr int kDefault = -1;

Key key_of(const Params& p, int gpu);

// Threads may share it. Its lock is only ever held for one access, never while kernels are timed.
class Table {
 public:
  static constexpr size_t kCapacity = 4096;

  std::optional<int> find(const Key& key) const;
  // False if the key is new and the table is full.
  bool set(const Key& key, int variant);
  size_t size() const { return size_.load(std::memory_order_relaxed); }
  std::vector<std::pair<Key, int>> entries() const;
  void clear();

 private:
  struct Hash {
    size_t operator()(const Key& key) const;
  };

  mutable std::mutex mutex_;
  std::unordered_map<Key, int, Hash> variants_;
  std::atomic<size_t> size_{0};
};

// The process's.
Table& table();

// Whether this thread tunes the products that the table lacks. Setting returns the state before.
bool is_on();
bool turn_on(bool on);

// None in a CPU-only build.
std::vector<const char*> variant_names();

// The lowest index of a GPU with the name and the SMs of this one.
int first_of_model(int device);

}  // namespace octavo::gemm::tuning
