#include "octavo/tensor.h"

#include <gtest/gtest.h>

#include "octavo/error.h"

namespace octavo {
namespace {

TEST(Tensor, SelectAndUnsqueezeKeepTheElements) {
  std::array<float, 24> values{};
  const Tensor row = Tensor::dense(values.data(), DType::kFloat32, {2, 3, 4}).select(1, 2);
  EXPECT_EQ(row.data, &values[8]);
  EXPECT_FALSE(row.is_dense());

  const Tensor wider = row.unsqueeze(2);
  EXPECT_EQ(wider.rank, 3);
  EXPECT_EQ(wider.numel(), 8);
  EXPECT_EQ(wider.shape[2], 1);
  EXPECT_EQ(wider.strides[0], 12);
  EXPECT_EQ(wider.strides[1], 1);
}

TEST(Tensor, RefusesAxesThatItDoesNotHave) {
  const Tensor matrix = Tensor::dense(nullptr, DType::kFloat32, {2, 3});
  EXPECT_THROW(matrix.select(2, 0), Error);
  EXPECT_THROW(matrix.select(-1, 0), Error);
  EXPECT_THROW(matrix.unsqueeze(3), Error);
  EXPECT_THROW(Tensor{}.unsqueeze(0), Error);
  EXPECT_THROW(Tensor::dense(nullptr, DType::kFloat32, {1, 1, 1, 1, 1, 1}).unsqueeze(0), Error);
  EXPECT_THROW(Tensor::dense(nullptr, DType::kFloat32, {1, 1, 1, 1, 1, 1, 1}), Error);
}

}  // namespace
}  // namespace octavo
