// Every size limit of the library. An op refuses a larger value before it starts any work.
#pragma once

#include <cstdint>

namespace octavo::limits {

/// Requests in one attention batch.
inline constexpr int kMaxRequests = 1 << 16;
/// The same, when the plan looks for shared prefixes.
inline constexpr int kMaxSharingRequests = 1 << 12;
/// Query heads.
inline constexpr int kMaxHeads = 1 << 10;
/// Attention head sizes are the multiples of kHeadDimStep up to kMaxHeadDim.
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kHeadDimStep = 8;
/// Keys of one request, and tokens of one page.
inline constexpr int kMaxSequenceLength = 1 << 28;
/// Ranks that share one sequence's keys in attention.
inline constexpr int kMaxContextRanks = 1 << 10;
/// Query rows of one attention batch, times its query heads.
inline constexpr int64_t kMaxQueryVectors = 1 << 30;
/// Head size when appending to a cache, merging states or applying RoPE.
inline constexpr int kMaxVectorLength = 1 << 16;
/// Tokens in a row that is sampled, and scores in a row of top_k.
inline constexpr int kMaxVocabulary = 1 << 22;
/// Rows of one sampling or top_k call.
inline constexpr int kMaxSamplingRows = 1 << 26;
/// Draft tokens of one request.
inline constexpr int kMaxDraftTokens = 1 << 16;

/// One tensor of a norm, an activation or RoPE: its rows (tokens times heads), the length of its
/// last axis, and its elements.
inline constexpr int kMaxRows = 1 << 28;
inline constexpr int kMaxRowWidth = 1 << 24;
inline constexpr int64_t kMaxRowElements = int64_t{1} << 35;

/// A matrix product: its rows (over a whole batch; in an MoE layer, tokens times top_k), its n and
/// its k, and its groups, matrices or batch.
inline constexpr int kMaxGemmRows = 1 << 24;
inline constexpr int kMaxGemmWidth = 1 << 20;
inline constexpr int kMaxGemmGroups = 1 << 16;
/// The blocks of 128 columns in one operand or output, over all rows.
inline constexpr int kMaxGemmBlocks = 1 << 30;
/// Routing: experts, the groups that they form, and the experts of one token.
inline constexpr int kMaxExperts = 1 << 10;
inline constexpr int kMaxExpertGroups = 32;
inline constexpr int kMaxExpertsPerToken = 32;

}  // namespace octavo::limits
