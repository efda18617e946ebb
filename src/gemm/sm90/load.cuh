// The warps that fill the ring.
#pragma once

#include <type_traits>

#include "gemm/sm90/schedule.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::gemm::sm90 {

// Every thread calls this first. Warps share the barriers, since lanes would set them up in turn.
template <bool kScaled>
__device__ __forceinline__ void prepare(const Args& args, Control& control, int warp) {
  static_assert(kMaxStages + Control::kTiles <= kThreads / 32);
  if (ptx::elect_one()) {
    if (warp < Control::kTiles) {
      control.tile_ready[warp].init(1);
      control.tile_taken[warp].init(kLoadWarps - 1 + kMathWarps);
      if (warp == 0) control.parts_landed.init(1);
    } else if (const int stage = warp - Control::kTiles; stage < kMaxStages) {
      const int by_tma = args.gathers() ? 1 : 2;
      control.filled[stage].init(by_tma + (kScaled || args.gathers() ? kRowThreads : 0));
      control.freed[stage].init(kMathWarps * args.plan.sharers);
    }
    ptx::fence_barrier_init();
  }
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_map(args.b_map);
    if (!args.gathers()) {
      if (args.p.rows >= args.plan.tile_rows) ptx::prefetch_map(args.a_maps[0]);
      if (args.plan.short_rows > 0) ptx::prefetch_map(args.a_maps[1]);
    }
  }
  if (args.plan.cluster() > 1) __cluster_barrier_arrive_relaxed();
  __syncthreads();
  // When k is split, only math warps reach into other blocks. But racecheck holds them here until
  // every other warp has waited too or exited, and only the first exits without their help.
  if (args.plan.sharers > 1 || (args.plan.splits > 1 && warp > 0)) __cluster_barrier_wait();
}

// `policy` is a cache policy, or nothing.
template <class... Policy>
__device__ __forceinline__ void load_weights(const Args& args, Control& control, uint32_t ring,
                                             Policy... policy) {
  const Plan& plan = args.plan;
  const StepRange steps(args);
  const int half_bytes = plan.half_rows * kStepBytes;
  const int own_half = args.rank() % 2;
  Cursor at;
  for (uint32_t count = 0;; ++count) {
    const Tile tile = control.take(count);
    if (tile.rows < 0) break;
    if (count == 0 && !args.p.only_a_is_new) {
      const int boxes = 2 * min_of(plan.prefetch_steps, steps.end - steps.begin);
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) {
        if (!ptx::elect_one()) continue;
        ptx::prefetch_tile(args.b_map, (steps.begin + box / 2) * (kStepBytes / 2),
                           tile.column + args.half_start[box % 2], tile.weight, 0,
                           ptx::evict_first_policy());
      }
      ptx::wait_for_prior_grid();
    }
#pragma unroll 2
    for (int step = steps.begin; step < steps.end; ++step) {
      control.freed[at.stage].wait(at.parity ^ 1);
      ptx::Barrier& filled = control.filled[at.stage];
      const uint32_t to = ring + at.stage * args.stage_bytes;
      const int k = step * (kStepBytes / 2);
      if (ptx::elect_one()) {
        filled.arrive_expecting(2 * half_bytes);
        if (plan.sharers > 1) {
          ptx::multicast_tile(to + own_half * half_bytes, args.b_map, filled, k,
                              tile.column + args.half_start[own_half], tile.weight, 0, 3,
                              policy...);
        } else {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            ptx::load_tile(to + half * half_bytes, args.b_map, filled, k,
                           tile.column + args.half_start[half], tile.weight, 0, policy...);
          }
        }
      }
      at.advance(plan.stages);
    }
  }
  // This block must outlive the other's last arrival on its barriers.
  if (plan.sharers > 1) {
    for (int i = 0; i < plan.stages; ++i, at.advance(plan.stages)) {
      control.freed[at.stage].wait(at.parity ^ 1);
    }
  }
}

// One thread's share of the scales of a tile: those of every 64th row, and perhaps of a half.
template <int kMaxRows>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Args& args, const Tile& tile, int thread, int step)
      : p_(args.p), thread_(thread) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int row = tile.first_row + thread + i * kRowThreads;
      wanted_[i] = thread + i * kRowThreads < tile.rows;
      if (wanted_[i] && args.gathers()) row = p_.source_rows[row];
      rows_[i] = p_.a_scales.at(tile.a_batch, row, step);
    }
    const int b_row = min_of(tile.column + args.half_start[thread % 2], p_.b_rows() - 1);
    half_ = p_.b_scales.at(tile.weight, b_row / kScaleBlock, step);
  }

  __device__ void load_step(StageScales<kMaxRows>& to) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (wanted_[i]) {
        ptx::copy_word_async(ptx::smem_address(&to.rows[thread_ + i * kRowThreads]), rows_[i]);
      }
      rows_[i] += p_.a_scales.column_stride;
    }
    if (thread_ < 2) ptx::copy_word_async(ptx::smem_address(&to.halves[thread_]), half_);
    half_ += p_.b_scales.column_stride;
  }

 private:
  static constexpr int kCount = kMaxRows / kRowThreads;
  const Params& p_;
  int thread_;
  bool wanted_[kCount];
  const char* rows_[kCount];
  const char* half_;
};

struct NoScales {
  __device__ NoScales(const Args&, const Tile&, int, int) {}
};

// Eight threads copy each row, so one thread has the same 16 bytes of every eighth row. These warps
// are bound by their instruction count, so each copy's offset is kept ready in one register.
template <int kMaxRows>
class RowGatherer {
 public:
  __device__ RowGatherer(const Args& args, const Tile& tile, int thread, int step)
      : bytes_left_(args.k_bytes - step * kStepBytes - thread % 8 * 16),
        place_(ptx::swizzled<kStepBytes>(thread / 8, thread % 8)),
        from_(args.p.a.at<uint4>(tile.a_batch, 0) + step * 8 + thread % 8) {
    const int32_t* own = args.p.source_rows + tile.first_row;
    const auto stride = static_cast<uint32_t>(args.p.a.row_stride) / 16;
#pragma unroll
    for (int i = 0; i < kMaxRows / 8; ++i) {
      offsets_[i] = tile.rows > 0 ? own[min_of(8 * i + thread / 8, tile.rows - 1)] * stride : 0;
    }
    ptx::pin(offsets_);
  }

  template <int kRows>
  __device__ void load_step(uint32_t panel) {
    uint32_t to = panel + place_;
    asm volatile("" : "+r"(to), "+l"(from_));
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      ptx::copy_async(to + i * 8 * kStepBytes, from_ + offsets_[i], bytes_left_ > 0);
    }
    from_ += 8;
    bytes_left_ -= kStepBytes;
  }

 private:
  int bytes_left_;
  uint32_t place_;
  const uint4* from_;
  uint32_t offsets_[kMaxRows / 8];  // In units of 16 bytes.
};

template <int kMaxRows, bool kScaled>
__device__ __forceinline__ void load_rows(const Args& args, Control& control, uint32_t ring,
                                          StageScales<kMaxRows>* scales, bool first_warp) {
  const Plan& plan = args.plan;
  const StepRange steps(args);
  // The next kernel starts late enough that its first loads fill the gap behind this one's last.
  constexpr int kLeadSteps = 8;
  const int release_step = max_of(steps.begin, steps.end - kLeadSteps);
  const uint32_t panels = ring + 2 * plan.half_rows * kStepBytes;
  Cursor at;
  for (uint32_t count = 0;; ++count) {
    const Tile tile = control.take(count);
    if (tile.rows < 0) break;
    const int thread = thread_among<kRowThreads>();
    std::conditional_t<kScaled, ScaleLoader<kMaxRows>, NoScales> scale_loader(args, tile, thread,
                                                                              steps.begin);
    const auto each_step = [&](bool copies, auto&& load) {
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step, at.advance(plan.stages)) {
        control.freed[at.stage].wait(at.parity ^ 1);
        if (step == release_step) ptx::release_next_grid();
        load(panels + at.stage * args.stage_bytes, step);
        if constexpr (kScaled) scale_loader.load_step(scales[at.stage]);
        if (copies) ptx::arrive_after_copies(control.filled[at.stage].address());
      }
    };
    if (args.gathers()) {
      RowGatherer<kMaxRows> gatherer(args, tile, thread, steps.begin);
      with_rounded_rows<kMaxRows>(tile.rows, [&]<int kRows>() {
        each_step(true, [&](uint32_t panel, int) { gatherer.template load_step<kRows>(panel); });
      });
    } else if (kScaled || first_warp) {
      const bool is_short = tile.rows <= plan.short_rows;
      const int box_rows = is_short ? plan.box_rows : plan.tile_rows;
      const CUtensorMap& map = args.a_maps[is_short ? 1 : 0];
      const int rows = round_up(tile.rows, box_rows);
      each_step(kScaled, [&](uint32_t panel, int step) {
        if (!first_warp || !ptx::elect_one()) return;
        control.filled[at.stage].arrive_expecting(rows * kStepBytes);
#pragma unroll 1
        for (int row = 0; row < rows; row += box_rows) {
          ptx::load_tile(panel + row * kStepBytes, map, control.filled[at.stage],
                         step * (kStepBytes / 2), tile.first_row + row, tile.a_batch, 0);
        }
      });
    }
  }
}

// The first warpgroup's whole job. Math warps need no wait for the prior grid, since they touch
// global memory only after rows of A have come.
template <int kMaxRows, bool kScaled, bool kEven>
__device__ __forceinline__ void load(const Args& args, Control& control, const char* ring,
                                     StageScales<kMaxRows>* scales, int warp) {
  if (warp == 0) {
    Scheduler<kEven>(args, control).run();
  } else if (warp == 1 && args.plan.reads_weights_once) {
    load_weights(args, control, ptx::smem_address(ring), ptx::evict_first_policy());
  } else if (warp == 1) {
    load_weights(args, control, ptx::smem_address(ring));
  } else {
    ptx::wait_for_prior_grid();
    load_rows<kMaxRows, kScaled>(args, control, ptx::smem_address(ring), scales, warp == 2);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}

}  // namespace octavo::gemm::sm90
