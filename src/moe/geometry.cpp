#include "moe/geometry.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "moe/protocol/arithmetic.h"

namespace tensorferry::detail::moe {
namespace {

constexpr uint32_t kMaxAlignment = 4096;
constexpr uint32_t kChannelStep = 8;
constexpr uint32_t kSectorBytes = 32;

void require_within(const char* name, uint32_t value, uint32_t most) {
  if (value == 0) fail(ErrorCode::InvalidArgument, "{} is 0; it must be from 1 to {}", name, most);
  if (value > most) fail(ErrorCode::LimitExceeded, "{} is {}; the limit is {}", name, value, most);
}

uint32_t hash(std::initializer_list<uint32_t> values) {
  uint64_t state = 0;
  for (const uint32_t value : values) {
    state = (state + value + 1) * 0x9e3779b97f4a7c15;
    state ^= state >> 32;
  }
  return static_cast<uint32_t>(state);
}

uint32_t tokens_in_round(const Shape& shape) {
  return shape.tokens_per_round == 0 ? shape.max_tokens : std::min(shape.max_tokens, shape.tokens_per_round);
}

Geometry common_geometry(const Shape& shape, Format format) {
  validate(shape);
  const uint32_t tokens = tokens_in_round(shape);
  const uint32_t returns_per_token =
      shape.layout == Layout::ExpertMajor ? std::min(shape.top_k, shape.experts_per_rank) : 1;
  return {
      .layout = shape.layout,
      .format = format,
      .ranks = shape.ranks,
      .experts_per_rank = shape.experts_per_rank,
      .hidden = shape.hidden,
      .top_k = shape.top_k,
      .max_tokens = tokens,
      .alignment = shape.alignment,
      .top_k_bits = static_cast<uint32_t>(std::bit_width(shape.top_k - 1)),
      .reciprocal = divide_up(1U << Geometry::kReciprocalBits, shape.experts_per_rank),
      .max_returns = tokens * returns_per_token,
  };
}

void require_groups(const Geometry& geometry, uint32_t channels, const char* format) {
  if (geometry.hidden % channels != 0) {
    fail(ErrorCode::InvalidArgument, "hidden is {}, but {} needs a multiple of {}", geometry.hidden, format, channels);
  }
}

void size_fp8_rows(Geometry& geometry) {
  require_groups(geometry, kScaleGroup, "FP8");
  geometry.channel_bytes = geometry.hidden;
  geometry.scale_bytes = 4 * divide_up(geometry.hidden / kScaleGroup, geometry.format == Format::Fp8Ue8m0 ? 4U : 1U);
}

void size_opaque_rows(Geometry& geometry, const Tokens& tokens) {
  using tensorferry::moe::kMaxRowBytes;
  using tensorferry::moe::kMaxScaleBytes;
  const uint64_t scale_bytes = uint64_t{tokens.scale_count} * tokens.scale_size;
  if (tokens.row_bytes > kMaxRowBytes) {
    fail(ErrorCode::LimitExceeded, "a row has {} bytes; the limit is {}", tokens.row_bytes, kMaxRowBytes);
  }
  if (tokens.row_bytes % kVectorBytes != 0) {
    fail(ErrorCode::InvalidArgument, "a row has {} bytes, which is not a multiple of {}", tokens.row_bytes,
         kVectorBytes);
  }
  if (tokens.scale_size != 1 && tokens.scale_size != 2 && tokens.scale_size != 4) {
    fail(ErrorCode::InvalidArgument, "a scale has {} bytes; it must have 1, 2 or 4", tokens.scale_size);
  }
  if (scale_bytes > kMaxScaleBytes) {
    fail(ErrorCode::LimitExceeded, "a row has {} bytes of scales; the limit is {}", scale_bytes, kMaxScaleBytes);
  }
  if (scale_bytes != 0 && tokens.row_bytes == 0) fail(ErrorCode::InvalidArgument, "rows of 0 bytes have no scales");
  geometry.channel_bytes = tokens.row_bytes;
  geometry.scale_bytes = scale_bytes;
}

Geometry token_geometry(const Shape& shape, const Tokens& tokens) {
  Geometry geometry = common_geometry(shape, tokens.format);
  if (tokens.format > Format::Opaque) fail(ErrorCode::InvalidArgument, "there is no format {}", int(tokens.format));
  if (tokens.format == Format::Bf16) {
    geometry.channel_bytes = 2 * shape.hidden;
  } else if (tokens.format == Format::Opaque) {
    size_opaque_rows(geometry, tokens);
  } else if (tokens.format == Format::Nvfp4) {
    require_groups(geometry, 4 * kFp4Group, "NVFP4");  // A row's scales are then whole words.
    geometry.channel_bytes = shape.hidden / 2;
    geometry.scale_bytes = shape.hidden / kFp4Group;
  } else {
    size_fp8_rows(geometry);
  }
  return geometry;
}

enum class Call : uint8_t { Combine, Dispatch, Repeat };

// `ranks` and `alignment` stay out of the tag, since they shape only the receiver's own output.
Geometry with_message_layout(Geometry geometry, Call call) {
  const bool has_choices = call == Call::Dispatch;
  const uint32_t trailer = has_choices ? sizeof(Choice) * geometry.top_k : sizeof(float) * geometry.carried_weights;
  const uint32_t counts = has_choices ? sizeof(uint32_t) * geometry.experts_per_rank : 0;
  geometry.trailer_offset = round_up<uint32_t>(geometry.channel_bytes + geometry.scale_bytes, sizeof(Choice));
  // A single weight is not worth a whole cache line in each of so many rows.
  const bool has_one_weight = geometry.layout == Layout::ExpertMajor && geometry.carried_weights != 0;
  geometry.row_stride = round_up(geometry.trailer_offset + trailer, has_one_weight ? kSectorBytes : kRowAlignment);
  geometry.rows_offset = round_up<uint32_t>(sizeof(MessageHeader) + counts, kRowAlignment);
  geometry.tag = hash({static_cast<uint32_t>(call), static_cast<uint32_t>(geometry.layout),
                       static_cast<uint32_t>(geometry.format), static_cast<uint32_t>(geometry.result_type),
                       geometry.unweighted ? 1U : 0U, geometry.experts_per_rank, geometry.top_k, geometry.max_tokens,
                       geometry.channel_bytes, geometry.scale_bytes, geometry.carried_weights});
  return geometry;
}

uint64_t most_choices(const Geometry& geometry) { return uint64_t{geometry.max_tokens} * geometry.top_k; }

uint64_t weights_offset(const Geometry& geometry) {
  return sizeof(RoutingHeader) + sizeof(ReturnSlot) * most_choices(geometry);
}

uint64_t source_rows_offset(const Geometry& geometry) {
  const uint64_t weights = geometry.layout == Layout::ExpertMajor ? 2 * most_choices(geometry) : 0;
  return round_up<uint64_t>(weights_offset(geometry) + sizeof(float) * weights, alignof(SourceRow));
}

}  // namespace

void validate(const Shape& shape) {
  using tensorferry::moe::kMaxTokens;
  using tensorferry::moe::kMaxTokensInRounds;
  require_within("ranks", shape.ranks, kMaxRanks);
  require_within("experts_per_rank", shape.experts_per_rank, kMaxExpertsPerRank);
  require_within("ranks * experts_per_rank", shape.ranks * shape.experts_per_rank, kMaxExperts);
  require_within("hidden", shape.hidden, tensorferry::moe::kMaxHidden);
  require_within("top_k", shape.top_k, kMaxTopK);
  const bool has_rounds = shape.tokens_per_round != 0;
  require_within("max_tokens", shape.max_tokens, has_rounds ? kMaxTokensInRounds : kMaxTokens);
  if (has_rounds) require_within("tokens_per_round", shape.tokens_per_round, kMaxTokens);
  if (has_rounds && shape.layout != Layout::Flat) {
    fail(ErrorCode::InvalidArgument, "tokens_per_round is {}, but only the flat layout has rounds",
         shape.tokens_per_round);
  }
  require_within("alignment", shape.alignment, kMaxAlignment);
  if (shape.hidden % kChannelStep != 0) {
    fail(ErrorCode::InvalidArgument, "hidden is {}, which is not a multiple of {}", shape.hidden, kChannelStep);
  }
  if (shape.layout > Layout::Packed) fail(ErrorCode::InvalidArgument, "there is no layout {}", int(shape.layout));
  if (shape.layout != Layout::Packed && shape.alignment != 1) {
    fail(ErrorCode::InvalidArgument, "alignment is {}, but only the packed layout has one", shape.alignment);
  }
}

std::string to_string(const Shape& shape) {
  static constexpr std::array kLayouts{"expert_major", "rank_major", "flat", "packed"};
  const auto layout = static_cast<size_t>(shape.layout);
  return fmt::format("ranks={}, experts_per_rank={}, hidden={}, top_k={}, max_tokens={}, layout={}, alignment={}{}",
                     shape.ranks, shape.experts_per_rank, shape.hidden, shape.top_k, shape.max_tokens,
                     layout < kLayouts.size() ? kLayouts[layout] : "unknown", shape.alignment,
                     shape.tokens_per_round == 0 ? "" : fmt::format(", tokens_per_round={}", shape.tokens_per_round));
}

Geometry dispatch_geometry(const Shape& shape, const Tokens& tokens) {
  return with_message_layout(token_geometry(shape, tokens), Call::Dispatch);
}

uint32_t count_rounds(const Shape& shape) { return divide_up(shape.max_tokens, tokens_in_round(shape)); }

Geometry totals_geometry(Geometry geometry, const Shape& shape) {
  geometry.max_tokens = geometry.max_returns = shape.max_tokens;
  geometry.row_stride = 0;
  geometry.tag = hash({geometry.tag, shape.max_tokens});
  return geometry;
}

Geometry repeat_geometry(const Shape& shape, const Tokens& tokens) {
  Geometry geometry = token_geometry(shape, tokens);
  geometry.carried_weights = shape.layout == Layout::ExpertMajor ? 1 : 0;
  return with_message_layout(geometry, Call::Repeat);
}

Geometry combine_geometry(const Shape& shape, const Results& results) {
  Geometry geometry = common_geometry(shape, results.as_fp8 ? Format::Fp8 : Format::Bf16);
  if (results.type > ResultType::Fp32)
    fail(ErrorCode::InvalidArgument, "there is no result type {}", int(results.type));
  if (results.as_fp8 && results.type != ResultType::Bf16) {
    fail(ErrorCode::InvalidArgument, "only BF16 results can be sent as FP8");
  }
  geometry.result_type = results.type;
  geometry.unweighted = results.unweighted && geometry.has_expert_rows();
  geometry.channel_bytes = geometry.sum_bytes();
  if (results.as_fp8) size_fp8_rows(geometry);
  if (results.carries_weights) geometry.carried_weights = shape.layout == Layout::ExpertMajor ? 1 : shape.top_k;
  return with_message_layout(geometry, Call::Combine);
}

uint64_t most_dispatch_bytes(const Geometry& geometry) { return geometry.offset_of(geometry.max_tokens); }

uint64_t most_follow_up_bytes(const Geometry& geometry) { return geometry.offset_of(geometry.max_returns); }

uint64_t routing_bytes_of_round(const Geometry& geometry) {
  const uint64_t source_rows = uint64_t{geometry.ranks} * geometry.max_returns * source_rows_per_return(geometry);
  return source_rows_offset(geometry) + sizeof(SourceRow) * source_rows;
}

Routing routing_in(void* memory, const Geometry& geometry) {
  auto* bytes = static_cast<std::byte*>(memory);
  Routing routing{static_cast<RoutingHeader*>(memory), reinterpret_cast<ReturnSlot*>(bytes + sizeof(RoutingHeader)),
                  reinterpret_cast<SourceRow*>(bytes + source_rows_offset(geometry))};
  if (geometry.layout == Layout::ExpertMajor) {
    routing.dispatch_weights = reinterpret_cast<float*>(bytes + weights_offset(geometry));
    routing.combine_weights = routing.dispatch_weights + most_choices(geometry);
  }
  return routing;
}

}  // namespace tensorferry::detail::moe

namespace tensorferry::moe {

namespace internal = detail::moe;

bool Shape::operator==(const Shape& other) const = default;

uint64_t Shape::max_rows() const {
  internal::validate(*this);
  const uint64_t tokens = uint64_t{ranks} * max_tokens;
  if (layout == Layout::ExpertMajor) return tokens * experts_per_rank;
  if (layout != Layout::Packed) return tokens;
  const uint64_t padded = tokens * std::min(top_k, experts_per_rank) + uint64_t{alignment - 1} * experts_per_rank;
  return padded - padded % alignment;
}

uint64_t Shape::routing_bytes() const {
  const uint64_t each = internal::routing_bytes_of_round(internal::combine_geometry(*this, {}));
  const uint32_t rounds = internal::count_rounds(*this);
  return rounds == 1 ? each : sizeof(internal::RoutingHeader) + rounds * each;
}

uint64_t Shape::message_bytes() const {
  return std::max({internal::most_dispatch_bytes(internal::dispatch_geometry(*this, {})),
                   internal::most_follow_up_bytes(internal::combine_geometry(*this, {})),
                   internal::most_follow_up_bytes(internal::combine_geometry(*this, {.carries_weights = true}))});
}

}  // namespace tensorferry::moe
