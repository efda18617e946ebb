// What the Hopper kernels can take, their variants, and the choice among them.
#include "gemm/sm90/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/cuda/launch.cuh"
#include "gemm/backends.h"

namespace octavo::gemm::sm90 {
namespace {

struct Variant {
  const char* name;
  Kernel kernel;
  int tile_rows;
  int half_rows;
  int splits;
  int sharers;
};

constexpr std::array kVariants{
    Variant{"few16", Kernel::kFewRows, 16, 64, 1, 1},
    Variant{"few16_split2", Kernel::kFewRows, 16, 64, 2, 1},
    Variant{"few16_split4", Kernel::kFewRows, 16, 64, 4, 1},
    Variant{"few16_split8", Kernel::kFewRows, 16, 64, 8, 1},
    Variant{"few32", Kernel::kFewRows, 32, 64, 1, 1},
    Variant{"few32_split2", Kernel::kFewRows, 32, 64, 2, 1},
    Variant{"few32_split4", Kernel::kFewRows, 32, 64, 4, 1},
    Variant{"few32_split8", Kernel::kFewRows, 32, 64, 8, 1},
    Variant{"few64", Kernel::kFewRows, 64, 64, 1, 1},
    Variant{"few64_split2", Kernel::kFewRows, 64, 64, 2, 1},
    Variant{"few64_split4", Kernel::kFewRows, 64, 64, 4, 1},
    Variant{"few64_split8", Kernel::kFewRows, 64, 64, 8, 1},
    Variant{"many160x256", Kernel::kManyRows, kManyRows, 128, 1, 1},
    Variant{"many160x256_pair", Kernel::kManyRows, kManyRows, 128, 1, 2},
    Variant{"many128x128", Kernel::kManyRowsFp8, kManyRowsFp8, 64, 1, 1},
    Variant{"many128x128_pair", Kernel::kManyRowsFp8, kManyRowsFp8, 64, 1, 2},
    Variant{"many128x256", Kernel::kManyRowsFp8, kManyRowsFp8, 128, 1, 1},
    Variant{"many128x256_pair", Kernel::kManyRowsFp8, kManyRowsFp8, 128, 1, 2},
};

bool is_fp8(const Params& p) { return p.a.dtype == DType::kFloat8E4M3; }
bool is_16_bits(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// Whether every row starts on a boundary of 16 bytes, and TMA can reach it.
bool rows_aligned(const Matrices& m, bool with_batches, bool with_rows) {
  const auto reachable = [](int64_t stride, int bits) {
    return stride >= 0 && stride % 16 == 0 && stride >> bits == 0;
  };
  return reinterpret_cast<uintptr_t>(m.data) % 16 == 0 &&
         (!with_batches || reachable(m.batch_stride, 40)) &&
         (!with_rows || reachable(m.row_stride, 32));
}

bool has_batches(const Params& p) { return !p.offsets.present && p.num_groups > 1; }

bool types_suit(const Params& p) {
  const bool activates_to_fp8 = p.out.dtype == DType::kFloat8E4M3 && p.epilogue != Epilogue::kNone;
  const bool out_suits = is_fp8(p) ? is_16_bits(p.out.dtype) || activates_to_fp8
                                   : is_16_bits(p.a.dtype) && p.out.dtype == p.a.dtype;
  return out_suits && p.b.dtype == p.a.dtype &&
         (p.bias.data == nullptr || is_16_bits(p.bias.dtype));
}

bool sizes_suit(const Params& p) {
  const bool needs_whole_blocks =
      p.out_scales.data != nullptr || (p.gated() && p.b_scales.row_stride != 0);
  // More than any variant has in one matrix. Kernels number tiles with an int.
  const int64_t tiles = int64_t{ceil_div(p.rows, kRowUnit) + 16} * ceil_div(p.n, 64);
  return std::min({p.rows, p.n, p.k, p.num_groups, p.num_weights}) > 0 &&
         tiles <= INT32_MAX / (has_batches(p) ? p.num_groups : 1) &&
         p.k * element_bytes(p.a.dtype) % 16 == 0 && p.n * element_bytes(p.out.dtype) % 16 == 0 &&
         (!needs_whole_blocks || p.n % kScaleBlock == 0);
}

bool layouts_suit(const Params& p) {
  const bool gathers = p.source_rows != nullptr;
  return p.b.column_stride == element_bytes(p.b.dtype) &&
         (p.bias.data == nullptr || p.bias.column_stride == 2) &&
         (!gathers || p.rows * (p.a.row_stride / 16) <= UINT32_MAX) &&
         rows_aligned(p.a, has_batches(p), p.rows > 1 || gathers) &&
         rows_aligned(p.b, p.num_weights > 1, true) &&
         rows_aligned(p.out, has_batches(p), p.rows > 1);
}

// The tile's shape, without the grid.
Plan shape_of(const Params& p, const Variant& variant) {
  Plan plan{variant.kernel, variant.tile_rows, variant.half_rows, variant.splits, variant.sharers};
  // A block of the output that shares a scale must lie in one tile.
  if (p.gated() && p.out_scales.data != nullptr) plan.half_rows = kScaleBlock;
  return plan;
}

// The most tiles that the clusters may be dealt, whatever the groups' sizes.
int64_t most_tiles(const Params& p, const Plan& plan) {
  const int64_t rows = int64_t{plan.tile_rows} * plan.sharers;
  const int64_t groups = std::min(p.num_groups, p.rows);
  const int64_t row_tiles = p.offsets.present ? groups + (p.rows - groups) / rows
                                              : p.num_groups * ceil_div<int64_t>(p.rows, rows);
  return row_tiles * ceil_div(p.n, tile_columns(p, plan));
}

// What can be said of the groups without reading their sizes.
struct Guess {
  float groups;
  float mean_rows;
  float likely_rows;  // At most.
  bool exact;

  explicit Guess(const Params& p)
      : groups(
            static_cast<float>(p.offsets.present ? std::min(p.num_groups, p.rows) : p.num_groups)),
        mean_rows(static_cast<float>(p.rows) / (p.offsets.present ? groups : 1.0F)),
        likely_rows(static_cast<float>(p.likely_group_rows > 0 ? p.likely_group_rows : p.rows)),
        exact(!p.offsets.present || groups == 1) {}

  bool few_rows() const { return likely_rows <= kFewRows || (!exact && mean_rows <= 24); }

  // The mean, for a cluster, in a group. One of unknown size ends halfway through a tile.
  float row_tiles(const Plan& plan) const {
    const auto rows = static_cast<float>(plan.tile_rows * plan.sharers);
    if (exact || likely_rows <= rows) return std::ceil(mean_rows / rows);
    return std::max(mean_rows / rows + 0.5F, 1.0F + 0.25F * mean_rows / rows);
  }
};

// The cycles that the math warps need for a step of a tile, as measured on an H100.
float multiply_cycles(const Params& p, const Plan& plan, float rows) {
  if (plan.kernel == Kernel::kManyRows) return 250.0F + 7.0F * rows;
  if (plan.kernel == Kernel::kFewRows) {
    return static_cast<float>(plan.half_rows) / 64 * (is_fp8(p) ? 320 + 4 * rows : 200 + 2 * rows);
  }
  if (plan.half_rows == 64) return rows > 64 ? 670 : 570;
  return rows > 64 ? 1130 : 980;
}

// An estimate of a variant's time in cycles.
float cost_of(const Params& p, const Guess& guess, const Plan& plan, int num_sms) {
  constexpr float kMemoryBytes = 1750;  // In a cycle, for the whole GPU.
  constexpr float kCacheBytes = 4600;   // From L2.
  constexpr float kBlockBytes = 60;     // Into one SM.
  const auto sharers = static_cast<float>(plan.sharers);
  const float row_tiles = guess.row_tiles(plan);
  const float rows = guess.mean_rows / row_tiles / sharers;
  const auto weights = static_cast<float>(2 * plan.half_rows);
  const auto column_tiles = static_cast<float>(ceil_div(p.n, tile_columns(p, plan)));
  const float blocks = guess.groups * row_tiles * column_tiles * static_cast<float>(plan.cluster());
  // Large clusters leave some SMs unused.
  const auto usable = static_cast<float>(plan.splits > 2 ? num_sms * 7 / 8 : num_sms);

  const float step =
      std::max({multiply_cycles(p, plan, rows), (weights + rows) * kStepBytes / kBlockBytes,
                (weights / sharers + rows) * kStepBytes * std::min(blocks, usable) / kCacheBytes});
  const auto steps = static_cast<float>(num_steps(p));
  const float exchange = plan.splits > 1 ? 1600 + 200 * static_cast<float>(plan.splits) : 0;
  const float ending = 500 + rows * weights / 16 + exchange;
  // Blocks that stream the same weights, each at its own pace, fetch some of them twice.
  // Those of a dense product mostly keep in step.
  const float drift = guess.exact ? 0.25F : 1.0F;
  const float again = plan.kernel == Kernel::kFewRows ? (row_tiles - 1) * drift : 0;
  const float busy = std::ceil(blocks / usable) * (1 + 0.1F * std::min(again, 3.0F)) *
                     (std::ceil(steps / static_cast<float>(plan.splits)) * step + ending);
  const float memory = std::min(guess.groups, static_cast<float>(p.num_weights)) * column_tiles *
                       weights * steps * kStepBytes / kMemoryBytes *
                       (1 + 0.35F * std::min(again, 1.0F));
  // Sharing pays where both blocks are sure to have rows.
  const bool both_busy = guess.exact && guess.mean_rows > static_cast<float>(plan.tile_rows);
  const float sharing = (sharers - 1) * (both_busy ? -500.0F : 500.0F);
  return std::max(busy, memory) + 0.2F * std::min(busy, memory) + exchange / 2 + sharing;
}

// Whether the default may be this variant. With few rows, one tile should hold them if one can.
bool is_candidate(const Guess& guess, const Variant& variant) {
  if (variant.kernel != Kernel::kFewRows) {
    return !guess.few_rows() || (guess.exact && guess.mean_rows > 32);
  }
  return variant.tile_rows == kFewRows || guess.mean_rows <= static_cast<float>(variant.tile_rows);
}

// Whether a block can tell its tiles before the prior grid has ended.
bool knows_tiles(const Params& p) {
  return !p.offsets.present && !p.weight_ids.present && !p.num_rows.present;
}

int count_sms() { return gpu::facts(gpu::current_device()).num_sms; }

Plan make_plan(const Params& p, int variant) {
  Plan plan = shape_of(p, kVariants[variant]);
  const int64_t tiles = most_tiles(p, plan);
  const int num_sms = count_sms();
  const int64_t clusters =
      plan.splits > 1 ? tiles : std::min<int64_t>(tiles, num_sms / plan.sharers);
  plan.blocks = static_cast<int>(clusters) * plan.cluster();
  const Guess guess(p);
  const auto cluster_rows = static_cast<float>(plan.tile_rows * plan.sharers);
  // Such weights leave L2 first, which is slower if written rows already crowd it.
  plan.reads_weights_once =
      guess.mean_rows <= (guess.exact ? 1.0F : 0.82F) * cluster_rows &&
      guess.mean_rows <= static_cast<float>(num_steps(p)) * (p.gated() ? 16 : 8);
  plan.stages = plan.half_rows == 128 ? 4 : kMaxStagesOfManyRows;
  if (plan.kernel == Kernel::kFewRows) {
    // 128 KB of weights in flight; more is slower.
    if (plan.half_rows == 64) plan.stages = kMaxStages;
    // Where one wave fills most SMs a shorter ring is enough, and lets the next kernel start.
    plan.leaves_room =
        knows_tiles(p) && tiles * plan.splits <= num_sms && 2 * plan.blocks > num_sms;
    if (plan.leaves_room) plan.stages = std::min(plan.stages, 5);
  }
  // More is slower where other lines crowd L2.
  if (knows_tiles(p) && plan.reads_weights_once) plan.prefetch_steps = 2;
  // A box should not reach past A: when all blocks fill rows with zeros, each takes about 28
  // cycles.
  if (!p.offsets.present && plan.kernel != Kernel::kManyRows) {
    plan.short_rows = p.rows % plan.tile_rows;
    if (plan.short_rows > 0) plan.box_rows = plan.short_rows;
  } else {
    plan.short_rows = plan.tile_rows - 1;
  }
  return plan;
}

}  // namespace

bool can_run(const Params& p) {
  return !p.b_scale_per_row && !p.gate_by_erf && types_suit(p) && sizes_suit(p) && layouts_suit(p);
}

int num_variants() { return kVariants.size(); }

const char* variant_name(int variant) { return kVariants[variant].name; }

bool variant_fits(const Params& p, int variant) {
  const Variant& v = kVariants[variant];
  if (v.kernel == Kernel::kManyRows) return !is_fp8(p);
  if (v.kernel == Kernel::kManyRowsFp8) return is_fp8(p) && (v.half_rows == 128 || !p.gated());
  // Splitting k pays only while tiles are few.
  return v.splits == 1 ||
         (num_steps(p) >= v.splits && most_tiles(p, shape_of(p, v)) * v.splits <= 1024);
}

int default_variant(const Params& p) {
  const int num_sms = count_sms();
  const Guess guess(p);
  int best = 0;
  float least = std::numeric_limits<float>::infinity();
  for (int variant = 0; variant < num_variants(); ++variant) {
    if (!is_candidate(guess, kVariants[variant]) || !variant_fits(p, variant)) continue;
    const float cost = cost_of(p, guess, shape_of(p, kVariants[variant]), num_sms);
    if (cost < least) {
      least = cost;
      best = variant;
    }
  }
  return best;
}

void launch(const Params& p, int variant, Stream stream) {
  const Plan plan = make_plan(p, variant);
  switch (plan.kernel) {
    case Kernel::kFewRows: return launch_few_rows(p, plan, stream);
    case Kernel::kManyRows: return launch_many_rows(p, plan, stream);
    case Kernel::kManyRowsFp8: return launch_many_rows_fp8(p, plan, stream);
  }
}

}  // namespace octavo::gemm::sm90
