// Lengths that lie on the host travel as kernel parameters, which the launch copies, so the caller
// may overwrite them at once and nothing waits.
#pragma once

#include <cstdint>

#include "batch/lengths.h"
#include "octavo/tensor.h"

namespace octavo::batch {

// A launch's cost grows with its parameters, which may total 32,764 bytes.
inline constexpr int kFewValues = 640;
inline constexpr int kSomeValues = 2560;
inline constexpr int kMostValues = 7936;

// Where each array starts among the values, or -1 if it lies on the device.
struct Starts {
  int qo_indptr = -1;
  int kv_indptr = -1;
  int counts = -1;
  int global_kv_lens = -1;
};

// The arrays that lie on the host, end to end as int32.
class HostLengths {
 public:
  HostLengths(const Lengths& lengths, OnHost on_host);

  int size() const { return size_; }
  Starts starts() const { return starts_; }
  void copy_to(int32_t* values) const;
  // Writes them to device memory, by as many launches as it takes.
  void stage(int32_t* staging, Stream stream) const;

 private:
  int add(const IndexView& array);

  IndexView arrays_[4];
  int num_arrays_ = 0;
  int size_ = 0;
  Starts starts_;
};

// A member of a kernel's __grid_constant__ parameter.
template <int kValues>
struct Carried {
  Starts starts;
  const int32_t* staged;  // Where the values lie if they did not fit.
  int32_t values[kValues];

  // `staging` has room for 3 * requests + 2 values, and for the global lengths if any.
  void load(const HostLengths& host, int32_t* staging, Stream stream) {
    starts = host.starts();
    staged = host.size() > kValues ? staging : nullptr;
    if (staged == nullptr) return host.copy_to(values);
    host.stage(staging, stream);
  }

  // Points the host's arrays at their copies.
  __device__ void redirect(Lengths& lengths) const {
    const int32_t* base = staged != nullptr ? staged : values;
    const auto point = [&](IndexView& view, int start) {
      if (start >= 0) view = {base + start, view.size, 1, false, view.present};
    };
    point(lengths.qo_indptr, starts.qo_indptr);
    point(lengths.kv_indptr, starts.kv_indptr);
    point(lengths.kv_lens, starts.counts);
    point(lengths.last_page_lens, starts.counts);
    point(lengths.global_kv_lens, starts.global_kv_lens);
  }
};

// Calls body<kValues>() with the cheapest capacity for these lengths.
template <class Body>
void with_capacity(const HostLengths& host, const Body& body) {
  if (host.size() <= kFewValues || host.size() > kMostValues) {
    return body.template operator()<kFewValues>();
  }
  if (host.size() <= kSomeValues) return body.template operator()<kSomeValues>();
  body.template operator()<kMostValues>();
}

}  // namespace octavo::batch
