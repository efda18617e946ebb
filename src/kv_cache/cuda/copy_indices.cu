// Several vectors in one launch, a row of blocks for each. Values on the host travel as kernel
// parameters, which the launch copies, so nothing waits and the caller may overwrite them at once.
#include <algorithm>
#include <cstring>

#include "core/cuda/launch.cuh"
#include "kv_cache/copy_indices.h"
#include "ptx/grid.cuh"

namespace octavo::kv_cache {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocks = 256;
constexpr int kMaxVectors = 4;
// A launch's cost grows with its parameters, which may total 32,764 bytes.
constexpr int kMostBytes = 32000;

template <int kBytes>
struct CopyArgs {
  VectorCopy copies[kMaxVectors];
  int offsets[kMaxVectors];  // In `payload`, of the values that came from the host.
  alignas(int64_t) char payload[kBytes];
};

template <int kBytes>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ CopyArgs<kBytes> args) {
  const VectorCopy& copy = args.copies[blockIdx.y];
  IndexView from = copy.from;
  if (copy.from_host) from.data = args.payload + args.offsets[blockIdx.y];
  ptx::wait_for_prior_grid();
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < from.size; i += gridDim.x * kThreads) {
    copy.put(i, from[i]);
  }
}

int64_t bytes_each(bool wide) { return wide ? sizeof(int64_t) : sizeof(int32_t); }

int64_t payload_bytes(const VectorCopy& copy) {
  const int64_t bytes = copy.from.size * bytes_each(copy.from.wide);
  return copy.from_host ? round_up<int64_t>(bytes, alignof(int64_t)) : 0;
}

void pack(const IndexView& values, char* payload) {
  const int64_t each = bytes_each(values.wide);
  const int64_t run = values.stride == 1 ? values.size : 1;
  for (int64_t i = 0; i < values.size; i += run) {
    const char* source = static_cast<const char*>(values.data) + i * values.stride * each;
    std::memcpy(payload + i * each, source, run * each);
  }
}

// Collects vectors, and launches whenever the next does not fit.
class Launcher {
 public:
  explicit Launcher(Stream stream) : stream_(stream) {}

  void add(const VectorCopy& copy) {
    if (count_ == kMaxVectors || bytes_ + payload_bytes(copy) > kMostBytes) flush();
    copies_[count_++] = copy;
    bytes_ += payload_bytes(copy);
  }

  void flush() {
    if (bytes_ <= 2560) {
      launch<2560>();
    } else if (bytes_ <= 8704) {
      launch<8704>();
    } else if (bytes_ <= 17408) {
      launch<17408>();
    } else {
      launch<kMostBytes>();
    }
    count_ = 0;
    bytes_ = 0;
  }

 private:
  template <int kBytes>
  void launch() const {
    CopyArgs<kBytes> args;
    int offset = 0;
    int64_t longest = 0;
    for (int i = 0; i < count_; ++i) {
      args.copies[i] = copies_[i];
      args.offsets[i] = offset;
      if (copies_[i].from_host) {
        pack(copies_[i].from, args.payload + offset);
        args.copies[i].from.stride = 1;
      }
      offset += static_cast<int>(payload_bytes(copies_[i]));
      longest = std::max(longest, copies_[i].from.size);
    }
    const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(longest, kThreads), kMaxBlocks);
    gpu::launch<copy_kernel<kBytes>>({dim3(blocks, count_), kThreads, 0, stream_}, args);
  }

  Stream stream_;
  VectorCopy copies_[kMaxVectors];
  int count_ = 0;
  int64_t bytes_ = 0;
};

VectorCopy part_of(VectorCopy copy, int64_t begin, int64_t most) {
  copy.from.size = std::min(copy.from.size - begin, most);
  copy.from.data = static_cast<const char*>(copy.from.data) +
                   begin * copy.from.stride * bytes_each(copy.from.wide);
  copy.to.data =
      static_cast<char*>(copy.to.data) + begin * copy.to.stride * bytes_each(copy.to.wide);
  return copy;
}

}  // namespace

void copy_on_gpu(std::span<const VectorCopy> copies, Stream stream) {
  Launcher launcher(stream);
  for (const VectorCopy& copy : copies) {
    const int64_t most = copy.from_host ? kMostBytes / bytes_each(copy.from.wide) : copy.from.size;
    for (int64_t begin = 0; begin < copy.from.size; begin += most) {
      launcher.add(part_of(copy, begin, most));
    }
  }
  launcher.flush();
}

}  // namespace octavo::kv_cache
