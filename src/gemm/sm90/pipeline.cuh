// What the warps of every Hopper GEMM kernel share.
//
// Warps:     0 finds this block's tiles, 1 loads weights, 2 and 3 load rows of A and all scales
//            (load.cuh); two warpgroups multiply and store.
// Layout:    a stage holds one step of a tile: two halves of weights, then A's rows.
// Invariant: whatever lies past k is zero. Rows past a tile's end, and weights past its last
//            column, may hold anything: they reach only results that are never stored.
#pragma once

#include <cuda.h>

#include "gemm/sm90/plan.h"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"

namespace octavo::gemm::sm90 {

inline constexpr int kLoadWarps = 4;
inline constexpr int kMathWarps = 8;
inline constexpr int kThreads = 32 * (kLoadWarps + kMathWarps);
inline constexpr int kRowThreads = 64;

struct Args {
  CUtensorMap a_maps[2];  // For whole tiles, and for short ones. Unused with source_rows.
  CUtensorMap b_map;
  Params p;
  Plan plan;
  int k_bytes;
  int steps;
  int stage_bytes;
  int tile_columns;
  int column_tiles;
  Divisor cluster_rows;
  Divisor group_tiles;  // Of a whole matrix.
  Divisor groups_per_a;
  int half_start[2];  // From a tile's first column to the first row of each half in B.

  __device__ bool gathers() const { return p.source_rows != nullptr; }
  __device__ int rank() const { return static_cast<int>(blockIdx.x) & (plan.cluster() - 1); }
};

Args make_args(const Params& p, const Plan& plan);

// The steps of a tile that this block takes.
struct StepRange {
  int begin;
  int end;

  __device__ explicit StepRange(const Args& args) {
    const int shift = __ffs(args.plan.splits) - 1;
    const int split = static_cast<int>(blockIdx.x) & (args.plan.splits - 1);
    begin = split * args.steps >> shift;
    end = (split + 1) * args.steps >> shift;
  }
};

struct alignas(16) Tile {
  int first_row;
  int rows;  // Negative after the last tile. The second of two sharers may have 0.
  int column;
  int weight;
  int batch;
  int a_batch;
};

// A place in the ring of stages.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

struct Control {
  static constexpr int kTiles = 4;

  Tile tiles[kTiles];
  ptx::Barrier tile_ready[kTiles];
  ptx::Barrier tile_taken[kTiles];
  ptx::Barrier filled[kMaxStages];
  ptx::Barrier freed[kMaxStages];
  ptx::Barrier parts_landed;  // When k is split.

  // Every warp but the first takes every tile. One lane reads it, and frees its slot once the
  // shuffles show that no lane still waits. They also tell the compiler that it is uniform.
  __device__ Tile take(uint32_t count) {
    tile_ready[count % kTiles].wait(count / kTiles % 2);
    Tile tile{};
    if (threadIdx.x % 32 == 0) tile = tiles[count % kTiles];
    for (int* field :
         {&tile.first_row, &tile.rows, &tile.column, &tile.weight, &tile.batch, &tile.a_batch}) {
      *field = __shfl_sync(~0U, *field, 0);
    }
    if (threadIdx.x % 32 == 0) tile_taken[count % kTiles].arrive();
    return tile;
  }
};

// The scales of one FP8 stage.
template <int kRows>
struct alignas(8) StageScales {
  float rows[kRows];
  float halves[2];
};

// A math warp's end of the ring.
class Reader {
 public:
  __device__ Reader(const Args& args, Control& control, const char* ring)
      : args_(args),
        control_(control),
        ring_(ptx::smem_address(ring)),
        // Lane i tells sharer i. Blocks that split k have rings of their own.
        freed_(ptx::address_in_block(control.freed, args.plan.sharers == 1
                                                        ? args.rank()
                                                        : static_cast<int>(threadIdx.x % 2))) {}

  __device__ int stage() const { return at_.stage; }

  // Returns the address of the next stage, once it is full.
  __device__ uint32_t wait() {
    control_.filled[at_.stage].wait(at_.parity);
    if (args_.gathers()) ptx::fence_async_proxy();
    return ring_ + at_.stage * args_.stage_bytes;
  }
  __device__ void advance() { at_.advance(args_.plan.stages); }
  // One lane speaks for the warp. Every lane has used the stage's scales before the wgmma_wait that
  // precedes this, and the warp passes that wait together.
  __device__ void free(int stage) const {
    ptx::arrive_in_block_if(static_cast<int>(threadIdx.x % 32) < args_.plan.sharers,
                            freed_ + stage * sizeof(ptx::Barrier));
  }

 private:
  const Args& args_;
  Control& control_;
  uint32_t ring_;
  uint32_t freed_;
  Cursor at_;
};

// threadIdx.x % kCount, read anew. What follows from it is then worked out where it is needed,
// instead of holding registers through the main loop.
template <int kCount>
__device__ __forceinline__ int thread_among() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % kCount);
}

// Calls body.operator()<kRows>() with `rows` rounded up to a multiple of kRowUnit.
template <int kMaxRows, int kRows = kRowUnit, class Body>
__device__ __forceinline__ void with_rounded_rows(int rows, const Body& body) {
  if constexpr (kRows < kMaxRows) {
    if (rows > kRows) return with_rounded_rows<kMaxRows, kRows + kRowUnit>(rows, body);
  }
  body.template operator()<kRows>();
}

// The first kCount accumulators.
template <int kCount, int kAll>
__device__ __forceinline__ auto first(float (&values)[kAll]) -> float (&)[kCount] {
  static_assert(kCount <= kAll);
  return reinterpret_cast<float(&)[kCount]>(values);
}

}  // namespace octavo::gemm::sm90
