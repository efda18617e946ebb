// Chain speculative sampling: every block of a cluster judges the draft for itself, then together
// they draw the last token from what the target has over the draft at the first rejection.
#include "ptx/grid.cuh"
#include "sampling/cuda/row.cuh"
#include "sampling/draft_rules.h"

namespace octavo::sampling::cuda {
namespace {

// target - draft, or the target alone. As with any probabilities, only positive ones count.
template <class T>
struct Residual {
  using Item = T;
  static constexpr int kStepsInFlight = 2;

  struct Fetched {
    Packs<T> target;
    Packs<T> draft;
  };

  const T* target;
  const T* draft;
  int length;

  __device__ bool is_plain() const { return gpu::all_aligned(16, target, draft); }

  template <bool kPlain>
  __device__ __forceinline__ Fetched fetch(int token) const {
    return {Packs<T>::template fetch<kPlain>(target, token, length),
            draft != nullptr ? Packs<T>::template fetch<kPlain>(draft, token, length) : Packs<T>{}};
  }

  template <bool kPlain>
  __device__ __forceinline__ void decode(const Fetched& fetched, int /*token*/,
                                         LaneScores& x) const {
    LaneScores less;
    fetched.target.unpack(x);
    fetched.draft.unpack(less);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) x[i] -= less[i];
  }

  __device__ __forceinline__ float at(int token) const {
    if (token >= length) return -kInfinity;
    return gpu::to_float(target[token]) - (draft != nullptr ? gpu::to_float(draft[token]) : 0.0F);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    verify_draft_kernel(const __grid_constant__ DraftParams p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const int request = Cluster::row();
  if (request >= live_rows(p.row_count, p.num_rows)) return;
  const bool leads = Cluster::rank() == 0;
  const Philox random = p.random.at(request);

  // Each warp judges all steps, 32 at a time. The step after the last has no token.
  int accepted = -1;
  int passed = 0;
  bool rejected = false;
  for (int base = 0; base <= p.num_steps; base += 32) {
    const Verdict verdict =
        judge<T>(p, request, min(base + lane_id(), p.num_steps), random,
                 {p.faults, leads && warp_id() == 0}, [](T x) { return gpu::to_float(x); });
    const unsigned stops = __ballot_sync(kAllLanes, verdict != Verdict::kPassed);
    const unsigned rejections = __ballot_sync(kAllLanes, verdict == Verdict::kRejected);
    passed += __popc(~stops);
    if (accepted < 0 && stops != 0) {
      const int lane = __ffs(static_cast<int>(stops)) - 1;
      accepted = base + lane;
      rejected = (rejections >> lane & 1) != 0;
    }
  }

  const Filters plain = plain_probabilities();
  Row<Residual<T>> row;
  // If the target has nothing over the draft, which rounding allows, the target itself serves.
  // That is rare, so the other blocks do not stay for it.
  for (bool alone = false;; alone = true, rejected = false) {
    const Residual<T> scores{target_row<T>(p, request, accepted),
                             rejected ? draft_row<T>(p, request, accepted) : nullptr, p.vocabulary};
    if (!row.scan(scores, plain, true, false, alone)) return;
    if (!rejected || !is_empty(plain, row.best())) break;
    __syncthreads();
  }
  const int token = draw_last_token(row, random);
  for (int step = thread_id(); step <= p.num_steps; step += kThreads) {
    write_draft_step(p, request, step, accepted, token);
  }
  if (thread_id() == 0) {
    add_to(p.num_accepted, request, accepted);
    add_to(p.num_passed, request, passed);
  }
}

}  // namespace

void verify_draft(const DraftParams& params, Stream stream) {
  gpu::with_float_type(params.dtype, [&]<class T>(T) {
    const auto row_bytes = static_cast<int64_t>(2 * sizeof(T) * params.vocabulary);
    gpu::launch<verify_draft_kernel<T>>(
        row_launch(params.num_rows, row_bytes, sizeof(RowSmem), stream), params);
  });
}

}  // namespace octavo::sampling::cuda
