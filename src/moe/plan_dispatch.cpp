// How a Sequencer turns the arguments of a dispatch into its phases.
#include "moe/overlap.h"
#include "moe/sequencer.h"

namespace tensorferry::detail::moe {
namespace {

constexpr uint32_t kWordBytes = 4;

bool is_fp8(Format format) { return format >= Format::Fp8 && format <= Format::Fp8Ue8m0; }

uint32_t scale_size_of(const Tokens& tokens) {
  if (tokens.format == Format::Opaque) return tokens.scale_size;
  return tokens.format == Format::Nvfp4 ? 1 : kWordBytes;
}

Conversion conversion_for(const Tokens& tokens) {
  if (tokens.format == Format::Bf16 || tokens.format == Format::Opaque || tokens.scales != nullptr) {
    return Conversion::None;
  }
  return tokens.format == Format::Nvfp4 ? Conversion::ToNvfp4 : Conversion::ToFp8;
}

// For scales that lie side by side, which move as words where they can.
ScaleCopy dense_copy(const Geometry& geometry, uint32_t scale_size) {
  const uint32_t unit = geometry.scale_bytes % kWordBytes == 0 ? kWordBytes : scale_size;
  return {unit, geometry.scale_bytes / unit, unit};
}

ScaleOrder scale_order_for(const Geometry& geometry, bool is_tiled) {
  if (is_tiled && (geometry.scale_bytes == 0 || geometry.scale_bytes % kWordBytes != 0)) {
    fail(ErrorCode::InvalidArgument, "tiles hold whole 32-bit words, but a row has {} bytes of scales",
         geometry.scale_bytes);
  }
  if (is_tiled) return ScaleOrder::Tiles;
  return is_fp8(geometry.format) && geometry.layout == Layout::ExpertMajor ? ScaleOrder::Columns : ScaleOrder::Rows;
}

}  // namespace

// Gives a phase with all that a first and a repeated dispatch have in common.
Dispatch Sequencer::read_tokens(const Geometry& geometry, const Tokens& tokens) const {
  if (tokens.scales != nullptr && tokens.format == Format::Bf16) {
    fail(ErrorCode::InvalidArgument, "BF16 rows have no scales");
  }
  const bool any = tokens.count > 0;
  const Conversion conversion = conversion_for(tokens);
  const bool reads_scales = any && geometry.scale_bytes != 0 && conversion == Conversion::None;
  const uint32_t size = scale_size_of(tokens);
  const auto strides = tokens.scale_strides.value_or(tensorferry::moe::ScaleStrides{geometry.scale_bytes, size});
  check_array(tokens.rows, "tokens", kVectorBytes, any && geometry.channel_bytes != 0);
  check_array(tokens.scales, "scales", size, reads_scales);
  check_array(tokens.global_scale, "bytes of the global scale", sizeof(float),
              any && conversion == Conversion::ToNvfp4);
  if (strides.token % size != 0 || strides.scale % size != 0) {
    fail(ErrorCode::InvalidArgument, "the strides of the scales, {} and {}, are not multiples of their size, {}",
         strides.token, strides.scale, size);
  }

  Dispatch phase{{group_, geometry, {}, static_cast<uint32_t>(tokens.count)}};
  phase.sm_budget = tokens.sm_budget;
  phase.weights = tokens.weights;
  phase.input = {.rows = static_cast<const std::byte*>(tokens.rows),
                 .row_bytes = conversion == Conversion::None ? geometry.channel_bytes : 2 * geometry.hidden,
                 .conversion = conversion,
                 .global_scale = tokens.global_scale};
  phase.scale_copy = dense_copy(geometry, size);
  if (!reads_scales) return phase;
  phase.input.scales = static_cast<const std::byte*>(tokens.scales);
  phase.input.scale_stride = strides.token;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(tokens.scales) | strides.token) % phase.scale_copy.unit == 0;
  if (!is_aligned || (strides.scale != size && geometry.scale_bytes > size)) {
    phase.scale_copy = {size, geometry.scale_bytes / size, strides.scale};
  }
  return phase;
}

std::shared_ptr<Operation> Sequencer::plan_dispatch(const Shape& shape, const Tokens& tokens, void* routing,
                                                    bool rows_stay) const {
  const Geometry geometry = dispatch_geometry(shape, tokens);
  if (shape.ranks > group_.ranks || shape.ranks <= group_.rank) {
    fail(ErrorCode::InvalidArgument, "the shape has {} ranks, but rank {} of {} needs from {} to {}", shape.ranks,
         group_.rank, group_.ranks, group_.rank + 1, group_.ranks);
  }
  if (tokens.count > shape.max_tokens) {
    fail(ErrorCode::LimitExceeded, "there are {} tokens, but max_tokens is {}", tokens.count, shape.max_tokens);
  }
  check_room(most_dispatch_bytes(geometry), shape);
  const bool any = tokens.count > 0;
  check_array(routing, "bytes for the routing", kVectorBytes, true);
  Dispatch phase = read_tokens(geometry, tokens);
  check_array(tokens.ids, "expert ids", tokens.wide_ids ? sizeof(int64_t) : sizeof(int32_t), any);
  check_array(tokens.weights, "weights", sizeof(float),
              any && (tokens.weights != nullptr || shape.layout == Layout::Packed));

  phase.routing = routing_in(routing, geometry);
  phase.ids = tokens.ids;
  phase.wide_ids = tokens.wide_ids;
  phase.exposure = exposure_for(phase, tokens.count, true);
  check_rounds(shape, phase.exposure, false);
  rows_stay |= phase.exposure.place != 0;
  // The receive phase reads every row alike. Quantising there would also hold up the few blocks that get own rows.
  const uint32_t scale_size = scale_size_of(tokens);
  phase.bypass = rows_stay && phase.input.conversion == Conversion::None && geometry.channel_bytes != 0 &&
                 phase.scale_copy.unit == dense_copy(geometry, scale_size).unit &&
                 phase.scale_copy.source_step == phase.scale_copy.unit;
  const float* kept = tokens.weights == nullptr ? nullptr : phase.routing.dispatch_weights;
  return std::make_shared<Operation>(
      Operation{.owner = id_, .shape = shape, .dispatch = phase, .kept_weights = kept, .scale_size = scale_size});
}

std::shared_ptr<Operation> Sequencer::plan_repeat(Operation& dispatch, const Tokens& tokens) const {
  check_can_follow(dispatch);
  const Dispatch& first = *dispatch.dispatch;
  if (tokens.count != first.tokens) {
    fail(ErrorCode::InvalidArgument, "there are {} tokens, but the routing is for {}", tokens.count, first.tokens);
  }
  if (tokens.weights != nullptr && dispatch.shape.layout != Layout::ExpertMajor) {
    fail(ErrorCode::InvalidArgument, "a repeated dispatch takes weights only in the expert-major layout");
  }
  const Geometry geometry = repeat_geometry(dispatch.shape, tokens);
  if (geometry.channel_bytes == 0)
    fail(ErrorCode::InvalidArgument, "a repeated dispatch needs rows, but these have 0 bytes");
  check_room(most_follow_up_bytes(geometry), dispatch.shape);
  check_optional(tokens.weights, "weights", sizeof(float));
  Dispatch phase = read_tokens(geometry, tokens);
  phase.repeats = true;
  phase.exposure = exposure_for(phase, tokens.count, false);
  phase.routing = first.routing;
  phase.capacity = first.capacity;
  if (phase.weights == nullptr) phase.weights = dispatch.kept_weights;
  auto repeat = std::make_shared<Operation>(
      Operation{.owner = id_, .shape = dispatch.shape, .dispatch = phase, .scale_size = scale_size_of(tokens)});
  dispatch.last_follow_up = repeat;
  return repeat;
}

std::shared_ptr<Operation> Sequencer::restore(const PastDispatch& dispatch) const {
  const Geometry geometry = dispatch_geometry(dispatch.shape, {});
  check_array(dispatch.routing, "bytes for the routing", kVectorBytes, true);
  Dispatch phase{{group_, geometry, routing_in(dispatch.routing, geometry), dispatch.tokens}};
  phase.capacity = dispatch.capacity;
  const float* kept = dispatch.has_weights ? phase.routing.dispatch_weights : nullptr;
  return std::make_shared<Operation>(
      Operation{.owner = id_, .shape = dispatch.shape, .dispatch = phase, .kept_weights = kept, .received = true});
}

Dispatch Sequencer::plan_count(const Operation& dispatch, int32_t* expert_counts, int32_t* rank_counts) const {
  if (dispatch.dispatch && dispatch.dispatch->repeats) {
    fail(ErrorCode::InvalidArgument, "a repeated dispatch has no counts; they are those of the first");
  }
  check_unreceived(dispatch, true);
  check_optional(expert_counts, "counts of the experts", sizeof(int32_t));
  check_optional(rank_counts, "counts of the ranks", sizeof(int32_t));
  Dispatch phase = *dispatch.dispatch;
  phase.counts_only = true;
  phase.out_expert_counts = expert_counts;
  phase.out_rank_counts = rank_counts;
  return phase;
}

Dispatch Sequencer::plan_receive(Operation& dispatch, const Arrivals& arrivals) const {
  check_unreceived(dispatch, true);
  Dispatch phase = *dispatch.dispatch;
  const Geometry& geometry = phase.geometry;
  const uint64_t max_rows = dispatch.shape.max_rows();
  const auto capacity = static_cast<uint32_t>(std::min<uint64_t>(arrivals.capacity, INT32_MAX));
  if ((geometry.layout == Layout::ExpertMajor || geometry.layout == Layout::RankMajor) &&
      arrivals.capacity != max_rows) {
    fail(ErrorCode::InvalidArgument, "the output has {} rows, but this layout has {}", arrivals.capacity, max_rows);
  }
  if (arrivals.capacity > INT32_MAX / kMaxTopK && !geometry.has_expert_rows()) {
    fail(ErrorCode::LimitExceeded, "the output has {} rows; the limit is {}", arrivals.capacity, INT32_MAX / kMaxTopK);
  }
  if (phase.repeats && capacity != phase.capacity) {
    fail(ErrorCode::InvalidArgument, "the output has {} rows, but the routing is for {}", capacity, phase.capacity);
  }
  if (arrivals.row_weights != nullptr && !geometry.has_expert_rows()) {
    fail(ErrorCode::InvalidArgument, "only the layouts with a row for each token and expert have row weights");
  }
  phase.scale_order = scale_order_for(geometry, arrivals.tiled_scales);
  phase.scale_copy = dense_copy(geometry, dispatch.scale_size);
  const bool any = arrivals.capacity > 0;
  check_array(arrivals.rows, "output rows", kVectorBytes, any && geometry.channel_bytes != 0);
  check_array(arrivals.scales, "output scales", phase.scale_copy.unit, any && geometry.scale_bytes != 0);
  plan_output(dispatch, arrivals.rows);
  check_optional(arrivals.expert_counts, "counts of the experts", sizeof(int32_t));
  check_optional(arrivals.rank_counts, "counts of the ranks", sizeof(int32_t));
  check_optional(arrivals.source_tokens, "source tokens", sizeof(int32_t));
  check_optional(arrivals.ranges, "ranges", sizeof(int64_t));
  check_optional(arrivals.ids, "output ids", sizeof(int32_t));
  check_optional(arrivals.weights, "output weights", sizeof(float));
  check_optional(arrivals.row_weights, "row weights", sizeof(float));

  if (phase.scale_order == ScaleOrder::Columns) phase.scale_copy.word_stride = geometry.rows_per_expert();
  if (phase.scale_order == ScaleOrder::Tiles) phase.scale_copy.word_stride = kTileRows;
  phase.input.conversion = Conversion::None;
  phase.capacity = capacity;
  phase.out_rows = geometry.channel_bytes == 0 ? nullptr : static_cast<std::byte*>(arrivals.rows);
  phase.out_scales = static_cast<std::byte*>(arrivals.scales);
  phase.out_expert_counts = arrivals.expert_counts;
  phase.out_rank_counts = arrivals.rank_counts;
  phase.out_source_tokens = arrivals.source_tokens;
  phase.out_ranges = arrivals.ranges;
  phase.out_ids = arrivals.ids;
  phase.out_weights = arrivals.weights;
  phase.out_row_weights = arrivals.row_weights;
  check_rounds(dispatch.shape, phase.exposure, count_rounds(dispatch.shape) > 1 && overwrites_input(phase));
  return phase;
}

}  // namespace tensorferry::detail::moe
