// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "sampling/views.h"

namespace octavo::sampling {

struct RandomBits {
  uint64_t first;
  uint64_t second;
};

// The random numbers of one row. The counter is (offset, stream, round), so a row may use any
// number of rounds without reaching the numbers of the next offset.
struct Philox {
  uint64_t seed;
  uint64_t offset;
  uint32_t stream;

  OCTAVO_HD RandomBits operator()(uint32_t round) const {
    // torch leaves the counter's top bit clear, so we never repeat the numbers that it draws from
    // the same generator.
    auto a = static_cast<uint32_t>(offset);
    auto b = static_cast<uint32_t>(offset >> 32);
    uint32_t c = stream;
    uint32_t d = round | 0x80000000U;
    auto key_low = static_cast<uint32_t>(seed);
    auto key_high = static_cast<uint32_t>(seed >> 32);
    for (int i = 0; i < 10; ++i) {
      const uint64_t left = uint64_t{0xD2511F53} * a;
      const uint64_t right = uint64_t{0xCD9E8D57} * c;
      a = static_cast<uint32_t>(right >> 32) ^ b ^ key_low;
      b = static_cast<uint32_t>(right);
      c = static_cast<uint32_t>(left >> 32) ^ d ^ key_high;
      d = static_cast<uint32_t>(left);
      key_low += 0x9E3779B9;
      key_high += 0xBB67AE85;
    }
    return {uint64_t{b} << 32 | a, uint64_t{d} << 32 | c};
  }
};

struct RandomParams {
  IntPerRow seed;
  IntPerRow offset;
  bool shared_seed = true;

  OCTAVO_HD Philox at(int64_t row) const {
    return {static_cast<uint64_t>(seed[row]), static_cast<uint64_t>(offset[row]),
            shared_seed ? static_cast<uint32_t>(row) : 0};
  }
};

// Maps random bits evenly onto [0, bound).
OCTAVO_HD uint64_t uniform_below(uint64_t bits, uint64_t bound) {
#ifdef __CUDA_ARCH__
  return __umul64hi(bits, bound);
#else
  return static_cast<uint64_t>(static_cast<__uint128_t>(bits) * bound >> 64);
#endif
}

}  // namespace octavo::sampling
