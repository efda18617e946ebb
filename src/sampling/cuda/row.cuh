// One row of scores on the GPU: the Row of sampling/rules.h.
//
// Pipeline:  the blocks of a cluster each scan a slice of the row into a table of group maxima and
//            masses, and copy their part to the crew. The crew does the rest, reading only the
//            groups that the table cannot rule out. If those will be few, the crew is block 0
//            alone, which spares it the cluster's barriers. Otherwise it is the whole cluster: each
//            block has the whole table and takes the same decisions, but reads only its own slice.
// Invariant: the table, and so every result, is the same for any cluster and crew. Whatever is
//            summed in an order that varies is an integer.
#pragma once

#include "ptx/cluster.cuh"
#include "sampling/cuda/search.cuh"
#include "sampling/cuda/table.cuh"

namespace octavo::sampling::cuda {

// Whether filtering a row may mean reading much of it again.
__device__ __forceinline__ bool reads_much(const Filters& filters) {
  return !filters.greedy && (filters.top_k > 0 ? filters.top_k > kShortList : filters.has_top_p());
}

template <class Source>
class Row {
 public:
  using Item = typename Source::Item;
  static constexpr int kSpareBits = kSpareKeyBits<Item>;

  __device__ Row() : block_(row_smem().slots) {}

  // What `scan` was given lives in shared memory, to leave the registers to loads in flight.
  static __device__ Source& source() {
    __shared__ Source saved;
    return saved;
  }
  __device__ Groups groups() const { return Groups(source().length); }
  static __device__ const Filters& filters() { return row_smem().filters; }
  __device__ Block& block() { return block_; }
  __device__ float best() const { return best_; }
  __device__ float floor() const { return floor_; }
  __device__ Mass mass() const { return mass_; }

  // The groups that this block scans. They start on a multiple of kOwned.
  static __device__ Slice slice(int length) {
    const int count = Groups(length).count;
    const int each =
        round_up((count + Cluster::size() - 1) >> (bit_width(Cluster::size()) - 1), kOwned);
    const int first = Cluster::rank() * each;
    return {first, clamp_to(count - first, 0, each)};
  }

  // The first pass, by every block of the cluster. Returns whether this block is in the crew,
  // and so may use the row. `full_crew` asks for the whole cluster. With `alone`, block 0 makes the
  // pass by itself.
  __device__ __forceinline__ bool scan(const Source& scores, const Filters& options,
                                       bool with_masses, bool full_crew, bool alone = false) {
    const bool shared = !alone && Cluster::size() > 1;
    if (shared) Cluster::announce();
    RowSmem& smem = row_smem();
    const Slice own = alone ? Slice{0, Groups(scores.length).count} : slice(scores.length);
    if (thread_id() == 0) {
      source() = scores;
      smem.crew_size = full_crew ? Cluster::size() : 1;
      smem.share = full_crew ? own : Slice{0, kMaxGroups};
      smem.filters = options;
    }
    clear_bins();
    const int saw_nan =
        __syncthreads_or(with_masses ? scan_slice<true>(scores, own, options.scale)
                                     : scan_slice<false>(scores, own, options.scale));
    if (shared) {
      Cluster::wait_for_peers();
      if (thread_id() == 0) Cluster::in_block(smem, 0).saw_nan[Cluster::rank()] = saw_nan;
      const int at = own.first + 4 * thread_id();
      const int crew = crew_size();
#pragma unroll 1
      for (int rank = 0; rank < crew && 4 * thread_id() < own.count; ++rank) {
        if (rank == Cluster::rank()) continue;
        RowSmem::Table& theirs = Cluster::in_block(smem.table, rank);
        copy_four(theirs.group_max + at, smem.table.group_max + at);
        if (with_masses) copy_four(theirs.group_mass + at, smem.table.group_mass + at);
      }
      Cluster::sync();
      if (Cluster::rank() >= crew) return false;
    } else if (thread_id() == 0) {
      smem.saw_nan[0] = saw_nan;
    }
    summarise(with_masses);
    return true;
  }

  static __device__ __forceinline__ void sync_crew() {
    if (crew_size() > 1) return Cluster::sync();
    __syncthreads();
  }

  // Gives publish(step, bits), which sets the team's entry of `table` in every block of the crew.
  // The sweep that calls it needs sync_crew before and after.
  static __device__ __forceinline__ auto publisher(void* table) {
    static_assert(kMaxCluster <= kTeamLanes);
    const int rank = thread_id() % kTeamLanes;
    const bool stores = rank < crew_size();
    const uint32_t address = ptx::address_in_block(table, stores ? rank : 0);
    return [=](const Step& step, uint32_t bits) {
      ptx::store_in_block_if(stores && step.live, address + 4 * step.group, bits);
    };
  }

  // Only block 0 knows.
  __device__ bool saw_nan() const {
    bool any = false;
#pragma unroll 1
    for (int rank = 0; rank < Cluster::size(); ++rank) any |= row_smem().saw_nan[rank] != 0;
    return any;
  }

  __device__ __forceinline__ Token first_best() {
    float maxima[kOwned];
    load_maxima(maxima);
    int group = kMaxGroups;
#pragma unroll
    for (int i = kOwned - 1; i >= 0; --i) group = maxima[i] == best_ ? first_owned() + i : group;
    group = -block_.max({-group, 0}).x;
    int token = INT32_MAX;
#pragma unroll 2
    for (int part = 2 * groups().span() - 1; part >= 0; --part) {
      const int at = groups().first_token(group) + part * 32 + lane_id();
      if (source().at(at) == best_) token = at;
    }
    return {__reduce_min_sync(kAllLanes, token), best_};
  }

  __device__ __forceinline__ Mass keep_from(float floor) {
    const Weigher weigh = scale().relative_to(best_);
    float sum = 0;
    const int num_chosen = choose_groups(floor);
    if (crew_size() > 1) sync_crew();
    const auto publish = publisher(row_smem().table.group_mass);
    sweep_chosen(num_chosen, [&](const Step& step, const LaneScores& x) {
      sum = add_weights(step.opens_group ? 0.0F : sum, x, floor, weigh);
      publish(step, __float_as_uint(lanes_sum<kTeamLanes>(sum)));
    });
    sync_crew();
    floor_ = floor;
    mass_ = mass_of_groups_from(floor);
    return mass_;
  }

  __device__ __forceinline__ Mass bound_above(float score) {
    return mass_of_groups_from(nextafterf(score, kInfinity));
  }

  // A group by its mass, then a token of that group. Every warp makes the second draw for itself.
  __device__ __forceinline__ Token draw(RandomBits bits) {
    Mass masses[kOwned];
    const Mass own = load_masses(floor_, masses);
    const Prefix<Mass> prefix = block_.scan(own);
    Mass rest = uniform_below(bits.first, prefix.total) - prefix.before;
    const bool owner = rest < own;
    int group = first_owned();
    Mass through = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) group += (through += masses[i]) <= rest ? 1 : 0;
    group = block_.broadcast(owner, group);

    const Weigher weigh = scale().relative_to(row_smem().table.group_max[group]);
    const auto mass_of = [&](float score) { return score >= floor_ ? to_mass(weigh(score)) : 0; };
    const int per_lane = groups().span() * (kStepTokens / 32);
    const int first = groups().first_token(group) + lane_id() * per_lane;
    Token token{first, source().at(first)};
    Mass of_lane = mass_of(source().at(first + 1)) + mass_of(token.score);
#pragma unroll 1
    for (int i = 2; i < per_lane; ++i) of_lane += mass_of(source().at(first + i));
    through = lanes_scan<32>(of_lane);
    rest = uniform_below(bits.second, __shfl_sync(kAllLanes, through, 31)) - (through - of_lane);
    const bool hit = rest < of_lane;
    while (hit && rest >= mass_of(token.score)) {
      rest -= mass_of(token.score);
      token = {token.id + 1, source().at(token.id + 1)};
    }
    const int lane = __ffs(static_cast<int>(__ballot_sync(kAllLanes, hit))) - 1;
    return {__shfl_sync(kAllLanes, token.id, lane), __shfl_sync(kAllLanes, token.score, lane)};
  }

  // The k-th best group maximum is no better than the k-th best score, and seldom much worse.
  __device__ __forceinline__ Search<uint32_t> start_top_k(int k) {
    int low = key_of(scale().lowest());
    if (k < groups().count) {
      Search<uint32_t> search = start(worst_group_key_, static_cast<uint32_t>(k));
      bool enough = true;
      do {
        float maxima[kOwned];
        load_maxima(maxima);
#pragma unroll
        for (const float score : maxima) tally<kSpareBits>(search, score);
        __syncthreads();
        enough = narrow<kSpareBits>(block_, search, static_cast<uint32_t>(k / 4 + 16), 1);
      } while (!search.settled);
      if (enough) low = search.low;
    }
    return start(low, static_cast<uint32_t>(k));
  }

  // Runs a search to its end, on the listed tokens as soon as those in range fit, and on the row
  // until then. If all of the first range fit the short list and `stop_if_short`, leaves the search
  // as it is and returns their number; otherwise 0. That option needs a crew of one.
  template <class Sum>
  __device__ __forceinline__ int settle(Search<Sum>& search, bool stop_if_short = false) {
    int listed = kLongList + 1;
    int num_chosen = 0;
    for (; !search.settled; stop_if_short = false) {
      if (listed > kLongList) {
        if (thread_id() == 0) row_smem().list_size = 0;
        num_chosen = choose_groups(search.floor());
        listed = list_tokens(num_chosen, search.floor(), score_of(search.high));
        if (stop_if_short && listed <= kShortList) return listed;
      }
      const Weigher weigh = scale().relative_to(best_);
      if (listed > kLongList) {
        sweep_chosen(num_chosen, [&](const Step& step, const LaneScores& x) {
          if (!step.live) return;
#pragma unroll
          for (const float score : x) tally<kSpareBits>(search, score, weigh);
        });
      } else {
#pragma unroll 1
        for (int i = thread_id(); i < listed; i += kThreads) {
          tally<kSpareBits>(search, row_smem().list.scores[i], weigh);
        }
      }
      sync_crew();
      narrow<kSpareBits>(block_, search, Sum{0}, crew_size());
    }
    return 0;
  }

  __device__ __forceinline__ float top_k_floor(int k) {
    Search<uint32_t> search = start_top_k(k);
    settle(search);
    return search.floor();
  }

  __device__ __forceinline__ float top_p_floor(float low, Mass limit) {
    Search<Mass> search = start(key_of(low), limit);
    settle(search);
    return search.floor();
  }

  // Lists, in order, the groups of this block's share that reach `floor`. Returns their number.
  __device__ __forceinline__ int choose_groups(float floor) {
    float maxima[kOwned];
    load_maxima(maxima);
    uint32_t marks = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) marks |= maxima[i] >= floor ? 1U << i : 0;
    const Slice share = row_smem().share;
    if (first_owned() < share.first || first_owned() >= share.first + share.count) marks = 0;
    const Prefix<uint32_t> prefix = block_.scan<uint32_t>(__popc(marks));
    uint32_t place = prefix.before;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if ((marks >> i & 1) != 0) row_smem().chosen[place++] = first_owned() + i;
    }
    __syncthreads();
    return static_cast<int>(prefix.total);
  }

  template <class Visit, class Stop = NeverStop>
  __device__ __forceinline__ void sweep_chosen(int count, const Visit& visit,
                                               Stop stop = {}) const {
    sweep(
        Source{source()}, count, [](int place) { return int{row_smem().chosen[place]}; }, visit,
        stop);
  }

 private:
  static __device__ const Scale& scale() { return row_smem().filters.scale; }
  static __device__ int crew_size() { return row_smem().crew_size; }

  // Lists the chosen groups' tokens from `low` to `high`, over the masses. Returns their number, or
  // gives up early and returns something above kLongList.
  __device__ __forceinline__ int list_tokens(int num_chosen, float low, float high) {
    RowSmem& smem = row_smem();
    uint32_t slot = 0;
    const auto visit = [&](const Step& step, const LaneScores& x) {
      uint32_t hits = 0;
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) hits |= x[i] >= low && x[i] <= high ? 1U << i : 0;
      if (hits == 0 || !step.live || slot > kLongList) return;
      slot = atomicAdd(&smem.list_size, __popc(hits));
      for (; hits != 0; hits &= hits - 1, ++slot) {
        const int which = __ffs(static_cast<int>(hits)) - 1;
        float score = x[0];
#pragma unroll
        for (int i = 1; i < kLaneTokens; ++i) score = which == i ? x[i] : score;
        if (slot < kLongList) smem.list.scores[slot] = score;
        if (slot < kShortList) {
          smem.list.entries[slot] = entry_of(score, step.token + Packs<Item>::offset(which));
        }
      }
    };
    sweep_chosen(num_chosen, visit, [&] { return __any_sync(kAllLanes, slot > kLongList); });
    __syncthreads();
    floor_ = kUnweighed;
    mass_ = 0;
    return static_cast<int>(smem.list_size);
  }

  // Finds the best score, makes masses relative to it, and pads the table with NaN, which reaches
  // no floor.
  __device__ __forceinline__ void summarise(bool with_masses) {
    RowSmem::Table& table = row_smem().table;
    float maxima[kOwned];
    load_maxima(maxima);
    float best = -kInfinity;
    float worst = kInfinity;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (first_owned() + i >= groups().count) maxima[i] = __builtin_nanf("");
      best = fmaxf(best, maxima[i]);
      if (maxima[i] >= scale().lowest()) worst = fminf(worst, maxima[i]);
    }
    gpu::store_floats(maxima, table.group_max + first_owned());
    const int2 keys = block_.max({key_of(best), -key_of(worst)});
    best_ = score_of(keys.x);
    worst_group_key_ = -keys.y;
    if (!with_masses || !scale().can_weigh(best_)) return;
    const Weigher weigh = scale().relative_to(best_);
    float masses[kOwned];
    gpu::load_floats(table.group_mass + first_owned(), masses);
#pragma unroll
    for (int i = 0; i < kOwned; ++i) masses[i] *= weigh(maxima[i]);
    gpu::store_floats(masses, table.group_mass + first_owned());
    floor_ = scale().lowest();
    mass_ = mass_of_groups_from(floor_);
  }

  __device__ __forceinline__ Mass mass_of_groups_from(float floor) {
    Mass masses[kOwned];
    return block_.sum(load_masses(floor, masses));
  }

  template <class Sum>
  __device__ __forceinline__ Search<Sum> start(int low, Sum wanted) const {
    return settled_if_single<kSpareBits>(
        Search<Sum>{min(low, key_of(best_)), key_of(best_), wanted, false});
  }

  Block block_;
  float best_ = -kInfinity;
  int worst_group_key_ = 0;
  float floor_ = kUnweighed;
  Mass mass_ = 0;
};

}  // namespace octavo::sampling::cuda
