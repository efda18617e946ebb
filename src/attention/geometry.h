// The shape of an attention problem: its heads, its tiles and its requests.
//
// Query heads that share a KV head are taken in packs of up to 16. A tile's rows interleave a
// pack's heads, row = token * pack + head, so that its keys are read once for all of them.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "octavo/limits.h"

namespace octavo::attention {

inline constexpr int kDecodeRows = 16;
inline constexpr int kDecodeKeys = 16;    // Segments are cut into multiples of this.
inline constexpr int kPrefillRows = 128;  // As a rule; see Geometry::prefill_rows.
inline constexpr int kPrefillKeys = 128;  // Splits are cut at multiples of this.
inline constexpr int kMaxTeamSize = 8;

// The query heads [first_head, first_head + num_heads) of one KV head.
struct Pack {
  int kv_head;
  int first_head;
  int num_heads;
};

struct Geometry {
  int num_qo_heads;
  int head_dim;    // Of queries and keys.
  int head_dim_v;  // Of values and the output.
  // The first of 64/64, 128/128, 192/128, 256/256 and 512/512 that holds both.
  int tile_dim;
  int tile_dim_v;
  int page_size;  // 0: ragged.
  int group;      // Query heads for each KV head.
  int pack;       // A KV head's last pack may have fewer heads; their rows idle.
  int packs_per_kv_head;
  int num_packs;
  int team_size;      // Divides num_packs.
  int decode_tokens;  // The most query tokens of a decode request; 0 in batch-invariant mode.
  int prefill_rows;   // kPrefillRows; 64 for heads of 512; on Hopper, 192 for heads of 64.
  int tile_tokens;    // Query tokens in a prefill tile.
  // Decode context parallelism: key j is at position j * dcp_world + dcp_rank of its sequence.
  Divisor dcp_world;
  int dcp_rank;

  OCTAVO_HD bool is_decode(int q_len) const { return q_len <= decode_tokens; }

  OCTAVO_HD Pack pack_at(int index) const {
    if (packs_per_kv_head == 1) return {index, index * group, group};
    const int kv_head = index / packs_per_kv_head;
    const int offset = (index - kv_head * packs_per_kv_head) * pack;
    return {kv_head, kv_head * group + offset, min_of(pack, group - offset)};
  }

  // Floats in one partial result: [rows, tile_dim_v] of output, then one LSE a row.
  OCTAVO_HD int64_t partial_floats(int rows) const { return int64_t{rows} * (tile_dim_v + 1); }

  OCTAVO_HD int position_of(int key) const { return key * dcp_world.value() + dcp_rank; }
  // How many keys lie before `position`, which may be negative.
  OCTAVO_HD int keys_before(int position) const {
    return dcp_world.divide(max_of(position, 0) + dcp_world.value() - 1 - dcp_rank);
  }
  // This rank's share of the longest sequence. The position of a later key could overflow.
  OCTAVO_HD int most_keys() const { return keys_before(limits::kMaxSequenceLength); }
};

// The checked snapshot of a request's lengths.
struct alignas(8) Request {
  int q_begin;
  int q_len;
  int kv_begin;  // Its first token (ragged), its first entry of a CSR table, or 0 (dense table).
  int kv_len;
  int position;     // Of its first query in the whole sequence. May be negative.
  int shared_keys;  // Its first keys, which another pass attends to when Mask::skips_shared.
};

}  // namespace octavo::attention
