#pragma once

#include "moe/protocol/portable.h"

// What lies in a buffer slot. A dispatch sends its header, a count for each of the receiver's experts, and a row for
// each token: channels, scales and one Choice for each of the token's top-k. A combine and a repeated dispatch send a
// header and a row for each return: channels, scales and any weights that travel with it.
namespace tensorferry::detail::moe {

inline constexpr uint32_t kScaleGroup = 128;
inline constexpr uint32_t kRowAlignment = 128;
inline constexpr uint32_t kVectorBytes = 16;  // Rows move in these.

// In place of a count of returns: the output on the experts' rank was too small, so it delivered no tokens.
inline constexpr uint32_t kWithheld = ~0U;
// In the same place: the signals for some of a combine's rows did not come, so those rows are NaN.
inline constexpr uint32_t kUnsignalled = ~1U;

struct alignas(16) MessageHeader {
  uint64_t bytes = 0;  // For a channel. A mapped link needs no length, so there it may say where exposed rows lie.
  uint32_t rows = 0;
  uint32_t returns = 0;  // The rows that the combine sends back.
};

// The sender numbers everything, so the receiver needs no atomics and the order of rows is fixed.
struct alignas(16) Choice {
  int16_t expert = -1;    // Among the group's, or -1.
  uint16_t position = 0;  // Among the sender's tokens for that expert.
  uint32_t token = 0;
  uint32_t return_row = 0;  // In the combine's message.
  float weight = 0;
};

// A shape and a format, in the terms that the phases need.
struct Geometry {
  Layout layout = Layout::ExpertMajor;
  Format format = Format::Bf16;  // In a combine: FP8, or else BF16 for rows that travel in their own type.
  ResultType result_type = ResultType::Bf16;
  bool unweighted = false;
  uint32_t ranks = 0;
  uint32_t experts_per_rank = 0;
  uint32_t hidden = 0;
  uint32_t top_k = 0;
  uint32_t max_tokens = 0;
  uint32_t alignment = 1;
  uint32_t top_k_bits = 0;   // top_k, rounded up to a power of two, is 1 << this.
  uint32_t reciprocal = 0;   // Of experts_per_rank.
  uint32_t max_returns = 0;  // Rows that a combine sends to one rank.

  uint32_t channel_bytes = 0;
  uint32_t scale_bytes = 0;
  uint32_t trailer_offset = 0;   // Of a row's choices or weights.
  uint32_t carried_weights = 0;  // In each row.
  uint32_t row_stride = 0;
  uint32_t rows_offset = 0;

  uint32_t tag = 0;  // Equal on two ranks that agree.

  static constexpr uint32_t kReciprocalBits = 26;

  TENSORFERRY_PORTABLE bool has_expert_rows() const {
    return layout == Layout::ExpertMajor || layout == Layout::Packed;
  }
  TENSORFERRY_PORTABLE uint32_t rows_per_expert() const { return ranks * max_tokens; }  // If expert-major.
  TENSORFERRY_PORTABLE uint32_t scale_words() const { return scale_bytes / 4; }
  TENSORFERRY_PORTABLE uint32_t sum_bytes() const { return hidden * (result_type == ResultType::Fp32 ? 4 : 2); }
  TENSORFERRY_PORTABLE uint32_t experts() const { return ranks * experts_per_rank; }
  TENSORFERRY_PORTABLE uint32_t rank_of(uint32_t expert) const {
    return static_cast<uint32_t>(uint64_t{expert} * reciprocal >> kReciprocalBits);
  }
  TENSORFERRY_PORTABLE uint64_t offset_of(uint32_t row) const { return rows_offset + uint64_t{row} * row_stride; }
};

TENSORFERRY_PORTABLE MessageHeader& message_header(std::byte* message) {
  return *reinterpret_cast<MessageHeader*>(message);
}

TENSORFERRY_PORTABLE uint32_t* expert_counts_in(std::byte* message) {
  return reinterpret_cast<uint32_t*>(message + sizeof(MessageHeader));
}

TENSORFERRY_PORTABLE Choice* choices_in(const Geometry& geometry, std::byte* row) {
  return reinterpret_cast<Choice*>(row + geometry.trailer_offset);
}

TENSORFERRY_PORTABLE float* weights_in(const Geometry& geometry, std::byte* row) {
  return reinterpret_cast<float*>(row + geometry.trailer_offset);
}

}  // namespace tensorferry::detail::moe
