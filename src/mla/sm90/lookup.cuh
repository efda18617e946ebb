// How a loading warp finds its 16 rows of each block.
#pragma once

#include "mla/sm90/shared.cuh"
#include "ptx/bulk_prefetch.cuh"
#include "ptx/global.cuh"

namespace octavo::mla::sm90 {

// Lanes 0 to 15 look up a row each. The other lanes look up the same rows further on, and ask L2
// for them: shared memory holds too few keys to cover the latency of the device's memory.
template <Loader kLoader>
class Lookup {
 public:
  __device__ Lookup(const Args& args, const Segment& segment) : args_(args), segment_(segment) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    key_ = segment.key_begin + (looks_ahead()             ? args.prefetch_keys + row
                                : kLoader == Loader::kTma ? 0
                                                          : row);
    fetch();
  }

  // The place of this lane's row in the next block.
  __device__ RunParams::Place next() {
    const RunParams& p = args_.run;
    const auto entry = static_cast<int64_t>(
        p.table.wide ? uint64_t{high_} << 32 | low_ : static_cast<int64_t>(static_cast<int>(low_)));
    RunParams::Place place = p.place_of(entry, key_, 0, Unreported{});
    if (key_ >= segment_.key_end) {
      place.page = -1;
    } else if (place.page < 0 && !looks_ahead() && !(p.sparse && entry == -1)) {
      bad_key_ = key_;
    }
    key_ += kBlockKeys;
    fetch();
    return place;
  }

  // The members of a team ask for every team_size-th row each.
  __device__ void prefetch(RunParams::Place place) const {
    const Cache& cache = args_.run.cache;
    if (args_.prefetch_keys == 0 || !looks_ahead() || place.page < 0 || !asks_) return;
    constexpr int kBytes = kLoader == Loader::kWiden ? kLatent : 2 * kLatent;
    const char* latent = cache.latent.at(place.page, place.token);
    if (args_.x_bulk) {
      ptx::prefetch_range_l2(latent, kLoader == Loader::kWiden ? args_.x_bulk : kBytes + 128);
      return;
    }
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += 128) ptx::prefetch_l2(latent + offset);
    if (kLoader == Loader::kWiden) ptx::prefetch_l2(latent + kBytes - 1);
    if (cache.rotary.data != nullptr) {
      const char* rotary = cache.rotary.at(place.page, place.token);
      ptx::prefetch_l2(rotary);
      if (kLoader == Loader::kWiden)
        ptx::prefetch_l2(rotary + (cache.scales.data != nullptr ? 127 : 63));
    }
  }

  // Call once after the last `next`.
  __device__ void report_bad_entry() const {
    if (bad_key_ < 0) return;
    const RunParams& p = args_.run;
    p.place_of(segment_.entry(p, bad_key_), bad_key_, segment_.request_index, p.faults);
  }

 private:
  static __device__ bool looks_ahead() { return threadIdx.x % 32 >= 16; }

  // The entry stays as raw words until it is used, since even widening it would wait for the load.
  __device__ void fetch() {
    const IndexView& table = args_.run.table;
    const int64_t offset = segment_.first_entry + args_.run.entry_keys.divide(key_) * table.stride;
    const auto* words =
        static_cast<const uint32_t*>(table.data) + (table.wide ? 2 * offset : offset);
    if (key_ < segment_.key_end) low_ = words[0];
    if (key_ < segment_.key_end && table.wide) high_ = words[1];
  }

  const Args& args_;
  const Segment& segment_;
  const bool asks_ = (blockIdx.x + threadIdx.x % 16) % args_.run.workers.team_size == 0;
  int key_;
  int bad_key_ = -1;
  uint32_t low_ = 0;
  uint32_t high_ = 0;
};

}  // namespace octavo::mla::sm90
