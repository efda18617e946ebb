// Attention through the public C++ API alone. The Python suite covers its cases.
#include "octavo/attention.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "octavo/error.h"

namespace octavo {
namespace {

constexpr int64_t kDim = 64;
constexpr int64_t kPageSize = 4;
constexpr int64_t kKeys = 7;

class OneDecode : public ::testing::Test {
 protected:
  void SetUp() override {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the case must repeat.
    std::normal_distribution<float> normal;
    for (float& value : q_) value = normal(random);
    for (int64_t i = 0; i < kKeys * kDim; ++i) {
      k_[place_of(i / kDim) + i % kDim] = normal(random);
      v_[place_of(i / kDim) + i % kDim] = normal(random);
    }
    batch_.kv_lens = Tensor::dense(&kv_len_, DType::kInt32, {1});
    batch_.page_table = Tensor::dense(pages_.data(), DType::kInt32, {1, 2});
    args_.q = Tensor::dense(q_.data(), DType::kFloat32, {1, 1, kDim});
    args_.kv.k = Tensor::dense(k_.data(), DType::kFloat32, {3, kPageSize, 1, kDim});
    args_.kv.v = Tensor::dense(v_.data(), DType::kFloat32, {3, kPageSize, 1, kDim});
    args_.out = Tensor::dense(out_.data(), DType::kFloat32, {1, 1, kDim});
    args_.page_table = batch_.page_table;
  }

  int64_t place_of(int64_t key) const {
    return (pages_[key / kPageSize] * kPageSize + key % kPageSize) * kDim;
  }

  static Tensor bytes(std::vector<uint8_t>& buffer) {
    return Tensor::dense(buffer.data(), DType::kUInt8, {static_cast<int64_t>(buffer.size())});
  }

  void plan_and_run() {
    attention_.plan(bytes(state_), bytes(scratch_), batch_);
    attention_.run(bytes(state_), bytes(scratch_), args_);
  }

  void expect_the_reference() const {
    std::vector<double> sums(kDim);
    double total = 0;
    for (int64_t key = 0; key < kKeys; ++key) {
      double score = 0;
      for (int64_t i = 0; i < kDim; ++i) score += double{q_[i]} * k_[place_of(key) + i];
      const double weight = std::exp(score / std::sqrt(kDim));
      for (int64_t i = 0; i < kDim; ++i) sums[i] += weight * v_[place_of(key) + i];
      total += weight;
    }
    // A few float32 roundings of values near 1.
    for (int64_t i = 0; i < kDim; ++i) EXPECT_NEAR(out_[i], sums[i] / total, 2e-6);
  }

  std::vector<float> q_ = std::vector<float>(kDim);
  std::vector<float> k_ = std::vector<float>(3 * kPageSize * kDim, NAN);
  std::vector<float> v_ = k_;
  std::vector<float> out_ = std::vector<float>(kDim, NAN);
  std::vector<int32_t> pages_{2, 0};
  int32_t kv_len_ = kKeys;
  Attention attention_{{1, 1, kDim, kPageSize, 1}, {}};
  std::vector<uint8_t> state_ = std::vector<uint8_t>(attention_.state_bytes());
  std::vector<uint8_t> scratch_ = std::vector<uint8_t>(attention_.scratch_bytes(), 0xFF);
  AttentionBatch batch_;
  AttentionArgs args_;
};

TEST_F(OneDecode, MatchesTheReference) {
  plan_and_run();
  expect_the_reference();
}

TEST_F(OneDecode, ABadPageIdIsNamedAndTheNextCallWorks) {
  pages_[1] = 3;
  try {
    plan_and_run();
    FAIL() << "no error";
  } catch (const Error& error) {
    const std::string text = error.what();
    EXPECT_TRUE(
        text.starts_with("Attention.run: request 0: each page id must be from 0 to 2, got 3"))
        << text;
  }
  pages_[1] = 0;
  plan_and_run();
  expect_the_reference();
}

}  // namespace
}  // namespace octavo
