// One row of scores on the CPU: the Row of sampling/rules.h. A thread keeps one and reuses it.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "core/parallel.h"
#include "sampling/cpu/passes.h"

namespace octavo::sampling::cpu {

class Row {
 public:
  explicit Row(int max_length);

  void scan(const Source& source, Scale scale, bool with_masses);

  const float* scores() const { return staged_.get(); }
  float best() const { return best_; }
  bool saw_nan() const { return saw_nan_; }
  float floor() const { return floor_; }
  Mass mass() const { return mass_; }

  Token first_best() const;
  Mass keep_from(float floor);
  Mass bound_above(float score) const;
  Token draw(RandomBits bits) const;
  // The k-th best score, or the lowest that counts if there are fewer.
  float top_k_floor(int k) { return std::max(kth_best(k), scale_.lowest()); }
  float top_p_floor(float low, Mass limit);

  // With k at most the length. May be -inf.
  float kth_best(int k);

  // Calls visit(token, score) for the tokens from `floor` up, in order.
  template <class Visit>
  void for_each_from(float floor, const Visit& visit) const {
    for (int group = 0; group < num_groups_; ++group) {
      if (group_max_[group] < floor) continue;
      const int end = std::min((group + 1) * kGroupTokens, length_);
      for (int token = group * kGroupTokens; token < end; ++token) {
        if (staged_[token] >= floor) visit(token, staged_[token]);
      }
    }
  }

 private:
  std::span<float> list_from(float floor);

  // Left uninitialised, so that memory which a row does not need is never touched.
  std::unique_ptr<float[]> staged_;
  std::unique_ptr<float[]> list_;
  std::vector<float> group_max_;
  std::vector<Mass> group_mass_;
  Scale scale_;
  int length_ = 0;
  int num_groups_ = 0;
  float best_ = -kInfinity;
  bool saw_nan_ = false;
  float floor_ = kUnweighed;
  Mass mass_ = 0;
};

// Calls body(state, i) for each row i. Each thread has one State(max_length), built beforehand
// because threads must not throw. A row is never split, so threads do not change any result.
template <class State = Row, class Body>
void for_each_row(int64_t num_rows, int max_length, const Body& body) {
  constexpr int64_t kTokensPerThread = 1 << 14;
  const int64_t worthwhile = ceil_div(num_rows * (max_length + kGroupTokens), kTokensPerThread);
  const int64_t num_workers = std::min({int64_t{num_threads()}, num_rows, worthwhile});
  std::vector<State> states;
  states.reserve(num_workers);
  for (int64_t i = 0; i < num_workers; ++i) states.emplace_back(max_length);
  std::atomic<int64_t> next{0};
  parallel_for(num_workers, [&](int64_t worker) {
    for (int64_t i = next++; i < num_rows; i = next++) body(states[worker], i);
  });
}

}  // namespace octavo::sampling::cpu
