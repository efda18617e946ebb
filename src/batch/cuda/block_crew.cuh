// A thread block that runs a planner's rules. All its threads make the same calls:
//   for_each(n, f)       f(i) for each i in [0, n)
//   scan(n, value, use)  use(i, value(i), the sum of the values before i); returns the whole sum.
//                        Whoever called value(i) calls use(i) next.
// Writes made in one call are visible to everyone in the next.
#pragma once

#include <cstdint>
#include <cstring>

namespace octavo::batch {

template <class T>
__device__ T shuffle_up(const T& value, int lanes) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  for (uint32_t& word : words) word = __shfl_up_sync(~0U, word, lanes);
  T moved;
  memcpy(&moved, words, sizeof(T));
  return moved;
}

// The scan of kWarps warps, which `sync` joins. `warp_sums` is shared memory for one sum each.
template <int kWarps, class T, class Value, class Use, class Sync>
__device__ T scan_in_warps(int thread, T* warp_sums, int count, const Value& value, const Use& use,
                           const Sync& sync) {
  const int lane = thread % 32;
  const int warp = thread / 32;
  T total{};
  for (int base = 0; base < count; base += 32 * kWarps) {
    const int i = base + thread;
    const T one = i < count ? value(i) : T{};
    T through = one;
    for (int lanes = 1; lanes < 32 && lanes < count; lanes *= 2) {
      const T earlier = shuffle_up(through, lanes);
      if (lane >= lanes) through = earlier + through;
    }
    if (i < count && (lane == 31 || i + 1 == count)) warp_sums[warp] = through;
    T before = shuffle_up(through, 1);
    if (lane == 0) before = T{};
    sync();
    for (int other = 0; other < kWarps && base + 32 * other < count; ++other) {
      if (other == warp) before = total + before;
      total = total + warp_sums[other];
    }
    if (i < count) use(i, one, before);
    sync();
  }
  return total;
}

struct BlockCrew {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;

  template <class Body>
  __device__ void for_each(int count, const Body& body) const {
    for (int i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  }

  template <class Value, class Use>
  __device__ auto scan(int count, const Value& value, const Use& use) const {
    using T = decltype(value(0));
    __shared__ alignas(T) unsigned char storage[kWarps * sizeof(T)];
    return scan_in_warps<kWarps>(threadIdx.x, reinterpret_cast<T*>(storage), count, value, use,
                                 [] { __syncthreads(); });
  }
};

}  // namespace octavo::batch
