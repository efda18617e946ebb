#include "sampling/cpu/row.h"

#include <array>
#include <functional>

namespace octavo::sampling::cpu {
namespace {

// The item on which `bits` fall, when each is as wide as its mass.
int pick(const Mass* masses, Mass total, uint64_t bits) {
  int item = 0;
  for (Mass rest = uniform_below(bits, total); rest >= masses[item]; ++item) rest -= masses[item];
  return item;
}

// Moves the best n scores to the front, and the worst of those to place n - 1.
float nth_best(std::span<float> scores, size_t n) {
  const auto nth = scores.begin() + static_cast<ptrdiff_t>(n - 1);
  std::nth_element(scores.begin(), nth, scores.end(), std::greater());
  return *nth;
}

}  // namespace

Row::Row(int max_length)
    : staged_(std::make_unique_for_overwrite<float[]>(round_up(max_length, kGroupTokens))),
      list_(std::make_unique_for_overwrite<float[]>(max_length)),
      group_max_(ceil_div(max_length, kGroupTokens)),
      group_mass_(group_max_.size()) {}

void Row::scan(const Source& source, Scale scale, bool with_masses) {
  scale_ = scale;
  length_ = source.length;
  num_groups_ = ceil_div(length_, kGroupTokens);
  saw_nan_ = stage(source, staged_.get(), group_max_.data());
  best_ = -kInfinity;
  for (int group = 0; group < num_groups_; ++group) best_ = std::max(best_, group_max_[group]);
  floor_ = kUnweighed;
  mass_ = 0;
  if (with_masses && scale.can_weigh(best_)) keep_from(scale.lowest());
}

Token Row::first_best() const {
  const auto group = std::find(group_max_.begin(), group_max_.end(), best_) - group_max_.begin();
  const float* first = scores() + group * kGroupTokens;
  return {static_cast<int>(std::find(first, first + kGroupTokens, best_) - scores()), best_};
}

Mass Row::keep_from(float floor) {
  floor_ = floor;
  mass_ = weigh_groups(scores(), group_max_.data(), num_groups_, floor, scale_.relative_to(best_),
                       group_mass_.data());
  return mass_;
}

Mass Row::bound_above(float score) const {
  Mass bound = 0;
  for (int group = 0; group < num_groups_; ++group) {
    bound += group_max_[group] > score ? group_mass_[group] : 0;
  }
  return bound;
}

Token Row::draw(RandomBits bits) const {
  const int group = pick(group_mass_.data(), mass_, bits.first);
  const int first = group * kGroupTokens;
  const Weigher weigh = scale_.relative_to(group_max_[group]);
  std::array<Mass, kGroupTokens> masses{};
  Mass total = 0;
  for (int i = 0; i < kGroupTokens; ++i) {
    if (staged_[first + i] >= floor_) total += masses[i] = to_mass(weigh(staged_[first + i]));
  }
  const int token = first + pick(masses.data(), total, bits.second);
  return {token, staged_[token]};
}

float Row::kth_best(int k) {
  float bound = -kInfinity;
  if (k <= num_groups_) {
    // The k-th best group maximum is no better than the k-th best score, and seldom much worse.
    std::copy_n(group_max_.data(), num_groups_, list_.get());
    bound = nth_best({list_.get(), static_cast<size_t>(num_groups_)}, k);
  }
  const std::span<float> better = list_from(std::nextafter(bound, kInfinity));
  return better.size() < static_cast<size_t>(k) ? bound : nth_best(better, k);
}

// Halves the candidates until one is left: the first at which the mass so far reaches the limit.
float Row::top_p_floor(float low, Mass limit) {
  const Weigher weigh = scale_.relative_to(best_);
  std::span<float> scores = list_from(std::min(low, best_));
  while (scores.size() > 1) {
    const size_t half = scores.size() / 2;
    nth_best(scores, half);
    Mass mass = 0;
    for (const float score : scores.first(half)) mass += to_mass(weigh(score));
    scores = mass >= limit ? scores.first(half) : scores.subspan(half);
    limit -= mass >= limit ? 0 : mass;
  }
  return scores[0];
}

std::span<float> Row::list_from(float floor) {
  size_t count = 0;
  for_each_from(floor, [&](int /*token*/, float score) { list_[count++] = score; });
  return {list_.get(), count};
}

}  // namespace octavo::sampling::cpu
