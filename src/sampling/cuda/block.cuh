// Sums, scans and broadcasts over the block that works on one row. Each costs one barrier.
#pragma once

#include <cstdint>
#include <cstring>

namespace octavo::sampling::cuda {

inline constexpr int kThreads = 512;
inline constexpr int kWarps = kThreads / 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Opaque, or the compiler computes all that follows from it ahead of every loop, and spills it.
__device__ __forceinline__ int thread_id() {
  unsigned id = threadIdx.x;
  asm volatile("" : "+r"(id));
  __builtin_assume(id < kThreads);
  return static_cast<int>(id);
}

__device__ __forceinline__ int lane_id() { return thread_id() % 32; }
__device__ __forceinline__ int warp_id() { return thread_id() / 32; }

__device__ __forceinline__ int bit_width(uint32_t x) { return 32 - __clz(static_cast<int>(x)); }

// Over each aligned run of kLanes lanes.
template <int kLanes, class T>
__device__ __forceinline__ T lanes_sum(T x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

template <int kLanes>
__device__ __forceinline__ float lanes_max(float x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// Inclusive.
template <int kLanes, class T>
__device__ __forceinline__ T lanes_scan(T x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, x, step, kLanes);
    if (lane_id() % kLanes >= step) x += earlier;
  }
  return x;
}

__device__ __forceinline__ uint32_t warp_sum(uint32_t x) { return __reduce_add_sync(kAllLanes, x); }

// In three pieces, each with room for its carries.
__device__ __forceinline__ uint64_t warp_sum(uint64_t x) {
  const auto piece = [x](int shift) {
    return uint64_t{warp_sum(static_cast<uint32_t>(x >> shift) & 0xFFFFFF)} << shift;
  };
  return piece(0) + piece(24) + piece(48);
}

template <class T>
struct Prefix {
  T before;  // The sum over earlier threads.
  T total;
};

// Two sets of slots take turns, so an operation may start while slow threads still read the last.
class Block {
 public:
  struct Slots {
    uint64_t of_warp[2][kWarps];
  };

  __device__ explicit Block(Slots& slots) : slots_(slots) {}

  template <class T>
  __device__ __forceinline__ T sum(T x) {
    return warp_sum(exchange(warp_sum(x), T{0}));
  }

  template <class T>
  __device__ __forceinline__ Prefix<T> scan(T x) {
    const T through = lanes_scan<32>(x);
    const T of_warp = exchange(through, T{0});
    return {warp_sum(lane_id() < warp_id() ? of_warp : T{0}) + through - x, warp_sum(of_warp)};
  }

  // The largest x and the largest y.
  __device__ __forceinline__ int2 max(int2 v) {
    const auto of_lanes = [](int2 u) {
      return int2{__reduce_max_sync(kAllLanes, u.x), __reduce_max_sync(kAllLanes, u.y)};
    };
    return of_lanes(exchange(of_lanes(v), int2{INT32_MIN, INT32_MIN}));
  }

  // Exactly one thread is the owner.
  template <class T>
  __device__ __forceinline__ T broadcast(bool owner, const T& value) {
    static_assert(sizeof(T) <= sizeof(uint64_t) * kWarps);
    T* slot = reinterpret_cast<T*>(next_slots());
    if (owner) *slot = value;
    __syncthreads();
    return *slot;
  }

 private:
  __device__ __forceinline__ uint64_t* next_slots() {
    turn_ ^= 1;
    return slots_.of_warp[turn_];
  }

  // Gives lane w the value of warp w's last lane, and the spare lanes `fill`.
  template <class T>
  __device__ __forceinline__ T exchange(T value, T fill) {
    T* slots = reinterpret_cast<T*>(next_slots());
    if (lane_id() == 31) slots[warp_id()] = value;
    __syncthreads();
    return lane_id() < kWarps ? slots[lane_id()] : fill;
  }

  Slots& slots_;
  int turn_ = 0;
};

}  // namespace octavo::sampling::cuda
