#pragma once

#include "moe/protocol/message.h"
#include "moe/protocol/state.h"

// The arguments of the send and the receive phase of a dispatch, and those of a combine.
//
// A token has top_k choices, each of which names an expert. A return is one row of a combine's message.
namespace tensorferry::detail::moe {

// Kept on the token's rank, for each choice: the rank whose combine message will hold its result, and the row there.
struct ReturnSlot {
  static constexpr uint32_t kRowBits = 24;
  static constexpr uint32_t kNowhere = ~0U;

  uint32_t bits = kNowhere;

  TENSORFERRY_PORTABLE static ReturnSlot at(uint32_t rank, uint32_t row) { return {rank << kRowBits | row}; }
  TENSORFERRY_PORTABLE bool exists() const { return bits != kNowhere; }
  TENSORFERRY_PORTABLE uint32_t rank() const { return bits >> kRowBits; }
  TENSORFERRY_PORTABLE uint32_t row() const { return bits & ((1U << kRowBits) - 1); }
};

// Kept on the experts' rank, for each return: the row of the experts' output that goes into it, or -1.
struct alignas(8) SourceRow {
  int32_t row = -1;
  float weight = 0;
};

// For each rank: two operations on its link, how many returns it is owed, and how many it owes.
struct RoutingHeader {
  std::array<SequenceId, kMaxRanks> dispatch;
  std::array<SequenceId, kMaxRanks> follow_up;  // The latest combine or repeated dispatch.
  std::array<uint32_t, kMaxRanks> returns;
  std::array<uint32_t, kMaxRanks> own_returns;
  std::array<uint32_t, kMaxRanks> next_in_output;  // In a dispatch with rounds: the next one's `first_in_output`.
};

// What a dispatch leaves for its combines and repeats, in the caller's memory. It holds no address.
struct Routing {
  RoutingHeader* header = nullptr;
  ReturnSlot* return_slots = nullptr;  // [max_tokens, top_k]
  SourceRow* source_rows = nullptr;    // [ranks, max_returns], and [top_k] more in the packed layout.
  // [max_tokens, top_k] each, in the expert-major layout alone. The combine's receive phase applies them, and by then
  // the caller may have reused the arrays that it gave to the two send phases.
  float* dispatch_weights = nullptr;
  float* combine_weights = nullptr;
};

TENSORFERRY_PORTABLE uint32_t source_rows_per_return(const Geometry& geometry) {
  return geometry.layout == Layout::Packed ? geometry.top_k : 1;
}

TENSORFERRY_PORTABLE SourceRow* source_rows_of(const Geometry& geometry, const Routing& routing, uint32_t rank,
                                               uint32_t row) {
  return routing.source_rows + (uint64_t{rank} * geometry.max_returns + row) * source_rows_per_return(geometry);
}

// How a phase copies a row's scales: as `count` units, which lie `source_step` bytes apart. They are written without
// gaps, except that the target's 32-bit words may lie apart.
struct ScaleCopy {
  uint32_t unit = 4;  // 1, 2 or 4 bytes.
  uint32_t count = 0;
  int64_t source_step = 4;
  uint32_t word_stride = 1;
};

// How a send phase turns the BF16 rows of its input into those of its messages.
enum class Conversion : uint8_t { None, ToFp8, ToNvfp4 };

// The rows that a send phase reads, with their scales.
struct Input {
  const std::byte* rows = nullptr;
  const std::byte* scales = nullptr;
  int64_t scale_stride = 0;  // Between rows, in bytes.
  uint32_t row_bytes = 0;
  Conversion conversion = Conversion::None;
  const float* global_scale = nullptr;
};

struct alignas(16) Source {
  const std::byte* channels;  // Null to skip the row.
  const std::byte* scales;
};

struct alignas(16) Target {
  std::byte* channels;  // Null for none.
  std::byte* scales;
};

// What a phase knows of one rank's message when its wait is over. A phase has one for each rank, and one more whose
// `first` is the total.
struct alignas(16) PeerRows {
  Source exposed;            // The first of the rows that are read in place, or null if they travel in the message.
  std::byte* message;        // Null if the rank's rows are left out.
  uint32_t first;            // The rows of the lower ranks. Until those are summed, this rank's own.
  uint32_t first_in_output;  // For a round of a dispatch: where the rank's rows go, or kWithheld.

  // The first test lets the compiler drop all that follows from the kernels for the common case.
  TENSORFERRY_PORTABLE bool is_exposed(const Group& group) const {
    return group.has_send_buffers && exposed.channels != nullptr;
  }
};

TENSORFERRY_PORTABLE uint32_t rows_from(const PeerRows* peers, uint32_t rank) {
  return peers[rank + 1].first - peers[rank].first;
}

// A row to add, or null for zeros, and its weight.
struct alignas(16) Term {
  const std::byte* row;
  float weight;
  int32_t scales;  // For FP8: how many words after the row its scales start.
};

// Where a send phase's input lies in the send buffers. See exposure.h.
struct Exposure {
  uint32_t buffer = 0;    // A bit for it, or 0 if the input lies elsewhere.
  uint64_t place = 0;     // For the messages' headers. 0 if the rows must be copied all the same.
  uint32_t reclaims = 0;  // In a whole call: a bit for another buffer, which the call reclaims as it ends.
};

// What all phases are given.
struct Phase {
  Group group;
  Geometry geometry;
  Routing routing;
  uint32_t tokens = 0;
  // The receive phase takes this rank's own rows straight from the input.
  bool bypass = false;
  bool has_wait_kernel = false;  // See wait_kernel.cuh.
  bool stages = false;           // See staging.cuh.
  uint32_t sm_budget = 0;
  Input input = {};
  ScaleCopy scale_copy = {};
  Exposure exposure = {};

  TENSORFERRY_PORTABLE bool bypasses(uint32_t rank) const { return bypass && rank == group.rank; }
  TENSORFERRY_PORTABLE const std::byte* row_of(uint32_t row) const {
    return input.rows + uint64_t{row} * input.row_bytes;
  }
  TENSORFERRY_PORTABLE Source source_of(uint32_t row) const {
    return {row_of(row), input.scales + int64_t{row} * input.scale_stride};
  }
};

// How a dispatch arranges the scales in its output. Columns are those of each expert, in the expert-major layout.
enum class ScaleOrder : uint8_t { Rows, Columns, Tiles };
inline constexpr uint32_t kTileRows = 128;

struct Dispatch : Phase {
  const void* ids = nullptr;
  const float* weights = nullptr;
  bool wide_ids = false;
  bool repeats = false;  // It follows the routing instead of making it.

  // These three are for a dispatch with rounds. See rounds.h.
  bool totals_only = false;
  uint32_t first_token = 0;
  const RoutingHeader* previous = nullptr;

  bool counts_only = false;  // It leaves the messages to be received again.
  ScaleOrder scale_order = ScaleOrder::Rows;
  uint32_t capacity = 0;
  std::byte* out_rows = nullptr;
  std::byte* out_scales = nullptr;
  int32_t* out_expert_counts = nullptr;
  int32_t* out_rank_counts = nullptr;
  int32_t* out_source_tokens = nullptr;
  int64_t* out_ranges = nullptr;
  int32_t* out_ids = nullptr;
  float* out_weights = nullptr;
  float* out_row_weights = nullptr;

  TENSORFERRY_PORTABLE const void* id_of(uint32_t choice) const {
    return static_cast<const std::byte*>(ids) + choice * (wide_ids ? sizeof(int64_t) : sizeof(int32_t));
  }
};

struct RowSignals {
  const uint32_t* words = nullptr;
  uint32_t expected = 0;
  uint32_t rows_per_signal = 0;
  uint32_t signals_per_expert = 0;
};

struct Combine : Phase {
  const float* weights = nullptr;  // The send phase keeps them in the routing; the receive phase applies them.
  const float* carried_weights = nullptr;
  RowSignals signals = {};

  std::array<const std::byte*, 2> biases = {};  // The second is null if the first is.
  std::byte* out_rows = nullptr;
  float* out_carried_weights = nullptr;

  TENSORFERRY_PORTABLE uint32_t weight_count() const { return weights == nullptr ? 0 : tokens * geometry.top_k; }
};

// Both phases of one operation, for a back end that runs them as one.
template <class Kind>
struct WholeCall {
  Kind send;
  Kind receive;
};

TENSORFERRY_PORTABLE Target target_in_message(const Geometry& geometry, std::byte* row) {
  return {row, row + geometry.channel_bytes};
}

TENSORFERRY_PORTABLE Source source_in_message(const Geometry& geometry, const std::byte* row) {
  return {row, row + geometry.channel_bytes};
}

}  // namespace tensorferry::detail::moe
