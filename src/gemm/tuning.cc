#include "gemm/tuning.h"

#include <bit>

#include "core/gpu.h"
#include "gemm/backends.h"
#include "octavo/runtime.h"

namespace octavo::gemm::tuning {
namespace {

thread_local bool tunes = false;

int32_t type_code(DType dtype) {
  if (dtype == DType::kFloat16) return 0;
  return dtype == DType::kBFloat16 ? 1 : 2;
}

int32_t scales_code(const Params& p) {
  if (p.b_scales.data == nullptr) return 0;
  return p.a_scales.column_stride == 0 && p.b_scales.column_stride == 0 ? 1 : 2;
}

int32_t bucket(int count) { return static_cast<int32_t>(std::bit_ceil<uint32_t>(count)); }

}  // namespace

Key key_of(const Params& p, int gpu) {
  return {gpu,
          p.offsets.present ? 1 : 0,
          type_code(p.b.dtype),
          type_code(p.out.dtype),
          scales_code(p),
          p.gated() ? 1 : 0,
          bucket(p.num_groups),
          bucket(p.rows),
          p.n,
          p.k};
}

size_t Table::Hash::operator()(const Key& key) const {
  uint64_t hash = 0;
  for (const int32_t field : key) {
    hash = (std::rotl(hash, 23) ^ static_cast<uint32_t>(field)) * 0x9E3779B97F4A7C15U;
  }
  return hash;
}

std::optional<int> Table::find(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = variants_.find(key);
  return found == variants_.end() ? std::nullopt : std::optional(found->second);
}

bool Table::set(const Key& key, int variant) {
  const std::lock_guard lock(mutex_);
  if (variants_.size() == kCapacity && !variants_.contains(key)) return false;
  variants_[key] = variant;
  size_.store(variants_.size(), std::memory_order_relaxed);
  return true;
}

std::vector<std::pair<Key, int>> Table::entries() const {
  const std::lock_guard lock(mutex_);
  return {variants_.begin(), variants_.end()};
}

void Table::clear() {
  const std::lock_guard lock(mutex_);
  variants_.clear();
  size_.store(0, std::memory_order_relaxed);
}

Table& table() {
  // Never destroyed, since other threads may still multiply while the process exits.
  static auto* const kTable = new Table;
  return *kTable;
}

bool is_on() { return tunes; }
bool turn_on(bool on) { return std::exchange(tunes, on); }

std::vector<const char*> variant_names() {
  std::vector<const char*> names;
  if constexpr (gpu::kBuilt) {
    names.resize(sm90::num_variants());
    for (size_t i = 0; i < names.size(); ++i) names[i] = sm90::variant_name(static_cast<int>(i));
  }
  return names;
}

int first_of_model(int device) {
  static const std::vector<GpuInfo> kGpus = gpus();
  for (int other = 0; other < device; ++other) {
    if (kGpus[other].name == kGpus[device].name && kGpus[other].num_sms == kGpus[device].num_sms) {
      return other;
    }
  }
  return device;
}

}  // namespace octavo::gemm::tuning
