// The sort and the weighted sum of an MoE layer, on the CPU.
#include <algorithm>
#include <array>

#include "core/any_float.h"
#include "core/parallel_rows.h"
#include "moe/params.h"
#include "octavo/limits.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moe/cpu/pairs.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::moe::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

template <class T>
void sum_token_as(const SumParams& p, int token) {
  std::array<const T*, limits::kMaxExpertsPerToken> results{};
  std::array<float, limits::kMaxExpertsPerToken> weights{};
  int terms = 0;
  for (int slot = 0; slot < p.choices.top_k.value(); ++slot) {
    const int row = p.row_of(token, slot, true);
    if (row < 0) continue;
    results[terms] = p.results.at<T>(0, row);
    weights[terms++] = read_float(p.weights.at(0, token), p.weights.dtype, slot);
  }
  const sv::Tag d;
  for (int column = 0; column < p.hidden; column += sv::kLanes) {
    const int left = p.hidden - column;
    auto sum = hn::Zero(d);
    for (int i = 0; i < terms; ++i) {
      sum = hn::MulAdd(sv::load_n(d, results[i] + column, left), hn::Set(d, weights[i]), sum);
    }
    sv::store_n(d, sum, p.out.at<T>(0, token) + column, left);
  }
}

}  // namespace

void sum_token(const SumParams& p, int token) {
  if (p.out.dtype == DType::kFloat16) return sum_token_as<Half>(p, token);
  sum_token_as<BFloat16>(p, token);
}

}  // namespace octavo::moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::moe {

void sort_on_cpu(const SortParams& p) {
  const Choices& choices = p.choices;
  const int top_k = choices.top_k.value();
  const auto for_each_pair = [&](const auto& visit) {
    for (int token = 0; token < choices.live_tokens(); ++token) {
      for (int slot = 0; slot < top_k; ++slot) {
        const uint64_t expert = choices.local(choices.id(token, slot));
        if (expert < static_cast<uint64_t>(choices.count)) visit(token, slot, expert);
      }
    }
  };
  std::array<int32_t, limits::kMaxExperts> next{};
  for_each_pair([&](int, int, uint64_t expert) { ++next[expert]; });
  p.offsets[0] = 0;
  for (int expert = 0; expert < choices.count; ++expert) {
    p.offsets[expert + 1] = p.offsets[expert] + next[expert];
    next[expert] = p.offsets[expert];
  }
  for_each_pair([&](int token, int slot, uint64_t expert) {
    p.token_of_row[next[expert]] = token;
    p.row_of_pair[token * top_k + slot] = next[expert]++;
  });
}

void sum_on_cpu(const SumParams& p) {
  const auto run = OCTAVO_SIMD_DISPATCH(sum_token);
  parallel_rows(p.choices.live_tokens(), p.hidden * p.choices.top_k.value(),
                [&](int begin, int end) {
                  for (int token = begin; token < end; ++token) run(p, token);
                });
}

}  // namespace octavo::moe
#endif
