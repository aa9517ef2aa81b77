#pragma once

#include <cstdint>

#include "tensorferry/export.h"

namespace tensorferry::moe {

inline constexpr uint32_t kMaxRanks = 256;
inline constexpr uint32_t kMaxTopK = 32;
inline constexpr uint32_t kMaxHidden = 16384;
inline constexpr uint32_t kMaxTokens = 65536;  // In one round.
inline constexpr uint32_t kMaxTokensInRounds = 1 << 22;
inline constexpr uint32_t kMaxExpertsPerRank = 1024;
inline constexpr uint32_t kMaxExperts = 8192;
inline constexpr uint32_t kMaxRowBytes = 65536;  // This and the next are for one token in the opaque format.
inline constexpr uint32_t kMaxScaleBytes = 4096;

// How a rank receives its tokens. Rows are always in the order of their source rank, and then of their token.
// The numbers travel between ranks and never change.
enum class Layout : uint8_t {
  ExpertMajor = 0,  // [experts_per_rank, ranks * max_tokens]: a row for each token and expert.
  RankMajor = 1,    // [ranks, max_tokens]: a row for each token.
  Flat = 2,         // A row for each token, without gaps.
  Packed = 3,       // A row for each token and expert; each expert starts at the next multiple of `alignment`.
};

// How dispatch delivers a row. FP8 is E4M3 with a scale for every 128 channels. The numbers never change.
enum class Format : uint8_t {
  Bf16 = 0,
  Fp8 = 1,            // Scales are floats.
  Fp8PowerOfTwo = 2,  // Scales are floats, rounded up to powers of two.
  Fp8Ue8m0 = 3,       // The same scales as exponent bytes, four to a 32-bit word.
  Nvfp4 = 4,          // Two E2M1 values to a byte, with an E4M3 scale for every 16 channels.
  Opaque = 5,         // Rows and scales of any type, which travel as bytes.
};

// The type of a combine's results and sums. The numbers never change.
enum class ResultType : uint8_t { Bf16 = 0, Fp16 = 1, Fp32 = 2 };

// What one rank knows of another. Only an active rank is sent to or waited for. A rank in one of the last
// three states has been dropped, and only connect() makes it active again. The numbers never change.
enum class RankState : uint8_t {
  Unconnected = 0,
  Active = 1,
  Masked = 2,
  TimedOut = 3,    // It missed the deadline.
  Mismatched = 4,  // It made another call than this rank, or used another shape, format or handle.
  Gone = 5,        // It left, gave up on this rank, or cannot be reached.
};

// The sizes of an exchange. Expert e lives on rank e / experts_per_rank.
struct TENSORFERRY_API Shape {
  uint32_t ranks = 1;
  uint32_t experts_per_rank = 0;
  uint32_t hidden = 0;
  uint32_t top_k = 0;
  uint32_t max_tokens = 0;  // The most that one rank dispatches in one call.
  Layout layout = Layout::ExpertMajor;
  uint32_t alignment = 1;
  // For the flat layout. If this is below `max_tokens`, every call takes as many rounds as `max_tokens` needs, and the
  // buffers hold only one round. 0 means one round.
  uint32_t tokens_per_round = 0;

  bool operator==(const Shape& other) const;

  // The most rows that a dispatch can deliver. Throws if the shape is out of bounds.
  uint64_t max_rows() const;
  // The memory in which a dispatch keeps its routing for combine. Throws if the shape is out of bounds.
  uint64_t routing_bytes() const;
  // The most that one rank sends to another in one round with BF16 rows. Throws if the shape is out of bounds.
  uint64_t message_bytes() const;
};

}  // namespace tensorferry::moe
