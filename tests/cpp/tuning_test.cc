// The tuner's table stays bounded and quick, however it is used.
#include "gemm/tuning.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace octavo::gemm::tuning {
namespace {

Params product(int rows, int n) {
  Params p{.rows = rows, .n = n, .k = 7168};
  p.b.dtype = DType::kFloat8E4M3;
  p.out.dtype = DType::kBFloat16;
  return p;
}

void fill(Table& table) {
  for (int i = 0; i < static_cast<int>(Table::kCapacity); ++i) {
    ASSERT_TRUE(table.set(key_of(product(1 << i % 16, 128 * (i / 16 + 1)), 0), i));
  }
}

TEST(Tuning, RowsRoundUpToAPowerOfTwo) {
  EXPECT_EQ(key_of(product(33, 128), 0), key_of(product(64, 128), 0));
  EXPECT_NE(key_of(product(64, 128), 0), key_of(product(65, 128), 0));
  EXPECT_NE(key_of(product(64, 128), 0), key_of(product(64, 136), 0));
  EXPECT_NE(key_of(product(64, 128), 0), key_of(product(64, 128), 1));
}

TEST(Tuning, AFullTableKeepsItsEntries) {
  Table table;
  fill(table);
  EXPECT_FALSE(table.set(key_of(product(1, 8), 0), 1));
  EXPECT_EQ(table.find(key_of(product(1, 8), 0)), std::nullopt);
  EXPECT_EQ(table.find(key_of(product(3, 256), 0)), 18);
  EXPECT_TRUE(table.set(key_of(product(3, 256), 0), 5));
  EXPECT_EQ(table.find(key_of(product(4, 256), 0)), 5);
  EXPECT_EQ(table.size(), Table::kCapacity);
}

TEST(Tuning, ALookUpTakesUnderAMicrosecondAfterAMillionOthers) {
  constexpr int kBurst = 1000;
  Table table;
  fill(table);
  double least = 1;  // The best of the late bursts, so that a busy machine does not count.
  int hits = 0;
  for (int burst = 0; burst < 1100; ++burst) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kBurst; ++i) {
      hits += table.find(key_of(product(burst + i + 1, 64 * (i % 512 + 1)), 0)) ? 1 : 0;
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    if (burst >= 1000) least = std::min(least, taken.count() / kBurst);
  }
  RecordProperty("nanoseconds", static_cast<int>(least * 1e9));
  EXPECT_EQ(hits, 1100 * kBurst / 2);
  EXPECT_LT(least, 1e-6);
  EXPECT_EQ(table.size(), Table::kCapacity);
}

TEST(Tuning, OnlyTheThreadThatAskedTunes) {
  const bool before = turn_on(true);
  std::thread([] { EXPECT_FALSE(is_on()); }).join();
  EXPECT_TRUE(turn_on(before));
}

}  // namespace
}  // namespace octavo::gemm::tuning
